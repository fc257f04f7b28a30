"""Entries about which tasks there are."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from dispatcher.model import Input, TaskSpec
from dispatcher.record.entries.base import AboutTasks, Entry
from dispatcher.record.rows import Part, TaskState, Tree
from dispatcher.record.state import State
from dispatcher.record.values import Cancel, Files, Phase, merged

ROWS_PER_ENTRY = 2000  # A line is built whole in memory, several times over.


class TreeAdded(Entry):
    id: str
    common: tuple[Input, ...]

    def apply(self, state: State) -> None:
        state.trees.setdefault(self.id, Tree(self.id, self.common))


class Row(NamedTuple):
    uid: str
    first_uid: str  # "" if this is the first version.
    key: str
    tag_number: int
    spec: TaskSpec

    @classmethod
    def of(cls, task: TaskState) -> Row:
        return cls(task.uid, "" if task.first_uid == task.uid else task.first_uid, task.key, task.tag_number, task.spec)

    @staticmethod
    def batches(rows: Iterable[Row]) -> Iterator[list[Row]]:
        remaining = iter(rows)
        while batch := list(itertools.islice(remaining, ROWS_PER_ENTRY)):
            yield batch


class TasksAdded(Entry):
    """New tasks, and new versions that replace the current one."""

    rows: list[Row]

    def apply(self, state: State) -> None:
        state.arrived.clear()  # Those files may be an earlier version's.
        for uid, first_uid, key, tag_number, spec in self.rows:
            task = TaskState(len(state.versions), uid, first_uid or uid, spec, tag_number=tag_number)
            task.new_key = "" if key == task.key else key
            if old := state.current_version(task.first_uid):
                task.cancel, task.forerunner, task.last_index = old.cancel, old.forerunner, old.last_index
                task.earlier_readers = old.earlier_readers
                state.drop(old)
            state.add(task)


class TasksAmended(TasksAdded):
    """The same versions, described anew: fresh digest stamps, other log names, or `on_change="keep"`."""

    env: str | None = None  # Only with `keep`.

    def apply(self, state: State) -> None:
        for row in self.rows:
            task = state.tasks[row.uid]
            if row.key != task.key:
                state.trees[task.tree].has_old_versions, task.new_key = True, row.key
            if task.job and row.spec.results != task.spec.results:
                required = task.spec.outputs if task.required is None else task.required
                task.required = tuple(each for each in required if each in row.spec.outputs)
            state.describe(task, row.spec)
            task.doubts = () if self.env else task.doubts
            task.env = self.env or task.env
            task.tag_number = max(task.tag_number, row.tag_number)


class Repeated(TasksAdded):
    """New versions of listed tasks in the middle of a run, as what they read is no longer what they were to read."""

    def apply(self, state: State) -> None:
        olds = [(old, old.index) for row in self.rows if (old := state.current_version(row.first_uid))]
        super().apply(state)
        for (old, position), row in zip(olds, self.rows, strict=True):
            task = state.listed[position] = state.tasks[row.uid]
            task.position, task.raised, state.order[position] = position, old.raised, task.id
            state.counts[task.phase] += 1
            state.moves.append(task)
            if old.phase is Phase.PENDING:  # It is a retry.
                task.retries_spent, task.interruptions = old.retries_spent, old.interruptions


class Succeeding(Entry):
    """These new tasks replace all that a family of tasks with other commands has made."""

    families: dict[str, str]  # By uid.

    def apply(self, state: State) -> None:
        for uid, family in self.families.items():
            state.tasks[uid].forerunner = family


class CameLater(Entry):
    """In an open run: after tasks whose patterns would take in their outputs."""

    readers: dict[str, tuple[str, ...]]  # Those tasks' families, by uid.

    def apply(self, state: State) -> None:
        for uid, families in self.readers.items():
            state.tasks[uid].earlier_readers = families
            state.reindex(state.tasks[uid])


class Noticed(Entry):
    """What tasks may read without having declared it."""

    lists: dict[str, tuple[Input, ...]]  # Those that the record does not have as they are.
    tasks: dict[str, tuple[str, ...]] = {}  # noqa: RUF012  # Their lists, by uid.

    def apply(self, state: State) -> None:
        state.notices.update(self.lists)
        for uid, lists in self.tasks.items():
            state.tasks[uid].noticed = lists


class Dropped(AboutTasks):
    """Another record has taken these over, or other tasks their outputs."""

    def apply(self, state: State) -> None:
        for task in self.tasks(state):
            state.drop(task)
        state.listed = [task for task in state.listed if task.is_listed]
        state.order = [task.id for task in state.listed]


class Inherited(AboutTasks):
    """These results came from another record."""

    env: str
    completed: bool
    part: Files = ()  # Of the common outputs.
    maybe: Files = ()  # See Part.

    def apply(self, state: State) -> None:
        maybe = state.share(self.maybe)
        for task in self.tasks(state):
            task.env, task.completed = self.env, self.completed
            if self.part or self.maybe:
                task.part = Part((), due=False, wrote=dict.fromkeys(dict(self.part), 0.0), files=self.part, maybe=maybe)
        state.common_files.update(self.maybe + self.part)


class Listed(AboutTasks):
    """The submission's tasks in order, after the first `start`, which stay."""

    start: int = 0
    indices: tuple[int, ...] = ()  # In the whole list, if `only` has chosen these.

    def apply(self, state: State) -> None:
        for task in (each for each in state.listed[self.start :] if each.is_listed):
            state.counts[task.phase] -= 1
            task.position = None
        tasks = self.tasks(state)
        state.listed[self.start :], state.order[self.start :] = tasks, [task.id for task in tasks]
        for position, task in enumerate(tasks, self.start):
            state.counts[task.phase] += 1
            task.position, task.last_index = position, self.indices[position] if self.indices else position
        if self.start:  # As `Began` has done for the others.
            state.note_earlier_work(tasks)


