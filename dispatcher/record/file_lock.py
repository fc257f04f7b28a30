"""A lock between processes on any hosts, which clears itself when its holder dies.

`flock` may be missing, or may succeed and hold only within a host, and nothing tells that. So a holder also has a
**ticket**, a file beside the lock that it keeps touching. One that has been silent for too long is removed, and its
holder, should it wake up, finds that out before it acts.
"""

from __future__ import annotations

import errno
import fcntl
import os
import platform
import random
import threading
import time
from pathlib import Path

from dispatcher.helpers import log, shared_disk

HEARTBEAT = 2
DEAD_AFTER = 45  # Seconds without a heartbeat.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class FileLock:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor: int | None = None
        self._has_flock = False
        self._ticket: _Ticket | None = None

    def acquire(self, timeout: float) -> bool:
        """It waits beyond the time-out to learn whether a ticket's holder is alive."""
        began, first_seen, has_told = time.monotonic(), dict[str, int](), False
        while (rivals := self._try_once()) is not None:
            waited = time.monotonic() - began
            is_alive = not rivals or any(first_seen.setdefault(name, beat) != beat for name, beat in rivals.items())
            if is_alive and waited >= timeout:
                return False
            if not (is_alive or has_told) and waited > 2 * HEARTBEAT:
                has_told, host = True, min(rivals).split("+", 3)[3]
                log.info(
                    f"a driver on {host} has fallen silent; waiting up to {DEAD_AFTER} s to be sure that it is gone"
                )
            time.sleep(random.uniform(0.02, 0.08))  # Two that collide must not do so again.
        return True

    def is_held(self) -> bool:
        """For one who does not want it."""
        try:
            return not self._flock() or bool(self._rivals())
        finally:
            self.release()

    def is_still_ours(self) -> bool:
        return self._ticket is None or self._ticket.is_valid()

    def release(self) -> None:
        try:
            if self._ticket:
                self._ticket.give_up()
        finally:
            if self._descriptor is not None:
                os.close(self._descriptor)
            self._descriptor = self._ticket = None

    def _try_once(self) -> dict[str, int] | None:
        """None if it is ours now. Otherwise the tickets that are in the way, which `flock` may be without any."""
        rivals: dict[str, int] | None = {}
        try:
            if self._flock() and not (rivals := self._rivals()):
                # Each contender writes before it reads, so of two at least one sees the other.
                self._ticket = _Ticket(self._path, self._mount())
                rivals = self._rivals() or None
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not self._has_flock:
                raise
            rivals = None  # On a full disk `clean` must still work, and no driver can.
        finally:
            if rivals is not None:
                self.release()
        return rivals

    def _flock(self) -> bool:
        """False if it is taken."""
        shared_disk.reach(self._path)
        self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in (errno.EAGAIN, errno.EACCES, *_NO_LOCKS):
                raise
            self._has_flock = False
            return error.errno in _NO_LOCKS
        self._has_flock = True
        return True

    def _mount(self) -> str:
        """Within one host, `flock` holds among those who reach the file through the same."""
        assert self._descriptor is not None
        return f"{os.fstat(self._descriptor).st_dev:x}"

    def _rivals(self) -> dict[str, int]:
        """The last heartbeat of each ticket whose holder may be alive. The others are removed."""
        found = {}
        for name in os.listdir(self._path.parent):
            path = self._path.with_name(name)
            if not name.startswith(f"{self._path.name}+") or (self._ticket and path == self._ticket.path):
                continue
            status = None if self._has_ended_here(name) else shared_disk.status_of(path)
            if status and self._now() - status.st_mtime < DEAD_AFTER:
                found[name] = status.st_mtime_ns
            elif status or self._has_ended_here(name):
                path.unlink(missing_ok=True)
        return found

    def _has_ended_here(self, ticket: str) -> bool:
        _, word, pid, host = ticket.split("+", 3)
        if host != platform.node():
            return False
        if self._has_flock and word.partition("-")[2] == self._mount():
            return True
        try:
            os.kill(int(pid), 0)
        except OSError as error:
            return error.errno == errno.ESRCH
        return False

    def _now(self) -> float:
        """By the file server's clock, as the heartbeats are."""
        os.utime(self._path)
        return shared_disk.status(self._path).st_mtime


class _Ticket:
    def __init__(self, lock: Path, mount: str) -> None:
        self.path = lock.with_name(f"{lock.name}+{os.urandom(4).hex()}-{mount}+{os.getpid()}+{platform.node()}")
        self._given_up = threading.Event()
        self._last_beat = time.time()  # Unlike the monotonic clock, this one runs while the host sleeps.
        self.path.touch(0o600)
        threading.Thread(target=self._keep_beating, name="dispatcher-lock", daemon=True).start()

    def is_valid(self) -> bool:
        if abs(time.time() - self._last_beat) < DEAD_AFTER / 2:
            return True
        try:
            self._beat()
        except FileNotFoundError:
            return False
        return True

    def give_up(self) -> None:
        self._given_up.set()
        self.path.unlink(missing_ok=True)

    def _beat(self) -> None:
        began = time.time()
        os.utime(self.path)
        self._last_beat = began

    def _keep_beating(self) -> None:
        while not self._given_up.wait(HEARTBEAT):
            try:
                self._beat()
            except OSError:
                self._last_beat = 0  # So that the holder looks for itself.
