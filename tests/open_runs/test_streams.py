"""A script that submits faster than the inputs go out."""

import threading

import pytest

from dispatcher.engine.files.transfers import Transfers
from dispatcher.engine.loop.submitter import Submitter
from dispatcher.engine.rules import grouping
from tests.support.waiting import until


@pytest.fixture
def uploads(monkeypatch):
    """A semaphore. Each upload waits for it."""
    allowed, next_upload = threading.Semaphore(0), Transfers._next_upload

    def held(transfers):
        send = next_upload(transfers)
        return lambda: allowed.acquire(timeout=60) and send()

    monkeypatch.setattr(Transfers, "_next_upload", held)
    return allowed


@pytest.fixture
def dealt(monkeypatch):
    """The positions of the tasks that have been put in groups, as often as they were."""
    positions, into_jobs = [], grouping.into_jobs

    def noting(kind, tasks, *more):
        positions.extend(each.index for each in tasks)
        return into_jobs(kind, tasks, *more)

    monkeypatch.setattr(grouping, "into_jobs", noting)
    return positions


def one_each_turn(lab, run, dealt, count):
    futures = []
    for number in range(count):
        futures.append(run.submit(lab.task(f"t{number}")))
        until(lambda number=number: number in dealt)
    return futures


@pytest.mark.parametrize(("max_jobs", "has_claims"), [(1, True), (0, True), (1, False)])
def test_the_first_task_runs_while_later_ones_wait_for_their_inputs(lab, uploads, dealt, max_jobs, has_claims):
    submission = lab.submission([], {"max_jobs": max_jobs})
    submission.machine.context.has_task_claims = has_claims
    with submission.open(check_interval=0.5) as run:
        futures = one_each_turn(lab, run, dealt, 4)
        try:
            uploads.release()
            assert futures[0].result(20).state == "done"
            assert not any(each.done() for each in futures[1:])
        finally:
            uploads.release(10)
    assert [lab.read(f"t{number}/out") for number in range(4)] == ["t0", "t1", "t2", "t3"]
    assert dealt == [0, 1, 2, 3]
    assert {bool(job.pool) for job in lab.state.jobs.values()} == {has_claims}


def test_tasks_that_came_one_by_one_share_a_job_that_has_slots_for_them(lab, dealt, monkeypatch):
    room = Submitter.room
    monkeypatch.setattr(Submitter, "room", lambda each: room(each) if len(lab.state.stock_at("").tasks) == 4 else {})
    with lab.submission([], {"max_jobs": 4, "para_deg": 4}).open(check_interval=0.5) as run:
        one_each_turn(lab, run, dealt, 4)
    assert len(lab.state.jobs) == 1
