"""`run` and `resume`: from taking up the record to the end of the loop."""

from __future__ import annotations

import contextlib
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from dispatcher.engine.clock import Clock
from dispatcher.engine.commands import finish
from dispatcher.engine.commands.finish import Conclusion
from dispatcher.engine.loop.driver import Driver
from dispatcher.engine.loop.progress import Display
from dispatcher.engine.request import OnChange, Request
from dispatcher.engine.resume import choose_record, recovery, scan
from dispatcher.engine.resume.choose_record import Choice, Kin
from dispatcher.engine.resume.decisions import Circumstances, Treatment
from dispatcher.engine.resume.reconcile import Reconciliation, reconcile
from dispatcher.engine.rules import lifecycle
from dispatcher.engine.rules.policy import Policy
from dispatcher.engine.rules.room import our_jobs
from dispatcher.engine.session import Session
from dispatcher.errors import CancelledError, ChangeError, ConfigError, FileError, MissingFileError
from dispatcher.helpers import disk, log, paths
from dispatcher.helpers.bulk import in_bulk
from dispatcher.model import Cause
from dispatcher.record import entries, summary
from dispatcher.record.state import JobState
from dispatcher.record.values import Ending, Phase, Stage

_TREATMENTS = {
    Treatment.KEEP: "skipped as finished",
    Treatment.COLLECT: "finished and to collect",
    Treatment.ADOPT: "adopted in live jobs",
    Treatment.FAILED: "failed",
    Treatment.RUN: "to run",
}


@contextlib.contextmanager
def opened(request: Request, clock: Clock | None = None, display: Display | None = None) -> Iterator[Driver]:
    """A driver that holds the record, with the request's tasks taken in."""
    require_work_dir(request)
    with disk.disk_errors(request.work_dir):
        request.work_dir.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as held:
        with in_bulk():
            driver = _open(request, clock, display, held)
        yield driver


def _open(request: Request, clock: Clock | None, display: Display | None, held: contextlib.ExitStack) -> Driver:
    kin = Kin(request.specs)
    choice = held.enter_context(choose_record.taking_up(request, kin))
    driver = held.enter_context(driving(Session(request, choice.record, clock), display))
    decided = review(driver, choice, kin)
    for other in choice.to_absorb:
        other.close()
    if decided.is_earlier_stage:
        # A script has been started again from its top. The record stays with the stage that is unfinished.
        choice.record.close()
    _take_in(driver, decided)
    if choice.record.writable:
        choice.record.driver.end_reservation()
    choice.neighbours.clear()  # They would stay in memory for the whole run.
    return driver


def carry_out(driver: Driver) -> Conclusion | None:
    """Returns nothing for a dry run."""
    state = driver.state
    if driver.session.request.options.dry_run:
        driver.send_inputs()
        if driver.session.cancelling:
            raise CancelledError("the dry run was cancelled")
        tasks = log.count(state.counts[Phase.PENDING], "task")
        log.info(f"dry run: the inputs of {tasks} are in place; nothing was submitted")
        return None
    if not driver.session.record.writable:
        return finish.finish_earlier_stage(driver)
    while True:
        if state.counts[Phase.COLLECTED] < len(state.listed) or (
            state.common_due and driver.session.request.backward_common
        ):
            finish.set_success_file(driver, present=False)
        ending = driver.run()
        jobs_are_alive = bool(our_jobs(state))
        if ending is Ending.LEFT or jobs_are_alive or driver.common_outputs.collect():
            return finish.finish(driver, ending)


def require_work_dir(request: Request) -> None:
    if not request.work_dir.is_dir() and (request.forward_common or any(spec.forward for spec in request.specs)):
        raise MissingFileError(f"the work dir {request.work_dir} does not exist; check work_base and local_root")


@contextlib.contextmanager
def driving(session: Session, display: Display | None = None) -> Iterator[Driver]:
    driver = Driver(session, display)
    try:
        yield driver
    except FileError as error:
        if not session.record.writable or session.record.path.parent.exists():
            raise
        raise FileError(
            f"{session.record.path.parent} was removed during the run. Jobs are left as they are; "
            "run it again to rebuild the record from the remote files"
        ) from error
    finally:
        driver.close()
        summary.save(session.record)
        session.record.save_snapshot()
        if session.record.writable:
            shutil.rmtree(session.record.scratch, ignore_errors=True)


