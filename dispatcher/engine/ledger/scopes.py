"""Which part of its folder is a task's alone. What is written there while it runs is its own work."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from dispatcher.engine.rules.overlap import Writers
from dispatcher.engine.session import Session, until_next_admission
from dispatcher.helpers import paths
from dispatcher.record.rows import TaskState
from dispatcher.record.state import State

WHOLE_FOLDER = (".",)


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
        """Patterns. In a folder that tasks share, its inputs, and the outputs that no neighbour may write."""
        if self.is_alone(task):
            return WHOLE_FOLDER
        spec = task.spec
        own = [
            each for each in (*spec.results, *spec.checkpoints) if each not in spec.logs and self._is_own(task, each)
        ]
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
        return paths.shared_folders(task.spec.folder for task in self._at_work)

    @until_next_admission
    def _writers(self) -> Writers[TaskState]:
        return Writers((task.spec, task) for task in self._at_work if not self.is_alone(task))

    @until_next_admission
    def _names(self) -> Counter[str]:
        sharing = (task.spec for task in self._at_work if not self.is_alone(task))
        return Counter(paths.join(spec.folder, name) for spec in sharing for name in {*spec.results, *spec.checkpoints})
