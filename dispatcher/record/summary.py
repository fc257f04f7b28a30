"""A run in brief. For a large run the driver keeps a copy beside the record, as replaying takes seconds."""

from __future__ import annotations

import contextlib
import json
import time
from typing import Any

from dispatcher._version import __version__
from dispatcher.helpers import shared_disk
from dispatcher.record import results
from dispatcher.record.journal import FORMAT
from dispatcher.record.record import Record
from dispatcher.record.rows import JobState
from dispatcher.record.state import State
from dispatcher.record.values import Stage
from dispatcher.result import TaskResult

LARGE_RUN = 10_000
PAUSE = 3.0  # Between a live driver's copies; one that is several times older counts for nothing.


def of(state: State, details: bool = False, unlisted: bool = False) -> dict[str, Any]:
    summary = {
        "created": state.created,
        "name": state.name,
        "state": state.ending.value if state.ending else "interrupted",
        "machine": machines_of(state),
        "remote": ", ".join(f"{run.address.partition(' ')[2]} ({run.id})" for run in state.open_runs.values()) or None,
        "began": state.began,
        "leftovers": [
            {"location": lot.location, "files": lot.files, "size": lot.size, "until": lot.until}
            for run in state.runs.values()
            if (lot := run.lot) and not run.is_to_clean
        ],
        "counts": results.counts_of(state),
        "machines": results.counts_by_machine(state),
        "unlisted_results": len(results.unlisted_results(state)),
        "reasons": results.reasons_of(state),
        "failures": _grouped(results.failures_of(state)),
        "failed_attempts": _grouped(results.failed_attempts_of(state)),
        "left_out": results.left_out(state),
        "blocked": results.blocked_by_failure(state),
        "unready": sum(task.is_listed and not task.is_done for task in state.lacking),
        "jobs": [_job(state, each) for each in (state.jobs if details else state.live).values()],
    }
    return {**summary, "tasks": [vars(task) for task in results.all_of(state, unlisted)]} if details else summary


def machines_of(state: State) -> str | None:
    if state.settings is None:
        return None
    return " + ".join(site.label for site in state.settings.sites if not site.is_dropped) or str(
        state.settings.machine["batch_type"]
    )


def save(record: Record) -> None:
    if record.writable and len(record.state.listed) >= LARGE_RUN:
        draft = record.path.with_suffix(".summary-part")
        with contextlib.suppress(OSError):  # Without it, `status` is only slower.
            draft.touch(0o600)
            draft.write_text(json.dumps([_version(record), time.time(), of(record.state)]))
            draft.replace(record.path.with_suffix(".summary"))


def load(record: Record) -> dict[str, Any] | None:
    """The saved copy, if it is of the record as it is, or a live driver has only just written it."""
    with contextlib.suppress(OSError, ValueError):
        version, written, summary = json.loads(record.path.with_suffix(".summary").read_text())
        recent = version[0] == _version(record)[0] and 0 <= time.time() - written < 3 * PAUSE and record.driver.holder()
        if recent or version == _version(record):
            return dict(summary)
    return None


def _version(record: Record) -> list[object]:
    status = shared_disk.status(record.path)
    return [f"{__version__} {FORMAT}", status.st_size, status.st_mtime_ns]


def _grouped(failures: list[TaskResult]) -> list[dict[str, Any]]:
    return [
        {"cause": cause, "tasks": [each.name for each in group], "example": results.example_of(group[0])}
        for cause, group in results.by_kind(failures).items()
    ]


def _tasks_in(state: State, job: JobState) -> int:
    if not job.pool:
        return len(job.members)
    return len({*state.held_by(job), *(state.task_at(job, number) for number in job.attempts)})


def _job(of_record: State, job: JobState) -> dict[str, Any]:
    state, reason, ended = job.presence.value, job.reason, job.closed
    if job.stage is Stage.CLOSED:
        state, reason = "ended", job.cause.value if job.cause else ""
    if job.exit and job.stage is not Stage.REQUEUED:
        ended = job.exit.time
    return {
        "name": job.name,
        "id": job.id,
        "state": state,
        "reason": reason,
        "tasks": _tasks_in(of_record, job),
        "machine": of_record.labels.get(of_record.site_of(job), ""),
        "host": job.host,
        "submitted": job.created,
        "began": job.began,
        "ended": ended,
    }
