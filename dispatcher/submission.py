"""A submission: tasks, a machine and resources, driven to the end by `run_submission`."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dispatcher.config import reading, schema
from dispatcher.config.checking import Checker
from dispatcher.config.defaults import OURS
from dispatcher.config.file_lists import as_list, patterns_of
from dispatcher.config.loadable import File
from dispatcher.engine import selecting
from dispatcher.engine.commands import run, signals
from dispatcher.engine.intake import checked_tasks, validate_on_machines, with_machines
from dispatcher.engine.request import Options, Request, resources_for, work_dir_of
from dispatcher.engine.rules import graph
from dispatcher.errors import ConfigError
from dispatcher.helpers import log, paths
from dispatcher.helpers.bulk import in_bulk
from dispatcher.helpers.digests import fingerprint
from dispatcher.job import Job, jobs_of
from dispatcher.loading import machine_list
from dispatcher.machines.base import Machine
from dispatcher.model import JobStatus
from dispatcher.open_run import OpenRun
from dispatcher.record import outline, results, stages
from dispatcher.record.state import State
from dispatcher.resources import Resources
from dispatcher.result import TaskResult
from dispatcher.task import Task
from dispatcher.views import notebook, notify, progress, wording

if TYPE_CHECKING:
    from dispatcher.engine.commands.preview import Plan

OPEN_RUN = "open"  # A script that starts again must find its record before it has submitted any task.


class Submission:
    """Without a machine, tasks run in place on this one; without resources, each is a job of its own."""

    _defaults = OURS
    _is_running = False
    name: str | None = None

    def __init__(
        self,
        work_base: File,
        machine: Machine | None = None,
        resources: Resources | None = None,
        forward_common_files: Iterable[File] | None = None,
        backward_common_files: Iterable[File] | None = None,
        *,
        task_list: Iterable[Task] | None = None,
        name: str | None = None,
        previous_submission_hash: str | None = None,
        continue_on_failure: bool = True,
        success_file: File | None = None,
        stale_outputs: str | None = None,
        machines: Iterable[Machine | tuple[Machine, machine_list.Overlay] | machine_list.Entry] | None = None,
    ) -> None:
        if machine and machines is not None:
            raise ConfigError("give machine or machines, not both")
        self.work_base = work_base
        self.name = name
        self.machines = machine_list.entries_of(machines or ())
        if machines is not None and not self.machines:
            raise ConfigError("machines is empty")
        self.machine = self.machines[0].machine if self.machines else machine or Machine()
        self._default_machine = None if machine or self.machines else self.machine
        self.resources = resources or Resources()
        self.forward_common_files = as_list(forward_common_files)
        self.backward_common_files = as_list(backward_common_files)
        self.belonging_tasks = [task_list] if isinstance(task_list, Task) else list(task_list or ())
        self.belonging_jobs: list[Job] = []
        self.previous_submission_hash = previous_submission_hash
        self.continue_on_failure = continue_on_failure
        self.success_file = success_file
        self.stale_outputs = stale_outputs

    def register_task(self, task: Task) -> None:
        self.register_task_list([task])

    def register_task_list(self, task_list: Iterable[Task]) -> None:
        self._require_at_rest("add tasks")
        self.belonging_tasks.extend(task_list)

    def bind_machine(self, machine: Machine) -> Submission:
        self._require_at_rest("bind another machine")
        self.machine, self.machines = machine, []
        return self

    def _require_at_rest(self, deed: str) -> None:
        if self._is_running:
            raise ConfigError(f"cannot {deed} while the submission runs: do it afterwards, and run it again")

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        was_running, self._is_running = self._is_running, True
        try:
            yield
        finally:
            self._is_running = was_running

    def run_submission(
        self,
        *,
        dry_run: bool = False,
        exit_on_submit: bool = False,
        clean: bool | str = True,
        check_interval: float = 30,
        continue_on_failure: bool | None = None,
        rerun: bool | None = None,
        on_change: str | None = None,
        on_task_done: Callable[[TaskResult], object] | None = None,
        stale_outputs: str | None = None,
        once: bool = False,
        only: Iterable[File] | File | None = None,
        skip_failed: bool = False,
    ) -> dict[str, Any]:
        """Run what is not finished, bring the results home, and return `serialize()`.

        Raises `TasksFailedError` at the end if tasks failed. See docs/python.md for the arguments.
        """
        options = self._options(
            dry_run=dry_run,
            exit_on_submit=exit_on_submit,
            clean=clean,
            check_interval=check_interval,
            continue_on_failure=continue_on_failure,
            rerun=rerun,
            on_change=on_change,
            on_task_done=on_task_done,
            stale_outputs=stale_outputs,
            only=only,
            skip_failed=skip_failed,
        )
        if once and not options.rerun and self._has_completed():
            return self.serialize()
        with in_bulk():
            request, count = selecting.narrowed(self._request(options)), len(self.belonging_tasks)
        with (
            self._running(),
            notify.of_errors(request.work_dir, request.name),
            signals.leaving_politely(request.work_dir),
            progress.display() as display,
            run.opened(request, display=display) as (driver, _),
        ):
            try:
                conclusion = run.carry_out(driver)
            finally:
                self._reflect(driver.state)
        if (added := len(self.belonging_tasks) - count) > 0:
            raise ConfigError(f"{log.count(added, 'task')} joined the submission while it ran: run it again for those")
        table = _table_of(driver.state)
        driver.session.record.forget()  # Its memory is then free for what `serialize` builds.
        wording.conclude(conclusion)
        with in_bulk():
            return notebook.Shown(self.serialize(), table)

    async def async_run_submission(self, **kwargs: Any) -> dict[str, Any]:
        """`run_submission` in a thread of its own; `clean` defaults to False. Cancelling leaves jobs running."""
        from dispatcher.engine.commands import in_thread

        kwargs.setdefault("clean", False)
        return await in_thread.call(lambda: self.run_submission(**kwargs))

    def open(
        self,
        *,
        clean: bool | str = True,
        check_interval: float = 30,
        continue_on_failure: bool | None = None,
        rerun: bool | None = None,
        on_change: str | None = None,
        on_task_done: Callable[[TaskResult], object] | None = None,
        stale_outputs: str | None = None,
        skip_failed: bool = False,
    ) -> OpenRun:
        """Begin a run to which tasks are submitted one by one, after those that it has. Use it in a `with`."""
        options = self._options(
            clean=clean,
            check_interval=check_interval,
            continue_on_failure=continue_on_failure,
            rerun=rerun,
            on_change=on_change,
            on_task_done=on_task_done,
            stale_outputs=stale_outputs,
            skip_failed=skip_failed,
        )
        request = self._without_tasks(options, is_open=True)
        validate_on_machines(request, [])
        return OpenRun(request, self._defaults, list(self.belonging_tasks))

    def plan(
        self,
        *,
        rerun: bool | None = None,
        on_change: str | None = None,
        only: Iterable[File] | File | None = None,
        skip_failed: bool = False,
    ) -> Plan:
        """What a run would do now, and why. Changes nothing."""
        from dispatcher.engine.commands import preview

        options = Options.checked(rerun=rerun, on_change=on_change, only=only, skip_failed=skip_failed)
        with in_bulk():
            request = selecting.narrowed(self._request(options))
        return preview.plan(request)

    @staticmethod
    def starter(batch_type: str = "Shell") -> dict[str, Any]:
        """The data of a first submission file for a machine type."""
        from dispatcher.loading import starters

        return starters.starter(batch_type)

    @staticmethod
    def json_schema(kind: str = "submission") -> dict[str, Any]:
        """The JSON Schema of a submission file, or of its "machine", "resources" or "task"."""
        from dispatcher.loading import reference

        return reference.json_schema(kind)

    @property
    def submission_hash(self) -> str:
        """Of the work dir and the tasks as configured. Resuming does not depend on it."""
        return fingerprint([str(self._work_dir()), [task._configuration() for task in self.belonging_tasks]], 40)

    def serialize(self) -> dict[str, Any]:
        """The submission as plain data, with references in the place of secrets."""
        resources, order = self.resources.serialize(), self._task_order()
        result = {
            "work_base": os.fspath(self.work_base),
            "_abs_work_base": str(self._work_dir()),
            "machine": self.machine.serialize(redact=True),
            "resources": resources,
            "forward_common_files": [os.fspath(each) for each in as_list(self.forward_common_files)],
            "backward_common_files": [os.fspath(each) for each in as_list(self.backward_common_files)],
            "continue_on_failure": self.continue_on_failure,
            "success_file": self.success_file and os.fspath(self.success_file),
            "stale_outputs": self.stale_outputs,
            "previous_submission_hash": self.previous_submission_hash,
            "belonging_jobs": [{job.job_hash: job._describe(resources)} for job in self.belonging_jobs],
        }
        if self.name:
            result["name"] = self.name
        if self.machines:
            result["machines"] = [machine_list.to_data(each) for each in machine_list.entries_of(self.machines)]
        if len(order) == len(self.belonging_tasks) and None not in order:
            result["_task_order"] = order
        else:
            result["belonging_tasks"] = [task.serialize() for task in self.belonging_tasks]
        return result

    def _task_order(self) -> list[int | None]:
        """The positions of the jobs' tasks."""
        positions = dict(zip(map(id, self.belonging_tasks), itertools.count()))
        return [positions.get(id(task)) for job in self.belonging_jobs for task in job.job_task_list]

    @classmethod
    def deserialize(
        cls, submission_dict: Mapping[str, Any], machine: Machine | None = None, *, bind_context: bool = True
    ) -> Submission:
        data, checker = submission_dict, Checker()
        machines = None if machine else machine_list.from_data(data.get("machines", ()), checker) or None
        checker.finish()
        several: dict[str, Any] = {"machines": machines} if machines else {}  # A subclass may not take them.
        submission = cls(
            data["work_base"],
            None if machines else machine or Machine.deserialize(data["machine"]),
            Resources.deserialize(data["resources"]),
            data["forward_common_files"],
            data["backward_common_files"],
            name=data.get("name"),
            previous_submission_hash=data.get("previous_submission_hash"),
            continue_on_failure=data.get("continue_on_failure", True),
            success_file=data.get("success_file"),
            stale_outputs=data.get("stale_outputs"),
            **several,
        )
        for job_hash, fields in (item for job in data["belonging_jobs"] for item in job.items()):
            job = Job(
                map(Task.deserialize, fields["job_task_list"]),
                resources=submission.resources,
                machine=submission.machine,
            )
            job._hash, job.job_id, job.fail_count = job_hash, fields["job_id"], fields["fail_count"]
            job.job_state, job.failure_reason = (
                fields["job_state"] and JobStatus(fields["job_state"]),
                fields["failure_reason"],
            )
            for task, state in zip(job.job_task_list, fields["task_states"], strict=True):
                task.task_state = state and JobStatus(state)
            submission.belonging_jobs.append(job)
        if "belonging_tasks" in data:
            submission.register_task_list(map(Task.deserialize, data["belonging_tasks"]))
        else:
            tasks = [task for job in submission.belonging_jobs for task in job.job_task_list]
            order = data.get("_task_order") or range(len(tasks))
            submission.register_task_list(
                task for _, task in sorted(zip(order, tasks, strict=True), key=lambda pair: pair[0])
            )
        return submission

    @classmethod
    def submission_from_json(cls, json_file_name: File = "submission.json") -> Submission:
        """From a submission file in JSON or YAML, or from what `serialize` gave."""
        from dispatcher.loading import submission_file

        data = reading.read(json_file_name, defaults=cls._defaults)
        if isinstance(data, dict) and "belonging_jobs" in data:
            return cls.deserialize(data)
        return cls(**submission_file.arguments(data, os.fspath(json_file_name), defaults=cls._defaults))

    def __getitem__(self, key: str) -> Any:
        return self.serialize()[key]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Submission) and self._configuration() == other._configuration()

    def __repr__(self) -> str:
        return f"<Submission of {len(self.belonging_tasks)} tasks in {self.work_base}>"

    def _configuration(self) -> tuple[object, ...]:
        data = self.serialize()
        keys = ("_abs_work_base", "machine", "resources", "forward_common_files", "backward_common_files")
        return *(data[key] for key in keys), data.get("machines"), self.belonging_tasks

    def _work_dir(self) -> Path:
        return work_dir_of(self.machine, self.work_base)

    def _checked_name(self) -> str | None:
        if self.name is None:
            return None
        name = os.fspath(self.name) if isinstance(self.name, os.PathLike) else str(self.name)
        try:
            schema.submission_name(name)
        except ValueError as error:
            raise ConfigError(f"name: {error}") from None
        return name.strip()

    def _has_completed(self) -> bool:
        if not (name := self._checked_name()):
            raise ConfigError("once needs a name for the run: give the submission one")
        if not any(each.name == name and each.has_completed for each in outline.all_in(self._work_dir())):
            return False
        log.info(f"{name} has completed before, so nothing is checked or run")
        for task in self.belonging_tasks:
            task.task_state = JobStatus.finished
        return True

    def _options(self, continue_on_failure: bool | None, stale_outputs: str | None, **others: Any) -> Options:
        """For two of them the submission has a value, which holds unless the call gives one."""
        return Options.checked(
            continue_on_failure=self.continue_on_failure if continue_on_failure is None else continue_on_failure,
            stale_outputs=stale_outputs or self.stale_outputs or self._defaults.stale_outputs,
            **others,
        )

    def _request(self, options: Options) -> Request:
        request = self._without_tasks(options)
        if not self.belonging_tasks:
            raise ConfigError("the submission has no tasks")
        if len(self.belonging_tasks) > schema.MAX_TASKS:
            raise ConfigError(f"the submission has more than the limit of {schema.MAX_TASKS:,} tasks")
        specs = checked_tasks(self.belonging_tasks, request, self._defaults)
        is_pipeline = bool(graph.of(specs, infers=not self._defaults.allow_overlaps).ties)
        machines = tuple(dataclasses.replace(each, is_pipeline=is_pipeline) for each in request.machines)
        request = dataclasses.replace(request, specs=specs, is_pipeline=is_pipeline, machines=machines)
        validate_on_machines(request, specs)
        return request

    def _without_tasks(self, options: Options, is_open: bool = False) -> Request:
        for value, kind in ((self.machine, Machine), (self.resources, Resources)):
            if not isinstance(value, kind):
                name = kind.__name__
                raise ConfigError(
                    f"{name.lower()} must be a {name}, not a {type(value).__name__}; see {name}.load_from_dict"
                )
        machines = machine_list.labelled(machine_list.entries_of(self.machines))
        request = Request(
            self._work_dir(),
            machines[0][0] if machines else self.machine,
            resources_for(None if machines else self.machine, self.resources, self._defaults),
            [],
            patterns_of(self.forward_common_files, "forward_common_files"),
            patterns_of(self.backward_common_files, "backward_common_files"),
            paths.normalise(self.success_file, "success_file") if self.success_file else None,
            options,
            self.machine is not self._default_machine,
            name=self._checked_name() or (OPEN_RUN if is_open else None),
            is_pipeline=is_open,
            is_open=is_open,
        )
        return with_machines(request, machines, self._defaults) if machines else request

    def _reflect(self, state: State) -> None:
        self.belonging_jobs = jobs_of(state, self.belonging_tasks, self.resources, self.machine)


def _table_of(state: State) -> str:
    first = state.listed[: notebook.MOST_ROWS]
    shared = paths.shared_folders(task.spec.folder for task in first)
    blocked = stages.blockage(state).blocked
    tasks = [results.result_of(state, task, shared, blocked=blocked) for task in first]
    return notebook.of_tasks(tasks, len(state.listed), wording.counts(results.counts_of(state)))
