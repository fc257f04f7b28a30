"""A few episodes of the campaign, and proof that each of its checks can fail."""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from tests.campaign import oracle
from tests.campaign.by_hand.rules import RULES, RULES_OF_GRAPHS
from tests.campaign.episode import play
from tests.campaign.history import Execution, History, Session, Writing
from tests.campaign.tasks import Shape, Task

TASK = Task("t", shape=Shape.DAT, common_output=True)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the campaign finds its processes in /proc")


@on_linux
@pytest.mark.parametrize(
    "seed",
    [
        1,
        12,
        1000,
        *(pytest.param(n, marks=pytest.mark.slow) for n in (0, 5, 6, 7, 8, 25, 27, 37, 38, 1001, 1002, 1003)),
    ],
)
def test_a_user_who_changes_their_mind_gets_true_results_and_loses_nothing(seed):
    if failure := play(seed):
        pytest.fail(failure.report, pytrace=False)


@on_linux
def test_a_pool_without_its_claim_is_caught(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent.parent))
    failure = play(1004, steps=0, program=[sys.executable, "-m", "tests.support.no_task_claims"])
    assert failure.check == "repeats"


@on_linux
@pytest.mark.parametrize(("status", "check"), [(0, "results"), (1, "finish"), (9, "commands")])
def test_a_program_that_does_nothing_is_caught(status, check):
    program = ["sh", "-c", f'[ "$0" = --version ] || exit {status}']
    failure = play(0, steps=0, program=program)
    assert failure.check == check
    assert "Seed 0" in failure.report


def run(began, task=TASK, *flags, status=0, output=""):
    return Session(["run", *flags], began, began + 9, (task,), status=status, output=output)


def made(task, inputs):
    return dict.fromkeys(task.results(inputs), str(task.stamp(inputs)))


def faults(check, history, files=None):
    return "\n".join(check(history, files or {}))


@pytest.fixture
def history():
    """TASK has run on `in1`, and the run was over at time 19."""
    return History(
        sessions=[run(10)],
        executions=[Execution(TASK.stamp("in1"), 11, 12)],
        writings=[Writing(TASK.own_input, "in1", 0)],
    )


def test_a_true_result_passes_every_check(history):
    oracle.judge(history, {TASK.own_input: "in1", **made(TASK, "in1")}, oracle.CHECKS)


@pytest.mark.parametrize("path", TASK.results("in1"))
def test_a_result_must_be_whole(history, path):
    files = made(TASK, "in1")
    del files[path]
    assert f"{path} is missing" in faults(oracle.results, history, files)


def test_an_edit_during_a_run_counts_from_the_next(history):
    history.writings.append(Writing(TASK.own_input, "in2", 15))
    assert not faults(oracle.results, history, made(TASK, "in1"))
    history.sessions.append(run(20))
    assert faults(oracle.results, history, made(TASK, "in1"))


@pytest.mark.parametrize(("answer", "is_accepted"), [("keep", True), ("rerun", False)])
def test_an_earlier_commands_result_stands_only_if_it_was_kept(history, answer, is_accepted):
    changed = replace(TASK, version=1)
    history.sessions += [run(20, changed, "--on-change", answer), run(30, changed)]
    assert bool(faults(oracle.results, history, made(TASK, "in1"))) != is_accepted


def test_keep_does_not_cover_a_later_edit(history):
    changed = replace(TASK, version=1)
    history.writings.append(Writing(TASK.own_input, "in2", 30))
    history.sessions += [run(20, changed, "--on-change", "keep"), run(40, changed)]
    assert faults(oracle.results, history, made(TASK, "in1"))


def test_a_file_of_earlier_inputs_needs_a_warning(history):
    history.writings.append(Writing(TASK.own_input, "in2", 20))
    history.sessions.append(run(30))
    files = made(TASK, "in1") | made(TASK, "in2")
    assert "t/relax.in1.1.dat is left" in faults(oracle.leftovers, history, files)
    history.sessions[-1].output = "dispatcher: warning: 2 files are from an earlier version"
    assert not faults(oracle.leftovers, history, files)


