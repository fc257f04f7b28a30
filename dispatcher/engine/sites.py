"""Which sites a session has: the request's machines, and those of earlier sessions that still hold something."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dispatcher.engine import backend
from dispatcher.engine.request import Request
from dispatcher.errors import ConfigError
from dispatcher.helpers import log
from dispatcher.model import Needs
from dispatcher.record.rows import TaskState
from dispatcher.record.state import State
from dispatcher.record.values import SiteSettings
from dispatcher.resources import Resources

_LIMITS = ("cpu_per_node", "gpu_per_node", "number_node")


class Place(NamedTuple):
    key: str
    request: Request  # As it is there.
    is_dropped: bool = False

    @property
    def label(self) -> str:
        return self.request.label or type(self.request.machine).__name__

    @property
    def settings(self) -> SiteSettings:
        there = self.request
        configs = there.machine.serialize(redact=True), there.resources.serialize(), dict(there.overlay)
        return SiteSettings(self.key, self.label, there.machine.address, *configs, self.is_dropped)


class Places(Sequence[Place]):
    """Those that are wanted come first."""

    def __init__(self, request: Request, state: State) -> None:
        self._request, self._state, self._all = request, state, _of(request, state)
        self._keys = {each.key for each in self._all if not each.is_dropped}

    def __len__(self) -> int:
        return len(self._all)

    def __getitem__(self, index: Any) -> Any:
        return self._all[index]

    @property
    def settings(self) -> tuple[SiteSettings, ...]:
        is_plain = not self._request.machines and [each.key for each in self._all] == [""]
        return () if is_plain else tuple(each.settings for each in self._all)

    def env_at(self, there: Request, profile: str) -> str:
        """The digest of a site's environment, and after a `+` that of the submission's own, if they differ."""
        own, base = there.envs[profile], self._request.envs[profile]
        return own if own == base else f"{own}+{base}"

    @property
    def envs(self) -> dict[str, dict[str, str]]:
        wanted = (each for each in self._all if not each.is_dropped and self._request.machines)
        return {key: {profile: self.env_at(there, profile) for profile in there.envs} for key, there, _ in wanted}

    def accepts_env(self, task: TaskState, profile: str) -> bool:
        """A result is the same wherever it was made. So only an edit counts, and no coming or going of a machine."""
        own, base = task.env.partition("+")[0], task.env.rpartition("+")[2]
        if any(own == each.request.envs.get(profile) for each in self._all if not each.is_dropped):
            return True
        return base == self._request.envs[profile] and not (task.job and self._state.site_of(task) in self._keys)


def _of(request: Request, state: State) -> list[Place]:
    earlier = _recorded(state)
    in_use = (
        {*state.open_runs, *(state.site_of(task) for task in state.tasks.values() if task.kept)} if earlier else set()
    )
    if not request.machines and len(in_use) < 2:  # If that is another machine, the run moves: see commands/moving.py.
        same = (site.key for site in earlier if site.address == request.machine.address)
        return [Place([*in_use, *same, ""][0], request)]
    wanted, keys = request.machines or (request,), dict[int, str]()
    likenesses: list[Callable[[Request, SiteSettings], bool]] = [
        lambda there, site: there.overlay == site.overlay,
        lambda there, site: there.resources.queue_name == site.resources["queue_name"],
        lambda there, site: True,
    ]
    for is_alike in likenesses:
        for number, there in enumerate(wanted):
            free = (site for site in earlier if site.key not in keys.values() and site.address == there.machine.address)
            if number not in keys and (site := next(filter(functools.partial(is_alike, there), free), None)):
                keys[number] = site.key
    places = [
        Place(keys[number] if number in keys else os.urandom(3).hex(), there) for number, there in enumerate(wanted)
    ]
    dropped = (site for site in earlier if site.key not in keys.values() and site.key in in_use)
    return places + [
        Place(site.key, request.as_recorded_on(site, backend.from_config(site.machine)), True) for site in dropped
    ]


def _recorded(state: State) -> Sequence[SiteSettings]:
    if (settings := state.settings) is None or settings.sites:
        return settings.sites if settings else ()
    addresses = [run.address for run in state.runs.values()][-1:]
    return [
        SiteSettings("", settings.machine["batch_type"], each, settings.machine, settings.resources, {})
        for each in addresses
    ]


def require_fit(needs: Needs, there: Request) -> None:
    """For a site, or for a submission's only machine."""
    if needs.profile not in there.all_resources:
        raise ConfigError("its resources do not suit this machine")
    resources = there.all_resources[needs.profile]
    for key in (each for each in _LIMITS if each in there.overlay):
        if getattr(resources, key) > getattr(there.resources, key):
            raise ConfigError(f"it asks for a {key} of {getattr(resources, key)}, and this has {there.overlay[key]}")
    if "memory" in there.overlay and (resources.memory_mib or 0) > (there.resources.memory_mib or float("inf")):
        raise ConfigError(f"it asks for {resources.memory} of memory, and this has {there.resources.memory}")
    if needs.cpus:
        _require_room_for_its_share(needs, resources, there.machine)


def fits(needs: Needs, there: Request) -> bool:
    try:
        require_fit(needs, there)
    except ConfigError:
        return False
    return True


def has_time_for(needs: Needs, there: Request) -> bool:
    return needs.seconds <= (there.all_resources[needs.profile].walltime_seconds or needs.seconds)


def _require_room_for_its_share(needs: Needs, resources: Resources, machine: backend.Backend) -> None:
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
