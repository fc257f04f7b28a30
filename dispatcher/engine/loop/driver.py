"""The main loop: listen, observe, record, plan, act.

No part of a turn waits. A call that meets a passing fault is made again in a later turn, and transfers and
coroutines run beside the loop. So there is one place that sleeps, `_wait`, and it listens.
"""

from __future__ import annotations

from dispatcher.engine.loop import steering
from dispatcher.engine.loop.announcer import Announcer
from dispatcher.engine.loop.progress import Display, Publisher
from dispatcher.engine.loop.site import Site
from dispatcher.engine.rules import planner
from dispatcher.engine.rules.lifecycle import Verb
from dispatcher.engine.session import TICK, Session
from dispatcher.record.lock import Message
from dispatcher.record.state import State
from dispatcher.record.values import Ending

LONGEST_WAIT = 60


class Driver:
    def __init__(self, session: Session, display: Display | None = None) -> None:
        self.session = session
        self.site = Site("", session.request.machine, session)
        self.announcer = Announcer(session)
        self.steering = steering.Steering(session, self.site.backlog)
        self._publisher = Publisher(session, display)
        self._woke = session.now()  # What was due by then has had its turn.
        self._has_heard_cancel = False
        self._is_refreshing = False

    @property
    def state(self) -> State:
        return self.session.state

    def run(self) -> Ending:
        """Drive the run until the planner ends it."""
        while True:
            self._listen()
            self._observe()
            self.site.transfers.harvest()
            self.announcer.announce()
            self._listen()  # A callback may have taken its time.
            self.steering.take_orders()
            actions = self.site.plan(self.announcer.is_busy)
            if actions and isinstance(actions[0], planner.Finish):
                return actions[0].ending
            acted = self.site.act(actions)
            self._show()
            if not acted:
                self._wait()

    def catch_up(self) -> None:
        """Learn what became of the recorded jobs, starting and stopping nothing."""
        self.site.observer.look()
        verbs = {Verb.RECEIVE, Verb.RECLAIM, Verb.CLOSE, Verb.GIVE_UP}
        if self.session.record.writable:
            verbs.add(Verb.FENCE)
        while not self.site.purges.folder_is_missing and not self._listen():
            self.site.transfers.harvest()
            moment = self.site.moment()
            actions = [
                each for each in planner.about_jobs(self.state, self.site.policy, moment) if each.move.verb in verbs
            ]
            if not actions and self.site.transfers.is_idle:
                return
            acted = self.site.act(actions)
            self.site.transfers.carry_on()
            if not acted:
                self._wait(observing=False)

    def steer(self, patience: float) -> None:
        """Only take in the orders about single tasks and see them through, submitting nothing."""
        deadline = self.session.now() + patience
        while not self._listen():
            self.site.transfers.harvest()
            self.steering.take_orders()
            if self.site.purges.folder_is_missing or self.session.now() > deadline:
                return
            acted = self.site.act(planner.under_way(self.state, self.site.policy, self.site.moment()))
            self.site.transfers.start_download()
            self.site.transfers.carry_on()
            if acted:
                continue
            if not (self.site.transfers.is_busy or self.steering.has_orders or steering.is_under_way(self.state)):
                return
            self._wait()
            self._observe()

    def send_inputs(self) -> None:
        """Only upload the inputs of the pending tasks."""
        self.site.backlog.refill(self.state, self.site.policy)
        if self.site.backlog.queues:
            self.site.target.outage.wait_out(self.site.submitter.open_run)
            self.site.target.outage.wait_out(self.site.submitter.learn_limits)
        while not self._listen() and (self.site.backlog.unsent or not self.site.transfers.is_idle):
            self.site.transfers.start_upload()
            self._wait(observing=False)
            self.site.transfers.harvest()
            self._show()

    def fetch_results(self) -> None:
        """Only bring home what has finished or failed, and announce it."""
        while not self._listen() and (self.site.transfers.is_busy or self.announcer.is_busy):
            self.site.transfers.start_download()
            self.announcer.announce()
            if self.site.transfers.is_busy or self.announcer.is_busy:
                self._wait(observing=False)
            self.site.transfers.harvest()

    def close(self) -> None:
        self.announcer.close()
        self.site.transfers.close()

    def _listen(self) -> bool:
        self.session.record.driver.confirm()
        if self.session.listen() and not self._has_heard_cancel:
            self._has_heard_cancel = True
            self.site.hear_cancel()
        return self._has_heard_cancel

    def _observe(self) -> None:
        """Do what is due. `fetch` asks for a look at once, and waits until its message is taken."""
        messages = self.session.record.driver
        if not self._is_refreshing and messages.has(Message.REFRESH):
            self._is_refreshing = True
            self.site.observer.look_next_turn()
        self.site.observer.observe()
        if self._is_refreshing and not self.site.observer.is_cut_off:
            messages.take(Message.REFRESH)
            self._is_refreshing = False

    def _wait(self, observing: bool = True) -> None:
        """Sleep until something is due, another thread has news, or a message comes."""
        session = self.session
        until = min(session.now() + LONGEST_WAIT, self.site.next_time(self._woke))
        if observing:
            until = min(until, self.site.observer.next_time)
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
        self._publisher.publish(self.site.bytes_moved)
