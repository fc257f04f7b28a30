"""The workloads that show what a pipeline in one pool is for, and what it costs."""

import contextlib
import json
import resource
import subprocess
import sys
import threading
import time

from benchmarks import cluster, dealers
from benchmarks.measuring import LOOPBACK_ONLY, PEERS, figure, own_python, peers_python, timed

CLIENT = cluster.ROOT / "benchmarks/pipeline_client.py"
QUEUE_WAIT, SLOTS = 10, 8


def _study():
    """Each stage's tasks, with their seconds and the tasks that they read."""
    relax = {f"a{alloy}/relax": (8 if alloy == 0 else 1.5, []) for alloy in range(12)}
    runs = {f"a{alloy}/T{t}": (2, [f"a{alloy}/relax"]) for alloy in range(12) for t in range(3)}
    analyses = {f"{run}-rdf": (0.3, [run]) for run in runs}
    return [relax, runs, analyses, {"all/fit": (1, list(analyses))}]


def pipeline(arguments):
    """12 relaxations, 36 runs, 36 analyses and a fit in 8 one-slot Slurm jobs, with every job waiting 10 s"""
    cluster.settings()
    stages, paths = _study(), {}
    for name, (seconds, earlier) in (each for stage in stages for each in stage.items()):
        paths[name] = seconds + max((paths[each] for each in earlier), default=0)
    work = sum(seconds for stage in stages for seconds, _ in stage.values())
    ideal, times = QUEUE_WAIT + max(*paths.values(), work / SLOTS), {}
    contenders = {"dispatcher": [own_python(), CLIENT, "whole"]}
    if arguments.peers:
        contenders["dispatcher, a submission for each stage"] = [own_python(), CLIENT, "stage_by_stage"]
        contenders["hyperqueue"] = [*LOOPBACK_ONLY, peers_python(), CLIENT, "hyperqueue"]
        contenders["snakemake"] = [_snakemake_python(), CLIENT, "snakemake"]
    for name, command in contenders.items():
        with cluster.scratch() as folder:
            given = {"stages": stages, "machine": cluster.machine(folder, "Slurm"), "slots": SLOTS}
            (folder / "workload.json").write_text(json.dumps(given))
            with waiting_in_the_queue(folder, QUEUE_WAIT, workers=SLOTS * (name == "hyperqueue")):
                times[name] = timed(command, folder).seconds
            if len((folder / "work/all/fit/out").read_text().split()) != 1 + 36 * 3:
                raise SystemExit(f"the result of {name} is wrong")
        figure(name, times[name], "s")
    figure("ideal", ideal, "s")
    figure("times the ideal", times["dispatcher"] / ideal, "x", most=1.25)


def _snakemake_python():
    """It has an environment of its own, as it pins much."""
    home = PEERS / "snakemake"
    if not (home / "bin/snakemake").exists():
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        packages = ["snakemake", "snakemake-executor-plugin-cluster-generic"]
        subprocess.run([home / "bin/pip", "install", "-q", *packages], check=True)
    return home / "bin/python"


@contextlib.contextmanager
def waiting_in_the_queue(folder, seconds, workers=0):
    """Release each held job that works in the folder, so long after its submit. Submit HyperQueue's `workers`."""

    def held():
        rows = subprocess.check_output(["squeue", "-h", "-r", "-o", "%i %r %Z"], text=True).splitlines()
        return [row.split()[0] for row in rows if "Held" in row and f" {folder}" in row]

    def release():
        first_seen = {}
        while not done.wait(0.2):
            now = time.monotonic()
            if due := [job for job in held() if now >= first_seen.setdefault(job, now - 0.1) + seconds - 0.1]:
                subprocess.run(["scontrol", "release", ",".join(due)], check=False)

    if workers:
        job = ["--wrap", "touch worker.$SLURM_ARRAY_TASK_ID", "-a", f"1-{workers}", "-o", "/dev/null", "--hold"]
        subprocess.run(["sbatch", *job], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    done, thread = threading.Event(), threading.Thread(target=release)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        if left := held():
            subprocess.run(["scancel", *left], check=True)


def large_graph(arguments):
    """Planning 10,000 and 100,000 tasks in four stages, the last gathering 3,000 and 30,000 files by a pattern"""
    timings = []
    for count in (10_000, 100_000):
        with cluster.scratch() as folder:
            (folder / "workload.json").write_text(
                json.dumps({"count": count, "machine": cluster.machine(folder, "Shell")})
            )
            timings.append(timed([own_python(), CLIENT, "plan"], folder))
        figure(f"{count:,} tasks", timings[-1].seconds, "s")
    figure("times as long", timings[1].seconds / timings[0].seconds, "x", most=12)
    figure("the peak memory", timings[1].megabytes, "MB", most=500)


def long_chain(arguments):
    """A chain of 10,000 tiny tasks, Shell and Local"""
    with cluster.scratch() as folder:
        (folder / "workload.json").write_text(
            json.dumps({"count": 10_000, "machine": cluster.machine(folder, "Shell")})
        )
        figure("dispatcher", timed([own_python(), CLIENT, "chain"], folder).seconds, "s")
        if (folder / "work/t9999/out").read_text() != "10000\n":
            raise SystemExit("the result is wrong")


def waiting_pool(arguments):
    """Real dealers with simulated slots, on 10 to 100 chains of 10 to 100 tasks and one that gathers their ends"""
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    costs = [dealers.simulate(size, size * size, chains=size).operations for size in (10, 100)]
    figure("100 tasks: file operations for each task", costs[0])
    figure("10,000 tasks, 99% of them not ready", costs[1])
    figure("times as many", costs[1] / costs[0], "x", most=1.25)
    figure("file operations of a job that lingers for 1m", dealers.linger(60))


WORKLOADS = (pipeline, large_graph, long_chain, waiting_pool)
