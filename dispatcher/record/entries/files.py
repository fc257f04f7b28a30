"""Entries about files going out and coming home."""

from __future__ import annotations

from typing import NamedTuple

from dispatcher.model import Input, KeptResult
from dispatcher.record.entries.base import AboutTasks, Entry
from dispatcher.record.rows import TaskState
from dispatcher.record.state import State
from dispatcher.record.values import Checkpoint, Files, LogOffset, Phase, merged


class Sent(AboutTasks):
    """The inputs of these tasks, and the common inputs of these trees, are in the run's folder."""

    trees: list[str]
    restored: dict[str, list[str]] = {}  # noqa: RUF012  # Single common inputs that were gone, by tree.
    checkpoints: dict[str, tuple[Input, ...]] = {}  # noqa: RUF012  # By uid.
    site: str = ""
    brought: dict[str, tuple[Input, ...]] = {}  # noqa: RUF012  # By uid.

    def apply(self, state: State) -> None:
        stock = state.stock_at(self.site)
        for task in self.tasks(state) if state.consumers or self.brought else ():
            task.brought = self.brought.get(task.uid, ())
            for other in (each for site, each in state.open_runs.items() if site != self.site and task.spec.flow.feeds):
                other.stock.tasks.discard(task.id)  # What was brought for it there is forgotten.
        for tree, names in self.restored.items():
            if still_gone := stock.lacks.pop(tree, set()).difference(names):
                stock.lacks[tree] = still_gone
            for task in state.tasks.values():  # What tasks had added to those files went with them.
                if task.tree == tree and task.part and task.part.due and not task.part.wrote.keys().isdisjoint(names):
                    task.part.is_lost = True
        stock.trees.update(self.trees)
        stock.tasks.update(task.id for task in self.tasks(state))
        for uid, inputs in self.checkpoints.items():
            state.tasks[uid].checkpoint = state.tasks[uid].checkpoint._replace(sent=inputs)


class Uncollected(AboutTasks):
    """The local results are missing or in doubt, and the remote ones are still there."""

    def apply(self, state: State) -> None:
        for uid in self.uids:
            state.move(state.tasks[uid], Phase.FINISHED)


class Fetching(AboutTasks):
    """Their files are about to come home, so one that differs after a crash is no edit."""

    def apply(self, state: State) -> None:
        for uid in self.uids:
            state.tasks[uid].fetching = True


class CommonFetching(Entry):
    """The same for the common outputs."""

    def apply(self, state: State) -> None:
        state.common_fetching = True


class Arrived(Entry):
    """A large file has come home whole, ahead of the rest of its task."""

    path: str
    mtime: int

    def apply(self, state: State) -> None:
        state.arrived[self.path] = self.mtime


class Stayed(Entry):
    """These remote outputs are under `keep_root`."""

    results: dict[str, KeptResult]  # By uid.

    def apply(self, state: State) -> None:
        for uid, result in self.results.items():
            state.tasks[uid].kept = result


class Collected(Entry):
    files: dict[str, Files]  # By uid.

    def apply(self, state: State) -> None:
        state.arrived.clear()
        for uid, files in self.files.items():
            task = state.tasks[uid]
            _note_home(state, task, files)
            if task.phase is not Phase.COLLECTED:
                state.move(task, Phase.COLLECTED)
                task.is_unsynced = task.is_unannounced = True
                state.reindex(task)


def _note_home(state: State, task: TaskState, files: Files) -> None:
    if earlier := merged(task.made, task.files):
        names = dict(files)
        task.made = tuple(each for each in earlier if each[0] not in names)
    task.files, task.fetching = files, False
    state.writers.append(task)


class LogsCollected(Collected):
    """What failed tasks left is home."""

    stderr: dict[str, str]

    def apply(self, state: State) -> None:
        state.arrived.clear()
        for uid, files in self.files.items():
            if (task := state.tasks.get(uid)) and task.logs_are_due:
                _note_home(state, task, files)
                task.stderr, task.logs_are_due, task.is_unannounced = self.stderr[uid], False, True
                state.reindex(task)


class CheckpointsCollected(Entry):
    files: dict[str, Files]  # By uid.
    set_aside: list[str] = []  # noqa: RUF012  # The uids of those that may be torn, and left the older ones in place.
    partial: list[str] = []  # noqa: RUF012  # Of those of which only a part came, which is of no use.

    def apply(self, state: State) -> None:
        state.arrived.clear()
        for task in (state.tasks[uid] for uid in self.set_aside):
            task.checkpoint, task.fetching = task.checkpoint._replace(is_remote=False), False
        for uid, files in self.files.items():
            task = state.tasks[uid]
            home = () if uid in self.partial else files or task.checkpoint.home
            task.checkpoint, task.fetching = Checkpoint(home=home), False
            task.made = merged(task.made, files)
            state.writers.append(task)


