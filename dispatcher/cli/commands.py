"""The command line, with the commands that need no record. Each calls its Python counterpart and prints the result."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

import click

from dispatcher import Submission, __version__
from dispatcher.cli import describing, loading, looking, output, steering
from dispatcher.cli.errors import FAILED, Guarded
from dispatcher.cli.options import (
    FILE,
    driving_options,
    json_option,
    ref_option,
)
from dispatcher.errors import ConfigError, DispatcherError
from dispatcher.helpers import paths
from dispatcher.resources import checked_for


@click.group(cls=Guarded, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="dispatcher")
@click.option("--debug", is_flag=True, envvar="DISPATCHER_DEBUG", help="Show a traceback for any error.")
def cli(debug: bool) -> None:
    """Run shell tasks on a workstation, a cluster or a cloud. Kill it at any moment and run it again.

    Exit status: 0 success, 1 tasks failed, 2 bad input, 3 another error, 4 cancelled, 130 or 143 interrupted.
    """


for each in (*looking.COMMANDS, *steering.COMMANDS):
    cli.add_command(each)


@cli.command()
@describing.options
@driving_options
@click.option(
    "--stale-outputs",
    type=click.Choice(["move", "keep"]),
    help="Files that only an edited task's old version made: move them aside (the default), or keep them.",
)
@click.option("--once", is_flag=True, default=None, help="Do nothing if the latest run of this name completed.")
@click.option("--dry-run", is_flag=True, help="Send the inputs and submit nothing.")
@click.option("--continue-on-failure/--stop-on-failure", default=None, help="Whether one failed task stops the run.")
def run(**options: Any) -> None:
    """Run a submission file, a list of commands or a command in many folders, or carry on with it."""
    if submission := describing.submission(options):
        submission.run_submission(**{key: value for key, value in options.items() if value is not None})


@cli.command()
@describing.options
@click.option("--script", is_flag=True, help="Print the first job's script.")
@click.option("--all", "everything", is_flag=True, help="List every task, not only the first of each kind.")
@json_option
def plan(**options: Any) -> None:
    """Say what would run, be kept or be adopted, and why. Changes nothing."""
    if (submission := describing.submission(options)) is None:
        return
    found = submission.plan(**{key: options[key] for key in ("rerun", "on_change", "only", "skip_failed")})
    if options["script"]:
        if found.script is None:
            raise DispatcherError("nothing would be submitted, so there is no script; add --rerun to see one")
        output.raw(found.script.encode())
    elif options["as_json"]:
        places = [place._asdict() if place else {"job_id": None, "host": ""} for place in found.places]
        tasks = [{**task._asdict(), **place} for task, place in zip(found.tasks, places, strict=True)]
        more = zip(tasks, found.waits_for, found.machines, strict=True)
        tasks = [{**task, "waits_for": earlier, "machine": machine} for task, earlier, machine in more]
        output.as_json({"jobs": found.jobs, "bytes_to_send": found.bytes_to_send, "tasks": tasks})
    else:
        output.plan(found, options["everything"])


@cli.command()
@click.argument("machine", type=FILE)
@click.option("--state", help="waiting, running, ended, or the scheduler's own word.")
@click.option("--name", help="A name, or a pattern such as 'train*'.")
@click.option("--share", help="A share identifier or quota share.")
@click.option("--queue", "queue_name", help="One queue or partition.")
@ref_option
@json_option
def queue(machine: str, allow_ref: bool, as_json: bool, **filters: Any) -> None:
    """List your jobs on a scheduler or service, whoever submitted them."""
    loaded, resources = loading.machine_and_resources(machine, None, allow_ref)
    if (
        resources
        and not filters["queue_name"]
        and loaded.scope(checked_for(resources, loaded.option_fields(), quiet=True)) == resources.queue_name
    ):
        filters["queue_name"] = resources.queue_name
    jobs = [job._asdict() for job in loaded.queue(**filters)]
    if as_json:
        output.as_json(jobs)
    elif jobs:
        columns = [key for key in ("id", "name", "state", "queue", "share", "reason") if any(job[key] for job in jobs)]
        output.table(columns, [[job[key] for key in columns] for job in jobs])
    else:
        state = filters["state"]
        unusual = state and state.lower() not in ("waiting", "running", "ended")
        output.say(f"no jobs are {state!r}; every machine knows waiting, running and ended" if unusual else "no jobs")


@cli.command()
@click.argument("machine", type=FILE)
@click.argument("resources", type=FILE, required=False)
@click.option("--wait", default="10m", show_default=True, help="How long the trial job may wait in the queue.")
@ref_option
def check(machine: str, resources: str | None, wait: str, allow_ref: bool) -> None:
    """Validate a config, connect, write, and run one tiny job through the real set-up."""
    status = 0
    for label, loaded, asked in loading.all_to_check(machine, resources, allow_ref):
        if label:
            output.say(f"{label}:")
        steps = loaded.check(asked, wait=wait, on_step=output.step)
        status = status if steps[-1].passed else 2 if len(steps) == 1 else FAILED
    if status:
        sys.exit(status)


@cli.command()
@click.argument("machine", type=FILE)
@click.option("--clear", is_flag=True, help="Empty it. Runs that are under way lose nothing.")
@ref_option
@json_option
def cache(machine: str, clear: bool, allow_ref: bool, as_json: bool) -> None:
    """Show how much a machine's cache of large files holds."""
    loaded, _ = loading.machine_and_resources(machine, None, allow_ref)
    usage = loaded.clear_cache() if clear else loaded.cache_usage()
    if as_json:
        output.as_json(usage._asdict())
    else:
        output.cache(usage, clear)


