"""What the driver decides for pools. The jobs' side is in script/dealer.sh and script/pool.sh."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from dispatcher.engine.rules import retries, room
from dispatcher.engine.rules.policy import Policy
from dispatcher.engine.rules.room import Kind, Room
from dispatcher.helpers.digests import fingerprint
from dispatcher.model import Cause
from dispatcher.record.rows import JobState, TaskState
from dispatcher.record.state import Pool, State
from dispatcher.record.values import Attempt, Stage
from dispatcher.script.layout import TaskEnd

LEAST_PATIENCE = 5  # Failures in a row after which a job takes no more tasks.
_NODE = re.compile(r"[\w.-]+", re.A)  # It goes into a directive.
_FAILURES = (TaskEnd.EXIT, TaskEnd.MISSING_OUTPUT, TaskEnd.TIMEOUT, TaskEnd.BACKGROUND)


def id_of(kind: Kind, policy: Policy) -> str:
    """Equal for jobs in which a task would run alike."""
    settings, raised = policy.for_profile(kind.profile).pool_settings, kind.raised
    return fingerprint(
        [
            kind.tree,
            kind.profile,
            kind.has_shares,
            raised.memory,
            raised.walltime,
            settings,
            *filter(None, [policy.site]),
        ],
        10,
    )


def length_of(task: TaskState) -> float:
    """Its `expected_time`, unless it has already been cut off after longer. 0 if nothing is known."""
    attempt, failure = task.attempt, task.failure
    if attempt and attempt.end and failure and failure.cause is Cause.TIME_LIMIT:
        return max(task.spec.needs.seconds, attempt.end - attempt.start)
    return task.spec.needs.seconds


def open_tasks_of(state: State, job: JobState) -> list[TaskState]:
    pool = state.pool_of(job)
    return [task for task in state.held_by(job) if task.is_open] if pool and pool.open else []


@dataclass
class Outlook:
    """What can be expected of a pool's live jobs."""

    is_at_work: bool = False  # One of them has come through its set-up, and is running tasks.
    may_succeed: bool = False  # One of them is queued, or running and has not given up.


def outlooks(jobs: Iterable[JobState]) -> dict[str, Outlook]:
    found: dict[str, Outlook] = defaultdict(Outlook)
    for job in jobs:
        if job.pool and job.stage in (Stage.QUEUED, Stage.REQUEUED, Stage.RUNNING) and not job.gave_up_on:
            found[job.pool].may_succeed = True
            found[job.pool].is_at_work |= job.stage is Stage.RUNNING and bool(job.attempts)
    return found


def should_linger(state: State, job: JobState, cause: Cause | None, outlook: Outlook) -> bool:
    """Whether a job that is over is better closed later. Meanwhile the others go on taking from its list."""
    if job.id is None:
        return False
    if job.gave_up_on and outlook.may_succeed and not others_succeed(state, job):
        return True  # Only another job can tell bad tasks from a bad node.
    if cause is None and job.is_resting and outlook.may_succeed:
        held = state.held_by(job)  # A job for these would only wait, and the others take them as they become ready.
        return any(task in state.lacking for task in held) and all(task.is_open for task in held)
    cost = retries.cost_of(cause)
    if cause in retries.NOBODYS_FAULT or not outlook.is_at_work:
        return False
    would_pay = cost is retries.Cost.FINAL or (cost is retries.Cost.RETRY and not job.attempts)
    return would_pay and bool(open_tasks_of(state, job))


# Bad nodes.


def others_succeed(state: State, job: JobState) -> bool:
    pool = state.pool_of(job)
    others = (each for each in pool.jobs if each is not job) if pool else ()
    return any(each.last_success and each.last_success >= (job.began or 0) for each in others)


def may_be_the_nodes_fault(job: JobState, attempt: Attempt) -> bool:
    """Whether the attempt failed, and nothing has succeeded in its job since."""
    return attempt.result in _FAILURES and (attempt.end or 0) > (job.last_success or 0)


