"""Matching today's tasks with the record's, and the entries that bring the record in line with them."""

from __future__ import annotations

import functools
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from dispatcher.engine.files.holding import Holding
from dispatcher.engine.resume import hashes
from dispatcher.engine.resume.decisions import FINISHED, Circumstances, Decider, Decision, Treatment
from dispatcher.engine.resume.identity import command_of
from dispatcher.engine.resume.turns import Turns
from dispatcher.engine.session import Session
from dispatcher.errors import ChangeError
from dispatcher.helpers import log, paths
from dispatcher.model import Input, TaskSpec
from dispatcher.record import entries
from dispatcher.record.entries import Entry, Row
from dispatcher.record.rows import TaskState, Tree
from dispatcher.record.values import Ending

MOST_NAMED = 5
ANSWERS = (
    "If the earlier work still holds, run it again with on_change='keep'; "
    "to give it up, with on_change='rerun' (--on-change, or DISPATCHER_ON_CHANGE)"
)


@dataclass
class Reconciliation:
    decisions: list[Decision] = field(default_factory=list)  # One for each task, in order.
    entries: list[Entry] = field(default_factory=list)
    clashes: list[str] = field(default_factory=list)  # Each names a new task and an unfinished one in its way.
    to_notice: list[TaskState] = field(default_factory=list)
    to_restore: list[int] = field(default_factory=list)  # The positions of the tasks whose inputs are to be put back.
    common: tuple[Input, ...] = ()  # The common inputs as they are now.
    forced: bool = False
    moving: bool = False  # To another machine.
    is_earlier_stage: bool = False  # It completed before, and the record has gone on to other tasks.

    @functools.cached_property
    def counts(self) -> Counter[Treatment]:
        return Counter(decision.treatment for decision in self.decisions)

    def require_answers(self, specs: Sequence[TaskSpec]) -> None:
        asked = (
            (spec, each) for spec, each in zip(specs, self.decisions, strict=True) if each.treatment is Treatment.ASK
        )
        lines = questions((spec, each.reason, each.advice) for spec, each in asked if each.version is None)
        lines += self.clashes[:MOST_NAMED]
        if len(self.clashes) > MOST_NAMED:
            lines.append(f"and {len(self.clashes) - MOST_NAMED:,} more like these")
        if lines:
            raise ChangeError("\n".join([*lines, f"Nothing was touched. {ANSWERS}"]))


def questions(asked: Iterable[tuple[TaskSpec, str, str]]) -> list[str]:
    """Each task comes with a reason, and perhaps advice."""
    names, advice = defaultdict(list), dict[str, None]()
    for spec, reason, words in asked:
        names[reason].append(spec)
        advice[words] = None
    lines = [f"{reason}, for {log.count(len(each), 'task')} ({_names_of(each)})" for reason, each in names.items()]
    more = [f"and {len(lines) - MOST_NAMED:,} more like these"] if len(lines) > MOST_NAMED else []
    return [*lines[:MOST_NAMED], *more, *[f"{words}." for words in advice if words][:MOST_NAMED]]


def _names_of(specs: Sequence[TaskSpec]) -> str:
    is_told_by_folder = len({spec.folder for spec in specs} - {"."}) == len(specs)
    return log.some([spec.name or (spec.folder if is_told_by_folder else command_of(spec)) for spec in specs], 3)


def reconcile(session: Session, holding: Holding, circumstances: Circumstances) -> Reconciliation:
    return _Reconciler(session, holding, circumstances).run()


