"""Bringing results and logs home. This runs beside the driver's loop, and returns what it did for that to record."""

from __future__ import annotations

import contextlib
import os
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from dispatcher.contexts.disk_leftovers import DiskLeftovers
from dispatcher.contexts.logbox import LogBox
from dispatcher.contexts.transfer import Inbox, Meter, UnreadableError, UnwritableError
from dispatcher.engine.files import failure_file, staying
from dispatcher.engine.files.copies import is_copied_to
from dispatcher.engine.files.holding import Holding
from dispatcher.engine.files.landing import Aside, Landing, Neighbourhood
from dispatcher.engine.files.making_way import WayMaker
from dispatcher.engine.files.sending import Sender
from dispatcher.engine.ledger.scopes import written_by
from dispatcher.engine.session import Session, growing, until_next_admission
from dispatcher.engine.target import Target
from dispatcher.errors import TryLaterError
from dispatcher.helpers import log, paths, shared_disk
from dispatcher.helpers.disk import disk_errors
from dispatcher.helpers.lookup import Listing
from dispatcher.helpers.shared_disk import status_of
from dispatcher.model import Cause, JobRef, Want
from dispatcher.record.entries import (
    Arrived,
    Byproducts,
    CheckpointsCollected,
    Collected,
    Entry,
    Finding,
    LogsCollected,
    Stayed,
)
from dispatcher.record.last_words import tidied
from dispatcher.record.rows import TaskState
from dispatcher.record.values import Failure, Files
from dispatcher.script import layout
from dispatcher.script.layout import TaskEnd

STDERR_TAIL = 1000
OBJECTS_AT_ONCE = 64
_WAS_THERE = "what has that name was there before, and the task did not write to it"


class Haul(NamedTuple):
    """What came of one download."""

    entries: Sequence[Entry] = ()
    failures: Sequence[tuple[TaskState, Failure]] = ()  # Tasks whose outputs could not be had.
    received: Sequence[tuple[str, bool]] = ()  # Jobs, and whether their service had their files.


class Got(NamedTuple):
    listing: Sequence[str]  # All that matched.
    files: Files  # Those that were let in.


