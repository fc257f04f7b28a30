"""The Slurm machines: their directives, commands and ids."""

from __future__ import annotations

import contextlib
import functools
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from dargs import Argument

from dispatcher.config import units
from dispatcher.config.checking import Option, at_least
from dispatcher.errors import ConfigError, QueueFullError, RemoteError, TryLaterError
from dispatcher.machines.base import JobVariables
from dispatcher.machines.flags import UserFlags, array_variables
from dispatcher.machines.scheduler import Listed, Scheduler, directive_word, job_label
from dispatcher.machines.slurm import accounting, words
from dispatcher.machines.slurm.variables import UNSET_ALWAYS, overruled_by
from dispatcher.model import JobRef, Launch, Observation, Presence, Run, TaskSpec
from dispatcher.script import header, layout, library

if TYPE_CHECKING:
    from dispatcher.resources import Resources

NODE = "${SLURMD_NODENAME:-$HOSTNAME}"
ROW = re.compile(r"^[ \t]*job\|([\d_+]+)\|([A-Z_]+)\|([^|\n]*)\|([^|\n]*)\|([^|\n]*)\|(.*)$|^scope\|(.*)$", re.M)


class Slurm(Scheduler):
    """Jobs with equal resources go out as job arrays. An id is `12`, `12_3`, or `12_3;cluster`."""

    programs: ClassVar[dict[str, str]] = {"submit": "sbatch", "status": "squeue", "cancel": "scancel"}
    already_ended = "Invalid job id|already completing or completed"
    last_words = words.LAST_WORDS
    prefix = "#SBATCH"
    forgets_cancelled_elements = spreads_tasks = True
    refusals = words.REFUSALS
    cluster_command = "scontrol show config"
    cluster_pattern = r"^ClusterName\s*=\s*([\w.-]+)"
    _has_accounting = True
    _site_limit: int | None = None

    @classmethod
    def option_fields(cls) -> list[Argument]:
        return [
            Option("custom_gpu_line", str, None, "A whole line that replaces the GPU directive."),
            Option("job_arrays", bool, True, "Send jobs as arrays; false gives one `sbatch` for each."),
        ]

    def flags(self, resources: Resources) -> UserFlags:
        return UserFlags(resources, self.prefix, getopt=True)

    def directives(self, launch: Launch) -> list[str]:
        resources, flags = launch.resources, self.flags(launch.resources)
        element = "%a" if launch.size > 1 or self.replicated(resources) else "0"
        moved = flags.has("-D", "--chdir", "--workdir")  # Slurm would take a relative path from there.
        run = self.shell.run_path(launch.run).replace("%", "%%") if moved else self.shell.run_from_tree(launch.run)
        options = {
            "--nodes ": resources.number_node,
            "--ntasks-per-node ": resources.cpu_per_node,
            "--partition ": resources.queue_name,
            "--job-name ": job_label(launch.label) if launch.label else launch.name,
            "--time=": resources.walltime_seconds and units.clock(resources.walltime_seconds),
            "--account=": resources.account,
            "--output=": f"{run}/{layout.job_log(launch.name, element)}",
            "--open-mode=": "" if flags.has("-o", "--output") else "append",
        }
        if resources.memory_mib and not flags.has("--mem-per-cpu", "--mem-per-gpu"):
            options["--mem="] = f"{resources.memory_mib}M"
        lines = [f"#SBATCH {key}{directive_word(str(value))}" for key, value in options.items() if value]
        gpus = resources.kwargs["custom_gpu_line"]
        if gpus is None and resources.gpu_per_node:
            gpus = f"#SBATCH --gres=gpu:{resources.gpu_per_node}"
        if launch.nodes > 1:
            lines.append("#SBATCH --no-kill")  # A node that fails takes only its own tasks with it.
        return ["#!/bin/bash -l", *lines, *([gpus] if gpus else [])]

    def validate_tasks(self, resources: Resources, specs: Sequence[TaskSpec], common: Sequence[str]) -> None:
        flags = UserFlags(resources, self.prefix, getopt=True, generated=[resources.kwargs["custom_gpu_line"] or ""])
        if resources.number_node > 1 and flags.has("-G", "--gpus") and any(spec.needs.cpus for spec in specs):
            raise ConfigError("with --gpus, Slurm may give a job's nodes unequal numbers of them: use --gpus-per-node")

    def _runner_hooks(self) -> str:
        return "\n".join(library.load(name, Path(__file__).parent) for name in ("steps.sh", "srun.sh", "time.sh"))

    def replicated(self, resources: Resources) -> bool:
        return self.flags(resources).has("-a", "--array")

    def scope(self, resources: Resources) -> str:
        return self.flags(resources).value("-M", "--clusters", "--cluster")

    def scope_of(self, job: JobRef) -> str:
        return (job.id or "").partition(";")[2] or job.scope

    def array_limit(self, resources: Resources) -> int:
        one_by_one = resources.wait_time or "singleton" in self.flags(resources).value("-d", "--dependency")
        if one_by_one or not resources.kwargs["job_arrays"] or self.replicated(resources):
            return 1
        if self._site_limit is None:
            limits = re.findall(r"(?:^MaxArraySize\s*=\s*|max_array_tasks=)(\d+)", self._about_cluster(), re.M)
            self._site_limit = max(1, min(map(int, limits), default=1001))
        return self._site_limit

    def job_variables(self, launch: Launch) -> JobVariables:
        cluster = self._cluster_suffix(launch.resources)
        if self.replicated(launch.resources):
            ranges = self.flags(launch.resources).value("-a", "--array")
            return array_variables("$SLURM_ARRAY_JOB_ID" + cluster, "$SLURM_ARRAY_TASK_ID", ranges)
        if launch.size > 1:
            return JobVariables(
                "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID" + cluster, "$SLURM_ARRAY_TASK_ID", node=NODE
            )
        return JobVariables("$SLURM_JOB_ID" + cluster, node=NODE)

    def _cluster_suffix(self, resources: Resources) -> str:
        """A variable or a site's wrapper may send the job to another cluster, without a word in the config."""
        if self.scope(resources):
            return '";$SLURM_CLUSTER_NAME"'
        if self._cluster_reply is None or not (home := self.cluster()):
            return ""
        return f'$([[ ${{SLURM_CLUSTER_NAME:-{home}}} == {home} ]] || echo ";$SLURM_CLUSTER_NAME")'

    def submit(self, launch: Launch) -> list[str]:
        try:
            return super().submit(launch)
        except RemoteError as error:
            if launch.size == 1 or isinstance(error, TryLaterError) or "array" not in str(error).lower():
                raise
            self._site_limit = launch.size // 2  # The site allows smaller arrays than it said, or none.
            raise QueueFullError(str(error)) from None

    def submit_command(self, launch: Launch, script: str) -> str:
        array = f" --array=0-{launch.size - 1}" if launch.size > 1 else ""
        flags, exclude = self.flags(launch.resources), ""
        if launch.avoid and not flags.has("-w", "--nodelist", "-F", "--nodefile"):
            nodes = filter(None, [flags.value("-x", "--exclude"), *launch.avoid])
            exclude = f" --exclude={shlex.quote(','.join(nodes))}"
        unset = f"{UNSET_ALWAYS}unset {' '.join(self._overruled(launch))}"
        return f"{unset}\n{self.program('submit')} --parsable{array}{exclude} {script}"

    def _overruled(self, launch: Launch) -> list[str]:
        generated = [] if header.template_lines(launch.resources) else self.directives(launch)
        return overruled_by(UserFlags(launch.resources, self.prefix, getopt=True, generated=generated))

    def site_notes(self, resources: Resources) -> list[str]:
        notes = super().site_notes(resources)
        found = set(self.shell.execute(f"{UNSET_ALWAYS}echo ${{!SBATCH_@}}").text.split())
        trial = Launch(Run("trial", Path(self.context.local_root)), "", {"trial": ()}, resources)
        if overruled := found.intersection(self._overruled(trial)):
            notes.append(f"the config overrules {', '.join(sorted(overruled))}; leave its key out to use the variable")
        if defaults := found - overruled:
            notes.append(
                f"jobs also get {', '.join(sorted(defaults))}; to overrule one, give its option in custom_flags"
            )
        return notes

    def parse_ids(self, output: str, launch: Launch) -> list[str] | None:
        found = re.findall(r"^[ \t]*(?:Submitted batch job )?(\d+)(?:(?:;| on cluster )(\S+))?\s*$", output, re.M)
        if not found:
            return None
        number, cluster = found[-1]
        # Some sites also name the cluster that every command reaches anyway, where `-M` may not work.
        is_elsewhere = cluster and (self.scope(launch.resources) or cluster != self.cluster())
        suffix = f";{cluster}" if is_elsewhere else ""
        self._scopes.add(suffix[1:])
        return [f"{number}_{i}{suffix}" for i in range(launch.size)] if launch.size > 1 else [number + suffix]

    def status_command(self, scopes: set[str]) -> str:
        # The script's path (%o) holds the launch's name, and no flag of the user's displaces it.
        return self._squeue(scopes, "%o")

    def _squeue(self, scopes: set[str], last: str) -> str:
        listing = f"""{self.program("status")} -h -a -r -t all -u "$(id -un)" -o 'job|%i|%T|%r|%P|%j|{last}'"""
        clusters = sorted({name for scope in scopes for name in scope.split(",")})
        listings = [f"echo {shlex.quote('scope|' + name)} && {listing}{_on(name)}" for name in clusters]
        return UNSET_ALWAYS + " &&\n".join(listings)

    def parse_status(self, output: str) -> Iterable[Listed]:
        suffix = ""
        for number, state, reason, queue, name, script, cluster in ROW.findall(output):
            if not number:
                suffix = f";{cluster}" if cluster else ""
                continue
            number = number.partition("+")[0]
            parent, _, element = number.partition("_")
            seen = words.observe(number + suffix, state, reason, queue)
            yield Listed(seen, name, state, queue, script, int(element or 0), parent + suffix)

    def query(self, jobs: Sequence[JobRef]) -> dict[str, Observation]:
        found = super().query(jobs)
        limited = [name for name, seen in found.items() if seen.cause and words.MAY_MEAN_NODES_ARE_DOWN in seen.reason]
        if limited and self._has_nodes_down():
            found.update({name: found[name]._replace(may_return=True) for name in limited})
        over = [job for job in jobs if job.name not in found or found[job.name].presence is Presence.ENDED]
        accounts = self._accounts([job.id for job in over if job.id])
        for job in over:
            if rows := [each.observation for each in accounts[job.id or ""] if each.is_of(job)]:
                seen = found.get(job.name) or min(rows, key=lambda each: each.cause is None)._replace(id=job.id or "")
                found[job.name] = seen._replace(peak_memory=max(each.peak_memory or 0 for each in rows) or None)
        return found

    def _has_nodes_down(self) -> bool:
        """Or cannot say."""
        reply = self._whole_reply("unset ${!SINFO_@}; sinfo -h -a -t down,drain,fail -o 'nodes|%D'")
        return reply.status != 0 or re.search(r"^nodes\|[1-9]", reply.text, re.M) is not None

    def _is_another_job(self, row: Listed, job: JobRef) -> bool:
        if job.run.id in f"{row.name} {row.script}":
            return False
        # A site's wrapper may have submitted a copy of the script, so the job's folder decides.
        if row.observation.id not in self._folders:
            rows = self.parse_status(self.ask(self._squeue({self.scope_of(job)}, "%Z")))
            self._folders.update((each.observation.id, each.script) for each in rows)
        folder = self._folders.get(row.observation.id, "")
        return folder.startswith("/") and job.run.id not in folder and folder != str(job.run.work_dir)

    @functools.cached_property
    def _folders(self) -> dict[str, str]:
        """By job id."""
        return {}

    def _accounts(self, ids: list[str]) -> dict[str, list[accounting.Account]]:
        """By id, and by that of the array. Accounting only adds to what jobs say, so its faults hold nothing up."""
        by_id: dict[str, list[accounting.Account]] = defaultdict(list)
        if not (ids and self._has_accounting):
            return by_id
        with contextlib.suppress(TryLaterError):
            reply = self._whole_reply(UNSET_ALWAYS + accounting.command(ids))
            self._has_accounting = reply.status != 127 and "storage is disabled" not in reply.err
            for account in accounting.parse(reply.text) if reply.status == 0 else ():
                for key in {account.observation.id, account.array}:
                    by_id[key].append(account)
        return by_id

    def cancel_command(self, ids: Sequence[str]) -> str:
        clusters: dict[str, list[str]] = defaultdict(list)
        for each in ids:
            number, _, cluster = each.partition(";")
            clusters[cluster].append(number)
        cancels = [f"{self.program('cancel')}{_on(name)} {shlex.join(part)}" for name, part in clusters.items()]
        return UNSET_ALWAYS + " &&\n".join(cancels)


class SlurmJobArray(Slurm):
    """Slurm with `slurm_job_size` tasks in each array element."""

    @classmethod
    def option_fields(cls) -> list[Argument]:
        size = Option("slurm_job_size", int, 1, "Tasks in each array element.", check=at_least(1))
        return [*super().option_fields(), size]

    def job_size(self, resources: Resources) -> int:
        size: int = resources.kwargs["slurm_job_size"]
        return min(size, resources.group_size or size)

    def replicated(self, resources: Resources) -> bool:
        return False  # The generated range replaces a user's own, as it always has for this type.

    @property
    def address(self) -> str:
        return f"Slurm {self.context.address}"


def _on(cluster: str) -> str:
    return f" -M {shlex.quote(cluster)}" if cluster else ""
