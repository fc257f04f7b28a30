"""The ways in which a context holds a task's files: copied, linked, packed, or in place.

All that the engine does differently between them is here. `Holding` itself is the copied way.
"""

from __future__ import annotations

import functools
import itertools
import math
import os
from collections.abc import Container, Iterable, Sequence
from pathlib import Path

from dispatcher.engine.files import checkpoints, in_place
from dispatcher.engine.files.safety_copies import SafetyCopies
from dispatcher.engine.session import Session, until_next_admission
from dispatcher.engine.target import Target
from dispatcher.helpers import log, paths
from dispatcher.helpers.disk import digest_of_file, stamp_of
from dispatcher.model import Input, Launch, Parcel, TaskSpec
from dispatcher.record.entries import Entry
from dispatcher.record.results import files_of
from dispatcher.record.rows import TaskState
from dispatcher.record.values import Files
from dispatcher.script import layout, render

PAUSE_PER_LOG_BYTE = 2e-6
PAUSE_PER_COMMON_INPUT = 1e-4  # About twenty times what it takes to see whether one was touched.


class Holding:
    """Inputs are copied into a tree that the jobs share, and results are copied back."""

    has_copies = True  # Tasks work on other files than the user's.
    jobs_share_a_tree = True

    def __init__(self, session: Session, target: Target) -> None:
        self._session, self._target = session, target

    # Going out.

    def logs_to_ignore(self, spec: TaskSpec) -> Sequence[str]:
        """Logs that may turn up among a task's inputs without anybody having fetched them."""
        return ()

    def before_first_attempt(self, tasks: Iterable[TaskState]) -> list[Entry]:
        return []

    def before_submit(self, tasks: Iterable[TaskState]) -> None:
        pass

    def with_checkpoint(self, task: TaskState, own: Parcel, checkpoint: tuple[Input, ...]) -> Parcel:
        """What to send for a task whose checkpoint goes out again. `own` has the inputs, if they must go too."""
        return own._replace(inputs=checkpoints.laid_over(own.inputs, checkpoint))

    def spec_for_job(self, task: TaskState) -> TaskSpec:
        if self._session.request.allows_absent_outputs:
            return task.spec._replace(outputs=(), optional=task.spec.results)
        return task.spec

    def parcel_of(self, task: TaskState) -> Parcel:
        """The task's inputs, less those that are in the tree already: a running neighbour may be reading them."""
        folder, inputs = task.spec.folder, task.spec.inputs
        if task.tag_number or folder not in self._session.shared_folders:
            return Parcel(task.tree, folder, inputs)
        in_tree = self._shared_inputs_in_trees
        new = tuple(each for each in inputs if (task.tree, paths.join(folder, each.path)) not in in_tree)
        in_tree.update((task.tree, paths.join(folder, each.path)) for each in new)
        return Parcel(task.tree, folder, new)

    def lists_for(self, launch: Launch) -> dict[str, bytes]:
        """What the runner reads besides its script."""
        return {**render.task_lists(launch, checked=True), **render.input_lists(launch)}

    # Coming home.

    def made_by(self, task: TaskState, files: Files) -> Files:
        """Those of the files that match a task's outputs which are its result."""
        return files

    def after_download(self, results: dict[TaskState, Files]) -> in_place.Findings:
        return in_place.Findings()

    def pause_after_download(self, tasks: list[TaskState]) -> float:
        """For how long results are left to gather. A log that tasks share comes whole, however few of them do."""
        shared, work_dir = self._session.shared_folders, self._session.request.work_dir
        sharing = [task for task in tasks if task.spec.folder in shared and task.job and self.has_copies]
        logs = {f"{work_dir}/{task.spec.folder}/{name}" for task in sharing for name in task.spec.logs}
        logs.update(self.kept_log(task, name) for task in sharing for name in task.spec.logs)
        return PAUSE_PER_LOG_BYTE * sum(map(_size, logs))

    def after_the_run(self, is_complete: bool) -> None:
        pass

    def kept_log(self, task: TaskState, name: str) -> str:
        """Where a log that is no output comes home to."""
        assert task.job
        is_the_jobs_own = not self.jobs_share_a_tree and task.spec.folder in self._session.shared_folders
        place = task.job if is_the_jobs_own else layout.tree(task.tree)
        return f"{self._session.record.logs_of(task.run)}/{place}/{paths.join(task.spec.folder, name)}"

    def inputs_not_returned(self, trees: Iterable[str]) -> list[str]:
        """Inputs that count as common outputs although no job hands them back."""
        return []

    def edited_since_hashed(self) -> list[str]:
        """The inputs of this session's tasks that their user has changed, after copies of them had gone out."""
        state, found = self._session.state, dict[str, None]()
        ran = [task for task in state.listed if state.ran_in_this_run(task)]
        common = ((each.path, each) for tree in {task.tree for task in ran} for each in state.trees[tree].common)
        own = (
            (paths.join(task.spec.folder, each.path), each)
            for task in ran
            for each in task.spec.inputs
            if not paths.covers(task.spec.checkpoints, each.path)
        )
        for path, file in itertools.chain(common, own):
            if _has_changed(f"{self._session.request.work_dir}/{path}", file):
                found[path] = None
        results = {paths.join(task.spec.folder, name) for task in (ran if found else ()) for name, _ in task.files}
        return [path for path in found if path not in results and path not in state.common_files]

    @until_next_admission
    def _shared_inputs_in_trees(self) -> set[tuple[str, str]]:
        sent = (self._session.state.versions[each] for each in self._target.stock.tasks)
        sharing = (task for task in sent if not task.is_dropped and task.spec.folder in self._session.shared_folders)
        return {(task.tree, paths.join(task.spec.folder, each.path)) for task in sharing for each in task.spec.inputs}


