"""Reading format 1. Its entries left some decisions to replay, so the rules of that release are frozen here."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from dispatcher.model import Cause
from dispatcher.record import entries
from dispatcher.record.entries import Entry, Resend, Verdict
from dispatcher.record.state import State, TaskState
from dispatcher.record.values import Allocation, Failure, Phase, Raised
from dispatcher.resources import allocation_digest
from dispatcher.script.layout import TaskEnd

_TYPES = {"Staged": "Sent", "Got": "Arrived", "LogsMarked": "LogOffsets", "Reported": "Events"}
_FIELDS = {"by_status": "replicated", "marks": "offsets", "outcome": "ending", "settled": "completed"}
_PURGED = re.compile(r"^(\S+ end \d+ \d+ \d+) purged (.*)$", re.M)


def translate(line: dict[str, Any], state: State) -> Iterator[Entry]:
    """The entries of format 2 that a line stands for, given the state before it. Apply each before taking the next."""
    data = {_FIELDS.get(key, key): value for key, value in line.items()}
    data["type"] = _TYPES.get(data["type"], data["type"])
    match data["type"]:
        case "Created":
            data["format"] = 2
        case "Began":
            old = data["settings"]["resources"]
            resources = {**old, "pool": False, "warn_before": None, "warn_signal": "USR1"}
            resources["strategy"] = {**old["strategy"], "max_same_failures": 0, "no_retry_on": []}
            data["settings"] = {**data["settings"], "resources": resources}
        case "Places":
            return
        case "TasksAdded" | "TasksAmended":
            data["rows"] = [[uid, first_uid, key, *rest] for uid, first_uid, key, _place, *rest in data["rows"]]
            data["edited"] = [row[0] for row in data["rows"] if _is_edit(state, row)]
        case "CommonCollected":  # Nobody noted who wrote what, so any task may have written any of them.
            uids = [task.uid for task in state.tasks.values() if task.part]
            data.update(parts=dict.fromkeys(uids, ()), shared_parts=[(uids, list(data["files"]))], stale=[], moved=[])
        case "Intended":
            data["allocation"], data["script_format"] = _allocation(state), 1
            data["time_of_day"] = data["time"]
            data["common_outputs"] = state.settings.backward_common if state.settings else ()
            data["raised"] = _raised_for(state, next(iter(data["jobs"].values()))[0])
        case "Events":
            data["news"] = {name: (offset, events(text)) for name, (offset, text) in data["news"].items()}
        case "Claims":
            holders = data["holders"]
            data["fenced"] = [name for name, holder in holders.items() if holder is None]
            data["holders"] = {name: holder or None for name, holder in holders.items() if holder is not None}
        case "Judged":
            found = [(state.find(uid), outcome, failure) for uid, outcome, failure in data["verdicts"]]
            data["verdicts"] = [_verdict(state, task, outcome, failure) for task, outcome, failure in found if task]
        case "Fetching" if not data["uids"]:
            data["type"] = "CommonFetching"
        case "RunThinned":
            waiting = [task for task in state.tasks.values() if not task.is_done and task.phase is not Phase.LIVE]
            data["tag_numbers"] = {task.uid: task.tag_number + 1 for task in waiting}
    yield entries.from_json(data)
    if data["type"] == "Collected" and state.settings and state.settings.machine["context_type"] == "LazyLocalContext":
        # It was not noted which inputs a task had removed itself, and any may be.
        yield entries.UsedUp({uid: tuple(each.path for each in state.tasks[uid].spec.inputs) for uid in data["files"]})
    # That format did not record callbacks. A session that came to its end had made them all.
    if data["type"] == "Ended" and state.unannounced:
        yield entries.Announced(list(state.unannounced))


def events(text: str) -> str:
    """Lines that a job of format 1 may have written, in today's words. Others stay as they are."""

    def reworded(found: re.Match[str]) -> str:
        result = TaskEnd.LOST_INPUT
        if found[2].endswith(" (common)"):
            result = TaskEnd.LOST_COMMON_INPUT
        elif found[2].endswith("/"):
            result = TaskEnd.LOST_FOLDER
        return f"{found[1]} {result.value} {found[2]}"

    return _PURGED.sub(reworded, text) if " purged " in text else text


def _is_edit(state: State, row: list[Any]) -> bool:
    _, first_uid, key, _, (_, steps, *_) = row
    old = state.current_version(first_uid)
    return old is not None and old.key != key and old.spec.steps == tuple(steps)


def _allocation(state: State) -> Allocation:
    if state.settings is None:
        return Allocation()
    asked = state.settings.resources
    slots = asked["para_deg"] * (asked["gpu_per_node"] if asked["strategy"]["if_cuda_multi_devices"] else 1)
    return Allocation("", asked["number_node"], asked["cpu_per_node"], asked["gpu_per_node"], slots)


def _raised_for(state: State, uid: str) -> Raised:
    if state.settings is None:  # An intent from the run's folder.
        return Raised()
    allocation, task = allocation_digest(state.settings.resources), state.tasks.get(uid)
    return task.raised if task and task.raised.allocation == allocation else Raised(allocation)


def _verdict(state: State, task: TaskState, outcome: str, fields: list[Any] | None) -> Verdict:
    if outcome == "done":
        return Verdict.moving(task, Phase.FINISHED)._replace(attempts=task.attempts + 1)
    verdict = Verdict.moving(task, Phase.FAILED if outcome == "failed" else Phase.PENDING)
    if outcome == "interrupted":
        verdict = verdict._replace(interruptions=task.interruptions + 1)
    if fields is None:
        return verdict
    cause, code, step, detail, job_name = fields
    failure = Failure(Cause(cause), code, step, detail)
    verdict = verdict._replace(failure=failure, raised=_raised_after(state, task, failure.cause))
    if job_name and task.phase is Phase.LIVE:
        verdict = verdict._replace(attempts=task.attempts + 1)
    if outcome == "retry" or (outcome == "failed" and failure.cause is not Cause.CANCELLED):
        verdict = verdict._replace(retries_spent=task.retries_spent + 1)
    if failure.cause is Cause.LOST_INPUT:
        verdict = verdict._replace(resend=Resend.OWN_AND_COMMON if detail.endswith(" (common)") else Resend.OWN)
        if verdict.attempts == 1 or detail.endswith("/"):
            verdict = verdict._replace(tag_number=task.tag_number + 1)
    if failure.cause is Cause.LOST_OUTPUT:
        verdict = verdict._replace(resend=Resend.OWN, tag_number=task.tag_number + 1)
    return verdict


def _raised_after(state: State, task: TaskState, cause: Cause) -> Raised:
    """That release also counted the times when there was no factor to apply. Those are left out."""
    raised = task.raised
    if state.settings is None or raised.allocation != allocation_digest(state.settings.resources):
        return raised
    strategy = state.settings.resources["strategy"]
    if cause is Cause.OUT_OF_MEMORY and strategy["memory_factor"] > 1:
        return raised._replace(memory=raised.memory + 1)
    if cause is Cause.TIME_LIMIT and strategy["walltime_factor"] > 1:
        return raised._replace(walltime=raised.walltime + 1)
    return raised
