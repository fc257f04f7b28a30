"""Every kind of declared file takes part in the order of an open run, and the order outlasts a script."""

import shlex
from concurrent.futures import wait

import pytest

from dispatcher import ChangeError, ConfigError, Task
from tests.open_runs.test_futures import opened
from tests.pipelines.study import ran_since

BOTH_WAYS = pytest.mark.parametrize("holding", ["in-place", "copied"])


def one_by_one(lab, tasks, **options):
    with opened(lab, **options) as run:
        for task in tasks:
            run.submit(task).result()


def rounds(lab, *turns, first=""):
    """Each has its number, and then all that its pattern has found."""
    commands = {n: f"{first * (n == 0)}{lab.note(f'r{n}')}; v=$(cat ../r*/out); echo {n} $v >out" for n in turns}
    return [Task(command, f"r{n}", ["../r*/out"], ["out"]) for n, command in commands.items()]


@pytest.fixture
def seeded(held):
    held.write("rs/out", "s\n")
    return held


@BOTH_WAYS
@pytest.mark.parametrize(
    ("command", "inputs", "outputs"),
    [("echo new >x", [], ["x"]), ("echo new >>x", ["x"], ["x"])],
    ids=["replaced", "added to"],
)
def test_an_input_that_a_later_task_writes_has_not_changed(held, command, inputs, outputs, caplog):
    held.write("b/x", "old\n")
    tasks = [
        Task("touch y", "b", [], ["y"]),
        Task(f"{held.note('a')}; cat ../b/x >out", "a", ["../b/x"], ["out"]),
        Task(f"{held.note('b')}; {command}", "b", inputs, outputs),
    ]
    for _ in range(2):
        one_by_one(held, tasks)
    assert (held.read("a/out"), held.ran()) == ("old\n", {"a": 1, "b": 1})
    assert "changed after" not in caplog.text
    (held.work / "a/out").unlink()
    with pytest.raises(ConfigError, match="has replaced its input b/x"):
        one_by_one(held, tasks)


@pytest.mark.parametrize(
    ("earlier", "later"),
    [
        pytest.param(("a", ["../b/x*"], ["out"]), Task("true", "b", checkpoint_files=["x2"]), id="a checkpoint"),
        pytest.param(("a", ["../b*/x"], ["out"]), Task("true", "b2", outlog="x"), id="a log"),
        pytest.param(("a", ["../b/x"], ["out"]), Task("sed -i s/a/b/ x", "b", ["x"]), id="a rewritten input"),
        pytest.param(("b", ["x"], ["out"]), Task("mv x y", "b", ["x"], ["y"]), id="a moved input"),
        pytest.param(("b", [], ["o*"]), Task("true", "b", [], ["other"]), id="an output under its pattern"),
        pytest.param((".", [], ["out", "b"]), Task("true", "b", [], ["y"]), id="an output in its folder of results"),
        pytest.param(("b", ["x*"], ["out"]), Task("true", "b", [], ["x1_*"]), id="a pattern within a pattern"),
    ],
)
def test_a_task_that_would_write_under_an_earlier_one_is_refused(lab, earlier, later):
    lab.write("b/x")
    with opened(lab) as run:
        run.submit(Task(f"{lab.gate()}; mkdir -p b; touch out", *earlier))
        with pytest.raises(ConfigError, match="Submit producers first"):
            run.submit(later)
        lab.open()


def test_trials_in_one_folder_whose_patterns_only_might_meet_run_side_by_side(lab):
    lab.write("s/model.py")
    with opened(lab, {"para_deg": 2}) as run:
        for n in "12":
            command = f"{lab.note(n)}; {lab.gate()}; touch t{n}_out {n}.log"
            run.submit(Task(command, "s", ["*.py"], [f"t{n}_*", "*.log"]))
        lab.wait_for("1", "2")
        lab.open()


@BOTH_WAYS
def test_a_loop_in_one_folder_may_have_patterns_as_outputs(held):
    held.write("s/s.dat", "s\n")
    tasks = [
        Task(f"{held.note(n)}; v=$(cat *.dat); echo {n} $v >{n}_a.dat", "s", ["*.dat"], [f"{n}_*.dat"]) for n in "012"
    ]
    for _ in range(2):
        one_by_one(held, tasks)
    assert [held.read(f"s/{n}_a.dat") for n in "012"] == ["0 s\n", "1 0 s s\n", "2 0 s 1 0 s s s\n"]
    assert set(held.ran().values()) == {1}


