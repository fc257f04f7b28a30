"""Each task's part of the common outputs: which are lost, which would be written over, and which are stale.

A job reports the common outputs that changed while each of its tasks ran. With tasks side by side, that is more than
a task wrote itself. Where it matters and cannot be told whose a file is, the tasks that may have written it run again.
"""

from __future__ import annotations

import bisect
import functools
import math
import posixpath
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from dispatcher.helpers import paths
from dispatcher.helpers.mentions import mentions_in
from dispatcher.record.rows import Part, TaskState
from dispatcher.record.state import State

_NEIGHBOURS = 200  # How many of the tasks that ended next are asked about a file that is gone.


class Repeat(NamedTuple):
    reason: str
    tree: str  # Where the task is to run again.


@dataclass
class Review:
    again: dict[TaskState, Repeat] = field(default_factory=dict)
    stale: dict[tuple[str, str], TaskState] = field(default_factory=dict)  # The old version, by tree and path.
    in_doubt: set[str] = field(default_factory=set)  # They may be stale, which those that run again will show.
    only_seen: set[str] = field(
        default_factory=set
    )  # Some tasks reported these, and a neighbour has written them again.


class Writers:
    """Of each common output: the current versions that may have written it."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._shared: dict[str, bool] = {}

    def of(self, path: str) -> list[TaskState]:
        return self.by_path.get(path, [])

    @functools.cached_property
    def by_path(self) -> dict[str, list[TaskState]]:
        return _by_path(self._state.tasks.values())

    def is_shared(self, path: str) -> bool:
        """Whether several tasks add to it. One that was written once has one author, however many saw that."""
        if path not in self._shared:
            tasks = [*self.of(path), *self.old_by_path.get(path, ())]
            times = {task.first_uid: _part(task).wrote[path] for task in tasks}
            self._shared[path] = len(times) > 1 and (
                len(set(times.values())) > 1 or any(_appends_to(task, path) for task in tasks)
            )
        return self._shared[path]

    def added_to_twice(self, task: TaskState) -> list[str]:
        """The files that hold what its last attempt wrote, and may hold what one before it did."""
        part = task.part
        if part is None or not part.tried or task.spec.checkpoints:
            return []
        both = sorted(set(part.tried).intersection(part.expected or ()))
        has_no_other = all(map(self.is_shared, part.expected or ())) and not any(
            map(functools.partial(_names, task), part.expected or ())
        )
        return [path for path in both if _appends_to(task, path) or has_no_other]

    @functools.cached_property
    def old_by_path(self) -> dict[str, list[TaskState]]:
        return _by_path(self._state.old_parts)


def _by_path(tasks: Iterable[TaskState]) -> dict[str, list[TaskState]]:
    found = defaultdict(list)
    for task in tasks:
        for path in task.part.wrote if task.part else ():
            found[path].append(task)
    return dict(found)


def _appends_to(task: TaskState, path: str) -> bool:
    return _is_among(mentions_in(task.spec.steps).appended, path)


def _names(task: TaskState, path: str) -> bool:
    return _is_among(mentions_in(task.spec.steps).written, path)


def _is_among(words: Iterable[str], path: str) -> bool:
    return any(posixpath.basename(word) == posixpath.basename(path) for word in words)


def to_clear(state: State, afresh: Iterable[TaskState]) -> tuple[set[str], dict[TaskState, Repeat]]:
    """In place: the files that hold a part of work that has been given up, and the tasks whose parts go with them."""
    writers, found, again = Writers(state), set[str](), dict[TaskState, Repeat]()
    seeds = {each.path for tree in state.trees.values() for each in tree.common}
    ahead = [task for task in afresh if task.part]
    while ahead:
        task = ahead.pop()
        for path in _part(task).wrote.keys() - found - seeds:
            others = [each for each in writers.of(path) if each is not task]
            if not others or writers.is_shared(path):
                found.add(path)
                more = [each for each in others if each.is_listed and each.is_done and each not in again]
                again.update(dict.fromkeys(more, Repeat(f"{path} must hold every task's part once", "")))
                ahead += more
    return found, again


def never_came_home(task: TaskState, is_still_there: bool) -> bool:
    part = task.part
    if part is None or not part.due or (part.expected == () and not part.wrote):
        return False
    return part.is_lost or not is_still_there


def review(state: State, has_copies: bool) -> Review:
    """Before the common outputs are fetched. In place, all tasks share one folder, so nothing is lost on the way."""
    result = Review()
    writers = Writers(state)
    if has_copies:
        for task in state.listed:
            if task.is_done and never_came_home(task, state.ran_in_this_run(task)):
                result.again[task] = Repeat("their part of the common outputs never came home", task.tree)
        _find_overwritten(state, writers, result)
    for old in state.old_parts:
        _find_stale(state, old, writers, result, has_copies)
    return result


def _find_overwritten(state: State, writers: Writers, result: Review) -> None:
    """Tasks in different trees have each their own copy of a file, and only one copy can come home."""
    age = {tree: number for number, tree in enumerate(state.trees)}
    seeds = {tree.id: {each.path for each in tree.common} for tree in state.trees.values()}
    losses: dict[TaskState, dict[str, TaskState]] = defaultdict(dict)
    for path, all_writers in writers.by_path.items():
        tasks = [task for task in all_writers if task.is_listed and task.is_done]
        here = [task for task in tasks if state.ran_in_this_run(task)]
        if not any(_part(task).due for task in here):
            continue
        winner = max(here, key=lambda task: age[task.tree])
        for task in tasks:
            went_along = path in seeds[winner.tree] and not _part(task).due  # As an input of the winner.
            if _where(task) != _where(winner) and not went_along:
                losses[task][path] = winner
    for task, lost in losses.items():
        has_more = len(lost) < len(_part(task).wrote)
        for path, winner in lost.items():
            olds = writers.old_by_path.get(path, ()) if has_more and not _appends_to(task, path) else ()
            if any(_could_be_all_theirs(path, old, task) for old in olds):
                result.only_seen.add(path)
            else:
                result.again.setdefault(task, Repeat(f"{path} must hold every task's part", winner.tree))


def _could_be_all_theirs(path: str, old: TaskState, task: TaskState) -> bool:
    """Whether `task` may only have seen what the replaced version beside it wrote."""
    if _where(old) != _where(task) or _part(old).wrote[path] < _part(task).wrote[path]:
        return False
    return _overlap(task, old)


def _overlap(task: TaskState, *others: TaskState | None) -> bool:
    start, end = _span(task)
    return any(other and _span(other)[0] <= end and start <= _span(other)[1] for other in others)


def _find_stale(state: State, old: TaskState, writers: Writers, result: Review, has_copies: bool) -> None:
    """What only the old version wrote is stale. Those that may have written one of its files instead, show it."""
    new = state.current_version(old.first_uid)
    if new and new.key == old.key:
        return  # The same work makes the same files.
    rewritten = new.part.wrote if new and new.part else {}
    for path, changed_at in _part(old).wrote.items():
        others = [task for task in writers.of(path) if _where(task) == _where(old) or not has_copies]
        if not others:
            result.stale[old.tree, path] = old
            continue
        is_open = path not in rewritten and all(_part(task).wrote[path] <= changed_at for task in others)
        if is_open and new and new.is_listed and new.is_done and not any(_names(task, path) for task in others):
            result.in_doubt.add(path)
            for task in (each for each in others if each.is_listed and each.is_done):
                result.again.setdefault(task, Repeat(f"{path} may be theirs or an edited task's", new.tree))


def missing_files(
    tasks: list[TaskState], there: Mapping[str, Container[str]], patterns: Iterable[str]
) -> dict[TaskState, str]:
    """After the fetch: for each task whose part was not all there, a file that it lacks. `there` is by tree."""
    by_end = sorted((task for task in tasks if _part(task).expected is not None), key=lambda task: _span(task)[1])
    ends = [_span(task)[1] for task in by_end]
    found = {}
    for task in (each for each in by_end if each.is_listed and each.is_done and _part(each).due):
        expected = _part(task).expected or ()
        gone = [path for path in expected if path not in there[task.tree] and paths.covers(patterns, path)]
        if not gone:
            continue
        end = _span(task)[1]
        after = by_end[bisect.bisect_left(ends, end) :][:_NEIGHBOURS]
        beside = [other for other in after if _where(other) == _where(task) and _span(other)[0] < end]
        # A task that was running then, and no longer saw the file at its own end, had only kept it for a while.
        lost = [path for path in gone if all(path in _part(other).wrote for other in beside)]
        if lost or len(gone) == len(expected):
            found[task] = (lost or gone)[0]
    return found


def last_of_each_job(tasks: list[TaskState]) -> list[TaskState]:
    """If it ran alone. Only its part is sure to be in what the job handed back: a later task may remove a file."""
    by_job: dict[str | None, list[TaskState]] = defaultdict(list)
    for task in sorted(tasks, key=lambda task: _span(task)[1]):
        by_job[task.job].append(task)
    return [each[-1] for each in by_job.values() if len(each) == 1 or not _overlap(each[-1], each[-2])]


def made_anew(state: State, tasks: list[TaskState], skew: float) -> dict[TaskState, str]:
    """For each task whose part went with a file that a later task then had to create again, that file."""
    latest: dict[tuple[tuple[str, str], str], TaskState] = {}
    for task in sorted(tasks, key=_span):
        latest.update(((_where(task), path), task) for path in _part(task).created)
    found = {}
    for task in (each for each in tasks if each.is_listed and each.is_done):
        for path in _part(task).expected or ():
            if (creator := latest.get((_where(task), path))) and creator.job and task.job:
                hosts = state.jobs[creator.job].host_of(creator.attempt), state.jobs[task.job].host_of(task.attempt)
                margin = 0 if hosts[0] == hosts[1] else skew
                if _span(task)[1] + margin < _span(creator)[0]:
                    found[task] = path
    return found


def _part(task: TaskState) -> Part:
    assert task.part
    return task.part


def _where(task: TaskState) -> tuple[str, str]:
    return task.run, task.tree


def _span(task: TaskState) -> tuple[float, float]:
    attempt = task.attempt
    return (attempt.start, attempt.end or math.inf) if attempt else (math.inf, math.inf)