def review(driver: Driver, choice: Choice, kin: Kin) -> Reconciliation:
    """Compare the request with the record and the world. With a record that is not locked, it only looks."""
    session, record, state = driver.session, driver.session.record, driver.state
    if record.work_dir.is_dir():  # For a plan it need not be.
        recovery.check_home(record)
    for other in choice.to_absorb:
        recovery.absorb(record, other, kin)
    on_disk = scan.scan(session, driver.holding)
    _warn_of_rivals(session.request)
    _warn_of_links(driver, on_disk)
    if driver.holding.has_copies:  # In place, a task that has started may have used an input up.
        on_disk.require()
    failed = state.uids_in(Phase.FAILED)
    circumstances = Circumstances(on_disk, choice.neighbours, failed, _is_moving(driver))
    if not circumstances.moving:
        refresh(driver)
    decided = reconcile(session, driver.holding, circumstances)
    is_unfinished = state.ending is not Ending.COMPLETE and not decided.is_earlier_stage
    if circumstances.moving and not session.request.machine_given and state.run and is_unfinished:
        raise ConfigError(
            f"the run is unfinished on {state.run.address}, and no machine was given this time. "
            "Give it again (--machine), use `dispatcher resume`, or name Shell to go on here"
        )
    has_work = decided.counts[Treatment.KEEP] < len(decided.decisions)
    if has_work and not session.request.machine_given and state.settings and not _is_this_host(state.settings.machine):
        last = "{batch_type} through {context_type}".format_map(state.settings.machine)
        log.warn(f"no machine was given, so tasks run on this one; the last run was on {last}")
    may_have_lost_a_run = bool(state.home.identity) and (state.run is None or driver.purges.folder_is_missing)
    if has_work and may_have_lost_a_run and recovery.adopt_orphan(record, driver.target, kin):
        refresh(driver)
        decided = reconcile(session, driver.holding, circumstances)
    return decided


def _is_this_host(machine: Mapping[str, Any]) -> bool:
    return machine["batch_type"] == "Shell" and machine["context_type"] in ("LocalContext", "LazyLocalContext")


def _is_moving(driver: Driver) -> bool:
    """Whether the run is to go on on another machine. Two clusters that share a disk are two machines."""
    session, target, run = driver.session, driver.target, driver.state.run
    if run is None or not recovery.is_within_sight(session.record, target):
        return run is not None
    if foreign := target.outage.wait_out(driver.observer.foreign_jobs):
        # With the same config it may be a slip, such as the wrong login node. In place, two jobs would share a folder.
        is_meant = run.address != target.machine.address and driver.holding.has_copies
        if not is_meant and session.request.options.on_change is not OnChange.RERUN:
            raise ChangeError(target.out_of_reach(foreign[0]))
        return True
    recovery.take_new_name(session.record, target)
    return False


def refresh(driver: Driver) -> None:
    """Bring the record up to date with the run's folder and the scheduler."""
    record, state = driver.session.record, driver.state
    if state.run and state.run.ready:
        recovery.check_owner(record, driver.target)
    if state.run is None:
        return
    if state.unsynced and state.boot != disk.boot_id() and driver.holding.has_copies:
        # This machine went down before those results were sure to be on its disk.
        current = [task for task in state.unsynced if state.tasks.get(task.uid) is task and task.job]
        record.add(entries.Uncollected([task.uid for task in current if task.phase is Phase.COLLECTED]))
    recovery.merge_intents(record, driver.target)
    if state.run.ready:
        driver.catch_up()


def _warn_of_rivals(request: Request) -> None:
    shared = paths.shared_folders(spec.folder for spec in request.specs)
    outputs = Counter(
        paths.join(spec.folder, name)
        for spec in request.specs
        if spec.folder in shared
        for name in spec.outputs
        if name not in spec.logs and not paths.is_glob(name)
    )
    if contested := [path for path, count in outputs.items() if count > 1]:
        log.warn(f"several tasks have the output {log.some(contested)}, so one may overwrite another's")


def _warn_of_links(driver: Driver, on_disk: scan.Scan) -> None:
    request = driver.session.request
    if on_disk.aliases:
        log.warn(f"{log.some(on_disk.aliases)} are one folder, so one task may overwrite another's files")
    if on_disk.linked and not driver.holding.has_copies and (request.forward_common or request.backward_common):
        log.warn(
            f"{log.some(on_disk.linked)} is reached through a link, so in place `..` may not lead from there to the "
            "common files: use $REMOTE_ROOT"
        )


