"""Cleaning deletes only what has a copy."""

import logging
import os
import re
import time

import pytest

from dispatcher import ConfigError, Task, TasksFailedError
from dispatcher.contexts import logbox
from dispatcher.engine.files import cleaning
from tests.trust.habits import NO_RETRY, everywhere, on_a_disk, set_aside, with_copies

UNDECLARED = "cat in >out; echo frames >trajectory; mkdir -p deep/er; echo 1 >'deep/er/a b'"
on_a_remote_disk = pytest.mark.parametrize("holding", ["copied", "ssh"])


@pytest.fixture(autouse=True)
def hear_all(caplog):
    caplog.set_level(logging.INFO, "dispatcher")


def lots(lab):
    return sorted([*lab.remote.glob("leftovers/*"), *lab.root.glob("hdfs/user/*/runs/leftovers/*")])


def logs(lab, name, stream="out"):
    return b"".join(lab.record.logs(name, stream=stream)).decode()


@everywhere
def test_what_a_success_printed_outlasts_the_cleaning(held):
    held.run([held.task("t", "echo energy=42; echo NOT CONVERGED >&2"), held.task("quiet")])
    assert (held.remote_runs(), lots(held)) == ([], [])
    assert (logs(held, "t"), logs(held, "t", "err"), logs(held, "quiet")) == ("energy=42\n", "NOT CONVERGED\n", "")
    assert [row["values"] for row in held.record.metrics(["energy"])] == [{"energy": 42}, {"energy": None}]


@with_copies
def test_logs_stay_out_of_the_tasks_folders_and_empty_ones_cost_nothing(held):
    held.write("t/log", "lab notes")
    held.run([held.task("t", "echo hello"), held.task("quiet")])
    assert (held.read("t/log"), set_aside(held)) == ("lab notes", {})
    assert [path.read_text() for path in held.work.glob(".dispatcher/logs/*/*/**/*") if path.is_file()] == ["hello\n"]


@with_copies
def test_tasks_that_share_a_log_each_find_their_line_in_it(held):
    held.run([Task(f"echo line {n}; : >out{n}", "all", [], [f"out{n}"]) for n in range(4)], {"group_size": 2})
    assert [f"line {n}\n" in logs(held, n) for n in range(4)] == [True] * 4
    assert lots(held) == []


@on_a_disk
def test_what_went_to_the_jobs_own_output_outlasts_the_cleaning(held):
    held.run([Task("echo energy=7; : >out", "t", [], ["out"], None, None)], {"prepend_script": ["echo set up"]})
    assert (held.remote_runs(), logs(held, "t", "job")) == ([], "set up\nenergy=7\n")


@with_copies
def test_of_a_very_large_log_the_ends_come_home_and_the_whole_is_a_leftover(held):
    held.run([held.task("t", f"echo first; head -c {logbox.LONG_LOG} /dev/zero; echo last")])
    shown = logs(held, "t")
    assert (shown[:6], shown[-5:], len(shown)) == ("first\n", "last\n", logbox.SHORTENED)
    (whole,) = held.record.fetch_files("t", "log")
    assert whole.stat().st_size == logbox.LONG_LOG + 11


@with_copies
def test_undeclared_files_are_kept_named_fetched_and_removed(held, caplog):
    held.write("params", "p")
    tasks = [held.task("t", command=f"{UNDECLARED}; echo 22 >../beside"), held.task("tidy")]
    held.run(tasks, submission={"forward_common_files": ["params"]})
    until = time.strftime("%Y-%m-%d", time.localtime(time.time() + 14 * 86400))
    ((lot,), (line,)) = lots(held), [each for each in caplog.messages if "leftover" in each]
    assert re.match(rf"kept 3 leftover files \(12 B\) in .*/leftovers/{lot.name} until {until}; ", line)
    assert (held.remote_runs(), lot.stat().st_mode & 0o777) == ([], 0o700)
    assert "3 files (12 B) of leftovers" in held.cli("status", "work").stdout
    held.write("t/trajectory", "mine")
    held.cli("fetch", "work", "t", "trajectory", "deep/*/a*")
    assert (held.read("t/trajectory"), held.read("t/deep/er/a b")) == ("frames\n", "1\n")
    assert set_aside(held) == {"t/trajectory": "mine"}
    assert "in is not among the leftovers of t" in held.cli("fetch", "work", "t", "in", status=2).stderr
    assert "removed 3 leftover files (12 B)" in held.cli("clean", "work").stderr
    assert (lots(held), held.record.status()["leftovers"]) == ([], [])


