"""Entries about which tasks there are."""

from __future__ import annotations

import itertools
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from dispatcher.helpers import paths
from dispatcher.model import Input, TaskSpec
from dispatcher.record.entries.base import AboutTasks, Entry
from dispatcher.record.rare import Rare
from dispatcher.record.state import Part, State, TaskState, Tree
from dispatcher.record.values import Cancel, Files, Phase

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
        return cls(task.uid, task.rare.first_uid, task.key, task.tag_number, task.spec)

    @staticmethod
    def batches(rows: Iterable[Row]) -> Iterator[list[Row]]:
        remaining = iter(rows)
        while batch := list(itertools.islice(remaining, ROWS_PER_ENTRY)):
            yield batch


class TasksAdded(Entry):
    """New tasks, and new versions that replace the current one."""

    rows: list[Row]
    edited: list[str] = []  # noqa: RUF012  # The uids of those that differ from the old version by their inputs.

    def share_memory(self) -> None:
        known: dict[Any, Any] = {}
        for number, (uid, first_uid, key, tag_number, spec) in enumerate(self.rows):
            repeated = (spec.steps, spec.forward, spec.outputs, spec.outlog, spec.errlog, spec.needs)
            steps, forward, outputs, outlog, errlog, needs = known.setdefault(repeated, repeated)
            inputs = tuple([Input(sys.intern(each.path), *each[1:]) for each in spec.inputs])
            shared = TaskSpec(spec.folder, steps, forward, outputs, outlog, errlog, spec.name, inputs, needs, *spec[9:])
            self.rows[number] = Row(uid, first_uid, key, tag_number, shared)

    def apply(self, state: State) -> None:
        state.arrived.clear()  # Those files may be an earlier version's.
        edited = set(self.edited)
        for uid, first_uid, key, tag_number, spec in self.rows:
            task = TaskState(uid, spec)
            if tag_number or first_uid not in ("", uid):
                task.rare = Rare("" if first_uid == uid else first_uid, tag_number=tag_number)
            task.key = key
            if old := state.current_version(task.first_uid):
                _hand_down_files(old, task, uid in edited)
                cancelled = state.cancelled.get(old.uid) and old.cancel
                state.drop(old)
                if cancelled:
                    task.cancel, state.cancelled[uid] = cancelled, task
            state.add(task)


def _hand_down_files(old: TaskState, new: TaskState, is_edit: bool) -> None:
    inputs = {each.path for each in old.spec.inputs}  # Those were the user's before the task changed them.
    saved = tuple(file for file in old.leftovers if paths.covers(old.spec.checkpoints, file[0]))
    made = tuple(file for file in saved + old.files if is_edit and file[0] not in inputs)
    new.stale = tuple(dict(old.stale + made).items())
    new.leftovers = tuple(dict(old.leftovers + old.files).items())


class TasksAmended(TasksAdded):
    """The same versions, described anew: fresh digest stamps, other log names, or `on_change="keep"`."""

    env: str | None = None

    def apply(self, state: State) -> None:
        for row in self.rows:
            task = state.tasks[row.uid]
            if row.key != task.key:
                state.trees[task.tree].has_old_versions = True
            if task.job and row.spec.results != task.spec.results:
                required = task.spec.outputs if task.required is None else task.required
                task.required = tuple(each for each in required if each in row.spec.outputs)
            task.key, task.spec = row.key, row.spec
            task.env = self.env or task.env
            task.tag_number = max(task.tag_number, row.tag_number)


class Dropped(AboutTasks):
    """Another record has taken these over, or other tasks their outputs."""

    def apply(self, state: State) -> None:
        for uid in self.uids:
            state.drop(state.tasks[uid])
        state.listed = [task for task in state.listed if task.is_listed]


class Inherited(AboutTasks):
    """These results came from another record."""

    env: str
    completed: bool
    part: Files = ()  # Of the common outputs.
    maybe: Files = ()  # See Part.

    def apply(self, state: State) -> None:
        for uid in self.uids:
            state.tasks[uid].env, state.tasks[uid].completed = self.env, self.completed
            if self.part or self.maybe:
                wrote = dict.fromkeys(dict(self.part), 0.0)
                state.tasks[uid].part = Part((), due=False, wrote=wrote, files=self.part, maybe=self.maybe)
        state.common_files.update(self.maybe + self.part)


class Listed(AboutTasks):
    """The submission's tasks, in order."""

    def apply(self, state: State) -> None:
        for task in state.listed:
            task.position = None
        state.listed = [state.tasks[uid] for uid in self.uids]
        for position, task in enumerate(state.listed):
            task.position = position
        state.counts = Counter(task.phase for task in state.listed)


class Renewed(AboutTasks):
    """These have all their retries again."""

    def apply(self, state: State) -> None:
        for uid in self.uids:
            task = state.tasks[uid]
            state.arrived.clear()
            task.retries_spent = task.interruptions = 0
            state.lift_cancel(task)
            task.attempts_before, task.failure, task.stderr = task.attempts, None, ""
            task.leftovers, task.files = tuple(dict(task.leftovers + task.files).items()), ()
            if task.phase is not Phase.LIVE:
                state.move(task, Phase.PENDING)


class Cancelled(AboutTasks):
    """The user has cancelled these."""

    durable = True
    how_long: Cancel

    def apply(self, state: State) -> None:
        for uid in self.uids:
            task = state.cancelled[uid] = state.tasks[uid]
            task.cancel = self.how_long
            if task.phase is Phase.LIVE and self.how_long is Cancel.UNTIL_RETRY:
                state.recalled[uid] = task


class Abandoned(AboutTasks):
    def apply(self, state: State) -> None:
        for uid in self.uids:
            state.move(state.tasks[uid], Phase.ABANDONED)


class Announced(AboutTasks):
    """`on_task_done` has returned for these."""

    def apply(self, state: State) -> None:
        for uid in self.uids:
            state.unannounced.pop(uid, None)


class Revoked(Entry):
    """These lines have been added to the file `revoked`."""

    time: float
    tags: list[str]

    def apply(self, state: State) -> None:
        state.revoked.update(self.tags)
        state.revoked_at = self.time
