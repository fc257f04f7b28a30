"""What jobs' scripts have said, as values. record/events.py makes them of the lines that docs/formats.md describes."""

from __future__ import annotations

import contextlib
from typing import Any

import msgspec

from dispatcher.model import Presence
from dispatcher.record import values
from dispatcher.record.entries.base import Entry
from dispatcher.record.last_words import Words
from dispatcher.record.rows import JobState
from dispatcher.record.state import State
from dispatcher.record.values import Attempt, Phase
from dispatcher.script.layout import ScriptEnd, TaskEnd

MAX_WARNINGS = 5


class Event(msgspec.Struct, array_like=True, tag=str.lower):
    time: float  # By the job's clock.

    def apply(self, state: State, job: JobState) -> None:
        """Change the state."""


# About the job.


class Begin(Event):
    id: str
    host: str

    def apply(self, state: State, job: JobState) -> None:
        if job.began is not None:
            job.earlier_spells += ((job.began, job.last_event),)
        job.claimed, job.began, job.host, job.exit = True, self.time, self.host, None
        job.time_is_up, job.gave_up_on = False, ""
        if job.whole_id(self.id) != job.id or job.presence in (Presence.UNCONFIRMED, Presence.WAITING):
            job.follow(self.id, job.heard)


class Replicas(Event):
    count: int

    def apply(self, state: State, job: JobState) -> None:
        job.replicas = self.count


class Disk(Event):
    def apply(self, state: State, job: JobState) -> None:
        job.appends_may_clash = True


class Alive(Event):
    pass


class Warn(Event):
    text: str

    def apply(self, state: State, job: JobState) -> None:
        if self.text not in job.warnings:
            job.warnings = (*job.warnings, self.text)[-MAX_WARNINGS:]


class Lacks(Event):
    path: str

    def apply(self, state: State, job: JobState) -> None:
        tree = state.trees[state.task_at(job, 0).tree]
        if any(each.path == self.path for each in tree.common):
            state.runs[job.run].stock.lacks.setdefault(tree.id, set()).add(self.path)


class Sick(Event):
    node: str

    def apply(self, state: State, job: JobState) -> None:
        job.gave_up_on = self.node


class Append(Event):
    failure: str

    def apply(self, state: State, job: JobState) -> None:
        state.note_append_failure(job, self.failure)


class Unstored(Event):
    files: values.Unstored

    def apply(self, state: State, job: JobState) -> None:
        job.unstored += (self.files,)


class Expired(Event):
    def apply(self, state: State, job: JobState) -> None:
        job.time_is_up = True


class Exit(Event):
    how: ScriptEnd
    status: int

    def apply(self, state: State, job: JobState) -> None:
        job.exit = values.Exit(self.time, self.how, self.status)


# About the task that has this number in the job. Once it has gone on to another job, they change only this job's row.


class Take(Event):
    number: int
    home: str
    position: int

    def apply(self, state: State, job: JobState) -> None:
        home = state.jobs[self.home]
        job.taken[self.number] = home.members[self.position]
        task = state.versions[job.taken[self.number]]
        was_known = task.job == job.name and task.number < 0
        if task.phase is Phase.LIVE and (was_known or state.speaks_of(home, self.position)):
            state.hand_over(task, job, self.number)


class Start(Event):
    number: int
    host: str = ""

    def apply(self, state: State, job: JobState) -> None:
        task = state.task_at(job, self.number)
        if (part := task.part) and task.attempt and state.speaks_of(job, self.number):
            part.tried = None if part.expected is None or part.tried is None else (*part.tried, *part.expected)
        if earlier := job.attempts.get(self.number):
            job.earlier_attempts += ((self.number, earlier),)
        state.note_attempt(job, self.number, Attempt(self.time, host=self.host))
        state.note_tried(task)
        if state.speaks_of(job, self.number):
            if task.spec.checkpoints:
                task.checkpoint = task.checkpoint._replace(is_remote=True, may_be_torn=True, size=0)
            if task.part:
                task.part.expected = None
            task.is_open = task.is_failing = False
            state.reindex(task)


class Step(Event):
    number: int

    def apply(self, state: State, job: JobState) -> None:
        job.progressed = True
        if state.speaks_of(job, self.number):
            task = state.task_at(job, self.number)
            task.stepped_in = (job.run, task.tag_number)


