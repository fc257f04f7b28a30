"""Entries about jobs, from the intent to the verdict."""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple

from dispatcher.model import Cause, Presence, Seat
from dispatcher.record.entries.base import Entry
from dispatcher.record.rows import JobState, Part, TaskState
from dispatcher.record.state import State
from dispatcher.record.values import Allocation, Failure, Feeding, Phase, Raised
from dispatcher.script.layout import TaskEnd


class Intended(Entry):
    """Written before a submit, so that no job can exist without the record knowing its name."""

    durable = True
    time: float
    run: str
    scope: str
    env: str
    raised: Raised
    replicated: bool
    jobs: dict[str, list[str]]  # Members' uids by the job's name, which is <run>-<job hash>-<number>.
    common_outputs: tuple[str, ...]
    allocation: Allocation = Allocation()
    seat: Seat | None = None  # Of the first job, in a pool.
    heeds_recalls: bool = True
    cluster: str = ""  # That gives out the ids, if the machine knows.
    outputs_optional: bool = False  # The jobs do not check for them.
    has_originals: bool = False  # The tasks work on the user's own files.
    has_noticed: bool = False  # A task that `Noticed` has not named has nothing to notice.
    waiting: dict[str, int] = {}  # noqa: RUF012  # By job: see `JobState`.
    is_open: bool = False

    @property
    def launch(self) -> str:
        return next(iter(self.jobs))

    def apply(self, state: State) -> None:
        for element, (name, uids) in enumerate(self.jobs.items()):
            tasks = [state.tasks[uid] for uid in uids]
            job = JobState(
                name=name,
                run=self.run,
                launch=self.launch,
                element=element,
                size=len(self.jobs),
                scope=self.scope,
                raised=self.raised,
                replicated=self.replicated,
                heeds_recalls=self.heeds_recalls,
                members=[task.id for task in tasks],
                created=self.time,
                since=self.time,
                allocation=self.allocation,
                cluster=self.cluster,
                outputs_optional=self.outputs_optional,
                pool=self.seat.pool if self.seat else "",
                seat=self.seat.number + element if self.seat else 0,
                waiting=self.waiting.get(name, 0),
                is_open=self.is_open,
            )
            state.add_job(job)
            _give(self, state, job, tasks, 0)


class Fed(Entry):
    """Tasks are added to the list of a live job, so that its pool runs them. It comes before any job can see them."""

    durable = True
    time: float
    job: str
    start: int  # See `Feeding`.
    first: int
    uids: list[str]
    env: str
    common_outputs: tuple[str, ...]
    outputs_optional: bool
    has_originals: bool

    @property
    def launch(self) -> str:
        return f"{self.job}.{self.start}"

    @property
    def run(self) -> str:
        return self.job.partition("-")[0]

    def apply(self, state: State) -> None:
        job, run, tasks = state.jobs[self.job], state.runs[self.run], [state.tasks[uid] for uid in self.uids]
        job.members += [task.id for task in tasks]
        job.waiting += len(tasks)
        run.fed[job.pool] = self.first + len(tasks)
        run.unshown.append(Feeding(job.name, self.start, self.first, len(tasks)))
        _give(self, state, job, tasks, self.start)


def _give(entry: Intended | Fed, state: State, job: JobState, tasks: list[TaskState], start: int) -> None:
    for number, task in enumerate(tasks, start):
        if task.is_done:
            continue
        if task.part and task.run != job.run:  # It is a new folder.
            task.part.tried = task.part.expected = ()
        state.hand_over(task, job, number, is_open=bool(job.pool))
        state.move(task, Phase.LIVE)
        state.runs[job.run].stock.tasks.add(task.id)
        task.env, task.raised, task.job_created = entry.env, job.raised, entry.time
        task.is_unaudited = entry.has_originals
        if isinstance(entry, Fed) or entry.has_noticed:
            task.noticed = task.noticed or ()
        task.required = () if entry.outputs_optional else None
        if entry.common_outputs:
            task.part = task.part or Part(entry.common_outputs)
            task.part.due = True
    state.runs[job.run].stock.trees.add(tasks[0].tree)
    state.common_due, state.has_completed = True, False


class Sighting(NamedTuple):
    name: str
    id: str | None
    presence: Presence
    reason: str = ""
    cause: Cause | None = None
    code: int | None = None
    may_return: bool = False
    peak_memory: int | None = None

    @classmethod
    def last_of(cls, job: JobState) -> Sighting:
        return cls(job.name, job.id, job.presence, job.reason, job.cause, job.code, job.may_return, job.peak_memory)


