"""Following a page of the manual as its reader would.

The line that opens a block says what to do with it:

    ```yaml sweep.yaml    Save it under that name.
    ```python run         Run it, with `bash` too. It must succeed.
    ```console            Give each command that follows a `$`. It must print the lines below it, and no others.

Any other block is only shown. What differs from one run to the next is listed in `_VARYING`.
"""

import os
import re
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

from dispatcher import Machine, Resources

ROOT = Path(__file__).parent.parent.parent
BLOCK = re.compile(r"^```(\w+(?= )|console) ?(\S*)\n(.*?)^```", re.M | re.S)

_COMMAND = re.compile(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", re.M)
_LOADERS = {"machine.json": Machine, "resources.json": Resources}
_PROGRAMS = {"bash": ["bash", "-e"], "python": [sys.executable]}

# The manual's job ids are 4800 to 4899. On one page, each stands for one real id throughout.
_JOB_ID = r"\b48\d\d(?!\d)"
_DURATION = r"\b(?:\d+m)?\d+(?:\.\d)?s\b"
_DATE = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(?:,\d{3})?"
_FOLDER_OF_A_COPY = r"\d{8}-\d{6}-\w+"
_HOURS = r"\b0\.\d{4}\b"
# What a page shows, and what may be printed in its place.
_VARYING = {
    _DURATION: _DURATION,
    _DATE: _DATE,
    _FOLDER_OF_A_COPY: _FOLDER_OF_A_COPY,
    r"(?<=until )\d{4}-\d\d-\d\d": r"[\d-]{10}",
    _HOURS: _HOURS,
    r"(?<=GPU )\d\b": r"\d",  # Other jobs may hold some of the node's.
    r"\b(?:laptop|login1|node\d+)\b": r"[\w.-]+",
    r"/home/me\b": r"/\S+",
    r"\b(?=\d*[a-f])[0-9a-f]{6,}\b": r"[0-9a-f]{6,}",
    r"\b\d+ jobs? of yours": r"[\d,]+ jobs? of yours",
    r"(?<=\S) {2,}": r" +",  # A column is as wide as its ids and hosts.
}
_PIECE = re.compile("|".join(f"({each})" for each in [_JOB_ID, *_VARYING]))
# A run that takes a few seconds prints these, where a terminal would show a bar.
_PROGRESS = re.compile(r"dispatcher: ([\d,]+/[\d,]+ done|failed so far: )")


@dataclass
class Reader:
    folder: Path
    programs: Path | None = None  # A folder to put first on the PATH.
    patience: float = 30
    _ids: dict = field(default_factory=dict)
    _status: int = 0

    def follow(self, page):
        for kind, name, text in BLOCK.findall(page):
            if kind == "console":
                assert text.startswith("$ "), f"a console block begins with a command:\n{text}"
                for command, shown in _COMMAND.findall(text):
                    self._give(command, shown)
            elif name == "run":
                subprocess.run([*_PROGRAMS[kind], "-c", text], cwd=self.folder, env=self._environment(), check=True)
            else:
                (self.folder / name).write_text(text)
                if name in _LOADERS:
                    _LOADERS[name].load_from_json(self.folder / name)

    def shell(self, command):
        return subprocess.run(
            ["bash", "-c", f"(exit {self._status}); {command}"],
            cwd=self.folder,
            env=self._environment(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def _environment(self):
        folders = [self.programs, Path(sys.executable).parent, os.environ["PATH"]]
        path = os.pathsep.join(str(each) for each in folders if each)
        return {**os.environ, "HOME": str(self.folder), "PATH": path, "PYTHONUNBUFFERED": "1"}

    def _give(self, command, shown):
        command = re.sub(_JOB_ID, lambda found: self._ids[found[0]], command)
        # Where a page says "a few seconds later", its reader looks until the jobs have got that far.
        only_looks = re.match(r"dispatcher (status .*--refresh|logs|where)", command)
        deadline = time.monotonic() + (self.patience if only_looks else 0)
        while True:
            done = self.shell(command)
            if self._agrees(shown, _steady_part(done.stdout)):
                break
            assert time.monotonic() < deadline, f"$ {command}\nThe page shows:\n{shown}It printed:\n{done.stdout}"
        self._status = done.returncode
        assert bool(done.returncode) == ("dispatcher: error:" in shown), f"`{command}` exited with {done.returncode}"

    def _agrees(self, shown, printed):
        found = re.fullmatch(_pattern(shown), printed)
        if not found:
            return False
        ids = dict(self._ids)
        for on_page, real in zip(re.findall(_JOB_ID, shown), found.groups(), strict=True):
            if ids.setdefault(on_page, real) != real:
                return False
        if len(set(ids.values())) < len(ids):
            return False
        self._ids = ids
        return True


def _steady_part(printed):
    return "".join(line for line in printed.splitlines(keepends=True) if not _PROGRESS.match(line))


def _pattern(shown):
    """It has a group for each job id."""
    replacements = [r"(\d+)", *_VARYING.values()]
    parts, position = [], 0
    for piece in _PIECE.finditer(shown):
        parts += [re.escape(shown[position : piece.start()]), replacements[piece.lastindex - 1]]
        position = piece.end()
    return "".join([*parts, re.escape(shown[position:])])
