"""Which of several sites is to get a task, and when one gives it up again. `loop/spreader.py` carries it out."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from dispatcher.engine.rules import pools, room
from dispatcher.engine.rules.policy import Policy
from dispatcher.engine.rules.room import Kind, Room, our_jobs
from dispatcher.record.rows import JobState, TaskState
from dispatcher.record.state import State
from dispatcher.record.values import Stage

MOST_QUEUED = 16  # Without `max_jobs`, a site has so many jobs waiting, or as many as are running if that is more.
AHEAD = 0.25  # The share of its running slots for which a site has a next task at hand.


class Appetite(NamedTuple):
    """How many more tasks of one kind a site can use. Each figure includes the one before."""

    at_once: int  # They would start now.
    soon: int  # They fill the jobs that are queued or may be submitted, or keep the running ones from waiting.
    has_jobs: bool
    displaces: bool = False  # An idle job of another kind would be released for them.


def appetite(state: State, task: TaskState, policy: Policy, given: int, lately: int, is_full: bool) -> Appetite:
    """For tasks like this one. It has been `given` so many that are in no job yet, and has begun so many `lately`."""
    kind, ours = Kind.of_task(task, policy), our_jobs(state, policy.site)
    own, slots = policy.for_profile(kind.profile), room.at_once(kind, [task], policy)
    size = slots if own.pooled else int(min(room.job_size(kind, slots, policy), MOST_QUEUED * slots))
    jobs = [job for job in ours if _could_run(state, job, kind, policy)]
    running = sum(job.stage is Stage.RUNNING for job in jobs)
    free = 0 if is_full else Room(state, ours, policy).for_kind(kind)
    if free == math.inf:
        free = max(0, max(MOST_QUEUED, running) - (len(jobs) - running))
    if displaces := not (free or jobs) and any(job.awaits_tasks and pools.is_idle(state, job) for job in ours):
        free = 1
    more = int(free) * size - given
    if not own.pooled:
        return Appetite(more if policy.traits.is_one_host else 0, more, bool(jobs or given), displaces)
    pool = state.pools.get(pools.id_of(kind, policy))
    load = len(pool.open) + len(pool.running) if pool else 0
    starting = running * slots if not policy.traits.is_one_host else (len(jobs) + int(free)) * slots
    ahead = max(math.ceil(AHEAD * running * slots), lately) if running and not free else 0
    return Appetite(starting - load - given, len(jobs) * slots + more + ahead - load, bool(jobs or given), displaces)


def _could_run(state: State, job: JobState, kind: Kind, policy: Policy) -> bool:
    if not policy.for_profile(kind.profile).pooled:
        return Kind.of_job(state, job) == kind
    return job.pool == pools.id_of(kind, policy) and (job.stage is Stage.UNCONFIRMED or pools.may_take_tasks(job))


def spare_tasks(state: State, policy: Policy) -> Iterable[tuple[TaskState, float]]:
    """The tasks in a site's pools that no slot there is about to start, the last first.

    Each comes with the time since which its pool has had only queued jobs, or else with infinity.
    """
    for pool in state.pools_at(policy.site):
        jobs = [job for job in pools.at_work(state, pool) if pools.may_take_tasks(job)]
        starting = [job for job in jobs if job.stage is Stage.RUNNING or policy.traits.is_one_host]
        free = sum(job.allocation.slots for job in starting) - len(pool.running)
        since = math.inf if starting else min((job.created for job in jobs), default=math.inf)
        for task, _ in zip(reversed(pool.open), range(len(pool.open) - max(0, free)), strict=False):
            if task.is_listed and not (task.cancel or task in pool.unready):
                yield task, since


def spare_jobs(state: State, policy: Policy) -> Iterable[JobState]:
    """Those without a pool that are queued. They give up their tasks only all at once."""
    may_give_up = policy.traits.can_fence and not policy.traits.is_one_host
    for job in reversed(our_jobs(state, policy.site) if may_give_up else []):
        is_whole = all(task.is_listed and not task.cancel for task in state.held_by(job))
        if job.stage is Stage.QUEUED and not (job.pool or job.is_draining) and state.held_by(job) and is_whole:
            yield job


def must_stay(state: State, task: TaskState, retries_in_its_folder: bool) -> bool:
    """Whether it would go on from what it has left at the site of its latest job."""
    has_work_there = task.checkpoint.is_remote or task.has_steps or (retries_in_its_folder and task.attempt is not None)
    return has_work_there and state.ran_in_this_run(task)
