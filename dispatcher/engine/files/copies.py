"""Telling whether a remote file has a copy here. Files keep their sizes and times on the way, in both directions."""

from __future__ import annotations

from dispatcher.contexts.leftovers import Held
from dispatcher.helpers import shared_disk
from dispatcher.helpers.disk import is_same_time


def is_copied_to(held: Held, path: str) -> bool:
    try:
        status = shared_disk.status(path)
    except OSError:
        return False
    return status.st_size == held.size and is_same_time(status.st_mtime_ns, held.mtime_ns)
