"""A task that outlives its jobs."""

import shutil
import signal
import time

import pytest

from dispatcher import ChangeError, ConfigError, RecordError, Resources, Task, TasksFailedError
from dispatcher.model import Run
from tests.backends import aws, bohrium
from tests.support.killing import kill_job
from tests.support.waiting import until

NO_RETRY = {"retry_count": 0}
everywhere = pytest.mark.parametrize("holding", ["copied", "in-place", "ssh", "store"])
with_copies = pytest.mark.parametrize("holding", ["copied", "ssh", "store"])


def counting(lab, last, between, name="t"):
    """Each attempt counts one further in its checkpoint, and then does `between` unless it has reached `last`."""
    lab.write(f"{name}/in", "a")
    command = (
        f"n=$(($(cat state 2>/dev/null || :) + 1)); echo $n >state; {lab.note('n$n')}; "
        f"[ $n -ge {last} ] || {{ {between}; }}; echo $(cat in)$n >out"
    )
    return Task(command, name, ["in"], ["out"], checkpoint_files=["stat*"])


@everywhere
def test_a_job_that_ends_after_progress_spends_no_retry(held):
    held.run([counting(held, 3, held.gate())], {"walltime": "4s", "strategy": {"walltime_factor": 2}}, NO_RETRY)
    (task,) = held.state.listed
    assert (held.read("t/out"), held.ran()) == ("a3\n", {"n1": 1, "n2": 1, "n3": 1})
    assert (task.attempts, task.retries_spent, task.interruptions, task.raised.walltime) == (3, 0, 0, 0)


def test_a_checkpoint_that_is_only_written_again_is_no_progress(lab):
    task = Task(f"{lab.note('t')}; echo 1 >state; {lab.gate()}", "t", checkpoint_files="state")
    with pytest.raises(TasksFailedError, match="time limit after 3 attempts"):
        lab.run([task], {"walltime": "1s"}, {"retry_count": 1})


def test_a_task_that_fails_by_itself_is_charged_whatever_it_has_saved(lab):
    with pytest.raises(TasksFailedError, match="exit 3 after 2 attempts"):
        lab.run([counting(lab, 9, "exit 3")], machine={"retry_count": 1})


def test_progress_is_known_of_a_job_that_is_killed_outright(lab):
    tasks, machine = [counting(lab, 2, lab.gate())], {**NO_RETRY, "filesystem_grace": 1}
    lab.run(tasks, None, machine, exit_on_submit=True)
    until(lambda: any(" saved 0 1" in each.read_text() for each in lab.remote.glob("*/events/d*")))
    kill_job(lab.record.tasks()[0].job_id)
    lab.run(tasks, None, machine)
    assert lab.read("t/out") == "a2\n"


@with_copies
def test_it_comes_home_with_a_failure_and_goes_out_again_after_the_remote_files_are_gone(held):
    tasks = [counting(held, 3, "exit 1")]
    for count in ("1\n", "2\n"):
        with pytest.raises(TasksFailedError):
            held.run(tasks, None, NO_RETRY)
        assert held.read("t/state") == count
        held.record.clean()
    held.run(tasks, None, NO_RETRY)
    assert (held.read("t/out"), held.ran()) == ("a3\n", {"n1": 1, "n2": 1, "n3": 1})
    assert sorted(path.read_text() for path in held.work.glob(".dispatcher/superseded/*/t/state")) == ["1\n", "2\n"]


@pytest.mark.parametrize("how", ["purge", "purge of the file", "another machine"])
def test_a_cancelled_task_goes_on_from_its_checkpoint(lab, how):
    tasks = [counting(lab, 2, lab.gate())]
    lab.run(tasks, exit_on_submit=True)
    lab.wait_for("n1")
    lab.record.cancel()
    assert lab.read("t/state") == "1\n"
    if how == "purge":
        shutil.rmtree(lab.remote / lab.run_id)
    elif how == "purge of the file":
        next(lab.remote.glob("*/work.*/t/state")).unlink()
    lab.run(tasks, machine={"remote_root": str(lab.shared)} if how == "another machine" else None)
    assert (lab.read("t/out"), lab.ran()) == ("a2\n", {"n1": 1, "n2": 1})


def test_clean_refuses_while_the_only_copy_is_remote(lab):
    lab.run([counting(lab, 2, lab.gate())], {"walltime": "1s"}, exit_on_submit=True)
    until(lambda: lab.ran() and not lab.live_jobs())
    with pytest.raises(RecordError, match="the only copy of the checkpoint of t is remote"):
        lab.record.clean()
    lab.record.fetch()
    lab.record.clean()
    assert (lab.read("t/state"), lab.remote_runs()) == ("1\n", [])


