"""Taking in what `cancel` and `retry` have ordered for single tasks. The planner then does the rest."""

from __future__ import annotations

from dispatcher.engine.backlog import Backlog
from dispatcher.engine.rules.room import our_jobs
from dispatcher.engine.session import Session
from dispatcher.helpers import log
from dispatcher.record import entries
from dispatcher.record.lock import Message
from dispatcher.record.orders import Deed, Order, Orders
from dispatcher.record.rows import TaskState
from dispatcher.record.state import State
from dispatcher.record.values import Cancel, Phase, Stage


class Steering:
    def __init__(self, session: Session, backlog: Backlog) -> None:
        self._session, self._backlog = session, backlog
        self._orders = Orders(session.record.path)
        self.has_orders = True  # A command that was killed may have left one.

    def take_orders(self) -> None:
        record = self._session.record
        if record.writable and (record.driver.take(Message.STEER) or self.has_orders):
            self.has_orders = False
            for file, order in self._orders.waiting():
                if not self._take(order):
                    self.has_orders = True
                    return
                file.unlink(missing_ok=True)

    def _take(self, order: Order) -> bool:
        record, state = self._session.record, self._session.state
        tasks = affected_by(order, state)
        uids = [task.uid for task in tasks]
        if order.deed in (Deed.RETRY, Deed.AGAIN):
            if state.open_runs and any(task.is_listed and task.logs_are_due for task in tasks):
                return False  # Its logs and its checkpoint come home first.
            done = [task.uid for task in tasks if task.is_done]
            record.add(entries.Renewed([task.uid for task in tasks if not task.is_done]), entries.AskedAgain(done))
            return True
        if order.deed is Deed.CANCEL:
            record.add(entries.Cancelled(uids, Cancel.UNTIL_RETRY))
        else:
            record.add(
                entries.Cancelled(uids, Cancel.THIS_RUN), entries.Draining([job.name for job in our_jobs(state)])
            )
        self._backlog.clear()  # The tasks that were to share their jobs are grouped again.
        log.info("starting no more tasks" if order.deed is Deed.DRAIN else f"cancelling {log.count(len(uids), 'task')}")
        return True


def affected_by(order: Order, state: State) -> list[TaskState]:
    named = filter(None, map(state.current_version, order.first_uids))
    match order.deed:
        case Deed.CANCEL:
            return [task for task in named if not task.is_done]
        case Deed.RETRY:
            return [task for task in named if task.cancel or task.phase in (Phase.FAILED, Phase.ABANDONED)]
        case Deed.AGAIN:
            return [task for task in named if task.cancel or task.phase not in (Phase.PENDING, Phase.LIVE)]
        case Deed.DRAIN:
            return [task for task in state.listed if task.phase in (Phase.PENDING, Phase.LIVE) and not task.cancel]


def is_under_way(state: State) -> bool:
    """Whether a cancelled task is still running, or a job that is not wanted still in the queue."""
    for task in state.recalled:
        if (job := state.job_of(task)) and (job.stage is Stage.STOPPING or task.number in job.attempts):
            return True
    return any(job.is_draining and job.stage in (Stage.QUEUED, Stage.STOPPING) for job in state.live.values())
