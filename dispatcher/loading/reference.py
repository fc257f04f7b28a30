"""The schemas for people and for editors. `python -m dispatcher.loading.reference` prints the reference page."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from typing import Any, get_origin

from dargs import Argument

from dispatcher.config import plugins, schema, templates
from dispatcher.config.checking import describe
from dispatcher.errors import ConfigError

_JSON_TYPES: dict[Any, str] = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    dict: "object",
    list: "array",
}


def _types(group: str) -> dict[Any, list[str]]:
    """Each installed class with its names, its own first."""
    found: dict[Any, list[str]] = {}
    for name, kind in plugins.installed(group).items():
        names = found.setdefault(kind, [kind.__name__])
        if name != kind.__name__:
            names.append(name)
    return dict(sorted(found.items(), key=lambda item: item[1]))


def json_schema(kind: str) -> dict[str, Any]:
    machines, contexts = _types(plugins.MACHINES), _types(plugins.CONTEXTS)
    task, resources, machine = map(_object, (schema.task_fields(), schema.resources_fields(), schema.machine_fields()))
    resources["properties"]["kwargs"].update(_object(each for kind in machines for each in kind.option_fields()))
    profile = _object(each for kind in (*machines, *contexts) for each in kind.profile_fields())
    machine["properties"]["remote_profile"].update(profile, required=[])
    resources["properties"]["kwargs"]["required"] = []
    for key, types in (("batch_type", machines), ("context_type", contexts)):
        # Examples, not an enum: any letter case is right.
        machine["properties"][key]["examples"] = [name for names in types.values() for name in names]
    submission = _object(schema.submission_fields())
    submission["properties"]["machine"].update(machine)
    submission["properties"]["resources"].update(resources)
    site = _object(schema.site_fields())
    site["properties"]["machine"].update(machine)
    site["properties"]["resources"].update(resources)
    submission["properties"]["machines"]["items"] = site
    in_a_list = _object([*schema.task_fields(), schema.for_each_field()])
    for key in templates.NUMBERS:  # For a placeholder.
        in_a_list["properties"][key]["type"] = sorted({*in_a_list["properties"][key]["type"], "string"})
    in_a_list.update(required=["command"], anyOf=[{"required": ["task_work_path"]}, {"required": ["for_each"]}])
    submission["properties"]["task_list"]["items"] = in_a_list
    schemas = {"submission": submission, "machine": machine, "resources": resources, "task": task}
    if kind not in schemas:
        raise ConfigError(f"there is no schema for {kind!r}; there are {', '.join(schemas)}")
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": f"dispatcher {kind}", **schemas[kind]}


def _object(fields: Iterable[Argument]) -> dict[str, Any]:
    properties: dict[str, Any] = {}
    required = []
    for field in fields:
        types = {_JSON_TYPES.get(get_origin(each) or each, "null") for each in field.dtype}
        types |= {"string"} if "array" in types else set()
        entry = {**(_object(field.sub_fields.values()) if field.sub_fields else {}), "description": field.doc}
        if field.optional:
            entry["default"] = field.default
        else:
            required.append(field.name)
        for name in (field.name, *field.alias):  # Several machines may have a key of one name.
            known = properties.get(name, {}).get("type", [])
            properties[name] = {**entry, "type": sorted({*types, *known})}
    return {"type": "object", "properties": properties, "required": required}


def page() -> str:
    lines = ["# Configuration reference", "", "Generated from the schemas by `make docs`.", ""]
    for title, fields in (
        ("Submission", schema.submission_fields()),
        ("Task", [*schema.task_fields(), schema.for_each_field()]),
        ("Resources", schema.resources_fields()),
        ("Machine", schema.machine_fields()),
        ("An entry of `machines`", schema.site_fields()),
    ):
        lines += [f"## {title}", "", *_table(row for _, row in _rows(fields))]
    return "\n".join([*lines, *_back_ends()])


def _back_ends() -> Iterator[str]:
    """Keys that several share have their rows under the first of them. A single one is simply repeated."""
    first_with: dict[str, str] = {}  # By row.
    without_keys = []
    for group, title in ((plugins.MACHINES, "batch_type"), (plugins.CONTEXTS, "context_type")):
        for kind, (name, *aliases) in _types(group).items():
            options = kind.option_fields() if group == plugins.MACHINES else []
            rows = dict([*_rows(kind.profile_fields(), "remote_profile."), *_rows(options, "kwargs.")])
            if not rows:
                without_keys.append(f"`{name}`" + (f" (also {_listed(aliases)})" if aliases else ""))
                continue
            keys_by_owner: dict[str, list[str]] = {}
            for key, row in rows.items():
                keys_by_owner.setdefault(first_with.setdefault(row, name), []).append(key)
            shared = {owner: keys for owner, keys in keys_by_owner.items() if owner != name and len(keys) > 1}
            yield from (f"## {title} `{name}`", "")
            if aliases:
                yield from (f"Also {_listed(aliases)}.", "")
            for owner, keys in shared.items():
                yield from (f"As for `{owner}`: {_listed(keys)}.", "")
            if own := [row for row in rows.values() if first_with[row] not in shared]:
                yield from _table(own)
    yield from ("## Types with no keys of their own", "", f"{', '.join(without_keys)}.", "")


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{each}`" for each in names)


def _table(rows: Iterable[str]) -> list[str]:
    return ["| Key | Type | Default | Meaning |", "|---|---|---|---|", *rows, ""]


def _rows(fields: Iterable[Argument], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Each key with its row."""
    for field in fields:
        if field.sub_fields:
            yield from _rows(field.sub_fields.values(), f"{prefix}{field.name}.")
            continue
        secret = getattr(field, "secret", False)
        default = (
            "required" if not field.optional else "" if field.default is None else f"`{json.dumps(field.default)}`"
        )
        doc = field.doc + "".join(f" Also `{each}`." for each in field.alias)
        key = prefix + field.name
        cells = [f"`{key}`", "a secret" if secret else describe(field), default, doc]
        yield key, "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


if __name__ == "__main__":
    print(page(), end="")
