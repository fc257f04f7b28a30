"""Cancelling, retrying and looking at single tasks."""

import json
import subprocess
from pathlib import Path

import pytest

from dispatcher import ConfigError, Task, TasksFailedError
from tests.support.waiting import until
from tests.trust.conftest import held  # noqa: F401

either_way = pytest.mark.parametrize("pool", [False, True])
with_and_without_a_driver = pytest.mark.parametrize("has_driver", [False, True])


def states(lab):
    return [task.state for task in lab.record.tasks()]


def start(lab, file, has_driver):
    return lab.drive(file) if has_driver else lab.cli("run", file, "--exit-on-submit") and None


def finish(lab, file, driver):
    """The status and the output of the run."""
    driver = driver or lab.drive(file)
    return driver.wait(), driver.stdout.read()


@either_way
@with_and_without_a_driver
def test_a_cancelled_task_stops_alone_and_stays_cancelled_until_it_is_retried(lab, pool, has_driver):
    tasks = [lab.task("t0", lab.gate("later")), lab.task("t1", lab.gate()), *lab.tasks(4)[2:]]
    tasks[2] = lab.task("t2", lab.gate())
    file = lab.file(tasks, {"group_size": 0, "para_deg": 2, "pool": pool})
    driver = start(lab, file, has_driver)
    lab.wait_for("t0", "t1")
    assert lab.cli("cancel", "work", "t3", "t0").stdout == "cancelled 2 tasks\n"
    assert [states(lab)[i] for i in (0, 1, 3)] == ["cancelled", "running", "cancelled"]
    lab.open()
    lab.open("later")
    status, output = finish(lab, file, driver)
    assert (status, "2 tasks will stay cancelled until: dispatcher retry work" in output) == (1, True)
    lab.write("t3/in", "edited")
    lab.cli("run", file, status=1)
    assert (states(lab), lab.ran()) == (["cancelled", "done", "done", "cancelled"], {"t0": 1, "t1": 1, "t2": 1})
    assert lab.cli("retry", "work", "t0").stdout.startswith("1 task to run again; no driver is running")
    lab.cli("resume", "work", status=1)
    lab.cli("retry", "work")
    lab.cli("run", file)
    assert (lab.read("t3/out"), lab.ran()) == ("edited", {"t0": 2, "t1": 1, "t2": 1, "t3": 1})


@either_way
def test_a_retry_straight_after_a_cancel_runs_the_task_once(lab, pool):
    tasks = [lab.task("t0", lab.gate()), lab.task("t1")]
    driver = lab.drive(lab.file(tasks, {"group_size": 0, "pool": pool}))
    lab.wait_for("t0")
    assert (lab.record.cancel("t1"), lab.record.retry(["t1"])) == (1, 1)
    lab.open()
    assert (driver.wait(), lab.ran()) == (0, {"t0": 1, "t1": 1})


def test_a_task_that_has_no_job_yet_is_cancelled_too(lab):
    driver = lab.drive(lab.file(lab.tasks(3, lab.gate()), {"max_jobs": 1}))
    lab.wait_for("t0")
    lab.record.cancel([1])
    lab.open()
    assert (driver.wait(), states(lab), lab.ran()) == (1, ["done", "cancelled", "done"], {"t0": 1, "t2": 1})


def test_retry_gives_a_failed_task_its_retries_back_while_the_driver_runs(lab):
    tasks = [lab.task("t0", f"[ -e {lab.shared}/mended ] || exit 1; touch {lab.shared}/go"), lab.task("t1", lab.gate())]
    driver = lab.drive(lab.file(tasks, machine={"retry_count": 0}))
    until(lambda: lab.ran() and states(lab)[:1] == ["failed"])
    lab.open("mended")
    assert lab.cli("retry", "work").stdout == "1 task to run again\n"
    assert (driver.wait(), lab.ran()) == (0, {"t0": 2, "t1": 1})


