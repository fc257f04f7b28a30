"""From the files and folders on a command line to objects."""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click

from dispatcher import JobRecord, Machine, Resources, Submission
from dispatcher.config import profiles, reading
from dispatcher.config.checking import Checker
from dispatcher.engine.resume.identity import describe
from dispatcher.errors import ConfigError
from dispatcher.loading import addresses, machine_list, starters, submission_file
from dispatcher.record.naming import Names, UnknownNameError
from dispatcher.record.rows import JobState, TaskState
from dispatcher.record.values import Ending

S = TypeVar("S", bound=Submission)


def submission(file: str, machines: Sequence[str], resources: str | None, allow_ref: bool, kind: type[S]) -> S:
    given: dict[str, Any] = {
        "defaults": kind._defaults,
        "machine": part(Machine, machines[0], allow_ref) if len(machines) == 1 else None,
        "machines": several(machines, allow_ref) if machines[1:] else (),
        "resources": part(Resources, resources, allow_ref) if resources else None,
    }
    if file.endswith(".py"):
        from dispatcher.loading import script_file

        return kind(**script_file.arguments(file, allow_ref=allow_ref, **given))
    loaded = kind(
        **submission_file.arguments(reading.read(file, defaults=kind._defaults), file, allow_ref=allow_ref, **given)
    )
    for machine in [each.machine for each in loaded.machines] or [loaded.machine]:
        _require_filled(machine, loaded.resources)
    return loaded


def several(machines: Sequence[str], allow_ref: bool) -> list[machine_list.Entry]:
    """Each file may have resources beside its machine."""
    entries = []
    for word in machines:
        data = addresses.machine_of(word) or reading.resolve_refs(reading.read(word), allow_ref, Path(word).parent)
        own = data.get("resources") if isinstance(data, dict) else None
        name = Path(word).stem if os.path.isfile(word) else None
        is_unique = sum(Path(each).stem == name for each in machines) == 1
        entries.append(
            machine_list.Entry(machine_and_resources(word, None, allow_ref)[0], own, name if is_unique else None)
        )
    return entries


def all_to_check(machine: str, resources: str | None, allow_ref: bool) -> list[tuple[str, Machine, Resources | None]]:
    """With its label, if the file has `machines`."""
    data = addresses.machine_of(machine) or reading.resolve_refs(reading.read(machine), allow_ref, Path(machine).parent)
    if not (isinstance(data, dict) and isinstance(data.get("machines"), list)):
        return [("", *machine_and_resources(machine, resources, allow_ref))]
    checker = Checker(machine)
    entries = machine_list.from_data(data["machines"], checker)
    checker.finish()
    base = part(Resources, resources or machine, allow_ref) if resources or "resources" in data else Resources()
    return [
        (label, each, Resources.deserialize(profiles.lay_over(base.serialize(), overlay)))
        for each, label, overlay in machine_list.labelled(entries)
    ]


def _require_filled(machine: Machine, resources: Resources | None) -> None:
    if left := starters.unfilled([machine.serialize(), resources and resources.serialize()]):
        raise ConfigError(f"fill in the starter's placeholders first: {', '.join(left)}")


def machine_and_resources(
    machine: str, resources: str | None, allow_ref: bool = False
) -> tuple[Machine, Resources | None]:
    data = addresses.machine_of(machine) or reading.read(machine)
    if resources is None and isinstance(data, dict) and "resources" in data:
        resources = machine
    loaded = part(Machine, machine, allow_ref), part(Resources, resources, allow_ref) if resources else None
    _require_filled(*loaded)
    return loaded


def part(kind: type[Machine] | type[Resources], file: str, allow_ref: bool = False) -> Any:
    """From a file of its own, or from one that holds it under its name."""
    data, key = (kind is Machine and addresses.machine_of(file)) or reading.read(file), kind.__name__.lower()
    if isinstance(data, dict) and isinstance(data.get(key), dict) and "group_size" not in data:
        return kind._load(data[key], allow_ref, file, key)
    if kind is Machine and isinstance(data, dict) and "task_list" in data:
        raise ConfigError(f"{file} has no machine: give the machine's own file, as in `check machine.json {file}`")
    return kind._load(data, allow_ref, file)


def records(
    folder: str, machine: str | None, run_name: str | None, connects: bool = True, recursive: bool = False
) -> list[JobRecord]:
    found = JobRecord.find(folder, part(Machine, machine) if machine else None, name=run_name, recursive=recursive)
    if connects and not machine and sys.stdin is not None and sys.stdin.isatty():
        for record in found:
            _ask_for_secrets(record)
    return found


def owners(candidates: list[JobRecord], names: Iterable[str]) -> dict[JobRecord, list[str]]:
    """The record that each name of a task or job belongs to. One that fits several is refused."""
    known = {record: Names(record._state) for record in candidates}
    found: dict[JobRecord, list[str]] = {}
    for name in names:
        meanings: dict[JobRecord, TaskState | JobState] = {}
        errors = []
        for record, in_record in known.items():
            try:
                meanings[record] = in_record.find(name)
            except UnknownNameError as error:
                errors.append(error)
        if not meanings:
            raise errors[-1]
        if len(meanings) > 1:
            choices = (f"  {_choice(record, each)}" for record, each in meanings.items())
            raise ConfigError("\n".join([f"{name} fits several runs of this work dir. Add one of:", *choices]))
        found.setdefault(next(iter(meanings)), []).append(name)
    return found


def _choice(record: JobRecord, found: TaskState | JobState) -> str:
    what = describe(found.spec) if isinstance(found, TaskState) else f"job {found.id}"
    return f"--name {shlex.quote(record.name or record.path.stem)}    for {what}"


def _ask_for_secrets(record: JobRecord) -> None:
    state = record._state
    if state.settings is None or (not state.open_runs and state.ending is Ending.COMPLETE):
        return
    config = state.settings.machine
    answers = {
        key: click.prompt(f"{key} (or set ${value['env']})", hide_input=True, err=True)
        for key, value in config["remote_profile"].items()
        if isinstance(value, dict) and set(value) == {"env"} and value["env"] not in os.environ
    }
    if answers:
        record.machine = Machine.deserialize({**config, "remote_profile": {**config["remote_profile"], **answers}})
