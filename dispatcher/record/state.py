"""What a record replays to. Only entries change it. docs/architecture.md has the glossary."""

from __future__ import annotations

import marshal
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, TypeVar

from dispatcher.model import Cause, Input, Presence, TaskSpec
from dispatcher.record.attempts import Attempt, Attempts
from dispatcher.record.rare import USUAL, Rare, RareField
from dispatcher.record.values import (
    NO_CHECKPOINT,
    Allocation,
    Cancel,
    Checkpoint,
    Ending,
    Exit,
    Failure,
    Files,
    Home,
    KeptLot,
    LogOffset,
    Phase,
    Raised,
    Settings,
    Stage,
    Unstored,
)
from dispatcher.script.layout import TaskEnd

Key = TypeVar("Key")

_MARSHAL_VERSION = 2  # The last in which equal values give equal bytes.


@dataclass(slots=True)
class Part:
    """A task's part of the common outputs. Paths are relative to the work dir."""

    patterns: tuple[str, ...]  # The common outputs that its job knew of.
    due: bool = True  # It has not come home yet.
    is_lost: bool = False
    wrote: dict[str, float] = field(default_factory=dict)  # The files that changed while it ran, and when.
    expected: tuple[str, ...] | None = None  # Those of its last attempt, if its job reported them.
    created: tuple[str, ...] = ()  # Those of them that are known not to have been there when it started.
    files: Files = ()  # As they came home.
    maybe: Files = ()  # Those that came with them, and may be any task's.


@dataclass(slots=True, eq=False)
class TaskState:
    """One version of a task. An edit makes a new one, with the same `first_uid`."""

    uid: str
    spec: TaskSpec
    phase: Phase = Phase.PENDING
    position: int | None = None  # In the latest task list, if it is in it.
    sent: bool = False  # Its inputs are in the run's folder.
    fetching: bool = False  # A download of its files has begun and not ended.
    completed: bool = False  # Its result belongs to a run that completed.
    job: JobState | None = None  # The latest one.
    number: int = 0  # In that job's events. Negative if only its claim has shown that the job took it.
    submitted: float = 0.0  # When it first was, by the time of day.
    env: str = ""  # The environment that it ran in.
    attempts: int = 0
    raised: Raised = Raised()  # noqa: RUF009
    packed_files: bytes = b""
    part: Part | None = None
    rare: Rare = USUAL

    tag_number = RareField[int]()
    earlier_attempt = RareField[Attempt | None]()
    attempts_before = RareField[int]()
    retries_spent = RareField[int]()
    interruptions = RareField[int]()
    failure = RareField[Failure | None]()
    stderr = RareField[str]()
    stale = RareField[Files]()
    leftovers = RareField[Files]()
    required = RareField[tuple[str, ...] | None]()
    used_up = RareField[tuple[str, ...]]()
    log_offsets = RareField[tuple[LogOffset, ...]]()
    checkpoint = RareField[Checkpoint]()
    cancel = RareField[Cancel | None]()

    @property
    def first_uid(self) -> str:
        return self.rare.first_uid or self.uid

    @property
    def files(self) -> Files:
        """What came home. It is held as bytes, which take a third of the room."""
        return marshal.loads(self.packed_files) if self.packed_files else ()

    @files.setter
    def files(self, files: Files) -> None:
        self.packed_files = marshal.dumps(files, _MARSHAL_VERSION) if files else b""

    @property
    def attempt(self) -> Attempt | None:
        """The latest one that really ran."""
        latest: Attempt | None = self.job.attempts.get(self.number) if self.job else None
        return latest if latest and latest.result is not TaskEnd.KEPT else self.rare.earlier_attempt

    @property
    def has_checkpoint(self) -> bool:
        return bool(self.rare.checkpoint.home) or self.rare.checkpoint.was_saved

    @property
    def needs_sending(self) -> bool:
        return not self.sent or self.rare.checkpoint.is_due_out

    @property
    def tree(self) -> str:
        return self.uid.partition(".")[0]

    @property
    def key(self) -> str:
        """The content hash; identical tasks are told apart by a suffix."""
        return self.rare.new_key or self.uid.partition(".")[2]

    @key.setter
    def key(self, key: str) -> None:
        if key != self.key:
            self.rare = self.rare._replace(new_key="" if key == self.uid.partition(".")[2] else key)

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
    def is_listed(self) -> bool:
        return self.position is not None

    @property
    def index(self) -> int:
        """The position of a task that is known to be listed."""
        assert self.position is not None
        return self.position


