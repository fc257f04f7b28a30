"""Every result is what the commands would give by hand, in order."""

import shutil

import pytest

from dispatcher import ChangeError, ConfigError, DispatcherError, Task, TasksFailedError
from tests.pipelines.study import HOLDINGS, NO_RETRIES, WITH_COPIES, chain, gathering, ran_since, states, study
from tests.support.waiting import until


@HOLDINGS
def test_an_edit_repeats_its_chain_and_the_gathering_task_and_nothing_else(held):
    held.run(study(held))
    assert held.read("fit/all") == "b:w\nb:x\nb:y\nb:z\n" and len(ran_since(held)) == 9
    held.run(study(held))
    assert ran_since(held) == []
    held.write("x/a/in", "X\n")
    plan = {task.name: task for task in held.submission(study(held)).plan().tasks}
    assert [name for name, task in plan.items() if task.action == "run"] == ["fit", "x/b", "x/a"]
    assert plan["fit"].reason == "it comes after x/b, which comes after x/a: in changed"
    held.run(study(held))
    assert ran_since(held) == ["all", "xa", "xb"]
    assert held.read("fit/all") == "b:w\nb:X\nb:y\nb:z\n"
    assert held.remote_runs() == []


@HOLDINGS
def test_consumers_follow_a_producer_that_is_not_reproducible(held):
    tasks = chain(held, "x", first="echo $RANDOM$RANDOM >mid")
    held.run(tasks)
    before = held.read("x/b/out")
    (held.work / "x/a/mid").unlink()
    held.run(tasks)
    assert held.read("x/b/out") != before and held.read("x/b/out").split()[0] == f"b:{held.read('x/a/mid').split()[0]}"


@HOLDINGS
def test_an_edited_intermediate_is_an_input_until_its_producer_runs_again(held):
    held.run(study(held, "xy"))
    ran_since(held)
    held.write("x/a/mid", "mended\n")
    for repeated in (["all", "xb"], []):
        held.run(study(held, "xy"))
        assert ran_since(held) == repeated and held.read("fit/all") == "b:mended\nb:y\n"
    held.write("x/a/in", "X\n")
    for repeated in (["all", "xa", "xb"], []):
        held.run(study(held, "xy"))
        assert ran_since(held) == repeated and held.read("fit/all") == "b:X\nb:y\n"


@HOLDINGS
def test_a_failure_blocks_only_its_descendants(held):
    tasks = [*chain(held, "x", first=f"[ -e {held.shared}/mended ]"), *chain(held, "y"), gathering(held)]
    with pytest.raises(TasksFailedError, match="2 tasks could not start without those results: x/b, fit"):
        held.run(tasks, machine=NO_RETRIES)
    assert states(held) == {"x/a": "failed", "x/b": "blocked", "y/a": "done", "y/b": "done", "fit": "blocked"}
    assert "2 blocked by x/a: x/b, fit" in held.cli("status", "work").stdout
    assert held.record.tasks()[-1].blocked_by == "x/a" and held.record.tasks()[-1].waits_for == ["x/b"]
    assert ran_since(held) == ["xa", "ya", "yb"] and held.live_jobs() == []
    held.open("mended")
    held.run(tasks)
    assert ran_since(held) == ["all", "xa", "xb"] and held.read("fit/all") == "b:x\nb:y\n"


@HOLDINGS
def test_allow_missing_runs_on_what_there_is_and_again_when_the_failure_is_mended(held):
    broken = chain(held, "x", second=f"echo half >out; [ -e {held.shared}/mended ]")
    tasks = [*broken, *chain(held, "y"), gathering(held, allow_missing=True)]
    for ran in (["all", "xa", "xb", "ya", "yb"], ["xb"]):
        with pytest.raises(TasksFailedError, match="1 of 5 tasks failed"):
            held.run(tasks, machine=NO_RETRIES)
        assert ran_since(held) == ran and held.read("fit/all") == "b:y\n"
    held.open("mended")
    held.run(tasks)
    assert ran_since(held) == ["all", "xb"] and held.read("fit/all") == "b:x\nb:y\n"


def test_allow_missing_needs_one_success(lab):
    with pytest.raises(TasksFailedError):
        lab.run([*chain(lab, "x", first="false"), gathering(lab, allow_missing=True)], machine=NO_RETRIES)
    assert states(lab)["fit"] == "blocked"


@HOLDINGS
@pytest.mark.parametrize("spoils", ["", "echo spoilt >in;"])
def test_a_retry_feeds_the_tasks_that_were_waiting(held, spoils):
    if spoils and held.machine.get("remote_profile", {}).get("symlink"):
        pytest.skip("through a link, it would rewrite the original")
    once = f"[ -e {held.shared}/failed ] || {{ touch {held.shared}/failed; echo half >mid; {spoils} exit 1; }}"
    held.run([*chain(held, "x", first=once), *chain(held, "y"), gathering(held)])
    assert held.read("fit/all") == "b:x\nb:y\n" and ran_since(held) == ["all", "xa", "xa", "xb", "ya", "yb"]


