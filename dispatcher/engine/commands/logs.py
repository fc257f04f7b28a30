"""`logs`: reading a task's or job's output from wherever it is now."""

from __future__ import annotations

import functools
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from dispatcher.contexts import logbox
from dispatcher.engine.backend import Backend
from dispatcher.engine.files import log_offsets
from dispatcher.engine.loop.driver import Driver
from dispatcher.errors import DispatcherError
from dispatcher.helpers import paths, shared_disk
from dispatcher.model import JobRef, Presence, Want
from dispatcher.record.rows import JobState, TaskState
from dispatcher.record.values import Phase, Stage

FIRST_PAUSE = 0.3
LONGEST_PAUSE = 5.0
LATE_LINES = 3.0  # A log service may take in the last lines after the job has ended.
TAIL_BLOCK = 1 << 16
PIECE = 4 << 20


def task_file(driver: Driver, task: TaskState, name: str, stream: str, offset: int) -> bytes | None:
    """The piece of a file in a task's folder that begins at an offset, or its last bytes; None if it cannot be seen."""
    target, limit = driver.site_of(task).target, PIECE if offset >= 0 else 0
    if _is_in_the_work_dir(driver, task, name):
        return _piece_of(driver.session.request.work_dir / task.spec.folder / name, offset)
    is_remote = driver.state.ran_in_this_run(task)
    kept = Path(driver.site_of(task).holding.kept_log(task, name)) if task.job and name in task.spec.logs else None
    if kept and not is_remote and (task.is_done or shared_disk.is_file(kept)):
        return _piece_of(kept, offset) or b""  # An empty log has no file.
    if (
        kept
        and task.phase is Phase.COLLECTED
        and shared_disk.is_file(kept)
        and shared_disk.status(kept).st_size != logbox.SHORTENED
    ):
        return _piece_of(kept, offset)
    if not is_remote:
        return None
    want = Want(task.tree, task.spec.folder, (name,), task.tag, task.is_done, limit=limit)
    return target.outage.wait_out(lambda: target.context.peek(target.run, want, stream, offset))


def _is_in_the_work_dir(driver: Driver, task: TaskState, name: str) -> bool:
    came_home = name in dict(task.files) and task.phase in (Phase.COLLECTED, Phase.FAILED)
    return came_home or (task.job is not None and not driver.site.holding.has_copies)


def at_home(driver: Driver, task: TaskState, name: str) -> str | None:
    """Where a task's file or log is on this machine, if it is."""
    if _is_in_the_work_dir(driver, task, name):
        path = f"{driver.session.request.work_dir}/{paths.join(task.spec.folder, name)}"
    elif task.job and name in task.spec.logs:
        path = driver.site_of(task).holding.kept_log(task, name)
    else:
        return None
    return path if shared_disk.is_file(path) else None


def end_at_home(driver: Driver, task: TaskState, name: str) -> bytes:
    """The last whole lines that this version wrote there."""
    if (path := at_home(driver, task, name)) is None:
        return b""
    read_from = functools.partial(_piece_of, Path(path))
    start = log_offsets.start_of_own_part(driver.session.request.work_dir, task, name, read_from)
    cut = shared_disk.status(path).st_size - TAIL_BLOCK
    return (read_from(cut) or b"").partition(b"\n")[2] if cut > start else read_from(start) or b""


def _piece_of(path: Path, offset: int) -> bytes | None:
    try:
        with open(path, "rb") as file:
            file.seek(offset if offset >= 0 else max(0, os.fstat(file.fileno()).st_size + offset))
            return file.read(PIECE if offset >= 0 else None)
    except FileNotFoundError:
        return None


def _pieces(read_from: Callable[[int], bytes | None], offset: int) -> Iterator[bytes]:
    """Nothing if the file cannot be seen, and one empty piece if it has no more."""
    while (piece := read_from(offset)) is not None:
        yield piece
        if len(piece) != PIECE:
            return
        offset += PIECE


