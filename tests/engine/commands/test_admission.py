"""Tasks may be admitted at the start of a session, or later."""

import pytest

from dispatcher import ChangeError, Task
from dispatcher.engine.commands import run
from dispatcher.engine.request import Options
from dispatcher.task import spec_of
from tests.support.states import check_snapshots


def in_turns(lab, first, *later, **options):
    """Each turn is admitted once the jobs of the turn before have been submitted."""
    request = lab.submission(first)._request(Options.checked(check_interval=0.5, exit_on_submit=True, **options))
    with run.opened(request) as (driver, admission):
        for tasks in later:
            driver.run()
            admission.admit([spec_of(task) for task in tasks])
        run.carry_out(driver)


def test_turns_come_to_the_same_record_as_one_list_and_nothing_runs_twice(lab):
    a, b, c = lab.tasks(3)
    a, twin = (Task(a.command, "t0", ["in"], ["ou?"]) for _ in range(2))
    in_turns(lab, [a], [b, twin], [c])
    lab.run([a, b, twin, c])
    assert lab.ran() == {"t0": 2, "t1": 1, "t2": 1}
    assert [(task.task_work_path, task.state) for task in lab.record.tasks()] == [
        (f"t{n}", "done") for n in (0, 1, 0, 2)
    ]
    check_snapshots(lab.work)


def test_a_later_turn_is_skipped_adopted_or_run_by_the_usual_rules(lab):
    first, done, edited, running = *lab.tasks(3), lab.task("running", lab.gate())
    lab.run([first, done, edited, running], {"max_jobs": 4}, exit_on_submit=True)
    lab.wait_for("t0", "t1", "t2", "running")
    lab.write("t2/in", "edited")
    in_turns(lab, [first], [done, edited, running])
    lab.open()
    lab.run([first, done, edited, running])
    assert (lab.ran(), lab.read("t2/out")) == ({"t0": 1, "t1": 1, "t2": 2, "running": 1}, "edited")


def test_a_rerun_holds_for_later_turns_too(lab):
    tasks = lab.tasks(2)
    lab.run(tasks)
    in_turns(lab, tasks[:1], tasks[1:], rerun=True)
    lab.run(tasks)
    assert lab.ran() == {"t0": 2, "t1": 2}


def test_a_later_turn_that_needs_an_answer_leaves_the_list_as_it_was(lab):
    first = lab.task("first")
    lab.run([first, lab.task("t", lab.gate())], exit_on_submit=True)
    with pytest.raises(ChangeError):
        in_turns(lab, [first], [lab.task("t", command="echo other >out")])
    assert [task.name for task in lab.record.tasks()] == ["first"]
