"""Jobs that run each other's tasks, on Shell."""

import contextlib
import json
import os
import signal
import subprocess

import pytest

from dispatcher import ConfigError, Resources, Task, TasksFailedError
from dispatcher.script import layout
from tests.support.killing import kill_job
from tests.support.waiting import until

POOL = {"pool": True, "group_size": None, "max_jobs": 2}
QUICK = {"filesystem_grace": 1}


def once(count):
    return {f"t{i}": 1 for i in range(count)}


def held_at_t0(lab, count=6):
    """The first job stays in t0, so the second, which waits for that, takes t2 and t4 from it."""
    first = {0: lab.gate(), 1: f"until grep -q t0 {lab.ledger}; do sleep 0.05; done"}
    return [lab.task(f"t{i}", first.get(i, "")) for i in range(count)]


def run_folder(lab):
    return lab.remote / lab.run_id


def test_without_the_key_there_is_no_pool(lab):
    lab.run(lab.tasks(4), {"group_size": 2}, clean=False)
    assert not Resources().pool
    assert not (run_folder(lab) / layout.POOLS).exists()


def test_the_variable_turns_it_on(lab, monkeypatch):
    monkeypatch.setenv("DISPATCHER_POOL", "1")
    lab.run(held_at_t0(lab), {"group_size": 3}, exit_on_submit=True)
    lab.wait_for(*once(6))
    monkeypatch.setenv("DISPATCHER_POOL", "maybe")
    with pytest.raises(ConfigError, match="DISPATCHER_POOL must be 1 or 0"):
        lab.run(lab.tasks(1))


def test_with_max_jobs_every_task_gets_a_list_at_once(lab):
    tasks = lab.tasks(20)
    assert lab.submission(tasks, POOL).plan().jobs == 2
    lab.run(tasks, POOL, exit_on_submit=True)
    lab.wait_for(*once(20))
    lab.run(tasks, POOL)
    assert (lab.ran(), len(lab.state.jobs)) == (once(20), 2)


def test_every_view_shows_where_a_task_ran(lab):
    tasks = [*held_at_t0(lab, 2), Task(f"{lab.note('t2')}; echo ran in $DISPATCHER_JOB", "t2", outlog=None)]
    file = lab.file(tasks, POOL)
    lab.cli("run", file, "--exit-on-submit")
    lab.wait_for(*once(3))
    until(lambda: lab.finished() == 2)
    home, taker = lab.state.jobs.values()
    assert [task.spec.folder for task in lab.state.members(home)] == ["t0", "t2"]
    planned = json.loads(lab.cli("plan", file, "--json").stdout)["tasks"]
    assert [task["job_id"] for task in planned] == [home.id, taker.id, taker.id]
    assert f"t2 (job {taker.id}, {os.uname().nodename})" in lab.cli("plan", file, "--all").stdout
    lab.open()
    lab.cli("run", file, "--no-clean")
    (run,) = json.loads(lab.cli("status", "work", "--json").stdout)["runs"]
    assert [job["tasks"] for job in run["jobs"]] == [1, 2]
    assert [task["job_id"] for task in run["tasks"]] == [home.id, taker.id, taker.id]
    assert lab.cli("logs", "work", "t2", "--job").stdout == f"ran in {taker.name}\n"
    lab.cli("report", "work")
    data = (lab.root / "report.html").read_text().partition('"runs":')[2]
    (report,) = json.JSONDecoder().raw_decode(data)[0]
    assert [[bar[0] for bar in job[5]] for job in report["jobs"]] == [[0], [1, 2]]


def test_an_edit_stops_a_task_in_the_job_that_took_it(lab):
    tasks = held_at_t0(lab, 4)
    tasks[2] = lab.task("t2", f'[ "$(cat in)" = new ] || {{ {lab.gate("never")}; }}')
    lab.run(tasks, POOL, exit_on_submit=True)
    lab.wait_for("t0", "t2")
    lab.write("t2/in", "new")
    lab.open()
    lab.run(tasks, POOL)
    assert (lab.read("t2/out"), lab.ran()) == ("new", {**once(4), "t2": 2})


def test_an_edit_takes_an_unstarted_task_out_of_the_pool(lab):
    tasks = [*lab.tasks(2, lab.gate()), lab.task("t2")]
    lab.run(tasks, POOL, exit_on_submit=True)
    lab.wait_for("t0", "t1")
    lab.write("t2/in", "new")
    lab.run(tasks, {**POOL, "max_jobs": 3}, exit_on_submit=True)
    lab.wait_for("t2")
    lab.open()
    lab.run(tasks, POOL)
    assert (lab.read("t2/out"), lab.ran()) == ("new", once(3))


