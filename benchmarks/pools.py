"""The workloads that show what a pool is for."""

import contextlib
import itertools
import os
import random
import resource
import statistics
import subprocess
import threading
import time
from unittest import mock

from benchmarks import cluster, dealers
from benchmarks.measuring import Workload, figure, side_by_side, timed
from dispatcher.record.record import records_in

RELEASES = (0, 0, 2, 4, 8, 15, 30, 60)
POOL = {"pool": True, "max_jobs": 2}


def busy_queue(arguments):
    """96 uneven tasks in 8 one-slot Slurm jobs, which are released after 0, 0, 2, 4, 8, 15, 30 and 60 s"""
    cluster.settings()
    chance = random.Random(0)
    lengths = [min(4, chance.lognormvariate(0, 0.8)) for _ in range(96)]
    sleeps = [round(109 * length / sum(lengths), 2) for length in lengths]
    ends = (tenths / 10 for tenths in itertools.count())
    ideal = next(end for end in ends if sum(max(0, end - start) for start in RELEASES) >= sum(sleeps))
    held = {"group_size": 12, "custom_flags": ["#SBATCH --hold"]}
    commands = [f"sleep {seconds}; cat in > out" for seconds in sleeps]
    contenders = {"dispatcher, with a pool": ("dispatcher", {**held, "pool": True})}
    if arguments.peers:
        contenders["dispatcher, without"] = ("dispatcher", held)
        contenders["dpdispatcher"] = ("dpdispatcher", held)
        contenders["hyperqueue"] = ("hyperqueue_on_slurm", held)
    times = {}
    for name, (package, resources) in contenders.items():
        workload = Workload(96, resources, "Slurm", commands=commands)
        command = workload.command(package)
        with cluster.scratch() as folder:
            workload.write(folder)
            with _releasing(folder, submit=package == "hyperqueue_on_slurm"):
                times[name] = timed(command, folder).seconds
            workload.check(folder)
        figure(name, times[name], "s")
    figure("ideal", ideal, "s")
    figure("times the ideal", times["dispatcher, with a pool"] / ideal, "x", most=1.15)


@contextlib.contextmanager
def _releasing(folder, submit):
    """Release the jobs that work in the folder, on the timetable. HyperQueue's are submitted for it."""

    def held():
        rows = subprocess.check_output(["squeue", "-h", "-r", "-o", "%i %r %Z"], text=True).splitlines()
        return [row.split()[0] for row in rows if "Held" in row and f" {folder}" in row]

    def release():
        if submit:
            job = ["--wrap", "touch worker.$SLURM_ARRAY_TASK_ID", "-a", "0-7", "-o", "/dev/null", "--hold"]
            subprocess.run(["sbatch", *job], cwd=folder, check=True, stdout=subprocess.DEVNULL)
        for seconds in RELEASES:
            done.wait(began + seconds - time.monotonic())
            while not done.is_set() and not (jobs := held()):
                done.wait(0.05)
            if not done.is_set():
                subprocess.run(["scontrol", "release", jobs[0]], check=True)

    done, began, thread = threading.Event(), time.monotonic(), threading.Thread(target=release)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        if left := held():
            subprocess.run(["scancel", *left], check=True)


def walltime(arguments):
    """30 tasks of 4 s in Shell jobs of 10 s, five at a time"""
    for pool in (False, True):
        resources = {"pool": pool, "group_size": 6, "max_jobs": 5, "walltime": "10s"}
        workload = Workload(30, resources, commands=["echo >>../../../../starts; sleep 4; cat in > out"])
        with cluster.scratch() as folder:
            workload.write(folder)
            timed(workload.command("dispatcher"), folder)
            workload.check(folder)
            cut_off = len((folder / "starts").read_text()) - 30
        figure(f"tasks cut off, {'with' if pool else 'without'} a pool", cut_off, most=1 if pool else None)


def longest_first(arguments):
    """Eight tasks of 1 s and one of 8 s, listed last, with expected_time, in two Shell jobs"""
    lengths = [1] * 8 + [8]
    workload = Workload(9, POOL, commands=[f"sleep {each}; cat in > out" for each in lengths], expected=lengths)
    figure("dispatcher", workload.compare({"": workload.command("dispatcher")}, arguments.repeats)[""], "s", most=10.5)


def many_in_a_pool(arguments):
    """5,000 tiny tasks in 2 jobs, Shell and Local, with a pool and without"""
    workloads = {"without": Workload(5000, {"group_size": 2500}), "with a pool": Workload(5000, POOL)}
    without, pooled = side_by_side(workloads, arguments.repeats).values()
    figure("times as much", pooled / without, "x", most=1.15)


def three_nodes(arguments):
    """48 tasks of 2 s and one CPU, in one Slurm job of three nodes with four CPUs each"""
    site = subprocess.run([cluster.ROOT / "tests/sites/services/slurm-nodes", "path"], capture_output=True, text=True)
    if site.returncode:
        raise cluster.NoClusterError("this needs `tests/sites/services/slurm-nodes up`, and root")
    resources = {"number_node": 3, "cpu_per_node": 4, "pool": True, "max_jobs": 1}
    command, times = "sleep 2; cat in > out", []
    for _ in range(arguments.repeats):
        with (
            cluster.scratch() as folder,
            mock.patch.dict(os.environ, PATH=f"{site.stdout.strip()}:{os.environ['PATH']}"),
        ):
            machine = {"batch_type": "Slurm", "context_type": "LocalContext", "remote_root": str(folder / "remote")}
            workload = Workload(48, resources, machine=machine, commands=[command], cpus=1)
            workload.write(folder)
            timed(workload.command("dispatcher"), folder)
            workload.check(folder)
            (record,) = records_in(folder / "work")
            (job,) = record.state.jobs.values()
            times.append(job.exit.time - job.began)
    figure("from the job's start to its end", statistics.median(times), "s")
    figure("times the ideal", statistics.median(times) / (48 * 2 / 12), "x", most=1.3)


def large_pool(arguments):
    """Up to 1,000 real dealers that draw on 100 tasks each, with simulated slots"""
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    costs = {jobs: dealers.simulate(jobs, 100 * jobs) for jobs in (10, 100, 1000)}
    for jobs, cost in costs.items():
        figure(f"{jobs:,} jobs: file operations for each task", cost.operations)
        figure("  entries of lists read for each task", cost.entries_read)
        figure("  tasks taken from another job", 100 * cost.taken, "%")
    figure("operations with 1,000 jobs against 10", costs[1000].operations / costs[10].operations, "x", most=1.25)


WORKLOADS = (busy_queue, walltime, longest_first, many_in_a_pool, three_nodes, large_pool)
