"""The fixed values that entries hold, and of which the state is made."""

from __future__ import annotations

import platform
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from dispatcher.helpers.folder_identity import identity_of, identity_without_birth, inode_of
from dispatcher.model import Cause, Input
from dispatcher.record.last_words import Words
from dispatcher.script.layout import NAME_SEPARATOR, ScriptEnd, TaskEnd

Files = tuple[tuple[str, int], ...]  # Each with its name in the task's folder, and its modification time.
_TICK = 0.02
GONE = -1  # In the place of the time of a file that a task has removed.


def merged(earlier: Files, later: Files) -> Files:
    return tuple(dict(earlier + later).items())


class Phase(str, Enum):
    """Where a task stands."""

    PENDING = "pending"
    LIVE = "live"  # In a job that has not been closed.
    FINISHED = "finished"  # Succeeded; its results are not home yet.
    COLLECTED = "collected"
    FAILED = "failed"
    ABANDONED = "abandoned"


class Stage(Enum):
    """Where a job stands. docs/architecture.md has the diagram."""

    UNCONFIRMED = "unconfirmed"
    QUEUED = "queued"
    RUNNING = "running"
    REQUEUED = "requeued"
    STOPPING = "stopping"
    VANISHED = "vanished"
    ENDED = "ended"
    CLOSED = "closed"


class Ending(str, Enum):
    """How a session ended."""

    COMPLETE = "complete"
    FAILED = "failed"
    CANCELLED = "cancelled"
    LEFT = "left"  # With `exit_on_submit`.


class Cleaning(str, Enum):
    AUTOMATIC = "automatic"  # What has no copy is kept as leftovers.
    ALWAYS = "always"  # That goes too.
    NEVER = "never"
    ON_SUCCESS = "on_success"


class StaleOutputs(str, Enum):
    MOVE = "move"
    KEEP = "keep"


class Environment(NamedTuple):
    """What tasks ran in, by the keys of `resources`."""

    variables: tuple[str, ...]  # The names in `envs`.
    module_list: Any = None
    source_list: Any = None
    container: Any = None


class Selection(NamedTuple):
    """The part of a submission that `only` has chosen."""

    patterns: tuple[str, ...]
    total: int
    indices: tuple[int, ...]  # Of the listed tasks, in the whole list.


class SiteSettings(NamedTuple):
    """One of several machines."""

    key: str  # It stays the same from session to session. A record that has only ever had one machine calls that "".
    label: str  # For people.
    address: str
    machine: dict[str, Any]
    resources: dict[str, Any]  # The submission's, with `overlay` laid over them.
    overlay: dict[str, Any]
    is_dropped: bool = False  # It is no longer asked for, and still has something of the run's.


class Settings(msgspec.Struct, frozen=True):
    """What the record keeps of a request, so that other commands can carry on without the caller's script."""

    machine: dict[str, Any]
    resources: dict[str, Any]
    forward_common: tuple[str, ...]
    backward_common: tuple[str, ...]
    success_file: str | None
    clean: Cleaning
    check_interval: float
    continue_on_failure: bool
    stale_outputs: StaleOutputs = StaleOutputs.MOVE
    polling: bool = False
    profiles: dict[str, dict[str, Any]] = {}  # What tasks lay over the resources, by its digest.
    allow_absent: bool = False
    allow_overlaps: bool = False
    is_pipeline: bool = False
    selection: Selection | None = None
    skip_failed: bool = False
    is_open: bool = False  # Its tasks came one by one.
    sites: tuple[SiteSettings, ...] = ()  # Unless there is only the site "".
    has_machines: bool = False  # It was given as a list, if only of one.


class Home(NamedTuple):
    """Which work dir a record was written in."""

    host: str
    path: str
    identity: str  # Of the folder itself: kept by a move, not by a copy or by making it anew.
    inode: int = 0

    @classmethod
    def of(cls, work_dir: Path) -> Home:
        return cls(platform.node(), str(work_dir), identity_of(work_dir), inode_of(work_dir))

    def is_same(self, other: Home) -> bool:
        return self.is_the_folder_of(other) or (self.host, self.path) == (other.host, other.path)

    def is_the_folder_of(self, other: Home) -> bool:
        return self.identity in other.identities or other.identity in self.identities

    @property
    def identities(self) -> tuple[str, ...]:
        """Also as another host may see it."""
        return tuple(dict.fromkeys([self.identity, identity_without_birth(self.inode)]))


