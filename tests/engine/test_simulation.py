"""The planner and its loop against a model scheduler, with no process and no sleep."""

import contextlib
import itertools
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from dispatcher import CancelledError, TasksFailedError
from dispatcher.model import Cause, Presence
from tests.engine import model_cluster
from tests.engine.model_cluster import GRACE, Crash, World, drive, machine_in, send_cancel, state_in, write_inputs
from tests.support.states import always_snapshots, check_snapshots

NAMES = [f"t{i}" for i in range(6)]
HEARD_WITHIN = 2
QUEUE_TIMEOUT = 100
JOB_FAULTS = ["exit", "requeue", "requeue and hold", Cause.PREEMPTED, Cause.NODE_FAILURE, Cause.TIME_LIMIT]
CLAIM_FAULTS = ["out of time", "dies before its name", "dies before its event"]


class Sweep(RuleBasedStateMachine):
    pool = False

    def __init__(self):
        super().__init__()
        self.root, self.world = Path(tempfile.mkdtemp()), World()
        self.versions = itertools.count()
        self.inputs = {name: name for name in NAMES}
        write_inputs(self.root, self.inputs)
        self.listed, self.resources = NAMES, {}
        self.the_policy_is_edited(walltime="100s", factor=1, queue_timeout=None)
        self.last_jobs, self.began = {}, 0
        self.world.on_wait = self.check_queue_timeout

    @initialize(
        lag=st.sampled_from([0, 5, GRACE - 5]),
        listing_delay=st.sampled_from([0, 4, GRACE - 5]),
        queue_delay=st.sampled_from([0, 2, 3 * GRACE]),
        forget_after=st.sampled_from([300, 0]),
        limit=st.sampled_from([99, 2]),
    )
    def site(self, **conditions):
        vars(self.world).update(conditions)

    def run(self, **options):
        world, before = self.world, len(self.world.submitted)
        self.began = world.time
        try:
            with contextlib.suppress(TasksFailedError), always_snapshots():
                drive(world, self.root, self.listed, {"pool": self.pool, **self.resources, **self.policy}, **options)
        finally:
            for launch in world.submitted[before:]:
                self.check_walltime(launch)

    def check_walltime(self, launch):
        """It is what was asked for, or what the task had under the same request: times the factor if that ran out."""
        asked, factor = int(self.policy["walltime"][:-1]), self.policy["strategy"]["walltime_factor"]
        request = (asked, factor, self.resources.get("group_size", 1))
        for name, members in launch.jobs.items():
            for member in members:
                allowed = {asked}
                last_request, last_name, last_walltime = self.last_jobs.get(member.spec.folder, (None, "", 0))
                if last_request == request:
                    ran_there = (job for job in self.world.jobs if job.name == last_name or self.pool)
                    ran_out = any(job.cause is Cause.TIME_LIMIT for job in ran_there)
                    allowed |= {last_walltime, last_walltime * factor if ran_out else asked}
                assert launch.resources.walltime_seconds in allowed
                self.last_jobs[member.spec.folder] = (request, name, launch.resources.walltime_seconds)

    def check_queue_timeout(self):
        """With time for a fault to pass, and for the driver to look."""
        world = self.world
        for job in world.alive() if self.policy["queue_timeout"] else ():
            folders = {member.spec.folder for member in job.launch.jobs[job.name]}
            if job.presence is Presence.WAITING and folders <= set(self.listed):
                assert world.time < max(job.waiting_since, self.began, world.outage_until) + QUEUE_TIMEOUT + 200

    @rule(calls=st.integers(0, 150), polling=st.booleans())
    def run_until_killed(self, calls, polling):
        self.world.calls_to_crash = calls
        with contextlib.suppress(Crash):
            self.run(exit_on_submit=polling)
        self.world.calls_to_crash = -1

    @rule(after=st.sampled_from([0.01, 0.2, 0.5, 1, 2, 5, 10, 30, 500]))
    def run_until_cancelled(self, after):
        world, sent = self.world, {}

        def cancel():
            sent.update(time=world.time, launches=len(world.submitted), is_unheard=send_cancel(self.root))

        def on_wait():
            self.check_queue_timeout()
            if sent:
                assert world.time <= sent["time"] + HEARD_WITHIN or not sent["is_unheard"]()
                assert world.time <= max(sent["time"], world.outage_until) + 200, "the cancel does not end"

        world.cancel, world.cancel_at, world.on_wait = cancel, world.time + after, on_wait
        with contextlib.suppress(CancelledError):
            self.run()
        world.cancel, world.on_wait = None, self.check_queue_timeout
        if sent:
            assert len(world.submitted) <= sent["launches"] + 1
            self.cancel_with_no_driver()

    @precondition(lambda self: self.last_jobs)
    @rule()
    def cancel_with_no_driver(self):
        world = self.world
        world.advance(max(0, world.outage_until - world.time))
        world.on_wait, began = None, world.time
        if state_in(self.root).settings:
            model_cluster.cancel_without_driver(world, self.root)
            known = {job.id for job in state_in(self.root).jobs.values()}
            assert [job.id for job in world.alive() if job.id in known] == []
            assert not world.running and world.time < began + 200
        world.on_wait = self.check_queue_timeout

    @rule(seconds=st.sampled_from([1, 4, 30]))
    def time_passes(self, seconds):
        self.world.advance(seconds)

    @rule(fault=st.sampled_from(["lost reply", "lost request", "sent twice"]))
    def a_submit_goes_wrong(self, fault):
        self.world.submit_faults.append(fault)

    @rule(fault=st.sampled_from(JOB_FAULTS))
    def a_job_goes_wrong(self, fault):
        self.world.job_faults.append(fault)

    @rule(seconds=st.sampled_from([3, 200]))
    def an_outage_begins(self, seconds):
        self.world.outage_until = self.world.time + seconds

    @rule(name=st.sampled_from(NAMES))
    def an_input_is_edited(self, name):
        self.inputs[name] = f"{name} version {next(self.versions)}"
        write_inputs(self.root, {name: self.inputs[name]})

    @rule(others=st.lists(st.sampled_from(NAMES[1:]), unique=True), position=st.integers(0, 5))
    def the_list_is_edited(self, others, position):
        self.listed = [*others[:position], NAMES[0], *others[position:]]  # One task ties it to the same record.

    @rule(group_size=st.integers(0, 3), max_jobs=st.integers(0, 2))
    def the_resources_are_edited(self, **resources):
        self.resources = resources

    @rule(
        walltime=st.sampled_from(["100s", "300s"]),
        factor=st.sampled_from([1, 2]),
        queue_timeout=st.sampled_from([None, QUEUE_TIMEOUT]),
    )
    def the_policy_is_edited(self, walltime, factor, queue_timeout):
        self.policy = {"walltime": walltime, "strategy": {"walltime_factor": factor}, "queue_timeout": queue_timeout}

    @invariant()
    def nothing_succeeds_twice_or_runs_beside_itself(self):
        assert not self.world.violations
        assert set(self.world.successes.values()) <= {1}, self.world.successes

    def teardown(self):
        try:
            self.listed, self.policy["queue_timeout"] = NAMES, None
            check_snapshots(self.root)
            self.run()
            self.run()  # A job that was being stopped when the last driver died fails its tasks once more.
            self.nothing_succeeds_twice_or_runs_beside_itself()
            assert {name: (self.root / name / "out").read_text() for name in NAMES} == self.inputs
            assert not self.world.running
            self.world.advance(4 * GRACE)  # A second copy of a job leaves the queue by starting.
            assert not self.world.alive()
            assert not self.world.files
            self.nothing_succeeds_twice_or_runs_beside_itself()
        finally:
            shutil.rmtree(self.root)


