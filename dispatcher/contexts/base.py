"""A context: how files, and where possible commands, reach the place where jobs run."""

from __future__ import annotations

import copy
import shlex
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from dargs import Argument

from dispatcher.contexts.disk_kept import DiskKept, facts
from dispatcher.contexts.disk_leftovers import DiskLeftovers
from dispatcher.contexts.kept import Kept
from dispatcher.contexts.leftovers import Held, Leftovers
from dispatcher.contexts.shelf import Cache, Shelf
from dispatcher.contexts.transfer import Inbox, Outbox
from dispatcher.errors import RemoteError
from dispatcher.model import Launch, Parcel, Run, Want
from dispatcher.script import layout, library
from dispatcher.script.words import quote

COMMAND_TIMEOUT = 300  # Seconds without progress. On a full queue sbatch alone retries for 120.
# Replies are read in English. Jobs inherit from their submit, so runner.sh puts the user's own setting back.
C_LOCALE = "export _DP_LC_ALL=${LC_ALL-} LC_ALL=C"


class Context(ABC):
    """Each run has a folder of control files (docs/formats.md) and trees that mirror the work dir.

    Methods may be called from several threads at once, and again after any fault. They raise
    `TryLaterError` for what may pass and `RemoteError` for what will not. They wait out no fault, but may
    repeat a single request with `retrying.persist`.
    """

    needs_remote_root: ClassVar[bool] = True
    live: ClassVar[bool] = True  # Jobs see what the driver writes, and the reverse, while they run.
    lags: ClassVar[bool] = True  # A job's files may appear some time after it has ended.
    nearby: ClassVar[bool] = False  # Reading costs no network round trip.
    in_place: ClassVar[bool] = False  # Tasks run in the work dir itself.
    moves_files: ClassVar[bool] = True  # If not, tasks can have no inputs or outputs.
    fetches_inputs: ClassVar[bool] = False  # Each job fetches its own inputs.
    has_task_claims: ClassVar[bool] = False  # The runner's hooks for a pool work here.

    def __init__(self, config: Mapping[str, Any]) -> None:
        """`config` is the checked machine config. Opens no connection and imports no SDK."""
        self.local_root: str = config["local_root"]
        self.remote_root: str | None = config["remote_root"]
        self.remote_profile: dict[str, Any] = config["remote_profile"]
        self.clean_asynchronously: bool = config["clean_asynchronously"]
        self.create_remote_root: bool = config["create_remote_root"]
        self.keep_root: str | None = config.get("keep_root")
        self.private_folders: bool = config.get("private_folders", True)

    @classmethod
    def profile_fields(cls) -> list[Argument]:
        """This context's keys in `remote_profile`."""
        return []

    @property
    def configured_root(self) -> str | None:
        """`remote_root` as the config has it. For a Local or SSH context, the facade points that at a run's tree."""
        return self.remote_root

    @property
    def address(self) -> str:
        """Where runs are kept, for people and for noticing a change. Holds no credentials."""
        return str(self.configured_root)

    @property
    def reads_originals(self) -> bool:
        """Whether tasks read the user's own input files, and so see a later edit."""
        return self.in_place

    @property
    def tolerates_absent_outputs(self) -> bool:
        """Under the facade: whether a listed output may be absent, as dpdispatcher never checked here."""
        return self.in_place

    @property
    def returns_all_unless_asked(self) -> bool:
        """Under the facade: whether a submission that lists no output at all gets each task's whole folder."""
        return False

    @property
    def shelf(self) -> Shelf | None:
        """Where a run keeps content that is sent once for many places, if it can."""
        return None

    @property
    def cache(self) -> Cache | None:
        """What feeds the shelf across runs, if there can be such a thing."""
        return None

    @property
    def leftovers(self) -> Leftovers | None:
        """Where the files that nobody declared outlast a run. Without it, only `dispatcher clean` removes a run."""
        return None

    @property
    def kept(self) -> Kept | None:
        """Where `remote_outputs` stay, if there is such a place."""
        return None

    @abstractmethod
    def prepare(self, run: Run, manifest: bytes) -> None:
        """Create the run's folder and, last of all, its manifest."""

    @abstractmethod
    def siblings(self, run: Run) -> list[str]:
        """The ids of the runs here that begin with `run.id`."""

    @abstractmethod
    def put(self, run: Run, parcels: Sequence[Parcel], outbox: Outbox) -> None:
        """Send input files, reading them through `outbox`."""

    @abstractmethod
    def get(self, run: Run, wants: Sequence[Want], inbox: Inbox) -> list[list[str]]:
        """Hand the matching files to `inbox`, and return each want's listing of them. Logs go to `inbox.logs`."""

    @abstractmethod
    def write(self, run: Run, files: Mapping[str, bytes]) -> None:
        """Write control files."""

    @abstractmethod
    def read(self, run: Run, offsets: Mapping[str, int]) -> dict[str, bytes]:
        """Control files from an offset on (from the end if negative). Absent files are left out."""

    @abstractmethod
    def names(self, run: Run, folder: str) -> list[str]:
        """The control files in one of the run's folders."""

    @abstractmethod
    def create(self, run: Run, names: Sequence[str], content: bytes) -> dict[str, bytes]:
        """Atomically create each control file that is absent, and return what each now holds."""

    @abstractmethod
    def remove(self, run: Run) -> None:
        """Remove all that belongs to the run."""

    @abstractmethod
    def job_folders(self, run: Run, tree: str) -> tuple[str, str]:
        """Shell words for the absolute paths of the run's folder and of a tree, as a job sees them."""

    @abstractmethod
    def bootstrap(self, launch: Launch) -> str:
        """Short POSIX shell text that starts the launch's script, for a container's command."""

    def ship(self, launch: Launch, outbox: Outbox, notes: Mapping[str, bytes]) -> None:
        """Before the submit: put a launch's files where its jobs will find them, and write the driver's notes."""
        self.write(launch.run, {**launch.files, **notes})

    def set_access(self, run: Run) -> None:  # noqa: B027
        """Close the run's folder to other users, or open it, as `private_folders` says."""

    def location(self, run: Run, tree: str, folder: str) -> str:
        """For people: where a task's remote files are."""
        return f"{self.address}/{run.id}"

    def is_own(self, path: str) -> bool:
        """Whether the context itself keeps this file in the work dir, so that it is nobody's input."""
        return False

    def runner_hooks(self, launch: Launch) -> str:
        """Bash functions that replace the hooks in script/hooks.sh."""
        return ""

    def peek(self, run: Run, want: Want, stream: str, offset: int) -> bytes | None:
        """The task's log ("out" or "err") that `want` names, from an offset on; None if it cannot be seen."""
        return None

    def mark_success(self, run: Run, name: str, present: bool) -> None:  # noqa: B027
        """Write or remove the `success_file` here too, if others may be watching this place."""

    def site_notes(self) -> list[str]:
        """For `check`: what is unusual here, each with its remedy. Raises for what would stop a run."""
        return []

    def close(self) -> None:  # noqa: B027
        """Drop connections."""

    def serialize(self) -> dict[str, Any]:
        return {
            "context_type": type(self).__name__,
            "local_root": self.local_root,
            "remote_root": self.configured_root,
            "remote_profile": copy.deepcopy(self.remote_profile),
            "clean_asynchronously": self.clean_asynchronously,
            "create_remote_root": self.create_remote_root,
            "keep_root": self.keep_root,
            "private_folders": self.private_folders,
        }


