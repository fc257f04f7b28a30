"""Matching thousands of patterns with thousands of names.

A pattern meets only the names that begin as it does. Where many begin alike, as `*_1.out` and `*_2.out` do, it
meets only those that also end as it does.
"""

from __future__ import annotations

import bisect
import fnmatch
import glob
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

from dispatcher import paths

T = TypeVar("T")

_LARGE_FOLDER = 64
_FEW = 8  # Up to this many patterns or names are simply all tried.


class Listing:
    def __init__(self, names: Iterable[str]) -> None:
        self._names = sorted(names)
        self._long_searches: dict[str, int] = {}  # How many there have been, by head.
        self._by_ending: dict[str, _ByEnding] = {}  # By head.

    def __len__(self) -> int:
        return len(self._names)

    def beginning_with(self, head: str) -> Iterator[str]:
        position = bisect.bisect_left(self._names, head)
        while position < len(self._names) and self._names[position].startswith(head):
            yield self._names[position]
            position += 1

    def candidates(self, pattern: str, folder: str = ".") -> list[str]:
        """In order, all the names that a pattern in a folder matches, and perhaps others that begin as it does."""
        head = paths.join(folder, paths.head_of(pattern))
        if head in self._by_ending and (tail := paths.tail_of(pattern)):
            return self._by_ending[head].ending_with(tail)
        names = list(self.beginning_with(head))
        if len(names) > _FEW:
            self._long_searches[head] = self._long_searches.get(head, 0) + 1
            if self._long_searches[head] == _FEW:
                self._by_ending[head] = _ByEnding(names)
        return names

    def select(self, pattern: str, folder: str = ".") -> list[str]:
        """As `paths.select`, among the names in a folder and relative to it."""
        start = len(paths.join(folder, ""))
        return paths.select(pattern, filter(None, (name[start:] for name in self.candidates(pattern, folder))))


class _ByEnding:
    """Names, by how they or the folders above them end."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names: dict[str, list[str]] = defaultdict(list)
        for name in names:
            for ending in _endings(name):
                self._names[ending].append(name)
        self._endings = Listing(self._names)

    def ending_with(self, tail: str) -> list[str]:
        return sorted({name for ending in self._endings.beginning_with(tail[::-1]) for name in self._names[ending]})


def _endings(name: str) -> Iterator[str]:
    """A name and the folders above it, each spelt backwards, so that its end can be looked up as a beginning."""
    backwards = name[::-1]
    while backwards:
        yield backwards
        backwards = backwards.partition("/")[2]


class ByHead(Generic[T]):
    """Values, each under the text that a name must begin with."""

    def __init__(self) -> None:
        self._values: dict[str, list[T]] = defaultdict(list)
        self._lengths: set[int] = set()

    def add(self, head: str, value: T) -> None:
        self._values[head].append(value)
        self._lengths.add(len(head))

    def for_name(self, name: str) -> Iterator[T]:
        for _, values in self.groups_for(name):
            yield from values

    def groups_for(self, name: str) -> Iterator[tuple[str, list[T]]]:
        for length in sorted(self._lengths):
            if length <= len(name) and (values := self._values.get(name[:length])):
                yield name[:length], values


class Patterns:
    """Patterns, each with the folder that it is relative to."""

    def __init__(self, pairs: Iterable[tuple[str, str]]) -> None:
        self._pairs = ByHead[tuple[str, str]]()
        self._by_tail: dict[str, ByHead[int]] = {}  # For a head that many share: their places among its pairs.
        for folder, pattern in dict.fromkeys(pairs):
            self._pairs.add(paths.join(folder, paths.head_of(pattern)), (folder, pattern))

    def covering(self, path: str) -> Iterator[tuple[str, str]]:
        for head, pairs in self._pairs.groups_for(path):
            for folder, pattern in pairs if len(pairs) <= _FEW else self._ending_as(path, head, pairs):
                if paths.select(pattern, [path.removeprefix(paths.join(folder, ""))]):
                    yield folder, pattern

    def covers(self, path: str) -> bool:
        return any(self.covering(path))

    def _ending_as(self, path: str, head: str, pairs: list[tuple[str, str]]) -> list[tuple[str, str]]:
        if head not in self._by_tail:
            by_tail = ByHead[int]()
            for place, (_, pattern) in enumerate(pairs):
                by_tail.add(paths.tail_of(pattern)[::-1], place)
            self._by_tail[head] = by_tail
        places = {place for ending in _endings(path) for place in self._by_tail[head].for_name(ending)}
        return [pairs[place] for place in sorted(places)]


class Globber:
    """For `paths.expand`. It remembers large folders, so it must not outlive the look that it was made for."""

    def __init__(self) -> None:
        self._listings: dict[str, Listing] = {}
        self._large: set[str] = set()
        self._on_trial = ""  # The newest of those. Any other is remembered only if it is asked for again.

    def __call__(self, base: str, pattern: str) -> Iterator[str]:
        folder = paths.fixed_part(pattern)
        first, _, rest = pattern.removeprefix(paths.join(folder, "")).partition("/")
        if not paths.head_of(first) and not paths.tail_of(first):
            yield from paths.glob_in(base, pattern)
            return
        for name in self._listing(f"{base}/{folder}").candidates(first):
            if fnmatch.fnmatchcase(name, first) and (first.startswith(".") or not name.startswith(".")):
                path = paths.join(folder, name)
                yield from paths.glob_in(base, f"{glob.escape(path)}/{rest}") if rest else [path]

    def _listing(self, folder: str) -> Listing:
        if folder in self._listings:
            return self._listings[folder]
        try:
            listing = Listing(os.listdir(folder))
        except OSError:  # As in `glob`.
            return Listing(())
        if len(listing) >= _LARGE_FOLDER:
            if folder not in self._large:  # Most belong to one task each, and to keep them all would fill the memory.
                self._listings.pop(self._on_trial, None)
                self._large.add(folder)
                self._on_trial = folder
            self._listings[folder] = listing
        return listing
