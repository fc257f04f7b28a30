"""Task folders that are links to another disk."""

import shutil
import tempfile
from pathlib import Path

import pytest

from dispatcher import ConfigError, Task, TasksFailedError


@pytest.fixture
def disk(lab):
    """Another file system, where the machine has one."""
    folder = Path(tempfile.mkdtemp(dir="/dev/shm" if Path("/dev/shm").is_dir() else lab.root))
    (lab.work / "t").symlink_to(folder)
    yield folder
    shutil.rmtree(folder)


@pytest.mark.parametrize("holding", ["copied", "ssh", "store", "in-place"])
def test_results_land_in_a_linked_folder_and_count_there(held, disk):
    tasks = [held.task("t", "mkdir -p d; echo x >d/x", outputs=["out", "d"])]
    held.run(tasks)
    held.run(tasks)
    assert ((disk / "out").read_text(), (disk / "d/x").read_text(), held.ran()) == ("t", "x\n", {"t": 1})
    assert (held.work / "t").is_symlink()


def test_a_folder_above_the_tasks_may_be_the_link(lab, disk):
    lab.run([lab.task("t/a"), lab.task("t/b")])
    assert [(disk / name / "out").read_text() for name in "ab"] == ["t/a", "t/b"]


def test_a_file_in_the_way_is_set_aside_across_disks(lab, disk):
    (disk / "a.dat").write_text("mine")
    lab.run([lab.task("t", command="echo new >a.dat", outputs=["*.dat"])])
    (kept,) = lab.work.glob(".dispatcher/superseded/*/t/a.dat")
    assert (kept.read_text(), (disk / "a.dat").read_text()) == ("mine", "new\n")


def test_a_link_inside_a_linked_folder_leads_no_further(lab, disk):
    (lab.shared / "private").mkdir()
    (disk / "d").symlink_to(lab.shared / "private")
    for output, error in (("d/x", ConfigError), ("*/x", TasksFailedError)):
        with pytest.raises(error, match="is a link to"):
            lab.run([lab.task("t", command="mkdir d; echo x >d/x", outputs=[output])], machine={"retry_count": 0})
    assert not list((lab.shared / "private").iterdir())


@pytest.mark.parametrize("holding", ["copied", "ssh"])
def test_a_linked_folder_of_inputs_is_no_obstacle_to_fetching_everything(held, disk):
    (disk / "set").write_text("data")
    for _ in range(2):
        held.run([Task(f"{held.note('ran')}; cat t/set >out", ".", ["t"], ["*"])])
    assert (held.read("out"), held.ran(), [each.name for each in disk.iterdir()]) == ("data", {"ran": 1}, ["set"])


def test_an_input_behind_a_link_is_not_written_over(lab, disk):
    (disk / "set").write_text("data")
    with pytest.raises(TasksFailedError, match="is a link to"):
        lab.run([Task("echo new >t/set", ".", ["t"], ["*"])])
    assert (disk / "set").read_text() == "data"


def test_two_names_for_one_folder_are_pointed_out(lab, disk, caplog):
    (lab.work / "u").symlink_to(disk)
    lab.submission([Task("true", "t"), Task("true", "u")]).plan()
    assert "t and u are one folder" in caplog.text


def test_in_place_the_common_files_are_reached_through_remote_root(lazy, disk, caplog):
    lazy.write("common", "c")
    lazy.run([lazy.task("t", command="cp $REMOTE_ROOT/common out")], submission={"forward_common_files": ["common"]})
    assert (disk / "out").read_text() == "c"
    assert "use $REMOTE_ROOT" in caplog.text


@pytest.mark.parametrize(
    ("inputs", "output"), [([], "res/b"), ([], "res"), ([], "res/*"), (["res"], "res"), (["res/d"], "res/d")], ids=str
)
def test_in_place_an_output_behind_a_link_is_its_tasks_own(lazy, inputs, output):
    (lazy.shared / "big/d").mkdir(parents=True)
    (lazy.shared / "big/d/a").touch()
    lazy.write("t/in", "1")
    (lazy.work / "t/res").symlink_to(lazy.shared / "big")
    file = "res/d/b" if output == "res/d" else "res/b"
    task = Task(f"{lazy.note('t')}; cat in >>{file}; [ $DISPATCHER_ATTEMPT = 2 ]", "t", ["in", *inputs], [output])
    for _ in range(2):
        lazy.run([task])
    assert (lazy.read(f"t/{file}"), lazy.ran(), (lazy.shared / "big/d/a").exists()) == ("1", {"t": 2}, True)


@pytest.mark.parametrize("other", ["shared", "t1"])
def test_two_outputs_that_links_make_one_are_refused(lab, other):
    tasks = [lab.task("t0", outputs=["res/out"]), lab.task("t1", outputs=["res/out" if other == "shared" else "out"])]
    (lab.work / "shared").mkdir()
    for name in ("t0", "t1"):
        (lab.work / name / "res").symlink_to(f"../{other}")
    with pytest.raises(ConfigError, match="both have the output"):
        lab.run(tasks)
