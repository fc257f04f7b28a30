"""Checking a submission's tasks against its resources and machine, before anything is touched."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from dispatcher.config import profiles
from dispatcher.config.defaults import Defaults
from dispatcher.engine.backend import Backend
from dispatcher.engine.request import Profile, Request
from dispatcher.errors import ConfigError
from dispatcher.helpers import log
from dispatcher.model import NO_NEEDS, Needs, TaskSpec
from dispatcher.resources import Resources
from dispatcher.task import Task, spec_of


def checked_tasks(
    tasks: Sequence[Task], resources: Resources, machine: Backend, defaults: Defaults
) -> tuple[list[TaskSpec], dict[str, Profile]]:
    specs, found, too_long = [], dict[str, Profile](), []
    for index, task in enumerate(tasks):
        if not isinstance(task, Task):
            raise ConfigError(f"task {index} must be a Task, not a {type(task).__name__}; see Task.load_from_dict")
        try:
            specs.append(spec_of(task))
            needs = specs[-1].needs
            if needs is NO_NEEDS:
                continue
            if needs.profile and needs.profile not in found:
                found[needs.profile] = Profile.of(profiles.overlay_of(task.resources), resources, machine, defaults)
            own = found[needs.profile].resources if needs.profile else resources
            _require_fit(needs, own)
            if own.walltime and needs.seconds > (own.walltime_seconds or 0):
                too_long.append(specs[-1].name or specs[-1].folder)
        except ConfigError as error:
            raise ConfigError(f"task {index} ({task.task_name or task.task_work_path}): {error}") from None
    if too_long:
        log.warn(f"the expected_time of {log.some(too_long)} is longer than the walltime of a job")
    return specs, found


def _require_fit(needs: Needs, resources: Resources) -> None:
    if not needs.cpus:
        return
    if resources.number_node > 1:
        raise ConfigError(f"cpus and gpus are shares of one node, but number_node is {resources.number_node}")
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
    common = request.forward_common + request.backward_common
    for profile, specs in by_profile.items():
        request.machine.validate_tasks(request.all_resources[profile], specs, common)
