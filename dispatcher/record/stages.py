"""What follows from the ties between a record's tasks: their stages, and who is held up by whom."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from dispatcher.record.rows import TaskState
from dispatcher.record.state import State
from dispatcher.record.values import Phase


class Blockage(NamedTuple):
    blocked: dict[TaskState, TaskState]  # Each with a task whose failure is the cause.
    short_of: Counter[TaskState]  # How many of a task's producers have failed or are blocked.

    def is_dead(self, task: TaskState) -> bool:
        """Whether it will give no result in this run, unless somebody retries a task."""
        return task.phase in (Phase.FAILED, Phase.ABANDONED) or task in self.blocked


def blockage(state: State) -> Blockage:
    """It costs as much as there are failures and tasks behind them."""
    found = Blockage({}, Counter())
    ahead = [(task, task) for task in state.setbacks if task.phase is not Phase.PENDING] if state.consumers else []
    while ahead:
        dead, cause = ahead.pop()
        for task in state.consumers_of(dead):
            if task.phase is Phase.PENDING or task.is_open:
                found.short_of[task] += 1
                if task not in found.blocked and not _can_do_without(state, task, found.short_of[task]):
                    found.blocked[task] = cause
                    ahead.append((task, cause))
    return found


def _can_do_without(state: State, task: TaskState, dead: int) -> bool:
    if not task.spec.flow.allow_missing:
        return False
    return dead < state.lacking[task] or any(producer.is_done for producer, _ in state.producers_of(task))


def in_order(state: State) -> list[TaskState]:
    """The listed tasks, each after its producers."""
    behind = Counter(each for task in state.listed for each in state.consumers.get(task.first_uid, ()))
    found = [task for task in state.listed if task not in behind]
    for task in found:
        for consumer in state.consumers.get(task.first_uid, ()):
            behind[consumer] -= 1
            if not behind[consumer] and consumer.is_listed:
                found.append(consumer)
    return found


class Standing(NamedTuple):
    stage: int  # How many tasks the longest way to it has.
    chain: float  # How long the longest way from its start to an end takes.


def standings(state: State, length_of: Callable[[TaskState], float]) -> dict[str, Standing]:
    """By first uid."""
    tasks, stages, found = in_order(state), Counter[TaskState](), dict[str, Standing]()
    for task in tasks:
        for consumer in state.consumers.get(task.first_uid, ()):
            stages[consumer] = max(stages[consumer], stages[task] + 1)
    for task in reversed(tasks):
        later = (found[each.first_uid].chain for each in state.consumers.get(task.first_uid, ()) if each.is_listed)
        found[task.first_uid] = Standing(stages[task], length_of(task) + max(later, default=0))
    return found


def by_stage(state: State) -> list[list[TaskState]]:
    """The listed tasks. Without ties they are one stage."""
    if not state.consumers:
        return [state.listed]
    found: dict[int, list[TaskState]] = defaultdict(list)
    numbers = standings(state, lambda task: 0)
    for task in state.listed:
        found[numbers[task.first_uid].stage].append(task)
    return [found[number] for number in sorted(found)]


def label_of(tasks: Iterable[TaskState]) -> str:
    """A pattern that their names have in common, such as `*/relax`."""
    by_depth: dict[int, list[list[str]]] = defaultdict(list)
    for task in tasks:
        parts = (task.spec.name or task.spec.folder).split("/")
        by_depth[len(parts)].append(parts)
    return ", ".join("/".join(map(_pattern_of, zip(*names, strict=True))) for names in list(by_depth.values())[:3])


def _pattern_of(words: Sequence[str]) -> str:
    if len(distinct := list(set(words))) == 1:
        return words[0]
    head = _common_start(distinct).rstrip("0123456789")
    tail = _common_start([word[len(head) :][::-1] for word in distinct])[::-1].lstrip("0123456789")
    return f"{head}*{tail}"


def _common_start(words: Sequence[str]) -> str:
    pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(min(words), max(words), strict=False))
    return "".join(letter for letter, _ in pairs)
