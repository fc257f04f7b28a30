"""The pending tasks that cannot be put in a job yet, for want of a producer's result."""

from __future__ import annotations

import functools
import heapq
from collections.abc import Container, Iterable, Iterator

from dispatcher.engine.rules import pipeline, pools
from dispatcher.engine.rules.policy import Policy
from dispatcher.engine.rules.room import Kind
from dispatcher.model import Feed
from dispatcher.record import stages
from dispatcher.record.rows import TaskState
from dispatcher.record.state import State
from dispatcher.record.values import Phase


class Holdback:
    """A task is looked at again only when one of its producers has moved, so a turn costs as much as its news."""

    def __init__(self) -> None:
        self.standings: dict[str, stages.Standing] = {}
        self._held: dict[TaskState, int] = {}  # Each with the number of the feed that held it last.
        self._out_of_turn: set[TaskState] = set()  # Those of them that any task's move may release.
        self._seen = 0  # Of the state's moves.

    def woken(self, state: State) -> Iterator[TaskState]:
        for producer in dict.fromkeys(state.moves[self._seen :]) if self._held else ():
            yield from (task for task in state.consumers_of(producer) if task in self._held and task in state.pending)
        if self._seen < len(state.moves):
            yield from (task for task in list(self._out_of_turn) if task in state.pending)

    def release(
        self, state: State, tasks: list[TaskState], delayed: Container[TaskState], policy: Policy
    ) -> list[TaskState]:
        """Those of the tasks that may go, and those that may go with them. The `delayed` are pending, and may not."""
        self._seen = len(state.moves)
        if not state.consumers:
            return tasks
        if tasks and not self.standings:
            self.standings = stages.standings(state, lambda task: pools.length_of(task) or 1)
        for task in (each for each in tasks if each.first_uid not in self.standings):  # In an open run.
            before = (self.standings.get(feed.task) for feed in task.spec.flow.feeds)
            stage = max((each.stage + 1 for each in before if each), default=0)
            self.standings[task.first_uid] = stages.Standing(stage, pools.length_of(task) or 1)
        pool_of = functools.cache(
            lambda kind: pools.id_of(kind, policy) if policy.for_profile(kind.profile).pooled else ""
        )

        still_reading = functools.cache(lambda: pipeline.still_reading(state))

        def may_go(task: TaskState, feed: Feed) -> bool:
            producer = state.current_version(feed.task)
            if feed.is_missing or producer is None:
                return feed.is_missing
            if producer.is_done and any((each, task.tree) in still_reading() for each in producer.earlier_readers):
                self._out_of_turn.add(task)  # With this task, the result would be sent to where they are at work.
                return False
            # Its earlier readers are among the tasks before it, or have ended: see resume/turns.py.
            if task.earlier_readers or pipeline.comes_from_home(
                state, task, producer, feed, policy.traits, policy.site
            ):
                return producer.phase is Phase.COLLECTED
            if producer.is_done or not (pool := pool_of(Kind.of_task(task, policy))):
                return producer.is_done
            if producer.phase is Phase.LIVE:
                return producer.job is not None and state.jobs[producer.job].pool == pool and not producer.is_recalled
            is_on_its_way = producer in state.pending and producer not in self._held and producer not in delayed
            is_wanted = producer.is_listed and not producer.cancel and producer not in state.setbacks
            return is_on_its_way and is_wanted and pool_of(Kind.of_task(producer, policy)) == pool

        released, ahead = [], self._by_stage(tasks)
        for task in tasks:
            self._held.setdefault(task, 0)
        heapq.heapify(ahead)
        while ahead:
            task = state.listed[heapq.heappop(ahead)[1]]
            if (first := self._held.get(task)) is None:
                continue
            feeds = task.spec.flow.feeds
            numbers = (each % len(feeds) for each in range(first, first + len(feeds)))
            if (number := next((each for each in numbers if not may_go(task, feeds[each])), None)) is not None:
                self._held[task] = number
                continue
            del self._held[task]
            self._out_of_turn.discard(task)
            released.append(task)
            behind = (each for each in state.consumers_of(task) if each in self._held and each in state.pending)
            for entry in self._by_stage(
                each for each in behind if each.is_listed and not each.cancel and each not in delayed
            ):
                heapq.heappush(ahead, entry)
        return released

    def _by_stage(self, tasks: Iterable[TaskState]) -> list[tuple[int, int]]:
        return [(self.standings[task.first_uid].stage, task.index) for task in tasks]
