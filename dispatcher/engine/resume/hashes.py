"""The hashes of tasks and jobs. Records and tags hold these, so they must never change."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from dispatcher.helpers.digests import fingerprint
from dispatcher.model import Input, TaskSpec


def content(inputs: Iterable[Input]) -> list[tuple[str, str, bool]]:
    return [(each.path, each.digest, each.executable) for each in inputs]


def of_common(common: Iterable[Input]) -> str:
    return fingerprint(content(common))


def of_task(spec: TaskSpec, common: str) -> str:
    return fingerprint([spec.steps, spec.folder, spec.outputs, content(spec.inputs), common])


def of_job(keys: Iterable[str]) -> str:
    return fingerprint(sorted(keys), 10)


def keys_of(specs: Iterable[TaskSpec], common: tuple[Input, ...], earlier: Iterable[str] = ()) -> list[str]:
    """The tasks' hashes. Identical tasks are two tasks, so a repeat, of an `earlier` key too, gets a suffix."""
    digest = of_common(common)
    seen = Counter(key.partition("x")[0].rstrip("~") for key in earlier)
    keys = []
    for spec in specs:
        key = of_task(spec, digest)
        seen[key] += 1
        keys.append(key if seen[key] == 1 else f"{key}x{seen[key]}")
    return keys
