"""An attempt starts afresh or goes on, never half of each."""

import contextlib
import os

import pytest

from dispatcher import ChangeError, Task, TasksFailedError
from dispatcher.record.rows import TaskState
from tests.support.killing import kill_job
from tests.trust.habits import NO_RETRY, everywhere, leave_running, on_a_disk

FAILS_ONCE = '[ "$DISPATCHER_ATTEMPT" != 1 ]'
DOUBLES = "echo $(($(cat n) * 2)) >new; mv new n"


@everywhere
def test_a_retry_finds_nothing_of_the_attempt_before(held):
    held.run([held.task("t", command=f"mkdir tmp; echo 1 >>out; {FAILS_ONCE}; echo 2 >>out")])
    assert held.read("t/out") == "1\n2\n"


@everywhere
def test_with_retry_from_folder_it_finds_all(held):
    held.run([held.task("t", command=f"echo 1 >>out; {FAILS_ONCE}")], {"strategy": {"retry_from": "folder"}})
    assert held.read("t/out") == "1\n1\n"


@everywhere
def test_a_retry_reads_its_input_as_it_was(held):
    held.write("t/n", "21\n")
    held.run([Task(f"{DOUBLES}; {FAILS_ONCE}", "t", ["n"], ["n"])])
    assert held.read("t/n") == "42\n"


def test_in_place_inputs_that_the_command_exchanges_by_name_are_put_back(lazy):
    for name, text in (("x", "1"), ("y", "2")):
        os.utime(lazy.write(f"t/{name}", text), (10**9, 10**9))
    lazy.run([Task(f"cat x >out; sleep 0.05; mv x z; mv y x; mv z y; {FAILS_ONCE}", "t", ["x", "y"], ["out"])])
    assert lazy.read("t/out") == "1"


@pytest.mark.parametrize("holding", ["in-place", "linked", "copied", "ssh"])
@pytest.mark.parametrize(
    "change", ["ln -sf ../b/f a/f", "mv a/f x; mv b/f a/f; mv x b/f", "mv a x; mv b a; mv x b", "rm -r a; ln -s b a"]
)
def test_a_retry_never_finds_its_inputs_as_the_last_attempt_has_arranged_them(held, change):
    held.write("t/a/f", "1")
    held.write("t/b/f", "2")
    held.write("t/run.sh", f"cat a/f >out; sleep 0.05; {change}; [ $DISPATCHER_ATTEMPT != 1 ]")
    refusal = pytest.raises(TasksFailedError, match="not tried again")
    with refusal if held.machine["context_type"] == "LazyLocal" else contextlib.nullcontext():
        held.run([Task("sh run.sh", "t", ["a", "b", "run.sh"], ["out"])])
    assert held.read("t/out") == "1"


@on_a_disk
@pytest.mark.parametrize(("second", "firsts"), [("echo 2 >>b", 1), ("echo 2 >>a", 2)])
def test_a_finished_step_is_kept_unless_the_failed_one_has_changed_its_file(held, second, firsts):
    steps = [f"{held.note('first')}; echo 1 >>a; touch b0", f"{second}; {FAILS_ONCE}; cat [ab] >out"]
    held.run([Task(steps, "t", [], ["out"])])
    assert (held.read("t/out"), held.ran()) == ("1\n2\n", {"first": firsts})


def test_in_place_a_task_that_has_spoilt_a_file_of_its_users_is_not_tried_again(lazy):
    lazy.write("t/n", "21\n")
    tasks = [Task(f"{DOUBLES}; [ -e {lazy.shared}/go ]; cp n out", "t", [], ["out"])]
    with pytest.raises(TasksFailedError, match="not tried again, as n changed"):
        lazy.run(tasks)
    lazy.open()
    with pytest.raises(ChangeError, match="it has rewritten or removed n, and cannot start afresh"):
        lazy.run(tasks, on_change="rerun")
    lazy.write("t/n", "21\n")
    lazy.run(tasks)
    assert lazy.read("t/out") == "42\n"


@everywhere
@pytest.mark.parametrize(("answer", "result"), [("keep", "84\n"), ("rerun", "42\n")])
def test_a_new_version_asks_before_it_reads_what_the_old_one_made_of_an_input(held, answer, result):
    held.write("t/n", "21\n")
    held.write("t/other", "a")
    tasks = [Task(f"{held.note('t')}; {DOUBLES}", "t", ["n", "other"], ["n"])]
    for _ in range(2):
        held.run(tasks)
    held.write("t/other", "b")
    with pytest.raises(ChangeError, match="other changed, and it had rewritten n"):
        held.run(tasks)
    held.run(tasks, on_change=answer)
    held.run(tasks)
    assert (held.read("t/n"), held.ran()) == (result, {"t": 2})


@on_a_disk
def test_a_finished_step_does_not_go_on_under_another_environment_unasked(held):
    tasks = [Task(["echo $T >a", f"[ -e {held.shared}/go ]; echo $T | cat a - >out"], "t", [], ["out"])]
    with pytest.raises(TasksFailedError):
        held.run(tasks, {"envs": {"T": "300"}}, NO_RETRY)
    held.open()
    with pytest.raises(ChangeError, match="the environment changed"):
        held.run(tasks, {"envs": {"T": "500"}})
    held.run(tasks, {"envs": {"T": "500"}}, on_change="rerun")
    assert held.read("t/out") == "500\n500\n"


