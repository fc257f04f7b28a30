"""The work dir is the user's."""

import os
import shutil
import stat
import time

import pytest

from dispatcher import Task, TasksFailedError
from tests.backends.shell_and_slurm import configure
from tests.trust.habits import (
    NO_RETRY,
    everywhere,
    files_in,
    leave_home,
    leave_running,
    on_a_disk,
    set_aside,
    stage,
    with_copies,
)

PIECE = "cp in $(cat in).dat"


@with_copies
def test_an_input_that_the_task_left_alone_does_not_come_home_over_an_edit(held):
    tasks = [held.task("t", held.gate(), outputs=["*"])]
    driver = held.drive(held.file(tasks))
    held.wait_for("t")
    held.write("t/in", "an hour of editing")
    held.open()
    assert driver.wait() == 2
    assert (held.read("t/in"), held.read("t/out"), set_aside(held)) == ("an hour of editing", "t", {})


@with_copies
@pytest.mark.parametrize("name", ["t/in", "t/out", "t/log", "t/notes.dat", "summary"])
def test_what_the_user_wrote_while_the_task_ran_is_set_aside_and_named(held, name):
    command = "for f in in out log notes.dat ../summary; do echo made >$f; done"
    tasks = [held.task("t", held.gate(), command, outputs=["in", "out", "log", "*.dat"])]
    driver = held.drive(held.file(tasks, backward_common_files=["summary"]))
    held.wait_for("t")
    held.write(name, "mine")
    held.open()
    said = driver.communicate()[0]
    assert (driver.returncode, held.read(name), set_aside(held)) == (0, "made\n", {name: "mine"})
    assert f"{name} was in the way of a result" in said


def test_an_old_file_that_only_a_wildcard_covers_is_set_aside(lab):
    lab.write("t/out", "by hand")
    time.sleep(0.05)
    lab.run([lab.task("t", outputs=["*"])])
    assert (lab.read("t/out"), set_aside(lab)) == ("t", {"t/out": "by hand"})


@pytest.mark.parametrize("outputs", [["*"], ["*.txt"]])
def test_a_later_stage_sets_an_earlier_ones_result_aside_without_a_warning(lab, caplog, outputs):
    lab.run(stage(lab, "relax", ["*"], "echo 1 >report.txt"))
    lab.run(stage(lab, "static", outputs, "echo 2 >report.txt"))
    assert (lab.read("t/report.txt"), set_aside(lab), caplog.text) == ("2\n", {"t/report.txt": "1\n"}, "")


def test_a_result_that_its_user_edited_is_kept_and_is_set_aside_when_the_task_runs_again(lab):
    tasks = [lab.task("t")]
    lab.run(tasks)
    lab.write("t/out", "with my remarks")
    lab.run(tasks)
    assert (lab.ran(), lab.read("t/out")) == ({"t": 1}, "with my remarks")
    lab.write("t/in", "edited")
    lab.run(tasks)
    assert (lab.read("t/out"), set_aside(lab)) == ("edited", {"t/out": "with my remarks"})


@pytest.mark.parametrize(
    ("mine", "command", "result"),
    [("t/out/mine", "cat in >out", "t/out"), ("t/out", "mkdir out; cat in >out/a", "t/out/a")],
)
def test_a_folder_in_the_way_of_a_file_is_set_aside_and_so_is_the_reverse(lab, mine, command, result):
    lab.write(mine, "mine")
    lab.run([lab.task("t", command=command)])
    assert (lab.read(result), set_aside(lab)) == ("t", {mine: "mine"})


@everywhere
@pytest.mark.parametrize("outputs", [["*"], ["*.dat"]])
def test_a_later_stage_moves_nothing(held, outputs):
    held.run(stage(held, "relax", outputs))
    held.write("t/notes.dat", "mine")
    held.run(stage(held, "static", outputs))
    wanted = {f"{name}.{kind}": name for name in ("relax", "static") for kind in ("in", "dat")}
    assert files_in(held.work / "t").items() >= {**wanted, "notes.dat": "mine"}.items()
    assert set_aside(held) == {}


@with_copies
def test_after_an_edit_only_what_the_old_version_made_is_moved_and_counted(held, caplog):
    tasks = [held.task("t", command=PIECE, outputs=["*.dat"])]
    held.run(tasks)
    held.write("t/mine.dat", "mine")
    held.write("t/in", "u")
    held.run(tasks)
    assert files_in(held.work / "t") == {"in": "u", "u.dat": "u", "mine.dat": "mine"}
    assert set_aside(held) == {"t/t.dat": "t"}
    assert "moved 1 file that only an earlier version or attempt made to " in caplog.text


@pytest.mark.parametrize(("holding", "stale_outputs"), [("copied", "keep")])
def test_old_outputs_that_stay_are_named(held, caplog, stale_outputs):
    tasks = [held.task("t", command=PIECE, outputs=["*.dat"])]
    held.run(tasks)
    held.write("t/in", "u")
    held.run(tasks, stale_outputs=stale_outputs)
    assert (held.read("t/t.dat"), held.read("t/u.dat"), set_aside(held)) == ("t", "u", {})
    assert "left in place, although an earlier version or attempt made them: t/t.dat" in caplog.text