@cli.command()
@click.argument("batch_type", metavar="[TYPE]", default="Shell")
@click.option("-o", "--output", "file", type=click.Path(allow_dash=True), default="submission.json", show_default=True)
def init(batch_type: str, file: str) -> None:
    """Write a starter submission file for a machine type, such as Slurm."""
    data = Submission.starter(batch_type)
    if file.lower().endswith((".yaml", ".yml")):
        import yaml

        text = yaml.safe_dump(data, sort_keys=False)
    else:
        text = json.dumps(data, indent=2) + "\n"
    if file == "-":
        output.raw(text.encode())
        return
    try:
        with open(file, "x", encoding="utf-8") as target:
            target.write(text)
    except OSError as error:
        raise ConfigError(f"{file}: {error.strerror}; name another file with --output") from None
    shown = paths.shown(Path(file))
    output.say(f"wrote {shown}. Edit it, then:\n  dispatcher check {shown}\n  dispatcher run {shown}")


@cli.command()
@click.argument("kind", type=click.Choice(["submission", "machine", "resources", "task"]), default="submission")
def schema(kind: str) -> None:
    """Print the JSON Schema of a config, for editors."""
    output.as_json(Submission.json_schema(kind))


@cli.command("exec", context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def execute(command: tuple[str, ...]) -> None:
    """Run a program so that `import dpdispatcher` gives this implementation, in its children too."""
    from dispatcher.compat import switching

    switching.execute(command)


@cli.command()
@click.argument("action", type=click.Choice(["enable", "disable", "status"]))
def compat(action: str) -> None:
    """Stand in for dpdispatcher in this whole Python environment, or stop doing so."""
    from dispatcher.compat import switching

    if action == "enable":
        switching.enable()
    elif action == "disable":
        switching.disable()
    gives = "gives" if switching.is_enabled() else "does not give"
    output.say(f"`import dpdispatcher` {gives} dispatcher in {sys.prefix}")


@cli.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print the completion script: eval "$(dispatcher completion bash)"."""
    from click.shell_completion import get_completion_class

    kind = get_completion_class(shell)
    assert kind
    output.raw(kind(cli, {}, "dispatcher", "_DISPATCHER_COMPLETE").source().encode() + b"\n")
