"""Jobs on the Bohrium platform, by login (`Bohrium`) or by access key (`OpenAPI`)."""

from __future__ import annotations

import contextlib
import itertools
import re
import shlex
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

from dispatcher.contexts.bohrium import bundle, description
from dispatcher.contexts.bohrium.api import Job
from dispatcher.contexts.bohrium.context import UNKNOWN_ID, BohriumContext, OpenAPIContext, PlatformContext
from dispatcher.contexts.bohrium.notes import Shipment
from dispatcher.contexts.bohrium.wire import AbsentError, CredentialsError, RefusedError, VagueError
from dispatcher.errors import ConfigError, RemoteError, TryLaterError, UnknownOutcomeError
from dispatcher.helpers import log
from dispatcher.machines import bohrium_states as states
from dispatcher.machines.base import JobVariables, Machine
from dispatcher.model import Cause, JobRef, Launch, Observation, Presence, QueuedJob, Run
from dispatcher.resources import Resources
from dispatcher.script import layout

_OWN_END = re.compile(rf"^\S+ exit ({'|'.join(how.value for how in layout.ScriptEnd if how.is_final)}) ".encode(), re.M)
_AGAIN = "Run it again to try once more. "
MOST_LISTED = 2000  # Of an account's jobs, which may go back years.


class CannotTellError(RemoteError):
    """Whether a job was started cannot be told."""


