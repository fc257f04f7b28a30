"""A result counts while its files say so: they are still there, and no other task has written over them."""

from __future__ import annotations

import contextlib
import functools
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence

from dispatcher.engine.session import Session
from dispatcher.helpers import paths
from dispatcher.helpers.lookup import Patterns
from dispatcher.record.record import Record
from dispatcher.record.rows import TaskState
from dispatcher.record.state import State
from dispatcher.record.values import Files, Phase


class Results:
    def __init__(
        self, session: Session, neighbours: Sequence[Record], ours: set[TaskState | None], has_copies: bool
    ) -> None:
        self._has_copies, self._root = has_copies, str(session.request.work_dir)
        self._request, self._state, self._ours = session.request, session.state, ours
        self._states = [session.state, *(record.state for record in neighbours)]
        self._shared_faults: dict[int, str] = {}

    def fault_in_own_files(self, task: TaskState) -> str:
        spec = task.spec
        for name, mtime in task.files:
            is_log = name in (spec.outlog, spec.errlog)
            if is_log and not paths.covers(spec.results, name):
                continue  # It came along only to replace that of a failure.
            # Every command in a folder appends to its logs.
            if fault := self._fault(task, paths.join(spec.folder, name), 0 if is_log else mtime):
                return fault.format(name)
        return ""

    def fault_in_part(self, task: TaskState) -> str:
        """The same for its part of the common outputs, once that has come home."""
        if task.part is None or task.part.due:
            return ""
        shared = task.part.maybe
        if shared not in self._shared_faults:  # Thousands of tasks may have one and the same.
            self._shared_faults[shared] = self._fault_in_common(task, self._state.shared_parts[shared])
        return self._fault_in_common(task, task.part.files) or self._shared_faults[shared] or self._replaced(task)

    def _replaced(self, task: TaskState) -> str:
        """By a copy that came home later from tasks that ran without this one, and that had not been given its part."""
        for path, mtime in task.part.files if task.part and self._has_copies else ():
            later = {state.common_files.get(path) for state in self._states} - {mtime, None}
            if later and path not in self._common_inputs and paths.covers(self._request.backward_common, path):
                with contextlib.suppress(OSError):
                    if os.stat(self._request.work_dir / path).st_mtime_ns in later:
                        return f"another task has replaced {path}"
        return ""

    @functools.cached_property
    def _common_inputs(self) -> set[str]:
        return {file.path for tree in self._state.trees.values() for file in tree.common}

    def _fault_in_common(self, task: TaskState, files: Files) -> str:
        for path, mtime in files:
            fault = self._fault(task, path, mtime)
            if fault and path in self._state.common_files and paths.covers(self._request.backward_common, path):
                return fault.format(path)
        return ""

    def _fault(self, task: TaskState, path: str, mtime: int) -> str:
        try:
            now = os.stat(f"{self._root}/{path}").st_mtime_ns
        except OSError:
            return "{} is gone"
        if mtime and now != mtime and self._was_written_over(task, path, mtime, now):
            return "another task has replaced {}"
        return ""  # Its user may edit a result.

    def _was_written_over(self, task: TaskState, path: str, mtime: int, now: int) -> bool:
        ran_at = task.job_created
        for brought, other_ran_at in self._others.brought.get(path, {}).items():
            if brought == now or (other_ran_at > ran_at and brought != mtime):
                return True
        # One that has not finished has no list of its files. In place, it may have written any of its outputs.
        return self._others.latest_unfinished_writer(path) > ran_at

    @functools.cached_property
    def _others(self) -> _Others:
        """Every version of every task of the work dir that is not in this submission."""
        ours = {task.first_uid for task in self._state.tasks.values() if task in self._ours}
        known = ((task, state) for state in self._states for task in state.versions if task.job or not task.is_dropped)
        return _Others({task: state for task, state in known if task.first_uid not in ours})


class _Others:
    """What some tasks wrote, each time with when the latest of their jobs was submitted."""

    def __init__(self, tasks: Mapping[TaskState, State]) -> None:
        self.brought: dict[str, dict[int, float]] = defaultdict(dict)  # By path and modification time.
        self._declared: dict[tuple[str, str], float] = {}  # By folder and pattern.
        self._in_parts: dict[str, float] = {}
        seen_lists = set()
        for task in sorted(tasks, key=lambda task: task.job_created, reverse=True):
            folder, ran_at = task.spec.folder, task.job_created
            files = {paths.join(folder, name): mtime for name, mtime in task.earlier_files + task.files}
            if task.part:
                shared = (tasks[task], task.part.maybe)  # Thousands may have the same.
                maybe = () if shared in seen_lists else tasks[task].shared_parts[task.part.maybe]
                seen_lists.add(shared)
                files = dict(maybe + task.part.files) | files
            for path, mtime in files.items():
                self.brought[path].setdefault(mtime, ran_at)
            if task.phase is not Phase.COLLECTED:
                for pattern in task.spec.results:
                    self._declared.setdefault((folder, pattern), ran_at)
                for path in task.part.wrote if task.part else ():
                    self._in_parts.setdefault(path, ran_at)
        self._patterns = Patterns(self._declared)

    def latest_unfinished_writer(self, path: str) -> float:
        return max([self._in_parts.get(path, 0), *(self._declared[each] for each in self._patterns.covering(path))])
