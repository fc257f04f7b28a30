"""Making the archives of jobs that shared no disk add up as if they had."""

from __future__ import annotations

import contextlib
import json
import shutil
import zipfile
from pathlib import Path
from typing import NamedTuple

from dispatcher.contexts.offline import move_into
from dispatcher.helpers import log, paths
from dispatcher.helpers.disk import digest_of_file
from dispatcher.model import Launch


class Expected(NamedTuple):
    """What is noted of a job when it is sent."""

    tree: str
    common: dict[str, str]  # Digests of the common inputs that may also come back, by path.
    outputs: dict[str, tuple[str, list[str]]]  # Folder and patterns, by the tag of each task with a folder of its own.
    checkpoints: dict[str, tuple[str, list[str]]] = {}  # noqa: RUF012  # Likewise.
    common_outputs: tuple[str, ...] = ()


def describe(launch: Launch) -> bytes:
    digests = {each.path: each.digest for each in launch.common if each.digest}
    common = {path: digests[path] for pattern in launch.backward_common for path in paths.select(pattern, digests)}
    members = [each for each in launch.jobs[launch.name] if not each.shared]
    outputs = {each.tag: (each.spec.folder, list(each.spec.outputs)) for each in members}
    saves = {each.tag: (each.spec.folder, list(each.spec.checkpoints)) for each in members if each.spec.checkpoints}
    return json.dumps(Expected(launch.tree, common, outputs, saves, launch.backward_common)._asdict()).encode()


def prepare(expected: Expected, unpacked: Path, tree: Path) -> None:
    """Before an archive is merged into the tree. It may be repeated after that."""
    for path in expected.common:
        for base in (unpacked / "early", unpacked / "tree"):
            if (tree / path).is_file() and _was_left_alone(expected, path, base):
                (base / path).unlink()  # Another job may have changed it.
    for tag, (folder, patterns) in expected.outputs.items():
        if (unpacked / "tags" / tag).exists():  # What only a failed attempt made would pass for a result.
            _remove_earlier(tree / folder, patterns, unpacked / "tree" / folder)
    for copy in sorted(unpacked.glob("checkpoints/*")):
        if (copy / "files").is_dir() and not (unpacked / "tags" / copy.name).exists():
            _keep_for_the_next_job(copy, unpacked / "saved" / f"{copy.name}.zip")
            move_into(unpacked, [(copy / "files", unpacked / "tree")])
            if copy.name in expected.checkpoints:
                folder, patterns = expected.checkpoints[copy.name]
                _remove_earlier(tree / folder, patterns, unpacked / "tree" / folder)


def keep_common_outputs(expected: Expected, unpacked: Path, copies: Path) -> None:
    """The next job's would take their place in the tree."""
    for base in (unpacked / "early", unpacked / "tree"):
        for name in {name for each in expected.common_outputs for name, _ in paths.expand(str(base), each)}:
            if not name.endswith("/") and not _was_left_alone(expected, name, base):
                (copies / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(base / name, copies / name)


def _was_left_alone(expected: Expected, path: str, base: Path) -> bool:
    digest = expected.common.get(path)
    return digest is not None and (base / path).is_file() and digest_of_file(str(base / path)) == digest


def _remove_earlier(old: Path, patterns: list[str], new: Path) -> None:
    earlier = {name for pattern in patterns for name, _ in paths.expand(str(old), pattern)}
    for name in sorted(earlier, reverse=True):
        if not (new / name).exists():
            with contextlib.suppress(FileNotFoundError):
                (Path.rmdir if name.endswith("/") else Path.unlink)(old / name)


def _keep_for_the_next_job(copy: Path, target: Path) -> None:
    """As one file, which takes the place of the one before in one step."""
    target.parent.mkdir(exist_ok=True)
    try:
        with zipfile.ZipFile(target, "w", strict_timestamps=False) as archive:
            for path in sorted(copy.rglob("*")):
                archive.write(path, path.relative_to(copy))
    except UnicodeEncodeError as error:
        target.unlink()
        log.warn(f"a checkpoint cannot go to the next job, as the name {error.object!a} is not UTF-8")
