"""Matching today's tasks with the record's, and the entries that bring the record in line with them."""

from __future__ import annotations

import functools
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from dispatcher.engine.files.holding import Holding
from dispatcher.engine.resume import hashes, matching
from dispatcher.engine.resume.decisions import Circumstances, Decider, Decision, Treatment
from dispatcher.engine.session import Session
from dispatcher.errors import ChangeError
from dispatcher.helpers import log, paths
from dispatcher.model import Input, TaskSpec
from dispatcher.record import entries
from dispatcher.record.entries import Entry, Row
from dispatcher.record.rows import Tree
from dispatcher.record.values import Ending

MOST_CLASHES = 5


@dataclass
class Reconciliation:
    decisions: list[Decision] = field(default_factory=list)  # One for each task, in order.
    entries: list[Entry] = field(default_factory=list)
    clashes: list[str] = field(default_factory=list)  # Each names a new task and an unfinished one in its way.
    forced: bool = False
    moving: bool = False  # To another machine.
    is_earlier_stage: bool = False  # It completed before, and the record has gone on to other tasks.

    @functools.cached_property
    def counts(self) -> Counter[Treatment]:
        return Counter(decision.treatment for decision in self.decisions)

    def require_answers(self, specs: Sequence[TaskSpec]) -> None:
        if not self.counts[Treatment.ASK] and not self.clashes:
            return
        asked: dict[str, list[str]] = defaultdict(list)
        for spec, decision in zip(specs, self.decisions, strict=True):
            if decision.treatment is Treatment.ASK and decision.version is None:
                asked[decision.reason].append(spec.name or spec.folder)
        if not asked and not self.clashes:
            return
        lines = [
            f"{reason} for {log.count(len(names), 'finished or running task')} ({log.some(names, 3)})"
            for reason, names in asked.items()
        ]
        lines += self.clashes[:MOST_CLASHES]
        if len(self.clashes) > MOST_CLASHES:
            lines.append(f"and {len(self.clashes) - MOST_CLASHES:,} more like these")
        lines.append(
            "Nothing was touched. If the earlier work still holds, run it again with on_change='keep'; "
            "to give it up, with on_change='rerun' (--on-change, or DISPATCHER_ON_CHANGE)"
        )
        raise ChangeError("\n".join(lines))


def reconcile(session: Session, holding: Holding, circumstances: Circumstances) -> Reconciliation:
    return _Reconciler(session, holding, circumstances).run()


