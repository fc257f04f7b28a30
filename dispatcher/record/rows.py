"""The rows that a record's state is made of. They hold plain values, and refer to each other by id or by name."""

from __future__ import annotations

import functools
import sys
from typing import TypeVar, cast

import msgspec

from dispatcher.model import Cause, Input, KeptResult, Presence, TaskSpec
from dispatcher.record.values import (
    NO_CHECKPOINT,
    Allocation,
    Attempt,
    Cancel,
    Checkpoint,
    Exit,
    Failure,
    Feeding,
    Files,
    KeptLot,
    LogOffset,
    Phase,
    Raised,
    Stage,
    Unstored,
)

T = TypeVar("T")


class _Row(msgspec.Struct, eq=False, array_like=True, gc=False):
    """Equal only to itself, so it can be a key. It is in no circle, so the garbage collector need not know it."""


class Part(_Row):
    """A task's part of the common outputs. Paths are relative to the work dir."""

    patterns: tuple[str, ...]  # The common outputs that its job knew of.
    due: bool = True  # It has not come home yet.
    is_lost: bool = False
    is_old: bool = False  # Its version has been dropped, and it has yet to be judged.
    wrote: dict[str, float] = {}  # The files that changed while it ran, and when.
    expected: tuple[str, ...] | None = None  # Those of its last attempt, if its job reported them.
    tried: tuple[str, ...] | None = ()  # Those of its earlier attempts; None if one of them did not report.
    created: tuple[str, ...] = ()  # Those of them that are known not to have been there when it started.
    files: Files = ()  # As they came home.
    maybe: int = 0  # In `State.shared_parts`: the files that came with them, and may be any task's.


class TaskState(_Row):
    """One version of a task. An edit makes a new one, with the same `first_uid`."""

    id: int  # Its place in `State.versions`.
    uid: str  # Its tree and its hash. Entries use this.
    first_uid: str
    spec: TaskSpec
    phase: Phase = Phase.PENDING
    moved_at: int = 0  # After how many of the state's changes it entered that phase.
    position: int | None = None  # In the latest task list, if it is in it.
    last_index: int = -1  # In the latest whole list that it was in. That tells twins apart.

    # Its latest job.
    job: str | None = None
    number: int = 0  # In that job's events. Negative if only its claim has shown that the job took it.
    job_created: float = 0.0
    env: str = ""  # The environment that it ran in.
    raised: Raised = Raised()

    # How it has fared.
    attempt: Attempt | None = None  # The latest one that really ran.
    attempts: int = 0
    files: Files = ()  # Its result, or after a failure its logs.
    noticed: tuple[str, ...] | None = None  # In `State.notices`: what it may read without having declared it.
    completed: bool = False  # Its result belongs to a run that completed.
    is_unannounced: bool = False  # Home, and `on_task_done` has not had it.
    is_unsynced: bool = False  # Collected, perhaps only into memory.

    # What few tasks have, or have for long.
    part: Part | None = None
    new_key: str = ""  # If the hash in its uid no longer holds.
    forerunner: str = ""  # The family of the task with another command whose place it has taken.
    is_dropped: bool = False  # Another version has taken its place, or it has left the record.
    is_open: bool = False  # In a pool's list, and not known to be claimed.
    is_taken: bool = False  # Its claim has shown that a job has it, whose events may be late.
    is_failing: bool = False  # Ended without success, in a job that is live.
    is_asked_again: bool = False  # Finished, and its user wants a new version all the same.
    is_recalled: bool = False  # Live, and to be taken out of its job.
    logs_are_due: bool = False  # Failed; the logs are not home yet.
    fetching: bool = False  # A download of its files has begun and not ended.
    tag_number: int = 0  # Grows when remote files were lost, so that the old tag counts no more.
    attempts_before: int = 0  # Those before its retries were last renewed.
    retries_spent: int = 0
    interruptions: int = 0
    failure: Failure | None = None
    stderr: str = ""
    cancel: Cancel | None = None
    checkpoint: Checkpoint = NO_CHECKPOINT
    stepped_in: tuple[str, int] | None = None  # The run and the tag number with which it last finished a step.
    is_spoilt: bool = False  # An attempt has changed what it needs in order to start afresh.
    is_unaudited: bool = False  # Its job has the user's own files, and what it did to them is not recorded yet.
    made: Files = ()  # What else it has put in the work dir.
    rewrote: Files = ()  # What it has done to files that were there before it.
    doubts: Files = ()  # Inputs that it may have read in another state. With a time, it may have written them.
    required: tuple[str, ...] | None = None  # The outputs that its job had to leave, if those are not all.
    log_offsets: tuple[LogOffset, ...] = ()
    succeeded_in: tuple[str, int] | None = None  # The run and the tag number, once its result has been taken back.
    brought: tuple[Input, ...] = ()  # From the work dir: what was sent for it besides its own inputs.
    kept: KeptResult | None = None
    earlier_readers: tuple[str, ...] = ()  # Families that came before it in an open run, and so do not read its result.

    def __post_init__(self) -> None:
        """Decoding gives each task a copy of what thousands have in common, which would double their memory."""
        folder, *others = self.spec
        inputs = tuple([Input(sys.intern(each.path), *each[1:]) for each in self.spec.inputs])
        self.spec = TaskSpec(folder, *map(_held_once, others))._replace(inputs=inputs)  # type: ignore[arg-type]
        self.files = tuple([(sys.intern(name), mtime) for name, mtime in self.files])
        self.first_uid = self.uid if self.first_uid == self.uid else self.first_uid
        self.job, self.job_created = _held_once((self.job, self.job_created))
        self.env, self.raised, self.checkpoint = _held_once((self.env, self.raised, self.checkpoint))

    @property
    def tree(self) -> str:
        return self.uid.partition(".")[0]

    @property
    def key(self) -> str:
        """The content hash; identical tasks are told apart by a suffix."""
        return self.new_key or self.uid.partition(".")[2]

    @property
    def family(self) -> str:
        """What it has in common with the versions and commands whose work it replaces."""
        return self.forerunner or self.first_uid

    @property
    def run(self) -> str:
        """That of its latest job; "" if it has had none."""
        return self.job.partition("-")[0] if self.job else ""

    @property
    def has_checkpoint(self) -> bool:
        return bool(self.checkpoint.home) or self.checkpoint.was_saved

    @property
    def has_steps(self) -> bool:
        """Finished ones, which count while its run's folder does."""
        return self.stepped_in == (self.run, self.tag_number)

    @property
    def has_kept_work(self) -> bool:
        """Whether its next attempt would build on what an earlier one has done."""
        return not self.is_done and (self.has_checkpoint or self.has_steps)

    @property
    def may_have_kept_work(self) -> bool:
        """A job that was stopped may not have been heard."""
        return self.job is not None and not self.is_done and (bool(self.spec.checkpoints) or len(self.spec.steps) > 1)

    @property
    def tag(self) -> str:
        return f"{self.uid}_{self.tag_number}" if self.tag_number else self.uid

    @property
    def is_done(self) -> bool:
        return self.phase is Phase.COLLECTED or self.phase is Phase.FINISHED

    @property
    def is_unfinished(self) -> bool:
        """Whether it may yet write in the work dir, now or when its run is resumed."""
        return self.phase is not Phase.COLLECTED and self.phase is not Phase.ABANDONED

    @property
    def is_replaced(self) -> bool:
        """Whether it is an old version that may still run."""
        return self.is_dropped and self.phase is Phase.LIVE

    @property
    def is_listed(self) -> bool:
        return self.position is not None

    @property
    def index(self) -> int:
        """The position of a task that is known to be listed."""
        assert self.position is not None
        return self.position


