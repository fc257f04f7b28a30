"""A job: the tasks that a scheduler runs as one script."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from dispatcher.helpers.digests import fingerprint
from dispatcher.machines.base import Machine
from dispatcher.model import JobStatus
from dispatcher.resources import Resources
from dispatcher.task import Task


class Job:
    """A view of one group of tasks. A submission fills these in; changing one steers nothing."""

    def __init__(self, job_task_list: Iterable[Task], *, resources: Resources, machine: Machine | None = None) -> None:
        self.job_task_list = list(job_task_list)
        self.resources = resources
        self.machine = machine
        self.job_id = ""
        self.job_state: JobStatus | None = None
        self.fail_count = 0
        self.failure_reason: str | None = None
        self._exit_code: int | None = None
        self._hash: str | None = None

    @property
    def job_hash(self) -> str:
        """That of its tasks' hashes once it has been submitted; until then, of their configuration."""
        return self._hash or fingerprint([task.serialize() for task in self.job_task_list], 10)

    def serialize(self) -> dict[str, Any]:
        return {self.job_hash: self._describe(self.resources.serialize())}

    def _describe(self, resources: dict[str, Any]) -> dict[str, Any]:
        return {
            "job_task_list": [task.serialize() for task in self.job_task_list],
            "resources": resources,
            "job_state": self.job_state,
            "job_id": self.job_id,
            "fail_count": self.fail_count,
            "failure_reason": self.failure_reason,
            "task_states": [task.task_state for task in self.job_task_list],
        }

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and (self.job_task_list, self.resources) == (
            other.job_task_list,
            other.resources,
        )

    def __repr__(self) -> str:
        return f"<Job {self.job_hash}: {len(self.job_task_list)} tasks>"
