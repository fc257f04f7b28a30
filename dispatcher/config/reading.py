"""Reading JSON and YAML files as people save them, within limits."""

from __future__ import annotations

import codecs
import itertools
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from dispatcher.config.defaults import OURS, Defaults
from dispatcher.errors import ConfigError, MissingFileError
from dispatcher.helpers import log

MAX_BYTES = 256 * 1024 * 1024
MAX_DEPTH = 64
MAX_VALUES = 30_000_000

# The closing quote is optional, or an unclosed string would be scanned again from each quote in it.
_STRING = r'"[^"\\\n]*(?:\\.[^"\\\n]*)*"?'
_COMMENT = re.compile(rf"({_STRING})|(?://|#)[^\n]*|/\*[\s\S]*?(?:\*/|\Z)")
_HALF_CHARACTER = re.compile(r"[\ud800-\udc7f\udd00-\udfff]")  # Those between stand for the bytes of a file name.
_LAST_COMMA = re.compile(rf"({_STRING})|,(?=\s*[\]}}])")
_JSON_SLIPS = {  # By what stands where the parser stopped.
    "```|~~~": "a code fence, as pasted from a page; remove the lines that begin with ``` or ~~~",
    r"[^\S \t\n]|\u200b": "a non-breaking or other special space, as pasted from a page; type an ordinary space there",
    r"['\u2018\u201c\u201d]": 'a quotation mark that JSON does not have; type a plain " there',
}

Syntax = Literal["json", "yaml"]


files_read: set[str] = set()  # They describe tasks, so an edit of one shows in what it describes.


def read(path: str | os.PathLike[str], syntax: Syntax | None = None, defaults: Defaults = OURS) -> Any:
    """The data in a file. Without `syntax`, the file's name decides, and then its first character."""
    source = os.fspath(path)
    text = read_text(source)
    if syntax is None:
        suffix = Path(source).suffix.lower()
        braces = suffix not in (".yaml", ".yml") and text.lstrip().startswith(("{", "[", "/"))
        syntax = "json" if suffix in (".json", ".jsonc") or braces else "yaml"
    if not text.strip():
        raise ConfigError(f"{source} is empty")

    def repeated(where: str, key: str) -> None:
        if not defaults.allow_slips:
            raise ConfigError(f"{where}: {key!r} is given more than once; keep one, or begin a new item of the list")
        log.warn(f"{where}: {key!r} is given more than once; the last value counts")

    try:
        data = (_parse_json if syntax == "json" else _parse_yaml)(text, source, repeated)
    except RecursionError:
        raise ConfigError(f"{source} is nested more than {MAX_DEPTH} levels deep") from None
    require_within_limits([(data, 1)], source)
    return data


def read_text(source: str) -> str:
    try:
        with open(os.path.expanduser(source), "rb") as file:
            files_read.add(os.path.realpath(file.name))
            too_large = os.fstat(file.fileno()).st_size > MAX_BYTES
            raw = b"" if too_large else file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise MissingFileError(f"{source} does not exist") from None
    except OSError as error:
        raise ConfigError(f"{source} cannot be read: {error.strerror}") from None
    return decoded(raw, source, too_large)


def decoded(raw: bytes, source: str, too_large: bool = False) -> str:
    if too_large or len(raw) > MAX_BYTES:
        raise ConfigError(f"{source} is larger than the limit of {MAX_BYTES >> 20} MiB")
    encoding = json.detect_encoding(raw)  # Byte-order marks, and UTF-16 or -32 without one.
    try:
        return codecs.decode(raw, encoding).replace("\r\n", "\n").replace("\r", "\n").lstrip("\ufeff")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{source}, line {line}: not valid {encoding}; save the file as UTF-8") from None


def _parse_json(text: str, source: str, repeated: Callable[[str, str], None]) -> Any:
    def pairs(items: list[tuple[str, Any]]) -> dict[str, Any]:
        result = dict(items)
        if len(result) < len(items):
            for key in sorted({key for key, value in items if result[key] != value and not key.startswith("_")}):
                repeated(source, key)
        return result

    def blank(found: re.Match[str]) -> str:  # Keeps line and column numbers true.
        return found[1] or re.sub(r"[^\n]", " ", found[0])

    try:
        try:
            return json.loads(text, object_pairs_hook=pairs)
        except json.JSONDecodeError:
            return json.loads(_LAST_COMMA.sub(blank, _COMMENT.sub(blank, text)), object_pairs_hook=pairs)
    except json.JSONDecodeError as error:
        slips = (advice for pattern, advice in _JSON_SLIPS.items() if re.compile(pattern).match(text, error.pos))
        raise ConfigError(f"{source}, line {error.lineno}, column {error.colno}: {next(slips, error.msg)}") from None
    except ConfigError:
        raise
    except ValueError as error:
        raise ConfigError(f"{source}: {error}") from None


