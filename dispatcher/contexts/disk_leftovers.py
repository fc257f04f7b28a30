"""The leftovers of a context whose far side has a shell. The work is done there, by leftovers.sh."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from dispatcher.contexts.leftovers import Held, Leftovers, Lot
from dispatcher.contexts.logbox import END
from dispatcher.contexts.transfer import Inbox
from dispatcher.model import Run, Want
from dispatcher.script import library
from dispatcher.script.words import quote

_DESCRIPTION = re.compile(rb"(\d+) (-?\d+)\.?(\d{0,9})\d* ([^\0]+)\0")


class Survey:
    """Kept as it came, as there may be millions of files."""

    def __init__(self, reply: bytes) -> None:
        self._reply = reply

    def __iter__(self) -> Iterator[Held]:
        for found in _DESCRIPTION.finditer(self._reply):
            size, seconds, fraction, name = found.groups()
            yield Held(os.fsdecode(name), int(size), int(seconds) * 10**9 + int(fraction.ljust(9, b"0")))


class DiskLeftovers(Leftovers):
    def __init__(
        self,
        work: Callable[[str, Iterable[str]], bytes],
        run_path: Callable[[Run], str],
        get: Callable[[Run, Sequence[Want], Inbox], list[list[str]]],
        host: str = "",
    ) -> None:
        self._work, self._run_path, self._get, self._host = work, run_path, get, host

    def survey(self, run: Run, folders: Iterable[str] = ()) -> Iterable[Held]:
        """Or all that is below some `folders` of the run's."""
        return Survey(self._call("survey", [self._run_path(run)], folders))

    def ends(self, run: Run, name: str) -> bytes:
        """The beginning and the end of a long log."""
        return self._call("ends", [f"{self._run_path(run)}/{name}", str(END)])

    def keep(self, run: Run, lot: str, copies: Iterable[str]) -> None:
        self._call("keep_lot", [self._run_path(run), f"{self._root(run)}/{lot}"], copies)

    def get(self, place: Run, want: Want, inbox: Inbox) -> list[str]:
        return self._get(place, [want], inbox)[0]

    def lots(self, run: Run) -> list[Lot]:
        lines = (line.partition(" ") for line in os.fsdecode(self._call("list_lots", [self._root(run)])).splitlines())
        return [lot._replace(time=int(time)) for time, _, name in lines if (lot := Lot.named(name))]

    def remove(self, run: Run, lots: Sequence[str]) -> None:
        self._call("remove_lots", [self._root(run), *lots])

    def location(self, run: Run, lot: str) -> str:
        return f"{self._host}{self._root(run)}/{lot}"

    def folder(self, run: Run) -> str:
        return self._call("home_of_lots", [self._root(run)]).decode().strip()

    def _root(self, run: Run) -> str:
        return posixpath.dirname(self._run_path(run))

    def _call(self, function: str, words: Iterable[str], names: Iterable[str] = ()) -> bytes:
        return self._work(f"{library.load('leftovers.sh')}\n{function} {' '.join(map(quote, words))}", names)
