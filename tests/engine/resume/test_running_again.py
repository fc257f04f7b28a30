"""The table of what happens when a submission is run again."""

import contextlib
import logging
import os
import shutil
import threading
from unittest import mock

import pytest

from dispatcher import ChangeError, JobRecord, JobStatus, Task, TasksFailedError
from dispatcher.engine.ledger import digests
from dispatcher.engine.loop.driver import Driver
from dispatcher.errors import CancelledError
from dispatcher.record import entries, outline
from dispatcher.record.lock import BusyError, Message
from dispatcher.record.record import Record
from dispatcher.task import spec_of
from tests.support.waiting import until


@pytest.fixture
def halfway(lab):
    """t0 is home, and t1 is running."""
    tasks = [lab.task("t0"), lab.task("t1", lab.gate())]
    lab.run(tasks, exit_on_submit=True)
    lab.wait_for("t0", "t1")
    until(lambda: lab.record.fetch() or (lab.work / "t0/out").exists())
    return tasks


def test_new_resources_keep_finished_tasks_and_adopt_live_jobs(lab, halfway):
    more = [*halfway, lab.task("t2", command="echo $DPDISPATCHER_QUEUE_NAME >out")]
    lab.run(more, {"queue_name": "other", "group_size": 5}, exit_on_submit=True)
    lab.open()
    lab.run(more, {"queue_name": "other", "group_size": 5})
    assert lab.ran() == {"t0": 1, "t1": 1, "t2": 1}
    assert lab.read("t2/out") == "other\n"


@pytest.mark.parametrize(("retry_from", "lines"), [("start", 1), ("folder", 5)])
def test_a_failed_task_gets_a_fresh_budget(lab, retry_from, lines):
    lab.resources["strategy"] = {"retry_from": retry_from}
    tasks = [
        lab.task("good"),
        lab.task("bad", f"echo x >>checkpoint; [ -e {lab.shared}/go ] || exit 1", "cp checkpoint out; echo well >&2"),
    ]
    for runs in (2, 4):
        with pytest.raises(TasksFailedError, match="after 2 attempts"):
            lab.run(tasks, machine={"retry_count": 1})
        assert lab.ran() == {"good": 1, "bad": runs}
    lab.open()
    lab.run(tasks)
    assert lab.read("bad/out") == "x\n" * lines
    assert lab.read("bad/err") == "well\n", "the failure's log would pass for the success's"


def test_polling_with_exit_on_submit_does_not_renew_the_budget(lab):
    tasks = [lab.task("bad", "exit 1"), lab.task("slow", lab.gate())]

    def poll():
        return lab.run(tasks, machine={"retry_count": 1}, exit_on_submit=True).belonging_tasks[0].task_state

    until(lambda: poll() is JobStatus.failed)
    assert poll() is JobStatus.failed
    lab.open()
    with pytest.raises(TasksFailedError):
        until(lambda: not poll())
    assert lab.ran() == {"bad": 2, "slow": 1}


def test_reordering_and_adding_run_only_the_new_tasks(lab):
    tasks = lab.tasks(3)
    lab.run(tasks, {"group_size": 2})
    lab.run([lab.task("new"), *reversed(tasks)])
    assert lab.ran() == {"t0": 1, "t1": 1, "t2": 1, "new": 1}


def test_jobs_of_unlisted_tasks_are_left_alone_and_mentioned(lab, halfway, caplog):
    caplog.set_level(logging.INFO)
    lab.run(halfway[:1])
    assert "no longer listed: 1 job" in caplog.text
    assert len(lab.live_jobs()) == 1
    lab.open()
    lab.run(halfway)
    assert lab.ran() == {"t0": 1, "t1": 1}
    assert lab.read("t1/out") == "t1"


def test_identical_tasks_are_two_tasks(lab):
    for _ in range(2):
        lab.run([lab.task("t0", outputs=["ou?"])] * 2, {"group_size": 0})
    assert lab.ran() == {"t0": 2}


