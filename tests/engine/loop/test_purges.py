"""Scratch disks and stores that lose single files, and files that may not be read."""

import shutil
import subprocess

import pytest

from dispatcher import Task, TasksFailedError
from tests.backends import schedulers
from tests.backends.shell_and_slurm import configure
from tests.support.waiting import until

NO_RETRY = {"retry_count": 0}


def purge(lab, pattern):
    found = list(lab.remote.glob(pattern))
    assert found
    for path in found:
        shutil.rmtree(path) if path.is_dir() else path.unlink()


@pytest.mark.parametrize("pattern", ["*/work.*/t/data/b", "*/work.*/params", "*/work.*"])
def test_inputs_that_were_purged_before_the_task_began_are_sent_again(lab, pattern):
    for name in ("t/data/a", "t/data/b", "params"):
        lab.write(name, name[-1])
    tasks = [Task(f"{lab.note('t')}; cat data/* ../par* >out; true", "t", ["data"], ["out"])]
    lab.run(tasks, submission={"forward_common_files": ["params"]}, dry_run=True)
    purge(lab, pattern)
    lab.run(tasks, submission={"forward_common_files": ["params"]})
    assert (lab.read("t/out"), lab.ran()) == ("abs", {"t": 1})


def test_inputs_that_a_store_has_lost_are_sent_again(lab, monkeypatch):
    schedulers.configure_yarn(lab, monkeypatch)
    lab.write("params", "p")
    tasks, common = [lab.task("t", command="cat in ../params >out")], {"forward_common_files": ["params"]}
    lab.run(tasks, submission=common, dry_run=True)
    for path in lab.root.glob("**/inputs/*.tar"):
        path.unlink()
    with pytest.raises(TasksFailedError, match="lost input"):
        lab.run(tasks, machine=NO_RETRY, submission=common)
    lab.run(tasks, submission=common)
    assert (lab.read("t/out"), lab.ran()) == ("tp", {"t": 1})


def test_a_task_that_used_up_its_own_input_keeps_its_folder(lab):
    lab.resources["strategy"] = {"retry_from": "folder"}
    lab.run([lab.task("t", command="[ -e in ] && mv in half && exit 1; cat half >out")], machine={"retry_count": 1})
    assert lab.read("t/out") == "t"


def test_a_purged_manifest_costs_no_result_and_no_job(lab, caplog):
    tasks = [lab.task("done", lab.gate("first")), lab.task("running", lab.gate())]
    lab.run(tasks, exit_on_submit=True)
    lab.open("first")
    until(lambda: len(lab.live_jobs()) == 1)
    purge(lab, "*/manifest.json")
    lab.run(tasks, machine={"filesystem_grace": 0}, exit_on_submit=True)
    lab.open()
    lab.run(tasks)
    assert lab.ran() == {"done": 1, "running": 1}
    assert "has removed files" in caplog.text


@pytest.mark.parametrize("locked", ["out/file", "out"])
def test_an_unreadable_output_fails_its_task_alone_until_it_is_mended(lab, locked):
    configure(lab, "Shell", "SSH")
    tasks = [lab.task("bad", command=f"mkdir out; cp in out/file; chmod 0 {locked}"), *lab.tasks(2)]
    with pytest.raises(TasksFailedError, match=r"(?s)1 of 3.*bad  unreadable output.*Permission denied"):
        lab.run(tasks, {"group_size": 0})
    subprocess.run(["chmod", "-R", "u+rwX", lab.remote], check=True)
    lab.run(tasks)
    assert (lab.read("bad/out/file"), lab.ran()) == ("bad", {"bad": 1, "t0": 1, "t1": 1})


def test_inputs_that_the_set_up_uses_up_are_not_taken_for_purged(lab):
    for name in ("data.packed", "table", "t0/own.packed"):
        lab.write(name, "-")
    unpack = ["for f in data t0/own; do [ -e $f ] || mv $f.packed $f; done"]
    tasks = [Task("cat own >>../table", "t0", ["own.packed"]), Task("cat ../data >>../table", "t1")]
    common = {"forward_common_files": ["data.packed", "table"], "backward_common_files": ["table"]}
    lab.run(tasks, {"prepend_script": unpack, "max_jobs": 1}, NO_RETRY, common)
    assert lab.read("table") == "---"


@pytest.mark.parametrize("patterns", [["*/manifest.json", "*/work.*/b/in"], ["*/work.*/b"]])
def test_a_failed_task_gets_its_inputs_again_after_a_purge(lab, patterns):
    tasks = [lab.task("a"), lab.task("b", f"[ -e {lab.shared}/go ] || exit 1", "cat in >out; true")]
    with pytest.raises(TasksFailedError):
        lab.run(tasks, machine=NO_RETRY)
    for pattern in patterns:
        purge(lab, pattern)
    lab.open()
    lab.run(tasks)
    assert (lab.read("b/out"), lab.ran()) == ("b", {"a": 1, "b": 2})
