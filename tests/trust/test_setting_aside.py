"""Whatever is replaced is set aside first."""

import os

import pytest

from dispatcher import Task, TasksFailedError
from tests.trust.habits import NO_RETRY, everywhere, set_aside, with_copies


@everywhere
@pytest.mark.parametrize("outputs", [["out"], ["o*"], ["*"]], ids=str)
def test_the_users_file_of_any_age(held, outputs):
    os.utime(held.write("t/out", "last year's"), (1e9, 1e9))
    held.write("t/other", "untouched")
    held.run([held.task("t", outputs=outputs)])
    assert (held.read("t/out"), held.read("t/other"), set_aside(held)) == ("t", "untouched", {"t/out": "last year's"})
    assert "aside    1 file (11 B) in work/.dispatcher/superseded" in held.cli("status", "work").stdout


@everywhere
def test_the_users_file_under_a_common_outputs_name_or_the_success_files(held):
    held.write("table", "by hand")
    held.write("DONE", "notes")
    more = {"backward_common_files": ["table"], "success_file": "DONE"}
    held.run([held.task("t", "echo row >../table")], submission=more)
    assert (held.read("table"), set_aside(held)) == ("row\n", {"table": "by hand", "DONE": "notes"})


@everywhere
def test_a_finished_result_under_a_new_command_or_new_inputs(held):
    held.run([held.task("t")])
    held.write("t/in", "edited")
    held.run([held.task("t")])
    assert set_aside(held) == {"t/out": "t"}
    held.run([held.task("t", command="echo new >out")])
    kept = sorted(path.read_text() for path in held.work.glob(".dispatcher/superseded/**/out"))
    assert (held.read("t/out"), kept) == ("new\n", ["edited", "t"])


@everywhere
def test_not_a_file_with_the_same_content_nor_an_input_as_hashed(held):
    held.write("t/out", "t")
    held.run([held.task("t", command="cat in >out; echo more >>in", outputs=["out", "in"])])
    assert (held.read("t/in"), set_aside(held)) == ("tmore\n", {})


def test_in_place_the_copy_is_there_as_soon_as_the_task_can_spoil_the_file(lazy):
    lazy.run([lazy.task("t")])
    with pytest.raises(TasksFailedError):
        lazy.run([lazy.task("t", command="no-such-program >out")], None, NO_RETRY)
    assert (lazy.read("t/out"), set_aside(lazy)) == ("", {"t/out": "t"})


@pytest.mark.parametrize(("inputs", "result"), [([], "2\n"), (["out"], "t2\n")])
def test_in_place_a_later_stage_adds_to_a_result_only_if_that_is_its_input(lazy, inputs, result):
    lazy.run([lazy.task("t")])
    lazy.run([Task("echo 2 >>out", "t", inputs, ["out"])])
    assert (lazy.read("t/out"), set_aside(lazy)) == (result, {} if inputs else {"t/out": "t"})


def test_what_is_set_aside_is_as_private_as_any_folder_that_it_was_in(lab):
    lab.write("t/out", "patient 17").parent.chmod(0o700)
    lab.run([lab.task("t")])
    assert [path.stat().st_mode & 0o777 for path in lab.work.glob(".dispatcher/superseded/*")] == [0o700]


def cancelled_while_saving(lab, second_save):
    """The first run leaves a whole checkpoint at home. The second is cancelled after it has done `second_save`."""
    command = f"[ -e state ] || {{ echo first >state; exit 1; }}; {second_save}; {lab.note('saved')}; {lab.gate()}"
    tasks = [Task(command, "t", [], ["out"], checkpoint_files=["state"])]
    with pytest.raises(TasksFailedError):
        lab.run(tasks, None, NO_RETRY)
    lab.run(tasks, None, NO_RETRY, exit_on_submit=True)
    lab.wait_for("saved")
    lab.record.cancel()


@with_copies
def test_a_checkpoint_that_may_be_torn_leaves_the_last_good_one_in_its_place(held, caplog):
    cancelled_while_saving(held, "printf 'half of the sec' >state")
    assert (held.read("t/state"), set_aside(held)["t/state"]) == ("first\n", "half of the sec")
    assert "t/state may be half written" in caplog.text


@with_copies
def test_one_that_was_put_in_place_whole_comes_home_and_the_last_is_set_aside(held):
    cancelled_while_saving(held, "echo draft >new; mv new state; echo second >new; mv new state")
    assert (held.read("t/state"), set_aside(held)["t/state"]) == ("second\n", "first\n")