class Renewed(AboutTasks):
    """These have all their retries again."""

    def apply(self, state: State) -> None:
        for task in self.tasks(state):
            state.arrived.clear()
            task.retries_spent = task.interruptions = 0
            task.attempts_before, task.failure, task.stderr, task.cancel = task.attempts, None, "", None
            task.made, task.files = merged(task.made, task.files), ()
            if task.phase is Phase.LIVE:
                state.reindex(task)
            else:
                state.move(task, Phase.PENDING)


class AskedAgain(AboutTasks):
    durable = True

    def apply(self, state: State) -> None:
        for task in self.tasks(state):
            task.is_asked_again, state.has_completed = True, False
            state.moves.append(task)


class Cancelled(AboutTasks):
    """The user has cancelled these."""

    durable = True
    how_long: Cancel
    stops: bool = False  # Even one that is cancelled only for this run.

    def apply(self, state: State) -> None:
        for task in self.tasks(state):
            task.cancel = self.how_long
            task.is_recalled |= task.phase is Phase.LIVE and (self.stops or self.how_long is Cancel.UNTIL_RETRY)
            state.reindex(task)


class Abandoned(AboutTasks):
    def apply(self, state: State) -> None:
        for task in self.tasks(state):
            state.move(task, Phase.ABANDONED)


class Announced(AboutTasks):
    """`on_task_done` has returned for these."""

    def apply(self, state: State) -> None:
        for task in filter(None, map(state.tasks.get, self.uids)):
            task.is_unannounced = False
            state.reindex(task)


class Revoked(Entry):
    """These lines have been added to the file `revoked`."""

    time: float
    tags: list[str]
    site: str = ""

    def apply(self, state: State) -> None:
        state.open_runs[self.site].revoked.update(self.tags)
        state.open_runs[self.site].revoked_at = self.time
