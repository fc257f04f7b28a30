"""The state that a journal's first lines come to, kept beside it so that only the rest need be replayed.

It can be thrown away. It counts only while the journal still begins with the very bytes that it was made from.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import zlib
from pathlib import Path

import msgspec

from dispatcher.record import columns, sidecar
from dispatcher.record.journal import Journal, Position
from dispatcher.record.state import JobState, Pool, State, TaskState
from dispatcher.record.values import Phase

SUFFIX = ".snapshot"
SHORTEST_GAIN = 256 << 10  # In bytes of the journal. Fewer are replayed in no time.
BYTES_PER_TASK_WALKED = 2  # A session's few lines take as long to replay as this many bytes for each listed task.
_TABLES = (TaskState, JobState, Pool)


class _Head(msgspec.Struct):
    position: Position
    crc: int  # Of the journal's bytes up to there.
    lengths: list[int]  # Of the tables.
    shape: int  # Two builds may have one version number and different fields.


class _Positions(dict[TaskState, int]):
    """In the table of tasks. It begins with the listed ones, which know their own and so take no memory here."""

    def __init__(self, table: columns.Table) -> None:
        super().__init__((task, position) for position, task in enumerate(table) if task.position != position)

    def __missing__(self, task: TaskState) -> int:
        return task.index


def is_worth_saving(size: int, size_at_last: int) -> bool:
    return size - size_at_last > max(SHORTEST_GAIN, size // 20)


def save(journal: Journal, state: State) -> None:
    tables = _tables_of(state)
    jobs, pools = (dict(zip(tables[kind], itertools.count())) for kind in (JobState, Pool))
    writer = columns.Writer({TaskState: _Positions(tables[TaskState]), JobState: jobs, Pool: pools})
    with contextlib.suppress(OSError):
        head = _Head(journal.position, _crc_of(journal.path, journal.size), list(map(len, tables.values())), _shape())
        parts = [writer.fields(kind, table) for kind, table in (*tables.items(), (State, [state]))]
        sidecar.write(journal.path, SUFFIX, itertools.chain([head], *parts))


def load(journal: Journal) -> State | None:
    """For a journal that has not been read yet. It is then read from where the snapshot ends."""
    with (
        contextlib.suppress(sidecar.UselessError, msgspec.DecodeError, OSError),
        contextlib.closing(sidecar.sections(journal.path, SUFFIX)) as sections,
    ):
        head = msgspec.msgpack.decode(next(sections), type=_Head)
        if head.shape != _shape() or _crc_of(journal.path, head.position.size) != head.crc:
            return None
        tables: dict[type, columns.Table] = dict(
            zip(_TABLES, map(columns.blanks_of, _TABLES, head.lengths), strict=True)
        )
        reader, state = columns.Reader(sections, tables), State()
        for kind, table in (*tables.items(), (State, [state])):
            reader.fill(kind, table)
        # The driver that saved it had taken these into its backlog.
        pending = Phase.PENDING
        state.ungrouped = {uid: task for uid, task in state.tasks.items() if task.phase is pending}
        journal.skip_to(head.position)
        return state
    return None


@functools.cache
def _shape() -> int:
    return zlib.crc32(columns.shape_of(State).encode())


def _tables_of(state: State) -> dict[type, columns.Table]:
    """An old version of a task is on the list of a job, if anything still refers to it."""
    jobs = list(state.jobs.values())
    in_jobs = (task for job in jobs for task in job.members)
    known = itertools.chain(state.tasks.values(), in_jobs, state.old_parts, state.unsynced, state.tried.values())
    replaced_in_list = {task for task in state.listed if not task.is_listed}
    unlisted = dict.fromkeys(task for task in known if not task.is_listed and task not in replaced_in_list)
    pools = (*state.pools.values(), *(job.pool for job in jobs if job.pool))
    return {TaskState: [*state.listed, *unlisted], JobState: jobs, Pool: list(dict.fromkeys(pools))}


def _crc_of(path: Path, size: int) -> int:
    crc = 0
    with open(path, "rb") as file:
        while block := file.read(min(1 << 20, size - file.tell())):
            crc = zlib.crc32(block, crc)
    return crc
