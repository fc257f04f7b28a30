"""A work dir, a machine, and a ledger in which tasks note each time that they run."""

import contextlib
import json
import shlex
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from dispatcher import JobRecord, Machine, Resources, Submission, Task
from dispatcher.engine.target import run_prefix
from dispatcher.model import Run
from dispatcher.record.record import records_in
from tests.support.waiting import until


@dataclass
class Lab:
    """`root` can be written by any user, as jobs may run as another. Jobs need only `root/shared`."""

    root: Path
    machine: dict = field(default_factory=dict)
    resources: dict = field(default_factory=dict)
    check_interval: float = 0.5

    def __post_init__(self):
        self.work, self.remote, self.shared = self.root / "work", self.root / "remote", self.root / "shared"
        for folder in (self.work, self.remote, self.shared):
            folder.mkdir(exist_ok=True)
            folder.chmod(0o777)
        self.ledger = self.shared / "ledger"
        self.ledger.touch()
        self.ledger.chmod(0o666)
        self.processes = []

    # Shell text for tasks.

    def note(self, word):
        return f"echo {word} >>{self.ledger}"

    def gate(self, name="go"):
        """Waits until the test opens the gate, or has ended."""
        return f"until [ -e {self.shared}/{name} ] || [ ! -e {self.ledger} ]; do sleep 0.1; done"

    def open(self, name="go"):
        (self.shared / name).touch()

    def ran(self):
        return Counter(self.ledger.read_text().split())

    def wait_for(self, *words):
        until(lambda: not Counter(words) - self.ran(), what=f"{words} in the ledger")

    # Files and submissions.

    def write(self, name, content=""):
        path = self.work / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def read(self, name):
        return (self.work / name).read_text()

    def task(self, name, before="", command="cat in >out", outputs=("out",)):
        """Notes its name, does `before`, and copies its input, which is its name, to its output."""
        if not (self.work / name / "in").exists():
            self.write(f"{name}/in", name)
        return Task("; ".join(filter(None, [self.note(name), before, command])), name, ["in"], list(outputs))

    def tasks(self, count, before=""):
        return [self.task(f"t{i}", before) for i in range(count)]

    def load_machine(self, **more):
        return Machine.load_from_dict({"local_root": str(self.root), **self.machine, **more})

    def submission(self, tasks, resources=None, machine=None, **more):
        loaded = Resources.load_from_dict({"group_size": 1, **self.resources, **(resources or {})})
        return Submission(self.work, self.load_machine(**machine or {}), loaded, task_list=tasks, **more)

    def run(self, tasks, resources=None, machine=None, submission=None, **options):
        built = self.submission(tasks, resources, machine, **submission or {})
        try:
            built.run_submission(**{"check_interval": self.check_interval, **options})
        finally:
            built.machine.close()
        return built

    def file(self, tasks, resources=None, machine=None, **more):
        """A submission file."""
        data = {
            "work_base": str(self.work),
            "machine": {**self.machine, **(machine or {})},
            "resources": {"group_size": 1, **self.resources, **(resources or {})},
            "task_list": [task.serialize() for task in tasks],
            **more,
        }
        path = self.root / "submission.json"
        path.write_text(json.dumps(data))
        return path

    def command(self, *arguments):
        return [str(Path(sys.executable).parent / "dispatcher"), *map(str, arguments)]

    def cli(self, *arguments, status=0, **more):
        done = subprocess.run(self.command(*arguments), capture_output=True, text=True, cwd=self.root, **more)
        assert done.returncode == status, f"{shlex.join(done.args)}\n{done.stdout}\n{done.stderr}"
        return done

    def start(self, *arguments, **more):
        """The command line in the background; it is killed at the end of the test."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        self.processes.append(subprocess.Popen(self.command(*arguments), cwd=self.root, **{**pipes, **more}))
        return self.processes[-1]

    def drive(self, file, *arguments):
        return self.start("run", file, "--check-interval", self.check_interval, *arguments)

    # Looking at what happened.

    @property
    def record(self):
        (record,) = JobRecord.find(self.work, self.load_machine())
        return record

    @property
    def state(self):
        (record,) = records_in(self.work)
        return record.state

    @property
    def run_id(self):
        (run,) = self.state.open_runs.values()
        return run.id

    def finished(self):
        """How many tasks have succeeded, by the machine's word."""
        record = self.record
        with contextlib.closing(record.machine):
            counts = record.status(refresh=True)["counts"]
        return counts["collecting"] + counts["done"]

    def remote_runs(self):
        machine = self.load_machine()
        with contextlib.closing(machine):
            return machine.context.siblings(Run(run_prefix(self.state.home), self.work))

    def live_jobs(self):
        """The recorded jobs that the scheduler still counts as alive."""
        from dispatcher.engine.commands.control import attached

        (record,) = records_in(self.work)
        machine = self.load_machine()
        with contextlib.closing(machine), attached(record, machine, lock=False) as driver:
            refs = driver.site.target.refs(list(record.state.jobs.values()))
            seen = driver.site.target.outage.wait_out(lambda: machine.query(refs)) if refs else {}
        return [name for name, each in seen.items() if each.presence.value != "ended"]

    def close(self):
        for process in self.processes:
            with process:
                process.kill()
        self.ledger.unlink(missing_ok=True)
