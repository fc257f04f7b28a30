"""In place, logs are appended to. This tells where the part of a task's present version begins."""

from __future__ import annotations

import contextlib
import os
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path

from dispatcher.helpers import shared_disk
from dispatcher.record import entries
from dispatcher.record.entries import Entry
from dispatcher.record.rows import TaskState
from dispatcher.record.values import LogOffset

_SAMPLE = 4096


def note_log_offsets(work_dir: Path, tasks: Iterable[TaskState]) -> list[Entry]:
    offsets = {}
    for task in tasks:
        found = [_offset(f"{work_dir}/{task.spec.folder}/{name}", name) for name in task.spec.logs]
        if any(found):
            offsets[task.uid] = tuple(filter(None, found))
    return [entries.LogOffsets(offsets)] if offsets else []


def _offset(path: str, name: str) -> LogOffset | None:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        status = os.fstat(file.fileno())
        file.seek(max(0, status.st_size - _SAMPLE))
        if end := file.read(min(status.st_size, _SAMPLE)):
            return LogOffset(name, status.st_size, status.st_mtime_ns, zlib.crc32(end))
    return None


def start_of_own_part(work_dir: Path, task: TaskState, name: str, read_from: Callable[[int], bytes | None]) -> int:
    """Where a log ended before the task ran; 0 if it has been written anew since."""
    for before in (each for each in task.log_offsets if each.name == name):
        length = min(before.size, _SAMPLE)
        sample = read_from(before.size - length) or b""
        if zlib.crc32(sample[:length]) == before.crc:
            with contextlib.suppress(OSError):
                if (
                    len(sample) > length
                    or shared_disk.status(work_dir / task.spec.folder / name).st_mtime_ns == before.mtime
                ):
                    return before.size
    return 0
