"""Records under a record root whose work dir is no more. They cannot follow it to another disk."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from pathlib import Path

from dispatcher.errors import RecordError
from dispatcher.helpers import log
from dispatcher.helpers.paths import RECORD_FOLDER
from dispatcher.model import TaskSpec
from dispatcher.record import journal
from dispatcher.record.folders import Folders
from dispatcher.record.record import Record
from dispatcher.record.values import Ending, Phase


def warn_of(work_dir: Path, is_ours: Callable[[TaskSpec], bool]) -> None:
    """For a work dir with no records. Whether it is that one moved, or a new one, only its user can tell."""
    for folder, label in Folders().left_behind():
        for path in sorted(folder.glob("*.jsonl")):
            with contextlib.suppress(OSError, RecordError):  # It may be a newer release's, or another user's.
                if jobs := _jobs_under_way(Record(path, Path(label.path)), is_ours):
                    log.warn(
                        f"these tasks were under way in {label.path}, which has since been moved, deleted or made "
                        f"anew, and they run again here. Its jobs ({log.some(jobs, 20)}) may still be live. To go on "
                        f"with that run instead, cancel this one and move {folder} to {work_dir / RECORD_FOLDER}"
                    )


def _jobs_under_way(record: Record, is_ours: Callable[[TaskSpec], bool]) -> list[str]:
    if journal.last_line(record.path).get("ending") == Ending.COMPLETE.value:  # Most are, and need no replay.
        return []
    state = record.catch_up().state
    tasks = (task for task in state.tasks.values() if task.phase in (Phase.LIVE, Phase.FINISHED))
    return sorted({state.jobs[task.job].id or task.job for task in tasks if task.job and is_ours(task.spec)})
