"""A script writes its inputs: the same name in each round, and all of them again when it starts again."""

import contextlib

import pytest

from dispatcher import ChangeError, Task
from tests.open_runs.test_futures import opened
from tests.pipelines.study import HOLDINGS, WITH_COPIES
from tests.support.killing import KilledError
from tests.support.waiting import until

ORIGINALS = pytest.mark.parametrize("holding", ["in-place", "linked"])


def reader(lab, name, path="../model", then=":", first=":"):
    return Task(f"{first}; cat {path} >out; {lab.note(name)}; {then}", name, [path], ["out"])


def loop(lab, models, **options):
    with opened(lab, **options) as run:
        for number, model in enumerate(models):
            lab.write("model", model)
            run.submit(reader(lab, f"r{number}")).result()
    return "".join(lab.read(f"r{number}/out") for number in range(len(models)))


@contextlib.contextmanager
def killed(lab):
    with contextlib.suppress(KilledError), opened(lab, {"linger": "1s"}) as run:
        yield run
        raise KilledError


@HOLDINGS
def test_a_file_may_be_rewritten_once_the_results_of_its_readers_are_home(held, caplog):
    assert (loop(held, "AB"), loop(held, "AB"), held.ran()) == ("AB", "AB", {"r0": 1, "r1": 1})
    assert "model changed after some tasks ran" in caplog.text
    held.cli("resume", held.work)
    assert (held.read("r0/out"), held.ran()) == ("A", {"r0": 1, "r1": 1})
    assert loop(held, "XY", on_change="keep") == "XY"


def test_keep_answers_the_question_that_was_asked_and_lets_no_later_change_pass(lab):
    lab.write("model", "A")
    helper = lab.write("t/helper.sh", ":")
    other = Task(f"sh {helper}; {lab.note('t')}; {lab.gate()}; touch out", "t", [], ["out"])
    with pytest.raises(ChangeError, match="helper"), opened(lab) as run:
        run.submit(reader(lab, "r0")).result()
        run.submit(other)
        lab.wait_for("t")
        lab.write("t/helper.sh", ": edited")
        lab.open()
    assert loop(lab, "B", on_change="keep") == "B"


@pytest.mark.parametrize("holding", ["in-place", "copied"])
def test_so_may_a_common_file(held):
    for _ in range(2):
        held.write("model", "A")
        with held.submission([], forward_common_files=["model"]).open(check_interval=0.5) as run:
            for name in "AB":
                held.write("model", name)
                run.submit(Task(f"{held.note(name)}; cat ../model >out", name, [], ["out"])).result()
    assert (held.read("A/out"), held.read("B/out"), held.ran()) == ("A", "B", {"A": 1, "B": 1})


@WITH_COPIES
def test_a_change_before_the_result_is_home_is_raised_by_the_block_if_nobody_looks(held):
    held.write("model", "A")
    with pytest.raises(ChangeError, match=r"model changed after .* new name"), opened(held) as run:
        run.submit(reader(held, "t", then=held.gate()))
        held.wait_for("t")
        held.write("model", "B")
        held.open()


@ORIGINALS
def test_a_task_that_read_an_earlier_rounds_file_during_the_replay_runs_again(held):
    task = reader(held, "t", first=f"{held.note('began')}; {held.gate()}")
    held.write("model", "B")
    with killed(held) as run:
        run.submit(task)
        held.wait_for("began")
    held.write("model", "A")
    held.open()
    until(lambda: list(held.root.glob("**/marks/*.end")) and list(held.root.glob("**/tags/*.????????????????????")))
    held.write("model", "B")
    with contextlib.suppress(ChangeError), opened(held) as run:  # If its end is not yet known, the future raises.
        run.submit(task).result()
    with opened(held) as run:
        run.submit(task).result()
    assert (held.read("t/out"), held.ran()["t"]) == ("B", 2)


@ORIGINALS
def test_a_task_that_had_ended_before_the_replay_does_not(held):
    task = reader(held, "t", then=held.gate())
    held.write("model", "B")
    with killed(held) as run:
        run.submit(task)
        held.wait_for("t")
    held.open()
    until(lambda: not held.live_jobs())
    with opened(held) as run:
        held.write("model", "A")
        run.submit(reader(held, "first")).result()
        held.write("model", "B")
        run.submit(task).result()
    assert (held.read("t/out"), held.ran()) == ("B", {"t": 1, "first": 1})


@ORIGINALS
@pytest.mark.parametrize(("path", "name"), [("t/in", "in"), ("model", "../model")])
@pytest.mark.parametrize("ends_unseen", [False, True])
def test_writing_the_same_file_again_at_each_start_costs_nothing(held, path, name, ends_unseen):
    task = reader(held, "t", name, then=held.gate())
    for _ in range(2):
        with killed(held) as run:
            held.write(path, "same")
            run.submit(task)
            held.wait_for("t")
    if ends_unseen:
        held.open()
        until(lambda: not held.live_jobs())
    with opened(held) as run:
        held.write(path, "same")
        future = run.submit(task)
        held.open()
        future.result()
    assert (held.read("t/out"), held.ran()) == ("same", {"t": 1})


@pytest.mark.parametrize("holding", ["in-place", "linked", "copied"])
@pytest.mark.parametrize("moment", ["running", "ended", "home"])
def test_an_input_that_is_also_the_output_may_be_written_again_at_each_start(held, moment):
    task = Task(f"echo -n x >>state; {held.note('t')}; {held.gate()}; echo -n y >>state", "t", ["state"], ["state"])
    with killed(held) as run:
        held.write("t/state", "v")
        future = run.submit(task)
        held.wait_for("t")
        if moment == "home":
            held.open()
            future.result()
    if moment == "ended":
        held.open()
        until(lambda: not held.live_jobs())
    with opened(held) as run:
        held.write("t/state", "v")
        future = run.submit(task)
        until(lambda: moment != "running" or held.machine["context_type"] != "LazyLocal" or held.ran()["t"] == 2)
        held.open()
        future.result()
    assert held.read("t/state") == "vxy"


@ORIGINALS
@pytest.mark.parametrize("folders", ["ab", "aa"])
def test_so_may_an_input_that_its_task_removes(held, folders):
    paths = [f"{folder}/{number}.in" for number, folder in enumerate(folders)]
    commands = [f"{held.note(f't{n}')}; {held.gate()}; cp {n}.in {n}.out; rm {n}.in" for n in range(2)]
    tasks = [Task(commands[n], folder, [f"{n}.in"], [f"{n}.out"]) for n, folder in enumerate(folders)]
    with killed(held) as run:
        for path, task in zip(paths, tasks, strict=True):
            held.write(path, "v")
            run.submit(task)
        held.wait_for("t0", "t1")
    held.open()
    until(lambda: not held.live_jobs())
    for path in paths:
        held.write(path, "v")
    with opened(held) as run:
        for task in tasks:
            run.submit(task).result()
    assert held.ran() == {"t0": 1, "t1": 1}
