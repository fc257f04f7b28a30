"""The submissions that `--commands` and `--each` stand for, as the data of a file."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from dispatcher.config import reading, sweeps
from dispatcher.errors import ConfigError, MissingFileError
from dispatcher.helpers import paths
from dispatcher.helpers.mentions import mentions_in, plain_names


def of_commands(file: str, has_copies: bool) -> list[dict[str, Any]]:
    """A task for each line, all in the work dir. Its name depends on no other line, but for one that is the same."""
    text, source = (_standard_input(), "standard input") if file == "-" else (reading.read_text(file), file)
    tasks, seen, files = [], Counter[str](), _Files(source, has_copies)
    for command in _commands_in(text):
        name = sweeps.label_of([command])
        seen[name] += 1
        name += f"-{seen[name]}" if seen[name] > 1 else ""
        log = f"{sweeps.LOGS}/{name}.log"
        own = {"command": command, "task_name": name, "outlog": log, "errlog": log}
        tasks.append({**own, "task_work_path": ".", "forward_named": True, "once": True})
        files.declare_for(tasks[-1])
    if not tasks:
        raise ConfigError(f"{source} has no commands")
    return tasks


class _Files:
    """What the lines say that they write. As in a script, a line that reads such a file comes after its writer."""

    def __init__(self, source: str, has_copies: bool) -> None:
        self._source, self._has_copies = source, has_copies
        self._makers: dict[str, dict[str, Any]] = {}
        self._changers: dict[str, dict[str, Any]] = {}

    def declare_for(self, task: dict[str, Any]) -> None:
        mentions = mentions_in((task["command"],))
        if not {"cd", "pushd"}.isdisjoint(mentions.read):
            return  # Its names are of another folder.
        patterns = [word for word in mentions.read if paths.is_glob(word) and re.fullmatch(r"[\w*?][\w.+*?/-]*", word)]
        for word in (*plain_names(mentions.read), *(each for each in patterns if each not in paths.CATCH_ALLS)):
            for name in paths.select(word, self._makers) if word in patterns else {word} & self._makers.keys():
                _add(self._makers[name], "optional_files", name)
                _add(task, "forward_files", name)
        for name in plain_names(mentions.written - mentions.made | mentions.redirected):
            is_shared = name in mentions.appended and not self._has_copies
            other = self._makers.get(name) or (None if is_shared else self._changers.get(name))
            if (
                other
                and not os.path.isdir(name)
                and (name in mentions.redirected | mentions.appended or name in self._makers)
            ):
                raise ConfigError(
                    f"{self._source}: {other['command']!r} and {task['command']!r} both write to {name}, and lines run "
                    "side by side. Give each a file of its own, or join the two with &&"
                )
            self._changers.update({name: task} if name in mentions.appended else {})
        for name in plain_names(mentions.redirected):
            if not _is_read_first(name, task["command"]):
                _add(task, "optional_files", name)
        self._makers.update((name, task) for name in plain_names(mentions.made) if not os.path.isdir(name))


def _is_read_first(name: str, command: str) -> bool:
    """As in `x=$(cat n); echo $((x + 1)) >n`, where it is an input."""
    return re.search(rf"(?<![\w./-]){re.escape(name)}(?![\w./-])", command.partition(">")[0]) is not None


def _add(task: dict[str, Any], key: str, name: str) -> None:
    if name not in task.setdefault(key, [])[-1:]:
        task[key].append(name)


def _commands_in(text: str) -> Iterator[str]:
    """As in a script, a backslash at the end of a line joins the next to it."""
    begun = ""
    for line in text.split("\n"):
        if not begun and line.lstrip().startswith("#"):
            continue
        if re.search(r"(?<!\\)(\\\\)*\\$", line):
            begun += line[:-1]
            continue
        if command := (begun + line).strip():
            yield command
        begun = ""
    if begun.strip():
        yield begun.strip()


def _standard_input() -> str:
    """A file here with the same content describes the tasks, and so is not taken for something that they read."""
    raw = sys.stdin.buffer.read(reading.MAX_BYTES + 1)
    for entry in list(os.scandir()):
        with contextlib.suppress(OSError):
            if entry.is_file() and entry.stat().st_size == len(raw) and Path(entry).read_bytes() == raw:
                reading.files_read.add(os.path.realpath(entry))
    return reading.decoded(raw, "standard input")


def of_folders(pattern: str, words: Sequence[str]) -> list[dict[str, Any]]:
    """One word is shell text, and several are a program and its arguments."""
    if not words:
        raise ConfigError(f"--each needs a command, as in: --each {shlex.quote(pattern)} -- bash run.sh")
    if os.path.isdir(words[0]) and os.path.isdir(pattern):
        raise ConfigError(f"{words[0]} is a folder, not a command. Put the pattern after --each in quotes")
    pattern = paths.normalise(pattern, "--each")
    folders = [pattern] if os.path.isdir(pattern) else sorted(filter(os.path.isdir, paths.glob_in(".", pattern)))
    if not folders:
        raise MissingFileError(f"--each {pattern!r} matches no folder in {os.getcwd()}")
    command = words[0] if len(words) == 1 else shlex.join(words)
    above = (word for word in sorted(mentions_in((command,)).run) if word.startswith("../"))
    scripts = [word for word in above if _is_a_file_below_here(os.path.normpath(f"{folders[0]}/{word}"))]
    return [{"task_work_path": pattern, "command": command, "forward_files": [".", *scripts], "backward_files": ["."]}]


def _is_a_file_below_here(path: str) -> bool:
    return not path.startswith("../") and os.path.isfile(path)
