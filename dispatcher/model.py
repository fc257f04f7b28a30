"""The values that pass between the engine, the record and the plug-ins."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, IntEnum
from pathlib import Path
from typing import NamedTuple

from dispatcher.helpers.digests import fingerprint
from dispatcher.helpers.paths import RECORD_FOLDER, join, pattern_in
from dispatcher.resources import Resources


class Cause(str, Enum):
    """Why a task or a job ended without success."""

    EXIT = "exit"
    MISSING_OUTPUT = "missing output"
    LOST_OUTPUT = "lost output"
    UNREADABLE_OUTPUT = "unreadable output"
    UNWRITABLE_OUTPUT = "unwritable output"
    BACKGROUND = "still running in the background"
    LOST_INPUT = "lost input"
    CHANGED_INPUT = "changed input"  # One that lies outside its own folder, or is another task's result.
    CHANGED_OUTPUT = "changed output"  # While a later task was reading it.
    TASK_TIMEOUT = "task timeout"
    SETUP = "set-up failed"
    APPEND = "append_script failed"
    TIME_LIMIT = "time limit"
    OUT_OF_MEMORY = "out of memory"
    OUT_OF_DISK = "out of scratch space"
    PREEMPTED = "preempted"
    NODE_FAILURE = "node failure"
    CANCELLED = "cancelled"
    QUEUE_TIMEOUT = "queue timeout"
    UNSCHEDULABLE = "cannot start"
    NO_ROOM = "no room"  # The service took the job, and then found the account's quota in use.
    LOST = "job lost"
    WITHDRAWN = "withdrawn"  # By the driver, through no fault of the tasks.


class Presence(str, Enum):
    """Where a job stands with its scheduler. A plug-in reports the middle three, and the first if it cannot tell."""

    UNCONFIRMED = "unconfirmed"
    WAITING = "waiting"
    RUNNING = "running"
    ENDED = "ended"
    GONE = "gone"


class JobStatus(IntEnum):
    """The state of a `Task` or a `Job`, with dpdispatcher's names and numbers."""

    unsubmitted = 1
    waiting = 2
    running = 3
    terminated = 4  # Ended without success; may be retried.
    finished = 5
    completing = 6
    failed = 7  # Out of retries.
    unknown = 100


class Input(NamedTuple):
    """One input file or folder, as it was when its task was hashed."""

    path: str  # Relative to the task's folder; a folder's ends in "/".
    digest: str
    size: int
    stamp: int  # Changes when the file does; 0 if the file was too fresh for that to be trusted.
    executable: bool
    mtime: int = 0  # Its copies have this too, until a task writes to them.


class Needs(NamedTuple):
    """What a task asks of its job. None of it is in the task's hash."""

    profile: str = ""  # A digest of the resources that it lays over the submission's.
    seconds: float = 0  # Its `expected_time`.
    cpus: int = 0  # Its share of a job; 0 if it takes a slot.
    gpus: int = 0

    @property
    def of_its_job(self) -> tuple[str, int, int]:
        """Without the estimate, which changes nothing about how it runs."""
        return self.profile, self.cpus, self.gpus


NO_NEEDS = Needs()


class Feed(NamedTuple):
    """A task's tie to one of its producers: a task whose result it reads, or that it only comes after."""

    task: str  # The producer's first uid,
    version: str  # and the uid that is meant. No uid gives two results: a producer that runs again gets another.
    names: tuple[str, ...] = ()  # Those of its outputs that are read.
    is_missing: bool = False  # It gave no result, and `allow_missing` has let the task do without.


class Flow(NamedTuple):
    """How a task stands to other tasks, and to data that lives on the machine."""

    outer: tuple[str, ...] = ()  # The patterns of its inputs that leave its folder, from the work dir.
    after: tuple[str | int, ...] = ()  # Names and patterns, or positions in the task list.
    allow_missing: bool = False
    remote_inputs: tuple[str, ...] = ()
    remote_outputs: tuple[str, ...] = ()  # Those of its outputs that do not come home.
    # As they were when it was hashed.
    inputs: tuple[Input, ...] = ()  # From the work dir: the user's files outside its folder, and results they edited.
    remote: tuple[Input, ...] = ()  # One for each of `remote_inputs`, whose digest is of sizes and times.
    feeds: tuple[Feed, ...] = ()


