"""The base of schedulers that are driven by commands: plug-ins build commands and parse replies."""

from __future__ import annotations

import functools
import json
import re
import shlex
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from dispatcher.contexts.base import Reply, ShellContext
from dispatcher.errors import ConfigError, RemoteError, TryLaterError, UnknownOutcomeError
from dispatcher.helpers.digests import fingerprint
from dispatcher.machines.base import Machine
from dispatcher.machines.flags import UserFlags
from dispatcher.model import Cause, JobRef, Launch, Observation, Presence, QueuedJob
from dispatcher.script import layout, library

if TYPE_CHECKING:
    from dispatcher.resources import Resources

_NOT_INSTALLED = (126, 127)
_END_MARK = "=dispatcher-end-of-reply="
_CHUNK = 500  # Ids on one command line.
_REPLICA_FAILED = "dispatcher: a replica failed"  # Written by runner.sh.
# A line with one of these is no greeting.
_COMPLAINT = re.compile(r"^\s*(?!bash: )[a-z_]+: |(?i:\b(error|failed|failure|unable|denied|refused|timed out)\b)")
_LAUNCH = re.compile(r"(?:^|jobs/)([a-z][a-z0-9]*-[a-z0-9-]+)(?:\.sh|$)")


class Listed(NamedTuple):
    """One job in the scheduler's listing."""

    observation: Observation
    name: str
    state: str
    queue: str = ""
    script: str = ""  # The path of its script, or other text that holds the launch's name.
    element: int = 0
    array: str = ""  # The id of the whole, for an array's element.


class CommandMachine(Machine):
    """A machine that is reached by running commands through its context."""

    starts_containers = True

    @property
    def shell(self) -> ShellContext:
        assert isinstance(self.context, ShellContext)
        return self.context

    def validate(self) -> None:
        if not (isinstance(self.context, ShellContext) and self.context.live):
            raise ConfigError(
                f"{type(self).__name__} needs a context that runs commands (LocalContext, LazyLocalContext "
                f"or SSHContext), not {type(self.context).__name__}"
            )

    def _whole_reply(self, script: str) -> Reply:
        """A listing that is cut short would make healthy jobs look vanished, so each ends with a mark."""
        reply = self.shell.execute(f"(\n{script}\n)\nstatus=$?; printf %s {_END_MARK}; exit $status")
        out, mark, _ = reply.out.rpartition(_END_MARK.encode())
        if not mark and not reply.status:
            raise UnknownOutcomeError("the reply of a command was cut short; is a disk full?")
        return reply._replace(out=out) if mark else reply

    def read_log(self, job: JobRef, cursor: str = "") -> tuple[bytes, str]:
        offset = int(cursor or 0)
        data = self.context.read(job.run, {self.log_name(job): offset}).get(self.log_name(job), b"")
        return data, str(offset + len(data)) if data else cursor

    def log_tails(self, jobs: Sequence[JobRef], size: int) -> dict[str, bytes]:
        tails = self.context.read(jobs[0].run, {self.log_name(job): -size for job in jobs})
        return {job.name: tails.get(self.log_name(job), b"") for job in jobs}

    def log_name(self, job: JobRef) -> str:
        """Where in the run's folder the job's own output goes."""
        return layout.job_log(job.launch, job.element)


