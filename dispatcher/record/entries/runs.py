"""Entries about the record itself, its sessions and its run folders."""

from __future__ import annotations

from dispatcher.model import Cause
from dispatcher.record.entries.base import Entry
from dispatcher.record.rows import RunFolder, TaskState
from dispatcher.record.state import State
from dispatcher.record.values import Cancel, Ending, Environment, Home, KeptLot, Phase, Settings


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
    site_envs: dict[str, dict[str, str]] = {}  # noqa: RUF012  # By site and profile.

    def apply(self, state: State) -> None:
        if self.forced and not state.forced:
            state.reruns += 1
        state.began, state.boot, state.env, state.settings = self.time, self.boot, self.env, self.settings
        state.ending, state.forced, state.tried, state.own_envs = None, self.forced, {}, self.own_envs
        state.completed_before, state.proven, state.has_asked = 0, False, False
        state.note_earlier_work(state.listed)
        state.failed_before = sum(_has_failed(task) for task in state.listed) if self.settings.skip_failed else 0
        state.labels.update(
            {site.key: site.label for site in self.settings.sites} or {"": self.settings.machine["batch_type"]}
        )
        _note_environments(state, self.settings, self.site_envs)


class Profiled(Entry):
    """A task of an open run has brought resources of its own. The fields are as in `Began`."""

    settings: Settings
    own_envs: dict[str, str]
    site_envs: dict[str, dict[str, str]]

    def apply(self, state: State) -> None:
        state.settings, state.own_envs = self.settings, self.own_envs
        _note_environments(state, self.settings, self.site_envs)


def _note_environments(state: State, settings: Settings, site_envs: dict[str, dict[str, str]]) -> None:
    own = {profile: state.own_envs.get(profile, state.env) for profile in ("", *settings.profiles)}
    for base, envs in (
        (settings.resources, own),
        *((site.resources, site_envs.get(site.key, {})) for site in settings.sites),
    ):
        for profile, env in envs.items():
            overlay = settings.profiles.get(profile, {})
            names, resources = {*base["envs"], *(overlay.get("envs") or ())}, {**base, **overlay}
            others = (resources.get(key) or None for key in Environment._fields[1:])
            state.environments[env] = Environment(tuple(sorted(names)), *others)


def _has_failed(task: TaskState) -> bool:
    return task.phase is Phase.FAILED and task.cancel is None


class Ended(Entry):
    durable = True
    time: float
    ending: Ending
    has_asked: bool = False

    def apply(self, state: State) -> None:
        state.ended, state.ending, state.has_asked = self.time, self.ending, self.has_asked
        if self.ending is not Ending.LEFT:
            state.forced, state.own_failures = False, 0
            for task in [each for each in state.cancelled if each.cancel is Cancel.THIS_RUN]:
                task.cancel = None
                state.reindex(task)
        if self.ending is Ending.COMPLETE and not state.selection:
            state.has_completed = True
            for task in state.listed:
                task.completed = task.phase is Phase.COLLECTED


class RunOpened(Entry):
    durable = True
    id: str
    address: str
    ready: bool
    site: str = ""

    def apply(self, state: State) -> None:
        if not state.is_open(self.id):
            state.runs[self.id] = state.open_runs[self.site] = RunFolder(self.id, self.site, self.address)
        state.runs[self.id].address, state.runs[self.id].ready = self.address, self.ready


class RunRetired(Entry):
    """The site's folder is of no more use: cleaned, purged, on another machine, or that of a copy's original."""

    durable = True
    time: float
    clean: bool
    site: str = ""

    def apply(self, state: State) -> None:
        if (run := state.open_runs.pop(self.site, None)) is None:
            return
        state.runs[run.id] = RunFolder(run.id, run.site, run.address, is_retired=True, is_to_clean=self.clean)
        state.common_due = False
        state.arrived.clear()
        for job in (each for each in state.jobs.values() if each.run == run.id):
            if state.live.pop(job.name, None):
                job.closed, job.cause = self.time, Cause.WITHDRAWN
            state.pools.pop(job.pool, None)
            state.note_append_failure(job, "")
        for task in (each for each in state.versions if not state.ran_in_this_run(each)):
            task.is_spoilt, task.stepped_in = False, task.stepped_in and ("", 0)
            if task.spec.checkpoints:
                task.checkpoint = task.checkpoint._replace(is_remote=False, sent=None)
            if task.logs_are_due:  # They will never come.
                task.logs_are_due, task.is_unannounced = False, True
                state.reindex(task)
            elif task.is_replaced:
                state.move(task, Phase.ABANDONED)
            elif task.phase in (Phase.LIVE, Phase.FINISHED) and not task.is_dropped:
                state.move(task, Phase.PENDING)


class RunThinned(Entry):
    """Some of the run's folder has been purged. Tasks that are submitted from now on get their inputs again."""

    durable = True
    tag_numbers: dict[str, int]  # By uid, for the tasks that start over.
    lost_parts: list[str] = []  # noqa: RUF012
    site: str = ""

    def apply(self, state: State) -> None:
        run = state.open_runs[self.site]
        run.is_thinned = True
        run.stock.tasks = {each for each in run.stock.tasks if state.versions[each].is_done}
        for uid in self.lost_parts:
            if part := state.tasks[uid].part:
                part.is_lost = True
        for uid, tag_number in self.tag_numbers.items():
            task = state.tasks[uid]
            task.tag_number, task.checkpoint = tag_number, task.checkpoint._replace(is_remote=False, sent=None)
            state.reindex(task)


class RunCleaned(Entry):
    id: str

    def apply(self, state: State) -> None:
        state.runs[self.id].is_to_clean = False


class RunKept(Entry):
    """The run has completed, and its folders are to stay until `dispatcher clean`."""

    def apply(self, state: State) -> None:
        for run in state.open_runs.values():
            run.is_kept = True


class LotNamed(Entry):
    """Where a retired run's leftovers are going."""

    durable = True
    run: str
    lot: KeptLot

    def apply(self, state: State) -> None:
        state.runs[self.run].lot = self.lot


class LotsRemoved(Entry):
    runs: list[str]

    def apply(self, state: State) -> None:
        for run in self.runs:
            state.runs[run].lot = None
