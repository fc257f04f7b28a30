"""Checking a submission's tasks against its resources and machine, before anything is touched."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Sequence

from dispatcher.config import profiles
from dispatcher.config.defaults import Defaults
from dispatcher.contexts.base import ShellContext
from dispatcher.engine.backend import Backend
from dispatcher.engine.request import Profile, Request
from dispatcher.engine.resume.identity import describe
from dispatcher.errors import ConfigError
from dispatcher.helpers import log
from dispatcher.model import NO_FLOW, NO_NEEDS, Needs, TaskSpec
from dispatcher.resources import Resources
from dispatcher.task import Task, spec_of

_LAUNCHER = re.compile(r"\b(srun|mpirun|mpiexec|aprun|jsrun|ibrun|blaunch|pbsdsh)\b")


def checked_tasks(
    tasks: Sequence[Task], resources: Resources, machine: Backend, defaults: Defaults
) -> tuple[list[TaskSpec], dict[str, Profile]]:
    specs, found, too_long = [], dict[str, Profile](), []
    positions = functools.cache(lambda: {id(task): index for index, task in enumerate(tasks)})

    def position_of(earlier: Task) -> int:
        if id(earlier) not in positions():
            raise ConfigError(f"it comes after {earlier!r}, which is not in the submission")
        return positions()[id(earlier)]

    for index, task in enumerate(tasks):
        if not isinstance(task, Task):
            raise ConfigError(f"task {index} must be a Task, not a {type(task).__name__}; see Task.load_from_dict")
        try:
            specs.append(spec_of(task, position_of))
            needs = specs[-1].needs
            if needs is NO_NEEDS:
                continue
            if needs.profile and needs.profile not in found:
                found[needs.profile] = Profile.of(profiles.overlay_of(task.resources), resources, machine, defaults)
            own = found[needs.profile].resources if needs.profile else resources
            _require_fit(needs, own, machine)
            if own.walltime and needs.seconds > (own.walltime_seconds or 0):
                too_long.append(specs[-1].name or specs[-1].folder)
        except ConfigError as error:
            raise ConfigError(f"task {index} ({task.task_name or task.task_work_path}): {error}") from None
    if too_long:
        log.warn(f"the expected_time of {log.some(too_long)} is longer than the walltime of a job")
    return specs, found


def _require_fit(needs: Needs, resources: Resources, machine: Backend) -> None:
    if not needs.cpus:
        return
    if resources.number_node > 1 and not machine.spreads_tasks:
        raise ConfigError(
            f"{type(machine).__name__} can start tasks only on a job's first node, so with cpus or gpus the other "
            f"{resources.number_node - 1} would idle. Set number_node to 1, and let more jobs run"
        )
    for unit, share, whole in (
        ("cpu", needs.cpus, resources.cpu_per_node),
        ("gpu", needs.gpus, resources.gpu_per_node),
    ):
        if share > whole:
            raise ConfigError(
                f"it needs {log.count(share, unit.upper())}, and fits no job, as {unit}_per_node is {whole}. "
                f'Raise that, for all tasks or with resources={{"{unit}_per_node": {share}}} for this one'
            )


def validate_on_machine(request: Request) -> None:
    by_profile: dict[str, list[TaskSpec]] = defaultdict(list)
    for spec in request.specs:
        by_profile[spec.needs.profile].append(spec)
    _require_a_place_for_remote_files(request)
    if request.is_pipeline and request.resources.strategy["ratio_unfinished"]:
        raise ConfigError(
            "strategy.ratio_unfinished would abandon the last stages of tasks that depend on each other. "
            "To let a task do without some of its inputs, give it allow_missing"
        )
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


def _require_a_place_for_remote_files(request: Request) -> None:
    context = request.machine.context
    name, has_a_disk = type(context).__name__, isinstance(context, ShellContext) and context.live
    for spec in (each for each in request.specs if each.flow is not NO_FLOW):
        if spec.flow.remote_inputs and not has_a_disk:
            raise ConfigError(f"{describe(spec)} has remote_inputs, and {name} cannot see the jobs' disks")
        if spec.flow.remote_outputs and not (context.in_place or context.kept):
            raise ConfigError(f"{describe(spec)} has remote_outputs, and {name} has no place where they could stay")


def _stays_on_the_first_node(spec: TaskSpec) -> bool:
    return not spec.needs.cpus and not any(map(_LAUNCHER.search, spec.steps))
