"""A submission file: the machine, the resources and the tasks in one mapping."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

from dispatcher.config import reading, schema
from dispatcher.config.checking import Checker
from dispatcher.config.defaults import OURS, Defaults
from dispatcher.engine.request import work_dir_of
from dispatcher.errors import MissingFileError
from dispatcher.helpers import paths
from dispatcher.machines.base import Machine
from dispatcher.resources import Resources
from dispatcher.task import Task


def arguments(
    data: object,
    source: str,
    *,
    allow_ref: bool = False,
    machine: Machine | None = None,
    resources: Resources | None = None,
    defaults: Defaults = OURS,
) -> dict[str, Any]:
    """The arguments of `Submission`. A machine or resources that are given replace the file's own."""
    checker = Checker(source, defaults)
    data = reading.resolve_refs(data, allow_ref, Path(source).parent, defaults)
    values = checker.mapping(schema.submission_fields(), data, "", foreign=["$schema"], closed=True)
    if machine is None and values.get("machine") is not None:
        machine = Machine._build(values["machine"], checker, "machine")
    if resources is None and values.get("resources") is not None:
        resources = Resources._build(values["resources"], checker, "resources")
    entries = values.get("task_list") or []
    if len(entries) > schema.MAX_TASKS:
        checker.problem("task_list", f"has more than the limit of {schema.MAX_TASKS:,} tasks")
        checker.finish()
    tasks = [Task._build(entry, checker, f"task_list[{index}]") for index, entry in enumerate(entries)]
    checker.finish()
    work_dir = work_dir_of(machine or Machine(), values["work_base"])
    matching = functools.cache(functools.partial(_matching_folders, work_dir))
    patterns = [paths.normalise(task.task_work_path, "task_work_path") for task in tasks if task]
    copies = [len(matching(each) or [each]) if paths.is_glob(each) else 1 for each in patterns]
    if sum(copies) > schema.MAX_TASKS:
        checker.problem("task_list", f"expands to more than the limit of {schema.MAX_TASKS:,} tasks")
        checker.finish()
    if sum(copies) > len(entries):
        reading.require_within_limits(zip(entries, copies, strict=True), f"{source}: task_list")
    task_list: list[Task] = []
    for index, (task, pattern) in enumerate(zip(filter(None, tasks), patterns, strict=True)):
        folders = matching(pattern) if paths.is_glob(pattern) else None
        if folders == []:
            raise MissingFileError(
                f"{source}: task_list[{index}].task_work_path {pattern!r} matches no folder in {work_dir}"
            )
        task_list += Task.map(task, folders) if folders else [task]
    return {**values, "machine": machine, "resources": resources, "task_list": task_list}


def _matching_folders(work_dir: Path, pattern: str) -> list[str] | None:
    """None if it is a folder's name as it stands."""
    if (work_dir / pattern).is_dir():
        return None
    return sorted(each for each in paths.glob_in(str(work_dir), pattern) if (work_dir / each).is_dir())
