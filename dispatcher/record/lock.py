"""One driver for each record, and a way for other commands to send that driver a message."""

from __future__ import annotations

import contextlib
import json
import os
import platform
import threading
from collections.abc import Iterable
from enum import Enum
from pathlib import Path

from dispatcher.errors import RecordError
from dispatcher.helpers import log, shared_disk
from dispatcher.helpers.disk import disk_errors
from dispatcher.model import TaskSpec
from dispatcher.record.file_lock import FileLock

COMMAND_PATIENCE = 3600
_RESERVED = ".reserved"
_BY_A_COMMAND = ", for one command"


_threads: dict[Path, int] = {}  # Which thread of this process holds each record.


class BusyError(RecordError):
    """Another driver holds the record."""


class Message(Enum):
    """Each is an empty file beside the record, which the driver removes once it has heard it."""

    CANCEL = "cancel"
    REFRESH = "refresh"
    STEER = "steer"  # There is an order (orders.py).


class DriverLock:
    def __init__(self, record: Path, work_dir: Path) -> None:
        self._record, self._work_dir = record, work_dir
        self._lock: FileLock | None = None
        self._is_displaced = False
        self._note = record.with_suffix(".driver")
        self._reservation = record.with_suffix(_RESERVED)

    def acquire(self, for_a_command: bool = False) -> None:
        """A command such as `fetch` soon lets go, so it is waited for. Another driver is not."""
        lock = FileLock(self._record.with_suffix(".lock"))
        with disk_errors(self._record.parent):
            if not lock.acquire(timeout=0.5) and not self._wait_for_command(lock):  # `status` holds it for an instant.
                raise BusyError(
                    f"another driver ({self._read_note()}) is running these tasks in {self._work_dir}. "
                    "Wait for it, or stop it first"
                )
            self._lock, self._is_displaced = lock, False
            _threads[self._record] = threading.get_ident()
            self.take(Message.CANCEL)  # It was meant for an earlier driver.
            self.end_reservation()
        note = f"pid {os.getpid()} on {platform.node()}"
        with contextlib.suppress(OSError):  # On a full disk `clean` must still work.
            self._note.write_text(note + _BY_A_COMMAND if for_a_command else note)

    def _wait_for_command(self, lock: FileLock) -> bool:
        for second in range(COMMAND_PATIENCE):
            if not self._read_note().endswith(_BY_A_COMMAND):
                break
            if second == 1:
                log.info(f"waiting for another command to let go of the record ({self._read_note()})")
            if lock.acquire(timeout=1):
                return True
        return lock.acquire(timeout=0.1)

    def release(self) -> None:
        if self._lock:
            _threads.pop(self._record, None)
            self.end_reservation()
            self._note.unlink(missing_ok=True)
            self._lock.release()
            self._lock = None

    def holder(self) -> str | None:
        """Who is driving the record now, if anyone is."""
        if self._lock is None:
            if not shared_disk.is_there(self._note):
                return None
            with contextlib.suppress(OSError):
                if not FileLock(self._record.with_suffix(".lock")).is_held():
                    return None
        return self._read_note()

    def confirm(self) -> None:
        """Before the holder acts. Raises if it has been silent for so long that another driver has taken over."""
        if self._lock and not self._lock.is_still_ours():
            self._lock.release()
            self._lock = None
            _threads.pop(self._record, None)
            self._is_displaced = True
        if self._is_displaced:
            raise BusyError(
                f"this driver no longer holds {self._record}: its folder was removed or moved, or another driver took "
                "over while this one was suspended or cut off. Jobs are left as they are; run it again to carry on"
            )

    def is_held_by_a_driver(self) -> bool:
        holder = self.holder()
        return holder is not None and not holder.endswith(_BY_A_COMMAND)

    def is_held_by_this_thread(self) -> bool:
        """As in a callback or a signal handler, where waiting for the driver would be waiting for oneself."""
        return _threads.get(self._record) == threading.get_ident()

    def reserve(self, specs: Iterable[TaskSpec]) -> None:
        """Name the tasks that this driver is about to add. Hashing their inputs may take a while."""
        if rows := [[spec.folder, spec.steps, spec.outputs, spec.outlog, spec.errlog] for spec in specs]:
            with disk_errors(self._record.parent):
                self._reservation.touch(0o600)
                self._reservation.write_text(json.dumps(rows))

    def reserved(self) -> list[TaskSpec]:
        try:
            rows = (
                json.loads(self._reservation.read_text())
                if shared_disk.is_there(self._reservation) and self.holder()
                else []
            )
        except (OSError, ValueError):
            return []
        return [
            TaskSpec(folder, tuple(steps), (), tuple(outs), out, err, None) for folder, steps, outs, out, err in rows
        ]

    def end_reservation(self) -> None:
        self._reservation.unlink(missing_ok=True)

    def _read_note(self) -> str:
        shared_disk.reach(self._note)
        try:
            return self._note.read_text() or "just starting"
        except OSError:
            return "just starting"

    def send(self, message: Message) -> None:
        with disk_errors(self._record.parent):
            self._file(message).touch(0o600)

    def has(self, message: Message) -> bool:
        return shared_disk.is_there(self._file(message))

    def take(self, message: Message) -> bool:
        shared_disk.reach(self._file(message))
        try:
            self._file(message).unlink()
        except FileNotFoundError:
            return False
        return True

    def _file(self, message: Message) -> Path:
        return self._record.with_suffix(f".{message.value}")


def is_reserved(record: Path) -> bool:
    """Whether a driver may be about to add tasks to it."""
    return shared_disk.is_there(os.path.splitext(record)[0] + _RESERVED)
