"""The work dir is the user's: what an incoming file may replace, and what is set aside first."""

from __future__ import annotations

import filecmp
import functools
import os
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping

from dispatcher.contexts.transfer import BLOCK, Gate
from dispatcher.engine.files.superseded import Superseded
from dispatcher.engine.session import Session, until_next_admission
from dispatcher.helpers import log, paths
from dispatcher.helpers.disk import digest_of_file, stamp_of
from dispatcher.model import Input
from dispatcher.record.rows import TaskState


class Neighbourhood:
    """What a download must know beyond its own tasks' files: the common ones, and those in folders that tasks share."""

    def __init__(self, session: Session) -> None:
        self.session = self._session = session
        self.superseded = Superseded(session.record)
        self.replaced_results = 0  # How many of the files that went there had come home earlier.

    @until_next_admission
    def inputs(self) -> Mapping[str, list[tuple[str, Input]]]:
        """Each with its tree, by path."""
        state, found = self.session.state, defaultdict(list)
        for tree in list(state.trees.values()):
            for file in tree.common:
                found[file.path].append((tree.id, file))
        for task in self._sharing:
            for file in task.spec.inputs:
                found[paths.join(task.spec.folder, file.path)].append((task.tree, file))
        return dict(found)

    @until_next_admission
    def results(self) -> dict[str, set[int]]:
        """The times that files had when they came home, by path."""
        found = defaultdict(set)
        for task in self._sharing:
            for name, mtime in task.stale + task.earlier_files + task.files:
                found[paths.join(task.spec.folder, name)].add(mtime)
        return found

    @until_next_admission
    def task_folders(self) -> set[str]:
        """With those above them."""
        found = {"."}
        for task in list(self.session.state.tasks.values()):
            folder = task.spec.folder
            while folder not in found:
                found.add(folder)
                folder = paths.parent(folder)
        return found

    @until_next_admission
    def _sharing(self) -> list[TaskState]:
        shared = self.session.shared_folders
        return (
            [task for task in list(self.session.state.tasks.values()) if task.spec.folder in shared] if shared else []
        )


