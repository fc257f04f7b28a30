"""Comparing a record's state by way of its snapshot with what its journal alone replays to."""

from unittest import mock

import msgspec

from dispatcher.record import snapshot
from dispatcher.record.record import Record, paths_in
from dispatcher.record.rows import JobState, RunFolder, TaskState
from dispatcher.record.state import Pool, State


def always_snapshots():
    return mock.patch.object(snapshot, "is_worth_saving", lambda size, size_at_last: size > size_at_last)


def check_snapshots(work_dir):
    """And the indexes that replay has kept up with those that are built from the rows."""
    for path in paths_in(work_dir):
        quick = Record(path).catch_up().state
        with mock.patch.object(snapshot, "load", lambda journal: None):
            replayed = Record(path).catch_up().state
        rebuilt = State(**msgspec.structs.asdict(replayed))
        rebuilt.build_indexes()
        assert rows_of(quick) == rows_of(replayed)
        assert indexes_of(quick) == indexes_of(replayed) == indexes_of(rebuilt)


def rows_of(state):
    return msgspec.to_builtins(state, order="sorted")


def indexes_of(state):
    def plain(value):
        if isinstance(value, (TaskState, JobState, RunFolder)):
            return value.name if isinstance(value, JobState) else value.id
        if isinstance(value, Pool):
            return [plain(each) for each in (value.jobs, value.seats, value.open, value.running)]
        if isinstance(value, dict):
            return {plain(key): plain(each) for key, each in value.items() if each not in (0, {})}
        return [*map(plain, value)] if isinstance(value, list) else value

    return {name: plain(index) for name, index in vars(state).items() if name != "writers"}  # That is a log.
