"""A machine: how jobs are started, looked up and cancelled. It holds no policy."""

from __future__ import annotations

import copy
import fnmatch
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from dargs import Argument, Variant

from dispatcher import plugins
from dispatcher.config import legacy, schema, secrets, units
from dispatcher.config.checking import Checker, Option, UnknownTypeError, plain
from dispatcher.config.loadable import File, Loadable
from dispatcher.contexts.base import Context
from dispatcher.contexts.shelf import CACHE_FOLDER, Cache
from dispatcher.errors import ConfigError
from dispatcher.model import CacheUsage, Cause, CheckStep, JobRef, Launch, Observation, QueuedJob, TaskSpec
from dispatcher.model import JobVariables as JobVariables  # Plug-ins import it from here.
from dispatcher.resources import Resources

if TYPE_CHECKING:
    # `Machine(...)` yields a subclass, so type checkers must not take it for abstract.
    F = TypeVar("F")

    def required(method: F) -> F: ...

else:
    from abc import abstractmethod as required

# Profiles are often copied between machines, so these keys may stand under any context.
_SSH_KEYS = ("hostname", "username", "password", "port", "timeout", "key_filename", "passphrase")
_ONLY_IF_SET = ("cache_size", "leftovers_size", "private_folders")  # Few configs have them; dpdispatcher's none.
_TIME_TO_STORE = 600


class Machine(Loadable):
    """Where jobs run. `Machine(batch_type="Slurm", ...)` gives the subclass of that name.

    `submit`, `query` and `cancel` raise `RemoteError` for what is permanent, or one of its
    subclasses; they never retry, wait or keep count. See docs/plugins.md.
    """

    enforces_walltime: ClassVar[bool] = True  # If not, the job script does.
    terminated_cause: ClassVar[Cause] = Cause.LOST  # What a SIGTERM means if nothing else says.
    forgets_cancelled_elements: ClassVar[bool] = False  # A queued one, at once, and no other job so soon.
    needs_receiving: ClassVar[bool] = False  # An ended job's files must be fetched, by `receive`.
    submit_interval: ClassVar[float] = 0  # Seconds between submits that the service demands.
    is_one_host: ClassVar[bool] = False  # All jobs share the CPUs that `default_max_jobs` counts.
    starts_containers: ClassVar[bool] = False  # Its jobs can run Apptainer, for `resources.container`.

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
            "private_folders": private_folders,
        }
        if context:
            given.update(context.serialize())
        checker = Checker(defaults=self._defaults)
        values = _check(given, checker, "machine", type(self), type(context) if context else None)
        checker.finish()
        self.retry_count: int = values["retry_count"]
        self.outage_timeout: str | float = values["outage_timeout"]
        self.filesystem_grace: str | float = values["filesystem_grace"]
        self.commands: dict[str, str | None] = values["commands"]
        self.cache_size: str | int | None = values["cache_size"]
        self.leftovers_size: str | int = values["leftovers_size"]
        self.context: Context = context or plugins.load(plugins.CONTEXTS, values["context_type"])(values)
        self.context.remote_profile = values["remote_profile"]
        self.validate()

    # What a plug-in must provide.

    @required
    def submit(self, launch: Launch) -> list[str]:
        """Hand the launch over once, and return the id of each of its jobs."""

    @required
    def query(self, jobs: Sequence[JobRef]) -> dict[str, Observation]:
        """What the scheduler knows of these jobs, by name. Leave out only what it surely lacks."""

    @required
    def cancel(self, jobs: Sequence[JobRef]) -> None:
        """Stop these jobs, which all have ids, in whatever state they are. An ended job is no error."""

    @required
    def job_variables(self, launch: Launch) -> JobVariables:
        """How the script finds its id and array index."""

    @required
    def list_jobs(self, scope: str = "") -> list[QueuedJob]:
        """The user's jobs, in one queue if `scope` names it."""

    # What a plug-in may provide.

    @classmethod
    def profile_fields(cls) -> list[Argument]:
        """This machine's keys in `remote_profile`."""
        return []

    @classmethod
    def option_fields(cls) -> list[Argument]:
        """This machine's keys in `resources.kwargs`."""
        return []

    def validate(self) -> None:
        """Raise ConfigError if the machine cannot work with its context or profile. Opens no connection."""

    def validate_resources(self, resources: Resources) -> None:
        """Raise ConfigError if the machine cannot run jobs like these. Opens no connection."""

    def validate_tasks(self, resources: Resources, specs: Sequence[TaskSpec], common: Sequence[str]) -> None:
        """Raise ConfigError if the machine cannot run these tasks, or move these common files."""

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

    def array_limit(self, resources: Resources) -> int:
        """The most jobs in one launch."""
        return 1

    def job_size(self, resources: Resources) -> int:
        """The most tasks in one job; 0 for no limit."""
        return resources.group_size

    def default_max_jobs(self) -> int:
        return 0

    def scope(self, resources: Resources) -> str:
        """Whatever a look-up needs besides the name, such as the queue. It is recorded with the job."""
        return ""

    def cluster(self) -> str:
        """The name of the cluster that gives out the ids, where one config may reach several. "" if unknown."""
        return ""

    def site_notes(self, resources: Resources) -> list[str]:
        """For `check`: what is unusual here, each with its remedy. Raises for what would stop a run."""
        return []

    def replicated(self, resources: Resources) -> bool:
        """Whether several copies of the script make up one job, so that only the job's status can tell success."""
        return False

    def read_log(self, job: JobRef, cursor: str = "") -> tuple[bytes, str]:
        """Some of the job's own output from `cursor` on, and the next cursor: the same one at the end."""
        return b"", cursor

    def log_tails(self, jobs: Sequence[JobRef], size: int) -> dict[str, bytes]:
        """The last bytes of each ended job's own output, by name."""
        tails = {}
        for job in jobs:
            tail, cursor = b"", ""
            while (page := self.read_log(job, cursor))[1] != cursor:
                tail, cursor = (tail + page[0])[-size:], page[1]
            tails[job.name] = tail
        return tails

    def receive(self, job: JobRef, count: Callable[[int], None]) -> bool:
        """Put an ended job's files into the run's folder; False if the service has none to give, or none yet.

        It runs in a thread beside the other methods, and may be repeated. Call `count` with the size of each
        block that arrives; that raises if the driver is leaving.
        """
        return True

    def discard(self, jobs: Sequence[JobRef]) -> None:
        """Remove what an interrupted submit may have left. These jobs were never seen, and can no longer run."""

    def explain(self, output: str) -> Cause | None:
        """Why a job that the scheduler has forgotten ended, going by the end of its output."""
        return None

    @property
    def address(self) -> str:
        """Equal for two configs that reach the same jobs. Holds no credentials."""
        return f"{type(self).__name__} {self.context.address}"

    def close(self) -> None:
        """Drop connections. They open again when needed."""
        self.context.close()

    def _service_walltime(self, resources: Resources) -> int | None:
        """The limit to ask for. Where the script stops the tasks, the job gets time to store what they leave."""
        seconds = resources.walltime_seconds
        return seconds + _TIME_TO_STORE if seconds and self.script_walltime(resources) else seconds

    def _runner_hooks(self) -> str:
        """Bash functions that replace the scheduler's hooks in runner.sh."""
        return ""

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
        from dispatcher.engine.commands import check

        return check.check(self, resources or Resources(), wait, on_step)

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
        """The config. With `redact`, each secret is replaced by a reference to a variable."""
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
