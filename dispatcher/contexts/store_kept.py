"""The remote outputs in an object store. A job stores its task's as one archive, by store_fed.sh."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence

from dispatcher.contexts import archive
from dispatcher.contexts.kept import FOLDER, Kept
from dispatcher.contexts.objects import ObjectStore
from dispatcher.contexts.transfer import Inbox
from dispatcher.errors import ConfigError
from dispatcher.helpers import paths
from dispatcher.model import KeptResult, Run, Want


class StoreKept(Kept):
    """An archive's name has its task's tag, so none is ever replaced."""

    def __init__(self, store: ObjectStore) -> None:
        self._store, self.root = store, (store.keep_root or FOLDER).rstrip("/")
        if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)*", self.root, re.A):
            raise ConfigError(f"in an object store, keep_root is a plain name below remote_root, not {self.root!r}")

    def take(self, run: Run, wants: Sequence[Want], earlier: Sequence[KeptResult]) -> list[KeptResult]:
        results = [KeptResult(run.prefix, want.folder, want.tag) for want in wants]
        sizes = self._store._each(lambda result: dict(self._store.list_objects(self._key(result))), results)
        return [
            result._replace(files=tuple((name, size, 0) for size in found.values() for name in want.patterns))
            for result, want, found in zip(results, wants, sizes, strict=True)
        ]

    def gone(self, run: Run, results: Sequence[KeptResult]) -> list[list[str]]:
        places = {result.place for result in results}
        sizes = dict(each for place in places for each in self._store.list_objects(f"{self.root}/{place}/"))
        return [[name for name, size, _ in each.files if sizes.get(self._key(each)) != size] for each in results]

    def lend(self, run: Run, tree: str, results: Sequence[KeptResult]) -> None:
        """Jobs fetch them."""

    def get(self, run: Run, result: KeptResult, patterns: tuple[str, ...], inbox: Inbox) -> list[str]:
        def destination(name: str) -> str | None:
            return paths.join(result.folder, name) if paths.covers(patterns, name) else None

        if (blocks := self._store.get_object(self._key(result))) is None:
            return []
        with contextlib.closing(archive.reader(blocks)) as stream:
            return archive.unpack(stream, inbox, destination)

    def remove(self, run: Run, results: Sequence[KeptResult]) -> None:
        self._store.delete_objects([self._key(result) for result in results])
        for place in {result.place for result in results}:
            self._store._drop_old_versions(f"{self.root}/{place}/")

    def locations(self, run: Run, result: KeptResult) -> list[str]:
        return [f"{self._store.address.rstrip('/')}/{self._key(result)}"]

    def _key(self, result: KeptResult) -> str:
        return f"{self.root}/{result.place}/{result.tag}.tar"
