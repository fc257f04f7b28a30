"""Checking a config against its dargs schema: forgiving about form, and reporting all problems at once."""

from __future__ import annotations

import copy
import difflib
import math
import numbers
import os
import re
import shlex
from collections.abc import Callable, Iterable, Mapping
from typing import Any, get_args, get_origin

from dargs import Argument
from dargs.dargs import ArgumentKeyError, ArgumentTypeError, ArgumentValueError

from dispatcher.config.defaults import OURS, Defaults
from dispatcher.errors import ConfigError
from dispatcher.helpers import log

MAX_PROBLEMS = 30
_WORDS = {str: "text", int: "a whole number", float: "a number", bool: "true or false", dict: "a mapping"}
_TRUTH = {"true": True, "yes": True, "false": False, "no": False, "1": True, "0": False}
_WRONG = object()


class SchemaError(ConfigError, ArgumentKeyError, ArgumentTypeError, ArgumentValueError):
    """Also each of dargs' errors, which is what callers of the loaders catch."""

    def __init__(self, message: str) -> None:
        Exception.__init__(self, message)
        self.path, self.message = "", message

    def __str__(self) -> str:
        return str(self.message)


class UnknownTypeError(SchemaError, KeyError):
    """No machine or context has this name."""


class Option(Argument):
    """An optional dargs argument.

    `check` raises ValueError for a bad value of the right type. A `secret` may be given as
    `{"env": NAME}` and is kept out of records and messages. Without a `vital` one, results may be
    wrong or unsafe, so a key that looks like a misspelling of it is refused.
    """

    def __init__(
        self,
        name: str,
        dtype: Any,
        default: Any,
        doc: str,
        *,
        check: Callable[[Any], object] | None = None,
        secret: bool = False,
        vital: bool = False,
        fields: Iterable[Argument] | None = None,
        alias: Iterable[str] | None = None,
    ) -> None:
        types = [*(dtype if isinstance(dtype, list) else [dtype]), *([dict] if secret else [])]
        super().__init__(name, types, fields, optional=True, default=default, alias=alias, doc=doc)
        self.rule = check
        self.secret = secret
        self.vital = vital


class ShellText(Option):
    """An argument that is read as shell words."""

    is_shell_text = True


class Required(Option):
    """An argument that must be given."""

    def __init__(self, name: str, dtype: Any, doc: str, *, check: Callable[[Any], object] | None = None) -> None:
        Argument.__init__(self, name, dtype, doc=doc)
        self.rule = check
        self.secret = False


def at_least(least: float, most: float = math.inf) -> Callable[[float], None]:
    def check(value: float) -> None:
        if not least <= value <= most:
            span = f"{least} or more" if most == math.inf else f"from {least} to {most}"
            raise ValueError(f"must be {span}, got {value}")

    return check


def one_of(*choices: str) -> Callable[[str], None]:
    def check(value: str) -> None:
        if value not in choices:
            raise ValueError(f"must be one of {', '.join(choices)}; got {value!r}")

    return check


def one_line(value: str) -> None:
    if re.search(r"[\x00-\x1f]", value):
        raise ValueError(f"must be one line without control characters, got {value!r}")


def suggestion(word: str, known: Iterable[str]) -> str:
    return f" (did you mean {near!r}?)" if (near := _nearest(word, known, 0.6)) else ""


def _nearest(word: str, known: Iterable[str], likeness: float) -> str | None:
    spellings = {name.lower(): name for name in known}
    near = difflib.get_close_matches(word.lower(), spellings, n=1, cutoff=likeness)
    return spellings[near[0]] if near else None


def misspells_a_vital_key(word: str, known: Mapping[str, Argument]) -> bool:
    near, letters = _nearest(word, known, 0.7), re.sub(r"[^a-z]", "", word.lower())
    # Such as ssh's own StrictHostKeyChecking, for host_key_policy.
    near = near or next((name for name in known if "_" in name and "".join(name.split("_")[:2]) in letters), None)
    return near is not None and getattr(known[near], "vital", False)


