"""Run each workload here and on its peers, check the results, and print ratios."""

import argparse
import contextlib
import json
import math
import os
import platform
import random
import subprocess
import sys
import time

from benchmarks import cluster, growth, pipelines, pools, spreading, sweeps
from benchmarks.measuring import DISPATCHER, Workload, figure, side_by_side
from tests.backends import aws
from tests.support import s3, services
from tests.support.lab import Lab
from tests.support.relay import Relay


def race(workload, arguments, faster, others=None, within=None, reference=None):
    commands = {name: workload.command(name) for name in ["dispatcher", *["dpdispatcher"] * arguments.peers]}
    times = workload.compare({**commands, **(others or {})}, arguments.repeats)
    times.update({"reference": reference} if reference else {})
    for name, seconds in times.items():
        figure(name, seconds, "s")
    if arguments.peers:
        figure("faster than dpdispatcher by", times["dpdispatcher"] / times["dispatcher"], "x", least=faster)
    for name in times.keys() & {"hyperqueue", "parsl"}:
        figure(f"faster than {name} by", times[name] / times["dispatcher"], "x", least=1)
    if "reference" in times:
        figure("times the reference", times["dispatcher"] / times["reference"], "x", most=within)


def one(arguments):
    """1 tiny task, Shell and Local, whole process"""
    race(Workload(1, {"group_size": 1}), arguments, 3.5)


def many(arguments):
    """5,000 tiny tasks in 2 jobs, Shell and Local; the reference is xargs -P2 bash -c, with no staging"""
    workload = Workload(5000, {"group_size": 2500})
    others = {"reference": ["sh", "-c", """ls -d work/t* | xargs -P2 -n1 bash -c 'cd "$0" && cat in > out'"""]}
    others.update({name: workload.command(name) for name in ["hyperqueue", "parsl"] * arguments.peers})
    race(workload, arguments, 1.3, others)


def logs(arguments):
    """5,000 tiny tasks that each print a line: with their logs coming home, and with the line sent to /dev/null"""
    workloads = {
        name: Workload(5000, {"group_size": 2500}, commands=[f"cat in > out; echo done{sink}"])
        for name, sink in (("without logs", " >/dev/null"), ("with logs", ""))
    }
    times = side_by_side(workloads, arguments.repeats)
    figure("times as much", times["with logs"] / times["without logs"], "x", most=1.15)


def slurm(arguments):
    """60 one-task jobs on Slurm, over SSH with a 40 ms round trip; the reference is one local array job"""
    array = "sbatch -a 0-59 -o /dev/null --wrap 'cd work/t$SLURM_ARRAY_TASK_ID && cat in > out && echo >>../../ended'"
    wait = 'until [ "$(wc -l <ended)" = 60 ]; do sleep 0.02; done'
    with contextlib.closing(Relay(int(cluster.settings()["CLUSTER_SSH_PORT"]), round_trip=0.04)) as relay:
        workload = Workload(60, {"group_size": 1}, "Slurm", ssh=True, port=relay.port)
        race(workload, arguments, 12, {"reference": ["sh", "-c", f": >ended; {array}; {wait}"]})


def uneven(arguments):
    """64 sleeps of log-normal length in one job with para_deg 8; the reference is the total work / 8"""
    chance = random.Random(0)
    sleeps = [round(min(3, chance.lognormvariate(math.log(0.6), 0.9)), 2) for _ in range(64)]
    commands = [f"sleep {seconds}; cat in > out" for seconds in sleeps]
    workload = Workload(64, {"group_size": 0, "para_deg": 8}, commands=commands)
    race(workload, arguments, 2, within=1.35, reference=sum(sleeps) / 8)


def transfer(arguments):
    """4 x 64 MB of random data out and back over SSH; the reference is tar piped through ssh"""
    found = cluster.settings()
    ssh = "ssh -i {CLUSTER_SSH_KEY} -p {CLUSTER_SSH_PORT} -o UserKnownHostsFile={CLUSTER_SSH_KNOWN_HOSTS} ".format(
        **found
    )
    ssh += f"{found['CLUSTER_SSH_USER']}@127.0.0.1"
    script = (
        f'tar -C work -cf - . | {ssh} "mkdir $PWD/remote/a && tar -C $PWD/remote/a -xf -" && '
        f'{ssh} "cd $PWD/remote/a && for t in t*; do cat \\$t/in > \\$t/out; done; '
        'tar -cf - t*/out" | tar -C work -xf -'
    )
    race(
        Workload(4, {"group_size": 0}, ssh=True, mebibytes=64), arguments, 5, {"reference": ["sh", "-c", script]}, 1.75
    )


