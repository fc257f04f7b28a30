"""The lock, on disks whose `flock` fails, and on those where it succeeds for everyone."""

import errno
import fcntl
import os
import platform
import subprocess
import time

import pytest

from dispatcher import RecordError
from dispatcher.record import file_lock
from dispatcher.record.file_lock import DEAD_AFTER, FileLock
from tests.support.waiting import until


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK])
def no_locks(monkeypatch, request):
    def refuse(*_):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(file_lock, "HEARTBEAT", 0.05)


@pytest.fixture
def log_in_to(monkeypatch):
    """Hosts that know nothing of each other's `flock`."""
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    monkeypatch.setattr(file_lock, "HEARTBEAT", 0.05)
    return lambda host: monkeypatch.setattr(platform, "node", lambda: host)


def test_a_run_works_on_a_disk_without_locks(lab, no_locks):
    tasks = lab.tasks(2, lab.gate())
    lab.run(tasks, exit_on_submit=True)
    lab.open()
    lab.run(tasks)
    assert lab.ran() == {"t0": 1, "t1": 1}


def test_without_locks_a_second_holder_is_kept_out_until_the_first_lets_go(tmp_path, no_locks):
    first, second = FileLock(tmp_path / "lock"), FileLock(tmp_path / "lock")
    assert (first.acquire(0), second.acquire(0)) == (True, False)
    first.release()
    assert second.acquire(0)
    second.release()


def test_a_holder_on_another_host_keeps_out_one_whom_flock_lets_in(tmp_path, log_in_to):
    first, second = FileLock(tmp_path / "lock"), FileLock(tmp_path / "lock")
    log_in_to("one")
    assert first.acquire(0)
    log_in_to("two")
    assert (second.acquire(0), second.is_held()) == (False, True)
    first.release()
    assert (second.is_held(), second.acquire(0)) == (False, True)
    second.release()


def test_a_killed_holder_counts_no_more_at_once_here_and_after_its_silence_elsewhere(tmp_path, no_locks):
    with subprocess.Popen(["true"]) as dead:
        pass
    (tmp_path / f"lock+00+{dead.pid}+{platform.node()}").touch()
    (elsewhere := tmp_path / "lock+01+1+another-host").touch()
    last_beat = time.time() - DEAD_AFTER + 0.5
    os.utime(elsewhere, (last_beat, last_beat))
    lock = FileLock(tmp_path / "lock")
    assert lock.acquire(0) and time.time() > last_beat + DEAD_AFTER - 0.02
    lock.release()
    assert [each.name for each in tmp_path.iterdir()] == ["lock"]


def test_a_driver_whose_ticket_was_taken_for_dead_submits_nothing_more(lab, log_in_to):
    def take_over(_):
        (ticket,) = (lab.work / ".dispatcher").glob("*.lock+*")
        ticket.unlink()
        time.sleep(4 * file_lock.HEARTBEAT)

    tasks = [lab.task("t0"), lab.task("t1", lab.gate()), lab.task("t2", lab.gate()), lab.task("t3")]
    with pytest.raises(RecordError, match="another driver took over"):
        lab.run(tasks, {"max_jobs": 2}, on_task_done=take_over)
    lab.open()
    until(lambda: not lab.live_jobs())
    assert "t3" not in lab.ran()
    lab.run(tasks)
    assert lab.ran() == {"t0": 1, "t1": 1, "t2": 1, "t3": 1}