def all_output(driver: Driver, task: TaskState, file: str | None) -> Iterator[bytes]:
    """What a task has printed, standard output last; or one of its files."""
    spec, has_printed = task.spec, False
    if file:
        yield from _pieces(functools.partial(task_file, driver, task, file, ""), 0)
        return
    for name, stream in {spec.errlog: "err", spec.outlog: "out"}.items():
        if name:
            read_from = functools.partial(task_file, driver, task, name, stream)
            start = log_offsets.start_of_own_part(driver.session.request.work_dir, task, name, read_from)
            for piece in _pieces(read_from, start):
                has_printed = has_printed or bool(piece)
                yield piece
            yield b"\n"
    may_be_in_job_log = not spec.outlog or not driver.site_of(task).target.context.live
    job = driver.state.job_of(task)
    if not has_printed and may_be_in_job_log and job and len(job.members) + len(job.taken) == 1:
        yield from _JobLog(driver)(job)


class _JobLog:
    """Each call gives what is new, starting over when there is another job."""

    def __init__(self, driver: Driver) -> None:
        self._driver, self._record, self._cursors = driver, driver.session.record, dict[str, str]()

    def __call__(self, job: JobState | None) -> Iterator[bytes]:
        if job is None or job.id is None:
            yield b""
            return
        target = self._driver.site_of(job).target
        (ref,) = target.refs([job])
        while True:
            cursor = self._cursors.get(ref.name, "")
            read_page = functools.partial(self._read, target.machine, ref, cursor)
            page, self._cursors[ref.name] = target.outage.wait_out(read_page)
            yield page
            if self._cursors[ref.name] == cursor:
                return

    def _read(self, machine: Backend, job: JobRef, cursor: str) -> tuple[bytes, str]:
        if name := machine.log_name(job):
            kept = Path(self._record.logs_of(job.run.id), os.path.basename(name))
            if (page := _piece_of(kept, int(cursor or 0))) is not None:
                return page, str(int(cursor or 0) + len(page))
        return machine.read_log(job, cursor)


class _Source:
    """One stream of a task, or its job's own output where the stream goes there or cannot be seen."""

    def __init__(self, driver: Driver, watch: _Watch, stream: str, name: str | None) -> None:
        self.driver, self.watch, self.stream, self.name = driver, watch, stream, name
        self._job_log, self._offset = _JobLog(driver), 0

    def _file(self, offset: int) -> bytes | None:
        task = self.watch.task
        return task_file(self.driver, task, self.name, self.stream, offset) if task and self.name else None

    def news(self) -> Iterator[bytes]:
        """Nothing, not even an empty piece, if the stream cannot be seen."""
        is_visible = False
        for piece in _pieces(self._file, self._offset):
            self._offset, is_visible = self._offset + len(piece), True
            yield piece
        if not is_visible and not self.driver.site_of(self.watch.job).target.context.live and self.stream == "out":
            self.name = None  # This service shows only the job's output.
        if self.name is None:
            yield from self._job_log(self.watch.job)

    def first(self, tail: int | None, follow: bool) -> Iterable[bytes]:
        if tail is None:
            return self.news()
        end = None if follow else _tail(lambda size: self._file(-size), tail)
        return _last_lines(self.news() if end is None else [end], tail)


