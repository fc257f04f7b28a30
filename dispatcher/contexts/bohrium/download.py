"""Bringing a job's result archive home, going on from whatever an earlier try left."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

from dispatcher.contexts.bohrium import bundle
from dispatcher.contexts.bohrium.api import Api
from dispatcher.contexts.retrying import persist
from dispatcher.helpers.disk import remove_tree


def fetch(api: Api, url: str, archive: Path, unpacked: Path, count: Callable[[int], None]) -> bool:
    """Download an archive and unpack it into a new folder; False if it is not there."""
    try:
        return _fetch(api, url, archive, unpacked, count)
    except bundle.BadArchiveError:  # The fault may be in what an earlier try left, or in how the pieces met.
        remove_tree(unpacked)
        return _fetch(api, url, archive, unpacked, count)


def _fetch(api: Api, url: str, archive: Path, unpacked: Path, count: Callable[[int], None]) -> bool:
    # A command that only looks may be doing the same beside the driver. Neither empties the file nor appends
    # to it, so both write the same bytes in the same places.
    with open(archive, "r+b", opener=lambda path, flags: os.open(path, flags | os.O_CREAT, 0o666)) as file:
        if not persist(lambda: api.download(url, file, count)):
            return False
        try:
            bundle.unpack(file, unpacked)
        except bundle.BadArchiveError:
            archive.unlink(missing_ok=True)
            raise
    return True
