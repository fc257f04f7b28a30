"""A result counts while its files say so: the table under "Whose file it is" in docs/guarantees.md."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from dispatcher.engine.files.holding import Holding
from dispatcher.engine.ledger.audit import EDITED_SINCE
from dispatcher.engine.ledger.ledger import Kind, Role, is_as_hashed
from dispatcher.engine.resume.products import Products
from dispatcher.engine.session import Session
from dispatcher.helpers import paths
from dispatcher.helpers.shared_disk import status_of
from dispatcher.record.rows import TaskState
from dispatcher.record.values import Files


class Results:
    """Its methods say what is wrong, if anything."""

    def __init__(self, session: Session, holding: Holding, products: Products) -> None:
        self._request, self._state, self._root = session.request, session.state, str(session.request.work_dir)
        self._ledger, self._products, self._has_copies = holding.books.ledger, products, holding.has_copies
        self._has_originals = holding.has_originals
        self._shared_faults: dict[int, str] = {}

    def fault_in_own_files(self, task: TaskState) -> str:
        spec = task.spec
        for name, mtime in task.files + self._made_in_place(task):
            is_log = name in spec.logs
            if is_log and not paths.covers(spec.results, name):
                continue  # It came along only to replace that of a failure.
            # Every command in a folder appends to its logs.
            if fault := self._fault(task, paths.join(spec.folder, name), 0 if is_log else mtime):
                return fault.format(name)
        return next((f"{name} is as it was before the task rewrote it" for name in self.put_back(task)), "")

    def put_back(self, task: TaskState) -> Iterator[str]:
        """Outputs that are inputs too, and have their old content back. A copy comes home only if it differs."""
        results = dict(task.files)
        rewritten = dict(task.rewrote) if self._has_originals else results
        for file in (each for each in task.spec.inputs if each.path in rewritten and results.get(each.path)):
            status = status_of(path := f"{self._root}/{task.spec.folder}/{file.path}")
            if status and status.st_mtime_ns != results[file.path] and is_as_hashed(path, [file]):
                yield file.path

    def _made_in_place(self, task: TaskState) -> Files:
        """By a task whose result is all that it made. With copies, those are its files."""
        counts = task.spec.once and self._request.wants_all_of(task.spec) and not self._has_copies
        return (
            tuple(each for each in task.made if each[1] > EDITED_SINCE and not paths.is_cache(each[0]))
            if counts
            else ()
        )

    def fault_in_part(self, task: TaskState) -> str:
        """Of the common outputs, once that has come home, or in place once no fetch will look for it."""
        if task.part is None or (task.part.due and (self._has_copies or self._state.ran_in_this_run(task))):
            return ""
        if task.part.due:
            gone = (path for path in task.part.expected or () if not status_of(f"{self._root}/{path}"))
            return next((f"{path} is gone" for path in gone), "")
        shared = task.part.maybe
        if shared not in self._shared_faults:  # Thousands of tasks may have one and the same.
            self._shared_faults[shared] = self._fault_in_common(
                task, self._state.shared_parts[shared], is_its_own=False
            )
        return self._fault_in_common(task, task.part.files, is_its_own=True) or self._shared_faults[shared]

    def _fault_in_common(self, task: TaskState, files: Files, is_its_own: bool) -> str:
        for path, mtime in files:
            fault = self._fault(task, path, mtime) or (is_its_own and self._came_without_it(path, mtime))
            if fault and path in self._state.common_files and paths.covers(self._request.backward_common, path):
                return fault.format(path)
        return ""

    def _came_without_it(self, path: str, mtime: int) -> str:
        """A later copy, from tasks that had not been given this one's part as an input."""
        status = status_of(f"{self._root}/{path}")
        if not self._has_copies or not status or status.st_mtime_ns == mtime or path in self._common_inputs:
            return ""
        found = self._ledger.classify(path, None)
        return "another task has replaced {}" if found.kind is Kind.OTHERS and found.role is Role.COMMON else ""

    def _fault(self, task: TaskState, path: str, mtime: int) -> str:
        status = status_of(f"{self._root}/{path}")
        if status is None:
            return "{} is gone"
        if not mtime or status.st_mtime_ns == mtime:
            return ""
        found = self._ledger.classify(path, task)
        if found.kind is Kind.EARLIER:
            return "{} is an earlier version's"
        if not (other := found.writer) or task.family in other.earlier_readers:  # In an open run, it came later.
            return ""
        is_out_of_turn = found.kind is Kind.OTHERS and other.family in task.earlier_readers
        return "another task has replaced {}" if is_out_of_turn or not self._products.is_ours(other) else ""

    @functools.cached_property
    def _common_inputs(self) -> set[str]:
        return {file.path for tree in self._state.trees.values() for file in tree.common}
