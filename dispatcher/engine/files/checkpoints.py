"""Sending a task's unit out again: its checkpoint and its outputs so far, which count only together."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from dispatcher.engine.ledger.digests import Hasher
from dispatcher.helpers import log
from dispatcher.helpers.disk import disk_errors
from dispatcher.helpers.shared_disk import status_of
from dispatcher.model import Input
from dispatcher.record.rows import TaskState


def as_inputs(work_dir: Path, task: TaskState, is_read: bool) -> tuple[Input, ...]:
    """The unit that is at home, as it is now; nothing unless it is whole. Only if it `is_read` is it hashed."""
    folder = f"{work_dir}/{task.spec.folder}"
    found = {name: status_of(f"{folder}/{name}") for name, _ in task.checkpoint.home if not name.endswith("/")}
    lacking = [name for name, status in found.items() if status is None]
    if lacking or (task.stepped_in and not task.has_steps):
        what = log.some(lacking) if lacking else "what its earlier steps made"
        log.warn(f"{task.spec.folder} cannot go on from the checkpoint here, as {what} is gone")
        return ()
    with disk_errors(work_dir):
        return tuple(
            Hasher().describe(f"{folder}/{name}", name, status) if is_read else Input(name, "", 0, 0, False)
            for name, status in found.items()
            if status
        )


def laid_over(inputs: Iterable[Input], checkpoint: Iterable[Input]) -> tuple[Input, ...]:
    return tuple({each.path: each for each in (*inputs, *checkpoint)}.values())