NO_FLOW = Flow()


class TaskSpec(NamedTuple):
    """A checked task with normalised paths."""

    folder: str
    steps: tuple[str, ...]
    forward: tuple[str, ...]
    outputs: tuple[str, ...]
    outlog: str | None
    errlog: str | None
    name: str | None
    inputs: tuple[Input, ...] = ()
    needs: Needs = NO_NEEDS
    optional: tuple[str, ...] = ()
    checkpoints: tuple[str, ...] = ()
    params: str = ""  # As JSON.
    flow: Flow = NO_FLOW
    forwards_named: bool = False  # The files that its command names are inputs too.
    once: bool = False  # It stays finished, although it may declare no outputs.

    @property
    def reads(self) -> tuple[str, ...]:
        """The patterns of all its inputs, from the work dir."""
        return (*(pattern_in(self.folder, each) for each in self.forward), *self.flow.outer)

    @property
    def files_read(self) -> dict[str, Input]:
        """Its inputs that are files, by their paths in the work dir."""
        own = ((join(self.folder, each.path), each) for each in self.inputs)
        return {path: file for path, file in (*own, *((each.path, each) for each in self.flow.inputs)) if file.digest}

    def with_feeds(self, feeds: Iterable[Feed]) -> TaskSpec:
        return self._replace(flow=self.flow._replace(feeds=tuple(feeds)))

    def renumbered(self, position_of: Callable[[int], int]) -> TaskSpec:
        """For another list, in which the tasks that it comes after have other positions."""
        after = tuple(position_of(each) if isinstance(each, int) else each for each in self.flow.after)
        return self._replace(flow=self.flow._replace(after=after)) if after else self

    @property
    def results(self) -> tuple[str, ...]:
        """The patterns of what a success leaves."""
        return self.outputs + self.optional

    @property
    def writes(self) -> tuple[str, ...]:
        """All that it is declared to write."""
        return self.logs + self.outputs + self.optional + self.checkpoints

    @property
    def logs(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(log for log in (self.outlog, self.errlog) if log))


@dataclass(frozen=True)
class Run:
    """One remote folder's worth of work."""

    id: str
    work_dir: Path
    record_folder: Path | None = field(default=None, compare=False)  # By default, the one in the work dir.

    @property
    def prefix(self) -> str:
        """What the ids of all the runs of its work dir begin with."""
        return self.id[:-8]

    @property
    def local_folder(self) -> Path:
        """The run's folder, for a context that keeps it beside the record."""
        return (self.record_folder or self.work_dir / RECORD_FOLDER) / "runs" / self.id


class Parcel(NamedTuple):
    """Input files that belong in one folder of a tree (a remote mirror of the work dir)."""

    tree: str
    folder: str
    inputs: tuple[Input, ...]

    @property
    def key(self) -> str:
        """The content address of the files, whatever folder they go to."""
        return fingerprint([(each.path, each.digest, each.executable) for each in self.inputs], 32)


class Want(NamedTuple):
    """Files to bring home from one folder of a tree."""

    tree: str
    folder: str
    patterns: tuple[str, ...]
    tag: str  # The task's tag; "" for common files.
    succeeded: bool
    is_checkpoint: bool = False
    limit: int = 0  # If set, `peek` may stop after this many bytes, and is then asked for the rest.
    logs: tuple[str, ...] = ()  # Names, not patterns, of files that go to the inbox's `logs` and not to the work dir.


class KeptResult(NamedTuple):
    """A task's remote outputs, under the machine's `keep_root`."""

    place: str  # The mirror of its work dir there.
    folder: str
    tag: str
    files: tuple[tuple[str, int, int], ...] = ()  # Each with its size and time. A store knows only the patterns.


class Supply(NamedTuple):
    """What a task needs from beyond its own folder, and what it leaves there. Paths are relative to the tree."""

    waits_for: tuple[str, ...] = ()  # The tags of the producers that have yet to finish.
    required: tuple[str, ...] = ()  # It must find these, and must not change them.
    watched: tuple[str, ...] = ()  # Nor those that match these patterns.
    brought: tuple[Input, ...] = ()  # What the driver has sent for it.
    published: tuple[tuple[str, str], ...] = ()  # The tag and the folder of each result that is in the run's folder.
    kept: tuple[KeptResult, ...] = ()


NO_SUPPLY = Supply()