class JobState(_Row):
    name: str  # <run>-<job hash>-<number>
    run: str
    launch: str
    element: int
    size: int
    scope: str
    raised: Raised
    replicated: bool  # Only the scheduler's word on the whole job can tell success.
    heeds_recalls: bool  # It can be told to leave out one task.
    members: list[int]  # The tasks of its own list.
    created: float
    since: float  # When `presence` last changed, or a vanished job last showed life, by the driver's clock.
    allocation: Allocation = Allocation()
    cluster: str = ""
    outputs_optional: bool = False
    pool: str = ""
    seat: int = 0  # The number of its list in the pool.
    waiting: int = 0  # So many tasks at the end of that list had producers that were not through, or came later.
    is_open: bool = False  # It looks for tasks that are fed to its pool.

    # What the scheduler says.
    id: str | None = None
    presence: Presence = Presence.UNCONFIRMED
    reason: str = ""
    cause: Cause | None = None  # Once the job is closed, this is the driver's verdict.
    code: int | None = None
    may_return: bool = False
    peak_memory: int | None = None
    seen_running: tuple[float, float] | None = None  # When it was first seen to run, and first seen not to.

    # What the script says.
    claimed: bool = False
    host: str = ""
    appends_may_clash: bool = False  # On its disk, with those from another host.
    began: float | None = None
    exit: Exit | None = None
    time_is_up: bool = False  # It has begun to stop its tasks for that reason.
    progressed: bool = False  # It has finished a task or a step.
    replicas: int = 0  # How many elements of a user's own array must leave their mark.
    taken: dict[int, int] = {}  # The tasks from other jobs' lists, by number.
    attempts: dict[int, Attempt] = {}  # The latest of each task, by number.
    earlier_spells: tuple[tuple[float, float], ...] = ()  # From `begin` to the last event, before each requeue.
    earlier_attempts: tuple[tuple[int, Attempt], ...] = ()  # Those that a requeue started again.
    last_event: float = 0.0
    last_success: float | None = None
    gave_up_on: str = ""  # The node on which it stopped taking tasks, as they kept failing.
    warnings: tuple[str, ...] = ()
    append_failure: str = ""  # What went wrong with its `append_script`, until its tasks have answered for it.
    unstored: tuple[Unstored, ...] = ()
    offset: int = 0  # Of the events read so far.
    heard: float = 0.0  # When the last of them came.

    # What the driver has done.
    is_offered: bool = False  # The other jobs of its pool can find its list.
    is_released: bool = False  # It has been told not to wait for more.
    fenced: bool = False
    is_draining: bool = False  # It is to start no more tasks.
    stop: Cause | None = None
    reason_at_stop: str = ""  # What the scheduler said of it then, which a cancel replaces.
    closed: float | None = None

    def host_of(self, attempt: Attempt | None) -> str:
        return (attempt and attempt.host) or self.host

    @property
    def stage(self) -> Stage:
        """The driver's own deeds count first, then the script's last word, then the scheduler's."""
        if self.closed is not None:
            return Stage.CLOSED
        if self.stop:
            return Stage.STOPPING
        if self.fenced or self.script_is_through:
            return Stage.ENDED
        match self.presence:
            case Presence.UNCONFIRMED:
                return Stage.UNCONFIRMED
            case Presence.WAITING:
                return Stage.REQUEUED if self.claimed else Stage.QUEUED
            case Presence.RUNNING:
                return Stage.RUNNING
            case Presence.ENDED:
                return Stage.VANISHED if self.may_return else Stage.ENDED
            case Presence.GONE:
                return Stage.ENDED if self.exit else Stage.VANISHED

    @property
    def script_is_through(self) -> bool:
        """Whether the script ended by itself. Other replicas may outlive the one that writes the events."""
        return self.exit is not None and self.exit.how.is_final and not self.replicated

    @property
    def is_resting(self) -> bool:
        """Whether it has left, and may have tasks on its list that other jobs will take when they are ready."""
        return self.waiting > 0 and self.script_is_through

    @property
    def awaits_tasks(self) -> bool:
        return self.is_open and not (self.is_released or self.is_draining)

    @property
    def is_in_queue(self) -> bool:
        """Whether the scheduler has it waiting or running."""
        return self.presence is Presence.WAITING or self.presence is Presence.RUNNING

    @property
    def was_refused(self) -> bool:
        """Whether the scheduler said no, and the script can never start. Nobody has then seen its list."""
        return self.fenced and self.id is None and bool(self.reason)

    @property
    def job_hash(self) -> str:
        return self.name.split("-")[1]

    def holds(self, task: TaskState) -> bool:
        return task.job == self.name and task.phase is Phase.LIVE

    def follow(self, job_id: str, now: float) -> None:
        """The copy that holds the claim is the job, whichever id a submit returned."""
        self.id, self.presence, self.since = self.whole_id(job_id), Presence.RUNNING, now
        self.reason, self.cause = "", None

    def whole_id(self, job_id: str) -> str:
        """A script may not know that its id needs the `;cluster` that the submit's reply had."""
        _, separator, cluster = (self.id or "").partition(";")
        return job_id if ";" in job_id else job_id + separator + cluster


