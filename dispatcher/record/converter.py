"""The only module that knows of earlier formats: their records' lines, and what the jobs that they left running write.

It works on plain JSON and imports nothing of the record or the engine. It is only handed the reader of events, which
must understand old jobs anyway. Format 1 left some decisions to replay, and that release's rules are frozen here.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from dispatcher.resources import allocation_digest  # Records hold it, so it never changes either.

Line = dict[str, Any]

_TYPES = {"Staged": "Sent", "Got": "Arrived", "LogsMarked": "LogOffsets", "Reported": "Events"}
_FIELDS = {"by_status": "replicated", "marks": "offsets", "outcome": "ending", "settled": "completed"}
_PURGED = re.compile(r"^(\S+ end \d+ \d+ \d+) purged (.*)$", re.M)
_ENDED = re.compile(r"^\S+ (?:kept (\d+)|end (\d+) \d+ \d+ (\S+).*)$", re.M)
_DONE = ("finished", "collected")


def in_todays_words(events: str) -> str:
    """Lines that a job of format 1 may have written. Others stay as they are."""

    def reworded(found: re.Match[str]) -> str:
        what = "common" if found[2].endswith(" (common)") else "folder" if found[2].endswith("/") else "input"
        return f"{found[1]} lost-{what} {found[2]}"

    return _PURGED.sub(reworded, events) if " purged " in events else events


class Converter:
    """For one file, whose lines it must be given in order. `parse` reads events as if a job had just written them."""

    def __init__(self, parse: Callable[[str], Any]) -> None:
        self._parse, self._first, self._cleans = parse, _Format1(), True
        self._has_originals = False

    def convert(self, line: Line, version: int) -> Iterator[Line]:
        for each in self._first.convert(line) if version == 1 else [line]:
            yield from self._from_format_2(each) if version <= 2 else [each]

    def _from_format_2(self, line: Line) -> Iterator[Line]:
        match line["type"]:
            case "Created":
                line["format"] = 3
            case "Began":
                _update_defaults(line["settings"])
                self._cleans = line["settings"]["clean"] != "never"
                machine = line["settings"]["machine"]
                is_linked = bool(machine["remote_profile"].get("symlink"))
                self._has_originals = is_linked or machine["context_type"] == "LazyLocalContext"
            case "Ended" if line["ending"] == "complete" and not self._cleans:
                yield {"type": "RunKept"}
            case "Intended":
                line["heeds_recalls"] = line.pop("script_format", 2) > 1 and not line["replicated"]
                line["has_originals"] = self._has_originals
            case "UsedUp":
                gone = {uid: [[], [[name, -1] for name in names]] for uid, names in line["names"].items()}
                line = {"type": "Audited", "findings": gone}
            case "Collected":  # That release had looked at the task's inputs by then.
                yield {"type": "Audited", "findings": dict.fromkeys(line["files"], ())}
            case "Events":
                line["news"] = {name: (offset, self._parse(text)) for name, (offset, text) in line["news"].items()}
        yield line


def _update_defaults(settings: Line) -> None:
    """New settings get theirs. Old ones were written out, and must not pass for what the user chose."""
    is_facade = settings.get("allow_absent", False)
    settings["resources"]["strategy"].update(max_continuations=100, strict_shell=not is_facade)
    settings["resources"]["strategy"]["retry_from"] = "folder" if is_facade else "start"
    settings["allow_overlaps"] = is_facade
    if settings["machine"]["remote_profile"].get("host_key_policy") == "accept-new":
        settings["machine"]["remote_profile"]["host_key_policy"] = None
    if settings["clean"] == "always":
        settings["clean"] = "automatic"


@dataclass
class _Task:
    """As much of a version as the rules of format 1 looked at."""

    uid: str
    first_uid: str
    key: str
    tag_number: int
    spec: list[Any]
    is_current: bool = True
    phase: str = "pending"
    job: str = ""
    attempts: int = 0
    retries_spent: int = 0
    interruptions: int = 0
    raised: list[Any] = field(default_factory=lambda: ["", 0, 0])  # The allocation; the levels of memory and time.
    failure: list[Any] | None = None

    def move(self, phase: str) -> None:
        self.phase, self.failure = phase, None if phase == "finished" else self.failure


class _Format1:
    """Turns its lines into those of format 2."""

    def __init__(self) -> None:
        self._settings: Line | None = None
        self._versions: dict[str, _Task] = {}  # The latest with each uid.
        self._current: dict[str, _Task] = {}  # By first uid.
        self._jobs: dict[str, list[_Task]] = {}  # But for those with replicas, whose events end no task.
        self._unannounced: dict[str, None] = {}

    def convert(self, old: Line) -> Iterator[Line]:
        line = {_FIELDS.get(key, key): value for key, value in old.items()}
        kind = line["type"] = _TYPES.get(line["type"], line["type"])
        if kind == "Places":
            return
        self._rewrite(line)
        self._follow(line)
        yield line
        if kind == "Collected" and self._settings and self._settings["machine"]["context_type"] == "LazyLocalContext":
            # It was not noted which inputs a task had removed itself, and any may be.
            names = {uid: [each[0] for each in self._versions[uid].spec[7]] for uid in line["files"]}
            yield {"type": "UsedUp", "names": names}
        if kind == "Ended" and self._unannounced:  # A session that came to its end had made all its callbacks.
            yield {"type": "Announced", "uids": list(self._unannounced)}
            self._unannounced.clear()

    def _rewrite(self, line: Line) -> None:
        match line["type"]:
            case "Began":
                self._settings = line["settings"]
                line["settings"]["resources"].update(pool=False, warn_before=None, warn_signal="USR1")
                line["settings"]["resources"]["strategy"].update(max_same_failures=0, no_retry_on=[])
            case "TasksAdded" | "TasksAmended":
                line["rows"] = [[uid, first_uid, key, *rest] for uid, first_uid, key, _place, *rest in line["rows"]]
            case "CommonCollected":  # Nobody noted who wrote what, so any task may have written any of them.
                uids = [task.uid for task in self._current.values()]
                line.update(
                    parts=dict.fromkeys(uids, ()), shared_parts=[(uids, list(line["files"]))], stale=[], moved=[]
                )
            case "Intended":
                line.update(self._terms(next(iter(line["jobs"].values()))[0]), script_format=1)
            case "Claims":
                holders = line["holders"]
                line["fenced"] = [name for name, holder in holders.items() if holder is None]
                line["holders"] = {name: holder or None for name, holder in holders.items() if holder is not None}
            case "Judged":
                known = (each for each in line["verdicts"] if each[0] in self._versions)
                line["verdicts"] = [self._judge(self._versions[uid], *outcome) for uid, *outcome in known]
            case "Fetching" if not line["uids"]:
                line["type"] = "CommonFetching"
            case "RunThinned":
                waiting = [task for task in self._current.values() if task.phase not in (*_DONE, "live")]
                for task in waiting:
                    task.tag_number += 1
                line["tag_numbers"] = {task.uid: task.tag_number for task in waiting}

    def _follow(self, line: Line) -> None:
        """Keep track of what a line does to the tasks."""
        named = [self._versions[uid] for uid in line.get("uids", ())]
        match line["type"]:
            case "TasksAdded":
                for uid, first_uid, *rest in line["rows"]:
                    if old := self._current.get(first_uid or uid):
                        old.is_current = False
                    self._versions[uid] = self._current[first_uid or uid] = _Task(uid, first_uid or uid, *rest)
            case "TasksAmended":
                for uid, _, key, tag_number, spec in line["rows"]:
                    task = self._versions[uid]
                    task.key, task.spec, task.tag_number = key, spec, max(task.tag_number, tag_number)
            case "Dropped":
                for task in named:
                    self._current.pop(task.first_uid).is_current = False
            case "Intended":
                for name, uids in line["jobs"].items():
                    tasks = [self._versions[uid] for uid in uids if uid in self._versions]
                    self._jobs[name] = [] if line["replicated"] else tasks
                    for task in (each for each in tasks if each.phase not in _DONE):
                        task.phase, task.job, task.raised = "live", name, line["raised"]
            case "Events":
                for name, (_, text) in line["news"].items():
                    self._hear(name, text)
            case "Collected" | "LogsCollected":
                self._unannounced.update(dict.fromkeys(line["files"]))
                for uid in line["files"] if line["type"] == "Collected" else ():
                    self._versions[uid].phase = "collected"
            case "Uncollected" | "Abandoned":
                for task in named:
                    task.move("finished" if line["type"] == "Uncollected" else "abandoned")
            case "Renewed":
                for task in named:
                    task.retries_spent, task.interruptions, task.failure = 0, 0, None
                    task.phase = "live" if task.phase == "live" else "pending"
            case "RunRetired":
                for task in self._current.values():
                    if task.phase in ("live", "finished"):
                        task.phase = "pending"
                    elif task.phase == "failed":
                        self._unannounced[task.uid] = None

    def _hear(self, job: str, text: str) -> None:
        for kept, ended, result in _ENDED.findall(text):
            for task in self._jobs[job][int(kept or ended) :][:1]:
                if task.job == job and task.is_current and task.phase not in _DONE and (kept or result == "ok"):
                    task.attempts += not kept
                    task.move("finished")

    def _terms(self, uid: str) -> Line:
        """What a job of this task was asked to hold."""
        if self._settings is None:  # An intent from the run's folder.
            return {"raised": ["", 0, 0], "common_outputs": []}
        asked = self._settings["resources"]
        slots = asked["para_deg"] * (asked["gpu_per_node"] if asked["strategy"]["if_cuda_multi_devices"] else 1)
        raised, allocation = self._versions[uid].raised, allocation_digest(asked)
        return {
            "raised": raised if raised[0] == allocation else [allocation, 0, 0],
            "common_outputs": self._settings["backward_common"],
            "allocation": ["", asked["number_node"], asked["cpu_per_node"], asked["gpu_per_node"], slots],
        }

    def _judge(self, task: _Task, outcome: str, failure: list[Any] | None) -> list[Any]:
        resend = self._charge(task, outcome, failure) if failure and outcome != "done" else "nothing"
        task.attempts += outcome == "done"
        task.interruptions += outcome == "interrupted"
        task.move({"done": "finished", "failed": "failed"}.get(outcome, "pending"))
        counts = [task.attempts, task.retries_spent, task.interruptions]
        return [task.uid, task.phase, *counts, task.raised, task.tag_number, task.failure, resend]

    def _charge(self, task: _Task, outcome: str, failure: list[Any]) -> str:
        """Returns which inputs must go out again."""
        cause, code, step, detail, job = failure
        task.failure = [cause, code, step, detail]
        task.attempts += bool(job) and task.phase == "live"
        task.retries_spent += outcome == "retry" or (outcome == "failed" and cause != "cancelled")
        # That release also counted the times when there was no factor to apply. Those are left out.
        if self._settings and task.raised[0] == allocation_digest(self._settings["resources"]):
            strategy, (allocation, memory, time) = self._settings["resources"]["strategy"], task.raised
            memory += cause == "out of memory" and strategy["memory_factor"] > 1
            task.raised = [allocation, memory, time + (cause == "time limit" and strategy["walltime_factor"] > 1)]
        if cause not in ("lost input", "lost output"):
            return "nothing"
        task.tag_number += cause == "lost output" or task.attempts == 1 or detail.endswith("/")
        return "own and common" if cause == "lost input" and detail.endswith(" (common)") else "own"
