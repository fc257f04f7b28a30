"""A request: what one call asks of the engine. It is a checked copy of a submission, and how to run it."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from dispatcher.config import profiles, units
from dispatcher.config.checking import Checker, require_plain
from dispatcher.config.defaults import OURS, Defaults
from dispatcher.config.file_lists import as_list
from dispatcher.config.loadable import File
from dispatcher.engine import backend
from dispatcher.engine.backend import Backend
from dispatcher.errors import ConfigError, RecordError
from dispatcher.helpers import log, paths
from dispatcher.helpers.digests import fingerprint
from dispatcher.model import TaskSpec
from dispatcher.record.outline import Reach
from dispatcher.record.record import Record
from dispatcher.record.values import Cleaning, Selection, Settings, SiteSettings, StaleOutputs
from dispatcher.resources import Resources, checked_for
from dispatcher.result import TaskResult
from dispatcher.script import container, environment, header

Callback = Callable[[TaskResult], object]

_ENVIRONMENT = ("source_list", "module_purge", "module_unload_list", "module_list", "prepend_script")
_SHORTEST_INTERVAL = 0.01


class OnChange(str, Enum):
    KEEP = "keep"
    RERUN = "rerun"


@dataclass(frozen=True)
class Options:
    dry_run: bool = False
    exit_on_submit: bool = False
    clean: Cleaning = Cleaning.AUTOMATIC
    check_interval: float = 30
    continue_on_failure: bool = True
    rerun: bool = False
    on_change: OnChange | None = None
    on_task_done: Callback | None = None
    stale_outputs: StaleOutputs = StaleOutputs.MOVE
    only: tuple[str, ...] = ()
    skip_failed: bool = False
    allow_absent: bool = False  # In place, a listed input or output that is not there is only a warning.
    allow_overlaps: bool = False  # See config/defaults.py.

    @classmethod
    def checked(
        cls,
        *,
        dry_run: bool = False,
        exit_on_submit: bool = False,
        clean: bool | str = True,
        check_interval: float = 30,
        continue_on_failure: bool = True,
        rerun: bool | None = None,
        on_change: str | None = None,
        on_task_done: Callback | None = None,
        stale_outputs: str = "move",
        only: Iterable[File] | File | None = None,
        skip_failed: bool = False,
    ) -> Options:
        """From a caller's arguments; the environment fills in `rerun` and `on_change`."""
        try:
            interval = units.seconds(check_interval)
        except ValueError as error:
            raise ConfigError(f"check_interval: {error}") from None
        is_generator = inspect.isgeneratorfunction(on_task_done) or inspect.isasyncgenfunction(on_task_done)
        if is_generator or not (on_task_done is None or callable(on_task_done)):
            raise ConfigError(
                f"on_task_done must be a function, plain or async and without yield, not {on_task_done!r}"
            )
        return cls(
            dry_run=dry_run,
            exit_on_submit=exit_on_submit,
            clean=_cleaning(clean),
            check_interval=max(interval, _SHORTEST_INTERVAL),
            continue_on_failure=bool(continue_on_failure),
            rerun=_rerun(rerun) and not dry_run,  # A dry run gives up no result.
            on_change=_on_change(on_change),
            on_task_done=on_task_done,
            stale_outputs=_stale_outputs(stale_outputs),
            only=tuple(map(str, as_list(only))),
            skip_failed=bool(skip_failed),
        )


def _stale_outputs(word: str) -> StaleOutputs:
    try:
        return StaleOutputs(word.strip().lower())
    except (ValueError, AttributeError):
        raise ConfigError(f"stale_outputs must be 'move' or 'keep', not {word!r}") from None


def _cleaning(clean: bool | str) -> Cleaning:
    if isinstance(clean, bool):
        return Cleaning.AUTOMATIC if clean else Cleaning.NEVER
    try:
        return Cleaning(clean)
    except ValueError:
        raise ConfigError(f"clean must be True, False, 'always', 'never' or 'on_success', not {clean!r}") from None


def _rerun(given: bool | None) -> bool:
    return _is_switched_on("DISPATCHER_RERUN") if given is None else bool(given)


def _is_switched_on(variable: str) -> bool:
    word = os.environ.get(variable, "").strip().lower()
    if word not in ("", "0", "false", "no", "1", "true", "yes"):
        raise ConfigError(f"{variable} must be 1 or 0, not {word!r}")
    return word in ("1", "true", "yes")


def _on_change(given: str | None) -> OnChange | None:
    word = given or os.environ.get("DISPATCHER_ON_CHANGE", "").strip().lower()
    try:
        return OnChange(word) if word else None
    except ValueError:
        raise ConfigError(f"on_change (or DISPATCHER_ON_CHANGE) must be 'keep' or 'rerun', not {word!r}") from None


