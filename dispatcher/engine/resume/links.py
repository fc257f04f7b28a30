"""Tasks' folders that are reached through links."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections import Counter
from collections.abc import Sequence

from dispatcher.errors import MissingFileError
from dispatcher.helpers import paths, shared_disk

_MANY_FOLDERS = 200


class Links:
    def __init__(self, root: str) -> None:
        self._root = root
        self._real = {".": root}  # Where each link, and each folder above a task's, really is.
        self._looks: Counter[str] = Counter()
        self._in_folder: dict[str, set[str]] = {}  # The names of the links in it.
        self._has_any = False

    def require_targets(self, folders: Sequence[str]) -> None:
        """This comes first. A link that leads nowhere is let be within the work dir, where a task may make its end."""
        for index, folder in enumerate(folders):
            if "/" not in folder and not self._is_link(self._root, folder):
                continue
            try:
                self._follow(folder)
            except MissingFileError as error:
                raise MissingFileError(f"task {index}: {error}") from None

    def aliases(self, folders: Sequence[str]) -> dict[str, str]:
        first: dict[str, str] = {}
        distinct = dict.fromkeys(folders) if self._has_any else ()
        return {each: other for each in distinct if (other := first.setdefault(self._follow(each), each)) != each}

    def linked(self, folders: Sequence[str]) -> list[str]:
        distinct = dict.fromkeys(folders) if self._has_any else ()
        return [each for each in distinct if each != "." and self._follow(each) != f"{self._root}/{each}"]

    def _follow(self, folder: str) -> str:
        """Where the folder really is."""
        if folder in self._real:
            return self._real[folder]
        for each in reversed(list(itertools.takewhile(lambda each: each not in self._real, paths.above(folder)))):
            self._real[each] = self._step_to(each)
        return self._step_to(folder)

    def _step_to(self, folder: str) -> str:
        real_parent, name = self._real[paths.parent(folder)], folder.rpartition("/")[2]
        path = f"{real_parent}/{name}"
        if self._is_link(real_parent, name):
            path, self._has_any = os.path.realpath(path), True
            if not shared_disk.status_of(path) and not path.startswith(f"{self._root}/"):
                raise MissingFileError(f"{folder} is a link to {path}, which is not there")
            self._real[folder] = path
        return path

    def _is_link(self, parent: str, name: str) -> bool:
        """One listing costs less than a look at each of many names."""
        if parent in self._in_folder:
            return name in self._in_folder[parent]
        self._looks[parent] += 1
        if self._looks[parent] == _MANY_FOLDERS:
            with contextlib.suppress(OSError), os.scandir(parent) as found:
                self._in_folder[parent] = {each.name for each in found if each.is_symlink()}
        return shared_disk.is_link(f"{parent}/{name}")
