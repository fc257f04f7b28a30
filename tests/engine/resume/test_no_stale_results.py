"""Edits, slips and faults that must neither leave an old result standing nor cost finished work."""

import mmap
import shutil
import subprocess
import time

import pytest

from dispatcher import (
    ChangeError,
    ConfigError,
    DispatcherError,
    JobRecord,
    RecordError,
    Task,
    TasksFailedError,
)
from tests.backends.shell_and_slurm import configure
from tests.support.waiting import until

NO_RETRY = {"retry_count": 0}


def end_unseen(lab, tasks, **more):
    """Submit gated tasks, and let their jobs end while no driver is there."""
    lab.run(tasks, exit_on_submit=True, **more)
    lab.open()
    until(lambda: not lab.live_jobs())


@pytest.mark.parametrize("context", ["Local", "LazyLocal"])
def test_an_edit_of_an_input_that_is_also_an_output_counts_while_the_driver_is_away(lab, context):
    lab.machine["context_type"] = context
    lab.write("a/in.dat", "v1")
    tasks = [Task(f"{lab.gate()}; cat in.dat >out.dat; sleep 0.05", "a", ["in.dat"], ["*.dat"])]
    end_unseen(lab, tasks)
    lab.write("a/in.dat", "v2")
    lab.run(tasks)
    assert (lab.read("a/in.dat"), lab.read("a/out.dat")) == ("v2", "v2")


@pytest.mark.parametrize(("answer", "result"), [("keep", "a"), ("rerun", "v2")])
def test_in_place_an_input_that_changed_while_its_task_ran_asks(lazy, answer, result):
    tasks = [lazy.task("a", command=f"cat in >out; {lazy.note('read')}; {lazy.gate()}")]
    lazy.run(tasks, exit_on_submit=True)
    lazy.wait_for("read")
    lazy.write("a/in", "v2")
    lazy.open()
    until(lambda: not lazy.live_jobs())
    with pytest.raises(ChangeError, match="in changed while it ran"):
        lazy.run(tasks)
    lazy.run(tasks, on_change=answer)
    lazy.run(tasks)
    assert lazy.read("a/out") == result


def test_in_place_an_output_that_was_not_written_again_is_missing(lazy):
    tasks = [lazy.task("t", command="! grep -q t in || cat in >out")]
    lazy.run(tasks)
    lazy.write("t/in", "b")
    with pytest.raises(TasksFailedError, match="missing output 'out'"):
        lazy.run(tasks)


def test_a_large_file_of_a_broken_download_does_not_pass_for_the_next_versions(lab):
    configure(lab, "Shell", "SSH")
    big = "{ cat in; head -c 17000000 /dev/zero; } >big"
    tasks = [lab.task("a", big, "mkdir -p d; cat in >d/out", outputs=["big", "d*/out"])]  # No look ahead sees that.
    (lab.work / "a/d").symlink_to(lab.shared)
    with pytest.raises(DispatcherError, match="a/d"):
        lab.run(tasks)
    assert lab.read("a/big")[0] == "a"
    (lab.work / "a/d").unlink()
    lab.write("a/in", "v2")
    lab.run(tasks)
    assert (lab.read("a/d/out"), lab.read("a/big")[:2]) == ("v2", "v2")


def test_a_result_that_another_task_replaced_is_made_again_but_one_that_its_user_edited_is_not(lab):
    lab.run([lab.task("a")])
    lab.write("a/out", "annotated")
    lab.run([lab.task("a")])
    assert lab.read("a/out") == "annotated"
    lab.run([lab.task("a", command="echo other | tee out >extra", outputs=["out", "extra"])])
    lab.run([lab.task("a")])
    assert lab.read("a/out") == "a"


def test_adding_an_output_to_a_running_task_asks_instead_of_starting_it_again(lab):
    lab.run([lab.task("a", lab.gate())], exit_on_submit=True)
    more = [lab.task("a", lab.gate(), outputs=["out", "log"])]
    with pytest.raises(ChangeError, match="the outputs changed"):
        lab.run(more)
    lab.open()
    lab.run(more, on_change="keep")
    lab.run(more)
    assert (lab.ran(), (lab.work / "a/log").exists()) == ({"a": 1}, True)


def test_ratio_unfinished_does_not_count_the_results_of_a_completed_run(lab):
    lab.run(lab.tasks(4))
    lab.write("t0/in", "v2")
    lab.run(lab.tasks(4), {"strategy": {"ratio_unfinished": 0.25}})
    assert lab.read("t0/out") == "v2"


@pytest.mark.parametrize("dry_run", [False, True])
def test_a_slip_in_the_machine_or_a_dry_run_elsewhere_gives_up_no_job(lab, dry_run):
    tasks = lab.tasks(1, lab.gate())
    lab.run(tasks, exit_on_submit=True)
    with pytest.raises(ConfigError if dry_run else DispatcherError):
        lab.run(tasks, machine={"remote_root": str((lab.root if dry_run else lab.ledger) / "other")}, dry_run=dry_run)
    lab.open()
    lab.run(tasks)
    assert lab.ran() == {"t0": 1}


def test_a_dry_run_of_a_rerun_gives_up_no_result(lab):
    for options in ({}, {"rerun": True, "dry_run": True}, {}):
        lab.run(lab.tasks(1), **options)
    assert lab.ran() == {"t0": 1}


def test_a_remote_folder_that_cannot_be_entered_is_an_outage_not_a_purge(lab):
    tasks = configure(lab, "Shell", "SSH").tasks(1, lab.gate())
    end_unseen(lab, tasks)
    lab.remote.chmod(0)
    with pytest.raises(DispatcherError, match="outage_timeout"):
        lab.run(tasks, machine={"outage_timeout": 1})
    lab.remote.chmod(0o777)
    lab.run(tasks)
    assert lab.ran() == {"t0": 1}


