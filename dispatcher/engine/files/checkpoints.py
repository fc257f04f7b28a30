"""A task's checkpoint files in the work dir: sending them out again, and clearing an old version's away."""

from __future__ import annotations

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from dispatcher.engine.files.superseded import Superseded
from dispatcher.engine.session import Session, until_next_admission
from dispatcher.helpers import log, paths
from dispatcher.helpers.disk import digest_of_file, disk_errors, stamp_of
from dispatcher.model import Input, TaskSpec
from dispatcher.record.rows import TaskState


def as_inputs(work_dir: Path, task: TaskState) -> tuple[Input, ...]:
    """Those that came home, as they are now."""
    found = []
    for name, _ in task.checkpoint.home:
        path = f"{work_dir}/{task.spec.folder}/{name}"
        with disk_errors(work_dir), contextlib.suppress(FileNotFoundError, IsADirectoryError):
            status = os.stat(path)
            found.append(
                Input(name, digest_of_file(path), status.st_size, stamp_of(status), bool(status.st_mode & 0o100))
            )
    return tuple(found)


def laid_over(inputs: Iterable[Input], checkpoint: Iterable[Input]) -> tuple[Input, ...]:
    return tuple({each.path: each for each in (*inputs, *checkpoint)}.values())


def left_by(earlier: TaskSpec, spec: TaskSpec) -> list[str]:
    """The checkpoints of an earlier task in the folder. What another stage has made as a result is fair to read."""
    return [each for each in earlier.checkpoints if earlier.steps == spec.steps or each not in earlier.results]


class OldCheckpoints:
    """In place, a task would go on from what an earlier version, command or run left, and hand that back as its own."""

    def __init__(self, session: Session) -> None:
        self._session, self._work_dir = session, session.request.work_dir

    def clear_for(self, tasks: Iterable[TaskState]) -> None:
        """Just before they are submitted, by when their old versions have stopped writing."""
        superseded, moved = Superseded(self._session.record), []
        for spec in (task.spec for task in tasks if task.spec.checkpoints and task.job is None):
            patterns = {each for earlier in self._earlier.get(spec.folder, ()) for each in left_by(earlier, spec)}
            with disk_errors(self._work_dir):
                found = {name for each in patterns for name, _ in paths.expand(f"{self._work_dir}/{spec.folder}", each)}
                for name in sorted(found.difference(spec.forward)):
                    if not name.endswith("/") and paths.covers(spec.checkpoints, name):
                        moved.append(paths.join(spec.folder, name))
                        superseded.take(moved[-1])
        if moved:
            log.warn(f"moved the checkpoint of an earlier version to {superseded}: {log.some(moved)}")

    @until_next_admission
    def _earlier(self) -> dict[str, set[TaskSpec]]:
        """By folder: every task with checkpoints that the work dir has ever submitted, and that is not listed now."""
        ours, found = self._session.state, defaultdict(set)
        for state in (ours, *self._session.neighbours()):
            for task in (each for each in state.versions if each.job and each.spec.checkpoints):
                if state is not ours or not task.is_listed:
                    found[task.spec.folder].add(task.spec)
        return dict(found)
