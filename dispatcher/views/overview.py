"""The top of the report: the whole work dir's stages, failures and cost, and a row for each task."""

from __future__ import annotations

import contextlib
import json
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from dispatcher.config.loadable import File
from dispatcher.engine.commands import control, logs
from dispatcher.errors import DispatcherError
from dispatcher.helpers import log, paths
from dispatcher.record import results, stages
from dispatcher.record.record import Record
from dispatcher.record.rows import TaskState
from dispatcher.record.state import State
from dispatcher.views import metrics

MOST_STAGES = 30  # Of one run. The rest of a long chain is one more.
MOST_CAUSES = 20
MOST_METRICS = 8
SAMPLE = 50  # So many tasks' logs say which metrics there are.

Cells = dict[str, Any]


def of(records: Sequence[Record], names: Sequence[str], file: File | None) -> dict[str, Any]:
    states, rows = [record.state for record in records], list[tuple[list[Any], Cells, Cells]]()
    statuses = {state: _statuses(state) for state in states}
    has_machines = any(state.has_had_machines for state in states)
    for record, state in zip(records, states, strict=True):
        shared, values = results.shared_in(state), _metrics_of(record, names, file)
        for task in state.listed:
            seconds = task.attempt and task.attempt.end and round(task.attempt.end - task.attempt.start, 3)
            fixed = [results.name_of(task, shared), statuses[state][task], seconds]
            fixed += [state.labels.get(state.site_of(task)) if task.job else None] * has_machines
            rows.append((fixed, json.loads(task.spec.params or "{}"), values.get(task, {})))
    params = list(dict.fromkeys(key for _, each, _ in rows for key in each))
    measured = list(dict.fromkeys([*names, *(key for _, _, each in rows for key in each)]))
    return {
        "stages": [row for state in states for row in _stages_of(state, statuses[state])],
        "causes": _causes(states),
        "fixed": ["task", "state", "seconds", *["machine"] * has_machines],
        "params": params,
        "metrics": measured,
        "rows": [[*fixed, *map(given.get, params), *map(found.get, measured)] for fixed, given, found in rows],
    }


def _statuses(state: State) -> dict[TaskState, str]:
    running, blocked = results.running_tasks(state), stages.blockage(state).blocked
    return {task: results.status_of(task, running, blocked).value for task in state.listed}


def _stages_of(state: State, statuses: dict[TaskState, str]) -> list[list[Any]]:
    groups = stages.by_stage(state)
    if len(groups) > MOST_STAGES:
        groups[MOST_STAGES:] = [[task for group in groups[MOST_STAGES:] for task in group]]
    return [[state.name, stages.label_of(tasks), Counter(map(statuses.get, tasks))] for tasks in groups if tasks]


def _causes(states: Sequence[State]) -> list[list[Any]]:
    found = []
    for note, gather in (("", results.failures_of), (", to be tried again", results.failed_attempts_of)):
        groups = results.by_kind(each for state in states for each in gather(state))
        for kind, group in list(groups.items())[:MOST_CAUSES]:
            names = log.some([each.name for each in group], 20)
            found.append([results.with_file_quoted(kind) + note, len(group), names, results.example_of(group[0])])
    return found


def _metrics_of(record: Record, names: Sequence[str], file: File | None) -> dict[TaskState, Cells]:
    """From the ends of the logs that are at home. One that tasks share says nothing of any of them."""
    with contextlib.ExitStack() as stack:
        try:
            driver = stack.enter_context(control.offline(record))
        except DispatcherError as error:
            log.warn(f"the report has no metrics: {error}")
            return {}
        tasks, name = [task for task in record.state.listed if task.job], file and paths.normalise(file, "file")
        writers = Counter((task.spec.folder, each) for task in tasks for each in ([name] if name else task.spec.logs))

        def text_of(task: TaskState) -> bytes:
            own = (each for each in ([name] if name else task.spec.logs[::-1]) if writers[task.spec.folder, each] == 1)
            return b"\n".join(logs.end_at_home(driver, task, str(each)) for each in own)

        wanted = names or _usual_names(tasks, text_of)
        found = ((task, metrics.last_values(text_of(task), wanted)) for task in tasks if wanted)
        return {task: {key: _for_json(each) for key, each in values.items()} for task, values in found}


def _usual_names(tasks: Sequence[TaskState], text_of: Callable[[TaskState], bytes]) -> list[str]:
    """Those that the most tasks have, and of those the last to be printed."""
    done = [task for task in tasks if task.is_done] or tasks
    sample = dict.fromkeys([*done[:: max(1, len(done) // SAMPLE)], *done[:5], *done[-5:]])
    counts = Counter(name for task in sample for name in metrics.names_in(text_of(task))[::-1])
    return [name for name, _ in counts.most_common(MOST_METRICS)][::-1]


def _for_json(value: float | None) -> object:
    return value if value is None or math.isfinite(value) else str(value)
