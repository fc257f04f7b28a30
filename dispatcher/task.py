"""A task: a command, its folder, and its input and output files."""

from __future__ import annotations

import functools
import json
import math
import numbers
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any

from dargs import Argument

from dispatcher.config import profiles, schema, units
from dispatcher.config.checking import Checker, plain, with_quoted_paths
from dispatcher.config.loadable import File, Loadable
from dispatcher.config.templates import fill_all
from dispatcher.errors import ConfigError
from dispatcher.helpers import paths
from dispatcher.model import NO_NEEDS, JobStatus, Needs, TaskSpec

_fields = functools.cache(schema.task_fields)
_needs_fields = functools.cache(schema.needs_fields)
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
        if params:
            self.params = params
        if not (expected_time is None and cpus is None and gpus is None and resources is None):
            self.expected_time, self.cpus, self.gpus, self.resources = expected_time, cpus, gpus, resources

    @classmethod
    def map(
        cls, template: Task | str | Sequence[str], inputs: Iterable[File | Mapping[str, Any]], **fields: Any
    ) -> list[Task]:
        """One task for each folder or parameter set, with `{placeholders}` filled in.

        `template` is a task, or a command with the other arguments of `Task` as keywords.
        """
        given = template.serialize() if isinstance(template, Task) else {"command": template}
        return [cls(**each) for each in fill_all({**given, **fields}, inputs)]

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
            "forward_files": _as_text(self.forward_files),
            "backward_files": _as_text(self.backward_files),
            "outlog": self.outlog and os.fspath(self.outlog),
            "errlog": self.errlog and os.fspath(self.errlog),
            "task_name": None if self.task_name is None else plain(self.task_name),
        }
        if self._optional_files:
            data["optional_files"] = _as_text(self.optional_files)
        if self._checkpoint_files:
            data["checkpoint_files"] = _as_text(self.checkpoint_files)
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
        except ConfigError:
            for key, value in values.items():  # Each on its own, to name them all.
                try:
                    spec_of(cls(**{"command": "", "task_work_path": ".", key: value}))
                except ConfigError as error:
                    checker.problem(path, str(error))
        return task


def as_list(files: Iterable[File] | File | None) -> list[File]:
    if type(files) is list:  # The usual case, without the slower checks below.
        return files.copy()
    if files is None:
        return []
    if isinstance(files, (str, os.PathLike)):
        return [files]
    if not isinstance(files, Iterable):
        raise ConfigError(f"expected a list of files, got {files!r}")
    return list(files)


def _as_text(files: Iterable[File]) -> list[str]:
    listed: list[Any] = as_list(files)
    for each in listed:
        if type(each) is not str:
            return [*map(os.fspath, listed)]
    return listed


def _as_tuple(files: Iterable[File] | File | None) -> tuple[Any, ...]:
    return tuple(files if type(files) is list else as_list(files))


def patterns_of(files: Iterable[File] | File | None, what: str) -> tuple[str, ...]:
    listed = _as_tuple(files)
    try:
        return _patterns(listed, what)
    except TypeError:  # It holds something that cannot be hashed.
        raise ConfigError(f"{what} must hold paths, got {list(listed)!r}") from None


@functools.lru_cache(maxsize=64)  # A sweep repeats the same few lists; they also share memory this way.
def _patterns(files: tuple[File, ...], what: str) -> tuple[str, ...]:
    if "" in files:
        raise ConfigError(f"{what} has an empty entry")
    return tuple(sorted({paths.normalise(each, f"{what} entry") for each in files}))


def _log_name(name: File | None, what: str) -> str | None:
    if not name:
        return None
    (path,) = patterns_of([name], what)
    if path == ".":
        raise ConfigError(f"{what} must name a file")
    return path


def spec_of(task: Task) -> TaskSpec:
    """The task as it is now, checked and normalised."""
    given: Any = (task.command, _as_tuple(task.forward_files), _as_tuple(task.backward_files), task.outlog, task.errlog)
    try:
        shared = _shared_parts(*given)
    except TypeError:  # A list of steps cannot be looked up.
        shared = _shared_parts.__wrapped__(*given)
    folder = paths.normalise(task.task_work_path, "task_work_path")
    name = None if task.task_name is None else str(task.task_name)
    needs = _needs_of(task) if _has_needs(task) else NO_NEEDS
    optional = patterns_of(task.optional_files, "optional_files") if task._optional_files else ()
    checkpoints = patterns_of(task.checkpoint_files, "checkpoint_files") if task._checkpoint_files else ()
    params = _params_of(task) if task.params else ""
    return _new_spec((folder, *shared, name, (), needs, optional, checkpoints, params))


_Words = tuple[str, ...]


@functools.lru_cache(maxsize=64)  # The tasks of a sweep mostly differ in their folder alone.
def _shared_parts(
    command: object, forward: Iterable[File], backward: Iterable[File], outlog: File | None, errlog: File | None
) -> tuple[_Words, _Words, _Words, str | None, str | None]:
    quoted = with_quoted_paths(command)
    steps = [quoted] if isinstance(quoted, str) else quoted
    if not isinstance(steps, list) or not steps or not all(isinstance(step, str) for step in steps):
        raise ConfigError(f"command must be text or a list of steps, got {command!r}")
    if any("\0" in step for step in steps):
        raise ConfigError("command holds a NUL character")
    return (
        tuple(sys.intern(str(step).replace("\r\n", "\n")) for step in steps),
        patterns_of(forward, "forward_files"),
        patterns_of(backward, "backward_files"),
        _log_name(outlog, "outlog"),
        _log_name(errlog, "errlog"),
    )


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
