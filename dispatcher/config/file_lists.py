"""Lists of files as users give them: one path, several, or none."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable
from typing import Any

from dispatcher.config.loadable import File
from dispatcher.errors import ConfigError
from dispatcher.helpers import paths


def as_list(files: Iterable[File] | File | None) -> list[File]:
    if type(files) is list:  # The usual case, without the slower checks below.
        return files.copy()
    if files is None:
        return []
    if isinstance(files, (str, os.PathLike)):
        return [files]
    if not isinstance(files, Iterable):
        raise ConfigError(f"expected a list of files, got {files!r}")
    return list(files)


def as_text(files: Iterable[File]) -> list[str]:
    listed: list[Any] = as_list(files)
    for each in listed:
        if type(each) is not str:
            return [*map(os.fspath, listed)]
    return listed


def as_tuple(files: Iterable[File] | File | None) -> tuple[Any, ...]:
    return tuple(files if type(files) is list else as_list(files))


def patterns_of(files: Iterable[File] | File | None, what: str) -> tuple[str, ...]:
    listed = as_tuple(files)
    try:
        return _patterns(listed, what)
    except TypeError:  # It holds something that cannot be hashed.
        raise ConfigError(f"{what} must hold paths, got {list(listed)!r}") from None


@functools.lru_cache(maxsize=64)  # A sweep repeats the same few lists; they also share memory this way.
def _patterns(files: tuple[File, ...], what: str) -> tuple[str, ...]:
    if "" in files:
        raise ConfigError(f"{what} has an empty entry")
    return tuple(sorted({paths.normalise(each, f"{what} entry") for each in files}))
