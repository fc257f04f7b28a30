"""What a Job and its pods say about one index. Pure."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

from dispatcher.machines.kubernetes.api import Json
from dispatcher.machines.kubernetes.manifest import CONTAINER
from dispatcher.machines.pods import MORE_SCRATCH, NEVER_STARTS, OVER_SCRATCH_LIMIT, cause_of, has_outgrown_its_scratch
from dispatcher.model import Cause, Observation, Presence

JOB_LABEL = "batch.kubernetes.io/job-name"
_INDEX = "batch.kubernetes.io/job-completion-index"
_NODE_IS_GONE = ("DeletionByTaintManager", "DeletionByPodGC")


class Snapshot:
    """Some of a namespace's pods and Jobs. List the pods first: a Job counts a pod before it lets it go."""

    def __init__(self, pods: Iterable[Json], jobs: Iterable[Json] = ()) -> None:
        self.jobs = {job["metadata"]["name"]: job for job in jobs}
        self._pods: dict[tuple[str, int], list[Json]] = defaultdict(list)
        self._warnings: dict[str, str] = {}
        for pod in pods:
            about = pod["metadata"]
            if index := about.get("annotations", {}).get(_INDEX):
                self._pods[about["labels"].get(JOB_LABEL), int(index)].append(pod)

    def add_warnings(self, events: Iterable[Json]) -> None:
        for event in sorted(events, key=lambda each: each.get("lastTimestamp") or ""):
            self._warnings[event["involvedObject"].get("uid")] = _words(event)

    def time_to_live(self, name: str) -> float:
        """For how long a Job is kept once it has ended. Pods may outlast a Job that is being deleted."""
        job = self.jobs.get(name)
        seconds: float = job["spec"].get("ttlSecondsAfterFinished", math.inf) if job else 0
        return seconds

    def live_pods(self, name: str, index: int) -> list[str]:
        return [pod["metadata"]["name"] for pod in self._pods[name, index] if not _has_ended(pod)]

    def pod(self, name: str, index: int, job_id: str | None) -> Json | None:
        """Kubernetes may start two pods for one index. The id names the one that took the claim."""
        pods = sorted(self._pods[name, index], key=lambda pod: (pod["metadata"]["name"] != job_id, _has_ended(pod)))
        return pods[0] if pods else None

    def observe(self, name: str, index: int, job_id: str | None = None) -> Observation | None:
        job, pod = self.jobs.get(name), self.pod(name, index, job_id)
        job_id = job_id or f"{name}-{index}"
        if pod and not _has_ended(pod):
            return self._alive(job_id, pod)
        if job is None:
            return None
        if pod and job_id not in (pod["metadata"]["name"], f"{name}-{index}") and pod["status"]["phase"] == "Succeeded":
            # As after a suspension. The new pod found the claim taken, and ran nothing.
            return Observation(job_id, Presence.ENDED, "the pod was replaced", Cause.PREEMPTED)
        if pod:
            return _ended(job_id, pod)
        status = job.get("status", {})
        if _includes(status.get("completedIndexes"), index):
            return Observation(job_id, Presence.ENDED, "Completed")
        if _includes(status.get("failedIndexes"), index):  # An eviction leaves no more trace than this.
            return Observation(job_id, Presence.ENDED, "the pod was evicted or deleted", Cause.PREEMPTED)
        if failed := _condition(job, "Failed"):
            return Observation(job_id, Presence.ENDED, _words(failed), cause_of(failed.get("reason", "")) or Cause.LOST)
        why = "Suspended" if job["spec"].get("suspend") else self._warnings.get(job["metadata"]["uid"], "")
        return Observation(job_id, Presence.WAITING, why)

    def _alive(self, job_id: str, pod: Json) -> Observation:
        disruption = _condition(pod, "DisruptionTarget")
        leaving = "deletionTimestamp" in pod["metadata"]
        if leaving and disruption.get("reason") in _NODE_IS_GONE:
            # No kubelet may ever confirm the end; but a node that is only cut off may still be running it.
            return Observation(job_id, Presence.ENDED, _words(disruption), Cause.NODE_FAILURE, may_return=True)
        if pod["status"].get("phase") != "Pending":
            return Observation(job_id, Presence.RUNNING, (_words(disruption) or "Terminating") if leaving else "")
        statuses = [*pod["status"].get("initContainerStatuses", []), *pod["status"].get("containerStatuses", [])]
        waits = [wait for each in statuses if (wait := each.get("state", {}).get("waiting"))]
        if hopeless := [wait for wait in waits if wait.get("reason") in NEVER_STARTS]:
            return Observation(job_id, Presence.WAITING, _words(hopeless[0]), Cause.UNSCHEDULABLE)
        told = [each for each in (_condition(pod, "PodScheduled", "False"), *waits) if each.get("message")]
        why = _words(told[0]) if told else self._warnings.get(pod["metadata"]["uid"], "")
        return Observation(job_id, Presence.WAITING, why)


def of_whole(job: Json) -> Observation:
    """A Job that something else submitted."""
    name, status = job["metadata"]["name"], job.get("status", {})
    if failed := _condition(job, "Failed"):
        return Observation(name, Presence.ENDED, _words(failed), Cause.EXIT)
    if _condition(job, "Complete"):
        return Observation(name, Presence.ENDED)
    return Observation(name, Presence.RUNNING if status.get("ready") else Presence.WAITING)


def _ended(job_id: str, pod: Json) -> Observation:
    status = pod["status"]
    states = [each.get("state", {}) for each in status.get("containerStatuses", []) if each["name"] == CONTAINER]
    end = states[0].get("terminated", {}) if states else {}
    if status["phase"] == "Succeeded":
        return Observation(job_id, Presence.ENDED, "Completed", None, 0)
    cause: Cause | None
    if has_outgrown_its_scratch(status):
        words, cause = f"{_words(status)} {MORE_SCRATCH} in kwargs.pod_spec", cause_of(OVER_SCRATCH_LIMIT)
    elif cause := cause_of(status.get("reason", "")):
        words = _words(status)
    elif disruption := _condition(pod, "DisruptionTarget"):
        words = _words(disruption)
        cause = Cause.NODE_FAILURE if disruption.get("reason") in _NODE_IS_GONE else Cause.PREEMPTED
    elif "deletionTimestamp" in pod["metadata"]:
        words, cause = "the pod was deleted", Cause.PREEMPTED
    else:
        words, cause = _words(end) or _words(status), cause_of(end.get("reason", "")) or Cause.EXIT
    return Observation(job_id, Presence.ENDED, words, cause, end.get("exitCode"))


def _has_ended(pod: Json) -> bool:
    return pod["status"].get("phase") in ("Succeeded", "Failed")


def _condition(thing: Json, kind: str, value: str = "True") -> Json:
    conditions = thing.get("status", {}).get("conditions") or []
    return next((each for each in conditions if (each["type"], each["status"]) == (kind, value)), {})


def _words(about: Mapping[str, str]) -> str:
    return " ".join(": ".join(filter(None, [about.get("reason"), about.get("message")])).split())


def _includes(ranges: str | None, index: int) -> bool:
    """Whether a list such as `1,3-5,7` holds the index."""
    spans = (part.split("-") for part in (ranges or "").split(",") if part)
    return any(int(span[0]) <= index <= int(span[-1]) for span in spans)
