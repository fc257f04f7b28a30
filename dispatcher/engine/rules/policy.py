"""The settings that the rules decide by, as plain values."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from dispatcher.config import units
from dispatcher.engine.request import Request
from dispatcher.helpers.digests import fingerprint
from dispatcher.model import Cause
from dispatcher.resources import allocation_digest
from dispatcher.script import header

DEFAULT_RETRIES = 3
_ONLY_FOR_THE_DRIVER = ("group_size", "max_jobs", "queue_timeout", "wait_time")


class Traits(NamedTuple):
    """What a site's machine is like."""

    is_one_host: bool = False
    can_fence: bool = True
    can_claim_tasks: bool = True
    lags: bool = True
    jobs_share_a_disk: bool = True
    needs_receiving: bool = False
    forgets_cancelled_elements: bool = False
    terminated_cause: Cause = Cause.LOST


@dataclass(frozen=True)
class Policy:
    """That of the submission's own resources. `for_profile` gives the one for tasks that have others."""

    # What the user chose for the run.
    retries: int = DEFAULT_RETRIES
    grace: float = 60
    ratio_unfinished: float = 0
    stop_on_failure: bool = False
    max_initial_failures: int = 0
    polling: bool = False  # Leave once nothing more can be submitted.

    # What may differ between profiles.
    max_jobs: int = 0
    has_own_cap: bool = False  # The profile's jobs count towards its own `max_jobs`, not the submission's.
    queue_timeout: float = 0
    allocation: str = ""
    terms: str = ""
    raises_memory: bool = False
    raises_walltime: bool = False
    max_same_failures: int = 0
    max_continuations: int = 100
    no_retry_on: tuple[int, ...] = ()
    wants_pool: bool = False
    pool_settings: str = ""  # A digest of all that bears on how a task runs.
    replicated: bool = False
    job_size: int = 1  # The most tasks in one job; 0 for no limit.
    fills_a_job: bool = False  # Within that limit, a job gets as many tasks as it runs at once.
    slots: int = 1
    cpus: int = 1
    gpus: int = 0

    # Where it holds.
    site: str = ""
    traits: Traits = Traits()  # noqa: RUF009
    host_cpus: int = 0  # If jobs are to keep to these together.

    profiles: Mapping[str, Policy] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def of(cls, request: Request, site: str, traits: Traits) -> Policy:
        profiles: dict[str, Policy] = {}
        for name in request.all_resources:
            profiles[name] = cls._of_profile(request, site, traits, name, profiles)
        return profiles[""]

    @classmethod
    def _of_profile(
        cls, request: Request, site: str, traits: Traits, name: str, profiles: Mapping[str, Policy]
    ) -> Policy:
        machine, resources, options = request.machine, request.all_resources[name], request.options
        strategy, sized = resources.strategy, copy.copy(resources)
        if resources.fills_a_job:
            sized.group_size = 0
        settings = {key: value for key, value in resources.serialize().items() if key not in _ONLY_FOR_THE_DRIVER}
        return cls(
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
            pool_settings=fingerprint([settings, request.backward_common]),
            replicated=resources.pool and machine.replicated(resources),
            job_size=machine.job_size(sized),
            fills_a_job=resources.fills_a_job,
            slots=resources.slots,
            cpus=resources.cpu_per_node,
            gpus=resources.gpu_per_node,
            site=site,
            traits=traits,
            profiles=profiles,
        )

    def for_profile(self, name: str) -> Policy:
        """A job that an earlier request submitted may have a profile that this one lacks."""
        return self.profiles.get(name) or self.profiles.get("", self)

    @property
    def pooled(self) -> bool:
        return self.wants_pool and self.traits.can_claim_tasks and not self.replicated

    @property
    def has_pools(self) -> bool:
        return any(each.pooled for each in self.profiles.values())

    def why_no_pool(self) -> str | None:
        """If one was asked for, and cannot be had."""
        if all(each.pooled == each.wants_pool for each in self.profiles.values()):
            return None
        if not self.traits.can_claim_tasks:
            return "jobs here share no disk or store in which to claim tasks"
        return "each job is several copies of its script, which must all run the same tasks"
