"""What the commands print. Task names and log text stay text."""

from __future__ import annotations

import csv
import json
import math
import os
import re
import shlex
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dispatcher.config import units
from dispatcher.helpers import log, paths
from dispatcher.model import CacheUsage, CheckStep
from dispatcher.record import results
from dispatcher.views import notebook, wording

if TYPE_CHECKING:
    from dispatcher.engine.commands.preview import Plan

FEW = 10
_STATES = {
    "running": ("running; the driver is {driver}", "green"),
    "complete": ("complete", "green"),
    "failed": ("ended with failures; run it again to retry them", "red"),
    "cancelled": ("cancelled", "yellow"),
    "left": ("submitted, with no driver running; carry on with: dispatcher resume {where}", "yellow"),
    "interrupted": ("interrupted, with no driver running; carry on with: dispatcher resume {where}", "yellow"),
}
_HOURS = {"core_hours": "core-hours", "gpu_hours": "GPU-hours"}
_ACTIONS = {
    "run": "to run",
    "keep": "kept",
    "adopt": "adopted",
    "collect": "to collect",
    "failed": "failed",
    "blocked": "blocked",
    "ask": "needing --on-change",
}


def say(text: str = "", colour: str | None = None) -> None:
    text = log.printable(text)
    click.echo(click.style(text, fg=colour) if colour and not os.environ.get("NO_COLOR") else text)


def raw(data: bytes, err: bool = False) -> None:
    """Bytes as they are, except that a terminal is not let to obey them."""
    stream = sys.stderr if err else sys.stdout
    if stream.isatty():
        data = log.printable(data.decode(errors="replace").replace("\r\n", "\n").replace("\r", "\n")).encode()
    stream.buffer.write(data)
    stream.buffer.flush()


def as_json(data: object) -> None:
    click.echo(json.dumps(data, indent=2 if sys.stdout.isatty() else None, allow_nan=False))


