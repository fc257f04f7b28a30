"""Carrying out the planner's moves on jobs: fencing, stopping and closing them."""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Mapping

from dispatcher.engine.loop.observer import Observer
from dispatcher.engine.rules import retries, vanished, verdicts
from dispatcher.engine.rules.lifecycle import Move, Receipt, Verb
from dispatcher.engine.rules.policy import Policy
from dispatcher.engine.rules.verdicts import Evidence
from dispatcher.engine.session import Session
from dispatcher.engine.target import Target
from dispatcher.errors import RemoteError
from dispatcher.helpers import log
from dispatcher.model import Cause, Presence
from dispatcher.record import entries
from dispatcher.record.rows import JobState, TaskState

LOG_TAIL = 4000
MARK_PAUSE = 1.0


class Closer:
    def __init__(self, session: Session, target: Target, observer: Observer, policy: Policy) -> None:
        self._session, self._target, self._observer, self._policy = session, target, observer, policy
        self.can_move: Callable[[TaskState], bool] = lambda task: False  # To another site.
        self.trouble = ""  # Why the latest job that ran nothing ended, unless one has run something since.
        self.cancelled: dict[str, float] = {}
        self.close_after: dict[str, float] = {}

    def next_time(self, after: float) -> float:
        return min((time for time in self.close_after.values() if time > after), default=math.inf)

    def handle(self, move: Move, jobs: list[JobState], receipts: Mapping[str, Receipt]) -> None:
        match move.verb:
            case Verb.FENCE:
                self._fence(jobs)
            case Verb.WITHDRAW:
                self._fence(jobs)
                self._stop([job for job in jobs if job.fenced], move.cause)
            case Verb.STOP:
                self._stop(jobs, move.cause)
            case Verb.CANCEL:
                self._cancel(jobs)
            case Verb.CLOSE:
                self._close(jobs, receipts)
            case Verb.GIVE_UP:
                raise RemoteError(jobs[0].reason)

    def revoke(self, tags: list[str]) -> None:
        assert self._target.folder
        self._target.revoke({*self._target.folder.revoked, *tags})
        self._session.record.add(entries.Revoked(self._session.now(), tags, self._target.site))
        self._observer.expect_news()

    def cancel_strays(self) -> None:
        """A job that turns up after it was fenced runs nothing, but would sit in the queue."""
        target, machine = self._target, self._target.machine
        never_seen = [
            job
            for job in self._session.state.jobs.values()
            if job.fenced and job.id is None and job.run == target.run.id and not job.reason
        ]
        if not (refs := target.refs(target.within_reach(never_seen))):
            return
        with contextlib.suppress(RemoteError):
            seen = machine.query(refs)
            alive = {name: each.id for name, each in seen.items() if each.presence is not Presence.ENDED}
            if strays := [ref._replace(id=alive[ref.name]) for ref in refs if ref.name in alive]:
                machine.cancel(strays)
            if unseen := [ref for ref in refs if ref.name not in seen]:
                machine.discard(unseen)

    def _fence(self, jobs: list[JobState]) -> None:
        holders = self._target.fence(jobs)
        fenced = [job.name for job in jobs if job.name not in holders]
        self._session.record.add(entries.Claims(self._session.now(), fenced, holders))
        self._observer.expect_news()

    def _stop(self, jobs: list[JobState], cause: Cause | None) -> None:
        if jobs and cause:
            self._session.record.add(entries.Stopping([job.name for job in jobs], cause))
            self._observer.hurry()

    def _cancel(self, jobs: list[JobState]) -> None:
        try:
            self._target.overwrite_claims(jobs)
        finally:  # Either way stops a job, and only one of them may be open.
            self._tell_scheduler(jobs)
        self._observer.hurry()

    def _tell_scheduler(self, jobs: list[JobState]) -> None:
        self._target.cancel(jobs)
        self.cancelled.update(dict.fromkeys((job.name for job in jobs if job.id), self._session.now()))

    def _close(self, jobs: list[JobState], receipts: Mapping[str, Receipt]) -> None:
        session, policy = self._session, self._policy
        # Stopping the workers that have outlived a failed one may remove that one's log too.
        rescued = self._log_tails([job for job in jobs if job.replicated and job.may_return and not job.stop])
        if session.record.writable:  # Otherwise this is a command that only looks.
            self._make_sure_they_stay_down([job for job in jobs if not verdicts.speaks_for_itself(job, policy)])
        found = self._gather_evidence(
            [job for job in jobs if verdicts.needs_evidence(session.state, job, policy)], receipts, rescued
        )
        judged: list[entries.Verdict] = []
        causes: dict[str, Cause | None] = {}
        for job in jobs:
            evidence = found.get(job.name)
            if evidence and verdicts.marks_may_be_late(job, evidence, session.now(), policy):
                self.close_after[job.name] = session.now() + MARK_PAUSE
                continue
            self.close_after.pop(job.name, None)
            movable = set(filter(self.can_move, session.state.held_by(job) if policy.is_one_of_several else ()))
            cause, of_tasks = verdicts.judge(
                session.state, job, (evidence or Evidence())._replace(movable=movable), policy
            )
            causes[job.name] = cause
            judged += of_tasks
            if job.attempts or (cause and cause not in retries.NOBODYS_FAULT):
                self.trouble = (
                    ""
                    if job.attempts or not cause
                    else ": ".join(filter(None, [cause.value, job.reason_at_stop, *job.warnings[-1:]]))
                )
        if causes:
            session.record.add(entries.Judged(session.now(), judged, causes))

    def _make_sure_they_stay_down(self, jobs: list[JobState]) -> None:
        """Their tasks are about to be given to other jobs."""
        self._target.overwrite_claims([job for job in jobs if not job.fenced])
        self._tell_scheduler([job for job in jobs if job.name not in self.cancelled and _may_be_in_the_queue(job)])
        unknown = [job.id for job in jobs if job.id and job.presence is Presence.GONE and not job.stop]
        if unknown and not self._policy.traits.can_fence:
            log.warn(
                f"{type(self._target.machine).__name__} does not know job {log.some(unknown, 20)}, "
                "whose tasks run again. If the region or the account has changed, it may still be live in the old one, "
                "so cancel it there"
            )

    def _gather_evidence(
        self, jobs: list[JobState], receipts: Mapping[str, Receipt], rescued: Mapping[str, bytes]
    ) -> dict[str, Evidence]:
        if not jobs:
            return {}
        target, state = self._target, self._session.state
        self._observer.read_events(jobs)
        # Tags are the truth: a script can die between writing one and saying so.
        tags = target.tags_among(task.tag for job in jobs for task in state.held_by(job))
        marks = target.marks() if any(job.replicas for job in jobs) else Counter()
        tails = self._log_tails([job for job in jobs if job.id and not job.stop])
        evidence = {}
        for job in jobs:
            output = (tails.get(job.name) or rescued.get(job.name, b"")).decode(errors="replace").strip()
            hint = target.machine.explain(output)
            if vanished.was_cancelled_in_the_queue(job, state.jobs.values(), output, self._policy):
                hint = Cause.CANCELLED
            if job.name in receipts and not receipts[job.name].found:
                output += "\nthe job ended with no result archive"
            evidence[job.name] = Evidence(tags, output.strip(), hint, marks[job.name])
        return evidence

    def _log_tails(self, jobs: list[JobState]) -> dict[str, bytes]:
        with contextlib.suppress(RemoteError):  # A log is a help, and must not hold up or end the run.
            return self._target.machine.log_tails(self._target.refs(jobs), LOG_TAIL) if jobs else {}
        return {}


def _may_be_in_the_queue(job: JobState) -> bool:
    if job.may_return or job.presence is Presence.WAITING:
        return True
    # A script that was stopped may have been requeued, and the listing may be late.
    return job.presence is not Presence.ENDED and not (job.exit and job.exit.how.is_final)
