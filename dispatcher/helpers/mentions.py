"""What a command's own words say about files. It takes no shell to see these, and they may be incomplete."""

from __future__ import annotations

import functools
import posixpath
import re
from collections.abc import Iterable
from typing import NamedTuple

_TOKEN = re.compile(r"""[;&|()\n`]|>>|>\|?|<+|(?:[^\s;&|()<>`'"\\]|\\.|'[^']*'|"[^"]*")+""")
_QUOTED = re.compile(r"""\\(.)|'([^']*)'|"([^"]*)\"""")
_INTERPRETER = re.compile(r"(.*/)?(\.|source|(ba|z|k|c|tc|da)?sh|python[\d.]*|perl|Rscript|julia|ruby|node)")
_SCRIPT = re.compile(r".*\.(sh|bash|py|pl|R|r|jl|m|rb|js|lua|tcl|awk)")
_PLAIN = re.compile(r"\w[\w.+-]*(/\w[\w.+-]*)*")
_KEYWORDS = {"if", "elif", "while", "until", "then", "do", "else", "{", "!", "time", "exec"}
_TESTS = (["["], ["[["], ["test"])  # They read no file. It is often a flag, or one that is waited for.
_WRITE_ALL = {"tee", "touch", "rm", "truncate", "flock", "mv", "mkdir"}
_WRITE_LAST = {"cp", "ln", "install", "rsync"}
_NAME_AN_OUTPUT = {">", ">|", ">>", "-o", "--out", "--output", "-log", "--log"}


class Mentions(NamedTuple):
    read: tuple[str, ...]  # Every other word, as it may be a file.
    run: frozenset[str]  # Those of them that are run as programs. No task writes to its own script.
    written: frozenset[str]
    appended: frozenset[str]  # Some of those,
    redirected: frozenset[str]  # those after `>`,
    made: frozenset[str]  # and with those, all that it makes without reading them.


@functools.lru_cache(maxsize=1024)
def mentions_in(steps: tuple[str, ...]) -> Mentions:
    read, run, written, appended = dict[str, None](), set[str](), set[str](), set[str]()
    redirected, made, ahead = set[str](), set[str](), list(steps)
    while ahead:
        for words in _simple_commands(ahead.pop()):
            operands = [
                word
                for before, word in zip(["", *words], words, strict=False)
                if not {before[:1], word[:1]} & {">", "<"}
            ]
            if operands and operands[0] in _WRITE_ALL | _WRITE_LAST:
                written.update(operands[1:] if operands[0] in _WRITE_ALL else operands[-1:])
            if operands and operands[0] in _WRITE_LAST | {"mv", "tee"}:
                made.update(operands[1:] if operands[0] == "tee" else operands[-1:])
            if operands[:1] == ["sed"] and any(each.startswith(("-i", "--in-place")) for each in operands):
                written.add(operands[-1])
            if operands[:2] == ["tee", "-a"]:
                appended.update(operands[2:])
            for before, word in zip(["", *words], words, strict=False):
                option, _, value = word.rpartition("=")
                if before == ">>":
                    appended.add(word)
                if before in _NAME_AN_OUTPUT or option in _NAME_AN_OUTPUT:
                    written.add(value)
                    made.add(value)
                    redirected.update([word] if before in (">", ">|") else [])
                elif not before or _INTERPRETER.fullmatch(before) or is_a_script(word):
                    run.add(word)
                read.update(dict.fromkeys([word, value]))
                if re.search(r"\s", word) and len(ahead) < 100 and word not in steps:  # As after `bash -c`.
                    ahead.append(word)
    words = [word for word in read if word and word not in written and word[0] not in "-<>"]
    return Mentions(tuple(words), *map(frozenset, (run - written, written, appended, redirected, made - appended)))


def plain_names(words: Iterable[str]) -> list[str]:
    """Those that are sure to mean a path below the task's folder."""
    return sorted({name for word in words if _PLAIN.fullmatch(name := word.removeprefix("./"))})


def is_among(words: Iterable[str], name: str) -> bool:
    return any(posixpath.normpath(word) == name for word in words)


def is_a_script(name: str) -> bool:
    return _SCRIPT.fullmatch(name) is not None


def _simple_commands(text: str) -> list[list[str]]:
    commands: list[list[str]] = [[]]
    for token in _TOKEN.findall(text):
        if token in ";&|()\n`":
            commands.append([])
        elif commands[-1] or token not in _KEYWORDS:
            commands[-1].append(_QUOTED.sub(lambda found: "".join(filter(None, found.groups())), token))
    return [words for words in commands if words[:1] not in _TESTS]
