"""What needs no real NFS to show. tests/sites/test_nfs.py has the rest."""

import os
import platform

import pytest

from dispatcher import ConfigError, Task
from dispatcher.errors import FileError
from dispatcher.helpers import folder_identity
from dispatcher.machines.shell import Shell


@pytest.fixture
def nodes(lab, monkeypatch):
    """Shell's jobs, each under a host name of its own, and with a `stat` that calls every disk NFS."""
    program = lab.shared / "bin/stat"
    program.parent.mkdir()
    program.write_text('#!/bin/sh\n[ "$1" = -f ] && exec echo nfs\nexec /usr/bin/stat "$@"\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}:{os.environ['PATH']}")
    monkeypatch.setattr(Shell, "is_one_host", False)
    lab.resources.update(max_jobs=0)
    begin = "_dp_say_that_it_has_begun() { HOSTNAME=node$$ _dp_begin; }"
    hooks = f'eval "_dp_begin() $(declare -f _dp_say_that_it_has_begun | tail -n +2)"; {begin}'
    monkeypatch.setattr(Shell, "_runner_hooks", lambda _: hooks)
    return lab


def meeting(lab, name, other, command):
    wait = f"touch {lab.shared}/{name}; {lab.gate(other)}"
    return Task(f"{wait}; {command}", name)


@pytest.mark.parametrize("outside", [False, True], ids=["record inside", "record root"])
@pytest.mark.parametrize("first_shows_birth", [False, True])
def test_a_host_that_sees_another_time_of_birth_adopts_the_jobs(lab, monkeypatch, first_shows_birth, outside):
    def log_in(shows_birth):
        monkeypatch.setattr(platform, "node", lambda: f"host-{shows_birth}")
        monkeypatch.setattr(folder_identity, "_birth", lambda _: (1, 2) if shows_birth else None)

    if outside:
        monkeypatch.setenv("HOME", str(lab.shared))
        monkeypatch.setenv("DISPATCHER_RECORD_ROOT", str(lab.root / "records"))
    tasks = lab.tasks(1, lab.gate())
    for shows_birth in (first_shows_birth, not first_shows_birth, not first_shows_birth):
        log_in(shows_birth)
        lab.run(tasks, exit_on_submit=True)
        lab.wait_for("t0")
    lab.open()
    log_in(first_shows_birth)
    lab.run(tasks)
    assert (lab.ran(), lab.read("t0/out")) == ({"t0": 1}, "t0")


def test_appends_from_several_jobs_are_refused_before_they_run(nodes):
    tasks = [nodes.task(name, f"echo {name} >>../all") for name in "ab"]
    with pytest.raises(ConfigError, match="several tasks add to all"):
        nodes.run(tasks, submission={"backward_common_files": ["all"]})
    assert not nodes.ran()
    nodes.run(tasks, {"group_size": 2}, submission={"backward_common_files": ["all"]})
    assert nodes.read("all") == "a\nb\n"


def test_appends_that_a_script_hides_are_no_result_unless_the_user_says_so(nodes):
    for name, other in ("ab", "ba"):
        nodes.write(f"{name}/add.sh", f"echo {name} >>../all; touch {nodes.shared}/{name}; {nodes.gate(other)}")
    tasks = [Task("sh add.sh", name, ["add.sh"]) for name in "ab"]
    with pytest.raises(FileError, match="several nodes wrote to all"):
        nodes.run(tasks, submission={"backward_common_files": ["all"]})
    nodes.run(tasks, submission={"backward_common_files": ["all"]}, on_change="keep")
    assert sorted(nodes.read("all").split()) == ["a", "b"]


def test_a_common_output_that_one_task_writes_beside_others_is_a_result(nodes):
    tasks = [meeting(nodes, "a", "b", f"seq 2 >../all; touch {nodes.shared}/c"), meeting(nodes, "b", "c", "true")]
    nodes.run(tasks, submission={"backward_common_files": ["all"]})
    assert nodes.read("all") == "1\n2\n"


def test_a_shared_log_gets_each_tasks_part_in_one_piece(nodes):
    def talking(name, other):
        return Task(f"echo {name}1; touch {nodes.shared}/{name}; {nodes.gate(other)}; echo {name}2", ".", [], [])

    nodes.run([talking("a", "b"), talking("b", "a")], machine={"context_type": "LazyLocal", "remote_root": None})
    assert nodes.read("log").split() in (["a1", "a2", "b1", "b2"], ["b1", "b2", "a1", "a2"])