def _take_in(driver: Driver, decided: Reconciliation) -> None:
    session, record, state = driver.session, driver.session.record, driver.state
    request, settings = session.request, session.request.settings
    decided.require_answers(request.specs)
    if request.options.rerun and state.forced:
        log.info("going on with the rerun that was begun before")
    if decided.moving and not decided.is_earlier_stage:
        _change_machine(driver)
    while decided.entries:  # Each gives up its memory to the tasks that come of the next.
        entry = decided.entries.pop(0)
        record.add(entry)
        if type(entry) is entries.TasksAdded:
            record.add(*driver.holding.before_first_attempt(state.tasks[row.uid] for row in entry.rows))
    env = request.envs[""]
    own_envs = {profile: each for profile, each in request.envs.items() if each != env}
    record.add(entries.Began(session.now(), disk.boot_id(), env, decided.forced, settings, own_envs))
    _say_what_follows(driver, decided)


def _change_machine(driver: Driver) -> None:
    session, target, state = driver.session, driver.target, driver.state
    assert state.run
    retired = entries.RunRetired(session.now(), clean=False)
    left_behind = [task.spec.folder for task in state.listed if task.checkpoint.is_remote and task.has_checkpoint]
    if left_behind:
        log.warn(f"the newest checkpoint of {log.some(left_behind)} stays in {state.run.id} on {state.run.address}")
    if not state.live and not state.finished:
        session.record.add(retired)
        return
    if session.request.options.dry_run:
        raise ConfigError(f"the run is under way on {state.run.address}, and a dry run elsewhere would give it up")
    # The new folder comes first: a slip in the config must not cost the jobs on the old machine.
    run = target.new_run()
    target.outage.wait_out(lambda: target.prepare(run))
    _stop_foreign_jobs(driver)
    jobs = [job.id or job.name for job in state.live.values()]
    alive = f"jobs {log.some(jobs, 20)} may still be live there, so cancel them; " if jobs else ""
    log.warn(f"the machine was {state.run.address}: {alive}what was not collected from {state.run.id} runs again")
    session.record.add(retired, entries.RunOpened(run.id, target.machine.address, ready=True))


def _stop_foreign_jobs(driver: Driver) -> None:
    """No cancel reaches another cluster, but its jobs look at their claims on the disk that the two share."""
    session, target = driver.session, driver.target
    if not recovery.is_within_sight(session.record, target):
        return
    jobs = target.outage.wait_out(driver.observer.foreign_jobs)
    target.outage.wait_out(lambda: target.overwrite_claims(jobs))
    deadline = session.now() + (0 if driver.holding.has_copies else driver.policy.grace)
    while session.now() < deadline and any(job.claimed and not job.exit for job in jobs):
        session.pause(1)
        target.outage.wait_out(driver.observer.foreign_jobs)


def _say_what_follows(driver: Driver, decided: Reconciliation) -> None:
    request, state = driver.session.request, driver.state
    counts = decided.counts
    parts = ", ".join(f"{counts[each]:,} {words}" for each, words in _TREATMENTS.items() if counts[each])
    log.info(f"{log.count(len(request.specs), 'task')} on {type(request.machine).__name__}: {parts}")
    if replacing := sum(decision.replaces for decision in decided.decisions):
        log.warn(f"a new command replaces the earlier results of {log.count(replacing, 'task')}")
    if counts[Treatment.RUN] and (reason := driver.policy.why_no_pool()):
        log.warn(f"running without a pool: {reason}")
    if repeats := Counter(decision.reason for decision in decided.decisions if decision.repeats):
        reasons = [
            reason if len(repeats) == 1 else f"{reason} ({number:,})" for reason, number in repeats.most_common()
        ]
        log.runs_again(repeats.total(), log.some(reasons, 3))
    if decided.is_earlier_stage:
        return
    ours = set(our_jobs(state))
    _say_what_becomes_of_queued_jobs([job for job in ours if job.stage is Stage.QUEUED], driver.policy)
    if jobs := [job.id or job.name for job in state.live.values() if job not in ours]:
        log.info(f"left alone, as their tasks are no longer listed: {log.count(len(jobs), 'job')} ({log.some(jobs)})")
    if away := [task.spec.name or task.spec.folder for task in state.finished.values() if not task.is_listed]:
        log.info(f"finished, but not fetched as they are no longer listed: {log.some(away)}")


def _say_what_becomes_of_queued_jobs(jobs: list[JobState], policy: Policy) -> None:
    outdated = [job for job in jobs if lifecycle.has_old_resources(job, policy)]
    if stuck := [job for job in outdated if job.cause is Cause.UNSCHEDULABLE]:
        log.info(f"replacing {log.count(len(stuck), 'job')} that could not start as submitted: {stuck[0].reason}")
    if kept := len(outdated) - len(stuck):
        log.info(f"still queued with the earlier resources: {log.count(kept, 'job')}")
