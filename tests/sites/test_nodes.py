"""Parallel programs on a Slurm that has several nodes and schedules memory. MPI runs only in that Slurm's namespace."""

import os
import signal
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from dispatcher import Task, TasksFailedError
from tests.backends.sites import configure
from tests.machines.test_slurm import slurm_says
from tests.support import services
from tests.support.waiting import until

pytestmark = pytest.mark.site

MELT = """units lj
lattice fcc 0.8442
region box block 0 5 0 5 0 5
create_box 1 box
create_atoms 1 box
mass 1 1.0
velocity all create 3.0 87287 loop geom
pair_style lj/cut 2.5
pair_coeff 1 1 1.0 1.0
fix 1 all nve
run 100
print "$(etotal:%.6f)" file energy
"""
AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": 1, "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1}
ON_LOOPBACK = {"OMPI_MCA_oob_tcp_if_include": "lo", "OMPI_MCA_btl": "self,vader", "OMPI_MCA_pml": "ob1"}


@pytest.fixture(params=["slurm-nodes", "slurm-new"])
def either(lab, monkeypatch, request):
    return configure(lab, monkeypatch, request.param)


@pytest.fixture
def nodes(lab, monkeypatch):
    return configure(lab, monkeypatch, "slurm-nodes")


def meet(lab, count):
    return f"{lab.note('here')}; until [ $(grep -c here {lab.ledger}) -ge {count} ]; do sleep 0.1; done"


def job(nodes, **more):
    return {"number_node": nodes, "cpu_per_node": 4, "group_size": 0, "task_timeout": 90, **more}


@pytest.mark.parametrize("srun", ["srun", "/usr/bin/srun"])
@pytest.mark.parametrize("count", [1, 3])
def test_a_bare_srun_starts_the_tasks_ranks_on_its_node_gpu_and_memory(either, count, srun):
    where = "echo $SLURMD_NODENAME $CUDA_VISIBLE_DEVICES $SLURM_MEM_PER_NODE"
    command = f"{where} >task; {srun} sh -c '{meet(either, 4 * count)}; {where} $OMP_NUM_THREADS' >ranks"
    tasks = [Task(command, f"t{i}", [], ["task", "ranks"], cpus=2, gpus=1) for i in range(2 * count)]
    either.run(tasks, job(count, gpu_per_node=2, memory="2000M"), {"retry_count": 0})
    places = [either.read(f"t{i}/task").strip() for i in range(2 * count)]
    hosts = [either.state.job_of(task).host_of(task.attempt) for task in either.state.listed]
    assert hosts == [each.split()[0] for each in places]
    assert len(set(places)) == 2 * count and all(each.endswith(" 1000") for each in places)
    assert [either.read(f"t{i}/ranks") for i in range(2 * count)] == [f"{each} 1\n" * 2 for each in places]


RANKS = {"--exact --gres=gpu:1": 2, "--exclusive -G 1": 2, "-c 2": 1, "-n1 -c1 -l": 1, "--ntasks-per-node=1": 1, "": 2}


@pytest.mark.parametrize("gpu_line", [None, "#SBATCH --gpus-per-task=1"])
def test_an_srun_keeps_to_its_tasks_gpu_whatever_it_asks_for(either, gpu_line):
    def task(number, options):
        rank = f"{meet(either, sum(RANKS.values()))}; echo $CUDA_VISIBLE_DEVICES >>ranks"
        command = f"echo $CUDA_VISIBLE_DEVICES >task; srun {options} sh -c '{rank}'"
        return Task(command, f"t{number}", [], ["task", "ranks"], cpus=2, gpus=1)

    resources = job(3, gpu_per_node=4, kwargs={"custom_gpu_line": gpu_line})
    either.run([task(*each) for each in enumerate(RANKS)], resources, {"retry_count": 0})
    for number, count in enumerate(RANKS.values()):
        assert either.read(f"t{number}/ranks") == either.read(f"t{number}/task") * count != "\n" * count


def test_ranks_divide_their_tasks_gpus(either):
    task = Task("srun --gpus-per-task 1 printenv CUDA_VISIBLE_DEVICES | sort >out", "t", [], ["out"], cpus=2, gpus=2)
    either.run([task], job(1, gpu_per_node=4), {"retry_count": 0})
    assert len(set(either.read("t/out").split()) & set("0123")) == 2


@pytest.mark.parametrize(("resources", "share"), [({}, {"cpus": 2}), ({"para_deg": 2}, {})], ids=str)
def test_sruns_that_ask_for_cpus_of_their_own_run_side_by_side(either, resources, share):
    command = f"srun --exclusive -c 2 sh -c '{meet(either, 2)}; echo $SLURM_CPUS_PER_TASK' >out"
    tasks = [Task(command, name, [], ["out"], **share) for name in "ab"]
    either.run(tasks, job(1, memory="2000M", **resources), {"retry_count": 0})
    assert either.read("a/out") == "2\n"


def test_append_script_has_the_whole_job(nodes):
    nodes.run([Task("true", "t", cpus=1)], job(2, append_script=[f"srun sh -c '{nodes.note('$SLURMD_NODENAME')}'"]))
    assert list(nodes.ran().values()) == [4, 4]


