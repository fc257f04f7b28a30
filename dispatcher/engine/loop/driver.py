"""The main loop: listen, observe, record, plan, act.

No part of a turn waits. A call that meets a passing fault is made again in a later turn, and transfers and
coroutines run beside the loop. So there is one place that sleeps, `_wait`, and it listens.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Sequence

from dispatcher.engine.files.cleaning import Cleaner
from dispatcher.engine.files.common import CommonOutputs
from dispatcher.engine.files.holding import holding_for
from dispatcher.engine.files.transfers import Transfers
from dispatcher.engine.loop import steering
from dispatcher.engine.loop.announcer import Announcer
from dispatcher.engine.loop.closer import Closer
from dispatcher.engine.loop.observer import Observer
from dispatcher.engine.loop.pools import Pools
from dispatcher.engine.loop.progress import Display, Publisher
from dispatcher.engine.loop.purges import Purges
from dispatcher.engine.loop.submitter import Submitter
from dispatcher.engine.outage import Activity
from dispatcher.engine.rules import planner, pools
from dispatcher.engine.rules.backlog import Backlog
from dispatcher.engine.rules.lifecycle import Moment, Verb
from dispatcher.engine.rules.planner import Action
from dispatcher.engine.rules.policy import Policy
from dispatcher.engine.session import TICK, Session
from dispatcher.engine.target import Target
from dispatcher.record import entries
from dispatcher.record.lock import Message
from dispatcher.record.state import State
from dispatcher.record.values import Ending

LONGEST_WAIT = 60


class Driver:
    def __init__(self, session: Session, display: Display | None = None) -> None:
        request = session.request
        self.session = session
        self.target = Target(request.machine, session)
        self.policy = Policy.of(request)
        self.holding = holding_for(session)
        self.backlog = Backlog()
        self.purges = Purges(session, self.target, self._forget_what_was_sent)
        self.observer = Observer(session, self.target, self.purges)
        self.closer = Closer(session, self.target, self.observer, self.policy)
        self.pools = Pools(session, self.target)
        self.submitter = Submitter(session, self.target, self.holding, self.backlog, self.observer, self.policy)
        self.transfers = Transfers(session, self.target, self.holding, self.backlog, self.policy)
        self.common_outputs = CommonOutputs(session, self.target, self.holding, self.transfers.downloader, self.policy)
        self.cleaner = Cleaner(session, self.target, self.holding, self.transfers.downloader)
        self.announcer = Announcer(session)
        self.steering = steering.Steering(session, self.backlog)
        self._publisher = Publisher(session, display)
        self._woke = session.now()  # What was due by then has had its turn.
        self._has_heard_cancel = False
        self._is_refreshing = False
        # Without a pool, tasks beyond a cap would wait for a driver that is about to leave.
        self._needs_job_cap = request.resources.max_jobs is None and (self.policy.has_pools or not self.policy.polling)
        self._planned: set[Hashable] = set()

    @property
    def state(self) -> State:
        return self.session.state

    def run(self) -> Ending:
        """Drive the run until the planner ends it."""
        while True:
            self._listen()
            self._observe()
            self.transfers.harvest()
            self.announcer.announce()
            self._listen()  # A callback may have taken its time.
            self.steering.take_orders()
            actions = self._plan()
            if actions and isinstance(actions[0], planner.Finish):
                return actions[0].ending
            acted = self._act(actions)
            self._show()
            if not acted:
                self._wait()

    def catch_up(self) -> None:
        """Learn what became of the recorded jobs, starting and stopping nothing."""
        self.observer.look()
        verbs = {Verb.RECEIVE, Verb.RECLAIM, Verb.CLOSE, Verb.GIVE_UP}
        if self.session.record.writable:
            verbs.add(Verb.FENCE)
        while not self.purges.folder_is_missing and not self._listen():
            self.transfers.harvest()
            moment = self._moment(room={})
            actions = [each for each in planner.about_jobs(self.state, self.policy, moment) if each.move.verb in verbs]
            if not actions and self.transfers.is_idle:
                return
            acted = self._act(actions)
            self.transfers.carry_on()
            if not acted:
                self._wait(observing=False)

    def steer(self, patience: float) -> None:
        """Only take in the orders about single tasks and see them through, submitting nothing."""
        deadline = self.session.now() + patience
        while not self._listen():
            self.transfers.harvest()
            self.steering.take_orders()
            if self.purges.folder_is_missing or self.session.now() > deadline:
                return
            acted = self._act(planner.under_way(self.state, self.policy, self._moment(room={})))
            self.transfers.start_download()
            self.transfers.carry_on()
            if acted:
                continue
            if not (self.transfers.is_busy or self.steering.has_orders or steering.is_under_way(self.state)):
                return
            self._wait()
            self._observe()

    def send_inputs(self) -> None:
        """Only upload the inputs of the pending tasks."""
        self.backlog.refill(self.state, self.policy)
        if self.backlog.queues:
            self.target.outage.wait_out(self.submitter.open_run)
            self.target.outage.wait_out(self.submitter.learn_limits)
        while not self._listen() and (self.backlog.unsent or not self.transfers.is_idle):
            self.transfers.start_upload()
            self._wait(observing=False)
            self.transfers.harvest()
            self._show()

    def fetch_results(self) -> None:
        """Only bring home what has finished or failed, and announce it."""
        while not self._listen() and (self.transfers.is_busy or self.announcer.is_busy):
            self.transfers.start_download()
            self.announcer.announce()
            if self.transfers.is_busy or self.announcer.is_busy:
                self._wait(observing=False)
            self.transfers.harvest()

    def learn_job_cap(self) -> None:
        if self._needs_job_cap:
            machine = self.target.machine
            cap = machine.default_max_jobs()
            self.policy = dataclasses.replace(self.policy, max_jobs=cap, host_cpus=cap if machine.is_one_host else 0)
            self._needs_job_cap = False

    def close(self) -> None:
        self.announcer.close()
        self.transfers.close()

    def _listen(self) -> bool:
        if self.session.listen() and not self._has_heard_cancel:
            self._has_heard_cancel = True
            self.target.outage.end_pauses()
            self.transfers.abandon_upload()
        return self._has_heard_cancel

    def _observe(self) -> None:
        """Do what is due. `fetch` asks for a look at once, and waits until its message is taken."""
        messages = self.session.record.driver
        if not self._is_refreshing and messages.has(Message.REFRESH):
            self._is_refreshing = True
            self.observer.look_next_turn()
        self.observer.observe()
        if self._is_refreshing and not self.observer.is_cut_off:
            messages.take(Message.REFRESH)
            self._is_refreshing = False

    def _plan(self) -> list[Action]:
        outage = self.target.outage
        if self.purges.folder_is_missing and self.transfers.is_idle:
            outage.try_once(Activity.START_OVER, lambda: self.purges.start_over(self.policy.grace))
        if self.purges.folder_is_missing:
            self.transfers.carry_on()
            return []
        room: dict[str, int] = {}
        wants_more_jobs = planner.wants_more_jobs(self.state, self.policy, self._has_heard_cancel)
        has_work = self.state.ungrouped or self.backlog.queues or self.state.pools
        is_ready = not (wants_more_jobs and has_work) or outage.try_once(Activity.PREPARE, self._prepare)
        if wants_more_jobs and is_ready and self.backlog.queues:
            self.transfers.start_upload()
            room = self.submitter.room()
        self.transfers.start_download(inputs_are_due=wants_more_jobs and bool(self.backlog.unsent))
        self.transfers.carry_on()
        if not self.backlog.queues and all(job.id for job in self.state.live.values()):
            outage.passed(Activity.SUBMIT)
        return planner.plan(self.state, self.backlog.queues, self.policy, self._moment(room, is_ready))

    def _prepare(self) -> None:
        """All that must be in place before a submit."""
        self.learn_job_cap()
        self.backlog.refill(self.state, self.policy)
        if self.backlog.queues:
            self.submitter.open_run()
            self.transfers.start_upload()  # It need not wait for the scheduler's answer.
            self.submitter.learn_limits()

    def _moment(self, room: dict[str, int], is_ready: bool = True) -> Moment:
        # A cancel waits for the results that are on their way, but not for an outage or a late output.
        transferring = self.transfers.is_downloading if self._has_heard_cancel else self.transfers.is_busy
        return Moment(
            now=self.session.now(),
            queried=self.observer.queried,
            read=self.observer.read,
            scheduler_is_away=self.target.outage.is_failing(Activity.QUERY),
            cancelled=self.closer.cancelled,
            close_after=self.closer.close_after,
            receipts=self.transfers.receipts,
            room=room,
            queue_full=self.submitter.full_queues,
            busy=transferring or self.announcer.is_busy or not is_ready,
            cancelling=self._has_heard_cancel,
        )

    def _act(self, actions: Sequence[Action]) -> bool:
        """Say whether anything was done. What meets a passing fault is left for the planner to ask for again."""
        outage, planned = self.target.outage, {_activity_of(action) for action in actions}
        for activity in self._planned - planned:
            outage.forget(activity)
        self._planned = planned
        done = [outage.try_once(_activity_of(each), functools.partial(self._carry_out, each)) for each in actions]
        return any(done)

    def _carry_out(self, action: Action) -> None:
        match action:
            case planner.Submit(groups):
                self.submitter.submit(groups)
            case planner.Handle(move, jobs) if move.verb is Verb.RECEIVE:
                self.transfers.receive(jobs)
            case planner.Handle(move, jobs) if move.verb is Verb.RECLAIM:
                self.pools.reclaim([task for job in jobs for task in pools.open_tasks_of(job)])
            case planner.Offer(jobs):
                self.pools.offer(jobs)
            case planner.TakeBack(tasks):
                self.pools.take_back(tasks)
            case planner.Handle(move, jobs):
                self.closer.handle(move, jobs, self.transfers.receipts)
                self.submitter.take_note_of(jobs)
            case planner.Revoke(lines):
                self.closer.revoke(lines)
            case planner.Drain(jobs):
                self.session.record.add(entries.Draining([job.name for job in jobs]))
            case planner.Decide(verdicts):
                self.session.record.add(entries.Judged(self.session.now(), verdicts))
            case planner.Abandon(tasks):
                self.session.record.add(entries.Abandoned([task.uid for task in tasks]))

    def _wait(self, observing: bool = True) -> None:
        """Sleep until something is due, another thread has news, or a message comes."""
        session, began = self.session, self._woke
        due = [
            session.now() + LONGEST_WAIT,
            self.target.outage.next_time(began),
            self.transfers.next_time(began),
            self.closer.next_time(began),
            self.submitter.next_time(began),
        ]
        if observing:
            due.append(self.observer.next_time)
        until = min(due)
        while not session.clock.wait(session.wake, max(0, min(TICK, until - session.now()))):
            if session.now() >= until or session.listen() != self._has_heard_cancel:
                break
            if observing and not self._is_refreshing and session.record.driver.has(Message.REFRESH):
                break
            if observing and session.record.driver.has(Message.STEER):
                break
            self._show()
        session.wake.clear()
        self._woke = session.now()

    def _show(self) -> None:
        self._publisher.publish(self.transfers.bytes_moved + self.submitter.bytes_moved)

    def _forget_what_was_sent(self) -> None:
        self.backlog.clear()
        self.holding.forget_what_was_sent()
        self.submitter.forget_what_was_sent()


def _activity_of(action: Action) -> Hashable:
    return action.move.verb if isinstance(action, planner.Handle) else type(action).__name__
