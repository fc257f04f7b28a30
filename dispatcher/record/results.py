"""A record's tasks as the public interface describes them."""

from __future__ import annotations

import itertools
import json
import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping
from enum import Enum

from dispatcher.helpers import paths
from dispatcher.model import Cause, Presence
from dispatcher.record import stages
from dispatcher.record.last_words import Words
from dispatcher.record.rows import JobState, TaskState
from dispatcher.record.state import State
from dispatcher.record.values import OWN_FAULTS, Failure, Phase
from dispatcher.result import TaskResult


class Status(str, Enum):
    """`TaskResult.state`."""

    PENDING = "pending"
    BLOCKED = "blocked"
    WAITING = "waiting"
    RUNNING = "running"
    COLLECTING = "collecting"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"
    ABANDONED = "abandoned"


_BY_PHASE = {
    Phase.PENDING: Status.PENDING,
    Phase.LIVE: Status.WAITING,
    Phase.FINISHED: Status.COLLECTING,
    Phase.COLLECTED: Status.DONE,
    Phase.FAILED: Status.FAILED,
    Phase.ABANDONED: Status.ABANDONED,
}
MOST_PRODUCERS = 10
_ABOUT_A_FILE = (Cause.MISSING_OUTPUT, Cause.LOST_OUTPUT, Cause.LOST_INPUT, Cause.CHANGED_INPUT)
_KIND_WITH_A_FILE = re.compile(rf"({'|'.join(_ABOUT_A_FILE)}) (.+?)( \(\d+ of \d+ files are left\))?")


def name_of(task: TaskState, shared: Container[str]) -> str:
    folder = task.spec.folder
    return task.spec.name or (f"{folder}#{task.index}" if folder in shared and task.is_listed else folder)


def running_tasks(state: State) -> set[TaskState]:
    return {task for job in state.live.values() for task in _running_in(state, job)}


def _running_in(state: State, job: JobState) -> Iterable[TaskState]:
    if job.presence is Presence.WAITING:
        return ()
    if not job.claimed:  # On a service that shows no events, the job's state is all there is.
        return state.held_by(job) if job.presence is Presence.RUNNING else ()
    return (
        task for task, attempt in state.attempts_held_by(job) if attempt and (attempt.end is None or job.replicated)
    )


def is_cancelled(task: TaskState) -> bool:
    return task.phase is Phase.FAILED and task.failure is not None and task.failure.cause is Cause.CANCELLED


def _will_not_start(task: TaskState) -> bool:
    """For a task that is not running."""
    return task.cancel is not None and task.phase in (Phase.LIVE, Phase.PENDING)


def status_of(task: TaskState, running: Container[TaskState] = (), blocked: Container[TaskState] = ()) -> Status:
    if task in running:
        return Status.RUNNING
    if is_cancelled(task) or _will_not_start(task):
        return Status.CANCELLED
    return Status.BLOCKED if task in blocked else _BY_PHASE[task.phase]


def counts_of(state: State) -> dict[str, int]:
    """How many of the listed tasks have each status."""
    counts = Counter({_BY_PHASE[phase]: number for phase, number in state.counts.items()})
    running = running_tasks(state)
    counts[Status.RUNNING] = sum(task.is_listed for task in running)
    counts[Status.WAITING] -= counts[Status.RUNNING]
    if counts[Status.FAILED]:
        counts[Status.CANCELLED] = sum(map(is_cancelled, state.listed))
        counts[Status.FAILED] -= counts[Status.CANCELLED]
    for task in state.cancelled:
        if task.is_listed and task not in running and _will_not_start(task):
            counts[_BY_PHASE[task.phase]] -= 1
            counts[Status.CANCELLED] += 1
    for task in stages.blockage(state).blocked:
        if task.is_listed and task not in running and not task.cancel:
            counts[_BY_PHASE[task.phase]] -= 1
            counts[Status.BLOCKED] += 1
    return {status.value: counts[status] for status in Status}


def counts_by_machine(state: State) -> dict[str, dict[str, int]]:
    """Of the tasks that have been in a job, if the record has had several machines."""
    if not state.has_had_machines:
        return {}
    found, running = defaultdict[str, Counter[str]](Counter), running_tasks(state)
    for task in (each for each in state.listed if each.job and each.phase is not Phase.PENDING):
        found[state.labels.get(state.site_of(task), "")][status_of(task, running).value] += 1
    return {label: dict(counts) for label, counts in found.items()}


def left_out(state: State) -> int:
    return state.selection.total - len(state.selection.indices) if state.selection else 0


def reasons_of(state: State) -> dict[str, int]:
    """The scheduler's words on the live jobs, and for how many each holds."""
    return dict(Counter(job.reason for job in state.live.values() if job.reason).most_common())


def waits_for(state: State, task: TaskState, shared: Container[str]) -> list[str]:
    """The first few of its producers that have no result yet."""
    lacking = (producer for producer, _ in state.producers_of(task) if not producer.is_done)
    return (
        [name_of(each, shared) for each in itertools.islice(lacking, MOST_PRODUCERS)] if task in state.lacking else []
    )


