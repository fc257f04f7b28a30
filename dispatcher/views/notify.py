"""Handing a run's summary to the command in `DISPATCHER_NOTIFY`."""

from __future__ import annotations

import contextlib
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

from dispatcher.errors import DispatcherError
from dispatcher.helpers import log

PATIENCE = 60


@contextlib.contextmanager
def of_errors(work_dir: Path, name: str | None) -> Iterator[None]:
    try:
        yield
    except DispatcherError as error:
        send(work_dir, name, str(error))
        raise


def send(work_dir: Path, name: str | None, summary: str) -> None:
    """A command that fails changes nothing about the run."""
    if not (command := os.environ.get("DISPATCHER_NOTIFY", "").strip()):
        return
    text = f"{work_dir}{f' ({name})' if name else ''}: {summary}\n".encode(errors="replace")
    try:
        status = subprocess.run(command, shell=True, input=text, timeout=PATIENCE, check=False).returncode
    except (OSError, subprocess.TimeoutExpired) as error:
        log.warn(f"the command in DISPATCHER_NOTIFY did not finish: {type(error).__name__}")
        return
    if status:
        log.warn(f"the command in DISPATCHER_NOTIFY exited with {status}")
