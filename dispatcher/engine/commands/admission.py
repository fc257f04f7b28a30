"""The one way for tasks into a session: they are scanned, compared with the record and the world, and recorded."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from dispatcher.engine.commands import briefing, foresight, moving
from dispatcher.engine.files.log_offsets import note_log_offsets
from dispatcher.engine.loop.driver import Driver
from dispatcher.engine.resume import identity, recovery, scan
from dispatcher.engine.resume.choose_record import Choice, Kin
from dispatcher.engine.resume.decisions import Circumstances, Treatment
from dispatcher.engine.resume.products import Products
from dispatcher.engine.resume.reconcile import Reconciliation, reconcile
from dispatcher.engine.resume.upstream import Upstream
from dispatcher.engine.rules import pipeline
from dispatcher.errors import ConfigError
from dispatcher.helpers import disk, log, shared_disk
from dispatcher.model import TaskSpec
from dispatcher.record import entries, outline
from dispatcher.record.values import Ending, Phase


class Admission:
    """The first tasks become the record's list and begin the session. Later ones join it; no command brings any yet."""

    def __init__(self, driver: Driver, choice: Choice, kin: Kin) -> None:
        self._driver, self._session = driver, driver.session
        self._neighbours = choice.neighbours
        if shared_disk.is_folder(choice.record.work_dir):  # For a plan it need not be.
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
        treated = zip(specs, decided.decisions, strict=True)
        foresight.require_prospects(driver, specs, [spec for spec, each in treated if each.treatment is Treatment.RUN])
        if decided.moving and not decided.is_earlier_stage and moving.stop_old_jobs(driver):
            decided = self.review(specs)
            decided.require_answers(specs)
        if decided.is_earlier_stage:
            # A script has been started again from its top. The record stays with the stage that is unfinished.
            record.close()
        elif decided.moving:
            moving.change_machine(driver)
        while decided.entries:  # Each gives up its memory to the tasks that come of the next.
            entry = decided.entries.pop(0)
            record.add(entry)
            if type(entry) is entries.TasksAdded and not driver.site.holding.has_copies:
                record.add(*note_log_offsets(record.work_dir, (driver.state.tasks[row.uid] for row in entry.rows)))
        if session.admitted:
            driver.site.backlog.clear()  # Some may have been pending since before they were listed.
        else:
            self._begin(decided)
        session.note_admitted(len(specs))
        session.common_now = decided.common
        record.add(
            *driver.site.holding.books.noticer.notice((task, task.spec, task.index) for task in decided.to_notice)
        )
        for index in decided.to_restore if record.writable else ():
            if not (
                driver.site.holding.has_originals and driver.state.replaced
            ):  # Or that waits until they have stopped.
                driver.site.way.put_inputs_back(driver.state.listed[index])
        briefing.say_what_follows(driver, decided)

    def review(self, specs: Sequence[TaskSpec]) -> Reconciliation:
        """What `admit` would do. With a record that is not locked, it only looks."""
        driver, session, site, request = self._driver, self._session, self._driver.site, self._session.request
        if session.admitted:
            self._neighbours = outline.records_near(request.work_dir, request.reach_of(specs), but=session.record.path)
        site.holding.books.meet([record.state for record in self._neighbours])
        if session.admitted:
            return self._decide(specs, is_moving=False)
        if not (is_moving := moving.is_moving(driver)):
            refresh(driver)
        decided = self._decide(specs, is_moving)
        has_work = decided.counts[Treatment.KEEP] < len(specs)
        if not request.machine_given:
            _require_a_machine(driver, decided, has_work)
        if has_work and driver.state.home.identity and (not site.target.folder or site.purges.folder_is_missing):
            if recovery.adopt_orphan(session.record, site.target, Kin(request.whole_list or specs)):
                refresh(driver)
                decided = self._decide(specs, is_moving)
            elif self._may_have_forgotten_jobs() and recovery.wait_for_forgotten_jobs(session, site.target):
                decided = self._decide(specs, is_moving)
        return decided

    def _may_have_forgotten_jobs(self) -> bool:
        return (
            self._session.record.writable and not self._driver.site.holding.has_copies and not self._session.state.runs
        )

    def _decide(self, specs: Sequence[TaskSpec], is_moving: bool) -> Reconciliation:
        session, site, state = self._session, self._driver.site, self._session.state
        session.derived.clear()
        shared_disk.look_anew()
        session.record.add(*site.holding.books.audit.of([*state.unaudited, *state.finished], is_prompt=False)[1])
        if changed := pipeline.for_changed_results(state):
            session.record.add(entries.Judged(session.now(), changed))
        admitted = dict.fromkeys(state.listed[: session.admitted])
        recorded, options = [task for task in state.tasks.values() if task not in admitted], session.request.options
        olds, left_out = identity.match_some(session.request, specs, recorded, session.admitted)
        recorded = [task for task in recorded if task not in left_out] if left_out else recorded
        forerunners = identity.forerunners(specs, olds, recorded, options, site.holding.has_copies)
        products = Products(session, site.holding, [*admitted, *olds])
        upstream = Upstream(session, site.target, specs, olds)
        on_disk = scan.scan(session, site.holding, products, upstream, specs, olds, forerunners)
        forerunners = {session.admitted + index: task for index, task in forerunners.items()}
        briefing.check_overlaps(self._driver, on_disk)
        if site.holding.has_copies:
            on_disk.require()
        return reconcile(
            session,
            site.holding,
            Circumstances(
                on_disk, olds, forerunners, products, self._failed, is_moving, site.target.stock, upstream, left_out
            ),
        )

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


def _require_a_machine(driver: Driver, decided: Reconciliation, has_work: bool) -> None:
    """None was given, so tasks would run on this host."""
    state, folder = driver.state, driver.site.target.folder
    is_unfinished = state.ending is not Ending.COMPLETE or state.live
    if decided.moving and folder and is_unfinished and not decided.is_earlier_stage:
        raise ConfigError(
            f"the run is unfinished on {folder.address}, and no machine was given this time. "
            "Give it again (--machine), use `dispatcher resume`, or name Shell to go on here"
        )
    if has_work and state.settings and not _is_this_host(state.settings.machine):
        last = "{batch_type} through {context_type}".format_map(state.settings.machine)
        log.warn(f"no machine was given, so tasks run on this one; the last run was on {last}")


def _is_this_host(machine: Mapping[str, Any]) -> bool:
    return machine["batch_type"] == "Shell" and machine["context_type"] in ("LocalContext", "LazyLocalContext")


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
