"""A cancel is heard whatever the driver is doing, on the real Slurm. The simulation holds it to 2 s."""

import asyncio
import signal
import subprocess

import pytest

from dispatcher import TasksFailedError
from dispatcher.record.lock import DriverLock, Message
from dispatcher.record.record import Record
from tests.backends.shell_and_slurm import configure
from tests.support.waiting import until

HELD = {"custom_flags": ["#SBATCH --hold"], "kwargs": {"job_arrays": False}}
AWAY = "echo 'Unable to contact slurm controller (connect failure)' >&2; exit 1"


def wrapped(lab, **roles):
    """A machine whose scheduler programs first run some shell text."""
    programs, commands = {"submit": "sbatch", "status": "squeue", "cancel": "scancel"}, {}
    for role, first in roles.items():
        path = lab.shared / programs[role]
        path.write_text(f'#!/bin/bash\n{first}\nexec {programs[role]} "$@"\n')
        path.chmod(0o755)
        commands[role] = str(path)
    return {"commands": commands}


def requeue_and_hold(lab):
    lab.wait_for("t0")
    subprocess.run(["scontrol", "requeuehold", until(lambda: lab.record.tasks()[0].job_id)], check=True)
    until(lambda: lab.record.status(refresh=True)["jobs"][0]["state"] == "waiting")


@pytest.mark.parametrize("driver_lives", [True, False])
def test_a_job_that_was_requeued_and_held_is_cancelled(slurm, driver_lives):
    driver = slurm.drive(slurm.file(slurm.tasks(1, slurm.gate())))
    requeue_and_hold(slurm)
    if not driver_lives:
        driver.kill()
        driver.wait()
    assert slurm.cli("cancel", "work", timeout=60).stdout == "cancelled 1 job\n"
    assert (slurm.live_jobs(), slurm.record.tasks()[0].state) == ([], "cancelled")


def test_queue_timeout_counts_for_a_requeued_job(slurm):
    tasks = slurm.tasks(1, slurm.gate())
    slurm.run(tasks, exit_on_submit=True)
    requeue_and_hold(slurm)
    with pytest.raises(TasksFailedError, match="queue timeout"):
        slurm.run(tasks, {"queue_timeout": 1})
    assert slurm.live_jobs() == []


def test_an_edit_replaces_a_requeued_job(slurm):
    tasks = slurm.tasks(1, f'[ "$(cat in)" = new ] || {slurm.gate()}')
    slurm.run(tasks, exit_on_submit=True)
    requeue_and_hold(slurm)
    slurm.write("t0/in", "new")
    slurm.run(tasks)
    assert (slurm.read("t0/out"), slurm.live_jobs()) == ("new", [])


def test_a_cancel_during_a_slow_submit_stops_the_other_jobs_at_once_and_nothing_more_is_submitted(slurm):
    second_hangs = f'{slurm.note("submit")}; [ "$(wc -l <{slurm.ledger})" = 1 ] || {slurm.gate()}'
    driver = slurm.drive(slurm.file(slurm.tasks(60), HELD, wrapped(slurm, submit=second_hangs)))
    slurm.wait_for("submit", "submit")
    cancel = slurm.start("cancel", "work")
    until(lambda: not slurm.live_jobs())
    slurm.open()
    assert (cancel.wait(), driver.wait()) == (0, 4)
    assert (slurm.ran(), slurm.live_jobs()) == ({"submit": 2}, [])


@pytest.mark.parametrize("role", ["submit", "status"])
def test_a_cancel_ends_a_driver_that_is_waiting_out_an_outage(slurm, role):
    fault = f"[ -e {slurm.shared}/go ] || {{ {slurm.note('fault')}; {AWAY}; }}"
    driver = slurm.drive(slurm.file(slurm.tasks(2), HELD, wrapped(slurm, **{role: fault})))
    slurm.wait_for("fault")
    slurm.cli("cancel", "work", timeout=60)
    assert (driver.wait(), slurm.live_jobs()) == (4, [])


