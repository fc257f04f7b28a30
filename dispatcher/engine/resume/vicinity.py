"""The recorded tasks that bear on some new ones, so that a later admission costs no more for a long list."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from dispatcher.engine.session import Session
from dispatcher.helpers import paths
from dispatcher.model import TaskSpec
from dispatcher.record.rows import TaskState


class Vicinity(NamedTuple):
    earlier: list[TaskState]  # Those that the session has admitted, in order.
    recorded: list[TaskState]  # The others.


class _ByPlace:
    def __init__(self) -> None:
        self.at: dict[str, list[TaskState]] = defaultdict(list)
        self._below: dict[str, list[TaskState]] = defaultdict(list)

    def enter(self, place: str, task: TaskState) -> None:
        self.at[place].append(task)
        for folder in paths.above(place):
            self._below[folder].append(task)

    def around(self, place: str) -> list[TaskState]:
        above = (task for folder in (place, *paths.above(place)) for task in self.at.get(folder, ()))
        return [*self._below.get(place, ()), *above]


class Neighbourhoods:
    """An index of all versions by their folders, which is made when it is first asked."""

    def __init__(self, session: Session) -> None:
        self._session, self._entered, self._named = session, 0, 0
        self._folders, self._readers = _ByPlace(), _ByPlace()
        self._positions: dict[str, list[int]] = defaultdict(list)  # By name.
        self._sent: dict[tuple[str, str], str] = {}  # The digests of inputs, by tree and path.
        self._sent_below: dict[tuple[str, str], list[str]] = defaultdict(list)  # Their paths, by tree and folder.

    def of(self, specs: Sequence[TaskSpec]) -> Vicinity:
        session, state = self._session, self._session.state
        if not session.admitted:
            return Vicinity([], list(state.tasks.values()))
        places = {place for spec in specs for place in (spec.folder, *map(paths.fixed_part, spec.flow.outer))}
        found = {
            *self.around(places),
            *(task for spec in specs for name in spec.flow.after for task in self._called(name)),
        }
        current = sorted((task for task in found if not task.is_dropped), key=lambda task: task.id)
        earlier = sorted(filter(session.has_admitted, current), key=lambda task: task.index)
        return Vicinity(earlier, [task for task in current if not session.has_admitted(task)])

    def around(self, places: Iterable[str]) -> list[TaskState]:
        """The versions whose folders are these, or lie in or around them."""
        self._catch_up()
        return [task for place in places for task in self._folders.around(place)]

    def readers_of(self, folder: str) -> list[TaskState]:
        """The admitted tasks whose inputs or outputs may reach into it."""
        near = self.around([folder])
        return list(filter(self._session.has_admitted, dict.fromkeys([*near, *self._readers.around(folder)])))

    def are_apart(self, tasks: Iterable[TaskState]) -> bool:
        """Whether each has its folder to itself, and reads no other task's inputs or anything on the machine."""
        for task in tasks:
            near = self.around([task.spec.folder, *(each.path for each in task.spec.flow.inputs)])
            if task.spec.flow.remote_inputs or any(not each.is_dropped and each is not task for each in near):
                return False
        return True

    def may_join(
        self, tree: str, specs: Iterable[TaskSpec], listed: Iterable[TaskState | None], has_copies: bool
    ) -> bool:
        """For an open run, whose tasks share a tree so as to share a pool. It is as if they were listed together."""
        kept = set(listed)
        for spec in specs:
            # A reader has had files of that folder sent to its tree, which may be an earlier version's results.
            near = [*self.around([spec.folder]), *self._readers.around(spec.folder)]
            if has_copies:  # Its patterns would find what other tasks have made there, or were sent of such results.
                places = set(map(paths.fixed_part, spec.flow.outer))
                fed = (task for place in places for task in self._readers.around(place) if task.spec.flow.feeds)
                near += (*self.around(places), *fed)
            if not all(task in kept or self._session.has_admitted(task) for task in near if task.tree == tree):
                return False
            if has_copies and not self._has_just_its_inputs(tree, spec):
                return False
        return True

    def _has_just_its_inputs(self, tree: str, spec: TaskSpec) -> bool:
        """Once they have been sent: with no other content, and no file beside them that is gone from the work dir."""
        inputs = spec.files_read
        there = (path for each in spec.reads for path in self._sent_below.get((tree, paths.fixed_part(each)), ()))
        return not (
            any(self._sent.get((tree, path), file.digest) != file.digest for path, file in inputs.items())
            or any(self._has_written(tree, path) for path in inputs)
            or any(path not in inputs and paths.covers(spec.reads, path) for path in there)
        )

    def _has_written(self, tree: str, path: str) -> bool:
        tasks = (task for folder in paths.above(path) for task in self._folders.at.get(folder, ()) if task.tree == tree)
        return any(
            paths.covers(task.spec.results, path.removeprefix(paths.join(task.spec.folder, ""))) for task in tasks
        )

    def _called(self, name: str | int) -> list[TaskState]:
        listed = self._session.state.listed
        for position in range(self._named, self._session.admitted):
            self._positions[listed[position].spec.name or ""].append(position)
        self._named = self._session.admitted
        if isinstance(name, int):
            return listed[name : name + 1]
        by_name = [listed[position] for position in self._positions.get(name, ())]
        return listed if paths.is_glob(name) else by_name + self.around([name.rstrip("/")])

    def _catch_up(self) -> None:
        versions = self._session.state.versions
        for task in versions[self._entered :]:
            self._folders.enter(task.spec.folder, task)
            for place in set(map(paths.fixed_part, task.spec.flow.outer)):
                self._readers.enter(place, task)
            for path, file in task.spec.files_read.items():
                for folder in paths.above(path) if (task.tree, path) not in self._sent else ():
                    self._sent_below[task.tree, folder].append(path)
                self._sent[task.tree, path] = file.digest
        self._entered = len(versions)
