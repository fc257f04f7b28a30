"""The planner: from the record, what was observed and the time to what to do next."""

from __future__ import annotations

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
class Finish:
    ending: Ending


Action = Handle | Revoke | Offer | TakeBack | Drain | Decide | Abandon | Submit | Finish
Queues = Mapping[Kind, Sequence[Group]]


def plan(state: State, backlog: Queues, policy: Policy, moment: Moment) -> list[Action]:
    """What is under way comes first. Only when that needs nothing does the run go a step further, or end."""
    if actions := under_way(state, policy, moment):
        return actions
    unoffered = [job for job in state.live.values() if job.pool and job.id and not job.is_offered]
    if unoffered and not moment.cancelling:
        return [Offer(unoffered)]
    action = _about_the_run(state, backlog, policy, moment)
    if action is None or (moment.busy and not isinstance(action, (Submit, TakeBack))):
        return []
    return [action]


def under_way(state: State, policy: Policy, moment: Moment) -> list[Action]:
    return [*about_jobs(state, policy, moment), *_about_tasks(state, policy, moment)]


def about_jobs(state: State, policy: Policy, moment: Moment) -> list[Handle]:
    demand = _demand(state, policy)
    moves: dict[Move, list[JobState]] = defaultdict(list)
    for job in state.live.values():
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
        return None if state.live else Finish(Ending.CANCELLED)
    ours = our_jobs(state)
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
        return Finish(Ending.FAILED if state.counts[Phase.FAILED] else Ending.COMPLETE)
    if any(job.id is None for job in ours):
        return None  # What became of one submit must be known before the next.
    room = Room(state, ours, policy)
    if groups := _next_launch(state.stock_at(policy.site), backlog, room, moment):
        return Submit(groups)
    if not on_trial and (tasks := _for_more_jobs(state, backlog, room, policy, moment)):
        return TakeBack(tasks)
    return Finish(Ending.LEFT) if policy.polling and _can_leave(state, backlog, room, policy, moment) else None


def _can_leave(state: State, backlog: Queues, room: Room, policy: Policy, moment: Moment) -> bool:
    if any(room.for_kind(kind) and kind.profile not in moment.queue_full for kind in backlog):
        return False
    demand = _demand(state, policy)
    return all(job.stage is not Stage.STOPPING or lifecycle.lingers(job, demand, policy) for job in our_jobs(state))


def _abandon_the_rest(state: State) -> Action:
    rest = [task for task in state.listed if task.phase in (Phase.PENDING, Phase.FAILED) and not task.cancel]
    return Abandon(rest) if rest else Finish(Ending.FAILED if state.counts[Phase.FAILED] else Ending.COMPLETE)


def _next_launch(stock: Stock, backlog: Queues, room: Room, moment: Moment) -> list[Group]:
    """Of the kind that has the fewest jobs, among those that can go now."""
    shares = room.shares(kind for kind in backlog if moment.room.get(kind.profile))
    for kind in sorted(shares, key=lambda kind: room.jobs[kind]):
        if launch := _first_ready(stock, backlog[kind], min(shares[kind], moment.room[kind.profile])):
            return launch
    return []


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
    for pool in state.pools.values():
        is_wanted = pool.open and pool.jobs[0].allocation.profile not in moment.queue_full
        if is_wanted and (tasks := pools.tasks_to_deal_again(pool, state, room, policy)):
            return tasks
    return []


def _about_tasks(state: State, policy: Policy, moment: Moment) -> list[Action]:
    decided = [*_failed_by_themselves(state, policy), *_cancelled(state), *_failed_to_append(state, policy)]
    if policy.traits.can_fence and (run := state.open_runs.get(policy.site)):
        if unrevoked := [line for line in _revocations(state) if line not in run.revoked]:
            return [Revoke(unrevoked)]
        drained = [task for job in state.live.values() if job.is_draining for task in pools.open_tasks_of(state, job)]
        if unclaimed := [
            *(task for task in _unwanted(state) if task.is_open),
            *drained,
            *pipeline.waiting_in_vain(state),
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
    for job in (each for each in state.unappended.values() if each.closed is not None):
        tasks = [
            task for number in job.attempts if (task := state.task_at(job, number)).job == job.name and task.is_listed
        ]
        if not any(task.phase is Phase.FINISHED for task in tasks):
            home = (task for task in tasks if task.phase is Phase.COLLECTED)
            yield from (retries.after_failed_append(task, job.append_failure, policy) for task in home)


def _unwanted(state: State) -> list[TaskState]:
    return [*state.replaced.values(), *state.recalled]


def _revocations(state: State) -> Iterator[str]:
    yield from (task.tag for task in state.replaced.values())
    yield from (layout.recall(task.job, task.number) for task in state.recalled if task.job)
    yield from (layout.drain(job.name) for job in state.live.values() if job.is_draining)


def _safely_revoked(state: State, policy: Policy, moment: Moment) -> Iterator[Verdict]:
    """Let go of the replaced and recalled tasks that are not running, and never will in that job."""
    for task, job, attempt in _with_attempts(state, _unwanted(state)):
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
    for task, job, attempt in _with_attempts(state, state.failing):
        if job.stage in (Stage.STOPPING, Stage.ENDED) or not task.spec.errlog or attempt is None:
            continue  # It is judged with its job, whose log then has its last words.
        if job.pool and attempt.result is TaskEnd.SPOILT and not task.is_recalled:
            yield retries.for_free(task)
        if task.is_recalled or not verdicts.is_plainly_own_fault(job, attempt, policy):
            continue
        if job.pool and pools.may_be_the_nodes_fault(job, attempt):
            continue
        verdict = retries.after_failure(task, Failure.of(attempt), policy, attempt)
        if job.pool or verdict.phase is Phase.FAILED:
            yield verdict


def _with_attempts(state: State, tasks: Iterable[TaskState]) -> Iterator[tuple[TaskState, JobState, Attempt | None]]:
    for task in tasks:
        assert task.job
        yield task, state.jobs[task.job], state.jobs[task.job].attempts.get(task.number)
