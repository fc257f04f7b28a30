"""Failures of tasks, jobs, records and disks."""

import errno
import json
import os
import shutil
import signal

import pytest

from dispatcher import DispatcherError, JobStatus, RecordError, Task, TasksFailedError
from dispatcher.contexts import transfer
from dispatcher.contexts.local import LocalContext
from dispatcher.helpers import disk
from tests.support.killing import kill_job
from tests.support.waiting import until

NO_RETRY = {"retry_count": 0}


def failures(lab, *arguments, **keywords):
    with pytest.raises(TasksFailedError) as caught:
        lab.run(*arguments, **keywords)
    return caught.value


def test_the_error_says_what_failed_why_and_what_next(lab):
    error = failures(lab, [*lab.tasks(2), lab.task("bad", "echo ERROR: Lost atoms >&2; exit 7")])
    job = error.failures[0]
    assert isinstance(error, RuntimeError)
    assert str(error).splitlines() == [
        f"1 of 3 tasks failed; 2 results in {lab.work}.",
        f"  bad  exit 7 after 4 attempts (job {job.job_id}, {job.host})",
        "       ERROR: Lost atoms",
        f"Logs: dispatcher logs {lab.work} bad    Run it again to retry only these.",
    ]


def test_without_continue_on_failure_it_stops_early_and_collects_what_is_finished(lab):
    tasks = [lab.task("good"), lab.task("bad", "exit 1"), lab.task("slow", lab.gate()), lab.task("never")]
    error = failures(lab, tasks, {"group_size": 0}, NO_RETRY, continue_on_failure=False)
    assert "continue_on_failure is off" in str(error)
    assert lab.read("good/out") == "good"
    assert "never" not in lab.ran()


def test_when_the_first_tasks_all_fail_the_rest_are_not_submitted(lab):
    resources = {"max_jobs": 2, "strategy": {"max_initial_failures": 3}}
    error = failures(lab, lab.tasks(30, "exit 1"), resources, {"retry_count": 1})
    assert "the first 3 tasks all failed and none succeeded" in str(error)
    assert len(lab.ran()) <= 5


def test_a_few_bad_tasks_at_the_start_cannot_stop_every_run(lab):
    tasks = [*lab.tasks(3, "exit 1"), lab.task("good")]
    for _ in range(2):
        failures(lab, tasks, {"max_jobs": 1, "strategy": {"max_initial_failures": 3}}, NO_RETRY)
    assert lab.ran()["good"] == 1


def test_first_attempts_that_all_fail_do_not_stop_a_run_whose_retries_succeed(lab):
    tasks = lab.tasks(6, '[ "$DISPATCHER_ATTEMPT" = 2 ] || exit 1')
    lab.run(tasks, {"max_jobs": 2, "strategy": {"max_initial_failures": 3}})
    assert set(lab.ran().values()) == {2}


def test_a_missing_source_file_fails_the_job_and_a_failing_one_only_warns(lab, caplog):
    error = failures(lab, lab.tasks(1), {"source_list": ["/no/such.sh"]}, NO_RETRY)
    assert (error.failures[0].cause, lab.ran()) == ("set-up failed", {})
    assert "/no/such.sh does not exist" in str(error)
    rc = lab.write("rc", "false")
    error = failures(lab, [*lab.tasks(1), lab.task("bad", "exit 1")], {"source_list": [str(rc)]}, NO_RETRY)
    assert lab.read("t0/out") == "t0"
    assert "rc' returned 1" in str(error) and "rc' returned 1" in caplog.text


def test_task_timeout_ends_the_task_and_its_children_but_not_its_neighbours(lab):
    slow = lab.task("slow", f"({lab.gate()}; {lab.note('survived')}) & echo $! >{lab.shared}/pid; wait")
    error = failures(lab, [slow, lab.task("next")], {"group_size": 0, "task_timeout": 1}, NO_RETRY)
    assert [(each.name, each.cause) for each in error.failures] == [("slow", "task timeout")]
    assert lab.read("next/out") == "next"
    until(lambda: not alive(int((lab.shared / "pid").read_text())))


def alive(pid):
    try:
        with open(f"/proc/{pid}/stat") as status:
            return status.read().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_a_job_at_its_time_limit_goes_on_for_free_while_it_makes_progress(lab):
    once = f'[ "$DISPATCHER_ATTEMPT" = 2 ] || {{ {lab.gate()}; }}'
    steps = Task([lab.note("step1"), f"{lab.note('step2')}; {once}"], "steps")
    lab.run([steps, lab.task("later")], {"group_size": 0, "walltime": "3s"}, NO_RETRY)
    assert lab.ran() == {"step1": 1, "step2": 2, "later": 1}


