"""In an open run, a task reads what came before it, and nothing that a later one makes, whatever its patterns."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from dispatcher.engine.resume.identity import describe
from dispatcher.engine.rules import graph
from dispatcher.engine.session import Session
from dispatcher.errors import ConfigError
from dispatcher.helpers import log, shared_disk
from dispatcher.model import TaskSpec
from dispatcher.record.rows import TaskState
from dispatcher.record.state import State
from dispatcher.record.values import Phase

_YET_TO_END = (Phase.PENDING, Phase.LIVE)


def earlier_readers(spec: TaskSpec, candidates: Sequence[TaskState]) -> list[TaskState]:
    """Those whose inputs would take in an output of this task."""
    if not candidates:
        return []
    readers = [task.spec._replace(flow=task.spec.flow._replace(after=())) for task in candidates]
    ties = graph.of([*readers, graph.as_a_producer(spec)], in_turn=range(len(readers))).ties
    return [candidates[place] for place, each in ties.items() if each[-1].producer == len(readers)]


def require_no_race(
    state: State, spec: TaskSpec, readers: Iterable[TaskState], producers: Iterable[TaskState | None]
) -> None:
    """For a task that is to run."""
    racing = {task for task in readers if task.phase in _YET_TO_END}
    ahead = [task for task in producers if task]
    seen = set(ahead)
    while racing and ahead:
        racing.discard(task := ahead.pop())
        more = [each for each, _ in state.producers_of(task) if each not in seen and not each.is_done]
        seen.update(more)
        ahead += more
    if racing:
        raise ConfigError(
            f"{describe(spec)} makes a file that {describe(min(racing, key=lambda task: task.id).spec)} would read, "
            "which was submitted before it and has not ended. Submit producers first, or wait for that task"
        )


def require_no_later_results(session: Session, old: TaskState, recorded: Iterable[TaskState]) -> None:
    """For a task that is to run again in the folders where those that came after it have run."""
    root = session.request.work_dir
    later = (task for task in recorded if old.family in task.earlier_readers)
    files = (f"{task.spec.folder}/{name}" for task in later for name, _ in task.files if name not in task.spec.logs)
    if found := [path for path in files if shared_disk.is_there(root / path)]:
        raise ConfigError(
            f"{describe(old.spec)} is to run again, and would read what tasks that came after it have made. "
            f"Move that away first: {log.some(found)}"
        )
