"""Taking turns within a server's limits on sessions and on logins."""

from __future__ import annotations

import functools
import threading

MOST_SESSIONS = 8  # sshd allows 10 for each connection, unless the site says otherwise.
MOST_LOGINS = 4  # It begins to drop connections once 10 are waiting to log in.


@functools.cache
def _logins_at(host: str) -> threading.Semaphore:
    return threading.Semaphore(MOST_LOGINS)


class Sessions:
    """The sessions of one connection. Until it is known to be up, one goes first and the others wait for it."""

    def __init__(self, host: str) -> None:
        self.is_connected = self.has_worked = False
        self.limit = MOST_SESSIONS
        self._open = 0
        self._logins = _logins_at(host)
        self._is_logging_in = False
        self._changed = threading.Condition()

    def enter(self) -> bool:
        """Wait for a turn, and say whether it is the one that may log in."""
        with self._changed:
            self._changed.wait_for(lambda: self._open < self.limit and not self._is_logging_in)
            self._open += 1
            is_first = self._is_logging_in = not self.is_connected
        if is_first:
            try:
                self._logins.acquire()
            except BaseException:
                self._note(opened=-1, has_tried=True)
                raise
        return is_first

    def end_login(self, succeeded: bool) -> None:
        self._logins.release()
        self.is_connected = succeeded
        self.has_worked |= succeeded
        self._note(has_tried=True)

    def leave(self) -> None:
        self._note(opened=-1)

    def make_do(self) -> None:
        """The server has refused a session, which has left. Those that are open are as many as it takes."""
        with self._changed:
            self.limit = max(1, min(self.limit, self._open))

    def _note(self, opened: int = 0, has_tried: bool = False) -> None:
        with self._changed:
            self._open += opened
            self._is_logging_in &= not has_tried
            self._changed.notify_all()