def test_a_time_limit_without_progress_is_named_and_spares_tasks_that_never_started(lab):
    error = failures(
        lab, [lab.task("slow", lab.gate()), lab.task("next")], {"group_size": 0, "walltime": "2s"}, NO_RETRY
    )
    assert [(each.name, each.cause) for each in error.failures] == [("slow", "time limit")]
    assert "raise resources.walltime" in str(error)
    assert lab.ran() == {"slow": 1, "next": 1}


def test_a_task_that_exits_with_0_when_its_job_is_stopped_has_not_succeeded(lab):
    tasks = [lab.task("t0", f"touch out; trap 'exit 0' TERM; {lab.note('armed')}; {lab.gate()}")]
    driver = lab.drive(lab.file(tasks))
    lab.wait_for("armed")
    os.kill(int(until(lambda: lab.record.tasks()[0].job_id).partition("@")[0]), signal.SIGTERM)
    assert driver.wait() == 1
    assert (lab.record.tasks()[0].state, lab.ran()["t0"]) == ("cancelled", 1)


def test_a_job_that_is_signalled_from_the_bottom_up_counts_as_stopped(lab):
    lane = "$(cut -d' ' -f4 /proc/$me/stat)"
    task = lab.task("t0", f"me=$BASHPID; lane={lane}; (sleep 0.2; kill -TERM $lane) & kill -TERM $me; wait")
    assert failures(lab, [task]).failures[0].state == "cancelled"
    assert lab.ran() == {"t0": 1}


def test_when_a_job_script_is_killed_its_tasks_end_before_they_are_retried(lab):
    first = f"echo $BASHPID >{lab.shared}/pid; kill -9 $$; {lab.gate()}"
    check = f"! grep -s '(bash) [RS]' /proc/$(cat {lab.shared}/pid)/stat || exit 1"
    lab.run(
        [lab.task("t0", f'if [ "$DISPATCHER_ATTEMPT" = 1 ]; then {first}; fi; {check}')], machine={"retry_count": 1}
    )
    assert lab.ran() == {"t0": 2}


def test_ratio_unfinished_abandons_the_stragglers(lab):
    tasks = [*lab.tasks(3), lab.task("slow", lab.gate())]
    done = lab.run(
        tasks, {"strategy": {"ratio_unfinished": 0.25}}, submission={"success_file": "_SUCCESS"}, clean="on_success"
    )
    assert [task.task_state for task in done.belonging_tasks] == [JobStatus.finished] * 3 + [JobStatus.terminated]
    until(lambda: not lab.live_jobs())
    assert not (lab.work / "_SUCCESS").exists()
    assert lab.remote_runs()


def test_allow_failure_marks_the_task_and_returns(lab):
    tasks = [Task(["touch out", f"[ -e {lab.shared}/go ]"], "bad", backward_files=["out"]), lab.task("good")]
    done = lab.run(tasks, {"strategy": {"allow_failure": True}}, NO_RETRY, {"success_file": "_SUCCESS"})
    assert done.belonging_tasks[0].task_state is JobStatus.failed
    assert {path.name for path in (lab.work / "bad").iterdir()} == {"out", "log", "err", "tag_failure_1"}
    assert not (lab.work / "_SUCCESS").exists()
    lab.open()
    lab.run(tasks, submission={"success_file": "_SUCCESS"})
    assert not (lab.work / "bad/tag_failure_1").exists()
    assert (lab.work / "_SUCCESS").exists()


def test_an_old_success_file_goes_when_work_starts(lab):
    lab.write("_SUCCESS")
    lab.run(lab.tasks(1, lab.gate()), submission={"success_file": "_SUCCESS"}, exit_on_submit=True)
    assert not (lab.work / "_SUCCESS").exists()