def test_a_cancel_ends_a_driver_that_has_yet_to_reach_its_machine(slurm):
    tasks = slurm.tasks(1)
    slurm.run(tasks, HELD, exit_on_submit=True)
    driver = slurm.drive(slurm.file(tasks, HELD, wrapped(slurm, status=f"{slurm.note('fault')}; {AWAY}")))
    slurm.wait_for("fault")
    slurm.cli("cancel", "work", timeout=60)
    assert (driver.wait(), slurm.live_jobs()) == (4, [])


def test_a_cancel_reaches_a_driver_that_takes_the_record_while_it_waits(lab):
    tasks = lab.tasks(1, lab.gate())
    lab.run(tasks, exit_on_submit=True)
    lock = DriverLock(lab.record.path, lab.work)
    lock.acquire()
    cancel = lab.start("cancel", "work")
    until(lambda: lock.has(Message.CANCEL))
    cancel.send_signal(signal.SIGSTOP)
    lock.release()
    driver = lab.drive(lab.file(tasks))
    until(lambda: not lock.has(Message.CANCEL))
    cancel.send_signal(signal.SIGCONT)
    assert (cancel.wait(60), driver.wait(60), lab.live_jobs()) == (0, 4, [])


def test_or_that_takes_it_just_after_cancel_has_found_it_free(lab, monkeypatch):
    tasks, drivers, lock = lab.tasks(1, lab.gate()), [], Record.lock
    lab.run(tasks, exit_on_submit=True)

    def after_a_driver(record, **options):
        if not drivers:
            drivers.append(lab.drive(lab.file(tasks)))
            until(record.driver.is_held_by_a_driver)
        return lock(record, **options)

    monkeypatch.setattr(Record, "lock", after_a_driver)
    lab.record.cancel()
    assert (drivers[0].wait(60), lab.live_jobs()) == (4, [])


def test_an_interrupt_does_not_wait_for_a_slow_submit(slurm):
    file = slurm.file(slurm.tasks(1), machine=wrapped(slurm, submit=f"{slurm.note('submit')}; {slurm.gate()}; exit"))
    driver = slurm.start("run", file, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    slurm.wait_for("submit")
    driver.send_signal(signal.SIGINT)
    assert driver.wait(60) == 130


def test_cancelling_a_coroutine_does_not_wait_for_a_slow_submit_and_the_next_run_adopts_that_job(slurm):
    submission = slurm.submission(
        slurm.tasks(2), {"kwargs": {"job_arrays": False}}, wrapped(slurm, submit=slurm.gate())
    )

    async def main():
        running = asyncio.create_task(submission.async_run_submission())
        await asyncio.to_thread(until, lambda: list(slurm.work.glob(".dispatcher/*.jsonl")) and slurm.state.jobs)
        running.cancel()
        await asyncio.wait([running])
        again = asyncio.create_task(submission.async_run_submission(check_interval=0.5))
        slurm.open()
        await again

    asyncio.run(main())
    assert (slurm.ran(), len(slurm.state.jobs)) == ({"t0": 1, "t1": 1}, 2)


def test_a_first_run_that_cannot_reach_its_host_can_be_cancelled(lab):
    configure(lab, "Shell", "SSH")
    lab.machine["remote_profile"]["proxy_command"] = f"sh -c '{lab.note('tried')}'"
    driver = lab.drive(lab.file(lab.tasks(1)))
    lab.wait_for("tried")
    assert lab.cli("cancel", "work", timeout=60).stdout == "cancelled 0 jobs\n"
    assert driver.wait() == 4


def test_a_job_that_turns_up_after_a_cancel_goes_with_the_next(slurm):
    driver = slurm.drive(
        slurm.file(
            slurm.tasks(1), HELD, wrapped(slurm, submit=f"{slurm.note('submit')}; {slurm.gate()}; exec >/dev/null")
        )
    )
    slurm.wait_for("submit")
    driver.kill()
    driver.wait()
    slurm.cli("cancel", "work")
    slurm.open()
    until(slurm.live_jobs)
    slurm.cli("cancel", "work")
    assert slurm.live_jobs() == []
