"""Where a work dir's records are: in its `.dispatcher/`, or in a folder of its own under `DISPATCHER_RECORD_ROOT`.

The variable only says where new records go. Every root that this user has used is searched whether or not it is set,
so that no run is lost from sight by a change of shell.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from dispatcher.errors import ConfigError, FileError, RecordError
from dispatcher.helpers import log, shared_disk
from dispatcher.helpers.digests import fingerprint
from dispatcher.helpers.disk import disk_errors, sync_if_possible, write_whole
from dispatcher.helpers.folder_identity import inode_of, lasting_identity_of, shows_birth
from dispatcher.helpers.paths import RECORD_FOLDER

VARIABLE = "DISPATCHER_RECORD_ROOT"
_LABEL = "work-dir.json"
_OUTSIDE = re.compile(r"[0-9a-f]{12}-[0-9a-f]{8}")  # The work dir's identity, and a digest of its first path.


class Label(NamedTuple):
    """Whose a folder under a root is."""

    path: str  # Where the work dir was when a record was last written.
    identity: str
    inode: int = 0
    shows_birth: bool = False

    @classmethod
    def of(cls, work_dir: Path) -> Label:
        return cls(str(work_dir), lasting_identity_of(work_dir), inode_of(work_dir), shows_birth(work_dir))

    def is_like(self, other: Label) -> bool:
        """Two hosts may see one folder with and without its time of birth."""
        return self.identity == other.identity or (self.inode == other.inode and self.shows_birth != other.shows_birth)

    def is_current(self) -> bool:
        """Whether that very work dir is still there."""
        try:
            return self.is_like(Label.of(Path(self.path)))
        except OSError:
            return False


class Folders:
    """The roots as they were when this was made. One serves a whole search, which then lists each root once."""

    def __init__(self) -> None:
        self._by_identity: dict[str, list[Path]] = defaultdict(list)
        for root in _roots():
            for name in filter(_OUTSIDE.fullmatch, _listing(root)):
                self._by_identity[name.partition("-")[0]].append(root / name)

    def of(self, work_dir: Path) -> list[Path]:
        """Those that exist, the one in the work dir first."""
        inside = work_dir / RECORD_FOLDER
        found = [inside] if shared_disk.is_folder(inside) else []
        if self._by_identity and shared_disk.is_folder(work_dir):
            with disk_errors(work_dir):
                own = Label.of(work_dir)
                alike = self._by_identity.get(own.identity) or [
                    folder for folder, label in self._labels.items() if label.is_like(own)
                ]
                found += [folder for folder in alike if _belongs_to(folder, work_dir)]
        return found

    def for_new_records(self, work_dir: Path) -> Path:
        """It need not exist yet."""
        existing, root = self.of(work_dir), _current_root()
        if root is None or not shared_disk.is_folder(
            work_dir
        ):  # A plan may be made for a work dir that is yet to come.
            return existing[0] if existing else work_dir / RECORD_FOLDER
        if root.is_relative_to(work_dir):
            raise ConfigError(f"{VARIABLE} ({root}) is in the work dir {work_dir}: name a folder outside it")
        with disk_errors(work_dir):
            name = f"{lasting_identity_of(work_dir)}-{fingerprint(str(work_dir), 8)}"
        return next((folder for folder in existing if folder.parent == root), root / name)

    def left_behind(self) -> Iterator[tuple[Path, Label]]:
        """The folders whose work dirs are not where they were: deleted, made anew, or moved and not run since."""
        return ((folder, label) for folder, label in self._labels.items() if not label.is_current())

    @functools.cached_property
    def _labels(self) -> dict[Path, Label]:
        return {each: label for folders in self._by_identity.values() for each in folders if (label := _label_in(each))}


def is_outside(folder: Path) -> bool:
    return _OUTSIDE.fullmatch(folder.name) is not None


def make(folder: Path, work_dir: Path) -> None:
    """Have a folder ready for writing. One outside is labelled with where its work dir is now."""
    with disk_errors(folder):
        if not is_outside(folder):
            folder.mkdir(exist_ok=True)
            return
        _remember(folder.parent)
        label = Label.of(work_dir)
        if _label_in(folder) != label:
            folder.parent.mkdir(parents=True, exist_ok=True)
            folder.mkdir(0o700, exist_ok=True)  # The root may be open to more people than the work dir is.
            write_whole(folder / _LABEL, json.dumps(label._asdict()).encode() + b"\n")
            sync_if_possible(folder.parent)


def work_dir_of(folder: Path) -> Path:
    """For a record that was named by its own path."""
    label = _label_in(folder) if is_outside(folder) else None
    if label is None:
        return folder.parent
    if not label.is_current():
        raise RecordError(
            f"{folder} has the records of {label.path}, which has been moved, deleted or made anew. "
            "If it was moved, give the work dir where it is now"
        )
    return Path(label.path)


def _belongs_to(folder: Path, work_dir: Path) -> bool:
    """For a folder with the work dir's identity, which a snapshot or a folder on another disk may have too."""
    label = _label_in(folder)
    if label is None:
        return folder.name.endswith(fingerprint(str(work_dir), 8))
    return not label.is_current() or os.path.samefile(label.path, work_dir)


def _label_in(folder: Path) -> Label | None:
    try:
        return Label(**json.loads((folder / _LABEL).read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


def _current_root() -> Path | None:
    given = os.environ.get(VARIABLE, "")
    if not given:
        return None
    root = Path(os.path.expanduser(given))
    if not root.is_absolute():  # Workflow programs change their folder as they go.
        raise ConfigError(f"{VARIABLE} must be an absolute path, not {given!r}")
    return root.resolve()


def _roots() -> list[Path]:
    """The one that is set, and those that were used before."""
    current = _current_root()
    roots = {current} if current else set()
    with contextlib.suppress(OSError):  # There is no home, or no root has ever been used.
        for note in _notes().iterdir():
            if not note.name.startswith("."):
                roots.add(Path(os.fsdecode(note.read_bytes().removesuffix(b"\n"))).resolve())
    return sorted(roots)


def _listing(root: Path) -> list[str]:
    try:
        return sorted(os.listdir(root))
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise FileError(
            f"the record root {root} cannot be read ({error.strerror}), and may hold a live run. "
            f"If it is no longer in use, unset {VARIABLE} and remove {_note_of(root)}"
        ) from error


def _notes() -> Path:
    return Path(os.path.expanduser("~/.dispatcher/record-roots"))


def _note_of(root: Path) -> Path:
    return _notes() / fingerprint(str(root), 12)


_not_remembered: set[Path] = set()


def _remember(root: Path) -> None:
    if root in _not_remembered or shared_disk.is_there(_note_of(root)):
        return
    try:
        _notes().mkdir(parents=True, exist_ok=True)
        write_whole(_note_of(root), os.fsencode(root) + b"\n")
    except OSError as error:
        _not_remembered.add(root)
        log.warn(f"cannot write in {_notes()} ({error.strerror}), so these records are found only with {VARIABLE} set")
