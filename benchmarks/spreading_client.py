"""The programs that benchmarks/spreading.py times: `spreading_client.py FUNCTION`, beside a `workload.json`."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import FIRST_COMPLETED, wait

HELD = {"custom_flags": ["#SBATCH --hold"]}


def _in_flight(given, submit):
    flying = set()
    for number, seconds in enumerate(given["seconds"]):
        if len(flying) == given["slots"]:
            flying = wait(flying, return_when=FIRST_COMPLETED).not_done
        flying.add(submit(f"t{number}", f"sleep {seconds}; echo {number} >out"))
    wait(flying)


def trials(given):
    from dispatcher import Machine, Resources, Submission, Task

    machine, resources = Machine.load_from_dict(given["machine"]), Resources(**HELD, max_jobs=given["slots"])
    with Submission("work", machine, resources).open() as run:
        _in_flight(given, lambda folder, command: run.submit(Task(command, folder, [], ["out"])))


def parsl(given):
    """Its workers need the same loopback as its interchange, so the jobs only say that they have begun."""
    import parsl
    from parsl.providers import LocalProvider

    @parsl.bash_app
    def shell(command):
        return command

    provider = LocalProvider(worker_init=f"until [ -e {os.getcwd()}/worker.{given['slots']} ]; do sleep 0.02; done")
    executor = parsl.HighThroughputExecutor(
        address="127.0.0.1", max_workers_per_node=given["slots"], cores_per_worker=0.01, provider=provider
    )
    with parsl.load(parsl.Config(executors=[executor])):
        _in_flight(given, lambda folder, command: shell(f"mkdir work/{folder} && cd work/{folder} && {command}"))


def submits(given):
    """Prints the seconds that they took. The jobs are held, and are cancelled afterwards."""
    from dispatcher import Machine, Resources, Submission, Task

    run = Submission("work", Machine.load_from_dict(given["machine"]), Resources(**HELD, max_jobs=8)).open()
    began = time.perf_counter()
    for number in range(given["count"]):
        run.submit(Task("cat in >out", f"t{number}", ["in"], ["out"]))
    print(f"submits: {time.perf_counter() - began}")
    subprocess.run([sys.executable, "-m", "dispatcher", "cancel", "work"], check=True)


def sites(given):
    from dispatcher import Machine, Submission, Task

    machines = [(Machine.load_from_dict(each), {**HELD, "max_jobs": given["slots"]}) for each in given["machines"]]
    tasks = [Task(f"sleep {given['seconds']}; wc -c <in >out", f"t{n}", ["in"], ["out"]) for n in range(given["count"])]
    Submission("work", machines=machines, task_list=tasks).run_submission()


if __name__ == "__main__":
    with open("workload.json") as file:
        globals()[sys.argv[1]](json.load(file))
