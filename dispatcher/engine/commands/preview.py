"""`plan`: what a run would do, worked out without touching anything."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from dispatcher.engine.commands import run
from dispatcher.engine.loop.driver import Driver
from dispatcher.engine.request import Request
from dispatcher.engine.resume import choose_record
from dispatcher.engine.resume.reconcile import Reconciliation
from dispatcher.engine.rules import pools
from dispatcher.engine.rules.backlog import Group
from dispatcher.engine.rules.room import Room, our_jobs
from dispatcher.engine.session import Session
from dispatcher.engine.target import run_prefix
from dispatcher.helpers import paths
from dispatcher.record import entries, results
from dispatcher.record.state import TaskState
from dispatcher.record.values import Phase


class PlannedTask(NamedTuple):
    name: str
    action: str  # run, keep, adopt, collect, failed, or ask (for `on_change`)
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


@contextlib.contextmanager
def foreseen(request: Request) -> Iterator[tuple[Driver, Reconciliation]]:
    """A driver whose state is what a run would start from. Nothing is written, here or there."""
    run.require_work_dir(request)
    kin = choose_record.Kin(request.specs)
    choice = choose_record.choose(request, kin)
    record = choice.record
    with run.driving(Session(request, record)) as driver:
        decided = run.review(driver, choice, kin)
        if decided.moving:
            record.add(entries.RunRetired(driver.session.now(), clean=False))
        record.add(*decided.entries)
        yield driver, decided


def plan(request: Request) -> Plan:
    with foreseen(request) as (driver, decided):
        state = driver.state
        state.replaced.clear()  # They would be stopped first.
        if driver.policy.has_pools and (state.ungrouped or state.pools):  # The cap decides how many jobs a pool has.
            driver.target.outage.wait_out(driver.learn_job_cap)
        driver.backlog.refill(state, driver.policy)
        groups = [group for queue in driver.backlog.queues.values() for group in queue]
        shared = paths.shared_folders(spec.folder for spec in request.specs)
        tasks = [
            PlannedTask(results.name_of(task, shared), decision.treatment.value, decision.reason)
            for task, decision in zip(state.listed, decided.decisions, strict=True)
        ]
        places = [_place_of(task) for task in state.listed]
        free = Room(our_jobs(state), driver.policy)
        more = sum(pools.more_jobs(pool, state, free, driver.policy) for pool in state.pools.values() if not groups)
        script = _script_of(driver, groups[0]) if groups else None
        to_send = None if driver.target.context.reads_originals else driver.transfers.bytes_to_send()
        return Plan(tasks, len(groups) + more, script, places, to_send)


def _place_of(task: TaskState) -> Place | None:
    return Place(task.job.id, task.job.host) if task.job and task.job.id and task.phase is not Phase.PENDING else None


def _script_of(driver: Driver, group: Group) -> str:
    target, state = driver.target, driver.state
    folder = target.run if state.run else target.run_named(run_prefix(state.home) + "0" * 8)
    launch = target.outage.wait_out(lambda: driver.submitter.build(folder, [group]))
    return launch.files[launch.script].decode(errors="replace")