@with_copies
def test_an_input_that_a_task_rewrote_is_a_leftover_even_at_the_same_size(held):
    held.run([held.task("t", command="cat in >out; printf u >in")])
    assert held.read("t/in") == "t"
    assert held.record.fetch_files("t", ["in"])[0].read_text() == "u"


@with_copies
def test_files_in_a_folder_that_tasks_share_are_leftovers_too(held):
    held.write("all/in", "x")
    tasks = [Task(f"cp in out{n}; echo {n} >extra{n}", "all", ["in"], [f"out{n}"]) for n in range(4)]
    held.run(tasks, {"group_size": 2, "pool": True})
    assert held.record.status()["leftovers"][0]["files"] == 4
    assert [path.read_text() for path in held.record.fetch_files(3, "extra3")] == ["3\n"]


@with_copies
def test_cleaning_always_removes_them_and_says_so(held, caplog):
    held.run([held.task("t", "echo hello", UNDECLARED)], clean="always")
    assert (held.remote_runs(), lots(held), logs(held, "t")) == ([], [], "hello\n")
    assert "removed 2 leftover files (9 B)" in caplog.messages


@pytest.mark.parametrize("holding", ["store"])
def test_a_job_without_a_shared_disk_names_what_it_has_no_room_for(held, caplog):
    held.run([held.task("t", command=f"{UNDECLARED}; truncate -s 100000001 WAVECAR")])
    assert re.search(r"1 undeclared file \(100.0 MB\) went with the jobs' disks.*: t/WAVECAR\n", caplog.text)
    assert held.record.status()["leftovers"][0]["files"] == 2


def leave(lab, name, kibibytes, **machine):
    lab.run([lab.task(name, f"head -c {kibibytes}K /dev/zero >extra")], None, machine, {"name": name})
    return [int(lot.name.rpartition("-")[2][:-1]) >> 10 for lot in lots(lab)]


@with_copies
def test_beyond_their_size_the_oldest_go_but_never_the_latest(held):
    leave(held, "a", 500)
    time.sleep(1)
    assert leave(held, "b", 400, leftovers_size="1M") == [500, 400]
    time.sleep(1)
    assert leave(held, "c", 300, leftovers_size="1M") == [400, 300]
    assert leave(held, "d", 2000, leftovers_size="1M") == [2000]


@with_copies
def test_they_go_after_their_time(held, monkeypatch):
    leave(held, "a", 1)
    monkeypatch.setattr(cleaning, "KEPT_FOR", -10)
    assert leave(held, "b", 2) == [2]


def test_a_folder_of_the_users_own_among_them_is_left_alone(lab):
    (own := lab.remote / "leftovers/from 2019").mkdir(parents=True)
    os.utime(own, (1e9, 1e9))
    lab.run([lab.task("t", command=UNDECLARED)], machine={"leftovers_size": 0})
    lab.record.clean()
    assert lots(lab) == [own]


@on_a_remote_disk
def test_if_they_cannot_be_moved_the_runs_folder_stays(held, caplog):
    tasks, obstacle = [held.task("t", command=UNDECLARED)], held.remote / "leftovers"
    obstacle.symlink_to("/dev/null/nowhere")
    held.run(tasks)
    assert re.search(r"could not remove d\w+, so it stays in ", caplog.text)
    assert held.record.fetch_files("t", "trajectory")[0].read_text() == "frames\n"
    obstacle.unlink()
    held.run(tasks)
    assert (held.remote_runs(), held.ran()) == ([], {"t": 1})
    assert [path.name for path in held.remote.glob("leftovers/*/*/t/deep/*/*")] == ["a b"]


