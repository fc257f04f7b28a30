"""Bohrium's contexts: one zip file up for each job, and one back when it has ended."""

from __future__ import annotations

import contextlib
import json
import re
import shutil
import tempfile
import uuid
from abc import abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from dargs import Argument

from dispatcher.config.checking import Option, Required
from dispatcher.contexts.base import requirements
from dispatcher.contexts.bohrium import bundle, download, merging, wire
from dispatcher.contexts.bohrium.api import JOB_OUTPUT, Api, Job, KeyApi, LoginApi
from dispatcher.contexts.bohrium.notes import Notes, Shipment
from dispatcher.contexts.bohrium.oss import Oss
from dispatcher.contexts.bohrium.storage import Reservation
from dispatcher.contexts.logbox import LONG_LOG
from dispatcher.contexts.offline import COMMON_COPIES, OfflineContext, move_into
from dispatcher.contexts.transfer import Meter, Outbox
from dispatcher.errors import ConfigError, RemoteError, TryLaterError
from dispatcher.helpers.disk import disk_errors, remove_tree
from dispatcher.model import JobRef, Launch, Run
from dispatcher.script import layout, library, render

UNKNOWN_ID = "unnamed"  # What a job calls itself: its script is written before it has an id.
_DESCRIBING = (
    "job_name",
    "platform",
    "machine_type",
    "image_address",
    "grouped",
    "output_log",
    "real_user_id",
    "session_id",
)
_BACKUP = re.compile(r"backup/(d[0-9a-f]+-[0-9a-f]+-\d+(_back)?\.zip)?")
_PROGRAMS = (
    "bash", "cat", "chmod", "cp", "mkdir", "mkfifo", "mktemp", "mv", "rm", "sleep", "sort", "stat", "tail", "touch",
    "tr", "uniq", "wc", "grep", "sed",
)  # fmt: skip


