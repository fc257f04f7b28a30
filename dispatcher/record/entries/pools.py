"""Entries about the tasks of a pool."""

from __future__ import annotations

from dispatcher.record.entries.base import Entry
from dispatcher.record.state import State
from dispatcher.record.values import Phase


class Offered(Entry):
    """The other jobs of their pools can now find these jobs' lists."""

    names: list[str]

    def apply(self, state: State) -> None:
        for name in self.names:
            state.jobs[name].is_offered = True


class Shown(Entry):
    """The jobs of a site can now see all the tasks that they have been fed."""

    site: str

    def apply(self, state: State) -> None:
        state.open_runs[self.site].unshown = []


class Released(Entry):
    """These jobs have been told to leave when they have nothing to do."""

    names: list[str]

    def apply(self, state: State) -> None:
        for name in self.names:
            state.jobs[name].is_released = True


class TaskClaims(Entry):
    """What came of the driver's try for the claims of tasks that were open."""

    unstarted: list[str]  # By uid: no live job can start these any more.
    taken: dict[str, str]  # The live job that has the claim, by uid.

    def apply(self, state: State) -> None:
        for uid in (*self.unstarted, *self.taken):
            task = state.find(uid)
            if task is None or task.phase is not Phase.LIVE:
                continue
            task.is_taken = uid in self.taken
            if self.taken.get(uid, task.job) == task.job:
                task.is_open = False
                state.reindex(task)
            else:
                taker = state.jobs[self.taken[uid]]
                number = -1 - len(taker.taken)
                taker.taken[number] = task.id
                state.hand_over(task, taker, number)
