"""Slurm with several nodes, accounting and a second cluster; and the newest Slurm."""

import os
import subprocess

import pytest

from dispatcher import ChangeError, RemoteError, TasksFailedError
from dispatcher.model import Cause, JobRef, Run
from tests.backends.sites import configure
from tests.machines.test_slurm import calls, slurm_says, wrap
from tests.support import services
from tests.support.waiting import until

pytestmark = pytest.mark.site


@pytest.fixture(params=["slurm-accounting", "slurm-new"])
def either(lab, monkeypatch, request):
    return configure(lab, monkeypatch, request.param)


@pytest.fixture
def multi(lab, monkeypatch):
    return configure(lab, monkeypatch, "slurm-accounting")


def log_in_to_the_other_cluster(monkeypatch):
    here = services.programs_of(services.SITES / "slurm-accounting")
    monkeypatch.setenv("PATH", f"{here.replace('/multi/', '/other/')}:{os.environ['PATH']}")


def wait_until_forgotten(job):
    until(lambda: subprocess.run(["squeue", "-t", "all", "-j", job], capture_output=True).returncode, timeout=180)


def test_a_task_can_use_two_nodes_and_a_hidden_partition(either):
    task = either.task("t", command="srun printenv SLURMD_NODENAME | sort -u | wc -l >out")
    either.run([task], {"number_node": 2})
    either.run([either.task("hidden", "sleep 3")], {"queue_name": "secret"}, {"filesystem_grace": 1})
    assert (either.read("t/out"), either.ran()) == ("2\n", {"t": 1, "hidden": 1})


def test_a_cancel_stays_one_after_the_job_is_forgotten(either):
    tasks = either.tasks(1, either.gate())
    (job,) = either.run(tasks, exit_on_submit=True).belonging_jobs
    either.wait_for("t0")
    slurm_says("scancel", job.job_id)
    wait_until_forgotten(job.job_id)

    def poll():
        either.run(tasks, machine={"filesystem_grace": 1}, exit_on_submit=True)

    with pytest.raises(TasksFailedError, match="cancelled"):
        until(poll)
    assert either.ran() == {"t0": 1}


def test_a_step_that_saves_when_preempted_has_not_finished(either):
    saved = either.shared / "saved"  # Not in its folder, as the retry starts afresh.
    first_time = (
        f"[ -e {saved} ] || srun bash -c 'trap \": >{saved}; exit 0\" TERM; {either.note('step')}; sleep 99 & wait'"
    )
    task = either.task("t", first_time)
    driver = either.drive(either.file([task], {"queue_name": "low", "custom_flags": ["#SBATCH --no-requeue"]}))
    either.wait_for("step")
    slurm_says("sbatch", "-p", "high", "-o", "/dev/null", "--wrap", "true")
    assert (driver.wait(), either.ran()) == (0, {"t": 2, "step": 1})


def test_accounting_has_the_cause_and_the_memory_of_a_forgotten_job(multi):
    hog = "text=$(head -c 60000000 /dev/zero | tr '\\0' x); sleep 3"
    flags = {"custom_flags": ["#SBATCH --output=/dev/null"]}  # So that no log can tell.
    tasks = [multi.task("t", f"{hog}; scontrol update job=$SLURM_JOB_ID EndTime=now+1; {multi.gate()}")]
    (job,) = multi.run(tasks, {"walltime": "5m", **flags}, {"retry_count": 0}, exit_on_submit=True).belonging_jobs
    wait_until_forgotten(job.job_id)
    with pytest.raises(TasksFailedError, match="time limit"):
        multi.run(tasks, {"walltime": "5m", **flags}, {"retry_count": 0})
    (recorded,) = multi.state.jobs.values()
    assert (recorded.cause, recorded.peak_memory > 50) == (Cause.TIME_LIMIT, True)
    of_long_ago = JobRef(Run("another", multi.root), "n", "n", 0, 1, "", job.job_id)
    assert multi.load_machine().query([of_long_ago]) == {}


