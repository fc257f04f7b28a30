"""The cache in an object store, which copies objects without handing them out.

An object cannot be renewed or hashed where it is. So each entry has a note, an empty object whose key says when the
entry was last used and which version of it is the right one. Only objects with a note are ever removed.
"""

from __future__ import annotations

import io
import re
import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from dispatcher.contexts.objects import ObjectStore
from dispatcher.contexts.shelf import CACHE_FOLDER, Cache, CacheEntry, Output
from dispatcher.model import Run

_NOTES = f"{CACHE_FOLDER}/.used/"
_NOTE = re.compile(re.escape(_NOTES) + r"([0-9a-f]{32})\.(\d+)\.([\w-]*)")


class _Note(NamedTuple):
    milliseconds: int
    version: str  # Empty while the entry is being written.
    key: str


class _Listing(NamedTuple):
    sizes: dict[str, int]
    notes: dict[str, list[_Note]]  # By digest, the newest first.


class StoreCache(Cache):
    def __init__(self, store: ObjectStore) -> None:
        self._store = store

    def entries(self) -> list[CacheEntry]:
        sizes, notes = self._list()
        newest_first = sorted(notes, key=lambda digest: notes[digest][0], reverse=True)
        return [CacheEntry(digest, sizes.get(_key(digest), 0)) for digest in newest_first]

    def lend(self, run: Run, digests: Collection[str]) -> set[str]:
        notes = self._list().notes

        def lend_one(digest: str) -> bool:
            for version in dict.fromkeys(note.version for note in notes[digest] if note.version):
                if self._store.copy_object(_key(digest), f"{run.id}/inputs/{digest}", version):
                    self._note(digest, version, notes[digest])
                    return True
            return False

        known = [digest for digest in digests if digest in notes]
        return {digest for digest, is_lent in zip(known, self._store._each(lend_one, known), strict=True) if is_lent}

    def keep(self, run: Run, digests: Collection[str]) -> set[str]:
        self._take_in({digest: f"{run.id}/inputs/{digest}" for digest in digests})
        return set()  # They were hashed as they were sent.

    def keep_outputs(self, run: Run, outputs: Sequence[Output]) -> None:
        """Takes what the jobs have offered for these tasks, as `outputs/<tag>.<digest>`."""
        tags, offers = {output.want.tag for output in outputs}, []
        for name in self._store.names(run, "outputs"):
            tag, _, digest = name.rpartition(".")
            if tag in tags:
                offers.append((digest, f"{run.id}/outputs/{name}"))
        if offers:
            self._take_in(dict(offers))
            self._store.delete_objects([key for _, key in offers])

    def remove(self, digests: Collection[str]) -> None:
        notes = self._list().notes
        ours = [digest for digest in digests if digest in notes]
        # The notes go last, so that a kill leaves no object that nothing accounts for.
        self._store.delete_objects([_key(digest) for digest in ours])
        self._store.delete_objects([note.key for digest in ours for note in notes[digest]])
        self._drop_old_versions(ours)

    def _take_in(self, sources: dict[str, str]) -> None:
        notes = self._list().notes

        def take(digest: str) -> None:
            earlier = notes.get(digest) or [self._note(digest, "", [])]  # For the same reason, this comes first.
            if version := self._store.copy_object(sources[digest], _key(digest)):
                self._note(digest, version, earlier)

        self._store._each(take, sources)
        self._drop_old_versions(sources)

    def _drop_old_versions(self, digests: Collection[str]) -> None:
        """Else `cache_size` would bound nothing in a bucket with versioning. The folder may hold others' objects."""
        if digests:
            self._store._each(self._store._drop_old_versions, [*map(_key, digests), _NOTES])

    def _note(self, digest: str, version: str, replaced: list[_Note]) -> _Note:
        now = time.time_ns() // 10**6
        note = _Note(now, version, f"{_NOTES}{digest}.{now}.{version}")
        self._store.put_object(note.key, io.BytesIO(b""))
        self._store.delete_objects([each.key for each in replaced if each.key != note.key])
        return note

    def _list(self) -> _Listing:
        sizes, notes = dict(self._store.list_objects(f"{CACHE_FOLDER}/")), defaultdict(list)
        for key in sizes:
            if found := _NOTE.fullmatch(key):
                notes[found[1]].append(_Note(int(found[2]), found[3], key))
        return _Listing(sizes, {digest: sorted(each, reverse=True) for digest, each in notes.items()})


def _key(digest: str) -> str:
    return f"{CACHE_FOLDER}/{digest}"
