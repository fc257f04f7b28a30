"""For tasks that work on the user's own files, where nothing was copied at the time that it was hashed."""

from __future__ import annotations

import contextlib
import math
import os
import posixpath
import time
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

from dispatcher.engine.session import Session, until_next_admission
from dispatcher.helpers import log, paths
from dispatcher.helpers.disk import digest_of_file, stamp_of
from dispatcher.helpers.lookup import Patterns
from dispatcher.model import Input
from dispatcher.record import entries
from dispatcher.record.entries import Entry, Row
from dispatcher.record.rows import JobState, TaskState
from dispatcher.record.state import State
from dispatcher.record.values import LogOffset

CLOCK_SKEW = 5.0  # Between a compute node and the file server.
_TICK = 0.02  # File times come from a clock that advances in ticks.
_SAMPLE = 4096


def span_of(task: TaskState, state: State) -> tuple[float, float]:
    """When the task last ran, as file times would show it."""
    attempt = task.attempt
    if attempt is None or task.job is None:
        return 0, math.inf
    has_our_clock = (
        state.jobs[task.job].host == state.home.host and attempt.start % 1
    )  # An old bash gives whole seconds.
    slack = 0.0 if has_our_clock else CLOCK_SKEW
    return attempt.start - slack - _TICK, attempt.end + slack if attempt.end else math.inf


def was_removed_later(work_dir: Path, path: str, end: float) -> bool:
    """Whether the folder that a missing file was in has changed since a task ended."""
    while path != ".":
        path = paths.parent(path.rstrip("/"))
        with contextlib.suppress(OSError):
            return os.stat(work_dir / path).st_mtime > end
    return False


class _Fate(Enum):
    AS_HASHED = "it is as it was hashed"
    GONE = "it is gone"
    IN_DOUBT = "it differs, or was written while the task ran"
    PUT_BACK = "it was written after the task had ended, and is as it was hashed again"


@dataclass
class Findings:
    entries: list[Entry] = field(default_factory=list)
    to_repeat: dict[TaskState, str] = field(default_factory=dict)  # With the input that is the reason.


