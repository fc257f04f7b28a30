"""What happened to a job that is over, and to each of its tasks. retries.py says what follows from it."""

from __future__ import annotations

import math
from collections.abc import Container
from typing import NamedTuple

from dispatcher.engine.rules import pools, retries
from dispatcher.engine.rules.policy import Policy
from dispatcher.model import Cause, Presence
from dispatcher.record.entries import Verdict
from dispatcher.record.last_words import tidied
from dispatcher.record.rows import JobState, TaskState
from dispatcher.record.state import State
from dispatcher.record.values import OWN_FAULTS, Attempt, Failure
from dispatcher.script.layout import ScriptEnd, TaskEnd, recall

_SCRIPT_SAYS: dict[ScriptEnd | None, Cause] = {
    ScriptEnd.SETUP_FAILED: Cause.SETUP,
    ScriptEnd.WALLTIME: Cause.TIME_LIMIT,
}
# For a script that was told to stop, if the scheduler does not say why.
_SIGNAL_SUGGESTS: dict[ScriptEnd | None, Cause] = {
    ScriptEnd.WARNED: Cause.TIME_LIMIT,
    ScriptEnd.PREEMPTED: Cause.PREEMPTED,
}
_SIGNAL_SPREAD = 1.0  # A scheduler's signal may reach a task, and end it, this long before the script hears it.
_KILLED = (137, 143)  # By SIGKILL or SIGTERM, so perhaps along with the job.
_OUTPUT_LINES = 5


class Evidence(NamedTuple):
    """What was read after a job had ended."""

    tags: Container[str] = ()
    output: str = ""  # The end of the job's own log.
    hint: Cause | None = None  # What that, or the job's absence, suggests.
    marks: int = 0  # Of the elements that succeeded, in a user's own array.
    movable: Container[TaskState] = ()  # Another site can run these, so they need not answer for this one.


def is_plainly_own_fault(job: JobState, attempt: Attempt, policy: Policy) -> bool:
    """Whether a task failed by itself, so that the scheduler could add nothing."""
    if attempt.result is TaskEnd.EXIT:
        return attempt.code not in _KILLED and not policy.for_profile(job.allocation.profile).raises_memory
    return attempt.result in OWN_FAULTS


def speaks_for_itself(job: JobState, policy: Policy) -> bool:
    """Whether the script's own events say all that there is to say."""
    if job.exit is None or not job.script_is_through:
        return False
    if job.exit.how is not ScriptEnd.DONE:
        return True
    failed = (each for each in job.attempts.values() if each.result is TaskEnd.EXIT)
    return all(is_plainly_own_fault(job, each, policy) for each in failed)


def needs_evidence(state: State, job: JobState, policy: Policy) -> bool:
    """Not if it never reached the scheduler, nor if every task has succeeded or has failed with a log of its own."""
    held = state.attempts_held_by(job)
    if not held or job.was_refused or not (job.id or job.claimed or job.pool):
        return False
    if not speaks_for_itself(job, policy):
        return True
    return not all(attempt and attempt.end and task.spec.errlog for task, attempt in held)


def marks_may_be_late(job: JobState, evidence: Evidence, now: float, policy: Policy) -> bool:
    """Whether nothing is amiss with a user's own array but marks that the disk may have yet to show."""
    if evidence.marks >= job.replicas or now >= job.since + policy.grace:
        return False
    return job.exit is not None and not (job.cause or job.stop or evidence.hint)


def outputs_may_be_late(job: JobState | None, now: float, policy: Policy) -> bool:
    return policy.traits.lags and job is not None and now - job.heard < policy.grace


def judge(state: State, job: JobState, evidence: Evidence, policy: Policy) -> tuple[Cause | None, list[Verdict]]:
    """Why the job ended early, if it did, and a verdict on each task that it still holds."""
    cause, held = cause_of_end(job, evidence, policy), state.attempts_held_by(job)
    progressed = job.progressed or any(task.tag in evidence.tags for task, _ in held)
    # If no task was at work, they all answer for the job's end. Otherwise a broken set-up would be retried for ever.
    all_answer = job.replicated or not (progressed or any(attempt for _, attempt in held))
    if job.pool and (cause is None or job.attempts):  # Its other tasks were only not its to take.
        all_answer = False
    on_a_bad_node = bool(job.gave_up_on) and pools.others_succeed(state, job)
    first_end = (
        min((each.end for each in job.attempts.values() if each.end), default=math.inf) if job.pool else math.inf
    )
    of_job = Failure(cause or Cause.LOST, job.code, 0, _last_words(job, evidence))
    verdicts = []
    for task, attempt in held:
        if task.tag in evidence.tags or (job.replicated and cause is None):
            verdicts.append(retries.after_success(task))
        elif task.is_recalled or (job.is_draining and (attempt is None or attempt.result is TaskEnd.REVOKED)):
            verdicts.append(retries.after_recall(task, None if job.is_draining else attempt))
        elif (
            attempt
            and attempt.result is TaskEnd.REVOKED
            and recall(job.name, task.number) not in state.runs[job.run].revoked
        ):
            verdicts.append(retries.starting_over(task))  # A record that has since been lost had revoked its tag.
        elif (attempt is None and task in evidence.movable and job.stop is not Cause.CANCELLED) or not (
            failure := _failure(task, job, attempt, cause, of_job, all_answer)
        ):
            verdicts.append(retries.for_free(task))
        elif attempt and on_a_bad_node and pools.may_be_the_nodes_fault(job, attempt):
            verdicts.append(retries.after_a_bad_node(task, failure, policy, attempt))
        elif attempt and _lost_little(attempt, failure.cause, first_end):
            verdicts.append(retries.after_cut_off(task, failure, policy, attempt))
        else:
            verdicts.append(retries.after_failure(task, failure, policy, attempt, progressed))
    return cause, verdicts


