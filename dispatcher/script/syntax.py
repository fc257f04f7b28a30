"""Finding where each command begins and ends in bash text. It knows as much of the grammar as that takes."""

from __future__ import annotations

import re
from collections.abc import Container
from typing import NamedTuple

_BLANK = re.compile(r"(?:[ \t]|\\\n)*(?:#[^\n]*)?")
_OPERATOR = re.compile(r";;&|;;|;&|&&|\|\||\|&|<<<|<<-|<<|&>>?|>>|>\||[<>]&|[<>](?!\()|[;&|()\n]|\Z")
_WORD_BEGINS = re.compile(r"[<>]\(")
_PLAIN = re.compile(r"""(?:[^\s;&|()<>'"`$\\]|\\.)+""", re.S)
_QUOTED = re.compile(r"'[^']*'|\$'(?:[^'\\]|\\.)*'", re.S)
_SEPARATORS = ("\n", ";", "&", "&&", "||", "|", "|&")
_CASE_ENDS = (";;", ";&", ";;&")
_LEAD_INS = ("then", "else", "elif", "do", "!", "time", "-p")
_ENDS = {"(": ")", "{": "}", "if": "fi", "while": "done", "until": "done", "for": "done", "select": "done"}
_CLOSING_WORDS = ("}", "fi", "done", "esac")


class Command(NamedTuple):
    """A simple or a compound one, with its redirections."""

    start: int
    end: int
    name: str  # Its first word.
    followed_by: str  # An operator, such as `|`.


class UnclearError(ValueError):
    """The text is not valid, or uses what is not known here."""


class Scan(NamedTuple):
    """Those within others too."""

    commands: list[Command]
    pipelines: list[list[Command]]  # Of two or more.
    process_substitutions: list[int]  # Where the commands of each begin.


def scan(text: str) -> Scan:
    scanner = _Scanner(text)
    try:
        scanner.read_commands([""])
    except RecursionError:
        raise UnclearError from None
    return scanner.found


class _Scanner:
    def __init__(self, text: str) -> None:
        self.found = Scan([], [], [])
        self._text, self._at, self._token_start = text, 0, 0
        self._here_documents: list[re.Pattern[str]] = []  # For their last lines.
        self._in_backquotes = False

    def read_commands(self, ends: Container[str]) -> str:
        """Up to one of these tokens, which it returns."""
        name, start, end, may_be_keyword = "", 0, 0, True
        pipeline: list[Command] = []
        while True:
            token = self._token()
            is_keyword = may_be_keyword and token in (*_LEAD_INS, *_CLOSING_WORDS)
            if is_keyword or token in (*_SEPARATORS, *_CASE_ENDS, ")", "`", ""):
                if name:
                    pipeline.append(Command(start, end, name, token))
                    self.found.commands.append(pipeline[-1])
                    if token not in ("|", "|&"):
                        self.found.pipelines.extend([pipeline] if len(pipeline) > 1 else [])
                        pipeline = []
                if token in ends:
                    return token
                if token not in (*_SEPARATORS, *_LEAD_INS):
                    raise UnclearError
                name, may_be_keyword = "", True
            elif self._read_function_head(token, is_first=not name):
                name, may_be_keyword = "", True
            else:
                is_first = not name
                if is_first:
                    name, start = token, self._token_start
                may_be_keyword = is_first and self._read_compound(token)
                end = self._at

    def _read_function_head(self, token: str, is_first: bool) -> bool:
        if is_first and token == "function":
            self._token()
            self._skip(re.compile(r"\s*\(\s*\)"))
            return True
        if token == "(" and not is_first:
            if self._token() != ")":
                raise UnclearError
            return True
        return is_first and re.fullmatch(r"[\w.:-]+\(\s*\)", token) is not None

    def _read_compound(self, token: str) -> bool:
        """The rest of the compound command that a token begins, if it does."""
        if token == "(" and self._text.startswith("(", self._at):
            self._read_enclosed(")")  # Arithmetic.
        elif token == "[[":
            self._read_up_to(["]]"])
        elif token == "case":
            self._read_up_to(["in"])
            while self._read_up_to([")", "esac"]) == ")" and self.read_commands([*_CASE_ENDS, "esac"]) != "esac":
                pass
        elif token in _ENDS:
            if token in ("for", "select") and self._token() == "(":
                self._read_enclosed(")")
            self.read_commands([_ENDS[token]])
        elif token == "coproc":
            raise UnclearError
        else:
            return False
        return True

    def _read_up_to(self, ends: Container[str]) -> str:
        while (token := self._token()) not in ends:
            if not token:
                raise UnclearError
        return token

    def _token(self) -> str:
        """An operator or a word; "" at the end."""
        self._skip(_BLANK)
        start = self._at
        if self._in_backquotes and self._text.startswith("`", start):
            self._at += 1
        elif not self._skip(_OPERATOR):
            self._read_word()
        token, self._token_start = self._text[start : self._at], start
        if token in ("<<", "<<-"):
            last_line = re.escape(re.sub(r"""['"\\]""", "", self._token()))
            self._here_documents.append(re.compile(rf"^\t*{last_line}$" if "-" in token else f"^{last_line}$", re.M))
            self._token_start = start
        while token == "\n" and self._here_documents:
            found = self._here_documents.pop(0).search(self._text, self._at)
            self._at = min(found.end() + 1, len(self._text)) if found else len(self._text)
        return token

    def _read_word(self) -> None:
        start = self._at
        while True:
            if self._skip(_WORD_BEGINS):
                self.found.process_substitutions.append(self._at)
                self._read_substitution(")")
            elif self._text.startswith("(", self._at) and self._text[start : self._at] not in (*_ENDS, *_LEAD_INS):
                self._at += 1  # An array, a pattern of `extglob`, or the head of a function.
                self._read_enclosed(")")
                if self._text.startswith("{", self._at):
                    break
            elif not (self._skip(_PLAIN) or self._skip(_QUOTED) or self._read_expansion_or_string()):
                break
        if self._at == start:
            raise UnclearError

    def _read_expansion_or_string(self) -> bool:
        if self._text.startswith("`", self._at) and self._in_backquotes:
            return False
        for opening, closing in (("$((", ")"), ("$(", ")"), ("${", "}"), ("`", "`"), ('"', '"'), ("$", "")):
            if self._text.startswith(opening, self._at):
                self._at += len(opening[:2])
                if opening in ("$(", "`"):
                    self._read_substitution(closing)
                elif closing:
                    self._read_enclosed(closing)
                return True
        return False

    def _read_substitution(self, closing: str) -> None:
        was_in_backquotes, self._in_backquotes = self._in_backquotes, self._in_backquotes or closing == "`"
        self.read_commands([closing])
        self._in_backquotes = was_in_backquotes

    def _read_enclosed(self, closing: str) -> None:
        """Text that is no commands, up to and with the character that closes it."""
        while not self._text.startswith(closing, self._at):
            if self._at >= len(self._text):
                raise UnclearError
            if closing == ")" and self._text.startswith("(", self._at):
                self._at += 1
                self._read_enclosed(")")
            elif not ((closing != '"' and self._skip(_QUOTED)) or self._read_expansion_or_string()):
                self._at += 2 if self._text.startswith("\\", self._at) else 1
        self._at += 1

    def _skip(self, pattern: re.Pattern[str]) -> bool:
        if found := pattern.match(self._text, self._at):
            self._at = found.end()
        return found is not None