@dataclass(slots=True, eq=False)
class JobState:
    name: str
    job_hash: str
    run: str
    launch: str
    element: int
    size: int
    scope: str
    env: str
    raised: Raised
    replicated: bool  # Only the scheduler's word on the whole job can tell success.
    members: list[TaskState]  # Its own list.
    created: float
    since: float  # When `presence` last changed, or a vanished job last showed life, by the driver's clock.
    allocation: Allocation = Allocation()  # noqa: RUF009
    script_format: int = 2
    cluster: str = ""
    outputs_optional: bool = False
    pool: Pool | None = None
    seat: int = 0  # The number of its list in the pool.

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
    began: float | None = None
    exit: Exit | None = None
    time_is_up: bool = False  # It has begun to stop its tasks for that reason.
    progressed: bool = False  # It has finished a task or a step.
    replicas: int = 0  # How many elements of a user's own array must leave their mark.
    taken: dict[int, TaskState] = field(default_factory=dict)  # From other jobs' lists, by number.
    holding: dict[TaskState, None] = field(default_factory=dict)  # The tasks that it `holds`.
    attempts: Attempts = field(default_factory=Attempts)
    earlier_spells: tuple[tuple[float, float], ...] = ()  # From `begin` to the last event, before each requeue.
    earlier_attempts: tuple[tuple[int, Attempt], ...] = ()  # Those that a requeue started again.
    last_event: float = 0.0
    last_success: float | None = None
    gave_up_on: str = ""  # The node on which it stopped taking tasks, as they kept failing.
    warnings: tuple[str, ...] = ()
    append_failure: str = ""  # What went wrong with its `append_script`.
    unstored: tuple[Unstored, ...] = ()
    offset: int = 0  # Of the events read so far.
    heard: float = 0.0  # When the last of them came.

    # What the driver has done.
    fenced: bool = False
    is_draining: bool = False  # It is to start no more tasks.
    stop: Cause | None = None
    reason_at_stop: str = ""  # What the scheduler said of it then, which a cancel replaces.
    closed: float | None = None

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
    def is_in_queue(self) -> bool:
        """Whether the scheduler has it waiting or running."""
        return self.presence is Presence.WAITING or self.presence is Presence.RUNNING

    @property
    def was_refused(self) -> bool:
        """Whether the scheduler said no, and the script can never start. Nobody has then seen its list."""
        return self.fenced and self.id is None and bool(self.reason)

    def holds(self, task: TaskState) -> bool:
        return task.job is self and task.phase is Phase.LIVE

    def held(self) -> list[tuple[TaskState, Attempt | None]]:
        """Its tasks that have no verdict yet, each with its attempt if it has started."""
        return [(task, self.attempts.get(task.number)) for task in self.holding]

    def hold(self, task: TaskState, number: int) -> None:
        if task.job:
            task.earlier_attempt = task.attempt
            task.job.let_go(task)
        task.job, task.number = self, number
        self.holding[task] = None

    def let_go(self, task: TaskState) -> None:
        if task in self.holding:
            _remove(self.holding, task)
        if self.pool:
            self.pool.open.pop(task, None)
            self.pool.running.discard(task)

    def task_at(self, number: int) -> TaskState:
        return self.members[number] if 0 <= number < len(self.members) else self.taken[number]

    def speaks_of(self, number: int) -> bool:
        """Whether this number stands for its task's latest place. A pool may give a job the same task again."""
        task = self.task_at(number)
        return task.job is self and task.number == number


