"""What to do next with one job, by its stage. docs/architecture.md has the diagram."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from dispatcher.engine.rules import pools, verdicts
from dispatcher.engine.rules.policy import Policy
from dispatcher.model import Cause, Presence
from dispatcher.record.rows import JobState, TaskState
from dispatcher.record.state import State
from dispatcher.record.values import Stage

CANCEL_AGAIN_AFTER = 30
STOP_GRACE = 5  # Little is expected of a job that was stopped, and somebody may be waiting.


class Verb(Enum):
    FENCE = "take the claim, so that the script can never start"
    WITHDRAW = "fence a queued job, and stop it if that worked"
    STOP = "record the decision to stop it"
    CANCEL = "tell the scheduler"
    RECEIVE = "fetch what the service kept of it"
    RECLAIM = "try for the claims of the tasks on its list that no job is known to have taken"
    CLOSE = "read what it left, and judge its tasks"
    GIVE_UP = "end the session: only the user can tell whether it exists"


class Move(NamedTuple):
    verb: Verb
    cause: Cause | None = None


class Receipt(NamedTuple):
    """What came of asking a service for an ended job's files."""

    found: bool | None  # None while the download is under way.
    time: float


@dataclass(frozen=True)
class Moment:
    """What the driver knows that the record does not."""

    now: float = 0
    queried: float = 0  # When the last query that succeeded began. Only such a query makes time count.
    read: float = 0  # When the last reading of events that succeeded began.
    scheduler_is_away: bool = False
    cancelled: Mapping[str, float] = field(default_factory=dict)  # When the scheduler was told, by job.
    close_after: Mapping[str, float] = field(default_factory=dict)  # For jobs whose marks may be late.
    receipts: Mapping[str, Receipt] = field(default_factory=dict)
    room: Mapping[str, int] = field(default_factory=dict)  # The most jobs that may be submitted now, by profile.
    queue_full: Container[str] = ()  # For these profiles.
    busy: bool = False  # With a transfer or a callback.
    cancelling: bool = False
    expects_more: bool = False  # Tasks may yet be fed to its pools.
    has_ungrouped: bool = False  # Pending tasks that are not in the backlog.


@dataclass(frozen=True)
class Demand:
    """Which tasks are still wanted."""

    state: State
    has_enough: bool = False  # By `ratio_unfinished`.
    on_trial: Container[TaskState] = ()  # If there are any, the others are to wait.
    outlooks: Mapping[str, pools.Outlook] = field(default_factory=dict)  # By pool.


def next_move(job: JobState, demand: Demand, policy: Policy, moment: Moment) -> Move | None:
    move = _by_stage(job, demand, policy, moment)
    if job.pool and move and move.verb is Verb.CLOSE:
        if not moment.cancelling and lingers(job, demand, policy):
            return None
        if pools.open_tasks_of(demand.state, job):
            return Move(Verb.RECLAIM)
    return move


def lingers(job: JobState, demand: Demand, policy: Policy) -> bool:
    if job.pool not in demand.outlooks:
        return False
    cause = verdicts.cause_of_end(job, verdicts.Evidence(), policy)
    return pools.should_linger(demand.state, job, cause, demand.outlooks[job.pool])


def _by_stage(job: JobState, demand: Demand, policy: Policy, moment: Moment) -> Move | None:
    match job.stage:
        case Stage.UNCONFIRMED:
            move = _give_up(job, policy, moment)
        case Stage.QUEUED | Stage.REQUEUED:
            move = _stop_if_unwanted(job, demand, policy) or _withdraw_if_due(job, demand, policy, moment)
        case Stage.RUNNING:
            move = _stop_if_unwanted(job, demand, policy)
        case Stage.VANISHED:
            move = _while_vanished(job, policy, moment)
        case Stage.ENDED:
            move = _once_ended(job, policy, moment)
        case Stage.STOPPING:
            return _while_stopping(job, policy, moment)
        case Stage.CLOSED:
            return None
    # A cancel stops every job, but one that is about to be closed keeps the cause that it has.
    if moment.cancelling and (move is None or move.cause):
        return Move(Verb.STOP, Cause.CANCELLED)
    return move


def _give_up(job: JobState, policy: Policy, moment: Moment) -> Move | None:
    """The job has been looked up, and the machine has said why it cannot tell."""
    return Move(Verb.GIVE_UP) if job.reason and _has_waited(job, policy.grace, moment) else None


def _stop_if_unwanted(job: JobState, demand: Demand, policy: Policy) -> Move | None:
    if job.is_draining and job.stage is not Stage.RUNNING:
        return Move(Verb.WITHDRAW if _could_still_start(job, policy) else Verb.STOP, Cause.WITHDRAWN)
    state, held = demand.state, demand.state.held_by(job)
    if (pool := state.pool_of(job)) and not demand.has_enough:
        # A job that is running may have taken a task since it was last heard of, and leaves by itself.
        if pool.open or job.awaits_tasks or job.stage is Stage.RUNNING or (job.claimed and held):
            return None
        return Move(Verb.WITHDRAW if _could_still_start(job, policy) else Verb.STOP, Cause.WITHDRAWN)
    if not all(task.is_replaced or task.is_recalled or (demand.has_enough and task.is_listed) for task in held):
        return None
    # A script that has begun and has no task left is let to reach its end, for the sake of `append_script`.
    if not held and (job.stage is Stage.RUNNING or (job.claimed and all(task.is_done for task in state.members(job)))):
        return None
    return Move(Verb.STOP, Cause.WITHDRAWN)


