"""The `dpdispatcher` logger, with the handlers that programs remove, replace or take their format from."""

from __future__ import annotations

import contextlib
import logging
import sys

from dispatcher.helpers import log, paths


class _LogFile(logging.FileHandler):
    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):  # A folder that cannot be written must not end a run.
            super().emit(record)


def take_over() -> dict[str, object]:
    """Send the run's messages there, and return the members of `dpdispatcher.dlog`."""
    logger = log.logger = logging.getLogger("dpdispatcher")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    logger.propagate = False  # Under a program that has a root handler, each line would come twice.
    formatter = logging.Formatter("%(asctime)s - %(levelname)s : %(message)s")
    file = _LogFile(paths.FACADE_LOG, encoding="utf-8", delay=True)
    console = logging.StreamHandler(sys.stdout)
    for handler in (file, console):
        handler.setFormatter(formatter)
        logger.addHandler(handler)
    return {
        "dlog": logger,
        "dlog_stdout": console,
        "dlogf": file,
        "dlogf_formatter": formatter,
        "cwd_logfile_path": file.baseFilename,
    }
