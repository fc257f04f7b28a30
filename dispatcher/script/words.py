"""Users' text as shell words in which variables expand and nothing else does."""

from __future__ import annotations

import functools
import re
import shlex

from dispatcher.errors import ConfigError

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_PIECE = re.compile(
    rf"\\(?P<dollar>\$)|\$(?P<bare>{_NAME})|\$\{{(?P<braced>{_NAME})\}}"
    rf"|\$\{{(?P<optional>{_NAME}):-(?P<default>(?:\$\{{{_NAME}\}}|[^}}])*)\}}"
)
_HOME = re.compile(r"~(?:[A-Za-z_][\w.-]*)?(?:/|\Z)", re.A)


def expanding(text: str) -> str:
    """One word in which `$VAR`, `${VAR}`, `${VAR:-text}` and a leading `~` expand. `\\$` is a dollar."""
    home = _HOME.match(text)
    start = home.end() if home else 0
    word = text[:start]
    for piece in _PIECE.finditer(text, start):
        word += _literal(text[start : piece.start()])
        if piece["dollar"]:
            word += r"\$"
        elif name := piece["optional"]:
            # Unquoted, as bash versions disagree on quotes inside "${...}". Use it in assignments only.
            word += f"${{{name}:-{expanding(piece['default'])}}}"
        else:
            word += f'"${{{piece["bare"] or piece["braced"]}}}"'
        start = piece.end()
    return word + _literal(text[start:]) or "''"


def variables_in(text: str) -> list[str]:
    """The names of those that `expanding` expands."""
    names = []
    for piece in _PIECE.finditer(text):
        if name := piece["bare"] or piece["braced"] or piece["optional"]:
            names += [name, *variables_in(piece["default"] or "")]
    return names


def _literal(text: str) -> str:
    return quote(text) if text else ""


@functools.lru_cache(maxsize=256)
def quote(text: str) -> str:
    """One literal word, with no carriage return in the script: Slurm refuses those."""
    return shlex.quote(text).replace("\r", "'$'\\r''")


def split(entry: str, what: str) -> list[str]:
    """The words of a `source_list` or module entry; quotes group, and backslashes stay."""
    lexer = shlex.shlex(entry, posix=True)
    lexer.whitespace_split, lexer.commenters, lexer.escape = True, "", ""
    try:
        return list(lexer)
    except ValueError as error:
        raise ConfigError(f"resources.{what} entry {entry!r}: {error}") from None


def has_substitution(text: str) -> bool:
    return re.search(r"(?<!\\)\$\(|`.*`", text) is not None
