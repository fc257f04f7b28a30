"""Noticing that something has removed the run's folder, or part of it, and going on from there."""

from __future__ import annotations

from collections.abc import Callable

from dispatcher.engine.rules import retries
from dispatcher.engine.session import Session
from dispatcher.engine.target import Target
from dispatcher.errors import RemoteError
from dispatcher.helpers import log
from dispatcher.record import entries
from dispatcher.script import layout

MOST_PURGES = 3


class Purges:
    def __init__(self, session: Session, target: Target, forget_what_was_sent: Callable[[], None]) -> None:
        self._session, self._target, self._forget_what_was_sent = session, target, forget_what_was_sent
        self._missing_since: float | None = None
        self._missing_for = 0.0
        self._count = 0

    @property
    def folder_is_missing(self) -> bool:
        return self._missing_since is not None

    def note(self, time: float, has_manifest: bool, has_events: bool) -> None:
        """Take in what a reading of events found. A purge by age takes the manifest first, as the oldest file."""
        target = self._target
        if has_manifest:
            self._missing_since = None
        elif has_events or target.context.names(target.run, layout.TAGS):
            self._missing_since = None
            self._mend()
        else:
            self._missing_since = self._missing_since or time
            self._missing_for = time - self._missing_since

    def start_over(self, grace: float) -> None:
        """Retire the missing folder, unless it may only be on a mount that is away for a moment."""
        session, target = self._session, self._target
        in_queue = [job for job in target.live if job.is_in_queue]
        if in_queue and self._missing_for < grace and not session.cancelling:
            return
        address = target.context.address
        if self._count == MOST_PURGES:
            raise RemoteError(f"the run's folder in {address} keeps vanishing; is something removing it?")
        target.cancel(in_queue)
        log.warn(f"{target.run.id} is gone from {address}; tasks whose results are not home run again")
        session.record.add(entries.RunRetired(session.now(), clean=True, site=target.site))
        self._forget_what_was_sent()
        self._count += 1
        self._missing_since = None
        session.wake.set()  # No job is left whose news would bring the next turn about.

    def _mend(self) -> None:
        """Only part of the folder is gone. Results and live jobs are kept."""
        session, target = self._session, self._target
        if not session.record.writable:
            return
        log.warn(f"something has removed files of {target.run.id} from {target.context.address}; inputs are sent again")
        session.record.add(retries.after_thinning(session.state, target.site))
        self._forget_what_was_sent()
        target.prepare(target.run)
