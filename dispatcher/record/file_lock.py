"""A lock between processes that clears itself when its holder dies, also on a disk that has no locks."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import platform
import random
import sys
import threading
import time
from pathlib import Path

from dispatcher.helpers import log

HEARTBEAT = 30
DEAD_AFTER = 180  # Seconds without a heartbeat.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class FileLock:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor: int | None = None
        self._ticket: _Ticket | None = None

    def acquire(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while not self._try_once():
            if time.monotonic() >= deadline:
                return False
            time.sleep(random.uniform(0.02, 0.08))  # Two that collide must not do so again.
        return True

    def release(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        if self._ticket:
            self._ticket.give_up()
        self._descriptor = self._ticket = None

    def _try_once(self) -> bool:
        if sys.platform != "win32":
            import fcntl

            descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                os.close(descriptor)
                if error.errno in (errno.EAGAIN, errno.EACCES):
                    return False
                if error.errno not in _NO_LOCKS:
                    raise
                _warn_once(self._path.parent)
            else:
                self._descriptor = descriptor
                return True
        self._ticket = _Ticket.draw(self._path)
        return self._ticket is not None


def has_locks(path: Path) -> bool:
    """Whether the disk locks files by itself. It tries with this one."""
    lock = FileLock(path)
    with log.muted():
        lock.acquire(0)
    is_real = lock._descriptor is not None
    lock.release()
    return is_real


@functools.cache
def _warn_once(folder: Path) -> None:
    log.warn(
        f"{folder} is on a disk without file locks, so files stand in for them. "
        f"If a driver is killed, another host can take over only after {DEAD_AFTER // 60} minutes"
    )


class _Ticket:
    """Each contender writes a file of its own and then looks for others', so of two at least one sees the other."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._given_up = threading.Event()

    @classmethod
    def draw(cls, lock: Path) -> _Ticket | None:
        ticket = cls(lock.with_name(f"{lock.name}+{os.urandom(4).hex()}+{os.getpid()}+{platform.node()}"))
        ticket._path.touch(0o600)
        now = ticket._path.stat().st_mtime  # By the file server's clock, as the heartbeats are.
        for other in lock.parent.glob(f"{lock.name}+*"):
            if other == ticket._path:
                continue
            if _is_alive(other, now):
                ticket.give_up()
                return None
            other.unlink(missing_ok=True)
        threading.Thread(target=ticket._beat, name="dispatcher-lock", daemon=True).start()
        return ticket

    def give_up(self) -> None:
        self._given_up.set()
        self._path.unlink(missing_ok=True)

    def _beat(self) -> None:
        while not self._given_up.wait(HEARTBEAT):
            with contextlib.suppress(OSError):
                os.utime(self._path)


def _is_alive(ticket: Path, now: float) -> bool:
    _, _, pid, host = ticket.name.split("+", 3)
    try:
        is_beating = now - ticket.stat().st_mtime < DEAD_AFTER
        if host != platform.node() or sys.platform == "win32":
            return is_beating
        os.kill(int(pid), 0)
    except (FileNotFoundError, ProcessLookupError):
        return False
    except PermissionError:
        return is_beating
    # A pid may have been used again. A driver that is only suspended, as by Ctrl-Z, has no heartbeat either.
    return is_beating or _is_suspended(pid)


def _is_suspended(pid: str) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] == "T"
    except OSError:
        return True