class Drift:
    """A result must not be filed under a hash of inputs that its task may never have read."""

    def __init__(self, session: Session) -> None:
        self._session, self._work_dir = session, session.request.work_dir
        self._digests: dict[tuple[str, int], str] = {}
        self._said: set[str] = set()
        self._touched: set[str] = set()

    def examine(self, tasks: list[TaskState]) -> Findings:
        trees, found = self._session.state.trees, Findings()
        touched = {
            tree: [
                each
                for each in trees[tree].common
                if self._is_touched(each.path, each) and not self._is_output(each.path)
            ]
            for tree in {task.tree for task in tasks}
        }
        rows, used_up, doubted = [], {}, set[str]()
        for task in tasks:
            fates = self._fates(task, touched[task.tree])
            if not fates:
                continue
            if put_back := [each.path for each, fate in fates if fate is _Fate.PUT_BACK]:
                found.to_repeat[task] = put_back[0]
                continue
            if gone := [each.path for each, fate in fates if fate is _Fate.GONE and self._used_up(task, each)]:
                used_up[task.uid] = tuple(gone)
            if in_doubt := [each for each, fate in fates if fate is _Fate.IN_DOUBT]:
                doubted.update(posixpath.normpath(paths.join(task.spec.folder, each.path)) for each in in_doubt)
                rows.append(_with_blank_digests(task, in_doubt))
        if new := sorted(doubted - self._said):
            log.warn(f"{log.some(new)} changed during the run, so the next run will not trust the tasks that read it")
            self._said.update(new)
        if new := sorted(self._touched - self._said):
            log.warn(f"{log.some(new)} was touched during the run; if you edited it and put it back, use rerun")
            self._said.update(new)
        if rows:
            found.entries.append(entries.TasksAmended(rows))
        if used_up:
            found.entries.append(entries.UsedUp(used_up))
        return found

    def _fates(self, task: TaskState, common: list[Input]) -> list[tuple[Input, _Fate]]:
        """Of the inputs that are not as they were, each with its path from the task's folder."""
        folder, fates = task.spec.folder, []
        for each in task.spec.inputs:
            path = paths.join(folder, each.path)
            if not self._is_touched(path, each):
                continue
            is_own_output = _writes(task, each.path) and not only_a_wildcard_covers(task, each.path)
            is_output = is_own_output or self._is_common_output(path)
            fate = self._fate(task, path, each, is_shared=folder in self._session.shared_folders)
            if fate is _Fate.GONE or not is_output:
                fates.append((each, fate))
        for each in common:
            if (fate := self._fate(task, each.path, each, is_shared=True)) is not _Fate.GONE:
                fates.append((each._replace(path=posixpath.relpath(each.path, folder)), fate))
        return [pair for pair in fates if pair[1] is not _Fate.AS_HASHED]

    def _is_touched(self, path: str, file: Input) -> bool:
        try:
            return stamp_of(os.stat(f"{self._work_dir}/{path}")) != file.stamp and bool(file.digest)
        except OSError:
            return True

    def _fate(self, task: TaskState, path: str, file: Input, is_shared: bool) -> _Fate:
        try:
            status = os.stat(self._work_dir / path)
            key = (path, stamp_of(status))
            if key not in self._digests:
                self._digests[key] = digest_of_file(f"{self._work_dir}/{path}")
        except OSError:
            return _Fate.GONE
        if self._digests[key] != file.digest:
            return _Fate.IN_DOUBT
        start, end = span_of(task, self._session.state)
        if not max(start, task.submitted) < status.st_mtime <= time.time():
            if max(start, task.submitted) < status.st_ctime:
                self._touched.add(path)  # By `cp -p` or `mv` from a backup, but `chmod` and `ln` look the same.
            return _Fate.AS_HASHED
        # Another task, or a set-up, may write a shared file anew each time. Running again would then never end.
        if status.st_mtime <= end or (is_shared and self._was_a_job_running(status.st_mtime)):
            return _Fate.IN_DOUBT
        return _Fate.PUT_BACK

    def _was_a_job_running(self, when: float) -> bool:
        return any(_was_running(job, when) for job in list(self._session.state.jobs.values()))

    def _used_up(self, task: TaskState, file: Input) -> bool:
        """Whether it may be the task that removed an input. Neighbours change a shared folder at any time."""
        _, end = span_of(task, self._session.state)
        if task.spec.folder in self._session.shared_folders:
            return True
        return not was_removed_later(self._work_dir, paths.join(task.spec.folder, file.path), end)

    def _is_common_output(self, path: str) -> bool:
        return paths.covers(self._session.request.backward_common, path)

    def _is_output(self, path: str) -> bool:
        return self._is_common_output(path) or self._written.covers(path)

    @until_next_admission
    def _written(self) -> Patterns:
        return Patterns((task.spec.folder, each) for task in self._session.state.listed for each in task.spec.writes)


def _was_running(job: JobState, when: float) -> bool:
    end = job.exit.time if job.exit else job.closed or math.inf
    return job.began is not None and job.began - _TICK <= when <= end + _TICK


def _with_blank_digests(task: TaskState, files: list[Input]) -> Row:
    """The next run then sees an edit, whatever the files hold by that time."""
    inputs = {each.path: each for each in task.spec.inputs}
    inputs.update((each.path, each._replace(digest="", stamp=0)) for each in files)
    return Row.of(task)._replace(key=f"{task.key}~", spec=task.spec._replace(inputs=tuple(inputs.values())))


def only_a_wildcard_covers(task: TaskState, name: str) -> bool:
    """For an input that the task lists by name: an output such as `*` does not say that the task writes to it."""
    if name not in task.spec.forward or not _writes(task, name):
        return False
    return not paths.covers((each for each in task.spec.writes if each != "." and not paths.is_glob(each)), name)


def _writes(task: TaskState, name: str) -> bool:
    return paths.covers(task.spec.writes, name)


def note_log_offsets(work_dir: Path, tasks: Iterable[TaskState]) -> list[Entry]:
    """Logs are appended to, so note how much of each was there before this version of its task."""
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
                if len(sample) > length or (work_dir / task.spec.folder / name).stat().st_mtime_ns == before.mtime:
                    return before.size
    return 0
