"""In an open run, a task reads what came before it, and nothing that a later one makes, whatever its patterns.

A task is put in a job only once its earlier readers have ended: it is refused unless it comes after those that have
not, and then held back until its producers are home.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Sequence

from dispatcher.engine.resume.identity import describe
from dispatcher.engine.rules import graph, pipeline
from dispatcher.engine.session import Session
from dispatcher.errors import ConfigError
from dispatcher.helpers import log, paths, shared_disk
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


def racing(state: State, readers: Iterable[TaskState], producers: Iterable[TaskState]) -> list[TaskSpec]:
    """The readers that have yet to end, and that a task with these producers would not wait for."""

    def before(task: TaskState) -> list[TaskState]:
        return [each for each, _ in state.producers_of(task) if not each.is_done]

    unfinished = (each for each in readers if each.phase in _YET_TO_END)
    return [task.spec for task in graph.out_of_reach(unfinished, producers, before)]


def require_no_race(session: Session, spec: TaskSpec, racing: Sequence[TaskSpec]) -> None:
    """For a task that is to run."""
    if racing:
        advice = "Submit producers first, or wait for that task"
        advice = (
            "Start the run's script again, which takes them in turn" if session.request.lacks_its_script else advice
        )
        raise ConfigError(
            f"{describe(spec)} makes a file that {describe(racing[0])} would read, "
            f"which was submitted before it and has not ended. {advice}"
        )


def require_no_later_results(session: Session, reader: TaskState, but: Container[TaskState] = ()) -> None:
    """For a task that is to run again. With copies it gets another tree instead: see `pipeline.overtaken`."""
    if not session.request.machine.context.in_place:
        return
    state, words = session.state, f"{describe(reader.spec)} is to run again, and would read"
    versions = ((each, state.current_version(each.first_uid)) for each in state.later_ones.get(reader.family, ()))
    later = [each for each, now in versions if now and now not in but and reader.family in now.earlier_readers]
    live = [task for task in later if task.phase is Phase.LIVE and not task.is_dropped]
    if at_work := live or pipeline.not_waiting_for(state, reader, filter(session.has_admitted, later)):
        raise ConfigError(
            f"{words} what {describe(at_work[0].spec)} makes, which came after it and has not ended. "
            "Cancel that task, or let it end"
        )
    files = dict.fromkeys(path for task in later for path in _left_by(session, task, reader.spec))
    if found := [path for path in files if shared_disk.is_there(session.request.work_dir / path)]:
        raise ConfigError(f"{words} what tasks that came after it have made. Move that away first: {log.some(found)}")


def _left_by(session: Session, task: TaskState, reader: TaskSpec) -> Iterator[str]:
    """Its results, and what else the reader would take in. The logs in a shared folder are everyone's."""
    folder, logs, results = task.spec.folder, task.spec.logs, dict(task.files)
    for name, _ in task.files + task.made:
        path, is_a_log = paths.join(folder, name), name in logs
        if name.endswith("/") or (is_a_log and folder in session.shared_folders):
            continue
        if (name in results and not is_a_log) or paths.covers(reader.reads, path):
            yield path
