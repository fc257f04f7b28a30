"""What Slurm's states, reasons and messages mean."""

from __future__ import annotations

import re

from dispatcher.errors import QueueFullError, RemoteError, TryLaterError, UnknownOutcomeError, UserLimitError
from dispatcher.machines.scheduler import any_of
from dispatcher.model import Cause, Observation, Presence

WAITING = {
    "PENDING",
    "CONFIGURING",
    "REQUEUED",
    "REQUEUE_FED",
    "REQUEUE_HOLD",
    "RESV_DEL_HOLD",
    "SPECIAL_EXIT",
}
ENDED = {
    "COMPLETED": None,
    "FAILED": Cause.EXIT,
    "CANCELLED": Cause.CANCELLED,
    "TIMEOUT": Cause.TIME_LIMIT,
    "DEADLINE": Cause.TIME_LIMIT,
    "OUT_OF_MEMORY": Cause.OUT_OF_MEMORY,
    "BOOT_FAIL": Cause.NODE_FAILURE,
    "NODE_FAIL": Cause.NODE_FAILURE,
    "PREEMPTED": Cause.PREEMPTED,
}
NEVER_STARTS = (
    r"DependencyNeverSatisfied|Partition(TimeLimit|NodeLimit|Config)|(QOS|Account)NotAllowed"
    r"|Max\w+Per(Job|Node)|MaxMemPerLimit"  # The request itself is over a limit.
)
MAY_MEAN_NODES_ARE_DOWN = "PartitionNodeLimit"
# A node may yet get the feature, and some of the minimums count what the job is given and not what it asks for.
MAY_NEVER_START = r"BadConstraints|QOSMin|Invalid(Account|QOS)"

# A step that ends writes a like line with STEP for JOB, which says nothing of its job.
_JOB = r"\*\*\* JOB \S+ ON \S+ CANCELLED AT \S+"
LAST_WORDS = {
    rf"{_JOB} DUE TO TIME LIMIT": Cause.TIME_LIMIT,
    rf"{_JOB} DUE TO PREEMPTION": Cause.PREEMPTED,
    rf"{_JOB} DUE TO NODE FAILURE": Cause.NODE_FAILURE,
    "oom.kill|Exceeded job memory limit": Cause.OUT_OF_MEMORY,
    rf"{_JOB}( DUE to SIGNAL [^*]*)? \*\*\*": Cause.CANCELLED,
}

# From the list in Slurm's slurm_errno.c, and the reasons of its accounting policy. The others are permanent.
REFUSALS = (
    (
        any_of(
            "Socket timed out on send/recv operation",
            "Zero Bytes were transmitted or received",
            "Unexpected missing socket error",
            "Unexpected message received",
            "Insane message length",
            "Header lengths are longer than data received",
            "send failure",
            "receive failure",
            "shutdown failure",
            "Connection timed out",
            "Connection reset",
            "Connection closed",
        ),
        UnknownOutcomeError,
    ),
    (any_of("AssocMaxSubmitJobLimit", "QOSMaxSubmitJobPerUserLimit"), UserLimitError),
    (
        any_of("MaxSubmitJob", "GrpSubmitJob", "MaxJobCount", "temporarily unable", "temporarily unavailable"),
        QueueFullError,
    ),
    (any_of("Unable to create job record, try again", "queue full"), QueueFullError),
    (
        any_of(
            "connect failure",
            "Communication connection failure",
            "Connection rejected by handler",
            "Process is shutting down",
            "standby mode",
            "Rate limit exceeded",
            "System submissions disabled",
            "presently disabled",
            "Requested nodes are busy",
            "inactive or drain",
            "Partition in DOWN state",
            "Requested partition configuration not available now",
            "Requested reservation not usable now",
            "Licenses currently unavailable",
            "I/O error writing script/environment to file",
            "Protocol authentication error",
            "Authentication credential expired",
            "Unable to connect to database",
            "problem talking to the database",
        ),
        TryLaterError,
    ),
    # For a directive that it cannot read, sbatch exits with 255, as it does when it is cut off.
    (r"sbatch: (error: )?(invalid|unrecognized|unable to open file|option |.* is not a valid)", RemoteError),
)


def observe(job_id: str, state: str, reason: str, partitions: str = "") -> Observation:
    words = state if reason in ("", "None") else f"{state} ({reason})"
    if state in ENDED:
        requeues = ENDED[state] in (Cause.PREEMPTED, Cause.NODE_FAILURE)
        return Observation(job_id, Presence.ENDED, words, ENDED[state], may_return=requeues)
    if state not in WAITING:
        return Observation(job_id, Presence.RUNNING, "" if state == "RUNNING" else words)
    if re.search(NEVER_STARTS, reason):
        # With several partitions, the reason is that of only one of them.
        return Observation(job_id, Presence.WAITING, words, Cause.UNSCHEDULABLE, may_return="," in partitions)
    if re.search(MAY_NEVER_START, reason):
        return Observation(job_id, Presence.WAITING, words, Cause.UNSCHEDULABLE, may_return=True)
    return Observation(job_id, Presence.WAITING, words)
