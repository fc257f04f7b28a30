"""Choosing the record that a submission continues, so that two unfinished runs never own one file."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from dispatcher.engine.request import Request
from dispatcher.engine.resume import left_behind
from dispatcher.engine.rules.overlap import Writers
from dispatcher.helpers.disk import disk_errors
from dispatcher.model import TaskSpec
from dispatcher.record import entries, folders, outline
from dispatcher.record.file_lock import FileLock
from dispatcher.record.lock import BusyError
from dispatcher.record.record import Record, paths_in
from dispatcher.record.rows import TaskState
from dispatcher.record.values import Ending

CHOOSING_PATIENCE = 600


class Kin:
    """Tells the recorded tasks that a submission's tasks have to do with."""

    def __init__(self, specs: Sequence[TaskSpec], with_undeclared: bool = True) -> None:
        """See `Writers` for `with_undeclared`."""
        self.specs, self._with_undeclared = specs, with_undeclared

    def has(self, spec: TaskSpec) -> bool:
        return (spec.folder, spec.steps) in self._commands

    def includes(self, spec: TaskSpec, is_unfinished: bool) -> bool:
        """One with the same folder and command, or an unfinished one that writes where the submission would."""
        return self.has(spec) or (is_unfinished and next(self._writers.overlapping(spec), False))

    def is_listed_in(self, record: Record) -> bool:
        """Whether the record's latest request had the same folders and commands, in the same order."""
        listed = record.state.listed
        pairs = zip(self.specs, listed, strict=True)
        is_as_long = len(listed) == len(self.specs) > 0
        return is_as_long and all(
            task.position is not None and spec.folder == task.spec.folder and spec.steps == task.spec.steps
            for spec, task in pairs
        )

    def tasks_in(self, record: Record) -> list[TaskState]:
        return [task for task in record.state.tasks.values() if self.includes(task.spec, task.is_unfinished)]

    @functools.cached_property
    def _commands(self) -> set[tuple[str, tuple[str, ...]]]:
        return {(spec.folder, spec.steps) for spec in self.specs}

    @functools.cached_property
    def _writers(self) -> Writers[bool]:
        return Writers(((spec, True) for spec in self.specs), self._with_undeclared)


class Choice(NamedTuple):
    record: Record  # The one to continue.
    to_absorb: list[Record]  # These have some of the submission's tasks too.
    neighbours: list[Record]  # Every other record that may have files where it writes, those included.


def choose(request: Request, kin: Kin) -> Choice:
    """A name picks its record. A name that is new takes up a nameless record of the same tasks, if there is one."""
    work_dir, name = request.work_dir, request.name
    records = outline.records_near(work_dir, request.reach_of(kin.specs), name)
    nameless, kindred = [each for each in records if not each.state.name], related(records, kin)
    if name:
        candidates = [each for each in records if each.state.name == name] + [
            each for each in kindred if each in nameless
        ]
    else:
        candidates = kindred
    record = (
        candidates[0] if candidates else (not name and _with_earlier_stage(nameless, kin)) or _blank(nameless, work_dir)
    )
    to_absorb = [each for each in kindred if each is not record and (each in nameless or _has_let_go(each, kin))]
    return Choice(record, to_absorb, [each for each in records if each is not record])


def _has_let_go(record: Record, kin: Kin) -> bool:
    """Whether a named run has these tasks only from earlier requests."""
    tasks = kin.tasks_in(record)
    return bool(tasks) and not any(task.is_listed for task in tasks)


def related(records: list[Record], kin: Kin) -> list[Record]:
    """The records that have tasks of the submission, the one that it continues first."""
    if len(records) == 1 and kin.is_listed_in(records[0]):
        return records
    counts, strict = {}, Kin(kin.specs, with_undeclared=False)
    for record in records:
        # Its driver may be recording what it has reserved. It ends the reservation last, so that is read first.
        reserved = record.driver.reserved()
        # Commands that declare no outputs may run beside each other in a folder, each with its own driver.
        among = strict if record.driver.holder() or record.state.name else kin
        counts[record] = sum(among.includes(spec, is_unfinished=True) for spec in reserved) + len(
            among.tasks_in(record.catch_up())
        )

    def rank(record: Record) -> tuple[bool, bool, int]:
        ours = [task for task in record.state.tasks.values() if kin.has(task.spec)]
        is_under_way = bool(record.state.live or record.state.finished)
        return is_under_way, is_under_way and bool(ours), counts[record]

    return sorted((record for record in records if counts[record]), key=rank, reverse=True)


def _with_earlier_stage(records: list[Record], kin: Kin) -> Record | None:
    """New commands that will replace the results of a completed run go in its record, so `status` shows them alone."""
    outputs = {(spec.folder, spec.outputs) for spec in kin.specs if spec.outputs} if records else set()
    for record in reversed(records):
        is_at_rest = record.state.ending is Ending.COMPLETE and not record.state.live and not record.driver.holder()
        if is_at_rest and any((task.spec.folder, task.spec.outputs) in outputs for task in record.state.listed):
            return record
    return None


def _blank(records: list[Record], work_dir: Path) -> Record:
    """One that broke before it named any task could be anyone's; its run is found by its intents."""
    blank = (each for each in records if not each.state.tasks and not each.state.jobs)
    return next((each for each in blank if not each.driver.holder()), None) or Record.new_in(work_dir)


@contextlib.contextmanager
def taking_up(request: Request, kin: Kin) -> Iterator[Choice]:
    """Choose, and lock the records that the submission touches."""
    work_dir, name = request.work_dir, request.name
    with contextlib.ExitStack() as held:
        with _choosing_alone(work_dir):
            choice = choose(request, kin)
            if not choice.neighbours and not paths_in(work_dir):
                left_behind.warn_of(work_dir, kin.has)
            for record in choice.neighbours:
                outline.save(record)
            for record in (choice.record, *choice.to_absorb):
                held.callback(record.lock().close)
            if name and choice.record.state.name != name:
                choice.record.add(entries.Named(name))
            if not kin.is_listed_in(choice.record):
                _reserve(choice.record, kin.specs)
        del kin  # It would stay in memory for the whole run.
        yield choice


def _reserve(record: Record, specs: Sequence[TaskSpec]) -> None:
    recorded = {(task.spec.folder, task.spec.steps) for task in record.state.tasks.values()}
    record.driver.reserve(spec for spec in specs if (spec.folder, spec.steps) not in recorded)


@contextlib.contextmanager
def _choosing_alone(work_dir: Path) -> Iterator[None]:
    """Two drivers may have different record roots. Each makes its folder before it looks, so one sees the other's."""
    own = folders.Folders().for_new_records(work_dir)
    folders.make(own, work_dir)
    with contextlib.ExitStack() as held:
        for folder in sorted({own, *folders.Folders().of(work_dir)}):
            lock = FileLock(folder / "choosing.lock")
            with disk_errors(folder):
                if not lock.acquire(CHOOSING_PATIENCE):
                    raise BusyError(f"another driver has been choosing its record in {work_dir} for 10 minutes")
            held.callback(lock.release)
        yield
