"""The job script, as tasks meet it."""

import os
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dispatcher import Task, TasksFailedError
from dispatcher.script import library
from dispatcher.script.words import expanding

ONE_JOB = {"group_size": 0}


def printed(lab, command, resources=None):
    lab.run([Task(f"{{ {command}; }} >out", "t", backward_files=["out"])], resources, {"retry_count": 0})
    return lab.read("t/out")


def test_each_command_is_parsed_on_its_own(lab):
    commands = {
        "comment": "echo a >out # it's fine",
        "heredoc": "cat >out <<'END'\na\nEND",
        "broken": "if then (",
        "crlf": "echo a >out\r\ntrue\r\n",
        "stdin": "cat >out; echo a >>out; cd /; exit 0",
        "last": "false || :; echo a >out",
    }
    with pytest.raises(TasksFailedError, match="syntax error") as caught:
        lab.run(
            [Task(text, name, backward_files=["out"]) for name, text in commands.items()], ONE_JOB, {"retry_count": 0}
        )
    assert [each.name for each in caught.value.failures] == ["broken"]
    assert {lab.read(f"{name}/out") for name in commands if name != "broken"} == {"a\n"}


def test_a_step_that_succeeded_is_skipped_on_retry(lab):
    lab.run([Task([lab.note("one"), f'{lab.note("two")}; [ "$DISPATCHER_ATTEMPT" = 3 ]', lab.note("three")], "t")])
    assert lab.ran() == {"one": 1, "two": 3, "three": 1}


def test_slots_are_refilled_as_they_free_up_and_never_overfilled(lab):
    busy = f"mkdir {lab.shared}/slot || exit 1; sleep 0.05; rmdir {lab.shared}/slot"
    tasks = [lab.task("long", lab.gate()), *lab.tasks(4, busy), lab.task("last", f"touch {lab.shared}/go")]
    lab.run(tasks, {**ONE_JOB, "para_deg": 2}, {"retry_count": 0})
    assert [name for name in lab.ledger.read_text().split() if name != "long"] == ["t0", "t1", "t2", "t3", "last"]


def test_gpus_are_pinned_only_when_asked(lab, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    assert printed(lab, "echo $CUDA_VISIBLE_DEVICES", {"gpu_per_node": 2}) == "5,7\n"
    meet = f"until [ $(wc -l <{lab.ledger}) -ge 2 ]; do sleep 0.05; done"
    tasks = [lab.task(name, meet, "echo $CUDA_VISIBLE_DEVICES >out") for name in "ab"]
    lab.run(tasks, {**ONE_JOB, "gpu_per_node": 2, "strategy": {"if_cuda_multi_devices": True}})
    assert {lab.read("a/out"), lab.read("b/out")} == {"5\n", "7\n"}


def test_the_script_exports_the_resources_and_the_tasks_index_and_attempt(lab):
    resources = {"number_node": 2, "cpu_per_node": 3, "queue_name": "q 1", "envs": {"DPDISPATCHER_GROUP_SIZE": 9}}
    assert printed(lab, "env | grep -E '^DPDISPATCHER|^DISPATCHER_(TASK|ATT)' | sort", resources).splitlines() == [
        "DISPATCHER_ATTEMPT=1",
        "DISPATCHER_TASK_INDEX=0",
        "DPDISPATCHER_CPU_PER_NODE=3",
        "DPDISPATCHER_GPU_PER_NODE=0",
        "DPDISPATCHER_GROUP_SIZE=9",
        "DPDISPATCHER_NUMBER_NODE=2",
        "DPDISPATCHER_QUEUE_NAME=q 1",
    ]


def test_set_up_runs_in_order_in_the_tasks_shell(lab, monkeypatch):
    monkeypatch.setenv("HOME", str(lab.work))
    lab.write("my env.sh", 'declare ORDER="$ORDER source:$1"')
    resources = {
        "custom_flags": ['module() { ORDER="$ORDER $*"; }'],
        "module_purge": True,
        "module_unload_list": ["old"],
        "module_list": ["a b"],
        "source_list": ["", "source '~/my env.sh' arg"],
        "envs": {"ORDER": "$ORDER envs"},
        "prepend_script": ["show() {", '  echo "$ORDER prepend"', "}"],
    }
    assert printed(lab, "show", resources) == " purge unload old load a b source:arg envs prepend\n"


@pytest.mark.parametrize("first", ["true", "false"])
def test_the_users_set_up_cannot_break_the_runner(lab, first):
    trap = f"trap '{lab.note('trapped')}' EXIT"
    resources = {"prepend_script": [trap, "sleep 0 & wait", "set -euCf -o pipefail; IFS=x; cd /; PATH=/nowhere"]}
    tasks = [Task(f"{first}; echo $UNSET >a.dat", name, backward_files=["*.dat"]) for name in "ab"]
    lab.run(tasks, {**ONE_JOB, **resources, "strategy": {"strict_shell": first == "true"}}, {"retry_count": 0})
    assert (lab.read("b/a.dat"), lab.ran()) == ("\n", {"trapped": 1})


def test_the_runner_hides_no_variable_and_keeps_pipefail(lab):
    envs = dict.fromkeys(["devices", "lanes", "i", "pid", "file", "status"], "mine")
    command = "echo $devices $lanes $i $pid $file $status; false | cat; echo $?"
    resources = {"envs": envs, "prepend_script": ["set -o pipefail"], "strategy": {"strict_shell": False}}
    assert printed(lab, command, resources).split() == ["mine"] * 6 + ["1"]


def test_task_timeout_does_not_go_by_a_clock_that_the_set_up_can_change(lab):
    resources = {"prepend_script": ["SECONDS=-1000"], "task_timeout": 500}
    assert printed(lab, "sleep 1.5; echo through", resources) == "through\n"


def test_a_plain_command_may_name_a_program_a_function_or_a_built_in(lab):
    commands = ["cat in > out", "tac in >out", "echo a > out", "cat in > out", "no-such-program >out"]
    tasks = [Task(command, lab.task(f"t{i}").task_work_path, ["in"], ["out"]) for i, command in enumerate(commands)]
    with pytest.raises(TasksFailedError, match="t4  exit 127"):
        lab.run(tasks, {**ONE_JOB, "prepend_script": ["tac() { printf mine; }"]}, {"retry_count": 0})
    assert [lab.read(f"t{i}/out") for i in range(4)] == ["t0", "mine", "a\n", "t3"]


def test_the_runner_works_without_the_clock_of_bash_5(lab):
    lab.run(lab.tasks(2), {**ONE_JOB, "custom_flags": ["unset EPOCHREALTIME; BASH_COMPAT=32"]}, {"retry_count": 0})
    (job,) = lab.state.jobs.values()
    assert [attempt.end % 1 for attempt in job.attempts.values()] == [0, 0]
    assert job.created - 2 <= job.exit.time <= job.closed + 2


def test_append_script_runs_in_the_job_root_only_after_success(lab):
    resources = {"append_script": [f"[ $PWD = $REMOTE_ROOT ] && {lab.note('appended')}", "exit 1"]}
    with pytest.raises(TasksFailedError):
        lab.run([lab.task("good"), lab.task("bad", "exit 1")], resources, {"retry_count": 0})
    assert lab.ran()["appended"] == 1


def test_command_substitution_in_envs_stays_text_with_a_warning(lab, caplog):
    assert printed(lab, 'echo "$A"', {"envs": {"A": "$(echo x) `echo y`"}}) == "$(echo x) `echo y`\n"
    assert "prepend_script" in caplog.text


def expanded(text):
    environment = {"PATH": os.environ["PATH"], "HOME": "/home/me", "SET": "a  *b"}
    script = f'value={expanding(text)}; printf %s "$value"'
    return subprocess.run(["bash", "-c", script], env=environment, capture_output=True, check=True).stdout.decode()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/x:$SET:${SET}z", "/x:a  *b:a  *bz"),
        ("${UNSET:-a 'b' $SET}/${SET:-no}", "a 'b' a  *b/a  *b"),
        ("${UNSET:-${SET}}", "a  *b"),
        ("~/x:~/y", "/home/me/x:~/y"),
        (r"\$SET $ $1 ${SET%b}", "$SET $ $1 ${SET%b}"),
    ],
)
def test_variables_and_a_leading_tilde_expand(text, expected):
    assert expanded(text) == expected