def test_a_file_of_the_user_may_be_set_aside_but_not_lost(history):
    assert "'in1' is lost" in faults(oracle.user_files, history, {TASK.own_input: "in0"})
    assert not faults(oracle.user_files, history, {".dispatcher/superseded/1/t/relax.in": "in1"})


@pytest.mark.parametrize(("written", "may_go"), [(5, True), (11.5, False)])
def test_a_file_under_an_output_name_gives_way_only_to_a_later_task(history, written, may_go):
    history.writings = [Writing(TASK.main_output, "note", written, is_output_name=True)]
    assert bool(faults(oracle.user_files, history, made(TASK, "in1"))) != may_go


@pytest.mark.parametrize(
    ("output", "is_reason"), [("", False), ("run it again", False), ("1 finished task runs again: in changed", True)]
)
def test_a_repeat_needs_a_reason(history, output, is_reason):
    history.sessions.append(run(20, output=output))
    history.executions.append(Execution(TASK.stamp("in1"), 21))
    assert bool(faults(oracle.repeats, history)) != is_reason


@pytest.mark.parametrize(("cancelled", "may_repeat"), [(12.1, True), (18, False)])
def test_a_task_that_is_cancelled_as_it_ends_may_repeat(history, cancelled, may_repeat):
    history.sessions = [run(10, status=4), Session(["cancel"], cancelled, cancelled + 1, status=0), run(20)]
    history.executions.append(Execution(TASK.stamp("in1"), 21))
    assert bool(faults(oracle.repeats, history)) != may_repeat


@pytest.mark.parametrize(("status", "may_repeat"), [(4, True), (0, False)])
def test_a_copy_may_repeat_only_what_was_not_home(history, status, may_repeat):
    history.sessions = [run(10, status=status), replace(run(20), copy=1)]
    history.executions.append(Execution(TASK.stamp("in1"), 21, copy=1))
    assert bool(faults(oracle.repeats, history)) != may_repeat


@pytest.mark.parametrize(
    ("fields", "fault"),
    [
        ({"hung": True, "killed": True}, "hung"),
        ({"output": "Traceback (most recent call last):"}, "traceback"),
        ({"status": -11}, "exited with -11"),
    ],
)
def test_a_command_must_end_as_documented(history, fields, fault):
    history.sessions = [replace(run(10), **fields)]
    assert fault in faults(oracle.commands, history)


def by_hand(*arguments):
    command = [sys.executable, "-m", "tests.campaign.by_hand", "--workers", "2", *arguments]
    return subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, text=True)


@on_linux
@pytest.mark.parametrize(
    "seeds",
    [
        "0-7",
        "0-7 --graphs --machines",
        *(
            pytest.param(seeds, marks=pytest.mark.slow)
            for seeds in ("8-15", "16-23", "0-7 --graphs", "8-15 --graphs", "0-7 --graphs --open")
        ),
    ],
)
def test_each_result_is_what_its_command_gives_by_hand(seeds):
    done = by_hand("--seeds", *seeds.split())
    assert (done.returncode, done.stdout) == (0, "0 of 8 sequences had a violation\n"), done.stderr


@on_linux
def test_a_new_command_starts_afresh_of_its_scratch_files_while_the_old_one_is_still_recorded():
    assert by_hand("--seeds", "206", "--graphs").stdout == "0 of 1 sequences had a violation\n"


@on_linux
@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("rule", RULES | RULES_OF_GRAPHS)
def test_the_oracle_by_hand_misses_a_rule_that_is_switched_off(rule):
    # That one shows only in a pool, when one of two producers is held half way.
    where = ["--steps", "0", "--seeds", "220-1999"] if rule == "a_consumer_waits_for_all_its_producers" else []
    done = by_hand("--without", rule, "--first", *["--graphs"] * (rule in RULES_OF_GRAPHS), *where)
    assert re.search(r"^  (results|losses|repeats|questions|finish): seeds", done.stdout, re.M), (
        done.stdout + done.stderr
    )
