"""An append-only file of JSON lines, each with a checksum that also covers the lines before it."""

from __future__ import annotations

import io
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from dispatcher.errors import RecordError
from dispatcher.helpers.disk import disk_errors, sync_if_possible, write_all

FORMAT = 3

_CHECKSUM = b'{"crc":"%08x",'
_PREFIX = len(_CHECKSUM % 0)
# The standard library's, as it can write and read file names that are not valid UTF-8.
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=msgspec.structs.asdict).encode


class DamageError(RecordError):
    """A line other than the last is not as it was written."""


class RewrittenError(RecordError):
    """The file is no longer the one that has been read so far: a driver has brought it to the current format."""


def to_lines(entries: Iterable[dict[str, Any]], crc: int = 0) -> tuple[bytes, int]:
    """The entries as lines, and the checksum that the next line continues."""
    lines = io.BytesIO()
    for entry in entries:
        body = _encode(entry).removeprefix("{").encode() + b"\n"
        crc = zlib.crc32(body, crc)
        lines.writelines([_CHECKSUM % crc, body])
    return lines.getvalue(), crc


def last_line(path: Path) -> dict[str, Any]:
    """A hint only, as its checksum is not checked. Empty if it is long or torn."""
    with open(path, "rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - 512))
        try:
            return dict(json.loads(file.read().splitlines()[-1]))
        except (IndexError, ValueError, TypeError):
            return {}


class Position(NamedTuple):
    """How far a journal has been read."""

    size: int
    crc: int
    lines: int
    beginning: bytes


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.format = FORMAT
        self.size = 0  # Of the whole, checked lines.
        self._crc = 0
        self._lines = 0
        self._beginning = b""
        self._descriptor: int | None = None

    @property
    def position(self) -> Position:
        return Position(self.size, self._crc, self._lines, self._beginning)

    def skip_to(self, position: Position) -> None:
        self.size, self._crc, self._lines, self._beginning = position

    def read(self) -> Iterator[dict[str, Any]]:
        """The entries that have not been read yet."""
        with disk_errors(self.path), open(self.path, "rb") as file:
            if file.read(len(self._beginning)) != self._beginning:
                raise RewrittenError(f"{self.path} has been written anew")
            file.seek(self.size)
            yield from self.parse(file)

    def parse(self, lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
        """Check and decode lines. A torn last line is dropped."""
        remaining = iter(lines)
        for line in remaining:
            if not self._lines:
                self._refuse_newer_format(line)
            crc = zlib.crc32(line[_PREFIX:], self._crc)
            if line[:_PREFIX] != _CHECKSUM % crc:
                if line.endswith(b"\n") and next(remaining, None) is not None:
                    raise DamageError(f"{self.path} is damaged at line {self._lines + 1}")
                return
            entry = json.loads(line)
            del entry["crc"]
            if not self._lines:
                self.format, self._beginning = entry["format"], line[:_PREFIX]
            self._crc, self._lines, self.size = crc, self._lines + 1, self.size + len(line)
            yield entry

    def _refuse_newer_format(self, first_line: bytes) -> None:
        """Before the checksum is looked at: a newer format may have another kind."""
        version = re.search(rb'"format":\s*(\d+)', first_line[:200])
        if version and int(version[1]) > FORMAT:
            raise RecordError(
                f"{self.path} has format {int(version[1])}, and this release reads up to {FORMAT}: "
                "upgrade resumable-dispatcher to go on with that run"
            )

    def append(self, entries: Iterable[dict[str, Any]], durable: bool) -> None:
        data, crc = to_lines(entries, self._crc)
        with disk_errors(self.path):
            if self._descriptor is None:
                self._descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
                os.ftruncate(self._descriptor, self.size)
            try:
                write_all(self._descriptor, data)
                if durable:
                    os.fsync(self._descriptor)
            except BaseException:
                self.close()  # The next append cuts off whatever part was written.
                raise
            if not self.size:
                sync_if_possible(self.path.parent)
        self._beginning = self._beginning or data[:_PREFIX]
        self._crc, self._lines, self.size = crc, self._lines + data.count(b"\n"), self.size + len(data)

    def close(self) -> None:
        if self._descriptor is not None:
            descriptor, self._descriptor = self._descriptor, None
            os.close(descriptor)
