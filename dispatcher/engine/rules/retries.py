"""What follows from how a task ended: what that costs it, whether it runs again, and with what."""

from __future__ import annotations

import copy
import itertools
import math
from enum import Enum

from dispatcher.engine.rules.policy import Policy
from dispatcher.model import Cause
from dispatcher.record.entries import Resend, RunThinned, Verdict
from dispatcher.record.rows import TaskState
from dispatcher.record.state import State
from dispatcher.record.values import Attempt, Failure, Phase, Raised
from dispatcher.resources import Resources
from dispatcher.script.layout import TaskEnd

LEAST_INTERRUPTIONS = 10
MOST_EXCUSES = 2
NOBODYS_FAULT = (Cause.WITHDRAWN, Cause.NO_ROOM)  # A job that ends so leaves no mark on its tasks.
_NEEDS_A_CHECKPOINT = "to go on where it was stopped, a task needs its restart files in checkpoint_files"


class Cost(Enum):
    NOTHING = "it runs again"
    RETRY = "it spends one of `retry_count` retries"
    INTERRUPTION = "it spends one of its interruptions, of which it has more, as they are not its fault"
    FINAL = "it fails until the next run"


# The first table in docs/failures.md. Any other cause costs a retry.
_COSTS = {
    Cause.PREEMPTED: Cost.INTERRUPTION,
    Cause.NODE_FAILURE: Cost.INTERRUPTION,
    Cause.CANCELLED: Cost.FINAL,
    Cause.QUEUE_TIMEOUT: Cost.FINAL,
    Cause.UNSCHEDULABLE: Cost.FINAL,
    Cause.CHANGED_INPUT: Cost.FINAL,
    Cause.UNREADABLE_OUTPUT: Cost.FINAL,
    Cause.UNWRITABLE_OUTPUT: Cost.FINAL,
}


def cost_of(cause: Cause | None, progressed: bool = False) -> Cost:
    """`progressed` means that the job had finished a task or a step."""
    if cause is None or (cause is Cause.TIME_LIMIT and progressed):
        return Cost.NOTHING
    return _COSTS.get(cause, Cost.RETRY)


def after_success(task: TaskState) -> Verdict:
    return Verdict.moving(task, Phase.FINISHED)._replace(attempts=task.attempts + 1)


def for_free(task: TaskState) -> Verdict:
    """For a task that had no part in its job's end."""
    return Verdict.moving(task, Phase.PENDING)


def starting_over(task: TaskState) -> Verdict:
    """For a task that succeeded, and whose result cannot be used through no fault of its own."""
    return for_free(task)._replace(resend=Resend.OWN, tag_number=task.tag_number + 1)


def for_good(task: TaskState, failure: Failure) -> Verdict:
    """It fails until the next run, which starts it over."""
    return starting_over(task)._replace(phase=Phase.FAILED, failure=failure)


def after_failure(
    task: TaskState, failure: Failure, policy: Policy, attempt: Attempt | None = None, progressed: bool = False
) -> Verdict:
    cost = cost_of(failure.cause, progressed)
    if attempt and attempt.result is TaskEnd.GONE_COMMON_INPUT:
        cost = Cost.INTERRUPTION  # Another task may have used the file up, as it is free to.
    if failure.cause is Cause.LOST_INPUT and task.attempts and attempt and attempt.result is TaskEnd.LOST_INPUT:
        cost = Cost.INTERRUPTION  # It was purged between two attempts.
    if task.failure and _is_alike(failure, task.failure):
        failure = failure._replace(repeats=task.failure.repeats + 1)
    has_met_it_before = task.failure is not None and task.failure.cause is failure.cause
    if failure.cause is Cause.TIME_LIMIT and has_met_it_before and attempt and not task.spec.checkpoints:
        failure = failure._replace(detail="\n".join(filter(None, [failure.detail, _NEEDS_A_CHECKPOINT])))
    if _is_hopeless(failure, policy.for_profile(task.spec.needs.profile)):
        cost = Cost.FINAL
    verdict = _charged(task, cost, failure.cause, policy)._replace(failure=failure)
    # A job that fails before its tasks start counts as an attempt of theirs, unless somebody gave it up.
    if task.phase is Phase.LIVE and (attempt or cost is not Cost.FINAL):
        verdict = verdict._replace(attempts=task.attempts + 1)
    return _with_lost_files(verdict, failure.cause, attempt)._replace(raised=_raised(task, failure.cause, policy))


def _is_alike(one: Failure, other: Failure) -> bool:
    if one.words is None or other.words is None:
        return False
    same_end = (one.cause, one.code, one.step) == (other.cause, other.code, other.step)
    return same_end and one.words.last_line == other.words.last_line


def _is_hopeless(failure: Failure, policy: Policy) -> bool:
    if failure.cause is Cause.EXIT and failure.code in policy.no_retry_on:
        return True
    if failure.cause is Cause.OUT_OF_DISK:  # Its next job would get the same limit.
        return True
    return failure.cause in (Cause.EXIT, Cause.MISSING_OUTPUT) and 0 < policy.max_same_failures <= failure.repeats


def after_recall(task: TaskState, attempt: Attempt | None) -> Verdict:
    """For a task that its user has taken out of its job."""
    return for_free(task)._replace(attempts=task.attempts + (attempt is not None))


def as_cancelled(task: TaskState) -> Verdict:
    return Verdict.moving(task, Phase.FAILED)._replace(failure=Failure(Cause.CANCELLED))


