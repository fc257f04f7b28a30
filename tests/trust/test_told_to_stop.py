"""Exit code 0 is success only if nobody told the task to stop, and nothing is still writing its outputs."""

import os
import signal
import subprocess
import sys

import pytest

from dispatcher import Task, TasksFailedError
from tests.backends import schedulers
from tests.support.waiting import until
from tests.trust.habits import NO_RETRY, everywhere, leave_running

# Like a simulation: on a signal it saves what it has, and exits. Started again, it goes through.
PROGRAM = """
import os, signal, sys, time
NAMES = [signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU, signal.SIGINT, signal.SIGTERM]
ledger, code = sys.argv[1], int(sys.argv[2])
def note(word):
    with open(ledger, "a") as file:
        print(word, file=file)
def save(number, _):
    for name in NAMES:
        signal.signal(name, signal.SIG_IGN)
    time.sleep(0.5)
    open("out", "w").write("half")
    note(signal.Signals(number).name[3:])
    os._exit(code)
if os.path.exists("out"):
    open("out", "w").write("whole")
    sys.exit()
for name in NAMES:
    signal.signal(name, save)
note("ready")
while os.path.exists(ledger):
    time.sleep(0.1)
"""
# Every process of the task's own job, as a scheduler would.
CONTINUE = "kill -CONT $(pgrep -s 0) 2>/dev/null"


def saving_task(lab, code=0, launcher=""):
    (lab.shared / "program.py").write_text(PROGRAM)
    lab.resources["strategy"] = {"retry_from": "folder"}
    return lab.task("t", command=f"{launcher} {sys.executable} {lab.shared}/program.py {lab.ledger} {code}")


def assert_told(lab, tasks, cause, name, resources=None):
    with pytest.raises(TasksFailedError) as caught:
        lab.run(tasks, resources, NO_RETRY)
    assert ([each.cause for each in caught.value.failures], lab.ran()[name]) == ([cause], 1)
    assert not (lab.work / "t/out").exists()


def job_id(lab):
    return lab.record.tasks()[0].job_id


@pytest.mark.parametrize("name", ["USR1", "USR2", "XCPU", "INT"])
@pytest.mark.parametrize("code", [0, 3])
def test_a_warning_reaches_the_task_and_whatever_it_exits_with_is_the_jobs_end(slurm, name, code):
    tasks = [saving_task(slurm, code)]
    leave_running(slurm, tasks, "ready", machine=NO_RETRY)
    subprocess.run(["scancel", "--batch", f"--signal={int(signal.Signals['SIG' + name])}", job_id(slurm)], check=True)
    assert_told(slurm, tasks, "time limit", name)


@pytest.mark.parametrize("code", [0, 3])
def test_a_signal_that_reaches_only_the_steps_is_heard(steps, code):
    tasks = [saving_task(steps, code, "srun")]
    leave_running(steps, tasks, "ready", machine=NO_RETRY)
    subprocess.run(["scancel", "--signal=USR1", job_id(steps)], check=True)
    assert_told(steps, tasks, "time limit", "USR1")


def test_a_step_that_slurm_warns_of_its_time_limit_goes_on_in_the_next_job(steps):
    tasks = [saving_task(steps, launcher="srun")]
    steps.run(tasks, {"walltime": "1m", "custom_flags": ["#SBATCH --signal=USR1@55"]})
    assert (steps.read("t/out"), steps.ran()) == ("whole", {"t": 2, "ready": 1, "USR1": 1})


def test_a_signal_to_the_steps_costs_a_task_without_steps_nothing(steps):
    tasks = [steps.task("first", "srun true"), steps.task("plain", steps.gate())]
    leave_running(steps, tasks, "plain", resources={"group_size": 2})
    subprocess.run(["scancel", "--signal=USR1", job_id(steps)], check=True)
    steps.open()
    steps.run(tasks, {"group_size": 2}, NO_RETRY)
    assert steps.ran() == {"first": 1, "plain": 1}


