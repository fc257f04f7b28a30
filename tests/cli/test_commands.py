"""The installed commands, as subprocesses, against the real Slurm."""

import contextlib
import csv
import io
import json
import os
import pty
import select
import subprocess

import pytest

from dispatcher import Task, __version__
from tests.backends.shell_and_slurm import configure
from tests.contexts.test_ssh import with_password
from tests.standins import ssh_server
from tests.support.waiting import until

NASTY = "=x<script>\x1b[31m[red]"


@pytest.fixture
def cluster(lab):
    return configure(lab, "Slurm", "SSH")


def status(lab, *more):
    return json.loads(lab.cli("status", "work", "--json", *more).stdout)["runs"][0]


def snapshot(lab):
    return {path: path.stat().st_mtime_ns for path in lab.root.rglob("*") if path.is_file() and path.suffix != ".beat"}


def test_a_second_terminal_sees_and_steers_a_live_driver(cluster):
    lab = cluster
    tasks = [lab.task("good"), lab.task("bad", "echo Lost atoms >&2; exit 7"), lab.task("slow", f"seq 3; {lab.gate()}")]
    driver = lab.drive(lab.file(tasks, None, {"retry_count": 0}))
    lab.wait_for("good", "bad", "slow")
    until(
        lambda: (seen := lab.record.status())["counts"]["done"] and seen["failures"] and seen["failures"][0]["example"]
    )
    text = lab.cli("status", "work").stdout
    for expected in (
        f"the driver is pid {driver.pid}",
        "1/3 done, 1 failed, 1 running",
        "1 x exit 7: bad",
        "Lost atoms",
    ):
        assert expected in text
    assert lab.cli("logs", "work", "slow", "--tail", "2").stdout == "2\n3\n"
    assert lab.cli("logs", "work", "bad").stderr == "Lost atoms\n"
    silent = lab.cli("logs", "work", "slow", "--job")
    assert (silent.stdout, silent.stderr) == ("", "dispatcher: there is no job output for slow\n")
    assert "did you mean 'slow'" in lab.cli("logs", "work", "slwo", status=2).stderr
    assert lab.cli("fetch", "work").stdout == "fetched 0 results\n"
    assert "another driver" in lab.cli("clean", "work", status=3).stderr
    job = status(lab)["tasks"][2]["job_id"]
    assert job in [
        each["id"] for each in json.loads(lab.cli("queue", "submission.json", "--state", "running", "--json").stdout)
    ]
    assert lab.cli("queue", "submission.json", "--name", "no such *").stdout == "no jobs\n"
    watcher = lab.start("status", "work", "--watch")
    assert "running" in watcher.stdout.readline()
    assert lab.cli("cancel", "work").stdout == "cancelled 1 job\n"
    assert (driver.wait(), watcher.wait()) == (4, 0)
    assert "work: cancelled" in watcher.stdout.read()
    until(lambda: not lab.live_jobs())
    assert lab.ran() == {"good": 1, "bad": 1, "slow": 1}


def test_after_the_driver_has_gone_the_record_is_enough(cluster):
    lab = cluster
    tasks = [lab.task("t0", f"echo one; {lab.gate()}; echo two"), lab.task("t1", lab.gate("later"))]
    lab.cli("run", lab.file(tasks), "--exit-on-submit").check_returncode()
    (lab.root / "submission.json").unlink()
    lab.wait_for("t0", "t1")
    assert "jobs may be alive" in lab.cli("clean", "work", status=3).stderr
    follower = lab.start("logs", "work", "t0", "--follow")
    assert follower.stdout.readline() == "one\n"
    lab.open()
    assert (follower.stdout.read(), follower.wait()) == ("two\n", 0)
    record = lab.record.path.read_bytes()
    assert (status(lab)["driver"], status(lab, "--refresh")["counts"]["collecting"]) == (None, 1)
    assert lab.record.path.read_bytes() == record
    assert "1 result not home yet" in lab.cli("clean", "work", status=3).stderr
    assert (lab.cli("fetch", "work").stdout, lab.read("t0/out")) == ("fetched 1 result\n", "t0")
    lab.open("later")
    lab.cli("resume", "work", "--no-clean")
    assert (lab.read("t1/out"), status(lab)["state"], len(lab.remote_runs())) == ("t1", "complete", 1)
    assert "nothing to resume" in lab.cli("resume", "work").stderr
    lab.cli("clean", "work")
    assert (lab.remote_runs(), lab.ran()) == ([], {"t0": 1, "t1": 1})


