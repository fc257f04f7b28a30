"""What job/add is told, from the user's settings and the job's tasks."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from dispatcher.contexts.bohrium import bundle
from dispatcher.contexts.bohrium.api import JOB_OUTPUT
from dispatcher.helpers import paths
from dispatcher.model import Launch

_SYNONYMS = {"machineType": "scassType", "imageAddress": "imageName", "logFile": "logFiles"}
_NOT_FOR_THE_PLATFORM = ("grouped", "outputLog", "jobGroupId", "logFile")
_RESTARTS = 3
_MINUTES_BETWEEN_COPIES = 5


def settings(described: Mapping[str, Any]) -> dict[str, Any]:
    """The user's settings for a job, under the platform's names."""
    given = {_camel(key): value for key, value in described.items() if not key.startswith("_")}
    for theirs, ours in _SYNONYMS.items():
        if given.get(theirs) and not given.get(ours):
            given[ours] = given[theirs]
    return {key: value for key, value in given.items() if key not in _NOT_FOR_THE_PLATFORM}


def for_launch(given: Mapping[str, Any], launch: Launch) -> dict[str, Any]:
    label = launch.label or given.get("jobName")
    first = launch.jobs[launch.name][0].spec
    logs = [JOB_OUTPUT]
    if first.outlog:
        logs.append(paths.join(first.folder, first.outlog))
    return {
        "jobType": "container",
        **given,
        **_restarts(given, launch),
        "jobName": f"{label}-{launch.name}" if label else launch.name,
        "outFiles": bundle.OUT_FILES,
        "logFiles": list(dict.fromkeys([*logs, *as_list(given.get("logFiles"))])),
    }


def as_list(value: Any) -> list[Any]:
    return [value] if value and isinstance(value, str) else list(value or ())


def _restarts(given: Mapping[str, Any], launch: Launch) -> dict[str, Any]:
    """Which files the platform copies off the node, and how often it may start the job again with them."""
    files = ["*" if each == "sync_files" else each for each in as_list(given.get("checkpointFiles"))]
    saving = [bool(member.spec.checkpoints) for member in launch.jobs[launch.name]]
    asked: dict[str, Any] = {"checkpointFiles": files} if files else {}
    if "maxRescheduleTimes" in given:
        asked["maxRescheduleTimes"] = given["maxRescheduleTimes"]
    elif not files:  # With files of the user's, the platform's own default applies.
        # A restart repeats every task, which only pays if each can go on from a checkpoint.
        asked["maxRescheduleTimes"] = _RESTARTS if all(saving) else 0
    if any(saving) and asked.get("maxRescheduleTimes") != 0:
        asked["checkpointFiles"] = files if "*" in files else [*files, f"{bundle.FOLDER}/checkpoints"]
        asked["checkpointTime"] = given.get("checkpointTime", _MINUTES_BETWEEN_COPIES)
    return asked


def _camel(key: str) -> str:
    return re.sub(r"_(.)", lambda found: found[1].upper(), key)
