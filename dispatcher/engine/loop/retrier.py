"""Between two attempts of a task: the audit of the last, and what the next needs in order to start afresh."""

from __future__ import annotations

from dispatcher.engine.backlog import Pending
from dispatcher.engine.files.holding import Holding
from dispatcher.engine.files.making_way import WayMaker
from dispatcher.engine.resume.edits import own_rewritings
from dispatcher.engine.rules import retries
from dispatcher.engine.session import Session
from dispatcher.helpers import log
from dispatcher.model import Cause
from dispatcher.record.entries import Judged, Verdict
from dispatcher.record.rows import TaskState
from dispatcher.record.values import Failure


class Retrier:
    def __init__(self, session: Session, holding: Holding, way: WayMaker, pending: Pending) -> None:
        self._session, self._holding, self._way, self._pending = session, holding, way, pending

    def prepare(self) -> None:
        """Before pending tasks are put in jobs."""
        session = self._session
        if unaudited := list(session.state.unaudited):
            if not self._holding.has_copies and any(task.attempt for task in unaudited):
                self._holding.books.scopes.meet(
                    session.neighbours()
                )  # Another submission may have begun in their folders.
            session.record.add(*self._holding.books.audit.of(unaudited)[1])
        if spoilt := [task for task in self._pending.news(session.state) if task.is_spoilt or self._changed_by(task)]:
            session.record.add(Judged(session.now(), [self._start_over(task) for task in spoilt]))

    def _changed_by(self, task: TaskState) -> list[str]:
        """The originals that stand between it and a fresh start."""
        request = self._session.request
        if not (task.rewrote or task.doubts) or request.retries_in_its_folder(task.spec):
            return []
        return own_rewritings(task, request) if task.is_spoilt or not task.has_kept_work else []

    def _start_over(self, task: TaskState) -> Verdict:
        """With copies, its inputs are sent again."""
        self._way.put_inputs_back(task)
        if not (lost := self._changed_by(task)):
            return retries.starting_over(task)
        failure = task.failure or Failure(Cause.LOST)
        advice = (
            f"it is not tried again, as {log.some(lost)} changed during that attempt. "
            "strategy.retry_from: folder lets a task go on in its folder as it left it"
        )
        return retries.for_good(task, failure._replace(detail="\n".join(filter(None, [failure.detail, advice]))))
