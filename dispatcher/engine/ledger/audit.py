"""The audit of an attempt that had the user's own files: what it made, rewrote, or may have misread."""

from __future__ import annotations

import math
import os
import posixpath
import stat
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from dispatcher.engine.ledger.digests import is_untouched
from dispatcher.engine.ledger.ledger import is_as_hashed
from dispatcher.engine.ledger.marks import MOST_NOTED, Marks, Seen, Span, names_in
from dispatcher.engine.ledger.noticing import Noticer
from dispatcher.engine.ledger.resaving import Resaving
from dispatcher.engine.ledger.scopes import Scopes
from dispatcher.engine.rules import pipeline
from dispatcher.engine.session import Session
from dispatcher.helpers import log, paths, shared_disk
from dispatcher.helpers.disk import is_same_time
from dispatcher.helpers.mentions import is_among, mentions_in
from dispatcher.helpers.paths import CATCH_ALLS
from dispatcher.helpers.shared_disk import status_of
from dispatcher.model import Input, TaskSpec
from dispatcher.record.entries import Audited, Entry, Finding
from dispatcher.record.rows import TaskState
from dispatcher.record.values import GONE, Phase

EDITED_SINCE = 1  # In the place of the time of a file that its user had changed before the audit.


class _Attempt(NamedTuple):
    span: Span
    before: set[str] | None  # The names in its scope. None if its job left no marks.
    after: set[str]
    recent: set[str] | None = None  # Those that had been written since the run began, if its job has said.
    is_whole: bool = True  # Its job has said when it ended.
    originals: Mapping[str, Seen] = {}
    has_noted: bool = False  # Without GNU find, its job cannot.


