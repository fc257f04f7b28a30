"""The last look, when every task has ended: whether what they read has changed meanwhile."""

from __future__ import annotations

from collections.abc import Iterator

from dispatcher.engine.files.holding import Holding
from dispatcher.engine.resume.decisions import UNCLEAR
from dispatcher.engine.resume.edits import Edits
from dispatcher.engine.resume.fed import Producer
from dispatcher.engine.resume.finished import Results
from dispatcher.engine.resume.products import Products
from dispatcher.engine.resume.reconcile import ANSWERS, questions
from dispatcher.engine.resume.scan import Reader
from dispatcher.engine.resume.undeclared import Undeclared, words_for
from dispatcher.engine.rules import parts
from dispatcher.engine.session import Session
from dispatcher.helpers import log
from dispatcher.helpers.disk import disk_errors
from dispatcher.model import TaskSpec
from dispatcher.record.rows import TaskState
from dispatcher.record.values import Phase

_TWICE = "To be asked no more, give each task an output of its own, and gather those afterwards"
_NO_ORDER = "Nothing had shown that one task's pattern takes in another's result. Order the two with `after`"


def question_about(session: Session, holding: Holding) -> str:
    """Empty if there is none."""
    state = session.state
    if not session.before.has_asked and all(task.moved_at <= session.before.changes for task in state.listed):
        return ""  # They were looked at just now, as they were admitted.
    products = Products(session, holding, state.listed)
    undeclared = Undeclared(session, holding, products)
    with disk_errors(session.request.work_dir):
        lines = questions(_doubts(session, holding, products, undeclared))
    session.record.add(*products.entries(), *undeclared.entries())
    return "\n".join([*lines, f"The results are home, and may be of the earlier content. {ANSWERS}"]) if lines else ""


def edits_of(session: Session, holding: Holding, task: TaskState) -> list[str]:
    """What one listed task reads, declared or not, that has changed."""
    products = Products(session, holding, [task])
    reader = Reader(session, holding, products, [task.spec], near=[task])
    with disk_errors(session.request.work_dir):
        changes = Edits(session, holding, products, reader.common()[0]).of(task, as_it_is_now(session, reader, task))
        return (
            changes.edited
            or changes.unclear
            or Undeclared(session, holding, products).changed(task, task.spec, task.index)
        )


def has_lost_a_file(session: Session, holding: Holding, task: TaskState) -> bool:
    """Of a result that is home."""
    results = Results(session, holding, Products(session, holding, [task]))
    return bool(results.fault_in_own_files(task))


def as_it_is_now(session: Session, reader: Reader, task: TaskState) -> TaskSpec:
    feeding = ((session.state.current_version(feed.task), feed) for feed in task.spec.flow.feeds)
    return reader.of_task(task.spec, task, [Producer(each.spec, each, feed.names) for each, feed in feeding if each])[0]


def _doubts(
    session: Session, holding: Holding, products: Products, undeclared: Undeclared
) -> Iterator[tuple[TaskSpec, str, str]]:
    request, reader = session.request, Reader(session, holding, products, (task.spec for task in session.state.listed))
    edits, twice = Edits(session, holding, products, reader.common()[0]), parts.Writers(session.state)
    outdated: dict[str, None] = {}
    for task in (each for each in session.state.listed if each.phase is Phase.COLLECTED):
        spec = task.spec
        changes = edits.of(task, now := as_it_is_now(session, reader, task))
        if request.is_open and not task.doubts:  # Its result has been handed over, and is of the inputs at `submit`.
            if changes.edited and (missed := list(_results_out_of_turn(session, holding, task, now))):
                yield spec, f"{log.some(missed, 3)} changed during the run", _NO_ORDER
                continue
            outdated.update(dict.fromkeys((*changes.edited, *changes.unclear)))
        elif changes.edited:
            yield spec, f"{log.some(changes.edited, 3)} changed during the run", ""
            continue
        elif changes.unclear:
            yield spec, f"{log.some(changes.unclear, 3)} changed while it ran", UNCLEAR
            continue
        if changed := undeclared.changed(task, spec, task.index):
            reason, advice = words_for(changed, spec)
            yield spec, f"{reason} during the run", advice
        elif (
            holding.jobs_share_a_tree
            and (doubtful := twice.added_to_twice(task))
            and not request.retries_in_its_folder(spec)
        ):
            yield spec, f"an earlier attempt may have added to {log.some(doubtful, 3)}", _TWICE
    if outdated:
        log.warn(f"{log.some(list(outdated), 3)} changed after some tasks ran: their results are of the old content")


def _results_out_of_turn(session: Session, holding: Holding, reader: TaskState, now: TaskSpec) -> Iterator[str]:
    """By hand, it would have found an earlier task's. A later task's it may have read, and the next script would."""
    given = {path: file.digest for path, file in reader.spec.files_read.items()}
    for path in (path for path, file in now.files_read.items() if given.get(path) != file.digest):
        found = holding.books.ledger.classify(path, reader)
        writer = found.writer if found.is_anothers_result else None
        if writer and writer.is_listed and (writer.index < reader.index or not session.request.options.allow_overlaps):
            yield path