class Platform(Machine):
    """What the two flavours share."""

    enforces_walltime = False  # The script does, so that the tags of finished tasks still come back.
    needs_receiving = True
    context_class: ClassVar[type[PlatformContext]]
    context: PlatformContext

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._terminated: set[str] = set()
        self._printed: dict[str, str] = {}  # Cursors of `output_log`, by job id.

    @property
    def input_data(self) -> dict[str, Any]:
        """The job description. A change applies to every job that is submitted after it."""
        described: dict[str, Any] = self.remote_profile["input_data"]
        return described

    @input_data.setter
    def input_data(self, described: dict[str, Any]) -> None:
        self.remote_profile["input_data"] = described

    def exit_code(self, job_id: str | int) -> int | None:
        """The exit status of a job's script: 1 if any of its tasks failed. None until it has ended."""
        job = self.context.api.detail(str(job_id).partition(":")[0])
        return job.code if job.status in states.ENDINGS else None

    def validate(self) -> None:
        if not isinstance(self.context, self.context_class):
            wanted, given = self.context_class.__name__, type(self.context).__name__
            raise ConfigError(f"{type(self).__name__} needs context_type {wanted}, not {given}")

    def site_notes(self, resources: Resources) -> list[str]:
        given = self._given()
        for key, name in (("imageName", "image_address"), ("scassType", "machine_type")):
            if not given.get(key):
                raise ConfigError(f"the platform starts no job without it: give {name} in remote_profile.input_data")
        return [*self._about_the_node(str(given["scassType"])), *_about_time(given.get("maxRunTime"), resources)]

    def _about_the_node(self, machine_type: str) -> list[str]:
        try:
            has_none, words = self.context.api.shortage(machine_type)
        except RemoteError:  # A run never asks this.
            return []
        if has_none and words:
            raise RemoteError(f"the platform has no node of the type {machine_type}: {words}")
        return [f"jobs may wait for a node of the type {machine_type}: {words}"] if words else []

    def job_variables(self, launch: Launch) -> JobVariables:
        return JobVariables(UNKNOWN_ID)

    def submit(self, launch: Launch) -> list[str]:
        context, notes = self.context, self.context.notes(launch.run)
        shipment, sent = notes.shipment(launch.name), notes.sent(launch.name)
        if shipment is None:
            raise TryLaterError(f"the note of the upload for {launch.name} is gone from {notes.folder}")
        body = {**self._described(launch), **self._inputs(shipment, launch)}
        notes.write(sent, "")
        try:
            job_id, group = context.api.add(body)
        except (RemoteError, ConfigError) as error:
            if not isinstance(error, UnknownOutcomeError):
                sent.unlink(missing_ok=True)
            raise
        notes.write(sent, job_id)
        notes.note_group(context.project, group)
        return [job_id]

    def _given(self) -> dict[str, Any]:
        return description.settings(self.context.description)

    def _described(self, launch: Launch) -> dict[str, Any]:
        body = description.for_launch(self._given(), launch)
        return {**body, "projectId": self.context.project, "cmd": self.context.bootstrap(launch)}

    @abstractmethod
    def _inputs(self, shipment: Shipment, launch: Launch) -> dict[str, Any]:
        """This flavour's own part of job/add."""

    def query(self, jobs: Sequence[JobRef]) -> dict[str, Observation]:
        seen, unended = {}, []
        for job in jobs:
            try:
                job_id = job.id or self._identify(job)
            except CannotTellError as error:
                seen[job.name] = Observation("", Presence.UNCONFIRMED, self._how_to_tell(job, error))
                continue
            if not job_id:
                continue
            if ending := self.context.notes(job.run).ending(job.name, job_id):
                seen[job.name] = ending
            else:
                unended.append(job._replace(id=job_id))
        listed = self._listed(unended)
        for job in unended:
            try:
                with self._naming_the_way_out(job):
                    seen[job.name] = self._observe(job, listed.get(str(job.id)))
            except AbsentError:
                if self.context.notes(job.run).sent(job.name).exists():  # The platform forgets no job by itself.
                    seen[job.name] = states.deleted(str(job.id))
        return seen

    def receive(self, job: JobRef, count: Callable[[int], None]) -> bool:
        notes = self.context.notes(job.run)
        if notes.ended(job.name).exists():
            return True
        with contextlib.suppress(AbsentError), self._naming_the_way_out(job):
            found = self.context.api.detail(str(job.id))
            has_results = self.context.receive(job, found, count)
            self._note_if_stopped(job, found)
            if has_results:
                notes.note_ending(job.name, states.observation(found))
                return True
        return False

    def _note_if_stopped(self, job: JobRef, found: Job) -> None:
        """Terminating leaves a job Finished, as a success does. Only its events tell the two apart."""
        if found.status == states.FINISHED:
            notes, name = self.context.notes(job.run), layout.events(job.name)
            said = self.context.read(job.run, {name: 0}).get(name, b"")
            if _OWN_END.search(said):
                notes.stopped(job.name).unlink(missing_ok=True)  # Its archive was only late.
            else:
                notes.write(notes.stopped(job.name), f"{states.TERMINATED}. {found.error}")

    def explain(self, output: str) -> Cause | None:
        return states.cause_of_stop(output)

    def _listed(self, jobs: Sequence[JobRef]) -> dict[str, Job]:
        """Whatever can be learnt of these jobs in bulk, by id."""
        return {}

    def _observe(self, job: JobRef, listed: Job | None) -> Observation:
        # A listing leaves out how a job ended.
        found = listed if listed and listed.status not in states.ENDINGS else self.context.api.detail(str(job.id))
        if (
            found.status == states.FAILED
            and not (found.error or found.result_url)
            and self._has_left_the_list(job, found)
        ):
            return states.deleted(found.id)
        seen = states.observation(found)
        if seen.presence is not Presence.WAITING:
            self._print_log(found.id)
        return seen

    def _has_left_the_list(self, job: JobRef, found: Job) -> bool:
        """Deleting a job makes it Failed, and takes away its results and its row."""
        try:
            return self._search(job.name, found.group) is None
        except (TryLaterError, CredentialsError):
            raise
        except RemoteError:
            return False

    @contextlib.contextmanager
    def _naming_the_way_out(self, job: JobRef) -> Iterator[None]:
        """One job that can never be read must not block the run for good. It exists, so a vague refusal will pass."""
        try:
            yield
        except (AbsentError, TryLaterError, CredentialsError):
            raise
        except RemoteError as error:
            subject = "the result archive of job" if isinstance(error, bundle.BadArchiveError) else "job"
            ended = self.context.notes(job.run).ended(job.name)
            kind, again = (TryLaterError, "") if isinstance(error, VagueError) else (RemoteError, _AGAIN)
            raise kind(
                f"cannot read {subject} {job.id}: {error}\n{again}To give the job up "
                f"and run its tasks again, make sure that it has ended, then: touch {_quoted(ended)}"
            ) from None

    def _identify(self, job: JobRef) -> str | None:
        """The id of a job whose submit was not recorded; None if there is no such job."""
        notes = self.context.notes(job.run)
        sent = notes.sent(job.name)
        noted = notes.read(sent)
        if noted is None:
            return None
        if noted and not noted.isdecimal():
            raise CannotTellError(f"{sent.name} holds something other than a job id")
        if noted and notes.ended(job.name).exists():
            return noted
        try:
            found = self._confirm(job, noted) if noted else self._find(job, notes.shipment(job.name) or Shipment(""))
        except (TryLaterError, CredentialsError):
            raise
        except RemoteError as error:
            raise CannotTellError(str(error)) from None
        if found is None:
            return None
        notes.write(sent, found.id)
        notes.note_group(self.context.project, found.group)
        return found.id

    def _confirm(self, job: JobRef, job_id: str) -> Job:
        """The user may have written this id, and each job has a second one that can be another job's first."""
        found = self.context.api.detail(job_id)
        if (found.name or found.command) and not _is_the_same(found, job):
            raise CannotTellError(f"job {job_id} is another one, {found.name}")
        return found

    def _how_to_tell(self, job: JobRef, error: CannotTellError) -> str:
        sent = _quoted(self.context.notes(job.run).sent(job.name))
        return (
            f"cannot tell whether Bohrium started job {job.name}: the reply was lost, and {error}.\n"
            f"Look in the Bohrium console for a job whose name ends in {job.name}. Then do one of these, "
            "and run it again:\n"
            f"  if it is there:  echo JOB_ID >{sent}\n"
            f"  if it is not:    rm {sent}\n"
            "If the job shows two ids, JOB_ID is its `id`, and not its Bohr ID."
        )

    @abstractmethod
    def _find(self, job: JobRef, shipment: Shipment) -> Job | None:
        """The job that a job/add without a reply started. Raises RemoteError if that cannot be told."""

    def _search(self, name: str, group: int | None) -> Job | None:
        nameless = False
        for count, each in enumerate(self.context.api.jobs(group)):
            if each.name.endswith(name):
                return each
            if count >= MOST_LISTED and not group:
                raise CannotTellError(f"it is not among the account's first {MOST_LISTED:,} jobs")
            nameless = nameless or not each.name
        if nameless:
            raise CannotTellError("the job list leaves out names")
        return None

    def cancel(self, jobs: Sequence[JobRef]) -> None:
        for job in jobs:
            if not self.context.notes(job.run).ended(job.name).exists():
                try:
                    with contextlib.suppress(AbsentError):
                        self._stop(str(job.id))
                except VagueError as error:
                    raise TryLaterError(str(error)) from None

    def _stop(self, job_id: str) -> None:
        api = self.context.api
        status = api.detail(job_id).status
        if status in (*states.ENDINGS, *states.LEAVING):
            return
        # Terminating keeps the results of the tasks that have finished; killing does not.
        gentle = status == states.RUNNING and job_id not in self._terminated
        try:
            api.stop(job_id, "terminate" if gentle else "kill")
        except (TryLaterError, CredentialsError):
            raise
        except RemoteError:
            if api.detail(job_id).status != status:  # It moved on meanwhile.
                self._stop(job_id)
            elif gentle:
                api.stop(job_id, "kill")
            else:
                raise
        self._terminated.add(job_id)

    def list_jobs(self, scope: str = "") -> list[QueuedJob]:
        return [
            QueuedJob(job.id, job.name, seen.presence, states.name_of(job), reason=job.error)
            for job in itertools.islice(self.context.api.jobs(), MOST_LISTED)
            if (seen := states.observation(job)).presence is not Presence.ENDED
        ]

    def read_log(self, job: JobRef, cursor: str = "") -> tuple[bytes, str]:
        with contextlib.suppress(AbsentError):
            return self.context.api.log(str(job.id), cursor)
        return b"", cursor

    def log_tails(self, jobs: Sequence[JobRef], size: int) -> dict[str, bytes]:
        return {job.name: self._log_tail(job, size)[-size:] for job in jobs}

    def _log_tail(self, job: JobRef, size: int) -> bytes:
        name = str(self.context.output_path(job).relative_to(self.context.run_path(job.run)))
        notes, tail = self.context.notes(job.run), b""
        with contextlib.suppress(RemoteError):  # `explain` needs the note, with or without the log.
            home = self.context.read(job.run, {name: -size})
            tail = home[name] if home else self.read_log(job)[0]
        stopped = notes.read(notes.stopped(job.name))
        return tail + f"\n{stopped}".encode() if stopped else tail

    def _print_log(self, job_id: str) -> None:
        if self.context.description.get("output_log"):
            with contextlib.suppress(RemoteError):  # A log is a help, and must not hold up the run.
                news, self._printed[job_id] = self.context.api.log(job_id, self._printed.get(job_id, ""))
                for line in news.decode(errors="replace").splitlines():
                    log.info(f"job {job_id}: {line}")