@BOTH_WAYS
def test_a_result_that_a_later_task_has_replaced_is_not_made_again(held):
    tasks = [
        Task(f"{held.note(n)}; echo {n} >1.dat", "s", [], [output]) for n, output in (("a", "*.dat"), ("b", "1.dat"))
    ]
    for _ in range(2):
        one_by_one(held, tasks)
    assert (held.read("s/1.dat"), held.ran()) == ("b\n", {"a": 1, "b": 1})


def test_an_output_among_the_common_inputs_is_refused(lab):
    lab.write("b/x")
    with lab.submission([], forward_common_files=["b"]).open() as run, pytest.raises(ConfigError, match="b/y, which"):
        run.submit(Task("touch y", "b", [], ["y"]))


@BOTH_WAYS
@pytest.mark.parametrize(
    ("before", "now", "in_the_way", "results"),
    [
        pytest.param((0, 1), (1, 0), "r0/out", {1: "1 s\n", 0: "0 1 s s\n"}, id="swapped"),
        pytest.param((0, 2), (0, 1, 2), "r2/out", {1: "1 0 s s\n", 2: "2 0 s 1 0 s s s\n"}, id="inserted"),
    ],
)
def test_a_round_whose_old_result_an_earlier_one_was_given_is_refused(seeded, before, now, in_the_way, results):
    one_by_one(seeded, rounds(seeded, *before))
    with pytest.raises(ConfigError, match=f"comes too late.* move {in_the_way} away"):
        one_by_one(seeded, rounds(seeded, *now))
    (seeded.work / in_the_way).unlink()
    one_by_one(seeded, rounds(seeded, *now))
    ran_since(seeded)
    one_by_one(seeded, rounds(seeded, *now))
    assert ({n: seeded.read(f"r{n}/out") for n in results}, ran_since(seeded)) == (results, [])


@pytest.mark.parametrize("holding", ["copied"])
def test_a_script_that_leaves_a_round_out_does_not_undo_the_order(seeded):
    one_by_one(seeded, rounds(seeded, 0, 1))
    seeded.write("rs/out", "new\n")
    one_by_one(seeded, rounds(seeded, 1))
    one_by_one(seeded, rounds(seeded, 0, 1))
    assert (seeded.read("r0/out"), seeded.read("r1/out")) == ("0 new\n", "1 0 new new\n")


@pytest.mark.parametrize("holding", ["copied"])
def test_an_edited_command_does_not_read_its_own_old_result(seeded):
    one_by_one(seeded, rounds(seeded, 0, 1))
    one_by_one(seeded, rounds(seeded, 0, 1, first="true; "))
    assert (seeded.read("r0/out"), seeded.read("r1/out")) == ("0 s\n", "1 0 s s\n")


@BOTH_WAYS
@pytest.mark.parametrize("is_open", [True, False])
def test_a_folder_that_was_not_waited_for_is_an_error_and_then_read(held, is_open):
    def study():
        if is_open:
            with opened(held) as run:
                for task in tasks:
                    run.submit(task)
        else:
            held.run(tasks)

    held.write("d/p/x.dat", "old\n")
    wait = f"until grep -q read {held.ledger}; do sleep 0.1; done"
    tasks = [
        Task(f"{wait}; sleep 1; mkdir q; cd q; echo new >y.dat", "d", [], ["q"]),
        Task(f"cat ../d/*/*.dat >out; {held.note('read')}", "a", ["../d/*/*.dat"], ["out"]),
    ]
    with pytest.raises(ChangeError, match=r"d/q/y\.dat changed"):
        study()
    study()
    assert held.read("a/out") == "old\nnew\n"


IN_ONE_FOLDER = pytest.mark.parametrize(
    ("pattern", "output"),
    [("t*/x.dat", "t1"), ("**/x.dat", "t1"), ("t*/x.dat", "t1/*"), ("../*/*/*.dat", "t1/x*.dat"), ("t*", "t1/*.dat")],
)