def result_of(
    state: State,
    task: TaskState,
    shared: Container[str],
    running: Container[TaskState] = (),
    blocked: Mapping[TaskState, TaskState] | None = None,
) -> TaskResult:
    unjudged = _unjudged_failure(task)
    job, failure = state.job_of(task), unjudged or task.failure
    exit_code = 0 if task.is_done else None
    notes, words = [], Words()
    if failure:
        words = failure.words or words
        exit_code = failure.code
        if job:
            notes = [failure.detail, *(warning for warning in job.warnings if warning not in failure.detail)]
    return TaskResult(
        name=name_of(task, shared),
        index=-1 if task.position is None else task.position,
        task_work_path=task.spec.folder,
        state=status_of(task, running, blocked or ()).value,
        attempts=task.attempts - task.attempts_before + bool(unjudged),
        cause=failure.cause.value if failure else None,
        exit_code=exit_code,
        detail="\n".join(filter(None, notes)),
        job_id=job.id if job else None,
        host=job.host_of(task.attempt) if job else "",
        stderr=words.stderr or task.stderr,
        stdout=words.stdout,
        began=task.attempt.start if task.attempt else None,
        ended=task.attempt.end if task.attempt else None,
        params=json.loads(task.spec.params) if task.spec.params else {},
        machine=state.labels.get(state.site_of(job), "") if job else "",
        waits_for=[] if task.is_done or task in running else waits_for(state, task, shared),
        blocked_by=name_of(blocked[task], shared) if blocked and task in blocked else None,
    )


def _unjudged_failure(task: TaskState) -> Failure | None:
    """Its job goes on, and what the failure costs is decided when that has ended."""
    return Failure.of(task.attempt) if task.is_failing and task.attempt and task.attempt.result in OWN_FAULTS else None


def shared_in(state: State) -> set[str]:
    return paths.shared_folders(task.spec.folder for task in state.listed)


def unlisted_results(state: State) -> dict[TaskState, set[str]]:
    """The tasks that earlier requests listed, and whose results came home and have not been written over.

    Each has those of its logs that a later task has written too.
    """
    if len(state.tasks) == len(state.listed):
        return {}
    done = (task for task in state.tasks.values() if not task.is_listed and task.phase is Phase.COLLECTED)
    written_over = files_written_over(state)
    return {task: written_over[task] for task in done if written_over[task].issubset(task.spec.logs)}


def files_written_over(state: State) -> dict[TaskState, set[str]]:
    """For each task that is no longer listed, its files and logs that a later task has written too."""
    found: dict[TaskState, set[str]] = defaultdict(set)
    latest: dict[str, int] = {}  # Modification times, by path.
    logged: set[str] = set()
    for task in sorted(state.tasks.values(), key=lambda task: task.job_created, reverse=True):
        for name, mtime in task.files:
            if latest.setdefault(paths.join(task.spec.folder, name), mtime) != mtime and not task.is_listed:
                found[task].add(name)
        for name in task.spec.logs if task.job else ():
            if paths.join(task.spec.folder, name) in logged and not task.is_listed:
                found[task].add(name)
            logged.add(paths.join(task.spec.folder, name))
    return found


def all_of(state: State, unlisted: bool = False) -> list[TaskResult]:
    return of_tasks(state, [*state.listed, *unlisted_results(state)] if unlisted else state.listed)


def of_tasks(state: State, tasks: Iterable[TaskState]) -> list[TaskResult]:
    shared, running, blocked = shared_in(state), running_tasks(state), stages.blockage(state).blocked
    return [result_of(state, task, shared, running, blocked) for task in tasks]


def blocked_by_failure(state: State) -> dict[str, list[str]]:
    """The names of the blocked tasks, by that of a failed one that is the cause."""
    found, blocked = defaultdict(list), stages.blockage(state).blocked
    shared = shared_in(state) if blocked else ()
    for task in sorted((each for each in blocked if each.is_listed and not each.cancel), key=lambda task: task.index):
        found[name_of(blocked[task], shared)].append(name_of(task, shared))
    return dict(found)


def failures_of(state: State) -> list[TaskResult]:
    if not state.counts[Phase.FAILED]:
        return []
    shared = shared_in(state)
    return [result_of(state, task, shared) for task in state.listed if task.phase is Phase.FAILED]


def failed_attempts_of(state: State, shared: Container[str] | None = None, most: int | None = None) -> list[TaskResult]:
    """The tasks whose latest attempt has failed, and that have others to come."""
    if not state.retrying:
        return []
    shared, wanted = shared_in(state) if shared is None else shared, (each for each in state.retrying if each.is_listed)
    found = (result_of(state, task, shared) for task in wanted if not task.cancel)
    return list(itertools.islice((each for each in found if each.cause not in (None, Cause.WITHDRAWN)), most))


def by_kind(failures: Iterable[TaskResult]) -> dict[str, list[TaskResult]]:
    """The most frequent first."""
    groups: dict[str, list[TaskResult]] = defaultdict(list)
    for result in failures:
        groups[kind_of_failure(result)].append(result)
    return dict(sorted(groups.items(), key=lambda item: -len(item[1])))


def example_of(result: TaskResult) -> str:
    return "\n".join([*notes_of(result), result.stderr or result.stdout]).strip()


def kind_of_failure(result: TaskResult) -> str:
    """What tasks that failed alike have in common: the cause, with its exit code or its file."""
    if result.cause == Cause.EXIT and result.exit_code is not None:
        return f"exit {result.exit_code}"
    if result.cause in _ABOUT_A_FILE:
        file = result.detail.partition("\n")[0]
        return f"{result.cause} {file}"
    return result.cause or result.state


def with_file_quoted(kind: str) -> str:
    """A kind of failure for people, to whom `missing output results` reads as one phrase. JSON has it plain."""
    found = _KIND_WITH_A_FILE.fullmatch(kind)
    return f"{found[1]} '{found[2]}'{found[3] or ''}" if found else kind


def failure_in_words(result: TaskResult) -> str:
    return with_file_quoted(kind_of_failure(result))


def notes_of(result: TaskResult) -> list[str]:
    """What the scheduler and the job's set-up had to say, beyond the kind of failure."""
    kind = kind_of_failure(result)
    return [line for line in result.detail.splitlines() if not kind.endswith(line)]
