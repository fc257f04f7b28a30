"""Inputs that their tasks rewrite, as they were. With them a task can start afresh, after a failure or an edit."""

from __future__ import annotations

import contextlib
import os
import shutil
import threading
from collections.abc import Container, Iterable

from dispatcher.engine.ledger.ledger import is_as_hashed
from dispatcher.helpers import paths, shared_disk
from dispatcher.helpers.disk import disk_errors, files_below, make_folders
from dispatcher.helpers.mentions import mentions_in
from dispatcher.model import Input, TaskSpec
from dispatcher.record.record import Record

SMALL = 64 << 20
SMALL_IF_SWEPT_IN = 1 << 20  # By an output such as `*`, which most often leaves it alone.


class Originals:
    def __init__(self, record: Record) -> None:
        self._work_dir, self._folder = record.work_dir, record.folder / "originals" / record.path.stem

    def keep_for(self, spec: TaskSpec) -> None:
        """Before a task that has the user's own files starts."""
        named = {*spec.writes, *map(os.path.normpath, mentions_in(spec.steps).written)} if spec.inputs else ()
        for file in (each for each in spec.inputs if each.digest):
            if file.path in named or (file.size <= SMALL_IF_SWEPT_IN and paths.covers(spec.writes, file.path)):
                self.keep(f"{self._work_dir}/{spec.folder}/{file.path}", [file])

    def keep(self, path: str, hashed: Iterable[Input]) -> None:
        for file in hashed:
            if file.size <= SMALL and not self.has(file) and is_as_hashed(path, [file]):
                with disk_errors(self._folder):
                    make_folders(self._folder, 0o700)
                    draft = self._folder / paths.partial_name(str(threading.get_ident()))  # Each site has a thread.
                    os.replace(shutil.copy2(path, draft), self._folder / file.digest)

    def has(self, file: Input) -> bool:
        return bool(file.digest) and is_as_hashed(f"{self._folder}/{file.digest}", [file])

    def put_back(self, file: Input, path: str) -> None:
        target = self._work_dir / path
        make_folders(target.parent)
        draft = shutil.copy2(self._folder / file.digest, target.with_name(paths.partial_name("copy")))
        os.chmod(draft, shared_disk.status(draft).st_mode & ~0o100 | 0o100 * file.executable)
        os.replace(draft, target)

    def keep_only(self, digests: Container[str]) -> None:
        for each in [each for each in files_below(self._folder) if each.name not in digests]:
            os.unlink(each.path)
        for folder in (self._folder, self._folder.parent):
            with contextlib.suppress(OSError):
                folder.rmdir()

    def __bool__(self) -> bool:
        return shared_disk.is_folder(self._folder)