def test_clean_can_be_forced(cluster):
    cluster.run(cluster.tasks(1, cluster.gate()), exit_on_submit=True)
    cluster.wait_for("t0")
    cluster.cli("clean", "work", "--force")
    until(lambda: not cluster.live_jobs())
    assert not cluster.remote_runs()


def test_plan_says_why_and_changes_nothing(slurm):
    tasks = [*slurm.tasks(2), slurm.task("slow", slurm.gate())]
    assert "3 tasks: 3 to run; 3 jobs to submit" in slurm.cli("plan", slurm.file(tasks)).stdout
    assert not (slurm.work / ".dispatcher").exists()
    until(lambda: slurm.run(tasks, exit_on_submit=True) and len(slurm.live_jobs()) == 1 and len(slurm.state.live) == 1)
    slurm.wait_for("slow")
    slurm.write("t1/in", "edited")
    file = slurm.file([*tasks, slurm.task("t2")], {"walltime": "2h"})
    before = snapshot(slurm)
    assert slurm.cli("plan", file).stdout.splitlines()[:-1] == [
        "run     t1: in changed",
        "run     t2: new",
        "keep    t0: finished",
        "adopt   slow: its job is alive",
        "send    8 B of inputs",
    ]
    script = slurm.cli("plan", file, "--script").stdout
    assert "#SBATCH --time=02:00:00" in script
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)
    assert snapshot(slurm) == before


def test_run_takes_globs_separate_files_and_rerun(lab):
    lab.tasks(2)
    task = {"command": f"{lab.note('{name}')}; echo $A >out", "task_work_path": "t*", "backward_files": "out"}
    (lab.root / "s.yaml").write_text(f"work_base: work\ntask_list: [{json.dumps(task)}]")
    (lab.root / "m.json").write_text(json.dumps(lab.machine))
    (lab.root / "r.yaml").write_text("group_size: 2\nenvs: {A: b}")
    for more in ([], [], ["--rerun", "--no-clean"]):
        done = lab.cli("run", "s.yaml", "--machine", "m.json", "--resources", "r.yaml", *more)
    assert (lab.ran(), lab.read("t1/out"), len(lab.remote_runs())) == ({"t0": 2, "t1": 2}, "b\n", 1)
    assert "\x1b" not in done.stderr and "\r" not in done.stderr


def test_exit_statuses_differ_and_a_mistake_shows_no_traceback(lab):
    assert "1 of 1 task failed" in lab.cli("run", lab.file([lab.task("bad", "exit 1")]), status=1).stderr
    for arguments in (
        ["run", "absent.json"],
        ["run", lab.file([Task("x", "t", ["absent"])])],
        ["status", "remote"],
        ["init", "slrum"],
    ):
        error = lab.cli(*arguments, status=2).stderr
        assert error.startswith("dispatcher: error: ") and len(error.splitlines()) == 1
    assert "Traceback" in lab.cli("--debug", "run", "absent.json", status=1).stderr


def test_version_completion_schema_init_and_a_closed_pipe(lab):
    assert __version__ in lab.cli("--version").stdout
    assert "_DISPATCHER_COMPLETE" in lab.cli("completion", "bash").stdout
    completing = {"_DISPATCHER_COMPLETE": "bash_complete", "COMP_WORDS": "dispatcher re", "COMP_CWORD": "1"}
    assert lab.cli(env={**os.environ, **completing}).stdout.split() == ["plain,report", "plain,resume", "plain,retry"]
    assert "command" in json.loads(lab.cli("schema", "task").stdout)["required"]
    lab.cli("init", "-o", "s.yaml")
    assert "File exists" in lab.cli("init", "-o", "s.yaml", status=2).stderr
    lab.cli("run", "s.yaml")
    reading_end, writing_end = os.pipe()
    os.close(reading_end)
    closed = lab.start("schema", stdout=writing_end, stderr=subprocess.PIPE)
    os.close(writing_end)
    assert (closed.stderr.read(), closed.wait()) == ("", 141)


@pytest.mark.parametrize(
    ("machine", "resources", "step", "words"),
    [
        ({}, {}, None, "its result came home"),
        ({"remote_profile": {"username": "nobody"}}, {}, "connect", "Permission denied"),
        ({"remote_root": "/etc"}, {}, "write", "Permission denied"),
        ({"commands": {"status": "no-squeue"}}, {}, "scheduler", "not found"),
        ({}, {"queue_name": "nowhere"}, "job", "invalid partition"),
        ({}, {"module_list": ["vasp"]}, "job", "module load vasp failed"),
    ],
)
def test_check_says_which_step_failed(cluster, machine, resources, step, words):
    profile = {**cluster.machine["remote_profile"], **machine.get("remote_profile", {})}
    file = cluster.file([], resources, {**machine, "remote_profile": profile})
    output = cluster.cli("check", file, status=3 if step else 0).stdout
    assert words in output
    assert [line.split()[1] for line in output.splitlines() if line.startswith("FAILED")] == [step] * bool(step)
    assert not [*cluster.remote.iterdir(), *cluster.root.glob("dispatcher-check-*")]


