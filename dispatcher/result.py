"""What the user is told of a task."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class TaskResult:
    """Where a task stands, or how it ended."""

    name: str
    index: int
    task_work_path: str
    state: str
    attempts: int = 0
    cause: str | None = None
    exit_code: int | None = None
    detail: str = ""
    job_id: str | None = None
    host: str = ""
    stderr: str = ""
    stdout: str = ""  # Of a failure that left nothing on standard error.
    began: float | None = None  # Of its latest attempt, in seconds since 1970.
    ended: float | None = None
    params: dict[str, Any] = field(default_factory=dict, hash=False)
    machine: str = ""  # Which one its latest job was on.
    waits_for: list[str] = field(default_factory=list, hash=False)  # Up to ten producers without a result yet.
    blocked_by: str | None = None  # A task whose failure keeps it from running.
