"""The base of object stores: for jobs that share no disk with the driver. A plug-in supplies a few calls."""

from __future__ import annotations

import contextlib
import io
import itertools
import os
import shlex
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import ClassVar

from dispatcher.contexts import archive
from dispatcher.contexts.base import requirements
from dispatcher.contexts.leftovers import Leftovers
from dispatcher.contexts.logbox import LONG_LOG
from dispatcher.contexts.objects import ObjectStore
from dispatcher.contexts.shelf import Cache, Shelf, Source
from dispatcher.contexts.store_cache import StoreCache
from dispatcher.contexts.store_kept import StoreKept
from dispatcher.contexts.store_leftovers import StoreLeftovers
from dispatcher.contexts.transfer import BLOCK, Inbox, Outbox
from dispatcher.errors import RemoteError, TryLaterError
from dispatcher.helpers import paths
from dispatcher.helpers.lookup import Patterns
from dispatcher.helpers.paths import RECORD_FOLDER
from dispatcher.model import Launch, Parcel, Run, Want
from dispatcher.script import library
from dispatcher.script.layout import MANIFEST
from dispatcher.script.render import to_keep

_FEW = 3  # Up to this many objects, asking for each beats listing them.
_SCRATCH = "$DISPATCHER_SCRATCH"
_KEEPS_OLD_VERSIONS = "keeps-old-versions"  # For store_pace.sh.