class Audit:
    def __init__(self, session: Session, marks: Marks, scopes: Scopes, noticer: Noticer) -> None:
        self._session, self._marks, self._scopes, self._noticer = session, marks, scopes, noticer
        self._root = str(session.request.work_dir)

    def of(self, tasks: Iterable[TaskState], is_prompt: bool = True) -> tuple[dict[TaskState, Finding], list[Entry]]:
        """For attempts that are over. It `is_prompt` if a driver has been there since they ended."""
        findings, entries, touched = {}, list[Entry](), dict[str, list[Input]]()
        resaving = Resaving(self._session, self._marks)
        for task in (each for each in tasks if each.is_unaudited):
            attempt = self._attempt_of(task)
            if attempt is None:
                findings[task] = Finding()
                continue
            if task.is_done and task.tree not in touched:
                touched[task.tree] = self._touched(self._session.state.trees[task.tree].common)
            outer = self._touched(pipeline.outer_inputs(self._session.state, task))
            findings[task] = self._examine(task, attempt, [*touched.get(task.tree, ()), *outer], resaving, is_prompt)
            entries += self._noticer.at_its_start(task, attempt.span.start, attempt.before)
            was_killed = not attempt.is_whole and attempt.before is not None
            if was_killed and self._marks.was_in_place(task) and self._session.record.writable:
                self._marks.write_end(task, attempt.after, min(int(attempt.span.end), self._latest(task, attempt)))
        return findings, [*entries, Audited({task.uid: found for task, found in findings.items()})] if findings else []

    def so_far(self, task: TaskState) -> Finding:
        """For one that may be at work."""
        attempt = self._attempt_of(task)
        return self._examine(task, attempt, (), Resaving(self._session, self._marks), True) if attempt else Finding()

    def start_of(self, task: TaskState) -> float:
        """Of its first attempt in its run's folder; 0 if that is not known."""
        mark = self._marks.read(task, "0")
        return mark.time if mark else 0

    def _attempt_of(self, task: TaskState) -> _Attempt | None:
        job = self._session.state.job_of(task)
        assert job
        is_live, told = task.phase is Phase.LIVE, job.attempts.get(task.number)
        if told is None and not is_live and (job.exit or not job.claimed or job.closed is None) and not task.is_done:
            return None
        start, end = self._marks.read(task, "on") or self._marks.read(task, "0"), self._marks.read(task, "end")
        if start and end:
            recent = end.recent if end.recent or task.is_done else None
            return _Attempt(
                Span(start.time, end.time), start.names, end.names, recent, True, end.originals, end.has_noted
            )
        if start is None and told is None:
            return None
        span = self._marks.span_of(job, told.start if told else None) or Span(math.inf, math.inf)
        if start:
            span = Span(start.time, math.inf if is_live else self._marks.last_sign_of(job))
        folder = f"{self._root}/{task.spec.folder}"
        names = set(names_in(folder, self._scopes.of(task))) if self._marks.was_in_place(task) else set()
        late = {name for name in names - (start.names if start else set()) if _time_of(f"{folder}/{name}") > span.end}
        return _Attempt(span, start.names if start else None, names - late, is_whole=False)

    def _latest(self, task: TaskState, attempt: _Attempt) -> int:
        found = (status_of(f"{self._root}/{task.spec.folder}/{name}") for name in attempt.after)
        return int(max((each.st_ctime_ns for each in found if each), default=attempt.span.start))

    def _examine(
        self, task: TaskState, attempt: _Attempt, common: Sequence[Input], resaving: Resaving, is_prompt: bool
    ) -> Finding:
        spec, made, rewrote, doubts = task.spec, dict[str, int](), dict[str, int](), dict[str, int]()
        is_in_place = self._marks.was_in_place(task)
        if is_in_place:
            self._look_at_folder(task, attempt, made, rewrote)
        if not attempt.is_whole and not is_prompt:  # Its user may have added these after the kill.
            doubts.update((name, time) for name, time in made.items() if time and _is_only_read(spec, name))
        names = self._all_names_seen(task, attempt) if is_in_place else None
        for file in (each for each in spec.inputs if each.digest):
            status = status_of(f"{self._root}/{spec.folder}/{file.path}")
            if status is None:
                if is_in_place and file.path not in attempt.after and file.path in (attempt.before or [file.path]):
                    rewrote[file.path] = GONE
            elif is_untouched(file, status):
                continue
            elif names is not None and file.path not in names:
                doubts[file.path] = 0  # It was away.
            else:
                self._judge_input(task, attempt, file, status, resaving, rewrote, doubts)
        for file in common:
            self._judge_common_input(task, attempt, file, resaving, doubts)
        unit = self._unit_of(task, {**dict(task.made), **made, **rewrote}) if is_in_place and not task.is_done else ()
        return Finding(tuple(made.items()), tuple(rewrote.items()), tuple(doubts.items()), unit)

    def _all_names_seen(self, task: TaskState, attempt: _Attempt) -> set[str] | None:
        """At its start or its end, if its marks cover all of its folder. They follow no link."""
        if attempt.before is None or not attempt.is_whole or not self._scopes.is_alone(task):
            return None
        names, folder = attempt.before | attempt.after, f"{self._root}/{task.spec.folder}"
        unseen = (each.path for each in task.spec.inputs if each.path not in names)
        return names | {
            name for name in unseen if any(shared_disk.is_link(f"{folder}/{way}") for way in paths.above(name))
        }

    def _look_at_folder(
        self, task: TaskState, attempt: _Attempt, made: dict[str, int], rewrote: dict[str, int]
    ) -> None:
        spec, folder, request = task.spec, f"{self._root}/{task.spec.folder}", self._session.request
        inputs = {each.path.rstrip("/") for each in spec.inputs}
        own = {name.rstrip("/") for name, _ in task.made}
        scripts, messages = {posixpath.normpath(word) for word in mentions_in(spec.steps).run}, log.files_in_use()
        for name in sorted(attempt.after - inputs):
            status = status_of(f"{folder}/{name}")
            is_added = attempt.before is not None and name not in attempt.before
            if status is None and is_added and shared_disk.is_link(f"{folder}/{name}"):
                made[name] = EDITED_SINCE  # It leads nowhere, so it has no time.
            if status is None or (status.st_dev, status.st_ino) in messages or paths.is_facade_log(name):
                continue
            if paths.covers(request.backward_common, paths.join(spec.folder, name)) and not paths.covers(
                spec.writes, name
            ):
                continue
            is_written, is_folder = attempt.span.holds(status), stat.S_ISDIR(status.st_mode)
            if attempt.before is None:
                is_new = is_written or (attempt.span.start == math.inf and is_declared(spec, name))
            else:
                is_new = name not in attempt.before
            if is_folder and not shared_disk.is_link(f"{folder}/{name}"):
                made.update([(f"{name}/", 0)] if is_new else [])
            elif is_new:
                made[name] = (
                    status.st_mtime_ns if status.st_mtime_ns <= attempt.span.end or is_written else EDITED_SINCE
                )
            elif is_written and not is_folder and name not in scripts and name not in spec.logs:
                is_its_output = (name in own or is_declared(spec, name)) and not shared_disk.is_link(f"{folder}/{name}")
                (made if is_its_output else rewrote)[name] = status.st_mtime_ns
        rewrote.update((name, GONE) for name in (attempt.before or set()) - attempt.after - own if name not in inputs)

    def _judge_input(
        self,
        task: TaskState,
        attempt: _Attempt,
        file: Input,
        status: os.stat_result,
        resaving: Resaving,
        rewrote: dict[str, int],
        doubts: dict[str, int],
    ) -> None:
        spec, name, request = task.spec, file.path, self._session.request
        if paths.covers(request.backward_common, path := paths.join(spec.folder, name)):
            return
        is_same = is_as_hashed(f"{self._root}/{spec.folder}/{name}", [file])
        is_rewritten = bool(file.mtime) and not is_same_time(file.mtime, status.st_mtime_ns)
        if attempt.span.start == math.inf:  # Nothing is left to say when it ran.
            is_its_own = not is_same and _says_that_it_writes(spec, name) and self._marks.was_in_place(task)
            rewrote.update([(name, status.st_mtime_ns)] if is_its_own else [])
        elif attempt.span.holds(status) and (is_rewritten or not is_same):
            if _says_that_it_writes(spec, name) and is_same and request.is_open and attempt.span.end == math.inf:
                doubts[name] = 0  # The script has started again, and has put it back under the task.
            elif _says_that_it_writes(spec, name):
                rewrote[name] = status.st_mtime_ns
            elif _is_a_script(spec, name) or (is_same and resaving.is_by_the_script(path, file)):
                doubts.update([] if is_same else [(name, 0)])
            elif request.options.allow_overlaps:
                rewrote.update([] if is_same else [(name, status.st_mtime_ns)])
            else:
                doubts[name] = status.st_mtime_ns
        elif status.st_ctime_ns < attempt.span.start:
            doubts.update([] if is_same or name in dict(task.rewrote) else [(name, 0)])
        elif _was_left_as_hashed(spec, attempt, path, file, resaving):
            return
        elif name in attempt.recent if attempt.recent is not None else is_rewritten:
            # Since the end. It may have been changed before too, and then put back.
            is_undone = is_same and is_rewritten and paths.covers(spec.results, name)
            doubts.update([(name, 0)] if is_undone or not _says_that_it_writes(spec, name) else [])

    def _touched(self, inputs: Iterable[Input]) -> list[Input]:
        outputs = self._session.request.backward_common
        files = ((each, status_of(f"{self._root}/{each.path}")) for each in inputs)
        touched = (each for each, status in files if each.digest and status and not is_untouched(each, status))
        return [each for each in touched if not paths.covers(outputs, each.path)]

    def _judge_common_input(
        self, task: TaskState, attempt: _Attempt, file: Input, resaving: Resaving, doubts: dict[str, int]
    ) -> None:
        spec, span = task.spec, attempt.span
        path, name = f"{self._root}/{file.path}", posixpath.relpath(file.path, spec.folder)
        if (status := status_of(path)) is None or _says_that_it_writes(spec, name):
            return
        if status.st_ctime_ns > span.end and _was_left_as_hashed(spec, attempt, file.path, file, resaving):
            return
        is_rewritten, seen = not is_same_time(file.mtime, status.st_mtime_ns), attempt.originals.get(file.path)
        if not is_as_hashed(path, [file]):
            if not (span.holds(status) and self._session.request.options.allow_overlaps):
                doubts[name] = status.st_mtime_ns if span.holds(status) and not _is_a_script(spec, name) else 0
        elif seen.digest not in ("", file.digest) if seen else self._was_away(task, attempt, file, status):
            doubts[name] = 0  # It has been put back.
        elif is_rewritten and resaving.is_by_a_job(status):
            return
        elif is_rewritten and span.start <= status.st_mtime_ns <= span.end:
            if not (_is_a_script(spec, name) or resaving.is_by_the_script(file.path, file)):
                doubts[name] = status.st_mtime_ns
        elif seen.mtime != status.st_mtime_ns if seen else is_rewritten and status.st_mtime_ns > span.end:
            doubts[name] = 0  # It may have been put back.

    def _was_away(self, task: TaskState, attempt: _Attempt, file: Input, status: os.stat_result) -> bool:
        """For a file that its job has not noted."""
        was_asked_for = file in task.spec.flow.inputs or len(self._session.state.trees[task.tree].common) <= MOST_NOTED
        return attempt.has_noted and was_asked_for and status.st_ctime_ns > attempt.span.end

    def _unit_of(self, task: TaskState, own: dict[str, int]) -> tuple[tuple[str, int], ...]:
        spec = task.spec
        there = {
            name: time
            for name, time in own.items()
            if spec.checkpoints and shared_disk.is_file(f"{self._root}/{spec.folder}/{name}")
        }
        if not any(paths.covers(spec.checkpoints, name) for name in there):
            return ()
        return tuple(each for each in there.items() if paths.covers(spec.checkpoints + spec.results, each[0]))


