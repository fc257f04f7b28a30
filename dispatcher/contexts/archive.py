"""Tar archives as streams, in constant memory."""

from __future__ import annotations

import io
import itertools
import posixpath
import tarfile
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO, TYPE_CHECKING, NamedTuple

from dispatcher.contexts.transfer import BLOCK, Inbox, Outbox
from dispatcher.errors import UnknownOutcomeError
from dispatcher.helpers import paths
from dispatcher.model import Input, Want

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

SAMPLE = 256 << 10


class Entry(NamedTuple):
    name: str  # A folder's ends in "/".
    size: int = 0
    blocks: Iterable[bytes] = ()
    mode: int = 0o644
    mtime_ns: int | None = None  # By default, now.


def of_input(name: str, folder: str, file: Input, outbox: Outbox) -> Entry:
    if name.endswith("/"):
        return Entry(name, mode=outbox.folder_mode(paths.join(folder, file.path)))
    status = outbox.status(folder, file)
    return Entry(name, file.size, outbox.blocks(folder, file), status.st_mode, status.st_mtime_ns)


def pack(entries: Iterable[Entry]) -> Iterator[bytes]:
    """The archive in blocks of a size worth a system call."""
    pending = bytearray()
    for entry in entries:
        pending += header_of(entry)
        for block in itertools.chain(entry.blocks, [padding(entry.size)]):
            pending += block
            if len(pending) >= BLOCK:
                yield bytes(pending)
                pending.clear()
    yield bytes(pending) + bytes(2 * tarfile.BLOCKSIZE)


def size_of(entries: Iterable[Entry]) -> int:
    """Of what `pack` would give. No content is read."""
    padded = (len(header_of(entry)) + entry.size + -entry.size % tarfile.BLOCKSIZE for entry in entries)
    return sum(padded) + 2 * tarfile.BLOCKSIZE


def padding(size: int) -> bytes:
    """What follows content of this size."""
    return bytes(-size % tarfile.BLOCKSIZE)


def header_of(entry: Entry) -> bytes:
    """GNU's format, in which a name is plain bytes, after a POSIX header for the fraction of the time."""
    info = tarfile.TarInfo(entry.name)
    seconds, fraction = divmod(max(0, entry.mtime_ns or 0), 10**9)
    info.size, info.mtime = entry.size, int(time.time()) if entry.mtime_ns is None else seconds
    info.type = tarfile.DIRTYPE if entry.name.endswith("/") else tarfile.REGTYPE
    info.mode = entry.mode & 0o755  # For root, tar ignores the umask.
    header = info.tobuf(tarfile.GNU_FORMAT, "utf-8", "surrogateescape")
    if not fraction:
        return header
    field = b" mtime=%d.%09d\n" % (seconds, fraction)
    record = b"%d%b" % (len(field) + 2, field)  # It begins with its own length, which has two digits.
    extended = tarfile.TarInfo("PaxHeader")
    extended.type, extended.size = tarfile.XHDTYPE, len(record)
    return extended.tobuf(tarfile.USTAR_FORMAT) + record.ljust(tarfile.BLOCKSIZE, b"\0") + header


def squeeze(blocks: Iterable[bytes], allowed: bool) -> tuple[bool, Iterable[bytes]]:
    """Whether gzip pays, going by the first block, and the stream compressed if so.

    A stream of one block comes back as a list, which can be sent without waiting to hear that it is wanted.
    """
    rest = iter(blocks)
    head = list(itertools.islice(rest, 2))
    sample = head[0][-SAMPLE:] if head else b""
    pays = allowed and len(sample) >= SAMPLE // 8 and len(zlib.compress(sample, 1)) <= 0.6 * len(sample)
    stream = _gzip(itertools.chain(head, rest)) if pays else itertools.chain(head, rest)
    return pays, list(stream) if len(head) < 2 else stream


def _gzip(blocks: Iterable[bytes]) -> Iterator[bytes]:
    compressor = zlib.compressobj(1, wbits=31)
    yield from map(compressor.compress, blocks)
    yield compressor.flush()


class BlockReader(io.RawIOBase):
    """Blocks as a file to read from."""

    def __init__(self, blocks: Iterable[bytes]) -> None:
        self._blocks = iter(blocks)
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: WriteableBuffer) -> int:
        while not self._rest:
            block = next(self._blocks, None)
            if block is None:
                return 0
            self._rest = memoryview(block)
        view = memoryview(buffer)
        size = min(len(view), len(self._rest))
        view[:size] = self._rest[:size]
        self._rest = self._rest[size:]
        return size


def reader(blocks: Iterable[bytes]) -> IO[bytes]:
    return io.BufferedReader(BlockReader(blocks), 1 << 16)


def members(stream: IO[bytes], several: bool = False) -> Iterator[tuple[str, tarfile.TarInfo, IO[bytes] | None]]:
    """Each file and folder of a plain or compressed archive, by its name in a listing; or of `several` in a row."""
    with tarfile.open(fileobj=stream, mode="r|*", bufsize=1 << 16, encoding="utf-8", ignore_zeros=several) as archive:
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]
            name = posixpath.normpath(member.name)
            if member.isdir():
                yield name + "/", member, None
            elif member.isreg() or member.islnk():
                yield name, member, archive.extractfile(member) if member.isreg() else None


def unpack(
    stream: IO[bytes],
    inbox: Inbox,
    destination: Callable[[str], str | None],
    several: bool = False,
    logs: Mapping[str, tuple[Want, str]] | None = None,
) -> list[str]:
    """Hand over each member that `destination` gives a path in the work dir, and return their names.

    `logs` has the want and the name for the members that are logs.
    """
    taken: dict[str, str] = {}
    try:
        for name, member, content in members(stream, several):
            mtime_ns = int(member.mtime * 10**9)
            if logs and name in logs and content:
                inbox.logs.take(*logs[name], content, member.size, mtime_ns)
                continue
            path = destination(name)
            if path is None:
                continue
            if member.isdir():
                inbox.folder(path, member.mode)
            elif content is not None:
                if not inbox.has(path):
                    inbox.write(path, content, member.size, mode=member.mode, mtime_ns=mtime_ns)
            elif twin := taken.get(posixpath.normpath(member.linkname)):
                # tar stores a file that it meets twice, as through a link, only once.
                if twin != path:
                    with open(inbox.content_of(twin), "rb") as original:
                        inbox.write(path, original, None, mode=member.mode, mtime_ns=mtime_ns)
            else:
                continue
            taken[name] = path
    except (tarfile.TarError, EOFError, zlib.error) as error:
        raise UnknownOutcomeError(f"an archive broke off: {error}") from None
    return list(taken)
