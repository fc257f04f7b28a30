"""Whether a task can start afresh, with nothing of its earlier attempts and versions. If that is in doubt, it asks."""

from __future__ import annotations

import json
from typing import NamedTuple

from dispatcher.engine.files.holding import Holding
from dispatcher.engine.files.unknown_work import unknown_work
from dispatcher.engine.ledger.audit import is_a_catch_all
from dispatcher.engine.request import OnChange
from dispatcher.engine.resume.edits import own_rewritings
from dispatcher.engine.resume.undeclared import Undeclared
from dispatcher.engine.session import Session
from dispatcher.helpers import log
from dispatcher.helpers.mentions import is_among, mentions_in
from dispatcher.model import Input, TaskSpec
from dispatcher.record.rows import TaskState


class Question(NamedTuple):
    reason: str
    advice: str


class Afresh:
    def __init__(self, session: Session, holding: Holding, undeclared: Undeclared) -> None:
        self._request, self._holding, self._undeclared = session.request, holding, undeclared
        self._options, self._answer = session.request.options, session.request.options.on_change

    def originals_for(self, old: TaskState, rewritten: list[str], reason: str) -> list[Input] | Question:
        """For a new version: the inputs that the old one has rewritten, as they were. `reason` is why it runs."""
        goes_on = self._request.retries_in_its_folder(old.spec) and not old.is_done and not old.spec.checkpoints
        if self._options.allow_overlaps or self._answer is OnChange.KEEP or goes_on:
            return []
        originals = [each for each in old.spec.inputs if each.path in rewritten and self._holding.originals.has(each)]
        others = [name for name in self._changed_by(old) if not old.is_done or self._is_built_on(old, name)]
        if lost := sorted({*rewritten, *others} - {each.path for each in originals}):
            return _without_a_copy(lost)
        if rewritten and old.is_done and not (self._answer or self._options.rerun or old.is_asked_again):
            advice = "With 'keep' it goes on from what it has written, and 'rerun' puts back what was there"
            return Question(f"{reason}, and it had rewritten {log.some(rewritten, 3)}", advice)
        return originals

    def question_before_a_retry(self, task: TaskState) -> Question | None:
        if not task.rewrote or task.is_done or task.has_kept_work or self._request.retries_in_its_folder(task.spec):
            return None
        restorable = {each.path for each in task.spec.inputs if self._holding.originals.has(each)}
        lost = [name for name in self._changed_by(task) if name not in restorable]
        return _without_a_copy(lost) if lost else None

    def question_about_its_folder(
        self, spec: TaskSpec, old: TaskState | None, forerunner: TaskState | None
    ) -> Question | None:
        """For a version that has not been submitted."""
        if self._answer:
            return None
        takes_all = is_a_catch_all(spec.results) or not spec.results
        if forerunner and takes_all and not self._options.rerun and not _is_an_edited_row(forerunner.spec, spec):
            advice = "With 'keep' it is a later stage, which may read those. With 'rerun' they are set aside first"
            return Question("its command is new, and would find the results of the one before", advice)
        if names := unknown_work(spec, old or forerunner, self._request, self._holding):
            advice = "With 'keep' the task goes on with what is there, and 'rerun' sets that aside first"
            return Question(f"{log.some(names, 3)} is there already, and not as a task left it", advice)
        return None

    def _changed_by(self, task: TaskState) -> list[str]:
        return own_rewritings(task, self._request, with_unclear=False) if task.rewrote else []

    def _is_built_on(self, task: TaskState, name: str) -> bool:
        """Most files that a task writes over, such as the log of a trial by hand, it does not read."""
        mentions = mentions_in(task.spec.steps)
        return is_among((*mentions.read, *mentions.appended), name) or self._undeclared.has_grown(task, name)


def _is_an_edited_row(old: TaskSpec, new: TaskSpec) -> bool:
    """Other parameters explain the other command."""
    before, now = (dict(json.loads(each.params or "{}")) for each in (old, new))
    return before != now and before.keys() == now.keys()


def _without_a_copy(names: list[str]) -> Question:
    advice = "Put it back as it was, or say 'keep' to have the task find things as they are"
    return Question(f"it has rewritten or removed {log.some(names, 3)}, and cannot start afresh", advice)
