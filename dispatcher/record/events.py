"""Applying the lines that a job's script wrote (docs/formats.md) to its job."""

from __future__ import annotations

from dispatcher.model import Presence
from dispatcher.record.attempts import Attempt
from dispatcher.record.last_words import Words
from dispatcher.record.state import JobState, State
from dispatcher.record.values import Exit, Phase, Unstored
from dispatcher.script.layout import NAME_SEPARATOR, Event, ScriptEnd, TaskEnd

MAX_WARNINGS = 5
_EVENTS = {each.value: each for each in Event}  # Calling an enum is slow, and there are two lines for each task.
_TASK_ENDS = {each.value: each for each in TaskEnd}


def whole_lines(data: bytes) -> bytes:
    """The part that is safe to consume. NFS can show NULs where an append has not landed yet."""
    data = data.partition(b"\0")[0]
    return data[: data.rfind(b"\n") + 1]


def apply(state: State, job: JobState, text: str, now: float) -> None:
    queued_id, reason = job.id if job.presence is Presence.WAITING else None, job.reason
    for line in text.split("\n"):
        try:
            stamp, word, rest = line.split(" ", 2)
            time = float(stamp.replace(",", "."))  # Bash writes it as the job's locale has it.
            _apply(state, job, time, _EVENTS[word], rest, now)
            job.last_event = time
        except (ValueError, LookupError):
            continue  # A full disk can leave half a line. Tags make up for what it would have said.
    # If the job began, was stopped and was requeued before these lines were read, the scheduler's word is newer.
    if queued_id and job.id == queued_id and job.exit and not job.exit.how.is_final:
        job.presence, job.reason = Presence.WAITING, reason


def _apply(state: State, job: JobState, time: float, event: Event, rest: str, now: float) -> None:
    match event:
        case Event.START:
            _started(state, job, int(rest), time)
        case Event.END:
            number, _, outcome = rest.partition(" ")
            started = job.attempts.get(int(number)) or Attempt(time)
            _ended(state, job, int(number), _as_it_ended(started, time, outcome))
        case Event.KEPT:
            earlier = job.attempts.get(int(rest))
            if earlier is None or earlier.result is not TaskEnd.OK:
                earlier = Attempt(time, time, TaskEnd.KEPT)
            _ended(state, job, int(rest), earlier)
        case Event.WROTE:
            number, _, files = rest.partition(" ")
            _wrote(job, int(number), files.split(NAME_SEPARATOR)[1:])
        case Event.SAVED:
            number, answer = rest.split(" ")
            job.attempts[int(number)] = job.attempts[int(number)]._replace(saved=answer == "1")
            task = job.task_at(int(number))
            if answer == "1" and not task.is_done:
                task.checkpoint = task.checkpoint._replace(was_saved=True)
        case Event.WHOLE if job.speaks_of(int(rest)):
            task = job.task_at(int(rest))
            task.checkpoint = task.checkpoint._replace(may_be_torn=False)
        case Event.APPEND:
            job.append_failure, state.unappended[job.name] = rest, job
            if not rest:
                del state.unappended[job.name]
        case Event.UNSTORED:
            count, size, names = rest.split(" ", 2)
            job.unstored += (Unstored(int(count), int(size), tuple(names.split(NAME_SEPARATOR)[1:])),)
        case Event.SAID:
            number, stream, is_cut, text = rest.split(" ", 3)
            words = Words.from_event(stream, is_cut == "1", text)
            job.attempts[int(number)] = job.attempts[int(number)]._replace(words=words)
        case Event.TAKE:
            number, home, position = rest.split(" ")
            _took(job, int(number), state.jobs[home], int(position))
        case Event.SICK:
            job.gave_up_on = rest
        case Event.LACKS:
            tree = state.trees[job.members[0].tree]
            tree.lacks.update(each.path for each in tree.common if each.path == rest)
        case Event.REPLICAS:
            job.replicas = int(rest)
        case Event.STEP:
            job.progressed = True
        case Event.BEGIN:
            job_id, _, job.host = rest.rpartition(" ")
            if job.began is not None:
                job.earlier_spells += ((job.began, job.last_event),)
            job.claimed, job.began, job.exit = True, time, None
            job.time_is_up, job.gave_up_on = False, ""
            if whole_id(job, job_id) != job.id or job.presence in (Presence.UNCONFIRMED, Presence.WAITING):
                follow(job, job_id, now)
        case Event.EXPIRED:
            job.time_is_up = True
        case Event.EXIT:
            how, status = rest.split(" ")
            job.exit = Exit(time, ScriptEnd(how), int(status))
        case Event.WARN if rest not in job.warnings:
            job.warnings = (*job.warnings, rest)[-MAX_WARNINGS:]


