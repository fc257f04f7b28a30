"""Passing faults: capped back-off for each activity, one warning, and one line when it is over."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from enum import Enum
from typing import NamedTuple, TypeVar

from dispatcher.config import units
from dispatcher.engine.session import Session
from dispatcher.errors import RemoteError, TryLaterError
from dispatcher.helpers import log

T = TypeVar("T")

FIRST_PAUSE = 1.0
LONGEST_PAUSE = 60.0


class Activity(Enum):
    """Each backs off by itself, so that results still come home while the scheduler is down."""

    QUERY = "ask the scheduler"
    READ = "read events"
    PREPARE = "get ready to submit"
    START_OVER = "give up a purged folder"
    SUBMIT = "submit"
    UPLOAD = "upload"
    DOWNLOAD = "download"
    REACH = "see whether it answers again"


class _Fault(NamedTuple):
    since: float
    next_try: float


class Outage:
    def __init__(self, patience: float, session: Session, label: str = "") -> None:
        """The label is that of one of several machines."""
        self.patience, self._session, self._prefix = patience, session, f"{label}: " if label else ""
        self.count = 0  # Of the faults so far.
        self._faults: dict[Hashable, _Fault] = {}
        self._warned_at: float | None = None

    def try_once(self, activity: Hashable, call: Callable[[], object]) -> bool:
        """For the loop: make a call that is safe to repeat, unless it is too soon, and say whether it went through."""
        if self.is_paused(activity):
            return False
        try:
            call()
        except TryLaterError as error:
            self.failed(activity, error)
            return False
        self.passed(activity)
        return True

    def wait_out(self, call: Callable[[], T]) -> T:
        """For what comes before and after the loop: repeat such a call until it goes through."""
        while True:
            try:
                result = call()
            except TryLaterError as error:
                self._session.pause(self.failed(call, error))
            else:
                self.passed(call)
                return result

    def failed(self, activity: Hashable, error: TryLaterError) -> float:
        """Note a fault and return the seconds to pause. Raises once it has lasted too long."""
        now, self.count = self._session.now(), self.count + 1
        since = self._faults[activity].since if activity in self._faults else now
        lasted = now - since
        if lasted >= self.patience:
            waited = f"gave up after {units.brief(lasted)} (outage_timeout): " if lasted else ""
            jobs = "That machine's jobs" if self._prefix else "Jobs"
            raise RemoteError(
                f"{self._prefix}{waited}{error}\n{jobs} are left as they are; run it again to carry on"
            ) from error
        if self._warned_at is None:
            self._warned_at = now
            log.warn(f"{self._prefix}{error}; trying again for up to {units.brief(self.patience)}")
        pause = min(max(FIRST_PAUSE, lasted / 2), LONGEST_PAUSE, self.patience - lasted)
        self._faults[activity] = _Fault(since, now + pause)
        return pause

    def passed(self, activity: Hashable) -> None:
        self._faults.pop(activity, None)
        if self._warned_at is not None and not self._faults:
            log.info(f"{self._prefix}back to normal after {units.brief(self._session.now() - self._warned_at)}")
            self._warned_at = None

    def forget(self, activity: Hashable) -> None:
        """It is no longer needed, which does not show that the fault is over."""
        self._faults.pop(activity, None)

    def begin_anew_if_due(self, activity: Hashable) -> None:
        """So that its next fault does not end the run."""
        if (
            activity in self._faults
            and self._session.now() - self._faults[activity].since >= self.patience - FIRST_PAUSE
        ):
            del self._faults[activity]

    def end_pauses(self) -> None:
        """Somebody is waiting, so try everything once more at once."""
        self._faults = {activity: fault._replace(next_try=0) for activity, fault in self._faults.items()}

    @property
    def has_faults(self) -> bool:
        return bool(self._faults)

    def is_failing(self, activity: Hashable) -> bool:
        return activity in self._faults

    def is_paused(self, activity: Hashable) -> bool:
        return self.next_try(activity) > self._session.now()

    def next_try(self, activity: Hashable) -> float:
        return self._faults[activity].next_try if activity in self._faults else -math.inf

    def next_time(self, after: float) -> float:
        """When the next pause ends."""
        return min((fault.next_try for fault in self._faults.values() if fault.next_try > after), default=math.inf)
