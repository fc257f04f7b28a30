"""PBS Professional and OpenPBS, through qsub, qstat and qdel."""

from __future__ import annotations

import math
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar

from dispatcher.config import units
from dispatcher.contexts.base import Reply
from dispatcher.errors import QueueFullError, TryLaterError, UnknownOutcomeError, UserLimitError
from dispatcher.machines.base import JobVariables
from dispatcher.machines.flags import array_variables
from dispatcher.machines.scheduler import Listed, Scheduler, any_of, chunks, directive_word, job_label, needs_names
from dispatcher.model import Cause, JobRef, Launch, Observation, Presence

if TYPE_CHECKING:
    from dispatcher.resources import Resources

WAITING = {"Q": "queued", "H": "held", "W": "waiting", "T": "in transit", "M": "moved"}
ACTIVE = {"R": "", "B": "", "E": "exiting", "S": "suspended", "U": "suspended"}
ENDED = ("F", "X", "C")
NO_HISTORY = "not configured to maintain job history"
NUMBER = r"\d+(?:\[\d*\])?"
TERMINATED, FINISHED, FAILED = "91", "92", "93"  # Substates.
# The server refuses these beside `select`, as it makes chunks of them itself.
JOB_WIDE = "nodes|ncpus|ngpus|mem|vmem|arch|host|vnode"
# From OpenPBS's pbs_messages.c and Torque's pbs_error_db.h. The others are permanent.
REFUSALS = (
    (
        any_of("End of File", "timed out", "Time out", "Premature end", "Protocol error", "Communication failure"),
        UnknownOutcomeError,
    ),
    (r"would exceed .*(per-user|user \S+'s) limit|Maximum number of jobs already in queue for user", UserLimitError),
    (r"would exceed .*limit|Maximum number of jobs", QueueFullError),
    (
        any_of(
            "cannot connect to",
            "Connection refused",
            "Server connection table full",
            "No free connections",
            "Resource temporarily unavailable",
            "Queue is not enabled",
            "server is busy",
            "shutting down",
            "Failed to save job",
            "Floating License unavailable",
            "Too many submit retries",
            "could not connect to trqauthd",
        ),
        TryLaterError,
    ),
)


