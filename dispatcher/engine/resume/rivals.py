"""Unfinished tasks that are no longer listed, and write where a new task would. If it cannot tell, it asks."""

from __future__ import annotations

from collections.abc import Iterable

from dispatcher.engine.request import OnChange
from dispatcher.engine.resume.matching import is_mended
from dispatcher.engine.resume.overlap import Writers
from dispatcher.model import TaskSpec
from dispatcher.record.rows import TaskState
from dispatcher.record.values import Phase

LONGEST_COMMAND = 60


class Rivals:
    def __init__(self, unlisted: Iterable[TaskState], elsewhere: Iterable[TaskState], answer: OnChange | None) -> None:
        """`elsewhere` are those of the work dir's other records."""
        self._writers = Writers((task.spec, task) for task in unlisted)
        self._elsewhere = Writers((task.spec, task) for task in elsewhere if task.phase in (Phase.LIVE, Phase.FINISHED))
        self._answer = answer
        self.given_up: dict[TaskState, None] = {}
        self.clashes: list[str] = []

    def meet(self, spec: TaskSpec, old: TaskState | None) -> str:
        """Before a new task or version is added. Returns why the user must be asked, if so."""
        if self._answer is not OnChange.KEEP and (other := next(self._elsewhere.overlapping(spec), None)):
            advice = ". That one is another run's, so 'rerun' cannot give it up: use `dispatcher cancel` first"
            return self._clash(spec, other, advice)
        for rival in self._writers.overlapping(spec):
            if old and old.tree == rival.tree:
                continue  # The two were listed together, so their user knows.
            if self._answer is OnChange.RERUN or (is_mended(spec, rival.spec) and not self._has_work_at_stake(rival)):
                self.given_up[rival] = None
            elif self._answer is None:
                return self._clash(spec, rival)
        return ""

    def _clash(self, spec: TaskSpec, rival: TaskState, advice: str = "") -> str:
        words = f"would write where the unfinished {describe(rival.spec)} writes"
        self.clashes.append(f"{describe(spec)} {words}{advice}")
        return f"it {words}"

    def _has_work_at_stake(self, task: TaskState) -> bool:
        return task.phase is Phase.FINISHED or (task.phase is Phase.LIVE and not task.is_failing)


def describe(spec: TaskSpec) -> str:
    command = "; ".join(spec.steps)
    if len(command) > LONGEST_COMMAND:
        half = LONGEST_COMMAND // 2
        command = f"{command[:half]}...{command[-half:]}"
    return f"task {spec.name or spec.folder} ({command!r})"
