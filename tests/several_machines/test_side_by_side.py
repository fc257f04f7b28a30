"""Each machine's files are handled on a thread of its own, and all of those share the work dir."""

import contextlib
import io
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from dispatcher import Submission, Task
from dispatcher.contexts.transfer import Gate, Inbox
from dispatcher.engine.files.originals import Originals
from dispatcher.helpers.disk import digest_of_file
from dispatcher.model import Input
from tests.several_machines import sites
from tests.several_machines.sites import desk, on_both
from tests.support.waiting import until


def on_two_threads(work):
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, "12"))


class SlowKeeper(Gate):
    """Moves aside what is in the way. Between its look and its move, the other thread has time to get as far."""

    def __init__(self, work):
        self.work, self.both = work, threading.Barrier(2)

    def admit(self, path, incoming, target):
        if os.path.exists(target):
            self.make_way_for_folder(path)
        return True

    def make_way_for_folder(self, path):
        with contextlib.suppress(threading.BrokenBarrierError):
            self.both.wait(1)
        (self.work / path).rename(self.work / f"kept-{threading.get_ident()}")


@pytest.mark.parametrize("result", ["out", "out/{site}"])
def test_what_is_in_the_way_of_two_results_is_moved_aside_once(lab, result):
    lab.write("out", "mine")
    gate = SlowKeeper(lab.work)

    def bring_home(site):
        Inbox(lab.work, lab.shared, gate=gate, site=site).write(result.format(site=site), io.BytesIO(site.encode()), 1)

    on_two_threads(bring_home)
    assert sorted(each.read_text() for each in lab.work.rglob("*") if each.is_file()) == ["1", "2", "mine"]
    assert all(each.is_file() for each in lab.work.glob("kept-*"))


def test_two_originals_are_kept_at_the_same_moment(lab, monkeypatch):
    both, copy = threading.Barrier(2), shutil.copy2

    def copy_and_wait(source, target):
        copy(source, target)
        both.wait(60)
        return target

    for name in "12":
        lab.write(name, name)
    files = {name: Input(name, digest_of_file(lab.work / name), 1, 0, False) for name in "12"}
    originals = Originals(SimpleNamespace(work_dir=lab.work, folder=lab.shared, path=lab.shared / "record"))
    monkeypatch.setattr(shutil, "copy2", copy_and_wait)
    on_two_threads(lambda name: originals.keep(str(lab.work / name), [files[name]]))
    assert [originals.has(file) for file in files.values()] == [True, True]


def test_two_machines_bring_results_into_one_folder_at_the_same_moment(lab, monkeypatch):
    both, land = threading.Barrier(2), Inbox._land

    def side_by_side(inbox, path, fill, *more):
        def fill_and_wait(descriptor):
            size = fill(descriptor)
            both.wait(60)
            return size

        land(inbox, path, fill_and_wait if path.endswith(".dat") else fill, *more)

    monkeypatch.setattr(Inbox, "_land", side_by_side)
    tasks = [Task(f"{on_both(lab)}; echo {n} >{n}.dat", "trials", [], [f"{n}.dat"]) for n in "12"]
    machines = [desk(lab, name, max_jobs=1) for name in ("desk", "bench")]
    with Submission.submission_from_json(sites.file(lab, tasks[:1], machines)).open(check_interval=0.5) as run:
        until(lambda: list(lab.shared.glob("at-*")))
        run.submit(tasks[1])
    assert [lab.read(f"trials/{n}.dat") for n in "12"] == ["1\n", "2\n"]
