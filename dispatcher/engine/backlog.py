"""The jobs that a site has yet to submit. The record knows only that their tasks are pending."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from typing import Protocol, TypeVar

from dispatcher.engine.holdback import Holdback
from dispatcher.engine.rules import grouping
from dispatcher.engine.rules.grouping import Group
from dispatcher.engine.rules.policy import Policy
from dispatcher.engine.rules.room import Kind, Room, our_jobs
from dispatcher.record.rows import TaskState
from dispatcher.record.stages import Standing
from dispatcher.record.state import State

T = TypeVar("T")


class Source(Protocol):
    """Where a site's tasks come from."""

    @property
    def standings(self) -> Mapping[str, Standing]: ...

    def news(self, state: State) -> list[TaskState]:
        """What `take` would look at."""

    def take(self, state: State, policy: Policy) -> list[TaskState]:
        """Those that may be submitted now. Each comes once."""

    def reset(self) -> None:
        """All pending tasks are to come again."""


class Pending:
    """All pending tasks, as they become ready."""

    _waiting: list[TaskState]  # For their old versions to stop.

    def __init__(self) -> None:
        self.reset()

    @property
    def standings(self) -> Mapping[str, Standing]:
        return self._holdback.standings

    def news(self, state: State) -> list[TaskState]:
        """The pending tasks that have not been taken, but for those that are held back and have no news."""
        new = itertools.takewhile(lambda task: task.moved_at >= self._taken_at, reversed(state.pending))
        still_waiting = (task for task in self._waiting if task in state.pending and task.moved_at < self._taken_at)
        return list(dict.fromkeys([*still_waiting, *new, *self._holdback.woken(state)]))

    def take(self, state: State, policy: Policy) -> list[TaskState]:
        ready, self._waiting = grouping.ready_among(state, self.news(state))
        self._taken_at = state.changes
        return self._holdback.release(state, ready, set(self._waiting), policy)

    def look_at(self, tasks: Iterable[TaskState]) -> None:
        """They have just been listed, and may have been pending since before."""
        self._waiting += tasks

    def reset(self) -> None:
        self._waiting = []
        self._holdback = Holdback()
        self._taken_at = 0  # After how many of the state's changes.


class Backlog:
    """Each kind of job has a queue of its own, so that one that must wait holds up no other."""

    def __init__(self, source: Source) -> None:
        self.queues: dict[Kind, deque[Group]] = {}
        self.unsent: deque[TaskState] = deque()
        self.source = source

    def refill(self, state: State, policy: Policy) -> None:
        ready = self.source.take(state, policy)
        alike: dict[Kind, list[TaskState]] = defaultdict(list)
        for task in ready:
            alike[Kind.of_task(task, policy)].append(task)
        if not alike:
            return
        shares = Room(state, our_jobs(state, policy.site), policy).shares({**self.queues, **alike})
        stock, unsent = state.stock_at(policy.site), []
        for kind, tasks in alike.items():
            new, queue = set(tasks), self.queues.setdefault(kind, deque())
            # Every task needs a list. A pool that is fed takes those that are left over.
            if policy.for_profile(kind.profile).pooled and shares[kind] < math.inf and not policy.is_fed:
                tasks += [task for group in queue for task in group.tasks]
                queue.clear()
            groups = grouping.into_jobs(kind, tasks, shares[kind], policy, self.source.standings)
            _enqueue(queue, groups, policy)
            for turn, group in enumerate(groups):
                unsent.append((turn, [task for task in group.tasks if stock.needs(task) and task in new]))
        unsent.sort(key=lambda each: each[0])  # The kinds take turns.
        _enqueue(self.unsent, [task for _, tasks in unsent for task in tasks], policy)

    def remove(self, taken: list[Group]) -> None:
        kind = taken[0].kind
        for each in taken:
            self.queues[kind].remove(each)
        if not self.queues[kind]:
            del self.queues[kind]

    def clear(self) -> None:
        """The next `refill` groups all pending tasks anew."""
        self.queues.clear()
        self.unsent.clear()
        self.source.reset()


def _enqueue(queue: deque[T], new: list[T], policy: Policy) -> None:
    """Retries go first. But where tasks keep coming, the head of the queue would then always wait for its inputs."""
    if policy.is_fed:
        queue.extend(new)
    else:
        queue.extendleft(reversed(new))
