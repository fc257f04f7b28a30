"""YAML without the traps of version 1.1: `12:30:00`, `0755` and `2024-01-02` stay text."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import yaml

from dispatcher.errors import ConfigError

MAX_MERGED_KEYS = 10_000

_ODD_SPACE = r"[\u00a0\u2000-\u200b\u202f\u3000]"
_ODD_SPACE_AS_SYNTAX = re.compile(rf"(?:^|^-|:){_ODD_SPACE}")
_ODD_SPACE_ADVICE = "a non-breaking or other special space, as pasted from a page; type an ordinary space there"
_BARE_PLACEHOLDER = r"""(: +|- +|(\[|, *)[^\s'"]*)\{\w+\}"""
# What makes a file fail to parse, by a pattern for the line that has it.
_SLIPS = {
    r"^\s*(```|~~~)": "a code fence, as pasted from a page; remove the lines that begin with ``` or ~~~",
    rf"^ *{_ODD_SPACE}|[:-]{_ODD_SPACE}": _ODD_SPACE_ADVICE,
    _BARE_PLACEHOLDER: 'a placeholder that YAML takes for its own braces; put the text in "quotes"',
    r"\t": "a tab, which YAML allows only inside quotes; use spaces",
}
_ONLY_AT_THE_LINE = (r"\t", _BARE_PLACEHOLDER)


class _Loader(yaml.SafeLoader):
    source = ""
    repeated: Callable[[str, str], None]  # Is told where a key is given again, and which.

    def number(self, node: yaml.ScalarNode) -> Any:
        text = node.value
        if re.fullmatch(r"[-+]?(0|[1-9][0-9_]*)", text):
            return self.construct_yaml_int(node)
        # A float that would not be written back the same, such as version 1.10, stays text too.
        try:
            return float(text) if repr(float(text)) == text else text
        except ValueError:
            return text

    def truth(self, node: yaml.ScalarNode) -> Any:
        return self.construct_yaml_bool(node) if node.value.lower() in ("true", "false") else node.value

    def fetch_plain(self) -> None:
        """YAML takes a non-breaking space for a letter, so an indent or a separator made of one misreads silently."""
        super().fetch_plain()
        token: Any = self.tokens[-1]
        if found := _ODD_SPACE_AS_SYNTAX.search(token.value):
            line = token.start_mark.line + 1 + token.value.count("\n", 0, found.start())
            raise ConfigError(f"{self.source}, line {line}: {_ODD_SPACE_ADVICE}")

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        super().flatten_mapping(node)
        if len(node.value) > MAX_MERGED_KEYS:
            raise ConfigError(f"{self.source}: a mapping has more than {MAX_MERGED_KEYS:,} keys")

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key.value, str) and not key.value.startswith("_"):
                if key.value in seen:
                    self.repeated(f"{self.source}, line {key.start_mark.line + 1}", key.value)
                seen.add(key.value)
        return node


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.number)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.number)
_Loader.add_constructor("tag:yaml.org,2002:bool", _Loader.truth)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)


def parse(text: str, source: str, repeated: Callable[[str, str], None]) -> Any:
    try:
        loader = _Loader(text)
        loader.source, loader.repeated = source, repeated
        return loader.get_single_data()
    except yaml.MarkedYAMLError as error:
        # PyYAML's own text quotes the line, which may hold a password.
        mark = error.problem_mark
        if slip := _slip_near(text, mark.line if mark else 0):
            raise ConfigError(f"{source}, {slip}") from None
        where = f", line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise ConfigError(f"{source}{where}: {error.problem}") from None
    except ConfigError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"{source}: {error}") from None


def _slip_near(text: str, number: int) -> str | None:
    """The parser stops at such a line, or a few lines after it."""
    lines = text.split("\n")
    for index in range(min(number, len(lines) - 1), max(number - 3, -1), -1):
        for pattern, advice in _SLIPS.items():
            if re.search(pattern, lines[index]) and (index == number or pattern not in _ONLY_AT_THE_LINE):
                return f"line {index + 1}: {advice}"
    return None
