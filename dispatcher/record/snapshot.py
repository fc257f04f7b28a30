"""The state that a journal's first lines come to, kept beside it so that only the rest need be replayed.

It can be thrown away. It counts only while the journal still begins with the very bytes that it was made from.
"""

from __future__ import annotations

import contextlib
import copy
import zlib
from pathlib import Path

import msgspec

from dispatcher.record import sidecar
from dispatcher.record.journal import Journal, Position
from dispatcher.record.rows import TaskState
from dispatcher.record.state import State

SUFFIX = ".snapshot"
SHORTEST_GAIN = 256 << 10  # In bytes of the journal. Fewer are replayed in no time.
BYTES_PER_TASK_WALKED = 2  # A session's few lines take as long to replay as this many bytes for each listed task.
_ROWS_AT_ONCE = 5000  # In one piece, those of 100,000 tasks would add 40 MB to the driver's peak.


class _Piece(msgspec.Struct):
    position: Position
    crc: int  # Of the journal's bytes up to there.
    versions: list[TaskState]
    rest: State | None = None  # In the last piece.


def is_worth_saving(size: int, size_at_last: int) -> bool:
    return size - size_at_last > max(SHORTEST_GAIN, size // 20)


def save(journal: Journal, state: State) -> None:
    with contextlib.suppress(OSError):
        crc, starts = _crc_of(journal.path, journal.size), range(0, len(state.versions), _ROWS_AT_ONCE)
        rest = copy.copy(state)
        rest.versions = []
        rows = (_Piece(journal.position, crc, state.versions[start : start + _ROWS_AT_ONCE]) for start in starts)
        sidecar.write(journal.path, SUFFIX, _Piece, [*rows, _Piece(journal.position, crc, [], rest)])


def load(journal: Journal) -> State | None:
    """For a journal that has not been read yet. It is then read from where the snapshot ends."""
    pieces = sidecar.read(journal.path, SUFFIX, _Piece)
    with contextlib.suppress(OSError):
        if pieces and (state := pieces[-1].rest) and _crc_of(journal.path, pieces[-1].position.size) == pieces[-1].crc:
            state.versions = [task for piece in pieces for task in piece.versions]
            state.build_indexes()
            journal.skip_to(pieces[-1].position)
            return state
    return None


def _crc_of(path: Path, size: int) -> int:
    crc = 0
    with open(path, "rb") as file:
        while block := file.read(min(1 << 20, size - file.tell())):
            crc = zlib.crc32(block, crc)
    return crc
