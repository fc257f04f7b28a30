"""Grid Engine, through qsub, qstat and qdel. Accounting is not needed."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, ClassVar
from xml.etree import ElementTree

from dargs import Argument

from dispatcher.config import units
from dispatcher.config.checking import Option, one_line
from dispatcher.errors import QueueFullError, TryLaterError, UnknownOutcomeError, UserLimitError
from dispatcher.machines.base import JobVariables
from dispatcher.machines.flags import array_variables
from dispatcher.machines.scheduler import Listed, Scheduler, chunks, directive_word, job_label, needs_names
from dispatcher.model import Cause, JobRef, Launch, Observation, Presence

if TYPE_CHECKING:
    from dispatcher.resources import Resources

MEMORY = "[hs]_vmem|h_rss|h_data|mem_free|m_mem_free|virtual_free|vf"


class SGE(Scheduler):
    """An id is the job's number. A job leaves the listing as it ends, so tags and events tell how it did."""

    programs: ClassVar[dict[str, str]] = {"submit": "qsub", "status": "qstat", "cancel": "qdel"}
    prefix = "#$"
    writes_own_log = True
    not_listed = r"Following jobs do not exist|^[\d, ]+$"
    already_ended = "does not exist|do not exist|already in deletion|has (deleted|registered)"
    refusals = (
        (r"failed receiving gdi|got (read|send) timeout|got read error", UnknownOutcomeError),
        (r"jobs are allowed per user", UserLimitError),
        (r"jobs are allowed per", QueueFullError),
        (r"unable to (contact|send message to) qmaster|commlib error", TryLaterError),
    )
    cluster_command = 'file=$SGE_ROOT/${SGE_CELL:-default}/common/cluster_name; [ ! -r "$file" ] || cat "$file"'

    @classmethod
    def option_fields(cls) -> list[Argument]:
        return [
            Option(
                "pe_name", str, "mpi", "Parallel environment; empty for none.", check=one_line, alias=["sge_pe_name"]
            ),
            Option("job_name", str, None, "The name of every job.", check=one_line),
        ]

    def directives(self, launch: Launch) -> list[str]:
        resources, flags = launch.resources, self.flags(launch.resources)
        environment, slots = resources.kwargs["pe_name"], resources.cpu_per_node
        label = job_label(launch.label, letter_first=True) if launch.label else launch.name
        report = not flags.has("-wd") and self.report_path(launch)
        options = {
            "-S": "/bin/bash",
            "-N": resources.kwargs["job_name"] or label,
            "-q": resources.queue_name,
            "-A": resources.account,
            "-o": report,
            "-e": report,
        }
        lines = [f"{key} {directive_word(value)}" for key, value in options.items() if value and not flags.has(key)]
        if resources.queue_name and flags.has("-q") and flags.has("-soft"):  # A wish replaces no demand.
            lines.append(f"-q {directive_word(resources.queue_name)}")
        if not flags.has("-wd", "-cwd"):
            lines.append("-cwd")
        if environment and slots and not flags.has("-pe"):
            lines.append(f"-pe {directive_word(environment)} {slots}")
        if seconds := self._walltime(resources):
            lines.append(f"-l h_rt={units.clock(seconds)}")
        if resources.memory_mib and not flags.sets(MEMORY, "-l"):  # Grid Engine multiplies it by the slots.
            lines.append(f"-l h_vmem={math.ceil(resources.memory_mib / self._slots(resources))}M")
        if launch.avoid and not flags.sets("h|hostname", "-l"):
            lines.append(f"-l h={'&'.join(f'!{node}' for node in launch.avoid)}")
        return ["#!/bin/bash", *(f"#$ {line}" for line in lines)]

    def _slots(self, resources: Resources) -> int:
        asked = resources.kwargs["pe_name"] or self.flags(resources).has("-pe")
        return max(1, resources.cpu_per_node) if asked else 1

    def _walltime(self, resources: Resources) -> int | None:
        return None if self.flags(resources).sets("h_rt", "-l") else resources.walltime_seconds

    def script_walltime(self, resources: Resources) -> int | None:
        # At h_rt the job gets SIGKILL and no word of why. The script stops just before, and says so.
        seconds = self.flags(resources).seconds("h_rt", "-l") or self._walltime(resources)
        return seconds and max(1, seconds - min(30, max(8, seconds // 20), seconds // 2))

    def replicated(self, resources: Resources) -> bool:
        return self.flags(resources).has("-t")

    def job_variables(self, launch: Launch) -> JobVariables:
        if self.replicated(launch.resources):
            return array_variables("$JOB_ID", "$SGE_TASK_ID", self.flags(launch.resources).value("-t"))
        return JobVariables("$JOB_ID")

    def submit_command(self, launch: Launch, script: str) -> str:
        return f"{self.program('submit')} -terse {script}"

    def parse_ids(self, output: str, launch: Launch) -> list[str] | None:
        pattern = r"^[ \t]*(?:Your job(?:-array)? )?(\d+)(?:\.\d+-\d+:\d+)?(?: \(.*\) has been submitted)?\s*$"
        return re.findall(pattern, output, re.M)[-1:]

    def status_command(self, scopes: set[str]) -> str:
        # Both options override a user's ~/.sge_qstat, which could hide live jobs.
        return f'{self.program("status")} -xml -s prs -u "$(id -un)"'

    def parse_status(self, output: str) -> Iterable[Listed]:
        try:
            root = ElementTree.fromstring(output[output.index("<job_info") : output.rindex("</job_info>") + 11])
        except (ValueError, ElementTree.ParseError):
            raise TryLaterError(f"{self.program('status')} gave no whole listing: {output[-300:]!r}") from None
        for job in root.iter("job_list"):
            number, state = job.findtext("JB_job_number", ""), job.findtext("state", "")
            queue = job.findtext("queue_name", "").partition("@")[0]
            yield Listed(_observe(number, state), job.findtext("JB_name", ""), state, queue)

    def listing(self, jobs: Sequence[JobRef] | None) -> list[Listed]:
        """Only the long form has a job's script, which no flag displaces, and the reason for an error."""
        rows = super().listing(jobs)
        known = {job.id for job in jobs or ()}
        strangers = needs_names(jobs)
        wanted = [
            seen.id for row in rows if (seen := row.observation) and (seen.cause if seen.id in known else strangers)
        ]
        facts = {}
        for part in chunks(wanted):
            output = self.ask(f"{self.program('status')} -j {','.join(part)}")
            for block in re.split(r"^ *job_number: *", output, flags=re.M)[1:]:
                facts[block.split(None, 1)[0]] = block
        return [_with_facts(row, facts.get(row.observation.id, "")) for row in rows]


def _observe(job_id: str, state: str) -> Observation:
    if "E" in state:  # It stays queued until someone clears the error, while another try may well work.
        return Observation(job_id, Presence.WAITING, state, Cause.SETUP)
    if "q" in state or "w" in state:
        return Observation(job_id, Presence.WAITING, state)
    return Observation(job_id, Presence.RUNNING, "" if state == "r" else state)


def _with_facts(row: Listed, facts: str) -> Listed:
    if script := re.search(r"^ *script_file: *(.*)", facts, re.M):
        row = row._replace(script=script[1])
    if error := re.search(r"^ *error reason[ \d]*: *(.*)", facts, re.M):
        row = row._replace(observation=row.observation._replace(reason=f"{row.state} ({error[1]})"))
    return row
