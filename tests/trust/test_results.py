"""A result counts while its files say so."""

import os
import shutil

import pytest

from dispatcher import ChangeError, Task, TasksFailedError
from dispatcher.record.record import Record
from tests.support.killing import KilledError
from tests.support.waiting import until
from tests.trust.habits import (
    NO_RETRY,
    everywhere,
    leave_home,
    leave_running,
    let_jobs_end,
    on_a_disk,
    stage,
)


@everywhere
@pytest.mark.parametrize("lost", ["out", "frames/2"])
def test_a_task_whose_result_is_partly_gone_runs_again_and_a_line_says_why(held, caplog, lost):
    command = "cat in >out; mkdir -p frames; touch frames/1 frames/2"
    tasks = [held.task(name, command=command, outputs=["out", "frames"]) for name in "ab"]
    held.run(tasks)
    (held.work / "a" / lost).unlink()
    held.run(tasks)
    assert (held.ran(), (held.work / "a" / lost).exists()) == ({"a": 2, "b": 1}, True)
    assert f"1 finished task runs again: {lost} is gone" in caplog.text


@everywhere
def test_a_script_that_starts_again_from_its_top_skips_one_stage_and_adopts_the_next(held):
    first, second = stage(held, "relax", ["*.dat"]), stage(held, "static", ["*.dat"], held.gate())
    held.run(first)
    leave_running(held, second, "static")
    held.run(first)
    held.open()
    held.run(second)
    held.run(first)
    held.run(second)
    assert held.ran() == {"relax": 1, "static": 1}
    assert (held.read("t/relax.dat"), held.read("t/static.dat")) == ("relax", "static")


@on_a_disk
@pytest.mark.parametrize("ending", ["touch extra", "exit 1"])
def test_a_result_that_another_command_has_written_over_is_made_again(held, ending):
    original = [held.task("t")]
    held.run(original)
    variant = [Task(f"echo half >out; {ending}", "t", ["in"], ["out", "extra"])]
    if ending == "exit 1":
        with pytest.raises(TasksFailedError):
            held.run(variant, machine=NO_RETRY)
    else:
        held.run(variant)
    held.run(original)
    assert held.read("t/out") == "t"


@on_a_disk
def test_changed_outputs_are_a_question_and_keep_keeps_the_finished_tasks(held):
    def tasks(*outputs):
        return [held.task("t", "echo said", outputs=outputs), held.task("slow", held.gate(), outputs=outputs)]

    leave_home(held, tasks("out"), "t")
    with pytest.raises(ChangeError, match="the outputs changed, for 2 tasks"):
        held.run(tasks("out", "log"))
    held.open()
    held.run(tasks("out", "log"), on_change="keep")
    assert (held.ran(), held.read("t/log")) == ({"t": 1, "slow": 1}, "said\n")


@everywhere
def test_keep_holds_after_completion_and_is_recorded(held, caplog):
    tasks = held.tasks(2)
    held.run(tasks, {"envs": {"A": "1"}})
    held.run(tasks, {"envs": {"A": "2"}}, on_change="keep")
    held.run(tasks, {"envs": {"A": "2"}})
    assert held.ran() == {"t0": 1, "t1": 1}
    held.run(tasks, {"envs": {"A": "3"}})
    assert held.ran() == {"t0": 2, "t1": 2}
    assert "2 finished tasks run again: the environment changed" in caplog.text


def test_in_place_taking_a_file_out_of_an_input_folder_is_an_edit(lazy):
    for name in "12":
        lazy.write(f"t/data/{name}", name)
    tasks = [Task("cat data/* >out", "t", ["data"], ["out"]), lazy.task("slow", lazy.gate())]
    leave_home(lazy, tasks, "t")
    (lazy.work / "t/data/1").unlink()
    lazy.open()
    lazy.run(tasks)
    assert lazy.read("t/out") == "2"


@pytest.mark.parametrize("name", ["t/in", "params"])
def test_in_place_a_task_that_read_an_edit_since_undone_runs_again(lazy, name):
    lazy.write("params", "p")
    tasks = [lazy.task("t", lazy.gate(), "cat in ../params >out")]
    common = {"forward_common_files": ["params"]}
    leave_running(lazy, tasks, "t", submission=common)
    original = lazy.read(name)
    lazy.write(name, "trial")
    let_jobs_end(lazy)
    lazy.write(name, original)
    for _ in range(2):
        lazy.run(tasks, submission=common)
        assert (lazy.read("t/out"), lazy.ran()) == ("tp", {"t": 2})