def patience(state: State) -> int:
    """Each failure that has proved to be a task's own makes a series of them less telling."""
    return LEAST_PATIENCE + state.own_failures


def nodes_to_avoid(pool: Pool) -> tuple[str, ...]:
    """Those on which a job has given up and nothing has succeeded since, as long as another is known to work."""
    successes: dict[str, float] = defaultdict(float)
    for job in pool.jobs:
        if job.last_success:
            successes[job.host] = max(successes[job.host], job.last_success)
    bad = {
        job.host: job.gave_up_on
        for job in pool.jobs
        if _NODE.fullmatch(job.gave_up_on) and successes.get(job.host, 0) <= (job.last_success or job.began or 0)
    }
    return tuple(sorted(bad.values())) if successes.keys() - bad.keys() else ()


# More jobs.


def more_jobs(pool: Pool, state: State, free: Room, policy: Policy) -> int:
    """How many it has work and room for. With other resources, new jobs could not join it."""
    jobs, ready = at_work(state, pool), len(pool.open) - len(pool.unready)
    if not (jobs and ready) or any(job.is_draining for job in jobs):
        return 0
    kind = Kind.of_job(state, jobs[0])
    if kind.profile not in policy.profiles or id_of(kind, policy) != pool.id:
        return 0
    more = int(min(free.for_kind(kind), jobs_lacking(pool, state, policy), ready))
    return 0 if more and any(_was_given_up(job, state) for job in pool.jobs) else more


def jobs_lacking(pool: Pool, state: State, policy: Policy, coming: int = 0) -> int:
    """For its tasks that are ready or running, and so many more. It has a job at work."""
    jobs, ready = at_work(state, pool), len(pool.open) - len(pool.unready) + coming
    size = room.job_size(Kind.of_job(state, jobs[0]), jobs[0].allocation.slots, policy)
    return max(0, math.ceil((ready + len(pool.running)) / size) - len(jobs))


def host_for(state: State, kind: Kind, policy: Policy) -> JobState | None:
    """A live job to whose list tasks of this kind can be added, if there is one."""
    pool = state.pools.get(id_of(kind, policy)) if policy.is_fed else None
    hosts = (
        [job for job in at_work(state, pool) if job.is_open and job.is_offered and may_take_tasks(job)] if pool else []
    )
    return max(hosts, key=lambda job: (job.awaits_tasks, job.stage is Stage.RUNNING, job.created), default=None)


def may_take_tasks(job: JobState) -> bool:
    return job.stage in (Stage.QUEUED, Stage.REQUEUED, Stage.RUNNING) and not (
        job.is_draining or job.gave_up_on or job.exit
    )


def is_idle(state: State, job: JobState) -> bool:
    pool = state.pool_of(job)
    return pool is not None and not pool.open and not state.held_by(job)


def tasks_to_deal_again(pool: Pool, state: State, free: Room, policy: Policy) -> list[TaskState]:
    """The open tasks that are to be the lists of more jobs."""
    if not (more := more_jobs(pool, state, free, policy)):
        return []
    jobs, ready = at_work(state, pool), (task for task in reversed(pool.open) if task not in pool.unready)
    ours = [task for task in ready if task.is_listed and _may_be_moved(state.job_of(task))]
    count = min(len(ours), max(more, len(ours) * more // (len(jobs) + more)))
    return [ours[number * len(ours) // count] for number in range(count)]


def at_work(state: State, pool: Pool) -> list[JobState]:
    return [job for job in state.live.values() if job.pool == pool.id and not job.is_resting]


def _may_be_moved(home: JobState | None) -> bool:
    return home is not None and (home.is_resting or home.stage in (Stage.QUEUED, Stage.REQUEUED, Stage.RUNNING))


def _was_given_up(job: JobState, state: State) -> bool:
    """Somebody has cancelled it, or it could not start. A new job in its place would not be wanted either."""
    return (job.closed or 0) >= state.began and retries.cost_of(job.cause) is retries.Cost.FINAL
