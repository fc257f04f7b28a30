"""Nothing of a task's earlier attempts and versions may pass for its present work: what is set aside, and when.

In place that is before the task starts, and with copies when its files have come home.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence

from dispatcher.engine.files import failure_file
from dispatcher.engine.files.holding import Holding
from dispatcher.engine.files.safety_copies import SafetyCopies
from dispatcher.engine.files.superseded import Superseded
from dispatcher.engine.files.unknown_work import unknown_work
from dispatcher.engine.ledger.ledger import Kind, is_same_task
from dispatcher.engine.request import OnChange
from dispatcher.engine.session import Session, until_next_admission
from dispatcher.engine.target import Target
from dispatcher.helpers import log, paths, shared_disk
from dispatcher.helpers.disk import disk_errors
from dispatcher.model import TaskSpec
from dispatcher.record.rows import TaskState
from dispatcher.record.values import Files, StaleOutputs


class WayMaker:
    def __init__(self, session: Session, target: Target, holding: Holding) -> None:
        self._session, self._target, self._holding = session, target, holding
        self._books, self._ledger = holding.books, holding.books.ledger
        self._work_dir, self._options = session.request.work_dir, session.request.options
        self.superseded = Superseded(session.record)
        self._copies: dict[str, SafetyCopies] = {}  # By run.

    @property
    def copies(self) -> SafetyCopies:
        run = self._target.run.id
        if run not in self._copies:
            self._copies[run] = SafetyCopies(self._session, self._ledger, run)
        return self._copies[run]

    def before_submit(self, tasks: Sequence[TaskState]) -> None:
        """In place. From a task's first start in the run's folder on, its runner sees to it."""
        for task in tasks if self._holding.has_originals else ():
            if not task.attempt and task.first_uid != task.uid:  # Its old version may have been at work until now.
                self.put_inputs_back(task)
            self._holding.originals.keep_for(task.spec)
        starting = [task for task in tasks if not self._holding.has_copies and not self._has_marks(task)]
        own, others, unfinished = [], [], []
        with disk_errors(self._work_dir):
            for task in starting:
                spared = {
                    *(each.path for each in task.checkpoint.sent or ()),
                    *(each.path for each in task.spec.inputs),
                }
                earlier = [
                    name for name in self._left_by_itself(task) if name not in spared and self._must_go(task, name)
                ]
                own += self._take(task, earlier, self.copies.superseded)
                in_the_way = (name for name in self._in_the_way(task) if name not in spared)
                others += self._take(task, in_the_way, self.copies.superseded)
                unfinished += self._take_unfinished_results(task)
                if task.job:
                    self._books.marks.remove(task)
        if starting:
            self.copies.make_for(starting)
        if own:
            log.info(f"set aside what earlier attempts and versions made in {self.copies.superseded}: {log.some(own)}")
        if unfinished:
            log.info(f"set aside what tasks that failed have left in {self.copies.superseded}: {log.some(unfinished)}")
        if others:
            log.warn(
                f"moved what had the name of an output to {self.copies.superseded}: {log.some(others)}. "
                "If a task is to read such a file, put it back and list it in forward_files"
            )

    def after_download(self, home: Mapping[TaskState, Files], succeeded: bool) -> None:
        """`home` has the files that came for each task just now."""
        moved, left = [], []
        for task, files in home.items():
            current = {*dict(files), *(each.path for each in task.spec.inputs)}
            current.update(() if succeeded else dict(task.made + task.files))
            stale = [name for name in self._left_by_itself(task) if name not in current and name not in task.spec.logs]
            marks = [name for name in stale if failure_file.is_one(self._work_dir / task.spec.folder / name)]
            for name in (each for each in marks if not self._marks_a_neighbour(task, each)):
                with contextlib.suppress(OSError):  # The driver wrote it, and it is no longer true.
                    os.unlink(self._work_dir / task.spec.folder / name)
            if self._holding.has_copies and (
                stale := [name for name in stale if name not in marks and self._is_unused(task, name)]
            ):
                with disk_errors(self._work_dir):
                    moved += self._take(
                        task, [name for name in stale if self._must_go(task, name, at_once=False)], self.superseded
                    )
                left += [
                    path
                    for name in stale
                    if shared_disk.is_file(self._work_dir / (path := paths.join(task.spec.folder, name)))
                ]
        self.tell_of(moved, left)

    def _marks_a_neighbour(self, task: TaskState, name: str) -> bool:
        others = list(self._session.state.setbacks) if task.spec.folder in self._session.shared_folders else []
        beside = (each for each in others if each is not task and each.spec.folder == task.spec.folder)
        return any(each.is_listed and name in dict(each.files) for each in beside)

    def take_stale(self, path: str) -> bool:
        """A common output that only an earlier version wrote. It stays if its user has a use for it."""
        is_untouched = not self._holding.has_copies or self._ledger.classify(path, None).kind is Kind.OTHERS
        if self._options.stale_outputs is StaleOutputs.KEEP or path in self._session.common_inputs or not is_untouched:
            return False
        with disk_errors(self._work_dir):
            self.superseded.take(path)
        return True

    def tell_of(self, moved: list[str], left: list[str]) -> None:
        if moved:
            files = log.count(len(moved), "file")
            log.warn(
                f"moved {files} that only an earlier version or attempt made to {self.superseded}: {log.some(moved)}"
            )
        if left:
            log.warn(f"left in place, although an earlier version or attempt made them: {log.some(left)}")

    def after_the_run(self, is_complete: bool) -> None:
        folder = self._target.folder
        if not self._holding.has_copies and folder and (self._copies or not folder.is_kept):
            self.copies.settle(is_complete)
        if is_complete and self._holding.originals:
            tasks = self._session.state.tasks.values()
            files = ((task, dict(task.files + task.rewrote)) for task in tasks)
            self._holding.originals.keep_only(
                {
                    each.digest
                    for task, names in files
                    for each in task.spec.inputs
                    if each.path in names or task.is_unfinished
                }
            )

    def put_inputs_back(self, task: TaskState) -> None:
        """Those that it has rewritten or removed, in any version, if there is a copy."""
        originals = self._holding.originals
        for file in (each for each in task.spec.inputs if each.digest):
            path = paths.join(task.spec.folder, file.path)
            found = self._ledger.classify(path, task, [file])
            if not (found.is_own or (found.kind is Kind.ABSENT and is_same_task(found.writer, task))):
                continue
            if not originals.has(file):
                continue
            with disk_errors(self._work_dir):
                if found.is_own:
                    self.superseded.keep_link(path)
                originals.put_back(file, path)

    def _take_unfinished_results(self, task: TaskState) -> list[str]:
        """A task that does without a producer must not find what that has half written, or wrote for other inputs."""
        taken = []
        for feed in (each for each in task.spec.flow.feeds if each.is_missing):
            if producer := self._session.state.current_version(feed.task):
                names = (name for name in self._left_by_itself(producer) if paths.covers(feed.names, name))
                plain = (
                    name for name in feed.names if shared_disk.is_file(self._work_dir / producer.spec.folder / name)
                )
                inputs = {each.path for each in producer.spec.inputs}
                taken += self._take(producer, {*names, *plain} - inputs, self.copies.superseded)
        return taken

    def _has_marks(self, task: TaskState) -> bool:
        mark = self._books.marks.read(task, "0") if self._session.state.ran_in_this_run(task) else None
        return mark is not None and mark.tag == task.tag

    def _left_by_itself(self, task: TaskState) -> list[str]:
        """The names that any of its versions has put in its folder, but for those that were there before."""
        names: dict[str, None] = {}
        for version in self._ledger.versions_of(task):
            if version.made or version.files:
                before = {*(each.path for each in version.spec.inputs), *dict(version.rewrote)}
                names.update((name, None) for name, _ in version.files + version.made if name not in before)
        return list(names)

    def _must_go(self, task: TaskState, name: str, at_once: bool = True) -> bool:
        """The table under "Whose file it is" in docs/guarantees.md. `at_once` is before the task starts."""
        spec, path = task.spec, paths.join(task.spec.folder, name)
        if path in self._session.common_inputs or (
            name in spec.logs and not (name in spec.results and self._books.scopes.is_alone(task))
        ):
            return False
        if self._options.stale_outputs is StaleOutputs.KEEP and not (at_once and _is_named(spec, name)):
            return False
        if at_once and task.attempt and self._session.request.retries_in_its_folder(spec) and not task.tag_number:
            return False  # It goes on, although its marks have been cleaned away.
        if at_once and shared_disk.is_link(self._work_dir / path):
            return True  # The time that it was recorded with is its target's.
        found = self._ledger.classify(path, task)
        return found.is_own or (found.kind is Kind.EDITED and at_once and paths.covers(spec.writes, name))

    def _in_the_way(self, task: TaskState) -> Iterator[str]:
        """What others have left under the name of an output, which a task with copies would not find either."""
        spec, folder = task.spec, f"{self._work_dir}/{task.spec.folder}"
        if not self._options.allow_overlaps and not (
            task.attempt and self._session.request.retries_in_its_folder(spec)
        ):
            unknown = [] if task.job else unknown_work(spec, task, self._session.request, self._holding)
            yield from unknown if self._options.on_change is not OnChange.KEEP else ()
            for name in (each for each in spec.results if each not in (*spec.logs, *spec.checkpoints, *unknown)):
                is_a_file = shared_disk.is_file(f"{folder}/{name}") and not shared_disk.is_link(f"{folder}/{name}")
                if is_a_file and paths.join(spec.folder, name) not in self._session.common_inputs:
                    yield name
        others = self._other_checkpoints.get(spec.folder, ()) if spec.checkpoints and not task.attempt else ()
        for earlier in {each.spec for each in others if each is not task}:
            # What another stage has made as a result is fair to read.
            for pattern in (
                each for each in earlier.checkpoints if earlier.steps == spec.steps or each not in earlier.results
            ):
                yield from (name for name, _ in paths.expand(folder, pattern) if paths.covers(spec.checkpoints, name))

    def _take(self, task: TaskState, names: Iterable[str], superseded: Superseded) -> list[str]:
        taken, found = [], sorted({paths.join(task.spec.folder, name) for name in names}, reverse=True)
        for path in found:
            if path.endswith("/"):
                with contextlib.suppress(OSError):
                    os.rmdir(self._work_dir / path)
            elif shared_disk.is_there(self._work_dir / path):
                superseded.take(path)
                taken.append(path)
        return taken[::-1]

    def _is_unused(self, task: TaskState, name: str) -> bool:
        """By the listed tasks, as an input or as a neighbour's result."""
        path = paths.join(task.spec.folder, name)
        is_a_result = self._ledger.classify(path, task).is_anothers_result
        return not (is_a_result or path in self._session.common_inputs or path in self._shared_inputs)

    @until_next_admission
    def _shared_inputs(self) -> set[str]:
        sharing = (task for task in self._session.state.listed if task.spec.folder in self._session.shared_folders)
        return {
            paths.join(task.spec.folder, name)
            for task in sharing
            for name in (*(each.path for each in task.spec.inputs), *dict(task.files))
        }

    @until_next_admission
    def _other_checkpoints(self) -> dict[str, set[TaskState]]:
        """By folder: every task with checkpoints that the work dir has ever submitted, and that is not listed now."""
        ours, found = self._session.state, dict[str, set[TaskState]]()
        for state in (ours, *self._ledger.neighbours):
            for task in (each for each in state.versions if each.job and each.spec.checkpoints):
                if state is not ours or not task.is_listed:
                    found.setdefault(task.spec.folder, set()).add(task)
        return found


def _is_named(spec: TaskSpec, name: str) -> bool:
    return name in spec.results or paths.covers(spec.checkpoints, name)
