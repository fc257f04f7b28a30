"""In place, a task may write over any file that a pattern among its outputs takes in. So those are copied first.

A copy, as the task may also read the file, or leave it alone. Then the copy goes again when the run is complete.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping

from dispatcher.engine.files.superseded import Superseded
from dispatcher.engine.ledger.ledger import Kind, Ledger
from dispatcher.engine.session import Session
from dispatcher.helpers import log, paths, shared_disk
from dispatcher.helpers.disk import disk_errors, is_equal
from dispatcher.helpers.lookup import Globber
from dispatcher.model import Input
from dispatcher.record.rows import TaskState


class SafetyCopies:
    def __init__(self, session: Session, ledger: Ledger, run_id: str) -> None:
        self._session, self._ledger, self._work_dir = session, ledger, session.request.work_dir
        self.superseded = Superseded(session.record, f"before-{run_id}")
        self._looked_at: set[tuple[str, str]] = set()  # Folders and patterns. What matches later is this run's.
        self._copies: dict[str, list[str]] = defaultdict(list)  # By path in the work dir.
        for path, copy in self.superseded.files():
            self._copies[path].append(copy)

    def make_for(self, tasks: Iterable[TaskState]) -> None:
        state, globber = self._session.state, Globber()
        common: dict[str, dict[str, Input]] = {}
        with disk_errors(self.superseded):
            for task in tasks:
                if task.tree not in common:
                    common[task.tree] = {each.path: each for each in state.trees[task.tree].common}
                    if not state.common_due:
                        self._copy(".", self._session.request.backward_common, common[task.tree], None, globber)
                self._copy(
                    task.spec.folder, task.spec.results + task.spec.checkpoints, common[task.tree], task, globber
                )
            self.superseded.sync()

    def _copy(
        self,
        folder: str,
        patterns: Iterable[str],
        common: Mapping[str, Input],
        task: TaskState | None,
        globber: Globber,
    ) -> None:
        inputs = {each.path for each in task.spec.inputs} if task else set()
        for pattern in (each for each in patterns if (folder, each) not in self._looked_at):
            if folder == "." or folder in self._session.shared_folders:
                self._looked_at.add((folder, pattern))
            for name, status in paths.expand(f"{self._work_dir}/{folder}", pattern, globber=globber):
                path, file = paths.join(folder, name), f"{self._work_dir}/{folder}/{name}"
                is_appended_to = name != pattern and (paths.is_facade_log(name) or (task and name in task.spec.logs))
                if name.endswith("/") or name in inputs or path in common or is_appended_to or not status.st_size:
                    continue
                is_its_own = task and self._ledger.classify(path, task).kind is Kind.RESULT
                if not is_its_own and not any(is_equal(each, file) for each in self._copies[path]):
                    self._copies[path].append(self.superseded.keep_copy(path, file))

    def settle(self, is_complete: bool) -> None:
        """Say which files were written over. What is there again need not be kept."""
        replaced = []
        with disk_errors(self.superseded):
            for path, copy in list(self.superseded.files()):
                if paths.is_in_ours(path) or is_equal(copy, f"{self._work_dir}/{path}"):
                    if is_complete:
                        self.superseded.drop(copy)
                elif copy in self._copies[path] and shared_disk.status_of(self._work_dir / path):
                    replaced.append(path)
        if replaced:
            log.info(f"tasks wrote over {log.some(sorted(set(replaced)))}; what was there is in {self.superseded}")
