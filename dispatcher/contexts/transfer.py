"""The local ends of every transfer: inputs are read as they were hashed, and results land whole."""

from __future__ import annotations

import contextlib
import errno
import functools
import hashlib
import io
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, TYPE_CHECKING

from dispatcher.contexts.logbox import LogBox
from dispatcher.errors import ConfigError, DispatcherError, FileError, RemoteError, UnknownOutcomeError
from dispatcher.helpers import paths, shared_disk
from dispatcher.helpers.disk import begin_writing_out, create_anew, digest_of, disk_error, reflink, stamp_of, write_all
from dispatcher.helpers.paths import RECORD_FOLDER
from dispatcher.model import Input, Parcel

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

BLOCK = 1 << 20
LARGE = 16 << 20  # From this size a file is tracked on its own, so that a broken transfer need not repeat it.
_ONE_AT_A_TIME = threading.RLock()  # From a look at what is in the way until the result has taken its place.
OWN_FILES = "If your script writes it for each task, give it a new name each time"
_ONE_FOLDERS_TROUBLE = (
    errno.EACCES, errno.EPERM, errno.EROFS, errno.EEXIST, errno.EISDIR, errno.ENOTDIR, errno.ENOTEMPTY,
    errno.ENAMETOOLONG, errno.ELOOP, errno.EINVAL, errno.EILSEQ, errno.ENOENT, errno.EBUSY,
)  # fmt: skip


class StoppedError(DispatcherError):
    """The driver is leaving, so the transfer must not go on."""


class UnreadableError(RemoteError):
    """One of the files asked for may not be read. The others may."""


class UnwritableError(FileError):
    """One of the files cannot be put in its place in the work dir. The others can."""


class _BehindLinkError(UnwritableError):
    """Its place is behind a link that leaves the work dir."""


class Meter:
    """Counts the bytes moved, and lets the driver stop a transfer."""

    def __init__(self) -> None:
        self.moved = 0
        self.stopped = threading.Event()

    def add(self, size: int) -> None:
        if self.stopped.is_set():
            raise StoppedError("stopped")
        self.moved += size


class InputFile(io.RawIOBase):
    """An input that refuses to give its last byte unless it is still what was hashed."""

    def __init__(self, path: str, expected: Input, meter: Meter) -> None:
        self._path, self._expected, self._meter = path, expected, meter
        self._left = expected.size
        self._descriptor = -1
        try:
            self._descriptor = os.open(path, os.O_RDONLY)
        except FileNotFoundError:
            raise self._changed() from None
        self.status = os.fstat(self._descriptor)
        if self.status.st_size != expected.size:
            raise self._changed()
        self._hasher = None if stamp_of(self.status) == expected.stamp else hashlib.sha256()

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def read(self, size: int | None = -1) -> bytes:
        size = self._left if size is None or size < 0 else min(size, self._left)
        if not size:
            return b""
        data = os.read(self._descriptor, size)
        while len(data) < size and (more := os.read(self._descriptor, size - len(data))):
            data += more
        self._left -= len(data)
        self._meter.add(len(data))
        if self._hasher:
            self._hasher.update(data)
        if len(data) < size or (not self._left and not self.is_unchanged()):
            raise self._changed()
        return data

    def readinto(self, buffer: WriteableBuffer) -> int:
        view = memoryview(buffer)
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)

    def is_unchanged(self) -> bool:
        if self._hasher:
            return not self._left and digest_of(self._hasher) == self._expected.digest
        return stamp_of(os.fstat(self._descriptor)) == self._expected.stamp

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1
        super().close()

    def _changed(self) -> FileError:
        return _changed(self._path)


def _changed(path: str) -> FileError:
    return FileError(
        f"{path} changed or went away after the run began, and was not sent. "
        f"Run it again to use the file as it is now; finished work is kept. {OWN_FILES}"
    )


