"""What the other modules need from the local disk: classed errors, digests, and durability."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import filecmp
import hashlib
import itertools
import os
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from dispatcher.errors import DispatcherError, FileError, TryLaterError
from dispatcher.helpers import shared_disk

_READ_SIZE = 64 << 10
_SYNC_FILE_RANGE_WRITE = 2
_FEW_FILES = 32  # With more, syncing the whole disk is quicker than syncing each.
_NAMES_AT_ONCE = 5000
_MOUNT_IS_AWAY = (errno.ESTALE, errno.ENOTCONN, errno.ETIMEDOUT, errno.EHOSTDOWN)
_FICLONE = 0x40049409


def disk_error(error: OSError, where: object) -> DispatcherError:
    if error.errno in _MOUNT_IS_AWAY:
        return TryLaterError(f"{error.filename or where}: {error.strerror}")
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return FileError(f"the disk that holds {where} is full ({error.strerror}): make room and run it again")
    if error.errno == errno.ENAMETOOLONG:
        limits = (
            f"{os.pathconf('/', 'PC_NAME_MAX')} bytes for a name, and {os.pathconf('/', 'PC_PATH_MAX'):,} for a path"
        )
        return FileError(f"{str(error.filename or where)[:150]}...: {error.strerror}; the limits are {limits}")
    return FileError(f"{error.filename or where}: {error.strerror or error}")


@contextlib.contextmanager
def disk_errors(where: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(error, DispatcherError):
            raise
        raise disk_error(error, where) from error


def write_all(descriptor: int, data: bytes) -> None:
    done = os.write(descriptor, data)
    while done < len(data):
        done += os.write(descriptor, data[done:])


def create_anew(path: str, mode: int) -> int:
    """A descriptor of a new file. One that is there is removed first, as it may be a link to somebody's original."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    try:
        return os.open(path, flags, mode)
    except FileExistsError:
        os.unlink(path)
        return os.open(path, flags, mode)


def make_folders(path: str | Path, mode: int = 0o777) -> None:
    """As `os.makedirs`, which recurses, and so fails at about a thousand levels."""
    missing = itertools.takewhile(lambda folder: not folder.is_dir(), itertools.chain([Path(path)], Path(path).parents))
    for folder in reversed(list(missing)):
        folder.mkdir(mode if folder == Path(path) else 0o777, exist_ok=True)


def files_below(folder: str | Path) -> Iterator[os.DirEntry[str]]:
    """All but the folders, following no link."""
    return (each for each in all_below(folder) if not each.is_dir(follow_symlinks=False))


def all_below(
    folder: str | Path, but: Callable[[os.DirEntry[str]], bool] = lambda _: False
) -> Iterator[os.DirEntry[str]]:
    """Following no link. What `but` names is left out, with all that is in it."""
    ahead = [os.fspath(folder)]
    while ahead:
        with contextlib.suppress(OSError), os.scandir(ahead.pop()) as found:
            for each in itertools.filterfalse(but, found):
                if each.is_dir(follow_symlinks=False):
                    ahead.append(each.path)
                yield each


def remove_tree(path: str | Path) -> None:
    """What there is of it. `shutil.rmtree` recurses too."""
    subprocess.run(["rm", "-rf", "--", path], capture_output=True, check=False)


def write_whole(path: Path, data: bytes) -> None:
    """Even after a power cut, the file has all of its old content or all of the new."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    with open(draft, "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    os.replace(draft, path)
    sync_if_possible(path.parent)


def reflink(source: int, target: int) -> bool:
    """Give a file the blocks of another, until one of them is written to, if the disk can."""
    if sys.platform != "linux":
        return False
    import fcntl

    try:
        fcntl.ioctl(target, _FICLONE, source)
    except OSError:
        return False
    return True


_SPREAD = 10**18 + 9  # Inodes that are close must not make up for times that are.


def stamp_of(status: os.stat_result) -> int:
    # With the change time too: `cp -p` and `touch -r` put an old modification time on new content.
    # With the inode: files that were written in one tick have the same times, and a link or `mv` may exchange them.
    return (status.st_mtime_ns + status.st_ctime_ns + status.st_ino * _SPREAD) % 2**63


def digest_of(hasher: hashlib._Hash) -> str:
    return hasher.hexdigest()[:32]


def digest_of_file(path: str) -> str:
    hasher = hashlib.sha256()
    descriptor = os.open(path, os.O_RDONLY)
    try:
        while block := os.read(descriptor, _READ_SIZE):
            hasher.update(block)
    finally:
        os.close(descriptor)
    return digest_of(hasher)


def is_equal(one: str, other: str) -> bool:
    filecmp.clear_cache()  # It goes by names and times, and an incoming file's name is used again and again.
    return shared_disk.is_file(one) and shared_disk.is_file(other) and filecmp.cmp(one, other, shallow=False)


def boot_id() -> str:
    """Changes when this machine restarts, which is when unsynced files can be lost."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return ""


def sync_files(work_dir: Path, names: Iterable[str]) -> None:
    """Make sure that these files, and their names, would survive a power cut."""
    remaining, synced_disks = iter(names), set[int]()
    while files := set(itertools.islice(remaining, _NAMES_AT_ONCE)):
        folders = {os.path.dirname(name.rstrip("/")) for name in files}
        if len(files) + len(folders) <= _FEW_FILES or not _sync_disks(work_dir, folders, synced_disks):
            _sync_each(work_dir, files | folders)


def _sync_each(work_dir: Path, names: Iterable[str]) -> None:
    for name in names:
        if (work_dir / name).is_dir():
            sync_if_possible(work_dir / name)
            continue
        with contextlib.suppress(FileNotFoundError, PermissionError), _opened(work_dir / name) as descriptor:
            os.fsync(descriptor)


def _sync_disks(work_dir: Path, folders: Iterable[str], synced: set[int]) -> bool:
    """Each disk that one of the folders is on: a task's folder may be a link to another. Says whether that worked."""
    sync_disk = getattr(ctypes.CDLL(None, use_errno=True), "syncfs", None) if sys.platform == "linux" else None
    if sync_disk is None:
        return False
    for name in folders:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            device = shared_disk.status(f"{work_dir}/{name}").st_dev
            if device not in synced:
                with _opened(work_dir / name) as descriptor:
                    if sync_disk(descriptor):
                        return False
                synced.add(device)
    return True


def begin_writing_out(descriptor: int) -> None:
    """So that a later sync has less to wait for."""
    write_out = getattr(ctypes.CDLL(None), "sync_file_range", None) if sys.platform == "linux" else None
    if write_out:
        write_out(descriptor, ctypes.c_int64(0), ctypes.c_int64(0), _SYNC_FILE_RANGE_WRITE)


def sync_if_possible(path: Path) -> None:
    with contextlib.suppress(OSError), _opened(path) as descriptor:  # Not every file system can.
        os.fsync(descriptor)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def is_same_time(one: int, other: int) -> bool:
    """Archives keep microseconds. Some disks, and some builds of tar and find, keep only whole seconds."""
    if one % 10**9 and other % 10**9:
        return abs(one - other) < 2000
    return one // 10**9 == other // 10**9
