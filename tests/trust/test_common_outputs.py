"""A task whose part of the common outputs never came home, or is gone, is not finished."""

import shutil
import time

import pytest

from dispatcher import TasksFailedError
from dispatcher.engine.files.download import Downloader
from tests.trust.habits import NO_RETRY, everywhere, files_in, leave_home, let_jobs_end, set_aside

PART = "mkdir -p ../res; cat in >../res/$(basename $PWD); cat in >out"
COMMON = {"backward_common_files": ["res"]}
in_copies = pytest.mark.parametrize("holding", ["copied", "store"])


def parts(lab):
    return files_in(lab.work / "res")


def one_home_and_one_running(lab, command=PART, submission=COMMON):
    tasks = [lab.task("a", command=command), lab.task("b", lab.gate(), command)]
    leave_home(lab, tasks, "a", submission=submission)
    lab.wait_for("b")
    return tasks


@pytest.mark.parametrize("purged", ["*", "*/work.*/res/a"])
def test_a_part_that_a_purge_took_is_made_again_before_success_is_claimed(lab, caplog, purged):
    tasks = one_home_and_one_running(lab)
    let_jobs_end(lab)
    path = next(lab.remote.glob(purged))
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    lab.run(tasks, machine={"filesystem_grace": 0}, submission={**COMMON, "success_file": "DONE"})
    assert (parts(lab), lab.ran()["a"], (lab.work / "DONE").exists()) == ({"a": "a", "b": "b"}, 2, True)
    assert " again: " in caplog.text


@everywhere
def test_only_the_task_whose_part_was_deleted_runs_again(held):
    tasks = [held.task(name, command=PART) for name in "abc"]
    held.run(tasks, {"max_jobs": 1}, submission=COMMON)
    (held.work / "res/b").unlink()
    held.run(tasks, submission=COMMON)
    assert (parts(held), held.ran()) == ({"a": "a", "b": "b", "c": "c"}, {"a": 1, "b": 2, "c": 1})


@everywhere
def test_deleted_parts_are_made_again_also_when_one_task_is_edited(held):
    tasks = [held.task(name, command=PART) for name in "abc"]
    held.run(tasks, submission=COMMON)
    shutil.rmtree(held.work / "res")
    held.write("b/in", "new")
    held.run(tasks, submission=COMMON)
    assert parts(held) == {"a": "a", "b": "new", "c": "c"}


@in_copies
def test_a_folder_that_goes_out_and_comes_back_loses_no_part_to_an_edit(held):
    for name in "ab":
        held.write(f"res/{name}", "seed")
    both = {**COMMON, "forward_common_files": ["res"]}
    tasks = one_home_and_one_running(held, submission=both)
    held.write("b/in", "new")
    held.open()
    held.run(tasks, submission=both)
    assert parts(held) == {"a": "a", "b": "new"}


@in_copies
def test_what_only_a_replaced_version_wrote_does_not_come_home(held):
    tasks = one_home_and_one_running(held, "mkdir -p ../res; cat in | tee out >../res/$(cat in)")
    held.write("a/in", "new")
    held.open()
    held.run(tasks, submission=COMMON)
    assert parts(held) == {"new": "new", "b": "b"}


def test_what_only_a_replaced_version_brought_home_is_moved(lab):
    tasks = [lab.task(name, command="mkdir -p ../res; cat in | tee out >../res/$(cat in)") for name in "ab"]
    lab.run(tasks, {"max_jobs": 1}, submission=COMMON)
    lab.write("a/in", "new")
    lab.run(tasks, submission=COMMON)
    assert (parts(lab), lab.ran()["b"]) == ({"new": "new", "b": "b"}, 1)
    assert set_aside(lab) == {"res/a": "a", "a/out": "a"}


def test_a_file_that_every_task_adds_to_holds_every_part_after_an_edit(lab, caplog):
    tasks = [lab.task(name, command="echo $(cat in) >>../res; touch out") for name in "ab"]
    lab.run(tasks, {"max_jobs": 1}, submission=COMMON)
    lab.write("a/in", "new")
    lab.run(tasks, submission=COMMON)
    assert sorted(lab.read("res").split()) == ["b", "new"]
    assert "1 finished task runs again: res must hold every task's part" in caplog.text


