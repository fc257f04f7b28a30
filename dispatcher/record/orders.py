"""Orders about single tasks. Each is a file beside the record, until whoever holds the record has taken it in."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Iterator
from enum import Enum
from pathlib import Path
from typing import NamedTuple

from dispatcher.helpers.disk import disk_errors


class Deed(str, Enum):
    CANCEL = "cancel"
    DRAIN = "drain"  # Cancel whatever has not started.
    RETRY = "retry"
    AGAIN = "again"  # The same, and finished tasks too.


class Order(NamedTuple):
    deed: Deed
    first_uids: tuple[str, ...] = ()


class Orders:
    def __init__(self, record: Path) -> None:
        self._record = record

    def leave(self, order: Order) -> Path:
        file = self._record.with_suffix(f".order-{time.time_ns()}-{os.getpid()}")
        draft = self._record.with_suffix(f".draft-{os.urandom(4).hex()}")
        with disk_errors(file.parent):
            draft.write_text(json.dumps(order))
            draft.replace(file)
        return file

    def waiting(self) -> Iterator[tuple[Path, Order]]:
        """Oldest first."""
        for file in sorted(self._record.parent.glob(f"{self._record.stem}.order-*")):
            with contextlib.suppress(OSError, ValueError):
                deed, first_uids = json.loads(file.read_text())
                order = Order(Deed(deed), tuple(first_uids))
                yield file, order
