"""The checks. They know what the user has written and done, and what the tasks say of themselves in their ledger."""

import functools
import os
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path

from tests.campaign.oracle import STATUSES, ViolationError
from tests.campaign.project import read_files


class Oracle:
    def __init__(self, world):
        self._world = world
        self.written = {}  # What the user last wrote in each file of the work dir.
        self.precious = {}  # Texts that must stay somewhere in the work dir, with what they are.
        self.may_repeat = set()  # The tasks that have had a reason to, since they last started.
        self.may_ask = False
        self.consumers = defaultdict(set)  # Names, by their producer's.
        self.may_lack_remote_outputs = False
        self._ended, self._read = set(), 0

    def excuse(self, tasks):
        """Something has happened that explains a question, or one more run of these tasks."""
        self._read_ledger()
        names = [task.name for task in tasks]
        if self.may_lack_remote_outputs:
            names += self.consumers
        for name in names:
            names += self.consumers[name] - set(names)
        self.may_repeat.update(names)
        self.may_ask = True

    def after_command(self, words, status, output):
        if "Traceback (most recent call last)" in output or status not in {*STATUSES, None}:
            raise ViolationError("commands", [f"`{' '.join(words)}` exited with {status}"])
        if status == 2 and words[0] == "run" and not self.may_ask:
            raise ViolationError("questions", ["nothing has changed, and the run was refused"])
        self._read_ledger()

    def after_success(self, tasks, helper, variables):
        for task in tasks:
            path = task.path("out")
            wanted, found = self._by_hand(task, helper, variables), self._world.read(path)
            if found not in (wanted, f"{wanted}checked\n"):
                raise ViolationError("results", [f"exit 0, but {path} holds {found!r}, and by hand it is {wanted!r}"])
            self._has_read_the_last_results(task)
            self.precious[found] = f"a result in {path}"
        self.may_repeat, self.may_ask = set(), False
        self._ended = {task.name for task in tasks}
        self.nothing_is_lost()

    def none_runs_beside_itself(self):
        if names := self._world.doubles():
            raise ViolationError("repeats", [f"{name} runs beside itself" for name in names])

    def nothing_is_lost(self):
        texts = read_files(self._world.work).values()
        if lost := [what for text, what in self.precious.items() if not any(text.strip() in each for each in texts)]:
            raise ViolationError("losses", [f"{what} is gone" for what in lost])

    def _has_read_the_last_results(self, task):
        if task.producers:
            made = [self._world.read(f"{folder}/{name}.seen").splitlines()[0] for folder, name in task.producers]
            if (found := self._world.read(task.path("seen")).splitlines()[1:]) != 2 * made:
                raise ViolationError("results", [f"exit 0, but {task.name} has read {found}, and not {made}"])

    def _by_hand(self, task, helper, variables):
        """Its producers come before it in the list, so their results have been checked."""
        files = {path: text for path, text in self.written.items() if path.startswith(task.path(""))}
        for folder, name in task.producers or ():
            files |= {f"{folder}/{name}.out": self._world.read(f"{folder}/{name}.out"), f"{folder}/{name}.nonce": ""}
        steps = tuple(task.steps(helper))
        return _run(task.path("out"), steps, tuple(files.items()), tuple(variables.items()), helper.read_text())

    def _read_ledger(self):
        lines = self._world.ledger()
        for event, name, _ in lines[self._read :]:
            if event == "starts" and name in self._ended and name not in self.may_repeat:
                raise ViolationError("repeats", [f"{name} had ended, nothing has changed, and it started again"])
            if event == "starts":
                self._ended.discard(name)
            if event == "ends":
                self._ended.add(name)
        self._read = len(lines)


@functools.lru_cache(maxsize=64)
def _run(output, steps, files, variables, _helper_text):
    """In a clean copy of what the user has written."""
    with tempfile.TemporaryDirectory() as root:
        folder = Path(root, output).parent
        folder.mkdir()
        for path, text in files:
            Path(root, path).parent.mkdir(exist_ok=True)
            Path(root, path).write_text(text)
        for step in steps:
            subprocess.run(
                ["bash", "-ec", step], cwd=folder, env={"PATH": os.environ["PATH"], **dict(variables)}, check=True
            )
        return Path(root, output).read_text()
