"""`cancel` and `retry` for single tasks, `where`, and fetching a task's files."""

from __future__ import annotations

import contextlib
import functools
import os
import posixpath
import shlex
import tempfile
import time
from pathlib import Path

from dispatcher.config.file_lists import patterns_of
from dispatcher.contexts.transfer import Inbox
from dispatcher.engine.backend import Backend
from dispatcher.engine.commands import admission, control, finish
from dispatcher.engine.files import staying
from dispatcher.engine.files.download import unmatched
from dispatcher.engine.files.landing import Landing
from dispatcher.engine.loop import steering
from dispatcher.engine.loop.driver import Driver
from dispatcher.errors import ConfigError, DispatcherError, MissingFileError
from dispatcher.helpers import log, paths, shared_disk
from dispatcher.helpers.disk import disk_errors, make_folders
from dispatcher.model import Want
from dispatcher.record import results
from dispatcher.record.lock import BusyError, Message
from dispatcher.record.orders import Deed, Order, Orders
from dispatcher.record.record import Record
from dispatcher.record.rows import TaskState
from dispatcher.record.state import State
from dispatcher.record.values import Phase
from dispatcher.script import layout

PEEK_PATIENCE = 600


def give(order: Order, record: Record, machine: Backend | None) -> int:
    """Carry an order out, through the live driver if there is one. Returns how many tasks it applied to."""
    lock, tasks = record.driver, steering.affected_by(order, record.state)
    if not tasks:
        return 0
    if order.deed is Deed.CANCEL:
        with control.attached(record.reread(), machine, lock=False) as driver:
            _require_separable(
                record.state, tasks, all(site.policy.traits.can_fence for site in map(driver.site_of, tasks))
            )
    file = Orders(record.path).leave(order)
    lock.send(Message.STEER)
    if lock.is_held_by_this_thread():
        return len(tasks)

    def is_done() -> bool:
        return not shared_disk.is_there(file) and not steering.is_under_way(record.catch_up().state)

    control.wait_for_driver(record, lambda: is_done() or not lock.holder())
    if not is_done():
        with contextlib.suppress(BusyError), control.attached(record, machine, lock=True) as driver:
            admission.refresh(driver)
            driver.steer(control.DRIVER_PATIENCE)
            finish.make_durable(driver.session)
    if order.deed in (Deed.RETRY, Deed.AGAIN):
        return len(tasks)
    running = results.running_tasks(record.state)
    now = (record.state.current_version(task.first_uid) for task in tasks)
    return sum(
        task is not None and not task.is_done and (task not in running or order.deed is Deed.CANCEL) for task in now
    )


def _require_separable(state: State, tasks: list[TaskState], can_be_told: bool) -> None:
    named = set(tasks)
    for job in {state.jobs[task.job] for task in tasks if task.job and task.phase is Phase.LIVE}:
        others = [
            task.spec.name or task.spec.folder for task in state.held_by(job) if task not in named and not task.cancel
        ]
        if others and (not (job.heeds_recalls and can_be_told)):
            raise ConfigError(
                f"job {job.id} cannot be told to leave out one task. Cancel its other tasks too: {log.some(others, 20)}"
            )


def folder_of(driver: Driver, task: TaskState) -> str | None:
    """Where the task works, if it has such a place now."""
    site = driver.site_of(task)
    if not site.holding.has_copies:
        return str(driver.session.request.work_dir / task.spec.folder)
    if not (task.id in site.target.stock.tasks or driver.state.ran_in_this_run(task)):
        return None
    return site.target.context.location(site.target.run, task.tree, task.spec.folder)


def kept_by(driver: Driver, task: TaskState) -> list[str]:
    """Where its remote outputs are."""
    site = driver.site_of(task)
    target, spec = site.target, task.spec
    if task.kept is None:
        folder = driver.session.request.work_dir / spec.folder
        return [
            str(folder / name) for name, time in task.files if time and paths.covers(spec.flow.remote_outputs, name)
        ]
    if gone := staying.gone(target, [task]):
        log.warn(f"{log.some(gone[task])} is gone, and is made again when a task needs it")
    return target.context.kept.locations(target.run_named(""), task.kept) if target.context.kept else []


