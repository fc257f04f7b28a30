"""Runs on a disk that this machine can see."""

from __future__ import annotations

import contextlib
import errno
import math
import os
import re
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dargs import Argument

from dispatcher.config.checking import Option
from dispatcher.contexts.base import C_LOCALE, Reply, ShellContext
from dispatcher.contexts.bash import run_bash
from dispatcher.contexts.disk_shelf import DiskCache, DiskShelf
from dispatcher.contexts.logbox import LONG_LOG
from dispatcher.contexts.shelf import Cache, Source
from dispatcher.contexts.transfer import BLOCK, Inbox, Outbox, UnreadableError
from dispatcher.errors import ConfigError, RemoteError, TryLaterError
from dispatcher.helpers import paths, shared_disk
from dispatcher.helpers.disk import create_anew, disk_error, disk_errors, make_folders, reflink, write_all
from dispatcher.helpers.lookup import Globber
from dispatcher.helpers.paths import RECORD_FOLDER, SUPERSEDED
from dispatcher.model import Input, Launch, Parcel, Run, Want
from dispatcher.script import layout
from dispatcher.script.layout import FOLDERS, MANIFEST
from dispatcher.script.words import quote

_ONE_TASKS_TROUBLE = (errno.EACCES, errno.EPERM, errno.ENAMETOOLONG)
_PLAIN_PATH = re.compile(r"[\w./-]+")


