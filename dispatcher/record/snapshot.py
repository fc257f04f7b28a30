"""The state that a journal's first lines come to, kept beside it so that only the rest need be replayed.

It can be thrown away. It counts only while the journal still begins with the very bytes that it was made from.
"""

from __future__ import annotations

import contextlib
import zlib
from pathlib import Path

import msgspec

from dispatcher.record import sidecar
from dispatcher.record.journal import Journal, Position
from dispatcher.record.state import State

SUFFIX = ".snapshot"
SHORTEST_GAIN = 256 << 10  # In bytes of the journal. Fewer are replayed in no time.
BYTES_PER_TASK_WALKED = 2  # A session's few lines take as long to replay as this many bytes for each listed task.


class _Snapshot(msgspec.Struct):
    position: Position
    crc: int  # Of the journal's bytes up to there.
    state: State


def is_worth_saving(size: int, size_at_last: int) -> bool:
    return size - size_at_last > max(SHORTEST_GAIN, size // 20)


def save(journal: Journal, state: State) -> None:
    with contextlib.suppress(OSError):
        sidecar.write(journal.path, SUFFIX, _Snapshot(journal.position, _crc_of(journal.path, journal.size), state))


def load(journal: Journal) -> State | None:
    """For a journal that has not been read yet. It is then read from where the snapshot ends."""
    found = sidecar.read(journal.path, SUFFIX, _Snapshot)
    with contextlib.suppress(OSError):
        if found and _crc_of(journal.path, found.position.size) == found.crc:
            journal.skip_to(found.position)
            return found.state
    return None


def _crc_of(path: Path, size: int) -> int:
    crc = 0
    with open(path, "rb") as file:
        while block := file.read(min(1 << 20, size - file.tell())):
            crc = zlib.crc32(block, crc)
    return crc
