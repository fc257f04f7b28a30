"""Gathering the values that the rules decide by, from a request and a site's machine."""

from __future__ import annotations

import copy

from dispatcher.config import units
from dispatcher.engine.backend import Backend
from dispatcher.engine.rules.policy import DEFAULT_RETRIES, Policy, Traits
from dispatcher.engine.sites import Place
from dispatcher.helpers.digests import fingerprint
from dispatcher.resources import allocation_digest
from dispatcher.script import header

_ONLY_FOR_THE_DRIVER = ("group_size", "max_jobs", "queue_timeout", "wait_time")


def policy_for(place: Place, is_one_of_several: bool) -> Policy:
    profiles: dict[str, Policy] = {}
    add_profiles(profiles, place, is_one_of_several)
    return profiles[""]


def add_profiles(profiles: dict[str, Policy], place: Place, is_one_of_several: bool) -> None:
    """Those that are new in its request."""
    for name in (each for each in list(place.request.all_resources) if each not in profiles):
        profiles[name] = _of_profile(place, is_one_of_several, name, profiles)


def _of_profile(place: Place, is_one_of_several: bool, name: str, profiles: dict[str, Policy]) -> Policy:
    request, machine = place.request, place.request.machine
    resources, options = request.all_resources[name], request.options
    is_fed = request.is_open or is_one_of_several
    is_pipeline, has_claims = request.is_pipeline or is_fed, traits_of(machine).can_claim_tasks
    strategy, sized = resources.strategy, copy.copy(resources)
    if resources.fills_a_job:
        sized.group_size = 0
    settings = {key: value for key, value in resources.serialize().items() if key not in _ONLY_FOR_THE_DRIVER}
    return Policy(
        retries=machine.retry_count if machine.retry_count >= 0 else DEFAULT_RETRIES,
        grace=units.seconds(machine.filesystem_grace),
        ratio_unfinished=strategy["ratio_unfinished"],
        stop_on_failure=not options.continue_on_failure and not strategy["allow_failure"],
        max_initial_failures=0 if strategy["allow_failure"] else strategy["max_initial_failures"],
        polling=options.exit_on_submit,
        max_jobs=resources.max_jobs or 0,
        has_own_cap=bool(name) and request.profiles[name].overlay.get("max_jobs") is not None,
        queue_timeout=units.seconds(resources.queue_timeout or 0),
        allocation=allocation_digest(resources.serialize()),
        terms=fingerprint([resources.account, resources.kwargs, header.template_lines(resources)], 8),
        raises_memory=strategy["memory_factor"] > 1,
        raises_walltime=strategy["walltime_factor"] > 1,
        max_same_failures=strategy["max_same_failures"],
        max_continuations=strategy["max_continuations"],
        no_retry_on=tuple(strategy["no_retry_on"]),
        wants_pool=resources.pool,
        is_pipeline=is_pipeline,
        is_fed=is_fed,
        is_one_of_several=is_one_of_several,
        pool_settings=fingerprint([settings, request.backward_common, is_pipeline, *[place.key] * is_fed]),
        replicated=(resources.pool or is_pipeline) and machine.replicated(resources),
        job_size=1 if is_one_of_several and has_claims else machine.job_size(sized),  # Tasks come as they are needed.
        fills_a_job=resources.fills_a_job,
        slots=resources.slots,
        cpus=resources.cpu_per_node,
        gpus=resources.gpu_per_node,
        nodes=max(1, resources.number_node),
        site=place.key,
        traits=traits_of(machine),
        profiles=profiles,
    )


def traits_of(machine: Backend) -> Traits:
    return Traits(
        is_one_host=machine.is_one_host,
        can_fence=machine.context.live,
        can_claim_tasks=machine.context.live and machine.context.has_task_claims,
        lags=machine.context.lags,
        jobs_share_a_disk=not machine.context.fetches_inputs,
        in_place=machine.context.in_place,
        needs_receiving=machine.needs_receiving,
        forgets_cancelled_elements=machine.forgets_cancelled_elements,
        terminated_cause=machine.terminated_cause,
    )
