"""Bringing a record back in step with the world: copies, other machines, lost lines, other records."""

from __future__ import annotations

import itertools
import json
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from dispatcher.engine.resume import intents
from dispatcher.engine.resume.choose_record import Kin
from dispatcher.engine.rules import parts
from dispatcher.engine.session import Session
from dispatcher.engine.target import Target, run_prefixes
from dispatcher.errors import RecordError
from dispatcher.helpers import log
from dispatcher.model import Presence, Run
from dispatcher.record import entries, outline
from dispatcher.record.entries import Row
from dispatcher.record.record import Record, paths_in
from dispatcher.record.rows import Part, TaskState
from dispatcher.record.state import State
from dispatcher.record.values import Home, Phase
from dispatcher.script import layout

FORGOTTEN_JOBS_PATIENCE = 90


def check_home(record: Record) -> None:
    """A moved work dir goes on with its run. A copy keeps the results and leaves the jobs to its original."""
    state, home = record.state, Home.of(record.work_dir)
    if state.home == home or not state.home.identity:
        return
    # A move to another disk makes a new folder, as a copy does, and then the original is no more.
    if state.home.host == home.host:
        originals = [path for path in paths_in(Path(state.home.path)) if path.name == record.path.name]
        is_copy = any(not path.samefile(record.path) for path in originals)
    else:
        is_copy = not state.home.is_same(home)
    for site in list(state.open_runs) if is_copy else ():
        _leave_run_to(record, site, f"{state.home.host}:{state.home.path}")
    record.add(entries.Moved(home))


def check_owner(record: Record, target: Target) -> None:
    """A copy whose original has been moved takes itself for the original. The run's manifest says who was first."""
    state, wait_out = record.state, target.if_it_answers
    files = wait_out(lambda: target.context.read(target.run, {layout.MANIFEST: 0})) or {}
    try:
        manifest = json.loads(files[layout.MANIFEST])
        owner = Home(manifest["host"], manifest["work_dir"], manifest["identity"])
    except (KeyError, ValueError):
        return  # It has been purged, which the observer sees to.
    if owner.identity not in state.identities and not owner.is_same(state.home):
        _leave_run_to(record, target.site, f"{owner.host}:{owner.path}")
    elif owner != state.home._replace(inode=0) and record.writable:  # Not needlessly: marks go by its time.
        wait_out(lambda: target.prepare(target.run))


def _leave_run_to(record: Record, site: str, owner: str) -> None:
    log.warn(f"this is a copy of {owner}, whose jobs and remote files stay its own; what is not home here runs again")
    record.add(entries.RunRetired(time.time(), clean=False, site=site))


def is_within_sight(target: Target) -> bool:
    """Whether this machine has the run's folder and its kind of scheduler, perhaps under another name."""
    run, address = target.folder, target.machine.address
    if run is None or run.address == address:
        return True
    same_scheduler = run.address.split()[0] == address.split()[0]
    if not (same_scheduler and target.context.live):
        return False
    return bool(target.outage.wait_out(lambda: target.context.read(target.run, {layout.MANIFEST: 0})))


def take_new_name(record: Record, target: Target) -> None:
    run = target.folder
    if run and run.address != target.machine.address:
        record.add(entries.RunOpened(run.id, target.machine.address, ready=True, site=target.site))


def merge_intents(record: Record, targets: Iterable[Target]) -> None:
    """Learn of the jobs that the run's folders know and the record does not."""
    intents.merge(record, [each for target in targets for each in intents.read(target, target.run, record.state)])


def adopt_orphans(record: Record, targets: Iterable[Target], kin: Kin, is_open: bool) -> bool:
    """Take up the runs of these tasks that this very work dir began, and that no record names.

    An open run does not know its tasks yet, and takes up any that was open too.
    """
    found = []
    for target in targets:
        candidates = {
            run_id: each
            for run_id, each in _orphans_at(record, target)
            if any(kin.includes(row.spec, is_unfinished=True) for intent in each for row in intent.rows)
            or (each and isinstance(first := each[0].launch, entries.Intended) and first.is_open and is_open)
        }
        if candidates:
            latest = max(candidates, key=lambda run_id: candidates[run_id][-1].launch.time)
            log.warn(f"the record of run {latest} is lost; rebuilding it from the run's folder")
            record.add(entries.RunRetired(time.time(), clean=True, site=target.site))
            record.add(entries.RunOpened(latest, target.machine.address, ready=True, site=target.site))
            found += candidates[latest]
    intents.merge(record, found)
    return bool(found)