class StoreContext(ObjectStore):
    """Keys are relative to `remote_root`, and each of a run's begins with its id."""

    lags = False
    fetches_inputs = True
    has_task_claims = True
    client_programs: ClassVar[tuple[str, ...]] = ()  # What `client_script` needs in the image; `a|b` for either.

    @abstractmethod
    def client_script(self) -> str:
        """POSIX shell functions for use in the container. They hold no secret, and try once.

        They run in the environment that the job began with, and may keep files in `$DISPATCHER_SCRATCH`.

        `store_get KEY FILE`, `store_put FILE KEY` and `store_create FILE KEY` return 0 on success,
        1 if the key is absent (get) or present (create), and 2 on any other failure.
        """

    @property
    def shelf(self) -> Shelf:
        return _Shelf(self)

    @property
    def cache(self) -> Cache | None:
        return StoreCache(self) if self.copies_objects else None

    @property
    def leftovers(self) -> Leftovers:
        return StoreLeftovers(self)

    @property
    def kept(self) -> StoreKept:
        return StoreKept(self)

    def fetch_script(self) -> str:
        """As much of `client_script` as `store_get` needs, where a container's command has little room."""
        return self.client_script()

    def _sizes(self, run: Run, prefix: str) -> dict[str, int]:
        return {key[len(run.id) + 1 :]: size for key, size in self.list_objects(f"{run.id}/{prefix}")}

    def prepare(self, run: Run, manifest: bytes) -> None:
        self.write(run, {MANIFEST: manifest})
        if self.keeps_old_versions(f"{run.id}/{MANIFEST}"):
            self.write(run, {_KEEPS_OLD_VERSIONS: b""})

    def _about_old_versions(self) -> list[str]:
        """Notes for `check`."""
        key = f"dcheck{os.urandom(4).hex()}"
        self.put_object(key, io.BytesIO(b""))
        try:
            are_kept = self.keeps_old_versions(key)
        finally:
            self.delete_objects([key])
        if not are_kept:
            return []
        notes = ["the bucket keeps and bills what is replaced, so large checkpoints and logs are stored less often"]
        try:
            self.delete_old_versions(key)
        except TryLaterError:
            raise
        except RemoteError as error:
            notes.append(f"cleaning cannot delete a run's old versions: {error}")
        return notes

    def siblings(self, run: Run) -> list[str]:
        return sorted({key.partition("/")[0] for key, _ in self.list_objects(run.id)})

    def names(self, run: Run, folder: str) -> list[str]:
        return sorted(name.partition("/")[2] for name in self._sizes(run, folder + "/"))

    def write(self, run: Run, files: Mapping[str, bytes]) -> None:
        self._each(lambda name: self.put_sized(f"{run.id}/{name}", io.BytesIO(files[name]), len(files[name])), files)

    def create(self, run: Run, names: Sequence[str], content: bytes) -> dict[str, bytes]:
        self._each(lambda name: self.create_object(f"{run.id}/{name}", content), names)
        return self.read(run, dict.fromkeys(names, 0))

    def read(self, run: Run, offsets: Mapping[str, int]) -> dict[str, bytes]:
        by_folder: dict[str, list[str]] = defaultdict(list)
        for name in offsets:
            by_folder[name.partition("/")[0]].append(name)
        result, starts = {}, {}
        for names in by_folder.values():
            if len(names) <= _FEW and all(offsets[name] >= 0 for name in names):
                starts.update({name: offsets[name] for name in names})
                continue
            sizes = self._sizes(run, os.path.commonprefix(names))  # noqa: RUF071
            for name in sizes.keys() & names:
                result[name] = b""
                start = offsets[name] if offsets[name] >= 0 else max(0, sizes[name] + offsets[name])
                if start < sizes[name]:
                    starts[name] = start

        def fetch(name: str) -> None:
            if (blocks := self.get_object(f"{run.id}/{name}", starts[name])) is not None:
                result[name] = b"".join(blocks)

        self._each(fetch, starts)
        return result

    def put(self, run: Run, parcels: Sequence[Parcel], outbox: Outbox) -> None:
        there = self._sizes(run, "inputs/")
        packs = {f"inputs/{parcel.key}.tar": parcel for parcel in parcels if parcel.inputs}

        def send(name: str) -> None:
            # One that is there may count on the shelf for a file that is no longer put there. Its size tells.
            size = archive.size_of(_entries(packs[name], outbox))
            if there.get(name) != size:
                self.put_sized(f"{run.id}/{name}", archive.reader(archive.pack(_entries(packs[name], outbox))), size)

        self._each(send, packs)

    def get(self, run: Run, wants: Sequence[Want], inbox: Inbox) -> list[list[str]]:
        if not all(want.tag for want in wants):
            return [self.get(run, [want], inbox)[0] if want.tag else self._common(run, want, inbox) for want in wants]
        listings = []
        for start in range(0, len(wants), self.parallel_requests):
            batch = wants[start : start + self.parallel_requests]
            for want, objects in zip(batch, self._each(lambda want: self._ahead(run, want), batch), strict=True):
                taken = [name for blocks in objects for name in _unpack(blocks, want, inbox)]
                listings.append(list(dict.fromkeys(taken)))
        return listings

    def _common(self, run: Run, want: Want, inbox: Inbox) -> list[str]:
        """Each start of a job stores what it has changed: a part after each task, and all of it at its end."""
        prefix = f"results/common.{want.tree}."
        starts = {name: name.removeprefix(prefix).split(".")[1] for name in sorted(self._sizes(run, prefix))}
        ended = {start for name, start in starts.items() if name.endswith(".all.tar")}
        writers: dict[str, set[str]] = defaultdict(set)
        for name, start in starts.items():
            if start in ended and not name.endswith(".all.tar"):
                continue
            if (blocks := self.get_object(f"{run.id}/{name}")) is not None:
                for file in _unpack(blocks, want, inbox):
                    writers[file].add(start.split("-")[1])  # The job hash, which a retry shares.
        inbox.gate.note_several_writers(file for file, jobs in writers.items() if len(jobs) > 1)
        return list(writers)

    def _ahead(self, run: Run, want: Want) -> Iterable[Iterable[bytes]]:
        """A small result is fetched now, beside others. A large one waits its turn: an idle stream would be cut."""
        small = bytearray()
        for block in itertools.chain.from_iterable(self._open(run, want)):
            small += block
            if len(small) >= BLOCK:
                return self._open(run, want)
        return [[bytes(small)]] if small else []

    def _open(self, run: Run, want: Want) -> Iterator[Iterable[bytes]]:
        if want.is_checkpoint:  # It goes by the task alone, whatever number its tag has.
            blocks = self.get_object(f"{run.id}/results/{want.tag.partition('_')[0]}.checkpoint.tar")
            yield from [] if blocks is None else [blocks]
            return
        # A task can fail through another replica, after the one that stores its files has succeeded.
        for kind in [""] if want.succeeded else [".failed", ""]:
            if (blocks := self.get_object(f"{run.id}/results/{want.tag}{kind}.tar")) is not None:
                yield blocks
                return

    def peek(self, run: Run, want: Want, stream: str, offset: int) -> bytes | None:
        name = f"logs/{want.tag}.{stream}"
        so_far = None if want.succeeded else self.read(run, {name: offset}).get(name)
        for blocks in self._open(run, want):
            for name, _, content in archive.members(archive.reader(blocks)):
                if name == want.patterns[0] and content:
                    return max(content.read()[offset:], so_far or b"", key=len)
        return so_far

    def remove(self, run: Run) -> None:
        # The manifest goes first: without it a late copy of a job runs nothing.
        self.delete_objects([f"{run.id}/{MANIFEST}"])
        self.delete_objects([key for key, _ in self.list_objects(run.id + "/")])
        self._drop_old_versions(run.id + "/")

    def mark_success(self, run: Run, name: str, present: bool) -> None:
        if present:
            self.put_object(name, io.BytesIO(b""))
        else:
            self.delete_objects([name])

    def job_folders(self, run: Run, tree: str) -> tuple[str, str]:
        return f'"{_SCRATCH}/run"', f'"{_SCRATCH}/work"'

    def bootstrap(self, launch: Launch) -> str:
        return self._bootstrap(launch, self.client_programs, self.fetch_script())

    def _bootstrap(self, launch: Launch, client_programs: Sequence[str], client: str) -> str:
        programs = ["bash", "mkfifo", "mktemp", "grep", "date", "head", "wc", *client_programs]
        return "\n".join(
            [
                requirements(programs),
                client,
                'DISPATCHER_SCRATCH=$(mktemp -d "${TMPDIR:-/tmp}/dispatcher.XXXXXX") || exit 1',
                "export DISPATCHER_SCRATCH",
                "for pause in 1 3 9 0; do",
                f'store_get {launch.run.id}/{launch.script} "{_SCRATCH}/job.sh"',
                f'case $? in 0) exec bash "{_SCRATCH}/job.sh";; 1) break;; esac',
                "sleep $pause",
                "done",
                f"echo {shlex.quote(f'dispatcher: cannot fetch the job script from {self.address}')} >&2",
                "exit 1",
            ]
        )

    def runner_hooks(self, launch: Launch) -> str:
        common = Parcel(launch.tree, ".", launch.common).key if launch.common else ""
        settings = (
            f"_dp_prefix={launch.run.id} _dp_tree_id={launch.tree} _dp_common={common} "
            f"_dp_common_outputs=({to_keep(launch.backward_common)}) _dp_long_log={LONG_LOG} "
            f"_dp_keep_root={self.kept.root} _dp_mirror={launch.run.prefix}"
        )
        hooks = ["tar.sh", "made.sh", "store.sh", "store_pace.sh", "store_checkpoints.sh", "store_fed.sh"]
        if launch.seat:
            hooks.append("store_pool.sh")
        if launch.cache_size:
            settings += f" _dp_cache_size={launch.cache_size}"
            hooks.append("store_cache.sh")
        return "\n".join([self.client_script(), settings, *map(library.load, hooks)])