class PlatformContext(OfflineContext):
    """What the two flavours share."""

    fetches_inputs = True
    api: Api

    @classmethod
    def profile_fields(cls) -> list[Argument]:
        return [
            Option("ignore_exit_code", bool, False, "A task that exits non-zero is finished if it left its outputs."),
            Option("keep_backup", bool, True, "Keep each job's input and result archive in `backup/` of the work dir."),
        ]

    @property
    def tolerates_absent_outputs(self) -> bool:
        return not self.remote_profile["ignore_exit_code"]  # With that, they are the only proof of success.

    @property
    def returns_all_unless_asked(self) -> bool:
        return True  # As the platform does with a job's files. bohr-agent-sdk relies on it.

    @property
    @abstractmethod
    def project(self) -> int:
        """The project that jobs are charged to."""

    @property
    def description(self) -> dict[str, Any]:
        """The user's settings for a job, as they are now."""
        return {key: value for key, value in self.remote_profile["input_data"].items() if value is not None}

    @abstractmethod
    def _upload(self, launch: Launch, archive: Path, meter: Meter) -> None:
        """Send the archive, and note its shipment."""

    @property
    def address(self) -> str:
        return f"at {wire.shown(self.api.host)}"

    def is_own(self, path: str) -> bool:
        return _BACKUP.fullmatch(path) is not None

    def site_notes(self) -> list[str]:
        project = self.project
        try:
            projects, is_all = self.api.projects()
        except (TryLaterError, wire.CredentialsError):
            raise
        except RemoteError as error:
            return [f"cannot tell whether the account is a member of project {project}; the job will show: {error}"]
        if is_all and project not in projects:
            others = ", ".join(map(str, projects)) or "none"
            raise RemoteError(f"the account is not a member of project {project}; it has {others}")
        return []

    def notes(self, run: Run) -> Notes:
        return Notes(self.run_path(run))

    def group(self, run: Run) -> int | None:
        """The group that the run's next job joins. Without one, the platform makes a new group."""
        described = self.description
        if described.get("job_group_id"):
            return whole_number(described["job_group_id"], "input_data.job_group_id")
        return self.notes(run).group(self.project) if described.get("grouped", True) else None

    def job_folders(self, run: Run, tree: str) -> tuple[str, str]:
        return f'"$PWD"/{bundle.FOLDER}', '"$PWD"'

    def bootstrap(self, launch: Launch) -> str:
        # One plain command: how the platform quotes it is not known.
        return f"bash {bundle.FOLDER}/{launch.script}"

    def runner_hooks(self, launch: Launch) -> str:
        ignore = int(self.remote_profile["ignore_exit_code"])
        programs = list(_PROGRAMS)
        if any(member.spec.checkpoints for member in launch.jobs[launch.name]):
            programs.append("cksum")
        return "\n".join(
            [
                requirements(programs),
                f"_dp_ignore_exit={ignore} _dp_common=({render.to_keep(launch.backward_common)})",
                f"_dp_long_log={LONG_LOG}",
                library.load("made.sh"),
                library.load("store_checkpoints.sh"),
                library.load("checkpoints.sh", Path(__file__).parent),
                library.load("job.sh", Path(__file__).parent),
            ]
        )

    def ship(self, launch: Launch, outbox: Outbox, notes: Mapping[str, bytes]) -> None:
        folder = Path(self.run_path(launch.run))
        archive = folder / "outgoing" / f"{bundle.digest(launch)}.zip"
        tags = [member.tag for member in launch.jobs[launch.name]]
        with disk_errors(folder):
            if not archive.exists():  # One that does is half sent, and must stay as it is for that to count.
                archive.parent.mkdir(exist_ok=True)
                saved = [folder / "saved" / f"{tag}{suffix}" for tag in tags for suffix in (".tar", ".zip")]
                bundle.pack(archive, launch, outbox, filter(Path.exists, saved))
            self._upload(launch, archive, outbox.meter)
            self._retire(archive, launch.run, f"{launch.name}.zip")
            for tag in tags:  # One may be left from a job whose outputs never came.
                (folder / layout.TAGS / tag).unlink(missing_ok=True)
        super().ship(launch, outbox, {f"jobs/{launch.name}.tree": merging.describe(launch), **notes})

    def receive(self, job: JobRef, ended: Job, count: Callable[[int], None]) -> bool:
        """Put an ended job's results into the run's folder; False if the platform has none to give."""
        folder, notes = Path(self.run_path(job.run)), self.notes(job.run)
        if not (folder / layout.MANIFEST).exists():  # The run has been cleaned.
            return True
        if not ended.result_url:
            return False
        archive = folder / f"incoming.{job.name}.zip"
        # A folder of its own: a command that only looks may be doing the same beside the driver.
        with disk_errors(folder), contextlib.ExitStack() as cleanup:
            unpacked = Path(tempfile.mkdtemp(prefix="incoming.", dir=folder), "unpacked")
            cleanup.callback(remove_tree, unpacked.parent)
            if not download.fetch(self.api, ended.result_url, archive, unpacked, count):
                return False
            if not notes.ended(job.name).exists():
                self._merge(job, ended.id, unpacked)
            with contextlib.suppress(FileNotFoundError):  # The other was first.
                self._retire(archive, job.run, f"{job.name}_back.zip")
        return True

    def _merge(self, job: JobRef, job_id: str, unpacked: Path) -> None:
        """Files first and events last, so that nothing is announced before it is there."""
        folder, events = Path(self.run_path(job.run)), unpacked / layout.events(job.name)
        described = self.notes(job.run).read(folder / "jobs" / f"{job.name}.tree")
        if described is None:
            raise bundle.BadArchiveError(f"the job's files in {folder} are gone")
        expected = merging.Expected(**json.loads(described))
        tree = Path(self.tree_path(job.run, expected.tree))
        merging.prepare(expected, unpacked, tree)
        merging.keep_common_outputs(expected, unpacked, folder / COMMON_COPIES / expected.tree / job.name.split("-")[1])
        if events.is_file():
            events.write_bytes(
                events.read_bytes().replace(f" begin {UNKNOWN_ID} ".encode(), f" begin {job_id} ".encode())
            )
        moves = [
            (unpacked / JOB_OUTPUT, self.output_path(job)),
            (unpacked / "early", tree),  # Common outputs of a job that did not reach its end.
            (unpacked / "tree", tree),
            (unpacked / "saved", folder / "saved"),
            (unpacked / layout.TAGS, folder / layout.TAGS),
            (events, folder / layout.events(job.name)),
        ]
        move_into(folder, moves)

    def output_path(self, job: JobRef) -> Path:
        """Where an ended job's own output is kept."""
        return Path(self.run_path(job.run), "logs", f"{job.name}.out")

    def _retire(self, archive: Path, run: Run, name: str) -> None:
        if self.remote_profile["keep_backup"]:
            (run.work_dir / "backup").mkdir(exist_ok=True)
            archive.chmod(0o600)  # It has the job's script, with `envs`.
            shutil.move(archive, run.work_dir / "backup" / name)
        else:
            archive.unlink()

    def close(self) -> None:
        self.api.wire.close()