def _withdraw_if_due(job: JobState, demand: Demand, policy: Policy, moment: Moment) -> Move | None:
    queue_timeout = policy.for_profile(job.allocation.profile).queue_timeout
    if job.cause is Cause.UNSCHEDULABLE and has_old_resources(job, policy):
        cause = Cause.WITHDRAWN  # The user may have mended what was in its way.
    elif job.cause and not job.may_return and _has_waited(job, policy.grace, moment):
        cause = job.cause  # The scheduler says that it can never start.
    elif queue_timeout and _has_waited(job, queue_timeout, moment):
        cause = Cause.QUEUE_TIMEOUT
    elif (
        demand.on_trial
        and job.stage is Stage.QUEUED
        and not any(task in demand.on_trial for task in demand.state.members(job))
    ):
        cause = Cause.WITHDRAWN
    else:
        return None
    if not all(task.is_listed or task.is_replaced for task in demand.state.held_by(job)):
        return None  # It holds a task that is not this request's to give up.
    return Move(Verb.WITHDRAW if _could_still_start(job, policy) else Verb.STOP, cause)


def has_old_resources(job: JobState, policy: Policy) -> bool:
    """Whether the scheduler would be asked for something else now."""
    now = policy.for_profile(job.allocation.profile)
    return job.raised.allocation != now.allocation or job.allocation.terms not in ("", now.terms)


def _while_vanished(job: JobState, policy: Policy, moment: Moment) -> Move | None:
    graced = _has_waited(job, policy.grace, moment)
    if _could_still_start(job, policy):
        # An id that is not listed may only be late, and fencing would lose its place in the queue.
        return Move(Verb.FENCE) if job.id is None or graced else None
    return _close(job, policy, moment) if graced else None


def _once_ended(job: JobState, policy: Policy, moment: Moment) -> Move | None:
    if job.fenced or verdicts.speaks_for_itself(job, policy):
        return _close(job, policy, moment)
    # From here on the scheduler's word is needed, as for a task that may have run out of memory.
    if job.presence is Presence.RUNNING:
        return None
    if job.presence is Presence.WAITING or job.may_return:
        return _close(job, policy, moment) if _has_waited(job, policy.grace, moment) else None
    return _once_out_of_the_queue(job, policy.grace, policy, moment)


def _while_stopping(job: JobState, policy: Policy, moment: Moment) -> Move | None:
    if job.fenced or verdicts.speaks_for_itself(job, policy):
        return _close(job, policy, moment)
    if job.presence is Presence.UNCONFIRMED:
        if moment.scheduler_is_away and _could_still_start(job, policy):
            return Move(Verb.FENCE)  # There is no need to know its id if it can never start.
        return _give_up(job, policy, moment)
    if not job.is_in_queue:
        return _once_out_of_the_queue(job, min(policy.grace, STOP_GRACE), policy, moment)
    if job.name not in moment.cancelled:
        return Move(Verb.CANCEL)
    if job.presence is Presence.RUNNING and job.exit:
        return _close(job, policy, moment)
    if job.presence is Presence.WAITING and job.stop is Cause.CANCELLED and moment.scheduler_is_away:
        return _close(job, policy, moment)  # The scheduler took the cancel, and only cannot confirm it.
    return Move(Verb.CANCEL) if moment.queried >= moment.cancelled[job.name] + CANCEL_AGAIN_AFTER else None


def _once_out_of_the_queue(job: JobState, grace: float, policy: Policy, moment: Moment) -> Move | None:
    if _could_still_start(job, policy):
        return Move(Verb.FENCE)
    if job.presence is Presence.GONE and moment.queried < job.heard and not moment.scheduler_is_away:
        return None  # Its script has spoken since it was last looked for, so it may be back in the queue.
    all_is_written = job.presence is Presence.ENDED and not job.may_return and not policy.traits.lags
    return _close(job, policy, moment) if job.exit or all_is_written or _has_waited(job, grace, moment) else None


def _close(job: JobState, policy: Policy, moment: Moment) -> Move | None:
    """Close the job, once all that it left can be read."""
    if moment.now < moment.close_after.get(job.name, 0):
        return None
    if policy.traits.needs_receiving and job.presence is Presence.ENDED:
        receipt = moment.receipts.get(job.name)
        grace = min(policy.grace, STOP_GRACE) if job.stop else policy.grace
        if receipt is None:
            return Move(Verb.RECEIVE)
        if receipt.found is None:
            return None
        if not receipt.found and receipt.time < job.since + grace:  # Its files may only be late.
            return Move(Verb.RECEIVE) if moment.queried > receipt.time else None
    return Move(Verb.CLOSE)


def _could_still_start(job: JobState, policy: Policy) -> bool:
    return policy.traits.can_fence and not job.claimed and not job.fenced


def _has_waited(job: JobState, seconds: float, moment: Moment) -> bool:
    return moment.queried - job.since >= seconds
