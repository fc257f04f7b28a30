"""Jobs of several nodes, through the hooks that a scheduler gives. Here a node is a process with another host name."""

from collections import Counter

import pytest

from dispatcher import Task, TasksFailedError
from dispatcher.machines.shell import Shell
from tests.support.waiting import until

HOOKS = """
_dp_list_other_nodes() { echo second third; }
_dp_run_on_node() { NODE=$1 exec "$BASH" "$2"; }
HOSTNAME=${NODE:-$HOSTNAME}; export NODE=${NODE:-first} NODE_PID=$$
"""


@pytest.fixture(params=[False, True], ids=["alone", "pool"])
def nodes(lab, monkeypatch, request):
    monkeypatch.setattr(Shell, "spreads_tasks", True)
    monkeypatch.setattr(Shell, "_runner_hooks", lambda _: HOOKS)
    lab.resources.update(number_node=3, cpu_per_node=2, group_size=0, pool=request.param)
    return lab


def tasks_that_meet(lab, count, then="true", **share):
    """The first six wait for each other."""
    meet = f"until [ $(wc -l <{lab.ledger}) -ge 6 ]; do sleep 0.05; done"
    command = f"{meet}; {then}; echo $NODE $SET_UP $CUDA_VISIBLE_DEVICES >out"
    return [Task(f"{lab.note(f't{i}')}; {command}", f"t{i}", [], ["out"], cpus=1, **share) for i in range(count)]


def test_every_node_runs_the_set_up_and_its_share_of_the_tasks(nodes):
    resources = {
        "gpu_per_node": 2,
        "prepend_script": ["echo chatter; SET_UP=$NODE"],
        "append_script": [nodes.note("end")],
    }
    nodes.run(tasks_that_meet(nodes, 6, gpus=1), resources)
    places = sorted(nodes.read(f"t{i}/out").split() for i in range(6))
    assert places == [[node, node, gpu] for node in ("first", "second", "third") for gpu in "01"]
    assert nodes.ran() == Counter(["end", *(f"t{i}" for i in range(6))]) and len(nodes.state.jobs) == 1


def test_a_failure_on_another_node_is_told_with_that_node_and_its_words(nodes):
    tasks = tasks_that_meet(nodes, 6, "if [ $NODE = third ]; then echo broken >&2; exit 7; fi")
    with pytest.raises(TasksFailedError) as raised:
        nodes.run(tasks, {"append_script": [nodes.note("end")]}, {"retry_count": 0})
    assert [(each.host, each.exit_code, each.stderr.strip()) for each in raised.value.failures] == [
        ("third", 7, "broken")
    ] * 2
    assert "end" not in nodes.ran()


def test_a_node_that_dies_costs_only_its_own_tasks_and_no_retry(nodes):
    die = f"if [ $NODE = third ] && [ $DISPATCHER_ATTEMPT = 1 ]; then kill -KILL $NODE_PID || :; {nodes.gate()}; fi"
    nodes.run(tasks_that_meet(nodes, 10, die), machine={"retry_count": 0})
    assert sorted(nodes.ran().values()) == [1] * 8 + [2] * 2


def test_a_task_does_not_begin_if_word_of_its_start_is_lost_with_the_node(nodes, monkeypatch):
    link = """
_dp_run_on_node() {
    while read -r line; do
        [[ $line == 'event start '* ]] && sleep 1 && return
        echo "$line"
    done 187<&0 < <(NODE=$1 exec "$BASH" "$2" <&187)
}
"""
    monkeypatch.setattr(Shell, "_runner_hooks", lambda _: HOOKS + link)
    tasks = [Task(f"{nodes.note('$NODE')}; sleep 1; touch out", f"t{i}", [], ["out"], cpus=2) for i in range(3)]
    nodes.run(tasks, machine={"retry_count": 0})
    assert (nodes.ran(), len(nodes.state.jobs) > 1) == ({"first": 3}, True)


def test_a_node_whose_set_up_fails_takes_no_tasks(nodes, caplog):
    tasks = [Task("sleep 0.6; echo $NODE >out", f"t{i}", [], ["out"], cpus=2) for i in range(8)]
    nodes.run(tasks, {"prepend_script": ["[ $NODE != second ]"]}, {"retry_count": 0})
    assert {nodes.read(f"t{i}/out").strip() for i in range(8)} == {"first", "third"}
    assert "the node second takes no tasks" in caplog.text


def test_a_cancel_stops_the_tasks_on_every_node(nodes):
    listen = f"trap '{nodes.note('told')}; exit' TERM; {nodes.note('listening')}; {nodes.gate()}"
    nodes.run(tasks_that_meet(nodes, 6, listen), exit_on_submit=True)
    nodes.wait_for(*["listening"] * 6)
    nodes.record.cancel()
    until(lambda: nodes.ran()["told"] == 6)


def test_a_bad_node_does_not_eat_the_pool(nodes):
    command = f"if [ $NODE = third ]; then {nodes.note('bad$DISPATCHER_ATTEMPT')}; exit 1; fi; sleep 0.3; touch out"
    nodes.run([Task(command, f"t{i}", [], ["out"], cpus=1) for i in range(40)], {"pool": True, "max_jobs": 1})
    assert 5 <= nodes.ran()["bad1"] <= 14
