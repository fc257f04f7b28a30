"""Sending content once: what goes by way of the run's shelf, and what the cache keeps for later runs."""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from dispatcher.config import units
from dispatcher.contexts.shelf import CACHED_FROM, WORTH_A_COPY, Cache, Output, Shelf, Source
from dispatcher.contexts.transfer import Meter, Outbox
from dispatcher.engine.backend import Backend
from dispatcher.engine.session import Session, growing
from dispatcher.engine.target import Target
from dispatcher.errors import FileError, RemoteError, TryLaterError
from dispatcher.helpers import log, paths, shared_disk
from dispatcher.model import Input, Parcel, Run, Want
from dispatcher.record.rows import TaskState


def cache_size_of(machine: Backend) -> int:
    """In bytes; 0 if there is no cache."""
    return units.cache_bytes(machine.cache_size) if machine.context.cache else 0


class Sender:
    def __init__(self, session: Session, target: Target) -> None:
        self._session, self._target, self._context = session, target, target.context
        self._limit = cache_size_of(target.machine)
        self._cache = self._context.cache if self._limit else None
        self._trusted: set[tuple[str, str]] = set()  # Runs and digests: sent or verified in this session.
        self._has_warned = False

    @growing
    def uses(self, tasks: Iterable[TaskState]) -> Counter[str]:
        """In how many places each large content is needed. First asked for in the loop, as it reads the record."""
        listed = [task for task in tasks if task.is_listed]
        own = (file for task in listed for file in task.spec.inputs)
        common = (file for tree in {task.tree for task in listed} for file in self._session.state.trees[tree].common)
        return Counter(file.digest for file in itertools.chain(own, common) if file.size >= WORTH_A_COPY)

    def send(self, run: Run, parcels: Sequence[Parcel], all_uses: Counter[str], meter: Meter) -> None:
        outbox = Outbox(self._session.request.work_dir, meter)
        if (shelf := self._context.shelf) and (sources := self._for_the_shelf(shelf, parcels, all_uses)):
            outbox.shelved = set(sources)
            sent = self._fill(shelf, run, sources, outbox)
            uses = Counter(file.digest for parcel in parcels for file in parcel.inputs if file.digest in sent)
            # Never one that the cache may share with the shelf, as its task may write to it.
            outbox.to_use_up = {
                digest
                for digest in sent
                if all_uses[digest] <= 1 == uses[digest] and not self._is_cached(sources[digest].file)
            }
        if units.cache_bytes(self._target.machine.cache_size) and not self._cache:
            self._say_there_is_no_cache()
        self._context.put(run, parcels, outbox)

    def bytes_to_send(self, parcels: Sequence[Parcel]) -> int:
        """Of these inputs, before compression. Only looks."""
        shelf, sources, there = self._context.shelf, dict[str, Source](), set[str]()
        if shelf and self._context.fetches_inputs:  # Tasks with the same inputs share a pack.
            parcels = list({parcel.key: parcel for parcel in parcels}.values())
        if shelf and (sources := self._for_the_shelf(shelf, parcels, self.uses)):
            if self._target.folder:
                there = self._target.outage.wait_out(lambda: shelf.digests(self._target.run))
            if self._cache:
                with self._at_worst_a_miss():
                    sizes = dict(self._cache.entries())  # An object that has expired is listed with size 0.
                    cached = (source.file for source in sources.values() if self._is_cached(source.file))
                    there.update(file.digest for file in cached if sizes.get(file.digest) == file.size)
        direct = sum(file.size for parcel in parcels for file in parcel.inputs if file.digest not in sources)
        return direct + sum(source.file.size for digest, source in sources.items() if digest not in there)

    def keep_outputs(self, fetched: Iterable[tuple[Want, Iterable[str]]]) -> None:
        """Have the cache take the large ones among the files that have come home, as far as it has room."""
        if not self._cache:
            return
        outputs, room = [], self._limit
        for want, names in fetched:
            for name in names:
                size = _size_of(f"{self._session.request.work_dir}/{paths.join(want.folder, name)}")
                if CACHED_FROM <= size <= room:
                    outputs.append(Output(want, name))
                    room -= size
        if outputs:
            with self._at_worst_a_miss():
                self._cache.keep_outputs(self._target.run, outputs)
                self._trim(self._cache)

    def _is_cached(self, file: Input) -> bool:
        return CACHED_FROM <= file.size <= self._limit

    def _for_the_shelf(self, shelf: Shelf, parcels: Iterable[Parcel], uses: Counter[str]) -> dict[str, Source]:
        sources = {}
        for parcel in parcels:
            for file in parcel.inputs:
                least = shelf.repeated_from if uses[file.digest] > 1 else shelf.single_from
                if file.size >= least or self._is_cached(file):
                    sources[file.digest] = Source(parcel.folder, file)
        return sources

    def _fill(self, shelf: Shelf, run: Run, sources: Mapping[str, Source], outbox: Outbox) -> set[str]:
        """Get these onto the shelf in the cheapest way, and return the digests that had to be sent."""
        there = shelf.digests(run) & sources.keys()
        cached = {digest for digest, source in sources.items() if self._is_cached(source.file)}
        inherited = {digest for digest in there if (run.id, digest) not in self._trusted}
        # The shelf may share a file with the cache, so damage to an entry since the last upload would show here too.
        if doubtful := inherited | (there & cached):
            there -= doubtful - shelf.intact(run, doubtful)
        lent: set[str] = set()
        if self._cache and cached - there:
            with self._at_worst_a_miss():
                lent = self._cache.lend(run, cached - there)
        lacking = sources.keys() - there - lent
        self._stock(shelf, run, [source for digest, source in sources.items() if digest in lacking], outbox)
        # Wrong content in the cache would reach every later run, so only what is hashed on its way may enter.
        to_keep = (lacking | inherited) - lent if shelf.can_hash else lacking
        if damaged := self._keep(run, cached & to_keep):
            self._stock(shelf, run, [sources[digest] for digest in damaged], outbox)
            if damaged := self._keep(run, damaged):
                folder, file = sources[min(damaged)]
                raise FileError(
                    f"{paths.join(folder, file.path)} keeps arriving in {self._context.address} with other content "
                    "than it was hashed with. If it has changed, touch it and run again; if not, check that disk"
                )
        self._trusted.update((run.id, digest) for digest in sources)
        return lacking

    def _stock(self, shelf: Shelf, run: Run, sources: list[Source], outbox: Outbox) -> None:
        """Where the far side cannot hash what enters the cache, that is done here as it is read."""
        if shelf.can_hash or not self._cache:
            shelf.stock(run, sources, outbox)
            return
        # A file without a stamp is hashed. A write through a memory map can leave the stamp as it was.
        unstamped = [Source(folder, file._replace(stamp=0)) for folder, file in sources]
        try:
            shelf.stock(run, unstamped, outbox)
        except FileError as error:
            raise FileError(f"{error}. If this comes again, touch the file first") from error

    def _keep(self, run: Run, digests: set[str]) -> set[str]:
        """Returns those that did not arrive as they were hashed."""
        damaged: set[str] = set()
        if self._cache and digests:
            with self._at_worst_a_miss():
                damaged = self._cache.keep(run, digests)
                self._trim(self._cache)
        return damaged

    def _trim(self, cache: Cache) -> None:
        entries = cache.entries()
        totals = itertools.accumulate(entry.size for entry in entries)
        if oldest := [entry.digest for entry, total in zip(entries, totals, strict=True) if total > self._limit]:
            cache.remove(oldest)

    @contextlib.contextmanager
    def _at_worst_a_miss(self) -> Iterator[None]:
        """No trouble with the cache stops a run. An outage is met again, and waited out, by what comes next."""
        try:
            yield
        except TryLaterError:
            pass
        except RemoteError as error:
            self._warn_once(f"going on without the cache: {error}")

    def _say_there_is_no_cache(self) -> None:
        if not self._context.reads_originals:
            self._warn_once(f"cache_size is ignored: {type(self._context).__name__} cannot keep a cache")

    def _warn_once(self, message: str) -> None:
        if not self._has_warned:
            log.warn(message)
            self._has_warned = True


def _size_of(path: str) -> int:
    try:
        return 0 if path.endswith("/") else shared_disk.status(path).st_size
    except OSError:
        return 0