def _parse_yaml(text: str, source: str, repeated: Callable[[str, str], None]) -> Any:
    from dispatcher.config import yaml_loader

    return yaml_loader.parse(text, source, repeated)


class _Size(NamedTuple):
    values: int
    text: int  # In bytes.


def require_within_limits(parts: Iterable[tuple[object, int]], source: str) -> None:
    """Each part counts so many times, and each alias as if it were written out, without writing it out."""
    known: dict[int, _Size] = {}

    def total(parts: Iterable[tuple[object, int]], depth: int) -> _Size:
        values = text = 0
        for part, times in parts:
            size = known.get(id(part)) or size_of(part, depth)
            values, text = values + times * size.values, text + times * size.text
            if values > MAX_VALUES:
                raise ConfigError(f"{source} expands to more than the limit of {MAX_VALUES:,} values")
            if text > MAX_BYTES:
                raise ConfigError(f"{source} expands to more than the limit of {MAX_BYTES >> 20} MiB of text")
        return _Size(values, text)

    def size_of(value: object, depth: int) -> _Size:
        if isinstance(value, (dict, list, tuple, set)):
            if depth > MAX_DEPTH:
                raise ConfigError(f"{source} is nested more than {MAX_DEPTH} levels deep, or contains itself")
            keys = total(zip(value, itertools.repeat(1)), depth + 1).text if isinstance(value, dict) else 0
            inside = total(zip(value.values() if isinstance(value, dict) else value, itertools.repeat(1)), depth + 1)
            size = _Size(1 + inside.values, keys + inside.text)
        else:
            size = _Size(1, _bytes_of(value, source))
        if size.values > 100 or size.text > 1000:
            known[id(value)] = size
        return size

    total(parts, 0)


def _bytes_of(value: object, source: str) -> int:
    if isinstance(value, str) and not value.isascii():
        if half := _HALF_CHARACTER.search(value):
            raise ConfigError(f"{source}: {half[0]!a} in {value[:80]!a} is only half of a character")
        return len(value.encode(errors="surrogateescape"))
    if isinstance(value, int):
        return value.bit_length() // 3  # About its digits.
    return len(value) if isinstance(value, (str, bytes)) else 0


def resolve_refs(data: Any, allowed: bool, base: Path = Path(), defaults: Defaults = OURS) -> Any:
    """Replace each `{"$ref": FILE, ...}` by the file's mapping, overridden by the keys beside it."""
    files: dict[Path, Any] = {}
    done: dict[int, Any] = {}

    def resolve(value: Any, folder: Path, chain: tuple[Path, ...], depth: int) -> Any:
        if not isinstance(value, (Mapping, list)):
            return value
        if depth > MAX_DEPTH:
            raise ConfigError(f"the config is nested more than {MAX_DEPTH} levels deep, or contains itself")
        if id(value) in done:
            return done[id(value)]
        if isinstance(value, list):
            result: Any = [resolve(each, folder, chain, depth + 1) for each in value]
        else:
            own = {key: resolve(each, folder, chain, depth + 1) for key, each in value.items() if key != "$ref"}
            result = {**follow(value["$ref"], folder, chain, depth), **own} if "$ref" in value else own
        done[id(value)] = result
        return result

    def follow(target: object, folder: Path, chain: tuple[Path, ...], depth: int) -> Any:
        if not allowed:
            raise ConfigError(f"$ref to {target!r} needs allow_ref=True or --allow-ref")
        path = (folder / os.path.expanduser(str(target))).resolve()
        if path in chain:
            raise ConfigError(f"$ref goes round in a circle: {' -> '.join(map(str, (*chain, path)))}")
        if path not in files:
            files[path] = read(path, defaults=defaults)
        if not isinstance(files[path], dict):
            raise ConfigError(f"$ref: {path} must hold a mapping")
        return resolve(files[path], path.parent, (*chain, path), depth + 1)

    resolved = resolve(data, base, (), 0)
    if files:
        require_within_limits([(resolved, 1)], "the config")
    return resolved