def read(
    driver: Driver, found: TaskState | JobState, stream: str | None, tail: int | None, follow: bool
) -> Iterator[tuple[str, bytes]]:
    watch, names = _Watch(driver, found), dict[str | None, str]({None: "job"})
    if isinstance(found, TaskState) and stream != "job":
        both = {"err": found.spec.errlog, "out": found.spec.outlog}
        names = {name: each for each, name in both.items() if stream in (None, each)}
    sources = [_Source(driver, watch, each, name) for name, each in reversed(names.items())]
    over = not follow or watch.is_over()
    is_visible = False
    for source in sources:
        for piece in source.first(tail, follow):
            is_visible = True
            if piece:
                yield source.stream, piece
    if over and not is_visible:
        raise DispatcherError(_why_not(found, sources[0].name))
    pause = FIRST_PAUSE
    while not over:
        time.sleep(pause)
        over, has_news = watch.is_over(), False  # Before the read, so that the last lines are not missed.
        for each in _news(sources):
            has_news = True
            yield each
        pause = FIRST_PAUSE if has_news else min(1.5 * pause, LONGEST_PAUSE)
    target = driver.site_of(watch.job).target
    if follow and watch.job and not target.machine.log_name(*target.refs([watch.job])):
        time.sleep(LATE_LINES)
        yield from _news(sources)


def _news(sources: list[_Source]) -> Iterator[tuple[str, bytes]]:
    return ((source.stream, piece) for source in sources for piece in source.news() if piece)


def _last_lines(pieces: Iterable[bytes], count: int) -> list[bytes]:
    """As one piece, or none if there were none."""
    kept: deque[tuple[bytes, int]] = deque()
    line_ends = 0
    for piece in pieces:
        kept.append((piece, piece.count(b"\n")))
        line_ends += kept[-1][1]
        while line_ends - kept[0][1] > count:
            line_ends -= kept.popleft()[1]
    lines = b"".join(piece for piece, _ in kept).splitlines(keepends=True)
    return [b"".join(lines[max(0, len(lines) - count) :])] if kept else []


def _tail(last_bytes: Callable[[int], bytes | None], lines: int) -> bytes | None:
    size = TAIL_BLOCK
    while (data := last_bytes(size)) and len(data) >= size and data.count(b"\n") <= lines:
        size *= 16
    return data


def _why_not(task: TaskState | JobState, name: str | None) -> str:
    if isinstance(task, TaskState) and task.phase is Phase.COLLECTED:
        return f"no {name} of this task has been kept"
    if isinstance(task, TaskState) and task.phase is Phase.FAILED:
        return f"there is no {name}: the task failed before it wrote one; --job shows its job's output"
    return f"there is no {name} yet: the task has not started"


class _Watch:
    """Follows a task or job through the record, or through the machine once no driver is doing so."""

    def __init__(self, driver: Driver, found: TaskState | JobState) -> None:
        self._driver, self._found = driver, found
        self._alone = False
        self._size = 0

    @property
    def task(self) -> TaskState | None:
        found = self._found
        return self._driver.state.current_version(found.first_uid) if isinstance(found, TaskState) else None

    @property
    def job(self) -> JobState | None:
        if isinstance(self._found, JobState):
            return self._driver.state.jobs[self._found.name]
        return self._driver.state.job_of(self.task) if self.task else None

    def is_over(self) -> bool:
        self._keep_up()
        task, job = self.task, self.job
        if task is None:
            return job is None or _is_over(job)
        if task.phase not in (Phase.PENDING, Phase.LIVE):
            return True
        return self._alone and (job is None or _is_over(job))  # A driver would try it again.

    def _keep_up(self) -> None:
        record, observer = self._driver.session.record, self._driver.site_of(self.job).observer
        if not self._alone:
            self._alone = not record.driver.holder()
            record.catch_up()
        elif record.state.live:
            size_before, self._size = self._size, shared_disk.status(record.path).st_size
            if self._size == size_before:
                observer.expect_jobs()
            else:  # Another command has written to the record, as `cancel` does.
                observer.hurry()
            observer.observe()


def _is_over(job: JobState) -> bool:
    if job.stage in (Stage.QUEUED, Stage.REQUEUED):
        return False
    has_left = job.presence in (Presence.ENDED, Presence.GONE)
    return has_left or job.stage in (Stage.ENDED, Stage.CLOSED) or (job.stage is Stage.STOPPING and bool(job.exit))