class Outbox:
    """Where a context reads input files from, unless their content is on the run's shelf."""

    def __init__(self, work_dir: Path, meter: Meter | None = None) -> None:
        self.work_dir = str(work_dir)
        self.meter = meter or Meter()
        self.shelved: set[str] = set()  # Digests.
        self.to_use_up: set[str] = set()  # Those of them that nothing else needs, so that they may be moved.

    def open(self, folder: str, file: Input) -> InputFile:
        return InputFile(f"{self.work_dir}/{paths.join(folder, file.path)}", file, self.meter)

    def status(self, folder: str, file: Input) -> os.stat_result:
        """For the permissions and the modification time that the file's copy is to have."""
        path = f"{self.work_dir}/{paths.join(folder, file.path)}"
        try:
            return shared_disk.status(path)
        except (FileNotFoundError, NotADirectoryError):
            raise _changed(path) from None

    def folder_mode(self, folder: str) -> int:
        """The mode for a folder's copy, before the umask: closed to all who cannot enter the original."""
        try:
            mode = shared_disk.status(f"{self.work_dir}/{folder}").st_mode
        except OSError:
            return 0o777
        return 0o700 | (0o070 if mode & 0o010 else 0) | (0o007 if mode & 0o001 else 0)

    def folders_of(self, parcels: Iterable[Parcel]) -> Iterator[tuple[str, str, int]]:
        """The tree, path and mode of each folder that the parcels need, parents first."""
        seen: set[tuple[str, str]] = set()
        for parcel in parcels:
            files = (paths.join(parcel.folder, file.path) for file in parcel.inputs if "/" in file.path)
            for folder in (parcel.folder, *map(paths.parent, files)):
                new = []
                while (parcel.tree, folder) not in seen:
                    seen.add((parcel.tree, folder))
                    new.append(folder)
                    folder = paths.parent(folder)
                yield from ((parcel.tree, each, self.folder_mode(each)) for each in reversed(new))

    def blocks(self, folder: str, file: Input) -> Iterator[bytes]:
        with self.open(folder, file) as source:
            while block := source.read(BLOCK):
                yield block


class Gate:
    """Decides what may land in the work dir. This one lets everything in; the engine gives its own."""

    def admit(self, path: str, incoming: str, target: str) -> bool:
        """Whether a file that has arrived whole is to replace `target`. What must be kept is moved away first."""
        return True

    def make_way_for_folder(self, path: str) -> None:
        """Something that is no folder has this name."""

    def note_several_writers(self, paths: Iterable[str]) -> None:
        """Jobs that share no disk have each handed back a copy of these."""

    def leads_to_a_task(self, path: str) -> bool:
        """Whether this is a task's folder, or one above it. As a link, only such a one may leave the work dir."""
        return False

    def can_do_without(self, path: str, incoming: str | None) -> bool:
        """Whether a file, or with no `incoming` a folder, may stay out if its place is behind such a link."""
        return False


