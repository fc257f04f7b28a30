"""Chains of two tasks, and one that gathers them."""

import pytest

from dispatcher import Task

HOLDINGS = pytest.mark.parametrize("holding", ["in-place", "copied", "linked", "ssh", "store"])
WITH_COPIES = pytest.mark.parametrize("holding", ["copied", "ssh", "store"])
NO_RETRIES = {"retry_count": 0}


def chain(lab, name, first="", second="", **more):
    if not (lab.work / name / "a/in").exists():
        lab.write(f"{name}/a/in", f"{name}\n")
    steps = [
        "; ".join(filter(None, each))
        for each in (
            [lab.note(f"{name}a"), first, "cat in >>mid"],
            [lab.note(f"{name}b"), second, "sed s/^/b:/ ../a/mid >out"],
        )
    ]
    return [
        Task(steps[0], f"{name}/a", ["in"], **(more or {"backward_files": ["mid"]})),
        Task(steps[1], f"{name}/b", ["../a/mid"], ["out"]),
    ]


def gathering(lab, **more):
    return Task(f"{lab.note('all')}; cat ../*/b/out >all", "fit", ["../*/b/out"], ["all"], **more)


def study(lab, names="wxyz", **more):
    """Listed backwards, as the order is not the user's business."""
    return [gathering(lab, **more), *(task for name in names for task in chain(lab, name)[::-1])]


def ran_since(lab):
    """The tasks that have started since the last call."""
    ran = sorted(lab.ran().elements())
    lab.ledger.write_text("")
    return ran


def states(lab):
    return {task.name: task.state for task in lab.record.tasks()}
