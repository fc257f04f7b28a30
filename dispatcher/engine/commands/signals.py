"""Leaving on Ctrl-C or SIGTERM with the jobs running, and saying how to go on."""

from __future__ import annotations

import contextlib
import shlex
import signal
import threading
from collections.abc import Iterator
from pathlib import Path

from dispatcher.helpers import log, paths


class Terminated(SystemExit):
    """SIGTERM, as an exception, so that the driver can leave in good order."""


def _terminate(number: int, frame: object) -> None:
    raise Terminated(128 + number)


@contextlib.contextmanager
def leaving_politely(work_dir: Path) -> Iterator[None]:
    # A handler of the caller's own is left in charge.
    takes_over = (
        threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    )
    if takes_over:
        signal.signal(signal.SIGTERM, _terminate)
    try:
        yield
    except (KeyboardInterrupt, Terminated):
        say_how_to_go_on(work_dir)
        raise
    finally:
        if takes_over and signal.getsignal(signal.SIGTERM) is _terminate:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def say_how_to_go_on(work_dir: Path) -> None:
    where = shlex.quote(paths.shown(work_dir))
    log.warn(
        "interrupted; submitted jobs keep running.\n"
        f"  To carry on: run the same command again, or dispatcher resume {where}\n"
        f"  To stop them: dispatcher cancel {where}"
    )
