"""A machine as users and plug-ins know it. What the engine calls is in engine/backend.py."""

from __future__ import annotations

import copy
import fnmatch
import os
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

from dargs import Argument, Variant

from dispatcher.config import legacy, plugins, schema, secrets, units
from dispatcher.config.checking import Checker, Option, UnknownTypeError, plain
from dispatcher.config.loadable import File
from dispatcher.contexts.base import Context
from dispatcher.contexts.shelf import CACHE_FOLDER, Cache
from dispatcher.engine.backend import Backend, required
from dispatcher.engine.commands.check import try_out
from dispatcher.errors import ConfigError
from dispatcher.model import CacheUsage, CheckStep, Launch, QueuedJob
from dispatcher.resources import Resources
from dispatcher.script import header, render

# Profiles are often copied between machines, so these keys may stand under any context.
_SSH_KEYS = ("hostname", "username", "password", "port", "timeout", "key_filename", "passphrase")
_ONLY_IF_SET = ("cache_size", "leftovers_size", "keep_root", "private_folders")  # dpdispatcher has none of them.
_TIME_TO_STORE = 600


class JobVariables(NamedTuple):
    """Shell text by which a running script learns who it is."""

    job_id: str  # A word that expands to an id of this job that `query` and `cancel` accept.
    element: str = "0"  # A word that expands to its array index, from 0.
    chief: str = "true"  # A command that succeeds on exactly one of the job's replicas.
    replica: str = ""  # In a user's own array: a word for this element's index,
    replicas: int = 0  # and how many elements must succeed.
    node: str = "$HOSTNAME"  # A word for the scheduler's name of the node that it runs on.


