"""Following the changes of a pipeline's tasks through to those behind them, before anything more is submitted."""

from __future__ import annotations

from dispatcher.engine.backlog import Backlog
from dispatcher.engine.files.making_way import WayMaker
from dispatcher.engine.files.repeating import repeat
from dispatcher.engine.rules import pipeline
from dispatcher.engine.session import Session
from dispatcher.helpers import log
from dispatcher.record import entries, stages


class Follower:
    def __init__(self, session: Session, way: WayMaker, backlog: Backlog) -> None:
        self._session, self._way, self._backlog = session, way, backlog
        self._seen: int | None = None  # Of the state's moves.
        self._dropped = self._admitted = -1

    def follow(self, may_replace: bool) -> bool:
        """Returns whether all is in step. Versions may be replaced only while no transfer has them in hand."""
        session, state = self._session, self._session.state
        if (self._seen, self._admitted) == (len(state.moves), session.admitted):
            return True
        moved = dict.fromkeys(state.listed if self._seen is None else state.moves[self._seen :])
        dropped = len(state.versions) - len(state.tasks)
        if self._dropped != dropped or any(task.succeeded_in and not task.is_done for task in moved):
            self._backlog.clear()
            self._dropped = dropped
        blockage, changed = stages.blockage(state), pipeline.for_changed_results(state)
        outdated, missing = pipeline.outdated(state, moved, blockage), pipeline.making_do(state, blockage)
        if state.later_ones and not session.request.machine.context.in_place:
            outdated.update(pipeline.overtaken(state, [*moved, *state.listed[max(0, self._admitted) :]]))
        if not (changed or outdated or missing):
            self._seen, self._admitted = len(state.moves), session.admitted
            return True
        if may_replace:
            if changed:
                session.record.add(entries.Judged(session.now(), changed))
            elif outdated:
                repeat(session, self._way, outdated, {})
            else:
                names = [task.spec.name or task.spec.folder for task in missing]
                log.info(f"{log.some(names)} will run without the results of tasks that failed (allow_missing)")
                repeat(session, self._way, {}, missing)
            session.wake.set()
        return False