@everywhere
def test_an_edited_task_does_not_go_on_from_its_old_versions_checkpoint(held):
    tasks = [counting(held, 2, '[ "$(cat in)" = b ] || exit 1')]
    with pytest.raises(TasksFailedError):
        held.run(tasks, None, NO_RETRY)
    held.write("t/in", "b")
    held.run(tasks, None, NO_RETRY)
    assert held.read("t/out") == "b1\n"
    assert {each.read_text() for each in held.work.glob("**/t/state")} == {"1\n"}


def test_a_job_in_a_pool_starts_it_however_late(lab):
    tasks = [Task("true", name, checkpoint_files="state", expected_time="5h") for name in "ab"]
    lab.run(tasks, {"pool": True, "max_jobs": 1, "walltime": "1h"})
    assert len(lab.state.jobs) == 1


@pytest.mark.parametrize("holding", ["copied", "store"])
@pytest.mark.parametrize("name", ["USR1", "sigterm"])
def test_a_warned_task_saves_and_is_no_success(held, name):
    saves = f"trap 'echo 1 >state; echo half >out; exit 0' {name.upper()}; {held.note('first')}; {held.gate()}"
    tasks = [
        Task(f"[ -e state ] || {{ {saves}; }}; echo whole >out", "t", [], ["out"], checkpoint_files="state"),
        held.task("next"),
    ]
    held.run(tasks, {"group_size": 0, "walltime": "10m", "warn_before": "596s", "warn_signal": name}, NO_RETRY)
    assert (held.read("t/out"), held.ran()) == ("whole\n", {"first": 1, "next": 1})
    first, second = held.state.jobs.values()
    assert (first.cause.value, list(first.attempts), list(second.attempts)) == ("time limit", [0], [0, 1])


def test_what_a_warned_task_wrote_does_not_come_home_under_allow_failure(lab):
    task = Task(f"trap 'exit 0' USR1; echo half >out; {lab.gate()}", "t", [], ["out"])
    lab.run([task], {"walltime": "1m", "warn_before": 58, "strategy": {"allow_failure": True}}, NO_RETRY)
    assert sorted(each.name for each in (lab.work / "t").iterdir()) == ["err", "log", "tag_failure_0"]


def test_a_task_is_told_when_its_job_ends(lab, monkeypatch, caplog):
    monkeypatch.setenv("DISPATCHER_DEADLINE", "1")  # An outer job's.
    tasks = [Task("echo ${DISPATCHER_DEADLINE-unknown} >out", name, [], ["out"]) for name in "ab"]
    tasks[0].resources = {"walltime": "1h"}
    began = time.time()
    lab.run(tasks, {"warn_before": "5m"})
    assert began + 3598 <= int(lab.read("a/out")) <= time.time() + 3600
    assert lab.read("b/out") == "unknown\n"
    assert "warn_before does nothing" in caplog.text


def test_slurm_says_when_the_job_ends(slurm):
    began = time.time()
    slurm.run([Task("echo $DISPATCHER_DEADLINE >out", "t", [], ["out"])], {"custom_flags": ["#SBATCH --time=1-02:00"]})
    assert began + 93595 <= int(slurm.read("t/out")) <= time.time() + 93602


def test_a_warning_must_fit_the_job_and_name_a_signal():
    assert Resources(warn_signal=signal.SIGUSR2).warn_signal == "SIGUSR2"
    with pytest.raises(ConfigError, match="warn_before: must be shorter than the walltime of 1h"):
        Resources(walltime="1h", warn_before="1h")
    with pytest.raises(ConfigError, match="warn_signal: must be one of USR1"):
        Resources(warn_signal="KILL")


@everywhere
def test_optional_files_come_home_if_they_exist(held):
    tasks = [Task(f"{held.note('t')}; echo >out; echo >a.dump", "t", [], ["out"], optional_files=["*.dump", "core"])]
    held.run(tasks)
    held.run(tasks)
    assert ([name for name, _ in held.state.listed[0].files], held.ran()) == (["out", "a.dump"], {"t": 1})
    (held.work / "t/a.dump").unlink()
    held.run(tasks)
    assert ((held.work / "t/a.dump").exists(), held.ran()) == (True, {"t": 2})


def test_an_optional_file_that_is_purged_before_it_comes_home_is_missed(lab):
    tasks = [Task(f"{lab.note('t')}; {lab.gate()}; echo >out; echo >extra", "t", [], ["out"], optional_files="extra")]
    lab.run(tasks, exit_on_submit=True)
    lab.open()
    until(lambda: not lab.live_jobs())
    next(lab.remote.glob("*/work.*/t/extra")).unlink()
    lab.run(tasks, machine={"filesystem_grace": 0})
    assert ((lab.work / "t/extra").exists(), lab.ran()) == (True, {"t": 2})


