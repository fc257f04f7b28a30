"""Each stage of a job against each thing that can happen to it. The jobs get there through real entries."""

import dataclasses

import pytest

from dispatcher.engine.rules import planner
from dispatcher.engine.rules.lifecycle import Moment, Receipt
from dispatcher.engine.rules.policy import Policy, Traits
from dispatcher.model import Cause, Presence, TaskSpec
from dispatcher.record import entries, events
from dispatcher.record.entries import Row, Sighting, Verdict
from dispatcher.record.state import State
from dispatcher.record.values import Phase, Raised, Stage

NAME = "run-hash-1"
POLICY = Policy(grace=60, queue_timeout=600)


class Job:
    """A job of one task, at time 100."""

    def __init__(self, policy=POLICY):
        self.state, self.policy, self.moment = State(), policy, Moment(now=100, queried=100, read=100)
        self.add(entries.RunOpened("run", "here", ready=True))
        self.add(entries.TreeAdded("tree", ()))
        self.add_version("tree.a")
        self.add(entries.Intended(100, "run", "", "", Raised(), False, {NAME: ["tree.a"]}, ()))
        self.job = self.state.jobs[NAME]

    def add(self, entry):
        entry.apply(self.state)
        return self

    def add_version(self, uid):
        spec = TaskSpec("t", ("true",), (), (), "log", "err", None)
        self.add(entries.TasksAdded([Row(uid, "tree.a", uid, 0, spec)]))
        return self.add(entries.Listed([uid]))

    def seen(self, presence, **more):
        return self.add(entries.Seen(100, [Sighting(NAME, "7", presence, **more)]))

    def wrote(self, *lines):
        return self.add(entries.Events(100, {NAME: (0, events.parse("".join(f"100 {line}\n" for line in lines)))}))

    def at(self, **moment):
        self.moment = dataclasses.replace(self.moment, **moment)
        return self

    def closed(self):
        return self.add(
            entries.Judged(100, [Verdict.moving(self.state.task_at(self.job, 0), Phase.PENDING)], {NAME: None})
        )

    @property
    def next(self):
        """The stage, and what the planner would do."""
        moves = [each.move for each in planner.about_jobs(self.state, self.policy, self.moment)]
        words = [" ".join(filter(None, [move.verb.name, move.cause and move.cause.name])) for move in moves]
        return ": ".join([self.job.stage.value, *words])


def queued():
    return Job().seen(Presence.WAITING)


def running():
    return queued().wrote("begin 7 node", "start 0")


INTO_STAGE = {
    Stage.UNCONFIRMED: Job,
    Stage.QUEUED: queued,
    Stage.RUNNING: running,
    Stage.REQUEUED: lambda: running().wrote("end 0 143 0 stopped", "exit term 143").seen(Presence.WAITING),
    Stage.STOPPING: lambda: running().add(entries.Stopping([NAME], Cause.CANCELLED)).at(cancelled={NAME: 100}),
    Stage.VANISHED: lambda: running().seen(Presence.GONE),
    Stage.ENDED: lambda: running().seen(Presence.ENDED, cause=Cause.NODE_FAILURE),
    Stage.CLOSED: lambda: running().seen(Presence.ENDED).closed(),
}
TRIGGERS = {
    "nothing": lambda job: job,
    "event: begin": lambda job: job.wrote("begin 7 node"),
    "event: exit done": lambda job: job.wrote("begin 7 node", "end 0 0 0 ok", "exit done 0"),
    "event: exit term": lambda job: job.wrote("begin 7 node", "exit term 143"),
    "seen: waiting": lambda job: job.seen(Presence.WAITING),
    "seen: running": lambda job: job.seen(Presence.RUNNING),
    "seen: ended": lambda job: job.seen(Presence.ENDED, cause=Cause.EXIT),
    "seen: may return": lambda job: job.seen(Presence.ENDED, cause=Cause.PREEMPTED, may_return=True),
    "seen: gone": lambda job: job.seen(Presence.GONE),
    "cancel": lambda job: job.at(cancelling=True),
    "time-out: grace": lambda job: job.at(now=160, queried=160),
    "time-out: queue": lambda job: job.at(now=700, queried=700),
    "time-out, with no query": lambda job: job.at(now=700),
    "edit": lambda job: job.add_version("tree.b"),
}
# Where each trigger leads. One that is left out changes nothing, and nothing is done.
TABLE = {
    Stage.UNCONFIRMED: {
        "event: begin": "running",
        "event: exit done": "ended: CLOSE",
        "event: exit term": "running",
        "seen: waiting": "queued",
        "seen: running": "running",
        "seen: ended": "ended: FENCE",
        "seen: may return": "vanished",
        "seen: gone": "vanished",
        "cancel": "unconfirmed: STOP CANCELLED",
    },
    Stage.QUEUED: {
        "event: begin": "running",
        "event: exit done": "ended: CLOSE",
        "event: exit term": "requeued",
        "seen: running": "running",
        "seen: ended": "ended: FENCE",
        "seen: may return": "vanished",
        "seen: gone": "vanished",
        "cancel": "queued: STOP CANCELLED",
        "time-out: queue": "queued: WITHDRAW QUEUE_TIMEOUT",
        "edit": "queued: STOP WITHDRAWN",
    },
    Stage.RUNNING: {
        "event: exit done": "ended: CLOSE",
        "seen: waiting": "requeued",
        "seen: ended": "ended",
        "seen: may return": "vanished",
        "seen: gone": "vanished",
        "cancel": "running: STOP CANCELLED",
        "edit": "running: STOP WITHDRAWN",
    },
    Stage.REQUEUED: {
        "event: begin": "running",
        "event: exit done": "ended: CLOSE",
        "seen: running": "running",
        "seen: ended": "ended: CLOSE",
        "seen: may return": "vanished",
        "seen: gone": "ended: CLOSE",
        "cancel": "requeued: STOP CANCELLED",
        "time-out: queue": "requeued: STOP QUEUE_TIMEOUT",
        "edit": "requeued: STOP WITHDRAWN",
    },
    Stage.STOPPING: {
        "event: exit done": "stopping: CLOSE",
        "event: exit term": "stopping: CLOSE",
        "time-out: grace": "stopping: CANCEL",
        "time-out: queue": "stopping: CANCEL",
    },
    Stage.VANISHED: {
        "event: exit done": "ended: CLOSE",
        "event: exit term": "ended: CLOSE",
        "seen: waiting": "requeued",
        "seen: running": "running",
        "seen: ended": "ended",
        "cancel": "vanished: STOP CANCELLED",
        "time-out: grace": "vanished: CLOSE",
        "time-out: queue": "vanished: CLOSE",
    },
    Stage.ENDED: {
        "event: exit done": "ended: CLOSE",
        "event: exit term": "ended: CLOSE",
        "seen: waiting": "requeued",
        "seen: running": "running",
        "seen: may return": "vanished",
        "seen: gone": "vanished",
        "cancel": "ended: STOP CANCELLED",
        "time-out: grace": "ended: CLOSE",
        "time-out: queue": "ended: CLOSE",
    },
    Stage.CLOSED: {},
}


