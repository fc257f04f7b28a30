"""What the states of a Batch job and of its tasks mean. Each Batch task is one of this package's jobs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dispatcher.model import Cause, Observation, Presence

STOPPING = ("CANCELLATION_IN_PROGRESS", "DELETION_IN_PROGRESS")
WAITING = ("QUEUED", "SCHEDULED")
ALIVE = (*WAITING, "RUNNING", *STOPPING)
ENDED = ("SUCCEEDED", "FAILED", "CANCELLED")
TASK_ENDED = ("SUCCEEDED", "FAILED", "UNEXECUTED")

_OTHER_FAILURE = 50000
_RESERVED = {
    50001: Cause.PREEMPTED,
    50002: Cause.NODE_FAILURE,  # The VM stopped reporting,
    50003: Cause.NODE_FAILURE,  # was rebooted,
    50004: Cause.LOST,  # (The task stopped answering, which may be its own doing.)
    50005: Cause.TIME_LIMIT,
    50006: Cause.NODE_FAILURE,  # or was recreated.
}
_KILLED = (0, 137, 143, _OTHER_FAILURE)


def of(job_or_task: Any) -> str:
    """The state's name. One that is newer than the library comes as a number."""
    state = job_or_task.status.state
    return str(getattr(state, "name", f"state {state}"))


def trouble(job: Any) -> str:
    """Batch's latest words on a job, unless they only repeat its state."""
    events = job.status.status_events
    words = str(events[-1].description) if events else ""
    return "" if words.startswith("Job state is set") and of(job) != "FAILED" else words


def observe(job_id: str, job: Any, tasks: Mapping[int, Any], index: int) -> Observation:
    """`tasks` may be empty: they are listed late, and never if no VM could be made."""
    whole, task = of(job), tasks.get(index)
    own = "" if task is None else of(task)
    if "SUCCEEDED" in (own, whole):
        return Observation(job_id, Presence.ENDED, "SUCCEEDED", None, 0)
    if own == "FAILED":
        return _failed(job_id, task, cancelled=whole in (*STOPPING, "CANCELLED"))
    if whole == "CANCELLED":
        return Observation(job_id, Presence.ENDED, whole, Cause.CANCELLED)
    if whole == "FAILED":
        reason = trouble(job) or whole
        if own == "RUNNING":  # The two disagree, and it may still be at work.
            return Observation(job_id, Presence.ENDED, reason, Cause.LOST, may_return=True)
        others = {of(each) for each in tasks.values()}
        if "FAILED" in others:  # Another job answers for this one's never having started.
            return Observation(job_id, Presence.ENDED, reason, Cause.WITHDRAWN)
        return Observation(job_id, Presence.ENDED, reason, Cause.LOST if "SUCCEEDED" in others else Cause.UNSCHEDULABLE)
    if own in ("PENDING", "ASSIGNED", "UNEXECUTED") or (not own and whole in WAITING):
        return Observation(job_id, Presence.WAITING, trouble(job) or (own if whole == "RUNNING" else whole))
    state = own if own and whole == "RUNNING" else whole
    return Observation(job_id, Presence.RUNNING, "" if state == "RUNNING" else state)


def deleted(job_id: str) -> Observation:
    """Batch keeps a job for 60 days after its end unless somebody deletes it. A new one may just be listed late."""
    return Observation(job_id, Presence.ENDED, "the job was deleted", Cause.CANCELLED, may_return=True)


def _failed(job_id: str, task: Any, cancelled: bool) -> Observation:
    events = list(task.status.status_events)
    event = next((each for each in reversed(events) if each.task_execution.exit_code), events[-1] if events else None)
    code, reason = (0, "") if event is None else (event.task_execution.exit_code, event.description)
    if code in _RESERVED:
        cause = _RESERVED[code]
    elif cancelled and code in _KILLED:
        cause = Cause.CANCELLED
    else:
        cause = Cause.EXIT
    return Observation(job_id, Presence.ENDED, reason or "FAILED", cause, code if 0 < code < _OTHER_FAILURE else None)