def test_listening_takes_no_cpu_from_a_tasks_steps_and_keeps_the_users_prolog(steps):
    prolog = steps.shared / "prolog"
    prolog.write_text(f"#!/bin/sh\n{steps.note('prolog')}\n")
    prolog.chmod(0o755)
    task = steps.task("t", command="srun --exact --immediate=5 -n 2 cat in >out")
    steps.run([task], {"cpu_per_node": 2, "envs": {"SLURM_PROLOG": str(prolog)}}, NO_RETRY)
    assert (steps.read("t/out"), steps.ran()) == ("tt", {"t": 1, "prolog": 1})


def test_a_step_that_is_preempted_with_a_grace_time_spends_no_retry(steps):
    tasks = [saving_task(steps, launcher="srun")]
    driver = steps.drive(steps.file(tasks, {"queue_name": "main"}, NO_RETRY))
    steps.wait_for("ready")
    subprocess.run(["sbatch", "--partition=urgent", "--output=/dev/null", "--wrap=true"], check=True)
    assert driver.wait() == 0
    assert (steps.read("t/out"), steps.ran()) == ("whole", {"t": 2, "ready": 1, "TERM": 1})


def test_lsfs_warning_at_the_run_limit_gives_the_task_time_to_save(lab, monkeypatch):
    schedulers.configure(lab, monkeypatch, "LSF")
    tasks = [saving_task(lab)]
    leave_running(lab, tasks, "ready", machine=NO_RETRY)
    (lab.root / "scheduler/out-of-time").touch()
    assert_told(lab, tasks, "time limit", "USR2")


def test_lsfs_interrupt_on_bkill_is_no_success(lab, monkeypatch):
    schedulers.configure(lab, monkeypatch, "LSF")
    driver = lab.drive(lab.file([saving_task(lab)]))
    lab.wait_for("ready")
    subprocess.run(["bkill", until(lambda: job_id(lab))], check=True)
    assert (driver.wait(), lab.record.tasks()[0].state) == (1, "cancelled")
    assert (lab.ran(), (lab.work / "t/out").exists()) == ({"t": 1, "ready": 1, "INT": 1}, False)


def test_grid_engines_notice_before_a_kill_is_no_success(lab, monkeypatch):
    schedulers.configure(lab, monkeypatch, "SGE")
    tasks, resources = [saving_task(lab)], {"custom_flags": ["#$ -notify"]}
    leave_running(lab, tasks, "ready", resources=resources, machine=NO_RETRY)
    subprocess.run(["qdel", job_id(lab)], check=True)
    with pytest.raises(TasksFailedError):
        lab.run(tasks, resources, NO_RETRY)
    assert (lab.ran()["USR2"], (lab.work / "t/out").exists()) == (1, False)


def test_a_set_up_that_ignores_a_signal_is_heeded(slurm):
    tasks, resources = slurm.tasks(1, slurm.gate()), {"prepend_script": ["trap '' USR1"]}
    leave_running(slurm, tasks, "t0", resources=resources)
    subprocess.run(["scancel", "--batch", "--signal=USR1", job_id(slurm)], check=True)
    slurm.open()
    slurm.run(tasks, resources, NO_RETRY)
    assert slurm.ran() == {"t0": 1}


