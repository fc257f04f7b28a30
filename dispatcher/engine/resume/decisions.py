"""What becomes of one listed task: the table under "Running it again" in docs/guarantees.md."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from dispatcher.engine.files.holding import Holding
from dispatcher.engine.request import OnChange
from dispatcher.engine.resume import hashes
from dispatcher.engine.resume.edits import Changes, Edits
from dispatcher.engine.resume.intact import Results
from dispatcher.engine.resume.rivals import Rivals, describe
from dispatcher.engine.resume.scan import Scan
from dispatcher.engine.rules import parts
from dispatcher.engine.session import Session
from dispatcher.helpers import log, paths
from dispatcher.model import Input, TaskSpec
from dispatcher.record import results
from dispatcher.record.entries import Row
from dispatcher.record.record import Record
from dispatcher.record.rows import Stock, TaskState
from dispatcher.record.values import Cancel, Ending, Phase

_UNDER_WAY = (Phase.LIVE, Phase.FINISHED)


class Treatment(str, Enum):
    RUN = "run"
    KEEP = "keep"
    ADOPT = "adopt"
    COLLECT = "collect"
    FAILED = "failed"
    ASK = "ask"  # For `on_change`.


class Decision(NamedTuple):
    treatment: Treatment
    reason: str
    version: TaskSpec | None = None  # The one to add, for a new task or one that is replaced.
    repeats: bool = False  # The task had finished.
    is_edit: bool = False  # The same command, with changed inputs.
    replaces: bool = False  # The results of another command.


FINISHED = Decision(Treatment.KEEP, "finished")
_AS_IT_STANDS = {
    Phase.COLLECTED: FINISHED,
    Phase.FINISHED: Decision(Treatment.COLLECT, "finished, and not home yet"),
    Phase.LIVE: Decision(Treatment.ADOPT, "its job is alive"),
    Phase.PENDING: Decision(Treatment.RUN, "not finished"),
    Phase.FAILED: Decision(Treatment.FAILED, "out of retries"),
}
_CANCELLED = {
    Cancel.UNTIL_RETRY: Decision(Treatment.FAILED, "cancelled until `dispatcher retry`"),
    Cancel.THIS_RUN: Decision(Treatment.FAILED, "cancelled until this run has ended"),
}


@dataclass(slots=True)
class _Case:
    """A listed task beside its recorded version."""

    old: TaskState
    key: str
    phase: Phase  # The old version's, as it will be on this machine.
    as_new: TaskSpec  # What would replace the old version.
    as_kept: TaskSpec  # How the old version would be described if it stays.
    edited: Sequence[str] = ()
    doubtful: Sequence[str] = ()
    change_is_accepted: bool = False

    def replace(self, reason: str) -> Decision:
        return Decision(Treatment.RUN, reason, self.as_new, self.old.is_done)


class Circumstances(NamedTuple):
    scan: Scan
    neighbours: Sequence[Record]  # The work dir's other records.
    failed_before: set[TaskState]  # The failures that the user has had a chance to see.
    moving: bool  # To another machine.
    stock: Stock


class Decider:
    """Besides its decisions, it gathers what has to be recorded about the versions that stay."""

    def __init__(
        self, session: Session, holding: Holding, circumstances: Circumstances, olds: Sequence[TaskState | None]
    ) -> None:
        self.request, self.state, self.holding = session.request, session.state, holding
        self.scan, neighbours, self.failed_before, self.moving, _ = circumstances
        self.before, self.stock = session.before, circumstances.stock
        ours = {*olds, *self.state.listed[: session.admitted]}
        self.unlisted = [task for task in self.state.tasks.values() if task not in ours]
        unfinished = [task for task in self.unlisted if task.is_unfinished]
        elsewhere = [task for each in neighbours for task in each.state.tasks.values() if task.is_unfinished]
        resuming = not {old.phase for old in olds if old}.isdisjoint(_UNDER_WAY)
        self.edits = Edits(session, holding, resuming, _busy_since(unfinished + elsewhere))
        self.results = Results(session, neighbours, ours, holding.has_copies)
        self.rivals = Rivals(unfinished, elsewhere, self.request.options.on_change)
        settings = self.before.settings
        self.resources_changed = settings is None or self.request.resources.serialize() != settings.resources
        self.is_polling = self.request.options.exit_on_submit and (
            self.before.ending is Ending.LEFT or (settings is not None and settings.polling)
        )
        self.common_changes: dict[str, Changes] = {}
        self.amended: dict[str | None, list[Row]] = defaultdict(list)
        self.renewed: list[str] = []
        self.uncollected: list[str] = []
        self.parts_due: list[str] = []
        self.incomplete: list[str] = []  # The absent outputs of tasks that count as finished.

    def decide(self, spec: TaskSpec, key: str, old: TaskState | None) -> Decision:
        decision = self._decide_again(spec, key, old) if old else self._decide_new(spec)
        if old and old.cancel and decision.version:  # Its new version is cancelled too.
            decision = decision._replace(treatment=Treatment.FAILED, reason=_CANCELLED[old.cancel].reason)
        if decision.version and (reason := self.rivals.meet(spec, old)):
            decision = decision._replace(treatment=Treatment.ASK, reason=reason)
        return decision

    def _decide_new(self, spec: TaskSpec) -> Decision:
        earlier = self._results_of_unlisted_tasks
        if earlier and (names := [name for name in spec.outputs if (spec.folder, name) in earlier]):
            return Decision(
                Treatment.RUN, f"a new command, which will replace {log.some(names, 3)}", spec, replaces=True
            )
        return Decision(Treatment.RUN, "new", spec)

    @functools.cached_property
    def _results_of_unlisted_tasks(self) -> set[tuple[str, str]]:
        done = (task.spec for task in self.unlisted if task.phase is Phase.COLLECTED)
        return {(spec.folder, name) for spec in done for name in spec.outputs if _is_one_result(name, spec)}

    def _decide_again(self, spec: TaskSpec, key: str, old: TaskState) -> Decision:
        """The first rule that speaks, decides."""
        case = self._case(spec, key, old)
        return (
            self._if_inputs_changed(case)
            or self._if_forced(case)
            or self._if_description_changed(case)
            or self._if_result_is_gone(case)
            or self._if_part_is_gone(case)
            or self._keep_old_version(case)
        )

    def _case(self, spec: TaskSpec, key: str, old: TaskState) -> _Case:
        is_left_behind = self.moving and old.phase in _UNDER_WAY
        case = _Case(old, key, Phase.PENDING if is_left_behind else old.phase, as_new=spec, as_kept=spec)
        if key != old.key:
            changes = self.edits.changes(spec.folder, spec.forward, spec.inputs, old.spec.inputs, old)
            case.edited, case.doubtful = changes.edited + self.common_changes_in(old.tree).edited, changes.doubtful
            case.as_new = spec._replace(inputs=changes.inputs)
            case.as_kept = case.as_new if changes.doubtful else spec._replace(inputs=old.spec.inputs)
        elif old.phase in _UNDER_WAY and self.edits.was_started_here(old):
            case.as_kept = spec._replace(inputs=old.spec.inputs)  # Their stamps show an edit that has been undone.
        return case

    def _if_inputs_changed(self, case: _Case) -> Decision | None:
        if case.key == case.old.key:
            return None
        if case.edited:
            is_edit = case.as_new.steps == case.old.spec.steps
            return case.replace(f"{log.some(list(case.edited), 3)} changed")._replace(is_edit=is_edit)
        if case.phase is not Phase.COLLECTED and self._cannot_be_sent(case.old, case.as_new.inputs):
            return case.replace("the run has rewritten its inputs")
        return None

    def _if_forced(self, case: _Case) -> Decision | None:
        # A `rerun` that was interrupted goes on, instead of throwing its own work away.
        return case.replace("rerun was asked for") if self.request.options.rerun and not self.before.forced else None

    def _if_description_changed(self, case: _Case) -> Decision | None:
        """The command, the outputs or the environment. If work is at stake, only the user can say what that means."""
        old, answer = case.old, self.request.options.on_change
        is_running = case.phase is Phase.LIVE and not old.is_failing
        is_part_way = case.phase in (Phase.PENDING, Phase.LIVE) and old.has_checkpoint
        at_stake = is_running or is_part_way or case.phase in (Phase.COLLECTED, Phase.FINISHED)
        # A task that failed is usually being mended, so its finished steps count unless the user says otherwise.
        env_counts = at_stake or (answer is OnChange.RERUN and old.attempts > 0)
        changed = [f"{name} (as it ran)" for name in case.doubtful[:3]]
        if case.as_kept.steps != old.spec.steps:
            changed.append("the command")
        if case.as_kept.results != old.spec.results:
            changed.append("the outputs")
        if env_counts and old.env != self._env_of(case.as_kept):
            changed.append("the environment")
        if not changed:
            return None
        reason = f"{' and '.join(changed)} changed"
        # Only when asked: in its old folder, what the broken step left could pass for an output.
        has_kept_something = old.has_checkpoint or _keeps_its_steps(old, case.as_kept)
        can_go_on = case.phase in (Phase.FAILED, Phase.PENDING) and has_kept_something
        if answer is OnChange.KEEP and (at_stake or can_go_on):
            case.change_is_accepted = True
            return None
        if answer or not at_stake or self.edits.is_of_a_completed_run(old):
            return case.replace(reason)
        if case.as_kept.steps != old.spec.steps:
            self.rivals.clashes.append(f"{describe(case.as_kept)} would take the place of {describe(old.spec)}")
        return Decision(Treatment.ASK, reason)

    def _if_result_is_gone(self, case: _Case) -> Decision | None:
        old = case.old
        if case.phase is not Phase.COLLECTED:
            return None
        if not old.spec.results and self.edits.is_of_a_completed_run(old):
            return case.replace("it declares no outputs")
        if unwritten := self._never_written(old):
            if not self.request.allows_absent_outputs or not old.files:  # With no file, nothing shows that it ran.
                return case.replace(f"it never wrote {log.some(unwritten)}")
            self.incomplete += [paths.join(old.spec.folder, name) for name in unwritten]
        can_be_fetched = self._can_be_fetched(old)
        if reason := self.results.fault_in_own_files(old):
            if not can_be_fetched:
                return case.replace(reason)
            self.uncollected.append(old.uid)
            case.phase = Phase.FINISHED
        elif case.as_kept.results != old.spec.results:  # The user has said to keep it.
            self._see_to_added_outputs(case)
        return None

    def _never_written(self, task: TaskState) -> list[str]:
        """The outputs that a task of a completed run was let off, and that are still not there."""
        job = self.state.job_of(task)
        if not (job and job.outputs_optional and self.edits.is_of_a_completed_run(task)):
            return []
        came = dict(task.files)
        lacking = [each for each in task.spec.outputs if not paths.select(each, came)]
        return paths.absent(f"{self.request.work_dir}/{task.spec.folder}", lacking)

    def _see_to_added_outputs(self, case: _Case) -> None:
        old, folder = case.old, f"{self.request.work_dir}/{case.old.spec.folder}"
        added = [each for each in case.as_kept.results if each not in old.spec.results]
        if added and self.holding.has_copies and self.state.ran_in_this_run(old) and not self.moving:
            self.uncollected.append(old.uid)
            case.phase = Phase.FINISHED
        elif absent := paths.absent(folder, added):
            log.warn(f"{old.spec.folder}: the task is kept, but {log.some(absent)} did not come home when it ran")

    def _if_part_is_gone(self, case: _Case) -> Decision | None:
        """Of the common outputs."""
        old = case.old
        if old.part is None or not self.request.backward_common or case.phase not in (Phase.COLLECTED, Phase.FINISHED):
            return None
        is_still_there = self.state.ran_in_this_run(old) and not self.moving
        if self.holding.has_copies and parts.never_came_home(old, is_still_there):
            return case.replace("their part of the common outputs never came home")
        if reason := self.results.fault_in_part(old):
            if not self._can_be_fetched(old):
                return case.replace(reason)
            self.parts_due.append(old.uid)
        return None

    def _can_be_fetched(self, task: TaskState) -> bool:
        is_still_there = self.holding.has_copies and self.state.ran_in_this_run(task) and not self.moving
        return is_still_there and not self.edits.is_of_a_completed_run(task)

    def _keep_old_version(self, case: _Case) -> Decision:
        old, spec = case.old, case.as_kept
        if case.change_is_accepted:
            self.amended[self._env_of(spec)].append(Row.of(old)._replace(key=case.key, spec=spec))
        elif spec != old.spec:
            self.amended[None].append(Row.of(old)._replace(spec=spec))
        if self.moving and case.phase is Phase.PENDING and old.phase in _UNDER_WAY:
            return Decision(
                Treatment.RUN, "the machine has changed, and it is left behind on the old one", repeats=old.is_done
            )
        needs_differ = spec.needs.of_its_job != old.spec.needs.of_its_job
        mended = self.resources_changed or needs_differ or case.change_is_accepted
        return self._renew(old, case.phase, mended) or _AS_IT_STANDS[case.phase]

    def _env_of(self, spec: TaskSpec) -> str:
        return self.request.envs[spec.needs.profile]

    def common_changes_in(self, tree: str) -> Changes:
        if tree not in self.common_changes:
            listed, before = self.request.forward_common, self.state.trees[tree].common
            self.common_changes[tree] = self.edits.changes(".", listed, self.scan.common, before, None)
        return self.common_changes[tree]

    def _cannot_be_sent(self, task: TaskState, inputs: tuple[Input, ...]) -> bool:
        """Whether files that it was hashed with must go out again, and results have taken their place."""
        if not self.holding.has_copies or (
            task.id in self.stock.tasks and not self.moving and task.tree not in self.stock.lacks
        ):
            return False
        now = (*inputs, *self.common_changes_in(task.tree).inputs)
        then = (*task.spec.inputs, *self.state.trees[task.tree].common)
        return hashes.content(now) != hashes.content(then)

    def _renew(self, task: TaskState, phase: Phase, mended: bool) -> Decision | None:
        """A failed task gets its retries back once its failure has been shown, or something was mended."""
        if task.cancel and phase in (Phase.FAILED, Phase.PENDING, Phase.ABANDONED):
            return _CANCELLED[task.cancel]
        if phase is Phase.FAILED:
            cancelled = results.is_cancelled(task)
            was_shown = (cancelled or task in self.failed_before) and not self.is_polling
            if mended or was_shown or (cancelled and self.before.ending is Ending.CANCELLED):
                self.renewed.append(task.uid)
                return Decision(Treatment.RUN, "it was cancelled" if cancelled else "it failed")
        was_cut_short = phase is Phase.PENDING and task.retries_spent and self.before.ending is Ending.FAILED
        if phase is Phase.ABANDONED or (was_cut_short and (mended or not self.is_polling)):
            self.renewed.append(task.uid)
            return _AS_IT_STANDS[Phase.PENDING]
        return None


def _is_one_result(name: str, spec: TaskSpec) -> bool:
    return name != "." and not paths.is_glob(name) and name not in spec.logs


def _busy_since(tasks: list[TaskState]) -> dict[str, float]:
    return {task.spec.folder: task.job_created for task in tasks if task.job and task.phase in _UNDER_WAY}


def _keeps_its_steps(old: TaskState, spec: TaskSpec) -> bool:
    """Whether a failed task had finished steps, and only what comes after them has been mended."""
    done = old.failure.step if old.failure else 0
    return 0 < done < len(spec.steps) and spec.steps[:done] == old.spec.steps[:done]
