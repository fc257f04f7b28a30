"""The ledger of a work dir: who wrote each file. It is an index of the records, and `classify` is its one question."""

from __future__ import annotations

import functools
import os
import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from enum import Enum
from typing import NamedTuple

from dispatcher.engine.session import Session, until_next_admission
from dispatcher.helpers import paths
from dispatcher.helpers.disk import digest_of_file, stamp_of
from dispatcher.helpers.lookup import Patterns
from dispatcher.helpers.shared_disk import status_of
from dispatcher.model import Input
from dispatcher.record.rows import TaskState
from dispatcher.record.state import State
from dispatcher.record.values import GONE, Files, Phase


class Kind(Enum):
    """What a path holds, as one task sees it."""

    ABSENT = "nothing"
    INPUT = "an input as it was hashed"
    RESULT = "what this version of the task wrote"
    EDITED = "what the task wrote, as its user has edited it"
    EARLIER = "what an earlier version of the task wrote"
    OTHERS = "what another task wrote"
    USERS = "a file that no task is known to have written"


class Role(Enum):
    """How a file came to be written. If two tasks have a claim, the first of these wins."""

    RESULT = 0
    MADE = 1  # Besides its result, or in an attempt that gave none.
    REWROTE = 2  # It was there before the task.
    COMMON = 3  # A common output.
    BYPRODUCT = 4  # By some job, outside the tasks' own folders.
    DECLARED = 5  # By a task that has yet to say what it wrote, or else by its user.


class Writing(NamedTuple):
    task: TaskState | None  # None if it is not known which.
    mtime: int  # As it was left; 0 for a folder.
    role: Role


class Class(NamedTuple):
    kind: Kind
    writing: Writing | None = None  # The one that explains it.

    @property
    def writer(self) -> TaskState | None:
        return self.writing.task if self.writing else None

    @property
    def role(self) -> Role | None:
        return self.writing.role if self.writing else None

    @property
    def is_own(self) -> bool:
        """Whether it is as some version of the task left it."""
        return self.kind is Kind.RESULT or self.kind is Kind.EARLIER

    @property
    def is_anothers_result(self) -> bool:
        return self.kind is Kind.OTHERS and self.role is Role.RESULT


