"""`cancel`, `fetch` and `clean`: steering a recorded run, whether or not its driver is alive."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator

from dispatcher.engine.backend import Backend
from dispatcher.engine.commands import admission, finish, run
from dispatcher.engine.files import staying
from dispatcher.engine.loop.driver import Driver
from dispatcher.engine.request import Callback, Request
from dispatcher.engine.resume import recovery
from dispatcher.engine.session import Session
from dispatcher.errors import ConfigError, DispatcherError, RecordError, RemoteError
from dispatcher.helpers import log
from dispatcher.record import entries
from dispatcher.record.lock import BusyError, Message
from dispatcher.record.record import Record
from dispatcher.record.values import Ending, Phase

PATIENCE = 15  # Someone is waiting at a terminal, so an outage is reported instead of waited out.
DRIVER_PATIENCE = 120
HEARING_PATIENCE = 1.0  # A driver that has not taken a message by then is in the middle of a slow call.
_LOOK_PAUSE = 0.1


@contextlib.contextmanager
def attached(
    record: Record, machine: Backend | None, *, lock: bool, on_task_done: Callback | None = None
) -> Iterator[Driver]:
    """A driver for the recorded run, which has not looked at it yet."""
    with contextlib.ExitStack() as stack:
        if lock:
            stack.callback(record.lock(for_a_command=True).close)
        recovery.check_home(record)
        request = Request.from_record(record, machine, on_task_done=on_task_done)
        driver = stack.enter_context(run.driving(Session(request, record)))
        for target in driver.site.target.all:
            target.outage.patience = min(target.outage.patience, PATIENCE)
            if target.folder and not recovery.is_within_sight(target):
                raise ConfigError(f"the run is on {target.folder.address}, not on {target.machine.address}")
            recovery.take_new_name(record, target)
        yield driver


@contextlib.contextmanager
def offline(record: Record) -> Iterator[Driver]:
    """For looking at the record and the work dir. Its caller asks it nothing that needs the machine."""
    driver = Driver(Session(Request.from_record(record), record))
    try:
        yield driver
    finally:
        driver.close()


def cancel(record: Record, machine: Backend | None) -> int:
    """Stop the run's jobs, and return how many there were."""
    if record.driver.is_held_by_this_thread():
        record.driver.send(Message.CANCEL)
        return len(record.state.live)
    jobs = 0
    if record.driver.holder():
        jobs = _cancel_through_driver(record, machine)
        if record.catch_up().state.settings is None:
            return 0  # It had not got as far as taking its tasks in.
    try:
        return _cancel_as_driver(record, machine, jobs)
    except BusyError:
        if not record.driver.holder():
            raise
    return max(jobs, cancel(record, machine))  # A driver has taken the record since the look.


def _cancel_as_driver(record: Record, machine: Backend | None, jobs: int) -> int:
    with attached(record, machine, lock=True) as driver:
        state = record.state
        jobs = jobs or len(state.live)  # Only now: attaching finds out that a copy of a work dir has none of its own.
        if state.open_runs and (state.live or state.ending not in (Ending.COMPLETE, Ending.CANCELLED)):
            admission.refresh(driver)
            driver.session.cancelling = True
            driver.run()
            finish.fetch_checkpoints(driver)
            finish.make_durable(driver.session)
            record.add(entries.Ended(driver.session.now(), Ending.CANCELLED))
        finish.cancel_strays(driver)
    return jobs


def _cancel_through_driver(record: Record, machine: Backend | None) -> int:
    jobs, lock = len(record.state.live), record.driver
    lock.send(Message.CANCEL)
    if not _waited_for(lambda: not lock.has(Message.CANCEL) or not lock.holder(), HEARING_PATIENCE):
        with contextlib.suppress(DispatcherError):  # The driver tries too, once it has read the message.
            cancel_recorded_jobs(record.reread(), machine)

    def has_let_go() -> bool:
        if lock.is_held_by_a_driver():
            lock.send(Message.CANCEL)  # Again, as one that has taken the record since then has dropped the message.
        return not lock.holder()

    wait_for_driver(record, has_let_go)
    return jobs


