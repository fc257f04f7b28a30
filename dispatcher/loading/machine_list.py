"""`machines`: each entry is a machine, with what it lays over the submission's resources."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from dispatcher.config import profiles, schema
from dispatcher.config.checking import Checker
from dispatcher.errors import ConfigError
from dispatcher.machines.base import Machine
from dispatcher.resources import Resources

Overlay = Resources | Mapping[str, Any] | None


class Entry(NamedTuple):
    machine: Machine
    resources: Overlay = None
    name: str | None = None

    @property
    def overlay(self) -> dict[str, Any]:
        """Of a `Resources`, what it was given and what is not as by default."""
        if not isinstance(self.resources, Resources):
            return profiles.overlay_of(self.resources or {})
        values = self.resources.serialize()
        changed = beyond(Resources().serialize(), values)
        given = _picked(values["strategy"], self.resources._stated_strategy - set(profiles.OF_THE_RUN))
        if strategy := {**given, **changed.get("strategy", {})}:
            changed["strategy"] = strategy
        return profiles.overlay_of({**_picked(values, self.resources._stated - {"strategy"}), **changed})


def _picked(values: Mapping[str, Any], keys: frozenset[str]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key in keys and value is not None}


def beyond(defaults: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    changed = {key: value for key, value in values.items() if value != defaults.get(key)}
    return (
        {**changed, "strategy": beyond(defaults["strategy"], changed["strategy"])} if "strategy" in changed else changed
    )


def entries_of(given: Iterable[Any]) -> list[Entry]:
    entries = []
    for number, each in enumerate(given):
        if isinstance(each, Mapping) and each.keys() <= set(Entry._fields) and "machine" in each:
            each = Entry(**each)
        entry = Entry(*each) if isinstance(each, (tuple, list)) and 0 < len(each) <= len(Entry._fields) else Entry(each)
        if not isinstance(entry.machine, Machine):
            raise ConfigError(f"machines[{number}] must be a Machine, or a pair of one and its resources")
        entries.append(entry)
    return entries


def from_data(items: Iterable[object], checker: Checker) -> list[Entry]:
    entries = []
    for number, item in enumerate(items):
        values = checker.mapping(schema.site_fields(), item, path := f"machines[{number}]", closed=True)
        if values.get("machine") and (machine := Machine._build(values["machine"], checker, f"{path}.machine")):
            entries.append(Entry(machine, values["resources"], values["name"]))
    return entries


def to_data(entry: Entry) -> dict[str, Any]:
    return {"machine": entry.machine.serialize(redact=True), "resources": entry.overlay, "name": entry.name}


def labelled(entries: Iterable[Entry]) -> list[tuple[Machine, str, dict[str, Any]]]:
    """Without a name, one is called by its host or its type, and its queue."""
    found, seen = list[tuple[Machine, str, dict[str, Any]]](), Counter[str]()
    for entry in entries:
        overlay, host = entry.overlay, entry.machine.context.remote_profile.get("hostname")
        label = entry.name or "/".join(filter(None, [host or type(entry.machine).__name__, overlay.get("queue_name")]))
        seen[label] += 1
        if entry.name and seen[label] > 1:
            raise ConfigError(f"two machines are called {label!r}")
        if any(machine.address == entry.machine.address and other == overlay for machine, _, other in found):
            raise ConfigError(f"machines has {label} twice, with the same resources")
        found.append((entry.machine, label + f"#{seen[label]}" * (seen[label] > 1), overlay))
    return found
