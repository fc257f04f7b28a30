"""One sequence's folders, machines and processes."""

import contextlib
import json
import os
import shutil
import signal
import sys
import traceback
from collections import Counter
from pathlib import Path

from tests.campaign.by_hand.tasks import LIBRARY
from tests.campaign.project import Processes
from tests.support.killing import kill_job

HOLDINGS = ("place", "copies", "linked", "store")
STANDINS = Path(__file__).resolve().parents[2] / "standins"


class World:
    def __init__(self, root, program):
        """`program` is a command line, or a function that a forked child calls in its place, which is faster."""
        self.root, self.work, self.remote, self._program = root, root / "work", root / "remote", program
        self.processes, self.helper, self.library = Processes(root), root / "helper.sh", root / "library.sh"
        for folder in ("work", "remote", "gates", "failures", "tmp", "said", "yarn"):
            (root / folder).mkdir()
        (root / "ledger").touch()
        (root / "hadoop-yarn-applications-distributedshell.jar").touch()
        self.library.write_text(LIBRARY)

    def machine(self, holding, number):
        """Each `number` is another machine."""
        machine = {"batch_type": "Shell", "local_root": str(self.root), "filesystem_grace": 0.3}
        if holding == "place":
            return machine | {"context_type": "LazyLocalContext"}
        if holding == "store":
            return machine | {
                "batch_type": "DistributedShell",
                "context_type": "HDFSContext",
                "remote_root": f"/{number}",
            }
        machine |= {"context_type": "LocalContext", "remote_root": str(self.remote / str(number))}
        return machine | {"remote_profile": {"symlink": holding == "linked"}}

    def save(self, submission):
        (self.root / "submission.json").write_text(json.dumps(submission, indent=1))

    def write(self, path, text):
        """In one step, as an editor saves."""
        (self.work / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / "draft").write_text(text)
        os.replace(self.root / "draft", self.work / path)

    def read(self, path):
        return (self.work / path).read_text() if (self.work / path).exists() else None

    def ledger(self):
        return [line.split() for line in (self.root / "ledger").read_text().split("\n")[:-1]]

    def waiting(self):
        """The process ids of the tasks that are at their gates, by name."""
        last = {int(pid): (event, name) for event, name, pid in self.ledger()}
        return {name: pid for pid, (event, name) in last.items() if event == "waits" and self.processes.has(pid)}

    def is_still(self):
        """Whether every job that is left is held up by a task at its gate."""
        with contextlib.suppress(ProcessLookupError):
            return set(map(os.getsid, self.processes.all())) <= set(map(os.getsid, self.waiting().values()))
        return False

    def doubles(self):
        """The tasks that are at their gates twice over. One whose folder has been purged can do no harm."""
        last = {pid: (event, name) for event, name, pid in self.ledger()}
        alive = (
            name
            for pid, (event, name) in last.items()
            if event == "waits" and self.processes.has(pid) and os.path.exists(f"/proc/{pid}/cwd/{name}.in")
        )
        return [name for name, count in Counter(alive).items() if count > 1]

    def open_gates(self):
        for gate in (self.root / "gates").iterdir():
            gate.unlink()

    def kill_job(self, session):
        kill_job(str(session))
        for file in self.root.glob("yarn/*/pid"):
            if int(file.read_text()) == session:
                file.with_name("state").write_text("FAILED FAILED\n")

    def purge(self):
        for run in self.remote.glob("*/*"):
            shutil.rmtree(run, ignore_errors=True)

    def start(self, words, variables, log):
        """Returns the process id."""
        if pid := os.fork():
            return pid
        status = 70
        try:
            self._become_a_command(variables, log)
            if not callable(self._program):
                os.execv(self._program[0], [*self._program, *words])
            sys.argv = ["dispatcher", *words]
            self._program()
        except SystemExit as end:
            status = end.code or 0
        except BaseException:
            traceback.print_exc()
        finally:
            with contextlib.suppress(OSError):
                sys.stdout.flush()
            os._exit(status)

    def _become_a_command(self, variables, log):
        os.chdir(self.root)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for descriptor in (1, 2):
            os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        for name in [name for name in os.environ if name.startswith("DISPATCHER_")]:
            del os.environ[name]
        root = str(self.root)
        os.environ.update(variables, TMPDIR=f"{root}/tmp")
        os.environ.update(
            STANDIN_HDFS=str(self.remote), STANDIN_YARN=f"{root}/yarn", PATH=f"{STANDINS}:{os.environ['PATH']}"
        )