class Bohrium(Platform):
    """The Bohrium platform, by login or ticket."""

    context_class = BohriumContext
    context: BohriumContext

    def _inputs(self, shipment: Shipment, launch: Launch) -> dict[str, Any]:
        datasets = description.as_list(self._given().get("jobResources"))
        urls = [*datasets, f"{self.context.oss.url}/{shipment.key}"]
        body = {
            "ossPath": urls,
            "jobResources": urls,
            "command": self.context.bootstrap(launch),
            "backwardFiles": bundle.OUT_FILES,
        }
        return {**body, "jobGroupId": shipment.group} if shipment.group else body

    def _find(self, job: JobRef, shipment: Shipment) -> Job | None:
        return self._search(job.name, shipment.group)

    def _group_of(self, run: Run) -> int | None:
        """For the facade, as dpdispatcher's ids hold it."""
        return self.context.group(run)

    def _listed(self, jobs: Sequence[JobRef]) -> dict[str, Job]:
        groups: dict[int | None, set[str]] = defaultdict(set)
        for job in jobs:
            shipment = self.context.notes(job.run).shipment(job.name)
            groups[(shipment and shipment.group) or self.context.group(job.run)].add(str(job.id))
        listed = {}
        with contextlib.suppress(RemoteError):  # Each job can still be asked about.
            for group, wanted in groups.items():
                for each in self.context.api.jobs(group) if group and len(wanted) > 1 else ():
                    listed[each.id] = each
                    wanted.discard(each.id)
                    if not wanted:
                        break
        return listed


