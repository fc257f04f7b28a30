"""From the arguments of `run` and `plan` to a submission: a file, a list of commands, or a pattern and a command."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from dispatcher import Machine, Resources, Submission, Task
from dispatcher.cli import loading, output
from dispatcher.cli.options import FILE, change_option, ref_option, skip_option, stacked
from dispatcher.errors import ConfigError
from dispatcher.loading import one_liners, submission_file
from dispatcher.loading.machine_list import Entry, beyond, to_data

MOST_JOBS = 50  # On a scheduler, for a one-liner that does not say.
_RESOURCES = {
    "--cpus": ("cpu_per_node", "N", "CPUs on each node of a job."),
    "--gpus": ("gpu_per_node", "N", "GPUs on each node of a job."),
    "--nodes": ("number_node", "N", "Nodes for each job."),
    "--memory": ("memory", "SIZE", "Memory on each node, such as 4G."),
    "--walltime": ("walltime", "TIME", "The time limit of a job, such as 2h."),
    "--queue": ("queue_name", "NAME", "The queue or partition."),
    "--account": ("account", "NAME", "The account to charge."),
    "-j --jobs": ("max_jobs", "N", "The most jobs in flight."),
}

options = stacked(
    click.argument("words", metavar="[FILE | -- COMMAND...]", nargs=-1),
    click.option(
        "--commands", type=click.Path(dir_okay=False, allow_dash=True), help="A task for each line; - reads them."
    ),
    click.option("--each", metavar="PATTERN", help="Run COMMAND in each folder that matches."),
    click.option("--send", metavar="PATTERN", multiple=True, help="Files that all those tasks read."),
    click.option("--print", "prints", is_flag=True, help="Only print the submission file that those stand for."),
    click.option(
        "--machine",
        metavar="MACHINE",
        multiple=True,
        help="A file, a type, or TYPE://USER@HOST/FOLDER. Repeat it for several.",
    ),
    click.option("--resources", type=FILE, help="A resources file, instead of the submission's own."),
    *(click.option(*flag.split(), key, metavar=word, help=text) for flag, (key, word, text) in _RESOURCES.items()),
    ref_option,
    click.option("--only", metavar="PATTERN", multiple=True, help="Only the tasks that match, and what they need."),
    skip_option,
    click.option("--rerun", is_flag=True, default=None, help="Run finished tasks again too."),
    change_option,
)


def submission(given: dict[str, Any]) -> Submission | None:
    """It takes its own options out of those `given`. With --print, it prints and returns None."""
    words, commands, each, send, prints = map(given.pop, ("words", "commands", "each", "send", "prints"))
    machines, resources, allow_ref = map(given.pop, ("machine", "resources", "allow_ref"))
    flags = {key: value for key, _, _ in _RESOURCES.values() if (value := given.pop(key)) is not None}
    if (commands is not None) + (each is not None) + (len(words) if each is None else 0) != 1:
        raise click.UsageError("give one submission FILE, or --commands FILE, or --each PATTERN -- COMMAND")
    if commands is None and each is None:
        if send or prints:
            raise click.UsageError("--send and --print go with --commands or --each")
        loaded = loading.submission(words[0], machines, resources, allow_ref, Submission)
        loaded.resources = _with(flags, loaded.resources) if flags else loaded.resources
        return loaded
    several = loading.several(machines, allow_ref) if machines[1:] else []
    where, asked = loading.machine_and_resources(machines[0], resources, allow_ref) if machines else (Machine(), None)
    if several or asked is None:
        asked = loading.part(Resources, resources, allow_ref) if resources else _pooled(where, bool(several))
    has_copies, is_here = not where.context.in_place, Path(where.context.local_root).resolve() == Path.cwd()
    tasks = one_liners.of_folders(each, words) if commands is None else one_liners.of_commands(commands, has_copies)
    work_base, asked, machine = (
        "." if is_here else str(Path.cwd()),
        _with(flags, asked),
        where if len(machines) == 1 else None,
    )
    data = {"work_base": work_base, "forward_common_files": list(send), "task_list": tasks}
    if prints:
        output.raw(_as_a_file(data, machine, several, asked).encode())
        return None
    if commands is None:
        return Submission(
            **submission_file.arguments(data, "--each", machine=machine, machines=several, resources=asked)
        )
    return Submission(
        work_base, machine, asked, send, task_list=(Task(**each) for each in tasks), machines=several or None
    )


def _pooled(machine: Machine, is_one_of_several: bool) -> Resources:
    return Resources(pool=True, max_jobs=None if machine.is_one_host or is_one_of_several else MOST_JOBS)


def _with(flags: Mapping[str, str], resources: Resources) -> Resources:
    try:
        return Resources.deserialize({**resources.serialize(), **flags})
    except ConfigError as error:
        words = str(error)
        for flag, (key, _, _) in _RESOURCES.items():
            words = words.replace(f"resources.{key}", flag.split()[-1])
        raise ConfigError(words) from None


def _as_a_file(data: Mapping[str, Any], machine: Machine | None, several: list[Entry], resources: Resources) -> str:
    """JSON with a line for each task, and without what is as by default."""
    head = {key: value for key, value in data.items() if value and key != "task_list"}
    plain = {**Machine().serialize(), "batch_type": None, "context_type": None}
    if machine:
        head["machine"] = beyond(plain, machine.serialize(redact=True))
    if several:
        head["machines"] = [{**each, "machine": beyond(plain, each["machine"])} for each in map(to_data, several)]
    head["resources"] = beyond(Resources().serialize(), resources.serialize())
    lines = [f"  {json.dumps(key)}: {json.dumps(value)}," for key, value in head.items()]
    tasks = ",\n".join(f"    {json.dumps(task)}" for task in data["task_list"])
    return "\n".join(["{", *lines, '  "task_list": [', tasks, "  ]", "}", ""])
