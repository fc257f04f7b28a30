"""One self-contained HTML file with an overview of a work dir, and where each run's time went."""

from __future__ import annotations

import itertools
import json
import time
from collections.abc import Sequence
from enum import IntEnum
from pathlib import Path
from typing import Any

from dispatcher.config.loadable import File
from dispatcher.helpers.disk import disk_errors
from dispatcher.record import results, stages, summary
from dispatcher.record.record import Record
from dispatcher.record.rows import JobState, TaskState
from dispatcher.record.state import State
from dispatcher.record.values import Attempt, Ending, Stage
from dispatcher.result import TaskResult
from dispatcher.script.layout import TaskEnd
from dispatcher.views import overview, usage

MOST_FAILURES = 2000


class _Bar(IntEnum):
    """The kinds of attempt that report.html draws."""

    SUCCEEDED = 0
    RUNNING = 1
    FAILED = 2
    STOPPED = 3


def write(records: Sequence[Record], file: Path, metrics: Sequence[str], metrics_file: File | None) -> None:
    runs = [_run(record.state) for record in records]
    top = {**overview.of(records, metrics, metrics_file), "cost": usage.total([run["usage"] for run in runs])}
    data = {"title": str(records[0].work_dir), "written": time.time(), "overview": top, "runs": runs}
    # With no "<" in it, nothing in the data can end the script element.
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    page = Path(__file__).with_name("report.html").read_text(encoding="utf-8")
    with disk_errors(file.resolve().parent):
        file.write_text(page.replace("{{data}}", text), encoding="utf-8")


def _run(state: State) -> dict[str, Any]:
    shared, failures = results.shared_in(state), results.failures_of(state)
    jobs = [job for job in state.jobs.values() if job.id]
    ran = (state.task_at(job, number) for job in jobs for number in job.attempts)
    indices = {task: index for index, task in enumerate(dict.fromkeys([*state.listed, *ran]))}
    origin = min((job.created for job in jobs), default=state.began)
    latest = time.time() if state.ending in (None, Ending.LEFT) else state.ended
    return {
        "machine": summary.machines_of(state) or "",
        "origin": origin,
        "counts": results.counts_of(state),
        "names": [results.name_of(task, shared) + ("" if task.is_listed else " (earlier)") for task in indices],
        "jobs": [[*_job(state, job, indices, origin, latest), job.allocation.slots or 1] for job in jobs],
        "name": state.name,
        "usage": usage.of(state),
        **_pipeline(state, indices),
        "failed": len(failures),
        "failures": [_failure(each) for each in failures[:MOST_FAILURES]],
    }


def _pipeline(state: State, indices: dict[TaskState, int]) -> dict[str, Any]:
    """Each stage's tasks, the chain that took longest, and what tasks are held up by."""
    if not state.consumers:
        return {"stages": [], "critical": [], "held": []}
    standings = stages.standings(state, _seconds_of)
    critical, ahead = [], state.listed
    while ahead:
        critical.append(
            max(ahead, key=lambda task: (standings[task.first_uid].chain, -standings[task.first_uid].stage))
        )
        ahead = [task for task in state.consumers.get(critical[-1].first_uid, ()) if task.is_listed]
    held = results.of_tasks(
        state,
        itertools.islice((task for task in state.listed if task in state.lacking and not task.is_done), MOST_FAILURES),
    )
    return {
        "stages": [[indices[task] for task in tasks] for tasks in stages.by_stage(state)],
        "critical": [indices[task] for task in critical],
        "held": [[each.name, each.blocked_by, each.waits_for] for each in held],
    }


def _seconds_of(task: TaskState) -> float:
    attempt = task.attempt
    return attempt.end - attempt.start if attempt and attempt.end else task.spec.needs.seconds


def _failure(result: TaskResult) -> list[Any]:
    words = f"{result.detail}\n{result.stderr or result.stdout}".strip()
    return [result.name, results.failure_in_words(result), result.attempts, result.job_id, words]


def _job(state: State, job: JobState, indices: dict[TaskState, int], origin: float, latest: float) -> list[Any]:
    """[id, host, submitted, began, ended, [[task, start, end, bar], ...]] in seconds from the origin."""
    submitted = job.created - origin
    # The node's clock may be behind the driver's, but a job cannot begin before it is submitted.
    node_origin = origin - max(0.0, job.created - (job.began or job.created))
    began = None if job.began is None else round(job.began - node_origin, 3)
    ended = job.exit.time - node_origin if job.exit else (job.closed or latest) - origin
    ended = max(ended, began or submitted)
    bars = []
    for number, attempt in sorted(job.attempts.items(), key=lambda item: item[1].start):
        task = state.task_at(job, number)
        if attempt.result is not TaskEnd.KEPT:
            end = attempt.end - node_origin if attempt.end else ended
            bars.append([indices[task], round(attempt.start - node_origin, 3), round(end, 3), _bar(attempt, job)])
    where = " ".join(filter(None, [state.labels.get(state.site_of(job)) if state.has_had_machines else "", job.host]))
    return [job.id, where, round(submitted, 3), began, round(ended, 3), bars]


def _bar(attempt: Attempt, job: JobState) -> _Bar:
    match attempt.result:
        case None:
            return _Bar.STOPPED if job.stage is Stage.CLOSED else _Bar.RUNNING
        case TaskEnd.OK:
            return _Bar.SUCCEEDED
        case TaskEnd.STOPPED | TaskEnd.REVOKED:
            return _Bar.STOPPED
    return _Bar.FAILED
