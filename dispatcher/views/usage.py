"""What a run has cost, from its record: what its jobs held, and for what."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from dispatcher.config import units
from dispatcher.model import Presence
from dispatcher.record.rows import JobState, TaskState
from dispatcher.record.state import State
from dispatcher.record.values import Attempt, Phase
from dispatcher.script.layout import TaskEnd

USES = ("useful", "failed", "superseded")
MARGIN = 1.25
_OF_A_MACHINE = ("jobs", "core_hours", "gpu_hours")


def of(state: State) -> dict[str, Any]:
    by_machine: dict[str, list[JobState]] = defaultdict(list)
    for job in state.jobs.values() if state.has_had_machines else ():
        by_machine[state.labels.get(state.site_of(job), "")].append(job)
    costs = {label: _of(state, jobs) for label, jobs in by_machine.items()}
    machines = {
        label: {"tasks": (cost["task_seconds"] or {}).get("count", 0), **{key: cost[key] for key in _OF_A_MACHINE}}
        for label, cost in costs.items()
    }
    return {**_of(state, list(state.jobs.values())), "machines": machines}


def _of(state: State, jobs: list[JobState]) -> dict[str, Any]:
    now, cores, gpus = time.time(), defaultdict[str, float](float), defaultdict[str, float](float)
    task_times: dict[TaskState, float] = defaultdict(float)
    for job in jobs:
        spells = _spells(job, now)
        held = sum(end - began for began, end in spells)
        uses = []
        for task, use, seconds in _attempts(state, job, spells):
            uses.append((task, use, seconds))
            if use == "useful" and task.is_done:
                task_times[task] += seconds
        nodes, cpus, per_node = max(1, job.allocation.nodes), max(1, job.allocation.cpus), job.allocation.gpus
        _charge(cores, nodes * cpus, held, job, [(use, s, task.spec.needs.cpus) for task, use, s in uses])
        _charge(gpus, nodes * per_node, held, job, [(use, s, task.spec.needs.gpus) for task, use, s in uses])
    peak = max((job.peak_memory or 0 for job in jobs), default=0)
    return {
        "name": state.name,
        "jobs": sum(bool(_spells(job, now)) for job in jobs),
        "core_hours": _hours(cores),
        "gpu_hours": _hours(gpus),
        "task_seconds": _spread(list(task_times.values())),
        "peak_memory_mib": peak or None,
        "suggested": {
            "walltime": _walltime(state, task_times.values(), now),
            "memory": f"{math.ceil(peak * MARGIN)}M" if peak else None,
        },
    }


def total(runs: list[dict[str, Any]]) -> dict[str, Any]:
    keys = (*USES, "idle", "total")
    return {unit: {key: sum(run[unit][key] for run in runs) for key in keys} for unit in ("core_hours", "gpu_hours")}


def _spells(job: JobState, now: float) -> list[tuple[float, float]]:
    """When the job held its nodes. One that died without a word counts until it was last heard of."""
    is_running = job.closed is None and job.presence is Presence.RUNNING
    if job.began is None:  # On a service that shows no events, there is only what the driver saw.
        return [(job.seen_running[0], now if is_running else job.seen_running[1])] if job.seen_running else []
    end = job.exit.time if job.exit else max(job.last_event, now if is_running else 0)
    return [*job.earlier_spells, (job.began, max(job.began, end))]


def _attempts(state: State, job: JobState, spells: list[tuple[float, float]]) -> Iterator[tuple[TaskState, str, float]]:
    if job.began is None:
        for task in state.members(job) if spells else ():
            use = "useful" if task.job == job.name and task.phase is not Phase.FAILED else "failed"
            seconds = (spells[0][1] - spells[0][0]) * max(1, job.allocation.slots) / len(job.members)
            yield task, "superseded" if _is_replaced(state, task) else use, seconds
        return
    for number, attempt in (*job.earlier_attempts, *job.attempts.items()):
        end = attempt.end or next((end for _, end in spells if end >= attempt.start), attempt.start)
        task = state.task_at(job, number)
        yield task, _use_of(state, job, task, attempt), max(0, end - attempt.start)


def _use_of(state: State, job: JobState, task: TaskState, attempt: Attempt) -> str:
    if _is_replaced(state, task):
        return "superseded"
    is_latest = task.attempt == attempt
    if attempt.result is TaskEnd.OK and not job.replicated:
        return "useful" if is_latest and task.is_done else "superseded"  # Its result was lost, and made again.
    if is_latest and (task.is_done or (attempt.result is None and job.holds(task))):
        return "useful"
    has_kept_something = attempt.saved and attempt.result in (None, TaskEnd.STOPPED, TaskEnd.REVOKED)
    return "useful" if has_kept_something else "failed"


def _is_replaced(state: State, task: TaskState) -> bool:
    """A result that another record has taken over is not."""
    current = state.current_version(task.first_uid)
    return current is not task and (current is not None or task.phase is not Phase.COLLECTED)


def _charge(
    seconds: dict[str, float], width: int, held: float, job: JobState, uses: list[tuple[str, float, int]]
) -> None:
    """A task without a share of its own has that of a slot."""
    of_a_slot = width / max(1, job.allocation.slots)
    used: dict[str, float] = defaultdict(float)
    for use, length, share in uses:
        used[use] += length * (share if job.allocation.has_shares else of_a_slot)
    scale = min(1, width * held / sum(used.values())) if sum(used.values()) else 0
    for use, amount in used.items():
        seconds[use] += scale * amount
    seconds["total"] += width * held


def _hours(seconds: dict[str, float]) -> dict[str, float]:
    hours = {use: seconds[use] / 3600 for use in USES}
    hours["idle"] = max(0, seconds["total"] / 3600 - sum(hours.values()))
    return {**hours, "total": sum(hours.values())}


def _spread(times: list[float]) -> dict[str, float] | None:
    import statistics  # Slow to import, and seldom needed.

    if not times:
        return None
    return {"count": len(times), "min": min(times), "median": statistics.median(times), "max": max(times)}


def _walltime(state: State, task_times: Iterable[float], now: float) -> str | None:
    """Room for the longest task, and without a pool for the longest job that got through its list."""
    whole = (job for job in state.jobs.values() if not job.pool and job.closed and job.cause is None and job.progressed)
    lengths = [*task_times, *(end - began for job in whole for began, end in _spells(job, now))]
    return units.clock(60 * math.ceil(MARGIN * max(lengths) / 60 or 1)) if lengths else None
