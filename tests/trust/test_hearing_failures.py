"""No part of a command, a set-up or an `append_script` fails unheard. tests/script/test_strict.py has the shell."""

import pytest

from dispatcher import Task, TasksFailedError
from tests.trust.habits import NO_RETRY, everywhere

LENIENT = {"strategy": {"strict_shell": False}}
CRASH = "sh -c 'echo half; exit 3'"


def failure(lab, tasks, resources=None):
    with pytest.raises(TasksFailedError) as raised:
        lab.run(tasks, resources, {**NO_RETRY, "filesystem_grace": 1})
    return raised.value.failures[0]


def with_module(lab, body):
    """As a site has it: a function of the shell."""
    return lab.write("profile", f"module() {{ {body}; }}")


@everywhere
@pytest.mark.parametrize("command", [f"{CRASH} | tee out", f"{CRASH} >raw\ntail -n 1 raw >out"])
def test_the_failure_names_the_part_and_the_ways_to_allow_it(held, command):
    failed = failure(held, [Task(command, "t", [], ["out"])])
    assert failed.exit_code == 3
    assert failed.detail.startswith(f"`{CRASH}")
    assert "`|| true` after it, or strategy.strict_shell: false, allows that" in failed.detail
    held.run([Task(command, "t", [], ["out"])], LENIENT, NO_RETRY)
    assert held.read("t/out") == "half\n"


def test_a_single_command_that_fails_gets_no_such_advice(lab):
    assert failure(lab, [Task(f"{CRASH} >out", "t")]).detail == ""


def test_a_task_may_be_lenient_by_itself(lab):
    lab.run([Task(f"{CRASH} | tee out", "t", [], ["out"], resources=LENIENT)], None, NO_RETRY)
    assert lab.read("t/out") == "half\n"


def test_a_part_that_is_left_in_the_background_with_more_to_do_fails_and_a_helper_does_not(lab):
    late = Task("echo begin >out; { sleep 60; echo end >>out; } &", "late", [], ["out"])
    failed = failure(lab, [Task("sleep 60 & echo 1 >out", "helped", [], ["out"]), late])
    assert (failed.name, failed.cause, lab.read("helped/out")) == ("late", "still running in the background", "1\n")


@pytest.mark.parametrize("strategy", [{}, LENIENT["strategy"]], ids=["strict", "lenient"])
@pytest.mark.parametrize("status", [1, 0], ids=["by its status", "in words alone"])
def test_a_module_that_does_not_load_fails_the_job_in_the_module_systems_words(lab, monkeypatch, strategy, status):
    monkeypatch.setenv("BASH_ENV", str(with_module(lab, f'echo "ERROR: Unable to locate $2" >&2; return {status}')))
    failed = failure(lab, [lab.task("t")], {"module_list": ["sim/2"], "strategy": strategy})
    assert (failed.cause, lab.ran()) == ("set-up failed", {})
    assert "ERROR: Unable to locate sim/2" in failed.detail


def test_one_that_loads_may_chatter_and_changes_the_environment(lab, monkeypatch):
    monkeypatch.setenv("BASH_ENV", str(with_module(lab, 'echo "Loading $2" >&2; export SIM=$2')))
    lab.run([lab.task("t", command="echo $SIM >out")], {"module_list": ["sim/2"], "module_purge": True})
    assert lab.read("t/out") == "sim/2\n"


def test_an_environment_that_is_not_activated_fails_the_job(lab):
    activate = lab.write("bin/activate", "echo no such environment >&2; return 1")
    assert failure(lab, [lab.task("t")], {"source_list": [f"{activate} sim"]}).cause == "set-up failed"


@pytest.mark.parametrize("line", [CRASH, f"{CRASH} | cat", "source /no/such/file"])
def test_a_line_of_prepend_script_that_fails_runs_no_task(lab, line):
    failed = failure(lab, [lab.task("t")], {"prepend_script": [line, "export A=1"]})
    assert (failed.cause, lab.ran()) == ("set-up failed", {})
    assert f"prepend_script: `{line.split()[0]}" in failed.detail


def test_a_false_test_and_what_happens_inside_a_sourced_file_are_no_failures(lab):
    file = lab.write("env.sh", "false; false | cat; if yes | grep -q y; then export A=$A.a; fi")
    lines = [f"source {file}", "export B=$(yes b | head -n 1)", "[ -d /no/such/folder ] && export B=2"]
    resources = {"source_list": [str(file)], "prepend_script": lines, "append_script": lines}
    lab.run([lab.task("t", command="echo $A $B >out")], resources, NO_RETRY)
    assert lab.read("t/out") == ".a.a b\n"


@everywhere
def test_a_failing_append_script_fails_the_run_until_it_has_succeeded(held, holding):
    tasks = held.tasks(2)
    script = [f"test -e {held.shared}/go", f"cat t*/out >{held.shared}/all"]
    resources, more = {"group_size": 2, "append_script": script}, {"success_file": "DONE"}
    for _ in range(2):
        with pytest.raises(TasksFailedError, match=r"append_script failed(.|\n)*`test -e .*` returned 1"):
            held.run(tasks, resources, submission=more)
        assert (held.read("t0/out"), held.read("t1/out"), (held.work / "DONE").exists()) == ("t0", "t1", False)
    held.open()
    held.run(tasks, resources, submission=more)
    assert ((held.shared / "all").read_text(), (held.work / "DONE").exists()) == ("t0t1", True)
    assert held.ran() == dict.fromkeys(["t0", "t1"], 3 if holding == "store" else 1)


def test_so_does_one_that_is_cut_off(lab):
    failed = failure(lab, [lab.task("t")], {"append_script": ["kill -KILL 0"]})
    assert (failed.cause, failed.detail) == ("append_script failed", "it did not come to its end")


def test_a_task_that_saves_for_ever_is_stopped_at_a_bound(lab):
    task = Task(f"{lab.note('t')}; date +%N >state; {lab.gate()}", "t", checkpoint_files="state")
    failed = failure(lab, [task], {"walltime": "1s", "strategy": {"max_continuations": 2}})
    assert (lab.ran(), failed.cause) == ({"t": 3}, "time limit")
    assert "strategy.max_continuations" in failed.detail


def test_a_set_up_that_fails_after_setting_its_own_trap_is_a_failed_set_up(lab):
    failed = failure(lab, [lab.task("t")], {"prepend_script": [f"trap '{lab.note('trapped')}' EXIT", CRASH]})
    assert (failed.cause, lab.ran()) == ("set-up failed", {"trapped": 1})
    assert f"`{CRASH}` returned 3" in failed.detail
