"""The options and arguments that several commands share."""

from __future__ import annotations

import functools
from collections.abc import Callable

import click

Command = Callable[..., None]
FILE = click.Path(dir_okay=False)

machine_option = click.option("--machine", metavar="MACHINE", help="A machine file, instead of the recorded one.")
name_option = click.option("--name", "run_name", metavar="NAME", help="Only the run of this name.")
recursive_option = click.option(
    "-r", "--recursive", is_flag=True, help="Every work dir below DIR, a line for each run."
)
unlisted_option = click.option("--all", "unlisted", is_flag=True, help="Earlier tasks that have results too.")
ref_option = click.option("--allow-ref", is_flag=True, help="Follow $ref to other files.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
change_option = click.option(
    "--on-change",
    type=click.Choice(["keep", "rerun"]),
    help="What to do with finished or running work when a command, the outputs or the environment changed.",
)
skip_option = click.option("--skip-failed", is_flag=True, help="Leave alone the failed tasks that have not changed.")


def stacked(*decorators: Callable[[Command], Command]) -> Callable[[Command], Command]:
    return lambda command: functools.reduce(lambda inner, decorate: decorate(inner), reversed(decorators), command)


driving_options = stacked(
    click.option("--exit-on-submit", is_flag=True, help="Return once the jobs are submitted."),
    click.option("--clean/--no-clean", default=None, help="Remove the remote files after success (the default)."),
    click.option("--check-interval", metavar="SECONDS", help="Time between questions to the scheduler (30)."),
)


def work_dir_argument(required: bool = False) -> Callable[[Command], Command]:
    default = {} if required else {"default": "."}
    return click.argument("folder", metavar="DIR" if required else "[DIR]", type=click.Path(file_okay=False), **default)  # type: ignore[arg-type]