def copy_partial(driver: Driver, task: TaskState) -> Path:
    """Copy a task's files as they are to a new folder under the record's, and return that."""
    site = driver.site_of(task)
    work_dir, spec = driver.session.request.work_dir, task.spec
    if site.holding.has_copies and not driver.state.ran_in_this_run(task):
        raise DispatcherError(
            f"{spec.name or spec.folder} has no remote files: it has not started, or they are cleaned"
        )
    parent = driver.session.record.folder / "partial"
    with disk_errors(work_dir):
        parent.mkdir(exist_ok=True)
        place = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=parent))
        make_folders(place / spec.folder)
    inbox, patterns = Inbox(place, place), tuple(dict.fromkeys(spec.writes))
    if site.holding.has_copies:
        want = Want(task.tree, spec.folder, patterns, _tag_to_ask_for(driver, task), task.is_done)
        site.target.outage.wait_out(lambda: site.target.context.get(site.target.run, [want], inbox))
    else:
        with disk_errors(work_dir):
            for name in {name for each in patterns for name, _ in paths.expand(f"{work_dir}/{spec.folder}", each)}:
                if not name.endswith("/"):
                    inbox.copy(paths.join(spec.folder, name), f"{work_dir}/{spec.folder}/{name}")
    if not inbox.received:
        log.warn(f"{spec.name or spec.folder} has written none of its files yet")
    return place / spec.folder


def fetch_files(driver: Driver, task: TaskState, files: list[str]) -> list[Path]:
    """Bring files into the task's folder: its remote outputs, or others from the run's folder or its leftovers."""
    site = driver.site_of(task)
    record, target, spec = driver.session.record, site.target, task.spec
    name, leftovers = spec.name or spec.folder, target.context.leftovers
    if not site.holding.has_copies:
        there = record.work_dir / spec.folder
        if task.is_done and all(paths.covers(spec.flow.remote_outputs, each) for each in files):
            return [there / found for each in files for found, _ in paths.expand(str(there), each)]
        raise ConfigError(f"{name} ran in place, so all that it made is in {there}")
    if task.job is None or task.phase in (Phase.PENDING, Phase.LIVE):
        raise ConfigError(f"{name} has not ended; --partial copies its files as they are")
    ran_in = record.state.runs[task.run]
    gone = staying.gone(target, [task]).get(task, [])
    if lost := [
        each for each in gone if paths.covers(files, each) or any(paths.covers([each], file) for file in files)
    ]:
        again = shlex.join(["dispatcher", "retry", paths.shown(record.work_dir), name, "--again"])
        raise MissingFileError(f"{log.some(lost)} of {name} is gone from the machine. To have it made again: {again}")
    places = [ran_in.id] if ran_in.is_to_clean or not ran_in.is_retired else []
    places += [ran_in.lot.name] if ran_in.lot else []
    folder = spec.folder
    if any(each.startswith("../") for each in files):
        folder, files = ".", [posixpath.normpath(paths.join(spec.folder, each)) for each in files]
    patterns = patterns_of(files, "files")
    want, found = Want(task.tree, folder, patterns, task.tag, task.is_done), dict[str, int]()
    landing = Landing(driver.session, site.transfers.downloader.around, [task], (), gently=True)
    with (
        disk_errors(record.folder),
        tempfile.TemporaryDirectory(dir=record.folder) as scratch,
        contextlib.closing(landing),
    ):
        inbox = Inbox(record.work_dir, Path(scratch), gate=landing)
        if task.kept and (kept := target.context.kept) and folder == spec.folder:
            fetch = functools.partial(kept.get, target.run_named(""), task.kept, patterns, inbox)
            found.update(dict.fromkeys(target.outage.wait_out(fetch), 0))
            for each in (each for each in found if not each.endswith("/")):
                staying.note_copy(record, task.kept, each)
        for place in map(target.run_named, places if leftovers and unmatched(patterns, found) else ()):
            assert leftovers
            found.update(dict.fromkeys(target.outage.wait_out(functools.partial(leftovers.get, place, want, inbox)), 0))
    if lacking := unmatched(patterns, found):
        raise MissingFileError(
            f"{log.some(lacking)} is not among the leftovers of {name}: it made no such file, or they have been removed"
        )
    return [record.work_dir / folder / each for each in found if not each.endswith("/")]


def _tag_to_ask_for(driver: Driver, task: TaskState) -> str:
    """Where jobs share no disk, the job must first be asked to store the files."""
    site = driver.site_of(task)
    target, session = site.target, driver.session
    if site.holding.jobs_share_a_tree or task not in results.running_tasks(driver.state):
        return task.tag
    if not target.context.live:
        raise DispatcherError(f"{type(target.machine).__name__} gives no files of a job that is still running")
    word = os.urandom(4).hex()
    answer, deadline = layout.result(f"{task.tag}-{word}"), session.now() + PEEK_PATIENCE
    target.outage.wait_out(lambda: target.context.write(target.run, {layout.PEEKS: f"{task.tag} {word}\n".encode()}))
    log.info("asked the job for the files; it looks for such requests every 30 s")
    while not target.outage.wait_out(lambda: target.context.read(target.run, {answer: -1})):
        if task not in results.running_tasks(driver.state):
            return task.tag
        if session.now() > deadline:
            raise DispatcherError(f"the job has not stored the files in {PEEK_PATIENCE // 60} minutes")
        session.pause(1)
        site.observer.observe()
    return f"{task.tag}-{word}"
