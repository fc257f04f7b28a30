"""A site: one machine with its run folder, and all that the driver does there."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Sequence

from dispatcher.engine.backlog import Backlog, Source
from dispatcher.engine.files.cleaning import Cleaner
from dispatcher.engine.files.common import CommonOutputs
from dispatcher.engine.files.holding import Holding
from dispatcher.engine.files.transfers import Transfers
from dispatcher.engine.loop.closer import Closer
from dispatcher.engine.loop.link import Link
from dispatcher.engine.loop.observer import Observer
from dispatcher.engine.loop.pools import Pools
from dispatcher.engine.loop.purges import Purges
from dispatcher.engine.loop.submitter import Submitter
from dispatcher.engine.outage import Activity
from dispatcher.engine.policies import add_profiles, policy_for
from dispatcher.engine.rules import planner, pools
from dispatcher.engine.rules.lifecycle import Moment, Verb
from dispatcher.engine.rules.planner import Action
from dispatcher.engine.session import Session
from dispatcher.engine.sites import Place
from dispatcher.engine.target import Target
from dispatcher.record import entries


class Site:
    def __init__(self, place: Place, session: Session, source: Source, first: Site | None = None) -> None:
        self._session, self._place = session, place
        self.target: Target = Target(place, session, first.target.all if first else [])
        self.policy = policy = policy_for(place, len(session.places) > 1)
        self.holding: Holding = Holding(session, self.target, first.holding if first else None)
        target, holding = self.target, self.holding
        self.backlog = Backlog(source)
        self.link = Link(session, target)
        self.purges = Purges(session, target, self._forget_what_was_sent)
        self.observer = Observer(session, target, self.purges, self.backlog)
        self.closer = Closer(session, target, self.observer, policy)
        self.pools = Pools(session, target)
        self.transfers = Transfers(session, target, holding, self.backlog, policy)
        self.way = way = self.transfers.downloader.way
        self.submitter = Submitter(session, target, holding, way, self.backlog, self.observer, policy)
        self.common_outputs = CommonOutputs(session, target, holding, self.transfers.downloader, policy)
        self.cleaner = Cleaner(session, target, holding, self.transfers.downloader)
        # Without a pool, tasks beyond a cap would wait for a driver that is about to leave.
        self._needs_job_cap = place.request.resources.max_jobs is None and (policy.has_pools or not policy.polling)
        self._is_cancelling = False
        self._planned: set[Hashable] = set()

    @property
    def bytes_moved(self) -> int:
        return self.transfers.bytes_moved + self.submitter.bytes_moved

    @property
    def holds_tasks(self) -> bool:
        """Of those that are listed, some that it may have started, or their results."""
        state = self._session.state
        held = (task for job in self.target.live for task in state.held_by(job))
        return any(task.is_listed or task.is_replaced for task in held) or self.transfers.is_busy

    def next_time(self, after: float) -> float:
        """When something other than observing is next due."""
        return min(each.next_time(after) for each in (self.target.outage, self.transfers, self.closer, self.submitter))

    def hear_cancel(self) -> None:
        self._is_cancelling = True
        self.target.outage.end_pauses()
        self.transfers.abandon_upload()

    def plan(self, is_announcing: bool, is_in_step: bool = True, expects_more: bool = False) -> list[Action]:
        """Start the transfers that are due, and ask the planner what else to do. See `Follower` for `is_in_step`."""
        state, outage, backlog = self._session.state, self.target.outage, self.backlog
        if self.purges.folder_is_missing and self.transfers.is_idle:
            outage.try_once(Activity.START_OVER, lambda: self.purges.start_over(self.policy.grace))
        if self.purges.folder_is_missing or not is_in_step:
            self.transfers.carry_on()
            return []
        room: dict[str, int] = {}
        wants_more_jobs = planner.wants_more_jobs(state, self.policy, self._is_cancelling)
        has_work = wants_more_jobs and (backlog.queues or state.pools or backlog.source.news(state))
        is_ready = not has_work or outage.try_once(Activity.PREPARE, self._prepare)
        if wants_more_jobs and is_ready and backlog.queues:
            self.transfers.start_upload()
            room = self.submitter.room()
        self.transfers.start_download(inputs_are_due=wants_more_jobs and bool(backlog.unsent))
        self.transfers.carry_on()
        if not backlog.queues and all(job.id for job in self.target.live):
            outage.passed(Activity.SUBMIT)
        moment = dataclasses.replace(
            self.moment(busy=is_announcing or not is_ready),
            room=room,
            has_ungrouped=bool(has_work and backlog.source.news(state)),
            expects_more=expects_more and wants_more_jobs,
        )
        return planner.plan(state, backlog.queues, self.policy, moment)

    def moment(self, busy: bool = False) -> Moment:
        """One with no room for more jobs."""
        # A cancel waits for the results that are on their way, but not for an outage or a late output.
        transferring = self.transfers.is_downloading if self._is_cancelling else self.transfers.is_busy
        return Moment(
            now=self._session.now(),
            queried=self.observer.queried,
            read=self.observer.read,
            scheduler_is_away=self.target.outage.is_failing(Activity.QUERY),
            cancelled=self.closer.cancelled,
            close_after=self.closer.close_after,
            receipts=self.transfers.receipts,
            queue_full=self.submitter.full_queues,
            busy=busy or transferring,
            cancelling=self._is_cancelling,
        )

    def act(self, actions: Sequence[Action]) -> bool:
        """Say whether anything was done. What meets a passing fault is left for the planner to ask for again."""
        outage, planned = self.target.outage, {_activity_of(action) for action in actions}
        for activity in self._planned - planned:
            outage.forget(activity)
        self._planned = planned
        done = [outage.try_once(_activity_of(each), functools.partial(self._carry_out, each)) for each in actions]
        return any(done)

    def learn_job_cap(self) -> None:
        if self._needs_job_cap:
            machine = self.target.machine
            cap = machine.default_max_jobs()
            self.policy = dataclasses.replace(self.policy, max_jobs=cap, host_cpus=cap if machine.is_one_host else 0)
            self._needs_job_cap = False

    def learn_profiles(self) -> None:
        add_profiles(self.policy.profiles, self._place, self.policy.is_one_of_several)

    def _prepare(self) -> None:
        """All that must be in place before a submit."""
        self.learn_job_cap()
        self.backlog.refill(self._session.state, self.policy)
        if self.backlog.queues:
            self.submitter.open_run()
            self.transfers.start_upload()  # It need not wait for the scheduler's answer.
            self.submitter.learn_limits()

    def _carry_out(self, action: Action) -> None:
        match action:
            case planner.Submit(groups):
                self.submitter.submit(groups)
            case planner.Handle(move, jobs) if move.verb is Verb.RECEIVE:
                self.transfers.receive(jobs)
            case planner.Handle(move, jobs) if move.verb is Verb.RECLAIM:
                self.pools.reclaim([task for job in jobs for task in pools.open_tasks_of(self._session.state, job)])
            case planner.Feed(groups, host):
                self.submitter.feed(groups, host)
            case planner.Show():
                self.pools.show()
            case planner.Release(jobs):
                self.pools.release(jobs)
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
                self._session.record.add(entries.Draining([job.name for job in jobs]))
            case planner.Decide(verdicts):
                self._session.record.add(entries.Judged(self._session.now(), verdicts))
            case planner.Abandon(tasks):
                self._session.record.add(entries.Abandoned([task.uid for task in tasks]))

    def _forget_what_was_sent(self) -> None:
        self.backlog.clear()
        self._session.derived.clear()
        self.submitter.forget_what_was_sent()


def _activity_of(action: Action) -> Hashable:
    return action.move.verb if isinstance(action, planner.Handle) else type(action).__name__