def follow(job: JobState, job_id: str, now: float) -> None:
    """The copy that holds the claim is the job, whichever id a submit returned."""
    job.id, job.presence, job.since = whole_id(job, job_id), Presence.RUNNING, now
    job.reason, job.cause = "", None


def whole_id(job: JobState, job_id: str) -> str:
    """A script may not know that its id needs the `;cluster` that the submit's reply had."""
    _, separator, cluster = (job.id or "").partition(";")
    return job_id if ";" in job_id else job_id + separator + cluster


def _took(job: JobState, number: int, home: JobState, position: int) -> None:
    task = job.taken[number] = home.members[position]
    was_known = task.job is job and task.number < 0
    if task.phase is Phase.LIVE and (was_known or home.speaks_of(position)):
        job.hold(task, number)


def _started(state: State, job: JobState, number: int, time: float) -> None:
    task = job.task_at(number)
    if earlier := job.attempts.get(number):
        job.earlier_attempts += ((number, earlier),)
    job.attempts[number] = Attempt(time)
    state.note_tried(task)
    if not job.speaks_of(number):
        return
    if task.spec.checkpoints:
        task.checkpoint = task.checkpoint._replace(is_remote=True, may_be_torn=True)
    if task.part:
        task.part.expected = None
    if job.pool and task.phase is Phase.LIVE:
        job.pool.open.pop(task, None)
        job.pool.running.add(task)
    if state.failing:  # It was stopped, and its job has been requeued since.
        state.failing.pop(task.uid, None)


def _wrote(job: JobState, number: int, files: list[str]) -> None:
    """Each file is its time of change, a space and its path. `+` comes first if it was not there before."""
    changed = {path: float(time) for time, _, path in (file.partition(" ") for file in files)}
    task = job.task_at(number)
    if task.part and job.speaks_of(number):
        task.part.wrote.update(changed)
        task.part.expected = tuple(changed)
        task.part.created = tuple(file.partition(" ")[2] for file in files if file.startswith("+"))


def _as_it_ended(started: Attempt, time: float, outcome: str) -> Attempt:
    code, step, word, *rest = outcome.split(" ", 3)
    result, detail, output_count = _TASK_ENDS[word], "", 0
    if rest and result is TaskEnd.OK:
        output_count = int(rest[0])
    elif rest:
        detail = rest[0]
    return Attempt(
        started.start, time, result, int(code), int(step), detail, output_count, started.saved, started.words
    )


def _ended(state: State, job: JobState, number: int, attempt: Attempt) -> None:
    task = job.task_at(number)
    if attempt.result is TaskEnd.KEPT and job.speaks_of(number):
        task.earlier_attempt = task.attempt
    job.attempts[number] = attempt
    if attempt.result is TaskEnd.OK:
        job.last_success = attempt.end
    if not job.speaks_of(number) or task.is_done:
        return
    if job.pool:
        job.pool.open.pop(task, None)
        job.pool.running.discard(task)
    if task.uid in state.replaced:
        state.move(task, Phase.ABANDONED)
    elif job.replicated:
        return
    elif attempt.result is TaskEnd.OK or attempt.result is TaskEnd.KEPT:
        job.progressed = True
        if attempt.result is TaskEnd.OK:
            task.attempts += 1
        state.move(task, Phase.FINISHED)
    elif task.phase is Phase.LIVE:
        state.failing[task.uid] = task