def test_what_envs_sets_wins(either):
    tasks = [Task("srun printenv OMP_NUM_THREADS >out", name, [], ["out"], cpus=2) for name in "ab"]
    either.run(tasks, job(1, envs={"SLURM_NTASKS": 1, "SLURM_NPROCS": 1, "OMP_NUM_THREADS": 3}))
    assert either.read("a/out") == "3\n"


def test_a_job_that_exports_nothing_still_uses_its_nodes(either):
    tasks = [Task(f"{meet(either, 2)}; srun printenv MINE >out", name, [], ["out"], cpus=4) for name in "ab"]
    either.run(tasks, job(2, envs={"MINE": "set"}, custom_flags=["#SBATCH --export=NONE"]), {"retry_count": 0})
    assert either.read("a/out") == either.read("b/out") == "set\n" * 4


def test_mpirun_keeps_to_its_tasks_node_and_binds_no_rank_to_the_first_cores(nodes):
    allowed = "grep Cpus_allowed_list /proc/self/status"
    command = (
        f"{meet(nodes, 4)}; echo $SLURMD_NODENAME $({allowed}) >task; "
        f"mpirun -n $DISPATCHER_CPUS sh -c 'echo $SLURMD_NODENAME $({allowed})' >ranks; "
        "mpirun lmp -in melt -log none >said"
    )
    for i in range(4):
        nodes.write(f"t{i}/melt", MELT)
    tasks = [Task(command, f"t{i}", ["melt"], ["task", "ranks", "said", "energy"], cpus=2) for i in range(4)]
    nodes.run(
        tasks,
        job(2, envs={**AS_ROOT, **ON_LOOPBACK, "OMPI_MCA_mpi_yield_when_idle": 1, "OMP_NUM_THREADS": 1}),
        {"retry_count": 0},
    )
    for i in range(4):
        assert nodes.read(f"t{i}/ranks") == nodes.read(f"t{i}/task") * 2
        assert "with 2 MPI tasks" in nodes.read(f"t{i}/said")
        assert float(nodes.read(f"t{i}/energy")) == pytest.approx(-2.28, abs=0.02)


def test_the_time_limit_warning_reaches_tasks_on_every_node(nodes):
    command = f"[ -e saved ] || {{ trap 'touch saved; exit 1' USR1; {nodes.gate()}; }}; {nodes.note('went-on')}"
    tasks = [Task(command, f"t{i}", [], [], cpus=4, checkpoint_files=["saved"]) for i in range(3)]
    nodes.run(tasks, job(3, walltime="1m", warn_before="50s"), {"retry_count": 0})
    assert nodes.ran() == {"went-on": 3}


def test_a_requeued_job_of_several_nodes_repeats_only_what_was_running(nodes):
    tasks = [Task(f"{nodes.note(f't{i}')}; {nodes.gate() if i > 2 else 'sleep 2'}", f"t{i}", cpus=4) for i in range(6)]
    (submitted,) = nodes.run(tasks, job(3, pool=True), exit_on_submit=True).belonging_jobs
    nodes.wait_for(*(f"t{i}" for i in range(6)))
    slurm_says("scontrol", "requeue", submitted.job_id)
    until(lambda: "PENDING" in slurm_says("squeue", "-h", "-j", submitted.job_id, "-o", "%T"))
    nodes.open()
    slurm_says("scontrol", "update", f"JobId={submitted.job_id}", "StartTime=now+3")  # Sooner, it has no credential.
    nodes.run(tasks, job(3, pool=True), {"retry_count": 0})
    assert [nodes.ran()[f"t{i}"] for i in range(6)] == [1, 1, 1, 2, 2, 2]


def test_a_node_that_goes_down_costs_only_its_own_tasks(nodes):
    home = Path(services.programs_of(services.SITES / "slurm-nodes")).parent
    command = f"{nodes.note('$SLURMD_NODENAME')}; {nodes.gate()}"
    tasks, resources = [Task(command, f"t{i}", cpus=1) for i in range(6)], job(2, cpu_per_node=2, queue_name="frail")
    driver = nodes.drive(nodes.file(tasks, {**resources, "pool": True}, {"retry_count": 0}))
    nodes.wait_for("n5", "n5", "n6", "n6")
    try:
        os.kill(int((home / "n6.pid").read_text()), signal.SIGKILL)
        slurm_says("scontrol", "update", "NodeName=n6", "State=DOWN", "Reason=test")
        until(lambda: any(task.failure for task in nodes.state.listed))
        assert {task.failure.cause.value for task in nodes.state.listed if task.failure} == {"node failure"}
        nodes.open()
    finally:
        subprocess.run(["slurmd", "-N", "n6"], check=True)
    assert driver.wait(120) == 0, driver.stdout.read()
    assert Counter(task.attempts for task in nodes.state.listed) == {1: 4, 2: 2}


def test_a_request_that_is_over_a_limit_for_each_node_is_not_waited_for(lab, monkeypatch):
    configure(lab, monkeypatch, "slurm-accounting")
    subprocess.run(["sacctmgr", "-i", "add", "qos", "narrow", "MaxTRESPerNode=cpu=2"], check=False)
    slurm_says("sacctmgr", "-i", "modify", "user", "root", "set", "qos+=narrow")
    with pytest.raises(TasksFailedError, match="QOSMaxCpuPerNode"):
        lab.run(lab.tasks(1), {"cpu_per_node": 4, "custom_flags": ["#SBATCH --qos=narrow"]}, {"filesystem_grace": 1})
