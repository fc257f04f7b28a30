"""A target: where a site's jobs go. It has the machine, its context, the run's folder there, and the back-off."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from dispatcher.config import units
from dispatcher.engine.outage import Activity, Outage
from dispatcher.engine.session import Session
from dispatcher.engine.sites import Place
from dispatcher.errors import ChangeError
from dispatcher.model import JobRef, Observation, Run
from dispatcher.record import journal
from dispatcher.record.rows import JobState, RunFolder, Stock, TaskState
from dispatcher.record.values import Home
from dispatcher.script import layout

T = TypeVar("T")

_RUN_PREFIX = 6  # A run's id begins with this much of its work dir's identity.


def run_prefix(home: Home) -> str:
    return run_prefixes(home)[0]


def run_prefixes(home: Home) -> list[str]:
    """With those that other hosts may have given to its runs."""
    return ["d" + identity[:_RUN_PREFIX] for identity in home.identities]


class Target:
    """Each method makes its calls once, and lets a passing fault through. `outage` decides when to call again."""

    def __init__(self, place: Place, session: Session, all_targets: list[Target]) -> None:
        """It adds itself to `all_targets`."""
        self.site, self.request, self.is_dropped = place
        self.label, self.machine, self.context = place.label, place.request.machine, place.request.machine.context
        self.outage = Outage(
            units.seconds(self.machine.outage_timeout), session, self.label * (len(session.places) > 1)
        )
        self._record, self.all = session.record, all_targets
        self.remote_inputs: set[str] = set()  # Those of the listed tasks that it has.
        all_targets.append(self)

    @property
    def live(self) -> list[JobState]:
        return self._record.state.live_at(self.site)

    def if_it_answers(self, call: Callable[[], T]) -> T | None:
        """Outside the loop. An outage of the only site is waited out. One of several is passed over instead."""
        if len(self.all) == 1:
            return self.outage.wait_out(call)
        results: list[T] = []
        if not self.outage.has_faults:
            self.outage.try_once(Activity.REACH, lambda: results.append(call()))
        return results[0] if results else None

    def where_it_ran(self, task: TaskState) -> Target:
        """Or one that has the same files. This one, if there is none."""
        run = self._record.state.runs.get(task.run)
        if run is None or run.address == self.machine.address:
            return self
        return next((each for each in self.all if run.site == each.site or run.address == each.machine.address), self)

    @property
    def folder(self) -> RunFolder | None:
        """What the record knows of the run's folder there, if there is one."""
        return self._record.state.open_runs.get(self.site)

    @property
    def stock(self) -> Stock:
        return self._record.state.stock_at(self.site)

    @property
    def run(self) -> Run:
        assert self.folder
        return self.run_named(self.folder.id)

    def run_named(self, run_id: str) -> Run:
        return Run(run_id, self._record.work_dir, self._record.folder)

    def new_run(self) -> Run:
        return self.run_named(run_prefix(self._record.state.home) + os.urandom(4).hex())

    def refs(self, jobs: Sequence[JobState]) -> list[JobRef]:
        runs = {run_id: self.run_named(run_id) for run_id in {job.run for job in jobs}}
        return [JobRef(runs[job.run], job.name, job.launch, job.element, job.size, job.scope, job.id) for job in jobs]

    def prepare(self, run: Run) -> None:
        """Make the run's folder, or what a purge has taken of it."""
        home = self._record.state.home
        manifest = {
            "format": journal.FORMAT,
            "run": run.id,
            "host": home.host,
            "work_dir": home.path,
            "identity": home.identity,
            "address": self.machine.address,
        }
        self.context.prepare(run, json.dumps(manifest).encode() + b"\n")
        self.context.set_access(run)

    def is_foreign(self, job: JobState) -> bool:
        """Whether it went to another cluster that shares this disk. Here its id would be a stranger's."""
        if not job.cluster or ";" in (job.id or ""):  # Such an id names its cluster, and is good anywhere.
            return False
        return self.machine.cluster() not in ("", job.cluster)

    def within_reach(self, jobs: Iterable[JobState]) -> list[JobState]:
        """Those that the scheduler may be asked about. Raises if another may still be at work."""
        reached = []
        for job in jobs:
            if not self.is_foreign(job):
                reached.append(job)
            elif job.closed is None and not job.script_is_through and not job.fenced:
                raise ChangeError(self.out_of_reach(job))
        return reached

    def out_of_reach(self, job: JobState) -> str:
        return (
            f"job {job.id or job.name} may still be live on the cluster {job.cluster}, and this is "
            f"{self.machine.cluster()}. Go on from {job.cluster}, or give up its jobs: run with --on-change rerun"
        )

    def query(self, jobs: Iterable[JobState]) -> dict[str, Observation]:
        refs = self.refs(self.within_reach(jobs))
        return self.machine.query(refs) if refs else {}

    def cancel(self, jobs: Iterable[JobState]) -> None:
        if refs := self.refs([job for job in self.within_reach(jobs) if job.id]):
            self.machine.cancel(refs)

    def fence(self, jobs: Sequence[JobState]) -> dict[str, str | None]:
        """Take the claims that are free. For each job whose script was first: its id, or None if it is through."""
        claims = self.context.create(self.run, [layout.claim(job.name) for job in jobs], layout.FENCED)
        holders: dict[str, str | None] = {}
        for job in jobs:
            claim = claims.get(layout.claim(job.name), layout.FENCED)  # With no folder for claims, none can start.
            if claim != layout.FENCED:
                is_through = claim.strip() in (b"", layout.CLOSED.strip())
                holders[job.name] = None if is_through else claim.decode(errors="replace").strip()
        return holders

    def overwrite_claims(self, jobs: Sequence[JobState]) -> None:
        """A script that is requeued then runs nothing, and one that is running stops."""
        if jobs and self.context.live:
            self.context.write(self.run, {layout.claim(job.name): layout.FENCED for job in jobs})

    def revoke(self, tags: Iterable[str]) -> None:
        self.context.write(self.run, {layout.REVOKED: "".join(f"{tag}\n" for tag in sorted(tags)).encode()})

    def tags_among(self, tags: Iterable[str]) -> set[str]:
        names = {layout.tag(tag): tag for tag in tags}
        return {names[name] for name in self.context.read(self.run, dict.fromkeys(names, 0))}

    def marks(self) -> Counter[str | None]:
        """How many replicas of each job have succeeded."""
        return Counter(map(layout.job_of_mark, self.context.names(self.run, layout.LOGS)))
