"""What container jobs and service jobs have in common: queues, names, states and logs."""

from __future__ import annotations

import contextlib
import functools
import re
import time
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from dargs import Argument

from dispatcher.config.checking import Option, at_least
from dispatcher.contexts import aws
from dispatcher.contexts.s3 import S3Context
from dispatcher.errors import ConfigError, TryLaterError, UnknownOutcomeError
from dispatcher.machines.aws import cloudwatch, definition
from dispatcher.machines.base import Machine
from dispatcher.model import Cause, JobRef, Launch, Observation, Presence, QueuedJob

if TYPE_CHECKING:
    from dispatcher.resources import Resources

Job = Mapping[str, Any]  # As the service lists or describes it.

STOP_REASON = "Cancelled by dispatcher"
LEAST_TIMEOUT = 60
NO_JOB = "00000000-0000-0000-0000-000000000000"
# Batch may call a job misconfigured while its instance boots. Its own rules wait at least 10 minutes.
DOUBT = 15 * 60
_TIME_FOR_LOGS = 10  # Seconds. An account may read only some ten logs in each.
_PRESENCE = {
    **dict.fromkeys(("SUBMITTED", "PENDING", "RUNNABLE", "SCHEDULED", "STARTING"), Presence.WAITING),
    **dict.fromkeys(("SUCCEEDED", "FAILED"), Presence.ENDED),
}
_CAUSES = {
    r"^(?!.*AlgorithmError).*MISCONFIGURATION:": Cause.UNSCHEDULABLE,
    r"^(?!.*AlgorithmError).*ResourceLimitExceeded.*(utilization of 0 |not available in this)": Cause.UNSCHEDULABLE,
    r"^(?!.*AlgorithmError).*ResourceLimitExceeded": Cause.NO_ROOM,
    r"^Host EC2|Spot Task was interrupted|^(?!.*AlgorithmError).*(?i:preempt)": Cause.PREEMPTED,
    r"duration exceeded timeout|MaxRuntimeExceeded": Cause.TIME_LIMIT,
    r"OutOfMemoryError: [Cc]ontainer killed|OOMKilled|instance type with more memory": Cause.OUT_OF_MEMORY,
    r"CannotPullContainerError.*(?i:too ?many ?requests|pull rate limit)": Cause.NO_ROOM,
    r"Cannot\w+ContainerError|ResourceInitializationError|Container Overrides length": Cause.SETUP,
}


def _tags(tags: Mapping[Any, Any]) -> None:
    if len(tags) > 50:
        raise ValueError(f"a job can have 50 tags, not {len(tags)}")
    for key, value in tags.items():
        if isinstance(value, (dict, list)) or not 0 < len(str(key)) <= 128 or len(str(value)) > 256:
            raise ValueError(f"{key!r}: a tag is a key of 1 to 128 characters and a text of up to 256")