def test_an_output_that_the_new_version_does_not_make_feeds_no_task(lab):
    tasks = [lab.task("t", command=PIECE, outputs=["*.dat"])]
    lab.run(tasks)
    lab.write("t/in", "u")
    with pytest.raises(TasksFailedError, match=r"t/t\.dat"):
        lab.run([*tasks, Task("cp t/t.dat copy", ".", ["t/t.dat"], ["copy"])])
    assert (lab.read("t/u.dat"), (lab.work / "copy").exists(), set_aside(lab)) == ("u", False, {"t/t.dat": "t"})


def test_a_result_is_no_link_to_its_remote_copy(lab):
    tasks = [lab.task("t"), lab.task("slow", lab.gate())]
    leave_home(lab, tasks, "t")
    assert (lab.work / "t/out").stat().st_nlink == 1
    lab.write("t/out", "spoiled").unlink()
    lab.open()
    lab.run(tasks)
    assert (lab.read("t/out"), lab.ran()["t"]) == ("t", 1)


@with_copies
def test_a_result_has_the_group_that_its_folder_gives(held):
    groups = {54321} if os.geteuid() == 0 else set(os.getgroups()) - {os.getegid()}
    if not groups:
        pytest.skip("needs a second group")
    tasks = [held.task("t", command="mkdir d; cp in d/out", outputs=["d"])]
    os.chown(held.work / "t", -1, min(groups))
    (held.work / "t").chmod(0o2775)
    held.run(tasks)
    assert (held.work / "t/d/out").stat().st_gid == min(groups)


@with_copies
def test_permissions_do_not_widen_in_either_direction(held):
    for name in ("t/in", "key"):
        held.write(name, name).chmod(0o600)
    command = "stat -c %a in ../key >out; echo s | tee secret >../shared; chmod 600 secret ../shared"
    common = {"forward_common_files": ["key"], "backward_common_files": ["shared"]}
    held.run([held.task("t", command=command, outputs=["out", "secret"])], submission=common)
    assert held.read("t/out").split() == ["600", "600"]
    assert {stat.S_IMODE((held.work / name).stat().st_mode) for name in ("t/secret", "shared")} == {0o600}


@with_copies
def test_file_times_keep_their_order_in_either_direction(held):
    for name, age in (("a.index", 3600), ("z.data", 86400)):
        os.utime(held.write(f"t/{name}", name), (time.time() - age,) * 2)
    command = "[ a.index -nt z.data ] && touch b.index && touch -d '1 minute ago' y.data"
    held.run([Task(command, "t", ["a.index", "z.data"], ["b.index", "y.data"])], machine=NO_RETRY)
    gap = (held.work / "t/b.index").stat().st_mtime - (held.work / "t/y.data").stat().st_mtime
    assert gap == pytest.approx(60, abs=5)


@on_a_disk
def test_a_subfolder_with_the_name_of_a_log_stops_no_other_task(held):
    tasks = [held.task("bad", command="exit 1"), *held.tasks(2)]
    (held.work / "bad/log").mkdir()
    with pytest.raises(TasksFailedError, match="1 of 3"):
        held.run(tasks, {"max_jobs": 1}, NO_RETRY)
    assert (held.read("t0/out"), held.read("t1/out")) == ("t0", "t1")


def test_a_task_folder_that_is_deleted_meanwhile_gets_its_result_all_the_same(lab):
    driver = lab.drive(lab.file(lab.tasks(2, lab.gate())))
    lab.wait_for("t0", "t1")
    shutil.rmtree(lab.work / "t0")
    lab.open()
    assert (driver.wait(), lab.read("t0/out"), lab.read("t1/out")) == (2, "t0", "t1")


def test_folders_that_a_task_has_closed_are_cleaned_too(lab):
    configure(lab, "Shell", "SSH")  # Jobs then do not run as root, who may enter any folder.
    command = (
        "cat in >out; chmod 400 out; mkdir -p d/e scratch; tee d/e/f <in >scratch/x; chmod 500 d/e d; chmod 0 scratch"
    )
    lab.run([lab.task("t", command=command)])
    assert (lab.read("t/out"), os.listdir(lab.remote)) == ("t", ["leftovers"])
    assert lab.record.status()["leftovers"][0]["files"] == 2
    lab.record.clean()
    assert os.listdir(lab.remote) == []


def test_a_work_dir_that_is_moved_to_another_disk_goes_on_with_its_run(lab):
    tasks = lab.tasks(2, lab.gate())
    leave_running(lab, tasks, "t0", "t1")
    moved = lab.root / "other/work"
    shutil.copytree(lab.work, moved)  # New inodes, as `mv` gives there.
    shutil.rmtree(lab.work)
    lab.work = moved
    lab.open()
    lab.run(tasks)
    assert (lab.ran(), lab.read("t1/out"), os.listdir(lab.remote)) == ({"t0": 1, "t1": 1}, "t1", [])


def test_stale_outputs_may_be_typed_in_any_letter_case(lab):
    file = lab.file([lab.task("t", command=PIECE, outputs=["*.dat"])], stale_outputs="KEEP")
    lab.cli("run", file)
    lab.write("t/in", "u")
    lab.cli("run", file)
    assert (lab.read("t/t.dat"), lab.read("t/u.dat")) == ("t", "u")
