"""Which part of its folder is a task's alone. What is written there while it runs is its own work."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable

from dispatcher.engine.rules.overlap import Writers
from dispatcher.engine.session import Session, until_next_admission
from dispatcher.helpers import paths
from dispatcher.helpers.mentions import mentions_in
from dispatcher.model import TaskSpec
from dispatcher.record.rows import TaskState
from dispatcher.record.state import State

WHOLE_FOLDER = (".",)
_PLAIN = re.compile(r"\w[\w.+-]*(/\w[\w.+-]*)*")


class Scopes:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._strangers: list[TaskState] = []

    def meet(self, neighbours: Iterable[State]) -> None:
        """In place, the tasks of other records count too, unless they were through before this run began."""
        since = min(
            (job.created for job in self._session.state.jobs.values() if self._session.state.is_open(job.run)),
            default=self._session.now(),
        )
        self._strangers = [
            task
            for state in neighbours
            for task in state.tasks.values()
            if task.job and (state.ending is None or state.ended > since or not task.is_done)
        ]
        self._session.forget_derived(self)

    def is_alone(self, task: TaskState) -> bool:
        return task.spec.folder not in self._crowded

    def of(self, task: TaskState) -> tuple[str, ...]:
        """Patterns. In a folder that tasks share, its inputs, and what it says that it writes and no neighbour does."""
        if self.is_alone(task):
            return WHOLE_FOLDER
        spec = task.spec
        own = [
            each for each in (*spec.results, *spec.checkpoints) if each not in spec.logs and self._is_own(task, each)
        ]
        own += [name for name in _written_by(spec) if name not in own and self._is_own(task, name)]
        return (*own, *(each.path for each in spec.inputs if not each.path.endswith("/")))

    def _is_own(self, task: TaskState, pattern: str) -> bool:
        path = paths.join(task.spec.folder, pattern)
        if pattern != "." and not paths.is_glob(pattern):
            return self._names[path] <= 1
        return pattern != "." and all(other is task for other in self._writers.at(path))

    @until_next_admission
    def _at_work(self) -> list[TaskState]:
        ours = self._session.state.tasks.values()
        return [*(task for task in ours if task.is_listed or (task.job and not task.completed)), *self._strangers]

    @until_next_admission
    def _crowded(self) -> set[str]:
        """A task's folder is its own although it lies in another's, unless that one declares an output in it."""
        if not (self._strangers or self._session.shared_folders):
            return set()
        counts = Counter(task.spec.folder for task in self._at_work)
        shared = paths.shared_folders(counts.elements())
        outer = {each for folder in shared for each in paths.above(folder) if each in counts}
        writers = Writers((task.spec, task) for task in self._at_work if task.spec.folder in outer)
        return {each for each in shared if counts[each] > 1 or each in outer or next(writers.at(f"{each}/*"), None)}

    @until_next_admission
    def _writers(self) -> Writers[TaskState]:
        return Writers((task.spec, task) for task in self._at_work if not self.is_alone(task))

    @until_next_admission
    def _names(self) -> Counter[str]:
        sharing = (task.spec for task in self._at_work if not self.is_alone(task))
        return Counter(
            paths.join(spec.folder, name)
            for spec in sharing
            for name in {*spec.results, *spec.checkpoints, *_written_by(spec)}
        )


def _written_by(spec: TaskSpec) -> list[str]:
    """The plain names in its folder that its command writes to."""
    return sorted(word for word in mentions_in(spec.steps).written if _PLAIN.fullmatch(word) and word not in spec.logs)
