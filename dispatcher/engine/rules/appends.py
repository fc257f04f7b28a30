"""Files that several tasks add to. On NFS and the like, what two hosts add at the same time overwrites each other."""

from __future__ import annotations

import posixpath
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from dispatcher.engine.rules.parts import Writers
from dispatcher.helpers import paths
from dispatcher.helpers.mentions import mentions_in
from dispatcher.model import TaskSpec
from dispatcher.record.rows import TaskState
from dispatcher.record.state import State

_SLACK = 1.0  # Seconds, for two hosts' clocks and for a disk that keeps whole ones.
ADVICE = (
    "Give each task an output of its own, and join them afterwards. If the tasks take turns under a lock that holds "
    "between hosts, give --on-change keep"
)


def appended_by(spec: TaskSpec, common_outputs: Sequence[str], in_place: bool) -> Iterator[str]:
    """The results that its command is seen to add to."""
    for word in mentions_in(spec.steps).appended if any(">>" in each or "tee " in each for each in spec.steps) else ():
        root, _, rest = word.partition("/")
        path = posixpath.normpath(
            rest if root in ("$REMOTE_ROOT", "${REMOTE_ROOT}") else posixpath.join(spec.folder, word)
        )
        if not (path.startswith(("/", "../")) or "$" in path or "~" in word) and (
            in_place or paths.covers(common_outputs, path)
        ):
            yield path


def in_doubt(state: State, common_outputs: Sequence[str], in_place: bool) -> list[str]:
    """Those that tasks of this run have added to from two hosts at once, on such a disk."""
    if not any(job.appends_may_clash for job in state.jobs.values()):
        return []
    tasks = {task for task in state.listed if task.attempt and state.ran_in_this_run(task)}
    writers: dict[str, set[TaskState]] = defaultdict(set)
    for task in tasks:
        for path in appended_by(task.spec, common_outputs, in_place):
            writers[path].add(task)
    for path, reporters in Writers(state).by_path.items():
        if (saw := [task for task in reporters if task in tasks]) and _are_several_writers(path, saw, common_outputs):
            writers[path].update(saw)
    return sorted(path for path, of_path in writers.items() if _have_met(state, of_path))


def _are_several_writers(path: str, tasks: list[TaskState], common_outputs: Sequence[str]) -> bool:
    """These saw the file change while they ran, as they would have if only one of them wrote it."""
    if path in common_outputs and len({task.spec.steps for task in tasks}) == 1:
        return True  # They do alike, and it is not named after any of them.
    changes = [task.part.wrote[path] for task in tasks if task.part]
    longest = max(end - start for start, end in map(_span, tasks))
    return max(changes) - min(changes) > longest + _SLACK and all(task.attempts == 1 for task in tasks)


def _have_met(state: State, tasks: Iterable[TaskState]) -> bool:
    busy_until: dict[str, float] = {}
    may_clash = False
    for task in sorted(tasks, key=_span):
        (start, end), job = _span(task), state.job_of(task)
        assert job
        host, may_clash = job.host_of(task.attempt), may_clash or job.appends_may_clash
        busy_until = {each: time for each, time in busy_until.items() if time > start}
        if may_clash and busy_until.keys() - {host}:
            return True
        busy_until[host] = max(end, busy_until.get(host, end))
    return False


def _span(task: TaskState) -> tuple[float, float]:
    assert task.attempt
    return task.attempt.start, task.attempt.end or task.attempt.start
