"""Telling whether a remote file has a copy here. Files keep their sizes and times on the way, in both directions."""

from __future__ import annotations

import os

from dispatcher.contexts.leftovers import Held

_SECOND = 10**9


def is_copied_to(held: Held, path: str) -> bool:
    try:
        status = os.stat(path)
    except OSError:
        return False
    return status.st_size == held.size and is_same_time(status.st_mtime_ns, held.mtime_ns)


def is_same_time(one: int, other: int) -> bool:
    """Archives keep microseconds. Some disks, and some builds of tar and find, keep only whole seconds."""
    if one % _SECOND and other % _SECOND:
        return abs(one - other) < 2000
    return one // _SECOND == other // _SECOND