class BatchQueue(Machine):
    """A machine whose jobs wait in an AWS Batch queue."""

    list_operation: ClassVar[str]

    @functools.cached_property
    def connection(self) -> aws.Connection:
        """The bucket's own, so that credentials which have worked for either are waited for by both."""
        return self.context.connection if isinstance(self.context, S3Context) else aws.Connection(self.remote_profile)

    @classmethod
    def profile_fields(cls) -> list[Argument]:
        return aws.profile_fields()

    @classmethod
    def option_fields(cls) -> list[Argument]:
        return [
            Option("priority", int, None, "Priority within the job's share, 0 to 9999.", check=at_least(0, 9999)),
            Option("share_identifier", str, None, "The job's share; for fair-share queues, and only for them."),
            Option("tags", dict, {}, "Tags of each job.", check=_tags),
        ]

    def validate_resources(self, resources: Resources) -> None:
        if not resources.queue_name:
            raise ConfigError(f"resources.queue_name: {type(self).__name__} needs the name or ARN of a job queue")
        if (resources.walltime_seconds or LEAST_TIMEOUT) < LEAST_TIMEOUT:
            raise ConfigError(f"resources.walltime: AWS Batch needs {LEAST_TIMEOUT} s or more; or use task_timeout")

    def scope(self, resources: Resources) -> str:
        return resources.queue_name

    def cluster(self) -> str:
        """The region, which may come from the environment, and knows nothing of another one's jobs."""
        return self._region

    @functools.cached_property
    def _region(self) -> str:
        return self.connection.locate("batch")[1]

    def script_walltime(self, resources: Resources) -> int | None:
        # At its own time-out the service leaves a job 30 s, which may not be enough to store a checkpoint.
        return resources.walltime_seconds if self.context.fetches_inputs else None

    def close(self) -> None:
        self.connection.close()
        super().close()

    def _submit(self, operation: str, launch: Launch, **request: Any) -> str:
        """Send the request, less its empty fields, with those that every job has."""
        options = launch.resources.kwargs
        label = re.sub(r"[^A-Za-z0-9_-]+", "-", launch.label or "").strip("-")
        request.update(
            # The launch's name comes first, as a look-up matches by prefix only.
            jobName=f"{launch.name}_{label}"[:128] if label else launch.name,
            jobQueue=launch.resources.queue_name,
            shareIdentifier=options["share_identifier"] or None,
            tags={str(key): str(value) for key, value in options["tags"].items()} or None,
        )
        reply = self.connection.submit(operation, **{k: v for k, v in request.items() if v is not None})
        if not reply.get("jobId"):
            raise UnknownOutcomeError(f"AWS Batch ({operation}): the reply holds no job id")
        return str(reply["jobId"])

    @functools.cached_property
    def _misconfigured_since(self) -> dict[str, float]:
        return {}

    def _doubting(self, seen: dict[str, Observation]) -> dict[str, Observation]:
        """A waiting job that is said to be misconfigured may yet start, until that has been said for long."""
        since, now = self._misconfigured_since, time.monotonic()
        for name, each in seen.items():
            if each.presence is Presence.WAITING and each.cause:
                seen[name] = each._replace(may_return=now - since.setdefault(name, now) < DOUBT)
            else:
                since.pop(name, None)
        return seen

    def _about_stopping(self, operation: str) -> list[str]:
        stop = functools.partial(self.connection.call, "batch", operation, jobId=NO_JOB, reason=STOP_REASON)
        return unless_allowed("jobs cannot be cancelled", stop)

    def _about_logs(self, group: str) -> list[str]:
        read = functools.partial(cloudwatch.tail, self.connection, cloudwatch.Cursor(group, NO_JOB))
        return unless_allowed("a job's own output cannot be shown", read)

    def _list(self, queue: str, **selection: Any) -> Iterator[Job]:
        return self.connection.batch_pages(self.list_operation, "jobSummaryList", jobQueue=queue, **selection)

    def _by_launch(self, queue: str, prefix: str) -> dict[str, Job]:
        """The jobs in any state whose names begin like this. Of namesakes, one that is alive."""
        try:
            jobs = list(self._list(queue, filters=[{"name": "JOB_NAME", "values": [prefix + "*"]}]))
        except aws.RefusedError as error:
            # A job on a misspelt or deleted queue must not block the record for ever.
            if error.code == "ClientException" and re.search("does not exist|not found", str(error), re.I):
                return {}
            raise
        whole = [job for job in jobs if ":" not in job["jobId"]]
        return {job["jobName"].partition("_")[0]: job for job in sorted(whole, key=is_alive)}

    def _queues(self, scope: str) -> list[str]:
        if scope:
            return [scope]
        queues = self.connection.batch_pages("describe_job_queues", "jobQueues")
        return [each["jobQueueName"] for each in queues if self._serves(each.get("jobQueueType", ""))]

    def read_log(self, job: JobRef, cursor: str = "") -> tuple[bytes, str]:
        at = cloudwatch.Cursor.load(cursor) if cursor else self._streams([job]).get(job.name)
        if at is None:
            return b"", cursor
        text, after = cloudwatch.read(self.connection, at)
        # A job that the service has put back goes on in a new stream.
        if after == at and (latest := self._streams([job]).get(job.name)) and latest.stream != at.stream:
            after = latest
        return text, after.dump()

    def log_tails(self, jobs: Sequence[JobRef], size: int) -> dict[str, bytes]:
        tails, deadline = {}, time.monotonic() + _TIME_FOR_LOGS
        for name, at in self._streams(jobs).items():
            if time.monotonic() < deadline:
                with contextlib.suppress(TryLaterError):
                    tails[name] = cloudwatch.tail(self.connection, at)[-size:]
        return tails

    def explain(self, output: str) -> Cause | None:
        bootstrap = r"^dispatcher: (this image lacks|cannot fetch the job script|.* is the disk mounted)"
        return Cause.SETUP if re.search(bootstrap, output, re.M) else None

    @abstractmethod
    def _serves(self, queue_type: str) -> bool:
        """Whether queues of this type take this machine's jobs."""

    @abstractmethod
    def _streams(self, jobs: Sequence[JobRef]) -> dict[str, cloudwatch.Cursor]:
        """The start of the log of each job that has one, by name."""


def unless_allowed(consequence: str, request: Callable[[], object]) -> list[str]:
    """A note for `check` if the permission is missing. A request about no job has passed that test if it is refused."""
    try:
        request()
    except aws.RefusedError as error:
        if error.is_denial:
            return [f"{consequence}: {error}"]
    return []


def presence_of(job: Job) -> Presence:
    return _PRESENCE.get(job.get("status", ""), Presence.RUNNING)


def is_alive(job: Job) -> bool:
    return presence_of(job) is not Presence.ENDED


def is_stopped(job: Job) -> bool:
    return bool(job.get("isTerminated") or job.get("isCancelled"))


def reason_of(job: Job) -> str:
    return ": ".join(filter(None, [job.get("statusReason"), _how_it_ended(job).get("reason")]))


def _how_it_ended(job: Job) -> Mapping[str, Any]:
    """On EKS, only the attempt may have the container's exit code and reason."""
    attempts = job.get("eksAttempts") or [{}]
    return {**(attempts[-1].get("containers") or [{}])[0], **definition.main_container(job)}


def observe(job_id: str, job: Job) -> Observation:
    presence, state, reason = presence_of(job), job.get("status", ""), reason_of(job)
    named = next((cause for pattern, cause in _CAUSES.items() if re.search(pattern, reason)), None)
    if presence is Presence.WAITING:
        return Observation(job_id, presence, reason or state, named if named is Cause.UNSCHEDULABLE else None)
    if presence is Presence.RUNNING:
        return Observation(job_id, presence, "" if state == "RUNNING" else state)
    cause = None if state == "SUCCEEDED" else named or (Cause.CANCELLED if is_stopped(job) else Cause.EXIT)
    return Observation(job_id, presence, reason, cause, _how_it_ended(job).get("exitCode"))


def rows(queue: str, jobs: Iterable[Job]) -> list[QueuedJob]:
    """Each job once: one that moves on between two listings is in both."""
    return [
        QueuedJob(
            job["jobId"],
            job["jobName"],
            presence_of(job),
            job.get("status", ""),
            queue,
            job.get("shareIdentifier") or job.get("quotaShareName") or "",
            reason_of(job),
        )
        for job in {each["jobId"]: each for each in jobs}.values()
    ]
