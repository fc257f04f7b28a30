"""Relative paths and file patterns, with one meaning on every context.

Listings hold `/`-separated relative names; a folder's name ends in `/`.
"""

from __future__ import annotations

import errno
import fnmatch
import glob
import os
import re
import stat
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from pathlib import Path

from dispatcher.errors import ConfigError
from dispatcher.helpers import shared_disk

_MAGIC = re.compile(r"[*?\[]")
_PLAIN = re.compile(r"\w[\w.+-]*(?:/\w[\w.+-]*)*")  # Most paths, which are canonical as they are.
_DOUBLE_STARS = re.compile(r"(?<![^/])\*\*(?:/\*\*)+(?![^/])")
_LONGEST_PATH = 1024  # On any system, a shorter one can be looked up.
_Trail = tuple[tuple[int, int], ...]  # The device and inode of the folders that a walk has come through.
_ABSOLUTE = re.compile(r"/|[A-Za-z]:/")

RECORD_FOLDER = ".dispatcher"
SUPERSEDED = "superseded"  # In that folder.
FACADE_LOG = "dpdispatcher.log"
CATCH_ALLS = (".", "*", "**", "**/*")  # Patterns that say nothing of any one file.


class InRecordFolderError(ConfigError):
    """The facade passes such a path over."""


def normalise(path: object, what: str) -> str:
    """The canonical spelling of a path that must stay below the folder it is relative to."""
    if type(path) is str and (path.isalnum() or _PLAIN.fullmatch(path)):
        return path
    text = path if isinstance(path, str) or not isinstance(path, os.PathLike) else os.fspath(path)
    if not isinstance(text, str) or "\0" in text:
        raise ConfigError(f"{what} must be a path, not {path!r}")
    slashed = text.replace("\\", "/")
    parts = [part for part in slashed.split("/") if part not in ("", ".")]
    if _ABSOLUTE.match(slashed) or ".." in parts:
        raise ConfigError(f"{what} {text!r} leaves the work dir: use a relative path without '..'")
    if RECORD_FOLDER in parts:
        raise InRecordFolderError(f"{what} {text!r} is inside {RECORD_FOLDER}, which holds the run's record")
    return "/".join(parts) or "."


def require_expanded(root: str, what: str) -> None:
    """For a local root whose variables have been expanded. One that is left is unset, or part of a real name."""
    if "$" in root and (left := re.search(r"\$\{?([A-Za-z_]\w*)", root)) and not shared_disk.is_folder(root):
        raise ConfigError(f"{what} uses ${left[1]}, which is not set")


def shown(path: Path) -> str:
    """A path as short as it can be typed from here."""
    try:
        return str(path.relative_to(os.getcwd()))
    except (ValueError, OSError):
        return str(path)


def join(folder: str, name: str) -> str:
    return name if folder == "." else f"{folder}/{name}"


def pattern_in(folder: str, pattern: str) -> str:
    """A folder's pattern as one of the work dir."""
    return folder if pattern == "." else join(glob.escape(folder) if is_glob(pattern) else folder, pattern)


def climb(folder: str, path: str, what: str) -> tuple[str, str]:
    """For a path that begins with `..`: the folder that those lead to, and the rest."""
    parts = [part for part in path.replace("\\", "/").split("/") if part not in ("", ".")]
    while parts[:1] == [".."]:
        if folder == ".":
            raise ConfigError(f"{what} {path!r} leaves the work dir")
        folder, parts = parent(folder), parts[1:]
    return folder, normalise("/".join(parts), what)


def parent(path: str) -> str:
    """The folder that a file is in. That of "a/b/", as of "a/b/c", is "a/b"."""
    return path.rpartition("/")[0] or "."


def above(path: str) -> Iterator[str]:
    """The folders that it is in, from the nearest to "."."""
    while path != ".":
        path = parent(path)
        yield path


def partial_name(owner: str) -> str:
    """The name of a file on its way in. A kill may leave one behind, which no pattern then matches."""
    return f"{RECORD_FOLDER}-{owner}.part"


def _is_ours(name: str) -> bool:
    return name == RECORD_FOLDER or (name.startswith(f"{RECORD_FOLDER}-") and name.endswith(".part"))


def is_in_ours(path: str) -> bool:
    """Whether it names the record's folder, something in it, or a file on its way in."""
    return RECORD_FOLDER in path and any(map(_is_ours, path.replace("\\", "/").split("/")))


def is_facade_log(path: str) -> bool:
    """It grows in the caller's current folder all through a run, so no folder or pattern may take it in."""
    return path.rpartition("/")[2] == FACADE_LOG


def is_cache(path: str) -> bool:
    """Python writes these whenever anybody imports a module, and they change nothing about what it does."""
    return "__pycache__" in path and "__pycache__" in path.split("/")


def is_glob(pattern: str) -> bool:
    return _MAGIC.search(pattern) is not None


def fixed_part(pattern: str) -> str:
    """The leading path that everything matching the pattern lies in."""
    magic = _MAGIC.search(pattern)
    return pattern if magic is None else pattern[: magic.start()].rpartition("/")[0] or "."


def head_of(pattern: str) -> str:
    """The text that everything matching the pattern begins with."""
    magic = _MAGIC.search(pattern)
    return "" if pattern == "." else pattern[: magic.start() if magic else None]


def select(pattern: str, names: Iterable[str]) -> list[str]:
    """The names in a listing that a pattern stands for. A name as written wins over a wildcard."""
    names = list(names)
    if pattern == ".":
        return names
    below = pattern + "/"
    literal = [name for name in names if name == pattern or name.startswith(below)]
    if literal or not is_glob(pattern):
        return literal
    wanted = _parts_of(pattern)
    return [name for name in names if _matches(wanted, name.split("/"))]


