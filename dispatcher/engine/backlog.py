"""The jobs that a site has yet to submit. The record knows only that their tasks are pending."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict, deque

from dispatcher.engine.holdback import Holdback
from dispatcher.engine.rules import grouping
from dispatcher.engine.rules.grouping import Group
from dispatcher.engine.rules.policy import Policy
from dispatcher.engine.rules.room import Kind, Room, our_jobs
from dispatcher.record.rows import TaskState
from dispatcher.record.state import State


class Backlog:
    """Each kind of job has a queue of its own, so that one that must wait holds up no other."""

    def __init__(self) -> None:
        self.queues: dict[Kind, deque[Group]] = {}
        self.unsent: deque[TaskState] = deque()
        self._waiting: list[TaskState] = []  # For their old versions to stop.
        self._holdback = Holdback()
        self._filled_at = 0  # After how many of the state's changes.

    def ungrouped(self, state: State) -> list[TaskState]:
        """The pending tasks that are in no queue, but for those that are held back and have no news."""
        new = itertools.takewhile(lambda task: task.moved_at >= self._filled_at, reversed(state.pending))
        still_waiting = (task for task in self._waiting if task in state.pending and task.moved_at < self._filled_at)
        return list(dict.fromkeys([*still_waiting, *new, *self._holdback.woken(state)]))

    def refill(self, state: State, policy: Policy) -> None:
        ready, self._waiting = grouping.ready_among(state, self.ungrouped(state))
        ready = self._holdback.release(state, ready, set(self._waiting), policy)
        self._filled_at = state.changes
        alike: dict[Kind, list[TaskState]] = defaultdict(list)
        for task in ready:
            alike[Kind.of_task(task, policy)].append(task)
        if not alike:
            return
        shares = Room(state, our_jobs(state), policy).shares({**self.queues, **alike})
        stock, unsent = state.stock_at(policy.site), []
        for kind, tasks in alike.items():
            new, queue = set(tasks), self.queues.setdefault(kind, deque())
            if policy.for_profile(kind.profile).pooled and shares[kind] < math.inf:
                tasks += [task for group in queue for task in group.tasks]
                queue.clear()
            groups = grouping.into_jobs(kind, tasks, shares[kind], policy, self._holdback.standings)
            queue.extendleft(reversed(groups))  # Retries go first.
            for turn, group in enumerate(groups):
                unsent.append((turn, [task for task in group.tasks if stock.needs(task) and task in new]))
        unsent.sort(key=lambda each: each[0])  # The kinds take turns.
        self.unsent.extendleft(reversed([task for _, tasks in unsent for task in tasks]))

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
        self._waiting, self._holdback, self._filled_at = [], Holdback(), 0
