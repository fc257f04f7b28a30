"""Machines and contexts with the members that workflow code reaches for."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Mapping
from typing import Any

import dispatcher
from dispatcher.compat.saved import record
from dispatcher.config import plugins
from dispatcher.config.defaults import FACADE
from dispatcher.config.loadable import File
from dispatcher.contexts.base import Context, ShellContext
from dispatcher.errors import DispatcherError
from dispatcher.machines.scheduler import CommandMachine
from dispatcher.model import Run
from dispatcher.script import layout


@functools.cache
def _with(extra: type, kind: type) -> Any:
    """A plug-in's class with the old members added, under the plug-in's own name."""
    return type(kind.__name__, (extra, kind), {"__module__": kind.__module__})


class OldContext(Context):
    machine: dispatcher.Machine
    init_local_root: str
    init_remote_root: str | None
    _latest: tuple[Run, str] | None = None  # The run and the tree of the latest submission's tasks.

    @property
    def remote_root(self) -> str | None:
        if self._latest is None or not isinstance(self, ShellContext):
            return self.configured_root
        run, tree = self._latest
        try:
            return self.tree_path(run, tree)
        except DispatcherError:  # Only the host can make the path absolute, and it is out of reach.
            return f"{self.configured_root}/{run.id}/{layout.tree(tree)}"

    @remote_root.setter
    def remote_root(self, path: str | None) -> None:
        vars(self)["remote_root"], self._latest = path, None

    @property
    def configured_root(self) -> str | None:
        root: str | None = vars(self)["remote_root"]  # The plug-in's own attribute, which the property above hides.
        return root

    @property
    def temp_local_root(self) -> str:
        return self.local_root

    @temp_local_root.setter
    def temp_local_root(self, path: File) -> None:
        self.local_root = os.path.abspath(path)

    @property
    def temp_remote_root(self) -> str | None:
        return self.configured_root

    @temp_remote_root.setter
    def temp_remote_root(self, path: File) -> None:
        self.remote_root = os.path.abspath(path) if self.nearby else os.fspath(path)
        if "_facts" in vars(self):  # SSH has asked the host about the old root.
            vars(self)["_facts"] = None

    def point_at(self, run: Run, tree: str) -> None:
        """Make `remote_root` name a tree. Other plug-ins than these read that attribute for the configured root."""
        is_built_in = type(self).__name__ in ("LocalContext", "LazyLocalContext", "SSHContext")
        if is_built_in and isinstance(self.machine, CommandMachine):
            self._latest = run, tree

    def read_file(self, fname: str) -> str:
        """Only `<submission hash>.json`. The machine in it is this one, which has the credentials."""
        return json.dumps({**record.read(fname.removesuffix(".json")), "machine": self.machine.serialize()})


class Machine(dispatcher.Machine):
    _defaults = FACADE

    def __new__(cls, batch_type: str | None = None, *args: Any, **kwargs: Any) -> Any:
        return object.__new__(
            _with(Machine, plugins.load(plugins.MACHINES, batch_type or "Shell")) if cls is Machine else cls
        )

    def __init_subclass__(cls) -> None:
        if cls.__bases__ == (Machine,):
            raise DispatcherError(f"{cls.__name__} subclasses dpdispatcher's Machine; port it as in docs/plugins.md")

    def __init__(
        self, batch_type: Any = None, context_type: Any = None, local_root: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        super().__init__(batch_type, context_type, local_root, *args, **kwargs)
        context: Any = self.context
        if not isinstance(context, OldContext):
            context.__class__ = _with(OldContext, context.__class__)
            context.init_local_root, context.init_remote_root = local_root or context.local_root, context.remote_root
        context.machine = self

    @classmethod
    def load_from_dict(cls, machine_dict: Mapping[str, Any], allow_ref: bool = False) -> dispatcher.Machine:
        return Machine._load(machine_dict, allow_ref)

    @classmethod
    def load_from_json(cls, json_path: File) -> dispatcher.Machine:
        return Machine._load_file(json_path, "json")

    @classmethod
    def load_from_yaml(cls, yaml_path: File) -> dispatcher.Machine:
        return Machine._load_file(yaml_path, "yaml")

    def get_exit_code(self, job: dispatcher.Job) -> int | None:
        """That of the job's first failed task, or 0 once all have succeeded."""
        of_service = getattr(self, "exit_code", None)
        if of_service and job.job_id and self.remote_profile.get("ignore_exit_code"):  # Then only Bohrium knows.
            code: int | None = of_service(job.job_id)
            return code
        return job._exit_code

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuilt, (self.serialize(),)


def _rebuilt(config: dict[str, Any]) -> Machine:
    return Machine(**config)
