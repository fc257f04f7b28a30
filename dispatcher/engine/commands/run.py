"""`run` and `resume`: from taking up the record to the end of the loop."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Iterator

from dispatcher.engine.clock import Clock
from dispatcher.engine.commands import finish
from dispatcher.engine.commands.admission import Admission
from dispatcher.engine.commands.finish import Conclusion
from dispatcher.engine.loop.driver import Driver
from dispatcher.engine.loop.progress import Display
from dispatcher.engine.request import Request
from dispatcher.engine.resume import choose_record
from dispatcher.engine.resume.choose_record import Kin
from dispatcher.engine.rules.room import our_jobs
from dispatcher.engine.session import Session
from dispatcher.errors import CancelledError, FileError, MissingFileError, RemoteError
from dispatcher.helpers import disk, log, shared_disk
from dispatcher.helpers.bulk import in_bulk
from dispatcher.record import summary
from dispatcher.record.values import Ending, Phase


@contextlib.contextmanager
def opened(
    request: Request, clock: Clock | None = None, display: Display | None = None
) -> Iterator[tuple[Driver, Admission]]:
    """A driver that holds the record, with the request's tasks taken in, and the way in for more."""
    require_work_dir(request)
    with disk.disk_errors(request.work_dir):
        request.work_dir.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as held:
        with in_bulk():
            kin = Kin(request.whole_list or request.specs, not request.options.allow_overlaps)
            choice = held.enter_context(choose_record.taking_up(request, kin))
            driver = held.enter_context(driving(Session(request, choice.record, clock), display))
            admission = Admission(driver, choice, kin)
            del kin  # It would stay in memory for the whole run.
            if request.specs:
                admission.admit(request.specs)
            request.specs.clear()  # The record has them now.
        yield driver, admission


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
    _open_folders(driver)
    while True:
        request, has_work = driver.session.request, state.counts[Phase.COLLECTED] < len(state.listed)
        if has_work or request.is_open or (state.common_due and request.backward_common):
            finish.set_success_file(driver, present=False)
        ending = driver.run()
        jobs_are_alive = bool(our_jobs(state))
        if ending is Ending.LEFT or jobs_are_alive or driver.site.common_outputs.collect():
            return finish.finish(driver, ending)


def _open_folders(driver: Driver) -> None:
    """So that one of several machines that is misconfigured is refused before any job is submitted."""
    for site in (
        each for each in driver.sites if driver.spreader and driver.state.pending and not each.target.is_dropped
    ):
        try:
            site.target.if_it_answers(site.submitter.open_run)
        except (RemoteError, FileError) as error:
            raise type(error)(f"{site.target.label}: {error}") from error


def require_work_dir(request: Request) -> None:
    if not shared_disk.is_folder(request.work_dir) and (
        request.forward_common or (any(spec.forward for spec in request.specs) and not request.is_pipeline)
    ):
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
