"""Submitting without duplicates: the intent first, then the submit, then the ids."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from dispatcher.contexts.transfer import Meter, Outbox, StoppedError
from dispatcher.engine.backlog import Backlog
from dispatcher.engine.files.holding import Holding
from dispatcher.engine.files.making_way import WayMaker
from dispatcher.engine.files.sending import cache_size_of
from dispatcher.engine.loop.observer import Observer
from dispatcher.engine.outage import FIRST_PAUSE, Activity
from dispatcher.engine.resume import hashes, intents, turns
from dispatcher.engine.rules import pools, retries, room
from dispatcher.engine.rules.grouping import Group
from dispatcher.engine.rules.policy import Policy
from dispatcher.engine.rules.quota import Quota
from dispatcher.engine.session import Session
from dispatcher.engine.target import Target
from dispatcher.errors import QueueFullError, RemoteError, TryLaterError, UnknownOutcomeError, UserLimitError
from dispatcher.helpers import log
from dispatcher.model import Cause, Launch, Presence, Run, Seat
from dispatcher.record import entries
from dispatcher.record.entries import Sighting
from dispatcher.record.rows import JobState, TaskState
from dispatcher.record.state import Pool
from dispatcher.record.values import Allocation
from dispatcher.script import render

LIST_AGAIN_AFTER = 3600
LARGE_NOTES = 2 << 20  # These go ahead of their launch, so as not to be in memory beside its task lists.


class _ListeningMeter(Meter):
    """Some services take a job's inputs along with it. That upload ends as soon as a cancel is heard."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session

    def add(self, size: int) -> None:
        if self._session.listen():
            self.stopped.set()
        super().add(size)


@dataclass
class _Queue:
    """What is known of the scheduler's queue for the jobs of one profile."""

    array_limit: int = 0  # 0 until the machine has been asked.
    fit: float = math.inf  # How large a launch it is thought to take.
    not_before: float = 0.0
    full_since: float | None = None
    live_when_full: int = 0
    user_had_no_jobs: bool = False  # At the last refusal.
    quota: Quota = field(default_factory=Quota)