def is_gone(lab):
    try:
        with open(f"/proc/{int((lab.shared / 'pid').read_text())}/stat") as file:
            return file.read().rpartition(") ")[2][0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


@everywhere
@pytest.mark.parametrize(
    "work",
    [
        "{ echo begin; sleep 60; } >out",
        "while :; do echo more >>out; sleep 0.2; done",
        "timeout 60 sh -c 'echo begin; sleep 60' >out",
    ],
)
def test_a_task_whose_output_is_still_being_written_in_the_background_fails(held, work):
    task = held.task("t", command=f"{work} & echo $! >{held.shared}/pid; until [ -s out ]; do sleep 0.1; done")
    with pytest.raises(TasksFailedError, match="still running in the background"):
        held.run([task], machine=NO_RETRY)
    until(lambda: is_gone(held))


def test_a_helper_that_is_left_running_is_ended_and_its_task_is_named(lab, caplog):
    lab.run([lab.task("t", f"sleep 60 & echo $! >{lab.shared}/pid")])
    assert "task t left processes running in the background" in caplog.text
    assert lab.read("t/out") == "t"
    until(lambda: is_gone(lab))


def test_a_step_whose_background_work_was_killed_runs_again(lab):
    once = f"[ -e {lab.shared}/tried ] || {{ touch {lab.shared}/tried; exit 1; }}"
    writer = f"{lab.note('first')}; (echo half >out; {lab.gate()}; echo whole >out) &"
    reader = f"{once}; touch {lab.shared}/go; timeout 20 sh -c 'until grep -q whole out; do sleep 0.1; done'; true"
    lab.run([Task([writer, reader], "t", [], ["out"])])
    assert (lab.read("t/out"), lab.ran()) == ("whole\n", {"first": 2})


def test_a_step_whose_background_work_ended_by_itself_is_kept(lab):
    lab.resources["strategy"] = {"retry_from": "folder"}
    once = f"[ -e {lab.shared}/tried ] || {{ touch {lab.shared}/tried; exit 1; }}"
    writer = f"{lab.note('first')}; ({lab.gate()}; echo whole >out) &"
    lab.run([Task([writer, f"touch {lab.shared}/go; until [ -s out ]; do sleep 0.1; done; {once}"], "t", [], ["out"])])
    assert (lab.read("t/out"), lab.ran()) == ("whole\n", {"first": 1})


@pytest.mark.parametrize(
    ("first_attempt", "set_up"),
    [
        (f"{CONTINUE}; sleep 0.5; (sleep 0.3; kill -USR1 $PPID) &", []),
        ("sleep 1.1; (sleep 0.3; kill -USR1 $PPID) &", ["_dp_long_step=1 _dp_late_by=3"]),
    ],
    ids=["after SIGCONT", "after a long step"],
)
def test_a_task_that_ends_just_before_its_slot_is_signalled_has_not_finished(lab, first_attempt, set_up):
    lab.write("t/first", f"echo half >out; exec 195>&-; set -m; {first_attempt}")
    task = Task("bash first", "t", ["first"], ["out"])
    with pytest.raises(TasksFailedError, match="time limit"):
        lab.run([task], {"prepend_script": set_up}, NO_RETRY)
    assert not (lab.work / "t/out").exists()


def test_background_work_that_ends_because_the_job_is_stopped_is_no_success(lab):
    lab.write("t/first", "echo half >out; (sleep 0.1; kill -USR1 $PPID) &")
    with pytest.raises(TasksFailedError, match="time limit"):
        lab.run([Task("bash first", "t", ["first"], ["out"])], machine=NO_RETRY)
    assert not (lab.work / "t/out").exists()


def test_a_tee_that_ends_with_its_task_is_no_background_work(lab, caplog):
    lab.run([lab.task("t", command="exec > >(tee out); cat in")], machine=NO_RETRY)
    assert (lab.read("t/out"), "background" in caplog.text) == ("t", False)


def test_a_cancelled_job_whose_task_ignores_the_signal_leaves_no_temporary_folder(lab, monkeypatch):
    (lab.root / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(lab.root / "tmp"))
    leave_running(lab, [lab.task("t", f"trap '' TERM; {lab.note('deaf')}; {lab.gate()}")], "deaf")
    assert os.listdir(lab.root / "tmp")
    lab.cli("cancel", lab.work)
    until(lambda: not os.listdir(lab.root / "tmp"))


@pytest.mark.parametrize("pool", [False, True])
def test_a_job_that_is_only_continued_goes_on(lab, pool):
    tasks = lab.tasks(5, CONTINUE)
    lab.run(tasks, {"group_size": 0, "para_deg": 2, "pool": pool, "max_jobs": 1}, NO_RETRY)
    assert (lab.ran(), len(lab.state.jobs)) == ({f"t{i}": 1 for i in range(5)}, 1)
