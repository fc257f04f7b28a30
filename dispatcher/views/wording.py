"""A run's progress and its end, in words."""

from __future__ import annotations

import shlex
from collections.abc import Sequence

from dispatcher.config import units
from dispatcher.engine.commands.finish import Conclusion
from dispatcher.errors import CancelledError, DispatcherError, TasksFailedError
from dispatcher.helpers import log, paths
from dispatcher.model import Cause
from dispatcher.record import results
from dispatcher.record.values import Ending
from dispatcher.result import TaskResult
from dispatcher.views import notify

MOST_DESCRIBED = 20
MOST_NAMED = 200
LONGEST_LINE = 300

_ADVICE = {
    Cause.OUT_OF_MEMORY: "raise resources.memory, or strategy.memory_factor",
    Cause.TIME_LIMIT: "raise resources.walltime, or strategy.walltime_factor",
    Cause.TASK_TIMEOUT: "it ran longer than resources.task_timeout",
    Cause.QUEUE_TIMEOUT: "it waited longer than resources.queue_timeout",
    Cause.LOST_INPUT: "it was removed from the remote folder, and is sent again on the next try",
    Cause.CHANGED_INPUT: "other tasks may be reading it, so a task must change only a copy in its own folder",
    Cause.UNREADABLE_OUTPUT: "make it readable in the remote folder",
    Cause.UNWRITABLE_OUTPUT: "mend its folder here; the result is kept, and the next run fetches it",
    Cause.BACKGROUND: "the command returned with a process of its own still at work; end it with `wait`, or kill that",
    Cause.APPEND: "the task itself succeeded, and its results are home",
    Cause.LOST: "the job ended without saying why",
}


def counts(by_status: dict[str, int]) -> str:
    rest = [f"{number:,} {status}" for status, number in reversed(by_status.items()) if number and status != "done"]
    return ", ".join([f"{by_status['done']:,}/{sum(by_status.values()):,} done", *rest])


def reasons(found: dict[str, int]) -> list[str]:
    return [f"{log.count(number, 'job')}: {reason}" for reason, number in list(found.items())[:3]]


def failures_so_far(failures: Sequence[TaskResult]) -> dict[str, str]:
    """A line for each kind, with the last that one of its tasks has printed."""
    lines = {}
    for kind, group in results.by_kind(failures).items():
        again = "" if any(each.state == results.Status.FAILED for each in group) else ", to be tried again"
        words = f"{log.some([each.name for each in group], 3)}: {results.with_file_quoted(kind)}{again}"
        lines[kind] = ": ".join([words, *map(shortened, last_lines(results.example_of(group[0]))[-1:])])
    return lines


def conclude(end: Conclusion | None) -> None:
    """Say how a session ended, or raise the error that says it."""
    if end is None:
        return
    with notify.of_errors(end.work_dir, end.name):
        _conclude(end)


def _conclude(end: Conclusion) -> None:
    where = shlex.quote(paths.shown(end.work_dir))
    match end.ending:
        case Ending.LEFT:
            unsubmitted = f", {end.pending:,} not submitted yet" if end.pending else ""
            log.info(f"{end.collected:,} of {end.total:,} results are home{unsubmitted}; run it again to carry on")
        case Ending.COMPLETE:
            parts = [f"{log.count(end.collected, 'result')} in {where}"]
            if end.abandoned:
                parts.append(f"{end.abandoned:,} abandoned (ratio_unfinished)")
            if end.failures:
                parts.append(f"{len(end.failures):,} failed (allow_failure)")
            if end.known:
                parts.append(f"{end.known:,} failed or cancelled")
            if end.blocked:
                parts.append(f"{sum(map(len, end.blocked.values())):,} blocked by those")
            if end.left_out:
                parts.append(f"{end.left_out:,} left out (only)")
            summary = f"done in {units.brief(end.seconds)}: {', '.join(parts)}"
            log.info(summary)
            notify.send(end.work_dir, end.name, summary)
    if error := error_of(end):
        raise error


