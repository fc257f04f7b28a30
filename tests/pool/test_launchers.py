"""A task's part of its job reaches its programs. tests/sites/test_nodes.py has srun and MPI on several nodes."""

import pytest

from dispatcher import Task, TasksFailedError

COUNTS = "echo $OMP_NUM_THREADS $MKL_NUM_THREADS $OPENBLAS_NUM_THREADS >out"


@pytest.mark.parametrize(
    ("resources", "share", "expected"),
    [
        ({}, {"cpus": 2}, "2 2 1"),
        ({"para_deg": 2}, {}, "4 4 1"),
        ({}, {}, "8 8 1"),
        ({"envs": {"OMP_NUM_THREADS": 8}, "prepend_script": ["export MKL_NUM_THREADS=5"]}, {"cpus": 2}, "8 5 1"),
    ],
    ids=str,
)
def test_a_thread_count_of_the_whole_job_is_not_a_tasks(lab, monkeypatch, resources, share, expected):
    for name, count in (("OMP", "8"), ("MKL", "8"), ("OPENBLAS", "1")):
        monkeypatch.setenv(f"{name}_NUM_THREADS", count)
    lab.run(
        [Task(COUNTS, name, [], ["out"], **share) for name in "ab"], {"cpu_per_node": 8, "group_size": 2, **resources}
    )
    assert lab.read("a/out").strip() == expected


def test_envs_reach_a_step_of_a_job_that_exports_nothing(slurm):
    resources = {"envs": {"MINE": "set"}, "custom_flags": ["#SBATCH --export=NONE"]}
    slurm.run([slurm.task("t", command="srun /usr/bin/printenv MINE >out")], resources)
    assert slurm.read("t/out") == "set\n"


@pytest.mark.parametrize(
    ("resources", "share"),
    [({}, {"cpus": 2, "gpus": 1}), ({"strategy": {"if_cuda_multi_devices": True}}, {})],
    ids=["shares", "a slot for each GPU"],
)
def test_bare_sruns_run_side_by_side_on_their_tasks_gpus(slurm, resources, share):
    def task(name, other):
        rank = f"touch {slurm.shared}/{name}; {slurm.gate(other)}; echo $CUDA_VISIBLE_DEVICES"
        return Task(f"echo $CUDA_VISIBLE_DEVICES >out; srun sh -c '{rank}' >>out", name, [], ["out"], **share)

    job = {"cpu_per_node": 4, "gpu_per_node": 2, "group_size": 2, "task_timeout": 60}
    slurm.run([task("a", "b"), task("b", "a")], {**job, **resources}, {"retry_count": 0})
    first, second = (slurm.read(f"{name}/out").split() for name in "ab")
    assert (first, second) == ([first[0]] * 3, [second[0]] * 3) and first != second


def test_an_srun_in_the_background_fails_its_task_and_is_ended(slurm):
    rank = f"echo 1 >out; echo $$ >{slurm.shared}/rank; {slurm.gate()}; echo 2 >>out"
    first = Task(f"srun sh -c '{rank}' & {slurm.gate('rank')}", "a", [], ["out"])
    second = Task(f"sleep 1; kill -0 $(cat {slurm.shared}/rank) || touch gone", "b", [], ["gone"])
    with pytest.raises(TasksFailedError) as raised:
        slurm.run([first, second], {"group_size": 2}, {"retry_count": 0})
    assert [(each.name, each.cause) for each in raised.value.failures] == [("a", "still running in the background")]