class Downloader:
    def __init__(self, session: Session, target: Target, holding: Holding, sender: Sender, meter: Meter) -> None:
        self._session, self._target, self._holding, self._meter = session, target, holding, meter
        self._sender = sender
        self._work_dir = session.request.work_dir
        self._news: deque[Entry] = deque()
        self._ledger = holding.books.ledger
        self.way = WayMaker(session, target, holding)
        self.around = Neighbourhood(session, self._ledger, self.way.superseded, holding.originals)

    def take_news(self) -> list[Entry]:
        """The large files that have arrived ahead of the rest of their download."""
        return [self._news.popleft() for _ in range(len(self._news))]

    def receive(self, job: JobRef) -> Haul:
        return Haul(received=[(job.name, self._target.machine.receive(job, self._meter.add))])

    def results(self, tasks: list[TaskState]) -> Haul:
        undeclared = self._made_by([task for task in tasks if self._session.request.wants_all_of(task.spec)])
        wants = [self._want(task, undeclared.get(task, ())) for task in tasks]
        home: dict[TaskState, Files] = {}
        byproducts: dict[str, int] = {}
        failures, (findings, new) = [], self._holding.books.audit.of(tasks)
        kept = staying.take(self._target, self._ledger, tasks)
        for task, got in zip(tasks, self._get_some(tasks, wants), strict=False):
            stayed = [name for name, _, _ in kept[task].files] if task in kept else []
            if isinstance(got, Failure):
                failures.append((task, got))
            elif lacking := self._lacking(task, [*got.listing, *stayed]):
                failures.append((task, Failure(Cause.LOST_OUTPUT, detail=lacking)))
            elif self._holding.has_copies:
                home[task] = got.files
                if (
                    task in undeclared
                    and self._holding.jobs_share_a_tree
                    and not self._holding.books.scopes.is_alone(task)
                ):
                    own_names = {*task.spec.logs, *written_by(task.spec)}
                    home[task] = tuple(each for each in got.files if each[0] in own_names)
                    anyones = (each for each in got.files if each[0] not in own_names)
                    byproducts.update((paths.join(task.spec.folder, name), mtime) for name, mtime in anyones)
            else:
                own = self._written_by(task, findings.get(task, Finding()), got.files)
                if old := self._not_written(task, got.files, own):
                    failures.append((task, Failure(Cause.MISSING_OUTPUT, detail=f"{old}\n{_WAS_THERE}")))
                else:
                    home[task] = own
        self.way.after_download(home, succeeded=True)
        if kept := {task: result for task, result in kept.items() if task in home}:
            staying.set_copies_aside(self._session, self.way.superseded, kept)
            new.append(Stayed({task.uid: result for task, result in kept.items()}))
        if byproducts:
            new.append(Byproducts(byproducts))
        if home:
            new.append(Collected({task.uid: files for task, files in home.items()}))
        return Haul(new, failures)

    def _written_by(self, task: TaskState, found: Finding, files: Files) -> Files:
        """In place: an output counts only if this version wrote it. One that is an input too, it may leave alone."""
        spec, own = task.spec, dict(task.made + task.rewrote + task.files + found.made + found.rewrote)
        named = {*spec.logs, *(each.path for each in spec.inputs if each.path in spec.results)}
        if self._holding.books.scopes.is_alone(task) and task.noticed is not None:
            return tuple(each for each in files if each[0] in own or each[0] in named)
        start = self._holding.books.audit.start_of(task)  # No mark covers what a neighbour may write too.
        found_now = ((each, status_of(f"{self._work_dir}/{spec.folder}/{each[0]}")) for each in files)
        return tuple(
            each
            for each, status in found_now
            if each[0] in own or each[0] in named or (status and status.st_ctime_ns >= start)
        )

    def _not_written(self, task: TaskState, files: Files, own: Files) -> str:
        """A required output that is there only as it was before the task."""
        if len(own) == len(files) or self._session.request.options.allow_overlaps:
            return ""
        inputs = dict.fromkeys((each.path for each in task.spec.inputs), 0)
        required = task.spec.outputs if task.required is None else task.required
        has_files = Listing(name for name, mtime in files if mtime)
        return next((each for each in unmatched(required, inputs | dict(own)) if has_files.select(each)), "")

    def _want(self, task: TaskState, undeclared: Sequence[str]) -> Want:
        declared = self._to_fetch(task)
        logs = tuple(name for name in task.spec.logs if self._holding.has_copies and not paths.covers(declared, name))
        return Want(task.tree, task.spec.folder, (*declared, *undeclared), task.tag, True, logs=logs)

    def _to_fetch(self, task: TaskState) -> tuple[str, ...]:
        """With the logs too, if a failure's are at home: they would pass for this attempt's."""
        at_home = {name for each in self._ledger.versions_of(task) for name, _ in each.made + each.files}
        if not self._holding.has_copies:
            return task.spec.results
        coming = (name for name in task.spec.results if name not in task.spec.flow.remote_outputs)
        if task.spec.once and self._session.request.wants_all_of(task.spec):
            return (*coming, *task.spec.logs)  # They may be all that it makes.
        return (*coming, *(name for name in task.spec.logs if name in at_home))

    def _made_by(self, tasks: list[TaskState]) -> Mapping[TaskState, Sequence[str]]:
        """For tasks that declare no outputs: what their folders have that is not here. Each file is one task's."""
        leftovers = self._target.context.leftovers
        if not tasks or not self._holding.has_copies:
            return {}
        if not isinstance(leftovers, DiskLeftovers):  # Their jobs have picked it out.
            return dict.fromkeys(tasks, (".",))
        owners = {(layout.tree(task.tree), task.spec.folder): task for task in tasks}
        starts = (f"{tree}/{folder}".removesuffix("/.") for tree, folder in owners)
        made: dict[TaskState, dict[str, None]] = defaultdict(dict)
        for held in leftovers.survey(self._target.run, starts):
            tree, _, path = held.name.partition("/")
            if not (path in self._logs or paths.is_in_ours(path) or is_copied_to(held, f"{self._work_dir}/{path}")):
                is_shared = any(folder in self._session.shared_folders for folder in paths.above(path))
                task = (is_shared and self._named_by.get((tree, path))) or next(
                    owners[tree, folder] for folder in paths.above(path) if (tree, folder) in owners
                )
                made[task][path.removeprefix(paths.join(task.spec.folder, ""))] = None
        return {task: list(names) for task, names in made.items()}

    @until_next_admission
    def _named_by(self) -> dict[tuple[str, str], TaskState]:
        """In folders that tasks share, by tree and path: the one task whose command says that it writes that file."""
        found: dict[tuple[str, str], list[TaskState]] = defaultdict(list)
        for task in (
            each for each in list(self._session.state.listed) if self._session.request.wants_all_of(each.spec)
        ):
            for name in written_by(task.spec) if task.spec.folder in self._session.shared_folders else ():
                found[layout.tree(task.tree), paths.join(task.spec.folder, name)].append(task)
        return {key: tasks[0] for key, tasks in found.items() if len(tasks) == 1}

    @growing
    def _logs(self, tasks: Iterable[TaskState]) -> set[str]:
        return {paths.join(task.spec.folder, name) for task in tasks for name in task.spec.logs}

    def log_box(self, tasks: Iterable[TaskState]) -> LogBox:
        by_tag = {task.tag: task for task in tasks}
        return LogBox(lambda want, name: self._holding.kept_log(by_tag[want.tag], name))

    def logs(self, tasks: list[TaskState]) -> Haul:
        allowed = self._session.request.resources.strategy["allow_failure"]
        wants = []
        for task in tasks:
            was_stopped = task.cancel or (task.attempt and task.attempt.result is TaskEnd.STOPPED)
            with_outputs = (allowed and not was_stopped) or self._has_outputs_of_use(task)
            patterns = (*task.spec.logs, *task.spec.results) if with_outputs else task.spec.logs
            has_run = task.attempts or task.attempt
            wants.append(Want(task.tree, task.spec.folder, patterns if has_run else (), task.tag, False))
        home, stderr = {}, {}
        for task, got in zip(tasks, self._get_apart(tasks, wants), strict=True):
            files = () if isinstance(got, Failure) else got.files
            stderr[task.uid] = (
                self._end_of_stderr(task) if task.spec.errlog in dict(files) and not _has_words(task) else ""
            )
            home[task] = files
        collected = self.mark_failed(home, stderr)
        saved = self.checkpoints([task for task in tasks if task.checkpoint.is_remote and self._holding.has_copies])
        return Haul([*saved, collected])

    def mark_failed(self, came: dict[TaskState, Files], stderr: dict[str, str]) -> LogsCollected:
        """What is to be done in the work dir for failed tasks, once these files of theirs are home."""
        allowed = self._session.request.resources.strategy["allow_failure"]
        marks = {task: failure_file.write(self._work_dir, task) for task in came if allowed}
        home = {task: (*files, *marks.get(task, ())) for task, files in came.items()}
        self.way.after_download(home, succeeded=False)
        return LogsCollected({task.uid: files for task, files in home.items()}, stderr)

    def _has_outputs_of_use(self, task: TaskState) -> bool:
        """A program written for dpdispatcher may catch the error of a missing output, and read the task's others."""
        cause = task.failure and task.failure.cause
        if cause is Cause.APPEND:
            return self._holding.has_copies
        return cause is Cause.MISSING_OUTPUT and self._session.request.options.allow_absent

    def checkpoints(self, all_tasks: list[TaskState]) -> list[Entry]:
        doubtful = [task for task in all_tasks if task.checkpoint.may_be_torn and self._has_one_at_home(task)]
        self._set_aside_checkpoints(doubtful)
        tasks, home = [task for task in all_tasks if task not in doubtful], {}
        wants, partial = [_checkpoint_of(task) for task in tasks], list[str]()
        for task, got in zip(tasks, self._get_apart(tasks, wants) if tasks else (), strict=True):
            if isinstance(got, Failure):
                log.warn(f"the checkpoint of {task.spec.folder} did not come home: {got.detail}")
            elif _is_whole(task, got.listing):
                home[task.uid] = got.files
            else:  # What did come is not sent out again.
                home[task.uid], partial = got.files, [*partial, task.uid]
        return [CheckpointsCollected(home, [task.uid for task in doubtful], partial)] if home or doubtful else []

    def _has_one_at_home(self, task: TaskState) -> bool:
        return any(shared_disk.is_file(self._work_dir / task.spec.folder / name) for name, _ in task.checkpoint.home)

    def _set_aside_checkpoints(self, tasks: list[TaskState]) -> None:
        if not tasks:
            return
        scratch, superseded = self._session.record.scratch, self.around.superseded
        aside = Aside(superseded)
        with disk_errors(self._work_dir):
            scratch.mkdir(exist_ok=True)
        with contextlib.closing(
            Inbox(self._work_dir, scratch, self._meter, gate=aside, site=self._target.site)
        ) as inbox:
            self._target.context.get(self._target.run, [_checkpoint_of(task) for task in tasks], inbox)
        with disk_errors(superseded):
            superseded.sync()
        if aside.paths:
            log.warn(
                f"{log.some(aside.paths)} may be half written, as its task was killed. The checkpoint that came home "
                f"earlier stays in its place, and the newer one is in {superseded}"
            )

    def get(self, wants: list[Want], landing: Landing, logs: LogBox | None = None) -> list[Got]:
        record = self._session.record
        with disk_errors(self._work_dir):
            record.scratch.mkdir(exist_ok=True)
        have, site = record.state.arrived, self._target.site
        inbox = Inbox(self._work_dir, record.scratch, self._meter, have, self._note_large_file, landing, logs, site)
        landing.received = inbox.received
        asked = [want for want in wants if want.patterns or want.logs]
        with contextlib.closing(inbox), contextlib.closing(landing):
            listings = iter(self._target.context.get(self._target.run, asked, inbox) if asked else ())
        got = [self._got(want, next(listings) if want.patterns or want.logs else [], inbox) for want in wants]
        results = ((want, each) for want, each in zip(wants, got, strict=True) if want.succeeded)
        self._sender.keep_outputs((want, dict(each.files)) for want, each in results)
        return got

    def _got(self, want: Want, listing: list[str], inbox: Inbox) -> Got:
        files = []
        for name in listing:
            path = paths.join(want.folder, name)
            if path not in inbox.turned_away:
                files.append((name, inbox.received[path]))
                if want.folder in self._session.shared_folders:
                    self._ledger.note_arrival(path, inbox.received[path])
        return Got(listing, tuple(files))

    def _get_some(self, tasks: list[TaskState], wants: list[Want]) -> list[Got | Failure]:
        """Where each result is an object of its own, those that came before a passing fault are kept."""
        step = OBJECTS_AT_ONCE if self._target.context.fetches_inputs else len(tasks)
        got: list[Got | Failure] = []
        for start in range(0, len(tasks), step):
            try:
                got += self._get_apart(tasks[start : start + step], wants[start : start + step])
            except TryLaterError:
                if not got:
                    raise
                break
        return got

    def _get_apart(self, tasks: list[TaskState], wants: list[Want]) -> list[Got | Failure]:
        """Trouble with one task's files, here or there, must not keep the others' from coming home."""
        try:
            landing = Landing(
                self._session, self.around, tasks, {task.tree for task in tasks}, gently=not wants[0].succeeded
            )
            return list(self.get(wants, landing, self.log_box(tasks)))
        except (UnreadableError, UnwritableError) as error:
            if len(wants) == 1:
                cause = Cause.UNREADABLE_OUTPUT if isinstance(error, UnreadableError) else Cause.UNWRITABLE_OUTPUT
                return [Failure(cause, detail=str(error))]
            half = len(wants) // 2
            return self._get_apart(tasks[:half], wants[:half]) + self._get_apart(tasks[half:], wants[half:])

    def _lacking(self, task: TaskState, listing: Sequence[str]) -> str:
        """An output that was there when the task ended, and is not there whole."""
        lacking = unmatched(task.spec.outputs, dict.fromkeys(listing, 0))
        if task.required is not None:
            if added := [each for each in lacking if each not in task.required]:
                log.warn(f"{task.spec.folder}: the task is kept, but {log.some(added)} is not among what it left")
            return next((each for each in lacking if each in task.required), "")
        if lacking:
            return lacking[0]
        counted = task.attempt.output_count if task.attempt else 0
        if not counted or not self._trusts_count(task):
            return ""
        files = Listing(name for name in listing if not name.endswith("/"))
        found = sum(len(files.select(pattern)) for pattern in task.spec.results)
        return f"{', '.join(task.spec.results)} ({found} of {counted} files are left)" if found < counted else ""

    def _trusts_count(self, task: TaskState) -> bool:
        """A neighbour or an `append_script` may pack or remove files. An archive cannot lose only some."""
        session = self._session
        if not self._holding.jobs_share_a_tree:
            return False
        if self._target.folder and self._target.folder.is_thinned:
            return True
        if task.spec.folder in session.shared_folders:
            return False
        return not any(resources.append_script for resources in self._target.request.all_resources.values())

    def _note_large_file(self, path: str, mtime: int) -> None:
        self._news.append(Arrived(path, mtime))
        self._session.wake.set()

    def _end_of_stderr(self, task: TaskState) -> str:
        with (
            contextlib.suppress(OSError),
            open(f"{self._work_dir}/{task.spec.folder}/{task.spec.errlog}", "rb") as file,
        ):
            start = file.seek(max(0, os.fstat(file.fileno()).st_size - STDERR_TAIL))
            return tidied(file.read().decode(errors="replace"), is_cut=start > 0)
        return ""


def _checkpoint_of(task: TaskState) -> Want:
    spec = task.spec
    return Want(task.tree, spec.folder, spec.checkpoints + spec.results, task.tag, False, is_checkpoint=True)


def _is_whole(task: TaskState, listing: Sequence[str]) -> bool:
    """Whether this is all of a unit, or else nothing."""
    files = [name for name in listing if not name.endswith("/")]
    counted = [name for name in files if paths.covers(task.spec.checkpoints + task.spec.outputs, name)]
    has_a_checkpoint = any(paths.covers(task.spec.checkpoints, name) for name in files)
    return not files or (has_a_checkpoint and len(counted) >= task.checkpoint.size)


def _has_words(task: TaskState) -> bool:
    return task.failure is not None and task.failure.words is not None


def unmatched(patterns: Iterable[str], files: dict[str, int]) -> list[str]:
    not_as_written = [each for each in patterns if each not in files and each != "."]
    listing = Listing(files if not_as_written else ())
    return [each for each in not_as_written if not listing.select(each)]
