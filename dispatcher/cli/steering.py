"""The commands that act on a recorded run."""

from __future__ import annotations

import shlex
from typing import Any

import click

from dispatcher.cli import loading, output
from dispatcher.cli.options import (
    change_option,
    driving_options,
    machine_option,
    name_option,
    skip_option,
    work_dir_argument,
)
from dispatcher.errors import DispatcherError
from dispatcher.helpers import log


@click.command()
@work_dir_argument()
@machine_option
@name_option
@driving_options
@change_option
@skip_option
def resume(folder: str, machine: str | None, run_name: str | None, **options: Any) -> None:
    """Carry on from the record alone, without the script that made it."""
    errors = []
    for record in loading.records(folder, machine, run_name):
        try:
            record.resume(**options)
        except DispatcherError as error:  # The work dir's other runs still get their turn.
            errors.append(error)
    for earlier in errors[:-1]:
        log.warn(str(earlier))
    if errors:
        raise errors[-1]


@click.command()
@work_dir_argument()
@click.argument("tasks", metavar="[TASK]...", nargs=-1)
@machine_option
@name_option
@click.option("--queued", is_flag=True, help="Only what has not started; the rest finishes.")
def cancel(folder: str, tasks: tuple[str, ...], machine: str | None, run_name: str | None, queued: bool) -> None:
    """Stop the jobs, and a live driver with them. With TASKs, stop only those, until `retry`."""
    records = loading.records(folder, machine, run_name)
    if tasks:
        count = sum(record.cancel(names, queued=queued) for record, names in loading.owners(records, tasks).items())
        finished = len(set(tasks)) - count
        output.say(f"cancelled {log.count(count, 'task')}" + (f"; {finished:,} had finished" if finished else ""))
    else:
        count = sum(record.cancel(queued=queued) for record in records)
        output.say(f"cancelled {log.count(count, 'task' if queued else 'job')}")


@click.command()
@work_dir_argument()
@click.argument("tasks", metavar="[TASK]...", nargs=-1)
@machine_option
@name_option
@click.option("--again", is_flag=True, help="Even if these TASKs have finished. Their results are set aside.")
def retry(folder: str, tasks: tuple[str, ...], machine: str | None, run_name: str | None, again: bool) -> None:
    """Let cancelled and failed tasks run again, with all their retries. By default, all of them."""
    records = loading.records(folder, machine, run_name)
    owners = loading.owners(records, tasks) if tasks else dict.fromkeys(records)
    counts = {record: record.retry(names, again=again) for record, names in owners.items()}
    needs_a_driver = any(count and not record._record.driver.holder() for record, count in counts.items())
    advice = f"; no driver is running, so start one: dispatcher resume {shlex.quote(folder)}" if needs_a_driver else ""
    output.say(f"{log.count(sum(counts.values()), 'task')} to run again{advice}")


@click.command()
@work_dir_argument()
@click.argument("task", required=False)
@click.argument("files", metavar="[FILE]...", nargs=-1)
@machine_option
@name_option
@click.option("--partial", is_flag=True, help="Copy TASK's files as they are to a folder of their own, and print it.")
def fetch(
    folder: str, task: str | None, files: tuple[str, ...], machine: str | None, run_name: str | None, partial: bool
) -> None:
    """Bring finished results home now, or FILEs that a task left on the machine, or what it has written so far."""
    if partial + bool(files) != (task is not None):
        raise click.UsageError("give a TASK with FILEs, a TASK with --partial, or neither")
    records = loading.records(folder, machine, run_name)
    if task is None:
        output.say(f"fetched {log.count(sum(record.fetch() for record in records), 'result')}")
        return
    (record,) = loading.owners(records, [task])
    for path in [record.fetch_partial(task)] if partial else record.fetch_files(task, files):
        output.say(str(path))


@click.command()
@work_dir_argument()
@machine_option
@name_option
@click.option("--force", is_flag=True, help="Even if jobs are alive or results are not home. They are lost.")
@click.option("--kept", is_flag=True, help="The remote outputs too.")
def clean(folder: str, machine: str | None, run_name: str | None, force: bool, kept: bool) -> None:
    """Remove the remote files, leftovers too. The record, the results and the logs stay."""
    for record in loading.records(folder, machine, run_name):
        record.clean(force=force, kept=kept)
    output.say("the remote files are gone")


COMMANDS = (resume, cancel, retry, fetch, clean)
