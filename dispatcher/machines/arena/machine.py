"""Each job is one training job."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from dargs import Argument

from dispatcher.config.checking import Option, one_of
from dispatcher.contexts.base import ShellContext
from dispatcher.errors import ConfigError, TryLaterError
from dispatcher.helpers import log
from dispatcher.machines import pod_access, pod_logs, pods
from dispatcher.machines.arena import flags, permissions, replies, states
from dispatcher.machines.arena.programs import Programs
from dispatcher.machines.arena.replies import Json
from dispatcher.machines.base import JobVariables, Machine
from dispatcher.model import JobRef, Launch, Observation, QueuedJob, TaskSpec

if TYPE_CHECKING:
    from dispatcher.resources import Resources

TYPES = ("pytorchjob", "tfjob", "mpijob")
CHIEF = {
    "pytorchjob": "[[ $RANK == 0 ]]",
    "tfjob": """[[ ${TF_CONFIG//[[:space:]]/} == *'"index":0'* ]]""",
}
_LAUNCHER_ALONE = (
    "with an object store, only the launcher of an mpijob has the tasks' files, and only its outputs come home. "
    "If the workers need them, keep remote_root on a volume claim"
)


class Arena(Machine):
    """A job's id is its name, and its scope `TYPE/NAMESPACE`."""

    enforces_walltime = False  # An mpijob has no limit of its own.

    @classmethod
    def profile_fields(cls) -> list[Argument]:
        return pods.profile_fields()

    @classmethod
    def option_fields(cls) -> list[Argument]:
        return [
            *pods.option_fields(),
            Option("job_type", str, "pytorchjob", "`pytorchjob`, `tfjob` or `mpijob`.", check=one_of(*TYPES)),
            Option(
                "tensorboard_logdir",
                str,
                None,
                "Start TensorBoard on this folder of the pod.",
                check=flags.check_folder,
            ),
            Option("extra_args", list[str], [], "More words for `arena submit`.", check=flags.check_extra_args),
        ]

    @functools.cached_property
    def _programs(self) -> Programs:
        return Programs(self.context, self.commands)

    def validate_resources(self, resources: Resources) -> None:
        pods.require_run_folder(self.context, resources)
        pods.refuse_labels(resources, flags.CHART_LABELS)
        for claim in resources.kwargs["volumes"]:
            if "." in claim or len(claim) > 63:
                raise ConfigError(
                    f"resources.kwargs.volumes: Arena names a volume after its claim, so it cannot mount {claim}; "
                    "use a claim whose name has no dots and at most 63 characters"
                )

    def validate_tasks(self, resources: Resources, specs: Sequence[TaskSpec], common: Sequence[str]) -> None:
        # No error: the launcher may be the only one to need them.
        if self._workers_lack_files(resources) and (common or any(spec.reads for spec in specs)):
            log.warn(_LAUNCHER_ALONE)

    def _workers_lack_files(self, resources: Resources) -> bool:
        return resources.kwargs["job_type"] == "mpijob" and not isinstance(self.context, ShellContext)

    def site_notes(self, resources: Resources) -> list[str]:
        notes = self._permission_notes(resources)
        self._get(self.scope(resources), "dispatcher-check")  # It raises if the operator is missing.
        if resources.gpu_per_node and resources.cpu_per_node == 1:
            notes.append("Arena makes cpu_per_node a limit, so each worker has one core to feed its GPUs. Raise it")
        if self._workers_lack_files(resources):
            notes.append(_LAUNCHER_ALONE)
        return notes

    def _permission_notes(self, resources: Resources) -> list[str]:
        namespace = self.remote_profile["namespace"]
        if not namespace:
            own = self._programs.kubectl("", ["config", "view", "--minify", "--output=jsonpath={..namespace}"])
            namespace = own.text.strip() or "default"
        needed = permissions.needed_for(resources.kwargs)
        reviews = "\n".join(json.dumps(each.review(namespace)) for each in needed)
        words = ["create", "--filename=-", "--validate=false", '--output=jsonpath={.status.allowed}{" "}']
        reply = self._programs.kubectl(namespace, words, stdin=reviews)
        answers = reply.text.split()
        if reply.status or len(answers) != len(needed):
            return [
                "arena-kubectl, which comes with arena, does not work here. Without it your permissions cannot be "
                f"checked, and a PyTorch worker's failure is seen late and without its cause. It said: {reply.words}"
            ]
        missing = [each for each, answer in zip(needed, answers, strict=True) if answer != "true"]
        return pod_access.notes_on(missing, namespace, "arena")

    def scope(self, resources: Resources) -> str:
        return f"{resources.kwargs['job_type']}/{self.remote_profile['namespace'] or ''}"

    def cluster(self) -> str:
        return self._first_cluster

    @functools.cached_property
    def _first_cluster(self) -> str:
        return self._current_cluster()

    def _current_cluster(self) -> str:
        reply = self._programs.kubectl("", ["config", "view", "--minify", "--output=json"])
        return replies.cluster_in(reply)

    def _require_same_cluster(self) -> None:
        """Each call of arena reads the kubeconfig anew, and the user may switch its context at any time."""
        first = self.cluster()
        if first and (current := self._current_cluster()) not in ("", first):
            raise TryLaterError(f"the kubeconfig now leads to the cluster {current}: switch back to {first}")

    def replicated(self, resources: Resources) -> bool:
        """An mpijob's command runs on its launcher alone, and reaches the workers through mpirun."""
        return resources.number_node > 1 and resources.kwargs["job_type"] in CHIEF

    def job_size(self, resources: Resources) -> int:
        # The job's status is all that tells of the other workers, so it must stand for one task.
        return 1 if self.replicated(resources) else resources.group_size

    def job_variables(self, launch: Launch) -> JobVariables:
        if self.replicated(launch.resources):
            return JobVariables(launch.name, chief=CHIEF[launch.resources.kwargs["job_type"]])
        return JobVariables(launch.name)

    def submit(self, launch: Launch) -> list[str]:
        scope = self.scope(launch.resources)
        words = flags.submit_words(launch, self.context.bootstrap(launch), self.replicated(launch.resources))
        reply = self._programs.arena("submit", scope.partition("/")[2], words)
        if reply.status == 0:
            return [launch.name]
        if re.search(r"configmap \S+ is already exist", replies.failure("submit", reply)):
            self._delete(scope, launch.name)
            raise TryLaterError(f"an interrupted submit had left a record of {launch.name}, which is now deleted")
        raise replies.refusal(reply)

    def query(self, jobs: Sequence[JobRef]) -> dict[str, Observation]:
        result = {}
        for scope in {job.scope for job in jobs}:
            kind, _, namespace = scope.partition("/")
            listed = {each["name"]: each for each in self._list(namespace, f"--type={kind}")}
            found = {}
            for job in jobs:
                # `list` answers most faults with a short list, so it proves nothing about a job that it lacks.
                if job.scope == scope and (described := listed.get(job.launch) or self._get(scope, job.launch)):
                    found[job.name] = described
            reasons = self._hidden_reasons(found.values())
            result.update(
                {name: states.observe(each, reasons)._replace(kept_for=flags.KEPT_FOR) for name, each in found.items()}
            )
        if len(result) < len(jobs):
            self._require_same_cluster()
        return result

    def cancel(self, jobs: Sequence[JobRef]) -> None:
        for job in jobs:  # One by one: `delete` silently stops at the first name that it does not know.
            self._delete(job.scope, job.launch)

    def discard(self, jobs: Sequence[JobRef]) -> None:
        """A submit writes a ConfigMap before the job, and leaves it if it is killed in between."""
        self.cancel(jobs)

    def list_jobs(self, scope: str = "") -> list[QueuedJob]:
        namespace = scope.rpartition("/")[2] or self.remote_profile["namespace"] or ""
        return [
            QueuedJob(seen.id, seen.id, seen.presence, each["status"], each.get("namespace", ""), reason=seen.reason)
            for each in self._list(namespace)
            if (seen := states.observe(each, {}))
        ]

    def read_log(self, job: JobRef, cursor: str = "") -> tuple[bytes, str]:
        since = pod_logs.seconds_back(cursor)
        return pod_logs.after(cursor, self._log(job, "--timestamps", *([f"--since={since}s"] if since else [])))

    def log_tails(self, jobs: Sequence[JobRef], size: int) -> dict[str, bytes]:
        return {job.name: self._log_tail(job)[-size:] for job in jobs}

    def _log_tail(self, job: JobRef) -> bytes:
        """That of a pod which failed, or else the chief's."""
        described, tail = self._get(job.scope, job.launch), f"--tail={pod_logs.TAIL_LINES}"
        if described is None:
            return b""
        reasons = self._hidden_reasons([described])
        failed = [pod for pod, word in states.instances(described, reasons).items() if pods.cause_of(word)]
        if not failed:
            return self._log(job, tail)
        if hidden := [pod for pod in failed if pod in reasons]:
            reply = self._programs.kubectl(described["namespace"], ["logs", hidden[0], "--previous", tail])
            if not reply.status:
                return reply.out
        return self._log(job, tail, f"--instance={failed[0]}")

    def _list(self, namespace: str, *words: str) -> list[Json]:
        reply = self._programs.arena("status", namespace, ["list", *words, "--output=json"])
        return replies.objects_in(replies.checked("list", reply), "[")

    def _get(self, scope: str, name: str) -> Json | None:
        kind, _, namespace = scope.partition("/")
        words = ["get", name, f"--type={kind}", "--output=json", "--loglevel=debug"]
        reply = self._programs.arena("status", namespace, words)
        if not reply.status or "Not found training job" not in reply.err:
            return replies.objects_in(replies.checked("get", reply), "{")[0]
        replies.require_operator(kind, reply.err)
        return None

    def _hidden_reasons(self, described: Iterable[Json]) -> dict[str, str]:
        """Of jobs in one scope. If kubectl cannot tell, a failed worker shows later, in a crash loop."""
        doubtful = [job for job in described if states.may_hide_a_reason(job)]
        if not doubtful:
            return {}
        words = ["get", "pods", f"--selector=app={doubtful[0]['trainer']}", "--output=json"]
        reply = self._programs.kubectl(doubtful[0]["namespace"], words)
        return {} if reply.status else states.reasons_in(replies.objects_in(reply, "{", ("items",))[0]["items"])

    def _delete(self, scope: str, name: str) -> None:
        """If `delete` cannot remove the job, it still succeeds and drops its record, and then knows no such job."""
        kind, _, namespace = scope.partition("/")
        reply = replies.checked("delete", self._programs.arena("cancel", namespace, ["delete", name, f"--type={kind}"]))
        has_failed = "Failed to UninstallApps" in reply.err
        if has_failed or "does not exist" in reply.err:
            words = ["delete", f"{kind}s.kubeflow.org", name, "--ignore-not-found", "--wait=false"]
            direct = self._programs.kubectl(namespace, words)
            if has_failed and direct.status:
                raise TryLaterError(f"{replies.failure('delete', reply)}\narena-kubectl failed too: {direct.words}")

    def _log(self, job: JobRef, *words: str) -> bytes:
        kind, _, namespace = job.scope.partition("/")
        reply = self._programs.arena("status", namespace, ["logs", job.launch, f"--type={kind}", *words])
        if reply.status == 1 and not re.search(f"{replies.PERMANENT}|{replies.PASSING}", reply.err, re.I):
            return b""  # The pod has not started or has gone, which arena puts in many ways.
        return replies.checked("logs", reply).out
