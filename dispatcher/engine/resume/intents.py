"""The copies of intents in a run's folder, from which a lost record is rebuilt."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from dispatcher.engine.target import Target
from dispatcher.model import Run
from dispatcher.record import entries, journal
from dispatcher.record.entries import Entry, Row
from dispatcher.record.record import Record, decode
from dispatcher.record.rows import TaskState
from dispatcher.record.state import State
from dispatcher.script import layout

_LONG = 1000  # Each launch would have a copy of such a list of noticed files.


class Intent(NamedTuple):
    """The lines of one file. That of a tree with many common inputs is in a file of its own."""

    created: entries.Created
    tree: entries.TreeAdded
    rows: list[Row]
    launch: entries.Intended | entries.Fed
    noticed: list[entries.Noticed]


def file_of(state: State, launch: entries.Intended | entries.Fed, with_tree: bool = True) -> dict[str, bytes]:
    lists = [launch.uids] if isinstance(launch, entries.Fed) else launch.jobs.values()
    tasks = [state.tasks[uid] for uids in lists for uid in uids]
    tree = state.trees[tasks[0].tree]
    lines: list[Entry] = [entries.TreeAdded(tree.id, tree.common)] if with_tree else []
    added = map(entries.TasksAdded, Row.batches(map(Row.of, tasks)))
    return {
        layout.intent(launch.launch): _encode(
            state, launch.time, itertools.chain(lines, added, noticed_for(tasks, state, _LONG), [launch])
        )
    }


def noticed_for(tasks: Iterable[TaskState], state: State, longest: float = math.inf) -> list[Entry]:
    """What another record needs in order to know of the same."""
    keys = {
        task.uid: tuple(key for key in task.noticed if len(state.notices[key]) <= longest)
        for task in tasks
        if task.noticed
    }
    return [entries.Noticed({key: state.notices[key] for each in keys.values() for key in each}, keys)] if keys else []


def file_of_tree(state: State, tree: str) -> dict[str, bytes]:
    return {layout.tree_note(tree): _encode(state, 0, [entries.TreeAdded(tree, state.trees[tree].common)])}


def _encode(state: State, time: float, lines: Iterable[Entry]) -> bytes:
    first = entries.Created(journal.FORMAT, time, state.home)
    data, _ = journal.to_lines(line.to_json() for line in itertools.chain([first], lines))
    return data


def read(target: Target, run: Run, state: State | None = None) -> list[Intent]:
    """The intents that are not in the state, oldest first."""
    launches = target.if_it_answers(lambda: target.context.names(run, layout.INTENTS)) or ()

    @functools.cache
    def tree_lines(tree: str) -> list[Entry]:
        return [line for lines in _read_files(target, run, [layout.tree_note(tree)]) for line in lines[1:]]

    found = []
    for lines in _read_files(
        target, run, [layout.intent(launch) for launch in launches if not (state and _has(state, launch))]
    ):
        if len(lines) > 1 and isinstance(lines[1], entries.TasksAdded):
            lines[1:1] = tree_lines(lines[1].rows[0].uid.partition(".")[0])
        match lines:
            # One that is cut short was never submitted.
            case [
                entries.Created() as created,
                entries.TreeAdded() as tree,
                *added,
                entries.Intended() | entries.Fed() as launch,
            ]:
                rows = [row for line in added if isinstance(line, entries.TasksAdded) for row in line.rows]
                found.append(
                    Intent(created, tree, rows, launch, [line for line in added if isinstance(line, entries.Noticed)])
                )
    return sorted(found, key=lambda intent: intent.launch.time)


def _has(state: State, launch: str) -> bool:
    job, _, start = launch.partition(".")
    return job in state.jobs and (not start.isdecimal() or int(start) < len(state.jobs[job].members))


def _read_files(target: Target, run: Run, names: list[str]) -> Iterator[list[Entry]]:
    files = target.outage.wait_out(lambda: target.context.read(run, dict.fromkeys(names, 0))) if names else {}
    for name, data in files.items():
        file = journal.Journal(Path(run.id, name))
        yield list(decode(file, file.parse(data.splitlines(keepends=True))))


def merge(record: Record, intents: Iterable[Intent]) -> None:
    state = record.state
    latest = {task.uid: task for task in state.versions}
    for _, tree, rows, launch, noticed in sorted(intents, key=lambda intent: intent.launch.time):
        if not _is_next(state, launch):
            continue  # It broke off before its submit, and a later launch has taken some of its names.
        if any(latest[row.uid].job_created > launch.time for row in rows if row.uid in latest):
            continue  # The same, with some of its tasks, which may have been edited since.
        if not (run := state.runs[launch.run]).ready:
            record.add(entries.RunOpened(run.id, run.address, ready=True, site=run.site))
        new = [row for row in rows if row.uid not in state.tasks]
        known = [row for row in rows if row.uid in state.tasks]
        started_over = [row for row in known if row.tag_number > state.tasks[row.uid].tag_number]
        record.add(tree, entries.TasksAdded(new), entries.TasksAmended(started_over), *noticed, launch)


def _is_next(state: State, launch: entries.Intended | entries.Fed) -> bool:
    if isinstance(launch, entries.Intended):
        return not any(name in state.jobs for name in launch.jobs)
    job = state.live.get(launch.job)
    return job is not None and (launch.start, launch.first) == (
        len(job.members),
        state.runs[job.run].fed.get(job.pool, 0),
    )
