"""`only`: narrowing a request to the tasks that match, and those that they need."""

from __future__ import annotations

import dataclasses
import fnmatch
import json
import posixpath

from dispatcher.config.checking import suggestion
from dispatcher.engine.request import Request
from dispatcher.engine.rules import graph
from dispatcher.errors import ConfigError
from dispatcher.helpers import paths
from dispatcher.model import TaskSpec
from dispatcher.record.values import Selection


def narrowed(request: Request) -> Request:
    """The others are then not listed, and so are left alone."""
    if not (patterns := request.options.only):
        return request
    shared = paths.shared_folders(spec.folder for spec in request.specs)
    specs = [
        spec._replace(name=f"{spec.folder}#{index}") if spec.folder in shared and not spec.name else spec
        for index, spec in enumerate(request.specs)
    ]
    matched = {index for pattern in patterns for index in _matching(pattern, specs)}
    ties, chosen, ahead = graph.of(request.specs, not request.options.allow_overlaps).ties, set(matched), list(matched)
    while ahead:
        needed = {tie.producer for tie in ties.get(ahead.pop(), ())} - chosen
        chosen |= needed
        ahead += needed
    positions = {index: position for position, index in enumerate(sorted(chosen))}
    return dataclasses.replace(
        request,
        specs=[specs[index].renumbered(positions.__getitem__) for index in positions],
        selection=Selection(patterns, len(specs), tuple(positions)),
        whole_list=request.specs,
        only_needed={positions[index] for index in chosen - matched},
    )


def _matching(pattern: str, specs: list[TaskSpec]) -> list[int]:
    """A word as it is written wins over a wildcard."""
    wanted, names = posixpath.normpath(pattern), [_names_of(index, spec) for index, spec in enumerate(specs)]
    found = [index for index, each in enumerate(names) if wanted in each or pattern in each] or [
        index for index, each in enumerate(names) if any(fnmatch.fnmatchcase(name, wanted) for name in each)
    ]
    if not found:
        hint = suggestion(pattern, [spec.name or spec.folder for spec in specs[:5000]])
        raise ConfigError(f"only: {pattern!r} matches no task's name, folder or parameter{hint}")
    return found


def _names_of(index: int, spec: TaskSpec) -> list[str]:
    params = (f"{key}={value}" for key, value in json.loads(spec.params or "{}").items())
    return [spec.name or spec.folder, spec.folder, *paths.above(spec.folder), f"#{index}", *params]
