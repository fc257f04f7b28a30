"""What jobs have left on a disk that the driver sees, to say when they ran and what a folder held: see script/marks.sh.

Times are those of files, in nanoseconds, and are compared only with those of other files.
"""

from __future__ import annotations

import bisect
import contextlib
import itertools
import math
import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from dispatcher.contexts.base import ShellContext
from dispatcher.engine.ledger.scopes import WHOLE_FOLDER
from dispatcher.engine.session import Session
from dispatcher.engine.target import Target
from dispatcher.helpers import paths, shared_disk
from dispatcher.helpers.disk import all_below
from dispatcher.helpers.shared_disk import status_of
from dispatcher.record.rows import JobState, TaskState
from dispatcher.script import layout

_SECOND = 10**9
_UNHEARD_FOR = 90 * _SECOND  # A job that is alive writes to its heartbeat more often.
_TIME = re.compile(r"^=(\d+)\.(\d{9})\d* (.+)", re.M)
_DIGEST = re.compile(r"^([0-9a-f]{32})[0-9a-f]{32}  (.+)", re.M)


class Span(NamedTuple):
    start: float
    end: float

    def holds(self, status: os.stat_result) -> bool:
        """`mv` gives a file an old modification time, and a copy of the work dir a new change time."""
        return self.start <= status.st_mtime_ns <= self.end or self.start <= status.st_ctime_ns <= self.end


class Seen(NamedTuple):
    """One of the user's files, as an attempt left it."""

    mtime: int
    digest: str  # Empty if it was not read.


class Mark(NamedTuple):
    tag: str
    time: int
    names: set[str]
    recent: set[str]  # Those that had been written since the run began.
    originals: dict[str, Seen]  # By their paths in the work dir.
    has_noted: bool


class Attempt(NamedTuple):
    span: Span
    before: set[str] | None  # The names in its scope. None if its job left no marks.
    after: set[str]
    recent: set[str] | None = None  # Those that had been written since the run began, if its job has said.
    is_whole: bool = True  # Its job has said when it ended.
    originals: Mapping[str, Seen] = {}
    has_noted: bool = False  # Without GNU find, its job cannot.