@dataclass(slots=True, eq=False)
class Pool:
    """Jobs that may run each other's tasks."""

    id: str
    jobs: list[JobState] = field(default_factory=list)
    seats: int = 0  # How many lists have been given a number.
    offered: set[str] = field(default_factory=set)  # The jobs whose lists the others can find.
    open: dict[TaskState, None] = field(default_factory=dict)  # In a list, and not known to be claimed.
    running: set[TaskState] = field(default_factory=set)


@dataclass(slots=True)
class Tree:
    """A remote mirror of the work dir. A task stays in one, and an edited task gets another."""

    id: str
    common: tuple[Input, ...]
    sent: bool = False  # The common inputs are in it.
    has_old_versions: bool = False
    lacks: set[str] = field(default_factory=set)  # Common inputs that jobs have found to be gone.


@dataclass(slots=True)
class RunFolder:
    id: str
    address: str
    ready: bool = False
    is_thinned: bool = False
    is_kept: bool = False  # The user has asked not to clean it.


@dataclass
class State:
    home: Home = Home("", "", "")  # noqa: RUF009
    created: float = 0.0
    identities: set[str] = field(default_factory=set)  # Of every folder that has been its home.

    name: str | None = None
    has_completed: bool = False  # Ever, under that name.

    # Of the latest session.
    settings: Settings | None = None
    env: str = ""
    own_envs: dict[str, str] = field(default_factory=dict)
    boot: str = ""
    began: float = 0.0
    ended: float = 0.0
    ending: Ending | None = None
    forced: bool = False  # A `rerun` is under way.
    reruns: int = 0  # How many have been begun.
    completed_before: int = 0  # How many of the listed tasks a completed run had finished when it began.

    run: RunFolder | None = None
    known_runs: set[str] = field(default_factory=set)
    to_clean: dict[str, str] = field(default_factory=dict)  # Addresses of retired runs, by id.
    lots: dict[str, KeptLot] = field(default_factory=dict)  # By run.
    trees: dict[str, Tree] = field(default_factory=dict)
    tasks: dict[str, TaskState] = field(default_factory=dict)  # The current version of each, by uid.
    later_versions: dict[str, TaskState] = field(default_factory=dict)  # Those of them that are, by first uid.
    listed: list[TaskState] = field(default_factory=list)
    jobs: dict[str, JobState] = field(default_factory=dict)
    pools: dict[str, Pool] = field(default_factory=dict)
    job_numbers: Counter[str] = field(default_factory=Counter)  # The highest so far, by job hash.
    common_due: bool = False  # Jobs have run since the common outputs last came home.
    common_fetching: bool = False
    common_files: dict[str, int] = field(default_factory=dict)
    stale_common: set[tuple[str, str]] = field(default_factory=set)  # Tree and path: not to be fetched.
    old_parts: list[TaskState] = field(default_factory=list)  # Dropped versions whose part has yet to be judged.
    arrived: dict[str, int] = field(default_factory=dict)  # Large files of an unfinished download.

    # Indexes, so that a turn of the driver costs as much as its news.
    live: dict[str, JobState] = field(default_factory=dict)  # Not closed.
    replaced: dict[str, TaskState] = field(default_factory=dict)  # Old versions that may still run.
    cancelled: dict[str, TaskState] = field(default_factory=dict)  # Those that have a `cancel`.
    recalled: dict[str, TaskState] = field(default_factory=dict)  # Live, and to be taken out of their jobs.
    revoked: set[str] = field(default_factory=set)
    revoked_at: float = 0.0
    ungrouped: dict[str, TaskState] = field(default_factory=dict)  # Pending, and not in the backlog yet.
    finished: dict[str, TaskState] = field(default_factory=dict)
    logs_due: dict[str, TaskState] = field(default_factory=dict)  # Failed; the logs are not home yet.
    failing: dict[str, TaskState] = field(default_factory=dict)  # Ended without success, in a job that is live.
    unappended: dict[str, JobState] = field(default_factory=dict)  # With an `append_failure` that is not charged.
    unannounced: dict[str, TaskState] = field(default_factory=dict)  # Home, and `on_task_done` has not had it.
    unsynced: list[TaskState] = field(default_factory=list)  # Collected, perhaps only into memory.
    counts: Counter[Phase] = field(default_factory=Counter)  # Of the listed tasks.
    proven: bool = False  # Some task has succeeded in the current environment.
    tried: dict[str, TaskState] = field(default_factory=dict)  # Until then, this session's tasks as they started.
    own_failures: int = 0  # Retries that tasks have spent by failing themselves, since the run last ended.
    changes: int = 0

    def move(self, task: TaskState, phase: Phase) -> None:
        """The one place where a task's phase changes."""
        if task.position is not None:
            self.counts[task.phase] -= 1
            self.counts[phase] += 1
        task.phase = phase
        self._unindex(task)
        if task.job and phase is not Phase.LIVE:
            task.job.let_go(task)
            self.recalled.pop(task.uid, None)
        if self.tasks.get(task.uid) is not task:
            self.replaced.pop(task.uid, None)
        elif phase is Phase.PENDING:
            self.ungrouped[task.uid] = task
        elif phase is Phase.FINISHED:
            self.finished[task.uid] = task
            self.proven = self.proven or self.has_current_env(task)
            task.failure, task.checkpoint = None, NO_CHECKPOINT
            self.lift_cancel(task)
        elif phase is Phase.FAILED:
            self.logs_due[task.uid] = task

    def has_current_env(self, task: TaskState) -> bool:
        return task.env == self.own_envs.get(task.spec.needs.profile, self.env)

    def lift_cancel(self, task: TaskState) -> None:
        task.cancel = None
        self.cancelled.pop(task.uid, None)

    def add(self, task: TaskState) -> None:
        self.tasks[task.uid] = self.ungrouped[task.uid] = task
        if task.rare.first_uid:
            self.later_versions[task.first_uid] = task

    def current_version(self, first_uid: str) -> TaskState | None:
        return self.later_versions.get(first_uid) or self.tasks.get(first_uid)

    def drop(self, task: TaskState) -> None:
        self.cancelled.pop(task.uid, None)
        self.recalled.pop(task.uid, None)
        self.later_versions.pop(task.first_uid, None)
        del self.tasks[task.uid]
        self._unindex(task)
        self.trees[task.tree].has_old_versions = True
        if task.is_listed:
            self.counts[task.phase] -= 1
            task.position = None
        if task.part:
            self.old_parts.append(task)
        if task.phase is Phase.LIVE:
            self.replaced[task.uid] = task

    def _unindex(self, task: TaskState) -> None:
        for index in (self.ungrouped, self.finished, self.logs_due, self.failing, self.unannounced):
            if task.uid in index:
                _remove(index, task.uid)

    def dissolve(self) -> None:
        """Let go of everything now. Tasks and jobs refer to each other, and would wait for the garbage collector."""
        for job in self.jobs.values():
            job.members.clear()
        vars(self).update(vars(State()))

    def note_tried(self, task: TaskState) -> None:
        if not self.proven and task.is_listed:
            self.tried[task.uid] = task

    def uids_in(self, phase: Phase) -> set[str]:
        return {uid for uid, task in self.tasks.items() if task.phase is phase}

    def find(self, uid: str) -> TaskState | None:
        return self.tasks.get(uid) or self.replaced.get(uid)

    def ran_in_this_run(self, task: TaskState) -> bool:
        """Whether the task's latest job had the run folder that is current."""
        return self.run is not None and task.job is not None and task.job.run == self.run.id


def _remove(index: dict[Key, Any], key: Key) -> None:
    del index[key]
    if not index:
        index.clear()  # Or it would keep the memory that it had at its fullest.
