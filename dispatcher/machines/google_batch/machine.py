"""A launch is one Batch job, and each job of the launch is one of its tasks."""

from __future__ import annotations

import contextlib
import functools
import uuid
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from dargs import Argument

from dispatcher.config.checking import Option, Required
from dispatcher.contexts.gcs import sdk
from dispatcher.contexts.gcs.context import GCSContext
from dispatcher.contexts.store import StoreContext
from dispatcher.errors import ConfigError, TryLaterError, UnknownOutcomeError
from dispatcher.machines.base import JobVariables, Machine
from dispatcher.machines.google_batch import definition, states
from dispatcher.machines.google_batch.logs import TaskLogs
from dispatcher.model import JobRef, Launch, Observation, Presence, QueuedJob

if TYPE_CHECKING:
    from dispatcher.resources import Resources

MOST_TASKS = 5000  # Batch takes 100,000 in a job, but runs only this many of them at once.
_BATCH, _LOGGING = "Google Batch", "Cloud Logging"
_PAGE = 500
_NO_JOB = "dispatcher-check-no-such-job"
_PARALLEL_REQUESTS = 8
_ONCE = {"retry": None, "timeout": sdk.TIMEOUT}


class GoogleBatch(Machine):
    """Google Cloud Batch, with files in Cloud Storage."""

    enforces_walltime = False  # The script does, while there is still time to store checkpoints.

    @classmethod
    def profile_fields(cls) -> list[Argument]:
        region = definition.like(r"[a-z]+(-[a-z]+)+\d+", "us-central1 (a region, not a zone)")
        return [
            Required("project", str, "The id of the Google Cloud project that runs the jobs.", check=sdk.check_project),
            Required("location", str, "The region that runs the jobs, such as us-central1.", check=region),
            Option(
                "batch_endpoint",
                str,
                None,
                "URL of a stand-in for Batch and Cloud Logging. No credentials are sent to it.",
                check=sdk.check_endpoint,
            ),
        ]

    @classmethod
    def option_fields(cls) -> list[Argument]:
        return definition.options()

    def validate(self) -> None:
        if not isinstance(self.context, StoreContext) or not self.context.live:
            raise ConfigError(
                f"GoogleBatch cannot use {type(self.context).__name__}: its VMs get their files from a bucket. "
                "Set context_type to GCSContext and remote_root to gs://bucket/prefix"
            )

    def validate_resources(self, resources: Resources) -> None:
        definition.check(resources)

    @property
    def address(self) -> str:
        return f"GoogleBatch {self.remote_profile['project']}/{self.remote_profile['location']} {self.context.address}"

    def array_limit(self, resources: Resources) -> int:
        return MOST_TASKS

    def job_variables(self, launch: Launch) -> JobVariables:
        return JobVariables(f'"{launch.name}:$BATCH_TASK_INDEX"', "$BATCH_TASK_INDEX")

    def submit(self, launch: Launch) -> list[str]:
        place = self.remote_profile["project"], self.remote_profile["location"]
        seconds = self._service_walltime(launch.resources)
        request = {
            "parent": self._parent,
            "job_id": launch.name,
            "request_id": str(uuid.uuid5(uuid.NAMESPACE_URL, self._path(launch.name))),
            "job": definition.job(launch, self.context.bootstrap(launch), seconds, *place),
        }
        with self._login.requests(f"submit to Google Batch in {self._parent}"):
            try:
                self._client.create_job(request, **_ONCE)
            except sdk.api_errors().Conflict as error:
                # The name is this launch's alone, so the job is probably there. The look-up will tell.
                raise UnknownOutcomeError(f"Google Batch reports a conflict over {launch.name}") from error
        return [f"{launch.name}:{index}" for index in range(launch.size)]

    def query(self, jobs: Sequence[JobRef]) -> dict[str, Observation]:
        _ = self._login  # Made once, before the threads ask for it.
        pool = ThreadPoolExecutor(_PARALLEL_REQUESTS)
        try:
            return dict(pair for pairs in pool.map(self._observe, _by_launch(jobs)) for pair in pairs)
        finally:
            pool.shutdown(cancel_futures=True)

    def _observe(self, refs: list[JobRef]) -> list[tuple[str, Observation]]:
        with self._login.requests(f"look up jobs in {self._parent}"):
            job = self._job(refs[0].launch)
            if job is None:
                return [(ref.name, states.deleted(ref.id)) for ref in refs if ref.id]
            tasks = {} if states.of(job) in ("QUEUED", "SUCCEEDED") else self._tasks(job)
        return [(ref.name, states.observe(f"{ref.launch}:{ref.element}", job, tasks, ref.element)) for ref in refs]

    def cancel(self, jobs: Sequence[JobRef]) -> None:
        api = sdk.api_errors()
        for refs in _by_launch(jobs):
            name = refs[0].launch
            with self._login.requests(f"cancel {self._path(name)}"):
                job = self._job(name)
                if _is_over(job) or not self._nothing_else_is_wanted(job, refs):
                    continue
                try:
                    self._client.cancel_job(name=self._path(name), **_ONCE)
                except (api.BadRequest, api.Conflict, api.NotFound):
                    if not _is_over(self._job(name)):
                        raise

    def _nothing_else_is_wanted(self, job: Any, refs: list[JobRef]) -> bool:
        """Batch cancels only whole jobs. Until that harms no other task, these are stopped by their claims alone."""
        first = refs[0]
        others = set(range(first.size)) - {ref.element for ref in refs}
        if others:
            others -= {index for index, task in self._tasks(job).items() if states.of(task) in states.TASK_ENDED}
        if not others:
            return True
        # Noted in the bucket, as the last of them may be cancelled by another driver.
        note = f"jobs/{first.launch}.cancelled"
        noted = {int(word) for word in self.context.read(first.run, {note: 0}).get(note, b"").split()}
        if others <= noted:
            return True
        if new := {ref.element for ref in refs} - noted:
            self.context.write(first.run, {note: " ".join(map(str, sorted(noted | new))).encode()})
        return False

    def list_jobs(self, scope: str = "") -> list[QueuedJob]:
        alive = " OR ".join(f'status.state="{state}"' for state in states.ALIVE)
        with self._login.requests(f"list the jobs in {self._parent}"):
            jobs = list(self._client.list_jobs({"parent": self._parent, "filter": alive, "page_size": _PAGE}, **_ONCE))
        listed = []
        for job in jobs:
            name, state = job.name.rpartition("/")[2], states.of(job)
            presence = Presence.WAITING if state in states.WAITING else Presence.RUNNING
            listed.append(
                QueuedJob(name, name, presence, state, self.remote_profile["location"], "", states.trouble(job))
            )
        return listed

    def read_log(self, job: JobRef, cursor: str = "") -> tuple[bytes, str]:
        with self._login.requests(f"read the log of {job.launch}"):
            found = self._job(job.launch)
            return self._logs.read(found, job, cursor) if _is_logged(found) else (b"", cursor)

    def log_tails(self, jobs: Sequence[JobRef], size: int) -> dict[str, bytes]:
        tails = {}
        # When the few reads that a project may make in a minute are spent, those that were made still help.
        with contextlib.suppress(TryLaterError), self._login.requests("read the jobs' logs"):
            for refs in _by_launch(jobs):
                job = self._job(refs[0].launch)
                for ref in refs if _is_logged(job) else ():
                    tails[ref.name] = self._logs.tail(job, ref)[-size:]
        return tails

    def site_notes(self, resources: Resources) -> list[str]:
        """Google asks for the permission before it looks for the job, and its refusal names it."""
        nobody, api = self._path(_NO_JOB), sdk.api_errors()
        with self._login.requests(f"look up jobs in {self._parent}"), contextlib.suppress(api.NotFound):
            self._job(_NO_JOB)
            self._client.list_tasks({"parent": f"{nobody}/taskGroups/group0"}, **_ONCE)
        cancel = functools.partial(self._client.cancel_job, name=nobody, **_ONCE)
        trials: dict[str, Callable[[], object]] = {"jobs cannot be cancelled": cancel}
        if resources.kwargs["cloud_logging"]:
            trials["a job's own output cannot be shown without roles/logging.viewer"] = self._logs.try_reading
        notes = []
        for consequence, trial in trials.items():
            with self._login.requests("try the permissions"), contextlib.suppress(api.NotFound):
                try:
                    trial()
                except api.Forbidden as error:
                    notes.append(f"{consequence}: {sdk.words_of(error)}")
        return notes

    def close(self) -> None:
        if client := self._login.release(_BATCH):
            client.transport.close()
        if logs := self._login.release(_LOGGING):
            logs.close()
        super().close()

    @property
    def _parent(self) -> str:
        return f"projects/{self.remote_profile['project']}/locations/{self.remote_profile['location']}"

    def _path(self, name: str) -> str:
        return f"{self._parent}/jobs/{name}"

    @property
    def _endpoint(self) -> str | None:
        return (self.remote_profile["batch_endpoint"] or "").rstrip("/") or None

    @functools.cached_property
    def _login(self) -> sdk.Login:
        """The bucket's own, so that credentials which have worked for either are waited for by both."""
        return self.context.login if isinstance(self.context, GCSContext) else sdk.Login()

    @property
    def _client(self) -> Any:
        return self._login.client(_BATCH, self._open_batch)

    def _open_batch(self) -> Any:
        return sdk.module("google.cloud.batch_v1").BatchServiceClient(
            transport="rest",
            credentials=sdk.credentials(self._endpoint),
            client_options={"api_endpoint": self._endpoint},
        )

    @property
    def _logs(self) -> TaskLogs:
        project, endpoint = self.remote_profile["project"], self._endpoint
        logs: TaskLogs = self._login.client(_LOGGING, lambda: TaskLogs(project, endpoint, sdk.credentials(endpoint)))
        return logs

    def _job(self, name: str) -> Any:
        try:
            return self._client.get_job(name=self._path(name), **_ONCE)
        except sdk.api_errors().NotFound:
            return None

    def _tasks(self, job: Any) -> dict[int, Any]:
        try:
            tasks = self._client.list_tasks({"parent": job.task_groups[0].name, "page_size": _PAGE}, **_ONCE)
            return {int(task.name.rpartition("/")[2]): task for task in tasks}
        except sdk.api_errors().NotFound:
            return {}


def _by_launch(jobs: Sequence[JobRef]) -> list[list[JobRef]]:
    launches = defaultdict(list)
    for job in jobs:
        launches[job.launch].append(job)
    return list(launches.values())


def _is_over(job: Any) -> bool:
    return job is None or states.of(job) in (*states.ENDED, *states.STOPPING)


def _is_logged(job: Any) -> bool:
    return job is not None and bool(job.logs_policy.destination)
