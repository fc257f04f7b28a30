"""Entries about files going out and coming home."""

from __future__ import annotations

from dispatcher.model import Input
from dispatcher.record.entries.base import AboutTasks, Entry
from dispatcher.record.state import State
from dispatcher.record.values import Checkpoint, Files, LogOffset, Phase


class Sent(AboutTasks):
    """The inputs of these tasks, and the common inputs of these trees, are in the run's folder."""

    trees: list[str]
    restored: dict[str, list[str]] = {}  # noqa: RUF012  # Single common inputs that were gone, by tree.
    checkpoints: dict[str, tuple[Input, ...]] = {}  # noqa: RUF012  # By uid.

    def apply(self, state: State) -> None:
        for tree, names in self.restored.items():
            state.trees[tree].lacks.difference_update(names)
            for task in state.tasks.values():  # What tasks had added to those files went with them.
                if task.tree == tree and task.part and task.part.due and not task.part.wrote.keys().isdisjoint(names):
                    task.part.is_lost = True
        for tree in self.trees:
            state.trees[tree].sent = True
        for uid in self.uids:
            state.tasks[uid].sent = True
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


class Collected(Entry):
    files: dict[str, Files]  # By uid.

    def apply(self, state: State) -> None:
        state.arrived.clear()
        for uid, files in self.files.items():
            task = state.tasks[uid]
            task.files, task.stale, task.leftovers, task.fetching = files, (), (), False
            if task.phase is not Phase.COLLECTED:
                state.move(task, Phase.COLLECTED)
                state.unsynced.append(task)
                state.unannounced[task.uid] = task


class LogsCollected(Collected):
    """What failed tasks left is home."""

    stderr: dict[str, str]

    def apply(self, state: State) -> None:
        state.arrived.clear()
        for uid, files in self.files.items():
            if task := state.logs_due.pop(uid, None):
                task.files, task.stale, task.fetching = files, (), False
                task.stderr = self.stderr[uid]
                state.unannounced[task.uid] = task


class CheckpointsCollected(Entry):
    files: dict[str, Files]  # By uid.
    set_aside: list[str] = []  # noqa: RUF012  # The uids of those that may be torn, and left the older ones in place.

    def apply(self, state: State) -> None:
        state.arrived.clear()
        for task in (state.tasks[uid] for uid in self.set_aside):
            task.checkpoint, task.fetching = task.checkpoint._replace(is_remote=False), False
        for uid, files in self.files.items():
            task = state.tasks[uid]
            task.checkpoint, task.fetching = Checkpoint(home=files or task.checkpoint.home), False
            task.leftovers = tuple(dict(task.leftovers + files).items())


class UsedUp(Entry):
    names: dict[str, tuple[str, ...]]  # By uid.

    def apply(self, state: State) -> None:
        for uid, names in self.names.items():
            state.tasks[uid].used_up = names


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
        for uids, paths in self.shared_parts:
            files = _at_home(state, paths)
            for part in filter(None, (state.tasks[uid].part for uid in uids)):
                part.maybe = files
        if self.stale is not None:
            state.stale_common.update(self.stale)
            state.old_parts.clear()


def _at_home(state: State, paths: list[str]) -> Files:
    return tuple((path, state.common_files[path]) for path in paths if path in state.common_files)


class Synced(Entry):
    """Everything collected so far is on the disk itself."""

    def apply(self, state: State) -> None:
        state.unsynced.clear()
