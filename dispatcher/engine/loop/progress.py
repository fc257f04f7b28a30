"""Telling others how far the run is: a display in this process, and `status` in another."""

from __future__ import annotations

import itertools
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from dispatcher.engine.rules import time_left
from dispatcher.engine.session import Session, until_next_admission
from dispatcher.record import results, stages, summary
from dispatcher.record.values import Phase
from dispatcher.result import TaskResult

MOST_FAILURES = 200


class Progress(NamedTuple):
    counts: dict[str, int]  # Of the tasks, by status.
    reasons: dict[str, int]  # Of the live jobs, by the scheduler's words.
    elapsed: float
    bytes_moved: int
    seconds_left: float | None = None
    running: Mapping[str, list[str]] = {}  # The names of the tasks, by what their stage is called.
    failures: Sequence[TaskResult] = ()  # Some of the tasks whose latest attempt has failed.


class Display(Protocol):
    def is_due(self) -> bool:
        """Whether it would show anything now. Counting costs time in a large run."""

    def show(self, progress: Progress) -> None: ...


class Publisher:
    def __init__(self, session: Session, display: Display | None) -> None:
        self._session, self._display = session, display
        self._counted = Progress({}, {}, 0, 0)
        self._counted_at = self._summarised_at = 0  # After how many of the state's changes.
        self._next_summary = self._next_estimate = 0.0
        self._end: float | None = None

    def publish(self, bytes_moved: int) -> None:
        state, now = self._session.state, self._session.now()
        if self._display and self._display.is_due():
            if self._counted_at != state.changes:
                self._counted, self._counted_at = self._count(), state.changes
            self._display.show(
                self._counted._replace(
                    elapsed=now - state.began, bytes_moved=bytes_moved, seconds_left=self._time_left(now)
                )
            )
        if self._summarised_at != state.changes and now >= self._next_summary:
            summary.save(self._session.record)
            self._summarised_at, self._next_summary = state.changes, self._session.now() + summary.PAUSE

    def _count(self) -> Progress:
        state, running = self._session.state, defaultdict[str, list[str]](list)
        for task in sorted(
            (each for each in results.running_tasks(state) if each.is_listed), key=lambda each: each.index
        ):
            running[self._stages.get(task.first_uid, state.name or "")].append(results.name_of(task, self._shared))
        failed = (task for task in state.setbacks if task.is_listed and task.phase is Phase.FAILED and not task.cancel)
        failures = [results.result_of(state, task, self._shared) for task in itertools.islice(failed, MOST_FAILURES)]
        failures += results.failed_attempts_of(state, self._shared, MOST_FAILURES)
        return Progress(results.counts_of(state), results.reasons_of(state), 0, 0, None, running, failures)

    @until_next_admission
    def _shared(self) -> set[str]:
        return results.shared_in(self._session.state)

    @until_next_admission
    def _stages(self) -> dict[str, str]:
        """By first uid."""
        state, found = self._session.state, dict[str, str]()
        for number, tasks in enumerate(groups := stages.by_stage(state) if state.consumers else [], 1):
            title = ", ".join(filter(None, [state.name, f"stage {number} of {len(groups)} ({stages.label_of(tasks)})"]))
            found.update((task.first_uid, title) for task in tasks)
        return found

    def _time_left(self, now: float) -> float | None:
        """Working it out takes a look at every task, so in a large run it is done seldom."""
        session = self._session
        if now >= self._next_estimate:
            left = time_left.estimate(session.state, time.time(), session.request.machine.is_one_host)
            self._end = None if left is None else now + left
            self._next_estimate = now + max(1, 50 * (session.now() - now))
        return self._end - now if self._end is not None and self._end > now else None