class LocalContext(ShellContext):
    """Inputs are copied to a folder under `remote_root`, and results come back from there."""

    nearby = True

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        if self.needs_remote_root:
            self.remote_root = os.path.abspath(os.path.expandvars(os.path.expanduser(self.remote_root or ".")))

    @classmethod
    def profile_fields(cls) -> list[Argument]:
        return [
            Option("symlink", bool, False, "Link inputs. A task that writes to one then changes the original."),
            Option("mount_path", str, None, "Where jobs see `remote_root`, if a container mounts it elsewhere."),
        ]

    @property
    def reads_originals(self) -> bool:
        return self.in_place or bool(self.remote_profile.get("symlink"))

    @property
    def shelf(self) -> DiskShelf | None:
        return _Shelf(self) if self.needs_remote_root and not self.reads_originals else None

    @property
    def cache(self) -> Cache | None:
        return DiskCache(self, shelf) if (shelf := self.shelf) else None

    def run_path(self, run: Run) -> str:
        paths.require_expanded(self.configured_root or "", "remote_root")
        return os.path.join(self.configured_root or "", run.id)

    def job_folders(self, run: Run, tree: str) -> tuple[str, str]:
        if mount := self.remote_profile.get("mount_path"):
            return quote(f"{mount}/{run.id}"), quote(f"{mount}/{run.id}/{layout.tree(tree)}")
        return super().job_folders(run, tree)

    def runner_hooks(self, launch: Launch) -> str:
        return "_dp_is_audited=1" if self.reads_originals else ""

    def cores(self) -> int:
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

    def execute(self, script: str) -> Reply:
        return run_bash(f"{C_LOCALE}\n{script}")

    def _execute_patiently(self, script: str) -> Reply:
        return run_bash(f"{C_LOCALE}\n{script}", timeout=None)

    def _make_run_folder(self, run: Run) -> None:
        """Before anything is written in it, as a purge may have taken it."""
        os.makedirs(self.run_path(run), 0o700 if self.private_folders else 0o777, exist_ok=True)

    def prepare(self, run: Run, manifest: bytes) -> None:
        with disk_errors(self.run_path(run)):
            self._make_run_folder(run)
            for folder in FOLDERS:
                os.makedirs(f"{self.run_path(run)}/{folder}", exist_ok=True)
        self.write(run, {MANIFEST: manifest})

    def siblings(self, run: Run) -> list[str]:
        return [name for name in _listing(os.path.dirname(self.run_path(run))) if name.startswith(run.id)]

    def names(self, run: Run, folder: str) -> list[str]:
        return [
            name
            for name in _listing(f"{self.run_path(run)}/{folder}")
            if not name.startswith(".") and not name.endswith(".part")
        ]

    def write(self, run: Run, files: Mapping[str, bytes]) -> None:
        with disk_errors(self.run_path(run)):
            self._make_run_folder(run)
            for name, content in files.items():
                path = f"{self.run_path(run)}/{name}"
                os.makedirs(os.path.dirname(path), exist_ok=True)
                with open(path + ".part", "wb") as file:
                    file.write(content)
                os.replace(path + ".part", path)

    def read(self, run: Run, offsets: Mapping[str, int]) -> dict[str, bytes]:
        root = self.run_path(run)
        shared_disk.look_anew()
        with disk_errors(root):
            found = {name: _read(f"{root}/{name}", offset) for name, offset in offsets.items()}
        return {name: data for name, data in found.items() if data is not None}

    def create(self, run: Run, names: Sequence[str], content: bytes) -> dict[str, bytes]:
        with disk_errors(self.run_path(run)):
            for name in names:
                with contextlib.suppress(FileExistsError, FileNotFoundError):
                    descriptor = os.open(f"{self.run_path(run)}/{name}", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
                    with open(descriptor, "wb") as file:
                        file.write(content)
        return self.read(run, dict.fromkeys(names, 0))

    def peek(self, run: Run, want: Want, stream: str, offset: int) -> bytes | None:
        return _read(f"{self.tree_path(run, want.tree)}/{want.folder}/{want.patterns[0]}", offset, want.limit)

    def put(self, run: Run, parcels: Sequence[Parcel], outbox: Outbox) -> None:
        with disk_errors(self.run_path(run)):
            self._make_run_folder(run)
            for tree, folder, mode in outbox.folders_of(parcels):
                _make_folder(f"{self.tree_path(run, tree)}/{folder}".removesuffix("/."), mode)
            for parcel in parcels:
                base = f"{self.tree_path(run, parcel.tree)}/{parcel.folder}"
                for file in parcel.inputs:
                    if file.digest in outbox.shelved:
                        blob = f"{self.run_path(run)}/{layout.BLOBS}/{file.digest}"
                        _copy_from_shelf(outbox, Source(parcel.folder, file), blob, f"{base}/{file.path}")
                    elif not file.path.endswith("/"):
                        self._copy(outbox, parcel.folder, file, f"{base}/{file.path}")

    def _copy(self, outbox: Outbox, folder: str, file: Input, target: str) -> None:
        if self.remote_profile.get("symlink"):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(target)
            os.symlink(os.path.realpath(f"{outbox.work_dir}/{folder}/{file.path}"), target)
        else:
            _copy_input(outbox, folder, file, target)

    def get(self, run: Run, wants: Sequence[Want], inbox: Inbox) -> list[list[str]]:
        listings, globber, taken = [], Globber(), set[tuple[str, str]]()
        for want in wants:
            base = f"{self.tree_path(run, want.tree)}/{want.folder}"
            with disk_errors(base), _reading(base):
                found = dict(match for each in want.patterns for match in paths.expand(base, each, globber=globber))
                for name, status in found.items():
                    path = paths.join(want.folder, name)
                    if (want.tree, path) not in taken:  # The tasks of one folder share their logs.
                        self._take(inbox, want, f"{base}/{name}", path, status)
                        taken.add((want.tree, path))
                for name in want.logs:
                    if (want.tree, path := paths.join(want.folder, name)) not in taken:
                        _take_log(inbox, want, name, f"{base}/{name}")
                        taken.add((want.tree, path))
            listings.append(list(found))
        return listings

    def _take(self, inbox: Inbox, want: Want, source: str, path: str, status: os.stat_result) -> None:
        if path.endswith("/"):
            inbox.folder(path, status.st_mode)
        elif self.remote_profile.get("symlink") and _is_same_file(source, f"{inbox.work_dir}/{path}"):
            inbox.note(path, status.st_mtime_ns)
        elif not inbox.has(path):
            inbox.copy(path, source)

    def remove(self, run: Run) -> None:
        root = self.run_path(run)
        # Claims first: without that folder a late copy of a job runs nothing.
        shutil.rmtree(f"{root}/{layout.CLAIMS}", ignore_errors=True)
        reply = run_bash(REMOVE.format(path=quote(root)), timeout=None)
        if reply.status:
            raise RemoteError(f"cannot remove {root}: {reply.words}")


class LazyLocalContext(LocalContext):
    """Tasks run in the work dir itself."""

    needs_remote_root = False
    in_place = True

    @classmethod
    def profile_fields(cls) -> list[Argument]:
        return []

    @property
    def address(self) -> str:
        return "in the work dir"

    def run_path(self, run: Run) -> str:
        return str(run.local_folder)

    def run_from_tree(self, run: Run) -> str:
        if run.local_folder.is_relative_to(run.work_dir):
            return str(run.local_folder.relative_to(run.work_dir))
        if not _PLAIN_PATH.fullmatch(str(run.local_folder)):
            raise ConfigError(
                f"in place, a scheduler's directives must name {run.local_folder}: give DISPATCHER_RECORD_ROOT a "
                "path of letters, digits, '.', '_' and '-'"
            )
        return str(run.local_folder)

    def tree_path(self, run: Run, tree: str) -> str:
        return str(run.work_dir)

    def runner_hooks(self, launch: Launch) -> str:
        aside = quote(f"{launch.run.local_folder.parent.parent}/{SUPERSEDED}/attempts-{launch.run.id}")
        return f"{super().runner_hooks(launch)} _dp_in_place=1 _dp_aside={aside}"

    def put(self, run: Run, parcels: Sequence[Parcel], outbox: Outbox) -> None:
        """The files are there already."""

    def _take(self, inbox: Inbox, want: Want, source: str, path: str, status: os.stat_result) -> None:
        inbox.note(path, status.st_mtime_ns)


class _Shelf(DiskShelf):
    """Only for the cache: otherwise the original is as near as a copy of it."""

    single_from = repeated_from = math.inf
    _context: LocalContext

    def root(self) -> str:
        paths.require_expanded(self._context.configured_root or "", "remote_root")
        return str(self._context.configured_root)

    def stock(self, run: Run, sources: Sequence[Source], outbox: Outbox) -> None:
        with disk_errors(self.path(run)):
            self._context._make_run_folder(run)
            os.makedirs(self.path(run), 0o700, exist_ok=True)
            for folder, file in sources:
                _copy_input(outbox, folder, file, f"{self.path(run)}/{file.digest}")


def _take_log(inbox: Inbox, want: Want, name: str, path: str) -> None:
    """A long one is left for the cleaning, which reads only its ends."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError):
        status = shared_disk.status(path)
        if 0 < status.st_size <= LONG_LOG:
            with open(path, "rb", buffering=0) as file:
                inbox.logs.take(want, name, file, status.st_size, status.st_mtime_ns)


def _copy_input(outbox: Outbox, folder: str, file: Input, target: str) -> None:
    large = file.size >= BLOCK
    name = f"{os.path.dirname(target)}/{RECORD_FOLDER}" if large else target
    with outbox.open(folder, file) as source:
        descriptor = create_anew(name, source.status.st_mode & 0o777)
        try:
            if not (large and reflink(source.fileno(), descriptor) and source.is_unchanged()):
                while block := source.read(BLOCK):
                    write_all(descriptor, block)
        finally:
            os.close(descriptor)
    os.utime(name, ns=(time.time_ns(), source.status.st_mtime_ns))
    if large:
        os.replace(name, target)


def _copy_from_shelf(outbox: Outbox, source: Source, blob: str, target: str) -> None:
    original, draft = outbox.status(*source), f"{os.path.dirname(target)}/{RECORD_FOLDER}"
    try:
        with open(blob, "rb") as content, open(create_anew(draft, original.st_mode & 0o777), "wb") as copy:
            if not reflink(content.fileno(), copy.fileno()):
                while block := content.read(BLOCK):
                    outbox.meter.add(0)
                    copy.write(block)
    except FileNotFoundError as error:
        raise TryLaterError(f"{error.filename} was removed before it was used") from None
    os.utime(draft, ns=(time.time_ns(), original.st_mtime_ns))
    os.replace(draft, target)


# Several at a time, as removing is mostly waiting. Then a second go: a job may be writing its last
# line, or have left a folder closed.
REMOVE = (
    "find {path} -mindepth 2 -maxdepth 2 -print0 2>/dev/null | xargs -0 -P 8 -n 250 rm -rf 2>/dev/null\n"
    "rm -rf {path} 2>/dev/null || {{ sleep 1; chmod -R u+rwx {path}; rm -rf {path}; }}"
)


def _is_same_file(one: str, other: str) -> bool:
    return os.path.realpath(one) == os.path.realpath(other)


@contextlib.contextmanager
def _reading(base: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _ONE_TASKS_TROUBLE or not str(error.filename).startswith(base):
            raise
        raise UnreadableError(str(disk_error(error, base))) from None


def _listing(folder: str) -> list[str]:
    with disk_errors(folder):
        return sorted(os.listdir(folder)) if shared_disk.is_folder(folder) else []


def _make_folder(path: str, mode: int) -> None:
    try:
        os.mkdir(path, mode)
    except (FileExistsError, FileNotFoundError):
        if shared_disk.is_link(path):  # An earlier attempt has put it there, and the inputs must not go where it leads.
            os.unlink(path)
        make_folders(path, mode)


def _read(path: str, offset: int, limit: int = 0) -> bytes | None:
    shared_disk.reach(path)
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except (FileNotFoundError, NotADirectoryError):
        return None
    try:
        size = os.fstat(descriptor).st_size
        start = offset if offset >= 0 else max(0, size + offset)
        return os.pread(descriptor, min(size - start, limit or size), start) if start < size else b""
    finally:
        os.close(descriptor)