class Tree(_Row):
    """A remote mirror of the work dir. A task stays in one, and an edited task gets another."""

    id: str
    common: tuple[Input, ...]
    has_old_versions: bool = False


class Stock(_Row):
    """The inputs that a run's folder has."""

    tasks: set[int] = set()
    trees: set[str] = set()  # Those with their common inputs,
    lacks: dict[str, set[str]] = {}  # but for these, which jobs have found to be gone.

    def needs(self, task: TaskState) -> bool:
        return task.id not in self.tasks or task.checkpoint.is_due_out


class RunFolder(_Row):
    id: str
    site: str
    address: str
    ready: bool = False
    is_retired: bool = False
    is_to_clean: bool = False
    is_thinned: bool = False
    is_kept: bool = False  # The user has asked not to clean it.
    stock: Stock = msgspec.field(default_factory=Stock)
    revoked: set[str] = set()  # The lines of its file of that name.
    revoked_at: float = 0.0
    stale_common: set[tuple[str, str]] = set()  # Tree and path: not to be fetched.
    lot: KeptLot | None = None
    fed: dict[str, int] = {}  # How many tasks, by pool.
    unshown: list[Feeding] = []  # Those that its jobs cannot see yet.


@functools.lru_cache(maxsize=1024, typed=True)
def _first_seen(value: object) -> object:
    return value


def _held_once(value: T) -> T:
    return cast(T, _first_seen(value))
