"""What is sure to fail once the tasks have run is refused before they do."""

from __future__ import annotations

import functools
import itertools
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from dispatcher.contexts.base import ShellContext
from dispatcher.engine.files.landing import folders_worked_in
from dispatcher.engine.loop.driver import Driver
from dispatcher.engine.request import OnChange
from dispatcher.engine.resume.identity import describe
from dispatcher.engine.rules import appends
from dispatcher.errors import ConfigError
from dispatcher.helpers import log, paths, shared_disk
from dispatcher.model import TaskSpec


def require_prospects(driver: Driver, listed: Sequence[TaskSpec], to_run: Sequence[TaskSpec]) -> None:
    request = driver.session.request
    if driver.site.holding.has_copies and to_run and not request.allows_absent_outputs:
        landings = _Landings(str(request.work_dir), listed)
        for spec in to_run:
            for pattern in (each for each in spec.outputs if not _may_be_inputs(each, spec.forward)):
                if trouble := landings.trouble_with(paths.join(spec.folder, paths.fixed_part(pattern))):
                    raise ConfigError(f"the output {pattern} of {describe(spec)} could not come home: {trouble}")
        for pattern in (each for each in request.backward_common if not _may_be_inputs(each, request.forward_common)):
            if trouble := landings.trouble_with(paths.fixed_part(pattern)):
                raise ConfigError(f"backward_common_files {pattern} could not come home: {trouble}")
    if to_run and not request.options.allow_overlaps:
        _require_places_of_their_own(str(request.work_dir), listed)
    _require_safe_appends(driver, to_run)


def _require_places_of_their_own(work_dir: str, specs: Sequence[TaskSpec]) -> None:
    """Links within tasks' folders may make two outputs one file."""
    real = functools.lru_cache(64)(os.path.realpath)
    owners: dict[str, TaskSpec] = {}
    for spec in specs:
        for name in (each for each in spec.results if "/" in each and not paths.is_glob(each)):
            folder, _, last = f"{work_dir}/{paths.join(spec.folder, name)}".rpartition("/")
            if (place := f"{real(folder)}/{last}") == f"{folder}/{last}":
                continue
            if (other := owners.setdefault(place, spec)) is not spec:
                raise _one_file(spec, other, place)
    for spec in specs if owners else ():
        for place in (f"{work_dir}/{paths.join(spec.folder, name)}" for name in spec.results):
            if owners.get(place, spec) is not spec:
                raise _one_file(spec, owners[place], place)


def _one_file(one: TaskSpec, other: TaskSpec, place: str) -> ConfigError:
    return ConfigError(
        f"through a link, {describe(other)} and {describe(one)} both have the output {place}. Give each its own"
    )


def _may_be_inputs(pattern: str, forward: Sequence[str]) -> bool:
    """Those need not come home if they stay as they are."""
    return paths.covers(forward, pattern) or any(paths.covers([pattern], each) for each in forward)


class _Landings:
    """As `Inbox` will find them."""

    def __init__(self, work_dir: str, specs: Sequence[TaskSpec]) -> None:
        self._work_dir, self._specs = work_dir, specs
        self._may_be_links: set[str] | None = None

    def trouble_with(self, path: str) -> str | None:
        nearest = bound = self._work_dir
        for each in itertools.accumulate((part for part in path.split("/") if part != "."), paths.join):
            full = f"{self._work_dir}/{each}"
            if not shared_disk.is_folder(full):
                break
            if shared_disk.is_link(full) and not any(
                map(Path(real := os.path.realpath(full)).is_relative_to, (bound, self._work_dir))
            ):
                if self._may_be_links is None:
                    self._may_be_links = folders_worked_in(self._specs)
                if each not in self._may_be_links:
                    return (
                        f"{each} is a link to {real}, outside the work dir. Results go through such a link only to a "
                        "task's own folder, or to a folder that the task lists as both an input and an output"
                    )
                bound = real
            nearest = full
        is_closed = shared_disk.is_folder(nearest) and not os.access(nearest, os.W_OK | os.X_OK)
        return f"you may not write in {nearest}" if is_closed else None


def _require_safe_appends(driver: Driver, to_run: Sequence[TaskSpec]) -> None:
    request, target, policy = driver.session.request, driver.site.target, driver.site.policy
    if request.options.allow_overlaps or request.options.on_change is OnChange.KEEP or policy.traits.is_one_host:
        return
    in_place = not driver.site.holding.has_copies
    writers = Counter(
        path for spec in to_run for path in set(appends.appended_by(spec, request.backward_common, in_place))
    )
    own = policy.for_profile("")
    is_one_job = own.max_jobs == 1 or (not own.fills_a_job and len(to_run) <= (own.job_size or len(to_run)))
    if is_one_job and own.nodes == 1 and len(policy.profiles) == 1:
        return
    shared = sorted(path for path, count in writers.items() if count > 1)
    if not (shared and isinstance(context := target.context, ShellContext)):
        return
    if target.outage.wait_out(lambda: context.appends_may_clash(target.new_run())):
        raise ConfigError(
            f"several tasks add to {log.some(shared)}, on a disk where what two nodes add at the same time "
            f"overwrites each other. {appends.ADVICE}"
        )
