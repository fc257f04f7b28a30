"""Which tasks come before which, and what is refused."""

import pytest

from dispatcher import ConfigError, Task
from dispatcher.engine.rules import graph
from dispatcher.errors import MissingFileError
from dispatcher.task import spec_of


@pytest.mark.parametrize(
    ("folder", "reads", "other", "writes", "is_tied"),
    [
        ("b", "../a/x", "a", "x", True),
        ("b", "..\\a\\x", "a", "x", True),
        ("b", "../a", "a", "x", True),
        ("b", "../a/d/x", "a", "d", True),
        ("b", "../a/*.dat", "a", "x.dat", True),
        ("b", "../a/x.dat", "a", "*.dat", True),
        ("b", "../a/r*.dat", "a", "*.dat", True),
        ("b", "../*/x", "a", "*", True),
        ("b", "../**/x", "a/c", "x", True),
        ("b", "../*/frames/*", "a", "frames", True),
        ("c[1]/b", "../*/x", "c[1]/a", "x", True),
        (".", "*/x", "a", "x", True),
        ("a", "x", "a", "x", True),
        ("a", "*.dat", "a", "x.dat", True),
        ("a", "x.dat", "a", "*.dat", True),
        ("b", "../a/y", "a", "x", False),
        ("b", "../**/y", "a", "x", False),
        ("b", "../*/*/x", "a", "plot.png", False),
        ("b", "../a/*.dat", "a", "*.xyz", False),
        ("b", "x", "a", "x", False),
        ("a", "*.dat", "a", "r*.dat", False),
        ("a", "*", "a", "x", False),
        ("a", "x", "a", "*", False),
        ("a", "x", ".", "*", False),
    ],
)
def test_an_input_that_another_task_declares_makes_that_one_a_producer(folder, reads, other, writes, is_tied):
    specs = [spec_of(Task("make", other, [], [writes])), spec_of(Task("use", folder, [reads], ["result"]))]
    assert graph.of(specs).ties == ({1: (graph.Tie(0, (writes,)),)} if is_tied else {})
    assert graph.of(specs, infers=False).ties == {}


@pytest.mark.parametrize("reads", ["../a/*/*.dat", "../**/*.dat"])
@pytest.mark.parametrize(
    ("command", "after", "is_tied"), [("make >q/y.dat", [], True), ("make", ["a"], True), ("make", [], False)]
)
def test_a_wildcard_enters_an_output_if_the_command_shows_a_folder_or_after_says_so(reads, command, after, is_tied):
    specs = [spec_of(Task(command, "a", [], ["q"])), spec_of(Task("use", "b", [reads], ["result"], after=after))]
    assert graph.of(specs).ties == ({1: (graph.Tie(0, ("q",)),)} if is_tied else {})


def test_tasks_that_list_one_pattern_in_one_folder_are_peers():
    assert graph.of([spec_of(Task(f"run {n}", ".", ["*.dat"], [f"{n}.dat"])) for n in range(3)]).ties == {}


@pytest.mark.parametrize(
    ("tasks", "error", "words"),
    [
        (
            [
                Task("1", "a", ["../c/z"], ["x"]),
                Task("2", "b", ["../a/x"], ["y"]),
                Task("3", "c", [], ["z"], after="b"),
            ],
            ConfigError,
            "in a circle:\n  a reads z of c\n  c comes after b\n  b reads x of a",
        ),
        ([Task("1", "relax"), Task("2", "b", after="relx")], ConfigError, "task b comes after 'relx'.*'relax'"),
        (
            [Task("2", "b", after=Task("1", "a"))],
            ConfigError,
            r"task 0 \(b\): it comes after Task.*not in the submission",
        ),
        (
            [Task("1", "a", [], ["x"]), Task("2", "b", ["../a/y"])],
            MissingFileError,
            r"\(b\): input a/y .* no task makes it",
        ),
        ([Task("1", "a", ["../../x"])], ConfigError, "leaves the work dir"),
        ([Task("1", "a", ["../.dispatcher/x"])], ConfigError, "holds the run's record"),
        ([Task("1", "a", remote_inputs=["data"])], ConfigError, "absolute paths"),
        ([Task("1", "a", after=[3])], ConfigError, "tasks or their names"),
        ([Task("1", "a", allow_missing="no")], ConfigError, "true or false"),
    ],
)
def test_bad_input_is_refused_before_anything_is_submitted(lab, tasks, error, words):
    with pytest.raises(error, match=words):
        lab.run(tasks)
    assert not list(lab.remote.iterdir())


def test_a_chain_of_ten_thousand_is_planned(lab):
    tasks = [Task("cat", f"t{n}", [f"../t{n - 1}/out"] if n else [], ["out"]) for n in reversed(range(10_000))]
    plan = lab.submission(tasks).plan()
    assert plan.jobs == 1 and plan.waits_for[0] == ("t9998",)