class Member(NamedTuple):
    """A task as one job runs it."""

    tag: str
    spec: TaskSpec
    position: int
    attempt: int
    shared: bool  # Other tasks work in, above or below its folder.
    seconds: float = 0  # How long it is likely to run, if that is known.
    scope: tuple[str, ...] = (".",)  # The patterns in its folder that no other task writes.
    given: tuple[str, ...] = ()  # The files of its checkpoint, if the driver has put them there.
    sent_before: tuple[str, ...] = ()  # If it has run in this tree: the files and folders that it was sent, and ".".
    shared_logs: tuple[str, ...] = ()  # Those that other tasks write to as well.
    originals: tuple[str, ...] = ()  # Patterns in the tree: the user's own files, whose state it notes as it ends.
    supply: Supply = NO_SUPPLY
    keeps_all: bool = False  # All that it makes is its result.


class Seat(NamedTuple):
    """Where a job's task list stands in its pool."""

    pool: str
    number: int


@dataclass(frozen=True)
class Launch:
    """One call to a scheduler: a job, or an array of jobs with equal resources."""

    run: Run
    tree: str
    jobs: Mapping[str, tuple[Member, ...]]  # By name, in the order of array indices.
    resources: Resources
    common: tuple[Input, ...] = ()
    backward_common: tuple[str, ...] = ()
    label: str | None = None  # The user's `task_name`.
    files: Mapping[str, bytes] = field(default_factory=dict)  # The script and its task lists.
    seat: Seat | None = None  # Of its first job, in a pool; the others follow.
    patience: int = 0  # In a pool: after how many failures in a row a job takes no more tasks.
    avoid: tuple[str, ...] = ()  # Nodes on which tasks have kept failing, by the scheduler's names.
    cache_size: int = 0  # In bytes, if outputs are to enter a cache.
    reruns: int = 0  # How many have been asked for. What jobs have fetched before the latest is stale.
    is_pipeline: bool = False  # Tasks of its pool may wait for each other.
    is_open: bool = False  # The driver may feed its pool more tasks.
    remote_inputs: tuple[str, ...] = ()  # Paths that hold those of all the tasks that its jobs may take.

    @property
    def name(self) -> str:
        """Unique; at most 40 of `a-z`, `0-9` and `-`, starting with a letter."""
        return next(iter(self.jobs))

    @property
    def size(self) -> int:
        return len(self.jobs)

    @property
    def has_shares(self) -> bool:
        """Whether its tasks have `cpus` or `gpus`: either all of them do, or none."""
        return any(members[0].spec.needs.cpus for members in self.jobs.values() if members)

    @property
    def nodes(self) -> int:
        """On how many each job deals its tasks. Those without shares start on the first."""
        return max(1, self.resources.number_node) if self.has_shares else 1

    @property
    def script(self) -> str:
        """The job script's name in the run's folder."""
        return f"jobs/{self.name}.sh"


class JobRef(NamedTuple):
    """What a machine needs to find a job again."""

    run: Run
    name: str
    launch: str  # The name that was submitted; the elements of an array share it.
    element: int
    size: int
    scope: str  # What `Machine.scope` returned when it was submitted.
    id: str | None  # None if the submit's reply never arrived: look it up by `launch`.


class Observation(NamedTuple):
    """What a scheduler says about one job."""

    id: str
    presence: Presence
    reason: str = ""  # The scheduler's own words; shown to the user.
    cause: Cause | None = None  # ENDED: why, or None for success. WAITING: it can never start.
    code: int | None = None
    may_return: bool = False  # ENDED, but it may yet be requeued. WAITING with a cause, but it may yet start.
    kept_for: float = 0  # Alive: the seconds for which the scheduler is sure to list it once it has ended.
    peak_memory: int | None = None  # ENDED: in MiB.


class QueuedJob(NamedTuple):
    """One of the user's jobs, whoever submitted it."""

    id: str
    name: str
    presence: Presence
    state: str
    queue: str = ""
    share: str = ""
    reason: str = ""


class CheckStep(NamedTuple):
    """One step of `Machine.check`."""

    name: str
    passed: bool
    detail: str


class CacheUsage(NamedTuple):
    """What a machine's cache holds. Sizes are in bytes."""

    location: str
    files: int
    size: int
    limit: int  # 0 if the config has no `cache_size`.