class _Reconciler:
    def __init__(self, session: Session, holding: Holding, circumstances: Circumstances) -> None:
        self.session, self.request, self.state = session, session.request, session.state
        self.scan, self.moving = circumstances.scan, circumstances.moving
        self.specs, self.start = self.scan.specs, session.admitted
        self.admitted = dict.fromkeys(circumstances.vicinity.earlier)
        self.neighbourhoods = circumstances.neighbourhoods
        self.keys = hashes.keys_of(self.specs, self.scan.common, earlier=(task.key for task in self.admitted))
        self.olds, self.products, self.has_copies = circumstances.olds, circumstances.products, holding.has_copies
        self.forerunners = circumstances.forerunners
        self.upstream, self._turns_of = circumstances.upstream, functools.partial(Turns, session, circumstances)
        self._new_decider = functools.partial(Decider, session, holding, circumstances)
        self.decider = self._new_decider()

    def _decide(self) -> list[Decision]:
        decisions = [FINISHED] * len(self.specs)
        while True:
            for position in self.upstream.order:
                index = position - self.start
                decisions[index] = self.decider.decide(position, self.specs[index], self.keys[index], self.olds[index])
            to_run = (
                position for position, each in enumerate(decisions, self.start) if each.treatment is Treatment.RUN
            )
            if not self.upstream.remake_for(to_run):
                return decisions
            self.decider = self._new_decider()

    def run(self) -> Reconciliation:
        decisions, decider = self._decide(), self.decider
        result = Reconciliation(forced=self.request.options.rerun, moving=self.moving, clashes=decider.rivals.clashes)
        result.decisions, result.common = decisions, self.scan.common
        fresh = {index: each.version for index, each in enumerate(result.decisions) if each.version}
        result.to_restore = decider.to_restore
        if decider.to_restore:
            specs = (fresh.get(index, spec) for index, spec in enumerate(self.specs))
            self.keys = hashes.keys_of(specs, self.scan.common, earlier=(task.key for task in self.admitted))
        self._check_inputs(fresh)
        if decider.incomplete:
            log.warn(f"{log.some(decider.incomplete)} was never written; DISPATCHER_RERUN=1 runs finished tasks again")
        turns = self._turns_of(decisions)
        turns.require()
        result.entries, result.to_notice = self._entries(fresh, turns), decider.to_notice
        result.is_earlier_stage = self._is_earlier_stage(result.decisions)
        return result

    def _entries(self, fresh: dict[int, TaskSpec], turns: Turns) -> list[Entry]:
        decider = self.decider
        found = [*self.products.entries(), *decider.undeclared.entries()]
        if decider.rivals.given_up:
            found.append(entries.Dropped([task.uid for task in decider.rivals.given_up]))
        uids = [old.uid if old else "" for old in self.olds]
        if fresh:
            found += self._add(fresh, uids)
        for env, rows in decider.amended.items():
            found += [entries.TasksAmended(batch, env=env) for batch in Row.batches(rows)]
        selection = self.request.selection
        if uids != [task.uid for task in self.state.listed[self.start :]] or selection != self.state.selection:
            found.append(entries.Listed(uids, self.start, selection.indices if selection else ()))
        found += turns.entries(uids)
        if decider.renewed:
            found.append(entries.Renewed(decider.renewed))
        if decider.uncollected:
            found.append(entries.Uncollected(decider.uncollected))
        if decider.parts_due:
            found.append(entries.PartsDue(decider.parts_due))
        if decider.parts_kept:
            found.append(entries.PartsKept(decider.parts_kept))
        return found

    def _check_inputs(self, fresh: dict[int, TaskSpec]) -> None:
        if not self.request.allows_absent:
            # In place, a task that has started may have used an input up.
            restored = {index - self.start for index in self.decider.to_restore}
            self.scan.require(
                index
                for index in self.scan.missing
                if (index not in fresh or index in restored) and not self.has_copies
            )
        elif fresh or not self.decider.is_polling:
            for line in self.scan.absent(fresh if self.decider.is_polling else self.scan.missing):
                log.warn(line)

    def _is_earlier_stage(self, decisions: list[Decision]) -> bool:
        if (
            self.start
            or self.request.selection
            or self.request.is_open
            or self.state.ending is Ending.COMPLETE
            or self.decider.parts_due
            or self.decider.amended.keys() - {None}
            or (self.decider.to_notice and self.decider.answer)
        ):
            return False
        is_behind = all(old and old.completed and not old.is_listed for old in self.olds)
        return is_behind and all(decision.treatment is Treatment.KEEP for decision in decisions)

    def _add(self, fresh: dict[int, TaskSpec], uids: list[str]) -> list[Entry]:
        """The entries for new tasks and versions, whose uids it fills in."""
        latest, common, added = next(reversed(self.state.trees.values()), None), self.scan.common, list[Entry]()
        if latest and hashes.content(latest.common) == hashes.content(common) and self._fit(latest, fresh):
            tree = latest.id
        else:
            tree = os.urandom(3).hex()
            added.append(entries.TreeAdded(tree, common))
        rows = []
        for index in fresh:
            uids[index] = f"{tree}.{self.keys[index]}"
        for index, version in fresh.items():
            old, spec = self.olds[index], self.upstream.with_feeds(self.start + index, version, uids)
            rows.append(Row(uids[index], old.first_uid if old else "", self.keys[index], 0, spec))
        added += map(entries.TasksAdded, Row.batches(rows))
        families = {
            uids[index - self.start]: task.family
            for index, task in self.forerunners.items()
            if index - self.start in fresh
        }
        return [*added, *([entries.Succeeding(families)] if families else [])]

    def _fit(self, tree: Tree, fresh: dict[int, TaskSpec]) -> bool:
        """Only a pure addition, in folders of its own, may join a tree: it must meet no other task's files."""
        if self.request.is_open:
            staying = (old for index, old in enumerate(self.olds) if index not in fresh)
            return self.neighbourhoods.may_join(tree.id, fresh.values(), staying, self.has_copies)
        there = [task for task in self.state.tasks.values() if task.tree == tree.id]
        if (
            tree.has_old_versions
            or any(self.olds[index] for index in fresh)
            or not {*self.olds, *self.admitted}.issuperset(there)
        ):
            return False
        folders = {task.spec.folder for task in there}
        return folders.isdisjoint(paths.shared_folders([*folders, *{spec.folder for spec in fresh.values()}]))
