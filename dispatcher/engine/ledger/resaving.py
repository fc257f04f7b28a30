"""An input that has a new time and its old content may have had other content in between. Two writers are trusted."""

from __future__ import annotations

import functools
import os
from collections import defaultdict

from dispatcher.engine.ledger.marks import BusyTimes, Marks
from dispatcher.engine.session import Session
from dispatcher.helpers import paths
from dispatcher.model import Input

_WRITTEN_AT_ONCE = 1 << 20  # A task may well have read a larger file when it was half written.


class Resaving:
    """For one audit."""

    def __init__(self, session: Session, marks: Marks) -> None:
        self._session, self._marks = session, marks

    def is_by_a_job(self, status: os.stat_result) -> bool:
        """Each job's set-up may write the same common file anew."""
        return self._times_of_jobs.of_any_job(status)

    def is_by_the_script(self, path: str, file: Input) -> bool:
        """An open run's script writes its files again as it starts again: the same, unless it reuses their names."""
        return self._session.request.is_open and file.size <= _WRITTEN_AT_ONCE and self._digests[path] <= {file.digest}

    @functools.cached_property
    def _times_of_jobs(self) -> BusyTimes:
        may_tasks_write = self._session.request.options.allow_overlaps
        return self._marks.busy_times() if may_tasks_write else self._marks.set_up_times()

    @functools.cached_property
    def _digests(self) -> dict[str, set[str]]:
        """All that each path has been hashed with."""
        state, found = self._session.state, defaultdict(set)
        for tree in list(state.trees.values()):
            for file in tree.common:
                found[file.path].add(file.digest)
        for task in list(state.versions):
            for file in task.spec.inputs:
                found[paths.join(task.spec.folder, file.path)].add(file.digest)
            for file in task.spec.flow.inputs:
                found[file.path].add(file.digest)
        return found
