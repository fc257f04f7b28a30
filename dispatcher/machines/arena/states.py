"""What arena's description of a job, and its pods, say about it. Pure."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from dispatcher.machines import pods
from dispatcher.machines.arena.replies import Json
from dispatcher.model import Cause, Observation, Presence

_SUCCESS = ("Completed", "Succeeded")
_NOT_STARTED = ("QUEUING", "PENDING")


def may_hide_a_failure(job: Json) -> bool:
    """A PyTorch worker that fails is restarted, and arena then shows it as running."""
    workers = [each for each in job.get("instances") or [] if not each.get("chief")]
    return job.get("trainer") == "pytorchjob" and any(each["status"] not in _SUCCESS for each in workers)


def may_hide_a_reason(job: Json) -> bool:
    return may_hide_a_failure(job) or any(each["status"] == "Evicted" for each in job.get("instances") or [])


def reasons_in(listed_pods: Iterable[Json]) -> dict[str, str]:
    """What arena does not show: why a restarted container ended, and an eviction that is the pod's own doing."""
    reasons = {}
    for pod in listed_pods:
        for container in pod.get("status", {}).get("containerStatuses", []):
            if container["name"] == "pytorch" and container.get("restartCount"):
                reason = container.get("lastState", {}).get("terminated", {}).get("reason", "")
                reasons[pod["metadata"]["name"]] = reason if pods.cause_of(reason) else "Error"
        if pods.has_outgrown_its_scratch(pod.get("status", {})):
            reasons[pod["metadata"]["name"]] = f"{pods.OVER_SCRATCH_LIMIT}: {pod['status']['message'].strip()}"
    return reasons


def instances(job: Json, reasons: Mapping[str, str]) -> dict[str, str]:
    """The pods that count, each with its status as kubectl would put it."""
    every = job.get("instances") or []
    # An mpijob's workers only wait for the launcher. It is created when they have all started.
    if job.get("trainer") == "mpijob" and job["status"] not in _NOT_STARTED:
        every = [each for each in every if each.get("chief")]
    words = {each["name"]: each["status"] for each in every}
    return {pod: word if word in _SUCCESS else reasons.get(pod, word) for pod, word in words.items()}


def observe(job: Json, reasons: Mapping[str, str]) -> Observation:
    name, status, words = job["name"], job["status"], instances(job, reasons)
    causes = [cause for word in words.values() if (cause := pods.cause_of(word))]
    alive = [word for word in words.values() if not pods.cause_of(word) and word not in _SUCCESS]
    notes = [
        f"{pod.removeprefix(name + '-')}: {word}" for pod, word in words.items() if word not in ("Running", "Completed")
    ]
    has_live_workers = may_hide_a_failure(job)
    if status == "FAILED" or (causes and (status == "SUCCEEDED" or has_live_workers)):
        cause = next((each for each in causes if each is not Cause.EXIT), Cause.EXIT)
        if cause is Cause.OUT_OF_DISK:
            notes.append(pods.MORE_SCRATCH)
        # Workers that have outlived the job must be stopped before its task runs again.
        outlived = bool(alive) or has_live_workers
        return Observation(name, Presence.ENDED, "; ".join(notes) or status, cause, may_return=outlived)
    if status == "SUCCEEDED" and not alive:  # The operator says so as soon as the chief is done.
        return Observation(name, Presence.ENDED, status)
    if status not in ("RUNNING", "PENDING", "SUCCEEDED"):
        notes.insert(0, status)
    if job.get("tensorboard"):
        notes.append(f"TensorBoard at {job['tensorboard']}")
    starting = any(re.match(r"Pending|Init:|.*(Creating|Initializing|Image)", word) for word in alive)
    if status in _NOT_STARTED or starting:
        hopeless = any(word in pods.NEVER_STARTS for word in alive)
        return Observation(name, Presence.WAITING, "; ".join(notes), Cause.UNSCHEDULABLE if hopeless else None)
    return Observation(name, Presence.RUNNING, "; ".join(notes))