class Reply(NamedTuple):
    status: int
    out: bytes
    err: str

    @property
    def text(self) -> str:
        return self.out.decode(errors="replace")

    @property
    def words(self) -> str:
        """What the command had to say, for a message."""
        return (self.err.strip() or self.text.strip())[-1500:] or f"exit status {self.status} and no message"


class ShellContext(Context):
    """A context whose far side has a shell, and a disk that it shares with the jobs."""

    has_task_claims = True

    @abstractmethod
    def execute(self, script: str) -> Reply:
        """Run bash text with empty input, in the C locale. Raises `UnknownOutcomeError` if no whole reply came."""

    @abstractmethod
    def run_path(self, run: Run) -> str:
        """The absolute path of the run's folder."""

    @abstractmethod
    def cores(self) -> int:
        """The number of cores on the far side."""

    def ship(self, launch: Launch, outbox: Outbox, notes: Mapping[str, bytes]) -> None:
        super().ship(launch, outbox, {**layout.placeholders(), **notes})

    @property
    def leftovers(self) -> DiskLeftovers:
        return DiskLeftovers(self._work, self.run_path, self.get)

    @property
    def kept(self) -> DiskKept | None:
        if self.in_place or not self.live:
            return None
        return DiskKept(self._work, self.run_path, self.get, self.keep_root, self.private_folders)

    def facts(self, absolute_paths: Iterable[str]) -> dict[str, Held]:
        """Of the files that are or lie below these, in one round trip."""
        return {f"/{name}": held for name, held in facts(self._work, "/", absolute_paths).items()}

    def set_access(self, run: Run) -> None:
        change = "go-rwx" if self.private_folders else "+rwx"  # That one heeds the umask.
        self._work(f"enter {quote(self.run_path(run))} && chmod {change} .")

    def appends_may_clash(self, run: Run) -> bool:
        """With those from another host, on the disk that the run is to be on. Jobs may see it otherwise, and say so."""
        script = f"at={quote(self.tree_path(run, ''))}; until [[ -d $at/ ]]; do at=${{at%/*}}; done\n"
        return self._work(f'{script}! _dp_is_cached_by_hosts "$at/" || echo yes').strip() == b"yes"

    def _work(self, script: str, names: Iterable[str] = ()) -> bytes:
        """Run bash text that uses files.sh and may take long, with NUL-ended names as its input. Raises if it fails."""
        words = " ".join(map(quote, names))
        feed = f"printf '%s\\0' {words}" if words else ":"
        reply = self._execute_patiently(f"{library.for_files()}\n{feed} | {{\n{script}\n}}")
        if reply.status:
            raise RemoteError(reply.words)
        return reply.out

    def _execute_patiently(self, script: str) -> Reply:
        return self.execute(script)

    def tree_path(self, run: Run, tree: str) -> str:
        return f"{self.run_path(run)}/{layout.tree(tree)}"

    def location(self, run: Run, tree: str, folder: str) -> str:
        return f"{self.tree_path(run, tree)}/{folder}".removesuffix("/.")

    def run_from_tree(self, run: Run) -> str:
        """The run's folder as it is reached from a tree. Needs no quoting, so it suits directives."""
        return ".."

    def job_folders(self, run: Run, tree: str) -> tuple[str, str]:
        return quote(self.run_path(run)), quote(self.tree_path(run, tree))

    def bootstrap(self, launch: Launch) -> str:
        script = f"{self.job_folders(launch.run, launch.tree)[0]}/{launch.script}"
        return (
            f"{requirements(['bash', 'mkfifo', 'mktemp'])}\n"
            f"[ -e {script} ] || {{ echo dispatcher: {script} is not there: is the disk mounted\\? "
            "If jobs run as another user, set private_folders to false. >&2; exit 1; }\n"
            f"exec bash {script}"
        )


def requirements(programs: Sequence[str]) -> str:
    """POSIX shell text that stops, naming each of these programs that the image lacks. `a|b` means either."""
    lines = ["lacks="]
    if single := [each for each in programs if "|" not in each]:
        lines.append(f'for p in {shlex.join(single)}; do command -v "$p" >/dev/null || lacks="$lacks $p"; done')
    for choice in (each.split("|") for each in programs if "|" in each):
        tests = " || ".join(f"command -v {shlex.quote(name)}" for name in choice)
        lines.append(f'{{ {tests}; }} >/dev/null || lacks="$lacks ({" or ".join(choice)})"')
    return "\n".join([*lines, '[ -z "$lacks" ] || { echo "dispatcher: this image lacks$lacks" >&2; exit 127; }'])