class Profile(NamedTuple):
    """The resources of the tasks that have some of their own."""

    overlay: dict[str, Any]
    resources: Resources

    @classmethod
    def of(cls, overlay: dict[str, Any], base: Resources, machine: Backend | None, defaults: Defaults) -> Profile:
        laid_over = Resources.deserialize(profiles.lay_over(base.serialize(), overlay))
        has_only_known_keys = overlay.keys() <= base.serialize().keys() - {"kwargs"}
        return cls(overlay, _checked(machine, laid_over, defaults, quiet=has_only_known_keys))


@dataclass(frozen=True)
class Request:
    work_dir: Path
    machine: Backend
    resources: Resources
    specs: list[TaskSpec]  # The tasks to admit first.
    forward_common: tuple[str, ...] = ()
    backward_common: tuple[str, ...] = ()
    success_file: str | None = None
    options: Options = Options()
    machine_given: bool = True
    profiles: dict[str, Profile] = field(default_factory=dict)
    name: str | None = None
    is_pipeline: bool = False  # Some of its tasks come after others.
    is_open: bool = False  # More tasks may come while it runs.
    lacks_its_script: bool = False  # An open run that is resumed.
    machines: tuple[Request, ...] = ()  # For each of several, this request as it is there. `machine` is the first's.
    label: str = ""  # These two are of such a one.
    overlay: Mapping[str, Any] = field(default_factory=dict)
    selection: Selection | None = None  # If `specs` are only some. Then these two say more, unless it is resumed:
    whole_list: Sequence[TaskSpec] = ()
    only_needed: Container[int] = ()  # The positions of the tasks that did not match themselves.

    def index_of(self, position: int) -> int:
        """What a task is told that its index is."""
        return self.selection.indices[position] if self.selection else position

    @functools.cached_property
    def all_resources(self) -> dict[str, Resources]:
        """By profile. The submission's own are under ""."""
        return {"": self.resources, **{name: profile.resources for name, profile in self.profiles.items()}}

    @functools.cached_property
    def envs(self) -> dict[str, str]:
        """By profile: a digest of the settings that may change what a task computes."""
        return {name: _env_of(resources) for name, resources in self.all_resources.items()}

    def add_profile(self, name: str, profile: Profile) -> None:
        self.profiles[name] = profile
        self.all_resources[name], self.envs[name] = profile.resources, _env_of(profile.resources)

    def on(self, machine: Backend, label: str, overlay: Mapping[str, Any], resources: Resources) -> Request:
        """As it is on one of several machines, so far without profiles."""
        return replace(
            self, machine=machine, resources=resources, profiles={}, machines=(), label=label, overlay=overlay
        )

    def reach_of(self, specs: Iterable[TaskSpec]) -> Reach:
        return Reach((spec.folder for spec in specs), self.backward_common)

    def retries_in_its_folder(self, spec: TaskSpec) -> bool:
        resources = self.all_resources.get(spec.needs.profile, self.resources)
        return bool(resources.strategy["retry_from"] == "folder")

    def wants_all_of(self, spec: TaskSpec) -> bool:
        """Whether all that a task makes in its folder comes home: it declares no output, or only those it names."""
        return not (spec.outputs or (spec.optional and not spec.forwards_named) or self.backward_common)

    @property
    def allows_absent(self) -> bool:
        return self.options.allow_absent and self.machine.context.in_place

    @property
    def allows_absent_outputs(self) -> bool:
        return self.options.allow_absent and self.machine.context.tolerates_absent_outputs

    @property
    def settings(self) -> Settings:
        machine = self.machine.serialize(redact=True)
        require_plain(machine, "machine")
        return Settings(
            machine=machine,
            resources=self.resources.serialize(),
            forward_common=self.forward_common,
            backward_common=self.backward_common,
            success_file=self.success_file,
            clean=self.options.clean,
            check_interval=self.options.check_interval,
            continue_on_failure=self.options.continue_on_failure,
            stale_outputs=self.options.stale_outputs,
            polling=self.options.exit_on_submit,
            profiles={name: profile.overlay for name, profile in self.profiles.items()},
            allow_absent=self.options.allow_absent,
            allow_overlaps=self.options.allow_overlaps,
            is_pipeline=self.is_pipeline,
            selection=self.selection,
            skip_failed=self.options.skip_failed,
            is_open=self.is_open,
            has_machines=bool(self.machines),
        )

    @classmethod
    def from_record(
        cls,
        record: Record,
        machine: Backend | None = None,
        *,
        exit_on_submit: bool = False,
        clean: bool | str | None = None,
        check_interval: float | None = None,
        on_change: str | None = None,
        on_task_done: Callback | None = None,
        skip_failed: bool = False,
    ) -> Request:
        """The latest session's request, but for what is given here."""
        settings = record.state.settings
        if settings is None:
            raise RecordError(f"{record.path} does not say what was to be run: run the submission itself again")
        wanted = [site for site in settings.sites if not site.is_dropped and settings.has_machines]
        machines = [_with_secrets(site, machine) for site in wanted]
        if machines and machine and machine not in machines:
            raise ConfigError(f"the run is on {log.some([site.address for site in wanted])}, not on {machine.address}")
        machine = next(iter(machines), machine) or backend.from_config(settings.machine)
        options = Options.checked(
            exit_on_submit=exit_on_submit,
            clean=settings.clean if clean is None else clean,
            check_interval=settings.check_interval if check_interval is None else check_interval,
            continue_on_failure=settings.continue_on_failure,
            rerun=False,
            stale_outputs=settings.stale_outputs,
            on_change=on_change,
            on_task_done=on_task_done,
            skip_failed=skip_failed,
        )

        def restored(overlay: dict[str, Any]) -> Resources:
            data = profiles.lay_over(settings.resources, overlay)
            return checked_for(Resources.deserialize(data), [] if machines else machine.option_fields(), quiet=True)

        request = cls(
            work_dir=record.work_dir,
            machine=machine,
            resources=restored({}),
            profiles={name: Profile(overlay, restored(overlay)) for name, overlay in settings.profiles.items()},
            specs=[task.spec for task in record.state.listed],
            forward_common=settings.forward_common,
            backward_common=settings.backward_common,
            success_file=None if settings.is_open else settings.success_file,  # Only its script knows the end.
            options=replace(options, allow_absent=settings.allow_absent, allow_overlaps=settings.allow_overlaps),
            name=record.state.name,
            is_pipeline=settings.is_pipeline,
            selection=settings.selection,
            is_open=settings.is_open,
            lacks_its_script=settings.is_open,
        )
        return replace(request, machines=tuple(map(request.as_recorded_on, wanted, machines)))

    def as_recorded_on(self, site: SiteSettings, machine: Backend) -> Request:
        def restored(overlay: dict[str, Any]) -> Resources:
            data = profiles.lay_over(site.resources, overlay)
            return checked_for(Resources.deserialize(data), machine.option_fields(), quiet=True)

        there = self.on(machine, site.label, site.overlay, restored({}))
        for name, (overlay, _) in self.profiles.items():
            with contextlib.suppress(ConfigError):  # Then its tasks do not fit there.
                there.add_profile(name, Profile(overlay, restored(overlay)))
        return there


