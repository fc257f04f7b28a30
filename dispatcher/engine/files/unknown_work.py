"""In place, a task may find files that it would build on, and that no record accounts for."""

from __future__ import annotations

from collections.abc import Iterable

from dispatcher.engine.files.holding import Holding
from dispatcher.engine.ledger.ledger import Kind
from dispatcher.engine.request import Request
from dispatcher.helpers import paths
from dispatcher.helpers.mentions import mentions_in
from dispatcher.helpers.paths import CATCH_ALLS
from dispatcher.model import TaskSpec
from dispatcher.record.rows import TaskState


def unknown_work(spec: TaskSpec, task: TaskState | None, request: Request, holding: Holding) -> list[str]:
    """They may be its user's, or those of a run whose record is gone.

    They are the outputs that its command appends to, checkpoint files with the outputs that go with them, and the
    undeclared files of its earlier versions that have been touched since.
    """
    if holding.has_copies or request.options.allow_overlaps:
        return []
    ledger, spared = holding.books.ledger, {*spec.logs, *(each.path for each in spec.inputs)}
    made = {name for version in (ledger.versions_of(task) if task else ()) for name, _ in version.made} - spared
    undeclared = (name for name in made if not paths.covers(spec.writes, name) and not paths.is_cache(name))
    touched = sorted(
        name for name in undeclared if ledger.classify(paths.join(spec.folder, name), task).kind is Kind.EDITED
    )

    def unknown(patterns: Iterable[str]) -> list[str]:
        found = (each for pattern in patterns for each in paths.expand(f"{request.work_dir}/{spec.folder}", pattern))
        names = (name for name, status in found if status.st_size and not name.endswith("/") and name not in spared)
        return [name for name in names if ledger.classify(paths.join(spec.folder, name), None) == (Kind.USERS, None)]

    declared = [each for each in spec.results if each not in CATCH_ALLS]
    if (saved := unknown(spec.checkpoints)) and (outputs := unknown(declared)):
        return sorted({*touched, *saved, *outputs})
    appended = mentions_in(spec.steps).appended if ">>" in "".join(spec.steps) else ()
    return touched + unknown(each for each in declared if each in appended)
