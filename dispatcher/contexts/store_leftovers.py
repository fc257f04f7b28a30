"""The leftovers in an object store. Jobs store them as `leftovers/<tag>.<files>.<bytes>.tar`, by made.sh."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence

from dispatcher.contexts import archive
from dispatcher.contexts.leftovers import FOLDER, Held, Leftovers, Lot
from dispatcher.contexts.objects import ObjectStore
from dispatcher.contexts.transfer import Inbox
from dispatcher.helpers import paths
from dispatcher.helpers.lookup import Patterns
from dispatcher.model import Run, Want


class StoreLeftovers(Leftovers):
    def __init__(self, store: ObjectStore) -> None:
        self._store = store

    def survey(self, run: Run) -> list[Held]:
        found = (f"{FOLDER}/{name}".rsplit(".", 3) for name in self._store.names(run, FOLDER) if name.endswith(".tar"))
        return [Held(f"{key}.{files}.{size}.tar", int(size), files=int(files)) for key, files, size, _ in found]

    def keep(self, run: Run, lot: str, copies: Iterable[str]) -> None:
        store = self._store

        def copy(held: Held) -> None:
            source, target = f"{run.id}/{held.name}", f"{lot}/{held.name}"
            if store.copies_objects:
                store.copy_object(source, target)
            elif (blocks := store.get_object(source)) is not None:
                store.put_object(target, archive.reader(blocks))

        store._each(copy, self.survey(run))

    def get(self, place: Run, want: Want, inbox: Inbox) -> list[str]:
        """What its job stored at the end comes last, as it may be newer."""
        wanted, taken = Patterns((want.folder, pattern) for pattern in want.patterns), []
        for prefix in (f"{want.tag}.", f"{want.tree}.job-"):
            for key, _ in sorted(self._store.list_objects(f"{place.id}/{FOLDER}/{prefix}")):
                with contextlib.closing(archive.reader(self._store.get_object(key) or ())) as stream:
                    taken += archive.unpack(stream, inbox, lambda path: path if wanted.covers(path) else None)
        return [path.removeprefix(paths.join(want.folder, "")) for path in dict.fromkeys(taken)]

    def lots(self, run: Run) -> list[Lot]:
        names = {"/".join(key.split("/")[:2]) for key, _ in self._store.list_objects(f"{FOLDER}/")}
        return [lot for name in sorted(names) if (lot := Lot.named(name))]

    def remove(self, run: Run, lots: Sequence[str]) -> None:
        for lot in lots:
            self._store.remove(Run(lot, run.work_dir))

    def location(self, run: Run, lot: str) -> str:
        return f"{self._store.address.rstrip('/')}/{lot}"