def writer_and_reader(lab, pattern, output):
    lab.write("a/t0/x.dat", "0\n")
    return (
        Task(f"{lab.gate()}; mkdir -p t1; echo 1 >t1/x.dat", "a", [], [output]),
        Task(f"{lab.gate()}; cat t*/x.dat >sum", "a", [pattern], ["sum"]),
    )


@IN_ONE_FOLDER
def test_a_reader_waits_for_a_folder_or_a_pattern_in_its_own_folder(lab, pattern, output):
    with opened(lab) as run:
        for task in writer_and_reader(lab, pattern, output):
            run.submit(task)
        assert [feed.names for feed in lab.state.listed[1].spec.flow.feeds] == [(output,)]
        lab.open()
    assert lab.read("a/sum") == "0\n1\n"


@IN_ONE_FOLDER
def test_and_is_not_overtaken_by_one(lab, pattern, output):
    writer, reader = writer_and_reader(lab, pattern, output)
    with opened(lab) as run:
        run.submit(reader)
        with pytest.raises(ConfigError, match="Submit producers first"):
            run.submit(writer)
        lab.open()


@BOTH_WAYS
def test_the_log_in_a_growing_folder_is_no_input(held):
    held.write("seed", "s\n")
    tasks = []
    for n in range(3):
        source = f"../m{n - 1}/model" if n else "../seed"
        tasks.append(Task(f"{held.note(f'l{n}')}; cat {source} >{n}.dat; echo done", "data", [source], [f"{n}.dat"]))
        tasks.append(Task(f"{held.note(f'm{n}')}; cat ../data/*.dat >model", f"m{n}", ["../data"], ["model"]))
    for _ in range(2):
        one_by_one(held, tasks)
    assert (held.read("m2/model"), set(held.ran().values())) == ("s\n" * 4, {1})


@pytest.mark.parametrize("holding", ["copied"])
@pytest.mark.parametrize("together", [False, True])
def test_a_later_result_is_not_sent_to_where_an_earlier_task_runs_again(held, together):
    """The later task stays as it is, and a third one needs its result."""
    early = Task(f"{held.note('early')}; {held.gate()}; cat ../a/*.dat >out", "early", ["../a/*.dat"], ["out"])
    rest = [Task("echo 2 >2.dat", "a", [], ["2.dat"]), Task("cat ../a/*.dat >out", "late", ["../a/*.dat"], ["out"])]
    held.write("a/1.dat", "1\n")
    held.open()
    one_by_one(held, [early, *rest])
    (held.shared / "go").unlink()
    held.write("a/1.dat", "new\n")
    with opened(held, tasks=[early, *rest] * together) as run:
        for task in [] if together else [early, rest[0]]:
            run.submit(task)
        wait([run.submit(rest[1])], timeout=2)  # It may go first, if it goes elsewhere.
        held.open()
    assert (held.read("early/out"), held.read("late/out")) == ("new\n", "new\n2\n")


@pytest.mark.parametrize("holding", ["in-place"])
def test_the_log_that_later_tasks_share_is_no_input(held):
    held.write("data/0.dat", "0\n")
    tasks = [Task(f"{held.note('m')}; cat ../data/*.dat >model", "m", ["../data"], ["model"])]
    tasks += [Task(f"{held.note(n)}; echo {n} | tee {n}.dat", "data", [], [f"{n}.dat"]) for n in "12"]
    for _ in range(2):
        one_by_one(held, tasks)
    assert (held.read("m/model"), set(held.ran().values())) == ("0\n", {1})


@pytest.mark.parametrize("holding", ["in-place"])
def test_a_later_task_may_be_edited_and_then_come_first(seeded):
    reader, writer = rounds(seeded, 0)[0], Task("echo 1 >out", "r1", [], ["out"])
    edited = Task("echo 2 >out", "r1", [], ["out"])
    for tasks in ([reader, writer], [reader, edited], [edited, reader]):
        one_by_one(seeded, tasks)
    assert seeded.read("r0/out") == "0 2 s\n"


def reader_and_unshown_folder(lab, folder="a", pattern="../d/*/*.dat", name="q"):
    lab.write("d/p/x.dat", "old\n")
    return (
        Task(f"cat {pattern.replace('**', '*')} >out; {lab.note('read')}; {lab.gate()}", folder, [pattern], ["out"]),
        Task(f"{lab.note('made')}; mkdir {name}; cd {name}; echo new >y.dat", "d", [], [name]),
    )


