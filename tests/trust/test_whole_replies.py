"""A reply counts only if it is whole, clocks do not go back, and the runner keeps its own files."""

import contextlib
import resource
import subprocess
import sys
import tempfile

import pytest

from dispatcher import TasksFailedError
from dispatcher.contexts.local import LocalContext
from tests.machines.test_slurm import calls, slurm_says, wrap
from tests.support.waiting import until
from tests.trust.habits import NO_RETRY, leave_running


@contextlib.contextmanager
def full_disk(folder):
    folder.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256k", "none", folder], capture_output=True).returncode:
        pytest.skip("needs the right to mount")
    try:
        subprocess.run(["dd", "if=/dev/zero", f"of={folder}/filler"], capture_output=True)
        yield str(folder)
    finally:
        subprocess.run(["umount", "-l", folder], check=True)


def test_a_full_temporary_folder_cuts_no_reply_short(slurm, monkeypatch):
    tasks = slurm.tasks(2, slurm.gate())
    leave_running(slurm, tasks, "t0", "t1")
    others = 'for i in {1..300}; do echo "job|9$i$i|COMPLETED|None|debug|other|/other.sh"; done'
    wrap(slurm, status=f'{others}; squeue "$@"; ((n < 3)) || touch {slurm.shared}/go')
    with full_disk(slurm.root / "tmp") as folder:
        monkeypatch.setenv("TMPDIR", folder)
        monkeypatch.setattr(tempfile, "tempdir", folder)
        slurm.run(tasks, machine={"filesystem_grace": 0})
    assert slurm.ran() == {"t0": 1, "t1": 1}
    assert len(calls(slurm, "status")) >= 3


def test_a_listing_without_its_end_mark_gives_up_no_job(slurm, monkeypatch):
    tasks = slurm.tasks(2, slurm.gate())
    leave_running(slurm, tasks, "t0", "t1")
    whole, cuts = LocalContext.execute, []

    def cut(self, script, *arguments, **more):
        done = whole(self, script, *arguments, **more)
        if "squeue" not in script or len(cuts) >= 3:
            return done
        cuts.append(script)
        if len(cuts) == 3:
            slurm.open()
        return done._replace(out=b"")

    monkeypatch.setattr(LocalContext, "execute", cut)
    slurm.run(tasks, machine={"filesystem_grace": 0})
    assert (slurm.ran(), len(cuts)) == ({"t0": 1, "t1": 1}, 3)


def test_a_time_out_holds_with_a_full_temporary_folder_on_the_node(lab, monkeypatch):
    with full_disk(lab.root / "tmp") as folder:
        monkeypatch.setenv("TMPDIR", folder)
        with pytest.raises(TasksFailedError, match="task timeout"):
            lab.run(lab.tasks(1, lab.gate()), {"task_timeout": 1}, NO_RETRY)


def test_a_time_out_holds_after_a_task_has_emptied_the_temporary_folder(lab, monkeypatch, caplog):
    (lab.root / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(lab.root / "tmp"))
    tasks = [lab.task("tidy", f"find {lab.root}/tmp -mindepth 1 -delete || :; {lab.gate()}"), lab.task("next")]
    with pytest.raises(TasksFailedError, match=r"(?s)1 of 2.*tidy  task timeout"):
        lab.run(tasks, {"task_timeout": 2, "group_size": 2}, NO_RETRY)
    assert lab.read("next/out") == "next"
    assert "something removed the runner's own files" in caplog.text


def test_a_clock_that_is_set_back_does_not_stall_the_driver(lab):
    script = (
        "import os, sys, time; from dispatcher.cli import main; real = time.time\n"
        f"time.time = lambda: real() - 3600 * os.path.exists('{lab.shared}/go')\n"
        "main()"
    )
    file = lab.file(lab.tasks(3, lab.gate()), {"max_jobs": 1})
    lab.processes.append(subprocess.Popen([sys.executable, "-c", script, "run", file, "--check-interval", "0.5"]))
    lab.wait_for("t0")
    lab.open()
    assert (lab.processes[0].wait(90), lab.ran()) == (0, {"t0": 1, "t1": 1, "t2": 1})


def test_too_few_open_files_are_named(lab):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))

    done = lab.cli("run", lab.file(lab.tasks(1), machine=NO_RETRY), status=1, preexec_fn=limit)
    assert "a job needs 256 open files, and ulimit -n allows 128" in done.stderr


def test_a_queued_job_gets_past_a_purge_of_empty_folders(slurm):
    tasks = slurm.tasks(1)
    slurm.run(tasks, {"custom_flags": ["#SBATCH --hold"]}, exit_on_submit=True)
    subprocess.run(["find", slurm.remote, "-mindepth", "1", "-type", "d", "-empty", "-delete"], check=True)
    slurm_says("scontrol", "release", slurm.record.tasks()[0].job_id)
    slurm.run(tasks, machine=NO_RETRY)
    assert (slurm.read("t0/out"), len(slurm.state.jobs)) == ("t0", 1)


def test_a_driver_waits_for_a_command_that_holds_the_record(slurm):
    wrap(slurm, status=f'[ -e {slurm.shared}/slow ] && rm {slurm.shared}/slow && sleep 4; squeue "$@"')
    file = slurm.file(slurm.tasks(1, slurm.gate()))
    slurm.cli("run", file, "--exit-on-submit")
    (slurm.shared / "slow").touch()
    fetch = slurm.start("fetch", slurm.work)
    until(lambda: not (slurm.shared / "slow").exists())
    slurm.cli("run", file, "--exit-on-submit")
    assert fetch.wait() == 0


def test_check_refuses_a_disk_on_which_two_can_create_one_file(lab, monkeypatch):
    def create(context, run, names, content):
        context.write(run, dict.fromkeys(names, content))
        return context.read(run, dict.fromkeys(names, 0))

    monkeypatch.setattr(type(lab.load_machine().context), "create", create)
    last = lab.load_machine().check()[-1]
    assert (last.name, last.passed) == ("write", False) and "created twice" in last.detail
