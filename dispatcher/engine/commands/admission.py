"""The one way for tasks into a session: they are scanned, compared with the record and the world, and recorded."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from dispatcher.engine.commands import briefing, foresight, moving
from dispatcher.engine.files.log_offsets import note_log_offsets
from dispatcher.engine.loop.driver import Driver
from dispatcher.engine.resume import identity, recovery, scan
from dispatcher.engine.resume.choose_record import Choice, Kin
from dispatcher.engine.resume.decisions import Circumstances, Treatment
from dispatcher.engine.resume.products import Products
from dispatcher.engine.resume.reconcile import Reconciliation, reconcile
from dispatcher.engine.resume.upstream import Upstream
from dispatcher.engine.resume.vicinity import Neighbourhoods
from dispatcher.engine.rules import pipeline
from dispatcher.errors import ConfigError
from dispatcher.helpers import disk, log, shared_disk
from dispatcher.model import TaskSpec
from dispatcher.record import entries, outline
from dispatcher.record.values import Ending, Phase, Settings


class Admission:
    """The first tasks become the record's list and begin the session. In an open run, later ones join it."""

    def __init__(self, driver: Driver, choice: Choice, kin: Kin) -> None:
        self._driver, self._session = driver, driver.session
        self._neighbours, self._met_at = list(choice.neighbours), list[int]()
        self.neighbourhoods = Neighbourhoods(self._session)
        if shared_disk.is_folder(choice.record.work_dir):  # For a plan it need not be.
            recovery.check_home(choice.record)
        for other in choice.to_absorb:
            recovery.absorb(choice.record, other, kin)
            other.close()
        self._failed = {task for task in driver.state.tasks.values() if task.phase is Phase.FAILED}

    def admit(self, specs: Sequence[TaskSpec]) -> None:
        """Raises, with none of them taken in, if an input is missing or the user must answer a question."""
        driver, session, record = self._driver, self._session, self._session.record
        is_first, trees, neighbours = not session.admitted, len(driver.state.trees), len(self._neighbours)
        decided = self.review(specs)
        decided.require_answers(specs)
        treated = zip(specs, decided.decisions, strict=True)
        foresight.require_prospects(driver, specs, [spec for spec, each in treated if each.treatment is Treatment.RUN])
        if decided.moving and not decided.is_earlier_stage and moving.stop_old_jobs(driver):
            decided = self.review(specs)
            decided.require_answers(specs)
        briefing.say_what_is_decided(driver, specs, decided, is_first)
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
        if is_first:
            moving.retire_unfit_sites(driver)
            self._begin(decided)
            session.note_admitted(len(specs))
        else:
            driver.pending.look_at(new := driver.state.listed[session.admitted :])
            is_as_before = (trees, neighbours) == (len(driver.state.trees), len(self._neighbours))
            is_as_before = is_as_before and all(
                task.tree == driver.state.listed[session.admitted - 1].tree for task in new
            )
            session.note_admitted(len(specs), is_as_before and self.neighbourhoods.are_apart(new))
        session.common_now = decided.common
        record.add(
            *driver.site.holding.books.noticer.notice((task, task.spec, task.index) for task in decided.to_notice)
        )
        for index in decided.to_restore if record.writable else ():
            if not (
                driver.site.holding.has_originals and driver.state.replaced
            ):  # Or that waits until they have stopped.
                driver.site.way.put_inputs_back(driver.state.listed[index])
        if not (decided.is_earlier_stage or session.request.is_open):
            briefing.say_what_is_left(driver)

    def review(self, specs: Sequence[TaskSpec]) -> Reconciliation:
        """What `admit` would do. With a record that is not locked, it only looks."""
        driver, session, site, request = self._driver, self._session, self._driver.site, self._session.request
        if session.admitted or request.is_open:
            self._look_for_neighbours(specs)
        if not session.admitted or self._met_at != [record.state.changes for record in self._neighbours]:
            site.holding.books.meet([record.state for record in self._neighbours])
            self._met_at = [record.state.changes for record in self._neighbours]
        if session.admitted:
            return self._decide(specs, is_moving=False)
        if not (is_moving := moving.is_moving(driver)):
            refresh(driver)
        decided = self._decide(specs, is_moving)
        has_work = decided.counts[Treatment.KEEP] < len(specs)
        if not request.machine_given:
            _require_a_machine(driver, decided, has_work)
        wanted = (each for each in driver.sites if not each.target.is_dropped)
        lacking = [each.target for each in wanted if not each.target.folder or each.purges.folder_is_missing]
        if has_work and driver.state.home.identity and lacking:
            if recovery.adopt_orphans(session.record, lacking, Kin(request.whole_list or specs), request.is_open):
                refresh(driver)
                decided = self._decide(specs, is_moving)
            elif self._may_have_forgotten_jobs() and recovery.wait_for_forgotten_jobs(session, site.target):
                decided = self._decide(specs, is_moving)
        return decided

    def note_profiles(self) -> None:
        """After the request has gained one."""
        for site in self._driver.sites:
            site.learn_profiles()
        if self._session.admitted:
            self._session.record.add(entries.Profiled(self._settings(), self._own_envs(), self._session.places.envs))

    def _look_for_neighbours(self, specs: Sequence[TaskSpec]) -> None:
        """What another run has finished of these tasks is taken over, unless it is under way."""
        record, request, kin = self._session.record, self._session.request, Kin(specs)
        known = [record.path, *(each.catch_up().path for each in self._neighbours)]
        self._neighbours += outline.records_near(request.work_dir, request.reach_of(specs), but=known)
        for other in self._neighbours if record.writable else ():
            if not other.driver.holder() and any(kin.has(task.spec) for task in other.state.tasks.values()):
                with contextlib.closing(other.lock()):
                    recovery.absorb(record, other, kin)
                self._session.derived.clear()

    def _may_have_forgotten_jobs(self) -> bool:
        return (
            self._session.record.writable and not self._driver.site.holding.has_copies and not self._session.state.runs
        )

    def _decide(self, specs: Sequence[TaskSpec], is_moving: bool) -> Reconciliation:
        session, site, state = self._session, self._driver.site, self._session.state
        if not session.admitted:
            session.derived.clear()
        shared_disk.look_anew()
        vicinity = self.neighbourhoods.of(specs)
        unaudited = (task for task in vicinity.recorded if task in state.unaudited or task in state.finished)
        session.record.add(*site.holding.books.audit.of(unaudited, is_prompt=False)[1])
        if changed := pipeline.for_changed_results(state):
            session.record.add(entries.Judged(session.now(), changed))
        (admitted, recorded), options = vicinity, session.request.options
        olds, left_out = identity.match_some(session.request, specs, recorded, session.admitted)
        recorded = [task for task in recorded if task not in left_out] if left_out else recorded
        forerunners = identity.forerunners(specs, olds, recorded, options, site.holding.has_copies)
        products = Products(session, site.holding, [*admitted, *olds])
        upstream = Upstream(session, site.target, specs, olds, admitted)
        near = [*admitted, *recorded, *state.listed[session.admitted - 1 : session.admitted]]
        on_disk = scan.scan(session, site.holding, products, upstream, specs, olds, forerunners, near)
        forerunners = {session.admitted + index: task for index, task in forerunners.items()}
        briefing.check_overlaps(self._driver, on_disk, admitted)
        if site.holding.has_copies:
            on_disk.require()
        return reconcile(
            session,
            site.holding,
            Circumstances(
                on_disk,
                olds,
                forerunners,
                products,
                self._failed,
                is_moving,
                site.target.stock,
                upstream,
                left_out,
                vicinity,
                self.neighbourhoods,
            ),
        )

    def _begin(self, decided: Reconciliation) -> None:
        session, request = self._session, self._session.request
        if request.options.rerun and session.before.forced:
            log.info("going on with the rerun that was begun before")
        session.record.add(
            entries.Began(
                session.now(),
                disk.boot_id(),
                request.envs[""],
                decided.forced,
                self._settings(),
                self._own_envs(),
                session.places.envs,
            )
        )
        if session.record.writable:
            session.record.driver.end_reservation()

    def _settings(self) -> Settings:
        return msgspec.structs.replace(self._session.request.settings, sites=self._session.places.settings)

    def _own_envs(self) -> dict[str, str]:
        envs = self._session.request.envs
        return {profile: each for profile, each in envs.items() if each != envs[""]}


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
    """Bring the record up to date with the run's folders and the schedulers."""
    record, state, targets = driver.session.record, driver.state, driver.site.target.all
    for target in (each for each in targets if each.folder and each.folder.ready):
        recovery.check_owner(record, target)
    if not (targets := [each for each in targets if each.folder]):
        return
    if state.unsynced and state.boot != disk.boot_id() and driver.site.holding.has_copies:
        # This machine went down before those results were sure to be on its disk.
        current = [task for task in state.unsynced if not task.is_dropped and task.job]
        record.add(entries.Uncollected([task.uid for task in current if task.phase is Phase.COLLECTED]))
    recovery.merge_intents(record, targets)
    driver.catch_up()