def _orphans_at(record: Record, target: Target) -> Iterator[tuple[str, list[intents.Intent]]]:
    home = record.state.home
    stems = [target.run_named(prefix) for prefix in run_prefixes(home)]
    siblings = target.if_it_answers(lambda: [run for stem in stems for run in target.context.siblings(stem)])
    unknown = set(siblings or ()) - record.state.runs.keys()
    for other in outline.all_in(record.work_dir) if unknown else ():
        unknown -= other.runs
    for run in map(target.run_named, sorted(unknown)):
        found = intents.read(target, run) if _is_of_its_scheduler(target, run) else []
        if all(intent.created.home.is_the_folder_of(home) for intent in found):
            yield run.id, found


def _is_of_its_scheduler(target: Target, run: Run) -> bool:
    """Machines of several types may share a `remote_root`."""
    files = target.if_it_answers(lambda: target.context.read(run, {layout.MANIFEST: 0})) or {}
    try:
        return bool(json.loads(files[layout.MANIFEST])["address"].split()[0] == target.machine.address.split()[0])
    except (KeyError, ValueError):
        return True


def wait_for_forgotten_jobs(session: Session, target: Target) -> bool:
    """In place, the run's folder goes with a deleted record. Its jobs stop when they see that their claims are gone.

    Returns whether there were any.
    """
    prefixes, deadline = "|".join(run_prefixes(session.state.home)), session.now() + FORGOTTEN_JOBS_PATIENCE
    known = {run for other in outline.all_in(session.record.work_dir) for run in other.runs}
    for look in itertools.count():
        running = (job for job in target.outage.wait_out(target.machine.list_jobs) if job.presence is Presence.RUNNING)
        found = ((job.id, re.search(rf"({prefixes})[0-9a-f]{{8}}(?=-)", job.name)) for job in running)
        if not (ids := [job_id for job_id, run in found if run and run[0] not in known]):
            break
        if session.now() > deadline:
            raise RecordError(
                f"jobs {log.some(ids, 20)} of a deleted record are still at work in this folder: cancel them"
            )
        if not look:
            log.warn(f"the record of jobs {log.some(ids, 20)} has been deleted; waiting for them to stop")
        session.pause(1 + look / 4)
    return look > 0


def absorb(record: Record, other: Record, kin: Kin) -> None:
    """Take over from another record the tasks that a submission now lists together with ours."""
    check_home(other)
    tasks = [task for task in other.state.tasks.values() if kin.has(task.spec)]
    replaced = [task for task in other.state.replaced.values() if kin.has(task.spec)]
    if busy := [task.spec.folder for task in tasks + replaced if task.phase in (Phase.LIVE, Phase.FINISHED)]:
        raise RecordError(
            f"these tasks belong to two unfinished runs, and {log.some(busy, 3)} may still be running in the "
            f"other. Let them end first: dispatcher resume {record.work_dir} (or: dispatcher cancel)"
        )
    whole = (
        task
        for task in tasks
        if task.phase is Phase.COLLECTED and not parts.never_came_home(task, is_still_there=False)
    )
    for alike in _with_the_same_part(task for task in whole if task.uid not in record.state.tasks):
        _inherit(record, alike, other.state)
    if tasks:
        other.add(entries.Dropped([task.uid for task in tasks]))


def _with_the_same_part(tasks: Iterable[TaskState]) -> Iterable[list[TaskState]]:
    """Thousands may share one long list of common outputs, which is then written once. The others stay single."""
    groups: dict[object, list[TaskState]] = defaultdict(list)
    for task in tasks:
        part = task.part
        groups[(part.maybe, part.files, task.env, task.completed) if part and part.maybe else task].append(task)
    return groups.values()


def _inherit(record: Record, tasks: list[TaskState], source: State) -> None:
    first = tasks[0]
    part = first.part or Part(())
    new_trees = dict.fromkeys(task.tree for task in tasks if task.tree not in record.state.trees)
    lines = [
        *(entries.TreeAdded(tree, source.trees[tree].common) for tree in new_trees),
        entries.TasksAdded([Row.of(task) for task in tasks]),
        entries.Inherited(
            [task.uid for task in tasks], first.env, first.completed, part.files, source.shared_parts[part.maybe]
        ),
        entries.Audited({task.uid: entries.Finding(task.made, task.rewrote, task.doubts) for task in tasks}),
        entries.Collected({task.uid: task.files for task in tasks}),
        *intents.noticed_for(tasks, source),
    ]
    if announced := [task.uid for task in tasks if not task.is_unannounced]:
        lines.append(entries.Announced(announced))
    record.add(*lines)