class Seen(Entry):
    """What a submit's reply, or a query, said that was new."""

    time: float
    sightings: list[Sighting]

    def apply(self, state: State) -> None:
        for seen in self.sightings:
            job = state.jobs[seen.name]
            if (seen.presence, seen.cause) != (job.presence, job.cause):
                job.since = self.time
            if seen.presence is Presence.RUNNING or job.presence is Presence.RUNNING:
                job.seen_running = (job.seen_running[0] if job.seen_running else self.time, self.time)
            job.peak_memory = seen.peak_memory or job.peak_memory
            job.id, job.presence, job.reason = seen.id, seen.presence, seen.reason
            job.cause, job.code, job.may_return = seen.cause, seen.code, seen.may_return


class Claims(Entry):
    """What came of the driver's fencing."""

    time: float
    fenced: list[str]
    holders: dict[str, str | None]  # Where the script was first: its id, or None if it is through already.

    def apply(self, state: State) -> None:
        for name in self.fenced:
            state.jobs[name].fenced, state.jobs[name].claimed = True, False
        for name, holder in self.holders.items():
            job = state.jobs[name]
            job.fenced, job.claimed = False, True
            if holder and (job.whole_id(holder) != job.id or job.presence is Presence.WAITING):
                job.follow(holder, self.time)


class Stopping(Entry):
    durable = True
    names: list[str]
    cause: Cause

    def apply(self, state: State) -> None:
        for name in self.names:
            job = state.jobs[name]
            job.stop, job.reason_at_stop = self.cause, job.reason


class Draining(Entry):
    """These jobs are to start no more tasks."""

    names: list[str]

    def apply(self, state: State) -> None:
        for name in self.names:
            state.jobs[name].is_draining = True


class Resend(str, Enum):
    """Which inputs must go out again."""

    NOTHING = "nothing"
    OWN = "own"
    OWN_AND_COMMON = "own and common"


class Verdict(NamedTuple):
    """The values that a task has from now on."""

    uid: str
    phase: Phase
    attempts: int
    retries_spent: int
    interruptions: int
    raised: Raised
    tag_number: int
    failure: Failure | None
    resend: Resend = Resend.NOTHING

    @classmethod
    def moving(cls, task: TaskState, phase: Phase) -> Verdict:
        """One that changes the phase alone."""
        return cls(
            uid=task.uid,
            phase=phase,
            attempts=task.attempts,
            retries_spent=task.retries_spent,
            interruptions=task.interruptions,
            raised=task.raised,
            tag_number=task.tag_number,
            failure=task.failure,
        )


class Judged(Entry):
    """What becomes of tasks, and which jobs are thereby closed, with the cause of each."""

    time: float
    verdicts: list[Verdict]
    closed: dict[str, Cause | None] = {}  # noqa: RUF012

    def apply(self, state: State) -> None:
        for verdict in self.verdicts:
            if task := state.find(verdict.uid):
                _assign(state, task, verdict)
        for name, cause in self.closed.items():
            job = state.live.pop(name)
            job.closed, job.cause = self.time, cause


def _assign(state: State, task: TaskState, verdict: Verdict) -> None:
    if verdict.retries_spent > task.retries_spent:
        state.note_tried(task)
        if task.is_failing:
            state.own_failures += 1
    if verdict.tag_number != task.tag_number:
        state.arrived.clear()  # Those files may be of the result that has just been given up.
        task.completed = task.is_spoilt = False
        task.checkpoint = task.checkpoint._replace(is_remote=False, sent=None)
        if task.part:
            task.part.is_lost = False
    if task.job and verdict.failure and verdict.failure.cause is Cause.APPEND:
        state.note_append_failure(state.jobs[task.job], "")
    if verdict.resend is not Resend.NOTHING:
        for run in state.open_runs.values():
            run.stock.tasks.discard(task.id)
            if verdict.resend is Resend.OWN_AND_COMMON:
                run.stock.trees.discard(task.tree)
        if task.attempt and task.attempt.result is TaskEnd.LOST_FOLDER:
            task.checkpoint = task.checkpoint._replace(is_remote=False, sent=None)
    task.attempts, task.retries_spent = verdict.attempts, verdict.retries_spent
    task.interruptions, task.raised = verdict.interruptions, verdict.raised
    if task.is_done:  # Before it gets another tag.
        task.succeeded_in = task.succeeded_in or (task.run, task.tag_number)
    task.tag_number, task.failure = verdict.tag_number, verdict.failure
    state.move(task, verdict.phase)
