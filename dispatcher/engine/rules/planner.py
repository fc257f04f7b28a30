"""The planner: from the record, what was observed and the time to what to do next."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from dispatcher.engine.rules import lifecycle, pipeline, pools, retries, verdicts
from dispatcher.engine.rules.grouping import Group
from dispatcher.engine.rules.lifecycle import Demand, Moment, Move
from dispatcher.engine.rules.policy import Policy
from dispatcher.engine.rules.room import Kind, Room, our_jobs
from dispatcher.model import Presence
from dispatcher.record import results
from dispatcher.record.entries import Verdict
from dispatcher.record.rows import JobState, Stock, TaskState
from dispatcher.record.state import State
from dispatcher.record.values import Attempt, Cancel, Ending, Failure, Phase, Stage
from dispatcher.script import layout
from dispatcher.script.layout import TaskEnd


@dataclass(frozen=True)
class Handle:
    move: Move
    jobs: list[JobState]


@dataclass(frozen=True)
class Revoke:
    lines: list[str]


@dataclass(frozen=True)
class Offer:
    jobs: list[JobState]


@dataclass(frozen=True)
class TakeBack:
    tasks: list[TaskState]


@dataclass(frozen=True)
class Drain:
    jobs: list[JobState]


@dataclass(frozen=True)
class Decide:
    verdicts: list[Verdict]


@dataclass(frozen=True)
class Abandon:
    tasks: list[TaskState]


@dataclass(frozen=True)
class Submit:
    groups: list[Group]


@dataclass(frozen=True)
class Feed:
    groups: list[Group]
    host: JobState


@dataclass(frozen=True)
class Show:
    """The tasks that have been fed."""


@dataclass(frozen=True)
class Release:
    jobs: list[JobState]


@dataclass(frozen=True)
class Finish:
    ending: Ending


Action = Handle | Revoke | Offer | TakeBack | Drain | Decide | Abandon | Submit | Feed | Show | Release | Finish
Queues = Mapping[Kind, Sequence[Group]]


def plan(state: State, backlog: Queues, policy: Policy, moment: Moment) -> list[Action]:
    """What is under way comes first. Only when that needs nothing does the run go a step further, or end."""
    if actions := under_way(state, policy, moment):
        return actions
    unoffered = [job for job in state.live_at(policy.site) if job.pool and job.id and not job.is_offered]
    if unoffered and not moment.cancelling:
        return [Offer(unoffered)]
    if (run := state.open_runs.get(policy.site)) and run.unshown and not moment.cancelling:
        return [Show()]
    if not moment.cancelling and (jobs := _to_release(state, backlog, policy, moment)):
        return [Release(jobs)]
    action = _about_the_run(state, backlog, policy, moment)
    if action is None or (moment.busy and not isinstance(action, (Submit, Feed, TakeBack))):
        return []
    return [action]


def under_way(state: State, policy: Policy, moment: Moment) -> list[Action]:
    return [*about_jobs(state, policy, moment), *_about_tasks(state, policy, moment)]


def about_jobs(state: State, policy: Policy, moment: Moment) -> list[Handle]:
    demand = _demand(state, policy)
    moves: dict[Move, list[JobState]] = defaultdict(list)
    for job in state.live_at(policy.site):
        if move := lifecycle.next_move(job, demand, policy, moment):
            moves[move].append(job)
    return [Handle(move, jobs) for move, jobs in moves.items()]


def _demand(state: State, policy: Policy) -> Demand:
    outlooks = pools.outlooks(state.live.values()) if state.pools else {}
    on_trial = retries.tasks_on_trial(state, policy)
    return Demand(state, has_enough(state, policy), on_trial, outlooks)


def has_enough(state: State, policy: Policy) -> bool:
    """Whether `ratio_unfinished` lets the rest go."""
    rest = len(state.listed) - state.counts[Phase.COLLECTED] - state.counts[Phase.FINISHED]
    allowed = policy.ratio_unfinished * (len(state.listed) - state.completed_before)
    return 0 < rest <= round(allowed, 9)  # 0.29 * 100 is a little below 29.


def wants_more_jobs(state: State, policy: Policy, cancelling: bool) -> bool:
    return not (cancelling or has_enough(state, policy) or _stops_for_a_failure(state, policy))


def _stops_for_a_failure(state: State, policy: Policy) -> bool:
    if not policy.stop_on_failure:
        return False
    cancelled = sum(task.is_listed and task.phase is Phase.FAILED for task in state.cancelled)
    return state.counts[Phase.FAILED] > cancelled + state.failed_before


def _about_the_run(state: State, backlog: Queues, policy: Policy, moment: Moment) -> Action | None:
    if moment.cancelling:
        return None if state.live_at(policy.site) else Finish(Ending.CANCELLED)
    ours = our_jobs(state, policy.site)
    if has_enough(state, policy):
        return None if ours else _abandon_the_rest(state)
    if _stops_for_a_failure(state, policy):
        takers = [job for job in ours if job.pool and not job.is_draining]  # They would go through every task.
        return Drain(takers) if takers else Finish(Ending.FAILED)
    if on_trial := retries.tasks_on_trial(state, policy):
        tried = {
            kind: [each for each in queue if not on_trial.isdisjoint(each.tasks)] for kind, queue in backlog.items()
        }
        backlog = {kind: queue for kind, queue in tried.items() if queue}
    if not ours and not backlog:
        if moment.expects_more:
            return None
        return Finish(Ending.FAILED if state.counts[Phase.FAILED] else Ending.COMPLETE)
    if any(job.id is None for job in ours):
        return None  # What became of one submit must be known before the next.
    room = Room(state, ours, policy)
    if action := _next_feed(state, backlog, room, policy, moment) or _next_launch(state, backlog, room, policy, moment):
        return action
    if not on_trial and (tasks := _for_more_jobs(state, backlog, room, policy, moment)):
        return TakeBack(tasks)
    return Finish(Ending.LEFT) if policy.polling and _can_leave(state, backlog, room, policy, moment) else None


def _can_leave(state: State, backlog: Queues, room: Room, policy: Policy, moment: Moment) -> bool:
    if any(room.for_kind(kind) and kind.profile not in moment.queue_full for kind in backlog):
        return False
    demand = _demand(state, policy)
    return all(
        job.stage is not Stage.STOPPING or lifecycle.lingers(job, demand, policy)
        for job in our_jobs(state, policy.site)
    )


def _abandon_the_rest(state: State) -> Action:
    rest = [task for task in state.listed if task.phase in (Phase.PENDING, Phase.FAILED) and not task.cancel]
    return Abandon(rest) if rest else Finish(Ending.FAILED if state.counts[Phase.FAILED] else Ending.COMPLETE)


def _to_release(state: State, backlog: Queues, policy: Policy, moment: Moment) -> list[JobState]:
    """The jobs that wait for tasks in vain, whose end must tell why a task failed, or whose room others need."""
    awaiting = [job for job in state.live_at(policy.site) if job.is_open and job.is_offered and not job.is_released]
    if not (awaiting and moment.expects_more):
        return awaiting
    failing = {task.job for task in state.failing}
    room = Room(state, our_jobs(state, policy.site), policy)
    is_crowded = any(not (room.for_kind(kind) or pools.host_for(state, kind, policy)) for kind in backlog)
    return [
        job for job in awaiting if job.is_draining or job.name in failing or (is_crowded and pools.is_idle(state, job))
    ]


def _jobs_wanted(state: State, kind: Kind, queue: Sequence[Group], policy: Policy) -> float:
    """A pool that is fed begins with the jobs of one batch, and then gets only as many more as its tasks need."""
    if (host := pools.host_for(state, kind, policy)) is None:
        return queue[0].batch_jobs if policy.is_fed else math.inf
    coming = sum(task not in state.lacking for group in queue for task in group.tasks)
    return pools.jobs_lacking(state.pools[host.pool], state, policy, coming)


def _next_feed(state: State, backlog: Queues, room: Room, policy: Policy, moment: Moment) -> Feed | None:
    for kind, queue in backlog.items():
        has_room = room.for_kind(kind) and kind.profile not in moment.queue_full
        host = pools.host_for(state, kind, policy)
        if host is None or (has_room and _jobs_wanted(state, kind, queue, policy)):
            continue
        if groups := _first_ready(state.stock_at(policy.site), queue, math.inf):
            return Feed(groups, host)
    return None


def _next_launch(state: State, backlog: Queues, room: Room, policy: Policy, moment: Moment) -> Submit | None:
    """Of the kind that has the fewest jobs, among those that can go now."""
    shares = room.shares(kind for kind in backlog if moment.room.get(kind.profile))
    for kind in sorted(shares, key=lambda kind: room.jobs[kind]):
        most = min(shares[kind], moment.room[kind.profile], _jobs_wanted(state, kind, backlog[kind], policy))
        if launch := _first_ready(state.stock_at(policy.site), backlog[kind], most):
            return Submit(launch)
    return None


def _first_ready(stock: Stock, queue: Iterable[Group], most: float) -> list[Group]:
    launch: list[Group] = []
    for group in queue:
        if len(launch) >= most or (launch and group.label != launch[0].label):
            break
        # From the end, as inputs go out in order.
        if group.kind.tree in stock.lacks or any(map(stock.needs, reversed(group.tasks))):
            break
        launch.append(group)
    return launch


def _for_more_jobs(state: State, backlog: Queues, room: Room, policy: Policy, moment: Moment) -> list[TaskState]:
    """Room goes to the backlog first."""
    if moment.has_ungrouped or any(room.for_kind(kind) and kind.profile not in moment.queue_full for kind in backlog):
        return []
    for pool in state.pools_at(policy.site):
        is_wanted = pool.open and pool.jobs[0].allocation.profile not in moment.queue_full
        if is_wanted and (tasks := pools.tasks_to_deal_again(pool, state, room, policy)):
            return tasks
    return []


def _about_tasks(state: State, policy: Policy, moment: Moment) -> list[Action]:
    decided = [*_failed_by_themselves(state, policy), *_cancelled(state), *_failed_to_append(state, policy)]
    if policy.traits.can_fence and (run := state.open_runs.get(policy.site)):
        if unrevoked := [line for line in _revocations(state, policy.site) if line not in run.revoked]:
            return [Revoke(unrevoked)]
        drained = [
            task for job in state.live_at(policy.site) if job.is_draining for task in pools.open_tasks_of(state, job)
        ]
        if unclaimed := [
            *(task for task in _unwanted(state, policy.site) if task.is_open),
            *drained,
            *state.at(policy.site, pipeline.waiting_in_vain(state)),
            *(task for pool in state.pools_at(policy.site) if policy.is_one_of_several for task in pool.unready),
        ]:
            return [TakeBack(list(dict.fromkeys(unclaimed)))]
        decided += _safely_revoked(state, policy, moment)
    return [Decide(decided)] if decided else []


def _cancelled(state: State) -> Iterator[Verdict]:
    """Once a cancelled task is in no job."""
    for task in state.cancelled:
        has_failed_otherwise = task.phase is Phase.FAILED and not results.is_cancelled(task)
        if task.phase in (Phase.PENDING, Phase.ABANDONED) or (
            has_failed_otherwise and task.cancel is Cancel.UNTIL_RETRY
        ):
            yield retries.as_cancelled(task)


def _failed_to_append(state: State, policy: Policy) -> Iterator[Verdict]:
    """A job's tasks answer for its `append_script`, once their results are home."""
    for job in (
        each for each in state.unappended.values() if each.closed is not None and state.site_of(each) == policy.site
    ):
        tasks = [
            task for number in job.attempts if (task := state.task_at(job, number)).job == job.name and task.is_listed
        ]
        if not any(task.phase is Phase.FINISHED for task in tasks):
            home = (task for task in tasks if task.phase is Phase.COLLECTED)
            yield from (retries.after_failed_append(task, job.append_failure, policy) for task in home)