def test_common_outputs_that_exist_come_home_after_a_failure_and_a_missing_one_is_an_error(lab):
    common = {"backward_common_files": ["summary", "absent"]}
    failures(lab, [lab.task("bad", "echo so far >../summary; exit 1")], None, NO_RETRY, common)
    assert lab.read("summary") == "so far\n"
    with pytest.raises(FileNotFoundError, match="absent"):
        lab.run([lab.task("bad", "touch ../summary")], submission=common)
    assert lab.remote_runs()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_jobs_running_and_says_how_to_go_on(lab, number):
    tasks = lab.tasks(1, lab.gate())
    driver = lab.start(
        "run", lab.file(tasks), start_new_session=True, preexec_fn=lambda: signal.signal(2, signal.SIG_DFL)
    )
    lab.wait_for("t0")
    os.killpg(driver.pid, number)
    output = driver.communicate()[0]
    assert driver.returncode == 128 + number
    assert "dispatcher resume work" in output and "dispatcher cancel work" in output and "Traceback" not in output
    lab.open()
    lab.run(tasks)
    assert lab.ran() == {"t0": 1}


def test_a_second_driver_stops_naming_the_first_and_a_dead_ones_lock_clears(lab):
    tasks = lab.tasks(1, lab.gate())
    first = lab.drive(lab.file(tasks))
    lab.wait_for("t0")
    with pytest.raises(RecordError, match=f"pid {first.pid} on {os.uname().nodename}"):
        lab.run(tasks)
    first.kill()
    first.wait()
    lab.open()
    lab.run(tasks)
    assert lab.ran() == {"t0": 1}


def flip(path, line):
    lines = path.read_bytes().splitlines(keepends=True)
    lines[line] = lines[line].replace(b'"type"', b'"typo"')
    path.write_bytes(b"".join(lines))


HARM = {
    "deleted": lambda path: shutil.rmtree(path.parent),
    "emptied": lambda path: path.write_bytes(b""),
    "halved": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "damaged at the start": lambda path: flip(path, 0),
    "damaged in the middle": lambda path: flip(path, 4),
}


@pytest.mark.parametrize("harm", HARM)
def test_progress_is_rebuilt_when_the_record_is_harmed(lab, harm, caplog):
    tasks = [lab.task("t0"), lab.task("t1", lab.gate())]
    until(lambda: lab.run(tasks, exit_on_submit=True).belonging_tasks[0].task_state is JobStatus.finished)
    (lab.work / "t0/out").unlink()
    HARM[harm](lab.record.path)
    lab.run(tasks, exit_on_submit=True)
    lab.open()
    lab.run(tasks)
    assert lab.ran() == {"t0": 1, "t1": 1}
    assert (lab.read("t0/out"), lab.read("t1/out"), lab.remote_runs()) == ("t0", "t1", [])
    assert bool(list(lab.work.glob(".dispatcher/*.damaged-*"))) == ("is damaged" in caplog.text) == ("damaged" in harm)


def test_a_purged_remote_folder_starts_over_without_false_success(lab, caplog):
    tasks = lab.tasks(2, lab.gate())
    lab.run(tasks, exit_on_submit=True)
    lab.wait_for("t0", "t1")
    shutil.rmtree(next(lab.remote.iterdir()))
    lab.open()
    lab.run(tasks, machine={"filesystem_grace": 0.5})
    assert "is gone from" in caplog.text
    assert (lab.ran(), lab.read("t1/out")) == ({"t0": 2, "t1": 2}, "t1")


def finished_unseen(lab, tasks):
    lab.run(tasks, exit_on_submit=True)
    lab.open()
    until(lambda: not lab.live_jobs())


def test_an_output_that_was_purged_before_it_came_home_is_made_again(lab):
    tasks = lab.tasks(2, lab.gate())
    finished_unseen(lab, tasks)
    shutil.rmtree(next(lab.remote.glob("*/work.*/t0")))
    lab.run(tasks, machine={"filesystem_grace": 0.5})
    assert (lab.ran(), lab.read("t0/out")) == ({"t0": 2, "t1": 1}, "t0")


def test_a_tag_counts_even_if_its_event_was_lost(lab):
    tasks = lab.tasks(1, lab.gate())
    finished_unseen(lab, tasks)
    next(lab.remote.glob("*/events/*")).unlink()
    lab.run(tasks, machine={"filesystem_grace": 0.2, **NO_RETRY})
    assert (lab.ran(), lab.read("t0/out")) == ({"t0": 1}, "t0")


def test_results_that_may_not_have_survived_a_power_cut_are_fetched_again(lab, monkeypatch):
    tasks = [lab.task("t0"), lab.task("t1", lab.gate())]
    driver = lab.drive(lab.file(tasks))
    lab.wait_for("t0")
    until(lambda: lab.record.tasks()[0].state == "done")
    driver.kill()
    driver.wait()
    (lab.work / "t0/out").unlink()
    lab.write("t0/out", "")
    monkeypatch.setattr(disk, "boot_id", lambda: "another boot")
    lab.open()
    lab.run(tasks)
    assert (lab.ran()["t0"], lab.read("t0/out")) == (1, "t0")


