"""The workloads that show how costs grow: with the number of tasks, and over the rounds of a loop."""

import contextlib
import filecmp
import os
import statistics

from benchmarks import cluster
from benchmarks.measuring import DISPATCHER, SETTLE, Workload, figure, own_python, side_by_side, timed
from dispatcher import Machine, Submission, Task
from dispatcher.helpers import log
from tests.support.relay import Relay

MODEL_SIZE = 40_000_000


def scale(arguments):
    """10,000 and 100,000 tiny tasks in 2 jobs, Shell and Local"""
    small, large = (Workload(count, {"group_size": count // 2}) for count in (10_000, 100_000))
    tenth = statistics.median(small.once(small.command("dispatcher")).seconds for _ in range(arguments.repeats))
    figure("10,000 tasks", tenth, "s")
    with cluster.scratch() as ours:
        large.write(ours)
        first = timed(large.command("dispatcher"), ours, SETTLE)
        large.check(ours)
        figure("100,000 tasks", first.seconds, "s")
        figure("times that of 10,000", first.seconds / tenth, "x", most=12)
        figure("the driver's peak memory", first.megabytes, "MB", most=300)
        again = timed(large.command("dispatcher"), ours)
        figure("running it again", again.seconds, "s")
        figure("as a share of the first run", again.seconds / first.seconds, most=0.1)
        figure("the peak memory of that", again.megabytes, "MB", most=300)
        figure("status", timed([*DISPATCHER, "status", "work"], ours).seconds, "s", most=2)
        figure("report", timed([*DISPATCHER, "report", "work"], ours).seconds, "s")
        figure("the report's size", (ours / "report.html").stat().st_size / 1e6, "MB")
        if arguments.report:
            (ours / "report.html").replace(arguments.report)


def small_jobs(arguments):
    """200 and 2,000 one-task Shell jobs, four at a time"""
    workloads = {f"{count:,} jobs": Workload(count, {"group_size": 1, "max_jobs": 4}) for count in (200, 2000)}
    few, many = side_by_side(workloads, arguments.repeats).values()
    figure("times as long", many / few, "x", most=12)


def million(arguments):
    """100,000 and 1,000,000 tasks in jobs of 1,000, against a model scheduler; the work dir takes 11 GB of memory"""
    seconds = []
    for count in (100_000, 1_000_000):
        command = [own_python(), cluster.ROOT / "benchmarks/model.py", str(count)]
        timing = Workload(count, {}).once(command, "/dev/shm")
        seconds.append(timing.seconds)
        figure(f"{count:,} tasks", timing.seconds, "s")
        figure("the driver's peak memory", timing.megabytes, "MB")
    figure("times as long", seconds[1] / seconds[0], "x", most=12)


def learning_loop(arguments):
    """Three rounds over SSH with a 40 MB model; the first makes 40 MB of data, which the other two read"""
    port = int(cluster.settings()["CLUSTER_SSH_PORT"])
    for cache in ({}, {"cache_size": "1G"}):
        with cluster.scratch() as folder, contextlib.closing(Relay(port)) as relay, log.muted():
            config = cluster.machine(folder, "Shell", ssh=True, port=relay.port)
            with contextlib.closing(Machine.load_from_dict(config | cache)) as machine:
                _three_rounds(folder / "work", machine)
            figure(
                f"sent with{'' if cache else 'out'} a cache", relay.moved["up"] / 1e6, "MB", most=45 if cache else None
            )


def _three_rounds(work, machine):
    (work / "model").write_bytes(os.urandom(MODEL_SIZE))
    task = Task(f"head -c {MODEL_SIZE} /dev/urandom >data", "round0", [], ["data"])
    Submission(work, machine, forward_common_files=["model"], task_list=[task]).run_submission(check_interval=1)
    for folder in (work / "round1", work / "round2"):
        folder.mkdir()
        (folder / "data").symlink_to("../round0/data")
        (folder / "expected").write_bytes((work / "model").read_bytes() + (folder / "data").read_bytes())
        task = Task("cat ../model data >both", folder.name, ["data"], ["both"])
        Submission(work, machine, forward_common_files=["model"], task_list=[task]).run_submission(check_interval=1)
        if not filecmp.cmp(folder / "both", folder / "expected", shallow=False):
            raise SystemExit(f"the result of {folder.name} is wrong")


WORKLOADS = (scale, small_jobs, million, learning_loop)