class _Shelf(Shelf):
    single_from = BLOCK

    def __init__(self, store: StoreContext) -> None:
        self._store = store

    def digests(self, run: Run) -> set[str]:
        return set(self._store.names(run, "inputs"))

    def stock(self, run: Run, sources: Sequence[Source], outbox: Outbox) -> None:
        def send(source: Source) -> None:
            content = archive.reader(outbox.blocks(*source))
            self._store.put_sized(f"{run.id}/inputs/{source.file.digest}", content, source.file.size)

        self._store._each(send, sources)


def _entries(parcel: Parcel, outbox: Outbox) -> Iterator[archive.Entry]:
    """The files themselves, but for those on the shelf: the job gets a list of those, to fetch."""
    large: list[bytes] = []
    for file in parcel.inputs:
        if file.digest in outbox.shelved:
            entry = archive.of_input(file.path, parcel.folder, file, outbox)
            large.append(os.fsencode(f"{file.digest} {entry.mode & 0o755:03o} ./{file.path}\0"))
            yield entry._replace(size=0, blocks=())  # For its time.
        else:
            yield archive.of_input(file.path, parcel.folder, file, outbox)
    if large:
        listing = b"".join(large)
        yield archive.Entry(RECORD_FOLDER, len(listing), [listing])


def _unpack(blocks: Iterable[bytes], want: Want, inbox: Inbox) -> list[str]:
    wanted = Patterns((".", pattern) for pattern in want.patterns)

    def destination(name: str) -> str | None:
        return paths.join(want.folder, name) if name != "./" and wanted.covers(name) else None

    with contextlib.closing(archive.reader(blocks)) as stream:
        taken = archive.unpack(stream, inbox, destination, logs={name: (want, name) for name in want.logs})
        stream.read()  # To its end, where a checksum is compared.
        return taken
