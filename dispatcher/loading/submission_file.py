"""A submission file: the machine, the resources and the tasks in one mapping."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dispatcher.config import reading, schema, tables, templates
from dispatcher.config.checking import Checker, SchemaError
from dispatcher.config.defaults import OURS, Defaults
from dispatcher.config.loadable import without_comments
from dispatcher.engine.request import work_dir_of
from dispatcher.errors import ConfigError, MissingFileError
from dispatcher.helpers import paths
from dispatcher.loading import machine_list
from dispatcher.machines.base import Machine
from dispatcher.resources import Resources
from dispatcher.task import Task


def arguments(
    data: object,
    source: str,
    *,
    allow_ref: bool = False,
    machine: Machine | None = None,
    machines: Sequence[machine_list.Entry] = (),
    resources: Resources | None = None,
    defaults: Defaults = OURS,
) -> dict[str, Any]:
    """The arguments of `Submission`. A machine or resources that are given replace the file's own."""
    checker = Checker(source, defaults)
    data = reading.resolve_refs(data, allow_ref, Path(source).parent, defaults)
    values = checker.mapping(schema.submission_fields(), data, "", foreign=["$schema"], closed=True)
    if values.get("machines") is not None and (values.get("machine") is not None or not values["machines"]):
        checker.problem("machines", "must not be empty, and takes the place of `machine`")
    elif machine is None and not machines and values.get("machines"):
        machines = machine_list.from_data(values["machines"], checker)
    elif machine is None and not machines and values.get("machine") is not None:
        machine = Machine._build(values["machine"], checker, "machine")
    if resources is None and values.get("resources") is not None:
        resources = Resources._build(values["resources"], checker, "resources")
    entries = values.get("task_list") or []
    if len(entries) > schema.MAX_TASKS:
        checker.problem("task_list", f"has more than the limit of {schema.MAX_TASKS:,} tasks")
        checker.finish()
    built = [_built(entry, checker, f"task_list[{index}]") for index, entry in enumerate(entries)]
    checker.finish()
    work_dir = work_dir_of(machines[0].machine if machines else machine or Machine(), values["work_base"])
    matching = functools.cache(functools.partial(_matching_folders, work_dir))
    patterns = [
        paths.normalise(each.task_work_path, "task_work_path") if isinstance(each, Task) else "" for each in built
    ]
    copies = [len(matching(each) or [each]) if paths.is_glob(each) else 1 for each in patterns]
    _require_few_enough(sum(copies), source)
    if sum(copies) > len(entries):
        reading.require_within_limits(zip(entries, copies, strict=True), f"{source}: task_list")
    task_list: list[Task] = []
    for index, (each, pattern) in enumerate(zip(built, patterns, strict=True)):
        where, folders = f"{source}: task_list[{index}]", matching(pattern) if paths.is_glob(pattern) else None
        if isinstance(each, _Sweep):
            task_list += each.tasks(where, [Path(source).parent, work_dir, Path()])
            _require_few_enough(len(task_list), source)
        elif folders == []:
            raise MissingFileError(f"{where}.task_work_path {pattern!r} matches no folder in {work_dir}")
        elif each:
            if not folders and "{" in pattern and not defaults.allow_slips:
                _require_no_placeholder(pattern, work_dir, where)
            task_list += Task.map(each, folders) if folders else [each]
    return {**values, "machine": machine, "machines": machines or None, "resources": resources, "task_list": task_list}


class _Sweep(NamedTuple):
    """A task with `for_each`."""

    template: dict[str, Any]
    given: Any

    def tasks(self, where: str, folders: Sequence[Path]) -> list[Task]:
        """A table may lie in any of the `folders`."""
        try:
            given = _table_in(folders, self.given) if isinstance(self.given, str) else _as_written(self.given)
            return Task._for_each(self.template, given)
        except ConfigError as error:
            raise type(error)(f"{where}.for_each: {error}") from None


def _built(entry: object, checker: Checker, path: str) -> Task | _Sweep | None:
    if not isinstance(entry, Mapping) or "for_each" not in entry:
        return Task._build(entry, checker, path)
    template = {key: value for key, value in without_comments(entry).items() if key != "for_each"}
    if not isinstance(entry["for_each"], (str, list, dict)):
        checker.problem(f"{path}.for_each", "expected a table's path, a list of rows, or a mapping of lists")
    to_fill = {key: each for key in templates.NUMBERS if isinstance(each := template.get(key), str) and "{" in each}
    others = {key: value for key, value in template.items() if key not in to_fill}
    checked = checker.mapping(schema.task_fields(), {"task_work_path": ".", **others}, path, closed=True)
    if paths.is_glob(templates.IN_TEXT.sub("", checked.get("task_work_path") or "")):
        checker.problem(f"{path}.task_work_path", "with for_each, each row names its own folder, so it is no pattern")
    return _Sweep({**{key: checked[key] for key in others if key in checked}, **to_fill}, entry["for_each"])


def _table_in(folders: Sequence[Path], source: str) -> str:
    name, sheet = tables.split_sheet(source)
    places = {(folder / os.path.expanduser(name)).resolve(): None for folder in folders}
    found = [paths.shown(place) for place in places if place.is_file()]
    if not found:
        raise MissingFileError(f"there is no table {' or '.join(map(paths.shown, places))}")
    if len(found) > 1:
        raise ConfigError(f"{name} may be {' or '.join(found)}: rename one, or give an absolute path")
    return f"{found[0]}#{sheet}" if sheet else found[0]


def _as_written(value: Any, depth: int = 0) -> Any:
    """Python's words for a file's `true` and `null` must not reach a command."""
    if isinstance(value, dict) and depth < 2:
        return {key: _as_written(each, depth + 1) for key, each in without_comments(value).items()}
    if isinstance(value, list) and depth < 2:
        return [_as_written(each, depth + 1) for each in value]
    if value is None or isinstance(value, (list, dict)):
        raise ConfigError(f"a value must be text or a number, and one is {json.dumps(value)[:60]}")
    return json.dumps(value) if isinstance(value, bool) else value


def _require_few_enough(count: int, source: str) -> None:
    if count > schema.MAX_TASKS:
        raise SchemaError(f"{source}: task_list: expands to more than the limit of {schema.MAX_TASKS:,} tasks")


def _require_no_placeholder(folder: str, work_dir: Path, where: str) -> None:
    if (found := templates.IN_TEXT.search(folder)) and not (work_dir / folder).is_dir():
        raise ConfigError(f"{where}.task_work_path: nothing fills {found[0]}. Give the task a for_each")


def _matching_folders(work_dir: Path, pattern: str) -> list[str] | None:
    """None if it is a folder's name as it stands."""
    if (work_dir / pattern).is_dir():
        return None
    return sorted(each for each in paths.glob_in(str(work_dir), pattern) if (work_dir / each).is_dir())
