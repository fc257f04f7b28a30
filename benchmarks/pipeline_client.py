"""The programs that benchmarks/pipelines.py times: `pipeline_client.py FUNCTION`, beside a `workload.json`."""

import glob
import json
import os
import subprocess
import sys
import threading
import time

HELD = {"custom_flags": ["#SBATCH --hold"], "pool": True}


def command_of(name, seconds, earlier):
    read = " ".join(f"../../{each}/out" for each in earlier)
    return f"sleep {seconds}; echo {name} | cat - {read} >out"


def _submit(given, tasks):
    from dispatcher import Machine, Resources, Submission, Task

    listed = [
        Task(command_of(name, *task), name, [f"../../{each}/out" for each in task[1]], ["out"]) for name, task in tasks
    ]
    resources = Resources(**HELD, max_jobs=given["slots"])
    Submission("work", Machine.load_from_dict(given["machine"]), resources, task_list=listed).run_submission()


def whole(given):
    _submit(given, [each for stage in given["stages"] for each in stage.items()])


def stage_by_stage(given):
    for stage in given["stages"]:
        _submit(given, stage.items())


def hyperqueue(given):
    """Its server needs a loopback of its own, so a job only says that it has begun; its worker runs here."""
    from hyperqueue import Job, LocalCluster
    from hyperqueue.cluster import WorkerConfig

    def start_workers():
        for count in range(given["slots"]):
            while len(glob.glob("worker.*")) == count:
                time.sleep(0.02)
            cluster.start_worker(WorkerConfig(cores=1))

    with LocalCluster() as cluster:
        threading.Thread(target=start_workers, daemon=True).start()
        client, job, tasks = cluster.client(), Job(), {}
        for name, task in (each for stage in given["stages"] for each in stage.items()):
            os.makedirs(f"work/{name}")
            words, deps = ["bash", "-c", command_of(name, *task)], [tasks[each] for each in task[1]]
            tasks[name] = job.program(words, cwd=f"work/{name}", stdout=None, stderr=None, deps=deps)
        client.wait_for_jobs([client.submit(job)])


def snakemake(given):
    with open("work/Snakefile", "w") as file:
        for name, task in reversed([each for stage in given["stages"] for each in stage.items()]):
            inputs = f"    input: {[f'{each}/out' for each in task[1]]}\n" if task[1] else ""
            file.write(f"rule:\n{inputs}    output: '{name}/out'\n    shell: 'cd {name}; {command_of(name, *task)}'\n")
    submit = ["--executor", "cluster-generic", "--cluster-generic-submit-cmd", "sbatch --hold -o /dev/null"]
    pace = ["--jobs", str(given["slots"]), "--seconds-between-status-checks", "1"]
    subprocess.run([sys.executable, "-m", "snakemake", *submit, *pace], cwd="work", check=True)


def plan(given):
    from dispatcher import Machine, Submission, Task

    tasks = [Task("fit ../*/*/rdf/out >out", "fit", ["../*/*/rdf/out"], ["out"])]
    for alloy in range(given["count"] // 10):
        tasks.append(Task("relax >out", f"a{alloy}/relax", [], ["out"]))
        for t in range(6):
            tasks.append(Task("md <../../relax/out >out", f"a{alloy}/T{t}/md", ["../../relax/out"], ["out"]))
            tasks += [Task("rdf <../md/out >out", f"a{alloy}/T{t}/rdf", ["../md/out"], ["out"])] * (t % 2)
    found = Submission("work", Machine.load_from_dict(given["machine"]), task_list=tasks).plan()
    assert {task.action for task in found.tasks} == {"run"} and found.waits_for[0]


def chain(given):
    from dispatcher import Machine, Submission, Task

    tasks = [Task("echo 1 >out", "t0", [], ["out"])]
    for n in range(1, given["count"]):
        tasks.append(Task(f"read n <../t{n - 1}/out; echo $((n + 1)) >out", f"t{n}", [f"../t{n - 1}/out"], ["out"]))
    Submission("work", Machine.load_from_dict(given["machine"]), task_list=tasks).run_submission()


if __name__ == "__main__":
    with open("workload.json") as file:
        globals()[sys.argv[1]](json.load(file))
    with open("/proc/self/status") as file:  # For VmHWM.
        print(file.read())
