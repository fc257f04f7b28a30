"""The local end for tasks' logs, which are kept beside the record unless they are outputs."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO

from dispatcher.helpers import shared_disk
from dispatcher.helpers.disk import disk_errors, make_folders, write_all
from dispatcher.model import Want

LONG_LOG = 8 << 20  # Of a longer one, only the two ends come home.
END = 1 << 20
_GAP = b"\n[dispatcher: the middle of this log is left out; `dispatcher fetch` brings the whole from the leftovers]\n"
SHORTENED = 2 * END + len(_GAP)


class LogBox:
    def __init__(self, place_of: Callable[[Want, str], str] | None = None) -> None:
        """`place_of` gives the path for a want's log. Without it, logs are let pass."""
        self._place_of = place_of

    def take(self, want: Want, name: str, source: IO[bytes], size: int, mtime_ns: int) -> None:
        if not (size and self._place_of):
            return
        content = source.read(size if size <= LONG_LOG else END)
        if size > LONG_LOG:
            tail = b""
            while block := source.read(END):
                tail = (tail + block)[-END:]
            content += _GAP + tail
        save(self._place_of(want, name), content, mtime_ns)


def shortened(ends: bytes) -> bytes:
    return ends[:END] + _GAP + ends[END:]


def save(path: str, content: bytes, mtime_ns: int) -> None:
    """One that a kill has cut short lacks its time, and so comes again before the run is cleaned."""
    with disk_errors(path):
        with contextlib.suppress(FileNotFoundError):
            known = shared_disk.status(path)
            if known.st_mtime_ns >= mtime_ns and known.st_size >= len(content):
                return  # Tasks that share a log each bring it as it was at their end.
        _make_room(os.path.dirname(path))
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        try:
            write_all(descriptor, content)
        finally:
            os.close(descriptor)
        os.utime(path, ns=(time.time_ns(), mtime_ns))


def _make_room(folder: str) -> None:
    try:
        os.mkdir(folder, 0o700)
    except FileExistsError:
        pass
    except FileNotFoundError:
        make_folders(Path(folder), 0o700)
