"""Files beside a record that only save time. One that is absent, damaged or another release's counts for nothing."""

from __future__ import annotations

import contextlib
import os
import struct
import zlib
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import TypeVar

import msgspec

from dispatcher._version import __version__
from dispatcher.helpers.disk import create_anew

T = TypeVar("T")

_FRAME = struct.Struct("<QI")  # A section's length, and a checksum that also covers those before it.
_FIRST_CRC = zlib.crc32(__version__.encode())


class UselessError(Exception):
    pass


def write(record: Path, suffix: str, sections: Iterable[object]) -> None:
    """Nothing is written on a full disk, or if a section has a name that is not valid UTF-8 or a number of NumPy's."""
    draft, crc = record.with_suffix(f"{suffix}-part"), _FIRST_CRC
    try:
        with open(create_anew(str(draft), 0o600), "wb") as file:
            for data in map(msgspec.msgpack.encode, sections):
                crc = zlib.crc32(data, crc)
                file.writelines([_FRAME.pack(len(data), crc), data])
        draft.replace(record.with_suffix(suffix))
    except (OSError, UnicodeError, OverflowError, TypeError):
        with contextlib.suppress(OSError):
            draft.unlink()


def sections(record: Path, suffix: str) -> Generator[bytes, None, None]:
    """Raises UselessError at one that is not as it was written, and when asked for one past the last."""
    crc = _FIRST_CRC
    with contextlib.suppress(OSError, struct.error), open(os.path.splitext(record)[0] + suffix, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        while True:
            length, expected = _FRAME.unpack(file.read(_FRAME.size))
            data = file.read(min(length, size))
            if (crc := zlib.crc32(data, crc)) != expected or len(data) != length:
                break
            yield data
    raise UselessError


def read_first(record: Path, suffix: str, kind: type[T]) -> T | None:
    try:
        return msgspec.msgpack.decode(next(sections(record, suffix)), type=kind)
    except (UselessError, msgspec.DecodeError):
        return None