def full_disk(*arguments):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_a_full_local_disk_is_named_and_a_rerun_fetches_the_results(lab, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "link", full_disk)
        patch.setattr(transfer, "write_all", full_disk)
        with pytest.raises(DispatcherError, match=f"the disk that holds {lab.work} is full"):
            lab.run(lab.tasks(2))
    assert not list(lab.work.glob("t*/out"))
    lab.run(lab.tasks(2))
    assert (lab.ran(), lab.read("t1/out")) == ({"t0": 1, "t1": 1}, "t1")


def test_an_input_that_changes_before_it_is_sent_is_refused_and_the_next_run_uses_it(lab, monkeypatch):
    put = LocalContext.put
    with monkeypatch.context() as patch:
        patch.setattr(LocalContext, "put", lambda *arguments: (lab.write("t0/in", "t9"), put(*arguments)))
        with pytest.raises(DispatcherError, match="t0/in changed"):
            lab.run(lab.tasks(1))
    assert not lab.ran()
    lab.run(lab.tasks(1))
    assert lab.read("t0/out") == "t9"


def test_a_record_of_a_newer_format_is_refused_and_left_as_it_is(lab):
    newer = lab.write(".dispatcher/a.jsonl", json.dumps({"format": 99, "checksum": "of another kind"}) + "\n")
    before = newer.read_bytes()
    with pytest.raises(RecordError, match=r"format 99.*upgrade"):
        lab.run(lab.tasks(1))
    assert newer.read_bytes() == before


def test_of_a_very_long_line_of_standard_error_the_end_is_shown(lab):
    with pytest.raises(TasksFailedError, match="xxx the cause"):
        lab.run([lab.task("t", command="{ printf 'x%.0s' {1..9000}; echo ' the cause'; } >&2; exit 1")])


def test_a_job_that_is_killed_while_it_stops_its_tasks_has_still_reached_its_time_limit(lab):
    tasks = [lab.task("t", f"trap 'touch {lab.shared}/told' TERM; {lab.gate()}")]
    arguments = (tasks, {"walltime": "1s"}, {**NO_RETRY, "filesystem_grace": 1})
    lab.run(*arguments, exit_on_submit=True)
    until(lambda: (lab.shared / "told").exists())
    (job,) = lab.state.jobs.values()
    kill_job(job.id)
    assert failures(lab, *arguments).failures[0].cause == "time limit"


def test_a_shared_folder_stays_marked_while_any_task_in_it_has_failed(lab):
    tasks = [Task(f"grep mended {name}.in >{name}", "s", [f"{name}.in"], [name]) for name in "abc"]
    for mended in ("", "a", "ac", "abc"):
        for name in "abc":
            lab.write(f"s/{name}.in", "mended" if name in mended else "broken")
        lab.run(tasks, {"strategy": {"allow_failure": True}}, NO_RETRY, skip_failed=True)
        assert (lab.work / "s/tag_failure_0").exists() == (mended != "abc")


@pytest.mark.parametrize("origin", ["user", "input", "link", "output"])
def test_a_file_with_the_name_of_the_failure_file_keeps_its_content(lab, origin):
    mark, is_mended = lab.work / "t/tag_failure_0", f"[ -e {lab.shared}/go ]"
    if origin == "output":
        task = Task(f"printf notes >tag_failure_0; {is_mended}", "t", backward_files=[mark.name])
    else:
        task = Task(is_mended, "t", [mark.name] if origin == "input" else [])
        lab.write("t/notes", "notes")
        (os.symlink if origin == "link" else shutil.copy)(lab.work / "t/notes", mark)
    lab.run([task], {"strategy": {"allow_failure": True}}, NO_RETRY)
    assert mark.read_text() == "notes"
    lab.open()
    lab.run([task])
    assert mark.read_text() == "notes"


def test_a_failure_file_that_its_user_has_written_in_outlasts_the_tasks_success(lab):
    tasks = [Task(f"[ -e {lab.shared}/go ]", "t")]
    lab.run(tasks, {"strategy": {"allow_failure": True}}, NO_RETRY)
    notes = lab.read("t/tag_failure_0") + "try a smaller step\n"
    lab.write("t/tag_failure_0", notes)
    lab.open()
    lab.run(tasks)
    assert lab.read("t/tag_failure_0") == notes