class Landing(Gate):
    """For one download of these tasks' files, or of the common outputs of their tree."""

    def __init__(
        self, around: Neighbourhood, tasks: Iterable[TaskState], trees: Container[str], gently: bool = False
    ) -> None:
        """`gently` is for files that are no results: they replace only what is equal."""
        self._gently, self._spares_inputs = gently, False
        self._around, self._state, self._trees = around, around.session.state, trees
        self._by_folder: dict[str, list[TaskState]] = defaultdict(list)
        self._own_inputs: dict[str, Input] = {}
        for task in tasks:
            self._by_folder[task.spec.folder].append(task)
            self._spares_inputs |= around.session.request.wants_all_of(task.spec)  # Nobody said that it writes them.
            self._own_inputs.update((paths.join(task.spec.folder, file.path), file) for file in task.spec.inputs)
        self.received: Mapping[str, int] = {}  # The inbox's.
        self._set_aside: list[str] = []
        self._kept_out: list[str] = []

    def admit(self, path: str, incoming: str, target: str) -> bool:
        if self._is_an_input_as_hashed(path, incoming):
            return False  # The task left it alone, and its user may have edited it since.
        try:
            status = os.lstat(target)
        except FileNotFoundError:
            return True
        is_a_result = status.st_mtime_ns in self._times_as_a_result(path)
        if self._has_a_copy(path, incoming, target, is_a_result):
            return True
        if is_a_result or (path, status.st_mtime_ns) in self._around.session.results_of_other_records:
            self._around.superseded.take(path)
            self._around.replaced_results += 1
        else:
            self.set_aside(path)
        return True

    def make_way_for_folder(self, path: str) -> None:
        self.set_aside(path)

    def leads_to_a_task(self, path: str) -> bool:
        return path in self._around.task_folders

    def can_do_without(self, path: str, incoming: str | None) -> bool:
        """A folder of inputs may be a link out of the work dir, and an output such as `*` takes it in again."""
        if incoming is None:
            return bool(self._inputs_at(path)) or self._is_only_swept_in(path)
        if self._is_an_input_as_hashed(path, incoming):
            return True
        if not self._is_only_swept_in(path):
            return False
        self._around.superseded.keep_copy(path, incoming)
        self._kept_out.append(path)
        return True

    def _is_only_swept_in(self, path: str) -> bool:
        """Whether nothing asks for it but a wish for a task's whole folder."""
        tasks = [task for folder in paths.above(path.rstrip("/")) for task in self._by_folder.get(folder, ())]
        is_asked_for = paths.covers(self._around.session.request.backward_common, path)
        return (
            bool(tasks)
            and not is_asked_for
            and all(task.spec.results == task.spec.optional in ((), (".",)) for task in tasks)
        )

    def set_aside(self, path: str) -> None:
        self._around.superseded.take(path)
        self._set_aside.append(path)

    def close(self) -> None:
        if self._kept_out:
            log.warn(f"{log.some(self._kept_out)} would land behind a link, so it is in {self._around.superseded}")
        if self._set_aside:
            log.warn(
                f"{log.some(self._set_aside, 20)} was in the way of a result, and is now in {self._around.superseded}"
            )

    def _has_a_copy(self, path: str, incoming: str, target: str, is_a_result: bool) -> bool:
        """Whether nothing is lost if `incoming` takes its place. A result may only have grown, as a shared log does."""
        if self._gently:
            return is_equal(incoming, target)
        is_contained = _begins_with(incoming, target) if is_a_result else is_equal(incoming, target)
        return is_contained or (not self._spares_inputs and self._is_an_input_as_hashed(path, target))

    def _times_as_a_result(self, path: str) -> set[int]:
        times = {
            known[path] for known in (self.received, self._state.arrived, self._state.common_files) if path in known
        }
        times |= self._around.results.get(path, set())
        if (mtime := self._own_results.get(path)) is not None:
            times.add(mtime)
        return times - {0}

    @functools.cached_property
    def _own_results(self) -> dict[str, int]:
        return {
            paths.join(folder, name): mtime
            for folder, tasks in self._by_folder.items()
            for task in tasks
            for name, mtime in task.stale + task.earlier_files + task.files
        }

    def _inputs_at(self, path: str) -> list[Input]:
        found = [file for tree, file in self._around.inputs.get(path, ()) if tree in self._trees]
        return [*found, self._own_inputs[path]] if path in self._own_inputs else found

    def _is_an_input_as_hashed(self, path: str, file: str) -> bool:
        if not (inputs := self._inputs_at(path)) or not os.path.isfile(file):
            return False
        status = os.stat(file)
        alike = [each for each in inputs if each.size == status.st_size]
        if any(each.stamp == stamp_of(status) for each in alike):
            return True
        return bool(alike) and digest_of_file(file) in {each.digest for each in alike}


def is_equal(one: str, other: str) -> bool:
    filecmp.clear_cache()  # It goes by names and times, and an incoming file's name is used again and again.
    return os.path.isfile(other) and filecmp.cmp(one, other, shallow=False)


def _begins_with(whole: str, part: str) -> bool:
    if not os.path.isfile(part) or os.path.getsize(part) > os.path.getsize(whole):
        return False
    with open(whole, "rb") as one, open(part, "rb") as other:
        while block := other.read(BLOCK):
            if one.read(len(block)) != block:
                return False
    return True


class Aside(Gate):
    """Lets nothing in. What differs from the work dir's own goes to `superseded/`."""

    def __init__(self, superseded: Superseded) -> None:
        self._superseded = superseded
        self.paths: list[str] = []

    def admit(self, path: str, incoming: str, target: str) -> bool:
        if not is_equal(incoming, target):
            self._superseded.keep_copy(path, incoming)
            self.paths.append(path)
        return False
