"""Grouping the tasks that still need running into jobs."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from dispatcher.engine.rules import pools, room
from dispatcher.engine.rules.policy import Policy
from dispatcher.engine.rules.room import Kind
from dispatcher.record.rows import TaskState
from dispatcher.record.stages import Standing
from dispatcher.record.state import State

T = TypeVar("T")


class Group(NamedTuple):
    """The tasks of a job that has not been submitted yet, in the order in which it is to start them."""

    kind: Kind
    tasks: list[TaskState]
    label: str | None = None
    batch_jobs: float = math.inf  # For a pool: how many groups were dealt with it, itself included.


def deal(items: Sequence[T], size: float, most_hands: float = math.inf) -> list[Sequence[T]]:
    """Like cards: neighbours in a sweep cost about the same, so jobs come out even. A size of 0 has no limit."""
    hands = max(1, int(min(math.ceil(len(items) / size) if size else 1, most_hands)))
    return [items[first::hands] for first in range(hands)]


def into_jobs(
    kind: Kind, tasks: list[TaskState], most_jobs: float, policy: Policy, standings: Mapping[str, Standing]
) -> list[Group]:
    """There are `standings` if tasks feed each other."""

    def length_of(task: TaskState) -> float:
        return standings[task.first_uid].chain if task.first_uid in standings else pools.length_of(task)

    # Tasks that failed in earlier runs come last, so that a few bad ones cannot stop every run at its start.
    tasks = sorted(tasks, key=lambda task: (task.attempts_before, -length_of(task), task.index))
    size = room.job_size(kind, room.at_once(kind, tasks, policy), policy)
    if policy.for_profile(kind.profile).pooled:  # Every task gets a list at once, so that no job needs the driver.
        if standings and not policy.is_one_of_several:
            widest = max(Counter(standings[task.first_uid].stage for task in tasks).values())
            most_jobs = min(most_jobs, math.ceil(widest / size))
        hands = deal(tasks, size, most_jobs)
        return [Group(kind, list(hand), batch_jobs=len(hands)) for hand in hands]
    groups = []
    for hand in deal(tasks, size):
        label = hand[0].spec.name if len(hand) == 1 else None
        groups.append(Group(kind, sorted(hand, key=lambda task: (-task.spec.needs.seconds, task.index)), label or None))
    return groups


def ready_among(state: State, pending: Iterable[TaskState]) -> tuple[list[TaskState], list[TaskState]]:
    """Those that may be submitted now, and those that must wait until an old version has stopped."""
    if any(state.current_version(task.first_uid) is None for task in state.replaced.values()):
        return [], list(pending)  # Another task has taken its outputs, and must not write them beside it.
    blocked = {task.first_uid for task in state.replaced.values()}
    wanted = [task for task in pending if task.is_listed and not task.cancel]
    ready = sorted((task for task in wanted if task.first_uid not in blocked), key=lambda task: task.index)
    return ready, [task for task in wanted if task.first_uid in blocked]
