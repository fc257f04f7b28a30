"""The command-line schedulers at work: Grid Engine for real, the others against stand-ins."""

import subprocess

import pytest

from dispatcher import RemoteError, Resources, Task, TasksFailedError
from dispatcher.model import JobRef, Run
from tests.backends.schedulers import PROGRAMS, configure
from tests.support.waiting import until

# A name of the user's, an array of the indices 2 and 3, the variable with the index, and an output file.
FLAGS = {
    "SGE": (["#$ -N mine", "#$ -h"], "#$ -t 2-3", "SGE_TASK_ID", "#$ -o"),
    "PBS": (["#PBS -N mine"], "#PBS -J 2-3", "PBS_ARRAY_INDEX", "#PBS -o"),
    "Torque": (["#PBS -N mine"], "#PBS -t 2-3", "PBS_ARRAYID", "#PBS -o"),
    "LSF": (["#BSUB -J mine", "#BSUB -Jd 'my words'"], '#BSUB -J "mine[2-3]"', "LSB_JOBINDEX", "#BSUB -o"),
    "JH_UniScheduler": (["#JSUB -J mine"], "#JSUB -J mine[2-3]", "JH_ARRAY_JOBINDEX", "#JSUB -o"),
    "Fugaku": (["#PJM -N mine", "#PJM --comment hi"], "#PJM --bulk --sparam 2-3", "PJM_BULKNUM", "#PJM -o"),
}
every = pytest.mark.parametrize("kind", FLAGS)


@pytest.fixture
def cluster(lab, monkeypatch, kind):
    return configure(lab, monkeypatch, kind)


def submitter(kind):
    return PROGRAMS.get(kind, "qsub").split()[0]


def only_attempt(lab):
    (attempt,) = lab.state.jobs.values()
    return attempt


@every
def test_a_queued_job_under_the_users_name_is_adopted_after_a_lost_reply(cluster, kind):
    hold = cluster.root / ("unused" if kind == "SGE" else "scheduler/hold")
    hold.touch()  # It cannot start, so no claim gives it away.
    tasks, resources = cluster.tasks(1), {"custom_flags": FLAGS[kind][0]}
    machine = {"commands": {"submit": f'lose() {{ {submitter(kind)} "$@" >/dev/null; return 141; }}; lose'}}
    cluster.run(tasks, resources, machine, exit_on_submit=True)
    attempt = only_attempt(cluster)
    assert attempt.id and not cluster.ran()
    assert f"mine ({attempt.launch})" in [job.name for job in cluster.load_machine().list_jobs()]
    hold.unlink()
    if kind == "SGE":
        subprocess.run(["qrls", attempt.id], check=True)
    cluster.run(tasks, resources)
    assert cluster.ran() == {"t0": 1}
    assert only_attempt(cluster).id.split(".")[0] == attempt.id.split(".")[0]


@every
def test_a_users_array_runs_each_task_in_every_element(cluster, kind):
    _, flag, index, _ = FLAGS[kind]
    task = cluster.task("t", cluster.note(f"element${index}"))
    cluster.run([task], {"custom_flags": [flag]})
    assert cluster.ran() == {"t": 2, "element2": 1, "element3": 1}
    assert cluster.read("t/out") == "t"


@pytest.mark.parametrize(("kind", "history"), [*((kind, True) for kind in FLAGS), ("PBS", False)])
def test_a_users_array_fails_if_any_element_does(cluster, kind, history):
    if not history:
        (cluster.root / "scheduler/no-history").touch()
    _, flag, index, _ = FLAGS[kind]
    with pytest.raises(TasksFailedError):
        cluster.run([cluster.task("t", f"[ ${index} = 2 ] || exit 5")], {"custom_flags": [flag]}, {"retry_count": 0})
    assert cluster.ran() == {"t": 2}


@every
def test_a_users_output_flag_gets_the_jobs_output(cluster, kind):
    file = cluster.shared / "mine.out"
    cluster.run(cluster.tasks(1), {"custom_flags": [f"{FLAGS[kind][3]} {file}"], "prepend_script": ["echo hello"]})
    until(lambda: file.exists() and "hello" in file.read_text())


@every
def test_an_unknown_queue_stops_the_run_at_once_with_the_schedulers_words(cluster):
    with pytest.raises(RemoteError, match=r"(?i)unknown queue|No such queue|rscgrp is disabled") as caught:
        cluster.run(cluster.tasks(1), {"queue_name": "nowhere"})
    assert type(caught.value) is RemoteError


@pytest.mark.parametrize("kind", ["PBS", "LSF", "Fugaku"])
def test_a_full_queue_is_filled_as_it_empties(cluster):
    (cluster.root / "scheduler/limit").write_text("1")
    cluster.run(cluster.tasks(2, "sleep 0.5"))
    assert cluster.ran() == {"t0": 1, "t1": 1}


@pytest.mark.parametrize(("kind", "limit"), [("SGE", "16s"), ("PBS", "3s"), ("Torque", "3s"), ("Fugaku", "3s")])
def test_the_time_limit_is_named(cluster, limit):
    with pytest.raises(TasksFailedError) as caught:
        cluster.run(cluster.tasks(1, cluster.gate()), {"walltime": limit}, {"retry_count": 0})
    assert caught.value.failures[0].cause == "time limit"


