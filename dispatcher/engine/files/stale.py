"""Files that came home earlier, and that the task as it is now did not make."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping

from dispatcher.engine.files.holding import Holding
from dispatcher.engine.files.superseded import Superseded
from dispatcher.engine.session import Session, until_next_admission
from dispatcher.helpers import log, paths
from dispatcher.helpers.disk import disk_errors
from dispatcher.record.rows import TaskState
from dispatcher.record.values import Files, StaleOutputs

FAILURE_FILE = "tag_failure_"


class StaleFiles:
    """A file leaves its place only after a true edit, if the old version made it and nobody has a use for it."""

    def __init__(self, session: Session, holding: Holding, superseded: Superseded) -> None:
        self._session, self._superseded = session, superseded
        self._work_dir = session.request.work_dir
        self._may_move = holding.has_copies and session.request.options.stale_outputs is StaleOutputs.MOVE

    def after_download(self, home: Mapping[TaskState, Files], succeeded: bool) -> None:
        """`home` has the files that came for each task just now."""
        movable: dict[str, int] = {}
        staying: dict[str, int] = {}
        for task, files in home.items():
            if not task.stale and not task.earlier_files:
                continue
            current = {*dict(files), *(each.path for each in task.spec.inputs)}
            for earlier, found in ((task.stale, movable), (task.earlier_files if succeeded else (), staying)):
                for name, mtime in earlier:
                    if name not in current and not name.endswith("/"):
                        found[paths.join(task.spec.folder, name)] = mtime
        self.clear_away(movable, staying)

    def clear_away(self, movable: Mapping[str, int], staying: Mapping[str, int]) -> list[str]:
        """Each file comes with the time that it had when it came home. Returns those that were moved."""
        moved, left = [], []
        for path, mtime in {**staying, **movable}.items():
            try:
                is_untouched = os.lstat(self._work_dir / path).st_mtime_ns == mtime
            except OSError:
                continue
            if is_untouched and path.rpartition("/")[2].startswith(FAILURE_FILE):
                with contextlib.suppress(OSError):
                    os.unlink(self._work_dir / path)  # The driver wrote it, and it is no longer true.
            elif path in self._in_use:
                continue
            elif self._may_move and is_untouched and path in movable:
                with disk_errors(self._work_dir):
                    self._superseded.take(path)
                moved.append(path)
            else:
                left.append(path)
        if moved:
            files = log.count(len(moved), "file")
            log.warn(f"moved {files} that only an earlier version made to {self._superseded}: {log.some(moved)}")
        if left:
            log.warn(f"left in place, although an earlier version or attempt made them: {log.some(left)}")
        return moved

    @until_next_admission
    def _in_use(self) -> set[str]:
        """What a listed task reads, or shares a folder with and has as a result."""
        state, shared = self._session.state, self._session.shared_folders
        used = {each.path for tree in {task.tree for task in state.listed} for each in state.trees[tree].common}
        for task in state.listed:
            if task.spec.folder in shared:
                names = [*(each.path for each in task.spec.inputs), *dict(task.files)]
                used.update(paths.join(task.spec.folder, name) for name in names)
        return used
