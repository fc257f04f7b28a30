"""Matching thousands of patterns with thousands of names. A pattern meets only the names that begin as it does."""

from __future__ import annotations

import bisect
import fnmatch
import glob
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

from dispatcher.helpers import paths

T = TypeVar("T")

_LARGE_FOLDER = 64


class Listing:
    def __init__(self, names: Iterable[str]) -> None:
        self._names = sorted(names)

    def __len__(self) -> int:
        return len(self._names)

    def beginning_with(self, head: str) -> Iterator[str]:
        position = bisect.bisect_left(self._names, head)
        while position < len(self._names) and self._names[position].startswith(head):
            yield self._names[position]
            position += 1

    def select(self, pattern: str, folder: str = ".") -> list[str]:
        """As `paths.select`, among the names in a folder and relative to it."""
        start, candidates = len(paths.join(folder, "")), self.beginning_with(paths.join(folder, paths.head_of(pattern)))
        return paths.select(pattern, filter(None, (name[start:] for name in candidates)))


class ByHead(Generic[T]):
    """Values, each under the text that a name must begin with."""

    def __init__(self) -> None:
        self._values: dict[str, list[T]] = defaultdict(list)
        self._lengths: set[int] = set()

    def add(self, head: str, value: T) -> None:
        self._values[head].append(value)
        self._lengths.add(len(head))

    def for_name(self, name: str) -> Iterator[T]:
        for length in sorted(self._lengths):
            if length <= len(name):
                yield from self._values.get(name[:length], ())


class Patterns:
    """Patterns, each with the folder that it is relative to."""

    def __init__(self, pairs: Iterable[tuple[str, str]]) -> None:
        self._pairs = ByHead[tuple[str, str]]()
        for folder, pattern in dict.fromkeys(pairs):
            self._pairs.add(paths.join(folder, paths.head_of(pattern)), (folder, pattern))

    def covering(self, path: str) -> Iterator[tuple[str, str]]:
        for folder, pattern in self._pairs.for_name(path):
            if paths.select(pattern, [path.removeprefix(paths.join(folder, ""))]):
                yield folder, pattern

    def covers(self, path: str) -> bool:
        return any(self.covering(path))


class Globber:
    """For `paths.expand`. It remembers large folders, so it must not outlive the look that it was made for."""

    def __init__(self) -> None:
        self._listings: dict[str, Listing] = {}
        self._large: set[str] = set()
        self._on_trial = ""  # The newest of those. Any other is remembered only if it is asked for again.

    def __call__(self, base: str, pattern: str) -> Iterator[str]:
        folder = paths.fixed_part(pattern)
        first, _, rest = pattern.removeprefix(paths.join(folder, "")).partition("/")
        if not paths.head_of(first):
            yield from paths.glob_in(base, pattern)
            return
        for name in self._listing(f"{base}/{folder}").beginning_with(paths.head_of(first)):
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
