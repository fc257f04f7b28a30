"""The base of services that offer no channel to a running job."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from dispatcher.contexts.local import LocalContext
from dispatcher.contexts.transfer import Inbox, Outbox
from dispatcher.helpers import paths
from dispatcher.helpers.disk import remove_tree, sync_files
from dispatcher.model import Parcel, Run, Want

COMMON_COPIES = (
    "common"  # In the run's folder. Below it, by tree and job hash, are the common outputs that each job wrote.
)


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

    def get(self, run: Run, wants: Sequence[Want], inbox: Inbox) -> list[list[str]]:
        """If several jobs have handed back one common output, each copy comes ahead of the tree's."""
        for want in (each for each in wants if not each.tag):
            copies: dict[str, list[Path]] = defaultdict(list)
            for job in Path(self.run_path(run), COMMON_COPIES, want.tree).glob("*"):
                for name in {name for each in want.patterns for name, _ in paths.expand(str(job), each)}:
                    copies[name] += [] if name.endswith("/") else [job / name]
            for name, files in (each for each in copies.items() if len(each[1]) > 1):
                inbox.gate.note_several_writers([name])
                for file in sorted(files):
                    inbox.copy(name, str(file))
        return super().get(run, wants, inbox)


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