@pytest.mark.parametrize(("answer", "result"), [("keep", "mine\nnew\n"), ("rerun", "new\n")])
def test_in_place_it_asks_before_a_command_appends_to_a_file_that_no_task_made(lazy, answer, result):
    lazy.write("t/out", "mine\n")
    tasks = [Task("echo new >>out", "t", [], ["out"])]
    with pytest.raises(ChangeError, match="out is there already"):
        lazy.run(tasks)
    lazy.run(tasks, on_change=answer)
    assert lazy.read("t/out") == result


def test_a_row_that_a_failed_attempt_added_to_a_common_output_is_not_let_pass(lab):
    tasks, common = [lab.task("t", f"echo row >>../table; {FAILS_ONCE}")], {"backward_common_files": ["table"]}
    for _ in range(2):
        with pytest.raises(ChangeError, match="an earlier attempt may have added to table"):
            lab.run(tasks, submission=common)
    lab.run(tasks, submission=common, on_change="keep")


def test_in_place_that_row_is_set_aside(lazy):
    lazy.run([lazy.task("t", f"echo row >>../table; {FAILS_ONCE}")], submission={"backward_common_files": ["table"]})
    assert lazy.read("table") == "row\n"


@on_a_disk
def test_a_task_whose_job_was_killed_starts_afresh(held):
    tasks = [held.task("t", command=f"echo 1 >>out; {held.note('wrote')}; {held.gate()}")]
    leave_running(held, tasks, "wrote")
    kill_job(held.record.tasks()[0].job_id)
    held.open()
    held.run(tasks, machine={"filesystem_grace": 0.5})
    assert (held.read("t/out"), held.ran()["t"]) == ("1\n", 2)


@on_a_disk
@pytest.mark.parametrize("outputs", [["res"], ["res/*.dat"], ["res/e.dat"], ["*"]])
def test_a_new_command_with_the_same_lists_finds_nothing_of_the_old_one(held, outputs):
    def run(value, **options):
        command = f"mkdir -p res; [ -e mesh ] || echo {value} >mesh; cat mesh >>res/e.dat"
        held.run([Task(command, "t", ["*"], outputs)], **options)

    held.write("t/in")
    run(300)
    if outputs == ["*"]:
        with pytest.raises(ChangeError, match="its command is new"):
            run(400)
    run(400, on_change="rerun" if outputs == ["*"] else None)
    run(400)
    assert held.read("t/res/e.dat") == "400\n"


@pytest.mark.parametrize("folders", [(".", "."), ("a", "a/b")])
def test_in_place_scratch_files_go_in_shared_and_nested_folders_too(lazy, folders):
    commands = ["cat 0.in >>0.tmp; cp 0.tmp 0.out", "cat 1.in >>1.tmp; cp 1.tmp 1.out"]
    if folders[1] != ".":
        lazy.write("a/b/run.sh", commands[1])
        commands[1] = "sh run.sh"
    tasks = [Task(commands[n], folder, [f"{n}.in"], [f"{n}.out"]) for n, folder in enumerate(folders)]
    for text in "12":
        for n, folder in enumerate(folders):
            lazy.write(f"{folder}/{n}.in", text)
        lazy.run(tasks)
    assert [lazy.read(f"{folder}/{n}.out") for n, folder in enumerate(folders)] == ["2", "2"]


def test_in_place_it_asks_about_a_scratch_file_that_has_been_touched(lazy):
    tasks = [lazy.task("t", command="ln -s ../p POT; [ -e mesh ] || cp in mesh; cat mesh POT >out")]
    lazy.write("p", "p")
    lazy.run(tasks)
    os.utime(lazy.work / "t/mesh", (2e9, 2e9))
    lazy.write("t/in", "u")
    with pytest.raises(ChangeError, match="mesh is there already"):
        lazy.run(tasks)
    lazy.run(tasks, on_change="rerun")
    assert lazy.read("t/out") == "up"


@pytest.mark.parametrize(("arrow", "asks"), [(">>", True), (">", False)])
def test_in_place_a_new_version_asks_if_the_old_one_added_to_a_file_of_its_users(lazy, arrow, asks):
    lazy.write("t/trajectory", "0")
    lazy.write("t/run.sh", f"cat in {arrow}trajectory; cp trajectory out")
    tasks = [lazy.task("t", command="sh run.sh")]
    lazy.run(tasks)
    lazy.write("t/in", "u")
    assert [each.action for each in lazy.submission(tasks).plan().tasks] == ["ask" if asks else "run"]


def test_in_place_an_input_that_the_command_writes_to_by_name_is_put_back(lazy):
    lazy.write("t/n", "21\n")
    for rerun in (False, False, True):
        lazy.run([Task(f"{DOUBLES}; cp n out", "t", ["n"], ["out"])], rerun=rerun)
        assert lazy.read("t/out") == "42\n"


def test_a_checkpoint_that_the_driver_has_not_heard_of_does_not_go_on_under_another_environment(lab, monkeypatch):
    command = f"echo $T >>out; touch restart; [ -e {lab.shared}/go ]"
    tasks = [Task(command, "t", [], ["out"], checkpoint_files=["restart"])]
    monkeypatch.setattr(TaskState, "has_kept_work", False)
    with pytest.raises(TasksFailedError):
        lab.run(tasks, {"envs": {"T": "300"}}, NO_RETRY)
    lab.open()
    lab.run(tasks, {"envs": {"T": "500"}})
    assert lab.read("t/out") == "500\n"