class Finding(NamedTuple):
    """What an attempt did to the user's own files. See `TaskState` for the first three."""

    made: Files = ()
    rewrote: Files = ()
    doubts: Files = ()
    unit: Files = ()  # Its checkpoint and its outputs so far, if it has saved one.


class Audited(Entry):
    findings: dict[str, Finding]  # By uid, of old versions too.

    def apply(self, state: State) -> None:
        old = {task.uid: task for task in state.unaudited if task.is_dropped}
        for uid, found in self.findings.items():
            task = old.get(uid) or state.tasks[uid]
            task.made, task.rewrote = merged(task.made, found.made), merged(task.rewrote, found.rewrote)
            task.doubts, task.is_unaudited = merged(task.doubts, found.doubts), False
            if found.unit:
                task.checkpoint = Checkpoint(home=found.unit, was_saved=True)
            state.writers.append(task)
            state.reindex(task)


class Byproducts(Entry):
    files: dict[str, int]

    def apply(self, state: State) -> None:
        state.byproducts.update(self.files)


class MadeExecutable(Entry):
    digests: dict[str, str]

    def apply(self, state: State) -> None:
        state.made_executable.update(self.digests)


class PartsCleared(Entry):
    """These common outputs have been set aside, so they hold nobody's part."""

    paths: list[str]

    def apply(self, state: State) -> None:
        cleared = set(self.paths)
        for part in (task.part for task in state.versions if task.part):
            part.wrote = {path: time for path, time in part.wrote.items() if path not in cleared}
            part.tried = part.tried and tuple(path for path in part.tried if path not in cleared)
            part.expected = part.expected and tuple(path for path in part.expected if path not in cleared)
        for path in cleared:
            state.common_files.pop(path, None)


class PartsKept(AboutTasks):
    """Nothing of their earlier attempts is in the common outputs: it was lost, or the user has said so."""

    def apply(self, state: State) -> None:
        for task in self.tasks(state):
            if part := task.part:
                part.tried, part.expected = (), part.expected if task.is_done else ()


class PartsDue(AboutTasks):
    """Their part of the common outputs is missing here, and still in the run's folder."""

    def apply(self, state: State) -> None:
        for uid in self.uids:
            if part := state.tasks[uid].part:
                part.due = True


class LogOffsets(Entry):
    offsets: dict[str, tuple[LogOffset, ...]]  # By uid.

    def apply(self, state: State) -> None:
        for uid, offsets in self.offsets.items():
            state.tasks[uid].log_offsets = offsets


class CommonCollected(Entry):
    files: dict[str, int]
    whole: bool  # Each pattern matched something.
    parts: dict[str, list[str]]  # The paths that are each task's, by uid.
    shared_parts: list[tuple[list[str], list[str]]]  # Uids, and the paths that may be any of those tasks'.
    stale: list[tuple[str, str]] | None  # Tree and path. None while it is too early to judge the old versions' parts.
    moved: list[str]
    site: str = ""

    def apply(self, state: State) -> None:
        state.arrived.clear()
        state.common_files.update(self.files)
        state.common_due, state.common_fetching = not self.whole, False
        for path in self.moved:
            state.common_files.pop(path, None)
        for uid, paths in self.parts.items():
            if part := state.tasks[uid].part:
                part.wrote = {path: part.wrote[path] for path in paths}
                part.files, part.due, part.is_lost = _at_home(state, paths), False, False
                part.expected = None if part.expected is None else tuple(paths)
                state.writers.append(state.tasks[uid])
        for uids, paths in self.shared_parts:
            maybe = state.share(_at_home(state, paths))
            for task in (state.tasks[uid] for uid in uids):
                if task.part:
                    task.part.maybe = maybe
                    state.writers.append(task)
        if self.stale is not None:
            state.open_runs[self.site].stale_common.update(self.stale)
            for task in list(state.old_parts):
                assert task.part
                task.part.is_old = False
                state.reindex(task)


def _at_home(state: State, paths: list[str]) -> Files:
    return tuple((path, state.common_files[path]) for path in paths if path in state.common_files)


class Synced(Entry):
    """Everything collected so far is on the disk itself."""

    def apply(self, state: State) -> None:
        for task in state.unsynced:
            task.is_unsynced = False
        state.unsynced.clear()
