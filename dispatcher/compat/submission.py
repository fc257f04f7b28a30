"""dpdispatcher's low-level steps, as thin calls into the one engine."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import dispatcher
from dispatcher import Job, JobStatus, Task, TasksFailedError
from dispatcher.compat.machine import Machine, OldContext
from dispatcher.compat.passing_over import pass_over_records
from dispatcher.compat.saved import record as saved
from dispatcher.config.defaults import FACADE
from dispatcher.engine.commands import control, preview
from dispatcher.engine.request import Options, Request
from dispatcher.engine.resume import choose_record
from dispatcher.engine.rules.grouping import deal
from dispatcher.helpers import log
from dispatcher.model import Cause, Run
from dispatcher.record import entries, outline
from dispatcher.record.folders import Folders
from dispatcher.record.lock import Message
from dispatcher.record.record import Record
from dispatcher.record.state import State
from dispatcher.record.values import Ending, Phase


class OutputsMissingError(TasksFailedError, FileNotFoundError):
    """Every task has exited with 0, and some have left an output unwritten."""


class Submission(dispatcher.Submission):
    # The hash at completion. A loop that polls must not make the engine start a finished run over.
    _completed: str | None = None
    _defaults = FACADE
    _lacking: Sequence[Task] = ()  # Those that are out of retries for want of an output.
    _knows_failed = False  # Only a caller that asks for `continue_on_failure` looks for that state of a job.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._knows_failed = bool(kwargs.get("continue_on_failure"))

    def bind_machine(self, machine: dispatcher.Machine | None, *, bind_context: bool = True) -> Submission:
        if machine is not None:
            super().bind_machine(machine)
            for job in self.belonging_jobs:
                job.machine = machine
        return self

    @property
    def submission_hash(self) -> str:
        pass_over_records(self)
        return super().submission_hash

    def get_hash(self) -> str:
        return self.submission_hash

    def _request(self, options: Options) -> Request:
        if self.machine is self._default_machine:  # A forgotten one must not put a sweep on the login node.
            raise dispatcher.DispatcherError("the submission has no machine: give it one, or call bind_machine")
        pass_over_records(self)
        return _with_implied_outputs(
            super()._request(
                dataclasses.replace(
                    options, allow_absent=self._defaults.allow_absent, allow_overlaps=self._defaults.allow_overlaps
                )
            )
        )

    def run_submission(self, **options: Any) -> dict[str, Any]:
        polling = options.get("exit_on_submit", False)
        if polling and self._completed == self.submission_hash and not options.get("rerun"):
            return self.serialize()
        self._completed = None
        self._knows_failed = self._knows_failed or bool(options.get("continue_on_failure"))
        try:
            super().run_submission(**options)
        except TasksFailedError as error:
            self._save_for_salvage()
            if self._only_outputs_are_missing():
                raise OutputsMissingError(str(error), error.failures) from None
            raise
        except (Exception, KeyboardInterrupt):
            self._save_for_salvage()
            raise
        if self._completed and self.resources.strategy.get("ratio_unfinished"):
            self._keep_finished()
        if polling or saved.path(self.submission_hash).exists():
            self.submission_to_json()
        return self.serialize()

    def _only_outputs_are_missing(self) -> bool:
        """Callers go on after a FileNotFoundError, so a run that has stopped short must not raise one."""
        finished = sum(task.task_state is JobStatus.finished for task in self.belonging_tasks)
        return bool(self._lacking) and finished + len(self._lacking) == len(self.belonging_tasks)

    def _save_for_salvage(self) -> None:
        """Callers answer any error with `handle_submission`."""
        with contextlib.suppress(Exception):  # One that is too malformed to save has its own error on the way.
            self.submission_to_json()
            log.info(f"the submission's hash, for `dpdisp submission`, is {self.submission_hash}")

    def _reflect(self, state: State) -> None:
        super()._reflect(state)
        if group_of := getattr(self.machine, "_group_of", None):
            group = next((group_of(self._run_named(run.id)) for run in state.open_runs.values()), None)
            for job in self.belonging_jobs:
                job.job_id = job.job_id and f"{job.job_id}:job_group_id:{group or ''}"
        if state.ending is Ending.COMPLETE and not state.counts[Phase.PENDING]:
            self._completed = self.submission_hash
        self._lacking = [] if state.ending is Ending.COMPLETE else self._tasks_without_an_output(state)
        self._show_job_root(state)

    def _run_named(self, run_id: str) -> Run:
        work_dir = self._work_dir()
        runs = (Run(run_id, work_dir, folder) for folder in Folders().of(work_dir))
        return next((run for run in runs if run.local_folder.is_dir()), Run(run_id, work_dir))

    def _show_job_root(self, state: State) -> None:
        """Also after cleaning: a caller that removes this path must not be given the root of all runs."""
        ran = [task for task in state.listed if task.job]
        if ran and isinstance(self.machine.context, OldContext):
            latest = max(ran, key=lambda task: task.job_created)
            self.machine.context.point_at(Run(latest.run, self._work_dir()), latest.tree)

    def _tasks_without_an_output(self, state: State) -> list[Task]:
        return [
            task
            for task, recorded in zip(self.belonging_tasks, state.listed, strict=False)
            if recorded.phase is Phase.FAILED and recorded.failure and recorded.failure.cause is Cause.MISSING_OUTPUT
        ]

    def _show_as_polled(self) -> None:
        """The states that a caller's own loop waits for. A missing output is for its download to report."""
        for task in self._lacking:
            task.task_state = JobStatus.finished
        for job in self.belonging_jobs:
            if job.job_state is JobStatus.failed:
                if all(task.task_state is JobStatus.finished for task in job.job_task_list):
                    job.job_state = JobStatus.finished
                elif not self._knows_failed:
                    job.job_state = JobStatus.terminated

    @classmethod
    def deserialize(
        cls, submission_dict: Mapping[str, Any], machine: dispatcher.Machine | None = None, *, bind_context: bool = True
    ) -> Submission:
        submission = super().deserialize(submission_dict, machine or Machine.deserialize(submission_dict["machine"]))
        assert isinstance(submission, Submission)
        submission._completed = submission_dict.get("_completed")
        submission._knows_failed = submission_dict.get("_knows_failed", False)
        return submission

    def _to_save(self) -> dict[str, Any]:
        data = {**self.serialize(), "_completed": self._completed, "_knows_failed": self._knows_failed}
        data["work_base"] = data["_abs_work_base"]  # Whoever reads it may be in another folder.
        return data

    def submission_to_json(self) -> None:
        try:
            saved.write(self)
        except OSError as error:
            log.warn(f"the submission could not be saved under its hash: {error}")

    def generate_jobs(self) -> None:
        """The machine may be bound later."""
        pass_over_records(self)
        machine = None if self.machine is self._default_machine else self.machine
        size = machine.job_size(self._request(Options()).resources) if machine else self.resources.group_size
        hands = deal(self.belonging_tasks, size)
        self.belonging_jobs = [Job(hand, resources=self.resources, machine=machine) for hand in hands]

    def update_submission_state(self) -> None:
        if self._completed != self.submission_hash:
            with preview.foreseen(self._request(Options(exit_on_submit=True))) as (driver, _):
                self._reflect(driver.state)
            self._show_as_polled()

    try_recover_from_json = update_submission_state

    def failed_jobs(self) -> list[Job]:
        return [job for job in self.belonging_jobs if any(t.task_state is JobStatus.failed for t in job.job_task_list)]

    def check_all_finished(self) -> bool:
        return all(task.task_state is JobStatus.finished for task in self.belonging_tasks)

    def check_ratio_unfinished(self, ratio_unfinished: float) -> bool:
        rest = sum(task.task_state is not JobStatus.finished for task in self.belonging_tasks)
        return rest <= ratio_unfinished * len(self.belonging_tasks) + 1e-9

    def upload_jobs(self) -> None:
        if self._completed != self.submission_hash:
            with log.muted(logging.INFO):
                self.run_submission(dry_run=True)

    def handle_unexpected_submission_state(self, *, continue_on_failure: bool = False) -> None:
        """Submit and retry what needs it, and collect what has finished."""
        self._knows_failed = self._knows_failed or continue_on_failure
        with contextlib.suppress(OutputsMissingError):
            self._advance()
        self._show_as_polled()

    def _advance(self) -> None:
        if self.belonging_tasks:
            with log.muted(logging.INFO):  # Or the opening and closing lines would come at every turn.
                self.run_submission(exit_on_submit=True, clean=False)

    def try_download_result(self) -> bool:
        if not self.check_all_finished():
            self.try_download_error_info()
            return True
        try:
            self._advance()  # Nothing is left to submit; this completes the run.
        finally:
            self._show_as_polled()
        return True

    def download_jobs(self, include_failed: bool = False) -> None:
        self.try_download_result()

    def try_download_error_info(self) -> None:
        """The logs of failed tasks come home with the results of the others."""
        for record in self._records():
            control.fetch(record, self.machine)

    def clean_jobs(self) -> None:
        for record in self._records():
            control.clean(record, self.machine, force=False, keep_leftovers=True)

    def remove_unfinished_tasks(self) -> None:
        """Cancel the jobs and forget their tasks. Safe in a signal handler that interrupts `run_submission`."""
        # On a connection of its own, and without the lock: the interrupted driver may hold both.
        with contextlib.closing(Machine.deserialize(self.machine.serialize())) as machine:
            for record in self._records():
                if not record.driver.is_held_by_this_thread():
                    control.cancel(record, machine)
                elif record.state.open_runs:
                    record.driver.send(Message.CANCEL)
                    with control.attached(record, machine, lock=False) as driver:
                        driver.site.observer.look()
                        driver.site.target.outage.wait_out(
                            functools.partial(driver.site.target.cancel, record.state.live.values())
                        )
                if len(record.state.listed) == len(self.belonging_tasks):
                    self._reflect(record.state)
        self._keep_finished()

    def reset_fail_count(self) -> None:
        for record in self._records():
            with contextlib.closing(record.lock(for_a_command=True)):
                charged = [task for task in record.state.listed if task.retries_spent and not task.is_done]
                record.add(entries.Renewed([task.uid for task in charged]))

    def _keep_finished(self) -> None:
        completed = self._completed == self.submission_hash
        self.belonging_tasks = [task for task in self.belonging_tasks if task.task_state is JobStatus.finished]
        for job in self.belonging_jobs:
            job.job_task_list = [task for task in job.job_task_list if task.task_state is JobStatus.finished]
            job.job_state = JobStatus.finished
        self._completed = self.submission_hash if completed else None

    def _records(self) -> list[Record]:
        if not self.belonging_tasks:
            return []
        request = self._request(Options())
        sharing = choose_record.related(
            outline.records_near(request.work_dir, request.reach_of(request.specs)), choose_record.Kin(request.specs)
        )
        return [each for each in sharing if each.state.settings]


def _with_implied_outputs(request: Request) -> Request:
    if not request.machine.context.returns_all_unless_asked:
        return request
    if request.backward_common or any(spec.results for spec in request.specs):
        return request
    return dataclasses.replace(request, specs=[spec._replace(optional=(".",)) for spec in request.specs])