def test_a_result_that_cannot_be_listed_whole_is_no_success(lab):
    task = configure(lab, "Shell", "SSH").task(
        "a", command="mkdir -p r/sub; touch r/sub/y; chmod 0 r/sub", outputs=["r"]
    )
    with pytest.raises(DispatcherError, match="Permission denied"):
        lab.run([task])


def test_a_common_output_that_was_purged_or_deleted_is_made_again(lab):
    more = {"submission": {"backward_common_files": ["sum"], "success_file": "_SUCCESS"}}
    tasks = lab.tasks(1, f"{lab.gate()}; echo 1 >../sum")
    end_unseen(lab, tasks, **more)
    lab.record.fetch()
    shutil.rmtree(next(lab.remote.iterdir()))
    for _ in range(2):
        lab.run(tasks, **more)
        (lab.work / "sum").unlink()
    assert lab.ran() == {"t0": 3}


def test_a_refused_join_leaves_both_runs_as_they_were(lab):
    tasks = lab.tasks(2, lab.gate())
    for task in tasks:
        lab.run([task], exit_on_submit=True)
    with pytest.raises(RecordError, match="two unfinished runs"):
        lab.run(tasks)
    lab.open()
    for task in tasks:
        lab.run([task])
    assert lab.ran() == {"t0": 1, "t1": 1}


def test_damage_in_an_earlier_runs_lines_does_not_hide_the_later_run(lab):
    tasks = [lab.task("a"), lab.task("b", lab.gate())]
    lab.run(tasks[:1])
    lab.run(tasks, exit_on_submit=True)
    path = lab.record.path
    path.write_text(path.read_text().replace('"type":"Synced"', '"type":"Synxed"', 1))
    lab.open()
    lab.run(tasks)
    assert lab.ran() == {"a": 1, "b": 1}


def test_an_input_that_the_run_rewrote_can_be_sent_again_after_a_purge(lab):
    lab.write("state", "0\n")
    more = {"machine": NO_RETRY, "submission": {"forward_common_files": ["state"], "backward_common_files": ["state"]}}
    tasks = [lab.task("a", f"echo 1 >>../state; test -e {lab.shared}/go || exit 1")]
    with pytest.raises(TasksFailedError):
        lab.run(tasks, **more)
    shutil.rmtree(next(lab.remote.iterdir()))
    lab.open()
    with pytest.raises(DispatcherError, match="Run it again"):
        lab.run(tasks, **more)
    lab.run(tasks, **more)
    assert lab.read("state") == "0\n1\n1\n"


def test_completing_a_few_tasks_completes_them_but_not_the_run_around_them(lab):
    tasks = [lab.task("a", outputs=()), lab.task("b", lab.gate())]
    end_unseen(lab, tasks)
    for listed, runs in ((tasks[:1], 1), (tasks[:1], 2), (tasks, 2)):
        lab.run(listed)
        assert lab.ran() == {"a": runs, "b": 1}


def test_a_rerun_after_a_failed_rerun_forces_all(lab):
    for _ in range(2):
        with pytest.raises(TasksFailedError):
            lab.run([lab.task("a"), lab.task("b", "exit 1")], machine=NO_RETRY, rerun=True)
    assert lab.ran() == {"a": 2, "b": 2}


def test_on_change_rerun_also_drops_the_finished_steps_of_a_failed_task(lab):
    tasks = [Task(["echo $X >mid", "test $X = 2 && cat mid >out"], "a", [], ["out"])]
    with pytest.raises(TasksFailedError):
        lab.run(tasks, {"envs": {"X": 1}}, NO_RETRY)
    lab.run(tasks, {"envs": {"X": 2}}, on_change="rerun")
    assert lab.read("a/out") == "2\n"


def test_running_a_subset_keeps_the_checkpoints_of_the_rest(lab):
    lab.resources["strategy"] = {"retry_from": "folder"}
    retried = lab.task("b", f'{lab.gate()}; echo x >>saved; [ "$DISPATCHER_ATTEMPT" = 2 ] || exit 1', "cat saved >out")
    tasks = [lab.task("a"), retried]
    end_unseen(lab, tasks)
    lab.run(tasks[:1])
    lab.run(tasks)
    assert lab.read("b/out") == "x\nx\n"


def test_a_task_added_in_the_same_folder_cannot_reach_a_collected_result(lab):
    lab.run([lab.task("a")], clean=False)
    lab.run([lab.task("a"), Task("echo scratch >out; touch two", "a", [], ["two"])])
    assert lab.read("a/out") == "a"


def test_of_a_moved_work_dir_and_a_copy_in_its_place_only_one_drives_the_jobs(lab):
    lab.run(lab.tasks(1, lab.gate()), exit_on_submit=True)
    shutil.copytree(lab.work.rename(lab.root / "backup"), lab.work)
    JobRecord.find(lab.root / "backup")[0].cancel()
    assert len(lab.live_jobs()) == 1


@pytest.mark.parametrize(("size", "rerun"), [(1 << 20, False), (10, True)])
def test_a_second_write_through_an_open_memory_map_is_seen(lab, size, rerun):
    path, tasks = lab.write("t/in", bytes(size)), [lab.task("t")]
    if not rerun and subprocess.check_output(["stat", "-fc", "%T", path], text=True).strip() in ("tmpfs", "overlayfs"):
        pytest.skip("this file system does not note such writes")
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        for letter in (b"a", b"b"):
            mapped[:1] = letter
            until(lambda: time.time() > path.stat().st_ctime + 0.05)  # Only then is its stamp trusted.
            lab.run(tasks, rerun=rerun)
            assert (lab.work / "t/out").read_bytes()[:1] == letter