class Checker:
    """Gathers the problems of one config."""

    def __init__(self, source: str = "", defaults: Defaults = OURS) -> None:
        self.source, self.defaults = source, defaults
        self.problems: list[str] = []
        self._warned: set[str] = set()

    def problem(self, path: str, text: str) -> None:
        self.problems.append(f"{path}: {text}" if path else text)
        if len(self.problems) >= MAX_PROBLEMS:
            self.problems.append("(stopped looking)")
            self.finish()

    def slip(self, path: str, text: str) -> None:
        (self.warn if self.defaults.allow_slips else self.problem)(path, text)

    def warn(self, path: str, text: str) -> None:
        kind = re.sub(r"\[\d+\]", "[]", path)  # Once, not once for each of 5,000 tasks.
        if kind not in self._warned:
            self._warned.add(kind)
            log.warn(f"{self.source + ': ' if self.source else ''}{path}: {text}")

    def finish(self, error: type[SchemaError] = SchemaError) -> None:
        """Raise if anything was wrong."""
        if len(self.problems) == 1:
            raise error(f"{self.source + ': ' if self.source else ''}{self.problems[0]}")
        if self.problems:
            raise error("\n  ".join([f"{self.source or 'the config'} has these problems:", *self.problems]))

    def mapping(
        self, fields: Iterable[Argument], given: object, path: str, *, foreign: Iterable[str] = (), closed: bool = False
    ) -> dict[str, Any]:
        """The checked value or default of each field. Keys in `foreign` are dropped without a word.

        Any other unknown key is a slip if the mapping is `closed`. Machines and resources are not: their files are
        shared with other programs.
        """
        known = {name: field for field in fields for name in (field.name, *field.alias)}
        if not isinstance(given, Mapping):
            self.problem(path, f"expected a mapping of keys to values, got {_kind(given)}")
            return {}
        prefix = f"{path}." if path else ""
        result: dict[str, Any] = {}
        for key, value in given.items():
            field = known.get(key)
            if field is None:
                if not str(key).startswith("_") and key not in foreign:
                    is_slip = closed or misspells_a_vital_key(str(key), known)
                    is_refused = is_slip and not self.defaults.allow_slips
                    text = f"unknown key{'' if is_refused else ', ignored'}{suggestion(str(key), known)}"
                    (self.problem if is_refused else self.warn)(f"{prefix}{key}", text)
                continue
            checked = self._value(field, value, prefix + key)
            if field.name in result and result[field.name] != checked:
                self.problem(prefix + key, f"is another name for {field.name}, which is also given and differs")
            result[field.name] = checked
        for field in {each.name: each for each in known.values()}.values():
            if field.name in result:
                continue
            if field.optional:
                result[field.name] = self._value(field, field.default, prefix + field.name)
            else:
                self.problem(prefix + field.name, f"is required. {field.doc}")
        return result

    def _value(self, field: Argument, value: object, path: str) -> Any:
        if value is None and field.optional and type(None) not in field.dtype:
            value = copy.copy(field.default)
        if value is None and field.optional:
            return None
        if field.sub_fields:
            return self.mapping(field.sub_fields.values(), value, path)
        secret = getattr(field, "secret", False)
        if secret and isinstance(value, Mapping):
            if set(value) != {"env"} or not isinstance(value["env"], str):
                self.problem(path, 'expected text or {"env": "NAME_OF_A_VARIABLE"}')
            return dict(value)
        if getattr(field, "is_shell_text", False):
            value = with_quoted_paths(value)
        converted = _convert(plain(value), field.dtype)
        if converted is _WRONG:
            self.problem(path, f"expected {describe(field)}" + ("" if secret else f", got {_kind(value)}"))
            return None
        try:
            if rule := getattr(field, "rule", None):
                rule(converted)
        except ValueError as error:
            self.problem(path, str(error))
        return converted


def plain(value: Any) -> Any:
    """A copy in JSON's own types, as far as they can say the same: paths become text, at any depth."""
    if value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, Mapping):
        return {plain(key): plain(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(each) for each in value]
    return int(value) if isinstance(value, numbers.Integral) else value  # NumPy's are not of type int.


def with_quoted_paths(value: Any) -> Any:
    """For shell text, in which a `Path` must stay one word."""
    if isinstance(value, (list, tuple)):
        return [with_quoted_paths(each) for each in value]
    return shlex.quote(os.fsdecode(value)) if isinstance(value, os.PathLike) else value


def require_plain(value: object, path: str) -> None:
    """Raise for a value that a record could not hold."""
    if isinstance(value, Mapping):
        for key, each in value.items():
            require_plain(key, path)
            require_plain(each, f"{path}.{key}")
    elif isinstance(value, list):
        for index, each in enumerate(value):
            require_plain(each, f"{path}[{index}]")
    elif value is not None and not isinstance(value, (str, int, float)):
        raise SchemaError(f"{path}: expected text, a path, a number, a list or a mapping, got a {type(value).__name__}")


def _is_list(dtype: Any) -> bool:
    return (get_origin(dtype) or dtype) is list


def _convert(value: object, types: Iterable[Any]) -> Any:
    if type(value) in types and not isinstance(value, float):
        return value
    # A fixed order: dargs keeps the types in a set.
    for dtype in sorted(types, key=lambda each: (each is str, each is not int, _is_list(each))):
        converted = _convert_to(value, dtype)
        if converted is not _WRONG:
            return converted
    return _WRONG


def _convert_to(value: object, dtype: Any) -> Any:
    if _is_list(dtype):
        items = list(value) if isinstance(value, (list, tuple)) else [value]
        items = [_convert_to(item, get_args(dtype)[0]) for item in items] if get_args(dtype) else items
        return _WRONG if value is None or any(item is _WRONG for item in items) else items
    if dtype is dict:
        return dict(value) if isinstance(value, Mapping) else _WRONG
    if dtype is bool:
        return _TRUTH.get(str(value).strip().lower(), _WRONG)
    if isinstance(value, bool) or value is None:
        return _WRONG
    if dtype is str:
        return str(value) if isinstance(value, (str, int)) else _WRONG
    if dtype in (int, float):
        try:
            number = float(value)  # type: ignore[arg-type]
        except (TypeError, ValueError, OverflowError):
            return _WRONG
        if math.isfinite(number) and (dtype is float or number.is_integer()):
            return dtype(number)
    return _WRONG


def describe(field: Argument) -> str:
    types = set(field.dtype) - {type(None)} - ({int} if float in field.dtype else set())
    return " or ".join(sorted({_describe(each) for each in types}))


def _describe(dtype: Any) -> str:
    if _is_list(dtype):
        return "a list" + (" of text" if get_args(dtype) == (str,) else "")
    return _WORDS.get(dtype, str(dtype))


def _kind(value: object) -> str:
    if isinstance(value, Mapping):
        is_a_placeholder = list(value.values()) == [None]  # As YAML reads `{name}`.
        return "a mapping" + (f'; put a placeholder in quotes: "{{{next(iter(value))}}}"' if is_a_placeholder else "")
    if isinstance(value, (list, tuple)):
        odd = [each for each in value if not isinstance(each, str)]
        return f"a list that holds {_kind(odd[0])}" if odd else "a list"
    return "null" if value is None else repr(value)[:60]