class Scheduler(CommandMachine):
    """A queue with a submit, a status and a cancel program. See docs/plugins.md."""

    programs: ClassVar[dict[str, str]]  # For "submit", "status" and "cancel".
    # Patterns in a failed submit's words, and what each means. The first match counts.
    refusals: ClassVar[Sequence[tuple[str, type[RemoteError]]]] = ()
    # In a failed cancel's words: the job had already ended.
    already_ended: ClassVar[str] = r"(?!)"
    # In a failed status command's words: it only lacks some jobs, or has none to list.
    not_listed: ClassVar[str] = r"(?!)"
    # Patterns in what the scheduler adds to a job's output, and why the job then ended.
    last_words: ClassVar[Mapping[str, Cause]] = {}
    # The scheduler may hold output back until the job ends, so the script writes its log itself.
    writes_own_log: ClassVar[bool] = False
    # The user's flags that send standard output, and standard error, elsewhere.
    output_flags: ClassVar[tuple[str, ...]] = ("-o",)
    error_flags: ClassVar[tuple[str, ...]] = ("-e",)
    # Shell text that says which cluster the programs reach, and a pattern for the name in its output.
    cluster_command: ClassVar[str] = ""
    cluster_pattern: ClassVar[str] = r"(\S+)\s*\Z"
    _cluster_reply: str | None = None

    @abstractmethod
    def submit_command(self, launch: Launch, script: str) -> str:
        """Shell text that submits `script`, which is quoted. It runs in the job root."""

    @abstractmethod
    def parse_ids(self, output: str, launch: Launch) -> list[str] | None:
        """The jobs' ids in the submit's output, which may also hold a greeting."""

    @abstractmethod
    def status_command(self, scopes: set[str]) -> str:
        """Shell text that lists all of the user's jobs, and fails if it cannot."""

    @abstractmethod
    def parse_status(self, output: str) -> Iterable[Listed]:
        """The jobs in the listing. A state that the plug-in does not know means alive."""

    def cancel_command(self, ids: Sequence[str]) -> str:
        return f"{self.program('cancel')} {shlex.join(ids)}"

    def program(self, role: str) -> str:
        return self.commands[role] or self.programs[role]

    def flags(self, resources: Resources) -> UserFlags:
        return UserFlags(resources, self.prefix)

    def cluster(self) -> str:
        found = re.search(self.cluster_pattern, self._about_cluster(), re.M)
        return found[1] if found else ""

    def _about_cluster(self) -> str:
        if self._cluster_reply is None and self.cluster_command:
            reply = self._whole_reply(self.cluster_command)
            if reply.status and reply.status not in _NOT_INSTALLED:
                # This raises in an outage. Otherwise the command may just not work at this site.
                self.ask(self.status_command({""}))
                reply = self._whole_reply(self.cluster_command)
            self._cluster_reply = "" if reply.status else reply.text
        return self._cluster_reply or ""

    @functools.cached_property
    def _scopes(self) -> set[str]:
        """Where the user is known to have had jobs."""
        return {""}

    def site_notes(self, resources: Resources) -> list[str]:
        for role, program in self.programs.items():
            if not self.commands[role] and self.shell.execute(f"command -v {program.split()[0]}").status:
                raise RemoteError(f"{program} is not there. {self._how_to_find(role)}")
        return []

    def report_path(self, launch: Launch) -> str:
        """Under `writes_own_log`, the file for the scheduler's own output directive, relative to the job root."""
        return f"{self.shell.run_from_tree(launch.run)}/{layout.scheduler_report(launch.name)}"

    def prologue(self, launch: Launch) -> list[str]:
        flags = self.flags(launch.resources)
        if not self.writes_own_log or flags.has(*self.output_flags):
            return []
        run_folder, _ = self.context.job_folders(launch.run, launch.tree)
        log = layout.job_log(launch.name, self.job_variables(launch).element)
        errors = "" if flags.has(*self.error_flags) else " 2>&1"
        return [f"exec >>{run_folder}/{log}{errors}"]

    def log_tails(self, jobs: Sequence[JobRef], size: int) -> dict[str, bytes]:
        parts = {
            job.name: (layout.scheduler_report(job.launch), self.log_name(job), layout.replica_report(job.name))
            for job in jobs
        }
        tails = self.context.read(jobs[0].run, {name: -size for names in parts.values() for name in names})
        return {job: b"".join(tails.get(name, b"") for name in names) for job, names in parts.items()}

    def explain(self, output: str) -> Cause | None:
        meanings = {**self.last_words, _REPLICA_FAILED: Cause.EXIT}
        return next((cause for words, cause in meanings.items() if re.search(words, output)), None)

    def submit(self, launch: Launch) -> list[str]:
        folder = shlex.quote(self.shell.tree_path(launch.run, launch.tree))
        script = shlex.quote(f"{self.shell.run_path(launch.run)}/{launch.script}")
        lines = [
            library.load("outer_job.sh", Path(__file__).parent),
            "forget_outer_job",
            f"mkdir -p {folder} && cd {folder} || exit 126",
            self.submit_command(launch, script),
        ]
        self._scopes.add(self.scope(launch.resources))
        reply = self.shell.execute("\n".join(lines))
        if ids := self.parse_ids(reply.text, launch) if reply.status == 0 else None:
            return ids
        message = f"{self.program('submit')} failed: {reply.words}"
        if reply.status == 127:
            raise RemoteError(f"{message}\n{self._how_to_find('submit')}")
        if error := self._refusal(reply):
            raise error(message)
        if reply.status == 0 or reply.status > 127 or not (reply.out.strip() or reply.err.strip()):
            raise UnknownOutcomeError(message)
        raise RemoteError(message + self._doubt_about_programs())

    def _doubt_about_programs(self) -> str:
        """After a refusal: whether the programs that were found work at all."""
        try:
            self.ask(self.status_command({""}))
        except RemoteError:
            return (
                f"\n{self.program('status')} fails too. PATH may lead to another scheduler's programs, or they may "
                "need what a login shell sets up: check batch_type, or say how to run them in `commands`"
            )
        return ""

    def query(self, jobs: Sequence[JobRef]) -> dict[str, Observation]:
        listing = self.listing(jobs)
        unknown = {job.launch for job in jobs if job.id is None}
        by_id: dict[str, list[Listed]] = defaultdict(list)
        by_name: dict[str, list[Listed]] = defaultdict(list)
        for each in listing:
            for key in {each.observation.id, each.array}:
                by_id[key].append(each)
            if unknown:
                for name in unknown.intersection(re.findall(r"[a-z0-9-]+", f"{each.name} {each.script}")):
                    by_name[name].append(each)
        result = {}
        for job in jobs:
            if job.id:
                found = [each for each in by_id[job.id] if not self._is_another_job(each, job)]
                if by_id[job.id] and not found:
                    self._displaced.add(job.name)
            else:
                found = [each for each in by_name[job.launch] if job.size == 1 or each.element == job.element]
            if found:
                # Several rows are one job if the user's own flags made it an array.
                seen, array = min(((each.observation, each.array) for each in found), key=lambda x: _urgency(x[0]))
                result[job.name] = seen._replace(id=job.id or (array if job.size == 1 and array else seen.id))
        return result

    def _is_another_job(self, row: Listed, job: JobRef) -> bool:
        """Whether the row surely has only the job's id. A cluster that has been rebuilt counts from 1 again."""
        return False

    @functools.cached_property
    def _displaced(self) -> set[str]:
        """The jobs whose id now means another job."""
        return set()

    def scope_of(self, job: JobRef) -> str:
        return job.scope

    def cancel(self, jobs: Sequence[JobRef]) -> None:
        for ids in chunks(job.id for job in jobs if job.id and job.name not in self._displaced):
            self._require(self.shell.execute(self.cancel_command(ids)), "cancel", self.already_ended)

    def list_jobs(self, scope: str = "") -> list[QueuedJob]:
        return [
            QueuedJob(seen.id, _full_name(each), seen.presence, each.state, each.queue, reason=seen.reason)
            for each in self.listing(None)
            if (seen := each.observation) and scope in ("", each.queue)
        ]

    def listing(self, jobs: Sequence[JobRef] | None) -> list[Listed]:
        """Rows for at least these jobs; with None, for all of the user's. Extend it where one command is too few."""
        scopes = self._scopes if jobs is None else {self.scope_of(job) for job in jobs}
        return list(self.parse_status(self.ask(self.status_command(scopes))))

    def ask(self, command: str) -> str:
        """The output of a status command that did not fail."""
        return self._status_reply(command).text

    def _status_reply(self, command: str) -> Reply:
        reply = self._whole_reply(command)
        self._require(reply, "status", self.not_listed)
        return reply

    def _refusal(self, reply: Reply) -> type[RemoteError] | None:
        said = f"{reply.err}\n{reply.text}"
        return next((error for pattern, error in self.refusals if re.search(pattern, said, re.I)), None)

    def _require(self, reply: Reply, role: str, harmless: str) -> None:
        if not reply.status:
            return
        only_harmless = any(_is_harmless(said, harmless) for said in (reply.err, reply.text))
        if only_harmless and not self._refusal(reply._replace(out=b"")) and not _has_complaint(reply.err, harmless):
            return
        message = f"{self.program(role)} failed: {reply.words}"
        if reply.status in _NOT_INSTALLED:
            raise RemoteError(f"{message}\n{self._how_to_find(role)}")
        raise TryLaterError(message)

    def _how_to_find(self, role: str) -> str:
        if self.commands[role]:
            return f"Check commands.{role} in the machine's config."
        program = self.programs[role].split()[0]
        found = re.findall(rf"^(/.*)/{program}$", self.shell.execute(f"bash -lc 'command -v {program}'").text, re.M)
        if not found:
            return (
                f"It is not on PATH, in a login shell either. Check batch_type, or say how to run it: "
                f'"commands": {{"{role}": "module load NAME; {self.programs[role]}"}}'
            )
        commands = {each: f"{shlex.quote(found[-1])}/{text}" for each, text in self.programs.items()}
        return (
            f'Only a login shell has it on PATH. Add this to the machine\'s config: "commands": {json.dumps(commands)}'
        )


