"""Which of the files that a task's inputs take in are its producers' results, and so not hashed."""

from __future__ import annotations

import os
from collections.abc import Iterable
from enum import Enum
from typing import NamedTuple

from dispatcher.engine.files import staying
from dispatcher.engine.ledger.ledger import Kind, Ledger
from dispatcher.engine.resume.products import Products
from dispatcher.helpers import paths
from dispatcher.helpers.lookup import Patterns
from dispatcher.model import TaskSpec
from dispatcher.record.record import Record
from dispatcher.record.rows import TaskState
from dispatcher.record.values import Phase


class Producer(NamedTuple):
    spec: TaskSpec
    task: TaskState | None  # As it is recorded.
    names: tuple[str, ...]  # Those of its outputs that are read.


class Whose(Enum):
    USERS = "an input like any other"
    PRODUCERS = "a result, or what one will replace"
    NO_COPY = "under the name of a remote output, and not what the machine has"
    EDITED = "a result as its user has edited it, which makes it an input"


class Fed:
    def __init__(self, record: Record, ledger: Ledger, products: Products, producers: Iterable[Producer]) -> None:
        self._record, self._ledger, self._products = record, ledger, products
        self._producers = {(each.spec.folder, name): each for each in producers for name in each.names}
        self._patterns = Patterns(self._producers)
        self.folders = {folder for folder, _ in self._producers}
        self.logs = {paths.join(each.spec.folder, name) for each in self._producers.values() for name in each.spec.logs}
        fixed = (paths.join(folder, paths.fixed_part(name)) for folder, name in self._producers)
        self._on_the_way = {f"{each}/" for path in fixed for each in paths.above(path)}

    def whose(self, path: str, status: os.stat_result) -> Whose:
        answers = {self._by(self._producers[key], path, status) for key in self._patterns.covering(path)}
        if Whose.NO_COPY in answers:
            return Whose.NO_COPY
        if Whose.EDITED in answers:
            return Whose.EDITED
        return Whose.PRODUCERS if Whose.PRODUCERS in answers or path in self._on_the_way else Whose.USERS

    def _by(self, producer: Producer, path: str, status: os.stat_result) -> Whose:
        spec, task, _ = producer
        name, found = path.removeprefix(paths.join(spec.folder, "")), self._ledger.classify(path, task)
        if found.is_own or name.endswith("/") or name in spec.logs:
            return Whose.PRODUCERS
        if task and task.kept and paths.covers(spec.flow.remote_outputs, name):
            is_fine = paths.covers(spec.forward, name) or staying.is_a_copy(self._record, task.kept, name, status)
            return Whose.PRODUCERS if is_fine else Whose.NO_COPY
        is_its_input = paths.covers(spec.forward, name) and not (task and name in dict(task.files) and found.writing)
        if found.kind is Kind.EDITED and task and task.phase is Phase.COLLECTED and not is_its_input:
            return Whose.EDITED
        is_its_own = is_its_input or name in spec.outputs or self._products.of_task(spec, task, name, status)
        return Whose.PRODUCERS if is_its_own else Whose.USERS
