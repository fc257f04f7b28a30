"""Whether one of several sites answers. A call to one that does not may hang, and would hold up the others."""

from __future__ import annotations

import functools
import math
from concurrent.futures import Future

from dispatcher.engine.outage import Activity
from dispatcher.engine.session import Session
from dispatcher.engine.target import Target, run_prefix


class Link:
    """After each fault the loop leaves the site alone, until a harmless call beside the loop has gone through."""

    def __init__(self, session: Session, target: Target) -> None:
        self._session, self._target = session, target
        self._faults_known = 0  # So many had there been when that was.
        self._probe: Future[object] | None = None

    @property
    def is_up(self) -> bool:
        return len(self._target.all) == 1 or self._faults_known == self._target.outage.count

    @property
    def next_time(self) -> float:
        return math.inf if self._probe else self._target.outage.next_try(Activity.REACH)

    def mend(self, is_needed: bool) -> None:
        """Only for a site that `is_needed` does `outage_timeout` end the run."""
        session, target, outage = self._session, self._target, self._target.outage
        if self._probe and self._probe.done():
            probe, self._probe = self._probe, None
            if not is_needed:
                outage.begin_anew_if_due(Activity.REACH)
            if outage.try_once(Activity.REACH, probe.result):
                self._faults_known = outage.count
        if not (self.is_up or self._probe or outage.is_paused(Activity.REACH)):
            stem = target.run_named(run_prefix(session.state.home))
            self._probe = session.clock.spawn(functools.partial(target.context.siblings, stem))
            self._probe.add_done_callback(lambda _: session.wake.set())
