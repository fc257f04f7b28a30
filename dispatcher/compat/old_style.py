"""Early DP-GEN's `Dispatcher`: one list of steps, run in each of many folders."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dispatcher import Machine, Resources, Task, TasksFailedError
from dispatcher.compat import configs
from dispatcher.compat import machine as facade
from dispatcher.compat.submission import Submission
from dispatcher.config.defaults import FACADE
from dispatcher.config.loadable import File

_RENAMED = {
    "numb_node": "number_node",
    "task_per_node": "cpu_per_node",
    "numb_gpu": "gpu_per_node",
    "partition": "queue_name",
    "time_limit": "walltime",
    "submit_wait_time": "wait_time",
    "jobQueue": "queue_name",
    "cpu_num": "cpu_per_node",
}
_SLURM_FLAGS = {
    "qos": "qos",
    "cpus_per_task": "cpus-per-task",
    "constraint_list": "constraint",
    "license_list": "licenses",
    "exclude_list": "exclude",
}
_SSH_KEYS = ("hostname", "username", "password", "port", "key_filename", "passphrase", "timeout")


@dataclass
class Handle:
    submission: Submission
    error: TasksFailedError | None = None


class Dispatcher:
    """`machine` is a Machine, its config, or the old mapping with `batch`, `hostname` and `work_path`."""

    def __init__(self, machine: Machine | Mapping[str, Any]) -> None:
        self.machine = machine if isinstance(machine, Machine) else facade.Machine.load_from_dict(_machine(machine))

    def submit_jobs(
        self,
        resources: Resources | Mapping[str, Any] | None,
        command: str | Sequence[str],
        work_path: File,
        tasks: Iterable[File],
        group_size: int,
        forward_common_files: Iterable[File],
        forward_task_files: Sequence[File],
        backward_task_files: Sequence[File],
        forward_task_deference: bool = True,
        outlog: str = "log",
        errlog: str = "err",
    ) -> Handle:
        """Submit, and return a handle for `all_finished`. Links are always followed."""
        files = (forward_task_files, backward_task_files, outlog, errlog)
        handle = Handle(self._submission(resources, command, work_path, tasks, group_size, forward_common_files, files))
        try:
            handle.submission._advance()
        except TasksFailedError as error:  # Whether that is an error, only `all_finished` is told.
            handle.error = error
        return handle

    def all_finished(self, handle: Handle, mark_failure: bool, clean: bool = True) -> bool:
        """Collect and retry without waiting, and say whether the run is over."""
        submission = handle.submission
        if handle.error and not mark_failure:
            raise handle.error
        submission.resources.strategy["allow_failure"] |= mark_failure
        submission._advance()
        if submission._completed and clean and submission.check_all_finished():
            submission.clean_jobs()
        return submission._completed is not None

    def run_jobs(
        self,
        resources: Resources | Mapping[str, Any] | None,
        command: str | Sequence[str],
        work_path: File,
        tasks: Iterable[File],
        group_size: int,
        forward_common_files: Iterable[File],
        forward_task_files: Sequence[File],
        backward_task_files: Sequence[File],
        forward_task_deference: bool = True,
        mark_failure: bool = False,
        outlog: str = "log",
        errlog: str = "err",
    ) -> None:
        files = (forward_task_files, backward_task_files, outlog, errlog)
        submission = self._submission(resources, command, work_path, tasks, group_size, forward_common_files, files)
        submission.resources.strategy["allow_failure"] |= mark_failure
        submission.run_submission()

    def _submission(
        self,
        resources: Resources | Mapping[str, Any] | None,
        command: str | Sequence[str],
        work_path: File,
        folders: Iterable[File],
        group_size: int,
        common: Iterable[File],
        files: tuple[Sequence[File], Sequence[File], str, str],
    ) -> Submission:
        given = dict(resources.serialize() if isinstance(resources, Resources) else resources or {})
        kind, with_mpi = type(self.machine).__name__, given.pop("with_mpi", False)
        loaded = configs.Resources.load_from_dict({**_resources(given, kind), "group_size": group_size})
        steps = [command] if isinstance(command, str) else list(command)
        if with_mpi:
            launcher = "srun" if kind == "Slurm" else f"mpirun -n {loaded.number_node * loaded.cpu_per_node}"
            steps = [f"{launcher} {step}" for step in steps]
        task_list = [Task(steps, folder, *files) for folder in folders]
        submission = Submission(os.path.abspath(work_path), self.machine, loaded, common, task_list=task_list)
        submission._defaults = FACADE._replace(allow_absent=False)  # `mark_failure` must see a task that wrote nothing.
        return submission


def _machine(old: Mapping[str, Any]) -> Mapping[str, Any]:
    if "batch_type" in old:
        return old
    batch = old.get("batch") or old.get("machine_type") or "Shell"
    if str(batch).lower() == "aws":
        return {"batch_type": "AWSBatch", "context_type": "NoFilesContext", "remote_profile": old.get("remote_profile")}
    root = old.get("work_path") or old.get("remote_root")
    if old.get("hostname"):
        profile = {key: old[key] for key in _SSH_KEYS if key in old}
        return {"batch_type": batch, "context_type": "SSH", "remote_root": root, "remote_profile": profile}
    in_place = old.get("lazy_local") or not root
    return {"batch_type": batch, "context_type": "LazyLocal" if in_place else "Local", "remote_root": root}


def _resources(old: dict[str, Any], kind: str) -> dict[str, Any]:
    new = {_RENAMED.get(key, key): value for key, value in old.items() if value not in (None, "", [])}
    for key, unit in (("mem_limit", "G"), ("memory_size", "M")):
        if float(amount := new.pop(key, 0)) > 0:
            new["memory"] = f"{amount}{unit}"
    if "jobDefinition" in new:
        new["kwargs"] = {**new.get("kwargs", {}), "job_definition": new.pop("jobDefinition")}
    if kind == "LSF" and "numb_gpu" in old:
        new["kwargs"] = {"gpu_usage": True, **new.get("kwargs", {})}
    if new.pop("allow_failure", False):
        new["strategy"] = {**new.get("strategy", {}), "allow_failure": True}
    for key, flag in _SLURM_FLAGS.items() if kind == "Slurm" else ():
        if value := new.pop(key, None):
            text = ("&" if flag == "constraint" else ",").join(value) if isinstance(value, list) else value
            new["custom_flags"] = [f"#SBATCH --{flag}={text}", *new.get("custom_flags", [])]
    return new
