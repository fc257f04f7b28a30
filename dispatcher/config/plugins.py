"""Finding machine and context types by name, through entry points."""

from __future__ import annotations

import functools
import importlib
import re
from types import ModuleType
from typing import TYPE_CHECKING, Any

from dispatcher.config.checking import UnknownTypeError, suggestion
from dispatcher.errors import ConfigError
from dispatcher.helpers import log

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

MACHINES = "dispatcher.machines"
CONTEXTS = "dispatcher.contexts"


def _spelling(name: str) -> str:
    return re.sub(r"[-_\s]", "", name.lower()).removesuffix("context")


@functools.cache
def _entry_points() -> dict[str, dict[str, EntryPoint]]:
    from importlib.metadata import entry_points

    everything = entry_points()
    return {
        group: {_spelling(entry.name): entry for entry in everything.select(group=group)}
        for group in (MACHINES, CONTEXTS)
    }


def names(group: str) -> list[str]:
    """Every installed type's name, aliases included."""
    return sorted(entry.name for entry in _entry_points()[group].values())


def load(group: str, name: object) -> Any:
    entry = _entry_points()[group].get(_spelling(name)) if isinstance(name, str) else None
    if entry is None:
        key = "batch_type" if group == MACHINES else "context_type"
        known = names(group)
        raise UnknownTypeError(
            f"{key}: {name!r} is not known{suggestion(str(name), known)}; the types are {', '.join(known)}"
        )
    return entry.load()


def installed(group: str) -> dict[str, Any]:
    """Every type by name. One broken plug-in does not keep the others from being described."""
    found = {}
    for name in names(group):
        try:
            found[name] = load(group, name)
        except ImportError as error:
            log.warn(f"the plug-in {name} cannot be loaded: {error}")
    return found


def require(module: str, extra: str) -> ModuleType:
    """Import an SDK that comes with an extra."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(
            f"this machine needs {module} ({error}): pip install 'resumable-dispatcher[{extra}]'"
        ) from None