class Attempt(NamedTuple):
    """One start of a task, by its job's events."""

    start: float
    end: float | None = None
    result: TaskEnd | None = None
    code: int = 0
    step: int = 0
    detail: str = ""
    output_count: int = 0  # Of its output files, if it has folders or wildcards among them.
    saved: bool = False  # It changed the task's checkpoint files.
    words: Words | None = None
    host: str = ""  # If it is not the job's first.

    @property
    def has_run(self) -> bool:
        return self.result is not TaskEnd.KEPT

    def may_have_written(self, mtime: int) -> bool:
        """By the file's time, which may lag the clock by a tick. An old bash gives whole seconds."""
        return self.start - _TICK <= mtime / 1e9 and (self.end is None or mtime / 1e9 <= self.end + (not self.end % 1))


OWN_FAULTS: dict[TaskEnd | None, Cause] = {
    TaskEnd.EXIT: Cause.EXIT,
    TaskEnd.MISSING_OUTPUT: Cause.MISSING_OUTPUT,
    TaskEnd.TIMEOUT: Cause.TASK_TIMEOUT,
    TaskEnd.LOST_INPUT: Cause.LOST_INPUT,
    TaskEnd.LOST_COMMON_INPUT: Cause.LOST_INPUT,
    TaskEnd.GONE_COMMON_INPUT: Cause.LOST_INPUT,
    TaskEnd.CHANGED_INPUT: Cause.CHANGED_INPUT,
    TaskEnd.BACKGROUND: Cause.BACKGROUND,
    TaskEnd.LOST_FOLDER: Cause.LOST_INPUT,
    TaskEnd.LOST_NODE: Cause.NODE_FAILURE,
}


class Failure(NamedTuple):
    cause: Cause
    code: int | None = None
    step: int = 0
    detail: str = ""
    words: Words | None = None  # If its job reported them.
    repeats: int = 1  # How many attempts in a row have failed just so.

    @classmethod
    def of(cls, attempt: Attempt, detail: str = "") -> Failure:
        """For one that ended in one of the `OWN_FAULTS`."""
        code = attempt.code if attempt.result is TaskEnd.EXIT else None
        details = "\n".join(filter(None, [attempt.detail.replace(NAME_SEPARATOR, ", "), detail]))
        return cls(OWN_FAULTS[attempt.result], code, attempt.step, details, attempt.words)


class Cancel(str, Enum):
    """How long a task that the user has cancelled stays so."""

    UNTIL_RETRY = "until retry"
    THIS_RUN = "this run"  # It may finish if it is running, but does not start again before the run has ended.


class Checkpoint(NamedTuple):
    """Where a task's unit is: its checkpoint files and its outputs so far, which count only together."""

    is_remote: bool = False  # The run's folder may have newer ones than the work dir.
    home: Files = ()  # As they last came home.
    sent: tuple[Input, ...] | None = None  # Those as they went out again, if they have.
    was_saved: bool = False  # By any attempt.
    may_be_torn: bool = False  # The remote ones.
    size: int = 0  # How many remote checkpoint files and required outputs there are, if its job has said.

    @property
    def is_due_out(self) -> bool:
        return bool(self.home) and self.sent is None and not self.is_remote


NO_CHECKPOINT = Checkpoint()


class Raised(NamedTuple):
    """How many times `memory_factor` and `walltime_factor` have been applied to one allocation."""

    allocation: str = ""  # See `allocation_digest`.
    memory: int = 0
    walltime: int = 0


class Allocation(NamedTuple):
    """What a job was asked to hold."""

    profile: str = ""
    nodes: int = 0
    cpus: int = 0  # On each node, as are the GPUs.
    gpus: int = 0
    slots: int = 0  # How many tasks it runs at once; on average, if they have shares.
    has_shares: bool = False
    terms: str = ""  # A digest of what it was asked under besides `Raised.allocation`, such as the account.


class Exit(NamedTuple):
    """The last event of a job's script."""

    time: float
    how: ScriptEnd
    status: int


class LogOffset(NamedTuple):
    """Where a log ended before a version of its task had run."""

    name: str
    size: int
    mtime: int
    crc: int  # Of its last 4,096 bytes.


class KeptLot(NamedTuple):
    """The leftovers of a run."""

    name: str
    address: str  # Of the machine.
    location: str
    files: int
    size: int
    until: float


class Feeding(NamedTuple):
    """Tasks that have been added to the end of a job's list."""

    job: str
    start: int  # The position of the first there,
    first: int  # and its number among all that its pool has been fed.
    size: int


class Unstored(NamedTuple):
    """Undeclared files that a job with a disk of its own had no room for."""

    files: int = 0
    size: int = 0
    names: tuple[str, ...] = ()  # The first hundred of each task.
