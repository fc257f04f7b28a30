"""A record's outline, kept beside it, so that a submission need not replay the records that it has nothing to do with.

It can be thrown away. It counts only while the journal is as it was when the outline was made.
"""

from __future__ import annotations

import functools
from collections.abc import Container, Iterable, Iterator
from pathlib import Path

import msgspec

from dispatcher.helpers import paths, shared_disk
from dispatcher.record import lock, sidecar
from dispatcher.record.record import Record, paths_in
from dispatcher.record.state import State

SUFFIX = ".outline"


class Outline(msgspec.Struct):
    journal: tuple[int, int]  # Its size and modification time.
    name: str | None
    has_completed: bool
    runs: set[str]
    places: set[str]  # The folders of all tasks that it has ever had, and its common outputs.
    above: set[str]  # The folders that those are in.

    @classmethod
    def of(cls, state: State, journal: tuple[int, int] = (0, 0)) -> Outline:
        places = {task.spec.folder for task in state.versions if task.job or not task.is_dropped}
        if not places:
            places = {"."}  # It could be anyone's.
        places.update(state.common_files, *map(dict, state.shared_parts))
        for part in filter(None, (task.part for task in state.versions)):
            places.update(part.wrote, dict(part.files))
        return cls(journal, state.name, state.has_completed, set(state.runs), places, _above(places))


class Reach:
    """Where a submission writes."""

    def __init__(self, folders: Iterable[str], common_outputs: Iterable[str]) -> None:
        self._folders, self._common_outputs = folders, common_outputs

    def meets(self, outline: Outline) -> bool:
        is_apart = self._places.isdisjoint(outline.places) and self._places.isdisjoint(outline.above)
        return not (is_apart and self._above.isdisjoint(outline.places))

    @functools.cached_property
    def _places(self) -> set[str]:
        return {*self._folders, *map(paths.fixed_part, self._common_outputs)}

    @functools.cached_property
    def _above(self) -> set[str]:
        return _above(self._places)


def records_near(work_dir: Path, reach: Reach, name: str | None = None, but: Container[Path] = ()) -> list[Record]:
    """The records that have this name, or may have a file within reach; oldest first."""
    found = []
    for path in (each for each in paths_in(work_dir) if each not in but):
        # A driver records its tasks before it ends their reservation, so the reservation is looked at first.
        outline = None if lock.is_reserved(path) else _saved(path)
        is_near = outline is None or reach.meets(outline) or (name and outline.name == name)
        if is_near:
            found.append(Record(path, work_dir).catch_up())
    return sorted(found, key=lambda record: record.state.created)


def all_in(work_dir: Path) -> Iterator[Outline]:
    for path in paths_in(work_dir):
        yield _saved(path) or Outline.of(Record(path, work_dir).catch_up().state)


def save(record: Record) -> None:
    """Unless it has one, or the journal has grown since it was read."""
    version = _version_of(record.path)
    if version[0] == record.size and not _saved(record.path):
        sidecar.write(record.path, SUFFIX, Outline, [Outline.of(record.state, version)])


def _saved(path: Path) -> Outline | None:
    return next((each for each in sidecar.read(path, SUFFIX, Outline) if each.journal == _version_of(path)), None)


def _version_of(path: Path) -> tuple[int, int]:
    try:
        status = shared_disk.status(path)
    except OSError:
        return -1, 0
    return status.st_size, status.st_mtime_ns


def _above(places: Iterable[str]) -> set[str]:
    return {folder for nearest in set(map(paths.parent, places)) for folder in (nearest, *paths.above(nearest))}
