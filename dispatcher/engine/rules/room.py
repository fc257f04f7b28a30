"""Kinds of job, and how many more of each may be in flight."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from dispatcher.engine.rules import retries
from dispatcher.engine.rules.policy import Policy
from dispatcher.record.rows import JobState, TaskState
from dispatcher.record.state import State
from dispatcher.record.values import Raised


class Kind(NamedTuple):
    """Jobs of one kind can share a script, and so an array or a pool."""

    tree: str
    raised: Raised
    profile: str = ""
    has_shares: bool = False

    @classmethod
    def of_task(cls, task: TaskState, policy: Policy) -> Kind:
        needs = task.spec.needs
        return cls(task.tree, retries.raised_now(task, policy), needs.profile, needs.cpus > 0)

    @classmethod
    def of_job(cls, state: State, job: JobState) -> Kind:
        return cls(state.task_at(job, 0).tree, job.raised, job.allocation.profile, job.allocation.has_shares)


def at_once(kind: Kind, tasks: Sequence[TaskState], policy: Policy) -> int:
    """How many of these tasks one job runs side by side; on average, if they have shares."""
    own = policy.for_profile(kind.profile)
    if not kind.has_shares:
        return own.slots
    cpus, gpus = sum(task.spec.needs.cpus for task in tasks), sum(task.spec.needs.gpus for task in tasks)
    nodes_full = max(cpus / own.cpus, gpus / own.gpus if gpus else 0)
    return max(1, int(round(len(tasks) / nodes_full, 6))) * own.nodes


def job_size(kind: Kind, slots: int, policy: Policy) -> float:
    """How many tasks are worth a job. One in a pool would fill its slots from other lists anyway."""
    own = policy.for_profile(kind.profile)
    limit = own.job_size or math.inf
    if own.fills_a_job:
        limit = min(slots, limit)
    return max(limit, slots) if own.pooled else limit


def our_jobs(state: State, site: str | None = None) -> list[JobState]:
    """The live jobs but for those that only work on tasks that are no longer listed, which are left alone."""

    def is_wanted(task: TaskState) -> bool:
        return task.is_listed or task.is_replaced

    has_work = {pool: any(map(is_wanted, pool.open)) for pool in state.pools.values()}
    ours = []
    for job in state.live.values() if site is None else state.live_at(site):
        pool, held = state.pool_of(job), state.held_by(job)
        if pool is None:
            is_ours = any(is_wanted(state.versions[each]) for each in job.members)
        else:
            is_ours = has_work[pool] or any(map(is_wanted, held)) or not (held or pool.open)
        if is_ours:
            ours.append(job)
    return ours


class Room:
    """What `max_jobs`, and the CPUs of a host that all jobs share, leave beside these jobs."""

    def __init__(self, state: State, jobs: Iterable[JobState], policy: Policy) -> None:
        self._policy = policy
        self.jobs: Counter[Kind] = Counter()
        self._by_cap: Counter[str] = Counter()
        self._cpus = 0
        self._gpus_are_dealt = False
        for job in (each for each in jobs if not each.is_resting):
            kind = Kind.of_job(state, job)
            self.jobs[kind] += 1
            self._by_cap[self._cap_of(kind)] += 1
            if not self._cap_of(kind):
                self._cpus += max(1, job.allocation.cpus)
            self._gpus_are_dealt |= kind.has_shares and job.allocation.gpus > 0

    def for_kind(self, kind: Kind) -> float:
        own, cap = self._policy.for_profile(kind.profile), self._cap_of(kind)
        most = own.max_jobs if cap else self._policy.max_jobs
        room = max(0, most - self._by_cap[cap]) if most else math.inf
        if self._policy.traits.is_one_host and kind.has_shares and own.gpus:  # Each job would deal out the same GPUs.
            room = min(room, 0 if self._gpus_are_dealt else 1)
        return min(room, self._on_the_host(own)) if self._policy.host_cpus and not cap else room

    def shares(self, kinds: Iterable[Kind]) -> dict[Kind, float]:
        """Kinds that count towards one cap divide its room, so one that stays queued takes only its part."""
        rooms = {kind: self.for_kind(kind) for kind in kinds}
        rivals = Counter(self._cap_of(kind) for kind, room in rooms.items() if room)
        return {
            kind: math.ceil(room / rivals[self._cap_of(kind)]) if 0 < room < math.inf else room
            for kind, room in rooms.items()
        }

    def _on_the_host(self, own: Policy) -> int:
        fitting = max(0, self._policy.host_cpus - self._cpus) // max(1, own.cpus)
        return fitting if self._cpus else max(1, fitting)  # One that is wider than the host runs alone.

    def _cap_of(self, kind: Kind) -> str:
        return kind.profile if self._policy.for_profile(kind.profile).has_own_cap else ""
