"""What it means when the scheduler no longer lists a job.

By itself, nothing: the listing may be late, or the job may have ended and been forgotten. Absence is never success.
It means a cancel only where the scheduler would otherwise have been sure to list the job.
"""

from __future__ import annotations

from collections.abc import Iterable

from dispatcher.engine.rules.policy import Policy
from dispatcher.model import Cause, Presence
from dispatcher.record.entries import Sighting
from dispatcher.record.rows import JobState


def sighting_of_absence(job: JobState, now: float, listed_until: float) -> Sighting:
    """`listed_until` is the earliest time at which the scheduler could have forgotten the job by itself."""
    if job.presence is Presence.ENDED or job.presence is Presence.GONE:
        return Sighting.last_of(job)  # What the scheduler said before it forgot the job still holds.
    if now < listed_until and not job.stop:
        return Sighting(job.name, job.id, Presence.ENDED, "it was deleted", Cause.CANCELLED)
    return Sighting(job.name, job.id, Presence.GONE)


def was_cancelled_in_the_queue(job: JobState, others: Iterable[JobState], output: str, policy: Policy) -> bool:
    """Whether a job that left no trace of a start is gone from an array whose other jobs the scheduler has kept."""
    if not policy.traits.forgets_cancelled_elements or job.size == 1 or job.id is None:
        return False
    if job.claimed or output or job.presence is not Presence.GONE:
        return False
    return any(other.launch == job.launch and other.presence is not Presence.GONE for other in others)
