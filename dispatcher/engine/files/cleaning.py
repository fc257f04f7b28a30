"""Removing a run's folder. Only what has a copy at home is deleted: logs get one, and the rest become leftovers."""

from __future__ import annotations

import itertools
import os
import shlex
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from dispatcher.config import units
from dispatcher.contexts import logbox
from dispatcher.contexts.disk_leftovers import DiskLeftovers
from dispatcher.contexts.leftovers import Held, Leftovers, lot_name
from dispatcher.contexts.transfer import Inbox
from dispatcher.engine.files.copies import is_copied_to
from dispatcher.engine.files.download import Downloader
from dispatcher.engine.files.holding import Holding
from dispatcher.engine.session import Session
from dispatcher.engine.target import Target
from dispatcher.errors import FileError, RemoteError
from dispatcher.helpers import log, paths, shared_disk
from dispatcher.helpers.disk import disk_errors, files_below, is_same_time, sync_files
from dispatcher.model import Input, Run, Want
from dispatcher.record import entries
from dispatcher.record.rows import TaskState
from dispatcher.record.values import KeptLot
from dispatcher.script import layout

KEPT_FOR = 14 * 86400
JOB_LOGS_AT_ONCE = 32 << 20
FOLDERS_REMEMBERED = 1000


class Cleaner:
    def __init__(self, session: Session, target: Target, holding: Holding, downloader: Downloader) -> None:
        self._session, self._target, self._holding, self._downloader = session, target, holding, downloader
        self._leftovers = target.context.leftovers

    def clean(self, keep_leftovers: bool) -> bool:
        """Remove the folders of the record's runs on this machine, and return whether that worked."""
        record, state, target = self._session.record, self._session.state, self._target
        if target.folder and keep_leftovers and self._leftovers is None:
            log.info(
                f"{target.run.id} stays in {target.context.address}, which cannot keep leftovers: dispatcher clean"
            )
            return True
        if target.folder:
            record.add(entries.RunRetired(self._session.now(), clean=True, site=target.site))
        due = (each for each in state.runs.values() if each.is_to_clean and each.address == target.machine.address)
        runs = [target.run_named(each.id) for each in due]
        for run in runs:
            try:
                self._remove(run, keep_leftovers)
            except (RemoteError, FileError) as error:  # The results are home; this is no reason to wait or to fail.
                log.warn(f"could not remove {run.id}, so it stays in {target.context.address} until next time: {error}")
                return False
        try:
            if self._leftovers and not keep_leftovers:
                self._remove_own_lots(self._leftovers)
            elif self._leftovers and runs:
                self._remove_old_lots(self._leftovers, runs)
        except RemoteError as error:
            log.warn(f"could not remove leftovers, and will try again next time: {error}")
            return False
        return True

    @property
    def _lots(self) -> dict[str, KeptLot]:
        return {run.id: run.lot for run in self._session.state.runs.values() if run.lot}

    def _remove(self, run: Run, keep_leftovers: bool) -> None:
        record, leftovers = self._session.record, self._leftovers
        survey, homes = leftovers.survey(run) if leftovers else (), _Homes(self._session, self._holding, run)
        left = self._bring_logs_home(run, [held for held in survey if not homes.has_a_copy(held)], homes)
        has_content = any(held.size for held in left)
        if has_content and leftovers and keep_leftovers:
            names = {held.name for held in left}
            lot = self._name_lot(leftovers, run, left)
            leftovers.keep(run, lot, (held.name for held in survey if held.name not in names))
        self._target.context.remove(run)
        record.add(entries.RunCleaned(run.id))
        if keep_leftovers and run.id in self._lots:
            self._say_kept(self._lots[run.id])
        elif left and not has_content:
            empty = log.count(sum(held.files for held in left), "empty file")
            log.info(
                f"removed {empty} that nobody declared: {log.some([held.name.partition('/')[2] for held in left])}"
            )
        elif left and run.id not in self._lots:
            log.info(f"removed {_amount(sum(held.files for held in left), sum(held.size for held in left))}")

    def _bring_logs_home(self, run: Run, unmatched: list[Held], homes: _Homes) -> list[Held]:
        """Those that have not come with their results. Returns what has no copy even then."""
        logs = [held for held in unmatched if homes.of_log(held.name)]
        short = [held for held in logs if held.size <= logbox.LONG_LOG]
        if of_tasks := [found for held in short if (found := homes.task_log(held.name))]:
            wants = [Want(task.tree, task.spec.folder, (), task.tag, True, logs=(name,)) for task, name in of_tasks]
            box = self._downloader.log_box(task for task, _ in of_tasks)
            self._target.context.get(run, wants, Inbox(run.work_dir, self._session.record.scratch, logs=box))
        for batch in _batches([held for held in short if not homes.task_log(held.name)]):
            contents = self._target.context.read(run, {held.name: 0 for held in batch})
            for held in batch:
                logbox.save(homes.of_log(held.name), contents.get(held.name, b""), held.mtime_ns)
        if isinstance(self._leftovers, DiskLeftovers):
            for held in (each for each in logs if each.size > logbox.LONG_LOG):
                logbox.save(
                    homes.of_log(held.name), logbox.shortened(self._leftovers.ends(run, held.name)), held.mtime_ns
                )
        folder = self._session.record.logs_of(run.id)
        with disk_errors(folder):
            sync_files(Path(folder), (each.path.removeprefix(f"{folder}/") for each in files_below(folder)))
        return [held for held in unmatched if not (homes.of_log(held.name) and homes.has_a_copy(held))]

    def _name_lot(self, leftovers: Leftovers, run: Run, left: list[Held]) -> str:
        """After a kill, some of the files may be under the name that was recorded then."""
        record, now = self._session.record, time.time()
        if (lot := self._lots.get(run.id)) is None:
            files, size = sum(held.files for held in left), sum(held.size for held in left)
            name = lot_name(leftovers.folder(run), run, size, now)
            lot = KeptLot(name, self._target.machine.address, leftovers.location(run, name), files, size, 0)
        record.add(entries.LotNamed(run.id, lot._replace(until=now + KEPT_FOR)))
        return lot.name

    def _say_kept(self, lot: KeptLot) -> None:
        until, where = time.strftime("%Y-%m-%d", time.localtime(lot.until)), paths.shown(self._session.record.work_dir)
        log.info(
            f"kept {_amount(lot.files, lot.size)} in {lot.location} until {until}; "
            f"to bring one home: dispatcher fetch {shlex.quote(where)} TASK FILE"
        )

    def _remove_own_lots(self, leftovers: Leftovers) -> None:
        record, address = self._session.record, self._target.machine.address
        if own := {run: lot for run, lot in self._lots.items() if lot.address == address}:
            leftovers.remove(self._target.run_named(min(own)), [lot.name for lot in own.values()])
            record.add(entries.LotsRemoved(list(own)))
            log.info(
                f"removed {_amount(sum(lot.files for lot in own.values()), sum(lot.size for lot in own.values()))}"
            )

    def _remove_old_lots(self, leftovers: Leftovers, cleaned: list[Run]) -> None:
        """Of any work dir. The newest stay whatever their size, until their time is up."""
        record, limit = self._session.record, units.cache_bytes(self._target.machine.leftovers_size)
        lots = sorted(leftovers.lots(cleaned[0]), key=lambda lot: (lot.time, lot.name), reverse=True)
        latest = {self._lots[run.id].name for run in cleaned if run.id in self._lots}
        lots.sort(key=lambda lot: lot.name not in latest)
        totals = itertools.accumulate(lot.size for lot in lots)
        old = [
            lot
            for lot, total in zip(lots, totals, strict=True)
            if lot.name not in latest and (lot.time + KEPT_FOR < time.time() or (total > limit and lot is not lots[0]))
        ]
        if names := {lot.name for lot in old}:
            leftovers.remove(cleaned[0], sorted(names))
            record.add(entries.LotsRemoved([run for run, lot in self._lots.items() if lot.name in names]))
            whose = f"{log.count(len(old), 'earlier run')} ({log.size(sum(lot.size for lot in old))})"
            log.info(f"removed the leftovers of {whose}, which were older than 14 days or beyond leftovers_size")


