"""The workloads that show how costs grow: with the number of tasks, and over the rounds of a loop."""

import contextlib
import filecmp
import os
import statistics

from benchmarks import cluster
from benchmarks.measuring import DISPATCHER, SETTLE, Workload, figure, own_python, timed
from dispatcher import Machine, Submission, Task
from dispatcher.helpers import log
from tests.support.relay import Relay

MODEL_SIZE = 40_000_000


def scale(arguments):
    """10,000 and 100,000 tiny tasks in 2 jobs, Shell and Local"""
    small, large = (Workload(count, {"group_size": count // 2}) for count in (10_000, 100_000))
    tenth = statistics.median(small.once(small.command("dispatcher")).seconds for _ in range(arguments.repeats))
    figure("10,000 tasks", tenth, "s")
    with cluster.scratch() as ours, cluster.scratch() as theirs:
        folders, first = {"dispatcher": ours, "release": theirs}, {}
        for name, folder in folders.items():
            large.write(folder)
            first[name] = timed(large.command(name), folder, SETTLE)
            large.check(folder)
        figure("100,000 tasks", first["dispatcher"].seconds, "s")
        figure("times that of 10,000", first["dispatcher"].seconds / tenth, "x", most=12)
        figure("the release", first["release"].seconds, "s")
        figure("the driver's peak memory", first["dispatcher"].megabytes, "MB", most=180)
        figure("the release's", first["release"].megabytes, "MB")
        _run_again(large, folders, arguments.repeats)
        figure("status", timed([*DISPATCHER, "status", "work"], ours).seconds, "s", most=2)
        figure("report", timed([*DISPATCHER, "report", "work"], ours).seconds, "s")
        figure("the report's size", (ours / "report.html").stat().st_size / 1e6, "MB")
        if arguments.report:
            (ours / "report.html").replace(arguments.report)


def _run_again(workload, folders, repeats):
    turns = [[timed(workload.command(name), folder) for name, folder in folders.items()] for _ in range(repeats)]
    ours, theirs = (statistics.median(timing.seconds for timing in each) for each in zip(*turns, strict=True))
    figure("running it again", ours, "s")
    figure("the release", theirs, "s")
    figure("as a share of the release's", ours / theirs, most=0.33)
    figure("the peak memory of that", turns[0][0].megabytes, "MB")


def million(arguments):
    """100,000 and 1,000,000 tasks in jobs of 1,000, against a model scheduler; the work dir takes 11 GB of memory"""
    seconds = []
    for count in (100_000, 1_000_000):
        command = [own_python(), cluster.ROOT / "benchmarks/model.py", str(count)]
        timing = Workload(count, {}).once(command, "/dev/shm")
        seconds.append(timing.seconds)
        figure(f"{count:,} tasks", timing.seconds, "s")
        figure("the driver's peak memory", timing.megabytes, "MB", most=1500)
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


WORKLOADS = (scale, million, learning_loop)
