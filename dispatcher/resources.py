"""What each job asks for, and the environment that its tasks run in."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from dargs import Argument, Variant

from dispatcher.config import legacy, plugins, schema, units
from dispatcher.config.checking import (
    Checker,
    Option,
    ShellText,
    misspells_a_vital_key,
    plain,
    require_plain,
    suggestion,
    with_quoted_paths,
)
from dispatcher.config.defaults import OURS, Defaults
from dispatcher.config.loadable import File, Loadable, without_comments
from dispatcher.helpers.digests import fingerprint

_fields = functools.cache(schema.resources_fields)
# Besides those two themselves, the keys that bear on how much memory and time a job needs.
_ALLOCATION = (
    "number_node", "cpu_per_node", "gpu_per_node", "queue_name", "group_size", "para_deg",
    "custom_flags",
)  # fmt: skip


class _Stated:
    """Knows the keys that it was given, which a value equal to the default does not show."""

    _stated: frozenset[str]
    _stated_strategy: frozenset[str]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        new = super().__new__(cls)
        by_position = list(inspect.signature(cls.__init__).parameters)[1 : len(args) + 1] if args else []
        new._note_stated({**dict.fromkeys(by_position), **kwargs})
        return new

    def _note_stated(self, given: Mapping[str, Any]) -> None:
        strategy = given.get("strategy")
        self._stated = frozenset(given)
        self._stated_strategy = frozenset(strategy if isinstance(strategy, Mapping) else ())


class Resources(Loadable, _Stated):
    """The request of one job. The keys are described in docs/configuration.md."""

    number_node: int
    cpu_per_node: int
    gpu_per_node: int
    queue_name: str
    pool: bool
    group_size: int
    custom_flags: list[str]
    strategy: dict[str, Any]
    para_deg: int
    module_unload_list: list[str]
    module_purge: bool
    module_list: list[str]
    source_list: list[str]
    envs: dict[str, Any]
    container: str | dict[str, Any] | None
    prepend_script: list[str]
    append_script: list[str]
    wait_time: float
    walltime: str | None
    memory: str | None
    account: str | None
    max_jobs: int | None
    task_timeout: str | float | None
    queue_timeout: str | float | None
    warn_before: str | float | None
    warn_signal: str
    linger: str | float
    kwargs: dict[str, Any]
    _has_no_group_size = False

    def __init__(
        self,
        number_node: int = 1,
        cpu_per_node: int = 1,
        gpu_per_node: int = 0,
        queue_name: str = "",
        group_size: int | None = 1,
        *,
        pool: bool = False,
        custom_flags: Sequence[str] | None = None,
        strategy: Mapping[str, Any] | None = None,
        para_deg: int = 1,
        module_unload_list: Sequence[str] | None = None,
        module_purge: bool = False,
        module_list: Sequence[str] | None = None,
        source_list: Sequence[str] | None = None,
        envs: Mapping[str, Any] | None = None,
        prepend_script: Sequence[str] | None = None,
        append_script: Sequence[str] | None = None,
        wait_time: float = 0,
        walltime: str | None = None,
        memory: str | None = None,
        account: str | None = None,
        max_jobs: int | None = None,
        task_timeout: str | float | None = None,
        queue_timeout: str | float | None = None,
        warn_before: str | float | None = None,
        warn_signal: str = "USR1",
        container: File | Mapping[str, Any] | None = None,
        linger: str | float = "1m",
        **kwargs: Any,
    ) -> None:
        kwargs.pop("batch_type", None)
        given = {
            "number_node": number_node,
            "cpu_per_node": cpu_per_node,
            "gpu_per_node": gpu_per_node,
            "queue_name": queue_name,
            "pool": pool,
            "group_size": group_size,
            "custom_flags": custom_flags,
            "strategy": strategy,
            "para_deg": para_deg,
            "module_unload_list": module_unload_list,
            "module_purge": module_purge,
            "module_list": module_list,
            "source_list": source_list,
            "envs": envs,
            "container": container,
            "prepend_script": prepend_script,
            "append_script": append_script,
            "wait_time": wait_time,
            "walltime": walltime,
            "memory": memory,
            "account": account,
            "max_jobs": max_jobs,
            "task_timeout": task_timeout,
            "queue_timeout": queue_timeout,
            "warn_before": warn_before,
            "warn_signal": getattr(warn_signal, "name", warn_signal),  # It may be one of `signal.Signals`.
            "linger": linger,
            "kwargs": {**(kwargs.pop("kwargs", None) or {}), **kwargs},
        }
        checker = Checker(defaults=self._defaults)
        values = _check(given, checker, "resources")
        checker.finish()
        self._has_no_group_size = values["group_size"] is None
        vars(self).update(values, group_size=1 if self._has_no_group_size else values["group_size"])

    @classmethod
    def load_from_dict(cls, resources_dict: Mapping[str, Any], allow_ref: bool = False) -> Resources:
        return cls._load(resources_dict, allow_ref)

    @classmethod
    def load_from_json(cls, json_file: File) -> Resources:
        return cls._load_file(json_file, "json")

    @classmethod
    def load_from_yaml(cls, yaml_file: File) -> Resources:
        return cls._load_file(yaml_file, "yaml")

    @classmethod
    def deserialize(cls, resources_dict: Mapping[str, Any]) -> Resources:
        return cls(**resources_dict)

    @staticmethod
    def arginfo(detail_kwargs: bool = True) -> Argument:
        fields = schema.resources_fields()
        if not detail_kwargs:
            named = Option("batch_type", str, None, "Accepted; the machine's `batch_type` decides.")
            return Argument("resources", dict, [*fields, named])
        doc = "Options of this machine type."
        choices = [Argument("any", dict, [Option("kwargs", dict, {}, doc)])]
        for name, machine in plugins.installed(plugins.MACHINES).items():
            options = Option("kwargs", dict, {}, doc, fields=machine.option_fields())
            choices.append(Argument(name, dict, [options], alias=[name.lower()]))
        variant = Variant("batch_type", choices, optional=True, default_tag="any", doc="Selects `kwargs`.")
        return Argument("resources", dict, [each for each in fields if each.name != "kwargs"], [variant])

    def serialize(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in _fields()}
        shell_texts = {
            field.name: with_quoted_paths(values[field.name]) for field in _fields() if isinstance(field, ShellText)
        }
        if self.fills_a_job:
            values["group_size"] = None
        return dict(plain({**values, **shell_texts}))

    @property
    def fills_a_job(self) -> bool:
        """Whether `group_size` was left out, so that a job gets as many tasks as it runs at once."""
        return self._has_no_group_size and self.group_size == 1

    @property
    def slots(self) -> int:
        """How many tasks without `cpus` or `gpus` a job runs at once."""
        return self.para_deg * (self.gpu_per_node if self.strategy["if_cuda_multi_devices"] else 1)

    @property
    def walltime_seconds(self) -> int | None:
        return None if self.walltime is None else units.walltime(self.walltime)

    @property
    def memory_mib(self) -> int | None:
        return None if self.memory is None else units.mebibytes(self.memory)

    def __repr__(self) -> str:
        return f"Resources(queue_name={self.queue_name!r}, group_size={self.group_size})"

    @classmethod
    def _build(cls, data: object, checker: Checker, path: str) -> Resources | None:
        before = len(checker.problems)
        if legacy.refuse(legacy.RESOURCES, "group_size", data, checker, path):
            return None
        values = _check(data, checker, path)
        if len(checker.problems) > before:
            return None
        envs = {name: value for name, value in values["envs"].items() if schema.is_variable(name)}
        built = cls(
            **{
                **values,
                "envs": {name: "" if value is None else value for name, value in envs.items()},
                "kwargs": without_comments(values["kwargs"]),
            }
        )
        built._note_stated(data if isinstance(data, Mapping) else {})
        return built


def _check(data: object, checker: Checker, path: str) -> dict[str, Any]:
    before = len(checker.problems)
    values = checker.mapping(_fields(), data, path, foreign=["batch_type"])
    if len(checker.problems) > before:
        return values
    strategy, where = values["strategy"], f"{path}.strategy".lstrip(".")
    if strategy["if_cuda_multi_devices"] and (values["gpu_per_node"] < 1 or values["number_node"] != 1):
        checker.problem(f"{where}.if_cuda_multi_devices", "needs gpu_per_node of 1 or more and number_node of 1")
    for key in ("memory", "walltime"):
        if strategy[f"{key}_factor"] > 1 and values[key] is None:
            checker.problem(f"{where}.{key}_factor", f"needs {key} to start from")
    warning, walltime = values["warn_before"], values["walltime"]
    if warning and walltime and units.seconds(warning) >= units.walltime(walltime):
        checker.problem(f"{path}.warn_before".lstrip("."), f"must be shorter than the walltime of {walltime}")
    values["container"] = _container(values["container"], checker, f"{path}.container".lstrip("."))
    for name, value in values["envs"].items():  # As text now, so that the record can hold any value.
        values["envs"][name] = (
            ["" if each is None else str(each) for each in value] if isinstance(value, list) else _as_variable(value)
        )
    return values


def _container(given: str | dict[str, Any] | None, checker: Checker, path: str) -> str | dict[str, Any] | None:
    """Each meaning has one form, as it is part of the environment's digest. An empty text means none."""
    if given is None or (isinstance(given, str) and not given.strip()):
        return None
    values = checker.mapping(schema.container_fields(), {"image": given} if isinstance(given, str) else given, path)
    image = (values.get("image") or "").strip()
    return {"image": image, "options": values["options"]} if values.get("options") else image


