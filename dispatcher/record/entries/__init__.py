"""The entries of a record, and what each does to the state. This is the format: see docs/formats.md."""

import functools
import operator
from typing import Any

import msgspec

from dispatcher.record.entries.base import Entry
from dispatcher.record.entries.events import Events
from dispatcher.record.entries.files import (
    Arrived,
    Audited,
    Byproducts,
    CheckpointsCollected,
    Collected,
    CommonCollected,
    CommonFetching,
    Fetching,
    Finding,
    LogOffsets,
    LogsCollected,
    PartsCleared,
    PartsDue,
    PartsKept,
    Sent,
    Stayed,
    Synced,
    Uncollected,
)
from dispatcher.record.entries.jobs import (
    Claims,
    Draining,
    Fed,
    Intended,
    Judged,
    Resend,
    Seen,
    Sighting,
    Stopping,
    Verdict,
)
from dispatcher.record.entries.pools import Offered, Released, Shown, TaskClaims
from dispatcher.record.entries.runs import (
    Began,
    Created,
    Ended,
    LotNamed,
    LotsRemoved,
    Moved,
    Named,
    Profiled,
    RunCleaned,
    RunKept,
    RunOpened,
    RunRetired,
    RunThinned,
)
from dispatcher.record.entries.tasks import (
    Abandoned,
    Announced,
    AskedAgain,
    CameLater,
    Cancelled,
    Dropped,
    Inherited,
    Listed,
    Noticed,
    Renewed,
    Repeated,
    Revoked,
    Row,
    Succeeding,
    TasksAdded,
    TasksAmended,
    TreeAdded,
)

__all__ = [
    "Abandoned",
    "Announced",
    "AnyEntry",
    "Arrived",
    "AskedAgain",
    "Audited",
    "Began",
    "Byproducts",
    "CameLater",
    "Cancelled",
    "CheckpointsCollected",
    "Claims",
    "Collected",
    "CommonCollected",
    "CommonFetching",
    "Created",
    "Draining",
    "Dropped",
    "Ended",
    "Entry",
    "Events",
    "Fed",
    "Fetching",
    "Finding",
    "Inherited",
    "Intended",
    "Judged",
    "Listed",
    "LogOffsets",
    "LogsCollected",
    "LotNamed",
    "LotsRemoved",
    "Moved",
    "Named",
    "Noticed",
    "Offered",
    "PartsCleared",
    "PartsDue",
    "PartsKept",
    "Profiled",
    "Released",
    "Renewed",
    "Repeated",
    "Resend",
    "Revoked",
    "Row",
    "RunCleaned",
    "RunKept",
    "RunOpened",
    "RunRetired",
    "RunThinned",
    "Seen",
    "Sent",
    "Shown",
    "Sighting",
    "Stayed",
    "Stopping",
    "Succeeding",
    "Synced",
    "TaskClaims",
    "TasksAdded",
    "TasksAmended",
    "TreeAdded",
    "Uncollected",
    "Verdict",
    "from_json",
]

_TYPES = [each for each in list(globals().values()) if isinstance(each, type) and Entry in each.__mro__[1:]]
AnyEntry: Any = functools.reduce(operator.or_, _TYPES)


def from_json(data: dict[str, Any]) -> Entry:
    entry: Entry = msgspec.convert(data, AnyEntry)
    return entry
