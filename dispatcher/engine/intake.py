"""Checking a submission's tasks against its resources and machine, before anything is touched."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dispatcher.config import profiles
from dispatcher.config.defaults import Defaults
from dispatcher.contexts.base import ShellContext
from dispatcher.engine import sites
from dispatcher.engine.backend import Backend
from dispatcher.engine.request import Profile, Request
from dispatcher.engine.resume.identity import describe
from dispatcher.errors import ConfigError
from dispatcher.helpers import log
from dispatcher.model import NO_FLOW, NO_NEEDS, Needs, TaskSpec
from dispatcher.task import Task, spec_of

_LAUNCHER = re.compile(r"\b(srun|mpirun|mpiexec|aprun|jsrun|ibrun|blaunch|pbsdsh)\b")


def with_machines(
    request: Request, machines: Sequence[tuple[Backend, str, Mapping[str, Any]]], defaults: Defaults
) -> Request:
    """Each comes with its label, and with what it lays over the request's resources."""
    if request.backward_common:
        raise ConfigError("several machines share no disk, so none could make backward_common_files whole")
    found = []
    for machine, label, overlay in machines:
        with _naming(label):
            if machine.context.reads_originals:
                raise ConfigError(
                    "of several machines none works on your own files: give it a remote_root, and no links"
                )
            if "retry_from" in (overlay.get("strategy") or ()):
                raise ConfigError(
                    "strategy.retry_from holds wherever a task runs: set it in the submission's resources"
                )
            resources = Profile.of(dict(overlay), request.resources, machine, defaults).resources
        found.append(request.on(machine, label, overlay, resources))
    return dataclasses.replace(request, machines=tuple(found))


@contextlib.contextmanager
def _naming(label: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise type(error)(f"machine {label}: {error}") if label else error from None


def checked_tasks(
    tasks: Sequence[Task], request: Request, defaults: Defaults, earlier: Mapping[int, int] = {}, start: int = 0
) -> list[TaskSpec]:
    """The request gains their profiles. `earlier` has the positions of the tasks before `start`, by `id`."""
    specs, too_long = [], []
    positions = functools.cache(lambda: {id(task): index for index, task in enumerate(tasks, start)})

    def position_of(other: Task) -> int:
        if (position := earlier.get(id(other), positions().get(id(other)))) is None:
            raise ConfigError(f"it comes after {other!r}, which is not in the submission")
        return position

    for index, task in enumerate(tasks, start):
        if not isinstance(task, Task):
            raise ConfigError(f"task {index} must be a Task, not a {type(task).__name__}; see Task.load_from_dict")
        try:
            specs.append(spec := spec_of(task, position_of))
            if spec.needs is not NO_NEEDS and not any(
                sites.has_time_for(spec.needs, there) for there in _where_it_fits(task, spec.needs, request, defaults)
            ):
                too_long.append(spec.name or spec.folder)
        except ConfigError as error:
            raise ConfigError(f"task {index} ({task.task_name or task.task_work_path}): {error}") from None
    if too_long:
        log.warn(f"the expected_time of {log.some(too_long)} is longer than the walltime of a job")
    return specs


def _where_it_fits(task: Task, needs: Needs, request: Request, defaults: Defaults) -> list[Request]:
    def add_profile(to: Request, machine: Backend | None) -> None:
        if needs.profile not in to.all_resources:
            to.add_profile(
                needs.profile, Profile.of(profiles.overlay_of(task.resources), to.resources, machine, defaults)
            )

    add_profile(request, None if request.machines else request.machine)
    found, reasons = [], []
    for there in request.machines or (request,):
        try:
            add_profile(there, there.machine)
            sites.require_fit(needs, there)
            found.append(there)
        except ConfigError as error:
            if not request.machines:
                raise
            reasons.append(f"  {there.label}: {error}")
    if not found:
        raise ConfigError("\n".join(["it fits none of the machines:", *reasons]))
    return found


def validate_on_machines(request: Request, specs: Sequence[TaskSpec]) -> None:
    if request.is_pipeline and request.resources.strategy["ratio_unfinished"]:
        raise ConfigError(
            "strategy.ratio_unfinished would abandon the last stages of tasks that depend on each other, or of an open "
            "run. To let a task do without some of its inputs, give it allow_missing"
        )
    for there in request.machines or (request,):
        with _naming(there.label):
            _validate_on(
                there, [spec for spec in specs if sites.fits(spec.needs, there)] if request.machines else specs
            )


def _validate_on(request: Request, all_specs: Sequence[TaskSpec]) -> None:
    by_profile: dict[str, list[TaskSpec]] = defaultdict(list)
    for spec in all_specs:
        by_profile[spec.needs.profile].append(spec)
    _require_a_place_for_remote_files(request, all_specs)
    common = request.forward_common + request.backward_common
    for profile, specs in by_profile.items():
        resources = request.all_resources[profile]
        request.machine.validate_tasks(resources, specs, common)
        if resources.number_node > 1 and resources.slots > 1 and any(map(_stays_on_the_first_node, specs)):
            remedy = "give them `cpus`" if request.machine.spreads_tasks else "set number_node to 1"
            log.warn(
                f"para_deg starts all of a job's tasks on the first of its {resources.number_node} nodes. "
                f"Unless they use the others by themselves, {remedy}"
            )


def _require_a_place_for_remote_files(request: Request, specs: Sequence[TaskSpec]) -> None:
    context = request.machine.context
    name, has_a_disk = type(context).__name__, isinstance(context, ShellContext) and context.live
    for spec in (each for each in specs if each.flow is not NO_FLOW):
        if spec.flow.remote_inputs and not has_a_disk:
            raise ConfigError(f"{describe(spec)} has remote_inputs, and {name} cannot see the jobs' disks")
        if spec.flow.remote_outputs and not (context.in_place or context.kept):
            raise ConfigError(f"{describe(spec)} has remote_outputs, and {name} has no place where they could stay")


def _stays_on_the_first_node(spec: TaskSpec) -> bool:
    return not spec.needs.cpus and not any(map(_LAUNCHER.search, spec.steps))
