"""The driver's side of an open run: other threads hand it tasks, and get their results as futures."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from dispatcher.contexts.transfer import OWN_FILES
from dispatcher.engine.clock import fulfil
from dispatcher.engine.commands import run
from dispatcher.engine.commands.admission import Admission
from dispatcher.engine.commands.finish import Conclusion
from dispatcher.engine.loop.driver import Driver
from dispatcher.engine.resume import meanwhile
from dispatcher.engine.resume.identity import describe
from dispatcher.engine.session import TICK
from dispatcher.errors import ChangeError, ConfigError, DispatcherError, RecordError
from dispatcher.helpers import log
from dispatcher.model import TaskSpec
from dispatcher.record import entries, results, stages
from dispatcher.record.rows import TaskState
from dispatcher.record.values import Cancel, Phase
from dispatcher.result import TaskResult

T = TypeVar("T")

TIME_SLICE = 0.2  # After this long, the loop gets a turn before the next request.
_REFUSALS = (ConfigError, RecordError)
NEXT_REQUEST = 0.003  # It waits so long for one, so that a script's burst of tasks goes out together.


class Ticket(Future[TaskResult]):
    """The future of one `submit`."""

    def __init__(self) -> None:
        super().__init__()
        self.was_looked_at = False
        self._is_begun, self._begin_lock = False, threading.Lock()

    def result(self, timeout: float | None = None) -> TaskResult:
        try:
            return super().result(timeout)
        finally:
            self.was_looked_at |= self.done()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error, self.was_looked_at = super().exception(timeout), True
        return error

    def begin(self) -> bool:
        """From here on it cannot be cancelled. Returns False if it has been, and tells those who wait."""
        with self._begin_lock:
            if not self._is_begun:
                self._is_begun = True
                self.set_running_or_notify_cancel()
        return not self.cancelled()

    def settle(self, outcome: TaskResult | BaseException) -> None:
        if self.begin() and not self.done():
            self.set_exception(outcome) if isinstance(outcome, BaseException) else self.set_result(outcome)


class Desk:
    """Each future is settled in a thread of its own, so that a callback may take its time, submit and wait."""

    def __init__(self, driver: Driver, admission: Admission, error_for: Callable[[TaskResult], BaseException]) -> None:
        self._driver, self._session, self.admission, self._error_for = driver, driver.session, admission, error_for
        self._thread = threading.get_ident()
        self._lock, self._knock = threading.Lock(), threading.Event()
        self._requests: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._owed = 0  # The tickets whose callbacks have yet to return.
        self._is_closing = False
        self._refusal: BaseException | None = None  # Once no more is taken in.
        self._settlers: set[threading.Thread] = set()
        self._positions: dict[object, int] = {}  # Of the admitted tasks, by what makes two the same.
        self._waiting: dict[int, list[Ticket]] = {}  # By position.
        self._failed: dict[int, list[Ticket]] = {}
        self._doubts: list[tuple[ChangeError, list[Ticket]]] = []
        driver.take_in_more = self._take_in_more

    # From any thread.

    def ask(self, work: Callable[[], T]) -> T:
        """Have the driver do this between two turns."""
        if threading.get_ident() == self._thread:
            return work()
        with self._lock:
            if self._refusal:
                raise self._refusal
            self._requests.append((reply := Future[T](), work))
        self._wake()
        return reply.result()

    def close(self) -> None:
        """The run ends once every task has, and no callback has brought another."""
        self._is_closing = True
        self._wake()

    def leave(self) -> None:
        self._session.is_to_leave = True
        self._wake()

    def is_its_own_thread(self) -> bool:
        return threading.current_thread() in self._settlers or threading.get_ident() == self._thread

    def _wake(self) -> None:
        self._knock.set()
        self._session.wake.set()

    # In the driver's thread.

    def serve(self, error_of: Callable[[Conclusion | None], BaseException | None]) -> Conclusion | None:
        """Returns nothing if no task ever came. Whatever ends it, no future is left open."""
        error: BaseException = DispatcherError("the run is closed")
        try:
            while not self._session.admitted:
                is_open = not self._session.listen() and self._take_in_more()
                if not self._session.admitted:
                    if not is_open:
                        return None
                    self._knock.wait(TICK)
            conclusion = run.carry_out(self._driver)
            self._tell_of_news()
            error = error_of(conclusion) or error
            return conclusion
        except KeyboardInterrupt:
            error = DispatcherError("the run was left; its jobs keep running")
            raise
        except BaseException as raised:
            error = raised
            raise
        finally:
            self._end_with(error)

    @property
    def admitted(self) -> int:
        return self._session.admitted

    def enter(self, specs: Sequence[TaskSpec]) -> list[tuple[int, Ticket]]:
        """Admit those that are new, all or none. Returns each one's position and future."""
        session, state = self._session, self._session.state
        names = [_what_makes_it_itself(spec, session.request.envs[spec.needs.profile]) for spec in specs]
        is_new = len(specs) > 1 or names[0] not in self._positions
        positions = range(session.admitted, session.admitted + len(specs)) if is_new else [self._positions[names[0]]]
        if is_new:
            self.admission.admit(specs)
            self._positions.update(zip(names, positions, strict=True))
        else:
            self._enter_again(state.listed[positions[0]])
        tasks = [state.listed[position] for position in positions]
        if again := [task.uid for task in tasks if task.cancel is Cancel.THIS_RUN and task.phase is not Phase.LIVE]:
            session.record.add(entries.Renewed(again))
        state.news = state.news or {}
        state.news.update(dict.fromkeys(tasks))
        return [(position, self._ticket_for(position)) for position in positions]

    def _enter_again(self, task: TaskState) -> None:
        """Its one result must be what it would give now."""
        session, holding = self._session, self._driver.site.holding
        near = self.admission.neighbourhoods.of([task.spec]).earlier
        later = [f"the result of {describe(each.spec)}" for each in near if task.family in each.earlier_readers]
        if changed := later or meanwhile.edits_of(session, holding, task):
            raise ChangeError(
                f"{describe(task.spec)} has been submitted to this run before, and {log.some(changed, 3)} has changed "
                "since. Give the new task a folder of its own"
            )
        if (
            task.phase is Phase.COLLECTED
            and not task.is_asked_again
            and meanwhile.has_lost_a_file(session, holding, task)
        ):
            session.record.add(entries.AskedAgain([task.uid]))

    def unseen(self, failures: Sequence[TaskResult]) -> list[TaskResult]:
        """Those of which no future has been cancelled, or asked for its outcome."""
        seen = {position for position, tickets in self._failed.items() if any(each.was_looked_at for each in tickets)}
        return [each for each in failures if each.index in self._failed and each.index not in seen]

    def unseen_doubt(self) -> ChangeError | None:
        for doubt, tickets in self._doubts:
            if not any(each.was_looked_at or each.cancelled() for each in tickets):
                return doubt
        return None

    def _ticket_for(self, position: int) -> Ticket:
        def if_cancelled(ticket: Ticket) -> None:
            if ticket.cancelled() and not ticket.begin():
                with contextlib.suppress(Exception):  # The run may be over.
                    self.ask(lambda: self._cancel(position))

        ticket = Ticket()
        ticket.add_done_callback(if_cancelled)  # type: ignore[arg-type]
        self._waiting.setdefault(position, []).append(ticket)
        with self._lock:
            self._owed += 1
        return ticket

    def _cancel(self, position: int) -> None:
        tickets, task = self._waiting.get(position), self._session.state.listed[position]
        if tickets and all(each.cancelled() for each in tickets) and task.phase in (Phase.PENDING, Phase.LIVE):
            self._session.record.add(entries.Cancelled([task.uid], Cancel.THIS_RUN, stops=True))
            self._driver.site.backlog.clear()

    def _take_in_more(self) -> bool:
        until = self._session.now() + TIME_SLICE
        while self._requests and self._session.now() < until:
            self._knock.clear()
            reply, work = self._requests.popleft()
            fulfil(reply, work)
            if (error := reply.exception()) and not isinstance(error, _REFUSALS):
                raise error  # The record may be half way.
            if not self._requests:
                self._knock.wait(NEXT_REQUEST)
        self._knock.clear()
        if self._requests:
            self._wake()
        self._tell_of_news()
        with self._lock:
            if self._is_closing and not (self._owed or self._requests or self._driver.announcer.is_busy):
                self._refusal = self._refusal or DispatcherError("the run is closed")
            return self._refusal is None

    def _tell_of_news(self) -> None:
        state = self._session.state
        if not (news := state.news):
            return
        state.news, blocked = {}, stages.blockage(state).blocked
        for task in (each for each in (*news, *blocked) if each.position in self._waiting and not each.is_asked_again):
            has_ended = task.phase in (Phase.COLLECTED, Phase.FAILED, Phase.ABANDONED) and not task.logs_are_due
            if has_ended or task in blocked:
                self._tell_of(task, results.result_of(state, task, self._session.shared_folders, blocked=blocked))
            elif task.is_done or (task.attempt and task.job and task.number in state.jobs[task.job].attempts):
                for ticket in self._waiting[task.index]:
                    ticket.begin()

    def _tell_of(self, task: TaskState, result: TaskResult) -> None:
        tickets = self._waiting[task.index]
        wanted = sum(not each.cancelled() for each in tickets)
        if task.cancel is Cancel.THIS_RUN and 0 < wanted < len(tickets):  # Submitted again as it was being stopped.
            self._session.record.add(entries.Renewed([task.uid]))
            return
        if wanted and not task.is_done:
            self._failed.setdefault(task.index, []).extend(tickets)
        if doubt := self._doubt_about(task):
            self._doubts.append((doubt, tickets))
        for ticket in tickets:
            self._settle(ticket, (doubt or result) if task.is_done else self._error_for(result))
        del self._waiting[task.index]  # Last, so that they get the error if any of this fails.

    def _doubt_about(self, task: TaskState) -> ChangeError | None:
        """Inputs must stay as they are from `submit` until the result is handed over."""
        if not (changed := task.is_done and meanwhile.edits_of(self._session, self._driver.site.holding, task)):
            return None
        return ChangeError(f"{log.some(changed, 3)} changed after {describe(task.spec)} was submitted. {OWN_FILES}")

    def _settle(self, ticket: Ticket, outcome: TaskResult | BaseException) -> None:
        def settle() -> None:
            ticket.settle(outcome)
            with self._lock:
                self._owed -= 1
                self._settlers.remove(thread)
            if self._is_closing:
                self._wake()

        self._settlers.add(thread := threading.Thread(target=settle, name="dispatcher-future", daemon=True))
        thread.start()

    def _end_with(self, error: BaseException) -> None:
        with self._lock:
            self._refusal = error
        for reply, _ in self._requests:
            reply.set_exception(error)
        for ticket in (each for tickets in self._waiting.values() for each in tickets):
            self._settle(ticket, error)


def _what_makes_it_itself(spec: TaskSpec, env: str) -> object:
    return spec.folder, spec.steps, spec.forward, spec.results, spec.flow.outer, spec.flow.remote_inputs, env
