"""A job: the tasks that a scheduler runs as one script."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from dispatcher.helpers.digests import fingerprint
from dispatcher.machines.base import Machine
from dispatcher.model import JobStatus, Presence
from dispatcher.record import results
from dispatcher.record.results import Status
from dispatcher.record.rows import JobState, TaskState
from dispatcher.record.state import State
from dispatcher.resources import Resources
from dispatcher.task import Task

_JOB_STATUS = {
    Status.PENDING: JobStatus.unsubmitted,
    Status.BLOCKED: JobStatus.unsubmitted,
    Status.WAITING: JobStatus.waiting,
    Status.RUNNING: JobStatus.running,
    Status.COLLECTING: JobStatus.finished,
    Status.DONE: JobStatus.finished,
    Status.FAILED: JobStatus.failed,
    Status.CANCELLED: JobStatus.terminated,
    Status.ABANDONED: JobStatus.terminated,
}
# A job has the first of these states that one of its tasks has.
_PRECEDENCE = [JobStatus[name] for name in ("running", "waiting", "failed", "terminated", "unsubmitted", "finished")]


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


def jobs_of(state: State, tasks: Sequence[Task], resources: Resources, machine: Machine) -> list[Job]:
    """A submission's tasks as the record has grouped them. Sets each one's `task_state`."""
    running = results.running_tasks(state)
    groups: dict[JobState | None, tuple[list[Task], list[TaskState]]] = defaultdict(lambda: ([], []))
    indices = state.selection.indices if state.selection else range(len(tasks))
    listed = (tasks[index] for index in indices if index < len(tasks))
    for task, recorded in zip(listed, state.listed, strict=False):
        task.task_state = _job_status_of(state.job_of(recorded), recorded, running)
        members, states = groups[state.job_of(recorded)]
        members.append(task)
        states.append(recorded)
    return [
        _filled_in(Job(members, resources=resources, machine=machine), recorded, states)
        for recorded, (members, states) in groups.items()
    ]


def _filled_in(job: Job, recorded: JobState | None, states: list[TaskState]) -> Job:
    if recorded:
        job._hash, job.job_id = recorded.job_hash, recorded.id or ""
    of_tasks = {task.task_state for task in job.job_task_list}
    job.job_state = next(each for each in _PRECEDENCE if each in of_tasks)
    job.fail_count = max(task.retries_spent for task in states)
    if failures := [task.failure for task in states if task.failure]:
        job.failure_reason, job._exit_code = failures[-1].cause.value, failures[0].code or 1
    elif any(task.is_done for task in states):
        job._exit_code = 0
    return job


def _job_status_of(job: JobState | None, task: TaskState, running: set[TaskState]) -> JobStatus:
    if job and job.holds(task) and job.presence in (Presence.ENDED, Presence.GONE):
        return JobStatus.terminated
    return _JOB_STATUS[results.status_of(task, running)]
