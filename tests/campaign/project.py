"""One episode's folders, gates and processes."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from tests.campaign.history import parse_ledger
from tests.campaign.tasks import COMMON_INPUT, COMMON_OUTPUT


@dataclass(frozen=True)
class Settings:
    in_place: bool
    group_size: int
    max_jobs: int
    common_input: bool
    common_output: bool
    pool: bool

    @classmethod
    def draw(cls, chance, pool):
        return cls(
            in_place=chance.random() < 0.3,
            group_size=chance.randint(1, 3),
            max_jobs=chance.randint(1, 4),
            common_input=chance.random() < 0.4,
            common_output=chance.random() < 0.5,
            pool=pool,
        )


def wait_for(condition, seconds, pause=0.05):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
    return True


def read_files(folder):
    """{path: text}. A job may remove a file at any moment."""
    found = {}
    for parent, _, names in os.walk(folder):
        for path in (Path(parent, name) for name in sorted(names)):
            with contextlib.suppress(FileNotFoundError):
                if path.is_file():
                    found[str(path.relative_to(folder))] = path.read_text(errors="replace").strip()
    return dict(sorted(found.items()))


class Processes:
    """Those of an episode, which inherit its folder in a variable."""

    def __init__(self, root):
        self._variable = re.compile(b"=" + re.escape(os.fsencode(root)) + b"[/\0]")

    def all(self):
        return [int(name) for name in os.listdir("/proc") if name.isdigit() and self.has(name)]

    def has(self, pid):
        try:
            return bool(self._variable.search(Path(f"/proc/{pid}/environ").read_bytes()))
        except OSError:
            return False

    def end(self):
        while pids := self.all():
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.05)


class Project:
    def __init__(self, root, settings):
        self.root, self.settings, self.processes = root, settings, Processes(root)
        self.work, self.remote, self.ledger = root / "home0/work", root / "remote", root / "ledger"
        self.copy = self._homes = 0
        for folder in (self.work, self.remote, root / "closed", root / "tmp", root / "sessions"):
            folder.mkdir(parents=True)
        self.ledger.touch()

    def submission(self, tasks):
        settings = self.settings
        machine = {"batch_type": "Shell", "local_root": str(self.work.parent), "filesystem_grace": 1}
        if settings.in_place:
            machine.update(context_type="LazyLocalContext")
        else:
            machine.update(context_type="LocalContext", remote_root=str(self.remote))
        submission = {
            "work_base": self.work.name,
            "machine": machine,
            "resources": {"group_size": settings.group_size, "max_jobs": settings.max_jobs},
            "forward_common_files": [COMMON_INPUT] if settings.common_input else [],
            "backward_common_files": [COMMON_OUTPUT] if settings.common_output else [],
            "task_list": [task.declaration() for task in tasks],
        }
        if settings.pool:
            submission["resources"]["pool"] = True
        return json.dumps(submission, indent=1)

    def write(self, path, text):
        """In one step, as an editor saves: a task in place must not read half a file."""
        (self.work / path).parent.mkdir(exist_ok=True)
        (self.root / "draft").write_text(f"{text}\n")
        os.replace(self.root / "draft", self.work / path)

    def copy_work_dir(self):
        original = self._change_home()
        shutil.copytree(original, self.work, symlinks=True)
        self.copy += 1

    def move_work_dir(self):
        original = self._change_home()
        original.rename(self.work)

    def _change_home(self):
        self._homes += 1
        original, self.work = self.work, self.root / f"home{self._homes}/work"
        self.work.parent.mkdir()
        return original

    def close_gate(self, task):
        (self.root / "closed" / task.name).touch()

    def open_gate(self, task):
        (self.root / "closed" / task.name).unlink(missing_ok=True)

    def open_gates(self):
        for gate in (self.root / "closed").iterdir():
            gate.unlink()

    def executions(self):
        return parse_ledger(self.ledger.read_text())

    def running(self):
        return [each for each in self.executions() if each.ended is None and self.processes.has(each.pid)]

    def is_running(self, task):
        return any(each.stamp == task.stamp(each.stamp.inputs) and each.copy == self.copy for each in self.running())

    def is_quiet_for(self, seconds):
        return time.time() - self.ledger.stat().st_mtime > seconds

    def spawn(self, words, log):
        """Jobs and tasks inherit these variables, which task.sh reads and by which `processes` knows them."""
        env = {name: value for name, value in os.environ.items() if not name.startswith("DISPATCHER_")}
        env.update(CAMPAIGN_ROOT=str(self.root), CAMPAIGN_COPY=str(self.copy), TMPDIR=str(self.root / "tmp"))
        with log.open("wb") as output:
            return subprocess.Popen(
                words, cwd=self.root, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.STDOUT
            )