class _Known(NamedTuple):
    """The files of the tasks in one folder of a tree, by their paths there."""

    logs: dict[str, tuple[TaskState, str]]
    inputs: dict[str, Input]
    results: dict[str, int]  # The times with which they came home.


class _Homes:
    """Where the files of a run's folder have their copies, if they have."""

    def __init__(self, session: Session, holding: Holding, run: Run) -> None:
        self._holding, self._work_dir, self._job_logs = holding, session.record.work_dir, session.record.logs_of(run.id)
        self._state = session.state
        self._tasks: dict[str, list[TaskState]] = defaultdict(list)  # By folder.
        for task in (each for each in session.state.versions if each.run == run.id and holding.has_copies):
            self._tasks[task.spec.folder].append(task)
        results = (task.kept for task in session.state.tasks.values() if task.kept)
        self._kept = {
            paths.join(each.folder, name): (size, time) for each in results for name, size, time in each.files
        }
        self._known: dict[tuple[str, str], _Known] = {}

    def task_log(self, name: str) -> tuple[TaskState, str] | None:
        top, _, path = name.partition("/")
        return next((known.logs[path] for known in self._around(top, path) if path in known.logs), None)

    def of_log(self, name: str) -> str:
        """Empty for a file that is no log."""
        if found := self.task_log(name):
            return self._holding.kept_log(*found)
        return f"{self._job_logs}/{os.path.basename(name)}" if layout.is_job_output(name) else ""

    def has_a_copy(self, held: Held) -> bool:
        """Or needs none. An input or a result counts although its user has since edited it."""
        top, _, path = held.name.partition("/")
        if not held.size and self.task_log(held.name):
            return True
        if (log_path := self.of_log(held.name)) and (not held.size or is_copied_to(held, log_path)):
            return True
        if not layout.is_tree(top):
            return top == layout.LOGS and not log_path
        if is_copied_to(held, f"{self._work_dir}/{path}"):
            return True
        if (kept := self._kept.get(path)) and held.size == kept[0] and is_same_time(held.mtime_ns, kept[1]):
            return True
        is_as_it_travelled = any(_is_as_known(held, path, known) for known in self._around(top, path))
        return is_as_it_travelled and shared_disk.is_there(f"{self._work_dir}/{path}")

    def _around(self, top: str, path: str) -> Iterator[_Known]:
        return (self._known_in(top, folder) for folder in paths.above(path) if folder in self._tasks or folder == ".")

    def _known_in(self, top: str, folder: str) -> _Known:
        if (top, folder) not in self._known:
            if len(self._known) > FOLDERS_REMEMBERED:  # A survey goes folder by folder.
                self._known.clear()
            self._known[top, folder] = self._gather(top, folder)
        return self._known[top, folder]

    def _gather(self, top: str, folder: str) -> _Known:
        known = _Known({}, {}, dict(self._state.common_files) if folder == "." else {})
        for tree in (each for each in self._state.trees.values() if folder == "." and layout.tree(each.id) == top):
            known.inputs.update((each.path, each) for each in tree.common)
        for task in (each for each in self._tasks.get(folder, ()) if layout.tree(each.tree) == top):
            known.logs.update((paths.join(folder, name), (task, name)) for name in task.spec.logs)
            known.inputs.update((paths.join(folder, each.path), each) for each in task.spec.inputs)
            known.results.update((paths.join(folder, name), mtime) for name, mtime in task.made + task.files)
        return known


def _is_as_known(held: Held, path: str, known: _Known) -> bool:
    if (sent := known.inputs.get(path)) and sent.size == held.size and is_same_time(sent.mtime, held.mtime_ns):
        return True
    are_exact = known.results.get(path, 0) % 10**9 and held.mtime_ns % 10**9
    return bool(are_exact) and is_same_time(known.results[path], held.mtime_ns)


def _batches(logs: list[Held]) -> Iterable[list[Held]]:
    totals = itertools.accumulate(held.size for held in logs)
    for _, group in itertools.groupby(zip(logs, totals, strict=True), lambda pair: pair[1] // JOB_LOGS_AT_ONCE):
        yield [held for held, _ in group]


def _amount(files: int, size: int) -> str:
    return f"{log.count(files, 'leftover file')} ({log.size(size)})"