def _lost_little(attempt: Attempt, cause: Cause, first_end: float) -> bool:
    """Whether a task has saved its progress, or was not among the first of a job in a pool."""
    if attempt.saved and cause in (Cause.TIME_LIMIT, Cause.PREEMPTED, Cause.NODE_FAILURE, Cause.LOST):
        return True
    return cause is Cause.TIME_LIMIT and attempt.start >= first_end


def cause_of_end(job: JobState, evidence: Evidence, policy: Policy) -> Cause | None:
    """Why the job ended early, or None if it went through all its tasks. Each witness outranks the next."""
    how = job.exit.how if job.exit else None
    scheduler_says = job.cause if job.presence is Presence.ENDED else None
    if job.stop:
        return job.stop
    if job.id is None and not job.claimed:
        return Cause.WITHDRAWN  # It never reached the scheduler.
    if job.time_is_up and how is not ScriptEnd.DONE:
        return Cause.TIME_LIMIT
    if how in _SCRIPT_SAYS:
        return _SCRIPT_SAYS[how]
    if scheduler_says and (scheduler_says is not Cause.EXIT or job.replicated):
        return scheduler_says
    if job.replicated and _every_replica_succeeded(job, evidence, policy):
        return None
    if evidence.hint:
        return evidence.hint
    if how is ScriptEnd.DONE:
        return Cause.EXIT if job.replicated and not _script_succeeded(job, evidence) else None
    return policy.traits.terminated_cause if how is ScriptEnd.TERMINATED else _SIGNAL_SUGGESTS.get(how, Cause.LOST)


def _every_replica_succeeded(job: JobState, evidence: Evidence, policy: Policy) -> bool:
    # A scheduler also calls a job a success whose script ran nothing, or was stopped. So its word is
    # enough only where there is no channel to the job.
    scheduler_agrees = job.presence is Presence.ENDED
    if scheduler_agrees and not policy.traits.can_fence:
        return True
    return _script_succeeded(job, evidence) and (scheduler_agrees or job.replicas > 0)


def _script_succeeded(job: JobState, evidence: Evidence) -> bool:
    if job.exit is None:
        return False
    return job.exit.how is ScriptEnd.DONE and job.exit.status == 0 and evidence.marks >= job.replicas


def _failure(
    task: TaskState, job: JobState, attempt: Attempt | None, cause: Cause | None, of_job: Failure, all_answer: bool
) -> Failure | None:
    """What a task that has not succeeded answers for, if anything."""
    if cause in retries.NOBODYS_FAULT:
        return None
    if retries.cost_of(cause) is retries.Cost.FINAL:
        return of_job
    if attempt is None:
        return of_job if all_answer else None
    if attempt.result is TaskEnd.SPOILT:
        return None
    if attempt.result in OWN_FAULTS and not _went_down_with_its_job(job, attempt, cause):
        return Failure.of(attempt, "" if task.spec.errlog else of_job.detail)
    if attempt.result is not TaskEnd.OK:  # Else another replica failed, and the logs have its words.
        of_job = of_job._replace(words=attempt.words)
    if attempt.result not in OWN_FAULTS:
        return of_job
    if cause is Cause.OUT_OF_MEMORY:
        return of_job._replace(code=attempt.code, step=attempt.step)
    return of_job


def _went_down_with_its_job(job: JobState, attempt: Attempt, cause: Cause | None) -> bool:
    if cause in (None, Cause.EXIT) or attempt.result is not TaskEnd.EXIT:
        return False
    if job.exit and not job.exit.how.is_final and attempt.end and job.exit.time - attempt.end <= _SIGNAL_SPREAD:
        return True
    return attempt.code in _KILLED or cause is Cause.OUT_OF_MEMORY


def _last_words(job: JobState, evidence: Evidence) -> str:
    # When a task is killed, bash prints the runner's own function as the command that died.
    lines = [line for line in tidied(evidence.output).splitlines() if " _dp_command " not in line]
    if evidence.marks < job.replicas:
        lines.append(f"{evidence.marks} of the array's {job.replicas} elements succeeded")
    lines = lines[-_OUTPUT_LINES:]
    reason = job.reason or job.reason_at_stop
    if job.stop is not Cause.CANCELLED:
        reason = job.reason_at_stop or reason
    return "\n".join([reason, *lines] if reason else lines)
