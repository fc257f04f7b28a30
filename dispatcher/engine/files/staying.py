"""Remote outputs: they stay on the machine, and count while they are there."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from dispatcher.engine.files.superseded import Superseded
from dispatcher.engine.ledger.ledger import Ledger
from dispatcher.engine.session import Session
from dispatcher.engine.target import Target, run_prefixes
from dispatcher.errors import ConfigError
from dispatcher.helpers import log, paths
from dispatcher.helpers.disk import disk_errors, is_same_time
from dispatcher.model import KeptResult, Want
from dispatcher.record.rows import TaskState


def take(target: Target, ledger: Ledger, all_tasks: Iterable[TaskState]) -> dict[TaskState, KeptResult]:
    """Those of tasks that have just finished. In place they are outputs like any other."""
    tasks = [task for task in all_tasks if task.spec.flow.remote_outputs]
    if not tasks or (kept := target.context.kept) is None:
        return {}
    wants = [Want(task.tree, task.spec.folder, task.spec.flow.remote_outputs, task.tag, True) for task in tasks]
    earlier = [each.kept for task in tasks for each in ledger.versions_of(task)[1:] if each.kept]
    return dict(zip(tasks, kept.take(target.run, wants, earlier), strict=True))


def set_copies_aside(session: Session, superseded: Superseded, results: dict[TaskState, KeptResult]) -> None:
    """What was fetched of an earlier result, or has such a name, would pass for the present one."""
    moved = []
    with disk_errors(session.request.work_dir):
        for task, result in results.items():
            folder, facts = f"{session.request.work_dir}/{result.folder}", {each[0]: each for each in result.files}
            inputs = {each.path for each in task.spec.inputs}
            for name, status in dict(
                each for pattern in task.spec.flow.remote_outputs for each in paths.expand(folder, pattern)
            ).items():
                _, size, time = facts.get(name, ("", -1, 0))
                is_a_copy = size == status.st_size and is_same_time(time, status.st_mtime_ns)
                if not (is_a_copy or name.endswith("/") or name in inputs):
                    moved.append(path := paths.join(result.folder, name))
                    superseded.take(path)
    if moved:
        log.warn(f"{log.some(moved)} has been made anew on the machine, so what was here is now in {superseded}")


def gone(target: Target, all_tasks: Iterable[TaskState]) -> dict[TaskState, list[str]]:
    """Those of the tasks' remote outputs that are not there any more."""
    results = {task: task.kept for task in all_tasks if task.kept}
    if not results or (kept := target.context.kept) is None:
        return {task: [name for name, _, _ in result.files] for task, result in results.items()}
    found = target.outage.wait_out(lambda: kept.gone(target.run_named(""), list(results.values())))
    return {task: names for task, names in zip(results, found, strict=True) if names}


def remove(session: Session, target: Target) -> None:
    """Of all versions. A copy of a work dir leaves its original's alone."""
    results: Sequence[KeptResult] = [task.kept for task in session.state.versions if task.kept]
    own = [each for each in results if each.place in run_prefixes(session.state.home)]
    if len(own) < len(results):
        log.warn("some remote outputs stay, as they were made from the work dir that this is a copy of")
    if own and (kept := target.context.kept) is None:
        raise ConfigError("the remote outputs are on another machine than the last run's: give it with --machine")
    if own and kept:
        target.outage.wait_out(lambda: kept.remove(target.run_named(""), own))
