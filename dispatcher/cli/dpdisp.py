"""The `dpdisp` program."""

from __future__ import annotations

from typing import Any

import click

from dispatcher.cli import loading
from dispatcher.cli.errors import Guarded
from dispatcher.compat.by_hash import handle_submission
from dispatcher.compat.submission import Submission
from dispatcher.loading import script_file

allow_ref_option = click.option("--allow-ref", is_flag=True, help="Follow $ref to other files.")


@click.group(cls=Guarded, invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
@click.pass_context
def dpdisp(context: click.Context) -> None:
    """dpdispatcher's command line, served by dispatcher."""
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


@dpdisp.command()
@click.argument("file")
@click.option("--dry-run", is_flag=True, help="Send the inputs and submit nothing.")
@click.option("--exit-on-submit", is_flag=True, help="Return once the jobs are submitted.")
@click.option("--continue-on-failure", is_flag=True, default=None, help="Go on when a task has failed for good.")
@click.option("--no-clean", is_flag=True, help="Keep the remote files.")
@allow_ref_option
def submit(file: str, no_clean: bool, allow_ref: bool, **options: Any) -> None:
    """Run a submission file."""
    loaded = loading.submission(file, (), None, allow_ref, Submission)
    loaded.run_submission(clean=not no_clean, **options)
    if options["exit_on_submit"]:
        click.echo(f"submission hash: {loaded.submission_hash}")


@dpdisp.command()
@click.argument("script")
@allow_ref_option
def run(script: str, allow_ref: bool) -> None:
    """Run a Python script that describes its submission in a PEP 723 block."""
    Submission(**script_file.arguments(script, allow_ref=allow_ref, defaults=Submission._defaults)).run_submission()


@dpdisp.command()
@click.argument("hash")
@click.option("--download-terminated-log", "logs", is_flag=True, help="Fetch the logs of failed tasks.")
@click.option("--download-finished-task", "finished", is_flag=True, help="Fetch the outputs of finished tasks.")
@click.option("--reset-fail-count", "reset", is_flag=True, help="Renew the retries.")
@click.option("--clean", is_flag=True, help="Remove the remote files, and forget the hash.")
def submission(hash: str, logs: bool, finished: bool, reset: bool, clean: bool) -> None:
    """Act on a saved submission."""
    if not (logs or finished or reset or clean):
        raise click.UsageError("give at least one of the options")
    handle_submission(
        submission_hash=hash,
        download_terminated_log=logs,
        download_finished_task=finished,
        clean=clean,
        reset_fail_count=reset,
    )


def main() -> None:
    dpdisp(prog_name="dpdisp")