def test_tasks_that_share_a_place_are_told_apart_by_their_hashes(lab):
    tasks = [Task(f"{lab.note(name)}; echo {name}", ".", backward_files=["log"]) for name in "abc"]
    lab.run(tasks, {"group_size": 0})
    lab.run(tasks[::-1])
    assert lab.ran() == {"a": 1, "b": 1, "c": 1}
    assert lab.read("log") == "a\nb\nc\n"


@pytest.mark.parametrize("group_size", [1, 2])
def test_an_edited_task_never_runs_beside_its_old_self(lab, group_size):
    old_self = f"trap 'sleep 0.3; {lab.note('stopped')}; exit' TERM; {lab.note('armed')}; {lab.gate('never')}"
    edited = lab.task("t0", f"grep -q new in || {{ {old_self}; }}; grep -q stopped {lab.ledger} || exit 1")
    tasks = [edited, lab.task("t1", lab.gate())]
    resources = {"group_size": group_size, "para_deg": 2}
    lab.run(tasks, resources, exit_on_submit=True)
    lab.wait_for("armed", "t1")
    lab.write("t0/in", "new")
    lab.run(tasks, resources, {"retry_count": 0}, on_task_done=lambda result: lab.open())
    assert lab.ran() == {"t0": 2, "armed": 1, "stopped": 1, "t1": 1}
    assert lab.read("t0/out") == "new"


def test_an_old_self_that_has_not_started_never_does(lab):
    tasks = [lab.task("first", lab.gate()), lab.task("second", lab.note("$(cat in)-ran"))]
    lab.run(tasks, {"group_size": 2}, exit_on_submit=True)
    lab.wait_for("first")
    lab.write("second/in", "new")
    lab.run(tasks, {"group_size": 2}, {"filesystem_grace": 0.2}, on_task_done=lambda result: lab.open())
    assert lab.ran() == {"first": 1, "second": 1, "new-ran": 1}


def test_going_back_to_an_earlier_input_runs_again(lab):
    for content in "aba":
        lab.write("t0/in", content)
        lab.run([lab.task("t0")], clean=False)
        assert lab.read("t0/out") == content
    assert lab.ran() == {"t0": 3}


def test_a_common_input_reruns_every_task_and_a_touch_reruns_none(lab):
    for content in "aab":
        lab.write("params", content)
        lab.run(lab.tasks(2), submission={"forward_common_files": ["params"]})
    assert lab.ran() == {"t0": 2, "t1": 2}


def test_an_edit_that_keeps_size_and_time_is_noticed(lab):
    path = lab.write("t0/in", "aa")
    os.utime(path, (1000, 1000))
    lab.run([lab.task("t0")])
    path.write_text("bb")
    os.utime(path, (1000, 1000))
    lab.run([lab.task("t0")])
    assert lab.read("t0/out") == "bb"


@pytest.mark.parametrize("context", ["Local", "LazyLocal"])
def test_files_that_only_the_old_version_made_are_moved_aside(lab, context):
    lab.machine["context_type"] = context
    for content in ("old", "new"):
        lab.write("t0/in", content)
        lab.run([lab.task("t0", command="touch $(cat in).dat", outputs=["*.dat"])])
    left = sorted(path.name for path in (lab.work / "t0").glob("*.dat"))
    aside = [path.name for path in lab.work.glob(".dispatcher/superseded/*/t0/*")]
    assert (left, aside) == (["new.dat"], ["old.dat"])


