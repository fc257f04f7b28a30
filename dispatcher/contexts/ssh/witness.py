"""Why a Paramiko connection failed, where its exceptions do not say: the words of the proxy and of the server."""

from __future__ import annotations

import contextlib
import logging
import shlex
import socket
import subprocess
import tempfile
from typing import IO

_DISCONNECT = "Disconnect (code"


class Witness(logging.Logger):
    """One connection's logger, as only the log has a server's reason for hanging up. The rest of it is dropped."""

    def __init__(self) -> None:
        super().__init__("dispatcher.paramiko", logging.INFO)
        self.words: list[str] = []
        self._proxy_log: IO[bytes] | None = None

    def handle(self, record: logging.LogRecord) -> None:
        if record.getMessage().startswith(_DISCONNECT):
            self.words.append(record.getMessage())

    def start_proxy(self, command: str) -> socket.socket:
        self._proxy_log = tempfile.TemporaryFile()  # noqa: SIM115 - `take_words` closes it.
        return _Proxy(command, self._proxy_log)

    def take_words(self) -> str:
        words, self.words = self.words, []
        if self._proxy_log and not self._proxy_log.closed:
            with self._proxy_log as file:
                file.seek(0)
                words.insert(0, file.read().decode(errors="replace"))
        return "\n".join(words)


class _Proxy(socket.socket):
    """Not `paramiko.ProxyCommand`, which does not notice that its process has ended."""

    def __init__(self, command: str, log: IO[bytes]) -> None:
        words = ["/bin/sh", "-c", 'exec "$@"', "proxy", *shlex.split(command)]  # So a missing program is in the log.
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self._process = subprocess.Popen(words, stdin=theirs.fileno(), stdout=theirs.fileno(), stderr=log)
            super().__init__(fileno=ours.detach())

    def close(self) -> None:
        super().close()
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