def after_cut_off(task: TaskState, failure: Failure, policy: Policy, attempt: Attempt) -> Verdict:
    """For a task that has saved its progress, or that a job in a pool began late as it seemed short enough."""
    verdict = for_free(task)._replace(attempts=task.attempts + 1, failure=failure)
    most = policy.for_profile(task.spec.needs.profile).max_continuations
    if not attempt.saved or task.attempts - task.attempts_before < most:
        return verdict
    detail = f"it has gone on from a checkpoint {most:,} times without ending, which is strategy.max_continuations"
    return verdict._replace(phase=Phase.FAILED, failure=failure._replace(detail=detail))


def after_failed_append(task: TaskState, detail: str, policy: Policy) -> Verdict:
    """Its tag stays, so its next job runs only the script. Without a shared disk, that job would have no files."""
    verdict = for_free(task) if policy.traits.jobs_share_a_disk else starting_over(task)
    return verdict._replace(phase=Phase.FAILED, failure=Failure(Cause.APPEND, detail=detail))


def after_a_bad_node(task: TaskState, failure: Failure, policy: Policy, attempt: Attempt) -> Verdict:
    """A few bad tasks in a row look like a bad node too, so this excuse does not last."""
    if task.interruptions >= MOST_EXCUSES:
        return after_failure(task, failure, policy, attempt)
    return for_free(task)._replace(attempts=task.attempts + 1, interruptions=task.interruptions + 1, failure=failure)


def _charged(task: TaskState, cost: Cost, cause: Cause, policy: Policy) -> Verdict:
    again = Verdict.moving(task, Phase.PENDING)
    if cost is Cost.NOTHING:
        return again
    if cost is Cost.INTERRUPTION and task.interruptions < max(LEAST_INTERRUPTIONS, 3 * policy.retries):
        return again._replace(interruptions=task.interruptions + 1)
    if cost is Cost.RETRY and task.retries_spent < policy.retries:
        return again._replace(retries_spent=task.retries_spent + 1)
    failed = Verdict.moving(task, Phase.FAILED)
    return failed if cause is Cause.CANCELLED else failed._replace(retries_spent=task.retries_spent + 1)


def _with_lost_files(verdict: Verdict, cause: Cause, attempt: Attempt | None) -> Verdict:
    """A new tag number voids the finished steps, and sends every input, even one that a neighbour sent before."""
    if cause is Cause.LOST_OUTPUT:
        return verdict._replace(resend=Resend.OWN, tag_number=verdict.tag_number + 1)
    if cause is not Cause.LOST_INPUT or attempt is None or attempt.result is TaskEnd.GONE_COMMON_INPUT:
        return verdict
    resend = Resend.OWN_AND_COMMON if attempt.result is TaskEnd.LOST_COMMON_INPUT else Resend.OWN
    # A first attempt has no steps to lose, and those of a folder that is gone went with it.
    if verdict.attempts == 1 or attempt.result is TaskEnd.LOST_FOLDER:
        return verdict._replace(resend=resend, tag_number=verdict.tag_number + 1)
    return verdict._replace(resend=resend)


def after_thinning(state: State, site: str) -> RunThinned:
    """What is not under way starts over. So does a task whose part of the common outputs cannot be checked.

    One that has left a checkpoint and a list of its files is let be, as its next job checks those.
    """
    between_jobs = (
        task for task in state.at(site, state.tasks.values()) if not task.is_done and task.phase is not Phase.LIVE
    )
    waiting = (task for task in between_jobs if not (task.checkpoint.is_remote and task.checkpoint.size))
    done = (task for task in state.tasks.values() if task.is_done)
    unchecked = [task.uid for task in done if task.part and task.part.due and task.part.expected is None]
    return RunThinned({task.uid: task.tag_number + 1 for task in waiting}, unchecked, site)


# Raising memory and time.


def raised_now(task: TaskState, policy: Policy) -> Raised:
    """What the task's next job gets. A changed allocation starts afresh."""
    allocation = policy.for_profile(task.spec.needs.profile).allocation
    return task.raised if task.raised.allocation == allocation else Raised(allocation)


def _raised(task: TaskState, cause: Cause, policy: Policy) -> Raised:
    """A factor applies only to a job that had what the user asks for now, and found it too little."""
    raised, policy = task.raised, policy.for_profile(task.spec.needs.profile)
    if raised.allocation != policy.allocation:
        return raised
    if cause is Cause.OUT_OF_MEMORY and policy.raises_memory:
        return raised._replace(memory=raised.memory + 1)
    if cause is Cause.TIME_LIMIT and policy.raises_walltime:
        return raised._replace(walltime=raised.walltime + 1)
    return raised


def apply_factors(resources: Resources, raised: Raised) -> Resources:
    result, strategy = copy.copy(resources), resources.strategy
    if raised.memory and resources.memory_mib:
        result.memory = f"{math.ceil(resources.memory_mib * strategy['memory_factor'] ** raised.memory)}M"
    if raised.walltime and resources.walltime_seconds:
        result.walltime = f"{math.ceil(resources.walltime_seconds * strategy['walltime_factor'] ** raised.walltime)}s"
    return result


# Stopping a run that is broken as a whole.


def tasks_on_trial(state: State, policy: Policy) -> set[TaskState]:
    """The first `max_initial_failures` tasks, if they have all failed and none has succeeded. The rest then wait."""
    if state.proven or len(state.tried) < policy.max_initial_failures:
        return set()
    first = {state.versions[each] for each in itertools.islice(state.tried, policy.max_initial_failures)}
    return first if all(_has_failed(task) for task in first) else set()


def _has_failed(task: TaskState) -> bool:
    if task.cancel or (task.attempt and task.attempt.saved and task.attempt.result is not TaskEnd.EXIT):
        return False
    return task.retries_spent > 0 or task.is_failing