@BOTH_WAYS
@pytest.mark.parametrize(("folder", "pattern"), [("a", "../d/*/*.dat"), ("a", "../d/**/*.dat"), ("d", "*/*.dat")])
def test_a_later_output_that_turns_out_to_be_a_folder_is_no_input(held, folder, pattern, caplog):
    held.open()
    tasks = reader_and_unshown_folder(held, folder, pattern)
    for _ in range(2):
        one_by_one(held, tasks)
    assert (held.read(f"{folder}/out"), held.ran()) == ("old\n", {"read": 1, "made": 1})
    assert "changed" not in caplog.text


@BOTH_WAYS
def test_if_it_has_taken_no_turn_that_is_an_error_and_the_next_script_does_not_hide_it(held):
    held.open()
    tasks = reader_and_unshown_folder(held, name="q.1")
    with pytest.raises(ChangeError, match=r"d/q\.1/y\.dat changed(.|\n)*`after`"):
        one_by_one(held, tasks)
    with pytest.raises(ConfigError, match="comes too late"):
        one_by_one(held, tasks)


@BOTH_WAYS
def test_an_output_that_may_be_a_folder_does_not_have_to_wait(held):
    with pytest.raises(ChangeError, match=r"d/q/y\.dat changed"), opened(held, {"para_deg": 2}) as run:
        reader, maker = reader_and_unshown_folder(held)
        run.submit(reader)
        held.wait_for("read")
        run.submit(maker).result()
        held.open()


@BOTH_WAYS
def test_a_missed_result_is_noticed_by_a_task_that_also_lists_its_whole_folder(held):
    held.open()
    held.write("a/settings")
    reader, maker = reader_and_unshown_folder(held, name="q.1")
    reader.forward_files.append("*")
    with pytest.raises(ChangeError, match=r"d/q\.1/y\.dat changed"):
        one_by_one(held, [reader, maker])


@BOTH_WAYS
@pytest.mark.parametrize(("pattern", "output"), [("*", "r{}.json"), ("**/*.py", "r{}"), ("*.py", "r{}_*")])
def test_trials_whose_patterns_take_in_no_results_raise_no_doubt(held, pattern, output, caplog):
    held.write("s/model.py")
    names = {n: output.format(n) for n in "012"}
    tasks = [Task(f"{held.note(n)}; touch '{name}'", "s", [pattern], [name]) for n, name in names.items()]
    for _ in range(2):
        one_by_one(held, tasks)
    assert (set(held.ran().values()), "changed" in caplog.text) == ({1}, False)


@BOTH_WAYS
def test_rounds_in_one_folder_that_ran_side_by_side_are_an_error_at_each_start(held):
    held.write("s/rseed/x", "seed")
    held.write("s/make.sh", 'v=$(cat r*/x); eval "$2"; mkdir $1; echo $1 $v >$1/x')
    hold = {name: shlex.quote(f"{held.note(name)}; {held.gate()}") for name in ("r0", "r1")}
    tasks = [Task(f"bash make.sh {name} {hold[name]}", "s", ["r*/x", "make.sh"], [name]) for name in hold]
    with pytest.raises(ChangeError, match=r"s/r0/x changed(.|\n)*`after`"), opened(held) as run:
        for name, task in zip(hold, tasks, strict=True):
            run.submit(task)
            held.wait_for(name)
        held.open()
    with pytest.raises(ConfigError, match="comes too late"):
        one_by_one(held, tasks)


@BOTH_WAYS
def test_in_a_closed_run_too_a_result_that_turns_up_under_a_pattern_is_no_byproduct(held):
    held.write("s/rseed/x", "seed\n")
    reader = Task(f"{held.note('reader')}; {held.gate()}; cat r*/x >sum", "s", ["r*/x"], ["sum"])
    maker = Task(f"{held.note('maker')}; mkdir r1; echo made >r1/x", "s", [], ["r1"])
    held.run([reader], exit_on_submit=True)
    held.wait_for("reader")
    held.run([maker])
    held.open()
    held.run([reader])
    assert held.read("s/sum") == "made\nseed\n"
    assert held.ran() == {"reader": 2, "maker": 1}