class BohriumContext(PlatformContext):
    """Bohrium by login or ticket. Inputs travel through Alibaba OSS."""

    api: LoginApi

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        self.api = LoginApi(lambda: self.remote_profile)
        self.oss = Oss(self.api)

    @classmethod
    def profile_fields(cls) -> list[Argument]:
        project = Required("program_id", int, "The project that jobs are charged to.")
        project.alias = ["project_id"]
        return [
            Option("email", str, None, "The account. Not needed with `$BOHR_TICKET`."),
            Option("phone", str, None, "The account, if it has no email address."),
            Option("password", str, None, "The account's password.", secret=True),
            project,
            Required("input_data", dict, "The job's description for the platform: `image_name`, `scass_type`, ..."),
            Option("retry_count", int, None, "Accepted; the machine's own `retry_count` decides."),
            *super().profile_fields(),
        ]

    @property
    def project(self) -> int:
        return int(self.remote_profile["program_id"])

    def _upload(self, launch: Launch, archive: Path, meter: Meter) -> None:
        notes = self.notes(launch.run)
        earlier = notes.shipment(launch.name)
        # The random part is all that keeps the bucket's other users from the file.
        key = earlier.key if earlier else f"program/{self.project}/{uuid.uuid4()}/{launch.name}.zip"
        notes.note_shipment(launch.name, Shipment(key, self.group(launch.run)))
        self.oss.upload(archive, key, meter)

    def remove(self, run: Run) -> None:
        if keys := [each.key for each in self.notes(run).shipments()]:
            self.oss.remove(keys)
        super().remove(run)


class OpenAPIContext(PlatformContext):
    """Bohrium by access key. Inputs travel through the platform's own storage."""

    api: KeyApi

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        self.api = KeyApi(lambda: self.remote_profile)
        self._unfinished: dict[Path, Reservation] = {}  # In memory only, as each holds a token.

    @classmethod
    def profile_fields(cls) -> list[Argument]:
        return [
            Option("access_key", str, None, "By default `$BOHRIUM_ACCESS_KEY`, or `$ACCESS_KEY`.", secret=True),
            Option("project_id", [int, str], None, "By default `$BOHRIUM_PROJECT_ID`, or `$PROJECT_ID`."),
            Option("app_key", str, None, "Optional. By default `$BOHRIUM_APP_KEY`, or `$APP_KEY`.", secret=True),
            Option("job_name", str, "DP-GEN", "The start of each job's name."),
            Option("platform", str, "ali", "The cloud that jobs run on."),
            Option("machine_type", str, "", "The node, such as `c4_m8_cpu`."),
            Option("image_address", str, "", "The container image."),
            Option("grouped", bool, True, "Put the run's jobs in one job group."),
            Option("output_log", bool, False, "Print each job's output while it runs."),
            Option("real_user_id", [int, str], None, "Handed to the platform, for apps that submit for a user."),
            Option("session_id", str, None, "Handed to the platform, for apps that submit for a user."),
            Option("input_data", dict, {}, "More of the job's description; it wins over the keys above."),
            *super().profile_fields(),
        ]

    @property
    def project(self) -> int:
        if not (project := self.api.setting("project_id")):
            raise ConfigError("OpenAPI needs project_id in remote_profile, or $BOHRIUM_PROJECT_ID")
        return whole_number(project, "project_id")

    @property
    def description(self) -> dict[str, Any]:
        own = {key: self.remote_profile[key] for key in _DESCRIBING}
        return {**{key: value for key, value in own.items() if value not in (None, "")}, **super().description}

    def _upload(self, launch: Launch, archive: Path, meter: Meter) -> None:
        notes = self.notes(launch.run)
        if archive not in self._unfinished:
            # Not under the job's name: only job/add gives that, which shows that it arrived.
            name, group = str(self.description.get("job_name", "")), self.group(launch.run)
            self._unfinished[archive] = Reservation.make(self.api, self.project, name, group, f"{launch.name}.zip")
        reserved = self._unfinished[archive]
        notes.note_group(self.project, reserved.group)
        try:
            reserved.upload(self.api.wire, archive, meter)
        except wire.UnauthorisedError as error:
            del self._unfinished[archive]
            raise TryLaterError(f"the upload's token has expired: {error}") from None
        del self._unfinished[archive]
        notes.note_shipment(launch.name, Shipment(reserved.key, reserved.group, reserved.job_id))


def whole_number(value: object, key: str) -> int:
    try:
        return int(str(value))
    except ValueError:
        raise ConfigError(f"remote_profile.{key}: expected a whole number, got {value!r}") from None
