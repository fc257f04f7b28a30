"""Grouping the tasks that still need running into jobs."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from dispatcher.engine.rules import pools, room
from dispatcher.engine.rules.policy import Policy
from dispatcher.engine.rules.room import Kind, Room
from dispatcher.record.state import State, TaskState

T = TypeVar("T")


class Group(NamedTuple):
    """The tasks of a job that has not been submitted yet, in the order in which it is to start them."""

    kind: Kind
    tasks: list[TaskState]
    label: str | None = None


def deal(items: Sequence[T], size: float, most_hands: float = math.inf) -> list[Sequence[T]]:
    """Like cards: neighbours in a sweep cost about the same, so jobs come out even. A size of 0 has no limit."""
    hands = max(1, int(min(math.ceil(len(items) / size) if size else 1, most_hands)))
    return [items[first::hands] for first in range(hands)]


def _in_order(tasks: Sequence[TaskState], *keys: Callable[[TaskState], float]) -> list[TaskState]:
    """By these keys, and then as listed. One key at a time takes a tenth of the memory."""
    found = sorted(tasks, key=lambda task: task.index)
    for key in reversed(keys):
        found.sort(key=key)
    return found


def _group(kind: Kind, tasks: list[TaskState], most_jobs: float, policy: Policy) -> list[Group]:
    # Tasks that failed in earlier runs come last, so that a few bad ones cannot stop every run at its start.
    tasks = _in_order(tasks, lambda task: task.attempts_before, lambda task: -pools.length_of(task))
    size = room.job_size(kind, room.at_once(kind, tasks, policy), policy)
    if policy.for_profile(kind.profile).pooled:  # Every task gets a list at once, so that no job needs the driver.
        return [Group(kind, list(hand)) for hand in deal(tasks, size, most_jobs)]
    groups = []
    for hand in deal(tasks, size):
        label = hand[0].spec.name if len(hand) == 1 else None
        groups.append(Group(kind, _in_order(hand, lambda task: -task.spec.needs.seconds), label or None))
    return groups


class Backlog:
    """The jobs to submit. Each kind has a queue of its own, so that one that must wait holds up no other."""

    def __init__(self) -> None:
        self.queues: dict[Kind, deque[Group]] = {}
        self.unsent: deque[TaskState] = deque()

    def refill(self, state: State, policy: Policy) -> None:
        """Group the tasks that have become pending."""
        alike: dict[Kind, list[TaskState]] = defaultdict(list)
        for task in _take_ready(state):
            alike[Kind.of_task(task, policy)].append(task)
        if not alike:
            return
        shares = Room(room.our_jobs(state), policy).shares({**self.queues, **alike})
        unsent = []
        for kind, tasks in alike.items():
            new, queue = set(tasks), self.queues.setdefault(kind, deque())
            if policy.for_profile(kind.profile).pooled and shares[kind] < math.inf:
                tasks += [task for group in queue for task in group.tasks]
                queue.clear()
            groups = _group(kind, tasks, shares[kind], policy)
            queue.extendleft(reversed(groups))  # Retries go first.
            for turn, group in enumerate(groups):
                unsent.append((turn, [task for task in group.tasks if task.needs_sending and task in new]))
        unsent.sort(key=lambda each: each[0])  # The kinds take turns.
        self.unsent.extendleft(reversed([task for _, tasks in unsent for task in tasks]))

    def remove(self, taken: list[Group]) -> None:
        kind = taken[0].kind
        for each in taken:
            self.queues[kind].remove(each)
        if not self.queues[kind]:
            del self.queues[kind]

    def drop_cancelled(self, state: State) -> None:
        """The tasks that were to share their jobs are grouped again."""
        for queue in self.queues.values():
            state.ungrouped.update((task.uid, task) for group in queue for task in group.tasks if not task.cancel)
        self.clear()

    def clear(self) -> None:
        self.queues.clear()
        self.unsent.clear()


def _take_ready(state: State) -> list[TaskState]:
    if not state.ungrouped:
        return []
    if any(state.current_version(task.first_uid) is None for task in state.replaced.values()):
        return []  # Another task has taken its outputs, and must not write them beside it.
    blocked = {task.first_uid for task in state.replaced.values()}
    pending, state.ungrouped = state.ungrouped, {}
    ready = []
    for task in pending.values():
        if task.first_uid in blocked:  # A task never runs beside its old version.
            state.ungrouped[task.uid] = task
        elif task.is_listed and not task.cancel:
            ready.append(task)
    return sorted(ready, key=lambda task: task.index)
