"""Pipelines advance in their pool, on the real Slurm over SSH."""

import subprocess
import time

import pytest

from dispatcher import Task
from tests.backends.shell_and_slurm import configure
from tests.pipelines.study import chain, gathering, ran_since, states, study
from tests.support.waiting import until

HELD = {"custom_flags": ["#SBATCH --hold"]}


@pytest.fixture
def cluster(lab):
    return configure(lab, "Slurm", "SSH")


def job_ids(lab):
    return [job.id for job in lab.state.jobs.values()]


def test_four_chains_and_their_gathering_task_run_after_the_driver_has_left(cluster):
    cluster.run(study(cluster), HELD, exit_on_submit=True)
    assert len(job_ids(cluster)) == 4 and not cluster.ran()
    assert "5 waiting for other tasks" in cluster.cli("status", "work").stdout
    assert cluster.record.tasks()[0].waits_for == ["w/b", "x/b", "y/b", "z/b"]
    subprocess.run(["scontrol", "release", ",".join(job_ids(cluster))], check=True)
    until(lambda: cluster.finished() == 9 and not cluster.live_jobs())
    cluster.run(study(cluster), HELD)
    assert len(ran_since(cluster)) == 9 and len(job_ids(cluster)) == 4
    assert cluster.read("fit/all") == "b:w\nb:x\nb:y\nb:z\n"


def test_one_job_does_it_all_if_the_others_never_start(cluster):
    cluster.run(study(cluster), HELD, exit_on_submit=True)
    subprocess.run(["scontrol", "release", job_ids(cluster)[2]], check=True)
    until(lambda: cluster.finished() == 9)
    cluster.run(study(cluster), HELD)
    assert len(ran_since(cluster)) == 9 and cluster.live_jobs() == []


def test_whoever_finishes_the_last_producer_runs_the_consumer_of_a_job_that_has_left(cluster):
    tasks = [*chain(cluster, "x", first=cluster.gate()), *chain(cluster, "y"), gathering(cluster)]
    cluster.run(tasks, {"linger": 0}, exit_on_submit=True)
    until(lambda: cluster.finished() == 2 and len(cluster.live_jobs()) == 1)
    cluster.run(tasks, {"linger": 0}, exit_on_submit=True)
    assert len(job_ids(cluster)) == 2
    cluster.open()
    until(lambda: cluster.finished() == 5)


def fan(lab, count=3):
    """The consumers end only if they all run at once."""
    together = f"until [ $(grep -c md {lab.ledger}) = {count} ]; do sleep 0.1; done"
    first = Task(f"{lab.note('relax')}; {lab.gate()}; echo >data", "relax", [], ["data"])
    return [first, *(Task(f"{lab.note('md')}; {together}", f"md{n}", ["../relax/data"]) for n in range(count))]


def test_jobs_linger_for_a_wider_stage(lab):
    lab.run(fan(lab), exit_on_submit=True)
    lab.wait_for("relax")
    time.sleep(1)
    lab.open()
    until(lambda: lab.finished() == 4)


def test_a_driver_replaces_the_jobs_that_have_not_lingered_only_when_there_is_work(lab):
    driver = lab.drive(lab.file(fan(lab), {"linger": 0}))
    lab.wait_for("relax")
    until(lambda: sum(job.exit is not None for job in lab.state.jobs.values()) == 2)
    time.sleep(1)
    assert len(job_ids(lab)) == 3
    lab.open()
    assert driver.wait() == 0 and len(job_ids(lab)) == 5


def test_no_job_waits_for_another_kind_and_no_stage_for_a_slow_task(lab):
    tasks = [*chain(lab, "x", first=lab.gate()), *chain(lab, "y")]
    for task in tasks[1::2]:
        task.resources = {"envs": {"KIND": "analysis"}}
    driver = lab.drive(lab.file(tasks))
    until(lambda: lab.ran()["yb"] and states(lab)["y/b"] == "done")
    assert states(lab)["x/b"] == "pending" and len(job_ids(lab)) == 3
    lab.open()
    assert driver.wait() == 0 and lab.read("x/b/out") == "b:x\n"


def test_the_longest_chain_goes_first(lab):
    lab.run([lab.task("short"), *chain(lab, "x")], {"max_jobs": 1})
    assert lab.ledger.read_text().split()[0] == "xa"


def test_tasks_with_shares_wait_too(lab):
    tasks = study(lab)
    for number, task in enumerate(tasks):
        task.cpus = 1 + number % 2
    lab.run(tasks, {"cpu_per_node": 3, "max_jobs": 2})
    assert lab.read("fit/all") == "b:w\nb:x\nb:y\nb:z\n" and len(ran_since(lab)) == 9


def test_a_requeued_job_goes_on_with_the_consumers_that_it_had_taken(slurm):
    first = Task("echo >data", "relax", [], ["data"])
    tasks = [first, *(Task(f"{slurm.note(name)}; {slurm.gate()}", name, ["../relax/data"]) for name in "ab")]
    resources = {"para_deg": 4, "max_jobs": 1}
    slurm.run(tasks, resources, exit_on_submit=True)
    slurm.wait_for("a", "b")
    (job,) = job_ids(slurm)
    subprocess.run(["scontrol", "requeue", job], check=True)
    until(lambda: subprocess.check_output(["squeue", "-h", "-j", job, "-o", "%T"]) == b"PENDING\n")
    time.sleep(2)  # slurmd refuses a job in the second in which it revoked its credential.
    subprocess.run(["scontrol", "update", f"job={job}", "StartTime=now"], check=True)
    slurm.wait_for(*"aabb")
    slurm.open()
    slurm.run(tasks, resources)
    assert slurm.ran() == {"a": 2, "b": 2}


def test_a_cancel_ends_a_lingering_job_at_once(lab):
    lab.run(fan(lab), {"linger": "1h"}, exit_on_submit=True)
    lab.wait_for("relax")
    lab.record.cancel()
    until(lambda: not lab.live_jobs())
    assert set(states(lab).values()) == {"cancelled"}
