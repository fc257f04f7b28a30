"""What tasks have made is not their input for having turned up in a folder or a pattern that they list."""

from __future__ import annotations

import functools
import itertools
import math
import os
from collections.abc import Iterable

from dispatcher.engine.files.holding import Holding
from dispatcher.engine.ledger.audit import is_declared
from dispatcher.engine.ledger.ledger import Class, Kind, Role
from dispatcher.engine.ledger.marks import BusyTimes
from dispatcher.engine.session import Session
from dispatcher.helpers import paths
from dispatcher.helpers.paths import CATCH_ALLS
from dispatcher.helpers.shared_disk import status_of
from dispatcher.model import Input, TaskSpec
from dispatcher.record.entries import Byproducts, Entry, MadeExecutable
from dispatcher.record.rows import TaskState
from dispatcher.record.values import Phase, StaleOutputs


class Products:
    """It is asked about files that were not among the inputs when those were last hashed."""

    def __init__(self, session: Session, holding: Holding, ours: Iterable[TaskState | None]) -> None:
        """`ours` are the recorded versions of the submission's tasks."""
        self._state, self._request, self._holding = session.state, session.request, holding
        self._books, self._ledger, self._ours = holding.books, holding.books.ledger, ours
        self._session = session
        self._byproducts: dict[str, int] = {}
        self._made_executable: dict[str, str] = {}
        self._behind = functools.lru_cache(1)(self._families_behind)  # A reader's files are asked about in a row.

    def entries(self) -> list[Entry]:
        found: list[Entry] = [Byproducts(self._byproducts)] if self._byproducts else []
        return [*found, MadeExecutable(self._made_executable)] if self._made_executable else found

    def is_ours(self, task: TaskState | None) -> bool:
        return task is not None and (self._session.has_admitted(task) or task in self._versions_of_ours)

    def of_task(self, spec: TaskSpec, task: TaskState | None, name: str, status: os.stat_result) -> bool:
        path, options = paths.join(spec.folder, name), self._request.options
        if name in spec.logs and not self._holding.has_copies:
            return True
        found = self._ledger.classify(path, task)
        if found.role is not Role.REWROTE and (
            found.is_own or (found.kind is Kind.EDITED and paths.covers(spec.writes, name))
        ):
            return options.stale_outputs is StaleOutputs.MOVE or paths.covers(spec.writes, name)
        if found.kind is Kind.OTHERS:
            is_replaced = (
                is_declared(spec, name) and found.role in (Role.RESULT, Role.DECLARED) and not options.allow_overlaps
            )
            is_nobodys = found.writer is None and found.role is not Role.COMMON
            is_of_a_consumer = bool(task and found.writer and found.writer.family in self._behind(task))
            return is_replaced or is_nobodys or self._is_common(found) or is_of_a_consumer or _came_after(task, found)
        if task is None or not self._holding.has_originals:
            return False
        if task.phase is Phase.LIVE and not self._holding.has_copies:  # Its audit is yet to come.
            return status.st_ctime_ns >= (self._books.audit.start_of(task) or (0 if task.attempt else math.inf))
        return not self._books.scopes.is_alone(task) and self.is_a_byproduct(path, status)

    def _families_behind(self, task: TaskState) -> set[str]:
        """Of the tasks that wait for it, however indirectly. By hand, it would find nothing of theirs."""
        found, ahead = set[str](), [task]
        while ahead:
            more = [each for each in self._state.consumers.get(ahead.pop().first_uid, ()) if each.family not in found]
            found.update(each.family for each in more)
            ahead += more
        return found

    def was_made_by(self, task: TaskState, name: str, mtime: int) -> bool:
        """Of a file that its command names. Where tasks share a folder, the record may know only when it ran."""
        found = self._ledger.classify(paths.join(task.spec.folder, name), task)
        if found.writer:
            return found.role is not Role.REWROTE and (found.is_own or found.kind is Kind.EDITED)
        if task.phase is Phase.LIVE and found.kind is Kind.USERS:
            return self.may_be_a_jobs(paths.join(task.spec.folder, name))
        attempts = (each.attempt for each in self._ledger.versions_of(task))
        return any(attempt.may_have_written(mtime) for attempt in attempts if attempt)

    def of_any_task(self, path: str, status: os.stat_result) -> bool:
        """The same for the common inputs."""
        found = self._ledger.classify(path, None)
        if self.is_a_common_output(path, found):
            return True
        if found.writing and found.role is not Role.REWROTE:
            return self.is_ours(found.writer) or (found.kind is Kind.OTHERS and found.writer is None)
        return self.times_tell and self.is_a_byproduct(path, status)

    def beyond_the_folder(self, spec: TaskSpec, task: TaskState | None, path: str, status: os.stat_result) -> bool:
        """The same for a task's inputs outside its folder. A result of a task that is not its producer is an input."""
        if task and self.is_a_later_ones(task, path):
            return True
        found = self._ledger.classify(path, None)
        if found.is_anothers_result and (other := found.writer):
            if task and other.family == task.family:
                return True
            if other.spec.folder != spec.folder and self._was_not_waited_for(other, task, path):
                return self.is_a_common_output(path, found)
        return self.of_any_task(path, status)

    def _was_not_waited_for(self, writer: TaskState, reader: TaskState | None, path: str) -> bool:
        """Nothing had shown that its output is a folder which the reader's pattern enters."""
        name = path.removeprefix(paths.join(writer.spec.folder, ""))
        is_a_result = writer.is_done and name not in writer.spec.logs and paths.covers(writer.spec.results, name)
        if not is_a_result or self._request.options.allow_overlaps:
            return False
        return reader is None or writer.family not in self._behind(reader)

    def is_a_later_ones(self, reader: TaskState, path: str) -> bool:
        """Whether it is as a task has left it that came after the reader, or is leaving it. See turns.py."""
        later = self._state.later_ones.get(reader.family, ())
        if not later:
            return False
        found = self._ledger.classify(path, None)
        if found.kind is not Kind.USERS and _came_after(reader, found):
            return True
        in_place = (task for task in later if not self._holding.has_copies and reader.family in task.earlier_readers)
        return any(self._may_be_writing(task, path) for task in in_place if task.job)

    def _may_be_writing(self, task: TaskState, path: str) -> bool:
        """Unknown to the ledger: to its log, or before its audit. What has an output's name is first set aside."""
        if task.spec.folder not in paths.above(path):
            return False
        if (name := path.removeprefix(paths.join(task.spec.folder, ""))) in task.spec.logs or not task.is_unaudited:
            return name in task.spec.logs
        began = self._books.audit.start_of(task)
        if status := status_of(f"{self._request.work_dir}/{path}"):
            return status.st_ctime_ns >= (began or math.inf)
        return bool(began) or is_declared(task.spec, name)

    @property
    def times_tell(self) -> bool:
        """Whether a new file outside the tasks' folders may be a job's. An open run's script writes while jobs run."""
        return self._holding.has_originals and not self._request.is_open

    def is_a_common_output(self, path: str, found: Class) -> bool:
        """As the submission's own jobs have left it."""
        if not paths.covers(self._request.backward_common, path):
            return False
        is_on_its_way = self._state.common_fetching or self.may_be_a_jobs(path)
        return is_on_its_way or self._is_common(found)

    def is_a_byproduct(self, path: str, status: os.stat_result) -> bool:
        self.note_if_a_byproduct(path, status)
        return path in self._byproducts

    def note_if_a_byproduct(self, path: str, status: os.stat_result) -> None:
        """Where no task is alone, there is only its time to go by. A job that is still at work leaves that open."""
        if self._is_within_reach(path) and self.busy.of_a_past_job(status):
            self._byproducts[path] = 0 if path.endswith("/") else status.st_mtime_ns

    def may_be_a_jobs(self, path: str) -> bool:
        status = status_of(os.path.join(self._request.work_dir, path)) if self._is_within_reach(path) else None
        return status is not None and self.busy.of_any_job(status)

    def was_only_made_executable(self, task: TaskState | None, path: str, before: Input, now: Input) -> bool:
        """By a job, as in `chmod +x run.sh; ./run.sh`. If its user has done it, the task may have failed to run it."""
        if not (self._holding.has_originals and now.executable and now.digest == before.digest):
            return False
        if self._state.made_executable.get(path) == now.digest:
            return True
        time = status.st_ctime_ns if (status := status_of(f"{self._request.work_dir}/{path}")) else 0
        is_in_its_attempt = task and task.attempt and task.attempt.may_have_written(time)
        if is_a_jobs := bool(is_in_its_attempt or self._is_chmod_called) and self.busy.holds(time):
            self._made_executable[path] = now.digest
        return is_a_jobs

    @functools.cached_property
    def _is_chmod_called(self) -> bool:
        set_up = (line for each in self._request.all_resources.values() for line in each.prepend_script)
        steps = (step for task in self._state.listed for step in task.spec.steps)
        return any("chmod" in each for each in itertools.chain(set_up, steps))

    def _is_within_reach(self, path: str) -> bool:
        """Of jobs. An absolute path is one outside the work dir."""
        return not self._holding.has_copies or os.path.isabs(path)

    def _is_common(self, found: Class) -> bool:
        return (
            found.kind is Kind.OTHERS and found.role is Role.COMMON and (not found.writer or self.is_ours(found.writer))
        )

    @functools.cached_property
    def busy(self) -> BusyTimes:
        return self._books.marks.busy_times()

    @functools.cached_property
    def _versions_of_ours(self) -> set[TaskState]:
        return {version for task in self._ours if task for version in self._ledger.versions_of(task)}


def _came_after(reader: TaskState | None, found: Class) -> bool:
    """See turns.py."""
    return reader is not None and found.writer is not None and reader.family in found.writer.earlier_readers


def is_only_swept_in(listed: Iterable[str], name: str) -> bool:
    """By a pattern such as `*`, which says nothing of any one file."""
    return not paths.covers((each for each in listed if each not in CATCH_ALLS), name)
