"""What all entries share."""

from __future__ import annotations

from typing import Any, ClassVar

import msgspec

from dispatcher.record.rows import TaskState
from dispatcher.record.state import State


class Entry(msgspec.Struct, tag=True, tag_field="type"):
    """A line of a record. It assigns what was seen or decided, and decides nothing: a rule may change, a record not."""

    durable: ClassVar[bool] = False  # It must be on the disk before the driver acts on it.

    def apply(self, state: State) -> None:
        """Change the state."""

    def to_json(self) -> dict[str, Any]:
        return {"type": type(self).__name__, **msgspec.structs.asdict(self)}


class AboutTasks(Entry):
    uids: list[str]

    def tasks(self, state: State) -> list[TaskState]:
        return [state.tasks[uid] for uid in self.uids]
