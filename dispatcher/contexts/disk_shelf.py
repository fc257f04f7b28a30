"""The shelf and the cache of a context whose far side has a shell. The work is done there, by cache.sh."""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import Collection, Iterable, Sequence

from dispatcher.contexts.base import ShellContext
from dispatcher.contexts.shelf import CACHE_FOLDER, Cache, CacheEntry, Output, Shelf
from dispatcher.model import Run
from dispatcher.script import layout, library
from dispatcher.script.words import quote

# A line of `ls -ln` for a plain file.
_LISTED = re.compile(r"^-\S+ +\d+ +\d+ +\d+ +(\d+) .* ([0-9a-f]{32})$", re.M)


class DiskShelf(Shelf):
    can_hash = True

    def __init__(self, context: ShellContext) -> None:
        self._context = context

    @abstractmethod
    def root(self) -> str:
        """The absolute `remote_root`."""

    def path(self, run: Run) -> str:
        return f"{self._context.run_path(run)}/{layout.BLOBS}"

    def digests(self, run: Run) -> set[str]:
        return set(self._context.names(run, layout.BLOBS))

    def intact(self, run: Run, digests: Collection[str]) -> set[str]:
        return set(self.call("intact", [self.path(run), *digests]).split())

    def call(self, function: str, words: Iterable[str]) -> str:
        cache = f"cache={quote(f'{self.root()}/{CACHE_FOLDER}')}"
        command = " ".join([function, *map(quote, words)])
        return self._context._work("\n".join([library.load("cache.sh"), cache, command])).decode(errors="replace")


class DiskCache(Cache):
    def __init__(self, context: ShellContext, shelf: DiskShelf) -> None:
        self._context, self._shelf = context, shelf

    def entries(self) -> list[CacheEntry]:
        return [CacheEntry(digest, int(size)) for size, digest in _LISTED.findall(self._shelf.call("list", []))]

    def lend(self, run: Run, digests: Collection[str]) -> set[str]:
        return set(self._shelf.call("lend", [self._shelf.path(run), *digests]).split())

    def keep(self, run: Run, digests: Collection[str]) -> set[str]:
        return set(self._shelf.call("keep", [self._shelf.path(run), *digests]).split())

    def keep_outputs(self, run: Run, outputs: Sequence[Output]) -> None:
        files = (f"{self._context.tree_path(run, want.tree)}/{want.folder}/{name}" for want, name in outputs)
        self._shelf.call("keep_outputs", [self._shelf.path(run), *files])

    def remove(self, digests: Collection[str]) -> None:
        self._shelf.call("remove", digests)
