"""An open run that has a choice of machines."""

import pytest

from dispatcher import ConfigError, Machine, Resources, Submission, Task
from tests.several_machines import sites
from tests.several_machines.sites import desk

pytestmark = pytest.mark.timeout(90)


def opened(lab, count, strategy=None, **resources):
    machines = [desk(lab, name, **resources) for name in ("desk", "bench")[:count]]
    file = sites.file(lab, [Task("true", ".")], machines, {"strategy": strategy or {}})
    described = Submission.submission_from_json(file)
    described.belonging_tasks.clear()
    return described.open(check_interval=0.5)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("is_first", [True, False])
def test_a_task_that_is_cancelled_before_any_machine_has_it_is_marked_and_holds_up_nothing(lab, count, is_first):
    with opened(lab, count, {"allow_failure": True}) as run:
        if not is_first:
            run.submit(lab.task("a")).result()
        assert run._desk.ask(lambda: run.submit(lab.task("b")).cancel())  # Within one turn of the driver.
    assert lab.ran() == ({} if is_first else {"a": 1})
    assert lab.read("b/tag_failure_0") == "cancelled\n"


def test_two_kinds_of_task_keep_a_job_each_instead_of_displacing_each_other(lab):
    with opened(lab, 2, max_jobs=1) as run:
        for number, walltime in enumerate(["1h", "2h"] * 3):
            run.submit(Task("true", f"t{number}", resources={"walltime": walltime})).result()
    assert len(lab.state.jobs) == 2


@pytest.mark.parametrize(
    "small", [Resources(1, 1, 0), Resources(gpu_per_node=0), Resources.load_from_dict({"gpu_per_node": 0})]
)
def test_a_value_that_is_given_for_a_machine_counts_although_it_is_the_default(lab, small):
    first, second = (Machine.load_from_dict(desk(lab, name)["machine"]) for name in ("desk", "bench"))
    machines = [(first, small), (second, Resources(gpu_per_node=1))]
    with Submission(lab.work, machines=machines, resources=Resources(gpu_per_node=1)).open(check_interval=0.5) as run:
        with pytest.raises(ConfigError, match="gpu_per_node of 2, and this has 0"):
            run.submit(Task("true", "t", resources={"gpu_per_node": 2}))
        run.submit(Task("true", "t", gpus=1))
    assert sites.status(lab)["tasks"][0]["machine"] == "Shell#2"


@pytest.mark.parametrize("build", [lambda given: Resources(**given), Resources.load_from_dict])
def test_a_strategy_that_is_given_for_a_machine_counts_although_it_is_the_default(lab, build):
    lenient = build({"strategy": {"max_same_failures": 0, "allow_failure": False}})
    given = [{**desk(lab, name)["machine"], "retry_count": 3} for name in ("desk", "bench")]
    machines = [(Machine.load_from_dict(each), lenient) for each in given]
    third_time = f"echo >>{lab.shared}/tries; [ $(wc -l <{lab.shared}/tries) = 3 ]"
    resources = Resources(strategy={"max_same_failures": 2})
    with Submission(lab.work, machines=machines, resources=resources).open(check_interval=0.5) as run:
        run.submit(Task(third_time, "t")).result()
    assert (lab.shared / "tries").read_text() == "\n" * 3