@pytest.mark.parametrize("context", ["Local", "LazyLocal"])
def test_what_an_unfinished_run_wrote_is_no_change_of_input(lab, context):
    lab.machine["context_type"] = context
    lab.write("a/traj/start", "0")
    lab.write("a/state", "0")
    both = Task(f"{lab.note('a')}; echo 1 >traj/next; echo 1 >state; touch scratch", "a", ["*"], ["traj", "state"])
    tasks = [both, lab.task("slow", lab.gate())]
    until(lambda: lab.run(tasks, exit_on_submit=True).belonging_tasks[0].task_state is JobStatus.finished)
    lab.run(tasks, exit_on_submit=True)
    assert lab.ran()["a"] == 1
    lab.write("a/traj/start", "edited")
    lab.open()
    lab.run(tasks, on_change="rerun")
    assert lab.ran() == {"a": 2, "slow": 1}


@pytest.mark.parametrize("change", ["command", "environment"])
@pytest.mark.parametrize(("answer", "runs"), [("keep", 1), ("rerun", 2)])
def test_a_changed_command_or_environment_asks_and_the_answer_is_recorded(
    lab, halfway, monkeypatch, change, answer, runs
):
    resources = {"envs": {"A": "1"}} if change == "environment" else {}
    for task in halfway if change == "command" else ():
        task.command += "; true"
    with pytest.raises(ChangeError, match=f"the {change} changed, for .*t1"):
        lab.run(halfway, resources)
    assert len(lab.live_jobs()) == 1
    monkeypatch.setenv("DISPATCHER_ON_CHANGE", answer)
    lab.run(halfway, resources, exit_on_submit=True)
    monkeypatch.delenv("DISPATCHER_ON_CHANGE")
    lab.open()
    lab.run(halfway, resources)
    lab.run(halfway, resources)
    assert lab.ran() == {"t0": runs, "t1": runs}


def test_mending_the_command_of_a_failed_task_asks_nothing(lab):
    with pytest.raises(TasksFailedError):
        lab.run([lab.task("good"), lab.task("bad", "exit 1")], machine={"retry_count": 0})
    lab.run([lab.task("good"), lab.task("bad")])
    assert lab.ran() == {"good": 1, "bad": 2}


def test_another_machine_keeps_collected_results_and_stops_the_old_jobs(lab, halfway, caplog):
    job = lab.record.tasks()[1].job_id
    lab.run(halfway, machine={"remote_root": str(lab.root / "elsewhere")}, exit_on_submit=True)
    assert f"stopped jobs {job} there" in caplog.text
    lab.wait_for("t1", "t1")
    assert lab.ran()["t0"] == 1


def test_another_name_for_the_same_machine_adopts(lab, halfway):
    os.symlink(lab.remote, lab.root / "alias")
    lab.open()
    lab.run(halfway, machine={"remote_root": str(lab.root / "alias")})
    assert lab.ran() == {"t0": 1, "t1": 1}


def test_after_completion_only_tasks_with_intact_outputs_are_skipped(lab, caplog):
    caplog.set_level(logging.INFO)
    tasks = [*lab.tasks(2), lab.task("none", outputs=[])]
    lab.run(tasks)
    (lab.work / "t1/out").unlink()
    lab.run(tasks)
    assert lab.ran() == {"t0": 1, "t1": 2, "none": 2}
    assert "1 skipped as finished, 2 to run" in caplog.text
    lab.run(tasks, {"envs": {"A": "1"}})
    lab.run(tasks, {"envs": {"A": "1"}}, rerun=True)
    assert lab.ran() == {"t0": 3, "t1": 4, "none": 4}


def test_an_interrupted_rerun_goes_on(lab):
    tasks = [lab.task("t0", lab.gate())]
    lab.open()
    lab.run(tasks)
    (lab.shared / "go").unlink()
    lab.run(tasks, rerun=True, exit_on_submit=True)
    lab.open()
    lab.run(tasks, rerun=True)
    assert lab.ran() == {"t0": 2}


def test_a_result_deleted_in_an_unfinished_run_is_fetched_again(lab, halfway):
    (lab.work / "t0/out").unlink()
    lab.open()
    lab.run(halfway)
    assert (lab.read("t0/out"), lab.ran()["t0"]) == ("t0", 1)


