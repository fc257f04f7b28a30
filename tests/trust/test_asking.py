"""When it cannot tell, it asks."""

import pytest

from dispatcher import ChangeError, Task
from dispatcher.engine.rules.overlap import Writers
from dispatcher.model import TaskSpec
from tests.support.waiting import until
from tests.trust.habits import everywhere, files_in, leave_home, leave_running, let_jobs_end, on_a_disk, stage


def old_and_new(lab, outputs):
    old = [lab.task("t", lab.gate(), "echo old >out; touch more", ["out", "more"])]
    leave_running(lab, old, "t")
    return old, [Task(f"{lab.note('new')}; echo new >out; touch more extra", "t", ["in"], outputs)]


@everywhere
@pytest.mark.parametrize("outputs", [["out", "more", "extra"], ["out", "extra"], ["*"]])
def test_a_task_that_would_write_where_a_running_one_writes_stops_the_run_and_both_are_named(held, outputs):
    old, new = old_and_new(held, outputs)
    before = [task.uid for task in held.state.listed], files_in(held.work / "t")
    with pytest.raises(ChangeError, match=r"(?s)touch more extra'\) would .*touch more'\).*on_change"):
        held.run(new)
    assert ([task.uid for task in held.state.listed], files_in(held.work / "t")) == before
    held.open()
    held.run(old)
    assert (held.ran(), held.read("t/out")) == ({"t": 1}, "old\n")


@on_a_disk
@pytest.mark.parametrize("outputs", [["out", "more", "extra"], ["out", "extra"]])
def test_rerun_stops_the_old_task_before_the_new_one_writes_and_is_recorded(held, outputs):
    _, new = old_and_new(held, outputs)
    held.run(new, on_change="rerun")
    let_jobs_end(held)
    held.run(new)
    assert (held.read("t/out"), held.ran()) == ("new\n", {"t": 1, "new": 1})


def test_tasks_that_share_a_folder_and_no_output_are_not_asked_about(lab):
    first = [lab.task("t", lab.gate(), "cp in a.dat", ["*.dat"])]
    leave_running(lab, first, "t")
    lab.run([Task("cp in b.txt", "t", ["in"], ["*.txt"])])
    lab.open()
    lab.run(first)
    assert (lab.read("t/a.dat"), lab.read("t/b.txt"), lab.ran()) == ("t", "t", {"t": 1})


@pytest.mark.parametrize(
    ("one", "other", "meet"),
    [
        (("t", "out"), ("t", "out"), True),
        (("t", "out"), ("u", "out"), False),
        (("t", "out"), (".", "t"), True),
        (("t/a", "out"), ("t", "*/out"), True),
        (("t", "*.dat"), ("t", "relax.*"), True),
        (("t", "*.dat"), ("t", "*.txt"), False),
        (("t", "a*"), ("t", "b*"), False),
        (("t/deep/er", "x"), ("t", "**/x"), True),
        (("t", "log"), ("t", "log"), False),
    ],
)
def test_where_two_tasks_write_in_the_same_place(one, other, meet):
    specs = [TaskSpec(folder, ("true",), (), (output,), "log", "err", None) for folder, output in (one, other)]
    for first, second in (specs, reversed(specs)):
        assert any(Writers([(first, True)]).overlapping(second)) is meet


def test_a_stage_that_is_unfinished_elsewhere_goes_on_beside_a_later_one_in_another_record(lab):
    first = [*stage(lab, "relax", ["*"]), lab.task("slow", lab.gate("slow"))]
    second = stage(lab, "static", ["*"], lab.gate())
    leave_home(lab, first, "t")
    leave_running(lab, second, "static")
    lab.write("t/relax.in", "edited")
    with pytest.raises(ChangeError, match="another run's"):
        lab.run(first, on_change="rerun")
    lab.write("t/relax.in", "relax")
    lab.open("slow")
    lab.run(first)
    lab.open()
    lab.run(second)
    assert (lab.ran(), lab.read("t/static.dat")) == ({"relax": 1, "static": 1, "slow": 1}, "static")


@pytest.mark.parametrize("has_ended", [False, True])
def test_in_place_a_wildcard_output_does_not_pass_an_edit_off_as_the_tasks_own(lazy, has_ended):
    tasks = [lazy.task("t", command=f"cat in >out; {lazy.note('read')}; {lazy.gate()}", outputs=["*"])]
    lazy.run(tasks, exit_on_submit=True)
    lazy.wait_for("read")
    lazy.write("t/in", "edited")
    if has_ended:
        lazy.open()
        until(lambda: not lazy.live_jobs())
    with pytest.raises(ChangeError, match="in changed while it ran"):
        lazy.run(tasks)
    lazy.open()
    lazy.run(tasks, on_change="rerun")
    assert lazy.read("t/out") == "edited"
