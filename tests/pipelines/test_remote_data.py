"""Data that lives on the machine."""

import os
import shutil
import stat
from pathlib import Path

import pytest

from dispatcher import ConfigError, Task
from dispatcher.contexts.transfer import Meter
from dispatcher.errors import MissingFileError
from tests.backends.shell_and_slurm import configure
from tests.pipelines.study import WITH_COPIES, chain, ran_since


def md_and_analysis(lab, analysis="wc -c", size=1000):
    lab.write("md/in", "300 K")
    return [
        Task(
            f"{lab.note('md')}; head -c {size} /dev/urandom >trajectory; echo 1 >energy",
            "md",
            ["in"],
            ["energy"],
            remote_outputs=["trajectory"],
        ),
        Task(f"{lab.note('rdf')}; {analysis} <../md/trajectory >rdf", "rdf", ["../md/trajectory"], ["rdf"]),
    ]


def kept_file(lab):
    (place,) = lab.record.where("md")["kept"]
    return Path(place.rpartition(":")[2]) if "work." in place else next(lab.root.glob(f"**/{Path(place).name}"))


def test_a_trajectory_feeds_its_analysis_twice_without_crossing_the_link(lab, monkeypatch):
    configure(lab, "Slurm", "SSH")
    moved, add = [], Meter.add
    monkeypatch.setattr(Meter, "add", lambda meter, size: (moved.append(size), add(meter, size)))
    lab.run(md_and_analysis(lab, size=30_000_000))
    assert lab.read("rdf/rdf") == "30000000\n" and lab.remote_runs() == []
    lab.run(md_and_analysis(lab, "cksum", size=30_000_000))
    assert lab.read("rdf/rdf").split()[1] == "30000000" and ran_since(lab) == ["md", "rdf", "rdf"]
    assert 0 < sum(moved) < 10_000 and not (lab.work / "md/trajectory").exists()
    assert not list(lab.remote.glob("leftovers/*"))
    assert stat.S_IMODE(kept_file(lab).parent.parent.stat().st_mode) == 0o700


@WITH_COPIES
def test_a_remote_output_stays_until_clean_kept_and_is_made_again_only_if_needed(held):
    held.run(md_and_analysis(held))
    assert not (held.work / "md/trajectory").exists() and held.read("md/energy") == "1\n"
    held.record.clean()
    held.run(md_and_analysis(held, "cksum"))
    assert ran_since(held) == ["md", "rdf", "rdf"]
    (fetched,) = held.record.fetch_files("md", "trajectory")
    assert fetched.stat().st_size == 1000

    file = kept_file(held)
    held.cli("clean", "work", "--kept")
    assert not file.exists()
    (md, _) = held.submission(md_and_analysis(held, "cksum")).plan().tasks
    assert md[1:] == ("keep", "its remote output trajectory is gone, and no task needs it")
    held.run(md_and_analysis(held, "cksum"))
    assert ran_since(held) == []
    with pytest.raises(MissingFileError, match="dispatcher retry"):
        held.record.fetch_files("md", "trajectory")

    (md, _) = held.submission(md_and_analysis(held, "md5sum")).plan().tasks
    assert md[1:] == ("run", "its remote output trajectory is gone, and rdf needs it")
    held.run(md_and_analysis(held, "md5sum"))
    assert ran_since(held) == ["md", "rdf"] and not fetched.exists()


def test_a_purged_output_is_made_again_on_request(lab):
    lab.run(md_and_analysis(lab))
    kept_file(lab).unlink()
    assert "1 task to run again" in lab.cli("retry", "work", "md", "--again").stdout
    lab.cli("resume", "work")
    assert kept_file(lab).exists() and ran_since(lab) == ["md", "md", "rdf", "rdf"]


def test_keep_root_may_be_anywhere_and_an_earlier_result_becomes_a_leftover(lab, monkeypatch):
    monkeypatch.setenv("PROJECT", str(lab.shared))
    lab.machine["keep_root"] = "$PROJECT/kept"
    lab.run(md_and_analysis(lab))
    first = kept_file(lab).read_bytes()
    assert kept_file(lab).is_relative_to(lab.shared / "kept")
    lab.run(md_and_analysis(lab), rerun=True)
    assert kept_file(lab).read_bytes() != first
    assert [each.read_bytes() for each in lab.remote.glob("leftovers/**/trajectory")] == [first]


def test_in_place_a_remote_output_is_in_the_work_dir(lazy):
    lazy.run(md_and_analysis(lazy))
    assert lazy.record.where("md")["kept"] == [str(lazy.work / "md/trajectory")]


def test_an_output_cannot_both_stay_and_come_home(lab):
    with pytest.raises(ConfigError, match=r"trajectory is to stay on the machine, and \* to come home"):
        lab.run([Task("true", "md", backward_files=["*"], remote_outputs=["trajectory"])])


@pytest.mark.parametrize("holding", ["in-place", "copied", "ssh"])
def test_remote_inputs_count_by_their_sizes_and_times(held):
    data = held.shared / "data set"
    tasks = [Task(f"{held.note('t')}; cat '{data}'/* >out", "t", backward_files=["out"], remote_inputs=[data])]
    with pytest.raises(MissingFileError, match=rf"task 0 \(t\): remote input {data} is not on the machine"):
        held.run(tasks)
    data.mkdir()
    (data / "a").write_text("a")
    held.run(tasks)
    held.run(tasks)
    assert ran_since(held) == ["t"]
    (data / "b").write_text("b")
    held.run(tasks)
    os.utime(data / "a", (1, 1))
    assert held.submission(tasks).plan().tasks[0].reason == f"{data} changed"
    assert held.read("t/out") == "ab"


@pytest.mark.parametrize("holding", ["store"])
def test_remote_inputs_need_a_disk(held):
    with pytest.raises(ConfigError, match="cannot see the jobs' disks"):
        held.run([Task("true", "t", remote_inputs=["/data"])])


@WITH_COPIES
def test_a_remote_output_feeds_no_pattern_once_its_task_and_its_folder_are_gone(held):
    tasks = [*(Task("cat in >traj", name, ["in"], remote_outputs=["traj"]) for name in "ab")]
    fit = Task("cat ../*/traj >out", "fit", ["../*/traj"], ["out"])
    held.write("a/in", "a"), held.write("b/in", "b")
    held.run([*tasks, fit])
    shutil.rmtree(held.work / "b")
    held.run([tasks[0], fit])
    assert held.read("fit/out") == "a"


@WITH_COPIES
def test_an_edit_of_a_fetched_output_is_refused_as_no_task_would_read_it(held):
    tasks = chain(held, "x", remote_outputs=["mid"])
    held.run(tasks)
    held.record.fetch_files("x/a", "mid")
    held.run(tasks)
    held.write("x/a/mid", "edited")
    with pytest.raises(ConfigError, match="x/a/mid is a remote output, and what is here is no copy of it"):
        held.run(tasks)
    assert held.ran() == {"xa": 1, "xb": 1}


def test_a_remote_output_on_the_machine_before_is_not_called_gone(lab, caplog):
    lab.run(chain(lab, "x", remote_outputs=["mid"]))
    lab.run(chain(lab, "x", second=":", remote_outputs=["mid"]), machine={"context_type": "LazyLocal"})
    assert "its remote output mid has stayed on" in caplog.text and lab.read("x/b/out") == "b:x\n"
