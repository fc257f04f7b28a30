"""One small interface, "run this with streamed input and output", and the framing on top of it."""

from __future__ import annotations

import contextlib
import math
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Sequence

from dispatcher.contexts.base import C_LOCALE
from dispatcher.contexts.ssh.sessions import Sessions
from dispatcher.errors import DispatcherError, TryLaterError, UnknownOutcomeError

# The login shell may be csh or fish, so this is all it sees. The script comes on standard input,
# up to a NUL, which also keeps it out of process lists; the rest of the input is the script's.
COMMAND = """bash -c 'IFS= read -r -d "" script && eval "$script"'"""
_MOST_RECONNECTS = 2
_SESSION_PATIENCE = 30
_GREETING = 2000  # Bytes to keep of what comes before a script's output.
STATUS_PATIENCE = 2
_NO_SESSION = "If a login of yours holds the only one, open the master connection without a shell: ssh -MNf HOST"


class Channel(ABC):
    """One running command."""

    @abstractmethod
    def receive(self) -> bytes | None:
        """Some output; b"" at its end; None if none came for about a second."""

    @abstractmethod
    def send(self, data: bytes) -> None: ...

    @abstractmethod
    def end_input(self) -> None: ...

    @abstractmethod
    def exit_status(self) -> int | None:
        """That of a command whose output has ended; None if the host has sent none."""

    @abstractmethod
    def close(self) -> str:
        """End the command if it is still running, and return its standard error."""


class NoSessionError(TryLaterError):
    """The connection is up, and the server would not open one more session on it."""


class ReconnectError(TryLaterError):
    """The command has not started, and is to be sent again on a new connection."""


class Transport(ABC):
    def __init__(self, host: str) -> None:
        self.sessions = Sessions(host)

    @abstractmethod
    def open(self, command: str, may_log_in: bool) -> Channel:
        """Start a command, connecting first if need be."""

    @abstractmethod
    def diagnose(self, said: str) -> DispatcherError:
        """The passing fault of a command that ended without starting our script. Raises if it will not pass."""

    @abstractmethod
    def close(self) -> None: ...


class Call:
    """A script's output between two marks, so that no greeting or farewell is taken for part of it."""

    def __init__(self, transport: Transport, script: str, feed: Iterable[bytes], patience: float) -> None:
        self.status = -1
        self.stderr = ""
        self._transport, self._feed, self._patience = transport, feed, patience
        self._mark = os.urandom(12).hex()
        framed = (
            f"printf {self._mark}; printf {self._mark} >&2\n( {C_LOCALE}\n{script}\n)\n"
            f"status=$?; printf '{self._mark}%03d' $status\n"
            "((status)) || read -r _ || :"  # The server must not close the session before its input has ended.
        )
        self._script = framed.encode("utf-8", "surrogateescape") + b"\0"

    def blocks(self) -> Generator[bytes, None, None]:
        """The output. Once it is used up, `status` and `stderr` are set."""
        sessions, refused_since, pause = self._transport.sessions, math.inf, 0.02
        reconnects = 0
        while True:
            try:
                yield from self._in_a_session()
                return
            except ReconnectError:
                sessions.is_connected, reconnects = False, reconnects + 1
                if reconnects > _MOST_RECONNECTS:
                    raise
            except NoSessionError as error:
                sessions.make_do()
                refused_since = min(refused_since, time.monotonic())
                if time.monotonic() - refused_since > _SESSION_PATIENCE:
                    raise TryLaterError(f"{error}. {_NO_SESSION}") from None
                time.sleep(pause)  # The server may not yet have let go of the session before.
                pause = min(2 * pause, 1)

    def _in_a_session(self) -> Iterator[bytes]:
        sessions = self._transport.sessions
        is_logging_in = sessions.enter()
        try:
            exchange = _Exchange(self._transport.open(COMMAND, is_logging_in), self._mark.encode(), self._patience)
            with contextlib.closing(exchange):
                exchange.start_sending(self._script, self._feed)
                if exchange.wait_for_start():
                    if is_logging_in:
                        is_logging_in = False
                        sessions.end_login(succeeded=True)
                    yield from exchange.output()
        finally:
            if is_logging_in:
                sessions.end_login(succeeded=False)
            sessions.leave()
        self.status, self.stderr = exchange.status, exchange.stderr
        if exchange.feed_error:
            raise exchange.feed_error
        if not exchange.has_begun:
            raise self._transport.diagnose(exchange.last_words)
        if self.status < 0:
            raise UnknownOutcomeError(f"the SSH connection broke off. {self.stderr.strip()[-300:]}".strip())


class _Exchange:
    """What is sent and received in one session."""

    def __init__(self, channel: Channel, mark: bytes, patience: float) -> None:
        self.status = -1
        self.stderr = ""
        self.has_begun = False
        self.feed_error: BaseException | None = None
        self._channel, self._mark, self._patience = channel, mark, patience
        self._buffer = b""
        self._login_status: int | None = None
        self._is_decided = threading.Event()
        self._progress = time.monotonic()

    def start_sending(self, script: bytes, feed: Iterable[bytes]) -> None:
        threading.Thread(target=self._send_all, args=(script, feed), daemon=True).start()

    def _send_all(self, script: bytes, feed: Iterable[bytes]) -> None:
        try:
            is_sending = self._send(script)
            if not isinstance(feed, Sequence):  # A stream can be read only once, and the session may yet be refused.
                self._is_decided.wait()
                is_sending &= self.has_begun
            for block in feed if is_sending else ():
                if not self._send(block):
                    break
        except BaseException as error:
            self.feed_error = error
        with contextlib.suppress(OSError, EOFError, ValueError):
            self._channel.end_input()

    def _send(self, block: bytes) -> bool:
        try:
            self._channel.send(block)
        except (OSError, EOFError, ValueError):
            return False  # The reply, or the lack of one, says why.
        self._progress = time.monotonic()
        return True

    def wait_for_start(self) -> bool:
        while not self.has_begun and (data := self._receive()):
            seen = self._buffer + data
            _, found, rest = seen.partition(self._mark)
            self.has_begun, self._buffer = bool(found), rest if found else seen[-_GREETING:]
        self._is_decided.set()
        if not self.has_begun:
            self._login_status = self._channel.exit_status()
        return self.has_begun

    @property
    def last_words(self) -> str:
        """Of a session in which the script never began. A login shell may turn it down on either stream, or mutely."""
        ending = "" if self._login_status is None else f"The login ended with status {self._login_status}"
        return "\n".join([self._buffer.decode(errors="replace"), self.stderr, ending])

    def output(self) -> Iterator[bytes]:
        mark, buffer = self._mark, self._buffer
        while True:
            end = buffer.find(mark)
            if end < 0:
                yield buffer[: -len(mark)]
                buffer = buffer[-len(mark) :]
            elif len(buffer) >= end + len(mark) + 3:
                self.status = int(buffer[end + len(mark) :][:3])
                yield buffer[:end]
                while self.status and self._receive():  # Standard error may trail behind.
                    pass
                return
            if not (data := self._receive()):
                return
            buffer += data

    def close(self) -> None:
        self._is_decided.set()
        self.stderr = self._channel.close().rpartition(self._mark.decode())[2]

    def _receive(self) -> bytes:
        while (data := self._channel.receive()) is None:
            if time.monotonic() - self._progress > self._patience:
                raise UnknownOutcomeError(f"the SSH connection was silent for {self._patience:.0f} s")
        self._progress = time.monotonic()
        return data
