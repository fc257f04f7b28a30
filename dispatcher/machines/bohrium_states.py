"""What Bohrium's status and error text say about a job. Pure."""

from __future__ import annotations

import re

from dispatcher.contexts.bohrium.api import Job
from dispatcher.model import Cause, Observation, Presence

FAILED, PENDING, RUNNING, FINISHED, SCHEDULING, STOPPING, STOPPED, TERMINATING, KILLING, UPLOADING, WAIT = range(-1, 10)
_NAMES = "Failed Pending Running Finished Scheduling Stopping Stopped Terminating Killing Uploading Wait"
_STATES: dict[int | None, str] = dict(enumerate(_NAMES.split(), FAILED))
ENDINGS = {FINISHED: None, FAILED: Cause.EXIT, STOPPED: Cause.CANCELLED}
LEAVING = (UPLOADING, STOPPING, TERMINATING, KILLING)
_CAUSES = {
    Cause.PREEMPTED: r"\bspot\b|preempt|reclaim|抢占|回收",
    Cause.OUT_OF_MEMORY: r"\boom|out of memory|内存不足",
    Cause.TIME_LIMIT: r"max.?run.?time|time limit|运行超时",
}
TERMINATED = "the job is Finished with no word of its script's end, so it was terminated on the platform"


def observation(job: Job) -> Observation:
    if job.status in (PENDING, SCHEDULING, WAIT):
        return Observation(job.id, Presence.WAITING, job.error or name_of(job))
    if job.status is None or job.status not in ENDINGS:
        return Observation(job.id, Presence.RUNNING, "" if job.status == RUNNING else name_of(job))
    if job.status == FINISHED:
        return Observation(job.id, Presence.ENDED, code=job.code)
    cause = _cause_in(job.error) or ENDINGS[job.status]
    return Observation(job.id, Presence.ENDED, job.error or name_of(job), cause, job.code)


def _cause_in(words: str) -> Cause | None:
    return next((cause for cause, pattern in _CAUSES.items() if re.search(pattern, words, re.I)), None)


def deleted(job_id: str) -> Observation:
    return Observation(job_id, Presence.ENDED, "it was deleted", Cause.CANCELLED)


def name_of(job: Job) -> str:
    return _STATES.get(job.status, f"status {job.status}")


def cause_of_stop(output: str) -> Cause | None:
    """For a job whose output ends in `TERMINATED` and the platform's error text."""
    _, was_stopped, why = output.rpartition(TERMINATED)
    return (_cause_in(why) or Cause.CANCELLED) if was_stopped else None
