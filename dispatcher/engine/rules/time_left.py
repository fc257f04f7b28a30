"""How long a run still has to go, where that can be known."""

from __future__ import annotations

from collections import defaultdict

from dispatcher.engine.rules.room import our_jobs
from dispatcher.record.rows import JobState, TaskState
from dispatcher.record.state import State
from dispatcher.record.values import Phase, Stage

_OVERDUE = 2  # A task that has run this many times its estimate shows that nothing is known.


def estimate(state: State, now: float, jobs_start_at_once: bool) -> float | None:
    """In seconds from `now`, a time of day. Nobody knows when a queued job starts, so none may be needed."""
    slots: dict[str, int] = defaultdict(int)  # By pool, or by job.
    for job in our_jobs(state):
        if job.stage is Stage.RUNNING and job.claimed:
            slots[job.pool or job.name] += max(1, job.allocation.slots)
    if not slots or state.lacking or (state.counts[Phase.PENDING] and not jobs_start_at_once):
        return None
    usual = _mean_times(state)
    work: dict[str | None, float] = defaultdict(float)
    longest = 0.0
    for task in (each for each in state.listed if each.phase in (Phase.PENDING, Phase.LIVE)):
        holder = state.job_of(task) if task.phase is Phase.LIVE else None
        crew = (holder.pool or holder.name) if holder else None
        left = _left_of(task, holder, usual.get(task.spec.needs.profile), now)
        if left is None or (crew is not None and crew not in slots):
            return None
        work[crew] += left
        longest = max(longest, left)
    of_crews = [seconds / slots[crew] for crew, seconds in work.items() if crew is not None]
    return max(longest, sum(work.values()) / sum(slots.values()), *of_crews)


def _mean_times(state: State) -> dict[str, float]:
    """By profile. A task's last attempt is all of it only if it keeps nothing between attempts."""
    times = defaultdict(list)
    for task in state.listed:
        attempt = task.attempt if task.is_done else None
        if attempt and attempt.end and not (task.spec.checkpoints and task.attempts > 1):
            times[task.spec.needs.profile].append(attempt.end - attempt.start)
    return {profile: sum(each) / len(each) for profile, each in times.items()}


def _left_of(task: TaskState, holder: JobState | None, usual: float | None, now: float) -> float | None:
    seconds = task.spec.needs.seconds or usual
    if seconds is None or (task.spec.checkpoints and task.attempts):
        return None
    attempt = holder.attempts.get(task.number) if holder else None
    ran = max(0, now - attempt.start) if attempt and attempt.end is None else 0
    return None if ran > _OVERDUE * seconds + 1 else max(0, seconds - ran)
