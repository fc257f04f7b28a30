"""Finding each listed task's recorded version. A task is the same task while its folder and command are the same."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence

from dispatcher.engine.resume.overlap import Writers, written
from dispatcher.model import TaskSpec
from dispatcher.record.rows import TaskState


def match(specs: Sequence[TaskSpec], keys: Sequence[str], recorded: Sequence[TaskState]) -> list[TaskState | None]:
    """By hash; else by command, the most alike first; else an unfinished task whose command has been changed."""
    by_key = {task.key: task for task in recorded}
    olds = [by_key.pop(key, None) for key in keys]
    if None not in olds or not recorded:
        return olds
    pairs = _Pairs(specs, olds, recorded)
    pairs.by(lambda spec: (spec.folder, spec.steps, spec.outputs, spec.forward))
    pairs.by(lambda spec: (spec.folder, spec.steps, spec.outputs))
    pairs.by(lambda spec: (spec.folder, spec.steps, spec.forward))
    pairs.by(lambda spec: (spec.folder, spec.steps), among=lambda task: task.is_unfinished)
    commands = {(spec.folder, spec.steps) for spec, old in zip(specs, olds, strict=True) if old is None}
    pairs.by_outputs(
        lambda new, old: (new.folder, new.steps) == (old.folder, old.steps),
        among=lambda task: (task.spec.folder, task.spec.steps) in commands,
    )
    # A different command in the folder of a finished task is a later stage, and a task of its own. Only if the
    # same request changes the command of unfinished tasks too may it be one change to the whole unfinished run.
    if pairs.by_outputs(is_mended, among=lambda task: task.is_unfinished):
        pairs.by(lambda spec: (spec.folder, spec.outputs), among=lambda task: task.is_listed and not task.completed)
    return olds


def is_mended(new: TaskSpec, old: TaskSpec) -> bool:
    """Whether a new command stands in for an unfinished one: it has all of that one's outputs, or only some of them."""
    ours, theirs = written(new), written(old)
    return new.folder == old.folder and (ours <= theirs or ours >= theirs)


class _Pairs:
    """Fills in `olds`."""

    def __init__(self, specs: Sequence[TaskSpec], olds: list[TaskState | None], recorded: Sequence[TaskState]) -> None:
        self._specs, self._olds = specs, olds
        taken = set(olds)
        self._free = dict.fromkeys(task for task in recorded if task not in taken)

    def by(self, likeness: Callable[[TaskSpec], Hashable], among: Callable[[TaskState], bool] = bool) -> None:
        alike: dict[Hashable, deque[TaskState]] = defaultdict(deque)
        for task in filter(among, self._free):
            alike[likeness(task.spec)].append(task)
        for index in self._unpaired() if alike else ():
            if candidates := alike.get(likeness(self._specs[index])):
                self._pair(index, candidates.popleft())

    def by_outputs(self, fits: Callable[[TaskSpec, TaskSpec], bool], among: Callable[[TaskState], bool]) -> bool:
        """Among those that write in the same place. Says whether it found any."""
        unpaired, before = self._unpaired(), len(self._free)
        writers = Writers((task.spec, task) for task in self._free if unpaired and among(task))
        for index in unpaired:
            spec = self._specs[index]
            for task in writers.overlapping(spec):
                if task in self._free and fits(spec, task.spec):
                    self._pair(index, task)
                    break
        return len(self._free) < before

    def _unpaired(self) -> list[int]:
        return [index for index, old in enumerate(self._olds) if old is None]

    def _pair(self, index: int, task: TaskState) -> None:
        self._olds[index] = task
        del self._free[task]
