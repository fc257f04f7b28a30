"""What every Machine and Context pair must do."""

import contextlib
import os
import random

import pytest

from dispatcher import JobStatus, Task, TasksFailedError
from tests import backends
from tests.support.waiting import until

core = pytest.mark.parametrize("backend", backends.every())
full = pytest.mark.parametrize("backend", backends.every(lambda backend: backend.full))


def once(*names):
    return dict.fromkeys(names, 1)


@core
def test_results_come_home_and_a_second_run_does_nothing(site):
    site.write("common/params", "shared")
    tasks = [site.task(f"t{i}", command="cat in ../common/params >out; echo all >../summary") for i in range(5)]
    more = {"forward_common_files": ["common"], "backward_common_files": ["summary"], "success_file": "_SUCCESS"}
    done = site.run(tasks, {"group_size": 2}, submission=more)
    assert [site.read(f"t{i}/out") for i in range(5)] == [f"t{i}shared" for i in range(5)]
    assert site.read("summary") == "all\n"
    assert (site.work / "_SUCCESS").exists()
    assert {job.job_state for job in done.belonging_jobs} == {JobStatus.finished}
    assert site.remote_runs() == []
    site.run(tasks, {"group_size": 2}, submission=more)
    assert site.ran() == once("t0", "t1", "t2", "t3", "t4")


@core
def test_live_jobs_are_adopted_even_when_their_ids_were_never_recorded(site):
    tasks = site.tasks(3, site.gate())
    site.run(tasks, exit_on_submit=True)
    site.wait_for("t0", "t1", "t2")
    path = site.record.path
    lines = path.read_bytes().splitlines(keepends=True)
    last_intent = max(i for i, line in enumerate(lines) if b'"type":"Intended"' in line)
    path.write_bytes(b"".join(lines[: last_intent + 1]))
    site.run(tasks, {"group_size": 2}, exit_on_submit=True)
    assert len(site.state.jobs) == 3
    assert all(attempt.id for attempt in site.state.jobs.values())
    site.open()
    site.run(tasks)
    assert site.ran() == once("t0", "t1", "t2")
    assert site.read("t2/out") == "t2"


@core
def test_cancel_stops_running_jobs_and_the_next_run_starts_them_again(site):
    tasks = site.tasks(2, site.gate())
    site.run(tasks, exit_on_submit=True)
    site.wait_for("t0", "t1")
    assert len(site.live_jobs()) == 2
    assert site.record.cancel() == 2
    until(lambda: not site.live_jobs())
    assert [task.state for task in site.record.tasks()] == ["cancelled"] * 2
    site.open()
    site.run(tasks)
    assert site.ran() == {"t0": 2, "t1": 2}


@full
def test_only_unfinished_tasks_are_retried_and_failures_are_named(site):
    flaky = site.task("flaky", '[ "$DISPATCHER_ATTEMPT" = 2 ] || exit 1')
    tasks = [site.task("good"), flaky, site.task("bad", "echo Lost atoms >&2; exit 7"), site.task("mute", command=":")]
    with pytest.raises(TasksFailedError) as caught:
        site.run(tasks, {"group_size": 0}, {"retry_count": 1}, {"success_file": "_SUCCESS"})
    assert site.ran() == {"good": 1, "flaky": 2, "bad": 2, "mute": 2}
    bad, mute = caught.value.failures
    assert (bad.name, bad.cause, bad.exit_code, bad.attempts) == ("bad", "exit", 7, 2)
    assert bad.job_id and "Lost atoms" in bad.stderr and "Lost atoms" in site.read("bad/err")
    assert (mute.name, mute.cause, mute.detail) == ("mute", "missing output", "out")
    assert (site.read("good/out"), site.read("flaky/out")) == ("good", "flaky")
    assert not (site.work / "_SUCCESS").exists()
    assert len(site.remote_runs()) == 1


@full
def test_files_and_values_arrive_unchanged(site):
    folder, name, value = "a b/it's $(x) é", '-"q" *;\n.txt', "a 'b' \"c\" `d` ; \\ é\nnext"
    large = random.Random(0).randbytes(1_200_000)
    site.write(f"{folder}/{name}", "odd")
    site.write(f"{folder}/tool", '#!/bin/sh\nprintf %s "$VALUE"\n').chmod(0o755)
    site.write(f"{folder}/traj/old", "old")
    (site.root / "outside").write_bytes(large)
    os.symlink(site.root / "outside", site.work / folder / "linked")
    command = "./tool >value; cp linked copy; mkdir -p deep/er; cat ./-* >deep/er/x.dat; echo new >traj/new # done"
    inputs, outputs = [name, "tool", "linked", "traj"], ["value", "copy", "deep/**/*.dat", "traj"]
    site.run([Task(command, folder, inputs, outputs, task_name="my task: #1")], {"envs": {"VALUE": value}})
    assert site.read(f"{folder}/value") == value
    assert (site.work / folder / "copy").read_bytes() == large
    assert site.read(f"{folder}/deep/er/x.dat") == "odd"
    assert (site.read(f"{folder}/traj/old"), site.read(f"{folder}/traj/new")) == ("old", "new\n")


@full
def test_an_edited_input_reruns_only_its_task_in_a_fresh_folder(site):
    in_place = site.load_machine().context.in_place
    tasks = [site.task("t0", "" if in_place else "[ ! -e stale ] || exit 9; touch stale"), site.task("t1")]
    site.run(tasks, {"group_size": 0}, clean=False)
    site.write("t0/in", "edited")
    site.run(tasks, {"group_size": 0})
    assert site.ran() == {"t0": 2, "t1": 1}
    assert site.read("t0/out") == "edited"


@full
def test_a_job_shows_in_the_queue_and_its_logs_and_metrics_can_be_read(site):
    tasks = [site.task("t0", f"echo loss=-1.5e-3; {site.gate()}", outputs=["out", "log"])]
    tasks[0].outlog = "log"
    site.run(tasks, {"prepend_script": ["echo from the job"]}, exit_on_submit=True)
    site.wait_for("t0")
    (attempt,) = site.state.jobs.values()
    with contextlib.closing(site.load_machine()) as machine:
        until(lambda: [job for job in machine.list_jobs(attempt.scope) if attempt.launch in job.name])
    until(lambda: b"from the job" in b"".join(site.record.logs("t0", stream="job")))
    site.open()
    site.run(tasks, {"prepend_script": ["echo from the job"]})
    assert b"".join(site.record.logs("t0")) == b"loss=-1.5e-3\n"
    assert site.record.metrics(["loss", "none"])[0]["values"] == {"loss": -0.0015, "none": None}


@full
def test_logs_and_undeclared_files_outlast_the_cleaning_and_a_task_without_outputs_gets_all(site):
    site.run([site.task("t", "echo energy=42; echo frames >trajectory"), site.task("bare", outputs=[])])
    record = site.record
    with contextlib.closing(record.machine):
        assert (site.remote_runs(), record.metrics(["energy"])[0]["values"]) == ([], {"energy": 42})
        if not record.machine.context.in_place:
            assert not (site.work / "t/trajectory").exists()
            record.fetch_files("t", "trajectory")
        assert (site.read("t/trajectory"), site.read("bare/out")) == ("frames\n", "bare")
        record.clean()