class Marks:
    def __init__(self, session: Session, target: Target) -> None:
        self._session, self._target = session, target

    def was_in_place(self, task: TaskState) -> bool:
        """It may have run on another machine than today's."""
        return self._target.context.in_place or shared_disk.is_folder(self._target.run_named(task.run).local_folder)

    def read(self, task: TaskState, moment: str) -> Mark | None:
        shared_disk.reach(path := self._path(task.run, layout.mark(task.uid, moment)))
        try:
            with open(path, "rb") as file:
                time, text = os.fstat(file.fileno()).st_mtime_ns, os.fsdecode(file.read())
        except OSError:
            return None
        tag, *lines = (line.replace("\x1f", "\n") for line in text.split("\n"))
        names, recent = {each[1:] for each in lines if each[:1] == "/"}, {each[2:] for each in lines if each[:1] == "+"}
        return Mark(tag, time, names, recent, _originals_in(text), "=" in lines)

    def write_end(self, task: TaskState, names: Iterable[str], time: int) -> None:
        """For an attempt that was killed. The next would take all that its user has put there since for its own."""
        path = self._path(task.run, layout.mark(task.uid, "end"))
        lines = (f"/{name}".replace("\n", "\x1f") for name in sorted(names, key=lambda name: name.split("/")))
        with contextlib.suppress(OSError):
            with open(path, "wb") as file:
                file.write(os.fsencode("\n".join([task.tag, *lines, ""])))
            os.utime(path, ns=(time, time))

    def remove(self, task: TaskState) -> None:
        for moment in ("0", "on", "end"):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._path(task.run, layout.mark(task.uid, moment)))

    def last_sign_of(self, job: JobState) -> float:
        """By when a job that is over had stopped for certain."""
        found = [status_of(self._path(job.run, name)) for name in (layout.events(job.name), layout.heartbeat(job.name))]
        latest = max((each.st_mtime_ns for each in found if each), default=math.inf)
        return latest if job.exit else latest + _UNHEARD_FOR

    def span_of(self, job: JobState, start: float | None) -> Span | None:
        """From a time in its events to its end. The time of their file says how far the two clocks are apart."""
        events = status_of(self._path(job.run, layout.events(job.name)))
        if events is None or start is None:
            return None
        ahead = events.st_mtime_ns - job.last_event * _SECOND if events.st_size == job.offset else 0
        is_over = job.exit or job.closed is not None
        return Span(start * _SECOND + ahead - _slack(start), self.last_sign_of(job) if is_over else math.inf)

    def busy_times(self) -> BusyTimes:
        return BusyTimes(filter(None, map(self._life_of, self._jobs_nearby())))

    def set_up_times(self) -> BusyTimes:
        """From each job's start to its first task's."""
        spans = []
        for job in self._jobs_nearby():
            if life := self._life_of(job):
                first = self.span_of(job, min((each.start for each in job.attempts.values()), default=None))
                spans.append(Span(life.start, first.start + 2 * _slack(job.began) if first else life.end))
        return BusyTimes(spans)

    def _jobs_nearby(self) -> list[JobState]:
        state = self._session.state
        return [job for job in list(state.jobs.values()) if state.is_open(job.run) and self._target.context.nearby]

    def _life_of(self, job: JobState) -> Span | None:
        return self.span_of(job, job.earlier_spells[0][0] if job.earlier_spells else job.began)

    def _path(self, run_id: str, name: str) -> str:
        run, context = self._target.run_named(run_id), self._target.context
        is_elsewhere = (
            isinstance(context, ShellContext) and context.nearby and not shared_disk.is_folder(run.local_folder)
        )
        return f"{context.run_path(run) if is_elsewhere else run.local_folder}/{name}"  # type: ignore[attr-defined]


class BusyTimes:
    """When jobs of the run were at work."""

    def __init__(self, spans: Iterable[Span]) -> None:
        in_order = sorted(spans)
        over = [each for each in in_order if each.end < math.inf]
        self._starts, self._ends = (
            [each.start for each in over],
            list(itertools.accumulate((each.end for each in over), max)),
        )
        self._live_since = min((each.start for each in in_order if each.end == math.inf), default=math.inf)

    def of_a_past_job(self, status: os.stat_result) -> bool:
        return self._was_at_work(status.st_mtime_ns) or self._was_at_work(status.st_ctime_ns)

    def of_any_job(self, status: os.stat_result) -> bool:
        return self.holds(status.st_ctime_ns) or self._was_at_work(status.st_mtime_ns)

    def holds(self, time: int) -> bool:
        return time >= self._live_since or self._was_at_work(time)

    def _was_at_work(self, time: int) -> bool:
        begun = bisect.bisect_right(self._starts, time)
        return bool(begun) and time <= self._ends[begun - 1]


def _slack(time: float | None) -> float:
    return _SECOND / 20 if time and time % 1 else _SECOND  # An old bash gives whole seconds.


def _originals_in(text: str) -> dict[str, Seen]:
    digests = {path: digest for digest, path in _DIGEST.findall(text)}
    return {
        posixpath.normpath(path): Seen(int(seconds + fraction), digests.get(path, ""))
        for seconds, fraction, path in _TIME.findall(text)
    }


def names_in(folder: str, scope: Iterable[str]) -> Iterator[str]:
    """As a mark would have them now."""
    for pattern in scope:
        is_a_name = shared_disk.is_there(f"{folder}/{pattern}")
        for top in [pattern] if is_a_name else paths.glob_in(folder, pattern) if paths.is_glob(pattern) else ():
            if (top,) != WHOLE_FOLDER:
                yield top
            if top == "." or not shared_disk.is_link(f"{folder}/{top}"):
                below = all_below(f"{folder}/{top}", but=lambda each: paths.is_in_ours(each.name))
                yield from (each.path[len(folder) + 1 :].removeprefix("./") for each in below)
