"""Tasks with `cpus` and `gpus`, and Shell's share of its host."""

import os
import random

import pytest

from dispatcher import ConfigError, Task, TasksFailedError

ONE_JOB = {"group_size": 0, "cpu_per_node": 4}
either_way = pytest.mark.parametrize("pool", [False, True])


def task(lab, name, cpus=None, gpus=None, body="sleep 0.1", **more):
    """Notes its start and its end, with what it was told."""
    told = "$DISPATCHER_JOB:$DISPATCHER_CPUS:${CUDA_VISIBLE_DEVICES-none}"
    return Task(
        f"{lab.note(f'+{name}:{told}')}; {body}; {lab.note(f'-{name}:{told}')}", name, cpus=cpus, gpus=gpus, **more
    )


def moments(lab):
    """After each start: the tasks that were running, each with its job, CPUs and GPUs."""
    running = {}
    for line in lab.ledger.read_text().split():
        name, job, cpus, gpus = line[1:].split(":")
        if line[0] == "-":
            del running[name]
        else:
            running[name] = (job, int(cpus or 0), gpus.split(",") if gpus else [])
            yield dict(running)


def seen(lab, word):
    return f"until grep -q '^{word}:' {lab.ledger}; do sleep 0.05; done"


@either_way
def test_no_job_goes_over_and_no_gpu_has_two_users(lab, pool):
    chance = random.Random(1)
    shapes = [(chance.randint(1, 4), chance.choice([0, 0, 1, 2])) for _ in range(40)]
    tasks = [task(lab, f"t{i}", *shape, f"sleep 0.{chance.randint(1, 15):02}") for i, shape in enumerate(shapes)]
    envs = {"CUDA_VISIBLE_DEVICES": "5,GPU-a1,7"}
    lab.run(tasks, {**ONE_JOB, "group_size": 20, "gpu_per_node": 3, "pool": pool, "envs": envs})
    told, most = {}, 0
    for running in moments(lab):
        told.update({name: (cpus, len(gpus)) for name, (_, cpus, gpus) in running.items()})
        for job in {job for job, _, _ in running.values()}:
            here = [each for each in running.values() if each[0] == job]
            gpus = [gpu for _, _, of_task in here for gpu in of_task]
            assert sum(cpus for _, cpus, _ in here) <= 4
            assert len(gpus) == len(set(gpus)) and set(gpus) <= {"5", "GPU-a1", "7"}
            most = max(most, len(here))
    assert (told, most > 1) == ({f"t{i}": shape for i, shape in enumerate(shapes)}, True)
    assert lab.ran().total() == 80


@either_way
def test_a_wide_task_waits_only_for_those_that_had_started(lab, pool):
    tasks = [task(lab, "a", 1), task(lab, "b", 1, body="sleep 0.5"), task(lab, "wide", 4)]
    lab.run([*tasks, *(task(lab, f"n{i}", 1) for i in range(8))], {**ONE_JOB, "pool": pool})
    assert list(list(moments(lab))[2]) == ["wide"]


@either_way
def test_cpu_tasks_pass_gpu_tasks_that_wait(lab, pool):
    """The first GPU task ends only once three CPU tasks have run side by side."""
    on_gpu = [task(lab, f"g{i}", gpus=1, body=seen(lab, "-c0")) for i in range(5)]
    all_have_started = "; ".join(seen(lab, f"+{name}") for name in ("g0", "c0", "c1", "c2"))
    on_cpu = [task(lab, f"c{i}", 1, body=all_have_started) for i in range(3)]
    lab.run([*on_gpu, *on_cpu], {**ONE_JOB, "gpu_per_node": 1, "pool": pool, "task_timeout": 30}, {"retry_count": 0})
    assert max(map(len, moments(lab))) == 4