class Packed(Holding):
    """Jobs share no disk. Each fetches its own inputs, and hands back what it has changed."""

    jobs_share_a_tree = False

    def parcel_of(self, task: TaskState) -> Parcel:
        return Parcel(task.tree, task.spec.folder, self.spec_for_job(task).inputs)

    def with_checkpoint(self, task: TaskState, own: Parcel, checkpoint: tuple[Input, ...]) -> Parcel:
        return own._replace(inputs=checkpoints.laid_over(task.spec.inputs, checkpoint))

    def spec_for_job(self, task: TaskState) -> TaskSpec:
        """A checkpoint that went out again is in one pack with the inputs."""
        spec, sent = super().spec_for_job(task), task.checkpoint.sent
        return spec._replace(inputs=checkpoints.laid_over(spec.inputs, sent)) if sent else spec

    def lists_for(self, launch: Launch) -> dict[str, bytes]:
        return render.task_lists(launch, packed=True)

    def inputs_not_returned(self, trees: Iterable[str]) -> list[str]:
        state = self._session.state
        common = [each.path for tree in trees for each in state.trees[tree].common]
        return common + [paths.join(task.spec.folder, each.path) for task in state.listed for each in task.spec.inputs]


class Linked(Holding):
    """The tree holds links to the user's inputs, so a task reads them as they are at that moment."""

    def after_download(self, results: dict[TaskState, Files]) -> in_place.Findings:
        return self._drift.examine(list(results))

    def pause_after_download(self, tasks: list[TaskState]) -> float:
        """Each download also looks at every common input."""
        common = sum(len(self._session.state.trees[tree].common) for tree in {task.tree for task in tasks})
        return PAUSE_PER_COMMON_INPUT * common + super().pause_after_download(tasks)

    def edited_since_hashed(self) -> list[str]:
        return []  # Those were reported as their tasks came home.

    @functools.cached_property
    def _drift(self) -> in_place.Drift:
        return in_place.Drift(self._session)