@pytest.mark.parametrize("strategy", [{"allow_failure": True}, {"ratio_unfinished": 0.5}, {}])
def test_a_run_with_a_cancelled_task_is_no_success_and_the_rest_goes_on(lab, strategy):
    tasks, resources = lab.tasks(3, lab.gate()), {"strategy": strategy, "max_jobs": 1}
    lab.run(tasks, resources, exit_on_submit=True)
    lab.record.cancel("t0")
    lab.open()
    with pytest.raises(TasksFailedError, match="t0  cancelled"):
        lab.run(tasks, resources, submission={"success_file": "OK"}, continue_on_failure=False)
    assert (states(lab), (lab.work / "OK").exists()) == (["cancelled", "done", "done"], False)


@either_way
@with_and_without_a_driver
def test_cancel_queued_lets_what_is_running_finish(slurm, pool, has_driver):
    resources = {"group_size": 2, "max_jobs": 2, "pool": pool, "custom_flags": ["#SBATCH --hold"]}
    file = slurm.file(slurm.tasks(6, slurm.gate()), resources)
    driver = start(slurm, file, has_driver)
    first = until(
        lambda: list(slurm.work.glob(".dispatcher/*.jsonl")) and [job.id for job in slurm.state.live.values() if job.id]
    )[0]
    subprocess.run(["scontrol", "release", first], check=True)
    slurm.wait_for("t0")
    until(lambda: not has_driver or states(slurm)[0] == "running")
    assert slurm.cli("cancel", "work", "--queued").stdout == "cancelled 5 tasks\n"
    assert (states(slurm), len(slurm.live_jobs())) == (["running", *["cancelled"] * 5], 1)
    slurm.open()
    assert finish(slurm, file, driver)[0] == 1
    assert (states(slurm), slurm.ran()) == (["done", *["cancelled"] * 5], {"t0": 1})
    slurm.run(slurm.tasks(6, slurm.gate()))
    assert set(slurm.ran().values()) == {1} and len(slurm.ran()) == 6


def test_a_job_of_replicas_is_cancelled_whole_or_not_at_all(slurm):
    slurm.run(slurm.tasks(2), {"group_size": 0, "custom_flags": ["#SBATCH --array=1-2 --hold"]}, exit_on_submit=True)
    with pytest.raises(ConfigError, match="Cancel its other tasks too: t1"):
        slurm.record.cancel("t0")
    assert slurm.record.cancel(["t0", "t1"]) == 2
    assert (states(slurm), slurm.live_jobs()) == (["cancelled"] * 2, [])


@pytest.mark.parametrize("holding", ["copied", "in-place", "ssh", "store"])
def test_a_running_tasks_files_can_be_looked_at_and_are_no_results(held, holding):  # noqa: F811
    command = f"echo half >out; echo 1 >state; echo hello; {held.note('t')}; {held.gate()}; echo whole >out"
    tasks = [Task(command, "sub/t", [], ["out"], checkpoint_files="state")]
    held.run(tasks, exit_on_submit=True)
    until(lambda: held.ran() and held.record.where("sub/t")["state"] == "running")
    place = Path(held.cli("fetch", "work", "sub/t", "--partial").stdout.strip())
    assert place.is_relative_to(held.work / ".dispatcher/partial")
    assert {each.name: each.read_text() for each in place.iterdir()} == {
        "out": "half\n",
        "state": "1\n",
        "log": "hello\n",
        "err": "",
    }
    assert (held.work / "sub/t/out").exists() == (holding == "in-place")
    held.open()
    held.run(tasks)
    assert held.read("sub/t/out") == "whole\n"


def test_where_names_the_job_the_host_and_the_folder(lab):
    lab.run(
        [lab.task("t", f"echo $PWD $HOSTNAME >{lab.shared}/is; {lab.note('up')}; {lab.gate()}")], exit_on_submit=True
    )
    lab.wait_for("up")
    found = json.loads(lab.cli("where", "work", "t", "--json").stdout)
    assert [found["folder"], found["host"]] == (lab.shared / "is").read_text().split()
    assert f"job id  {lab.record.tasks()[0].job_id}\n" in lab.cli("where", "work", "t").stdout
    assert "no task or job is called 'u'" in lab.cli("cancel", "work", "t", "u", status=2).stderr
    assert lab.live_jobs()