def cancel_recorded_jobs(record: Record, machine: Backend | None) -> None:
    """Tell the scheduler, beside a driver that holds the record and cannot act just now."""
    with attached(record, machine, lock=False) as driver:
        for target in driver.site.target.all:
            target.cancel(target.live)


def fetch(record: Record, machine: Backend | None) -> int:
    """Bring finished results home, and return how many came."""
    before, lock = record.state.counts[Phase.COLLECTED], record.driver
    if lock.is_held_by_this_thread():
        return 0  # The driver fetches whatever has finished as soon as the callback returns.
    if lock.holder():
        lock.send(Message.REFRESH)
        wait_for_driver(record, lambda: not lock.has(Message.REFRESH) or not lock.holder())
        due = {task.uid for task in record.catch_up().state.finished if task.is_listed}
        while lock.holder() and any(task.uid in due for task in record.catch_up().state.finished):
            time.sleep(_LOOK_PAUSE)
    with contextlib.suppress(BusyError), attached(record, machine, lock=True) as driver:
        admission.refresh(driver)
        driver.fetch_results()
        for site in driver.reachable:
            site.transfers.fetch_checkpoints()
        finish.make_durable(driver.session)
        _require_all_reached(driver, "what has finished there is not home")
    return record.state.counts[Phase.COLLECTED] - before


def announce(record: Record, machine: Backend | None, on_task_done: Callback) -> None:
    """Call back for the results of a completed run that no callback has had."""
    with attached(record, machine, lock=True, on_task_done=on_task_done) as driver:
        driver.fetch_results()


def clean(
    record: Record, machine: Backend | None, force: bool, keep_leftovers: bool = False, kept: bool = False
) -> None:
    if force and record.driver.holder():
        cancel(record, machine)
    with attached(record, machine, lock=True) as driver:
        admission.refresh(driver)
        if not force and (at_stake := _at_stake(driver)):
            raise RecordError(f"not cleaning: {'; '.join(at_stake)}. --force cleans all the same")
        for target in driver.site.target.all:
            target.if_it_answers(functools.partial(target.cancel, target.live))
        finish.cancel_strays(driver)
        finish.make_durable(driver.session)
        if failed := [site.target.label for site in driver.reachable if not site.cleaner.clean(keep_leftovers)]:
            raise RecordError(
                "the remote files were not all removed" + f" from {log.some(failed)}" * bool(driver.spreader)
            )
        for site in driver.reachable if kept else ():
            staying.remove(driver.session, site.target)
        _require_all_reached(driver, "its files stay")


def _require_all_reached(driver: Driver, consequence: str) -> None:
    if away := [site.target.label for site in driver.sites if not site.link.is_up]:
        raise RemoteError(f"{log.some(away)} could not be reached, so {consequence}. Give this command again later")


def _at_stake(driver: Driver) -> list[str]:
    state, found = driver.state, []
    if state.live:
        found.append(f"{log.count(len(state.live), 'job')} may be alive (dispatcher cancel)")
    if state.finished:
        all_listed = all(task.is_listed for task in state.finished)
        how = "dispatcher fetch" if all_listed else "list all the tasks and run it again"
        found.append(f"{log.count(len(state.finished), 'result')} not home yet ({how})")
    if saved := [task for site in driver.sites for task in site.transfers.only_remote_checkpoints()]:
        names = log.some([task.spec.name or task.spec.folder for task in saved])
        found.append(f"the only copy of the checkpoint of {names} is remote (dispatcher fetch, once its job has ended)")
    may_be_due = state.common_due and driver.session.request.backward_common and state.ending is not Ending.FAILED
    if may_be_due or finish.parts_not_home(driver):
        found.append("the common outputs are not home yet (dispatcher resume)")
    return found


def wait_for_driver(record: Record, condition: Callable[[], bool]) -> None:
    if not _waited_for(condition, DRIVER_PATIENCE):
        raise BusyError(
            f"the driver ({record.driver.holder()}) has been asked, but has not finished in {DRIVER_PATIENCE} s. "
            "It will when it can; or stop it and give this command again"
        )


def _waited_for(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(_LOOK_PAUSE)
    return True