class Machine(Backend):
    """Where jobs run. `Machine(batch_type="Slurm", ...)` gives the subclass of that name.

    `submit`, `query` and `cancel` raise `RemoteError` for what is permanent, or one of its
    subclasses; they never retry, wait or keep count. See docs/plugins.md.
    """

    enforces_walltime: ClassVar[bool] = True  # If not, the job script does.

    def __new__(cls, batch_type: str | None = None, *args: Any, **kwargs: Any) -> Any:
        return super().__new__(plugins.load(plugins.MACHINES, batch_type or "Shell") if cls is Machine else cls)

    def __init__(
        self,
        batch_type: str | None = None,
        context_type: str | None = None,
        local_root: File | None = None,
        remote_root: File | None = None,
        remote_profile: Mapping[str, Any] | None = None,
        retry_count: int = 3,
        *,
        context: Context | None = None,
        outage_timeout: str | float = "24h",
        filesystem_grace: str | float = 60,
        clean_asynchronously: bool = False,
        create_remote_root: bool = False,
        commands: Mapping[str, str | None] | None = None,
        cache_size: str | int | None = None,
        leftovers_size: str | int = "10G",
        keep_root: File | None = None,
        private_folders: bool = True,
    ) -> None:
        if not (context or context_type) and isinstance(remote_profile, Mapping) and remote_profile.get("hostname"):
            raise ConfigError("machine: remote_profile names a host, so give context_type, such as SSHContext")
        given = {
            "batch_type": type(self).__name__,
            "context_type": context_type or ("Local" if remote_root else "LazyLocal"),
            "local_root": local_root,
            "remote_root": remote_root,
            "remote_profile": remote_profile,
            "retry_count": retry_count,
            "outage_timeout": outage_timeout,
            "filesystem_grace": filesystem_grace,
            "clean_asynchronously": clean_asynchronously,
            "create_remote_root": create_remote_root,
            "commands": commands,
            "cache_size": cache_size,
            "leftovers_size": leftovers_size,
            "keep_root": keep_root,
            "private_folders": private_folders,
        }
        if context:
            given.update(context.serialize())
        checker = Checker(defaults=self._defaults)
        values = _check(given, checker, "machine", type(self), type(context) if context else None)
        checker.finish()
        self.retry_count = values["retry_count"]
        self.outage_timeout = values["outage_timeout"]
        self.filesystem_grace = values["filesystem_grace"]
        self.commands: dict[str, str | None] = values["commands"]
        self.cache_size = values["cache_size"]
        self.leftovers_size = values["leftovers_size"]
        self.context = context or plugins.load(plugins.CONTEXTS, values["context_type"])(values)
        self.context.remote_profile = values["remote_profile"]
        self.validate()

    # What a plug-in must provide, besides that of `Backend`.

    @required
    def job_variables(self, launch: Launch) -> JobVariables:
        """How the script finds its id and array index."""

    # What a plug-in may provide.

    @classmethod
    def profile_fields(cls) -> list[Argument]:
        """This machine's keys in `remote_profile`."""
        return []

    def validate(self) -> None:
        """Raise ConfigError if the machine cannot work with its context or profile. Opens no connection."""

    def directives(self, launch: Launch) -> list[str]:
        """The script's header, from the `#!` line on."""
        return ["#!/bin/bash"]

    def prologue(self, launch: Launch) -> list[str]:
        """Bash lines that run after the header and the user's `custom_flags`, which a command would cut off."""
        return []

    def script_walltime(self, resources: Resources) -> int | None:
        """After how many seconds the job script stops its tasks by itself, if at all."""
        return None if self.enforces_walltime else resources.walltime_seconds

    def job_walltime(self, resources: Resources) -> int | None:
        """For how many seconds a job can run tasks, if that is known. The user's own flags may set another limit."""
        return self.script_walltime(resources) or resources.walltime_seconds

    def _service_walltime(self, resources: Resources) -> int | None:
        """The limit to ask for. Where the script stops the tasks, the job gets time to store what they leave."""
        seconds = resources.walltime_seconds
        return seconds + _TIME_TO_STORE if seconds and self.script_walltime(resources) else seconds

    def _runner_hooks(self) -> str:
        """Bash functions that replace the scheduler's hooks in script/hooks.sh."""
        return ""

    def _script(self, launch: Launch) -> str:
        context, resources = self.context, launch.resources
        run_folder, tree_folder = context.job_folders(launch.run, launch.tree)
        links_inputs = context.reads_originals and not context.in_place
        first_lines = "\n".join(header.template_lines(resources) or self.directives(launch))
        frame = render.Frame(
            header=header.in_effect([first_lines, *resources.custom_flags], self.prefix),
            prologue=self.prologue(launch),
            run_folder=run_folder,
            tree_folder=tree_folder,
            walltime=self.script_walltime(resources),
            lifetime=self.job_walltime(resources),
            replicated=self.replicated(resources),
            hooks=f"{context.runner_hooks(launch)}\n{self._runner_hooks()}",
            is_one_host=self.is_one_host,
            also_read=(str(launch.run.work_dir),) if links_inputs else (),
            **self.job_variables(launch)._asdict(),
        )
        return render.script(launch, frame)

    # For users.

    def queue(
        self,
        *,
        state: str | None = None,
        name: str | None = None,
        share: str | None = None,
        queue_name: str | None = None,
    ) -> list[QueuedJob]:
        """The user's jobs. `state` is waiting, running, ended or the scheduler's word; `name` may be a pattern."""
        return [
            job
            for job in self.list_jobs(queue_name or "")
            if (not state or state.lower() in (job.presence.value, job.state.lower()))
            and (not name or _is_named(job, name))
            and (not share or job.share == share)
        ]

    def check(
        self,
        resources: Resources | None = None,
        *,
        wait: str | float = "10m",
        on_step: Callable[[CheckStep], object] = lambda step: None,
    ) -> list[CheckStep]:
        """Validate, connect, write, and run one tiny job. Returns the steps, up to the first that failed."""
        return try_out(self, resources or Resources(), wait, on_step)

    def cache_usage(self) -> CacheUsage:
        """What the cache in `remote_root` holds."""
        sizes = [entry.size for entry in self._cache().entries() if entry.size]
        location = f"{self.context.address.rstrip('/')}/{CACHE_FOLDER}"
        return CacheUsage(location, len(sizes), sum(sizes), units.cache_bytes(self.cache_size))

    def clear_cache(self) -> CacheUsage:
        """Empty the cache, and return what it held. Runs that are under way lose nothing."""
        usage, cache = self.cache_usage(), self._cache()
        if entries := cache.entries():
            cache.remove([entry.digest for entry in entries])
        return usage

    def _cache(self) -> Cache:
        if cache := self.context.cache:
            return cache
        if self.context.reads_originals:
            raise ConfigError("there is no cache: tasks read their inputs in the work dir, so nothing is sent")
        raise ConfigError(f"there is no cache: {type(self.context).__name__} cannot keep one")

    # Configuration.

    @property
    def remote_profile(self) -> dict[str, Any]:
        return self.context.remote_profile

    @classmethod
    def load_from_dict(cls, machine_dict: Mapping[str, Any], allow_ref: bool = False) -> Machine:
        return Machine._load(machine_dict, allow_ref)

    @classmethod
    def load_from_json(cls, json_path: File) -> Machine:
        return Machine._load_file(json_path, "json")

    @classmethod
    def load_from_yaml(cls, yaml_path: File) -> Machine:
        return Machine._load_file(yaml_path, "yaml")

    @classmethod
    def deserialize(cls, machine_dict: Mapping[str, Any]) -> Machine:
        return cls.load_from_dict(machine_dict)

    @staticmethod
    def arginfo() -> Argument:
        machines = plugins.installed(plugins.MACHINES)
        of_machines = {field.name: field for each in machines.values() for field in each.profile_fields()}
        for field in of_machines.values():  # dargs cannot make the profile depend on the machine too.
            field.optional = True
        choices = []
        for name, context in plugins.installed(plugins.CONTEXTS).items():
            own = {field.name: field for field in context.profile_fields()}
            fields = [] if context.in_place else list({**of_machines, **own}.values())
            profile = Option("remote_profile", dict, {}, "Connection settings.", fields=fields)
            short = name.removesuffix("Context")
            spellings = sorted({name.lower(), short, short.lower()} - {name})
            choices.append(Argument(name, dict, [profile], alias=spellings, doc=context.__doc__ or ""))
        common = [each for each in schema.machine_fields() if each.name not in ("context_type", "remote_profile")]
        return Argument("machine", dict, common, [Variant("context_type", choices, doc="How to reach it.")])

    def serialize(self, *, redact: bool = False) -> dict[str, Any]:
        result: dict[str, Any] = {
            "batch_type": type(self).__name__,
            **self.context.serialize(),
            "retry_count": self.retry_count,
            "outage_timeout": self.outage_timeout,
            "filesystem_grace": self.filesystem_grace,
            "commands": dict(self.commands),
            "cache_size": self.cache_size,
            "leftovers_size": self.leftovers_size,
        }
        for field in schema.machine_fields():
            if field.name in _ONLY_IF_SET and result[field.name] == field.default:
                del result[field.name]
        if redact:
            fields = [*self.context.profile_fields(), *self.profile_fields()]
            result["remote_profile"] = secrets.redact(self.remote_profile, fields)
        return dict(plain(result))

    def __reduce__(self) -> tuple[Any, ...]:
        return Machine.load_from_dict, (self.serialize(),)

    def __repr__(self) -> str:
        return f"<{self.address}>"

    @classmethod
    def _build(cls, data: object, checker: Checker, path: str) -> Machine | None:
        before = len(checker.problems)
        if legacy.refuse(legacy.MACHINE, "batch_type", data, checker, path):
            return None
        values = _check(data, checker, path)
        if len(checker.problems) > before or not isinstance(data, Mapping):
            return None
        return cls(**{key: value for key, value in values.items() if key in data})


