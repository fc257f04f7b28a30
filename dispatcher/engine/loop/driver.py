"""The main loop: listen, observe, record, plan, act.

No part of a turn waits. A call that meets a passing fault is made again in a later turn, and transfers and
coroutines run beside the loop. So there is one place that sleeps, `_wait`, and it listens.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from dispatcher.engine.backlog import Pending
from dispatcher.engine.loop import steering
from dispatcher.engine.loop.announcer import Announcer
from dispatcher.engine.loop.follower import Follower
from dispatcher.engine.loop.progress import Display, Publisher
from dispatcher.engine.loop.retrier import Retrier
from dispatcher.engine.loop.site import Site
from dispatcher.engine.loop.spreader import Hand, Spreader
from dispatcher.engine.rules import planner, retries
from dispatcher.engine.rules.lifecycle import Verb
from dispatcher.engine.session import TICK, Session
from dispatcher.record.lock import Message
from dispatcher.record.rows import JobState, TaskState
from dispatcher.record.state import State
from dispatcher.record.values import Ending, Phase

LONGEST_WAIT = 60


class Driver:
    def __init__(self, session: Session, display: Display | None = None) -> None:
        self.session, self.pending = session, Pending()
        hands = [Hand(self.pending) for _ in session.places]
        self.site = Site(session.places[0], session, hands[0] if hands[1:] else self.pending)  # The first.
        self.sites = [
            self.site,
            *(Site(place, session, hand, self.site) for place, hand in zip(session.places[1:], hands[1:], strict=True)),
        ]
        self.spreader = Spreader(session, self.pending, self.sites, hands) if hands[1:] else None
        self.announcer = Announcer(session)
        self.steering = steering.Steering(session, self.site.backlog)
        self.take_in_more: Callable[[], bool] = lambda: False  # For an open run. Returns whether still more may come.
        self._retrier = Retrier(session, self.site.holding, self.site.way, self.pending)
        self._follower = Follower(session, self.site.way, self.site.backlog)
        self._publisher = Publisher(session, display)
        self._woke = session.now()  # What was due by then has had its turn.
        self._has_heard_cancel = False
        self._is_refreshing = False

    @property
    def state(self) -> State:
        return self.session.state

    def site_of(self, item: TaskState | JobState | None) -> Site:
        """Where its files are, as far as they are anywhere."""
        key = self.state.site_of(item) if item and item.run else None
        return next((site for site in self.sites if site.target.site == key), self.site)

    def run(self) -> Ending:
        """Drive the run until the planner ends it."""
        while True:
            self._listen()
            self._observe()
            self._harvest()
            self.announcer.announce()
            is_open = self.take_in_more()
            self._listen()  # A callback may have taken its time.
            self.steering.take_orders()
            is_in_step, acted = self._see_to_pending_tasks()
            acted |= self._settle_failures_without_logs()
            expects_more = self._expects_more(is_open)
            plans = {site: site.plan(self.announcer.is_busy, is_in_step, expects_more) for site in self.reachable}
            if not acted and (ending := self._ending(plans)):
                return ending
            acted = any([acted, *(site.act(actions) for site, actions in plans.items() if not _ends(actions))])
            self._show()
            if not acted:
                self._wait()

    def catch_up(self) -> None:
        """Learn what became of the recorded jobs, starting and stopping nothing."""
        verbs = {Verb.RECEIVE, Verb.RECLAIM, Verb.CLOSE, Verb.GIVE_UP}
        if self.session.record.writable:
            verbs.add(Verb.FENCE)
        for site in (each for each in self.sites if each.target.folder and each.target.folder.ready):
            site.observer.look()
            while not site.purges.folder_is_missing and not self._listen() and site.link.is_up:
                site.transfers.harvest()
                actions = [
                    each
                    for each in planner.about_jobs(self.state, site.policy, site.moment())
                    if each.move.verb in verbs
                ]
                if not actions and site.transfers.is_idle:
                    break
                acted = site.act(actions)
                site.transfers.carry_on()
                if not acted:
                    self._wait(observing=False)

    def steer(self, patience: float) -> None:
        """Only take in the orders about single tasks and see them through, submitting nothing."""
        deadline = self.session.now() + patience
        while not self._listen():
            self._harvest()
            self.steering.take_orders()
            if any(site.purges.folder_is_missing for site in self.sites) or self.session.now() > deadline:
                return
            acted = self._settle_failures_without_logs()
            for site in self.reachable:
                acted |= site.act(planner.under_way(self.state, site.policy, site.moment()))
                site.transfers.start_download()
                site.transfers.carry_on()
            if acted:
                continue
            is_busy = any(site.transfers.is_busy for site in self.reachable)
            if not (is_busy or self.steering.has_orders or steering.is_under_way(self.state)):
                return
            self._wait()
            self._observe()

    def group_all(self) -> None:
        """Put every task that is ready in a backlog, for a plan or a dry run."""
        if self.spreader:
            self.spreader.spread(is_for_good=True)
        for site in self.sites:
            site.backlog.refill(self.state, site.policy)

    def send_inputs(self) -> None:
        """Only upload the inputs of the pending tasks."""
        self.group_all()
        for site in (each for each in self.sites if each.backlog.queues):
            site.target.outage.wait_out(site.submitter.open_run)
            site.target.outage.wait_out(site.submitter.learn_limits)
            while not self._listen() and (site.backlog.unsent or not site.transfers.is_idle):
                site.transfers.start_upload()
                self._wait(observing=False)
                site.transfers.harvest()
                self._show()

    def fetch_results(self) -> None:
        """Only bring home what has finished or failed, and announce it."""

        def is_busy() -> bool:
            return self.announcer.is_busy or any(site.transfers.is_busy for site in self.reachable)

        self._settle_failures_without_logs()
        while not self._listen() and is_busy():
            for site in self.reachable:
                site.transfers.start_download()
            self.announcer.announce()
            if is_busy():
                self._wait(observing=False)
            self._harvest()

    def close(self) -> None:
        self.announcer.close()
        for site in self.sites:
            site.transfers.close()

    @property
    def reachable(self) -> list[Site]:
        return [site for site in self.sites if site.link.is_up]

    def _see_to_pending_tasks(self) -> tuple[bool, bool]:
        """Before any is put in a job. Returns whether they are in step, and whether any was moved."""
        if self.spreader is None and self.site.purges.folder_is_missing:
            return False, False
        self._retrier.prepare()
        may_replace = all(site.transfers.is_idle for site in self.reachable)
        has_made_way = not self.state.pending or self.site.common_outputs.make_way(may_replace)
        if self._has_heard_cancel:
            return True, False
        if not (has_made_way and self._follower.follow(may_replace)):
            return False, False
        may_spread = self.spreader and planner.wants_more_jobs(self.state, self.site.policy, cancelling=False)
        return True, bool(self.spreader and may_spread and self.spreader.spread(is_for_good=self.site.policy.polling))

    def _settle_failures_without_logs(self) -> bool:
        """No site has anything to bring for a task that has had no job in a folder in use."""
        tasks = [task for task in self.state.logs_due if task.is_listed and not self.state.ran_in_this_run(task)]
        if tasks:
            no_words = {task.uid: "" for task in tasks}
            self.session.record.add(self.site.transfers.downloader.mark_failed(dict.fromkeys(tasks, ()), no_words))
        return bool(tasks)

    def _expects_more(self, is_open: bool) -> bool:
        if self.spreader and not self.site.policy.polling and self.spreader.has_tasks_to_place:
            return True
        on_trial = retries.tasks_on_trial(self.state, self.site.policy)
        return is_open and not (on_trial and all(task.phase is Phase.FAILED for task in on_trial))

    def _ending(self, plans: dict[Site, list[planner.Action]]) -> Ending | None:
        """A site that is away holds up the end only for the tasks that it holds, or for a cancel."""
        endings = [_ends(actions) for actions in plans.values()]
        away = [site for site in self.sites if site not in plans]
        if any(site.target.live if self._has_heard_cancel else site.holds_tasks for site in away):
            return (
                Ending.LEFT
                if self.site.policy.polling and endings and all(endings) and not self._has_heard_cancel
                else None
            )
        if not endings and self._has_heard_cancel:
            return Ending.CANCELLED
        if not (endings and all(endings)):
            return None
        is_left = Ending.LEFT in endings or (self.site.policy.polling and self.spreader and self.spreader.has_undealt)
        return Ending.LEFT if is_left and not self._has_heard_cancel else endings[0]

    def _harvest(self) -> None:
        for site in self.sites:
            site.transfers.harvest()

    def _listen(self) -> bool:
        self.session.record.driver.confirm()
        if self.session.listen() and not self._has_heard_cancel:
            self._has_heard_cancel = True
            for site in self.sites:
                site.hear_cancel()
        return self._has_heard_cancel

    def _observe(self) -> None:
        """Do what is due. `fetch` asks for a look at once, and waits until its message is taken."""
        messages = self.session.record.driver
        if not self._is_refreshing and messages.has(Message.REFRESH):
            self._is_refreshing = True
            for site in self.sites:
                site.observer.look_next_turn()
        for site in self.sites:
            if not site.link.is_up:
                is_alone = not self.reachable
                site.link.mend(
                    is_needed=is_alone or site.holds_tasks or (self._has_heard_cancel and bool(site.target.live))
                )
            if site.link.is_up:
                site.observer.observe()
        if self._is_refreshing and not any(site.observer.is_cut_off for site in self.reachable):
            messages.take(Message.REFRESH)
            self._is_refreshing = False

    def _wait(self, observing: bool = True) -> None:
        """Sleep until something is due, another thread has news, or a message comes."""
        session = self.session
        until = min(session.now() + LONGEST_WAIT, *(site.next_time(self._woke) for site in self.sites))
        if observing:
            until = min([until, *(site.observer.next_time for site in self.reachable)])
            until = min([until, *(site.link.next_time for site in self.sites if not site.link.is_up)])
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
        self._publisher.publish(sum(site.bytes_moved for site in self.sites))


def _ends(actions: Sequence[planner.Action]) -> Ending | None:
    return actions[0].ending if actions and isinstance(actions[0], planner.Finish) else None
