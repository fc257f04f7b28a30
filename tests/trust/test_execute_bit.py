"""The right to execute an input is a part of it, but a job that grants it has edited nothing."""

import time

import pytest

from dispatcher import Task
from tests.open_runs.test_futures import opened
from tests.trust.habits import leave_running, let_jobs_end

pytestmark = pytest.mark.parametrize("holding", ["in-place", "linked", "copied"])


def script(lab, path):
    return lab.write(path, "echo ran >out")


@pytest.mark.parametrize("place", ["own", "outside", "common"])
@pytest.mark.parametrize("is_killed", [False, True])
def test_a_task_may_make_its_script_executable(held, place, is_killed):
    name = "./run.sh" if place == "own" else "../run.sh"
    scripts = [script(held, f"{folder}/run.sh") for folder in ("a", "b", ".")]
    inputs, common = ([], ["run.sh"]) if place == "common" else ([name], [])
    tasks = [Task(f"chmod +x {name}; {held.note(each)}; {held.gate()}; {name}", each, inputs, ["out"]) for each in "ab"]
    options = {"submission": {"forward_common_files": common}}
    for _ in range(2 * is_killed):
        leave_running(held, tasks, "a", **options)
    let_jobs_end(held) if is_killed else held.open()
    for _ in range(3):
        held.run(tasks, **options)
        scripts[0].touch()
    assert (held.read("b/out"), held.ran()) == ("ran\n", {"a": 1, "b": 1})


def test_so_may_a_script_that_it_calls_in_an_open_run_with_a_retry(held):
    script(held, "t/run.sh")
    held.write("t/job.sh", f"{held.note('t')}; chmod +x run.sh; ./run.sh; [ $DISPATCHER_ATTEMPT != 1 ]")
    for _ in range(2):
        with opened(held) as run:
            run.submit(Task("bash job.sh", "t", ["job.sh", "run.sh"], ["out"])).result()
    assert (held.read("t/out"), held.ran()) == ("ran\n", {"t": 2})


def test_if_its_user_does_it_a_finished_task_runs_again_although_its_job_is_at_work(held):
    path = script(held, "t/run.sh")
    tasks = [Task("touch out; ./run.sh || :", "t", ["run.sh"], ["out"]), held.task("u", held.gate())]
    leave_running(held, tasks, "u", resources={"group_size": 0})
    time.sleep(0.05)
    path.chmod(0o755)
    let_jobs_end(held)
    held.run(tasks, {"group_size": 0})
    assert held.read("t/out") == "ran\n"
