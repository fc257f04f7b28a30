"""The driver's two deeds in a pool: showing the jobs a new list, and taking tasks back."""

from __future__ import annotations

from collections.abc import Sequence

from dispatcher.engine.rules import retries
from dispatcher.engine.session import Session
from dispatcher.engine.target import Target
from dispatcher.record import entries
from dispatcher.record.rows import JobState, TaskState
from dispatcher.script import layout


class Pools:
    def __init__(self, session: Session, target: Target) -> None:
        self._session, self._target = session, target

    def offer(self, jobs: list[JobState]) -> None:
        """Only once a job's intent is on the disk, or another job might run a task that the record knows nothing of."""
        context, run = self._target.context, self._target.run
        pools = {self._session.state.pools[job.pool] for job in jobs}
        seats = {layout.seat(job.pool, job.seat): f"{job.name} 0\n".encode() for job in jobs}
        counts = {pool.id: 1 + max(job.seat for job in pool.jobs if job.id) for pool in pools}
        context.write(run, seats)  # First: a job takes a missing seat for a list that has run dry.
        context.write(run, {layout.pool(pool_id): f"{count}\n".encode() for pool_id, count in counts.items()})
        self._session.record.add(entries.Offered([job.name for job in jobs]))

    def reclaim(self, tasks: Sequence[TaskState]) -> list[TaskState]:
        """Try for the claims of open tasks, record who has each, and return those that no job has ever had."""
        state = self._session.state
        claims = {task: layout.task_claim(task.job, task.number) for task in tasks if task.job}
        reachable = [name for task, name in claims.items() if task.job and not state.jobs[task.job].was_refused]
        holders = self._holders(reachable) if reachable else {}
        taken = {task.uid: holders[name] for task, name in claims.items() if holders.get(name) in state.live}
        self._session.record.add(entries.TaskClaims([task.uid for task in tasks if task.uid not in taken], taken))
        return [task for task, name in claims.items() if name not in holders]

    def take_back(self, tasks: Sequence[TaskState]) -> None:
        """From the lists of live jobs."""
        if won := self.reclaim(tasks):
            self._session.record.add(entries.Judged(self._session.now(), [retries.for_free(task) for task in won]))

    def _holders(self, names: list[str]) -> dict[str, str]:
        """The job that has each claim, leaving out those that are the driver's now."""
        context, run = self._target.context, self._target.run
        if not self._session.record.writable:  # A command that only looks.
            return _named_in(context.read(run, dict.fromkeys(names, 0)))
        found = context.create(run, names, layout.FENCED)
        if len(found) < len(names):  # A purge has taken their folder.
            context.write(run, layout.placeholders())
            found = context.create(run, names, layout.FENCED)
        # A job makes its claim and then writes its name in it, and may have died or may be slow in between. So each
        # side writes before it reads: the job looks for the void after its name, and the driver reads after the void.
        if blank := [name for name, content in found.items() if not content.endswith(b"\n")]:
            context.create(run, [layout.void(name) for name in blank], b"\n")
            found.update(context.read(run, dict.fromkeys(blank, 0)))
        return _named_in(found)


def _named_in(claims: dict[str, bytes]) -> dict[str, str]:
    whole = {name: content for name, content in claims.items() if content.endswith(b"\n") and content != layout.FENCED}
    return {name: content.decode(errors="replace").strip() for name, content in whole.items()}
