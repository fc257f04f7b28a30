"""The zip file that a job starts from, and the one that comes back."""

from __future__ import annotations

import calendar
import contextlib
import os
import shutil
import stat
import time
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from dispatcher.contexts.bohrium.api import JOB_OUTPUT
from dispatcher.contexts.transfer import BLOCK, Outbox
from dispatcher.errors import ConfigError, RemoteError
from dispatcher.helpers import log, paths
from dispatcher.helpers.digests import fingerprint
from dispatcher.helpers.disk import make_folders
from dispatcher.model import Input, Launch

FOLDER = "dispatcher-job"  # The run's folder as a job sees it, inside its working folder.
RETURNED = ("early", "tree", "saved", "checkpoints", "tags", "events")  # In the order in which they may be believed.
OUT_FILES = [JOB_OUTPUT, *(f"{FOLDER}/{each}" for each in RETURNED)]
_SAMPLE = 64 << 10
_UTF8_NAME = 0x800


class BadArchiveError(RemoteError):
    """A result archive came whole, and cannot be read."""


def inputs_of(launch: Launch) -> dict[str, tuple[str, Input]]:
    """Each input and the folder that it is relative to, by its path in the work dir."""
    owners = [(".", launch.common)]
    for member in launch.jobs[launch.name]:
        owners += [(".", member.supply.brought), (member.spec.folder, member.spec.inputs)]
    return {paths.join(folder, file.path): (folder, file) for folder, files in owners for file in files}


def digest(launch: Launch) -> str:
    files = {name: content.decode("latin-1") for name, content in launch.files.items()}
    return fingerprint([files, [(name, file.digest, file.executable) for name, (_, file) in inputs_of(launch).items()]])


def pack(target: Path, launch: Launch, outbox: Outbox, saved: Iterable[Path]) -> None:
    inputs = inputs_of(launch)
    for name in inputs:
        _check_name(name)
    # Whether the platform keeps modes and times is not known, so the job sets them itself.
    files = {name: outbox.status(folder, file) for name, (folder, file) in inputs.items() if not name.endswith("/")}
    attributes = "".join(f"{each.st_mode & 0o755:03o} {each.st_mtime:.6f} {name}\0" for name, each in files.items())
    partial = target.with_suffix(".part")
    with zipfile.ZipFile(partial, "w") as archive:
        for name, content in {**launch.files, "attributes": attributes.encode()}.items():
            _add(archive, f"{FOLDER}/{name}", len(content), iter([content]))
        for path in saved:
            _add_saved(archive, path)
        for name, (folder, each) in inputs.items():
            _add(archive, name, each.size, iter(()) if name.endswith("/") else outbox.blocks(folder, each))
    os.replace(partial, target)


def _add_saved(archive: zipfile.ZipFile, path: Path) -> None:
    """What an earlier attempt left: its folder after a finished step as a tar file, or its checkpoint as a zip file."""
    if path.suffix == ".tar":
        with path.open("rb") as file:
            _add(archive, f"{FOLDER}/restore/{path.name}", path.stat().st_size, _blocks(file))
        return
    with zipfile.ZipFile(path) as checkpoint:  # The image may have no program that unpacks it.
        for info in checkpoint.infolist():
            with checkpoint.open(info) as entry:
                _add(archive, f"{FOLDER}/restore/{path.stem}/{info.filename}", info.file_size, _blocks(entry))


def _blocks(file: IO[bytes]) -> Iterator[bytes]:
    while block := file.read(BLOCK):
        yield block


def _check_name(name: str) -> None:
    if name.partition("/")[0] in (FOLDER, JOB_OUTPUT):
        raise ConfigError(f"the input {name} has a name that Bohrium jobs use themselves: rename it")
    try:
        name.encode()
    except UnicodeEncodeError:
        raise ConfigError(f"the name of the input {name!a} is not UTF-8, which a zip file needs: rename it") from None


def _add(archive: zipfile.ZipFile, name: str, size: int, blocks: Iterator[bytes]) -> None:
    info = zipfile.ZipInfo(name, time.localtime()[:6])
    info.external_attr = (stat.S_IFDIR | 0o755 if info.is_dir() else stat.S_IFREG | 0o644) << 16
    info.file_size = size  # Decides whether the entry needs ZIP64.
    first = next(blocks, b"")
    sample = first[-_SAMPLE:]
    if len(zlib.compress(sample, 1)) < 0.6 * len(sample):
        info.compress_type = zipfile.ZIP_DEFLATED
    with archive.open(info, "w") as entry:
        entry.write(first)
        for block in blocks:
            entry.write(block)


def unpack(source: Path | IO[bytes], target: Path) -> None:
    """Extract what a job returns into a new folder, checking each file's CRC. No link is ever made."""
    refused = []
    try:
        with zipfile.ZipFile(source) as archive:
            # A zip file's times are in a zone that it does not name. They keep their order, and the newest is now.
            shift = time.time() - max((calendar.timegm(each.date_time) for each in archive.infolist()), default=0)
            for info in archive.infolist():
                name, mode = _name_of(info), info.external_attr >> 16
                parts = [part for part in name.split("/") if part not in ("", ".")]
                if name.startswith("/") or ".." in parts or stat.S_ISLNK(mode):
                    refused.append(name)
                elif parts == [JOB_OUTPUT]:
                    _extract(archive, info, target / JOB_OUTPUT, shift)
                elif len(parts) > 2 and parts[0] == FOLDER and parts[1] in RETURNED:
                    _extract(archive, info, target.joinpath(*parts[1:]), shift)
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, NotImplementedError) as error:
        raise BadArchiveError(str(error) or "it ends early") from None
    except (FileExistsError, NotADirectoryError, IsADirectoryError):
        raise BadArchiveError("it has a file and a folder of the same name") from None
    if refused:
        log.warn(f"left out of a result archive, as links or as paths that lead outside it: {log.some(refused)}")


def _name_of(info: zipfile.ZipInfo) -> str:
    """The `zip` program stores a name's bytes without saying how they are encoded."""
    if not info.flag_bits & _UTF8_NAME:
        with contextlib.suppress(UnicodeError):
            return os.fsdecode(info.orig_filename.partition("\0")[0].encode("cp437"))
    return info.filename


def _extract(archive: zipfile.ZipFile, info: zipfile.ZipInfo, path: Path, shift: float) -> None:
    if info.flag_bits & 1:
        raise BadArchiveError("it is encrypted")
    make_folders(path if info.is_dir() else path.parent)
    if not info.is_dir():
        mode = info.external_attr >> 16 & 0o777 or 0o666
        with archive.open(info) as content, open(path, "wb", opener=lambda at, how: os.open(at, how, mode)) as file:
            shutil.copyfileobj(content, file, BLOCK)
        mtime = calendar.timegm(info.date_time) + shift
        os.utime(path, (mtime, mtime))
