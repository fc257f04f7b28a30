"""Whether an attempt that had the user's own files has read its inputs as they were hashed."""

from __future__ import annotations

import functools
import math
import os
import posixpath
import stat
from collections import defaultdict
from collections.abc import Iterator, Sequence

from dispatcher.engine.ledger.digests import is_untouched
from dispatcher.engine.ledger.ledger import is_as_hashed
from dispatcher.engine.ledger.marks import Attempt, BusyTimes, Marks
from dispatcher.engine.ledger.noting import can_be_noted, noted_beyond
from dispatcher.engine.ledger.scopes import Scopes
from dispatcher.engine.session import Session
from dispatcher.helpers import paths, shared_disk
from dispatcher.helpers.disk import is_same_time
from dispatcher.helpers.mentions import is_among, mentions_in
from dispatcher.helpers.shared_disk import status_of
from dispatcher.model import Input, TaskSpec
from dispatcher.record.rows import TaskState
from dispatcher.record.values import GONE

_MISREAD = 0  # A doubt that repeats the task. Any other is the file's time, and is asked about.
_WRITTEN_AT_ONCE = 1 << 20  # A task may well have read a larger file when it was half written.


class InputJudge:
    """For one audit. A file with a new time and its old content may have had other content in between."""

    def __init__(self, session: Session, marks: Marks, scopes: Scopes) -> None:
        self._state, self._request, self._marks, self._scopes = session.state, session.request, marks, scopes
        self._root = str(session.request.work_dir)

    def of(
        self,
        task: TaskState,
        attempt: Attempt,
        beyond: Sequence[Input],
        is_in_place: bool,
        rewrote: dict[str, int],
        doubts: dict[str, int],
    ) -> None:
        """Adds to `rewrote` and `doubts`. `beyond` are the touched inputs that are common, or outside its folder."""
        spec = task.spec
        for file in (each for each in spec.inputs if each.digest):
            status = status_of(f"{self._root}/{spec.folder}/{file.path}")
            if status is None:
                if is_in_place and file.path not in attempt.after and file.path in (attempt.before or [file.path]):
                    rewrote[file.path] = GONE
            elif self._was_away(task, attempt, file, status, is_in_place) or self._was_swapped(
                spec, attempt, file, status
            ):
                doubts[file.path] = _MISREAD
            elif not is_untouched(file, status):
                self._judge_own(task, attempt, file, status, rewrote, doubts)
        noted = noted_beyond(self._state, task) if attempt.has_noted else []
        for file in dict.fromkeys([*beyond, *(each for each in noted if self._may_have_been_swapped(attempt, each))]):
            name, status = posixpath.relpath(file.path, spec.folder), status_of(f"{self._root}/{file.path}")
            if status and not _says_that_it_writes(spec, name):
                doubt = self._doubt_beyond(task, attempt, file, name, status, file in noted)
                doubts.update([] if doubt is None else [(name, doubt)])

    def _judge_own(
        self,
        task: TaskState,
        attempt: Attempt,
        file: Input,
        status: os.stat_result,
        rewrote: dict[str, int],
        doubts: dict[str, int],
    ) -> None:
        spec, name, request = task.spec, file.path, self._request
        if paths.covers(request.backward_common, path := paths.join(spec.folder, name)):
            return
        is_same, writes_it = is_as_hashed(f"{self._root}/{path}", [file]), _says_that_it_writes(spec, name)
        is_rewritten = bool(file.mtime) and not is_same_time(file.mtime, status.st_mtime_ns)
        if attempt.span.start == math.inf:  # Nothing is left to say when it ran.
            is_its_own = not is_same and writes_it and self._marks.was_in_place(task)
            rewrote.update([(name, status.st_mtime_ns)] if is_its_own else [])
        elif attempt.span.holds(status) and (is_rewritten or not is_same):
            if writes_it and is_same and request.is_open and attempt.span.end == math.inf:
                doubts[name] = _MISREAD  # The script has started again, and has put it back under the task.
            elif writes_it:
                rewrote[name] = status.st_mtime_ns
            elif is_same and self._may_be_saved_again(spec, name, path, file):
                return
            elif _is_a_script(spec, name):
                doubts[name] = _MISREAD
            elif request.options.allow_overlaps:
                rewrote.update([] if is_same else [(name, status.st_mtime_ns)])
            else:
                doubts[name] = status.st_mtime_ns
        elif not is_same and any(attempt.span.start <= time <= attempt.span.end for time in self._moves_of(path)):
            doubts[name] = status.st_mtime_ns
        elif status.st_ctime_ns < attempt.span.start:
            doubts.update([] if is_same or name in dict(task.rewrote) else [(name, _MISREAD)])
        elif not self._was_left_as_hashed(spec, attempt, name, path, file):
            # It was touched since the end. It may have been changed before too, and then put back.
            may_have_differed = is_rewritten if attempt.recent is None else name in attempt.recent
            is_result_undone = is_same and is_rewritten and paths.covers(spec.results, name)
            if may_have_differed and (is_result_undone or not writes_it):
                doubts[name] = _MISREAD

    def _doubt_beyond(
        self, task: TaskState, attempt: Attempt, file: Input, name: str, status: os.stat_result, was_looked_for: bool
    ) -> int | None:
        spec, span, time, seen = task.spec, attempt.span, status.st_mtime_ns, attempt.originals.get(file.path)
        is_touched_since, is_rewritten = self._was_moved_since(attempt, file.path), not is_same_time(file.mtime, time)
        if is_touched_since and self._was_left_as_hashed(spec, attempt, name, file.path, file):
            return None
        if not is_as_hashed(f"{self._root}/{file.path}", [file]):
            if span.holds(status) and self._request.options.allow_overlaps:
                return None
            return time if span.holds(status) and not _is_a_script(spec, name) else _MISREAD
        if seen and seen.digest not in ("", file.digest):
            return _MISREAD
        if not seen and is_touched_since and was_looked_for:
            return _MISREAD  # It was away.
        if is_rewritten and self._times_of_jobs.of_any_job(status):
            return None
        if is_rewritten and span.start <= time <= span.end:
            return None if self._may_be_saved_again(spec, name, file.path, file) else time
        may_be_put_back = seen.mtime != time if seen else is_rewritten and time > span.end
        return _MISREAD if may_be_put_back else None

    def _was_left_as_hashed(self, spec: TaskSpec, attempt: Attempt, name: str, path: str, file: Input) -> bool:
        """By what its job saw at the end. Then whatever has become of the file since casts no doubt on the attempt."""
        if (seen := attempt.originals.get(path)) is None:
            return False
        if is_same_time(seen.mtime, file.mtime):
            return True
        was_before = seen.mtime < attempt.span.start
        return seen.digest == file.digest and (was_before or self._may_be_saved_again(spec, name, path, file))

    def _may_be_saved_again(self, spec: TaskSpec, name: str, path: str, file: Input) -> bool:
        """Editors save scripts. An open run's script writes its files at each start: alike, unless it reuses a name."""
        return _is_a_script(spec, name) or (
            self._request.is_open and file.size <= _WRITTEN_AT_ONCE and self._digests[path] <= {file.digest}
        )

    def _was_away(
        self, task: TaskState, attempt: Attempt, file: Input, status: os.stat_result, is_in_place: bool
    ) -> bool:
        """One of its own, which was not there at the end and is back."""
        name, path = file.path, paths.join(task.spec.folder, file.path)
        if attempt.before is not None and name in attempt.before and name not in attempt.after:
            # The task may have removed it. Then a neighbour, or an open run's script, may well bring it back.
            is_written_again = self._request.is_open and not is_same_time(file.mtime, status.st_mtime_ns)
            is_missing = is_in_place and attempt.is_whole and self._scopes.is_alone(task) and not is_written_again
        elif attempt.has_noted and can_be_noted(path):
            is_missing = path not in attempt.originals
        else:
            is_missing = is_in_place and self._is_in_no_mark(task, attempt, name)
        return is_missing and self._was_moved_since(attempt, path)

    def _is_in_no_mark(self, task: TaskState, attempt: Attempt, name: str) -> bool:
        """Although they would have it. Marks follow no link."""
        if attempt.before is None or name in attempt.before or name in attempt.after:
            return False
        ways = (f"{self._root}/{task.spec.folder}/{way}" for way in paths.above(name))
        return attempt.is_whole and self._scopes.is_alone(task) and not any(map(shared_disk.is_link, ways))

    def _was_swapped(self, spec: TaskSpec, attempt: Attempt, file: Input, status: os.stat_result) -> bool:
        """One of its own: its job saw neither the file that was hashed nor the one that is there now."""
        seen = attempt.originals.get(path := paths.join(spec.folder, file.path))
        return (
            seen is not None
            and not is_same_time(seen.mtime, status.st_mtime_ns)
            and not self._was_left_as_hashed(spec, attempt, file.path, path, file)
            and not (_says_that_it_writes(spec, file.path) or paths.covers(self._request.backward_common, path))
            and self._was_moved_since(attempt, path)
        )

    def _may_have_been_swapped(self, attempt: Attempt, file: Input) -> bool:
        """One beyond its folder."""
        seen = attempt.originals.get(file.path)
        if (seen and is_same_time(seen.mtime, file.mtime)) or paths.covers(self._request.backward_common, file.path):
            return False
        return self._was_moved_since(attempt, file.path)

    def _was_moved_since(self, attempt: Attempt, path: str) -> bool:
        return any(time > attempt.span.end for time in self._moves_of(path))

    def _moves_of(self, path: str) -> Iterator[int]:
        """When it, or what leads to it, was last touched. A folder whose two times are alike has only other entries."""
        for each in shared_disk.on_the_way_to(f"{self._root}/{path}"):
            if not (stat.S_ISDIR(each.st_mode) and each.st_ctime_ns == each.st_mtime_ns):
                yield each.st_ctime_ns

    @functools.cached_property
    def _times_of_jobs(self) -> BusyTimes:
        """In which a job may write a common file anew: its set-up, or under the facade its tasks too."""
        return self._marks.busy_times() if self._request.options.allow_overlaps else self._marks.set_up_times()

    @functools.cached_property
    def _digests(self) -> dict[str, set[str]]:
        """All that each path has been hashed with."""
        found = defaultdict(set)
        for tree in list(self._state.trees.values()):
            for file in tree.common:
                found[file.path].add(file.digest)
        for task in list(self._state.versions):
            for file in task.spec.inputs:
                found[paths.join(task.spec.folder, file.path)].add(file.digest)
            for file in task.spec.flow.inputs:
                found[file.path].add(file.digest)
        return found


def _says_that_it_writes(spec: TaskSpec, name: str) -> bool:
    """Of an input. If it is listed by name, or the command reads it, a wildcard among the outputs is not enough."""
    if is_among(mentions_in(spec.steps).written, name):
        return True
    if name in spec.forward or is_among(mentions_in(spec.steps).read, name):
        return paths.covers((each for each in spec.writes if each != "." and not paths.is_glob(each)), name)
    return not name.startswith("../") and paths.covers(spec.writes, name)


def _is_a_script(spec: TaskSpec, name: str) -> bool:
    return is_among(mentions_in(spec.steps).run, name)