def test_dry_run_sends_inputs_and_submits_nothing(lab):
    lab.run(lab.tasks(2), dry_run=True)
    assert sorted(path.read_text() for path in lab.remote.glob("*/work.*/t*/in")) == ["t0", "t1"]
    assert not lab.state.jobs
    lab.run(lab.tasks(2))
    assert lab.ran() == {"t0": 1, "t1": 1}


def test_a_work_dir_made_anew_inherits_nothing(lab):
    lab.run(lab.tasks(1), clean=False)
    for remove in (lambda: lab.work.rename(lab.root / "aside"), lambda: shutil.rmtree(lab.work)):
        remove()
        lab.run(lab.tasks(1), clean=False)
    assert lab.ran() == {"t0": 3}


def test_a_moved_work_dir_goes_on(lab, halfway):
    lab.work = lab.work.rename(lab.root / "moved")
    lab.open()
    lab.run(halfway)
    assert (lab.ran(), lab.read("t1/out")) == ({"t0": 1, "t1": 1}, "t1")


def test_a_copied_record_never_drives_its_originals_jobs(lab, halfway):
    copy = shutil.copytree(lab.work, lab.root / "copy")
    (record,) = JobRecord.find(copy)
    record.cancel()
    record.clean(force=True)
    assert len(lab.live_jobs()) == 1
    lab.open()
    lab.run(halfway)
    assert lab.ran() == {"t0": 1, "t1": 1}
    assert not (copy / "t1/out").exists()


def test_unrelated_submissions_run_at_once_and_can_later_be_joined(lab):
    meet = f"until [ $(wc -l <{lab.ledger}) -ge 2 ]; do sleep 0.05; done"
    tasks = lab.tasks(2, meet)
    threads = [threading.Thread(target=lab.run, args=([task],)) for task in tasks]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(JobRecord.find(lab.work)) == 2
    lab.run([*tasks, lab.task("t2")])
    lab.run(tasks[:1])
    lab.run(tasks[1:])
    assert lab.ran() == {"t0": 1, "t1": 1, "t2": 1}


def test_new_versions_that_a_killed_driver_had_not_listed_yet_are_the_ones_that_count(lab, monkeypatch):
    monkeypatch.setattr(digests, "_TICK_NS", 0)  # The inputs' stamps are the same in every run.
    tasks = lab.tasks(1)
    lab.run(tasks)
    with mock.patch.object(entries.Listed, "to_json", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        lab.run(tasks, rerun=True)
    lab.run(tasks)
    assert (lab.ran(), lab.record.status()["counts"]["done"]) == ({"t0": 2}, 1)


@pytest.mark.parametrize("after", ["_saved", "records_near"])
def test_a_second_driver_sees_tasks_that_the_first_records_while_it_is_choosing(lab, after, monkeypatch):
    lab.run([lab.task("elsewhere")])
    task, first = lab.task("t"), Record(lab.record.path).lock()
    outline.save(first)
    first.driver.reserve([spec_of(task)])
    look = getattr(outline, after)

    def look_and_be_overtaken(*given):
        seen = look(*given)
        if "tree.key" not in first.state.tasks:
            first.add(entries.TasksAdded([entries.Row("tree.key", "", "key", 0, spec_of(task))]))
            first.driver.end_reservation()
        return seen

    monkeypatch.setattr(outline, after, look_and_be_overtaken)
    with contextlib.closing(first), pytest.raises(BusyError):
        lab.run([task])


def test_a_cancel_that_comes_while_the_old_machines_jobs_are_stopped_is_heard(lab, halfway, monkeypatch):
    def catch_up(driver, original=Driver.catch_up):
        driver.session.record.driver.send(Message.CANCEL)
        original(driver)

    monkeypatch.setattr(Driver, "catch_up", catch_up)
    with pytest.raises(CancelledError):
        lab.run(halfway, machine={"remote_root": str(lab.root / "elsewhere")}, exit_on_submit=True)
