"""Giving tasks new versions in the middle of a run, with all that come after them. See rules/pipeline.py."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Collection, Mapping

from dispatcher.engine.files.log_offsets import note_log_offsets
from dispatcher.engine.files.making_way import WayMaker
from dispatcher.engine.rules import pipeline
from dispatcher.engine.session import Session
from dispatcher.helpers import log
from dispatcher.record import entries
from dispatcher.record.rows import TaskState


def repeat(
    session: Session, way: WayMaker, reasons: Mapping[TaskState, str], missing: Mapping[TaskState, Collection[str]]
) -> None:
    """`missing` has those that are to do without some of their producers."""
    record, state, tree = session.record, session.state, os.urandom(3).hex()
    rows = pipeline.new_versions(state, [*reasons, *missing], tree, missing)
    olds = [old for row in rows if (old := state.current_version(row.first_uid))]
    if (done := sum(old.is_done for old in olds)) and reasons:
        log.runs_again(done, log.some([reason for reason, _ in Counter(reasons.values()).most_common()], 3))
    record.add(entries.TreeAdded(tree, session.common_now), entries.Repeated(rows))
    session.derived.clear()
    tasks = [state.tasks[row.uid] for row in rows]
    if session.request.machine.context.in_place:
        record.add(*note_log_offsets(record.work_dir, tasks))
    elif not session.request.machine.context.reads_originals:  # Or that waits until the old versions have stopped.
        for task in tasks:
            way.put_inputs_back(task)
