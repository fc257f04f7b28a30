"""The program that is timed: `client.py PACKAGE WORKLOAD.json`. It is the same for both dispatchers."""

import glob
import importlib
import itertools
import json
import sys
import threading
import time


def folders(workload):
    return [f"t{i}" for i in range(workload["count"])]


def commands(workload):
    return [workload["commands"][i % len(workload["commands"])] for i in range(workload["count"])]


def dispatch(package, workload):
    api = importlib.import_module(package)
    if package == "dpdispatcher":
        workload["machine"].get("remote_profile", {}).pop("known_hosts_file", None)
    tasks = [
        api.Task(command, folder, ["in"], ["out"])
        for command, folder in zip(commands(workload), folders(workload), strict=True)
    ]
    for task, seconds in zip(tasks, workload["expected"], strict=False):
        task.expected_time = seconds
    for task in tasks if workload["cpus"] else ():
        task.cpus = workload["cpus"]
    api.Submission(
        "work",
        api.Machine.load_from_dict(workload["machine"]),
        api.Resources.load_from_dict(workload["resources"]),
        task_list=tasks,
    ).run_submission(**workload["options"])


def hyperqueue_on_slurm(workload):
    """Its server needs a loopback of its own, so a job only says that it has begun; its worker runs here."""
    from hyperqueue.cluster import WorkerConfig

    def start_workers(cluster):
        for count in itertools.count():
            while len(glob.glob("worker.*")) == count:
                time.sleep(0.02)
            cluster.start_worker(WorkerConfig(cores=1))

    hyperqueue(workload, lambda cluster: threading.Thread(target=start_workers, args=[cluster], daemon=True).start())


def hyperqueue(workload, start_workers=lambda cluster: cluster.start_worker()):
    from hyperqueue import Job, LocalCluster

    with LocalCluster() as cluster:
        start_workers(cluster)
        client, job = cluster.client(), Job()
        for command, folder in zip(commands(workload), folders(workload), strict=True):
            job.program(["bash", "-c", command], cwd=f"work/{folder}", stdout=None, stderr=None)
        client.wait_for_jobs([client.submit(job)])


def parsl(workload):
    import parsl

    @parsl.bash_app
    def shell(command):
        return command

    executor = parsl.HighThroughputExecutor(address="127.0.0.1", max_workers_per_node=2)
    with parsl.load(parsl.Config(executors=[executor])):
        pairs = zip(commands(workload), folders(workload), strict=True)
        for future in [shell(f"cd work/{folder} && {command}") for command, folder in pairs]:
            future.result()


if __name__ == "__main__":
    name = sys.argv[1]
    with open(sys.argv[2]) as file:
        given = json.load(file)
    if name.endswith("dispatcher"):
        dispatch(name, given)
    else:
        {each.__name__: each for each in (hyperqueue, hyperqueue_on_slurm, parsl)}[name](given)
    with open("/proc/self/status") as file:  # For VmHWM: ru_maxrss starts from the size of the parent.
        print(file.read())
