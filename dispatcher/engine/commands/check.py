"""`check`: trying a machine out, step by step, so that a failure points at its cause."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from dispatcher.config import units
from dispatcher.contexts.base import ShellContext
from dispatcher.engine import backend
from dispatcher.engine.backend import Backend
from dispatcher.engine.commands import control, run
from dispatcher.engine.request import Options, Request, resources_for
from dispatcher.errors import ConfigError, DispatcherError, RemoteError
from dispatcher.helpers import log
from dispatcher.helpers.disk import disk_errors
from dispatcher.model import Cause, CheckStep, Run, TaskSpec
from dispatcher.record import results
from dispatcher.record.record import records_in
from dispatcher.record.values import Ending
from dispatcher.resources import Resources
from dispatcher.result import TaskResult
from dispatcher.script import container, layout
from dispatcher.script.layout import MANIFEST

_ADVICE = {
    "config": "Mend the config.",
    "connect": "Check remote_profile: the address, the user and the credentials.",
    "write": "Check that remote_root exists there, is yours to write, and has room.",
    "scheduler": "Check batch_type, and that its programs or service can be reached without a login shell.",
    "job": "Check queue_name, account, custom_flags and the set-up (modules, source_list, prepend_script). "
    "If jobs run as another user there, set private_folders to false.",
    "container": "Check resources.container: the image, its options, and that a module gives apptainer.",
}


def try_out(
    machine: Backend, resources: Resources, wait: str | float, on_step: Callable[[CheckStep], object]
) -> list[CheckStep]:
    try:
        units.seconds(wait)
    except ValueError as error:
        raise ConfigError(f"wait: {error}") from None
    # Not under /tmp: a context that works in place needs a folder that the compute nodes see.
    # Not private either: with `private_folders` off, its mirror must be open to the jobs' account.
    with disk_errors(machine.context.local_root):
        work_dir = Path(machine.context.local_root, f"dispatcher-check-{os.urandom(4).hex()}").resolve()
        work_dir.mkdir()
    steps: list[CheckStep] = []
    impatient = backend.from_config({**machine.serialize(), "retry_count": 0, "outage_timeout": control.PATIENCE})
    try:
        trial = _trial(impatient, resources, wait, work_dir)
        for name, advice in _ADVICE.items():
            if name == "container" and not resources.container:
                break
            try:
                steps.append(CheckStep(name, True, next(trial)))
            except DispatcherError as error:
                steps.append(CheckStep(name, False, f"{error}\n{advice}"))
            on_step(steps[-1])
            if not steps[-1].passed:
                break
    finally:
        for record in records_in(work_dir):
            with contextlib.suppress(DispatcherError), log.muted():
                control.clean(record, impatient, force=True)
                shutil.rmtree(record.folder, ignore_errors=True)  # It may be under a record root.
        impatient.close()
        shutil.rmtree(work_dir, ignore_errors=True)
    return steps


def _trial(machine: Backend, resources: Resources, wait: str | float, work_dir: Path) -> Iterator[str]:
    """Does one step for each value asked of it."""
    context, probe = machine.context, Run(f"dcheck{os.urandom(4).hex()}", work_dir)
    strategy = {**resources.strategy, "allow_failure": False, "ratio_unfinished": 0}
    resources = resources_for(
        machine, Resources(**{**resources.serialize(), "queue_timeout": wait, "strategy": strategy})
    )
    yield f"{type(machine).__name__} through {type(context).__name__}"

    context.siblings(probe)
    yield _with_notes(context.address, context.site_notes())

    context.prepare(probe, b"{}")
    try:
        if context.read(probe, {MANIFEST: 0}) != {MANIFEST: b"{}"}:
            raise RemoteError("a file that was written could not be read back")
        if isinstance(context, ShellContext):
            _require_exclusive_create(context, probe)
    finally:
        context.remove(probe)
    yield "a file was written, read and removed"

    notes = machine.site_notes(resources)
    yield _with_notes(f"{log.count(len(machine.list_jobs(resources.queue_name)), 'job')} of yours listed", notes)

    plain = copy.copy(resources)
    plain.container = None
    yield _run_a_job(Request(work_dir, machine, plain, []), "job", wait)
    if container.is_in_the_work_dir(resources):
        yield _with_notes("not tried", ["the image comes with a run's own files; to try it, give an absolute path"])
    else:
        yield _run_a_job(Request(work_dir, machine, resources, []), "container", wait)


def _with_notes(detail: str, notes: list[str]) -> str:
    return "\n".join([detail, *(f"note: {note}" for note in notes)])


def _require_exclusive_create(context: ShellContext, probe: Run) -> None:
    """Of two that claim a job or a task, one must lose."""
    name = layout.claim("trial")
    context.create(probe, [name], b"first\n")
    if context.create(probe, [name], b"second\n") != {name: b"first\n"}:
        raise RemoteError(
            "this disk lets a file be created twice, so a task could run twice. "
            "Use a folder on another one, such as your home or the cluster's scratch disk"
        )


def _run_a_job(request: Request, folder: str, wait: str | float) -> str:
    moves_files, word = request.machine.context.moves_files, os.urandom(4).hex()
    spec = TaskSpec(folder, ("true",), (), (), None, None, "dispatcher-check")
    if moves_files:
        (request.work_dir / folder).mkdir()
        (request.work_dir / folder / "in").write_text(f"{word}\n")
        copy_it = 'read -r word <in && echo "$word" >out'
        spec = spec._replace(steps=(copy_it,), forward=("in",), outputs=("out",), outlog="log", errlog="err")
    request = dataclasses.replace(request, specs=[spec], options=Options(check_interval=2))
    with log.muted(), run.opened(request) as (driver, _):
        run.carry_out(driver)
    if failures := results.failures_of(driver.state):
        raise RemoteError(_why_it_failed(failures[0], wait))
    job = driver.state.job_of(driver.state.listed[0])
    if job is None or driver.state.ending is not Ending.COMPLETE:
        raise RemoteError("the job was cancelled")
    if job.warnings:
        raise RemoteError("the job ran, but its set-up did not go through: " + "; ".join(job.warnings))
    if moves_files and (request.work_dir / folder / "out").read_text().strip() != word:
        raise RemoteError("the job's output is not its input")
    where = f" on {job.host}" if job.host else ""
    return f"job {job.id} ran{where}, and its result came home"


def _why_it_failed(failure: TaskResult, wait: str | float) -> str:
    if failure.cause == Cause.QUEUE_TIMEOUT:
        return f"the job did not start within {wait} (--wait). {failure.detail}"
    where = f" on {failure.host}" if failure.host else ""
    headline = f"job {failure.job_id}{where}: {results.failure_in_words(failure)}"
    return "\n".join([headline, *results.notes_of(failure), failure.stderr or failure.stdout]).strip()