def _with_secrets(site: SiteSettings, given: Backend | None) -> Backend:
    return given if given and given.address == site.address else backend.from_config(site.machine)


def _env_of(resources: Resources) -> str:
    envs = sorted((name, str(value)) for name, value in resources.envs.items())
    settings = [envs, *(getattr(resources, key) for key in _ENVIRONMENT)]
    if resources.container:
        settings.append(resources.container)
    return fingerprint(settings, 12)


def work_dir_of(machine: Backend, work_base: File) -> Path:
    if not isinstance(work_base, (str, os.PathLike)) or "\0" in os.fspath(work_base):
        raise ConfigError(f"work_base must be a path, not {work_base!r}")
    base = PurePath(os.path.expanduser(work_base))
    if not base.is_absolute():
        if ".." in base.parts:
            raise ConfigError(f"work_base {os.fspath(work_base)!r} leaves local_root: give an absolute path instead")
        paths.require_expanded(os.fspath(machine.context.local_root), "local_root")
    return Path(machine.context.local_root, base).resolve()


def resources_for(machine: Backend | None, resources: Resources, defaults: Defaults = OURS) -> Resources:
    """A copy of the resources that this machine can render and run. Without one, they are to be laid under others."""
    checked = _checked(machine, resources, defaults)
    checked.pool = _is_switched_on("DISPATCHER_POOL") or checked.pool
    return checked


def _checked(machine: Backend | None, resources: Resources, defaults: Defaults, quiet: bool = False) -> Resources:
    checked = checked_for(resources, machine.option_fields() if machine else [], quiet or not machine, defaults)
    if checked.strategy["strict_shell"] is None:
        checked.strategy["strict_shell"] = defaults.strict_shell
    checked.strategy["retry_from"] = (checked.strategy["retry_from"] or defaults.retry_from).strip().lower()
    if template := checked.strategy["customized_script_header_template_file"]:
        checked.strategy["customized_script_header_template_file"] = os.path.abspath(os.path.expanduser(template))
    if machine is None:
        return checked
    header.check(checked, machine.prefix, Checker(defaults=defaults))
    environment.check(checked)
    list(container.lines(checked))
    if checked.container and not machine.starts_containers:
        raise ConfigError(
            f"resources.container is for Shell and the schedulers of clusters. {type(machine).__name__} cannot "
            "start one; if its jobs run in an image, name that in the machine's own way"
        )
    machine.validate_resources(checked)
    return checked
