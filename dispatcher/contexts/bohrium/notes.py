"""What is remembered about a run's jobs from one driver to the next: small files in its local folder."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from dispatcher.helpers.disk import disk_errors, sync_files
from dispatcher.model import Cause, Observation, Presence


class Shipment(NamedTuple):
    """A job's input archive."""

    key: str
    group: int | None = None
    reserved: str | None = None  # The job id, where that is issued before the job starts.


class Notes:
    """A job has up to four files. Messages tell users to change `.sent` and `.ended` by hand.

    `NAME.json` is its shipment. `NAME.sent` exists from just before job/add, and holds the job's id
    once that is known. `NAME.ended` holds how the job ended once its results are here; if it is
    empty, they have been given up. `NAME.stopped` has the words for an end that the platform calls a success
    and the job's script does not.
    """

    def __init__(self, run_path: str) -> None:
        self.folder = Path(run_path, "bohrium")

    def sent(self, name: str) -> Path:
        return self.folder / f"{name}.sent"

    def ended(self, name: str) -> Path:
        return self.folder / f"{name}.ended"

    def stopped(self, name: str) -> Path:
        return self.folder / f"{name}.stopped"

    def read(self, path: Path) -> str | None:
        with disk_errors(path), contextlib.suppress(FileNotFoundError):
            return path.read_text(errors="replace").strip()
        return None

    def write(self, path: Path, text: str) -> None:
        """Whole and durable: a lost note could mean a second job. A run that was cleaned gets none."""
        partial = path.with_name(f"{os.urandom(6).hex()}.part")
        with disk_errors(self.folder), contextlib.suppress(FileNotFoundError):
            self.folder.mkdir(exist_ok=True)
            with partial.open("w") as file:
                print(text, file=file, flush=True)
                os.fsync(file.fileno())
            os.replace(partial, path)
            sync_files(self.folder.parent, [f"{self.folder.name}/{path.name}", self.folder.name])

    def shipment(self, name: str) -> Shipment | None:
        fields = self._load(self.folder / f"{name}.json")
        return Shipment(**fields) if fields else None

    def shipments(self) -> list[Shipment]:
        return [each for path in self.folder.glob("*.json") if (each := self.shipment(path.stem))]

    def note_shipment(self, name: str, shipment: Shipment) -> None:
        self.write(self.folder / f"{name}.json", json.dumps(shipment._asdict()))

    def group(self, project: int) -> int | None:
        group: int | None = self._load(self.folder / f"group.{project}")
        return group

    def note_group(self, project: int, group: int | None) -> None:
        if group and not self.group(project):
            self.write(self.folder / f"group.{project}", json.dumps(group))

    def ending(self, name: str, job_id: str) -> Observation | None:
        if not self.ended(name).exists():
            return None
        reason, cause, code = self._load(self.ended(name)) or ("its results were given up", Cause.LOST, None)
        return Observation(job_id, Presence.ENDED, reason, cause and Cause(cause), code)

    def note_ending(self, name: str, seen: Observation) -> None:
        self.write(self.ended(name), json.dumps([seen.reason, seen.cause, seen.code]))

    def _load(self, path: Path) -> Any:
        with contextlib.suppress(ValueError):
            return json.loads(self.read(path) or "")
        return None