class Submitter:
    def __init__(
        self,
        session: Session,
        target: Target,
        holding: Holding,
        way: WayMaker,
        backlog: Backlog,
        observer: Observer,
        policy: Policy,
    ) -> None:
        self._session, self._target, self._holding = session, target, holding
        self._way, self._backlog, self._observer, self._policy = way, backlog, observer, policy
        self._outbox = Outbox(session.request.work_dir, _ListeningMeter(session))
        self._not_before = 0.0
        self._queues: dict[str, _Queue] = defaultdict(_Queue)
        self._has_said_full = self._has_set_access = False
        self._listed_at: dict[tuple[str, str], float] = {}  # By run and tree.

    @property
    def full_queues(self) -> set[str]:
        queues = self._waited_for().items()
        return {name for name, queue in queues if queue.full_since is not None or not self._within_quota(name)}

    @property
    def bytes_moved(self) -> int:
        return self._outbox.meter.moved

    def next_time(self, after: float) -> float:
        queues = self._waited_for().values()
        times = [max(self._not_before, queue.not_before) for queue in queues]
        times += [queue.quota.next_trial for queue in queues]
        return min((time for time in times if time > after), default=math.inf)

    def open_run(self) -> None:
        """Make sure that there is a run folder, which the record knows of first."""
        record, target, address = self._session.record, self._target, self._target.machine.address
        if target.folder is None:
            record.add(entries.RunOpened(target.new_run().id, address, ready=False, site=target.site))
        if target.folder and not target.folder.ready:
            target.prepare(target.run)
            record.add(entries.RunOpened(target.run.id, address, ready=True, site=target.site))
            self._has_set_access = True
        if not self._has_set_access and not target.live:  # The setting may have changed since it was made.
            target.context.set_access(target.run)
            self._has_set_access = True

    def learn_limits(self) -> None:
        machine = self._target.machine
        machine.cluster()  # Asked here, where a fault can be waited out.
        for profile, queue in self._waited_for().items():
            resources = self._target.request.all_resources[profile]
            queue.array_limit = queue.array_limit or machine.array_limit(resources)

    def room(self) -> dict[str, int]:
        """The most jobs of each profile that may go out now."""
        now, room = self._session.now(), {}
        if now < self._not_before or self._target.outage.is_paused(Activity.SUBMIT):
            return {}
        for profile, queue in self._waited_for().items():
            if queue.full_since is not None and len(self._target.live) < queue.live_when_full:
                queue.full_since, queue.not_before = None, 0
            if now >= queue.not_before:
                room[profile] = int(min(queue.fit, queue.array_limit, self._within_quota(profile)))
        return room

    def take_note_of(self, closed: list[JobState]) -> None:
        for job in closed:
            if job.closed is not None and job.cause is Cause.NO_ROOM:
                profile = job.allocation.profile
                self._queues[profile].quota.was_met(self._live(profile), self._session.now())
                self._say_full(job.reason)

    def _within_quota(self, profile: str) -> float:
        quota = self._queues[profile].quota
        return math.inf if quota.most_live == math.inf else quota.room(self._live(profile), self._session.now())

    def _live(self, profile: str) -> int:
        return sum(job.allocation.profile == profile for job in self._target.live)

    def _waited_for(self) -> dict[str, _Queue]:
        return {kind.profile: self._queues[kind.profile] for kind in self._backlog.queues}

    def build(self, run: Run, groups: list[Group]) -> Launch:
        """The launch for some jobs of one kind, with its script."""
        return self._with_files(self._launch_of(run, groups))

    def _launch_of(self, run: Run, groups: list[Group]) -> Launch:
        request, state = self._target.request, self._session.state
        kind, jobs = groups[0].kind, {}
        earlier_in_launch: Counter[str] = Counter()
        for group in groups:
            group.tasks.sort(key=state.lacking.__contains__)  # Those that must wait stand at the end of a list.
            job_hash = hashes.of_job(task.key for task in group.tasks)
            earlier_in_launch[job_hash] += 1
            number = state.job_numbers[job_hash] + earlier_in_launch[job_hash]
            jobs[f"{run.id}-{job_hash}-{number}"] = tuple(map(self._holding.member, group.tasks))
        resources = retries.apply_factors(request.all_resources[kind.profile], kind.raised)
        common = state.trees[kind.tree].common
        launch = Launch(run, kind.tree, jobs, resources, common, request.backward_common, groups[0].label)
        launch = dataclasses.replace(
            launch,
            cache_size=cache_size_of(self._target.machine),
            reruns=state.reruns,
            remote_inputs=self._holding.supplies.remote_places,
        )
        if self._policy.for_profile(kind.profile).pooled:
            pool_id = pools.id_of(kind, self._policy)
            pool = state.pools.get(pool_id) or Pool(pool_id)
            seat, avoid = Seat(pool_id, pool.seats), pools.nodes_to_avoid(pool)
            launch = dataclasses.replace(
                launch,
                seat=seat,
                patience=pools.patience(state),
                avoid=avoid,
                is_pipeline=self._policy.is_pipeline,
                is_open=self._policy.is_fed,
            )
        return launch

    def _with_files(self, launch: Launch) -> Launch:
        script = render.encoded(self._target.machine._script(launch))
        return dataclasses.replace(launch, files={launch.script: script, **self._holding.lists_for(launch)})

    def submit(self, groups: list[Group]) -> None:
        launch = self._launch_of(self._target.run, groups)
        tasks = [task for group in groups for task in group.tasks]
        self._get_ready(tasks)
        intent = self._intent(launch, groups)
        notes = self._notes_of(launch, intent)
        if self._target.context.live and sum(map(len, notes.values())) > LARGE_NOTES:
            self._target.context.write(launch.run, notes)
            notes = {}
        launch = self._with_files(launch)
        try:
            self._target.context.ship(launch, self._outbox, notes)
        except StoppedError:
            return
        if self._session.listen():
            return
        self._session.record.add(intent)
        self._backlog.remove(groups)
        queue = self._queues[groups[0].kind.profile]
        try:
            ids = self._target.machine.submit(launch)
        except UnknownOutcomeError as error:
            self._observer.hurry()
            self._target.outage.failed(Activity.SUBMIT, error)
        except RemoteError as error:
            self._observer.expect_jobs()
            self._refused(launch, queue, error)
        else:
            self._observer.expect_jobs()
            self._accepted(launch, queue, ids)

    def feed(self, groups: list[Group], host: JobState) -> None:
        """Add the tasks to a live job's list. No job can see them until they are shown."""
        session, request, kind = self._session, self._target.request, groups[0].kind
        tasks, start = [task for group in groups for task in group.tasks], len(host.members)
        launch = self._launch_of(self._target.run, [Group(kind, tasks)])
        self._get_ready(tasks)
        assert self._target.folder
        fed = entries.Fed(
            time=session.now(),
            job=host.name,
            start=start,
            first=self._target.folder.fed.get(host.pool, 0),
            uids=[task.uid for task in tasks],
            env=session.places.env_at(request, kind.profile),
            common_outputs=launch.backward_common,
            outputs_optional=request.allows_absent_outputs,
            has_originals=self._holding.has_originals,
        )
        files = self._holding.entries_for(launch, host.name, start)
        self._target.context.write(launch.run, {**files, **self._notes_of(launch, fed)})
        session.record.add(fed)
        self._backlog.remove(groups)
        self._observer.expect_news()

    def _get_ready(self, tasks: list[TaskState]) -> None:
        for task in tasks if self._session.state.later_ones else ():  # An order to `retry` passes no admission.
            turns.require_no_later_results(self._session, task, task.spec)
        self._way.before_submit(tasks)
        anew = ((task, task.spec, task.index) for task in tasks if task.noticed is None or not task.has_kept_work)
        self._session.record.add(*self._holding.books.noticer.notice(anew))

    def forget_what_was_sent(self) -> None:
        self._listed_at.clear()

    def _notes_of(self, launch: Launch, intent: entries.Intended | entries.Fed) -> dict[str, bytes]:
        is_long = len(launch.common) > render.LONG_LIST
        if is_long:
            self._list_common_inputs(launch)
        return intents.file_of(self._session.state, intent, with_tree=not (is_long and self._target.context.live))

    def _list_common_inputs(self, launch: Launch) -> None:
        """For all launches of the tree. It is done again now and then, as a purge takes the oldest files."""
        context, now, key = self._target.context, self._session.now(), (launch.run.id, launch.tree)
        if context.live and now - self._listed_at.get(key, -math.inf) > LIST_AGAIN_AFTER:
            is_checked_by_jobs = self._holding.has_copies and self._holding.jobs_share_a_tree
            lists = render.common_list(launch) if is_checked_by_jobs else {}
            context.write(launch.run, lists | intents.file_of_tree(self._session.state, launch.tree))
            self._listed_at[key] = now

    def _intent(self, launch: Launch, groups: list[Group]) -> entries.Intended:
        machine, resources, kind = self._target.machine, launch.resources, groups[0].kind
        allocation = Allocation(
            profile=kind.profile,
            nodes=resources.number_node,
            cpus=resources.cpu_per_node,
            gpus=resources.gpu_per_node,
            slots=room.at_once(kind, [task for group in groups for task in group.tasks], self._policy),
            has_shares=kind.has_shares,
            terms=self._policy.for_profile(kind.profile).terms,
        )
        return entries.Intended(
            time=self._session.now(),
            run=launch.run.id,
            scope=machine.scope(launch.resources),
            env=self._session.places.env_at(self._target.request, kind.profile),
            raised=kind.raised,
            replicated=machine.replicated(launch.resources),
            jobs={name: [task.uid for task in group.tasks] for name, group in zip(launch.jobs, groups, strict=True)},
            common_outputs=launch.backward_common,
            allocation=allocation,
            seat=launch.seat,
            heeds_recalls=not machine.replicated(launch.resources),
            cluster=machine.cluster(),
            outputs_optional=self._session.request.allows_absent_outputs,
            has_originals=self._holding.has_originals,
            has_noticed=True,
            is_open=launch.is_open,
            waiting={
                name: count
                for name, each in launch.jobs.items()
                if (count := sum(bool(member.supply.waits_for) for member in each))
            },
        )

    def _accepted(self, launch: Launch, queue: _Queue, ids: list[str]) -> None:
        now = self._session.now()
        sightings = [Sighting(name, job_id, Presence.WAITING) for name, job_id in zip(launch.jobs, ids, strict=True)]
        self._session.record.add(entries.Seen(now, sightings))
        self._target.outage.passed(Activity.SUBMIT)
        self._not_before = now + max(launch.resources.wait_time, self._target.machine.submit_interval)
        queue.full_since, queue.fit, queue.user_had_no_jobs = None, queue.fit * 2, False

    def _refused(self, launch: Launch, queue: _Queue, error: RemoteError) -> None:
        record, now = self._session.record, self._session.now()
        record.add(entries.Seen(now, [Sighting(name, None, Presence.GONE, "refused") for name in launch.jobs]))
        if not self._target.context.live:  # Elsewhere the driver really takes the claims, to be on the safe side.
            record.add(entries.Claims(now, fenced=list(launch.jobs), holders={}))
        if isinstance(error, QueueFullError):
            self._wait_for_room(launch, queue, error)
        elif isinstance(error, TryLaterError):
            self._target.outage.failed(Activity.SUBMIT, error)
        else:
            raise error

    def _wait_for_room(self, launch: Launch, queue: _Queue, error: QueueFullError) -> None:
        """Try half as many jobs at once. If not even one fits, wait longer each time, or until a job of ours ends."""
        session, now = self._session, self._session.now()
        self._target.outage.passed(Activity.SUBMIT)
        queue.fit, queue.array_limit = max(1, launch.size // 2), 0  # The machine may have learnt a lower limit.
        if launch.size > 1:
            return
        if isinstance(error, UserLimitError):
            self._require_a_job_to_wait_for(queue, error)
        queue.full_since = queue.full_since or now
        queue.live_when_full = len(self._target.live) - 1  # The refused job has yet to be closed.
        queue.not_before = now + min(max(FIRST_PAUSE, now - queue.full_since), session.request.options.check_interval)
        self._say_full(str(error))

    def _say_full(self, reason: str) -> None:
        if not self._has_said_full:
            log.info(f"the queue is full, so the other jobs wait for room ({' '.join(reason.split())})")
            self._has_said_full = True

    def _require_a_job_to_wait_for(self, queue: _Queue, error: UserLimitError) -> None:
        """The user's last job may have ended just after the refusal, so it takes two in a row."""
        has_jobs = any(job.is_in_queue for job in self._target.live) or self._user_has_jobs()
        if queue.user_had_no_jobs and not has_jobs:
            raise RemoteError(
                f"{error}\nYou have no job there that could end and make room, so the limit allows none: "
                "check account and queue_name, or ask the site"
            )
        queue.user_had_no_jobs = not has_jobs

    def _user_has_jobs(self) -> bool:
        try:
            return any(job.presence is not Presence.ENDED for job in self._target.machine.list_jobs())
        except TryLaterError:
            return True
