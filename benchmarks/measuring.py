"""Timing whole processes on freshly written inputs, and checking what they leave."""

import filecmp
import functools
import json
import os
import random
import re
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from benchmarks import cluster

DISPATCHER = [sys.executable, "-m", "dispatcher"]
PEERS = cluster.ROOT / ".bench"
# HyperQueue's server listens on every interface, so these two run where there is only loopback.
LOOPBACK_ONLY = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
# Without a journal, ext4 steps over every inode freed in the last 5 s when it makes a file, which would
# charge each run for the clearing away of the one before.
SETTLE = 7


class Timing(NamedTuple):
    seconds: float
    megabytes: float | None  # The largest resident size of the driver, if the command is client.py.


def figure(text, value, unit="", least=None, most=None):
    met = (least is None or value >= least) and (most is None or value <= most)
    target = f"at least {least}" if least else f"at most {most}" if most else ""
    verdict = f"   (target: {target}: {'met' if met else 'MISSED'})" if target else ""
    print(f"  {text:46}{value:9.2f} {unit}{verdict}", flush=True)


@functools.cache
def peers_python():
    if not (PEERS / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", PEERS], check=True)
        subprocess.run([PEERS / "bin/pip", "install", "-q", "dpdispatcher==1.1.0", "hyperqueue", "parsl"], check=True)
        (PEERS / "ready").touch()
    return PEERS / "bin/python"


@functools.cache
def own_python():
    """An environment with the tracked files as they are now. Python starts more slowly in the developers' own."""
    uncommitted = subprocess.check_output(["git", "stash", "create"], cwd=cluster.ROOT, text=True).strip()
    _install(uncommitted or "HEAD", PEERS / "current")
    return PEERS / "current/bin/python"


def _install(commit, folder):
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run(["git", "archive", "-o", folder / "source.tar", commit], cwd=cluster.ROOT, check=True)
    subprocess.run([folder / "bin/pip", "install", "-q", folder / "source.tar"], check=True)
    (folder / "ready").touch()


def timed(command, folder, settle=0):
    environment = {**os.environ, "HOME": str(folder), "PATH": f"{os.environ['PATH']}:{PEERS}/bin"}
    os.sync()  # Or the writing of the inputs would be charged to whoever syncs first.
    time.sleep(settle)
    with open(folder / "output", "w+") as output:
        began = time.perf_counter()
        status = subprocess.call(command, cwd=folder, env=environment, stdout=output, stderr=output)
        seconds = time.perf_counter() - began
        output.seek(0)
        text = output.read()
    if status:
        raise SystemExit(f"{command} failed:\n{text[-3000:]}")
    peak = re.search(r"^VmHWM:\s*(\d+) kB", text, re.M)
    return Timing(seconds, int(peak[1]) * 1024 / 1e6 if peak else None)


@dataclass
class Workload:
    """`count` folders with an input `in`, of which each command must leave a copy as `out`."""

    count: int
    resources: dict
    batch_type: str = "Shell"
    ssh: bool = False
    port: int | None = None
    machine: dict | None = None  # In the place of the three above.
    commands: list = field(default_factory=lambda: ["cat in > out"])
    expected: list = field(default_factory=list)  # Each task's expected_time.
    cpus: int | None = None  # Each task's share.
    mebibytes: int = 0
    options: dict = field(default_factory=lambda: {"check_interval": 1})

    def write(self, folder):
        for i in range(self.count):
            (folder / f"work/t{i}").mkdir()
            with open(folder / f"work/t{i}/in", "wb") as file:
                file.write(b"%d\n" % i)
                file.writelines(os.urandom(1 << 20) for _ in range(self.mebibytes))
        machine = self.machine or cluster.machine(folder, self.batch_type, self.ssh, self.port)
        (folder / "workload.json").write_text(json.dumps({**vars(self), "machine": machine}))

    def check(self, folder):
        for i in range(self.count):
            if not filecmp.cmp(folder / f"work/t{i}/in", folder / f"work/t{i}/out", shallow=False):
                raise SystemExit(f"the result of t{i} is wrong")

    def command(self, package):
        python = own_python() if package == "dispatcher" else peers_python()
        wrapper = [] if package.endswith("dispatcher") else LOOPBACK_ONLY
        return [*wrapper, python, cluster.ROOT / "benchmarks/client.py", package, "workload.json"]

    def once(self, command, parent=None):
        with cluster.scratch(parent) as folder:
            self.write(folder)
            # Slurm starts jobs once a second, and no contender is to meet the same moment of that every time.
            out_of_step = random.random() if self.batch_type == "Slurm" else 0
            timing = timed(command, folder, SETTLE if self.count >= 1000 else out_of_step)
            self.check(folder)
        return timing

    def compare(self, commands, repeats):
        """The median seconds of each command. They take turns; one that takes over 15 s runs once."""
        times = {name: [] for name in commands}
        for _ in range(repeats):
            for name, command in commands.items():
                if not times[name] or times[name][0] < 15:
                    times[name].append(self.once(command).seconds)
        return {name: statistics.median(each) for name, each in times.items()}


def side_by_side(workloads, repeats):
    """Print and return the median seconds that this package takes for each. They take turns."""
    turns = [[each.once(each.command("dispatcher")).seconds for each in workloads.values()] for _ in range(repeats)]
    times = dict(zip(workloads, map(statistics.median, zip(*turns, strict=True)), strict=True))
    for name, seconds in times.items():
        figure(name, seconds, "s")
    return times