def table(columns: Sequence[str], rows: Sequence[Sequence[object]], indent: str = "") -> None:
    cells = [[_cell(value) for value in row] for row in (columns, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    click.echo("\n".join(indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells))


def _cell(value: object) -> str:
    return "" if value is None else log.printable(str(value)).replace("\n", "\\n").replace("\t", "\\t")


def plan(found: Plan, everything: bool) -> None:
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for task, place, earlier, machine in zip(found.tasks, found.places, found.waits_for, found.machines, strict=True):
        facts = [machine, wording.place(*place) if place and everything else ""]
        where = f" ({', '.join(filter(None, facts))})" if any(facts) else ""
        where += f" (after {_some(earlier)})" if earlier else ""
        groups[task.action, task.reason].append(task.name + where)
    shown: Counter[str] = Counter()
    for (action, reason), names in sorted(groups.items(), key=lambda item: list(_ACTIONS).index(item[0][0])):
        shown[action] += 1
        if everything or shown[action] <= 5 * FEW:
            for text in names if everything or len(names) <= 3 else [log.some(names, 3)]:
                say(f"{action:8}{_cell(text)}: {reason}")
        elif shown[action] == 5 * FEW + 1:
            say(f"{action:8}and more; --all lists them")
    counts = Counter(task.action for task in found.tasks)
    if counts["run"] and found.bytes_to_send is not None:
        say(f"{'send':8}{log.size(found.bytes_to_send)} of inputs")
    parts = ", ".join(f"{counts[action]:,} {words}" for action, words in _ACTIONS.items() if counts[action])
    say(f"{log.count(len(found.tasks), 'task')}: {parts}; {log.count(found.jobs, 'job')} to submit")


def _some(producers: Sequence[str]) -> str:
    """Of a list that may have been cut short."""
    return ", ".join(producers[:3]) + " and others" * (len(producers) > 3)


def cache(usage: CacheUsage, is_cleared: bool) -> None:
    held = f"{log.count(usage.files, 'file')}, {log.size(usage.size)}"
    if is_cleared:
        say(f"{usage.location}: removed {held}")
    elif usage.limit:
        say(f"{usage.location}: {held}, {usage.size / usage.limit:.0%} of cache_size")
    else:
        say(f"{usage.location}: {held}; set cache_size to use it")


def status(runs: list[dict[str, Any]], details: bool, asked: bool) -> None:
    for number, run in enumerate(runs):
        words, colour = _STATES[run["state"]]
        if run["state"] == "failed" and run["counts"].get("done") == sum(run["counts"].values()):
            words = "its tasks are done, but it ended with an error or a question"
        where = paths.shown(Path(run["work_dir"]))
        if number:
            say()
        target = shlex.quote(where) + (f" --name {shlex.quote(run['name'])}" if run["name"] else "")
        say(f"{_title(run)}: {words.format(where=target, driver=run['driver'])}", colour)
        if run["damage"]:
            say(f"  {run['damage']}; this is its state up to there, and the next run rebuilds the rest", "red")
        say(f"  machine  {', '.join(filter(None, [run['machine'], run['remote']]))}")
        say(f"  began    {time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(run['created']))}")
        say(f"  tasks    {wording.counts(run['counts'])}")
        if run["left_out"]:
            say(f"           {run['left_out']:,} more were left out by --only")
        if run["unlisted_results"] and len(run.get("tasks", ())) <= sum(run["counts"].values()):
            say(f"           {unlisted_note(run['unlisted_results'])}")
        for label, counts in run["machines"].items():
            say(f"           on {_cell(label)}: {', '.join(f'{number:,} {state}' for state, number in counts.items())}")
        if not run["driver"] and not asked and run["counts"]["waiting"] + run["counts"]["running"]:
            say("           as last recorded; --refresh asks the machine")
        if unready := run["unready"] - run["counts"]["blocked"]:
            say(f"           {unready:,} waiting for other tasks{'' if details else '; --tasks says which'}")
        for line in wording.reasons(run["reasons"]):
            say(f"           {line}")
        for lot in run["leftovers"]:
            until = time.strftime("%Y-%m-%d", time.localtime(lot["until"]))
            say(f"  kept     {_amount(lot)} of leftovers in {lot['location']}, until {until}")
        if run["superseded"]["files"]:
            say(f"  aside    {_amount(run['superseded'])} in {paths.shown(Path(run['superseded']['folder']))}")
        where_keys = ["machine"] * bool(run["machines"])
        jobs = run["jobs"] if details else run["jobs"][:FEW]
        if jobs:
            say()
            keys = [*where_keys, "state", "tasks", "host", "reason"]
            table(["job", *keys], [[job["id"] or job["name"], *map(job.get, keys)] for job in jobs], "  ")
            if rest := len(run["jobs"]) - len(jobs):
                say(f"  and {rest:,} more; --tasks lists them")
        for key, note, colour in (("failures", "", "red"), ("failed_attempts", ", to be tried again", "yellow")):
            for group in run[key][: None if details else FEW]:
                cause = results.with_file_quoted(group["cause"])
                say(f"\n  {len(group['tasks']):,} x {cause}{note}: {log.some(group['tasks'])}", colour)
                for line in wording.last_lines(group["example"]):
                    say(f"      {wording.shortened(line)}")
        for name, behind in list(run["blocked"].items())[: None if details else FEW]:
            say(f"\n  {len(behind):,} blocked by {name}: {log.some(behind)}", "yellow")
        if details:
            say()
            keys = ["name", "state", "attempts", *where_keys, "job_id", "host", "cause", "exit_code"]
            rows = [[*(task[key] for key in keys), _some(task["waits_for"])] for task in run["tasks"]]
            columns = [*keys, "waits_for"] if run["unready"] else keys
            table(columns, [row[: len(columns)] for row in rows], "  ")


def _amount(found: dict[str, Any]) -> str:
    return f"{log.count(found['files'], 'file')} ({log.size(found['size'])})"


def unlisted_note(count: int) -> str:
    return f"{count:,} more {'has' if count == 1 else 'have'} results from earlier runs; --all shows them"


def _title(run: dict[str, Any]) -> str:
    where = paths.shown(Path(run["work_dir"]))
    return f"{where} ({run['name']})" if run["name"] else where


def status_lines(runs: list[dict[str, Any]]) -> None:
    table(["run", "state", "tasks"], [[_title(run), run["state"], wording.counts(run["counts"])] for run in runs])


def where(found: dict[str, Any]) -> None:
    for key, value in found.items():
        for each in value if isinstance(value, list) else [value]:
            say(f"{key.replace('_', ' '):8}{_cell(each) or '-'}")


def why(found: dict[str, Any], everything: bool) -> None:
    verdict = "is current" if found["current"] else f"is not current: {'; '.join(found['reasons'])}"
    say(f"{_cell(found['file'])} {verdict}", "green" if found["current"] else "yellow")
    if found["note"]:
        say(found["note"])
    _origin("made by", found["task"], everything)
    for task in found["upstream"][: None if everything else FEW]:
        _origin("upstream", task, everything)
    if not everything and (rest := len(found["upstream"]) - FEW) > 0:
        say(f"\nand {rest:,} more upstream; --all lists them")


def _origin(title: str, task: dict[str, Any], everything: bool) -> None:
    say(f"\n{title} {_cell(task['name'])}" + "".join(f"\n  outdated     {each}" for each in task["reasons"]))
    inputs = [
        "  ".join(filter(None, [each["path"], each["hash"], each["from"] and f"from {each['from']}", each["note"]]))
        for each in task["inputs"]
    ]
    if not everything and len(inputs) > 2 * FEW:
        inputs[2 * FEW :] = [f"and {len(inputs) - 2 * FEW:,} more"]
    times = (time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(task[key])) for key in ("began", "ended") if task[key])
    rows = {
        "command": [task["command"]] if isinstance(task["command"], str) else task["command"],
        "folder": [task["folder"]],
        "parameters": [" ".join(f"{key}={value}" for key, value in task["params"].items())],
        "inputs": inputs,
        "environment": [
            f"{key}: {' '.join(each) if isinstance(each, list) else each}"
            for key, each in task["environment"].items()
            if each
        ],
        "ran": [
            ", ".join(filter(None, [task["machine"], wording.place(task["job_id"], task["host"]), " to ".join(times)]))
        ],
        "logs": [paths.shown(Path(each)) for each in task["logs"]],
    }
    for label, lines in rows.items():
        for number, line in enumerate(filter(None, lines)):
            say(f"  {'' if number else label:13}{_cell(line)}")


def usage(runs: list[dict[str, Any]]) -> None:
    for number, run in enumerate(runs):
        if number:
            say()
        say(f"{_title(run)}: {log.count(run['jobs'], 'job')}")
        rows = [[title, *map(_hours, run[key].values())] for key, title in _HOURS.items()]
        table(["", *run["core_hours"]], rows, "  ")
        for label, cost in run["machines"].items():
            hours = ", ".join(f"{_hours(cost[key]['total'])} {title}" for key, title in _HOURS.items())
            say(
                f"  on {_cell(label)}: {log.count(cost['tasks'], 'task')} done "
                f"in {log.count(cost['jobs'], 'job')}, {hours}"
            )
        if times := run["task_seconds"]:
            spread = ", ".join(f"{key} {units.brief(times[key])}" for key in ("min", "median", "max"))
            say(f"  {log.count(times['count'], 'finished task')}: {spread}")
        say(f"  peak memory: {f'{peak:,} MiB' if (peak := run['peak_memory_mib']) else 'not reported'}")
        if advice := [f"{key} {value}" for key, value in run["suggested"].items() if value]:
            say(f"  suggested: {', '.join(advice)}")


def usage_lines(runs: list[dict[str, Any]], total: dict[str, Any]) -> None:
    rows = [
        [title, *map(_hours, run["core_hours"].values()), _hours(run["gpu_hours"]["total"])]
        for title, run in (*((_title(each), each) for each in runs), ("all", total))
    ]
    table(["run", *list(total["core_hours"])[:-1], *_HOURS.values()], rows)


def _hours(hours: float) -> str:
    return f"{hours:,.4f}" if 0 < hours < 1 else f"{hours:,.1f}"


def metrics(rows: list[dict[str, Any]], form: str) -> None:
    if form == "json":  # JSON has no NaN, and null would mean missing.
        as_json([{**row, "values": {name: _finite(value) for name, value in row["values"].items()}} for row in rows])
        return
    header, body = notebook.flat_metrics(rows)
    if form == "table":
        table(header, body)
    else:
        csv.writer(sys.stdout, lineterminator="\n").writerows([_inert(cell) for cell in row] for row in (header, *body))


def _finite(value: float | None) -> object:
    return value if value is None or math.isfinite(value) else str(value)


def _inert(cell: object) -> object:
    """Text that a spreadsheet will not take for a formula."""
    if not isinstance(cell, str):
        return json.dumps(cell) if isinstance(cell, list) else cell
    text = log.printable(cell)
    return f"'{text}" if re.match(r"\s*[=+\-@]", cell) else text


def step(done: CheckStep) -> None:
    first, *rest = done.detail.splitlines() or [""]
    say(f"{'ok' if done.passed else 'FAILED':7}{done.name:12}{first}", "green" if done.passed else "red")
    for line in rest:
        say(f"{'':19}{line}")
