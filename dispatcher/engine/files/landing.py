"""The work dir is the user's: what an incoming file may replace, and what is set aside first."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping

from dispatcher.contexts.transfer import BLOCK, Gate
from dispatcher.engine.files.originals import Originals
from dispatcher.engine.files.superseded import Superseded
from dispatcher.engine.ledger.ledger import Kind, Ledger, Role, is_as_hashed
from dispatcher.engine.session import Session, growing, until_next_admission
from dispatcher.helpers import log, paths, shared_disk
from dispatcher.helpers.disk import is_equal
from dispatcher.model import Input, TaskSpec
from dispatcher.record.rows import TaskState


class Neighbourhood:
    """What a download must know beyond its own tasks' files: the common ones, and those in folders that tasks share."""

    def __init__(self, session: Session, ledger: Ledger, superseded: Superseded, originals: Originals) -> None:
        self.originals = originals
        self._session, self.ledger, self.superseded = session, ledger, superseded
        self.replaced_results = 0  # How many of the files that went there had come home earlier.

    @until_next_admission
    def inputs(self) -> Mapping[str, list[tuple[str, Input]]]:
        """Each with its tree, by path."""
        state, found = self._session.state, defaultdict(list)
        for tree in list(state.trees.values()):
            for file in tree.common:
                found[file.path].append((tree.id, file))
        shared = self._session.shared_folders
        for task in (each for each in list(state.tasks.values()) if each.spec.folder in shared) if shared else ():
            for file in task.spec.inputs:
                found[paths.join(task.spec.folder, file.path)].append((task.tree, file))
        return dict(found)

    @growing
    def task_folders(self, tasks: Iterable[TaskState]) -> set[str]:
        return folders_worked_in(task.spec for task in tasks)


class Landing(Gate):
    """For one download of these tasks' files, or of the common outputs of their tree."""

    def __init__(
        self,
        session: Session,
        around: Neighbourhood,
        tasks: Iterable[TaskState],
        trees: Container[str],
        gently: bool = False,
    ) -> None:
        """`gently` is for files that are no results: they replace only what is equal."""
        self._gently, self._spares_inputs = gently, False
        self._session, self._around, self._trees = session, around, trees
        self._by_folder: dict[str, list[TaskState]] = defaultdict(list)
        self._own_inputs: dict[str, Input] = {}
        for task in tasks:
            self._by_folder[task.spec.folder].append(task)
            self._spares_inputs |= session.request.wants_all_of(task.spec)  # Nobody said that it writes them.
            self._own_inputs.update((paths.join(task.spec.folder, file.path), file) for file in task.spec.inputs)
        self.received: Mapping[str, int] = {}  # The inbox's.
        self._set_aside: list[str] = []
        self._kept_out: list[str] = []

    def admit(self, path: str, incoming: str, target: str) -> bool:
        """The list under "Files that are set aside" in docs/cleaning.md."""
        if self.is_an_input_as_hashed(path, incoming):
            return False  # The task left it alone, and its user may have edited it since.
        if not shared_disk.is_there(target) or is_equal(incoming, target):
            return True
        if path in self._own_inputs:
            self._around.originals.keep(target, [self._own_inputs[path]])
        hashed = () if self._gently or self._spares_inputs else self._inputs_at(path)
        found = self._around.ledger.classify(path, None, hashed)
        is_a_tasks = (found.kind is Kind.OTHERS and found.role is not Role.DECLARED) or path in self.received
        if found.kind is Kind.INPUT or (is_a_tasks and not self._gently and _begins_with(incoming, target)):
            return True  # A result may only have grown, as a shared log does.
        if is_a_tasks:
            self._around.superseded.take(path)
            self._around.replaced_results += 1
        else:
            self.set_aside(path)
        return True

    def make_way_for_folder(self, path: str) -> None:
        self.set_aside(path)

    def leads_to_a_task(self, path: str) -> bool:
        return path in self._around.task_folders

    def can_do_without(self, path: str, incoming: str | None) -> bool:
        """A folder of inputs may be a link out of the work dir, and an output such as `*` takes it in again."""
        if incoming is None:
            return bool(self._inputs_at(path)) or self._is_only_swept_in(path)
        if self.is_an_input_as_hashed(path, incoming):
            return True
        if not self._is_only_swept_in(path):
            return False
        self._around.superseded.keep_copy(path, incoming)
        self._kept_out.append(path)
        return True

    def _is_only_swept_in(self, path: str) -> bool:
        """Whether nothing asks for it but a wish for a task's whole folder."""
        tasks = [task for folder in paths.above(path.rstrip("/")) for task in self._by_folder.get(folder, ())]
        is_asked_for = paths.covers(self._session.request.backward_common, path)
        return (
            bool(tasks)
            and not is_asked_for
            and all(task.spec.results == task.spec.optional in ((), (".",)) for task in tasks)
        )

    def set_aside(self, path: str) -> None:
        self._around.superseded.take(path)
        self._set_aside.append(path)

    def close(self) -> None:
        if self._kept_out:
            log.warn(f"{log.some(self._kept_out)} would land behind a link, so it is in {self._around.superseded}")
        if self._set_aside:
            log.warn(
                f"{log.some(self._set_aside, 20)} was in the way of a result, and is now in {self._around.superseded}"
            )

    def _inputs_at(self, path: str) -> list[Input]:
        found = [file for tree, file in self._around.inputs.get(path, ()) if tree in self._trees]
        return [*found, self._own_inputs[path]] if path in self._own_inputs else found

    def is_an_input_as_hashed(self, path: str, file: str) -> bool:
        return bool(inputs := self._inputs_at(path)) and is_as_hashed(file, inputs)


def _begins_with(whole: str, part: str) -> bool:
    if not shared_disk.is_file(part) or shared_disk.status(part).st_size > shared_disk.status(whole).st_size:
        return False
    with open(whole, "rb") as one, open(part, "rb") as other:
        while block := other.read(BLOCK):
            if one.read(len(block)) != block:
                return False
    return True


class Aside(Gate):
    """Lets nothing in. What differs from the work dir's own goes to `superseded/`."""

    def __init__(self, superseded: Superseded) -> None:
        self._superseded = superseded
        self.paths: list[str] = []

    def admit(self, path: str, incoming: str, target: str) -> bool:
        if not is_equal(incoming, target):
            self._superseded.keep_copy(path, incoming)
            self.paths.append(path)
        return False


def folders_worked_in(specs: Iterable[TaskSpec]) -> set[str]:
    """Those that may be links out of the work dir: tasks' own, what goes out and comes back, and those above."""
    found = {"."}
    for spec in specs:
        both_ways = (paths.join(spec.folder, each) for each in spec.forward if each in spec.results)
        for folder in (spec.folder, *(each.removesuffix("/.") for each in both_ways if not paths.is_glob(each))):
            while folder not in found:
                found.add(folder)
                folder = paths.parent(folder)
    return found
