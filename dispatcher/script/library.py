"""The shell files that ship with the package."""

from __future__ import annotations

import functools
from pathlib import Path


@functools.cache
def load(name: str, folder: Path = Path(__file__).parent) -> str:
    """A file's text without its comment lines, and with LF line ends whatever a checkout did to them."""
    lines = (folder / name).read_text(encoding="utf-8").splitlines()
    return "\n".join(line for line in lines if line and not line.lstrip().startswith("#"))


def for_files() -> str:
    """The functions that the driver's own scripts use on a disk that it shares with jobs."""
    return f"{load('shared_disk.sh')}\n{load('files.sh')}"
