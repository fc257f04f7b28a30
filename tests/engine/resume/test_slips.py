"""Everyday slips, which must be refused, named or survived."""

import json
import shutil
import threading

import pytest

from dispatcher import ChangeError, ConfigError, JobRecord, Submission, Task, TasksFailedError
from tests.backends.shell_and_slurm import configure
from tests.support.waiting import until

NO_RETRY = {"retry_count": 0}


@pytest.mark.parametrize(
    "broken", [Task("echo OLD >result", "a", [], ["result", "extra"]), Task("echo NEW >result", "a", [], ["rseult"])]
)
def test_a_mended_task_leaves_nothing_to_resume(lazy, broken):
    with pytest.raises(TasksFailedError):
        lazy.run([broken], machine=NO_RETRY)
    lazy.run([Task("echo NEW >result", "a", [], ["result"])])
    lazy.record.resume()
    assert (lazy.read("a/result"), [task.state for task in lazy.record.tasks()]) == ("NEW\n", ["done"])


def test_a_later_stage_in_the_folder_of_a_failed_task_is_another_submission(lab):
    with pytest.raises(TasksFailedError):
        lab.run([Task("false", "a", [], ["model", "log"])], machine=NO_RETRY)
    lab.run([Task(f"{lab.gate()}; touch dos", "a", [], ["dos", "log"])], exit_on_submit=True)
    lab.run([Task("touch plot", "a", [], ["plot", "log"])])
    assert len(JobRecord.find(lab.work)) == 3


def test_a_new_command_beside_a_live_task_without_outputs_asks(lab):
    lab.run([Task(lab.gate(), "a")], exit_on_submit=True)
    with pytest.raises(ChangeError, match="would take the place of task a"):
        lab.run([Task("true", "a")])


@pytest.mark.parametrize("retries", [0, 3])
def test_keep_lets_a_mended_task_go_on_after_its_finished_steps(lab, retries):
    first = f"{lab.note('first')}; echo 1 >mid"
    broken = Task([first, f"{lab.gate()}; caat mid >out"], "a", [], ["out"])
    lab.run([broken], machine={"retry_count": retries}, exit_on_submit=True)
    lab.open()
    until(lambda: not lab.live_jobs())
    for answer in ("keep", None):
        lab.run([Task([first, "cat mid >out"], "a", [], ["out"])], machine={"retry_count": retries}, on_change=answer)
    assert (lab.ran(), lab.read("a/out")) == ({"first": 1}, "1\n")


def test_what_a_broken_step_left_is_no_output_of_the_mended_one(lab):
    for step, cause in (("echo BAD >out; false", "exit 1"), ("touch outt", "missing output")):
        with pytest.raises(TasksFailedError, match=cause):
            lab.run([Task(["true", step], "a", [], ["out"])], machine=NO_RETRY)


@pytest.mark.parametrize("linked", [False, True])
@pytest.mark.parametrize("name", ["params", "b/in"])
def test_an_edit_of_an_original_during_the_run_is_not_forgotten_when_it_is_undone(lab, linked, name):
    lab.machine.update({"remote_profile": {"symlink": True}} if linked else {"context_type": "LazyLocal"})
    tasks = [lab.task("a"), lab.task("b", lab.gate(), "cat ../params in >out")]
    lab.write("params", "p")
    before, common = lab.read(name), {"forward_common_files": ["params"]}

    def edit():
        until(lambda: "b" in lab.ran() and lab.record.tasks()[0].state == "done")
        lab.write(name, "edited")
        lab.open()

    thread = threading.Thread(target=edit)
    thread.start()
    with pytest.raises(ChangeError, match=f"{name.removeprefix('b/')} changed while it ran"):
        lab.run(tasks, submission=common)
    thread.join()
    lab.write(name, before)
    for _ in range(2):
        lab.run(tasks, submission=common)
    assert (lab.read("b/out"), lab.ran()) == ("pb", {"a": 1, "b": 2})


def test_a_common_output_that_an_added_task_adds_to_holds_every_part(lab, caplog):
    tasks = [lab.task(name, "cat in >>../all; echo same >../constant") for name in "abc"]
    lab.write("target", "same\n")
    for listed in (tasks[:2], tasks):
        (lab.work / "constant").unlink(missing_ok=True)
        (lab.work / "constant").symlink_to("target")
        lab.run(listed, {"group_size": 0}, submission={"backward_common_files": ["all", "constant"]})
    assert sorted(lab.read("all")) == ["a", "b", "c"]
    assert "2 finished tasks run again: all must hold every task's part" in caplog.text


