"""A script with an open run, on the real Slurm over SSH."""

import signal
import subprocess
import sys

import pytest

from tests.backends.shell_and_slurm import configure
from tests.support.waiting import until

SCRIPT = """
import sys
from dispatcher import Submission

described = Submission.submission_from_json(sys.argv[1])
with Submission(described.work_base, described.machine, described.resources).open(check_interval=0.5) as run:
    for task in described.belonging_tasks:
        print(run.submit(task).result().name, flush=True)
"""


@pytest.fixture
def cluster(lab):
    return configure(lab, "Slurm", "SSH")


def start(lab, tasks, **resources):
    command = [sys.executable, "-c", SCRIPT, lab.file(tasks, resources)]
    lab.processes.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
    return lab.processes[-1]


@pytest.mark.timeout(120)
def test_six_tasks_in_a_row_run_once_each_in_few_jobs_though_the_script_is_killed_at_the_fourth(cluster):
    tasks = [cluster.task(f"t{i}", cluster.gate() * (i == 3)) for i in range(6)]
    first = start(cluster, tasks)
    cluster.wait_for("t3")
    first.kill()
    assert first.wait() == -signal.SIGKILL
    second = start(cluster, tasks)
    assert [second.stdout.readline() for _ in range(3)] == ["t0\n", "t1\n", "t2\n"]
    cluster.open()
    assert (second.stdout.read(), second.wait()) == ("t3\nt4\nt5\n", 0)
    assert cluster.ran() == {f"t{i}": 1 for i in range(6)}
    assert len(cluster.state.jobs) <= 3
    assert cluster.live_jobs() == []


@pytest.mark.timeout(120)
def test_the_jobs_of_a_killed_script_leave_by_themselves(cluster):
    script = start(cluster, [cluster.task("t", cluster.gate())], linger=2)
    cluster.wait_for("t")
    script.kill()
    cluster.open()
    until(lambda: not cluster.live_jobs())
    assert cluster.finished() == 1