def _is_named(job: QueuedJob, pattern: str) -> bool:
    """A name that the user chose may be followed by the launch's, in brackets."""
    return any(name == pattern or fnmatch.fnmatchcase(name, pattern) for name in (job.name, job.name.split(" (")[0]))


def _check(
    data: object,
    checker: Checker,
    path: str,
    machine: type[Machine] | None = None,
    context: type[Context] | None = None,
) -> dict[str, Any]:
    values = checker.mapping(schema.machine_fields(), data, path)
    if any(values.get(key) is None for key in ("batch_type", "context_type", "remote_profile")):
        return values
    try:
        machine = machine or plugins.load(plugins.MACHINES, values["batch_type"])
        context = context or plugins.load(plugins.CONTEXTS, values["context_type"])
    except UnknownTypeError as error:
        checker.problem("", f"{path}.{error}".lstrip("."))
        checker.finish(UnknownTypeError)
    assert machine is not None and context is not None
    fields = {field.name: field for field in (*machine.profile_fields(), *context.profile_fields())}
    where = f"{path}.remote_profile".lstrip(".")
    profile = checker.mapping(fields.values(), values["remote_profile"], where, foreign=_SSH_KEYS)
    values["remote_profile"] = copy.deepcopy(profile)
    if context.needs_remote_root and values["remote_root"] is None:
        checker.problem(f"{path}.remote_root".lstrip("."), f"is required for {context.__name__}")
    values["local_root"] = os.path.abspath(os.path.expandvars(os.path.expanduser(values["local_root"] or ".")))
    return values
