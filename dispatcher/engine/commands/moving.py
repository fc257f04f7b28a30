"""Going on with a run on another machine. The jobs on the old one are stopped first."""

from __future__ import annotations

import contextlib

from dispatcher.engine.loop.driver import Driver
from dispatcher.engine.request import OnChange, Request
from dispatcher.engine.resume import recovery
from dispatcher.engine.session import Session
from dispatcher.errors import ChangeError, ConfigError, DispatcherError
from dispatcher.helpers import log
from dispatcher.record import entries

PATIENCE = 15  # With an outage of the old machine.


def is_moving(driver: Driver) -> bool:
    """Whether the run is to go on on another machine. Two clusters that share a disk are two machines."""
    session, target, run = driver.session, driver.site.target, driver.site.target.folder
    if driver.spreader:
        _require_copies(driver)
        return False
    if run is None or not recovery.is_within_sight(target):
        return run is not None
    if foreign := target.outage.wait_out(driver.site.observer.foreign_jobs):
        # With the same config it may be a slip, such as the wrong login node. In place, two jobs would share a folder.
        is_meant = run.address != target.machine.address and driver.site.holding.has_copies
        if not is_meant and session.request.options.on_change is not OnChange.RERUN:
            raise ChangeError(target.out_of_reach(foreign[0]))
        return True
    recovery.take_new_name(session.record, target)
    return False


def _require_copies(driver: Driver) -> None:
    """A site that has been dropped finishes beside the others, which it cannot if any works on the user's own files."""
    if any(site.holding.has_originals for site in driver.sites):
        for site in (each for each in driver.sites if each.target.is_dropped):
            if site.target.live or any(driver.state.at(site.target.site, driver.state.finished)):
                raise ConfigError(
                    f"the run is unfinished on {site.target.label}, and a machine that works in place cannot share it "
                    "with others. First use `dispatcher resume`, or `dispatcher cancel`"
                )


def retire_unfit_sites(driver: Driver) -> None:
    """Those that `_require_copies` has found to be through."""
    if driver.spreader and any(site.holding.has_originals for site in driver.sites):
        for site in (each for each in driver.sites if each.target.is_dropped and each.target.folder):
            site.transfers.fetch_checkpoints()
            driver.session.record.add(entries.RunRetired(driver.session.now(), clean=False, site=site.target.site))


def stop_old_jobs(driver: Driver) -> bool:
    """Cancel them, and bring home what they have finished or saved. Returns whether it has."""
    session, target, state = driver.session, driver.site.target, driver.state
    assert target.folder
    if not (
        state.live or state.finished or driver.site.transfers.only_remote_checkpoints()
    ) or recovery.is_within_sight(target):
        return False
    _refuse_a_dry_run(driver)
    trial = target.new_run()  # A slip in the config must not cost the jobs.
    target.outage.wait_out(lambda: target.prepare(trial))
    target.outage.wait_out(lambda: target.context.remove(trial))
    jobs = log.some([job.id or job.name for job in state.live.values()], 20)
    try:
        with contextlib.closing(
            Driver(Session(Request.from_record(session.record), session.record, session.clock))
        ) as old:
            for each in old.sites:
                each.target.outage.patience = min(each.target.outage.patience, PATIENCE)
            old.session.takes_messages = False
            old.catch_up()
            old.session.cancelling = True
            old.run()
            for each in old.sites:
                each.transfers.fetch_checkpoints()
    except DispatcherError as error:
        if state.live and session.request.options.on_change is not OnChange.RERUN:
            raise ChangeError(
                f"jobs {jobs} may still be live on {target.folder.address}, and cannot be stopped from here: {error}\n"
                "Run it again when that machine answers. If you know that they have ended, give --on-change rerun"
            ) from None
        return False
    if jobs:
        log.warn(f"the machine was {target.folder.address}: stopped jobs {jobs} there")
    return True


def change_machine(driver: Driver) -> None:
    session, target, state = driver.session, driver.site.target, driver.state
    assert target.folder
    retired = entries.RunRetired(session.now(), clean=False, site=target.site)
    left_behind = [task.spec.folder for task in state.listed if task.checkpoint.is_remote and task.has_checkpoint]
    if left_behind:
        log.warn(
            f"the newest checkpoint of {log.some(left_behind)} stays in {target.folder.id} on {target.folder.address}"
        )
    if not state.live and not state.finished:
        session.record.add(retired)
        return
    _refuse_a_dry_run(driver)
    # The new folder comes first, for the same reason.
    run = target.new_run()
    target.outage.wait_out(lambda: target.prepare(run))
    _stop_foreign_jobs(driver)
    jobs = [job.id or job.name for job in state.live.values()]
    alive = f"jobs {log.some(jobs, 20)} may still be live there, so cancel them; " if jobs else ""
    log.warn(
        f"the machine was {target.folder.address}: {alive}what was not collected from {target.folder.id} runs again"
    )
    session.record.add(retired, entries.RunOpened(run.id, target.machine.address, ready=True, site=target.site))


def _stop_foreign_jobs(driver: Driver) -> None:
    """No cancel reaches another cluster, but its jobs look at their claims on the disk that the two share."""
    session, target = driver.session, driver.site.target
    if not recovery.is_within_sight(target):
        return
    jobs = target.outage.wait_out(driver.site.observer.foreign_jobs)
    target.outage.wait_out(lambda: target.overwrite_claims(jobs))
    deadline = session.now() + (0 if driver.site.holding.has_copies else driver.site.policy.grace)
    while session.now() < deadline and any(job.claimed and not job.exit for job in jobs):
        session.pause(1)
        target.outage.wait_out(driver.site.observer.foreign_jobs)


def _refuse_a_dry_run(driver: Driver) -> None:
    if driver.session.request.options.dry_run and (folder := driver.site.target.folder):
        raise ConfigError(f"the run is under way on {folder.address}, and a dry run elsewhere would give it up")