def test_only_the_running_task_of_a_killed_job_runs_again(lab):
    tasks = held_at_t0(lab, 8)
    tasks[1] = lab.task("t1", lab.gate("second"))
    lab.run(tasks, POOL, QUICK, exit_on_submit=True)
    lab.wait_for("t0", "t1")
    kill_job(lab.record.tasks()[0].job_id)
    lab.open("second")
    lab.wait_for(*once(8))  # With no driver, the other job goes through the dead one's list, and leaves t0 alone.
    assert lab.ran() == once(8)
    lab.open()
    lab.run(tasks, POOL, QUICK)
    assert lab.ran() == {**once(8), "t0": 2}


def test_a_slot_that_is_killed_does_not_hang_its_job(lab):
    tasks = [
        lab.task("t0", '[ "$DISPATCHER_ATTEMPT" = 2 ] || { read -r _ _ _ slot _ </proc/self/stat; kill -9 $slot; }')
    ]
    lab.run([*tasks, *lab.tasks(3)[1:]], {**POOL, "max_jobs": 1, "para_deg": 2}, QUICK)
    assert lab.ran()["t0"] == 2


@pytest.mark.parametrize("content", [b"", b"d12", b"\0\0\0"])
def test_a_claim_whose_maker_died_before_it_was_whole_is_freed(lab, content):
    tasks = held_at_t0(lab, 2)
    resources = {**POOL, "max_jobs": 1}
    lab.run(tasks, resources, exit_on_submit=True)
    lab.wait_for("t0")
    (job,) = lab.state.jobs
    (run_folder(lab) / layout.task_claim(job, 1)).write_bytes(content)
    lab.open()
    lab.run(tasks, resources, {"retry_count": 0})
    assert lab.ran() == once(2)


def test_a_job_runs_no_task_whose_claim_the_driver_has_voided(lab):
    tasks = held_at_t0(lab, 2)
    lab.run(tasks, {**POOL, "max_jobs": 1}, exit_on_submit=True)
    lab.wait_for("t0")
    (job,) = lab.state.jobs
    (run_folder(lab) / layout.void(layout.task_claim(job, 1))).touch()
    lab.open()
    until(lambda: not lab.live_jobs())
    assert lab.ran() == once(1)


@pytest.mark.parametrize("hint", ["", "x y z", "$(touch pwned) 1", "d1 a[$(touch pwned)]", "- ", "d1 99999"])
def test_a_damaged_hint_loses_nothing_and_repeats_nothing(lab, hint):
    tasks = [*lab.tasks(2, lab.gate()), *lab.tasks(6)[2:]]
    lab.run(tasks, POOL, exit_on_submit=True)
    lab.wait_for("t0", "t1")
    folder = run_folder(lab) / layout.POOLS
    (pool,) = lab.state.pools
    for name in (f"{pool}.0", f"{pool}.1", f"{pool}.first"):
        (folder / name).write_text(f"{hint}\n")
    lab.open()
    lab.run(tasks, POOL, {"retry_count": 0}, clean=False)
    assert lab.ran() == once(6)
    assert not list(lab.root.glob("**/pwned"))


def test_a_requeued_job_goes_on_with_the_task_that_it_had_taken(lab):
    tasks = held_at_t0(lab, 4)
    tasks[2] = lab.task("t2", lab.gate("second"))
    lab.run(tasks, POOL, exit_on_submit=True)
    lab.wait_for(*once(4))
    home, taker = lab.state.jobs.values()
    os.kill(int(taker.id.partition("@")[0]), signal.SIGTERM)
    until(lambda: len(lab.live_jobs()) == 1)
    (run_folder(lab) / layout.claim(taker.name)).unlink()  # A scheduler would start it under its old id.
    lab.open("second")
    subprocess.run(["bash", run_folder(lab) / f"jobs/{home.name}.sh", "1"], check=True, start_new_session=True)
    lab.open()
    lab.run(tasks, POOL, {"retry_count": 0})
    assert (lab.ran(), len(lab.state.jobs)) == ({**once(4), "t2": 2}, 2)


def test_a_higher_max_jobs_brings_more_jobs_to_the_pool(lab):
    tasks = lab.tasks(6, lab.gate())
    lab.run(tasks, {**POOL, "max_jobs": 1}, exit_on_submit=True)
    lab.wait_for("t0")
    assert lab.submission(tasks, {**POOL, "max_jobs": 3, "memory": "1G"}).plan().jobs == 0  # They could not join.
    assert lab.submission(tasks, {**POOL, "max_jobs": 3}).plan().jobs == 2
    lab.run(tasks, {**POOL, "max_jobs": 3}, exit_on_submit=True)
    until(lambda: len(lab.ran()) == 3)
    lab.open()
    lab.run(tasks, {**POOL, "max_jobs": 3})
    assert (lab.ran(), len(lab.state.jobs), len(lab.state.pools)) == (once(6), 3, 0)


