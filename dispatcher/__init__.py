"""A resumable dispatcher for shell tasks: kill it at any moment and run it again."""

import sys

if sys.platform == "win32":
    raise ImportError(
        "dispatcher does not run on Windows: it needs POSIX files, locks and processes. "
        "Install it in WSL (`wsl --install`), and keep your work dirs on WSL's own disk"
    )

from dispatcher._version import __version__
from dispatcher.errors import (
    CancelledError,
    ChangeError,
    ConfigError,
    DispatcherError,
    RecordError,
    RemoteError,
    TasksFailedError,
)
from dispatcher.job import Job
from dispatcher.job_record import JobRecord
from dispatcher.machines.base import Machine
from dispatcher.model import JobStatus
from dispatcher.open_run import OpenRun
from dispatcher.resources import Resources
from dispatcher.result import TaskResult
from dispatcher.submission import Submission
from dispatcher.task import Task

__all__ = [
    "CancelledError",
    "ChangeError",
    "ConfigError",
    "DispatcherError",
    "Job",
    "JobRecord",
    "JobStatus",
    "Machine",
    "OpenRun",
    "RecordError",
    "RemoteError",
    "Resources",
    "Submission",
    "Task",
    "TaskResult",
    "TasksFailedError",
    "__version__",
]
