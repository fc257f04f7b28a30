"""What becomes of one listed task: the table under "Running it again" in docs/guarantees.md."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from dispatcher.engine.files.holding import Holding
from dispatcher.engine.request import OnChange
from dispatcher.engine.resume import hashes
from dispatcher.engine.resume.afresh import Afresh, Question
from dispatcher.engine.resume.edits import Changes, Edits
from dispatcher.engine.resume.finished import Results
from dispatcher.engine.resume.identity import Rivals, describe, has_work_at_stake
from dispatcher.engine.resume.products import Products
from dispatcher.engine.resume.scan import Scan
from dispatcher.engine.resume.undeclared import Undeclared, words_for
from dispatcher.engine.resume.upstream import Upstream
from dispatcher.engine.resume.vicinity import Neighbourhoods, Vicinity
from dispatcher.engine.rules import parts, pipeline
from dispatcher.engine.session import Session
from dispatcher.helpers import log, paths
from dispatcher.model import NO_FLOW, TaskSpec
from dispatcher.record import results
from dispatcher.record.entries import Row
from dispatcher.record.rows import Stock, TaskState
from dispatcher.record.values import Cancel, Ending, Phase
from dispatcher.resources import allocation_digest

UNCLEAR = "'rerun' has the task read it as it is now. If the task writes to it itself, name it in backward_files too"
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
    advice: str = ""  # With a question.
    replaces: bool = False  # The results of another command.
    interrupts: bool = False  # The task was in a live job.


_NO_CHANGES = Changes()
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
    index: int
    as_new: TaskSpec  # What would replace the old version.
    as_kept: TaskSpec  # How the old version would be described if it stays.
    changes: Changes
    change_is_accepted: bool = False
    is_left_alone: bool = False

    def start_anew(self, reason: str) -> Decision:
        return Decision(Treatment.RUN, reason, repeats=self.old.is_done, interrupts=self.old.phase is Phase.LIVE)

    def replace(self, reason: str) -> Decision:
        return self.start_anew(reason)._replace(version=self.as_new)

    def accept_inputs(self) -> None:
        self.as_kept, self.change_is_accepted = self.as_new, True


class Circumstances(NamedTuple):
    scan: Scan
    olds: Sequence[TaskState | None]  # The listed tasks' recorded versions.
    forerunners: Mapping[int, TaskState]  # By position. See `identity.forerunners`.
    products: Products
    failed_before: set[TaskState]  # The failures that the user has had a chance to see.
    moving: bool  # To another machine.
    stock: Stock
    upstream: Upstream
    left_out: set[TaskState]  # By `only`.
    vicinity: Vicinity
    neighbourhoods: Neighbourhoods


class Decider:
    """Besides its decisions, it gathers what has to be recorded about the versions that stay."""

    def __init__(self, session: Session, holding: Holding, circumstances: Circumstances) -> None:
        self.request, self.state, self.holding, self.before = session.request, session.state, holding, session.before
        self.scan, olds, self._forerunners, products, self.failed_before, self.moving, self.stock = circumstances[:7]
        self.upstream = circumstances.upstream
        self.answer, ledger = self.request.options.on_change, holding.books.ledger
        ours, self._places = set(olds), session.places
        self.unlisted = [task for task in circumstances.vicinity.recorded if task not in ours]
        unfinished = [task for task in self.unlisted if task.is_unfinished]
        elsewhere = [task for each in ledger.neighbours for task in each.tasks.values() if task.is_unfinished]
        self._is_resuming = not {old.phase for old in olds if old}.isdisjoint(_UNDER_WAY)
        self._busy_since = _busy_since(unfinished + elsewhere)
        self.edits = Edits(session, holding, products, self.scan.common)
        self.undeclared = Undeclared(session, holding, products)
        self.afresh = Afresh(session, holding, self.undeclared)
        self.results = Results(session, holding, products)
        rivals = (task for task in unfinished if task not in circumstances.left_out)
        self.rivals = Rivals(rivals, elsewhere, self.request.options)
        settings = self.before.settings
        self.resources_changed = settings is None or self.request.resources.serialize() != settings.resources
        self.is_polling = self.request.options.exit_on_submit and (
            self.before.ending is Ending.LEFT or (settings is not None and settings.polling)
        )
        self.amended: dict[str | None, list[Row]] = defaultdict(list)
        self.renewed: list[str] = []
        self.uncollected: list[str] = []
        self.parts_due: list[str] = []
        self.parts_kept: list[str] = []
        self.to_notice: list[TaskState] = []  # As things are now.
        self.to_restore: list[int] = []
        self.incomplete: list[str] = []  # The absent outputs of tasks that count as finished.

    def decide(self, index: int, spec: TaskSpec, key: str, old: TaskState | None) -> Decision:
        forerunner = self._forerunners.get(index)
        decision = self._decide_again(index, spec, key, old) if old else self._decide_new(spec, forerunner)
        is_unsubmitted = decision.treatment is Treatment.RUN and (decision.version or not (old and old.job))
        if is_unsubmitted and (question := self.afresh.question_about_its_folder(spec, old, forerunner)):
            decision = _asking(question)
        if old and old.cancel and decision.version:  # Its new version is cancelled too.
            decision = decision._replace(treatment=Treatment.FAILED, reason=_CANCELLED[old.cancel].reason)
        if decision.version and (reason := self.rivals.meet(spec, old)):
            decision = decision._replace(treatment=Treatment.ASK, reason=reason)
        if decision.version:
            self.upstream.note_new_version(index, decision.reason)
        elif decision is FINISHED and old and old.kept and old in self.upstream.gone:
            return Decision(Treatment.KEEP, f"{self.upstream.words_for_gone(old)}, and no task needs it")
        return decision

    def is_of_a_completed_run(self, task: TaskState) -> bool:
        """Completing a few tasks does not complete the run around them, nor a stage the script that goes on."""
        if not task.completed or self._is_resuming:
            return False
        return task.job is None or self._busy_since.get(task.spec.folder, 0) < task.job_created

    def _decide_new(self, spec: TaskSpec, forerunner: TaskState | None) -> Decision:
        earlier = self._results_of_unlisted_tasks
        if names := [name for name in spec.outputs if forerunner or (spec.folder, name) in earlier]:
            return Decision(
                Treatment.RUN, f"a new command, which will replace {log.some(names, 3)}", spec, replaces=True
            )
        return Decision(Treatment.RUN, "new", spec)

    @functools.cached_property
    def _results_of_unlisted_tasks(self) -> set[tuple[str, str]]:
        done = (task.spec for task in self.unlisted if task.phase is Phase.COLLECTED)
        return {(spec.folder, name) for spec in done for name in spec.outputs if _is_one_result(name, spec)}

    def _decide_again(self, index: int, spec: TaskSpec, key: str, old: TaskState) -> Decision:
        """The first rule that speaks, decides."""
        case = self._case(index, spec, key, old)
        decision = (
            self._if_inputs_changed(case)
            or self._if_forced(case)
            or self._if_upstream_changed(case)
            or self._if_description_changed(case)
            or self._if_result_is_gone(case)
            or self._if_part_is_gone(case)
            or self._if_noticed_changed(case)
            or self._if_failure_is_left_alone(case)
            or self._if_it_cannot_start_afresh(case)
            or self._keep_old_version(case)
        )
        return self._with_originals(case, decision) if decision.version else decision

    def _case(self, index: int, spec: TaskSpec, key: str, old: TaskState) -> _Case:
        phase = Phase.PENDING if self.moving and old.phase in _UNDER_WAY else old.phase
        # The old stamps of a task that has yet to be audited show an edit that has been undone.
        as_kept = spec._replace(inputs=old.spec.inputs) if key != old.key or old.is_unaudited else spec
        has_flow = spec.flow != NO_FLOW or old.spec.flow != NO_FLOW
        if has_flow and (old.is_unaudited or hashes.content(spec.flow.inputs) != hashes.content(old.spec.flow.inputs)):
            as_kept = as_kept._replace(flow=spec.flow._replace(inputs=old.spec.flow.inputs))
        is_the_scripts_business = self.request.lacks_its_script and old.is_done  # It may have written others since.
        is_written_under_it = self.request.is_open and old.is_unaudited and spec.inputs != old.spec.inputs
        may_differ = old.doubts or ((key != old.key or has_flow or is_written_under_it) and not is_the_scripts_business)
        changes = self.edits.of(old, spec) if may_differ else _NO_CHANGES
        return _Case(old, key, phase, index, spec, as_kept, changes)

    def _if_inputs_changed(self, case: _Case) -> Decision | None:
        changes, old = case.changes, case.old
        was_asked_about = self.before.has_asked and old.is_done and (old.doubts or not self.request.is_open)
        if changes.edited and not (self.answer is OnChange.KEEP and was_asked_about):
            return case.replace(f"{log.some(changes.edited, 3)} changed")
        if changes.unclear and self.answer is not OnChange.KEEP:
            reason = f"{log.some(changes.unclear, 3)} changed while it ran"
            return case.replace(reason) if self.answer else Decision(Treatment.ASK, reason, advice=UNCLEAR)
        if changes.edited or changes.unclear:
            case.accept_inputs()
        elif self.request.options.allow_overlaps and case.key != old.key and self.is_of_a_completed_run(old):
            rewritten = [each.path for each in case.as_new.inputs if each.path in changes.rewritten]
            rewritten += self.edits.in_tree(old.tree).rewritten
            if rewritten:
                return case.replace(f"{log.some(rewritten, 3)} changed")  # Such programs may go round in this way.
        if case.key != old.key and case.phase is not Phase.COLLECTED and self._cannot_be_sent(old, case.as_new):
            return case.replace("the run has rewritten its inputs")
        return None

    def _if_forced(self, case: _Case) -> Decision | None:
        if case.old.is_asked_again:
            return case.replace("it was asked for again")
        # A `rerun` that was interrupted goes on, instead of throwing its own work away.
        is_forced = self.request.options.rerun and not self.before.forced and case.index not in self.request.only_needed
        return case.replace("rerun was asked for") if is_forced else None

    def _if_upstream_changed(self, case: _Case) -> Decision | None:
        """Also if it is a producer that has to give another result, which no version does."""
        old, spec = case.old, case.as_new
        reason = self.upstream.why_remake(case.index)
        if spec.flow.feeds or old.spec.flow.feeds or self.upstream.producers_of(case.index):
            reason = reason or self.upstream.change_for(case.index, old, spec)
        if not reason and old.first_uid in self.state.consumers and not old.cancel:
            is_due = case.phase is not Phase.FAILED or (old in self.failed_before and not self.is_polling)
            is_left_behind = old.is_done and case.phase is Phase.PENDING
            is_due = is_due and not (case.phase is Phase.FAILED and self.request.options.skip_failed)
            if is_due and (is_left_behind or pipeline.has_lost_its_result(self.state, old)):
                reason = "its result does not count any more"
        if not reason and spec.outputs == old.spec.outputs and spec.flow.remote_outputs != old.spec.flow.remote_outputs:
            is_all_here = case.phase is Phase.COLLECTED and old.kept is None
            reason = "" if is_all_here or not self.holding.has_copies else "other outputs are to stay on the machine"
        return case.replace(reason) if reason else None

    def _if_description_changed(self, case: _Case) -> Decision | None:
        """The command, the outputs or the environment. If work is at stake, only the user can say what that means."""
        old, spec, changed = case.old, case.as_kept, []
        is_at_stake = has_work_at_stake(old, case.phase)
        if spec.steps != old.spec.steps:
            changed.append("the command")
        if spec.results != old.spec.results:
            changed.append("the outputs")
        env_counts = is_at_stake or old.may_have_kept_work or (self.answer is OnChange.RERUN and old.attempts)
        if env_counts and not self._places.accepts_env(old, spec.needs.profile):
            is_at_stake = is_at_stake or (old.has_kept_work and not changed)
            changed.append("the environment")
        if not changed:
            return None
        reason = f"{' and '.join(changed)} changed"
        if self.answer is OnChange.KEEP and (is_at_stake or _can_go_on(old, spec)):
            case.change_is_accepted = True
            return None
        if self.answer or not is_at_stake or old.completed:
            return case.replace(reason)
        if spec.steps != old.spec.steps:
            self.rivals.clashes.append(f"{describe(spec)} would take the place of {describe(old.spec)}")
        return Decision(Treatment.ASK, reason)

    def _if_noticed_changed(self, case: _Case) -> Decision | None:
        old = case.old
        if old.noticed is None:  # Nothing was noticed when it ran.
            self.to_notice += [old] if old.job or old.is_done else []
        elif old.noticed and (old.may_have_kept_work or has_work_at_stake(old, case.phase)):
            changed = self.undeclared.changed(old, case.as_kept, case.index)
            if changed and self.answer is OnChange.KEEP:
                self.to_notice.append(old)
            elif changed:
                reason, advice = words_for(changed, old.spec)
                asks = not self.answer and (old.has_kept_work or has_work_at_stake(old, case.phase))
                return Decision(Treatment.ASK, reason, advice=advice) if asks else case.replace(reason)
        return None

    def _if_failure_is_left_alone(self, case: _Case) -> Decision | None:
        old = case.old
        if case.phase is not Phase.FAILED or not self.request.options.skip_failed or results.is_cancelled(old):
            return None
        is_in_another_setting = old.job and not (
            self._places.accepts_env(old, case.as_kept.needs.profile) and self._has_the_same_allocation(old)
        )
        if is_in_another_setting or self.moving or self.undeclared.changed(old, case.as_kept, case.index):
            return None
        case.is_left_alone = True
        return self._keep_old_version(case)

    def _has_the_same_allocation(self, task: TaskState) -> bool:
        offered = (each.request.all_resources.get(task.spec.needs.profile) for each in self._places)
        return any(each and allocation_digest(each.serialize()) == task.raised.allocation for each in offered)

    def _if_it_cannot_start_afresh(self, case: _Case) -> Decision | None:
        if case.phase is Phase.LIVE or not (question := self.afresh.question_before_a_retry(case.old)):
            return None
        return case.replace("it goes on") if self.answer is OnChange.KEEP else _asking(question)

    def _with_originals(self, case: _Case, decision: Decision) -> Decision:
        originals = self.afresh.originals_for(case.old, case.changes.rewritten, decision.reason)
        if isinstance(originals, Question):
            return _asking(originals)
        if not originals:
            return decision
        self.to_restore.append(case.index)
        inputs = {each.path: each for each in (*case.as_new.inputs, *originals)}
        return decision._replace(version=case.as_new._replace(inputs=tuple(inputs[name] for name in sorted(inputs))))

    def _if_result_is_gone(self, case: _Case) -> Decision | None:
        old = case.old
        if case.phase is not Phase.COLLECTED:
            return None
        if not (old.spec.results or case.as_kept.once) and self.is_of_a_completed_run(old):
            return case.replace("it declares no outputs")
        if unwritten := self._never_written(old):
            if not self.request.allows_absent_outputs or not old.files:  # With no file, nothing shows that it ran.
                return case.replace(f"it never wrote {log.some(unwritten)}")
            self.incomplete += [paths.join(old.spec.folder, name) for name in unwritten]
        if reason := self.results.fault_in_own_files(old):
            was_written_through_a_link = not dict(old.rewrote).keys().isdisjoint(self.results.put_back(old))
            if was_written_through_a_link or not self._can_be_fetched(old):
                return case.replace(reason)
            self.uncollected.append(old.uid)
            case.phase = Phase.FINISHED
        elif case.as_kept.results != old.spec.results:  # The user has said to keep it.
            self._see_to_added_outputs(case)
        return None

    def _never_written(self, task: TaskState) -> list[str]:
        """The outputs that a task of a completed run was let off, and that are still not there."""
        job = self.state.job_of(task)
        if not (job and job.outputs_optional and self.is_of_a_completed_run(task)):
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
        if (
            self.answer
            and (doubtful := self._writers.added_to_twice(old))
            and not self.request.retries_in_its_folder(old.spec)
        ):
            if self.answer is OnChange.RERUN:
                return case.replace(f"an earlier attempt may have added to {log.some(doubtful, 3)}")
            self.parts_kept.append(old.uid)
        if reason := self.results.fault_in_part(old):
            if not self._can_be_fetched(old):
                return case.replace(reason)
            self.parts_due.append(old.uid)
        return None

    @functools.cached_property
    def _writers(self) -> parts.Writers:
        return parts.Writers(self.state)

    def _can_be_fetched(self, task: TaskState) -> bool:
        is_still_there = self.holding.has_copies and self.state.ran_in_this_run(task) and not self.moving
        return is_still_there and not self.is_of_a_completed_run(task)

    def _keep_old_version(self, case: _Case) -> Decision:
        old, spec = case.old, case.as_kept
        if case.change_is_accepted:
            self.amended[self._env_of(spec)].append(Row.of(old)._replace(key=case.key, spec=spec))
        elif spec != old.spec:
            self.amended[None].append(Row.of(old)._replace(spec=spec))
        if self.moving and case.phase is Phase.PENDING and old.phase in _UNDER_WAY:
            return case.start_anew("the machine has changed, and it is left behind on the old one")
        needs_differ = spec.needs.of_its_job != old.spec.needs.of_its_job
        if case.is_left_alone and not needs_differ and not case.change_is_accepted:
            return Decision(Treatment.FAILED, "it failed, and has not changed")
        mended = self.resources_changed or self.moving or needs_differ or case.change_is_accepted
        return self._renew(old, case.phase, mended) or _AS_IT_STANDS[case.phase]

    def _env_of(self, spec: TaskSpec) -> str:
        there = next(each.request for each in self._places if spec.needs.profile in each.request.envs)
        return self._places.env_at(there, spec.needs.profile)

    def _cannot_be_sent(self, task: TaskState, now: TaskSpec) -> bool:
        """Whether files that it was hashed with must go out again, and results have taken their place."""
        stock = self.state.stock_at(self.state.site_of(task)) if task.job else self.stock
        is_there = task.id in stock.tasks and not self.moving and task.tree not in stock.lacks
        if not self.holding.has_copies or is_there:
            return False
        unit = dict(task.checkpoint.home)
        then = hashes.content(
            each for each in (*task.spec.inputs, *self.state.trees[task.tree].common) if each.path not in unit
        )
        return not set(then) <= set(hashes.content((*now.inputs, *self.scan.common)))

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


def _asking(question: Question) -> Decision:
    return Decision(Treatment.ASK, question.reason, advice=question.advice)


def _is_one_result(name: str, spec: TaskSpec) -> bool:
    return name != "." and not paths.is_glob(name) and name not in spec.logs


def _busy_since(tasks: list[TaskState]) -> dict[str, float]:
    return {task.spec.folder: task.job_created for task in tasks if task.job and task.phase in _UNDER_WAY}


def _can_go_on(old: TaskState, spec: TaskSpec) -> bool:
    """Whether an unfinished task has a checkpoint, or had finished steps and only what comes after them is mended."""
    done = old.failure.step if old.failure else 0
    return old.has_checkpoint or (0 < done < len(spec.steps) and spec.steps[:done] == old.spec.steps[:done])
