"""Hashing the user's files, each as seldom as can be."""

from __future__ import annotations

import os
import sys
import time
from pathlib import Path

from dispatcher.helpers.disk import digest_of_file, stamp_of, sync_if_possible
from dispatcher.model import Input

_TICK_NS = 20_000_000  # File times come from a clock that advances in ticks of up to 10 ms.
_COARSE_TICK_NS = 2_000_000_000  # For file systems that keep whole seconds.
_MAY_BE_MAPPED = 1 << 20


class Hasher:
    def __init__(self) -> None:
        self._read: dict[tuple[int, int, int], str] = {}  # So a file linked into 200 folders is read once.

    def describe(self, file: str, name: str, status: os.stat_result) -> Input:
        stamp, tick = stamp_of(status), _TICK_NS if status.st_mtime_ns % 10**9 else _COARSE_TICK_NS
        key = (status.st_dev, status.st_ino, stamp)
        if time.time_ns() - max(status.st_mtime_ns, status.st_ctime_ns) < tick:
            stamp = 0  # It could change again without its times changing.
        if not (digest := self._read.get(key)):
            if status.st_size >= _MAY_BE_MAPPED:
                # Until it is on the disk, a further write through an open memory map would not change its times.
                sync_if_possible(Path(file))
            digest = digest_of_file(file)
            if status.st_size > 4096 and stamp:
                self._read[key] = digest
        return Input(sys.intern(name), digest, status.st_size, stamp, bool(status.st_mode & 0o100), status.st_mtime_ns)


def is_untouched(file: Input, status: os.stat_result) -> bool:
    return file.stamp == stamp_of(status) and file.size == status.st_size