class OpenAPI(Platform):
    """The Bohrium platform, by access key."""

    context_class = OpenAPIContext
    context: OpenAPIContext

    def _inputs(self, shipment: Shipment, launch: Launch) -> dict[str, Any]:
        reserved = str(shipment.reserved)
        job_id = int(reserved) if reserved.isdecimal() else reserved
        return {"jobId": job_id, "ossPath": [shipment.key], "inputFileType": 3, "inputFileMethod": 1}

    def _find(self, job: JobRef, shipment: Shipment) -> Job | None:
        # Jobs have ids from two series, so the reserved one may lead to another job, or to somebody else's.
        if shipment.reserved:
            with contextlib.suppress(RefusedError):
                found = self.context.api.detail(shipment.reserved)
                if _is_the_same(found, job):
                    return found
        if listed := self._search(job.name, None):
            return listed
        raise CannotTellError(f"its reserved id {shipment.reserved} shows no sign of having started")


def _is_the_same(found: Job, job: JobRef) -> bool:
    """Only job/add gives a job this name, and a command that names its script."""
    return found.name.endswith(job.name) or f"/{job.launch}.sh" in found.command


def _about_time(minutes: object, resources: Resources) -> list[str]:
    if not str(minutes).isdecimal() or not (limit := 60 * int(str(minutes))):
        return []
    if resources.walltime_seconds and resources.walltime_seconds < limit:
        return []
    return [
        f"the platform ends a job after {minutes} minutes (max_run_time), perhaps with no time to save its work. "
        "Set resources.walltime a few minutes below that"
    ]


def _quoted(path: object) -> str:
    return shlex.quote(str(path))
