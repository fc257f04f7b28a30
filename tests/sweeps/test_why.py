"""`why`: what made a file, and whether it is still current."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

from dispatcher import ConfigError, JobRecord, Task, TasksFailedError
from tests.pipelines.study import HOLDINGS, NO_RETRIES, chain, study


def reasons(lab, path):
    found = JobRecord.why(lab.work / path)
    assert found["current"] == (not found["reasons"])
    return found["reasons"]


def test_it_tells_all_from_the_record_alone_and_no_value_of_a_variable(lab):
    lab.write("a/in", "text")
    tasks = Task.map(
        "echo {T}; cat in >out", [{"T": 300}], task_work_path="a", forward_files="in", backward_files="out"
    )
    lab.run(tasks, {"envs": {"TOKEN": "hunter2"}})
    lab.run([*tasks, lab.task("b")], {"envs": {"OTHER": "1"}}, only="b")
    shutil.rmtree(lab.remote)
    found, text = json.loads(lab.cli("why", "work/a/out", "--json").stdout), lab.cli("why", "work/a/out").stdout
    task, digest = found["task"], hashlib.sha256(b"text").hexdigest()[:32]
    assert (found["current"], task["command"], task["params"]) == (True, "echo 300; cat in >out", {"T": 300})
    assert task["inputs"] == [{"path": "a/in", "hash": digest, "from": None, "note": ""}]
    assert task["environment"]["variables"] == ["TOKEN"] and "hunter2" not in text + json.dumps(found)
    assert task["job_id"] and task["host"] and task["began"] <= task["ended"]
    assert [Path(each).read_text() for each in task["logs"]] == ["300\n"]
    assert all(each in text for each in ("a/out is current", "T=300", digest, "TOKEN", task["job_id"], "/log"))


@HOLDINGS
def test_it_follows_the_chain_upstream(held):
    tasks = study(held, "xy")
    held.run(tasks)
    found = JobRecord.why(held.work / "fit/all")
    assert found["current"] and [task["name"] for task in found["upstream"]] == ["x/b", "y/b", "x/a", "y/a"]
    assert [(each["path"], each["from"]) for each in found["task"]["inputs"]] == [
        ("x/b/out", "x/b"),
        ("y/b/out", "y/b"),
    ]
    held.write("x/a/in", "edited\n")
    assert (reasons(held, "fit/all"), reasons(held, "y/b/out")) == (["it comes after x/a: in changed"], [])
    held.run(tasks, only="x/a")
    assert "x/a" in reasons(held, "fit/all")[0] and reasons(held, "x/a/mid") == []
    held.run(tasks)
    held.write("y/a/mid", "mine\n")
    assert reasons(held, "y/a/mid") == ["it has been changed since its task wrote it"]
    assert reasons(held, "y/b/out") == ["y/a/mid changed"]
    (held.work / "x/b/out").unlink()
    assert reasons(held, "x/b/out") == ["it is gone"]


def test_it_follows_a_file_into_an_earlier_submission(lab):
    first, second = chain(lab, "x")
    lab.run([first], submission={"name": "one"})
    lab.run([second], submission={"name": "two"})
    assert reasons(lab, "x/b/out") == []
    lab.write("x/a/in", "edited")
    assert reasons(lab, "x/b/out") == ["it comes after x/a: in changed"]


def test_a_script_that_was_only_noticed_counts_and_so_does_a_failure(lazy):
    lazy.write("a/sim.sh", "echo 1 >out")
    with pytest.raises(TasksFailedError):
        lazy.run(
            [Task("bash sim.sh", "a", [], ["out"]), Task("echo half >out; false", "b", [], ["out"])], machine=NO_RETRIES
        )
    assert (reasons(lazy, "a/out"), reasons(lazy, "b/out")) == ([], ["its task is failed, and has no result"])
    lazy.write("a/sim.sh", "echo 2 >out")
    assert reasons(lazy, "a/out") == ["a/sim.sh (not declared) changed"]


@pytest.mark.parametrize("holding", ["in-place", "copied"])
def test_in_a_shared_folder_it_names_the_right_task(held):
    commands = [f"sleep 0.1; echo >named{n}; sleep 0.1; touch $(echo unnamed{n}); sleep 0.1" for n in range(3)]
    held.run([Task(command, ".", once=True) for command in commands], {"group_size": 0})
    for name in ("named1", "unnamed1"):
        assert JobRecord.why(held.work / name)["task"]["command"] == commands[1]


def test_a_remote_output_and_a_file_that_no_task_made(lab):
    lab.run(chain(lab, "x", remote_outputs=["mid"]))
    assert "on the machine" in JobRecord.why(lab.work / "x/a/mid")["note"]
    assert JobRecord.why(lab.work / "x/b/out")["task"]["inputs"][0]["from"] == "x/a"
    for path, words in (
        ("x/a/in", "no recorded task has written x/a/in"),
        ("absent", "is not in"),
        ("x", "is a folder"),
    ):
        with pytest.raises(ConfigError, match=words):
            JobRecord.why(lab.work / path)
    assert "in no work dir" in lab.cli("why", "shared/ledger", status=2).stderr