def test_a_subset_does_not_wait_for_the_rest_of_the_pool(lab):
    tasks = [lab.task("t0"), lab.task("t1", lab.gate()), lab.task("t2")]
    lab.run(tasks, {**POOL, "max_jobs": 1}, exit_on_submit=True)
    lab.run(tasks[:1], POOL)
    assert lab.read("t0/out") == "t0"
    lab.open()
    lab.run(tasks, POOL)
    assert lab.ran() == once(3)


def test_a_purged_input_is_noticed_by_the_job_that_takes_the_task(lab):
    tasks = [*lab.tasks(2, lab.gate()), lab.task("t2", command="cat in >out; true")]
    lab.run(tasks, POOL, exit_on_submit=True)
    lab.wait_for("t0", "t1")
    next(lab.remote.glob("*/work.*/t2/in")).unlink()
    lab.open()
    lab.run(tasks, POOL)
    assert (lab.read("t2/out"), lab.ran()) == ("t2", once(3))


def test_a_lost_record_is_rebuilt_with_what_jobs_have_taken(lab):
    tasks = held_at_t0(lab)
    lab.run(tasks, POOL, exit_on_submit=True)
    lab.wait_for(*once(6))
    lab.record.path.unlink()
    lab.open()
    lab.run(tasks, POOL)
    assert lab.ran() == once(6)


def test_a_cancel_ends_the_whole_pool(lab):
    tasks = lab.tasks(6, lab.gate())
    lab.run(tasks, POOL, exit_on_submit=True)
    lab.wait_for("t0", "t1")
    assert lab.record.cancel() == 2
    assert {task.state for task in lab.record.tasks()} == {"cancelled"}
    assert (lab.live_jobs(), lab.ran()) == ([], once(2))


def test_a_failed_task_is_retried_while_its_job_goes_on(lab):
    flaky = lab.task("t0", f'[ "$DISPATCHER_ATTEMPT" = 2 ] || exit 1; touch {lab.shared}/go')
    lab.run([flaky, lab.task("t1"), lab.task("t2", lab.gate())], {**POOL, "group_size": 0})
    assert lab.ran() == {**once(3), "t0": 2}


def test_a_broken_set_up_ends_the_run(lab):
    with pytest.raises(TasksFailedError, match="set-up failed"):
        lab.run(lab.tasks(4), {**POOL, "source_list": ["/nowhere"]})
    assert not lab.ran()


def test_tiny_tasks_run_once_whatever_comes_between_them(lab):
    special = {40: "sleep 2.1", 90: '[ "$DISPATCHER_ATTEMPT" = 2 ] || exit 1', 120: ": >in2; : >in2 || exit"}
    tasks = [lab.task(f"t{i}", special.get(i, ""), f"cat in >out; echo >../all/{i}") for i in range(400)]
    resources = {**POOL, "max_jobs": 3, "walltime": "1h", "prepend_script": ["mkdir -p all"]}
    lab.run(tasks, resources, submission={"backward_common_files": ["all"]})
    assert len(list(lab.work.glob("all/*"))) == 400
    assert lab.ran() == {**once(400), "t90": 2}
    assert [task.attempts for task in lab.record.tasks()] == [2 if i == 90 else 1 for i in range(400)]


def test_a_node_that_goes_bad_among_tiny_tasks_is_noticed(lab):
    tasks = [lab.task(f"t{i}", "exit 1" if i >= 50 else "") for i in range(100)]
    lab.run(tasks, {**POOL, "max_jobs": 1}, exit_on_submit=True)
    until(lambda: not lab.live_jobs())
    assert lab.ran() == once(55)


def test_stopping_on_a_failure_stops_the_pool(lab):
    tasks = [lab.task("t0", "exit 1"), lab.task("t1"), lab.task("t2", lab.gate()), *lab.tasks(8)[3:]]
    with pytest.raises(TasksFailedError):
        lab.run(tasks, {**POOL, "max_jobs": 1}, {"retry_count": 0}, continue_on_failure=False)
    lab.open()
    until(lambda: not lab.live_jobs())
    assert set(lab.ran()) <= {"t0", "t1", "t2"}
    lab.run(tasks[1:], POOL)
    assert lab.ran() == once(8)


def test_a_new_estimate_renews_no_retries_while_polling(lab):
    for seconds in range(1, 5):
        with contextlib.suppress(TasksFailedError):
            lab.run(
                [Task(f"{lab.note('t0')}; exit 1", "t", expected_time=seconds)],
                POOL,
                {"retry_count": 0},
                exit_on_submit=True,
            )
        until(lambda: not lab.live_jobs())
    assert lab.ran() == once(1)
