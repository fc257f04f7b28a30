"""Progress of a run: a live display on a terminal, and calm plain lines elsewhere."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING

from dispatcher.config import units
from dispatcher.engine.loop.progress import Display, Progress
from dispatcher.helpers import log
from dispatcher.record.results import Status
from dispatcher.views import wording

if TYPE_CHECKING:
    from rich.live import Live

PLAIN_AFTER = 5.0
PLAIN_PAUSE = 30.0
PLAIN_LOOK = 2.0  # A new kind of failure gets a line of its own, and does not wait for the pause.
MOST_KINDS = 10
LIVE_PAUSE = 0.25
LIVE_AFTER = 0.5  # A run that is over at once needs no display, nor the time to import one.
RATE_WINDOW = 600

_ENDED = (Status.COLLECTING, Status.DONE, Status.FAILED, Status.BLOCKED, Status.CANCELLED, Status.ABANDONED)
_terminal = threading.Lock()  # Of several submissions in one process, the first gets the live display.


@contextlib.contextmanager
def display(may_be_live: bool = True) -> Iterator[Display]:
    # Under the facade, progress must reach the logger's own handlers, and the terminal is the caller's.
    wanted = (
        may_be_live and log.logger.propagate and log.logger.level <= logging.INFO and os.environ.get("TERM") != "dumb"
    )
    live = wanted and sys.stderr is not None and sys.stderr.isatty() and _terminal.acquire(blocking=False)
    progress = _Live() if live else _Plain()
    try:
        yield progress
    finally:
        progress.close()
        if live:
            _terminal.release()


class _Plain:
    def __init__(self) -> None:
        self._next_time, self._next_line = time.monotonic() + PLAIN_LOOK, time.monotonic() + PLAIN_AFTER
        self._said = ""
        self._kinds_told: set[str] = set()

    def is_due(self) -> bool:
        return time.monotonic() >= self._next_time

    def show(self, progress: Progress) -> None:
        self._next_time = time.monotonic() + PLAIN_LOOK
        for kind, words in wording.failures_so_far(progress.failures).items():
            if kind not in self._kinds_told and len(self._kinds_told) < MOST_KINDS:
                self._kinds_told.add(kind)
                log.info(f"failed so far: {words}")
        line = "; ".join([wording.counts(progress.counts), *wording.reasons(progress.reasons)])
        if line != self._said and time.monotonic() >= self._next_line:
            log.info(f"{line}; about {units.brief(progress.seconds_left)} left" if progress.seconds_left else line)
            self._said, self._next_line = line, time.monotonic() + PLAIN_PAUSE

    def close(self) -> None:
        pass


class _Live:
    def __init__(self) -> None:
        self._next_time = time.monotonic() + LIVE_AFTER
        self._live: Live | None = None
        self._history: deque[tuple[float, int]] = deque()  # When, and how many tasks had ended by then.
        self._moved = (time.monotonic(), 0)

    def is_due(self) -> bool:
        return not self._history or time.monotonic() >= self._next_time

    def show(self, progress: Progress) -> None:
        now, ended = time.monotonic(), sum(progress.counts[status.value] for status in _ENDED)
        if not self._history or ended != self._history[-1][1]:
            self._history.append((now, ended))
        while len(self._history) > 20 and now - self._history[1][0] > RATE_WINDOW:
            self._history.popleft()
        if now >= self._next_time:
            self._next_time = now + LIVE_PAUSE
            with contextlib.suppress(OSError):  # The terminal may be gone; the run is not.
                self._draw(progress, now)

    def _draw(self, progress: Progress, now: float) -> None:
        from rich.console import Console, Group
        from rich.live import Live
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        total, (since, before), ended = sum(progress.counts.values()), self._history[0], self._history[-1][1]
        facts = [f"{units.brief(progress.elapsed)} so far"]
        if ended > before:
            facts.append(_rate((ended - before) / (now - since)))
        if progress.seconds_left:
            facts.append(f"about {units.brief(progress.seconds_left)} left")
        if moved := progress.bytes_moved:
            speed = (moved - self._moved[1]) / max(now - self._moved[0], 1e-3)
            facts.append(f"{log.size(moved)} moved" + (f" at {log.size(speed)}/s" if speed else ""))
        self._moved = (now, moved)
        head = Table.grid(padding=(0, 1))
        head.add_row(ProgressBar(total, ended, width=24), Text(wording.counts(progress.counts), style="bold"))
        lines = {
            "": [
                f"{stage + ': ' if stage else ''}running {log.some(names, 3)}"
                for stage, names in progress.running.items()
            ],
            "yellow": wording.reasons(progress.reasons),
            "red": list(wording.failures_so_far(progress.failures).values()),
        }
        notes = [Text(log.printable(line), style=style) for style, some in lines.items() for line in some[:3]]
        if self._live is None:
            self._live = Live(
                console=Console(stderr=True),
                auto_refresh=False,
                transient=True,
                redirect_stdout=sys.stdout.isatty(),
            )
            self._live.start()
        self._live.update(Group(head, Text(", ".join(facts), style="dim"), *notes), refresh=True)

    def close(self) -> None:
        if self._live:
            with contextlib.suppress(OSError):
                self._live.stop()


def _rate(per_second: float) -> str:
    for unit, seconds in (("s", 1), ("min", 60)):
        if per_second * seconds >= 1:
            return f"{per_second * seconds:.1f} tasks/{unit}"
    return f"{per_second * 3600:.1f} tasks/h"