class Spoilt(Event):
    number: int

    def apply(self, state: State, job: JobState) -> None:
        if state.speaks_of(job, self.number):
            state.task_at(job, self.number).is_spoilt = True


class Unit(Event):
    number: int
    count: int

    def apply(self, state: State, job: JobState) -> None:
        if state.speaks_of(job, self.number):
            task = state.task_at(job, self.number)
            task.checkpoint = task.checkpoint._replace(size=self.count)


class Saved(Event):
    number: int
    has_changed: bool

    def apply(self, state: State, job: JobState) -> None:
        state.note_attempt(job, self.number, job.attempts[self.number]._replace(saved=self.has_changed))
        task = state.task_at(job, self.number)
        if self.has_changed and not task.is_done:
            task.checkpoint = task.checkpoint._replace(was_saved=True)


class Whole(Event):
    number: int

    def apply(self, state: State, job: JobState) -> None:
        if state.speaks_of(job, self.number):
            task = state.task_at(job, self.number)
            task.checkpoint = task.checkpoint._replace(may_be_torn=False)


class Wrote(Event):
    number: int
    changed: dict[str, float]
    created: tuple[str, ...]

    def apply(self, state: State, job: JobState) -> None:
        if (part := state.task_at(job, self.number).part) and state.speaks_of(job, self.number):
            part.wrote.update(self.changed)
            part.expected, part.created = tuple(self.changed), self.created


class Said(Event):
    number: int
    words: Words

    def apply(self, state: State, job: JobState) -> None:
        state.note_attempt(job, self.number, job.attempts[self.number]._replace(words=self.words))


class Kept(Event):
    number: int

    def apply(self, state: State, job: JobState) -> None:
        earlier = job.attempts.get(self.number)
        has_succeeded_here = earlier is not None and earlier.result is TaskEnd.OK
        _end(
            state,
            job,
            self.number,
            earlier if earlier and has_succeeded_here else Attempt(self.time, self.time, TaskEnd.KEPT),
        )


class End(Event):
    number: int
    result: TaskEnd
    code: int
    step: int
    detail: str
    output_count: int

    def apply(self, state: State, job: JobState) -> None:
        began = job.attempts.get(self.number) or Attempt(self.time)
        outcome = (self.result, self.code, self.step, self.detail, self.output_count)
        _end(state, job, self.number, Attempt(began.start, self.time, *outcome, began.saved, began.words, began.host))


def _end(state: State, job: JobState, number: int, attempt: Attempt) -> None:
    """A success needs no verdict. What follows from any other end is for the rules."""
    task = state.task_at(job, number)
    state.note_attempt(job, number, attempt)
    if attempt.result is TaskEnd.OK:
        job.last_success = attempt.end
    if not state.speaks_of(job, number) or task.is_done:
        return
    if task.is_replaced:
        state.move(task, Phase.ABANDONED)
    elif job.replicated:
        return
    elif attempt.result is TaskEnd.OK or attempt.result is TaskEnd.KEPT:
        job.progressed = True
        task.attempts += attempt.has_run
        state.move(task, Phase.FINISHED)
    else:
        task.is_open, task.is_failing = False, task.phase is Phase.LIVE
        state.reindex(task)


AnyEvent = (Begin | Replicas | Disk | Alive | Warn | Lacks | Sick | Append | Unstored | Expired | Exit) | (
    Take | Start | Step | Spoilt | Unit | Saved | Whole | Wrote | Said | Kept | End
)


class Events(Entry):
    """By job: the offset that its file has now been read to, and what was new there."""

    time: float
    news: dict[str, tuple[int, list[AnyEvent]]]

    def apply(self, state: State) -> None:
        for name, (offset, events) in self.news.items():
            job = state.jobs[name]
            job.offset, job.heard = offset, self.time
            if job.presence is Presence.GONE:
                job.since = self.time
            queued_id, reason = job.id if job.presence is Presence.WAITING else None, job.reason
            for event in events:
                with contextlib.suppress(LookupError):  # Two half lines may read as one, about no task of the job's.
                    event.apply(state, job)
                    job.last_event = event.time
            # If the job began, was stopped and was requeued before this was read, the scheduler's word is newer.
            if queued_id and job.id == queued_id and job.exit and not job.exit.how.is_final:
                job.presence, job.reason = Presence.WAITING, reason

    def to_json(self) -> dict[str, Any]:
        return dict(msgspec.to_builtins(self))
