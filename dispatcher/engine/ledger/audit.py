"""The audit of an attempt that had the user's own files: what it made, rewrote, or may have misread."""

from __future__ import annotations

import math
import posixpath
import stat
from collections.abc import Iterable, Sequence

from dispatcher.engine.ledger.digests import is_untouched
from dispatcher.engine.ledger.marks import Attempt, Marks, Span, names_in
from dispatcher.engine.ledger.misreading import InputJudge
from dispatcher.engine.ledger.noticing import Noticer
from dispatcher.engine.ledger.scopes import Scopes
from dispatcher.engine.rules import pipeline
from dispatcher.engine.session import Session
from dispatcher.helpers import log, paths, shared_disk
from dispatcher.helpers.mentions import mentions_in
from dispatcher.helpers.paths import CATCH_ALLS
from dispatcher.helpers.shared_disk import status_of
from dispatcher.model import Input, TaskSpec
from dispatcher.record.entries import Audited, Entry, Finding
from dispatcher.record.rows import TaskState
from dispatcher.record.values import GONE, Phase

EDITED_SINCE = 1  # In the place of the time of a file that its user had changed before the audit.


class Audit:
    def __init__(self, session: Session, marks: Marks, scopes: Scopes, noticer: Noticer) -> None:
        self._session, self._marks, self._scopes, self._noticer = session, marks, scopes, noticer
        self._root = str(session.request.work_dir)

    def of(self, tasks: Iterable[TaskState], is_prompt: bool = True) -> tuple[dict[TaskState, Finding], list[Entry]]:
        """For attempts that are over. It `is_prompt` if a driver has been there since they ended."""
        findings, entries, touched = {}, list[Entry](), dict[str, list[Input]]()
        judge = self._judge()
        for task in (each for each in tasks if each.is_unaudited):
            attempt = self._attempt_of(task)
            if attempt is None:
                findings[task] = Finding()
                continue
            if task.is_done and task.tree not in touched:
                touched[task.tree] = self._touched(self._session.state.trees[task.tree].common)
            outer = self._touched(pipeline.outer_inputs(self._session.state, task))
            findings[task] = self._examine(task, attempt, [*touched.get(task.tree, ()), *outer], judge, is_prompt)
            began = self.start_of(task) or attempt.span.start  # It may have built on an earlier attempt.
            entries += self._noticer.at_its_start(task, began, attempt.before)
            was_killed = not attempt.is_whole and attempt.before is not None
            if was_killed and self._marks.was_in_place(task) and self._session.record.writable:
                self._marks.write_end(task, attempt.after, min(int(attempt.span.end), self._latest(task, attempt)))
        return findings, [*entries, Audited({task.uid: found for task, found in findings.items()})] if findings else []

    def so_far(self, task: TaskState) -> Finding:
        """For one that may be at work."""
        attempt = self._attempt_of(task)
        return self._examine(task, attempt, (), self._judge(), is_prompt=True) if attempt else Finding()

    def start_of(self, task: TaskState) -> float:
        """Of its first attempt in its run's folder; 0 if that is not known."""
        mark = self._marks.read(task, "0")
        return mark.time if mark else 0

    def _judge(self) -> InputJudge:
        return InputJudge(self._session, self._marks, self._scopes)

    def _attempt_of(self, task: TaskState) -> Attempt | None:
        job = self._session.state.job_of(task)
        assert job
        is_live, told = task.phase is Phase.LIVE, job.attempts.get(task.number)
        if told is None and not is_live and (job.exit or not job.claimed or job.closed is None) and not task.is_done:
            return None
        start, end = self._marks.read(task, "on") or self._marks.read(task, "0"), self._marks.read(task, "end")
        if start and end:
            recent = end.recent if end.recent or task.is_done else None
            return Attempt(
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
        return Attempt(span, start.names if start else None, names - late, is_whole=False)

    def _latest(self, task: TaskState, attempt: Attempt) -> int:
        found = (status_of(f"{self._root}/{task.spec.folder}/{name}") for name in attempt.after)
        return int(max((each.st_ctime_ns for each in found if each), default=attempt.span.start))

    def _examine(
        self, task: TaskState, attempt: Attempt, common: Sequence[Input], judge: InputJudge, is_prompt: bool
    ) -> Finding:
        spec, made, rewrote, doubts = task.spec, dict[str, int](), dict[str, int](), dict[str, int]()
        is_in_place = self._marks.was_in_place(task)
        if is_in_place:
            self._look_at_folder(task, attempt, made, rewrote)
        if not attempt.is_whole and not is_prompt:  # Its user may have added these after the kill.
            doubts.update((name, time) for name, time in made.items() if time and _is_only_read(spec, name))
        judge.of(task, attempt, common, is_in_place, rewrote, doubts)
        unit = self._unit_of(task, {**dict(task.made), **made, **rewrote}) if is_in_place and not task.is_done else ()
        return Finding(tuple(made.items()), tuple(rewrote.items()), tuple(doubts.items()), unit)

    def _look_at_folder(self, task: TaskState, attempt: Attempt, made: dict[str, int], rewrote: dict[str, int]) -> None:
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

    def _touched(self, inputs: Iterable[Input]) -> list[Input]:
        outputs = self._session.request.backward_common
        files = ((each, status_of(f"{self._root}/{each.path}")) for each in inputs)
        touched = (each for each, status in files if each.digest and status and not is_untouched(each, status))
        return [each for each in touched if not paths.covers(outputs, each.path)]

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


def _is_only_read(spec: TaskSpec, name: str) -> bool:
    return paths.covers(spec.forward, name) and not paths.covers(spec.writes, name) and not paths.is_cache(name)


def _time_of(path: str) -> float:
    status = status_of(path)
    return min(status.st_mtime_ns, status.st_ctime_ns) if status else 0