@pytest.mark.parametrize("command", ["cat in", "cat in >log"])
def test_metrics_in_place_are_of_the_current_version(lazy, command):
    values = []
    for text, rerun in (("E=5", False), ("E=5", True), ("diverged", False)):
        lazy.write("a/in", text)
        lazy.run([Task(f"{command}; touch out", "a", ["in"], ["out"])], rerun=rerun)
        values.append(lazy.record.metrics("E")[0]["values"])
    assert values == [{"E": 5}, {"E": 5}, {"E": None}]
    assert b"diverged" in b"".join(lazy.record.logs(0))


def test_its_own_log_and_the_success_file_are_no_inputs_of_a_task(lazy):
    lazy.write("a/in")
    for _ in range(2):
        task = Task(f"{lazy.note('a')}; echo hello; touch .out", "a", ["*"], [".out"])
        lazy.run([task], submission={"success_file": "a/done"})
    assert lazy.ran() == {"a": 1}
    with pytest.raises(ConfigError, match="also an input"):
        lazy.run([Task("true", "a", ["in"])], submission={"success_file": "a/in"})
    assert (lazy.work / "a/in").exists()


def test_a_forgotten_machine_does_not_move_an_unfinished_run_here(lab):
    tasks = lab.tasks(1, lab.gate())
    lab.run(tasks, exit_on_submit=True)
    with pytest.raises(ConfigError, match="no machine was given"):
        Submission(lab.work, task_list=tasks).run_submission()
    (planned,) = lab.submission(tasks, machine={"context_type": "LazyLocal"}).plan().tasks
    assert "the machine has changed" in planned.reason


@pytest.mark.parametrize(
    ("resources", "warning"),
    [
        ({"prepend_script": ["conda-that-is-not-there activate"]}, "'prepend_script' returned 127"),
        ({"append_script": ["exit 3"]}, "'append_script' returned 3"),
    ],
)
def test_without_strict_shell_script_lines_that_did_not_work_are_named(lab, caplog, resources, warning):
    lab.run(lab.tasks(1), {**resources, "strategy": {"strict_shell": False}})
    assert warning in caplog.text


def test_a_syntax_error_in_prepend_script_runs_no_task(lab):
    with pytest.raises(TasksFailedError, match="prepend_script has a syntax error"):
        lab.run(lab.tasks(1), {"prepend_script": ["echo 'x", "export B=2"]}, NO_RETRY)
    assert not lab.ran()


def test_tasks_with_one_output_between_them_are_refused(lab):
    with pytest.raises(ConfigError, match=r"echo 1.* and .*echo 2.* both have the output a/out\. "):
        lab.run([Task(f"echo {n} >out", "a", [], ["out", "log"]) for n in (1, 2)])


@pytest.mark.parametrize("context", ["Local", "SSH"])
def test_an_unset_variable_in_remote_root_is_refused(lab, context):
    configure(lab, "Shell", context)
    with pytest.raises(ConfigError, match=r"remote_root.* not set"):
        lab.run(lab.tasks(1), machine={"remote_root": f"{lab.remote}/$NOT_SET/runs"})
    assert not list(lab.remote.iterdir())


def test_a_file_is_no_task_folder(lab):
    lab.write("a")
    with pytest.raises(ConfigError, match="a is a file"):
        lab.run(Task("true", "a"))


def test_a_starter_must_be_filled_in_and_all_of_a_tasks_mistakes_are_named(lab):
    lab.cli("init", "Slurm")
    for command in ("plan", "check"):
        assert "<queue>, <user>" in lab.cli(command, "submission.json", status=2).stderr
    task = {"command": "true", "task_work_path": "a", "forward_files": ["/in"], "outlog": "../../log"}
    (lab.root / "bad.json").write_text(json.dumps({"work_base": "work", "task_list": [task]}))
    said = lab.cli("run", "bad.json", status=2).stderr
    assert "forward_files" in said
    assert "outlog" in said


def test_a_record_that_is_removed_under_its_driver_is_named_and_then_rebuilt(lab):
    tasks = [lab.task("t", lab.gate())]
    driver = lab.drive(lab.file(tasks))
    lab.wait_for("t")
    shutil.rmtree(lab.work / ".dispatcher")
    lab.open()
    assert "was removed during the run" in driver.communicate()[0]
    lab.run(tasks)
    assert (lab.read("t/out"), lab.ran()) == ("t", {"t": 1})
