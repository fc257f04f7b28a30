"""`plan`: what a run would do, worked out without touching anything."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from dispatcher.engine.commands import run
from dispatcher.engine.commands.admission import Admission
from dispatcher.engine.loop.driver import Driver
from dispatcher.engine.loop.site import Site
from dispatcher.engine.request import Request
from dispatcher.engine.resume import choose_record
from dispatcher.engine.resume.decisions import Treatment
from dispatcher.engine.resume.reconcile import Reconciliation
from dispatcher.engine.rules import pools, retries
from dispatcher.engine.rules.grouping import Group
from dispatcher.engine.rules.room import Room, our_jobs
from dispatcher.engine.session import Session
from dispatcher.engine.target import run_prefix
from dispatcher.helpers import paths
from dispatcher.helpers.bulk import in_bulk
from dispatcher.record import entries, results, stages
from dispatcher.record.rows import TaskState
from dispatcher.record.state import State
from dispatcher.record.values import Phase


class PlannedTask(NamedTuple):
    name: str
    action: str  # run, keep, adopt, collect, failed, blocked, or ask (for `on_change`)
    reason: str


class Place(NamedTuple):
    """Where a task ran or is running, or the job on whose list it waits."""

    job_id: str
    host: str


@dataclass(frozen=True)
class Plan:
    tasks: list[PlannedTask]
    jobs: int  # How many would be submitted.
    script: str | None  # That of the first of them.
    places: list[Place | None] = field(default_factory=list)  # One for each task.
    bytes_to_send: int | None = None  # Of inputs, before compression. None if tasks read them where they are.
    waits_for: list[tuple[str, ...]] = field(default_factory=list)  # For each task, as in `TaskResult`.
    machines: list[str] = field(default_factory=list)  # Likewise, if there are several.


@contextlib.contextmanager
def foreseen(request: Request) -> Iterator[tuple[Driver, Reconciliation]]:
    """A driver whose state is what a run would start from. Nothing is written, here or there."""
    run.require_work_dir(request)
    kin = choose_record.Kin(request.whole_list or request.specs, not request.options.allow_overlaps)
    choice = choose_record.choose(request, kin)
    record = choice.record
    with run.driving(Session(request, record)) as driver:
        with in_bulk():
            decided = Admission(driver, choice, kin).review(request.specs)
        if decided.moving:
            record.add(entries.RunRetired(driver.session.now(), clean=False, site=driver.site.target.site))
        record.add(*decided.entries)
        driver.session.note_admitted(len(request.specs))
        yield driver, decided


def plan(request: Request) -> Plan:
    with foreseen(request) as (driver, decided):
        state = driver.state
        stopped_first = [retries.for_free(task) for task in state.replaced.values() if state.find(task.uid) is task]
        driver.session.record.add(entries.Judged(driver.session.now(), stopped_first))
        for site in driver.sites:  # The cap decides how many jobs a pool has.
            if site.policy.has_pools and (state.pending or state.pools):
                site.target.if_it_answers(site.learn_job_cap)
        driver.group_all()
        groups = [(site, group) for site in driver.sites for queue in site.backlog.queues.values() for group in queue]
        shared = paths.shared_folders(spec.folder for spec in request.specs)
        blocked = stages.blockage(state).blocked
        tasks = [
            PlannedTask(
                results.name_of(task, shared), "blocked", f"{results.name_of(blocked[task], shared)} has failed"
            )
            if task in blocked and decision.treatment is not Treatment.ASK
            else PlannedTask(results.name_of(task, shared), decision.treatment.value, decision.reason)
            for task, decision in zip(state.listed, decided.decisions, strict=True)
        ]
        places = [_place_of(state, task) for task in state.listed]
        more = 0 if groups else sum(map(functools.partial(_more_jobs, state), driver.sites))
        script = _script_of(state, *groups[0]) if groups else None
        to_send = (
            None if driver.site.holding.has_originals else sum(site.transfers.bytes_to_send() for site in driver.sites)
        )
        machines = [
            state.labels.get(state.site_of(task), "") if place and state.has_had_machines else ""
            for task, place in zip(state.listed, places, strict=True)
        ]
        waits_for = [() if task.is_done else tuple(results.waits_for(state, task, shared)) for task in state.listed]
        return Plan(tasks, len(groups) + more, script, places, to_send, waits_for, machines)


def _more_jobs(state: State, site: Site) -> int:
    free = Room(state, our_jobs(state, site.target.site), site.policy)
    return sum(pools.more_jobs(pool, state, free, site.policy) for pool in state.pools_at(site.target.site))


def _place_of(state: State, task: TaskState) -> Place | None:
    job = state.job_of(task)
    return Place(job.id, job.host_of(task.attempt)) if job and job.id and task.phase is not Phase.PENDING else None


def _script_of(state: State, site: Site, group: Group) -> str:
    target = site.target
    folder = target.run if target.folder else target.run_named(run_prefix(state.home) + "0" * 8)
    launch = target.outage.wait_out(lambda: site.submitter.build(folder, [group]))
    return launch.files[launch.script].decode(errors="replace")