@HOLDINGS
def test_a_consumer_that_changes_a_result_fails_its_producer(held):
    with pytest.raises(TasksFailedError, match="x/a/mid changed while x/b was reading it"):
        held.run(chain(held, "x", second="echo more >>../a/mid"))
    held.run(chain(held, "x"))
    assert held.read("x/b/out") == "b:x\n" and held.read("x/a/mid") == "x\n"


@HOLDINGS
def test_an_input_may_lie_anywhere_in_the_work_dir(held):
    held.write("potentials/cu.eam", "old")
    tasks = [
        Task(f"{held.note(name)}; cat ../../potentials/* >out", f"runs/{name}", ["../../potentials"], ["out"])
        for name in "ab"
    ]
    for text, ran in (("old", ["a", "b"]), ("old", []), ("new", ["a", "b"])):
        held.write("potentials/cu.eam", text)
        held.run(tasks)
        assert ran_since(held) == ran and held.read("runs/b/out") == text


@HOLDINGS
def test_stages_may_share_a_folder(held):
    held.write("s/in", "1\n")
    tasks = [
        Task(f"{held.note(3)}; cat *.dat >total", "s", ["*.dat"], ["total"]),
        Task(f"{held.note(2)}; cat a.dat a.dat >b.dat", "s", ["a.dat"], ["b.dat"]),
        Task(f"{held.note(1)}; cat in >a.dat", "s", ["in"], ["a.dat"]),
    ]
    for text, ran in (("1\n", ["1", "2", "3"]), ("1\n", []), ("2\n", ["1", "2", "3"])):
        held.write("s/in", text)
        held.run(tasks)
        assert ran_since(held) == ran and held.read("s/total") == text * 3


@HOLDINGS
def test_folders_and_patterns_of_results_are_read_whole(held):
    tasks = [
        Task(
            "mkdir frames; for n in $(cat in); do echo $n >frames/$n; echo $n >$n.xyz; done",
            "md",
            ["in"],
            ["frames", "*.xyz"],
        ),
        Task(f"{held.note('sum')}; cat md/frames/* md/*.xyz | xargs >sum", ".", ["md/frames", "md/*.xyz"], ["sum"]),
    ]
    for numbers, runs in (("1 2 3", 1), ("1 2 3", 0), ("2 4", 1)):
        held.write("md/in", numbers)
        held.run(tasks)
        assert held.read("sum") == f"{numbers} {numbers}\n" and len(ran_since(held)) == runs


@pytest.mark.parametrize("holding", ["in-place", "copied"])
def test_stages_may_be_listed_apart_or_together(held):
    first, second = chain(held, "x")
    for tasks, ran in (
        ([first], ["xa"]),
        ([second], ["xb"]),
        ([first, second], []),
        ([second], []),
        ([first, second], []),
    ):
        held.run(tasks, submission={"name": "study"})
        assert ran_since(held) == ran
    held.write("x/a/in", "X\n")
    for tasks, ran in (([first], ["xa"]), ([second], ["xb"])):
        held.run(tasks, submission={"name": "study"})
        assert ran_since(held) == ran
    assert held.read("x/b/out") == "b:X\n"


@pytest.mark.parametrize("holding", ["in-place", "copied"])
def test_the_gathering_task_follows_the_list_of_its_producers(held):
    held.run(study(held, "x"))
    held.run(study(held, "xy"))
    assert held.read("fit/all") == "b:x\nb:y\n" and held.ran()["all"] == 2
    shutil.rmtree(held.work / "x")
    held.run(study(held, "y"))
    assert held.read("fit/all") == "b:y\n" and held.ran()["ya"] == 1


def test_after_gives_order_without_a_file(lab):
    first = Task(f"sleep 0.3; {lab.note('first')}", "load", task_name="load-1")
    tasks = [Task(lab.note("third"), "c", after="b*"), Task(lab.note("second"), "b", after=[first]), first]
    lab.run(tasks)
    assert lab.ledger.read_text().split() == ["first", "second", "third"]
    assert tasks[1].serialize()["after"] == ["load-1"]


@HOLDINGS
def test_an_edit_upstream_stops_the_consumer_that_is_running(held):
    file = held.file(chain(held, "x", second=held.gate()))
    driver = held.drive(file)
    held.wait_for("xb")
    driver.kill()
    held.write("x/a/in", "X\n")
    driver = held.drive(file)
    held.wait_for("xb", "xb")
    held.open()
    assert driver.wait() == 0, driver.stdout.read()
    assert held.read("x/b/out") == "b:X\n"


@WITH_COPIES
def test_an_intermediate_that_is_edited_during_the_run_asks(held):
    tasks = chain(held, "x", second=held.gate())

    def edit(result):
        if result.name == "x/a":
            held.write("x/a/mid", "edited\n")
            held.open()

    with pytest.raises(ChangeError, match="x/a/mid changed during the run"):
        held.run(tasks, on_task_done=edit)
    held.run(tasks)
    assert held.read("x/b/out") == "b:edited\n"


