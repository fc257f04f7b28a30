"""In place, tasks write over what is in the work dir. So what has the name of an output is copied first.

A copy, as the task may also read the file, or leave it alone. Then the copy goes again when the run is complete.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Container, Iterable

from dispatcher.engine.files import in_place
from dispatcher.engine.files.landing import is_equal
from dispatcher.engine.files.superseded import Superseded
from dispatcher.engine.session import Session
from dispatcher.helpers import log, paths
from dispatcher.helpers.disk import disk_errors
from dispatcher.helpers.lookup import Globber
from dispatcher.record.rows import TaskState


class SafetyCopies:
    def __init__(self, session: Session, run_id: str) -> None:
        self._session, self._work_dir = session, session.request.work_dir
        self._superseded = Superseded(session.record, f"before-{run_id}")
        self._looked_at: set[tuple[str, str]] = set()  # Folders and patterns. What matches later is this run's.
        self._copies: dict[str, list[str]] = defaultdict(list)  # By path in the work dir.
        for path, copy in self._superseded.files():
            self._copies[path].append(copy)

    def make_for(self, tasks: Iterable[TaskState]) -> None:
        """Just before they are submitted. A retry meets only what the attempt before it has left."""
        state, globber = self._session.state, Globber()
        common: dict[str, set[str]] = {}
        with disk_errors(self._superseded):
            for task in (each for each in tasks if each.attempts == each.attempts_before):
                if task.tree not in common:
                    common[task.tree] = {each.path for each in state.trees[task.tree].common}
                    if not state.common_due:
                        self._copy(".", self._session.request.backward_common, common[task.tree], None, globber)
                self._copy(
                    task.spec.folder, task.spec.results + task.spec.checkpoints, common[task.tree], task, globber
                )
            self._superseded.sync()

    def _copy(
        self, folder: str, patterns: Iterable[str], common: Container[str], task: TaskState | None, globber: Globber
    ) -> None:
        for pattern in (each for each in patterns if (folder, each) not in self._looked_at):
            if folder == "." or folder in self._session.shared_folders:
                self._looked_at.add((folder, pattern))
            inputs = {each.path for each in task.spec.inputs} if task else ()
            for name, status in paths.expand(f"{self._work_dir}/{folder}", pattern, globber=globber):
                path = paths.join(folder, name)
                is_appended_to = name != pattern and (paths.is_facade_log(name) or (task and name in task.spec.logs))
                if name.endswith("/") or name in inputs or path in common or is_appended_to or not status.st_size:
                    continue
                file = f"{self._work_dir}/{path}"
                if not self._is_its_own(task, status) and not any(is_equal(each, file) for each in self._copies[path]):
                    self._copies[path].append(self._superseded.keep_copy(path, file))

    def _is_its_own(self, task: TaskState | None, status: os.stat_result) -> bool:
        """Whether a task that failed, and is run again, has left the file."""
        if task is None or task.attempt is None or task.job is None:
            return False
        start, end = in_place.span_of(task, self._session.state)
        return start <= status.st_mtime <= min(end, self._session.state.jobs[task.job].closed or end)

    def settle(self, is_complete: bool) -> None:
        """Say which files were written over."""
        replaced = []
        with disk_errors(self._superseded):
            for path, copy in list(self._superseded.files()):
                if not (paths.is_in_ours(path) or is_equal(copy, f"{self._work_dir}/{path}")):
                    replaced.append(path)
                elif is_complete:
                    self._superseded.drop(copy)
        if replaced:
            log.info(f"tasks wrote over {log.some(sorted(set(replaced)))}; what was there is in {self._superseded}")
