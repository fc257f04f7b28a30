"""A task may write where an earlier one reads. That must neither reach the earlier one nor pass for an edit."""

import subprocess

import pytest

from dispatcher import ChangeError, ConfigError, Task
from dispatcher.engine.commands.desk import Desk
from tests.open_runs.test_futures import opened
from tests.pipelines.study import HOLDINGS, NO_RETRIES, WITH_COPIES
from tests.support.waiting import until

IN_PLACE = pytest.mark.parametrize("holding", ["in-place"])

# The reader's folder and pattern, and what the later task does in p2.
WRITINGS = pytest.mark.parametrize(
    ("folder", "pattern", "writes"),
    [
        pytest.param("reader", "../p*/out", "echo 2 >out", id="an output"),
        pytest.param("reader", "../p*/*", "echo 2 | tee out >scratch", id="a by-product"),
        pytest.param(".", "p*/out", "echo 2 >out", id="an output within the reader's folder"),
        pytest.param(".", "p*/*", "echo 2 | tee out >scratch", id="a by-product there"),
    ],
)


def submit_both(lab, run, folder, pattern, writes):
    seen = f"../{folder}/seen".replace("/./", "/")
    first = run.submit(
        Task(f"{lab.note('read')}; {lab.gate('first')}; cat {pattern} >seen", folder, [pattern], ["seen"])
    )
    run.submit(Task(f"{writes}; {lab.note('wrote')}; {lab.gate()}", "p2", [seen], ["out"]))
    return first


@pytest.fixture
def study(held):
    held.write("p1/out", "1\n")
    held.write("p2/settings")
    return held


@pytest.fixture
def late(study, monkeypatch):
    """No future is settled until the later task has written."""
    tell = Desk._tell_of_news
    monkeypatch.setattr(Desk, "_tell_of_news", lambda desk: tell(desk) if "wrote" in study.ran() else desk._wake())
    return study


@WRITINGS
@IN_PLACE
def test_what_it_is_writing_casts_no_doubt_on_the_earlier_future(late, folder, pattern, writes):
    with opened(late) as run:
        first = submit_both(late, run, folder, pattern, writes)
        late.open("first")
        assert first.result().state == "done"
        late.open()
    assert late.read(f"{folder}/seen") == "1\n"


@IN_PLACE
def test_what_its_user_had_put_there_before_it_began_does(late):
    with opened(late) as run:
        first = submit_both(late, run, "reader", "../p*/*", "echo 2 >out")
        late.write("p2/mine")
        late.open("first")
        with pytest.raises(ChangeError, match=r"^p2/mine changed"):
            first.result()
        late.open()


@WRITINGS
@IN_PLACE
def test_the_script_may_start_again_while_it_is_writing(study, folder, pattern, writes):
    with pytest.raises(KeyboardInterrupt), opened(study) as run:
        submit_both(study, run, folder, pattern, writes)
        study.open("first")
        study.wait_for("wrote")
        raise KeyboardInterrupt
    with opened(study) as run:
        assert submit_both(study, run, folder, pattern, writes).result().state == "done"
        study.open()
    assert (study.read(f"{folder}/seen"), study.ran()) == ("1\n", {"read": 1, "wrote": 1})


@IN_PLACE
def test_the_earlier_task_reads_the_file_that_it_is_to_replace(study):
    study.write("p2/out", "old\n")
    with opened(study) as run:
        submit_both(study, run, "reader", "../p*/out", "echo new >out")
        run.submit(study.task("other")).result()  # So all that may go has gone.
        study.open("first")
        study.open()
    assert (study.read("reader/seen"), study.read("p2/out")) == ("1\nold\n", "new\n")


# The earlier task starts again.


def unrelated(lab, later_ends=""):
    """The reader fails until it is mended. The later task does not come after it."""
    return (
        Task(f"test -e {lab.shared}/mended && cat ../p*/out >seen", "reader", ["../p*/out"], ["seen"]),
        Task(f"echo 2 >out; {lab.note('wrote')}; {later_ends or lab.gate()}", "p2", [], ["out"]),
    )


def leave_the_later_one_at_work(lab):
    reader, later = unrelated(lab)
    with pytest.raises(KeyboardInterrupt), opened(lab, NO_RETRIES) as run:
        assert run.submit(reader).exception()
        run.submit(later)
        lab.wait_for("wrote")
        raise KeyboardInterrupt
    lab.open("mended")
    return reader, later


def command(lab, verb, *words):
    return subprocess.run(lab.command(verb, lab.work, *words), capture_output=True, text=True)


@WITH_COPIES
def test_with_copies_it_runs_apart_from_a_later_task_that_is_at_work(study):
    reader, later = leave_the_later_one_at_work(study)
    with opened(study, NO_RETRIES) as run:
        run.submit(reader).result()
        run.submit(later)
        study.open()
    assert (study.read("reader/seen"), study.read("p2/out"), study.ran()) == ("1\n", "2\n", {"wrote": 1})