@pytest.mark.parametrize("is_common", [False, True])
def test_in_place_an_edit_that_is_undone_while_the_task_runs_is_asked_about(lazy, is_common):
    lazy.write("params", "p")
    command = f"{lazy.note('t')}; {lazy.gate('read')}; cat ../params >out; {lazy.note('read')}; {lazy.gate()}"
    tasks = [Task(command, "t", [] if is_common else ["../params"], ["out"])]
    common = {"forward_common_files": ["params"] if is_common else []}
    leave_running(lazy, tasks, "t", submission=common)
    lazy.write("params", "trial")
    lazy.open("read")
    lazy.wait_for("read")
    lazy.write("params", "p")
    let_jobs_end(lazy)
    with pytest.raises(ChangeError, match="params changed while it ran"):
        lazy.run(tasks, submission=common)
    lazy.run(tasks, submission=common, on_change="rerun")
    assert lazy.read("t/out") == "p"


@pytest.mark.parametrize("set_up", [[], ["sleep 0.1; echo -n p >$REMOTE_ROOT/params; sleep 0.1"]])
def test_in_place_a_common_file_that_is_saved_again_by_a_set_up_or_after_the_end_repeats_nothing(lazy, set_up):
    lazy.write("params", "p")
    tasks = [lazy.task("t", lazy.gate()), lazy.task("u")]
    options = {"submission": {"forward_common_files": ["params"]}, "resources": {"prepend_script": set_up}}
    leave_running(lazy, tasks[:1], "t", **options)
    leave_running(lazy, tasks, "u", **options)
    let_jobs_end(lazy)
    if not set_up:
        lazy.write("params", "p")
    lazy.run(tasks, **options)
    assert lazy.ran() == {"t": 1, "u": 1}


@pytest.mark.parametrize("purged", ["frames/1", "part.1"])
def test_an_output_that_lost_a_part_before_it_came_home_is_made_again(lab, purged):
    tasks = [lab.task("t", lab.gate(), "mkdir -p frames; touch {frames/,part.}{1,2}", ["frames", "part.*"])]
    leave_running(lab, tasks, "t")
    let_jobs_end(lab)
    next(lab.remote.glob(f"*/work.*/t/{purged}")).unlink()
    lab.run(tasks, machine={"filesystem_grace": 0})
    assert (lab.ran(), (lab.work / "t" / purged).exists()) == ({"t": 2}, True)


def test_a_purge_by_age_while_the_task_runs_does_not_leave_it_half_a_folder(lab):
    tasks = [lab.task("t", f"mkdir -p frames; touch frames/1; {lab.gate()}", "touch frames/2", ["frames"])]
    leave_running(lab, tasks, "t")
    until(lambda: list(lab.remote.glob("*/work.*/t/frames/1")))
    for path in [path for path in lab.remote.rglob("*") if path.is_file()]:
        path.unlink()
    lab.open()
    until(lambda: list(lab.remote.glob("*/work.*/t/frames/2")))
    lab.run(tasks, machine={"filesystem_grace": 0})
    assert sorted(os.listdir(lab.work / "t/frames")) == ["1", "2"]


def test_a_common_input_that_is_purged_in_the_middle_of_a_run_is_sent_again(lab):
    lab.write("model", "m")
    tasks = [lab.task("a", "cat ../model >out", lab.gate()), lab.task("b", command="cat ../model >out")]
    driver = lab.drive(lab.file(tasks, {"max_jobs": 1}, NO_RETRY, forward_common_files=["model"]))
    until(lambda: [path for path in lab.remote.glob("*/work.*/a/out") if path.read_text()])
    next(lab.remote.glob("*/work.*/model")).unlink()
    lab.open()
    assert (driver.wait(), lab.read("b/out"), lab.ran()) == (0, "m", {"a": 1, "b": 1})


def test_polling_renews_no_retries(lab):
    file = lab.file([lab.task("bad", command="exit 1")], machine=NO_RETRY)
    lab.start("run", file, "--exit-on-submit").wait()
    until(lambda: not lab.live_jobs())
    for _ in range(3):
        lab.cli("run", file, "--exit-on-submit", status=1)
    assert lab.ran() == {"bad": 1}