class PBS(Scheduler):
    """An id is `12.server`, or `12[].server` if the user's own flags make an array."""

    programs: ClassVar[dict[str, str]] = {"submit": "qsub", "status": "qstat", "cancel": "qdel"}
    prefix = "#PBS"
    writes_own_log = True
    output_flags = ("-o", "-k")
    not_listed = "Unknown Job Id|Job has finished"
    already_ended = f"{not_listed}|nonexistent job|invalid (for )?state"
    refusals = REFUSALS
    last_words: ClassVar[Mapping[str, Cause]] = {
        "PBS: job killed: (walltime|cput)": Cause.TIME_LIMIT,
        "PBS: job killed: p?v?mem|Cgroup mem(sw|ory)? limit exceeded": Cause.OUT_OF_MEMORY,
        "PBS: job killed: node": Cause.NODE_FAILURE,
    }
    exit_causes: ClassVar[Mapping[int, Cause]] = {
        -14: Cause.NODE_FAILURE,
        -20: Cause.NODE_FAILURE,
        -26: Cause.OUT_OF_MEMORY,
        -27: Cause.OUT_OF_MEMORY,
        -28: Cause.TIME_LIMIT,
        -29: Cause.TIME_LIMIT,
    }
    _keeps_history = True

    def requests(self, resources: Resources) -> dict[str, str]:
        """The `-l` resources for nodes, CPUs, GPUs and memory."""
        flags = self.flags(resources)
        if flags.sets("select", "-l"):
            return {}
        if flags.sets(JOB_WIDE, "-l"):
            return self._job_wide_requests(resources)
        cpus, memory = resources.cpu_per_node, resources.memory_mib
        parts = {"mpiprocs": cpus, "ngpus": resources.gpu_per_node, "mem": memory and f"{memory}mb"}
        requests = {"select": f"{resources.number_node}:ncpus={cpus}{chunk_of(parts)}"}
        if resources.number_node > 1:
            requests["place"] = "scatter"  # Or else chunks may share a node.
        return requests

    def _job_wide_requests(self, resources: Resources) -> dict[str, str]:
        """The older form, in which amounts are for the whole job."""
        flags, nodes, requests = self.flags(resources), resources.number_node or 1, {}
        gpus = 0 if flags.mentions("gpus=", "-l") else resources.gpu_per_node
        if not flags.sets("nodes|ncpus", "-l"):
            requests["nodes"] = f"{nodes}{chunk_of({'ppn': resources.cpu_per_node, 'ngpus': gpus})}"
        elif nodes > 1 and not flags.sets("nodes", "-l"):
            requests["nodes"] = f"{nodes}{chunk_of({'ngpus': gpus})}"
        elif gpus:
            requests["ngpus"] = str(gpus * nodes)
        if resources.memory_mib:
            requests["mem"] = f"{resources.memory_mib * nodes}mb"
        return requests

    def directives(self, launch: Launch) -> list[str]:
        resources, flags = launch.resources, self.flags(launch.resources)
        requests = self.requests(resources)
        # Or each rank would get a thread for every CPU. Tasks side by side get their part from the runner.
        if "select" in requests and resources.cpu_per_node > 1 and not launch.has_shares and resources.slots == 1:
            requests["select"] += ":ompthreads=1"
        if resources.walltime_seconds:
            requests["walltime"] = units.clock(resources.walltime_seconds)
        options = {
            "-q": resources.queue_name,
            "-N": launch.label and job_label(launch.label, 15, letter_first=True),
            "-A": resources.account,
            "-j": "oe",
            "-o": not flags.has("-k", "-d") and self.report_path(launch),
        }
        return [
            "#!/bin/bash -l",
            *(f"#PBS -l {key}={value}" for key, value in requests.items() if not flags.sets(key, "-l")),
            *(f"#PBS {key} {directive_word(value)}" for key, value in options.items() if value and not flags.has(key)),
        ]

    def job_walltime(self, resources: Resources) -> int | None:
        return self.flags(resources).seconds("walltime", "-l") or resources.walltime_seconds

    def replicated(self, resources: Resources) -> bool:
        return self.flags(resources).has("-J", "-t")

    def job_variables(self, launch: Launch) -> JobVariables:
        if ranges := self.flags(launch.resources).value("-J", "-t"):
            return array_variables(r"${PBS_JOBID/\[*\]/[]}", "${PBS_ARRAY_INDEX:-$PBS_ARRAYID}", ranges)
        return JobVariables("$PBS_JOBID")

    def submit_command(self, launch: Launch, script: str) -> str:
        # With this variable, qsub would look for another prefix and ignore every directive.
        return f"unset PBS_DPREFIX\n{self.program('submit')} {script}"

    def parse_ids(self, output: str, launch: Launch) -> list[str] | None:
        return re.findall(rf"^[ \t]*({NUMBER}(?:\.[\w.-]+)?)\s*$", output, re.M)[-1:]

    def status_command(self, scopes: set[str]) -> str:
        return f'{self.program("status")} -u "$(id -un)"'

    def listing(self, jobs: Sequence[JobRef] | None) -> list[Listed]:
        # The full form of every job on the server is too much to ask for, and the short one cuts names and ids.
        known = {_number(job.id): job.id for job in jobs or () if job.id}
        ids = list(known.values())
        if needs_names(jobs):
            short_form = self.ask(self.status_command({""}))
            mine = re.findall(rf"^[ \t]*({NUMBER})(?:[.*]\S*)?(?: +\S+){{3}}", short_form, re.M)
            ids += [number for number in mine if number not in known]
        rows = [row for part in chunks(ids) for row in self._rows_of(part)]
        # qsub and qstat may spell the server's name differently.
        return [row._replace(array=known.get(_number(row.array), row.array)) for row in rows]

    def _rows_of(self, ids: list[str]) -> list[Listed]:
        """qstat goes on to the next job after any error, so one that it leaves out must be one that it disowns."""
        reply = self._details(shlex.join(ids))
        rows = list(self.parse_status(reply.text))
        disowned = [line for line in f"{reply.err}\n{reply.text}".splitlines() if re.search(self.not_listed, line)]
        answered = {_number(row.array) for row in rows} | set(re.findall(rf" ({NUMBER})", " ".join(disowned)))
        if reply.status and (lacking := [each for each in ids if _number(each) not in answered]):
            raise TryLaterError(f"{self.program('status')} said nothing of job {lacking[0]}: {reply.words}")
        return rows

    def _details(self, ids: str) -> Reply:
        if self._keeps_history:
            try:
                return self._status_reply(f"{self.program('status')} -x -f {ids}")
            except TryLaterError as error:
                if NO_HISTORY not in str(error):
                    raise
                self._keeps_history = False
        return self._status_reply(f"{self.program('status')} -f {ids}")

    def parse_status(self, output: str) -> Iterable[Listed]:
        # Long values go on after a line break and a tab.
        for block in re.split(r"^ *Job Id: *", output.replace("\n\t", ""), flags=re.M)[1:]:
            job_id = block.split(None, 1)[0]
            facts = {key.lower(): value.strip() for key, value in re.findall(r"^ +(\S+) = (.*)", block, re.M)}
            yield Listed(
                self._observe(job_id, facts),
                facts.get("job_name", ""),
                facts.get("job_state", ""),
                facts.get("queue", ""),
                facts.get("submit_arguments") or facts.get("submit_args") or facts.get("output_path", ""),
                array=re.sub(r"\[\d+\]", "[]", job_id),
            )

    def _observe(self, job_id: str, facts: Mapping[str, str]) -> Observation:
        state, comment = facts.get("job_state", ""), facts.get("comment", "")
        # A job that has moved to another server keeps that state here when it has ended.
        if state in ENDED or (state == "M" and facts.get("substate") in (TERMINATED, FINISHED, FAILED)):
            code = int(facts["exit_status"]) if re.fullmatch(r"-?\d+", facts.get("exit_status", "")) else None
            used = re.fullmatch(r"(\d+)kb", facts.get("resources_used.mem", ""))
            peak = math.ceil(int(used[1]) / 1024) if used else None
            return Observation(job_id, Presence.ENDED, comment, self._cause(code, facts), code, peak_memory=peak)
        if state not in WAITING:
            return Observation(job_id, Presence.RUNNING, ACTIVE.get(state, state))
        if "Can Never Run" in comment:  # A cluster that grows says so too, until it has added the nodes.
            return Observation(job_id, Presence.WAITING, comment, Cause.UNSCHEDULABLE, may_return=True)
        stuck = Cause.SETUP if "too many failed attempts" in comment else None
        return Observation(job_id, Presence.WAITING, comment or WAITING[state], stuck)

    def _cause(self, code: int | None, facts: Mapping[str, str]) -> Cause | None:
        if code and code in self.exit_causes:
            return self.exit_causes[code]
        if re.search(r"\b(and terminated|terminated by)\b", facts.get("comment", "")):
            return Cause.CANCELLED
        if code is None:
            return Cause.CANCELLED if facts.get("substate") == TERMINATED else Cause.LOST
        return Cause.EXIT if code else None


def chunk_of(parts: Mapping[str, object]) -> str:
    return "".join(f":{key}={value}" for key, value in parts.items() if value)


def _number(job_id: str) -> str:
    return job_id.partition(".")[0]
