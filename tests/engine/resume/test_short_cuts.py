"""The short cuts for a task that has not changed decide as the rules themselves would."""

import copy
import os
import random
import time
from unittest import mock

import pytest

from dispatcher import Task
from dispatcher.engine.resume import decisions, matching, scan
from tests.backends.shell_and_slurm import configure


def edit_keeping_size_and_time(path):
    status = path.stat()
    path.write_bytes(path.read_bytes().swapcase())
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


CHANGES = [
    lambda work, task, tasks: edit_keeping_size_and_time(work / task.task_work_path / "in"),
    lambda work, task, tasks: edit_keeping_size_and_time(work / "common"),
    lambda work, task, tasks: (work / task.task_work_path / "in").touch(),
    lambda work, task, tasks: (work / task.task_work_path / "in").chmod(0o755),
    lambda work, task, tasks: (work / task.task_work_path / "out").unlink(missing_ok=True),
    lambda work, task, tasks: (work / task.task_work_path / "out").write_text("edited"),
    lambda work, task, tasks: setattr(task, "command", f"{task.command}; true"),
    lambda work, task, tasks: setattr(task, "backward_files", []),
    lambda work, task, tasks: setattr(task, "forward_files", ["i*"]),
    lambda work, task, tasks: setattr(task, "task_name", "named"),
    lambda work, task, tasks: setattr(task, "resources", {"envs": {"A": "1"}}),
    lambda work, task, tasks: tasks.append(copy.deepcopy(task)),
    lambda work, task, tasks: tasks.reverse(),
    lambda work, task, tasks: tasks.pop(),
    lambda work, task, tasks: None,
]


def the_long_way(submission):
    with (
        mock.patch.object(scan._Reader, "as_recorded", return_value=None),
        mock.patch.object(matching, "is_as_listed", return_value=False),
        mock.patch.object(decisions.Decider, "is_plainly_finished", return_value=False),
    ):
        return submission.plan().tasks


@pytest.mark.parametrize("context", ["Local", "LazyLocal"])
def test_after_any_changes_the_plan_is_the_same_without_them(lab, context):
    configure(lab, "Shell", context)
    common, chance, actions = {"forward_common_files": ["common"]}, random.Random(context), set()
    lab.write("common", "model")
    tasks = [*lab.tasks(4), Task("cat in >second", "t3", ["in"], ["second"])]
    for change in CHANGES:
        time.sleep(0.03)  # The stamp of a file that is any younger is not trusted.
        lab.run(tasks, {"group_size": 0}, submission=common, on_change="rerun")
        changed = copy.deepcopy(tasks)
        for each in (change, chance.choice(CHANGES)):
            each(lab.work, chance.choice(changed), changed)
            submission = lab.submission(changed, {"group_size": 0}, **common)
            planned = submission.plan().tasks
            assert planned == the_long_way(submission)
            actions.update(task.action for task in planned)
    assert {"keep", "run"} <= actions
