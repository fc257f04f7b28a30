"""Filling `{placeholders}` in a task template, so that the values stay text."""

from __future__ import annotations

import difflib
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from dispatcher.config.profiles import SHELL_KEYS
from dispatcher.errors import ConfigError

_FIELD = r"(?<!\$)\{(?P<key>[A-Za-z_]\w*)(?::(?P<spec>[^{}\s]*))?\}"
_IN_TEXT = re.compile(_FIELD)
_IN_SHELL = re.compile(
    _FIELD + r"""|(?P<heredoc>(?<!<)<<(?!<)-?\s*['"\\]?(?P<end>[A-Za-z_]\w*))|\$\(|\\[^{]|(?<!\S)\#|['"()`\n]"""
)
_NUMBERS = ("expected_time", "cpus", "gpus")


def fill_all(template: Mapping[str, Any], inputs: Iterable[Any]) -> Iterator[dict[str, Any]]:
    """The arguments of one task for each input."""
    if isinstance(inputs, (str, os.PathLike, Mapping)):
        raise ConfigError("Task.map needs a list of folders or of parameter sets, not a single one")
    for index, item in enumerate(inputs):
        values: dict[str, Any] = {"index": index}
        if isinstance(item, Mapping):
            values.update(item)
            fields = {"task_work_path": "task.{index:06}", **template}
        elif isinstance(item, (str, os.PathLike)):
            folder = os.fspath(item)
            values.update(folder=folder, name=os.path.basename(os.path.normpath(folder)))
            fields = dict(template)
            if not _IN_TEXT.search(os.fspath(fields.get("task_work_path", ""))):
                fields["task_work_path"] = "{folder}"
        else:
            raise ConfigError(f"Task.map: input {index} is {item!r}, neither a folder nor a mapping")
        params = {**(fields.pop("params", None) or {}), **(item if isinstance(item, Mapping) else {"folder": folder})}
        yield {"params": params, **{key: _fill_field(key, value, values) for key, value in fields.items()}}


def _fill_field(key: str, template: Any, values: Mapping[str, Any]) -> Any:
    if key == "resources" and isinstance(template, Mapping):
        return _fill_resources(template, values)
    field = _IN_TEXT.fullmatch(template) if key in _NUMBERS and isinstance(template, str) else None
    if field and field["key"] in values and not field["spec"]:
        return values[field["key"]]  # As it is: it may be a number, or None.
    return _fill(template, values, key == "command")


def _fill_resources(template: Any, values: Mapping[str, Any], shell: bool = False) -> Any:
    """Braces that name no value stay: a set-up or a directive may have its own."""
    if isinstance(template, Mapping):
        return {key: _fill_resources(each, values, key in SHELL_KEYS) for key, each in template.items()}
    if isinstance(template, (list, tuple)):
        return [_fill_resources(each, values, shell) for each in template]
    if not isinstance(template, str):
        return template
    if shell:
        return _fill_command(template, values)
    return _IN_TEXT.sub(lambda field: _value(field, values) if field["key"] in values else field[0], template)


def _fill(template: Any, values: Mapping[str, Any], shell: bool) -> Any:
    if isinstance(template, (list, tuple)):
        return [_fill(each, values, shell) for each in template]
    if not isinstance(template, (str, os.PathLike)):
        return template
    if shell:
        return _fill_command(os.fspath(template), values)
    return _IN_TEXT.sub(lambda field: _value(field, values), os.fspath(template))


def _value(field: re.Match[str], values: Mapping[str, Any]) -> str:
    if field["key"] not in values:
        raise ConfigError(f"Task.map: {field[0]} has no value; there are {', '.join(map(str, values))}")
    value = values[field["key"]]
    try:
        return format(os.fspath(value) if isinstance(value, os.PathLike) else value, field["spec"] or "")
    except (TypeError, ValueError) as error:
        raise ConfigError(f"Task.map: {field[0]} cannot show {value!r}: {error}") from None


def _fill_command(command: str, values: Mapping[str, Any]) -> str:
    """Quote each value for the place where it stands: bare, or inside the template's own quotes."""
    opened: list[str] = []
    unquotable_until = 0  # In a here-document the shell's quotes mean nothing.

    def replace(token: re.Match[str]) -> str:
        nonlocal unquotable_until
        inside, text = opened[-1] if opened else "", token[0]
        if key := token["key"]:
            if key not in values and not difflib.get_close_matches(key, list(map(str, values)), cutoff=0.8):
                return text  # Braces of awk or the like; a near miss is a typo, and an error.
            value = _value(token, values)
            if shlex.quote(value) == value:
                return value
            if token.start() < unquotable_until or "`" in opened or inside == "#":
                raise ConfigError(
                    f"Task.map: {text} is {value!r}, which cannot be quoted in a here-document, a comment or "
                    f"backquotes; set a variable first, as in `value={text}`, and use that"
                )
            quote = inside if inside in ("'", '"') else ""
            return f"{quote}{shlex.quote(value)}{quote}"
        if token.start() < unquotable_until:
            return text
        if inside in ("'", "#"):
            if text.endswith("\n" if inside == "#" else "'"):
                opened.pop()
        elif text == {"(": ")"}.get(inside, inside):
            opened.pop()
        elif text in ("$(", "`") or (inside != '"' and text in ("'", '"', "(", "#")):
            opened.append(text[-1])
        elif token["heredoc"] and inside != '"':
            end = re.compile(rf"^\t*{token['end']}$", re.M).search(command, token.end())
            unquotable_until = end.end() if end else 0
        return text

    return _IN_SHELL.sub(replace, command)