@WITH_COPIES
def test_and_when_the_run_is_resumed(study):
    leave_the_later_one_at_work(study)
    study.open()
    assert command(study, "resume").returncode == 0
    assert (study.read("reader/seen"), study.read("p2/out"), study.ran()) == ("1\n", "2\n", {"wrote": 1})


@IN_PLACE
def test_in_place_it_is_refused_meanwhile(study):
    reader, later = leave_the_later_one_at_work(study)
    with opened(study, NO_RETRIES) as run:
        with pytest.raises(ConfigError, match=r"p2 .* which came after it and has not ended"):
            run.submit(reader)
        run.submit(later)
        study.open()


@IN_PLACE
def test_and_for_the_by_products_that_it_would_take_in(study):
    def script():
        with opened(study) as run:
            submit_both(study, run, "reader", "../p*/*", "echo 2 | tee out >scratch")

    study.open("first")
    study.open()
    script()
    study.write("p1/out", "11\n")
    (study.work / "p2/out").unlink()
    with pytest.raises(ConfigError, match=r"Move that away first: .*p2/scratch"):
        script()


def mend_and_retry(lab, run):
    lab.open("mended")
    assert command(lab, "retry").returncode == 0
    until(lambda: (lab.work / "reader/seen").exists() or run._driver.done(), what="the retry")


def retry_under_the_driver(lab, later_ends):
    reader, later = unrelated(lab, later_ends)
    with opened(lab, NO_RETRIES) as run:
        assert run.submit(reader).exception()
        run.submit(later).exception()
        mend_and_retry(lab, run)


@WITH_COPIES
def test_an_order_to_retry_it_gives_it_no_later_result(study):
    retry_under_the_driver(study, "true")
    assert study.read("reader/seen") == "1\n"


@WITH_COPIES
def test_nor_one_that_was_sent_for_a_third_task(study):
    reader, later = unrelated(study, "true")
    with opened(study, NO_RETRIES) as run:
        assert run.submit(reader).exception()
        run.submit(later).result()
    study.write("p1/out", "new\n")
    with opened(study, NO_RETRIES) as run:
        assert run.submit(reader).exception()
        run.submit(later).result()
        run.submit(Task("cat ../p2/out >copy", "third", ["../p2/out"], ["copy"])).result()
        mend_and_retry(study, run)
    assert study.read("reader/seen") == "new\n"


@WITH_COPIES
def test_a_pattern_does_not_find_a_result_that_is_left_only_on_the_machine(study):
    with pytest.raises(KeyboardInterrupt), opened(study) as run:
        run.submit(Task("echo 2 >out", "p2", [], ["out"])).result()
        raise KeyboardInterrupt
    (study.work / "p2/out").unlink()
    with opened(study) as run:
        run.submit(Task("cat ../p*/out >seen", "reader", ["../p*/out"], ["seen"]))
    assert study.read("reader/seen") == "1\n"


@IN_PLACE
@pytest.mark.parametrize(
    ("later_ends", "words"), [("true", "Move that away first: p2/out"), ("rm out; false", "has not ended")]
)
def test_in_place_that_order_ends_the_run(study, later_ends, words):
    with pytest.raises(ConfigError, match=words):
        retry_under_the_driver(study, later_ends)
    assert not (study.work / "reader/seen").exists()


# Tasks that come in together.


@HOLDINGS
def test_those_that_a_submission_has_take_turns_too(study):
    reader = Task(f"{study.note('read')}; cat ../p*/out >seen", "reader", ["../p*/out"], ["seen"])
    for _ in range(2):
        with opened(study, tasks=[reader, Task("echo 2 >out", "p2", ["../reader/seen"], ["out"])]):
            pass
    assert (study.read("reader/seen"), study.read("p2/out"), study.ran()) == ("1\n", "2\n", {"read": 1})


@IN_PLACE
def test_and_are_refused_if_they_would_race(study):
    with pytest.raises(ConfigError, match="Submit producers first"):
        opened(study, tasks=unrelated(study))


@IN_PLACE
def test_a_resumed_run_remembers_the_turns(study):
    study.open("first")
    with pytest.raises(KeyboardInterrupt), opened(study) as run:
        submit_both(study, run, "reader", "../p*/out", "echo 2 >out")
        study.wait_for("wrote")
        raise KeyboardInterrupt
    study.open()
    assert command(study, "resume").returncode == 0
    with opened(study) as run:
        submit_both(study, run, "reader", "../p*/out", "echo 2 >out")
    assert (study.read("reader/seen"), study.ran()) == ("1\n", {"read": 1, "wrote": 1})