TEXT = st.text(
    st.sampled_from("'\"`\\$(){}[]*?!#&;|<>~ \t\r\n-=%") | st.characters(codec="utf-8", exclude_characters="\0")
)


@settings(max_examples=150)
@given(TEXT.filter(lambda text: not text.startswith("~")))
def test_any_value_arrives_unchanged_once_its_dollars_are_escaped(text):
    assert expanded(text.replace("$", r"\$")) == text


def test_a_locale_with_a_decimal_comma_does_not_hide_when_a_task_ran(lab):
    lab.run(lab.tasks(1), {"prepend_script": ["unset EPOCHREALTIME", "EPOCHREALTIME=1700000000,25"]})
    assert lab.state.listed[0].attempt[:2] == (1700000000.25, 1700000000.25)


def test_a_set_up_may_turn_on_keyword_arguments(lab):
    lab.run([lab.task("t")], {"prepend_script": ["set -k"]}, clean=False)
    (log,) = lab.remote.glob("*/work.*/t/log")
    assert (lab.read("t/out"), log.read_text()) == ("t", "")


def test_a_runner_that_ends_between_two_looks_of_its_watchdog_is_not_taken_for_a_cleaner(tmp_path):
    script = f"""{library.load("watchdog.sh")}
        _dp_tmp=$PWD/own; mkdir own; mkfifo own/wake; exec 193<>own/wake
        _dp_main_is_alive() {{ echo bye >&193; rm -r own; }}
        _dp_event() {{ echo "$1"; }}
        _dp_fetch_orders() {{ echo looked; }}
        _dp_run=$PWD _dp_watchdog"""
    assert subprocess.run(["bash", "-c", script], cwd=tmp_path, capture_output=True, text=True).stdout == "looked\n"


def test_a_task_that_ends_while_the_watchdog_writes_why_it_should_does_not_hang_its_job(lab, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(lab.shared))
    own = f"cd {lab.shared}/.dispatcher.*; until read -r _ _ tag <slot.0 && [ $tag ]; do sleep 0.1; done"
    assert printed(lab, f"({own}; : >why.$tag); echo done") == "done\n"