def test_a_limit_of_no_jobs_is_not_waited_for(multi):
    for change in ("add qos none set MaxSubmitJobsPerUser=0", "modify user root set qos+=none"):
        subprocess.run(["sacctmgr", "-i", *change.split()], capture_output=True)
    # The other tests' jobs are this user's too.
    only_ours = f"""ours() {{ squeue "$@" | grep -e '^scope' -e {multi.remote}; :; }}; ours"""
    with pytest.raises(RemoteError, match=r"(?s)QOSMaxSubmitJobPerUserLimit.*You have no job there"):
        multi.run(multi.tasks(3), {"custom_flags": ["#SBATCH --qos=none"]}, {"commands": {"status": only_ours}})


@pytest.mark.parametrize("variable", ["SBATCH_CLUSTERS", "SLURM_CLUSTERS"])
def test_a_job_that_a_variable_sends_to_another_cluster_is_followed_and_cancelled_there(multi, monkeypatch, variable):
    monkeypatch.setenv(variable, "other")
    wrap(multi, cancel='scancel "$@"')
    tasks = multi.tasks(1, f"{multi.note('$SLURM_CLUSTER_NAME')}; {multi.gate()}")
    for _ in range(2):
        multi.run(tasks, machine={"filesystem_grace": 0}, exit_on_submit=True)
        multi.wait_for("other")
    number = multi.record.tasks()[0].job_id.partition(";")[0]
    multi.record.cancel()
    # Not its last state: a job that sees its tasks revoked may exit before scancel arrives.
    option = "-M other " if variable == "SBATCH_CLUSTERS" else ""  # scancel reads the other variable itself.
    assert set(calls(multi, "cancel")) == {option + number}
    until(lambda: number not in slurm_says("squeue", "-M", "other", "-h", "-o", "%i").split())
    assert multi.ran() == {"t0": 1, "other": 1}


def test_the_configs_cluster_beats_the_variables(multi, monkeypatch):
    for variable in ("SBATCH_CLUSTERS", "SLURM_CLUSTERS"):
        monkeypatch.setenv(variable, "other")
    multi.run([multi.task("t", command="echo $SLURM_CLUSTER_NAME >out")], {"custom_flags": ["#SBATCH -M multi"]})
    assert multi.read("t/out") == "multi\n"


@pytest.mark.parametrize("context", ["Local", "LazyLocal"])
def test_two_clusters_that_share_a_disk_are_two_machines(multi, monkeypatch, context):
    multi.machine["context_type"] = context
    stay = f"trap '{multi.note('stopped')}; exit' TERM; [ $SLURM_CLUSTER_NAME = other ] || {multi.gate()}"
    tasks = multi.tasks(1, f"{multi.note('$SLURM_CLUSTER_NAME')}; {stay}")
    multi.run(tasks, exit_on_submit=True)
    multi.wait_for("multi")
    log_in_to_the_other_cluster(monkeypatch)
    for attempt in (lambda: multi.run(tasks), multi.record.cancel):
        with pytest.raises(ChangeError, match="live on the cluster multi, and this is other"):
            attempt()
    multi.run(tasks, on_change="rerun")
    multi.wait_for("stopped")
    assert multi.ran() == {"t0": 2, "multi": 1, "stopped": 1, "other": 1}


def test_what_one_cluster_has_finished_is_kept_on_the_other(multi, monkeypatch):
    tasks = multi.tasks(2, multi.note("$SLURM_CLUSTER_NAME"))
    (job,) = multi.run(tasks[:1], exit_on_submit=True).belonging_jobs
    until(lambda: not slurm_says("squeue", "-h", "-j", job.job_id))
    log_in_to_the_other_cluster(monkeypatch)
    multi.run(tasks)
    assert multi.ran() == {"t0": 1, "t1": 1, "multi": 1, "other": 1}
