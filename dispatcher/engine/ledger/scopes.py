"""Which part of its folder is a task's alone. What is written there while it runs is its own work."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from dispatcher.engine.rules.overlap import Writers
from dispatcher.engine.session import Session, until_next_admission
from dispatcher.helpers import paths
from dispatcher.helpers.mentions import mentions_in, plain_names
from dispatcher.helpers.shared_disk import is_folder, is_link
from dispatcher.model import TaskSpec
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
        """Patterns. In a folder that tasks share, its inputs, and what it says that it writes and no neighbour does."""
        if self.is_alone(task):
            return (*WHOLE_FOLDER, *self._behind_links(task.spec, task.spec.writes))
        spec = task.spec
        own = [
            each for each in (*spec.results, *spec.checkpoints) if each not in spec.logs and self._is_own(task, each)
        ]
        own += [name for name in written_by(spec) if name not in own and self._is_own(task, name)]
        own = list(dict.fromkeys([*own, *self._behind_links(spec, own)]))
        return (*own, *(each.path for each in spec.inputs if not each.path.endswith("/")))

    def _behind_links(self, spec: TaskSpec, patterns: Iterable[str]) -> list[str]:
        """A listing follows no link by itself, and in place a task writes through them."""
        if not self._session.request.machine.context.in_place:
            return []
        folder, found = f"{self._session.request.work_dir}/{spec.folder}", list[str]()
        for pattern in sorted(set(patterns) - set(spec.logs)):
            fixed = paths.fixed_part(pattern)
            links = [each for each in (fixed, *paths.above(fixed)) if each != "." and is_link(f"{folder}/{each}")]
            if links and is_folder(f"{folder}/{links[0]}") and not paths.covers(found, pattern):
                found.append(f"{pattern}/*" if links[0] == pattern else pattern)
        return found

    def _is_own(self, task: TaskState, pattern: str) -> bool:
        path = paths.join(task.spec.folder, pattern)
        if pattern != "." and not paths.is_glob(pattern):
            return self._names[path] <= 1
        return pattern != "." and all(other is task for other in self._writers.at(path))

    @until_next_admission
    def _at_work(self) -> list[TaskState]:
        """Except in place, a task in a tree that no listed one is in has other folders than theirs."""
        state, in_place = self._session.state, self._session.request.machine.context.in_place
        trees = {task.tree for task in state.listed}
        near = (task for task in state.tasks.values() if in_place or task.tree in trees)
        return [*(task for task in near if task.is_listed or (task.job and not task.completed)), *self._strangers]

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
            for name in {*spec.results, *spec.checkpoints, *written_by(spec)}
        )


def written_by(spec: TaskSpec) -> list[str]:
    """The plain names in its folder that its command writes to."""
    return [name for name in plain_names(mentions_in(spec.steps).written) if name not in spec.logs]
