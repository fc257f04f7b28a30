"""Asking the scheduler and reading events, each at its own pace, and recording what is new."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable

from dispatcher.engine.backlog import Backlog
from dispatcher.engine.loop.purges import Purges
from dispatcher.engine.outage import Activity
from dispatcher.engine.rules import vanished
from dispatcher.engine.session import Session
from dispatcher.engine.target import Target
from dispatcher.helpers import log, shared_disk
from dispatcher.model import Cause, Observation, Presence
from dispatcher.record import entries, events
from dispatcher.record.entries import Sighting
from dispatcher.record.rows import JobState
from dispatcher.record.values import Phase, Stage
from dispatcher.script import layout

FIRST_READ = 0.02
FIRST_QUERY = 1.0


class Observer:
    def __init__(self, session: Session, target: Target, purges: Purges, backlog: Backlog) -> None:
        self._session, self._target, self._purges, self._backlog = session, target, purges, backlog
        self.queried = self.read = 0.0  # When the last of each that succeeded began.
        self._interval = session.request.options.check_interval
        self._started = self._last_news = session.now()
        self._next_query = self._next_read = math.inf
        self._hurried = -math.inf
        self._listed_until: dict[str, float] = {}  # By job: the scheduler cannot have forgotten it before then.
        self._warned: set[str] = set()

    @property
    def next_time(self) -> float:
        return min(self._query_time, self._read_time) if self._is_watching else math.inf

    @property
    def pause(self) -> float:
        """Between two readings of events, as it was last."""
        return self._next_read - self.read if self.read else 0

    @property
    def is_cut_off(self) -> bool:
        outage = self._target.outage
        return outage.is_failing(Activity.QUERY) or outage.is_failing(Activity.READ)

    def expect_news(self) -> None:
        now = self._last_news = self._session.now()
        self._next_read = min(self._next_read, now + FIRST_READ)

    def expect_jobs(self) -> None:
        """After a submit. The first query comes early, to show why jobs wait; later ones keep the pace."""
        if self._next_query == math.inf:
            self._next_query = self._session.now() + min(FIRST_QUERY, self._interval)
        self.expect_news()

    def hurry(self) -> None:
        """Ask the scheduler soon: a submit's outcome is unknown, or a job is being stopped."""
        now = self._hurried = self._session.now()
        self._next_query = min(self._next_query, now + min(FIRST_QUERY, self._interval))
        self.expect_news()

    def look_next_turn(self) -> None:
        self._next_query = self._next_read = self._session.now()

    def look(self) -> None:
        """Observe now. Not for the loop."""
        for call in (self.foreign_jobs, self._query, self._read_all):
            self._target.if_it_answers(call)
        if self._target.outage.has_faults:
            self.look_next_turn()

    def foreign_jobs(self) -> list[JobState]:
        """The jobs on another cluster that may still be live. Only their events can tell."""
        jobs = [job for job in self._target.live if self._target.is_foreign(job)]
        if jobs:
            self.read_events(jobs)
        return [job for job in jobs if not job.script_is_through and not job.fenced]

    def observe(self) -> None:
        """Do whatever is due. The queue comes first: a job that has left it has written all it will."""
        outage, now = self._target.outage, self._session.now()
        if not self._is_watching:
            outage.forget(Activity.QUERY)
            outage.forget(Activity.READ)
            return
        has_queried = now >= self._query_time and outage.try_once(Activity.QUERY, self._query)
        if has_queried or now >= self._read_time:
            outage.try_once(Activity.READ, self._read_all)

    def read_events(self, jobs: list[JobState]) -> None:
        session, began = self._session, self._session.now()
        offsets = {layout.events(job.name): job.offset for job in jobs}
        files = self._target.context.read(self._target.run, {layout.MANIFEST: 0, **offsets})
        shared_disk.look_anew()  # What jobs wrote before they said so.
        self._purges.note(began, has_manifest=layout.MANIFEST in files, has_events=bool(files))
        news = {}
        for job in jobs:
            if lines := events.whole_lines(files.get(layout.events(job.name), b"")):
                news[job.name] = (job.offset + len(lines), events.parse(os.fsdecode(lines)))
        if news:
            self._last_news = session.now()
            session.record.add(entries.Events(self._last_news, news))
            self._warn(session.state.jobs[name] for name in news)

    @property
    def _is_watching(self) -> bool:
        return bool(self._target.live) or self._purges.folder_is_missing

    @property
    def _query_time(self) -> float:
        return max(self._next_query, self._target.outage.next_try(Activity.QUERY))

    @property
    def _read_time(self) -> float:
        return max(self._next_read, self._target.outage.next_try(Activity.READ))

    def _query(self) -> None:
        session, began = self._session, self._session.now()
        jobs = self._target.live
        found = self._target.query(jobs)
        sightings = [self._sighting(job, found.get(job.name), began) for job in jobs]
        if news := [seen for job, seen in zip(jobs, sightings, strict=True) if seen != Sighting.last_of(job)]:
            session.record.add(entries.Seen(began, news))
            self._warn_of_doubts(news)
        self.queried = began
        pause = self._interval
        if any(job.stage is Stage.STOPPING or job.id is None for job in jobs):
            pause = min(pause, max(FIRST_QUERY, (began - self._hurried) / 2))
        self._next_query = session.now() + pause if jobs else math.inf

    def _sighting(self, job: JobState, seen: Observation | None, began: float) -> Sighting:
        if seen is None:
            return vanished.sighting_of_absence(job, self._session.now(), self._listed_until.get(job.name, 0))
        if seen.kept_for:
            self._listed_until[job.name] = began + seen.kept_for
        job_id = None if seen.presence is Presence.UNCONFIRMED else seen.id
        peak = seen.peak_memory or job.peak_memory
        return Sighting(job.name, job_id, seen.presence, seen.reason, seen.cause, seen.code, seen.may_return, peak)

    def _read_all(self) -> None:
        began = self._session.now()
        self.read_events(self._target.live)
        now = self._session.now()
        self.read, self._next_read = began, now + self._pause_between_reads(now, cost=now - began)

    def _pause_between_reads(self, now: float, cost: float) -> float:
        """A short run ends when its tasks do, and a long one stays quiet."""
        longest, for_silence, for_age = self._interval, 0.06 * (now - self._last_news), 0.01 * (now - self._started)
        if self._target.context.nearby:  # Cheap enough to keep a workstation's slots filled, however long the run.
            longest = min(longest, max(0.5, 200 * cost))
            if self._backlog.queues:  # Work waits for a job's end.
                for_age = min(for_age, 10 * cost)
        # With thousands of tasks to go, the end is not near, and fewer, larger batches leave them the CPU.
        for_size = min(0.3, 1e-4 * self._session.state.counts[Phase.LIVE])
        return min(max(FIRST_READ, for_silence, for_age, for_size), longest)

    def _warn(self, jobs: Iterable[JobState]) -> None:
        for job in jobs:
            for warning in set(job.warnings) - self._warned:
                self._warned.add(warning)
                log.warn(f"in a job's script: {warning}")

    def _warn_of_doubts(self, news: list[Sighting]) -> None:
        for seen in news:
            if seen.cause is Cause.UNSCHEDULABLE and seen.may_return and seen.reason not in self._warned:
                self._warned.add(seen.reason)
                log.warn(
                    f"job {seen.id} may never start: {seen.reason}. It is waited for, up to any queue_timeout; "
                    "to replace it, mend the resources and run again"
                )
