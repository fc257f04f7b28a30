"""What a record replays to: its rows, and indexes of them. Only entries change it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

import msgspec

from dispatcher.model import Feed, Input, TaskSpec
from dispatcher.record.rows import JobState, RunFolder, Stock, TaskState, Tree
from dispatcher.record.values import (
    NO_CHECKPOINT,
    Attempt,
    Ending,
    Environment,
    Files,
    Home,
    Phase,
    Selection,
    Settings,
)
from dispatcher.script.layout import TaskEnd

Tasks = dict[TaskState, None]  # A set that keeps its order.


@dataclass(slots=True, eq=False)
class Pool:
    """The index of the jobs that may run each other's tasks."""

    id: str
    site: str = ""
    jobs: list[JobState] = field(default_factory=list)
    seats: int = 0  # How many lists have been given a number.
    open: Tasks = field(default_factory=dict)
    unready: Tasks = field(default_factory=dict)  # Those of them that lack a producer's result.
    running: Tasks = field(default_factory=dict)


class State(msgspec.Struct, dict=True, eq=False):
    """The fields are all that a snapshot holds. The indexes follow from them."""

    home: Home = Home("", "", "")
    created: float = 0.0
    identities: set[str] = set()  # Of every folder that has been its home.
    name: str | None = None
    has_completed: bool = False  # Under that name, and nothing has been submitted since.
    changes: int = 0  # How many entries have been applied.

    # Of the latest session.
    settings: Settings | None = None
    env: str = ""
    own_envs: dict[str, str] = {}
    boot: str = ""
    began: float = 0.0
    ended: float = 0.0
    ending: Ending | None = None
    has_asked: bool = False  # It ended by asking about inputs that had changed meanwhile.
    forced: bool = False  # A `rerun` is under way.
    reruns: int = 0  # How many have been begun.
    completed_before: int = 0  # How many of the listed tasks a completed run had finished when it began.
    proven: bool = False  # Some task has succeeded in the current environment.
    tried: dict[int, None] = {}  # Until then, this session's tasks as they started.
    own_failures: int = 0  # Retries that tasks have spent by failing themselves, since the run last ended.
    failed_before: int = 0  # How many failed tasks it was told to leave alone.

    # The tables.
    versions: list[TaskState] = []  # Of all tasks that it has ever had.
    order: list[int] = []  # Those of the latest task list.
    jobs: dict[str, JobState] = {}
    trees: dict[str, Tree] = {}
    runs: dict[str, RunFolder] = {}
    labels: dict[str, str] = {}  # Of every site that it has had, by key.
    environments: dict[str, Environment] = {}  # By digest.

    # Files that are no single task's.
    common_due: bool = False  # Jobs have run since the common outputs last came home.
    common_fetching: bool = False
    common_files: dict[str, int] = {}
    shared_parts: list[Files] = msgspec.field(default_factory=lambda: [()])  # See `Part.maybe`.
    byproducts: dict[str, int] = {}  # What jobs wrote among the inputs, outside any task's own folder.
    made_executable: dict[str, str] = {}  # Inputs that a job has given that right, with their digests.
    notices: dict[str, tuple[Input, ...]] = {}  # Lists of noticed files and values, by a digest of their content.
    arrived: dict[str, int] = {}  # Large files of an unfinished download.

    def __post_init__(self) -> None:
        if not self.changes:  # Or it is from a snapshot, whose versions have yet to be put in.
            self.build_indexes()

    def build_indexes(self) -> None:
        """By them, a turn of the driver costs as much as its news."""
        self.open_runs = {run.site: run for run in self.runs.values() if not run.is_retired}
        self.news: Tasks | None = None  # While somebody follows them: the tasks that may have changed.
        self.live: dict[str, JobState] = {}  # The jobs that are not closed.
        self.unappended: dict[str, JobState] = {}  # With an `append_failure`.
        self.pools: dict[str, Pool] = {}  # Of the open runs.
        self.job_numbers: Counter[str] = Counter()  # The highest so far, by job hash.
        for job in self.jobs.values():
            self.add_job(job)

        self.tasks = {task.uid: task for task in self.versions if not task.is_dropped}
        self._later_versions = {task.first_uid: task for task in self.tasks.values() if task.first_uid != task.uid}
        self.listed = [self.versions[each] for each in self.order]
        self.counts = Counter(task.phase for task in self.listed if task.is_listed)
        self.replaced: dict[str, TaskState] = {}  # Old versions that may still run, by uid.
        self.pending: Tasks = {}  # Those that become so from now on come last.
        self.finished: Tasks = {}
        self.cancelled: Tasks = {}
        self.recalled: Tasks = {}
        self.failing: Tasks = {}
        self.retrying: Tasks = {}  # Unfinished, after an attempt that did not succeed.
        self.logs_due: Tasks = {}
        self.unannounced: Tasks = {}
        self.unsynced: Tasks = {}
        self.old_parts: Tasks = {}
        self.unaudited: Tasks = {}  # Those that are in no job, and have no result.
        self.writers = [task for task in self.versions if task.job or task.files]  # And again when their files change.
        self._held: dict[str, Tasks] = {}  # By job.
        self.consumers: dict[str, dict[TaskState, Feed]] = {}  # By their producer's first uid.
        self.later_ones: dict[str, Tasks] = {}  # Versions, by each family that has been among their `earlier_readers`.
        self.lacking: dict[TaskState, int] = {}  # How many results a task has yet to get, if any.
        self.moves: list[TaskState] = []  # Where tasks feed each other: each task again when its phase changes.
        self.setbacks: Tasks = {}  # Those that have ended without a result, or are to start over with another tag.
        self.tamperers: Tasks = {}  # Their latest attempt changed a result that they read.
        for task in self.tasks.values():
            self._link(task)
        for task in self.versions:
            self.reindex(task)
            if task.job and task.attempt == (in_job := self.jobs[task.job].attempts.get(task.number)):
                task.attempt = in_job  # Decoding has made two of it.

    # Looking things up.

    @property
    def selection(self) -> Selection | None:
        return self.settings.selection if self.settings else None

    @property
    def has_had_machines(self) -> bool:
        """Several, or a list of them."""
        return any(self.labels)

    def find(self, uid: str) -> TaskState | None:
        return self.tasks.get(uid) or self.replaced.get(uid)

    def current_version(self, first_uid: str) -> TaskState | None:
        return self._later_versions.get(first_uid) or self.tasks.get(first_uid)

    def producers_of(self, task: TaskState) -> Iterator[tuple[TaskState, Feed]]:
        """Their current versions, but for those that it does without."""
        for feed in task.spec.flow.feeds:
            if not feed.is_missing and (producer := self.current_version(feed.task)):
                yield producer, feed

    def consumers_of(self, task: TaskState) -> list[TaskState]:
        """But for those that do without it."""
        return [each for each, feed in self.consumers.get(task.first_uid, {}).items() if not feed.is_missing]

    def job_of(self, task: TaskState) -> JobState | None:
        """Its latest."""
        return self.jobs[task.job] if task.job else None

    def members(self, job: JobState) -> list[TaskState]:
        return [self.versions[each] for each in job.members]

    def task_at(self, job: JobState, number: int) -> TaskState:
        return self.versions[job.members[number] if 0 <= number < len(job.members) else job.taken[number]]

    def speaks_of(self, job: JobState, number: int) -> bool:
        """Whether this number stands for its task's latest place. A pool may give a job the same task again."""
        task = self.task_at(job, number)
        return task.job == job.name and task.number == number

    def held_by(self, job: JobState) -> Collection[TaskState]:
        """Its tasks that have no verdict yet."""
        return self._held.get(job.name, ())

    def attempts_held_by(self, job: JobState) -> list[tuple[TaskState, Attempt | None]]:
        """The same, each with its attempt if it has started."""
        return [(task, job.attempts.get(task.number)) for task in self.held_by(job)]

    def pool_of(self, job: JobState) -> Pool | None:
        return self.pools.get(job.pool) if job.pool and self.is_open(job.run) else None

    def is_open(self, run_id: str) -> bool:
        return run_id in self.runs and not self.runs[run_id].is_retired

    def ran_in_this_run(self, task: TaskState) -> bool:
        """Whether the task's latest job had a run folder that is still in use."""
        return self.is_open(task.run)

    def site_of(self, item: TaskState | JobState) -> str:
        """For a task, that of its latest job."""
        return self.runs[item.run].site if item.run in self.runs else ""

    def live_at(self, site: str) -> list[JobState]:
        run = self.open_runs.get(site)
        return [job for job in self.live.values() if job.run == run.id] if run else []

    def pools_at(self, site: str) -> list[Pool]:
        return [pool for pool in self.pools.values() if pool.site == site]

    def at(self, site: str, tasks: Iterable[TaskState]) -> Iterator[TaskState]:
        """Those of them whose latest job was there."""
        return (task for task in tasks if self.site_of(task) == site) if site or self.has_had_machines else iter(tasks)

    def stock_at(self, site: str) -> Stock:
        return self.open_runs[site].stock if site in self.open_runs else Stock()

    def has_current_env(self, task: TaskState) -> bool:
        return task.env.rpartition("+")[2] == self.own_envs.get(task.spec.needs.profile, self.env)

    # For entries.

    def add_job(self, job: JobState) -> None:
        self.jobs[job.name] = job
        self.job_numbers[job.job_hash] = max(self.job_numbers[job.job_hash], int(job.name.rpartition("-")[2]))
        if job.pool and self.is_open(job.run):
            pool = self.pools.setdefault(job.pool, Pool(job.pool, self.site_of(job)))
            pool.jobs.append(job)
            pool.seats = max(pool.seats, job.seat + 1)
        if job.closed is None:
            self.live[job.name] = job
        self.note_append_failure(job, job.append_failure)

    def note_append_failure(self, job: JobState, words: str) -> None:
        job.append_failure = words
        if words:
            self.unappended[job.name] = job
        else:
            self.unappended.pop(job.name, None)

    def add(self, task: TaskState) -> None:
        self.versions.append(task)
        self.tasks[task.uid], task.moved_at = task, self.changes
        if task.first_uid != task.uid:
            self._later_versions[task.first_uid] = task
        self._link(task)
        self.reindex(task)

    def describe(self, task: TaskState, spec: TaskSpec) -> None:
        self._unlink(task)
        task.spec = spec
        self._link(task)
        self.reindex(task)

    def drop(self, task: TaskState) -> None:
        del self.tasks[task.uid]
        self._unlink(task)
        self._count_result(task, -task.is_done)
        self._later_versions.pop(task.first_uid, None)
        self.trees[task.tree].has_old_versions = True
        if task.is_listed:
            self.counts[task.phase] -= 1
        task.is_dropped, task.position = True, None
        task.is_recalled = task.is_failing = task.logs_are_due = task.is_unannounced = False
        if task.part:
            task.part.is_old = True
        self.reindex(task)

    def move(self, task: TaskState, phase: Phase) -> None:
        """The one place where a task's phase changes."""
        if task.is_listed:
            self.counts[task.phase] -= 1
            self.counts[phase] += 1
        was_done, task.phase, task.moved_at = task.is_done, phase, self.changes
        if was_done and not task.is_done:
            task.succeeded_in = task.succeeded_in or (task.run, task.tag_number)
        if (self.consumers or self.later_ones or task.spec.flow.inputs) and not task.is_dropped:
            self.moves.append(task)
            self._count_result(task, task.is_done - was_done)
        task.is_failing = task.is_unannounced = False
        task.logs_are_due = phase is Phase.FAILED and not task.is_dropped
        if phase is not Phase.LIVE:
            task.is_recalled = task.is_open = task.is_taken = False
        if phase is Phase.FINISHED and not task.is_dropped:
            self.proven = self.proven or self.has_current_env(task)
            task.failure, task.checkpoint, task.cancel = None, NO_CHECKPOINT, None
        self.pending.pop(task, None)
        self.reindex(task)

    def hand_over(self, task: TaskState, job: JobState, number: int, is_open: bool = False) -> None:
        if earlier := self.job_of(task):
            self._index_in_job(task, earlier, is_held=False)
        task.job, task.number, task.is_open = job.name, number, is_open
        task.job_created = max(task.job_created, job.created)  # It may have been fed to a job that is older than it.
        self.reindex(task)

    def note_attempt(self, job: JobState, number: int, attempt: Attempt) -> None:
        job.attempts[number] = attempt
        if self.speaks_of(job, number) and attempt.has_run:
            self.task_at(job, number).attempt = attempt

    def note_tried(self, task: TaskState) -> None:
        if not self.proven and task.is_listed:
            self.tried[task.id] = None

    def note_earlier_work(self, listed: Collection[TaskState]) -> None:
        self.completed_before += sum(task.completed for task in listed)
        self.proven = self.proven or any(task.is_done and self.has_current_env(task) for task in listed)

    def share(self, files: Files) -> int:
        """Returns their place in `shared_parts`."""
        if files not in self.shared_parts:
            self.shared_parts.append(files)
        return self.shared_parts.index(files)

    def reindex(self, task: TaskState) -> None:
        """Call it after a change to any field that it reads."""
        is_current, phase = not task.is_dropped, task.phase
        if self.news is not None:
            self.news[task] = None
        _file(self.pending, task, is_current and phase is Phase.PENDING)
        _file(self.finished, task, is_current and phase is Phase.FINISHED)
        _file(self.cancelled, task, is_current and task.cancel is not None)
        _file(self.recalled, task, task.is_recalled)
        _file(self.failing, task, task.is_failing)
        is_unfinished = is_current and (phase is Phase.PENDING or phase is Phase.LIVE)
        _file(self.retrying, task, is_unfinished and (task.is_failing or task.failure is not None))
        _file(self.logs_due, task, task.logs_are_due)
        _file(self.unannounced, task, task.is_unannounced)
        _file(self.unsynced, task, task.is_unsynced)
        _file(self.unaudited, task, task.is_unaudited and phase is not Phase.LIVE and not task.is_done)
        _file(self.old_parts, task, task.part is not None and task.part.is_old)
        has_ended = phase is Phase.FAILED or phase is Phase.ABANDONED
        _file(self.setbacks, task, is_current and (has_ended or (phase is Phase.PENDING and task.tag_number > 0)))
        if task.spec.flow.feeds:
            _file(self.tamperers, task, task.attempt is not None and task.attempt.result is TaskEnd.CHANGED_INPUT)
        for family in task.earlier_readers:
            self.later_ones.setdefault(family, {})[task] = None
        if task.is_replaced:
            self.replaced[task.uid] = task
        elif self.replaced.get(task.uid) is task:
            del self.replaced[task.uid]
        if task.job:
            self._index_in_job(task, self.jobs[task.job], is_held=phase is Phase.LIVE)

    def _link(self, task: TaskState) -> None:
        for feed in task.spec.flow.feeds:
            self.consumers.setdefault(feed.task, {})[task] = feed
            if not (feed.is_missing or ((producer := self.current_version(feed.task)) and producer.is_done)):
                self.lacking[task] = self.lacking.get(task, 0) + 1

    def _unlink(self, task: TaskState) -> None:
        self.lacking.pop(task, None)
        for feed in task.spec.flow.feeds:
            del self.consumers[feed.task][task]
            if not self.consumers[feed.task]:
                del self.consumers[feed.task]

    def _count_result(self, producer: TaskState, change: int) -> None:
        for task in self.consumers_of(producer) if change else ():
            if lacking := self.lacking.pop(task, 0) - change:
                self.lacking[task] = lacking
            self.reindex(task)

    def _index_in_job(self, task: TaskState, job: JobState, is_held: bool) -> None:
        _file(self._held.setdefault(job.name, {}), task, is_held)
        if pool := self.pool_of(job):
            attempt = job.attempts.get(task.number)
            _file(pool.open, task, is_held and task.is_open)
            _file(pool.unready, task, is_held and task.is_open and task in self.lacking)
            _file(pool.running, task, is_held and attempt is not None and attempt.end is None)


def _file(index: Tasks, task: TaskState, belongs: bool) -> None:
    if belongs:
        index[task] = None
    elif task in index:
        del index[task]
        if not index:
            index.clear()  # Or going through it would take as long as when it was fullest.
