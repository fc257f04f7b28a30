"""A record: its journal, the state that this replays to, and its lock."""

from __future__ import annotations

import contextlib
import glob
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from dispatcher.errors import RecordError
from dispatcher.helpers import log, shared_disk
from dispatcher.helpers.bulk import in_bulk
from dispatcher.helpers.disk import disk_errors, sync_if_possible
from dispatcher.record import entries, events, folders, snapshot
from dispatcher.record.converter import Converter
from dispatcher.record.entries import Entry
from dispatcher.record.journal import FORMAT, DamageError, Journal, RewrittenError
from dispatcher.record.lock import DriverLock
from dispatcher.record.state import State
from dispatcher.record.values import Home


class NoRecordError(RecordError, FileNotFoundError):
    """Nothing has been run in this folder."""


class Record:
    """Until `lock` has been called, what is added changes the state alone: that is how commands only look."""

    def __init__(self, path: Path, work_dir: Path | None = None) -> None:
        self.path = path
        self.folder = path.parent
        self.work_dir = work_dir or folders.work_dir_of(self.folder)
        self.state = State()
        self.driver = DriverLock(path, self.work_dir)
        self.damage: DamageError | None = None
        self.writable = False
        self._journal, self._converter = Journal(path), _new_converter()
        self._size_at_snapshot = 0
        self._tasks_walked = 0  # By the sessions since the snapshot. Each goes through all that are listed.
        self._is_as_written = True  # The state is what the journal replays to.

    @classmethod
    def new_in(cls, work_dir: Path) -> Record:
        return cls(folders.Folders().for_new_records(work_dir) / f"{os.urandom(4).hex()}.jsonl", work_dir)

    def reread(self) -> Record:
        """The same record, with a state and a lock of its own."""
        return Record(self.path, self.work_dir).catch_up()

    @property
    def scratch(self) -> Path:
        return self.path.with_suffix(".tmp")

    def logs_of(self, run_id: str) -> str:
        """The folder for the logs of a run's tasks and jobs."""
        return f"{self.folder}/logs/{run_id}"

    @property
    def size(self) -> int:
        """Of the lines that the state has come from."""
        return self._journal.size

    def catch_up(self) -> Record:
        """Replay what has been appended since the last call, up to any damage."""
        if not shared_disk.is_there(self.path):
            return self
        try:
            with in_bulk():
                if not self.state.changes and (state := snapshot.load(self._journal)):
                    self.state, self._size_at_snapshot = state, self.size
                for entry in decode(self._journal, self._journal.read(), self._converter):
                    self._apply(entry)
        except DamageError as error:
            self.damage = error
        except RewrittenError:
            self.forget()
            return self.catch_up()
        return self

    def forget(self) -> None:
        """Let go of what has been read."""
        self.state, self.damage, self._journal, self._converter = State(), None, Journal(self.path), _new_converter()

    def lock(self, for_a_command: bool = False) -> Record:
        """Become the record's one writer."""
        if folders.is_outside(self.folder):
            folders.make(self.folder, self.work_dir)
        self.driver.acquire(for_a_command)
        self.writable = True
        try:
            self.catch_up()
            if self.damage:
                self._set_aside()
            if self._journal.format < FORMAT:
                self._upgrade()
            if not self._journal.size:
                self.add(entries.Created(FORMAT, time.time(), Home.of(self.work_dir)))
            self.save_snapshot()
        except BaseException:
            self.close()
            raise
        return self

    def add(self, *new: Entry) -> None:
        if not new:
            return
        was_as_written, self._is_as_written = self._is_as_written, False
        if self.writable:
            self.driver.confirm()
            self._journal.append([entry.to_json() for entry in new], any(entry.durable for entry in new))
        for entry in new:
            self._apply(entry)
        self._is_as_written = was_as_written and self.writable

    def save_snapshot(self) -> None:
        cost = self.size + snapshot.BYTES_PER_TASK_WALKED * self._tasks_walked
        if self.writable and self._is_as_written and snapshot.is_worth_saving(cost, self._size_at_snapshot):
            with in_bulk():
                snapshot.save(self._journal, self.state)
            self._size_at_snapshot, self._tasks_walked = self.size, 0

    def close(self) -> None:
        self.writable = False
        try:
            self._journal.close()
        finally:
            self.driver.release()

    def _apply(self, entry: Entry) -> None:
        entry.apply(self.state)
        self.state.changes += 1
        if type(entry) is entries.Began:
            self._tasks_walked += len(self.state.listed)

    def _set_aside(self) -> None:
        aside = self.path.with_suffix(f".damaged-{time.strftime('%Y%m%d-%H%M%S')}")
        with disk_errors(aside):
            shutil.copy(self.path, aside)
            os.truncate(self.path, self._journal.size)
        log.warn(f"{self.damage}. It is set aside as {aside.name}; later progress is rebuilt from the tags")
        self.damage = None

    def _upgrade(self) -> None:
        """Write the whole file anew in the current format, so that the release that began it refuses it by name."""
        old, draft = Journal(self.path), Journal(self.path.with_suffix(".upgrade"))
        with contextlib.closing(draft), in_bulk():
            for entry in decode(old, old.read()):
                draft.append([entry.to_json()], durable=False)
            draft.append([], durable=True)
        with disk_errors(self.path):
            os.replace(draft.path, self.path)
        sync_if_possible(self.path.parent)
        self.catch_up()


def decode(journal: Journal, lines: Iterable[dict[str, Any]], converter: Converter | None = None) -> Iterator[Entry]:
    """A journal's lines as entries. Unless they are its first, give the converter that has had the earlier ones."""
    converter = converter or _new_converter()
    for line in lines:
        yield from map(entries.from_json, converter.convert(line, journal.format))


def _new_converter() -> Converter:
    return Converter(lambda text: msgspec.to_builtins(events.parse(text)))


def paths_in(work_dir: Path, known: folders.Folders | None = None) -> list[Path]:
    found = (known or folders.Folders()).of(work_dir)
    return [folder / name for folder in found for name in sorted(glob.glob("*.jsonl", root_dir=folder))]


def records_in(work_dir: Path) -> list[Record]:
    """Every record of a work dir, oldest first."""
    found = [Record(path, work_dir).catch_up() for path in paths_in(work_dir)]
    return sorted(found, key=lambda record: record.state.created)
