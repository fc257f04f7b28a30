"""`superseded/`, where files go that must not pass for results and must not be lost."""

from __future__ import annotations

import errno
import itertools
import os
import re
import shutil
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from dispatcher.helpers import paths, shared_disk
from dispatcher.helpers.disk import files_below, make_folders, reflink, remove_tree, sync_files
from dispatcher.record.record import Record


class Superseded:
    def __init__(self, record: Record, name: str = "") -> None:
        self._work_dir, self._records = record.work_dir, record.folder
        self._folder = (
            record.folder / paths.SUPERSEDED / (name or f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}")
        )
        self._unsynced: list[Path] = []

    def __str__(self) -> str:
        return paths.shown(self._folder)

    def take(self, path: str) -> None:
        """Move a file or a folder out of the work dir."""
        source, target = self._work_dir / path, self._room_for(path)
        try:
            os.rename(source, target)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            self._move_across_disks(source, target)

    def _move_across_disks(self, source: Path, target: Path) -> None:
        """The original goes only once its copy would survive a power cut."""
        copying = subprocess.run(["cp", "-PRp", "--", source, target], capture_output=True, text=True, check=False)
        if copying.returncode:
            raise OSError(errno.EIO, copying.stderr.strip(), os.fspath(source))
        self._unsynced += [target, *(Path(each) for each in files_below(target) if not target.is_symlink())]
        self.sync()
        remove_tree(source)

    def keep_link(self, path: str) -> None:
        """Of a file that is about to be replaced by a rename, so that its name is never empty."""
        try:
            os.link(self._work_dir / path, self._room_for(path), follow_symlinks=False)
        except OSError:  # Another disk, or one without links.
            self.keep_copy(path, f"{self._work_dir}/{path}")

    def keep_copy(self, path: str, source: str) -> str:
        """Returns where it is. It is on the disk itself only after `sync`."""
        target = self._room_for(path)
        draft = target.with_name(paths.partial_name("copy"))
        with open(source, "rb") as original, open(draft, "wb") as copy:
            if not reflink(original.fileno(), copy.fileno()):
                shutil.copyfileobj(original, copy, 1 << 20)
        shutil.copystat(source, draft)
        os.replace(draft, target)
        self._unsynced.append(target)
        return str(target)

    def sync(self) -> None:
        above = {folder for each in self._unsynced for folder in each.parents if folder.is_relative_to(self._records)}
        plain = [each for each in (*self._unsynced, *above) if not each.is_symlink()]
        sync_files(self._records, (str(each.relative_to(self._records)) for each in plain))
        self._unsynced.clear()

    def files(self) -> Iterator[tuple[str, str]]:
        """Where each of its files was in the work dir, and where it is."""
        for each in files_below(self._folder):
            yield re.sub(r"^again-\d+/", "", each.path.removeprefix(f"{self._folder}/")), each.path

    def drop(self, file: str) -> None:
        """With the folders that are then empty."""
        os.unlink(file)
        for folder in Path(file).parents:
            if folder == self._records:
                return
            try:
                folder.rmdir()
            except OSError:
                return

    def _room_for(self, path: str) -> Path:
        """Nothing in here is ever replaced. It is private, as the folders that its files were in may have been."""
        make_folders(self._folder, 0o700)
        folders = itertools.chain([self._folder], (self._folder / f"again-{n}" for n in itertools.count(1)))
        for target in (folder / path for folder in folders):
            try:
                make_folders(target.parent)
            except (FileExistsError, NotADirectoryError):
                continue
            if not shared_disk.is_there(target):
                break
        return target


def amount_in(record: Record) -> dict[str, object]:
    """Of all runs of the work dir."""
    sizes = [each.stat(follow_symlinks=False).st_size for each in files_below(record.folder / paths.SUPERSEDED)]
    return {"folder": str(record.folder / paths.SUPERSEDED), "files": len(sizes), "size": sum(sizes)}
