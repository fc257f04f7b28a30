"""`tag_failure_<step>`, the mark in a failed task's folder that programs written for dpdispatcher look for."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from dispatcher.errors import FileError
from dispatcher.helpers import log, paths, shared_disk
from dispatcher.helpers.disk import disk_errors, make_folders
from dispatcher.model import Cause
from dispatcher.record.rows import TaskState
from dispatcher.record.values import Files

_PREFIX = "tag_failure_"
_CONTENTS = {cause: f"{cause.value}\n".encode() for cause in Cause}
_LONGEST = max(map(len, _CONTENTS.values()))


def write(work_dir: Path, task: TaskState) -> Files:
    """What a user or a task has put under that name stays, and marks the folder just as well."""
    assert task.failure
    path = work_dir / task.spec.folder / f"{_PREFIX}{task.failure.step}"
    try:
        with disk_errors(path.parent):
            if shared_disk.is_there(path) and not is_one(path):
                return ()
            make_folders(path.parent)
            draft = path.with_name(paths.partial_name(task.uid))  # One that a kill left empty would pass for a user's.
            draft.write_bytes(_CONTENTS[task.failure.cause])
            os.replace(draft, path)
            return ((path.name, shared_disk.status(path).st_mtime_ns),)
    except FileError as error:
        log.warn(f"{task.spec.folder} failed, and cannot be marked so: {error}")
        return ()


def is_one(path: Path) -> bool:
    """Whether it holds a cause and nothing else, so that replacing or removing it loses nobody's work."""
    if path.name.startswith(_PREFIX) and shared_disk.is_file(path) and not shared_disk.is_link(path):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return file.read(_LONGEST + 1) in _CONTENTS.values()
    return False