class Inbox:
    """Where a context puts results. Nothing lands outside the work dir and its tasks' folders, or unless whole."""

    def __init__(
        self,
        work_dir: Path,
        scratch: Path,
        meter: Meter | None = None,
        have: Mapping[str, int] | None = None,
        on_large: Callable[[str, int], None] = lambda path, mtime: None,
        gate: Gate | None = None,
        logs: LogBox | None = None,
        site: str = "",
    ) -> None:
        """Each `site` has its own name for a file on its way in, as several may fill one folder at once."""
        self.logs = logs or LogBox()
        self.work_dir = os.path.realpath(work_dir)
        self.scratch = scratch  # For temporary files; perhaps on another disk than the work dir.
        self.meter = meter or Meter()
        self.received: dict[str, int] = {}  # Modification times, by path in the work dir; 0 for a folder.
        self.turned_away: dict[str, str] = {}  # Received and not let in: where each is until `close`.
        self._have = dict(have or {})
        self._on_large = on_large
        self.gate = gate or Gate()
        self._folders = {"": self.work_dir}
        self._bounds = {"": self.work_dir}  # For each of those: the work dir, or the linked folder that it is in.
        # In the result's own folder, so that it gets the group and the access list that this gives new files.
        self._partial_name = paths.partial_name(scratch.stem + site)

    def has(self, path: str) -> bool:
        """Whether this large file came whole in an earlier try."""
        if path not in self._have:
            return False
        with contextlib.suppress(OSError):
            if self._have[path] == shared_disk.status(f"{self.work_dir}/{path}", follow_links=False).st_mtime_ns:
                self.received[path] = self._have[path]
                return True
        return False

    def note(self, path: str, mtime: int) -> None:
        """Count a result that is in place already."""
        self.received[path] = 0 if path.endswith("/") else mtime

    def folder(self, path: str, mode: int = 0o777) -> None:
        try:
            self._folder(path.rstrip("/"), mode)
        except _BehindLinkError:
            if not self.gate.can_do_without(path, None):
                raise
            self.turned_away[path] = ""
        except OSError as error:
            raise self._error(error, path) from error
        self.note(path, 0)

    def write(
        self,
        path: str,
        source: IO[bytes],
        size: int | None,
        executable: bool = False,
        *,
        mode: int | None = None,
        mtime_ns: int | None = None,
    ) -> None:
        """Store a stream. With `size`, one that ends early counts as a broken transfer."""

        def fill(descriptor: int) -> int:
            written = 0
            while block := source.read(BLOCK):  # Errors of the source are the caller's to class.
                self.meter.add(len(block))
                written += len(block)
                try:
                    write_all(descriptor, block)
                except OSError as error:
                    raise self._error(error, path) from error
            if size is not None and written < size:
                raise UnknownOutcomeError(f"the transfer of {path} broke off")
            return written

        default_mode = 0o777 if executable else 0o666
        self._land(path, fill, default_mode if mode is None else mode, mtime_ns)

    def copy(self, path: str, source: str) -> bool:
        """Take a file that this machine can see, sharing its blocks where the disk can."""
        with open(source, "rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            if status.st_size > BLOCK:
                with contextlib.suppress(_NoReflinkError):
                    self._land(path, functools.partial(_fill_by_reflink, file), status.st_mode, status.st_mtime_ns)
                    return True
            self.write(path, file, None, mode=status.st_mode, mtime_ns=status.st_mtime_ns)
        return True

    def content_of(self, path: str) -> str:
        """Where the bytes that were received for a path are now."""
        return self.turned_away.get(path) or f"{self.work_dir}/{path}"

    def close(self) -> None:
        for file in self.turned_away.values():
            with contextlib.suppress(OSError):
                os.unlink(file)

    def _land(self, path: str, fill: Callable[[int], int], mode: int, mtime_ns: int | None) -> None:
        refusal = None
        try:
            try:
                target = self._target(path)
                partial = f"{target.rpartition('/')[0]}/{self._partial_name}"
            except _BehindLinkError as error:
                refusal, target, partial = error, "", f"{self.scratch}/{os.urandom(8).hex()}"
            descriptor = create_anew(partial, mode & 0o777)
        except OSError as error:
            raise self._error(error, path) from error
        try:
            try:
                size = fill(descriptor)
                if size >= LARGE:
                    begin_writing_out(descriptor)
            except BaseException:
                os.close(descriptor)
                raise
            try:
                os.close(descriptor)  # NFS reports a full disk here.
                if mtime_ns:
                    os.utime(partial, ns=(time.time_ns(), mtime_ns))
                if refusal is None:
                    with _ONE_AT_A_TIME:
                        self._move_into_place(path, partial, target)
                elif self.gate.can_do_without(path, partial):
                    self.turned_away[path], self.received[path] = partial, 0
                else:
                    raise refusal
            except OSError as error:
                raise self._error(error, path) from error
        except BaseException:
            with contextlib.suppress(OSError):
                os.unlink(partial)
            raise
        if size >= LARGE and path not in self.turned_away:
            self._have[path] = self.received[path]
            self._on_large(path, self.received[path])

    def _move_into_place(self, path: str, partial: str, target: str) -> None:
        self.meter.add(0)
        if self.gate.admit(path, partial, target):
            os.replace(partial, target)  # Replaces a link; never writes through it.
            self.received[path] = shared_disk.status(target, follow_links=False).st_mtime_ns
            self.turned_away.pop(path, None)
        else:
            self.turned_away[path] = shutil.move(partial, f"{self.scratch}/{os.urandom(8).hex()}")
            self.received[path] = 0

    def _target(self, path: str) -> str:
        folder, _, name = path.rpartition("/")
        _check_name(name, path)
        return f"{self._folder(folder)}/{name}"

    def _folder(self, path: str, mode: int = 0o777) -> str:
        unknown, folder = [], path
        while folder not in self._folders:
            unknown.append(folder)
            folder = folder.rpartition("/")[0]
        for folder in reversed(unknown):
            with _ONE_AT_A_TIME:
                self._enter(folder, mode if folder == path else 0o777)
        return self._folders[path]

    def _enter(self, path: str, mode: int) -> None:
        full = self._target(path)
        bound = self._bounds[path.rpartition("/")[0]]
        if shared_disk.is_link(full) and not shared_disk.is_file(full):
            full = os.path.realpath(full)
            if not _is_within(full, bound) and not _is_within(full, self.work_dir):
                if not (self.gate.leads_to_a_task(path) and shared_disk.is_folder(full)):
                    raise _BehindLinkError(f"{path} is a link to {full}, outside the work dir")
                bound = full
        if not shared_disk.is_folder(full):
            if shared_disk.is_there(full):
                self.gate.make_way_for_folder(path)
            os.makedirs(full, mode & 0o777 | 0o700, exist_ok=True)
        self._folders[path], self._bounds[path] = full, bound

    def _error(self, error: OSError, path: str) -> DispatcherError:
        if isinstance(error, DispatcherError):
            return error
        if error.errno in _ONE_FOLDERS_TROUBLE:
            return UnwritableError(f"{path[:300]}: {error.strerror}")
        return disk_error(error, self.work_dir)


class _NoReflinkError(Exception):
    pass


def _fill_by_reflink(source: IO[bytes], descriptor: int) -> int:
    if not reflink(source.fileno(), descriptor):
        raise _NoReflinkError
    return os.fstat(descriptor).st_size


def _is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder}/")


def _check_name(name: str, path: str) -> None:
    if name in ("", ".", "..", RECORD_FOLDER) or path.startswith("/"):
        raise ConfigError(f"a result named {path!r} would land outside the work dir's own files")
