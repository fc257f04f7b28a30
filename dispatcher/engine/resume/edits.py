"""Telling what an unfinished run wrote itself from what its user edited."""

from __future__ import annotations

import functools
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from typing import NamedTuple

from dispatcher.engine.files import in_place
from dispatcher.engine.files.holding import Holding
from dispatcher.engine.session import Session
from dispatcher.helpers import paths
from dispatcher.helpers.lookup import Listing, Patterns
from dispatcher.model import Input
from dispatcher.record.rows import TaskState
from dispatcher.record.values import Ending, Phase


class _Author(Enum):
    RUN = "the run"
    USER = "the user"
    EITHER = "it cannot be told"


class Changes(NamedTuple):
    edited: list[str]
    doubtful: list[str]  # Changed in place while the task ran: by the task or by its user.
    inputs: tuple[Input, ...]  # As they are now, without the files that the run added.


class Edits:
    def __init__(self, session: Session, holding: Holding, resuming: bool, busy_since: Mapping[str, float]) -> None:
        """`busy_since` has the folders where another submission's task is under way, and since when."""
        self._request, self._state, self._resuming = session.request, session.state, resuming
        self._holding, self._busy_since, self._ending = holding, busy_since, session.before.ending

    def is_of_a_completed_run(self, task: TaskState) -> bool:
        """Completing a few tasks does not complete the run around them, nor a stage the script that goes on."""
        if not task.completed or self._resuming:
            return False
        return task.job is None or self._busy_since.get(task.spec.folder, 0) < task.job_created

    def was_started_here(self, task: TaskState) -> bool:
        return not self._holding.has_copies and task.job is not None and not self.is_of_a_completed_run(task)

    @functools.cached_property
    def _written(self) -> dict[str, int]:
        """The files that have come home, with the times they had then."""
        written = dict(self._state.common_files) if self._ending is not Ending.COMPLETE else {}
        for task in self._state.tasks.values():
            if not self.is_of_a_completed_run(task):
                folder = task.spec.folder
                written.update((paths.join(folder, name), time) for name, time in task.earlier_files + task.files)
        return written

    def _span(self, task: TaskState) -> tuple[float, float]:
        return in_place.span_of(task, self._state)

    @functools.cached_property
    def _arriving(self) -> dict[tuple[str, str], float]:
        """By folder and pattern, for files that are half way home or written in place: until when."""
        found: dict[tuple[str, str], float] = defaultdict(float)
        for task in self._state.tasks.values():
            if task.fetching or self.was_started_here(task):
                over = not self._holding.has_copies and task.phase is not Phase.LIVE
                until = self._span(task)[1] if over else math.inf
                for pattern in task.spec.writes:
                    found[task.spec.folder, pattern] = max(until, found[task.spec.folder, pattern])
        if self._state.common_fetching or (self._state.common_due and not self._holding.has_copies):
            found.update(((".", pattern), math.inf) for pattern in self._request.backward_common)
        return found

    @functools.cached_property
    def _arriving_patterns(self) -> Patterns:
        return Patterns(self._arriving)

    def _is_own(self, path: str, mtime: int) -> bool:
        if self._written.get(path) == mtime:
            return True
        return any(mtime / 1e9 <= self._arriving[each] for each in self._arriving_patterns.covering(path))

    def changes(
        self,
        folder: str,
        listed: Sequence[str],
        now: tuple[Input, ...],
        before: tuple[Input, ...],
        task: TaskState | None,
    ) -> Changes:
        old = {each.path: each for each in before}
        ran_here = task if task and self.was_started_here(task) else None
        edited, doubtful, inputs = [], [], []
        for file in now:
            previous = old.pop(file.path, None)
            if previous and (previous.digest, previous.executable) == (file.digest, file.executable):
                inputs.append(file)
                continue
            author = self._author(folder, file, previous is None, ran_here)
            if author is _Author.USER:
                edited.append(file.path)
            elif author is _Author.EITHER:
                doubtful.append(file.path)
            if previous or author is not _Author.RUN:
                inputs.append(file)
        excused = _absent(listed, now, old).union(task.used_up if task else ()) if self._request.allows_absent else ()
        for path in old:
            if path in excused:
                continue  # Without the input it would run again, and perhaps spoil its result.
            author = self._remover(folder, path, ran_here)
            if author is _Author.USER:
                edited.append(path)
            elif author is _Author.EITHER:
                doubtful.append(path)
        return Changes(edited, doubtful, tuple(inputs))

    def _remover(self, folder: str, name: str, ran_here: TaskState | None) -> _Author:
        """Who has taken an input away. A task that works in place may use its inputs up."""
        path = paths.join(folder, name)
        if ran_here is None or os.path.lexists(self._request.work_dir / path):
            return _Author.USER
        if ran_here.phase is Phase.COLLECTED and name not in ran_here.used_up:
            return _Author.USER
        if ran_here.phase is Phase.FINISHED and folder not in self._shared_folders:
            _, end = self._span(ran_here)
            if in_place.was_removed_later(self._request.work_dir, path, end):
                return _Author.EITHER
        return _Author.RUN

    @functools.cached_property
    def _shared_folders(self) -> set[str]:
        return paths.shared_folders(task.spec.folder for task in self._state.tasks.values())

    def _author(self, folder: str, file: Input, is_new: bool, ran_here: TaskState | None) -> _Author:
        """Who has written an input since it was hashed."""
        path = paths.join(folder, file.path)
        mtime = self._mtime(path)
        if ran_here and not is_new and in_place.only_a_wildcard_covers(ran_here, file.path):
            start, end = self._span(ran_here)
            return _Author.EITHER if start <= mtime / 1e9 <= end or ran_here.attempts > 1 else _Author.USER
        if self._is_own(path, mtime):
            return _Author.RUN
        if ran_here is None:
            return _Author.USER
        start, end = self._span(ran_here)
        meanwhile = not mtime or start <= mtime / 1e9 <= end
        # In place, a task's scratch files turn up in the folders and patterns that it lists as inputs.
        if is_new and (meanwhile or ran_here.attempts > 1) and _covers(ran_here, file):
            return _Author.RUN
        return _Author.EITHER if meanwhile and ran_here.is_done else _Author.USER

    def _mtime(self, path: str) -> int:
        try:
            return 0 if path.endswith("/") else os.stat(f"{self._request.work_dir}/{path}").st_mtime_ns
        except OSError:
            return 0


def _covers(task: TaskState, file: Input) -> bool:
    """Whether the task's inputs, as it listed them when it started, would have taken this file in."""
    return any(paths.select(pattern, [file.path]) for pattern in task.spec.forward)


def _absent(listed: Sequence[str], now: tuple[Input, ...], gone: Iterable[str]) -> set[str]:
    """Those of the inputs that have gone which have left an entry of the list without any match."""
    there = Listing(file.path for file in now)
    unmatched = Patterns((".", entry) for entry in listed if not there.select(entry))
    return set(filter(unmatched.covers, gone))
