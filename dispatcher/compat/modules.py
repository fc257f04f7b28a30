"""dpdispatcher's import paths."""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import NoReturn

from dispatcher import DispatcherError, Job, JobStatus, RemoteError, __version__
from dispatcher.compat import logger
from dispatcher.compat.by_hash import handle_submission
from dispatcher.compat.configs import Resources, Task
from dispatcher.compat.machine import Machine
from dispatcher.compat.saved import record
from dispatcher.compat.submission import Submission


class _OpenAPIJob:
    """APEX wraps this method, to mend replies that only the Bohrium SDK would have got. Nothing here calls it."""

    def detail(self, job_id: object, *args: object, **kwargs: object) -> NoReturn:
        raise DispatcherError("the Bohrium SDK is not used here; `dispatcher status --refresh` shows a job's state")


def fill(package: ModuleType) -> None:
    classes = {each.__name__: each for each in (Job, Machine, Resources, Submission, Task)}
    vars(package).update(classes, __version__=f"1.1.0+dispatcher.{__version__}", __all__=list(classes))
    contents: dict[str, dict[str, object]] = {
        "submission": dict(classes),
        "machine": {"Machine": Machine},
        "dlog": logger.take_over(),
        "arginfo": {"machine_dargs": Machine.arginfo, "resources_dargs": Resources.arginfo, "task_dargs": Task.arginfo},
        "entrypoints": {},
        "entrypoints.submission": {"handle_submission": handle_submission},
        "contexts": {},
        "contexts.openapi_context": {"Job": _OpenAPIJob},
        "utils": {},
        "utils.job_status": {"JobStatus": JobStatus},
        "utils.record": {"record": record},
        "utils.dpcloudserver": {},
        "utils.dpcloudserver.client": {"RequestInfoException": RemoteError},
        "dpcloudserver": {},
        "dpcloudserver.client": {"RequestInfoException": RemoteError},
    }
    for path, members in contents.items():
        name = f"{package.__name__}.{path}"
        module = sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=not members))
        vars(module).update(members)
        parent, _, child = name.rpartition(".")
        setattr(sys.modules[parent], child, module)
