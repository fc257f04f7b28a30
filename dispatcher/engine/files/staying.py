"""Remote outputs: they stay on the machine, and count while they are there."""

from __future__ import annotations

import contextlib
import functools
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from dispatcher.contexts.transfer import Inbox
from dispatcher.engine.files.superseded import Superseded
from dispatcher.engine.ledger.ledger import Ledger
from dispatcher.engine.request import OnChange
from dispatcher.engine.session import Session
from dispatcher.engine.target import Target, run_prefixes
from dispatcher.errors import ConfigError
from dispatcher.helpers import log, paths, shared_disk
from dispatcher.helpers.digests import fingerprint
from dispatcher.helpers.disk import disk_errors, is_same_time
from dispatcher.model import KeptResult, Want
from dispatcher.record.record import Record
from dispatcher.record.rows import TaskState


def take(target: Target, ledger: Ledger, all_tasks: Iterable[TaskState]) -> dict[TaskState, KeptResult]:
    """Those of tasks that have just finished. In place they are outputs like any other."""
    tasks = [task for task in all_tasks if task.spec.flow.remote_outputs]
    if not tasks or (kept := target.context.kept) is None:
        return {}
    wants = [Want(task.tree, task.spec.folder, task.spec.flow.remote_outputs, task.tag, True) for task in tasks]
    earlier = [
        each.kept
        for task in tasks
        for each in ledger.versions_of(task)[1:]
        if each.kept and target.where_it_ran(each) is target
    ]
    return dict(zip(tasks, kept.take(target.run, wants, earlier), strict=True))


def is_a_copy(record: Record, result: KeptResult, name: str, status: os.stat_result) -> bool:
    """Of a file at home."""
    facts = ((size, time) for each, size, time in result.files if each == name)
    is_alike = any(size == status.st_size and is_same_time(time, status.st_mtime_ns) for size, time in facts)
    return is_alike or shared_disk.is_file(_receipt(record, result, name, status))


def note_copy(record: Record, result: KeptResult, name: str) -> None:
    """A store does not tell the sizes and times of its files, and `fetch` does not write to the journal."""
    with disk_errors(record.folder):
        receipt = _receipt(record, result, name, shared_disk.status(record.work_dir / result.folder / name))
        receipt.parent.mkdir(exist_ok=True)
        receipt.touch()


def _receipt(record: Record, result: KeptResult, name: str, status: os.stat_result) -> Path:
    return record.folder / "fetched" / fingerprint([result.tag, name, status.st_size, status.st_mtime_ns])


def set_copies_aside(session: Session, superseded: Superseded, results: dict[TaskState, KeptResult]) -> None:
    """What was fetched of an earlier result, or has such a name, would pass for the present one."""
    moved = []
    with disk_errors(session.request.work_dir):
        for task, result in results.items():
            folder = f"{session.request.work_dir}/{result.folder}"
            inputs = {each.path for each in task.spec.inputs}
            for name, status in dict(
                each for pattern in task.spec.flow.remote_outputs for each in paths.expand(folder, pattern)
            ).items():
                if not (name.endswith("/") or name in inputs or is_a_copy(session.record, result, name, status)):
                    moved.append(path := paths.join(result.folder, name))
                    superseded.take(path)
    if moved:
        log.warn(f"{log.some(moved)} has been made anew on the machine, so what was here is now in {superseded}")


def bring_home(session: Session, target: Target, task: TaskState, patterns: tuple[str, ...]) -> str:
    """Beside the loop. Returns the name of one that is gone, if any is."""
    record, result, kept = session.record, task.kept, target.context.kept
    assert result and kept
    folder = f"{record.work_dir}/{result.folder}"
    here = {name: status for each in patterns for name, status in paths.expand(folder, each) if not name.endswith("/")}
    wanted = {name for name, _, time in result.files if time and paths.covers(patterns, name)}
    if here and wanted <= here.keys() and all(is_a_copy(record, result, *each) for each in here.items()):
        return ""
    if names := kept.gone(target.run_named(""), [result])[0]:
        return names[0]
    with (
        tempfile.TemporaryDirectory(dir=record.folder) as scratch,
        contextlib.closing(Inbox(record.work_dir, Path(scratch))) as inbox,
    ):
        for name in kept.get(target.run_named(""), result, patterns, inbox):
            if not name.endswith("/"):
                note_copy(record, result, name)
    return ""


def gone(any_target: Target, all_tasks: Iterable[TaskState]) -> dict[TaskState, list[str]]:
    """Those of the tasks' remote outputs that are not there any more.

    A site that is away is taken to have its own, unless its user has given it up.
    """
    by_target: dict[Target, dict[TaskState, KeptResult]] = defaultdict(dict)
    for task in all_tasks:
        if task.kept:
            by_target[any_target.where_it_ran(task)][task] = task.kept
    found: dict[TaskState, list[str]] = {}
    for target, results in by_target.items():
        lists = [[name for name, _, _ in result.files] for result in results.values()]
        if kept := target.context.kept:
            answer = target.if_it_answers(functools.partial(kept.gone, target.run_named(""), list(results.values())))
            is_given_up = target.is_dropped and any_target.request.options.on_change is OnChange.RERUN
            lists = lists if answer is None and is_given_up else answer or []
        found.update((task, names) for task, names in zip(results, lists, strict=False) if names)
    return found


def remove(session: Session, target: Target) -> None:
    """Of all versions. A copy of a work dir leaves its original's alone."""
    results: Sequence[KeptResult] = [
        task.kept for task in session.state.versions if task.kept and target.where_it_ran(task) is target
    ]
    own = [each for each in results if each.place in run_prefixes(session.state.home)]
    if len(own) < len(results):
        log.warn("some remote outputs stay, as they were made from the work dir that this is a copy of")
    if own and (kept := target.context.kept) is None:
        raise ConfigError("the remote outputs are on another machine than the last run's: give it with --machine")
    if own and kept:
        target.outage.wait_out(lambda: kept.remove(target.run_named(""), own))
