"""What its user declared runs again when it changes. What was only noticed, asks."""

import os

import pytest

from dispatcher import ChangeError, Task
from tests.trust.habits import on_a_disk


@pytest.mark.parametrize(("script", "command"), [("t/sim", "sh sim"), ("sim", "sh ../sim"), ("t/lib/sim", "sh lib/s*")])
@pytest.mark.parametrize(("answer", "result"), [("keep", "1\n"), ("rerun", "2\n")])
def test_in_place_an_edited_script_asks_once(lazy, script, command, answer, result):
    tasks = [Task(f"{command} >out", "t", [], ["out"])]
    lazy.write(script, "echo 1")
    lazy.run(tasks)
    lazy.write(script, "echo 2")
    assert [each.action for each in lazy.submission(tasks).plan().tasks] == ["ask"]
    with pytest.raises(ChangeError, match=r"sim \(not declared\) changed(.|\n)*forward_files(.|\n)*keep.*rerun"):
        lazy.run(tasks)
    lazy.run(tasks, on_change=answer)
    lazy.run(tasks)
    assert lazy.read("t/out") == result


@on_a_disk
@pytest.mark.parametrize("is_sourced", [False, True])
def test_a_file_outside_the_work_dir_is_noticed_if_it_is_named(held, is_sourced):
    file = held.shared / "set-up"
    tasks = [Task("echo $T >out" if is_sourced else f". {file}; echo $T >out", "t", [], ["out"])]
    resources = {"source_list": [str(file)] if is_sourced else []}
    file.write_text("export T=300")
    held.run(tasks, resources)
    file.write_text("export T=500")
    with pytest.raises(ChangeError, match="set-up"):
        held.run(tasks, resources)


def test_a_value_from_the_drivers_environment_asks_and_is_not_recorded(lazy, monkeypatch):
    tasks, resources = lazy.tasks(1), {"envs": {"T": "$OUTER", "PATH": "/opt/bin:$PATH"}}
    monkeypatch.setenv("OUTER", "s3cret")
    lazy.run(tasks, resources)
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:/more")
    lazy.run(tasks, resources)
    monkeypatch.setenv("OUTER", "other")
    with pytest.raises(ChangeError, match=r"\$OUTER \(not declared\) changed"):
        lazy.run(tasks, resources)
    assert (lazy.ran(), "s3cret" in lazy.record.path.read_text()) == ({"t0": 1}, False)


def test_only_a_task_that_names_its_index_minds_a_new_one(lazy):
    seeded, plain, new = lazy.task("seeded", "echo $DISPATCHER_TASK_INDEX"), lazy.task("plain"), lazy.task("new")
    lazy.run([seeded, plain])
    assert [each.action for each in lazy.submission([new, seeded, plain]).plan().tasks] == ["run", "ask", "keep"]


def test_a_script_that_is_edited_while_its_task_runs_ends_the_run_with_the_question(lazy):
    lazy.write("t/helper.sh", "echo 1")
    tasks = [lazy.task("t", f"sh helper.sh; {lazy.note('read')}; {lazy.gate()}")]
    driver = lazy.drive(lazy.file(tasks, success_file="DONE"))
    lazy.wait_for("read")
    lazy.write("t/helper.sh", "echo 2")
    lazy.open()
    assert "helper.sh (not declared) changed during the run" in driver.communicate()[0]
    assert (driver.returncode, lazy.read("t/out"), (lazy.work / "DONE").exists()) == (2, "t", False)


@on_a_disk
def test_what_does_no_harm_is_no_reason_to_run_or_to_ask(held):
    held.write("t/lib/sim.sh", "mkdir -p lib/__pycache__; date +%N | tee lib/__pycache__/a.pyc >out")
    tasks = [Task(f"{held.note('t')}; sh lib/sim.sh", "t", ["*"], ["*"]), held.task("u")]
    for number in range(3):
        held.run(tasks)
        os.utime(held.work / "t/lib/sim.sh")
        held.write(f"u/plot{number}.png", "plot")
        held.write("t/lib/__pycache__/b.pyc", str(number))
    assert held.ran() == {"t": 1, "u": 1}


def test_a_second_run_looks_once_at_each_noticed_file_and_at_no_later_one(lazy, monkeypatch):
    early = [str(lazy.write(f"t/early{number}", "x")) for number in range(20)]
    for path in early:
        os.utime(path, (1e9, 1e9))
    tasks = [lazy.task("t", "sleep 0.1")]
    lazy.run(tasks)
    late, looks, stat = str(lazy.write("t/late", "x")), [], os.stat
    lazy.run(tasks)
    monkeypatch.setattr(os, "stat", lambda path, **more: looks.append(str(path)) or stat(path, **more))
    lazy.run(tasks)
    assert [looks.count(path) for path in (*early, late)] == [1] * 20 + [0]


def test_a_plot_that_is_drawn_again_after_each_result_is_no_change(lazy):
    tasks = [lazy.task("t")]
    for text in "abc":
        lazy.write("t/in", text)
        lazy.run(tasks)
        lazy.write("t/plot.png", text)
        lazy.write("t/notes.md", text)
        lazy.run(tasks)
    assert lazy.ran() == {"t": 3}


@pytest.mark.parametrize("has_steps", [False, True])
def test_a_script_that_is_edited_between_two_attempts_asks_if_the_second_builds_on_the_first(lazy, has_steps):
    lazy.write("helper.sh", "echo 1")
    first = "[ -e first ] || sh ../helper.sh >first"
    wait = f"[ $DISPATCHER_ATTEMPT != 1 ] || {{ {lazy.note('read')}; {lazy.gate()}; sleep 0.05; exit 1; }}"
    steps = [first, f"{wait}; sh ../helper.sh | cat first - >out"]
    task = (
        Task(steps, "t", [], ["out"])
        if has_steps
        else Task("; ".join(steps), "t", [], ["out"], checkpoint_files=["first"])
    )
    driver = lazy.drive(lazy.file([task]))
    lazy.wait_for("read")
    lazy.write("helper.sh", "echo 2")
    lazy.open()
    assert "helper.sh (not declared) changed during the run" in driver.communicate()[0]
    lazy.run([task], on_change="rerun")
    assert lazy.read("t/out") == "2\n2\n"