@on_a_remote_disk
def test_a_link_is_not_followed_out_of_the_runs_folder(held):
    (held.shared / "data").mkdir(0o777)
    (held.shared / "data/set").write_text("precious")
    held.run([held.task("t", f"ln -s {held.shared}/data data", UNDECLARED, ["out", "data"])])
    assert ((held.shared / "data/set").read_text(), held.read("t/data/set")) == ("precious", "precious")


@with_copies
def test_a_task_that_declares_no_outputs_gets_all_that_it_made(held):
    held.run([held.task("t", "echo hello", f"{UNDECLARED}; : >.done", outputs=[])])
    found = {str(path.relative_to(held.work / "t")) for path in (held.work / "t").rglob("*") if path.is_file()}
    assert found == {"in", "out", "trajectory", "deep/er/a b", ".done"}
    assert (held.read("t/out"), logs(held, "t"), lots(held)) == ("t", "hello\n", [])


@with_copies
def test_so_do_tasks_in_one_folder_and_each_file_comes_whole(held):
    slow = f"echo begun >slow; {held.note('slow')}; {held.gate()}; echo ended >>slow"
    quick = f"until grep -q slow {held.ledger}; do sleep 0.1; done; echo 1 >quick"
    driver = held.drive(held.file([Task(slow, "."), Task(quick, ".")]))
    held.wait_for("slow")
    time.sleep(2)
    assert not (held.work / "slow").exists()
    held.open()
    assert driver.wait() == 0
    assert (held.read("slow"), held.read("quick"), set_aside(held)) == ("begun\nended\n", "1\n", {})


@with_copies
def test_an_input_that_such_a_task_changed_comes_home_and_the_original_is_set_aside(held):
    held.run([held.task("t", command="echo changed >in", outputs=[])])
    assert (held.read("t/in"), set_aside(held)) == ("changed\n", {"t/in": "t"})


@on_a_remote_disk
def test_what_no_clean_has_kept_is_removed_only_on_request(held):
    tasks = [held.task("t", command=UNDECLARED)]
    held.run(tasks, clean=False)
    held.run(tasks)
    held.write("t/in", "edited")
    held.run(tasks, clean="always")
    assert sorted(path.read_text() for path in held.remote.glob("d*/work.*/t/out")) == ["edited", "t"]
    held.record.clean()
    assert list(held.remote.iterdir()) == []


@with_copies
def test_a_file_can_be_fetched_from_a_run_that_is_not_cleaned_once_its_task_has_ended(held):
    tasks = [held.task("t", held.gate(), UNDECLARED), held.task("bad", "exit 1")]
    held.run(tasks, None, NO_RETRY, exit_on_submit=True)
    with pytest.raises(ConfigError, match="has not ended"):
        held.record.fetch_files("t", "trajectory")
    held.open()
    with pytest.raises(TasksFailedError):
        held.run(tasks, None, NO_RETRY)
    assert held.record.fetch_files("t", "trajectory")[0].read_text() == "frames\n"


@with_copies
def test_an_input_that_its_user_has_since_mended_is_no_leftover(held):
    tasks = [held.task("t", "grep -q mended in")]
    with pytest.raises(TasksFailedError):
        held.run(tasks, None, NO_RETRY)
    held.write("t/in", "mended")
    held.run(tasks)
    assert (held.remote_runs(), lots(held)) == ([], [])


@on_a_remote_disk
def test_empty_files_alone_are_named_and_not_kept(held, caplog):
    held.run([held.task("t", "touch WAVECAR")])
    assert (held.remote_runs(), lots(held)) == ([], [])
    assert "removed 1 empty file that nobody declared: t/WAVECAR" in caplog.text


@on_a_remote_disk
def test_a_result_that_has_left_the_work_dir_before_the_cleaning_is_a_leftover(held):
    held.run([held.task("t")], on_task_done=lambda task: (held.work / "t/out").unlink())
    assert [path.read_text() for path in held.record.fetch_files("t", "out")] == ["t"]


@with_copies
def test_a_leftover_above_the_tasks_folder_can_be_fetched(held):
    held.run([held.task("t", "echo up >../above")])
    assert held.record.fetch_files("t", "../above") == [held.work / "above"]
    assert held.read("above") == "up\n"