def prompt(arguments):
    """A two-second task with the default check_interval of 30"""
    workload = Workload(1, {"group_size": 1}, commands=["sleep 2; cat in > out"], options={})
    commands = {name: workload.command(name) for name in ["dispatcher", *["dpdispatcher"] * arguments.peers]}
    for name, seconds in workload.compare(commands, arguments.repeats).items():
        figure(name, seconds, "s")


def idle(arguments):
    """A driver with 2,000 held Slurm jobs, over SSH, with the default check_interval, in its second minute"""
    held = {"group_size": 1, "custom_flags": ["#SBATCH --hold"]}
    workload = Workload(2000, held, "Slurm", ssh=True, options={})
    with cluster.scratch() as folder:
        workload.write(folder)
        driver = subprocess.Popen(workload.command("dispatcher"), cwd=folder, stderr=subprocess.DEVNULL)
        try:
            used = []
            for _ in range(2):
                time.sleep(60)
                with open(f"/proc/{driver.pid}/stat") as status:  # Its own time and its children's.
                    used.append(sum(map(int, status.read().rpartition(")")[2].split()[11:15])))
            (run,) = json.loads(subprocess.check_output([*DISPATCHER, "status", "work", "--json"], cwd=folder))["runs"]
            assert run["driver"] and run["counts"]["waiting"] == 2000
            figure("of one core", 100 * (used[1] - used[0]) / os.sysconf("SC_CLK_TCK") / 60, "%", most=1)
        finally:
            driver.kill()
            driver.wait()
            subprocess.run([*DISPATCHER, "cancel", "work"], cwd=folder, check=True, stdout=subprocess.DEVNULL)


def memory(arguments):
    """The driver's peak memory for one file out and back"""
    for mebibytes in (32, 3072):
        workload = Workload(1, {"group_size": 1}, ssh=True, mebibytes=mebibytes)
        figure(f"{mebibytes} MiB over SSH", workload.once(workload.command("dispatcher")).megabytes, "MB")
    if not services.listening(s3.MINIO_PORT):
        raise cluster.NoClusterError("S3 needs `tests/services/minio up`")
    os.environ.update(s3.KEYS, AWS_DEFAULT_REGION="us-east-1", AWS_EC2_METADATA_DISABLED="true")
    os.environ.update(AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull)
    for mebibytes in (256, 2048):
        with cluster.scratch() as folder, aws.configure(Lab(folder), "AWSBatch", "S3") as lab:
            workload = Workload(1, {"group_size": 1, **lab.resources}, machine=lab.machine, mebibytes=mebibytes)
            with_boto3 = [sys.executable, *workload.command("dispatcher")[1:]]
            figure(f"{mebibytes} MiB through MinIO", workload.once(with_boto3).megabytes, "MB")


def main():
    known = {
        each.__name__: each
        for each in (
            one,
            many,
            logs,
            slurm,
            uneven,
            transfer,
            prompt,
            idle,
            memory,
            *growth.WORKLOADS,
            *pools.WORKLOADS,
            *pipelines.WORKLOADS,
            *sweeps.WORKLOADS,
            *spreading.WORKLOADS,
        )
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(known)}; by default all")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--no-peers", dest="peers", action="store_false", help="time only this package")
    parser.add_argument("--report", help="keep the report of the 100,000 tasks under this name")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(known):
        parser.error(f"no such workload: {', '.join(unknown)}")
    print(f"{len(os.sched_getaffinity(0))} cores, {platform.machine()}, Python {platform.python_version()}")
    for name in arguments.names or known:
        print(f"{name}: {known[name].__doc__}", flush=True)
        try:
            known[name](arguments)
        except cluster.NoClusterError as error:
            print(f"  skipped: {error}")


if __name__ == "__main__":
    main()