@every
def test_forgotten_jobs_are_no_error_and_greetings_no_obstacle(cluster, kind):
    programs = PROGRAMS.get(kind, "qsub qstat qdel").replace("jctrl", "jctrl_kill").split()
    noisy = [f"echo 1 new message; echo Welcome >&2; {program.replace('_', ' ')}" for program in programs]
    commands = dict(zip(("submit", "status", "cancel"), noisy, strict=True))
    tasks = cluster.tasks(1, cluster.gate())
    cluster.run(tasks, machine={"commands": commands}, exit_on_submit=True)
    cluster.wait_for("t0")
    machine = cluster.load_machine(commands=commands)
    live = JobRef(Run("r", cluster.work), "live", "live", 0, 1, "", only_attempt(cluster).id)
    jobs = [live._replace(name="old", id="9999999"), live]
    assert list(machine.query(jobs)) == ["live"]
    machine.cancel(jobs)
    until(lambda: not cluster.live_jobs())
    machine.cancel(jobs)


@pytest.mark.parametrize("kind", ["SGE"])
def test_a_job_in_grid_engines_error_state_is_deleted_and_its_reason_shown(cluster):
    with pytest.raises(TasksFailedError, match="can't open output file"):
        cluster.run(
            cluster.tasks(1), {"custom_flags": ["#$ -o /no/such/file"]}, {"retry_count": 0, "filesystem_grace": 1}
        )
    until(lambda: not cluster.live_jobs())


@pytest.mark.parametrize("kind", ["SGE"])
def test_grid_engine_takes_the_portable_keys_from_a_folder_with_spaces(cluster):
    task = cluster.task("t", command='echo "$NSLOTS $QUEUE $SGE_ACCOUNT $(ulimit -v)" >out')
    resources = {"cpu_per_node": 2, "queue_name": "all.q", "account": "lab", "memory": "4G", "walltime": "1h"}
    cluster.run([task], resources, {"remote_root": str(cluster.remote / "a b")})
    assert cluster.read("t/out") == f"2 all.q lab {4 << 20}\n"


def test_a_users_array_that_cannot_write_its_claim_has_not_succeeded(lab, monkeypatch):
    configure(lab, monkeypatch, "PBS")
    flags = ["#PBS -J 1-2", "trap '' XFSZ; ulimit -f 0"]  # Like a full quota.
    with pytest.raises(TasksFailedError):
        lab.run([Task(lab.note("x"), "t")], {"custom_flags": flags}, {"filesystem_grace": 1, "retry_count": 0})
    assert not lab.ran()


@pytest.mark.parametrize(("flag", "seconds"), [("h_rt=1:00:00", 3570), ("mem=1G,h_rt=600", 570)])
def test_grid_engine_jobs_stop_themselves_before_a_users_own_limit(lab, flag, seconds):
    resources = Resources(custom_flags=[f"#$ -l {flag}"])
    assert lab.load_machine(batch_type="SGE").script_walltime(resources) == seconds


@pytest.mark.parametrize("kind", ["PBS"])
@pytest.mark.parametrize("flags", [[], ["#PBS -l mem=1gb"], ["#PBS -l nodes=2:ppn=2"]])
def test_pbs_gives_a_rank_for_each_cpu_on_nodes_of_their_own(cluster, flags, monkeypatch):
    monkeypatch.setenv("PBS_DPREFIX", "#OTHER")
    task = cluster.task("t", command="cat $PBS_NODEFILE >out")
    cluster.run([task], {"number_node": 2, "cpu_per_node": 2, "memory": "1G", "custom_flags": flags})
    assert cluster.read("t/out").split() == ["node0", "node0", "node1", "node1"]


@pytest.mark.parametrize("kind", ["PBS"])
def test_a_limit_of_no_jobs_at_all_is_not_waited_for(cluster):
    (cluster.root / "scheduler/limit").write_text("0")
    with pytest.raises(RemoteError, match=r"(?s)per-user limit.*You have no job there"):
        cluster.run(cluster.tasks(2))


@pytest.mark.parametrize("kind", ["PBS"])
def test_a_limit_that_the_users_other_jobs_have_reached_is_waited_for(cluster):
    (cluster.root / "scheduler/limit").write_text("1")
    (cluster.root / "other.sh").write_text("#!/bin/bash\nsleep 5\n")
    subprocess.run(["qsub", "other.sh"], cwd=cluster.root, check=True, capture_output=True)
    cluster.run(cluster.tasks(1))
    assert cluster.ran() == {"t0": 1}


@pytest.mark.parametrize("kind", ["PBS"])
def test_a_job_that_may_never_start_is_waited_for_until_the_request_is_mended(cluster, caplog):
    (cluster.root / "scheduler/hold").touch()
    doubt = r"""doubt() { qstat "$@" | sed 's/job_state = Q/&\n    comment = Can Never Run: no ncpus/'; }; doubt"""
    tasks, machine = cluster.tasks(1), {"commands": {"status": doubt}, "filesystem_grace": 0}
    for _ in range(3):
        cluster.run(tasks, {"cpu_per_node": 99}, machine, exit_on_submit=True)
    first = only_attempt(cluster)
    assert (first.closed, caplog.text.count("may never start")) == (None, 1)
    cluster.run(tasks, {"cpu_per_node": 9}, machine, exit_on_submit=True)
    assert [job.allocation.cpus for job in cluster.state.live.values()] == [9]
    (cluster.root / "scheduler/hold").unlink()
    cluster.run(tasks, {"cpu_per_node": 9}, {"retry_count": 0})
    assert cluster.ran() == {"t0": 1}


@pytest.mark.parametrize("kind", ["PBS"])
def test_threads_are_those_of_a_share_or_of_one_rank(cluster):
    tasks = [Task("echo $OMP_NUM_THREADS >out", name, [], ["out"], cpus=cpus) for name, cpus in (("a", 2), ("b", None))]
    cluster.run(tasks, {"cpu_per_node": 8})
    assert (cluster.read("a/out"), cluster.read("b/out")) == ("2\n", "1\n")
