"""A session: one request, the record that it is carried out on, and the clock."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from dispatcher.engine.clock import Clock
from dispatcher.engine.request import Request
from dispatcher.engine.sites import Places
from dispatcher.errors import CancelledError
from dispatcher.helpers import log, paths
from dispatcher.model import Input
from dispatcher.record import outline
from dispatcher.record.lock import Message
from dispatcher.record.record import Record
from dispatcher.record.rows import TaskState
from dispatcher.record.state import State
from dispatcher.record.values import Ending, Settings

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")

TICK = 0.5  # The longest that a waiting session goes without listening.


@dataclass(frozen=True)
class AsyncCaller:
    """The coroutine for which a session runs in a thread of its own."""

    loop: asyncio.AbstractEventLoop
    gone: threading.Event = field(default_factory=threading.Event)  # It was cancelled, which is its Ctrl-C.


async_caller: ContextVar[AsyncCaller | None] = ContextVar("async_caller", default=None)


class Before(NamedTuple):
    """How the session before this one left the record."""

    ending: Ending | None
    settings: Settings | None
    forced: bool
    has_asked: bool
    changes: int


class until_next_admission(Generic[T]):
    """A property that follows from the listed tasks, of a session or of an object that has one as `_session`."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __get__(self, owner: Any, kind: type) -> T:
        known = _session_of(owner).derived
        if (self, owner) not in known:
            known[self, owner] = self._compute(owner)
        value: T = known[self, owner]
        return value


class growing(until_next_admission[T]):
    """Such a property that is a set or a counter over the record's tasks, which its function is given."""

    def __init__(self, gather: Callable[[Any, Collection[TaskState]], T]) -> None:
        super().__init__(lambda owner: gather(owner, list(_session_of(owner).state.tasks.values())))
        self.gather = gather


def _session_of(owner: Any) -> Session:
    session: Session = owner if isinstance(owner, Session) else owner._session
    return session


class Session:
    def __init__(self, request: Request, record: Record, clock: Clock | None = None) -> None:
        self.request, self.record = request, record
        self.clock = clock or Clock()
        # The time of day may have been set back since the record's live jobs were last seen.
        self.clock.not_before(max((max(job.since, job.heard) for job in record.state.live.values()), default=0))
        self.now = self.clock.now
        self.caller = async_caller.get()
        state = record.state
        self.before = Before(state.ending, state.settings, state.forced, state.has_asked, state.changes)
        self.places = Places(request, state)
        self.admitted = 0  # How many of the listed tasks it has taken in.
        self.common_now: tuple[Input, ...] = ()  # The common inputs, as they were then.
        self.derived: dict[tuple[object, object], Any] = {}  # See `until_next_admission`.
        self.cancelling = False
        self.is_to_leave = False  # Another thread says so, as Ctrl-C would.
        self.takes_messages = True  # Not if it runs within another session, which they are meant for.
        self.wake = threading.Event()  # Set by other threads when they have something for the loop.

    @property
    def state(self) -> State:
        return self.record.state

    @until_next_admission
    def shared_folders(self) -> set[str]:
        return paths.shared_folders(task.spec.folder for task in self.state.tasks.values())

    @until_next_admission
    def common_inputs(self) -> set[str]:
        """The paths of those that the listed tasks were hashed with."""
        state = self.state
        return {each.path for tree in {task.tree for task in state.listed} for each in state.trees[tree].common}

    def neighbours(self) -> list[State]:
        """Of the work dir's other records that may have files where the listed tasks write."""
        reach = self.request.reach_of(task.spec for task in self.state.listed)
        return [record.state for record in outline.records_near(self.record.work_dir, reach, but=[self.record.path])]

    def forget_derived(self, owner: object) -> None:
        self.derived = {key: value for key, value in list(self.derived.items()) if key[1] is not owner}

    def note_admitted(self, count: int, are_apart: bool = False) -> None:
        """If they `are_apart` from all other tasks, they change nothing that was derived for those."""
        if are_apart:
            for (kind, owner), value in list(self.derived.items()):
                if isinstance(kind, growing):
                    value.update(kind.gather(owner, self.state.listed[self.admitted :]))
        else:
            self.derived = {}
        self.admitted += count

    def has_admitted(self, task: TaskState) -> bool:
        return task.position is not None and task.position < self.admitted

    def listen(self) -> bool:
        """Hear a cancel or an interrupt, and say whether the run is being cancelled."""
        if self.is_to_leave or (self.caller and self.caller.gone.is_set()):
            raise KeyboardInterrupt
        was_asked = self.takes_messages and self.record.writable and self.record.driver.take(Message.CANCEL)
        if was_asked and not self.cancelling:
            log.info("asked to cancel: nothing more is submitted, and the jobs are being stopped")
            self.cancelling = True
        return self.cancelling

    def pause(self, seconds: float) -> None:
        """Wait outside the loop. A cancel ends the session, and the command that sent it then stops the jobs."""
        until = self.now() + seconds
        while not self.listen():
            left = until - self.now()
            if left <= 0:
                return
            self.clock.wait(threading.Event(), min(TICK, left))
        raise CancelledError("the run was cancelled while its machine could not be reached")
