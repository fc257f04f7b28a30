"""What the engine asks of a machine. `Machine` adds its config, its scripts and what users call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from dargs import Argument

from dispatcher.config import plugins
from dispatcher.config.loadable import Loadable
from dispatcher.contexts.base import Context
from dispatcher.model import Cause, JobRef, Launch, Observation, QueuedJob, TaskSpec
from dispatcher.resources import Resources

__all__ = ["Backend", "from_config", "required"]

if TYPE_CHECKING:
    # `Machine(...)` yields a subclass, so type checkers must not take it for abstract.
    F = TypeVar("F")

    def required(method: F) -> F: ...

else:
    from abc import abstractmethod as required


class Backend(Loadable):
    """It holds no policy: each method makes its calls once, and classes what goes wrong. See docs/plugins.md."""

    prefix: ClassVar[str] = ""  # What a directive begins with.
    terminated_cause: ClassVar[Cause] = Cause.LOST  # What a SIGTERM means if nothing else says.
    forgets_cancelled_elements: ClassVar[bool] = False  # A queued one, at once, and no other job so soon.
    needs_receiving: ClassVar[bool] = False  # An ended job's files must be fetched, by `receive`.
    submit_interval: ClassVar[float] = 0  # Seconds between submits that the service demands.
    is_one_host: ClassVar[bool] = False  # All jobs share the CPUs that `default_max_jobs` counts.
    starts_containers: ClassVar[bool] = False  # Its jobs can run Apptainer, for `resources.container`.
    spreads_tasks: ClassVar[bool] = False  # Its runner hooks can start the script on a job's other nodes.

    context: Context
    retry_count: int
    outage_timeout: str | float
    filesystem_grace: str | float
    cache_size: str | int | None
    leftovers_size: str | int

    @required
    def serialize(self, *, redact: bool = False) -> dict[str, Any]:
        """The config. With `redact`, each secret is replaced by a reference to a variable."""

    @required
    def _script(self, launch: Launch) -> str:
        """The text that its jobs run."""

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
    def list_jobs(self, scope: str = "") -> list[QueuedJob]:
        """The user's jobs, in one queue if `scope` names it."""

    # What a plug-in may provide.

    @classmethod
    def option_fields(cls) -> list[Argument]:
        """This machine's keys in `resources.kwargs`."""
        return []

    def validate_resources(self, resources: Resources) -> None:
        """Raise ConfigError if the machine cannot run jobs like these. Opens no connection."""

    def validate_tasks(self, resources: Resources, specs: Sequence[TaskSpec], common: Sequence[str]) -> None:
        """Raise ConfigError if the machine cannot run these tasks, or move these common files."""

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

    def log_name(self, job: JobRef) -> str | None:
        """Where in the run's folder the job's own output goes. None if a service keeps it."""
        return None


def from_config(config: Mapping[str, Any]) -> Backend:
    """The machine that `serialize` described."""
    machine: Backend = plugins.load(plugins.MACHINES, config["batch_type"]).deserialize(config)
    return machine
