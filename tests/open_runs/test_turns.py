"""Each future has what its task would give if the script's commands were given by hand, in their order."""

import pytest

from dispatcher import ChangeError, ConfigError, Task
from tests.open_runs.test_futures import opened
from tests.pipelines.study import HOLDINGS, WITH_COPIES, ran_since


def learning_loop(lab, waits=True):
    """Each label is the last model, and each model the sum of all labels so far."""
    with opened(lab) as run:
        for turn in range(3):
            source = f"../train{turn - 1}/model" if turn else "../seed"
            run.submit(Task(f"{lab.note(f'l{turn}')}; cat {source} >data", f"label{turn}", [source], ["data"]))
            command = f"{lab.note(f't{turn}')}; cat ../label*/data | awk '{{s += $1}} END {{print s}}' >model"
            future = run.submit(Task(command, f"train{turn}", ["../label*/data"], ["model"]))
            if waits:
                future.result()
    return [int(lab.read(f"train{turn}/model")) for turn in range(3)]


@HOLDINGS
@pytest.mark.parametrize("waits", [True, False])
def test_a_pattern_does_not_take_in_later_results_when_the_script_starts_again(held, waits):
    held.write("seed", "1\n")
    assert [learning_loop(held, waits) for _ in range(2)] == [[1, 2, 4]] * 2
    assert set(held.ran().values()) == {1}


@WITH_COPIES
def test_an_early_round_that_runs_again_gets_no_later_results(held):
    held.write("seed", "1\n")
    learning_loop(held)
    held.write("seed", "10\n")
    assert learning_loop(held) == [10, 20, 40]


@pytest.mark.parametrize("holding", ["in-place"])
def test_in_place_it_is_refused_until_they_are_moved_away(held):
    held.write("seed", "1\n")
    learning_loop(held)
    held.write("seed", "10\n")
    with pytest.raises(ConfigError, match="Move that away first: label1/data, label2/data"):
        learning_loop(held)
    for turn in (1, 2):
        (held.work / f"label{turn}/data").unlink()
    assert learning_loop(held) == [10, 20, 40]


@pytest.mark.parametrize("holding", ["in-place", "copied"])
def test_nor_does_a_pattern_in_a_shared_folder(held):
    for _ in range(2):
        with opened(held) as run:
            for turn in "12":
                run.submit(Task(f"{held.note(f'l{turn}')}; echo {turn} >{turn}.dat", "s", [], [f"{turn}.dat"]))
                run.submit(
                    Task(f"{held.note(f't{turn}')}; cat *.dat >{turn}.all", "s", ["*.dat"], [f"{turn}.all"])
                ).result()
    assert (held.read("s/1.all"), held.read("s/2.all"), set(held.ran().values())) == ("1\n", "1\n2\n", {1})


@pytest.mark.parametrize("source", ["../a/out", "../*/out"])
def test_a_producer_is_refused_while_an_earlier_task_may_read_its_output(lab, source):
    lab.write("a/out", "old")
    producer = Task("printf new >out", "a", [], ["out"])
    with opened(lab) as run:
        reader = run.submit(Task(f"{lab.gate()}; cat {source} >seen", "b", [source], ["seen"]))
        with pytest.raises(ConfigError, match="Submit producers first"):
            run.submit(producer)
        lab.open()
        reader.result()
    assert lab.read("b/seen") == "old"


def test_a_gathering_task_is_refused_a_second_time_if_there_is_more_to_gather(lab):
    gather = Task("cat ../p*/out >all", "g", ["../p*/out"], ["all"])
    with opened(lab) as run:
        run.submit(Task("echo 1 >out", "p1", [], ["out"]))
        run.submit(gather).result()
        run.submit(Task("echo 2 >out", "p2", [], ["out"]))
        with pytest.raises(ChangeError, match=r"the result of .*p2.* has changed"):
            run.submit(gather)


def test_with_another_environment_it_is_another_task(lab):
    with opened(lab) as run:
        run.submit(Task("echo $X >out", "a", [], ["out"], resources={"envs": {"X": "1"}})).result()
        with pytest.raises(ConfigError, match="both have the output a/out"):
            run.submit(Task("echo $X >out", "a", [], ["out"], resources={"envs": {"X": "2"}}))


@pytest.mark.parametrize("holding", ["in-place", "copied"])
def test_a_task_whose_result_was_removed_runs_again_when_it_is_submitted_again(held):
    with opened(held) as run:
        for _ in range(2):
            run.submit(held.task("a")).result()
            assert (held.read("a/out"), ran_since(held)) == ("a", ["a"])
            (held.work / "a/out").rename(held.root / "taken")


@pytest.mark.parametrize("holding", ["in-place", "linked"])
def test_a_future_does_not_vouch_for_a_task_whose_input_was_changed_after_submit(held):
    held.write("cfg", "1")
    with pytest.raises(ChangeError, match="cfg"), opened(held) as run:
        future = run.submit(Task(f"{held.note('a')}; {held.gate()}; cat ../cfg >out", "a", ["../cfg"], ["out"]))
        held.wait_for("a")
        held.write("cfg", "22")
        held.open()
        assert "cfg changed after" in str(future.exception())


def test_a_callback_may_submit_and_wait(lab):
    seen = []
    with opened(lab) as run:
        first = run.submit(lab.task("a", lab.gate()))
        first.add_done_callback(lambda _: seen.append(run.submit(lab.task("b")).result().state))
        lab.open()
    assert seen == ["done"]


@HOLDINGS
@pytest.mark.parametrize("change", ["added", "removed"])
def test_a_task_gets_a_folder_of_inputs_as_it_is_when_the_task_is_submitted(held, change):
    def script():
        with opened(held) as run:
            held.write("data/1", "1")
            held.write("data/2", "2") if change == "removed" else None
            run.submit(Task("cat ../data/* >out", "a", ["../data"], ["out"])).result()
            (held.work / "data/2").unlink() if change == "removed" else held.write("data/2", "2")
            run.submit(Task("cat ../data/* >out", "b", ["../data"], ["out"])).result()

    script()
    assert [held.read("a/out"), held.read("b/out")] == (["12", "1"] if change == "removed" else ["1", "12"])