@pytest.mark.parametrize("stage", Stage, ids=lambda stage: stage.value)
def test_each_stage_against_each_trigger(stage):
    found = {name: trigger(INTO_STAGE[stage]()).next for name, trigger in TRIGGERS.items()}
    assert found == {**dict.fromkeys(TRIGGERS, stage.value), **TABLE[stage]}


@pytest.mark.parametrize("stage", [Stage.QUEUED, Stage.RUNNING, Stage.REQUEUED, Stage.VANISHED, Stage.ENDED])
def test_a_job_that_is_stopped_comes_to_be_closed_from_any_stage(stage):
    job = INTO_STAGE[stage]().add(entries.Stopping([NAME], Cause.CANCELLED))
    if job.job.is_in_queue:
        assert job.next == "stopping: CANCEL"
        assert job.at(cancelled={NAME: 100}).next == "stopping"
    job.seen(Presence.GONE).at(queried=105)
    if not job.job.claimed:
        assert job.next == "stopping: FENCE"
        job.add(entries.Claims(105, [NAME], {}))
    assert job.next == "stopping: CLOSE"


def test_a_name_that_is_not_found_is_fenced_at_once_and_an_id_only_after_the_grace():
    assert Job().add(entries.Seen(100, [Sighting(NAME, None, Presence.GONE)])).next == "vanished: FENCE"
    assert queued().seen(Presence.GONE).at(queried=160).next == "vanished: FENCE"


def test_a_killed_task_waits_for_the_schedulers_word_but_not_for_a_hold():
    job = running().wrote("end 0 137 0 exit", "exit done 1")
    assert job.at(queried=700).next == "ended"
    assert job.seen(Presence.WAITING).next == "ended: CLOSE"


def test_a_look_up_that_cannot_tell_ends_the_session_after_the_grace():
    job = Job().add(entries.Seen(100, [Sighting(NAME, None, Presence.UNCONFIRMED, "look in the console")]))
    assert (job.next, job.at(queried=160).next) == ("unconfirmed", "unconfirmed: GIVE_UP")


def test_files_that_a_service_keeps_are_received_before_the_job_is_closed():
    job = Job(Policy(traits=Traits(can_fence=False, lags=False, needs_receiving=True))).seen(Presence.ENDED)
    assert job.next == "ended: RECEIVE"
    assert job.at(receipts={NAME: Receipt(None, 100)}).next == "ended"
    assert job.at(receipts={NAME: Receipt(False, 100)}).next == "ended"
    assert job.at(queried=130).next == "ended: RECEIVE"
    assert job.at(receipts={NAME: Receipt(False, 160)}).next == "ended: CLOSE"
    assert job.at(receipts={NAME: Receipt(True, 101)}).next == "ended: CLOSE"
