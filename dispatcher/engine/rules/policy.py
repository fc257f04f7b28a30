"""The settings that the rules decide by, as plain values."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from dispatcher.model import Cause

DEFAULT_RETRIES = 3


class Traits(NamedTuple):
    """What a site's machine is like."""

    is_one_host: bool = False
    can_fence: bool = True
    can_claim_tasks: bool = True
    lags: bool = True
    jobs_share_a_disk: bool = True
    in_place: bool = False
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
    is_pipeline: bool = False
    is_fed: bool = False  # Its pools get tasks after their jobs were submitted: see script/open.sh.
    is_one_of_several: bool = False  # Sites.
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
    nodes: int = 1

    # Where it holds.
    site: str = ""
    traits: Traits = Traits()  # noqa: RUF009
    host_cpus: int = 0  # If jobs are to keep to these together.

    profiles: dict[str, Policy] = field(default_factory=dict, compare=False, repr=False)

    def for_profile(self, name: str) -> Policy:
        """A job that an earlier request submitted may have a profile that this one lacks."""
        return self.profiles.get(name) or self.profiles.get("", self)

    @property
    def pooled(self) -> bool:
        return (self.wants_pool or self.is_pipeline) and self.traits.can_claim_tasks and not self.replicated

    @property
    def has_pools(self) -> bool:
        return any(each.pooled for each in self.profiles.values())

    def why_no_pool(self) -> str | None:
        """If one was asked for, and cannot be had."""
        if all(each.pooled for each in self.profiles.values() if each.wants_pool):
            return None
        if not self.traits.can_claim_tasks:
            return "jobs here share no disk or store in which to claim tasks"
        return "each job is several copies of its script, which must all run the same tasks"
