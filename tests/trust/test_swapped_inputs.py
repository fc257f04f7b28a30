"""A task that has the user's own files reads whatever stands in their place. `mv` leaves no new time to show it."""

import os
import time

import pytest

from dispatcher import Task
from tests.trust.habits import leave_running, let_jobs_end

pytestmark = pytest.mark.parametrize("holding", ["in-place", "linked"])
PLACES = pytest.mark.parametrize("place", ["own", "outside", "common"])


def exchange(one, other):
    aside = one.rename(one.with_name("between"))
    other.rename(one)
    aside.rename(other)


class Study:
    """One task that reads d/e/a, and whose job waits before it."""

    def __init__(self, lab, place, pattern="d"):
        self.lab, self.top = lab, lab.work / ("t" if place == "own" else ".")
        up = "" if place == "own" else "../"
        lab.write("t/other", "")
        self.put(self.top / "d/e/a", "right")
        self.put(self.top / "d/b", "")
        command = f"{lab.note('t')}; cat {up}d/e/a >out || :"
        self.tasks = [Task(command, "t", [] if place == "common" else [up + pattern], ["out"])]
        self.options = {
            "submission": {"forward_common_files": [pattern] if place == "common" else []},
            "resources": {"prepend_script": [lab.note("set-up"), lab.gate()]},
        }

    @staticmethod
    def put(path, text, mtime=None):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        os.utime(path, (mtime, mtime) if mtime else None)

    def begin(self):
        time.sleep(0.05)  # A file that was written a moment ago is looked at more closely.
        leave_running(self.lab, self.tasks, "set-up", **self.options)

    def finish(self):
        for _ in range(2):
            self.lab.run(self.tasks, **self.options)
        return self.lab.read("t/out"), self.lab.ran()["t"]


@PLACES
@pytest.mark.parametrize("moved", ["d/e/a", "d/e", "d"])
@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_task_that_ran_while_its_input_was_away_or_an_older_one_stood_there_runs_again(
    held, place, moved, is_replaced
):
    study = Study(held, place)
    study.put(held.root / "old/d/e/a", "wrong", mtime=10**9)
    here, old, aside = study.top / moved, held.root / "old" / moved, held.root / "aside"
    study.begin()
    here.rename(aside)
    if is_replaced:
        old.rename(here)
    let_jobs_end(held)
    if is_replaced:
        here.rename(old)
    aside.rename(here)
    assert study.finish()[0] == "right"


@PLACES
def test_so_does_one_that_ran_while_a_link_led_elsewhere(held, place):
    study, aside = Study(held, place), held.root / "aside"
    study.put(held.root / "old/a", "wrong", mtime=10**9)
    link = study.top / "d/e"
    link.rename(aside)
    link.symlink_to(aside)
    study.begin()
    link.unlink()
    link.symlink_to(held.root / "old")
    let_jobs_end(held)
    link.unlink()
    link.symlink_to(aside)
    assert study.finish()[0] == "right"


@PLACES
@pytest.mark.parametrize("swapped", ["v1", "current"])
def test_so_does_one_that_ran_while_something_behind_a_link_was_swapped(held, place, swapped):
    study, root = Study(held, place), held.root
    study.put(root / "v2/a", "wrong", mtime=10**9)
    (study.top / "d/e").rename(root / "v1")
    (root / "current").symlink_to("v1")
    (study.top / "d/e").symlink_to(os.path.relpath(root / "current", study.top / "d"))
    study.begin()
    exchange(root / swapped, root / "v2")
    let_jobs_end(held)
    exchange(root / swapped, root / "v2")
    assert study.finish()[0] == "right"


@PLACES
def test_so_does_one_whose_input_was_moved_away_after_its_start(held, place):
    study = Study(held, place)
    study.options["resources"] = {}
    study.tasks[0].command = f"{held.note('set-up')}; {held.gate()}; {study.tasks[0].command}"
    study.begin()
    (study.top / "d/e/a").rename(held.root / "aside")
    let_jobs_end(held)
    (held.root / "aside").rename(study.top / "d/e/a")
    assert study.finish()[0] == "right"


def test_two_inputs_with_the_same_size_and_times_are_told_apart(held):
    one, other = held.work / "t/d/a", held.root / "d/a"
    for _ in range(1000):
        held.write("t/d/a", "1")
        Study.put(other, "2", mtime=10**9)
        for each in (one, other):
            os.utime(each, (10**9, 10**9))
        if one.stat().st_ctime_ns == other.stat().st_ctime_ns:
            break
    else:
        pytest.skip("this disk gives each change a time of its own")
    time.sleep(2.1)  # Until its whole seconds are trusted.
    tasks = [Task("cat d/a >out", "t", ["d"], ["out"])]
    held.run(tasks)
    exchange(one.parent, other.parent)
    held.run(tasks)
    assert held.read("t/out") == "2"


@PLACES
@pytest.mark.parametrize("pattern", ["d", "d/**/a", "**/a"])
def test_moving_them_after_its_end_repeats_nothing(held, place, pattern):
    study = Study(held, place, pattern)
    study.begin()
    let_jobs_end(held)
    for name in ("d/e/a", "d/e", "d"):
        (study.top / name).rename(held.root / "aside").rename(study.top / name)
    assert study.finish() == ("right", 1)


@pytest.mark.parametrize("name", ["a\nb", "a\\b", "a*", "[a]", " a\r", "-a"])
def test_nor_does_moving_an_input_with_an_odd_name(held, name):
    study = Study(held, "own")
    study.put(study.top / "d" / name, "")
    study.begin()
    let_jobs_end(held)
    (study.top / "d").rename(held.root / "aside").rename(study.top / "d")
    assert study.finish() == ("right", 1)


def test_nor_does_a_file_that_is_added_beside_an_input_which_the_task_has_replaced(held):
    study = Study(held, "own")
    held.write("t/replace.sh", "cp d/b d/new && mv d/new d/b")
    study.tasks[0].command += "; sh replace.sh"
    study.tasks[0].forward_files += ["replace.sh"]
    study.options["on_change"] = "keep"
    study.begin()
    let_jobs_end(held)
    held.write("t/notes", "")
    assert study.finish() == ("right", 1)
