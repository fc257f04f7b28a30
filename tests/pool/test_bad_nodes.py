"""Telling a bad node from bad tasks."""

import pytest

from dispatcher import Resources, TasksFailedError
from dispatcher.engine.request import resources_for
from dispatcher.engine.rules import pools
from dispatcher.model import Launch, Run
from dispatcher.record.rows import JobState
from dispatcher.record.state import Pool
from dispatcher.record.values import Raised

POOL = {"pool": True, "group_size": None, "max_jobs": 2}


def test_tasks_that_fail_everywhere_get_their_retries_and_no_more(lab):
    resources = {**POOL, "strategy": {"max_initial_failures": 0}}
    with pytest.raises(TasksFailedError, match="30 of 30 tasks failed"):
        lab.run(lab.tasks(30, "exit 1"), resources, {"retry_count": 1})
    assert set(lab.ran().values()) == {2}
    assert len(lab.state.jobs) < 12  # Giving up after every five would take twelve.


def test_a_broken_command_stops_the_run_early(lab):
    with pytest.raises(TasksFailedError, match="max_initial_failures"):
        lab.run(lab.tasks(300, "exit 1"), POOL, {"retry_count": 1})
    assert len(lab.ran()) < 100


def test_a_few_bad_tasks_among_good_ones_are_charged_as_ever(lab):
    tasks = [lab.task(f"t{i}", "exit 1" if i % 7 == 0 else "") for i in range(21)]
    with pytest.raises(TasksFailedError, match="3 of 21 tasks failed"):
        lab.run(tasks, POOL, {"retry_count": 1})
    assert lab.ran() == {f"t{i}": 2 if i % 7 == 0 else 1 for i in range(21)}


def test_a_job_whose_set_up_fails_costs_its_tasks_nothing_while_another_runs_them(lab):
    broken = f'[ "$_dp_element" = 0 ] || {{ {lab.gate("started")}; exit 1; }}'
    tasks = [lab.task("t0", f"touch {lab.shared}/started; sleep 2"), *lab.tasks(6)[1:]]
    lab.run(tasks, {**POOL, "prepend_script": [broken]}, {"retry_count": 0})
    assert set(lab.ran().values()) == {1}


def job(host, began, last_success=None, gave_up=False):
    fields = dict.fromkeys(("name", "run", "launch", "scope"), "") | dict.fromkeys(
        ("replicated", "heeds_recalls"), False
    )
    made = JobState(**fields, element=0, size=1, raised=Raised(), members=[], created=0, since=0)
    made.host, made.began, made.last_success, made.gave_up_on = host, began, last_success, f"n-{host}" * gave_up
    return made


@pytest.mark.parametrize(
    ("jobs", "avoided"),
    [
        ([job("a", 1, gave_up=True), job("b", 1, 5)], ("n-a",)),
        ([job("a", 1, 3, gave_up=True), job("b", 1, 5)], ("n-a",)),
        ([job("a", 1, gave_up=True)], ()),  # It may be the only node.
        ([job("a", 1, gave_up=True), job("b", 1, 5), job("a", 2, 6)], ()),  # It has worked since.
        ([job("a", 1, 2, gave_up=True), job("b", 1, 5, gave_up=True)], ()),  # None would be left.
        ([job("a b", 1, gave_up=True), job("b", 1, 5)], ()),
    ],
)
def test_a_node_is_avoided_only_if_another_is_known_to_work(jobs, avoided):
    assert pools.nodes_to_avoid(Pool("p", jobs=jobs)) == avoided


def test_schedulers_are_told_which_nodes_to_avoid(lab):
    def launch(machine, *flags):
        resources = resources_for(machine, Resources(custom_flags=flags))
        return Launch(Run("r", lab.work), "t", {"j": ()}, resources, avoid=("n1", "n2"))

    slurm, grid_engine, lsf = (lab.load_machine(batch_type=name) for name in ("Slurm", "SGE", "LSF"))
    assert " --exclude=n1,n2 " in slurm.submit_command(launch(slurm), "s")
    assert " --exclude='x[1-3],n1,n2' " in slurm.submit_command(launch(slurm, "#SBATCH -x x[1-3]"), "s")
    assert "--exclude" not in slurm.submit_command(launch(slurm, "#SBATCH -w n1"), "s")
    assert "#$ -l h=!n1&!n2" in grid_engine.directives(launch(grid_engine))
    assert "#BSUB -R \"select[hname!='n1' && hname!='n2']\"" in lsf.directives(launch(lsf))
