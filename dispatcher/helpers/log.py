"""Messages to the user: through `logging` where the caller set it up, else to standard error."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextvars import ContextVar

logger = logging.getLogger("dispatcher")

_muted = ContextVar("muted", default=0)
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out control characters, so that a task's name or log cannot steer a terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size(number: float) -> str:
    """So many bytes, for people to read."""
    for unit, each in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if number >= each:
            return f"{number / each:.1f} {unit}"
    return f"{number:.0f} B"


def some(names: list[str], most: int = 5) -> str:
    """The first few names, and how many more there are."""
    rest = len(names) - most
    return ", ".join(names[:most]) + (f" and {rest:,} more" if rest > 0 else "")


def info(message: str) -> None:
    _say(logging.INFO, "", message)


def runs_again(number: int, reason: str) -> None:
    """Finished work is never repeated without a word. So call it before the repeat is recorded."""
    warn(f"{count(number, 'finished task')} {'runs' if number == 1 else 'run'} again: {reason}")


def warn(message: str) -> None:
    _say(logging.WARNING, "warning: ", message)


@contextlib.contextmanager
def muted(level: int = logging.WARNING) -> Iterator[None]:
    """Drop messages up to a level: for a run inside a command that has its own way of reporting."""
    token = _muted.set(level)
    try:
        yield
    finally:
        _muted.reset(token)


def files_in_use() -> set[tuple[int, int]]:
    """The device and inode of each file that messages may go to, such as `nohup.out`."""
    found = set()
    for stream in (sys.stdout, sys.stderr, *(getattr(handler, "stream", None) for handler in logger.handlers)):
        with contextlib.suppress(AttributeError, OSError, ValueError):  # It may be closed, or no file at all.
            if stream is not None:
                status = os.fstat(stream.fileno())
                found.add((status.st_dev, status.st_ino))
    return found


def _say(level: int, prefix: str, message: str) -> None:
    if level <= _muted.get():
        return
    if logger.hasHandlers() or not logger.propagate:
        logger.log(level, "%s", printable(message))
    elif level >= logger.level and sys.stderr is not None:
        with contextlib.suppress(OSError, ValueError):  # A closed terminal must not end a run.
            print(f"dispatcher: {prefix}{printable(message)}", file=sys.stderr, flush=True)
