"""What the tests of this folder do again and again."""

import pytest

from dispatcher import Task
from tests.support.waiting import until

everywhere = pytest.mark.parametrize("holding", ["copied", "linked", "in-place", "store"])
with_copies = pytest.mark.parametrize("holding", ["copied", "ssh", "store"])
on_a_disk = pytest.mark.parametrize("holding", ["copied", "linked", "in-place"])

NO_RETRY = {"retry_count": 0}


def leave_running(lab, tasks, *names, **options):
    """As after a kill: these tasks have started, and no driver is there."""
    lab.run(tasks, exit_on_submit=True, **options)
    lab.wait_for(*names)


def leave_home(lab, tasks, *names, **options):
    """The same, with these tasks' own results home."""

    def are_home():
        lab.run(tasks, exit_on_submit=True, **options)
        return {task.name for task in lab.record.tasks() if task.state == "done"} >= set(names)

    until(are_home)


def let_jobs_end(lab):
    lab.open()
    until(lambda: not lab.live_jobs())


def stage(lab, name, outputs, before="true"):
    """One of several commands in the folder `t`."""
    if not (lab.work / f"t/{name}.in").exists():
        lab.write(f"t/{name}.in", name)
    return [Task(f"{lab.note(name)}; {before}; cat {name}.in >{name}.dat", "t", [f"{name}.in"], outputs)]


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def set_aside(lab):
    return {name.partition("/")[2]: text for name, text in files_in(lab.work / ".dispatcher/superseded").items()}