def _as_variable(value: object) -> object:
    return value if value is None or isinstance(value, (str, int, float)) else str(value)


def checked_for(
    resources: Resources, options: Sequence[Argument], quiet: bool = False, defaults: Defaults = OURS
) -> Resources:
    """A checked copy whose `kwargs` hold every option of one machine type.

    Other keys stay, for header templates; without a template, each gets a warning, or is a slip.
    """
    result = Resources.deserialize(resources.serialize())
    checker = Checker(defaults=defaults)
    known = {name: field for field in (*options, *_fields()) for name in (field.name, *field.alias)}
    for key in result.kwargs:
        if not quiet and getattr(known.get(key), "vital", False) and known[key] not in options:
            checker.slip(f"resources.kwargs.{key}", "has no effect here: put it in the resources themselves")
        elif not quiet and key not in known and not result.strategy["customized_script_header_template_file"]:
            say = checker.slip if misspells_a_vital_key(key, known) else checker.warn
            say(f"resources.kwargs.{key}", f"this machine has no such option{suggestion(key, known)}")
    result.kwargs.update(checker.mapping(options, result.kwargs, "resources.kwargs", foreign=result.kwargs))
    checker.finish()
    require_plain(result.kwargs, "resources.kwargs")
    return result


def allocation_digest(serialized: Mapping[str, Any]) -> str:
    """Equal for resources that ask the same of a job. What a factor was applied to counts only while this stays."""
    factors = [serialized["strategy"][key] for key in ("memory_factor", "walltime_factor")]
    walltime, memory = serialized["walltime"], serialized["memory"]
    amounts = [walltime and units.walltime(walltime), memory and units.mebibytes(memory)]
    return fingerprint([factors, amounts, [serialized[key] for key in _ALLOCATION]], 8)
