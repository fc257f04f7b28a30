"""Filling `{placeholders}` in a task template, so that the values stay text."""

from __future__ import annotations

import difflib
import functools
import glob
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any, NamedTuple

from dispatcher.config.checking import suggestion
from dispatcher.config.profiles import SHELL_KEYS
from dispatcher.errors import ConfigError

_FIELD = r"(?<!\$)\{(?P<key>[^\W\d]\w*)(?::(?P<spec>[^{}\s]*))?\}"
IN_TEXT = re.compile(_FIELD)
_IN_SHELL = re.compile(
    _FIELD + r"""|(?P<heredoc>(?<!<)<<(?!<)-?\s*['"\\]?(?P<end>[A-Za-z_]\w*))|\$\(|\\[^{]|(?<!\S)\#|['"()`\n]"""
)
_AWK_STATEMENTS = ("print", "next", "nextfile", "getline", "exit", "break", "continue")
_HAS_BRACES = re.compile(r"\b([gmn]?awk|sed|jq|perl|ruby|python[\d.]*|Rscript|julia|node|tclsh)\b")
_FOR_ANOTHER_SHELL = re.compile(r"\b((ba|z|k|da)?sh +(-\w+ +)*-\w*c|eval) +$")
_FOR_A_NUMBER = re.compile(r"[-+ ]?0\d.*|.*[dfFeEgG%]")
NUMBERS = ("expected_time", "cpus", "gpus")
_PATTERNS = ("forward_files", "backward_files", "optional_files", "checkpoint_files", "remote_outputs", "after")
_PATHS = (*_PATTERNS, "task_work_path", "remote_inputs", "outlog", "errlog")


class _Claim(Enum):
    """How sure it is that some braces are a placeholder, and not a program's own."""

    SURE = "it stands in a path or a name"
    PLAIN = "the shell has no use for it there"
    DOUBTFUL = "a program may"


class _Slot(NamedTuple):
    text: str
    key: str
    spec: str
    claim: _Claim
    quote: str | None = ""  # In shell text, the one that it stands in. None where quotes mean nothing.


def placeholders(template: Mapping[str, Any]) -> dict[str, bool]:
    """In order, each with whether it must have a value."""
    found: dict[str, bool] = {}
    for slot in (each for key, value in template.items() for each in _slots_in(key, value)):
        found[slot.key] = found.get(slot.key, False) or slot.claim is not _Claim.DOUBTFUL
    return found


def _slots_in(key: str, template: Any, in_resources: bool = False) -> Iterator[_Slot]:
    if isinstance(template, Mapping) and (in_resources or key == "resources"):
        for name, each in template.items():
            yield from _slots_in(name, each, in_resources=True)
    elif isinstance(template, (list, tuple)):
        for each in template:
            yield from _slots_in(key, each, in_resources)
    elif isinstance(template, (str, os.PathLike)):
        yield from (each for each in _parts(key, os.fspath(template), in_resources) if isinstance(each, _Slot))


def fill(template: Mapping[str, Any], values: Mapping[str, Any], strict: bool = False) -> dict[str, Any]:
    """If it is `strict`, no value acts as a pattern, and more braces that name no value are taken for slips."""
    filler = _Filler(values, strict)
    return {key: filler.field(key, each) for key, each in template.items()}


