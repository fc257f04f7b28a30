"""Files beside a record that only save time. One that is absent, damaged or another build's counts for nothing."""

from __future__ import annotations

import contextlib
import functools
import os
import struct
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

import msgspec

from dispatcher._version import __version__
from dispatcher.helpers.disk import create_anew

T = TypeVar("T")

_FRAME = struct.Struct("<II")  # A value's length, and a checksum of all up to there. A length of 0 ends the file.


def write(record: Path, suffix: str, kind: type[T], values: Iterable[T]) -> None:
    """Nothing is written on a full disk, or if a value has a name that is not valid UTF-8 or a number of NumPy's."""
    draft, crc = record.with_suffix(f"{suffix}-part"), _shape_of(kind)  # type: ignore[arg-type]
    try:
        with open(create_anew(str(draft), 0o600), "wb") as file:
            for data in map(msgspec.msgpack.encode, values):
                crc = zlib.crc32(data, crc)
                file.writelines([_FRAME.pack(len(data), crc), data])
            file.write(_FRAME.pack(0, crc))
        draft.replace(record.with_suffix(suffix))
    except (OSError, UnicodeError, OverflowError, TypeError, struct.error):
        with contextlib.suppress(OSError):
            draft.unlink()


def read(record: Path, suffix: str, kind: type[T]) -> list[T]:
    """All of the values, or none."""
    values: list[T] = []
    with (
        contextlib.suppress(OSError, struct.error, msgspec.DecodeError),
        open(record.with_suffix(suffix), "rb") as file,
    ):
        crc, size = _shape_of(kind), os.fstat(file.fileno()).st_size  # type: ignore[arg-type]
        while True:
            length, expected = _FRAME.unpack(file.read(_FRAME.size))
            data = file.read(min(length, size))
            if (crc := zlib.crc32(data, crc)) != expected or len(data) != length:
                break
            if not data:
                return values
            values.append(msgspec.msgpack.decode(data, type=kind))
    return []


@functools.cache
def _shape_of(kind: type) -> int:
    """Two builds may have one version number and different fields."""
    return zlib.crc32(__version__.encode() + msgspec.json.encode(msgspec.json.schema(kind)))
