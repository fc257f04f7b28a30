"""Entries about the record itself, its sessions and its run folders."""

from __future__ import annotations

from dispatcher.model import Cause
from dispatcher.record.entries.base import Entry
from dispatcher.record.state import RunFolder, State
from dispatcher.record.values import Cancel, Ending, Home, KeptLot, Phase, Settings


class Created(Entry):
    durable = True
    format: int
    time: float
    home: Home

    def apply(self, state: State) -> None:
        state.created, state.home = self.time, self.home
        state.identities.add(self.home.identity)


class Named(Entry):
    durable = True
    name: str

    def apply(self, state: State) -> None:
        state.name, state.has_completed = self.name, False


class Moved(Entry):
    """The work dir is now another one, or somewhere else."""

    durable = True
    home: Home

    def apply(self, state: State) -> None:
        state.home = self.home
        state.identities.add(self.home.identity)


class Began(Entry):
    """A driver took up the record, with these settings."""

    time: float
    boot: str
    env: str
    forced: bool
    settings: Settings
    own_envs: dict[str, str] = {}  # noqa: RUF012  # By profile, where it is not `env`.

    def apply(self, state: State) -> None:
        if self.forced and not state.forced:
            state.reruns += 1
        state.began, state.boot, state.env, state.settings = self.time, self.boot, self.env, self.settings
        state.ending, state.forced, state.tried, state.own_envs = None, self.forced, {}, self.own_envs
        state.completed_before = sum(task.completed for task in state.listed)
        state.proven = any(task.is_done and state.has_current_env(task) for task in state.listed)


class Ended(Entry):
    durable = True
    time: float
    ending: Ending

    def apply(self, state: State) -> None:
        state.ended, state.ending = self.time, self.ending
        if self.ending is not Ending.LEFT:
            state.forced, state.own_failures = False, 0
            for task in [each for each in state.cancelled.values() if each.cancel is Cancel.THIS_RUN]:
                state.lift_cancel(task)
        if self.ending is Ending.COMPLETE:
            state.has_completed = True
            collected = Phase.COLLECTED
            for task in state.listed:
                task.completed = task.phase is collected


class RunOpened(Entry):
    durable = True
    id: str
    address: str
    ready: bool

    def apply(self, state: State) -> None:
        if state.run is None or state.run.id != self.id:
            state.run = RunFolder(self.id, self.address)
        state.run.address, state.run.ready = self.address, self.ready
        state.known_runs.add(self.id)


class RunRetired(Entry):
    """The run's folder is of no more use: cleaned, purged, on another machine, or that of a copy's original."""

    durable = True
    time: float
    clean: bool

    def apply(self, state: State) -> None:
        if state.run and self.clean:
            state.to_clean[state.run.id] = state.run.address
        state.run, state.common_due = None, False
        for job in state.live.values():
            job.closed, job.cause = self.time, Cause.WITHDRAWN
        state.unannounced.update(state.logs_due)  # Their logs will never come.
        for index in (state.live, state.replaced, state.revoked, state.arrived, state.logs_due, state.stale_common):
            index.clear()
        state.pools.clear()
        state.unappended.clear()
        for tree in state.trees.values():
            tree.sent, tree.lacks = False, set()
        for task in state.tasks.values():
            task.sent = False
            if task.spec.checkpoints:
                task.checkpoint = task.checkpoint._replace(is_remote=False, sent=None)
            if task.phase in (Phase.LIVE, Phase.FINISHED, Phase.PENDING):
                state.move(task, Phase.PENDING)


class RunThinned(Entry):
    """Some of the run's folder has been purged. Tasks that are submitted from now on get their inputs again."""

    durable = True
    tag_numbers: dict[str, int]  # By uid, for the tasks that start over.
    lost_parts: list[str] = []  # noqa: RUF012

    def apply(self, state: State) -> None:
        if state.run:
            state.run.is_thinned = True
        for uid in self.lost_parts:
            if part := state.tasks[uid].part:
                part.is_lost = True
        for task in state.tasks.values():
            task.tag_number = self.tag_numbers.get(task.uid, task.tag_number)
            if not task.is_done:
                task.sent = False
            if task.phase is Phase.PENDING:
                state.ungrouped[task.uid] = task


class RunCleaned(Entry):
    id: str

    def apply(self, state: State) -> None:
        del state.to_clean[self.id]


class RunKept(Entry):
    """The run has completed, and its folder is to stay until `dispatcher clean`."""

    def apply(self, state: State) -> None:
        if state.run:
            state.run.is_kept = True


class LotNamed(Entry):
    """Where a retired run's leftovers are going."""

    durable = True
    run: str
    lot: KeptLot

    def apply(self, state: State) -> None:
        state.lots[self.run] = self.lot


class LotsRemoved(Entry):
    runs: list[str]

    def apply(self, state: State) -> None:
        for run in self.runs:
            del state.lots[run]