class _Filler(NamedTuple):
    values: Mapping[str, Any]
    strict: bool

    def field(self, key: str, template: Any, in_resources: bool = False) -> Any:
        if isinstance(template, Mapping) and (in_resources or key == "resources"):
            return {name: self.field(name, each, in_resources=True) for name, each in template.items()}
        if isinstance(template, (list, tuple)):
            return [self.field(key, each, in_resources) for each in template]
        if not isinstance(template, str if in_resources else (str, os.PathLike)):
            return template
        whole = IN_TEXT.fullmatch(str(template)) if key in NUMBERS else None
        if whole and whole["key"] in self.values and not whole["spec"]:
            value = self.values[whole["key"]]
            return None if isinstance(value, str) and not value else value  # As it is: it may be a number.
        parts = _parts(key, os.fspath(template), in_resources)
        return "".join(each if isinstance(each, str) else self._text(each, key, in_resources) for each in parts)

    def _text(self, slot: _Slot, key: str, in_resources: bool) -> str:
        is_shell = _is_shell(key, in_resources)
        if slot.key not in self.values:
            names = tuple(map(str, self.values))
            is_a_slip = (self.strict and slot.claim is _Claim.PLAIN) or (is_shell and _is_near(slot.key, names))
            if slot.claim is _Claim.SURE or is_a_slip:
                raise ConfigError(
                    f"{slot.text} has no value{suggestion(slot.key, names)}; there are {', '.join(names)}"
                )
            return slot.text
        value = self._formatted(slot)
        if is_shell:
            return _quoted(value, slot)
        if self.strict and key in _PATHS and not in_resources:
            if not value:
                raise ConfigError(f"{slot.text} is empty, and is a part of {key}")
            return glob.escape(value) if key in _PATTERNS else value
        return value

    def _formatted(self, slot: _Slot) -> str:
        value = self.values[slot.key]
        try:
            if isinstance(value, str) and _FOR_A_NUMBER.fullmatch(slot.spec):
                return format(int(value) if value.lstrip("-+").isdecimal() else float(value), slot.spec)
            return format(os.fspath(value) if isinstance(value, os.PathLike) else value, slot.spec)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"{slot.text} cannot show {value!r}: {error}") from None


def _quoted(value: str, slot: _Slot) -> str:
    """For the place where it stands: bare, or inside the template's own quotes."""
    if shlex.quote(value) == value:
        return value
    if slot.quote is None:
        raise ConfigError(
            f"{slot.text} is {value!r}, which cannot be quoted in a here-document, a comment, backquotes "
            f"or text for another shell; set a variable first, as in `export value={slot.text}`, and use that"
        )
    return f"{slot.quote}{shlex.quote(value)}{slot.quote}"


@functools.lru_cache(64)
def _is_near(key: str, names: tuple[str, ...]) -> bool:
    return bool(difflib.get_close_matches(key, names, cutoff=0.8))


def _is_shell(key: str, in_resources: bool) -> bool:
    return key in SHELL_KEYS if in_resources else key == "command"


@functools.lru_cache(256)
def _parts(key: str, text: str, in_resources: bool) -> tuple[str | _Slot, ...]:
    """A set-up or a directive may have braces of its own."""
    in_text = ((each, "", _Claim.SURE) for each in IN_TEXT.finditer(text))
    parts, end = list[str | _Slot](), 0
    for field, quote, claim in _fields_in_shell(text) if _is_shell(key, in_resources) else in_text:
        slot = _Slot(field[0], field["key"], field["spec"] or "", _Claim.DOUBTFUL if in_resources else claim, quote)
        parts += [text[end : field.start()], slot]
        end = field.end()
    return (*parts, text[end:])


def _fields_in_shell(command: str) -> Iterator[tuple[re.Match[str], str | None, _Claim]]:
    opened: list[str] = []
    quote_began = unquotable_until = 0  # In a here-document the shell's quotes mean nothing.
    for token in _IN_SHELL.finditer(command):
        inside, text, is_in_a_document = opened[-1] if opened else "", token[0], token.start() < unquotable_until
        if token["key"]:
            quote = inside if inside in ("'", '"') else ""
            before, is_unquotable = command[: token.start()], is_in_a_document or "`" in opened or inside == "#"
            is_read_again = bool(quote and _FOR_ANOTHER_SHELL.search(command, 0, quote_began))
            if quote and token["key"] in _AWK_STATEMENTS and "awk" in before:
                continue
            is_doubtful = (
                is_unquotable
                or (quote and _HAS_BRACES.search(before))
                or before.endswith(("{", "%", "@", "\\", "exec "))
                or re.search(rf"-I ?['\"]?{re.escape(text)}", command)
            )
            yield (
                token,
                None if is_unquotable or is_read_again else quote,
                _Claim.DOUBTFUL if is_doubtful else _Claim.PLAIN,
            )
        elif is_in_a_document:
            continue
        elif inside in ("'", "#"):
            if text.endswith("\n" if inside == "#" else "'"):
                opened.pop()
        elif text == {"(": ")"}.get(inside, inside):
            opened.pop()
        elif text in ("$(", "`") or (inside != '"' and text in ("'", '"', "(", "#")):
            opened.append(text[-1])
            quote_began = token.start()
        elif token["heredoc"] and inside != '"':
            end = re.compile(rf"^\t*{token['end']}$", re.M).search(command, token.end())
            unquotable_until = end.end() if end else 0