def _unwanted(state: State, site: str) -> list[TaskState]:
    return list(state.at(site, (*state.replaced.values(), *state.recalled)))


def _revocations(state: State, site: str) -> Iterator[str]:
    yield from (task.tag for task in state.at(site, state.replaced.values()))
    yield from (layout.recall(task.job, task.number) for task in state.at(site, state.recalled) if task.job)
    yield from (layout.drain(job.name) for job in state.live_at(site) if job.is_draining)


def _safely_revoked(state: State, policy: Policy, moment: Moment) -> Iterator[Verdict]:
    """Let go of the replaced and recalled tasks that are not running, and never will in that job."""
    for task, job, attempt in _with_attempts(state, _unwanted(state, policy.site)):
        if job.stage is Stage.STOPPING or (task.is_taken and not attempt):
            continue
        if attempt:
            is_safe = attempt.end is not None
        else:  # A job that is in the queue is sure to see the revocation. Any other may have begun unseen.
            is_queued = job.presence is Presence.WAITING and moment.queried > state.runs[job.run].revoked_at
            patience = 0 if is_queued and not (job.claimed or job.pool) else policy.grace
            is_safe = moment.read - state.runs[job.run].revoked_at > patience
        if is_safe:
            yield retries.after_recall(task, attempt)


def _failed_by_themselves(state: State, policy: Policy) -> Iterator[Verdict]:
    """A task that has failed for good need not wait for the rest of its job. In a pool, no failed task need."""
    for task, job, attempt in _with_attempts(state, state.at(policy.site, state.failing)):
        if job.stage in (Stage.STOPPING, Stage.ENDED) or not task.spec.errlog or attempt is None:
            continue  # It is judged with its job, whose log then has its last words.
        if job.pool and attempt.result is TaskEnd.SPOILT and not task.is_recalled:
            yield retries.for_free(task)
        if task.is_recalled or not verdicts.is_plainly_own_fault(job, attempt, policy):
            continue
        if job.pool and not job.is_open and pools.may_be_the_nodes_fault(job, attempt):
            continue
        verdict = retries.after_failure(task, Failure.of(attempt), policy, attempt)
        if job.pool or verdict.phase is Phase.FAILED:
            yield verdict


def _with_attempts(state: State, tasks: Iterable[TaskState]) -> Iterator[tuple[TaskState, JobState, Attempt | None]]:
    for task in tasks:
        assert task.job
        yield task, state.jobs[task.job], state.jobs[task.job].attempts.get(task.number)