class InPlace(Linked):
    """Tasks run in the work dir itself. No file of the user's is moved."""

    has_copies = False

    def logs_to_ignore(self, spec: TaskSpec) -> Sequence[str]:
        return spec.logs

    def before_first_attempt(self, tasks: Iterable[TaskState]) -> list[Entry]:
        return in_place.note_log_offsets(self._session.request.work_dir, tasks)

    def before_submit(self, tasks: Iterable[TaskState]) -> None:
        tasks = list(tasks)
        self._old_checkpoints.clear_for(tasks)
        self._safety_copies().make_for(tasks)

    def after_the_run(self, is_complete: bool) -> None:
        if self._target.folder and (self._copies or not self._target.folder.is_kept):
            self._safety_copies().settle(is_complete)

    def _safety_copies(self) -> SafetyCopies:
        run = self._target.run
        if run.id not in self._copies:
            self._copies[run.id] = SafetyCopies(self._session, run.id)
        return self._copies[run.id]

    @functools.cached_property
    def _copies(self) -> dict[str, SafetyCopies]:
        return {}

    @functools.cached_property
    def _old_checkpoints(self) -> checkpoints.OldCheckpoints:
        return checkpoints.OldCheckpoints(self._session)

    def lists_for(self, launch: Launch) -> dict[str, bytes]:
        return render.task_lists(launch)

    def made_by(self, task: TaskState, files: Files) -> Files:
        """Not what a wildcard or a folder takes in that was there before, unless there is nothing else."""
        files = tuple(each for each in files if each[0] in task.spec.results or not paths.is_facade_log(each[0]))
        older = set(_older_than(task, files))
        if len(older) == len(_outputs_among(task, files)):
            return tuple(each for each in files if each not in older or paths.covers(task.spec.outputs, each[0]))
        folder, earlier = self._session.request.work_dir / task.spec.folder, set(task.earlier_files)
        # A task may give a new file an old modification time, but not an old change time.
        before = task.submitted - in_place.CLOCK_SKEW
        others = {each for each in older if each in earlier or _change_time(folder / each[0]) < before}
        return tuple(each for each in files if each not in others or each[0] in task.spec.outputs)

    def after_download(self, results: dict[TaskState, Files]) -> in_place.Findings:
        earlier = self._results_of_other_tasks
        if old := [path for task, files in results.items() for path in _not_written_again(task, files, earlier)]:
            log.warn(f"the task succeeded without writing {log.some(old)}, which is still the earlier run's")
        return super().after_download(results)

    @until_next_admission
    def _results_of_other_tasks(self) -> set[tuple[str, int]]:
        """An earlier command's may be too recent for their age to give them away."""
        unlisted = (task for task in self._session.state.tasks.values() if not task.is_listed)
        return files_of(unlisted) | self._session.results_of_other_records


def _not_written_again(task: TaskState, files: Files, earlier: Container[tuple[str, int]]) -> list[str]:
    """Outputs that passed the runner's check by having been there before. For a program like `make` that is right."""
    older, outputs = dict(_older_than(task, files)), _outputs_among(task, files)
    old = [name for name, mtime in outputs if name in older or (paths.join(task.spec.folder, name), mtime) in earlier]
    named = old if len(old) == len(outputs) else [name for name in old if name in task.spec.outputs]
    return [paths.join(task.spec.folder, name) for name in named]


def _outputs_among(task: TaskState, files: Files) -> Files:
    others = {*(each.path for each in task.spec.inputs), *task.spec.logs}
    return tuple((name, mtime) for name, mtime in files if mtime and name not in others)


def _older_than(task: TaskState, files: Files) -> Files:
    earlier, before = set(task.earlier_files), (task.submitted - in_place.CLOCK_SKEW) * 10**9
    return tuple(each for each in _outputs_among(task, files) if each in earlier or each[1] < before)


def _has_changed(path: str, file: Input) -> bool:
    try:
        return bool(file.digest) and stamp_of(os.stat(path)) != file.stamp and digest_of_file(path) != file.digest
    except OSError:
        return False


def _size(path: str) -> int:
    try:
        return os.stat(path).st_size
    except OSError:
        return 0


def _change_time(path: Path) -> float:
    try:
        return path.stat().st_ctime
    except OSError:
        return math.inf


def holding_for(session: Session, target: Target) -> Holding:
    if target.context.in_place:
        return InPlace(session, target)
    if target.context.fetches_inputs:
        return Packed(session, target)
    return Linked(session, target) if target.context.reads_originals else Holding(session, target)