class _Reconciler:
    def __init__(self, session: Session, holding: Holding, circumstances: Circumstances) -> None:
        self.request, self.state = session.request, session.state
        self.scan, self.moving = circumstances.scan, circumstances.moving
        self.specs, self.start = self.scan.specs, session.admitted
        self.admitted = dict.fromkeys(self.state.listed[: self.start])
        self.keys = self._keys_of(self.specs, self.scan.common)
        recorded = [task for task in self.state.tasks.values() if task not in self.admitted]
        self.olds = matching.match(self.specs, self.keys, recorded)
        self.decider = Decider(session, holding, circumstances, self.olds)

    def _keys_of(self, specs: Iterable[TaskSpec], common: tuple[Input, ...]) -> list[str]:
        return hashes.keys_of(specs, common, earlier=(task.key for task in self.admitted))

    def run(self) -> Reconciliation:
        decider = self.decider
        result = Reconciliation(forced=self.request.options.rerun, moving=self.moving, clashes=decider.rivals.clashes)
        result.decisions = list(map(decider.decide, self.specs, self.keys, self.olds))
        fresh = {index: each.version for index, each in enumerate(result.decisions) if each.version}
        self._check_inputs(fresh)
        if decider.incomplete:
            log.warn(f"{log.some(decider.incomplete)} was never written; DISPATCHER_RERUN=1 runs finished tasks again")
        result.entries = self._entries(fresh, result.decisions)
        result.is_earlier_stage = self._is_earlier_stage(result.decisions)
        return result

    def _entries(self, fresh: dict[int, TaskSpec], decisions: list[Decision]) -> list[Entry]:
        decider, found = self.decider, list[Entry]()
        if decider.rivals.given_up:
            found.append(entries.Dropped([task.uid for task in decider.rivals.given_up]))
        uids = [old.uid if old else "" for old in self.olds]
        if fresh:
            found += self._add(fresh, uids, decisions)
        for env, rows in decider.amended.items():
            found += [entries.TasksAmended(batch, env=env) for batch in Row.batches(rows)]
        if uids != [task.uid for task in self.state.listed[self.start :]]:
            found.append(entries.Listed(uids, self.start))
        if decider.renewed:
            found.append(entries.Renewed(decider.renewed))
        if decider.uncollected:
            found.append(entries.Uncollected(decider.uncollected))
        if decider.parts_due:
            found.append(entries.PartsDue(decider.parts_due))
        return found

    def _check_inputs(self, fresh: dict[int, TaskSpec]) -> None:
        if not self.request.allows_absent:
            goes_on = ((index, self.olds[index]) for index in self.scan.missing if index not in fresh)
            self.scan.require(index for index, old in goes_on if old and self.decider.edits.was_started_here(old))
        elif fresh or not self.decider.is_polling:
            for line in self.scan.absent(fresh if self.decider.is_polling else self.scan.missing):
                log.warn(line)

    def _is_earlier_stage(self, decisions: list[Decision]) -> bool:
        if (
            self.start
            or self.state.ending is Ending.COMPLETE
            or self.decider.parts_due
            or self.decider.amended.keys() - {None}
        ):
            return False
        is_behind = all(old and old.completed and not old.is_listed for old in self.olds)
        return is_behind and all(decision.treatment is Treatment.KEEP for decision in decisions)

    def _add(self, fresh: dict[int, TaskSpec], uids: list[str], decisions: list[Decision]) -> list[Entry]:
        """The entries for new tasks and versions, whose uids it fills in."""
        specs, keys, added = self.specs, self.keys, list[Entry]()
        latest = next(reversed(self.state.trees.values()), None)
        common = self.decider.common_changes_in(latest.id).inputs if latest else self.scan.common
        if common != self.scan.common or any(spec != specs[index] for index, spec in fresh.items()):
            keys = self._keys_of((fresh.get(index, spec) for index, spec in enumerate(specs)), common)
        if latest and hashes.content(latest.common) == hashes.content(common) and self._fit(latest, fresh):
            tree = latest.id
        else:
            tree = os.urandom(3).hex()
            added.append(entries.TreeAdded(tree, common))
        rows = []
        for index, spec in fresh.items():
            uids[index], old = f"{tree}.{keys[index]}", self.olds[index]
            rows.append(Row(uids[index], old.first_uid if old else "", keys[index], 0, spec))
        self._warn_of_inherited_checkpoints(fresh, decisions)
        edited = {uids[index] for index in fresh if decisions[index].is_edit}
        for batch in Row.batches(rows):
            added.append(entries.TasksAdded(batch, [row.uid for row in batch if row.uid in edited]))
        return added

    def _warn_of_inherited_checkpoints(self, fresh: dict[int, TaskSpec], decisions: list[Decision]) -> None:
        found = []
        for index, spec in fresh.items():
            old = self.olds[index]
            if old and old.job and old.spec.checkpoints and (decisions[index].is_edit or decisions[index].repeats):
                changed = set(hashes.content(spec.inputs)) - set(hashes.content(old.spec.inputs))
                names = (name for name, _, _ in changed if paths.covers(old.spec.checkpoints, name))
                found += [paths.join(spec.folder, name) for name in names]
        if found:
            log.warn(
                f"the input {log.some(sorted(found))} may be an earlier version's checkpoint, and is used as it is"
            )

    def _fit(self, tree: Tree, fresh: dict[int, TaskSpec]) -> bool:
        """Only a pure addition, in folders of its own, may join a tree: it must meet no other task's files."""
        there = [task for task in self.state.tasks.values() if task.tree == tree.id]
        if (
            tree.has_old_versions
            or any(self.olds[index] for index in fresh)
            or not {*self.olds, *self.admitted}.issuperset(there)
        ):
            return False
        folders = {task.spec.folder for task in there}
        return folders.isdisjoint(paths.shared_folders([*folders, *{spec.folder for spec in fresh.values()}]))