def error_of(end: Conclusion | None) -> DispatcherError | None:
    if end is None or end.ending not in (Ending.CANCELLED, Ending.FAILED):
        return None
    where = shlex.quote(paths.shown(end.work_dir))
    if end.ending is Ending.CANCELLED:
        return CancelledError(f"the run was cancelled; {end.collected:,} of {end.total:,} results are in {where}")
    return TasksFailedError(log.printable("\n".join(_failed_run(end, where))), end.failures)


def error_for(task: TaskResult) -> TasksFailedError:
    """Of one that has ended without a result."""
    lines = [f"{task.name} could not start, as {task.blocked_by} has failed"] if task.blocked_by else _failures([task])
    return TasksFailedError(log.printable("\n".join(lines).strip()), [task])


def _failed_run(end: Conclusion, where: str) -> list[str]:
    failed, tasks, home = len(end.failures), log.count(end.total, "task"), log.count(end.collected, "result")
    lines = [f"{failed:,} of {tasks} failed; {home} in {where}."]
    blocked = [name for names in end.blocked.values() for name in names]
    if unfinished := end.unfinished:
        why = "continue_on_failure is off"
        if end.failed_on_trial:
            why = f"the first {end.failed_on_trial} tasks all failed and none succeeded (max_initial_failures)"
        alive = f", and {log.count(end.live_jobs, 'job')} left running" if end.live_jobs else ""
        lines.append(f"Stopped submitting with {log.count(unfinished, 'task')} unfinished{alive}: {why}.")
    lines += _failures(end.failures)
    if blocked:
        lines.append(f"{log.count(len(blocked), 'task')} could not start without those results: {log.some(blocked)}")
    again = "go on" if unfinished or blocked else "retry only these"
    if end.polling:
        again += ", once without exit_on_submit"
    if end.name:
        where += f" --name {shlex.quote(end.name)}"
    advice = f"Run it again to {again}." if end.held_back < failed else ""
    lines.append(f"Logs: dispatcher logs {where} {shlex.quote(end.failures[0].name)}    {advice}".rstrip())
    if end.held_back:
        lines.append(f"{log.count(end.held_back, 'task')} will stay cancelled until: dispatcher retry {where}")
    return lines


def _failures(failures: Sequence[TaskResult]) -> list[str]:
    """A few lines for each of the first failures, and the names of the rest."""
    width = max(len(each.name) for each in failures[:MOST_DESCRIBED])
    lines = []
    for each in failures[:MOST_DESCRIBED]:
        lines.append(f"  {each.name:{width}}  {_headline(each)}")
        details = [*results.notes_of(each), *last_lines(each.stderr or each.stdout)]
        lines += [f"  {'':{width}}  {shortened(line)}" for line in details if line.strip()]
    if rest := [each.name for each in failures[MOST_DESCRIBED:]]:
        lines.append(f"  Also: {log.some(rest, MOST_NAMED)}")
    return lines


def _headline(failure: TaskResult) -> str:
    text = results.failure_in_words(failure)
    if failure.attempts:
        text += f" after {log.count(failure.attempts, 'attempt')}"
    if where := place(failure.job_id, failure.host):
        text += f" ({where})"
    if failure.cause and (advice := _ADVICE.get(Cause(failure.cause))):
        text += f": {advice}"
    return text


def place(job_id: str | None, host: str) -> str:
    return ", ".join(filter(None, [job_id and f"job {job_id}", host]))


def shortened(line: str) -> str:
    """A program says what went wrong last, as at the end of a progress bar."""
    return line if len(line) <= LONGEST_LINE else f"...{line[-LONGEST_LINE:]}"


def last_lines(text: str) -> list[str]:
    """Each once, where it last stood: logs are appended to, so each retry repeats its last words."""
    lines = text.strip().splitlines()[-4:]
    return [line for number, line in enumerate(lines) if line not in lines[number + 1 :]]
