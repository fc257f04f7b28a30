"""Files beside a record that only save time. One that is absent, damaged or another build's counts for nothing."""

from __future__ import annotations

import contextlib
import functools
import zlib
from pathlib import Path
from typing import TypeVar

import msgspec

from dispatcher._version import __version__
from dispatcher.helpers.disk import create_anew

T = TypeVar("T")


def write(record: Path, suffix: str, value: object) -> None:
    """Nothing is written on a full disk, or if the value has a name that is not valid UTF-8 or a number of NumPy's."""
    draft = record.with_suffix(f"{suffix}-part")
    try:
        data = msgspec.msgpack.encode(value)
        with open(create_anew(str(draft), 0o600), "wb") as file:
            file.writelines([_checksum(data, type(value)), data])
        draft.replace(record.with_suffix(suffix))
    except (OSError, UnicodeError, OverflowError, TypeError):
        with contextlib.suppress(OSError):
            draft.unlink()


def read(record: Path, suffix: str, kind: type[T]) -> T | None:
    with contextlib.suppress(OSError, msgspec.DecodeError):
        content = memoryview(record.with_suffix(suffix).read_bytes())
        if content[:4] == _checksum(content[4:], kind):
            return msgspec.msgpack.decode(content[4:], type=kind)
    return None


def _checksum(data: bytes | memoryview, kind: type) -> bytes:
    return zlib.crc32(data, _shape_of(kind)).to_bytes(4, "little")


@functools.cache
def _shape_of(kind: type) -> int:
    """Two builds may have one version number and different fields."""
    return zlib.crc32(__version__.encode() + msgspec.json.encode(msgspec.json.schema(kind)))
