"""The workloads of an open run, and of several machines."""

import contextlib
import json
import os
import random
import re

from benchmarks import cluster
from benchmarks.measuring import LOOPBACK_ONLY, SETTLE, figure, own_python, peers_python, timed
from benchmarks.pipelines import QUEUE_WAIT, SLOTS, waiting_in_the_queue
from tests.support.relay import Relay

CLIENT = cluster.ROOT / "benchmarks/spreading_client.py"


def _require(folder, wanted):
    if [(folder / f"work/t{number}/out").read_text().strip() for number in range(len(wanted))] != wanted:
        raise SystemExit("a result is wrong")


def trials(arguments):
    """64 trials of about 2.5 s in an open run, 8 in flight in one-slot Slurm jobs, with every job waiting 10 s"""
    chance, times = random.Random(0), {}
    seconds = [round(chance.uniform(1.5, 3.5), 2) for _ in range(64)]
    contenders = {"dispatcher": [own_python(), CLIENT, "trials"]}
    contenders |= {"parsl": [*LOOPBACK_ONLY, peers_python(), CLIENT, "parsl"]} if arguments.peers else {}
    for name, command in contenders.items():
        with cluster.scratch() as folder:
            given = {"seconds": seconds, "machine": cluster.machine(folder, "Slurm"), "slots": SLOTS}
            (folder / "workload.json").write_text(json.dumps(given))
            with waiting_in_the_queue(folder, QUEUE_WAIT, workers=SLOTS * (name == "parsl")):
                times[name] = timed(command, folder).seconds
            _require(folder, [str(number) for number in range(64)])
        figure(name, times[name], "s")
    figure("ideal", ideal := QUEUE_WAIT + sum(seconds) / SLOTS, "s")
    figure("times the ideal", times["dispatcher"] / ideal, "x", most=1.3)


def submits(arguments):
    """2,000 and 20,000 calls of `submit`, each with an input, while the Slurm jobs are held"""
    times = []
    for count in (2_000, 20_000):
        with cluster.scratch() as folder:
            for number in range(count):
                (folder / f"work/t{number}").mkdir()
                (folder / f"work/t{number}/in").write_text(str(number))
            given = {"count": count, "machine": cluster.machine(folder, "Slurm")}
            (folder / "workload.json").write_text(json.dumps(given))
            timed([own_python(), CLIENT, "submits"], folder, SETTLE)
            times.append(float(re.search(r"^submits: (.*)", (folder / "output").read_text(), re.M)[1]))
        figure(f"{count:,} tasks", times[-1], "s")
    figure("times as long", times[1] / times[0], "x", most=12)


def three_sites(arguments):
    """200 tasks of 2 s and 1 MiB on three sites over SSH, whose four Slurm jobs each start after 0, 10 and 40 s"""
    count, seconds, slots, waits, size = 200, 2, 4, (0, 10, 40), 1 << 20
    with cluster.scratch() as folder, contextlib.ExitStack() as stack:
        relay, machines = (
            stack.enter_context(contextlib.closing(Relay(int(cluster.settings()["CLUSTER_SSH_PORT"])))),
            [],
        )
        for number in range(count):
            (folder / f"work/t{number}").mkdir()
            (folder / f"work/t{number}/in").write_bytes(os.urandom(size))
        for number, wait in enumerate(waits):
            root = folder / f"remote/site{number}"
            machines.append({**cluster.machine(folder, "Slurm", ssh=True, port=relay.port), "remote_root": str(root)})
            stack.enter_context(waiting_in_the_queue(root, wait))
        given = {"count": count, "seconds": seconds, "slots": slots, "machines": machines}
        (folder / "workload.json").write_text(json.dumps(given))
        took = timed([own_python(), CLIENT, "sites"], folder).seconds
        _require(folder, [str(size)] * count)
    ideal = min((count * seconds / slots + sum(waits[:used])) / used for used in range(1, len(waits) + 1))
    figure("dispatcher", took, "s")
    figure("ideal", ideal, "s")
    figure("times the ideal", took / ideal, "x", most=1.25)
    figure("times the inputs' bytes", relay.moved["up"] / (count * size), "x", most=1.3)


WORKLOADS = (trials, submits, three_sites)