class PoolSweep(Sweep):
    pool = True

    @rule(fault=st.sampled_from(CLAIM_FAULTS))
    def a_claim_goes_wrong(self, fault):
        self.world.claim_faults.append(fault)

    @rule(index=st.integers(0, 5))
    def a_job_is_killed(self, index):
        if running := [job for job in self.world.jobs if job.presence is Presence.RUNNING]:
            self.world.kill(running[index % len(running)], Cause.NODE_FAILURE, quietly=True)

    @rule()
    def the_pool_is_switched(self):
        self.pool = not self.pool


@pytest.mark.parametrize("examples", [15, pytest.param(60, marks=pytest.mark.slow)])
@pytest.mark.parametrize("sweep", [Sweep, PoolSweep])
def test_the_invariants_hold_whatever_happens(sweep, examples):
    run_state_machine_as_test(sweep, settings=settings(max_examples=examples, stateful_step_count=25))


def test_the_pools_sweep_goes_red_without_the_claim():
    sweep = PoolSweep()
    sweep.world.claims_hold = False
    sweep.the_resources_are_edited(group_size=2, max_jobs=0)
    sweep.a_job_goes_wrong("exit")
    with pytest.raises(AssertionError, match=r"runs beside itself|Counter"):
        sweep.teardown()


@pytest.fixture
def root(tmp_path):
    write_inputs(tmp_path, {name: name for name in NAMES})
    return tmp_path


def test_a_preempted_job_that_is_requeued_is_followed(root):
    world = World(job_faults=["requeue"] * 3)
    drive(world, root, ["t0"], retry_count=0)
    assert (len(world.jobs), state_in(root).listed[0].interruptions) == (1, 0)


def test_files_that_appear_after_the_job_has_left_the_queue_mean_success(root):
    world = World(lag=GRACE - 5, forget_after=0)
    drive(world, root, ["t0"], retry_count=0)
    assert len(world.jobs) == 1


def test_neighbours_are_spread_over_jobs_and_start_in_list_order(root):
    world = World()
    drive(world, root, NAMES, {"group_size": 3})
    assert [[member.position for member in job] for job in world.submitted[0].jobs.values()] == [[0, 2, 4], [1, 3, 5]]


def test_wait_time_paces_submits(root):
    world = World()
    drive(world, root, NAMES, {"wait_time": 40})
    assert world.jobs[3].starts - world.jobs[0].starts >= 40


def test_the_scheduler_is_asked_once_an_interval_and_a_long_wait_stays_quiet(root):
    world = World(queue_delay=3000)
    with mock.patch(
        "tests.engine.model_cluster.ModelScheduler.query",
        autospec=True,
        side_effect=machine_in(world, root).__class__.query,
    ) as query:
        drive(world, root, NAMES)
    assert query.call_count <= (world.time - 1000) / 5 + 1
    assert state_in(root).changes < 40


def test_a_job_that_was_not_listed_before_it_began_is_asked_after_again_before_it_is_closed(root):
    world = World(listing_delay=4, queue_delay=2, job_faults=["requeue"])
    drive(world, root, ["t0"], retry_count=0)
    assert len(world.jobs) == 1


def test_a_job_that_is_requeued_and_held_before_it_was_ever_listed_is_not_left_in_the_queue(root):
    world = World(listing_delay=GRACE - 5, job_faults=["requeue and hold"])
    drive(world, root, ["t0"])
    assert not world.alive()