def test_a_run_dir_that_is_gone_costs_only_what_was_not_home(lab):
    tasks = [lab.task("home"), lab.task("slow", lab.gate())]
    leave_home(lab, tasks, "home")
    let_jobs_end(lab)
    shutil.rmtree(next(lab.remote.iterdir()))
    lab.run(tasks, machine={"filesystem_grace": 0})
    assert (lab.ran(), lab.read("slow/out")) == ({"home": 1, "slow": 2}, "slow")


@pytest.mark.parametrize("name", ["t/in", "params"])
def test_an_input_that_is_edited_after_it_was_sent_ends_the_run_with_a_question(lab, name):
    lab.write("params", "p")
    driver = lab.drive(lab.file([lab.task("t", lab.gate())], forward_common_files=["params"]))
    lab.wait_for("t")
    lab.write(name, "edited")
    lab.open()
    assert f"{name.removeprefix('t/')} changed during the run" in driver.communicate()[0]
    assert (driver.returncode, lab.read("t/out")) == (2, "t")
    assert "its tasks are done, but it ended with an error or a question" in lab.cli("status", lab.work).stdout


def test_in_place_an_input_that_was_put_back_from_a_backup_is_read_again(lazy):
    tasks = [lazy.task("t", lazy.gate())]
    leave_running(lazy, tasks, "t")
    (lazy.work / "t/in").rename(lazy.work / "t/in.bak")
    lazy.write("t/in", "trial")
    let_jobs_end(lazy)
    (lazy.work / "t/in.bak").replace(lazy.work / "t/in")
    lazy.run(tasks)
    assert (lazy.read("t/out"), lazy.ran()) == ("t", {"t": 2})


@pytest.mark.parametrize(("path", "common"), [("d", []), ("../d", []), (None, ["d"])])
def test_in_place_a_task_that_ran_while_one_of_its_inputs_was_away_runs_again(lazy, path, common):
    folder = "t/d" if path == "d" else "d"
    lazy.write(f"{folder}/a", "A")
    away = lazy.write(f"{folder}/b", "B")
    tasks = [Task(f"cat {path or '../d'}/* >out", "t", [path] if path else [], ["out"])]
    options = {
        "submission": {"forward_common_files": common},
        "resources": {"prepend_script": [lazy.note("set-up"), lazy.gate()]},
    }
    leave_running(lazy, tasks, "set-up", **options)
    away.rename(lazy.root / "b")
    let_jobs_end(lazy)
    (lazy.root / "b").rename(away)
    lazy.run(tasks, **options)
    assert lazy.read("t/out") == "AB"


@pytest.mark.parametrize("holding", ["in-place", "linked", "copied", "ssh", "store"])
@pytest.mark.parametrize("outputs", [["*"], ["in", "kept"]])
def test_an_input_that_is_also_an_output_repeats_its_task_when_put_back_and_not_when_touched(held, outputs):
    held.write("t/in", "v")
    kept = held.write("t/kept", "k")
    tasks = [Task(f"{held.note('t')}; echo -n x >>in", "t", outputs, outputs)]
    for _ in range(3):
        held.run(tasks)
        kept.touch()
    assert held.ran() == {"t": 1}
    held.write("t/in", "v")
    held.run(tasks)
    assert (held.read("t/in"), held.ran()) == ("vx", {"t": 2})


@everywhere
@pytest.mark.parametrize("change", ["input", "outputs", "result"])
def test_the_reason_for_a_repeat_is_given_before_a_kill_can_lose_it(held, caplog, monkeypatch, change):
    def add_and_die(record, *new):
        add(record, *new)
        if not all(task.is_done for task in record.state.tasks.values()):
            raise KilledError

    def tasks(*more):
        return [Task(f"{held.note('a')}; cat in >out; touch more", "a", ["in"], ["out", *more])]

    held.write("a/in", "1")
    held.run(tasks())
    (held.work / "a/more").unlink(missing_ok=True)
    if change == "input":
        held.write("a/in", "22")
    elif change == "result":
        (held.work / "a/out").unlink()
    changed, add = tasks(*["more"] * (change == "outputs")), Record.add
    with monkeypatch.context() as patch, pytest.raises(KilledError):
        patch.setattr(Record, "add", add_and_die)
        held.run(changed)
    held.run(changed)
    assert (held.ran(), "1 finished task runs again" in caplog.text) == ({"a": 2}, True)