def simplified(pattern: str) -> str:
    """With the same meaning: `**/**` is `**`."""
    return _DOUBLE_STARS.sub("**", pattern)


def _parts_of(pattern: str) -> list[str]:
    parts = simplified(pattern).split("/")
    return ["*"] if parts == ["**"] else parts


def _matches(wanted: Sequence[str], parts: Sequence[str]) -> bool:
    """Whether a path, or a folder above it, matches as in `glob`. A folder's last part is empty."""
    if wanted[-1] == "**":  # All that is in a folder.
        wanted, parts = wanted[:-1], parts[:-1]
    places = _past_double_stars(wanted, {0})
    for part in parts:
        places = _advance(wanted, places, part)
        if len(wanted) in places:
            return True
    return False


def _advance(wanted: Sequence[str], places: Iterable[int], name: str) -> set[int]:
    """The places in a pattern that a path has reached after one more name. To follow all at once takes linear time."""
    found, hidden = set(), name.startswith(".")
    for place in places if name else ():
        if place == len(wanted) or (hidden and not wanted[place].startswith(".")):
            continue
        if wanted[place] == "**":
            found.add(place)
        elif fnmatch.fnmatchcase(name, wanted[place]):
            found.add(place + 1)
    return _past_double_stars(wanted, found)


def _past_double_stars(wanted: Sequence[str], places: set[int]) -> set[int]:
    """`**` may stand for nothing."""
    return places | {place + 1 for place in places if place < len(wanted) and wanted[place] == "**"}


def covers(patterns: Iterable[str], name: str) -> bool:
    return any(select(pattern, [name]) for pattern in patterns)


def glob_in(base: str, pattern: str) -> Iterator[str]:
    """As `glob`, which recurses, takes exponential time over several `**`, and goes round in circles of links."""
    wanted = simplified(pattern).split("/")
    ahead = [(".", _past_double_stars(wanted, {0}), _Trail())]
    while ahead:
        folder, places, trail = ahead.pop()
        is_below = any(place < len(wanted) and wanted[place] == "**" for place in places)
        try:
            node = _node_of(shared_disk.status(f"{base}/{folder}"))
            if is_below and node in trail:
                continue
            parts = {wanted[place] for place in places if place < len(wanted)}
            names = os.listdir(f"{base}/{folder}") if any(map(is_glob, parts)) else parts
        except OSError as error:
            if error.errno == errno.ENAMETOOLONG:
                raise
            continue
        for name in names:
            reached, path = _advance(wanted, places, name), join(folder, name)
            only_a_folder = wanted[-1] == "**" and len(wanted) - 1 not in places
            if len(wanted) in reached and (shared_disk.is_folder if only_a_folder else shared_disk.is_there)(
                f"{base}/{path}"
            ):
                yield path
            if reached - {len(wanted)} and _may_be_a_folder(f"{base}/{path}"):
                ahead.append((path, reached, (*trail, node) if is_below else trail))


def _may_be_a_folder(path: str) -> bool:
    return shared_disk.is_folder(path) or len(os.fsencode(path)) >= _LONGEST_PATH


def _node_of(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def expand(
    base: str,
    pattern: str,
    skip: Container[tuple[int, int]] = (),
    globber: Callable[[str, str], Iterable[str]] = glob_in,
) -> Iterator[tuple[str, os.stat_result]]:
    """The files and folders under `base` that a pattern stands for, following links.

    `skip` holds the (device, inode) of folders to leave out.
    """
    try:
        found = [(pattern, shared_disk.status(f"{base}/{pattern}"))]
    except (FileNotFoundError, NotADirectoryError):
        matches = globber(base, pattern) if is_glob(pattern) else []
        found = list(_existing(base, sorted(each for each in matches if not any(map(_is_ours, each.split("/"))))))
    walked = set()
    for name, status in found:
        for each in _walk(base, name, status, skip) if f"{name}/" not in walked else ():
            if each[0].endswith("/"):
                walked.add(each[0])
            yield each


def absent(base: str, patterns: Iterable[str]) -> list[str]:
    """The patterns that match nothing under `base`."""
    return [each for each in patterns if each != "." and next(expand(base, each), None) is None]


def _existing(base: str, names: Iterable[str]) -> Iterator[tuple[str, os.stat_result]]:
    for name in names:
        try:
            yield name, shared_disk.status(f"{base}/{name}")
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):  # Such a link has no content to move.
                raise


def _walk(
    base: str, top: str, top_status: os.stat_result, skip: Container[tuple[int, int]]
) -> Iterator[tuple[str, os.stat_result]]:
    ahead = [(top, top_status, _Trail())]
    while ahead:
        name, status, trail = ahead.pop()
        if stat.S_ISREG(status.st_mode):
            yield name, status
        elif stat.S_ISDIR(status.st_mode) and (node := _node_of(status)) not in skip and node not in trail:
            if name != ".":
                yield name + "/", status
            children = sorted(join(name, each) for each in os.listdir(f"{base}/{name}") if not _is_ours(each))
            below = (*trail, node)
            ahead += [(*child, below) for child in _existing(base, reversed(children))]


def shared_folders(folders: Iterable[str]) -> set[str]:
    """Those of the folders that occur twice, or lie in or around another."""
    counts = Counter(folders)
    shared = {folder for folder, count in counts.items() if count > 1}
    parents = {".", *(parent(folder) for folder in counts if "/" in folder)}
    around = {nearest: counts.keys() & {nearest, *above(nearest)} for nearest in parents}
    if any(around.values()):
        for folder in counts.keys() - {"."}:
            if others := around[parent(folder)]:
                shared.update(others, [folder])
    return shared