def test_a_result_that_is_lost_on_its_way_takes_its_consumers_with_it(slurm):
    tasks = chain(slurm, "x", first="echo $RANDOM$RANDOM >mid")
    slurm.run(tasks, exit_on_submit=True)
    until(lambda: slurm.finished() == 2)
    next(slurm.remote.glob("*/work.*/x/a/mid")).unlink()
    slurm.run(tasks, machine={"filesystem_grace": 0})
    assert slurm.read("x/b/out").split()[0] == f"b:{slurm.read('x/a/mid').split()[0]}"
    assert ran_since(slurm) == ["xa", "xa", "xb", "xb"]


@pytest.mark.parametrize("holding", ["in-place", "copied"])
def test_a_file_that_all_stages_add_to_has_each_part_once(held):
    def tasks():
        adding = {name: (f"echo {name}a >>../../sums", f"echo {name}b >>../../sums") for name in "xy"}
        return [task for name, steps in adding.items() for task in chain(held, name, *steps)]

    for text in ("x\n", "X\n"):
        held.write("x/a/in", text)
        held.run(tasks(), {"max_jobs": 1}, submission={"backward_common_files": ["sums"]})
        assert sorted(held.read("sums").split()) == ["xa", "xb", "ya", "yb"] and held.read("x/b/out") == f"b:{text}"


@HOLDINGS
def test_an_intermediate_that_is_put_back_is_read_again(held):
    tasks = chain(held, "x")
    held.run(tasks)
    (held.work / "x/a/mid").rename(held.root / "saved")
    held.write("x/a/mid", "edited\n")
    held.run(tasks)
    (held.root / "saved").replace(held.work / "x/a/mid")
    ran_since(held)
    for ran in (["xb"], []):
        held.run(tasks)
        assert (ran_since(held), held.read("x/b/out")) == (ran, "b:x\n")


def test_what_a_failed_task_has_left_feeds_nothing_once_it_is_off_the_list(lazy):
    good, bad = Task("echo whole >e", "a", [], ["e"]), Task("echo half >e; false", "b", [], ["e"])
    fit = Task("cat ../*/e >out", "fit", ["../*/e"], ["out"])
    with pytest.raises(TasksFailedError):
        lazy.run([good, bad, fit], machine=NO_RETRIES)
    with pytest.raises(ConfigError, match="b/e is from b, which has not succeeded"):
        lazy.run([good, fit])
    (lazy.work / "b/e").unlink()
    lazy.run([good, fit])
    assert lazy.read("fit/out") == "whole\n"


@HOLDINGS
def test_a_link_that_a_task_has_made_is_gone_when_it_runs_again(held):
    tasks = chain(held, "x", second="ln -s ../a/mid link; ln -s nowhere dangling")
    held.run(tasks)
    held.write("x/a/in", "y\n")
    held.run(tasks, machine=NO_RETRIES)
    assert held.read("x/b/out") == "b:y\n"


@HOLDINGS
def test_after_lets_patterns_meet_in_one_folder(held):
    first = Task("cat in >x.dat", "s", ["in"], ["*.dat"], task_name="first")
    tasks = [Task("cat *.dat >out", "s", ["*.dat"], ["out"], after="first"), first]
    for text in "12":
        held.write("s/in", text)
        held.run(tasks)
        assert held.read("s/out") == text


def test_with_copies_a_result_that_the_command_names_must_be_listed_and_not_only_waited_for(lab):
    first = Task("echo 1 >a", "w", [], ["a"], task_name="first")
    with pytest.raises(DispatcherError, match="names w/a, which a task before it makes"):
        lab.run([first, Task("cat a >out || echo none >out", "w", [], ["out"], after=["first"])])


def test_a_pattern_that_takes_in_the_result_of_a_renamed_task_is_warned_of(lab, caplog):
    lab.run([*chain(lab, "x"), *chain(lab, "typo"), gathering(lab)])
    tasks = [*chain(lab, "x"), *chain(lab, "y"), gathering(lab)]
    lab.run(tasks)
    assert "no longer listed: typo/b/out" in caplog.text
    caplog.clear()
    shutil.rmtree(lab.work / "typo")
    lab.run(tasks)
    assert (lab.read("fit/all"), "no longer listed" in caplog.text) == ("b:x\nb:y\n", False)


@HOLDINGS
@pytest.mark.parametrize("pattern", ["*.dat", "*"])
def test_a_pattern_takes_in_nothing_of_the_tasks_that_wait_for_its_own(held, pattern):
    tasks = [
        Task(f"{held.note('first')}; cat *.dat >sum", "s", [pattern], ["sum"], task_name="first"),
        Task("touch done", "m", [], ["done"], after=["first"]),
        Task("sed s/^/later:/ sum >b2.dat", "s", ["sum"], ["b*.dat"], after=["m"]),
    ]
    for seed, ran in [("one\n", ["first"]), ("one\n", []), ("two\n", ["first"]), ("two\n", [])]:
        held.write("s/a.dat", seed)
        held.run(tasks)
        assert (ran_since(held), held.read("s/sum"), held.read("s/b2.dat")) == (ran, seed, f"later:{seed}")
