"""How a command ends: a message and an exit status, and a traceback only when asked for."""

from __future__ import annotations

import contextlib
import os
import sys
from collections import Counter
from typing import Any

import click

from dispatcher.errors import CancelledError, ConfigError, DispatcherError, TasksFailedError
from dispatcher.helpers import log
from dispatcher.record.record import NoRecordError

TASKS_FAILED, BAD_INPUT, FAILED, CANCELLED, INTERRUPTED, PIPE_CLOSED = 1, 2, 3, 4, 130, 141

_STATUSES = {
    TasksFailedError: TASKS_FAILED,
    ConfigError: BAD_INPUT,
    NoRecordError: BAD_INPUT,
    CancelledError: CANCELLED,
}


class Guarded(click.Group):
    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        if command and not ctx.resilient_parsing:
            _refuse_repeats(
                command, click.Context(command, ctx, name, resilient_parsing=True, **command.context_settings), rest
            )
        return name, command, rest

    def invoke(self, ctx: click.Context) -> Any:
        try:
            result = super().invoke(ctx)
            sys.stdout.flush()
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it ends.
            sys.exit(PIPE_CLOSED)
        except (DispatcherError, OSError, KeyboardInterrupt) as error:
            if ctx.params.get("debug"):
                raise
            if isinstance(error, KeyboardInterrupt):
                sys.exit(INTERRUPTED)
            with contextlib.suppress(OSError):
                print(f"dispatcher: error: {log.printable(str(error))}", file=sys.stderr)
            sys.exit(next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), FAILED))
        return result


def _refuse_repeats(command: click.Command, context: click.Context, words: list[str]) -> None:
    """Of an option that is given twice, click would take the last without a word."""
    _, _, given = command.make_parser(context).parse_args(list(words))
    for option, times in Counter(given).items():
        is_single = (
            isinstance(option, click.Option) and not option.multiple and (option.secondary_opts or not option.is_flag)
        )
        if times > 1 and is_single:
            names = " or ".join([option.opts[-1], *option.secondary_opts])
            raise click.UsageError(f"{names} may be given only once", context)