@pytest.mark.parametrize(("envs", "threads"), [({}, "3"), ({"OMP_NUM_THREADS": 1}, "1")])
def test_a_task_is_told_its_share(lab, monkeypatch, envs, threads):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    command = 'echo "$DISPATCHER_CPUS $OMP_NUM_THREADS [${CUDA_VISIBLE_DEVICES-all}]" >out'
    lab.run([Task(command, "t", [], ["out"], cpus=3)], {**ONE_JOB, "gpu_per_node": 2, "envs": envs})
    assert lab.read("t/out") == f"3 {threads} []\n"


@pytest.mark.parametrize(
    ("needs", "resources", "words"),
    [
        ({"cpus": 5}, {}, r"task 1 \(big\): it needs 5 CPUs, and fits no job, as cpu_per_node is 4"),
        ({"gpus": 1}, {}, "it needs 1 GPU, and fits no job, as gpu_per_node is 0"),
        ({"cpus": 3, "resources": {"cpu_per_node": 2}}, {}, "cpu_per_node is 2"),
        ({"cpus": 1}, {"number_node": 2}, "only on a job's first node"),
        ({"cpus": 0}, {}, "cpus: must be 1 or more"),
        ({"cpus": 1.5}, {}, "cpus: expected a whole number"),
        ({"expected_time": "soon"}, {}, "expected_time: expected a length of time"),
    ],
)
def test_a_task_that_fits_no_job_is_refused_before_anything_is_submitted(lab, needs, resources, words):
    with pytest.raises(ConfigError, match=words):
        lab.run([lab.task("fine"), Task("true", "big", **needs)], {**ONE_JOB, **resources})
    assert not (lab.work / ".dispatcher").exists()


def test_a_job_that_was_given_too_few_gpus_says_so(lab):
    resources = {**ONE_JOB, "gpu_per_node": 2, "envs": {"CUDA_VISIBLE_DEVICES": "0"}}
    with pytest.raises(TasksFailedError, match="a task needs 2 GPUs, and CUDA_VISIBLE_DEVICES gives this job 1"):
        lab.run([task(lab, "small", gpus=1), task(lab, "big", gpus=2)], resources, {"retry_count": 0})
    assert [each.state for each in lab.record.tasks()] == ["done", "failed"]


@pytest.mark.parametrize(
    ("cpus", "resources", "jobs"), [(None, {}, 12), (None, {"para_deg": 3}, 4), (2, {"cpu_per_node": 8}, 3)]
)
def test_without_a_group_size_a_job_gets_what_it_runs_at_once(lab, cpus, resources, jobs):
    tasks = [Task("true", f"t{i}", cpus=cpus) for i in range(12)]
    assert lab.submission(tasks, {"group_size": None, **resources}).plan().jobs == jobs


@pytest.mark.parametrize(("width", "max_jobs", "together"), [(2, None, 2), (3, None, 1), (9, None, 1), (9, 3, 3)])
def test_shell_jobs_together_use_no_more_cpus_than_the_host_has(lab, monkeypatch, width, max_jobs, together):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(4))
    company = "; ".join(seen(lab, f"+t{i}") for i in range(together))
    tasks = [task(lab, f"t{i}", body=f"{company}; sleep 0.3") for i in range(4)]
    lab.run(tasks, {"cpu_per_node": width, "max_jobs": max_jobs})
    assert max(map(len, moments(lab))) == together


@pytest.mark.parametrize("max_jobs", [None, 0, 2])
def test_shell_jobs_do_not_deal_out_the_same_gpus(lab, max_jobs):
    tasks = [task(lab, f"t{i}", gpus=1, body="sleep 0.3") for i in range(3)]
    lab.run(tasks, {"gpu_per_node": 1, "max_jobs": max_jobs})
    assert max(map(len, moments(lab))) == 1


def test_a_slot_that_waits_longer_than_the_users_tmout_stays(lab, monkeypatch):
    monkeypatch.setenv("TMOUT", "1")
    tasks = [Task(command, f"t{n}", cpus=2) for n, command in enumerate(["sleep 1.5", "true", "true"])]
    lab.run(tasks, {"cpu_per_node": 2, "group_size": 0})
    assert len(lab.state.jobs) == 1