def is_a_catch_all(patterns: Iterable[str]) -> bool:
    return any(each in CATCH_ALLS for each in patterns)


def is_declared(spec: TaskSpec, name: str) -> bool:
    """An output such as `*` says nothing of any one file."""
    return paths.covers((each for each in spec.writes if each not in CATCH_ALLS), name)


def _was_left_as_hashed(spec: TaskSpec, attempt: _Attempt, path: str, file: Input, resaving: Resaving) -> bool:
    """By what its job saw at the end. Then whatever has become of the file since casts no doubt on the attempt."""
    if (seen := attempt.originals.get(path)) is None:
        return False
    return is_same_time(seen.mtime, file.mtime) or (
        seen.digest == file.digest
        and (
            seen.mtime < attempt.span.start
            or _is_a_script(spec, posixpath.relpath(path, spec.folder))
            or resaving.is_by_the_script(path, file)
        )
    )


def _says_that_it_writes(spec: TaskSpec, name: str) -> bool:
    """Of an input. If it is listed by name, or the command reads it, a wildcard among the outputs is not enough."""
    if is_among(mentions_in(spec.steps).written, name):
        return True
    if name in spec.forward or is_among(mentions_in(spec.steps).read, name):
        return paths.covers((each for each in spec.writes if each != "." and not paths.is_glob(each)), name)
    return not name.startswith("../") and paths.covers(spec.writes, name)


def _is_only_read(spec: TaskSpec, name: str) -> bool:
    return paths.covers(spec.forward, name) and not paths.covers(spec.writes, name) and not paths.is_cache(name)


def _is_a_script(spec: TaskSpec, name: str) -> bool:
    return is_among(mentions_in(spec.steps).run, name)


def _time_of(path: str) -> float:
    status = status_of(path)
    return min(status.st_mtime_ns, status.st_ctime_ns) if status else 0