def _is_harmless(said: str, harmless: str) -> bool:
    """A greeting may come first, but nothing else may follow."""
    fine = [bool(re.search(harmless, line, re.I)) for line in said.splitlines() if line.strip()]
    return any(fine) and all(fine[fine.index(True) :])


def _has_complaint(said: str, harmless: str) -> bool:
    return any(_COMPLAINT.search(line) and not re.search(harmless, line, re.I) for line in said.splitlines())


def any_of(*phrases: str) -> str:
    """A pattern for `refusals`. Give whole phrases: a message may quote the user's own options."""
    return "|".join(map(re.escape, phrases))


def chunks(ids: Iterable[str]) -> list[list[str]]:
    """The ids, each once, in parts that fit on a command line."""
    unique = list(dict.fromkeys(ids))
    return [unique[start : start + _CHUNK] for start in range(0, len(unique), _CHUNK)]


def needs_names(jobs: Sequence[JobRef] | None) -> bool:
    """Whether a listing must show which launch each job came from."""
    return jobs is None or any(job.id is None for job in jobs)


def _full_name(row: Listed) -> str:
    """The job's name, with its launch's where a name of the user's has displaced that."""
    launch = _LAUNCH.search(row.script)
    return f"{row.name} ({launch[1]})" if launch and launch[1] not in row.name else row.name


def _urgency(seen: Observation) -> tuple[bool, bool, bool]:
    """Running before waiting before failed before succeeded."""
    return seen.presence is not Presence.RUNNING, seen.presence is not Presence.WAITING, seen.cause is None


def job_label(label: str, limit: int = 128, letter_first: bool = False) -> str:
    """A `task_name` as a scheduler accepts it."""
    name = re.sub(r"[^A-Za-z0-9_.-]+", "-", label).strip("-") or "task"
    if letter_first and not name[0].isalpha():
        name = f"j-{name}"
    return name if len(name) <= limit else f"{name[: limit - 9]}-{fingerprint(label, 8)}"


def directive_word(text: str) -> str:
    """Text as one argument in a directive."""
    if re.fullmatch(r"[\w@%+=:,./-]+", text):
        return text
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
