"""The commands that show a recorded run, and change nothing."""

from __future__ import annotations

import time
from pathlib import Path

import click

from dispatcher import JobRecord
from dispatcher.cli import loading, output
from dispatcher.cli.options import (
    FILE,
    json_option,
    machine_option,
    name_option,
    recursive_option,
    unlisted_option,
    work_dir_argument,
)
from dispatcher.helpers import log
from dispatcher.record import results


@click.command()
@work_dir_argument()
@machine_option
@name_option
@click.option("--refresh", is_flag=True, help="Ask the machine, not only the record.")
@click.option("--watch", is_flag=True, help="Keep showing it until nothing is running.")
@click.option("--tasks", "details", is_flag=True, help="List every job and task.")
@unlisted_option
@recursive_option
@json_option
def status(folder: str, machine: str | None, run_name: str | None, refresh: bool, watch: bool, **flags: bool) -> None:
    """Show the runs of a work dir: their jobs, tasks and failures."""
    records, shown = loading.records(folder, machine, run_name, refresh, flags["recursive"]), None
    as_json, details = flags["as_json"], flags["details"] or flags["unlisted"]
    wants_tasks = details or (as_json and not flags["recursive"])
    while True:
        runs = [record.status(refresh=refresh, details=wants_tasks, unlisted=flags["unlisted"]) for record in records]
        if runs != shown:
            if watch and not as_json:
                click.clear()
            if as_json:
                output.as_json({"runs": runs})
            elif flags["recursive"] and not details:
                output.status_lines(runs)
            else:
                output.status(runs, details, refresh)
        shown = runs
        alive = any(
            each["driver"] or (refresh and each["counts"]["running"] + each["counts"]["waiting"]) for each in runs
        )
        if not watch or not alive:
            return
        time.sleep(10 if refresh else 1)


@click.command()
@work_dir_argument(required=True)
@click.argument("name", metavar="TASK")
@machine_option
@name_option
@click.option("-f", "--follow", is_flag=True, help="Keep printing until it ends.")
@click.option("-n", "--tail", type=click.IntRange(0), help="Only the last lines.")
@click.option("--out", is_flag=True, help="Standard output alone.")
@click.option("--err", is_flag=True, help="Standard error alone.")
@click.option("--job", is_flag=True, help="The output of the task's job: its set-up, the scheduler.")
def logs(
    folder: str, name: str, machine: str | None, run_name: str | None, follow: bool, tail: int | None, **streams: bool
) -> None:
    """Print the output of a task (by name, folder or index) or of a job (by id), wherever it is now."""
    if sum(streams.values()) > 1:
        raise click.UsageError("give one of --out, --err and --job; without them, both of a task's streams are shown")
    stream = next((each for each, wanted in streams.items() if wanted), None)
    (record,) = loading.owners(loading.records(folder, machine, run_name), [name])
    has_printed = False
    for kind, data in record._streams(name, stream, tail, follow):
        output.raw(data, err=kind == "err" and not stream)
        has_printed = True
    if stream == "job" and not has_printed and tail != 0:
        log.info(f"there is no job output for {name}")


@click.command()
@work_dir_argument(required=True)
@click.argument("task")
@machine_option
@name_option
@json_option
def where(folder: str, task: str, machine: str | None, run_name: str | None, as_json: bool) -> None:
    """Print a task's job, host and remote folder."""
    (record,) = loading.owners(loading.records(folder, machine, run_name), [task])
    (output.as_json if as_json else output.where)(record.where(task))


@click.command()
@click.argument("file", type=click.Path())
@click.option("--all", "everything", is_flag=True, help="Every input, and every task upstream.")
@json_option
def why(file: str, everything: bool, as_json: bool) -> None:
    """Say what made a file, from which inputs, and whether it is still current."""
    found = JobRecord.why(file)
    if as_json:
        output.as_json(found)
    else:
        output.why(found, everything)


@click.command()
@work_dir_argument()
@name_option
@recursive_option
@json_option
def usage(folder: str, run_name: str | None, recursive: bool, as_json: bool) -> None:
    """Show the core-hours and GPU-hours that the runs have cost, and for what."""
    from dispatcher.views.usage import total

    runs = [record.usage() for record in JobRecord.find(folder, name=run_name, recursive=recursive)]
    if as_json:
        output.as_json({**total(runs), "runs": runs})
    elif recursive:
        output.usage_lines(runs, total(runs))
    else:
        output.usage(runs)


@click.command()
@work_dir_argument(required=True)
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
@machine_option
@name_option
@click.option("--file", help="Read this file of each task instead of its logs.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@click.option("--params", is_flag=True, help="Add a column for each parameter that Task.map filled in.")
@unlisted_option
@json_option
def metrics(
    folder: str, names: tuple[str, ...], machine: str | None, run_name: str | None, file: str | None, **flags: bool
) -> None:
    """Tabulate the last NAME=value or NAME: value in each task's log."""
    if flags["as_csv"] and flags["as_json"]:
        raise click.UsageError("give --csv or --json, not both")
    records, unlisted = loading.records(folder, machine, run_name), flags["unlisted"]
    rows = [
        row for each in records for row in each.metrics(names, file=file, params=flags["params"], unlisted=unlisted)
    ]
    output.metrics(rows, "json" if flags["as_json"] else "csv" if flags["as_csv"] else "table")
    if nowhere := [name for name in names if all(row["values"][name] is None for row in rows)]:
        where = file or "its logs; if it is in another file, name that with --file"
        log.info(f"no task has a value of {log.some(nowhere)} in {where}")
    if not unlisted and (more := sum(len(results.unlisted_results(record._state)) for record in records)):
        log.info(output.unlisted_note(more))


@click.command()
@work_dir_argument()
@click.option("-o", "--output", "file", type=FILE, default="report.html", show_default=True)
@name_option
@click.option(
    "--metric", "metrics", metavar="NAME", multiple=True, help="As for `metrics`; by default those in the logs."
)
@click.option("--file", "metrics_file", help="Read the metrics in this file of each task.")
def report(folder: str, file: str, run_name: str | None, metrics: tuple[str, ...], metrics_file: str | None) -> None:
    """Write one self-contained HTML file: an overview of the work dir, and where the time went."""
    from dispatcher.views.report import write

    write([record._copy() for record in JobRecord.find(folder, name=run_name)], Path(file), metrics, metrics_file)
    output.say(f"wrote {file}")


COMMANDS = (status, logs, where, why, usage, metrics, report)
