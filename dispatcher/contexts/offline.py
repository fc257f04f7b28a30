"""The base of services that offer no channel to a running job."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from dispatcher.contexts.local import LocalContext
from dispatcher.contexts.transfer import Outbox
from dispatcher.helpers.disk import remove_tree, sync_files
from dispatcher.model import Parcel, Run


class OfflineContext(LocalContext):
    """The run's folder is a local copy, beside the record.

    A plug-in sends each job all that it needs in `ship`. When the job has ended, its machine's
    `receive` unpacks what came back under `run_path` (events and tags) and `tree_path` (results),
    where the engine finds it as on a shared disk. Jobs cannot write their claims, so only
    the machine's look-up by name prevents duplicates.
    """

    needs_remote_root = False
    live = False
    lags = False

    def run_path(self, run: Run) -> str:
        return str(run.local_folder)

    def put(self, run: Run, parcels: Sequence[Parcel], outbox: Outbox) -> None:
        """Inputs travel with each job."""


def move_into(root: Path, moves: Iterable[tuple[Path, Path]]) -> None:
    """Merge each source that exists into its target under `root`, by renaming.

    Each move is durable before the next begins, and all can be repeated after a crash.
    """
    for source, target in moves:
        if source.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            sync_files(root, [os.path.relpath(path, root) for path in _merge(source, target)])


def _merge(top: Path, top_target: Path) -> Iterator[Path]:
    ahead = [(top, top_target)]
    while ahead:
        source, target = ahead.pop()
        if source.is_dir():
            if not target.is_dir():
                target.unlink(missing_ok=True)
                target.mkdir(exist_ok=True)
            ahead += [(source / name, target / name) for name in os.listdir(source)]
        else:
            if target.is_dir():
                remove_tree(target)
            os.replace(source, target)  # Never written in place: the old file may be linked into the work dir.
        yield target