def test_in_place_an_old_optional_file_is_not_the_new_versions(lazy):
    def version(content):
        lazy.write("t/in", content)
        lazy.run([Task("cat in >out; grep -q 1 in && echo >extra; true", "t", ["in"], ["out"], optional_files="extra")])

    version("1")
    version("2")
    assert [name for name, _ in lazy.state.listed[0].files] == ["out"]
    assert not (lazy.work / "t/extra").exists()


def test_another_command_for_a_task_that_is_part_way_is_a_question(lab):
    lab.run([counting(lab, 9, lab.gate())], {"walltime": "1s"}, exit_on_submit=True)
    until(lambda: lab.ran() and not lab.live_jobs())
    with pytest.raises(ChangeError, match="the command changed"):
        lab.run([counting(lab, 1, "true")])
    lab.run([counting(lab, 1, "true")], on_change="keep")
    assert lab.read("t/out") == "a2\n"


@pytest.mark.cloud
def test_on_bohrium_it_goes_from_job_to_job_and_comes_home(lab):
    with bohrium.serving(lab, "Bohrium"):
        tasks = [counting(lab, 3, "exit 1")]
        with pytest.raises(TasksFailedError):
            lab.run(tasks, None, {"retry_count": 1})
        assert lab.read("t/state") == "2\n"
        lab.record.clean()
        lab.run(tasks)
    assert (lab.read("t/out"), lab.ran()) == ("a3\n", {"n1": 1, "n2": 1, "n3": 1})


@pytest.mark.cloud
def test_a_host_that_vanishes_has_stored_it_on_the_way(lab):
    with aws.configure(lab, "AWSBatch", "S3"):
        tasks = [counting(lab, 2, lab.gate())]
        lab.run(tasks, None, NO_RETRY, exit_on_submit=True)
        context, run = lab.load_machine().context, Run(lab.run_id, lab.work)
        until(lambda: any(name.endswith(".checkpoint.tar") for name in context.names(run, "results")))
        lab.batch.end(lab.batch.running()[0], "Host EC2 (instance i-1) terminated.")
        lab.run(tasks, None, NO_RETRY)
    assert (lab.read("t/out"), lab.state.listed[0].interruptions) == ("a2\n", 0)


@pytest.mark.parametrize("holding", ["copied", "in-place"])
def test_a_wildcard_input_does_not_take_in_an_old_versions_checkpoint(held):
    task = counting(held, 2, '[ "$(cat in)" = b ] || exit 1')
    task.forward_files = ["*"]
    with pytest.raises(TasksFailedError):
        held.run([task], None, NO_RETRY)
    held.run([task], None, NO_RETRY)
    held.write("t/in", "b")
    held.run([task], None, NO_RETRY)
    assert held.read("t/out") == "b1\n"


def test_the_users_own_starting_state_is_kept_and_an_edit_starts_from_it_again(lab):
    task = counting(lab, 9, '[ "$(cat in)" = b ] || exit 1')
    task.forward_files = ["in", "state"]
    lab.write("t/state", "4")
    with pytest.raises(TasksFailedError):
        lab.run([task], None, NO_RETRY)
    assert [each.read_text() for each in lab.work.glob(".dispatcher/superseded/*/t/state")] == ["4"]
    lab.write("t/in", "b")
    lab.run([task], None, NO_RETRY)
    assert lab.ran()["n5"] == 2


@pytest.mark.parametrize(("last", "name"), [(0, "first"), (1, "second")])
def test_in_place_neither_another_command_nor_another_run_goes_on_from_a_finished_tasks_checkpoint(lazy, last, name):
    lazy.run([counting(lazy, 1, "true")], submission={"name": "first"})
    lazy.run([counting(lazy, last, "true")], submission={"name": name})
    assert (lazy.read("t/out"), lazy.ran()) == ("a1\n", {"n1": 2})


def test_in_place_a_restart_file_of_the_users_own_is_used(lazy):
    lazy.write("t/state", "41")
    lazy.run([counting(lazy, 1, "true")])
    assert lazy.read("t/out") == "a42\n"


def test_in_place_a_mended_command_keeps_a_checkpoint_that_its_last_attempts_left_alone(lazy):
    def task(command):
        return Task(command, "t", [], ["out"], checkpoint_files="state")

    with pytest.raises(TasksFailedError):
        lazy.run([task("echo 7 >state; exit 1")])
    lazy.run([task("cat state >out")], on_change="keep")
    assert lazy.read("t/out") == "7\n"