def test_clean_does_not_take_a_part_that_has_not_come_home(lab):
    tasks = [lab.task("good", lab.gate(), PART), lab.task("bad", f"[ -e {lab.shared}/go ] || exit 1", PART)]
    with pytest.raises(TasksFailedError):
        lab.run(tasks, machine=NO_RETRY, submission=COMMON, continue_on_failure=False)
    let_jobs_end(lab)
    for command in ("fetch", "clean"):
        lab.start(command, lab.work).wait()
    lab.run(tasks, submission=COMMON)
    assert (parts(lab), lab.ran()["good"]) == ({"good": "good", "bad": "bad"}, 1)


APPEND = "echo $(cat in) >>../res; touch out"


@pytest.mark.parametrize("earlier", [["abc", "a"], ["ab", "c"]])
def test_a_file_that_a_few_tasks_have_replaced_holds_every_part_again_when_all_are_listed(lab, earlier):
    for names in earlier:
        lab.run([lab.task(name, command=APPEND) for name in names], {"max_jobs": 1}, submission=COMMON, rerun=True)
    for _ in range(2):
        lab.run([lab.task(name, command=APPEND) for name in "abc"], {"max_jobs": 1}, submission=COMMON)
        assert sorted(lab.read("res").split()) == ["a", "b", "c"]
    assert lab.ran().total() <= 7


def test_a_purged_file_that_a_later_task_makes_anew_gets_the_earlier_parts_again(lab):
    tasks = [lab.task("a", command=APPEND), lab.task("b", f"[ -e {lab.shared}/go ] || exit 1", APPEND)]
    with pytest.raises(TasksFailedError):
        lab.run(tasks, {"max_jobs": 1}, NO_RETRY, COMMON)
    next(lab.remote.glob("*/work.*/res")).unlink()
    lab.open()
    lab.run(tasks, {"max_jobs": 1}, submission=COMMON)
    assert sorted(lab.read("res").split()) == ["a", "b"]


def test_in_place_a_file_that_holds_an_old_part_is_made_anew(lazy):
    tasks = [lazy.task(name, command=APPEND) for name in "ab"]
    lazy.run(tasks, {"max_jobs": 1}, submission=COMMON)
    lazy.write("a/in", "new")
    lazy.run(tasks, submission=COMMON)
    assert (sorted(lazy.read("res").split()), lazy.ran()) == (["b", "new"], {"a": 2, "b": 2})


def test_in_place_a_result_that_was_on_its_way_does_not_pass_for_that_of_the_repeat(lazy, monkeypatch):
    def slowly(downloader, tasks, results=Downloader.results):
        haul = results(downloader, tasks)
        time.sleep(1)
        return haul

    monkeypatch.setattr(Downloader, "results", slowly)
    first = lazy.shared / "first"
    tasks = [
        lazy.task("a", f"if [ -e {first} ]; then sleep 1.5; exit 1; fi", APPEND),
        lazy.task("b", command=f"{APPEND}; [ -e {first} ] || {{ touch {first}; exit 1; }}"),
    ]
    with pytest.raises(TasksFailedError, match="1 of 2 tasks failed"):
        lazy.run(tasks, {"group_size": 2, "max_jobs": 1}, {"retry_count": 1}, submission=COMMON)


def test_a_file_that_only_a_kept_task_writes_is_not_missed_when_another_runs_again(lab):
    tasks = [lab.task("a", command=APPEND), lab.task("b")]
    for text in "12":
        lab.write("b/in", text)
        lab.run(tasks, {"max_jobs": 1}, submission=COMMON)
    assert (lab.read("res").split(), lab.ran()) == (["a"], {"a": 1, "b": 2})


def test_in_place_a_task_keeps_its_part_although_a_later_version_of_another_ran_beside_it(lazy):
    def run(text, **options):
        lazy.write("a/in", text)
        lazy.run(tasks, {"max_jobs": 2}, submission=COMMON, **options)

    tasks = [lazy.task("a", command=PART), lazy.task("b", lazy.gate(), PART)]
    leave_home(lazy, tasks, "a", submission=COMMON)
    lazy.wait_for("b")
    run("second", exit_on_submit=True)
    lazy.open()
    run("second")
    (lazy.work / "res/b").unlink()
    run("second")
    assert parts(lazy) == {"a": "second", "b": "b"}