class Ledger:
    """Both the loop and a download may ask it."""

    def __init__(self, session: Session) -> None:
        self._session, self._root = session, str(session.request.work_dir)
        self._lock = threading.Lock()
        self._writings: dict[str, tuple[Writing, ...]] = {}
        self._entered = 0  # How many of the record's `writers`.
        self._shared_parts: set[tuple[State, int]] = set()
        self._has_neighbours = False

    def classify(self, path: str, task: TaskState | None, inputs: Sequence[Input] = ()) -> Class:
        """`inputs` are what has been hashed at that path. A folder's path ends in "/"."""
        file = os.path.join(self._root, path)
        status, writings = status_of(file), self._writings_at(path)
        if status is None:
            removals = [each for each in writings if each.mtime == GONE]
            return Class(Kind.ABSENT, _best(removals, task) if removals else None)
        if inputs and is_as_hashed(file, inputs):
            return Class(Kind.INPUT)
        mtime = 0 if path.endswith("/") else status.st_mtime_ns
        known = [each for each in writings if each.mtime == mtime] or self._unfinished_at(path, mtime, writings)
        if known:
            writing = _best(known, task)
            if not is_same_task(writing.task, task):
                return Class(Kind.OTHERS, writing)
            return Class(Kind.RESULT if writing.task is task else Kind.EARLIER, writing)
        if written := [each for each in writings if each.task and each.mtime != GONE]:
            latest = max(written, key=lambda each: each.task.job_created if each.task else 0)
            own = [each for each in written if is_same_task(each.task, task)]
            if own and (latest in own or latest.mtime in {each.mtime for each in own}):
                return Class(Kind.EDITED, _best(own, task))
            return Class(Kind.USERS, latest)
        return Class(Kind.USERS)

    def writers_of(self, path: str) -> list[TaskState]:
        """Whatever it holds now."""
        return [each.task for each in self._writings_at(path) if each.task]

    def versions_of(self, task: TaskState) -> list[TaskState]:
        """Itself, and those that it has taken the place of, in any record."""
        earlier = [*self._past.get(task.family, ()), *self._past.get((task.spec.folder, task.spec.steps), ())]
        return list(dict.fromkeys([task, *earlier]))

    def began(self, task: TaskState) -> float:
        """When it was first submitted, in any version."""
        return min((each.job_created for each in self.versions_of(task) if each.job), default=float("inf"))

    def note_arrival(self, path: str, mtime: int) -> None:
        """Of a result that the record has yet to hear of."""
        with self._lock:
            self._enter(None, ".", ((path, mtime),), Role.RESULT)

    @functools.cached_property
    def neighbours(self) -> list[State]:
        """The work dir's other records, as far as they bear on the session. An admission sets them."""
        return self._session.neighbours()

    def set_neighbours(self, states: list[State]) -> None:
        self.neighbours, self._has_neighbours = states, False

    @until_next_admission
    def _past(self) -> dict[object, list[TaskState]]:
        """The versions that are not listed in this record, by their family and by their name."""
        found: dict[object, list[TaskState]] = defaultdict(list)
        ours = (task for task in self._session.state.versions if not task.is_listed)
        for task in (*ours, *(task for state in self.neighbours for task in state.versions if task.job or task.files)):
            found[task.family].append(task)
            found[task.spec.folder, task.spec.steps].append(task)
        return dict(found)

    def _writings_at(self, path: str) -> Sequence[Writing]:
        state = self._session.state
        with self._lock:
            if not self._has_neighbours:
                for other in self.neighbours:
                    self._enter_tasks(other, other.writers)
                    self._enter(None, ".", tuple(other.byproducts.items()), Role.BYPRODUCT)
                self._has_neighbours = True
            new = state.writers[self._entered :]
            self._enter_tasks(state, dict.fromkeys(new))
            self._entered += len(new)
        loose = ((state.byproducts, Role.BYPRODUCT), (state.common_files, Role.COMMON), (state.arrived, Role.RESULT))
        return [
            *self._writings.get(path, ()),
            *(Writing(None, each[path], role) for each, role in loose if path in each),
        ]

    def _enter_tasks(self, state: State, tasks: Iterable[TaskState]) -> None:
        for task in tasks:
            if task.part:
                if (state, task.part.maybe) not in self._shared_parts:  # Thousands may have the same.
                    self._shared_parts.add((state, task.part.maybe))
                    self._enter(task, ".", state.shared_parts[task.part.maybe], Role.COMMON)
                self._enter(task, ".", task.part.files, Role.COMMON)
            self._enter(task, task.spec.folder, task.made, Role.MADE)
            self._enter(task, task.spec.folder, task.files, Role.RESULT)
            self._enter(task, task.spec.folder, task.rewrote, Role.REWROTE)

    def _enter(self, task: TaskState | None, folder: str, files: Files, role: Role) -> None:
        for name, mtime in files:
            if task and name in task.spec.logs and folder in self._session.shared_folders:
                writing = Writing(None, mtime, role)  # Every command there appends to it.
            else:
                writing = Writing(task, mtime, role)
            path = paths.join(folder, name)
            others = (each for each in self._writings.get(path, ()) if (each.task, each.role) != (writing.task, role))
            self._writings[path] = (*others, writing) if role is not Role.COMMON else _few(others, writing)

    def _unfinished_at(self, path: str, mtime: int, writings: Sequence[Writing]) -> list[Writing]:
        """Until a task has its list of files, it may have written any that it declares, and no successor has since."""
        tasks, patterns = self._unfinished
        latest = max((each.task.job_created for each in writings if each.task), default=0)
        covering = (tasks[each] for each in patterns.covering(path))
        return [
            Writing(task, mtime, Role.DECLARED)
            for task in covering
            if _has_no_list(task) and not (task.is_dropped and task.job_created < latest)
        ]

    @until_next_admission
    def _unfinished(self) -> tuple[dict[tuple[str, str], TaskState], Patterns]:
        known = (task for state in (self._session.state, *self.neighbours) for task in state.versions)
        tasks = {(task.spec.folder, each): task for task in known if _has_no_list(task) for each in task.spec.writes}
        return tasks, Patterns(tasks)


def _has_no_list(task: TaskState) -> bool:
    """In place, one that is at work. With copies, one whose download was broken off."""
    return (task.is_unaudited and task.attempt is not None) or (task.fetching and task.phase is not Phase.PENDING)


def _few(others: Iterable[Writing], writing: Writing) -> tuple[Writing, ...]:
    """Of a file that thousands have added to, one writer stands for all who brought it home together."""
    return (*(each for each in others if (each.mtime, each.role) != (writing.mtime, writing.role)), writing)


def _best(writings: Sequence[Writing], task: TaskState | None) -> Writing:
    def rank(each: Writing) -> tuple[bool, bool, bool, int]:
        is_own = is_same_task(each.task, task)
        has_only_seen_it = each.role is Role.MADE and any(other.role is Role.RESULT for other in writings)
        return has_only_seen_it, not is_own, each.task is not task, each.role.value + 10 * (each.task is None)

    if any(each.task and each.role is Role.RESULT for each in writings):  # The record has heard of what had arrived.
        writings = [each for each in writings if each.task or each.role is not Role.RESULT]
    return min(writings, key=rank)


def is_same_task(one: TaskState | None, other: TaskState | None) -> bool:
    """Whether they are versions of one task. Two listed tasks are two, however alike."""
    if one is None or other is None:
        return False
    has_its_name = (one.spec.folder, one.spec.steps) == (other.spec.folder, other.spec.steps)
    is_alike = has_its_name or one.family == other.family
    return one.first_uid == other.first_uid or (is_alike and not (one.is_listed and other.is_listed))


def is_as_hashed(file: str, inputs: Sequence[Input]) -> bool:
    if (status := status_of(file)) is None:
        return False
    alike = [each for each in inputs if each.size == status.st_size and each.digest]
    if any(each.stamp == stamp_of(status) for each in alike):
        return True
    try:
        return bool(alike) and digest_of_file(file) in {each.digest for each in alike}
    except OSError:
        return False