def test_metrics_as_a_table_csv_and_json(lab):
    tasks = [
        Task("echo loss=9; echo 'loss: -1.5e-3 acc=nan'", "a", [], ["log"], task_name=NASTY),
        Task("echo val_loss=1", "b", [], ["log"]),
    ]
    lab.run(tasks)
    rows = list(csv.reader(io.StringIO(lab.cli("metrics", "work", "loss", "--csv").stdout)))
    assert rows == [["task", "state", "loss"], ["'=x<script>\\x1b[31m[red]", "done", "-0.0015"], ["b", "done", ""]]
    values = [row["values"] for row in json.loads(lab.cli("metrics", "work", "loss", "acc", "--json").stdout)]
    assert values == [{"loss": -0.0015, "acc": "nan"}, {"loss": None, "acc": None}]
    assert lab.cli("metrics", "work", "loss").stdout.splitlines()[2].split() == ["b", "done"]


@contextlib.contextmanager
def terminal(lab, *arguments, **environment):
    """Yields the process, and a function that types, and gives all that the terminal has been sent."""
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "120", **environment}
    process = lab.start(*arguments, stdin=theirs, stdout=theirs, stderr=theirs, env=environment, start_new_session=True)
    os.close(theirs)
    received = bytearray()

    def screen(typed=""):
        os.write(ours, typed.encode())
        with contextlib.suppress(OSError):
            while select.select([ours], [], [], 0)[0]:
                received.extend(os.read(ours, 1 << 16))
        return received.decode(errors="replace")

    yield process, screen
    os.close(ours)


def test_a_terminal_gets_live_counts_a_rate_and_the_reason_for_waiting(slurm):
    tasks = [slurm.task("t0"), slurm.task("t1", slurm.gate())]
    tasks[1].expected_time = "1h"
    file = slurm.file(tasks, {"custom_flags": ["#SBATCH --hold"]})
    with terminal(slurm, "run", file, "--check-interval", "0.5") as (driver, screen):
        until(lambda: "2 jobs: PENDING (JobHeldUser)" in screen())
        assert "0/2 done, 2 waiting" in screen() and " left" not in screen()
        subprocess.run(["scontrol", "release", slurm.record.tasks()[0].job_id.partition("_")[0]], check=True)
        until(lambda: all(words in screen() for words in ("1/2 done, 1 running", "tasks/", " left", "B moved")))
        slurm.open()
        until(lambda: screen() and driver.poll() == 0)
        assert "\x1b[?25h" in screen()  # The cursor is back.


def test_names_and_logs_cannot_steer_a_terminal_and_no_color_is_heeded(lab):
    lab.cli("run", lab.file([Task(r"printf '\033]0;title\a' >&2; exit 1", "t", task_name=NASTY)]), status=1)
    for arguments in (["status", "work", "--tasks"], ["logs", "work", "t"]):
        with terminal(lab, *arguments, NO_COLOR="1") as (process, screen):
            until(lambda: screen() and process.poll() == 0)
            assert "\\x1b]0;title" in screen() and "\x1b" not in screen()


def test_a_command_that_works_from_the_record_asks_a_terminal_for_the_password(lab):
    with contextlib.closing(ssh_server.Server()) as server:
        with_password(lab, server)
        lab.run(lab.tasks(1, lab.gate()), exit_on_submit=True)
        with terminal(lab, "cancel", "work") as (process, screen):
            until(lambda: "password (or set $DISPATCHER_PASSWORD)" in screen())
            screen(f"{ssh_server.PASSWORD}\n")
            until(lambda: screen() and process.poll() == 0)
            assert "cancelled 1 job" in screen() and ssh_server.PASSWORD not in screen()


def test_a_missing_output_is_quoted_for_people_and_plain_in_json(lab):
    file = lab.file([Task("true", "t", [], ["results"])], machine={"retry_count": 0})
    assert "t  missing output 'results' after 1 attempt" in lab.cli("run", file, status=1).stderr
    assert "1 x missing output 'results': t" in lab.cli("status", "work").stdout
    assert lab.record.status()["failures"][0]["cause"] == "missing output results"
