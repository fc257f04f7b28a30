"""How a context holds a task's files. Two questions decide it.

Do tasks touch the user's originals? Then each attempt is audited. Do jobs share a disk? Only staging needs to know.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from dispatcher.engine.files import checkpoints
from dispatcher.engine.files.originals import Originals
from dispatcher.engine.files.supplies import Supplies
from dispatcher.engine.ledger.books import Books
from dispatcher.engine.ledger.noting import patterns_to_note
from dispatcher.engine.rules import pools
from dispatcher.engine.session import Session, growing, until_next_admission
from dispatcher.engine.target import Target
from dispatcher.helpers import paths
from dispatcher.helpers.mentions import is_among, mentions_in
from dispatcher.helpers.shared_disk import status_of
from dispatcher.model import Input, Launch, Member, Parcel, TaskSpec
from dispatcher.record.rows import TaskState
from dispatcher.script import layout, render

PAUSE_PER_LOG_BYTE = 2e-6
PAUSE_PER_COMMON_INPUT = 1e-4  # About twenty times what it takes to see whether one was touched.


class Holding:
    def __init__(self, session: Session, target: Target, first: Holding | None = None) -> None:
        """`first` is that of the session's first site, if this is another."""
        self._session, self._target = session, target
        self.books: Books = Books(session, target, first.books if first else None)
        self.has_copies = not target.context.in_place  # Tasks work in other folders than the user's.
        self.has_originals = target.context.reads_originals  # In place, or through links.
        self.jobs_share_a_tree = not target.context.fetches_inputs
        self.originals = Originals(session.record)
        self.supplies = Supplies(session, target)

    def member(self, task: TaskState) -> Member:
        """The task as its job is to run it."""
        session, spec = self._session, task.spec
        if session.request.allows_absent_outputs:
            spec = spec._replace(outputs=(), optional=spec.results)
        given = task.checkpoint.sent or ()
        if given and not self.jobs_share_a_tree:  # It is in one pack with the inputs.
            spec = spec._replace(inputs=checkpoints.laid_over(spec.inputs, given))
        is_from_here = self._target.folder is not None and task.run == self._target.folder.id
        has_run_here = self.has_copies and self.jobs_share_a_tree and task.attempt and is_from_here
        return Member(
            tag=task.tag,
            spec=spec,
            position=session.request.index_of(task.index),
            attempt=task.attempts + 1,
            shared=spec.folder in session.shared_folders,
            seconds=pools.length_of(task),
            scope=self.books.scopes.of(task),
            given=tuple(each.path for each in given),
            sent_before=self._names_sent(task) if has_run_here else (),
            shared_logs=self._shared_logs_of(spec) if spec.folder in session.shared_folders else (),
            originals=patterns_to_note(session, task) if self.has_originals else (),
            supply=self.supplies.of(task),
            keeps_all=session.request.wants_all_of(task.spec),
        )

    def _shared_logs_of(self, spec: TaskSpec) -> tuple[str, ...]:
        """But for one that its command reads, and so must find up to date."""
        shared = (name for name in spec.logs if self._log_writers[paths.join(spec.folder, name)] > 1)
        return tuple(name for name in shared if not is_among(mentions_in(spec.steps).read, name))

    @until_next_admission
    def _log_writers(self) -> Counter[str]:
        specs = (task.spec for task in self._session.state.listed if task.spec.folder in self._session.shared_folders)
        return Counter(paths.join(spec.folder, name) for spec in specs for name in spec.logs)

    def _names_sent(self, task: TaskState) -> tuple[str, ...]:
        prefix, common = paths.join(task.spec.folder, ""), self._session.state.trees[task.tree].common
        within = (each.path[len(prefix) :] for each in common if each.path.startswith(prefix))
        names = [each.path for each in task.spec.inputs] + (list(within) if self.books.scopes.is_alone(task) else [])
        return tuple(
            dict.fromkeys([".", *(each for name in names for each in (name.rstrip("/") or ".", *paths.above(name)))])
        )

    def parcel_of(self, task: TaskState, checkpoint: tuple[Input, ...] = ()) -> Parcel:
        """What has to go out for the task, with its checkpoint laid over it."""
        is_there = task.id in self._target.stock.tasks and self.jobs_share_a_tree
        inputs = () if is_there else self._inputs_to_send(task)
        return Parcel(task.tree, task.spec.folder, checkpoints.laid_over(inputs, checkpoint) if checkpoint else inputs)

    def parcel_beyond(self, task: TaskState, brought: tuple[Input, ...]) -> Parcel:
        """What has to go out of the files that are not its own. A running task may be reading those that are there."""
        if self.jobs_share_a_tree:
            in_tree, common = self._shared_inputs_in_trees, self._session.common_inputs
            brought = tuple(
                each for each in brought if (task.tree, each.path) not in in_tree and each.path not in common
            )
            in_tree.update((task.tree, each.path) for each in brought)
        return Parcel(task.tree, ".", brought)

    def _inputs_to_send(self, task: TaskState) -> tuple[Input, ...]:
        spec = task.spec
        if not self.jobs_share_a_tree:
            return spec.inputs
        if self._goes_on_there(task):
            return tuple(each for each in spec.inputs if not paths.covers(spec.writes, each.path))
        if task.tag_number or not self._is_read_by_others(spec.folder):
            return spec.inputs
        in_tree = self._shared_inputs_in_trees  # A running neighbour may be reading those.
        new = tuple(each for each in spec.inputs if (task.tree, paths.join(spec.folder, each.path)) not in in_tree)
        in_tree.update((task.tree, paths.join(spec.folder, each.path)) for each in new)
        return new

    def _goes_on_there(self, task: TaskState) -> bool:
        """Then what it has made of its inputs is a part of its checkpoint."""
        return task.checkpoint.is_remote and task.has_checkpoint and not task.is_spoilt

    def lists_for(self, launch: Launch) -> dict[str, bytes]:
        """What the runner reads besides its script."""
        if self.has_copies and self.jobs_share_a_tree:
            return {**render.task_lists(launch, checked=True), **render.input_lists(launch)}
        return render.task_lists(launch, packed=self.has_copies)

    def entries_for(self, launch: Launch, job: str, start: int) -> dict[str, bytes]:
        """The same for tasks that are added to a job's list."""
        members, shares = enumerate(launch.jobs[launch.name], start), self.jobs_share_a_tree
        return render.single_entries(launch, job, members, self.has_copies and not shares, self.has_copies and shares)

    def pause_after_download(self, tasks: list[TaskState]) -> float:
        """For how long results gather. Each download brings a shared log whole, or looks at every common input."""
        state, shared, work_dir = self._session.state, self._session.shared_folders, self._session.request.work_dir
        sharing = [task for task in tasks if task.spec.folder in shared and task.job and self.has_copies]
        logs = {f"{work_dir}/{task.spec.folder}/{name}" for task in sharing for name in task.spec.logs}
        logs.update(self.kept_log(task, name) for task in sharing for name in task.spec.logs)
        common = sum(len(state.trees[tree].common) for tree in {task.tree for task in tasks if self.has_originals})
        return PAUSE_PER_COMMON_INPUT * common + PAUSE_PER_LOG_BYTE * sum(
            each.st_size for each in map(status_of, logs) if each
        )

    def kept_log(self, task: TaskState, name: str) -> str:
        """Where a log that is no output comes home to."""
        assert task.job
        is_the_jobs_own = not self.jobs_share_a_tree and task.spec.folder in self._session.shared_folders
        place = task.job if is_the_jobs_own else layout.tree(task.tree)
        return f"{self._session.record.logs_of(task.run)}/{place}/{paths.join(task.spec.folder, name)}"

    def inputs_not_returned(self, trees: Iterable[str]) -> list[str]:
        """Inputs that count as common outputs although no job hands them back."""
        if self.jobs_share_a_tree:
            return []
        state = self._session.state
        common = [each.path for tree in trees for each in state.trees[tree].common]
        return common + [paths.join(task.spec.folder, each.path) for task in state.listed for each in task.spec.inputs]

    @until_next_admission
    def _shared_inputs_in_trees(self) -> set[tuple[str, str]]:
        sent = [self._session.state.versions[each] for each in list(self._target.stock.tasks)]
        sharing = (task for task in sent if not task.is_dropped and self._is_read_by_others(task.spec.folder))
        own = {(task.tree, paths.join(task.spec.folder, each.path)) for task in sharing for each in task.spec.inputs}
        return own | {(task.tree, each.path) for task in sent for each in task.brought}

    def _is_read_by_others(self, folder: str) -> bool:
        return folder in self._session.shared_folders or folder in self._around_outer_inputs

    @growing
    def _around_outer_inputs(self, tasks: Iterable[TaskState]) -> set[str]:
        outer = {paths.parent(each.path) for task in tasks if task.is_listed for each in task.spec.flow.inputs}
        return {folder for nearest in outer for folder in (nearest, *paths.above(nearest))}
