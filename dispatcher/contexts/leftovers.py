"""Leftovers: the files of a run that have no copy at home when it is cleaned. Those of one run are a lot.

`engine.files.cleaning` decides which they are, and when a lot goes.
"""

from __future__ import annotations

import calendar
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from dispatcher.contexts.transfer import Inbox
from dispatcher.model import Run, Want

FOLDER = "leftovers"
_TIME = "%Y%m%d-%H%M%S"
_LOT = re.compile(rf"{FOLDER}(?:\.\d+)?/(\d{{8}}-\d{{6}})-d[0-9a-f]+-(\d+)B\+*")


class Held(NamedTuple):
    """A file in a run's folder. In an object store, it is an archive of several."""

    name: str
    size: int
    mtime_ns: int = 0
    files: int = 1


class Lot(NamedTuple):
    name: str  # Its path from `remote_root`.
    size: int
    time: float

    @classmethod
    def named(cls, name: str) -> Lot | None:
        """None for whatever else lies in that folder, which may be the user's own."""
        found = _LOT.fullmatch(name)
        return found and cls(name, int(found[2]), calendar.timegm(time.strptime(found[1], _TIME)))


def lot_name(folder: str, run: Run, size: int, now: float) -> str:
    """It has the size, so that one listing tells which lots must go."""
    return f"{folder}/{time.strftime(_TIME, time.gmtime(now))}-{run.id}-{size}B"


class Leftovers(ABC):
    """The `run` of the methods about lots says only which `remote_root` is meant."""

    @abstractmethod
    def survey(self, run: Run) -> Iterable[Held]:
        """All in the run's folder that tasks or jobs may have made. It can be gone through more than once."""

    @abstractmethod
    def keep(self, run: Run, lot: str, copies: Iterable[str]) -> None:
        """Make a lot of all that the survey found but the `copies`. At any moment each file is here, or there."""

    @abstractmethod
    def get(self, place: Run, want: Want, inbox: Inbox) -> list[str]:
        """As `Context.get`, among the leftovers. The id of the place is a run's, or the name of a lot."""

    @abstractmethod
    def lots(self, run: Run) -> list[Lot]: ...

    @abstractmethod
    def remove(self, run: Run, lots: Sequence[str]) -> None:
        """An absent one is no error."""

    @abstractmethod
    def location(self, run: Run, lot: str) -> str:
        """For people."""

    def folder(self, run: Run) -> str:
        """Where new lots go, from `remote_root`."""
        return FOLDER
