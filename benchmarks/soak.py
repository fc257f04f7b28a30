"""SIGKILL drivers at random moments against the real Slurm, and count what ran twice or was lost.

Each task appends its name to a ledger when it starts. Half of the kills hit drivers that work over SSH. Every other
sweep has a pool, in which one task in ten kills its job the first time, before it has done anything. Every third is
a random pipeline, in which an input is edited after one of the kills.
"""

import argparse
import logging
import multiprocessing
import random
import signal
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from benchmarks import cluster
from dispatcher import Machine, Resources, Submission, Task
from tests.support import graphs, no_task_claims

FORK = multiprocessing.get_context("fork")  # So that the kills land in the driver's work, not in its imports.
TASKS = 30


def drive(machine, tasks, resources, task_claims):
    if not task_claims:
        no_task_claims.switch_off()
    logging.basicConfig(level=logging.ERROR)
    loaded = Machine.load_from_dict(machine)
    Submission("work", loaded, resources, task_list=tasks, success_file="_SUCCESS").run_submission(check_interval=1)
    loaded.close()


def sweep(ssh, pool, chance, most_kills, task_claims):
    """One submission, run again until it completes."""
    totals = Counter(sweeps=1, tasks=TASKS)
    with cluster.scratch() as folder:
        ledger, names = folder / "ledger", [f"t{i}" for i in range(TASKS)]
        ledger.touch()
        ledger.chmod(0o666)
        tasks = []
        for name in names:
            (folder / "work" / name).mkdir()
            (folder / "work" / name / "in").write_text(name * 1000)
            command = f"echo {name} >>{ledger}; sleep {chance.uniform(0, 0.3):.2f}; cat in >out"
            if pool and chance.random() < 0.1:
                command = f"mkdir {folder}/died.{name} 2>/dev/null && {{ kill -KILL $$; sleep 60; exit; }}; {command}"
            tasks.append(Task(command, name, ["in"], ["out"]))
        machine, longest = cluster.machine(folder, "Slurm", ssh), 1.0 if ssh else 0.3
        while True:
            resources = Resources(group_size=chance.randint(1, 3), max_jobs=5, pool=pool)
            driver = FORK.Process(target=drive, args=(machine, tasks, resources, task_claims))
            driver.start()
            driver.join(chance.uniform(0, longest) if totals["kills"] < most_kills else None)
            driver.kill()
            driver.join()
            if driver.exitcode != -signal.SIGKILL:
                break
            totals["kills"] += 1
            longest *= 1.01  # A slow machine still gets to the end.
        ran = Counter(ledger.read_text().split())
        outputs = {name: folder / "work" / name / "out" for name in names}
        totals["killed jobs"] += len(list(folder.glob("died.*")))
        totals["driver errors"] += driver.exitcode != 0
        totals["repeated executions"] += sum(ran.values()) - len(ran)
        totals["lost results"] += sum(
            not out.exists() or out.read_text() != name * 1000 for name, out in outputs.items()
        )
    return totals


def pipeline(ssh, chance, most_kills):
    totals, graph = Counter(sweeps=1, tasks=TASKS), graphs.random_graph(chance, TASKS)
    with cluster.scratch() as folder:
        ledger, work = folder / "ledger", folder / "work"
        ledger.touch()
        ledger.chmod(0o666)
        tasks = []
        for name, producers in graph.items():
            (work / name).mkdir()
            (work / name / "in").write_text(f"{name}\n")
            tasks.append(graphs.task_of(name, producers, f"echo {name} >>{ledger}; sleep {chance.uniform(0, 0.3):.2f}"))
        machine, longest = cluster.machine(folder, "Slurm", ssh), 1.0 if ssh else 0.3
        edited, edit_after = chance.choice(list(graph)[:10]), chance.randint(1, 15)
        while True:
            driver = FORK.Process(target=drive, args=(machine, tasks, Resources(max_jobs=5, linger=2), True))
            driver.start()
            driver.join(chance.uniform(0, longest) if totals["kills"] < most_kills else None)
            driver.kill()
            driver.join()
            if driver.exitcode != -signal.SIGKILL:
                break
            totals["kills"] += 1
            longest *= 1.01
            if totals["kills"] == edit_after:
                (work / edited / "in").write_text("edited\n")
        excused = graphs.behind(graph, edited) if totals["kills"] >= edit_after else ()
        ran = Counter(ledger.read_text().split())
        totals["driver errors"] += driver.exitcode != 0
        totals["repeated executions"] += sum(max(0, count - 1 - (name in excused)) for name, count in ran.items())
        outputs = {work / name / "out": text for name, text in graphs.by_hand(graph, work).items()}
        totals["lost results"] += sum(not out.exists() or out.read_text() != text for out, text in outputs.items())
    return totals


def soak(ssh, kills, seed, task_claims):
    chance, totals = random.Random(seed), Counter()
    while totals["kills"] < kills:
        if totals["sweeps"] % 3 == 2:
            totals.update(pipeline(ssh, chance, kills - totals["kills"]))
        else:
            totals.update(sweep(ssh, totals["sweeps"] % 2 == ssh, chance, kills - totals["kills"], task_claims))
    return totals


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-task-claims", action="store_true", help="to see it fail")
    arguments = parser.parse_args()
    cluster.settings()
    began, half = time.monotonic(), -(-arguments.kills // 2)
    with ProcessPoolExecutor(2, FORK) as pool:
        found = list(
            pool.map(
                soak,
                [False, True],
                [half, half],
                [arguments.seed, arguments.seed + 1],
                [not arguments.no_task_claims] * 2,
            )
        )
    faults = ("repeated executions", "lost results", "driver errors")
    for label, totals in zip(("local", "over SSH"), found, strict=True):
        print(
            f"{label}: "
            + ", ".join(f"{totals[key]} {key}" for key in ("kills", "killed jobs", "sweeps", "tasks", *faults))
        )
    print(f"{time.monotonic() - began:.0f} s")
    sys.exit(any(totals[key] for totals in found for key in faults))


if __name__ == "__main__":
    main()
