"""`only`, and leaving failed tasks alone."""

import pytest

from dispatcher import ConfigError, Task, TasksFailedError
from tests.pipelines.study import HOLDINGS, NO_RETRIES, ran_since, study


@HOLDINGS
def test_only_runs_what_matches_and_what_that_needs(held):
    tasks, more = study(held, "xy"), {"success_file": "_SUCCESS", "name": "study"}
    held.run(tasks, submission=more, only="x/b")
    assert ran_since(held) == ["xa", "xb"] and not (held.work / "_SUCCESS").exists()
    assert held.record.status()["left_out"] == 3
    held.run(tasks, submission=more, once=True)
    assert ran_since(held) == ["all", "ya", "yb"] and (held.work / "_SUCCESS").exists()
    held.run(tasks, submission=more, only="y/b", rerun=True)
    assert ran_since(held) == ["yb"] and not (held.work / "_SUCCESS").exists()
    held.run(tasks, submission=more)
    assert ran_since(held) == ["all"] and held.read("fit/all") == "b:x\nb:y\n"


@pytest.mark.parametrize("resources", [{}, {"pool": True}])
def test_the_others_and_their_jobs_are_left_alone(lab, resources):
    tasks = [Task(f"{lab.note(name)}; {lab.gate()}; touch {name}", ".", task_name=name, once=True) for name in "ab"]
    lab.run(tasks, resources, exit_on_submit=True)
    lab.wait_for("a", "b")
    tasks.append(Task(lab.note("c"), ".", task_name="c", once=True))
    lab.write("absent/unread")
    lab.run([*tasks, Task("false", "absent", ["in"])], resources, only="c")
    assert len(lab.live_jobs()) >= 2
    lab.open()
    lab.run(tasks, resources)
    assert lab.ran() == {"a": 1, "b": 1, "c": 1} and lab.read("a") == ""


def test_a_task_keeps_its_index_and_its_twins_their_results(lab):
    tasks = [Task(f"{lab.note('$DISPATCHER_TASK_INDEX')}", ".", once=True) for _ in range(4)]
    lab.run(tasks, only="#2", exit_on_submit=True)
    lab.record.resume()
    assert ran_since(lab) == ["2"] and [task.name for task in lab.record.tasks()] == [".#2"]
    lab.run(tasks)
    assert ran_since(lab) == ["0", "1", "3"]
    lab.run(tasks, only=".#1", rerun=True)
    lab.run(tasks)
    assert ran_since(lab) == ["1"]


@pytest.mark.parametrize(
    ("only", "names"),
    [
        ("Cu", ["Cu/T1", "Cu/T2"]),
        ("*/T2/", ["Cu/T2", "Ni/T2"]),
        ("T=1", ["Cu/T1", "Ni/T1"]),
        (["#0", "Ni/T2"], ["Cu/T1", "Ni/T2"]),
    ],
)
def test_what_a_pattern_matches(lab, only, names):
    tasks = Task.map("true", {"metal": ["Cu", "Ni"], "T": [1, 2]}, task_work_path="{metal}/T{T}")
    assert [task.name for task in lab.submission(tasks).plan(only=only).tasks] == names


def test_after_a_task_object_still_holds_and_no_match_is_refused(lab):
    first, other = lab.task("first"), lab.task("other")
    tasks = [other, Task("true", "second", after=first), first]
    plan = lab.submission(tasks).plan(only="second")
    assert [task.name for task in plan.tasks] == ["second", "first"] and plan.waits_for[0] == ("first",)
    with pytest.raises(ConfigError, match=r"'secnd' matches no task.*did you mean 'second'"):
        lab.run(tasks, only="secnd")


@pytest.mark.parametrize("stops", [False, True])
def test_failed_tasks_that_have_not_changed_are_left_alone(lazy, stops):
    def run(tasks, resources=None, **options):
        with pytest.raises(TasksFailedError):
            lazy.run(tasks, resources, NO_RETRIES, **options)
        return ran_since(lazy)

    lazy.write("script/sim.sh", "exit 1")
    tasks = [lazy.task("same", "false"), lazy.task("input", "grep good in"), lazy.task("script", "bash sim.sh")]
    tasks.append(Task(lazy.note("later"), "later", ["../same/out"], ["copy"]))
    assert run(tasks) == ["input", "same", "script"]
    assert run(tasks, {"max_jobs": 1}, skip_failed=True) == []
    lazy.write("input/in", "good")
    lazy.write("script/sim.sh", "exit 0")
    tasks.append(lazy.task("new"))
    assert run(tasks, skip_failed=True, continue_on_failure=not stops) == ["input", "new", "script"]
    assert run(tasks, {"walltime": "1h"}, skip_failed=True) == ["same"]
