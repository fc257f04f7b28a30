"""Telling a folder that has been moved from a copy, and from one that has been made anew."""

from __future__ import annotations

import ctypes
import os
import struct
import sys
from pathlib import Path

from dispatcher.helpers import shared_disk
from dispatcher.helpers.digests import fingerprint

# From statx(2), which Python does not wrap.
_AT_FDCWD = -100
_STATX_BTIME = 0x800
_STATX_BTIME_OFFSET = 80
_MAX_HANDLE_SIZE = 128  # From name_to_handle_at(2).


def identity_of(folder: Path) -> str:
    """Inode numbers are reused at once, so the time of birth is part of it."""
    return fingerprint([inode_of(folder), _birth(folder)], 12)


def identity_without_birth(inode: int) -> str:
    """What `identity_of` gives on a host that is not shown the time of birth, as an NFS client is not."""
    return fingerprint([inode, None], 12)


def lasting_identity_of(folder: Path) -> str:
    """For when nothing in the folder can confirm it. NFS reuses no handle."""
    return fingerprint([inode_of(folder), _birth(folder) or _linux_handle(folder)], 12)


def inode_of(folder: Path) -> int:
    return shared_disk.status(folder).st_ino


def shows_birth(folder: Path) -> bool:
    return _birth(folder) is not None


def _birth(path: Path) -> float | tuple[int, ...] | None:
    return getattr(shared_disk.status(path), "st_birthtime", None) or _linux_birth(path)


def _linux_handle(path: Path) -> str | None:
    name_to_handle = getattr(ctypes.CDLL(None), "name_to_handle_at", None) if sys.platform == "linux" else None
    buffer = ctypes.create_string_buffer(struct.pack("I", _MAX_HANDLE_SIZE), 8 + _MAX_HANDLE_SIZE)
    mount = ctypes.c_int()
    if name_to_handle is None or name_to_handle(_AT_FDCWD, os.fsencode(path), buffer, ctypes.byref(mount), 0):
        return None
    (size,) = struct.unpack_from("I", buffer)
    return buffer.raw[8 : 8 + size].hex()


def _linux_birth(path: Path) -> tuple[int, ...] | None:
    statx = getattr(ctypes.CDLL(None), "statx", None) if sys.platform == "linux" else None
    buffer = ctypes.create_string_buffer(256)
    if statx is None or statx(_AT_FDCWD, os.fsencode(path), 0, _STATX_BTIME, buffer):
        return None
    (filled_in,) = struct.unpack_from("I", buffer)
    return struct.unpack_from("qI", buffer, _STATX_BTIME_OFFSET) if filled_in & _STATX_BTIME else None
