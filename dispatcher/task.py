"""A task: a command, its folder, and its input and output files."""

from __future__ import annotations

import functools
import json
import math
import numbers
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any

from dargs import Argument

from dispatcher.config import profiles, schema, sweeps, units
from dispatcher.config.checking import Checker, plain, with_quoted_paths
from dispatcher.config.file_lists import as_list, as_text, as_tuple, patterns_of
from dispatcher.config.loadable import File, Loadable
from dispatcher.errors import ConfigError
from dispatcher.helpers import paths
from dispatcher.model import NO_FLOW, NO_NEEDS, Flow, JobStatus, Needs, TaskSpec

_fields = functools.cache(schema.task_fields)
_needs_fields = functools.cache(schema.needs_fields)
_LEAVES_ITS_FOLDER = re.compile(r"(\.[/\\]+)*\.\.([/\\]|$)")
_SWITCHES = ("allow_missing", "forward_named", "once")
_new_spec = functools.partial(tuple.__new__, TaskSpec)  # Twice as quick as its own constructor.


class _ListOnDemand:
    """A list of files that most tasks leave empty. It takes no memory until somebody asks for it."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = f"_{name}"

    def __get__(self, task: Task | None, owner: type) -> Any:
        if task is not None and getattr(task, self._name) is None:
            setattr(task, self._name, [])
        return self if task is None else getattr(task, self._name)

    def __set__(self, task: Task, files: Iterable[File] | File | None) -> None:
        setattr(task, self._name, as_list(files))


class Task(Loadable):
    """One shell command, or a list of steps, run in `task_work_path`."""

    task_state: JobStatus | None = None
    expected_time: str | float | None = None
    cpus: int | None = None
    gpus: int | None = None
    resources: Mapping[str, Any] | None = None
    optional_files = _ListOnDemand()
    checkpoint_files = _ListOnDemand()
    remote_inputs = _ListOnDemand()
    remote_outputs = _ListOnDemand()
    after: Sequence[Task | File] = ()
    allow_missing = False
    forward_named = False
    once = False
    _remote_inputs: list[File] | None = None
    _remote_outputs: list[File] | None = None
    _optional_files: list[File] | None = None
    _checkpoint_files: list[File] | None = None
    params: Mapping[str, Any] | None = None

    def __init__(
        self,
        command: str | Sequence[str],
        task_work_path: File,
        forward_files: Iterable[File] | None = None,
        backward_files: Iterable[File] | None = None,
        outlog: File | None = "log",
        errlog: File | None = "err",
        task_name: str | None = None,
        *,
        optional_files: Iterable[File] | None = None,
        checkpoint_files: Iterable[File] | None = None,
        params: Mapping[str, Any] | None = None,
        expected_time: str | float | None = None,
        cpus: int | None = None,
        gpus: int | None = None,
        resources: Mapping[str, Any] | None = None,
        after: Iterable[Task | File] | Task | File | None = None,
        allow_missing: bool = False,
        remote_inputs: Iterable[File] | None = None,
        remote_outputs: Iterable[File] | None = None,
        forward_named: bool = False,
        once: bool = False,
    ) -> None:
        self.command = command
        self.task_work_path = task_work_path
        self.forward_files = as_list(forward_files)
        self.backward_files = as_list(backward_files)
        self.outlog = outlog
        self.errlog = errlog
        self.task_name = task_name
        # What is not given stays the class's, and takes no memory.
        if optional_files is not None:
            self.optional_files = optional_files
        if checkpoint_files is not None:
            self.checkpoint_files = checkpoint_files
        if after:
            self.after = _earlier_tasks(after)
        if allow_missing:
            self.allow_missing = allow_missing
        if remote_inputs:
            self.remote_inputs = remote_inputs
        if remote_outputs:
            self.remote_outputs = remote_outputs
        if forward_named:
            self.forward_named = forward_named
        if once:
            self.once = once
        if params:
            self.params = params
        if not (expected_time is None and cpus is None and gpus is None and resources is None):
            self.expected_time, self.cpus, self.gpus, self.resources = expected_time, cpus, gpus, resources

    @classmethod
    def map(
        cls,
        template: Task | str | Sequence[str],
        inputs: Iterable[File | Mapping[str, Any]] | File | Mapping[str, Any],
        **fields: Any,
    ) -> list[Task]:
        """One task for each folder or parameter set, with `{placeholders}` filled in.

        `template` is a task, or a command with the other arguments of `Task` as keywords. `inputs` may also be the
        path of a table, or a mapping of lists, which stands for their product.
        """
        given: dict[str, Any] = {"command": template}
        if isinstance(template, Task):
            given = {**template.serialize(), "after": _earlier_tasks(template.after)}
        given.update(fields)
        is_a_path = isinstance(inputs, (str, os.PathLike))
        if sweeps.is_a_grid(inputs) or (is_a_path and not os.path.isdir(str(inputs))):
            return cls._for_each(given, inputs)
        if isinstance(inputs, (str, os.PathLike, Mapping)):
            raise ConfigError("Task.map needs a table, or a list of folders or of parameter sets, not a single one")
        return [cls(**each) for each in sweeps.by_position(given, inputs)]

    @classmethod
    def _for_each(cls, template: Mapping[str, Any], given: object) -> list[Task]:
        points = sweeps.points_of(given, template)
        tasks = [cls(**each) for each in sweeps.by_value(template, points)]
        for task, point in zip(tasks, points, strict=True):
            try:
                spec_of(task)
            except ConfigError as error:
                raise ConfigError(f"{point.place}: {error}") from None
        return tasks

    @classmethod
    def load_from_dict(cls, task_dict: Mapping[str, Any], allow_ref: bool = False) -> Task:
        return cls._load(task_dict, allow_ref)

    @classmethod
    def load_from_json(cls, json_file: File, allow_ref: bool = False) -> Task:
        return cls._load_file(json_file, "json", allow_ref)

    @classmethod
    def load_from_yaml(cls, yaml_file: File, allow_ref: bool = False) -> Task:
        return cls._load_file(yaml_file, "yaml", allow_ref)

    @classmethod
    def deserialize(cls, task_dict: Mapping[str, Any]) -> Task:
        return cls.load_from_dict(task_dict)

    @staticmethod
    def arginfo() -> Argument:
        return Argument("task", dict, schema.task_fields())

    def serialize(self) -> dict[str, Any]:
        data = {
            "command": self.command if isinstance(self.command, str) else with_quoted_paths(self.command),
            "task_work_path": os.fspath(self.task_work_path),
            "forward_files": as_text(self.forward_files),
            "backward_files": as_text(self.backward_files),
            "outlog": self.outlog and os.fspath(self.outlog),
            "errlog": self.errlog and os.fspath(self.errlog),
            "task_name": None if self.task_name is None else plain(self.task_name),
        }
        if self._optional_files:
            data["optional_files"] = as_text(self.optional_files)
        if self._checkpoint_files:
            data["checkpoint_files"] = as_text(self.checkpoint_files)
        if self.after:
            data["after"] = [_name_of(each) for each in _earlier_tasks(self.after)]
        for switch in _SWITCHES:
            if getattr(self, switch):
                data[switch] = True
        if self._remote_inputs:
            data["remote_inputs"] = as_text(self.remote_inputs)
        if self._remote_outputs:
            data["remote_outputs"] = as_text(self.remote_outputs)
        if self.params:
            data["params"] = json.loads(_params_of(self))
        if _has_needs(self):
            data.update(_given_needs(self))
        return data

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Task) and self._configuration() == other._configuration()

    def _configuration(self) -> dict[str, Any]:
        """`params` only describe it."""
        return {key: value for key, value in self.serialize().items() if key != "params"}

    def __repr__(self) -> str:
        return f"Task({self.command!r}, {self.task_work_path!r})"

    @classmethod
    def _build(cls, data: object, checker: Checker, path: str) -> Task | None:
        before = len(checker.problems)
        values = checker.mapping(_fields(), data, path, closed=True)
        if len(checker.problems) > before:
            return None
        task = cls(**values)
        try:
            spec_of(task)
        except paths.InRecordFolderError:
            pass  # The submission refuses it, or under the facade passes it over.
        except ConfigError as whole:
            found: dict[str, None] = {}
            for key, value in values.items():  # Each on its own, to name them all.
                folder = values["task_work_path"] if key in ("forward_files", "after") else "."
                try:
                    spec_of(cls(**{"command": "", "task_work_path": folder, key: value}))
                except ConfigError as error:
                    found[str(error)] = None
            for problem in found or [str(whole)]:
                checker.problem(path, problem)
        return task


def _earlier_tasks(given: Any) -> list[Any]:
    return [given] if isinstance(given, Task) else as_list(given)


def _name_of(task: Task | File) -> str:
    if isinstance(task, Task):
        return os.fspath(task.task_work_path) if task.task_name is None else str(task.task_name)
    if not isinstance(task, (str, os.PathLike)):
        raise ConfigError(f"after must hold tasks or their names, got {task!r}")
    return os.fspath(task)


def _log_name(name: File | None, what: str) -> str | None:
    if not name:
        return None
    (path,) = patterns_of([name], what)
    if path == ".":
        raise ConfigError(f"{what} must name a file")
    return path


def spec_of(task: Task, position_of: Callable[[Task], int] = lambda task: 0) -> TaskSpec:
    """The task as it is now, checked and normalised. `position_of` finds those that it comes `after` in the list."""
    given: Any = (task.command, as_tuple(task.forward_files), as_tuple(task.backward_files), task.outlog, task.errlog)
    try:
        shared, outer = _shared_parts(*given)
    except TypeError:  # A list of steps cannot be looked up.
        shared, outer = _shared_parts.__wrapped__(*given)
    folder = paths.normalise(task.task_work_path, "task_work_path")
    name = None if task.task_name is None else str(task.task_name)
    needs = _needs_of(task) if _has_needs(task) else NO_NEEDS
    optional = patterns_of(task.optional_files, "optional_files") if task._optional_files else ()
    checkpoints = patterns_of(task.checkpoint_files, "checkpoint_files") if task._checkpoint_files else ()
    params = _params_of(task) if task.params else ""
    switches = bool(task.forward_named), bool(task.once)
    spec: TaskSpec = _new_spec((folder, *shared, name, (), needs, optional, checkpoints, params, NO_FLOW, *switches))
    has_flow = outer or task.after or task.allow_missing or task._remote_inputs or task._remote_outputs
    return _with_flow(spec, task, outer, position_of) if has_flow else spec


def _with_flow(spec: TaskSpec, task: Task, leaving: Iterable[str], position_of: Callable[[Task], int]) -> TaskSpec:
    if not isinstance(task.allow_missing, bool):
        raise ConfigError(f"allow_missing must be true or false, got {task.allow_missing!r}")
    outer = {paths.pattern_in(*paths.climb(spec.folder, each, "forward_files entry")) for each in leaving}
    after = (
        position_of(each) if isinstance(each, Task) else _from_the_work_dir(spec.folder, _name_of(each))
        for each in _earlier_tasks(task.after)
    )
    staying = patterns_of(task._remote_outputs, "remote_outputs")
    flow = Flow(tuple(sorted(outer)), tuple(after), task.allow_missing, _absolute(task._remote_inputs), staying)
    for name in staying:
        for other in (*spec.results, *spec.logs):
            if paths.covers([name], other) or paths.covers([other], name):
                raise ConfigError(f"the remote output {name} is to stay on the machine, and {other} to come home")
    return spec._replace(outputs=tuple(sorted({*spec.outputs, *staying})) if staying else spec.outputs, flow=flow)


def _from_the_work_dir(folder: str, name: str) -> str:
    return paths.pattern_in(*paths.climb(folder, name, "after")) if _LEAVES_ITS_FOLDER.match(name) else name


def _absolute(files: list[File] | None) -> tuple[str, ...]:
    for each in files or ():
        if not isinstance(each, (str, os.PathLike)) or not os.fspath(each).startswith("/") or "\0" in os.fspath(each):
            raise ConfigError(f"remote_inputs must hold absolute paths on the machine, got {each!r}")
    return tuple(sorted({os.path.normpath(each) for each in files or ()}))


_Words = tuple[str, ...]


@functools.lru_cache(maxsize=64)  # The tasks of a sweep mostly differ in their folder alone.
def _shared_parts(
    command: object, forward: Iterable[File], backward: Iterable[File], outlog: File | None, errlog: File | None
) -> tuple[tuple[_Words, _Words, _Words, str | None, str | None], _Words]:
    """The fields of its spec, and the inputs that leave its folder."""
    quoted = with_quoted_paths(command)
    steps = [quoted] if isinstance(quoted, str) else quoted
    if not isinstance(steps, list) or not steps or not all(isinstance(step, str) for step in steps):
        raise ConfigError(f"command must be text or a list of steps, got {command!r}")
    if any("\0" in step for step in steps):
        raise ConfigError("command holds a NUL character")
    leaving = [each for each in forward if isinstance(each, (str, os.PathLike)) and _LEAVES_ITS_FOLDER.match(str(each))]
    fields = (
        tuple(sys.intern(str(step).replace("\r\n", "\n")) for step in steps),
        patterns_of([each for each in forward if each not in leaving], "forward_files"),
        patterns_of(backward, "backward_files"),
        _log_name(outlog, "outlog"),
        _log_name(errlog, "errlog"),
    )
    return fields, tuple(map(str, leaving))


def _params_of(task: Task) -> str:
    if not isinstance(task.params, Mapping):
        raise ConfigError(f"params must be a mapping, got {task.params!r}")
    return json.dumps({str(key): _as_a_cell(value) for key, value in task.params.items()}, separators=(",", ":"))


def _as_a_cell(value: object) -> object:
    """What JSON cannot hold becomes text."""
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real) and math.isfinite(value):
        return float(value)
    return [_as_a_cell(each) for each in value] if isinstance(value, (list, tuple)) else str(value)


def _has_needs(task: Task) -> bool:
    return not (task.expected_time is None and task.cpus is None and task.gpus is None and task.resources is None)


def _given_needs(task: Task) -> dict[str, Any]:
    """As plain data. What is not set is left out."""
    given = {}
    for key in ("expected_time", "cpus", "gpus", "resources"):
        if (value := getattr(task, key)) is not None:
            given[key] = value.total_seconds() if isinstance(value, timedelta) else plain(value)
    if "resources" in given:
        given["resources"] = profiles.overlay_of(task.resources)
    return given


def _needs_of(task: Task) -> Needs:
    given = _given_needs(task)
    overlay = given.pop("resources", None)
    checker = Checker()
    values = checker.mapping(_needs_fields(), given, "")
    checker.finish()
    cpus = values["cpus"] or (0 if values["gpus"] is None else 1)
    return Needs(profiles.name_of(overlay), units.seconds(values["expected_time"] or 0), cpus, values["gpus"] or 0)
