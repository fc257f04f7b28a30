"""The one way for tasks into a session: they are scanned, compared with the record and the world, and recorded."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from dispatcher.engine.commands import briefing
from dispatcher.engine.loop.driver import Driver
from dispatcher.engine.request import OnChange
from dispatcher.engine.resume import recovery, scan
from dispatcher.engine.resume.choose_record import Choice, Kin
from dispatcher.engine.resume.decisions import Circumstances, Treatment
from dispatcher.engine.resume.reconcile import Reconciliation, reconcile
from dispatcher.errors import ChangeError, ConfigError
from dispatcher.helpers import disk, log
from dispatcher.model import TaskSpec
from dispatcher.record import entries, outline
from dispatcher.record.values import Ending, Phase


class Admission:
    """The first tasks become the record's list and begin the session. Later ones join it; no command brings any yet."""

    def __init__(self, driver: Driver, choice: Choice, kin: Kin) -> None:
        self._driver, self._session = driver, driver.session
        self._neighbours = choice.neighbours
        if choice.record.work_dir.is_dir():  # For a plan it need not be.
            recovery.check_home(choice.record)
        for other in choice.to_absorb:
            recovery.absorb(choice.record, other, kin)
            other.close()
        self._failed = {task for task in driver.state.tasks.values() if task.phase is Phase.FAILED}

    def admit(self, specs: Sequence[TaskSpec]) -> None:
        """Raises, with none of them taken in, if an input is missing or the user must answer a question."""
        driver, session, record = self._driver, self._session, self._session.record
        decided = self.review(specs)
        decided.require_answers(specs)
        if decided.is_earlier_stage:
            # A script has been started again from its top. The record stays with the stage that is unfinished.
            record.close()
        elif decided.moving:
            _change_machine(driver)
        while decided.entries:  # Each gives up its memory to the tasks that come of the next.
            entry = decided.entries.pop(0)
            record.add(entry)
            if type(entry) is entries.TasksAdded:
                record.add(*driver.site.holding.before_first_attempt(driver.state.tasks[row.uid] for row in entry.rows))
        if session.admitted:
            driver.site.backlog.clear()  # Some may have been pending since before they were listed.
        else:
            self._begin(decided)
        session.note_admitted(len(specs))
        briefing.say_what_follows(driver, decided)

    def review(self, specs: Sequence[TaskSpec]) -> Reconciliation:
        """What `admit` would do. With a record that is not locked, it only looks."""
        driver, session, site, request = self._driver, self._session, self._driver.site, self._session.request
        on_disk = scan.scan(session, site.holding, specs)
        briefing.warn_of_overlaps(driver, on_disk)
        if site.holding.has_copies:  # In place, a task that has started may have used an input up.
            on_disk.require()
        if session.admitted:
            self._neighbours = outline.records_near(request.work_dir, request.reach_of(specs), but=session.record.path)
            return self._decide(on_disk, moving=False)
        if not (moving := _is_moving(driver)):
            refresh(driver)
        decided = self._decide(on_disk, moving)
        has_work = decided.counts[Treatment.KEEP] < len(specs)
        if not request.machine_given:
            _require_a_machine(driver, decided, has_work)
        may_have_lost_a_run = bool(driver.state.home.identity) and (
            not site.target.folder or site.purges.folder_is_missing
        )
        if has_work and may_have_lost_a_run and recovery.adopt_orphan(session.record, site.target, Kin(specs)):
            refresh(driver)
            decided = self._decide(on_disk, moving)
        return decided

    def _decide(self, on_disk: scan.Scan, moving: bool) -> Reconciliation:
        site = self._driver.site
        circumstances = Circumstances(on_disk, self._neighbours, self._failed, moving, site.target.stock)
        return reconcile(self._session, site.holding, circumstances)

    def _begin(self, decided: Reconciliation) -> None:
        session, request = self._session, self._session.request
        if request.options.rerun and session.before.forced:
            log.info("going on with the rerun that was begun before")
        env = request.envs[""]
        own_envs = {profile: each for profile, each in request.envs.items() if each != env}
        session.record.add(
            entries.Began(session.now(), disk.boot_id(), env, decided.forced, request.settings, own_envs)
        )
        if session.record.writable:
            session.record.driver.end_reservation()
        self._neighbours.clear()  # They would stay in memory for the whole run.


def _require_a_machine(driver: Driver, decided: Reconciliation, has_work: bool) -> None:
    """None was given, so tasks would run on this host."""
    state, folder = driver.state, driver.site.target.folder
    if decided.moving and folder and state.ending is not Ending.COMPLETE and not decided.is_earlier_stage:
        raise ConfigError(
            f"the run is unfinished on {folder.address}, and no machine was given this time. "
            "Give it again (--machine), use `dispatcher resume`, or name Shell to go on here"
        )
    if has_work and state.settings and not _is_this_host(state.settings.machine):
        last = "{batch_type} through {context_type}".format_map(state.settings.machine)
        log.warn(f"no machine was given, so tasks run on this one; the last run was on {last}")


def _is_this_host(machine: Mapping[str, Any]) -> bool:
    return machine["batch_type"] == "Shell" and machine["context_type"] in ("LocalContext", "LazyLocalContext")


def _is_moving(driver: Driver) -> bool:
    """Whether the run is to go on on another machine. Two clusters that share a disk are two machines."""
    session, target, run = driver.session, driver.site.target, driver.site.target.folder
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


def refresh(driver: Driver) -> None:
    """Bring the record up to date with the run's folder and the scheduler."""
    record, state, target = driver.session.record, driver.state, driver.site.target
    if target.folder and target.folder.ready:
        recovery.check_owner(record, driver.site.target)
    if target.folder is None:
        return
    if state.unsynced and state.boot != disk.boot_id() and driver.site.holding.has_copies:
        # This machine went down before those results were sure to be on its disk.
        current = [task for task in state.unsynced if not task.is_dropped and task.job]
        record.add(entries.Uncollected([task.uid for task in current if task.phase is Phase.COLLECTED]))
    recovery.merge_intents(record, driver.site.target)
    if target.folder.ready:
        driver.catch_up()


def _change_machine(driver: Driver) -> None:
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
    if session.request.options.dry_run:
        raise ConfigError(f"the run is under way on {target.folder.address}, and a dry run elsewhere would give it up")
    # The new folder comes first: a slip in the config must not cost the jobs on the old machine.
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
