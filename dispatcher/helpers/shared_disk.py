"""Looking at files that another host may have written. script/shared_disk.sh does the same in bash.

What is assumed of such a disk is in docs/shared-disks.md. In short, a client answers `stat` from memory for up to a
minute, also where the answer is "absent", but asks the server about whatever is opened. So a look opens the folders on
the way to a file, which makes the client forget the names in those that have changed, and then the file itself.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import stat
import sys
import time
from collections.abc import Iterator
from pathlib import Path

_LONGEST_LOOK = 1.0


class _Look:
    """A folder is opened once in each."""

    def __init__(self) -> None:
        self.ends = time.monotonic() + _LONGEST_LOOK
        self.folders: set[str] = set()


_look = _Look()


def look_anew() -> None:
    """From here on, see all that other hosts have closed by now. Otherwise a look may be a second behind."""
    global _look
    _look = _Look()


def reach(path: str | Path) -> None:
    """Call this before opening a file, or a folder."""
    if time.monotonic() > _look.ends:
        look_anew()
    opened = _look.folders
    for folder in reversed(list(itertools.takewhile(lambda each: each not in opened, _above(os.fspath(path))))):
        with contextlib.suppress(OSError):
            os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
        opened.add(folder)


def status(path: str | Path, follow_links: bool = True) -> os.stat_result:
    """As `os.stat`. For a file on one of this host's own disks it is no more than that."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        found = os.stat(path, follow_symlinks=follow_links)
        if sys.platform == "linux" and os.major(found.st_dev):  # A mount of NFS has no such number.
            return found
    reach(path)
    found = os.stat(path, follow_symlinks=follow_links)
    if not stat.S_ISREG(found.st_mode):
        return found
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except PermissionError:
        return found
    try:
        return os.fstat(descriptor)
    finally:
        os.close(descriptor)


def status_of(path: str | Path, follow_links: bool = True) -> os.stat_result | None:
    """None if it cannot be had."""
    try:
        return status(path, follow_links)
    except (OSError, ValueError):
        return None


def is_there(path: str | Path) -> bool:
    """A link that leads nowhere is there too."""
    return status_of(path, follow_links=False) is not None


def is_file(path: str | Path) -> bool:
    return (found := status_of(path)) is not None and stat.S_ISREG(found.st_mode)


def is_folder(path: str | Path) -> bool:
    return (found := status_of(path)) is not None and stat.S_ISDIR(found.st_mode)


def is_link(path: str | Path) -> bool:
    return (found := status_of(path, follow_links=False)) is not None and stat.S_ISLNK(found.st_mode)


def on_the_way_to(path: str) -> Iterator[os.stat_result]:
    """Of the file, and of each folder and link that leads to it."""
    ways = [path, *_above(path)] if status_of(path) else []  # Then no link leads in a circle.
    for way in ways:
        if found := status_of(way, follow_links=False):
            yield found
            if stat.S_ISLNK(found.st_mode):
                with contextlib.suppress(OSError):
                    behind = os.path.join(os.path.dirname(way), os.readlink(way)).rstrip("/")
                    ways += [each for each in (behind, *_above(behind)) if each not in ways]


def _above(path: str) -> Iterator[str]:
    while (folder := os.path.dirname(path)) != path:
        yield folder or "."
        path = folder
