"""The driver's deeds in a pool: showing the jobs new lists and tasks, letting them go, and taking tasks back."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from dispatcher.engine.rules import retries
from dispatcher.engine.session import Session
from dispatcher.engine.target import Target
from dispatcher.record import entries
from dispatcher.record.rows import JobState, TaskState
from dispatcher.record.state import State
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
        seats.update(self._tell_of_consumers([job for job in jobs if job.waiting]))
        context.write(run, seats)  # First: a job takes a missing seat for a list that has run dry.
        context.write(run, {layout.pool(pool_id): f"{count}\n".encode() for pool_id, count in counts.items()})
        self._session.record.add(entries.Offered([job.name for job in jobs]))

    def show(self) -> None:
        """The tasks that have been fed. Their producers are told first, and a job looks for those that had finished."""
        state, context, run, folder = self._session.state, self._target.context, self._target.run, self._target.folder
        assert folder
        names, homes = {}, {}
        for feeding in folder.unshown:
            job = state.jobs[feeding.job]
            for offset in range(feeding.size):
                task = state.task_at(job, position := feeding.start + offset)
                line = f"{job.name}.{position}{' +' * bool(task.spec.flow.feeds)}\n"
                names[layout.fed(job.pool, feeding.first + offset)] = line.encode()
                homes.update({task: job} if _is_waiting(state, task) else {})
        self._write_consumers(homes)
        context.write(run, names)
        self._session.record.add(entries.Shown(self._target.site))

    def release(self, jobs: list[JobState]) -> None:
        self._target.context.write(self._target.run, {layout.release(job.name): b"go\n" for job in jobs})
        self._session.record.add(entries.Released([job.name for job in jobs]))

    def _write_consumers(self, homes: dict[TaskState, JobState]) -> bool:
        """For the producers of these waiting tasks, to which it adds their other consumers. Says if there are any."""
        state, files = self._session.state, {}
        producers = {(job.pool, each): job for task, job in homes.items() for each in _unfinished(state, task)}
        for (pool, producer), job in producers.items():
            tasks = [each for each in state.consumers_of(producer) if _is_waiting(state, each, pool)]
            lines = (
                _line_of(task, len(task.spec.flow.feeds) > 1) for task in sorted(tasks, key=lambda task: task.number)
            )
            files[layout.consumers(pool, producer.tag)] = b"".join(lines)
            homes.update((task, job) for task in tasks if task not in homes)  # Their file is being replaced.
        if files:
            self._target.context.write(self._target.run, files)
        return bool(files)

    def _tell_of_consumers(self, jobs: list[JobState]) -> dict[str, bytes]:
        """Write down who waits for each producer. Some may have finished unaware of that, and are looked for next.

        Returns the files that name the tasks which are ready by then.
        """
        state = self._session.state
        homes = {task: job for job in jobs for task in state.members(job)[-job.waiting :] if _is_waiting(state, task)}
        is_any = self._write_consumers(homes)
        tags = (
            self._target.tags_among(each.tag for task in homes for each in _unfinished(state, task)) if is_any else ()
        )
        ready: dict[str, list[bytes]] = defaultdict(list)
        for task, job in homes.items():
            if all(each.tag in tags for each in _unfinished(state, task)):
                ready[layout.consumers(job.pool, job.name)].append(_line_of(task, False))
        return {name: b"".join(lines) for name, lines in ready.items()}

    def reclaim(self, tasks: Sequence[TaskState]) -> None:
        """From the lists of jobs that have ended, whose verdicts free them."""
        self._session.record.add(self._try_for_claims(tasks)[0])

    def take_back(self, tasks: Sequence[TaskState]) -> None:
        """From the lists of live jobs. In one write, or after a kill they would wait for those jobs to end."""
        outcome, won = self._try_for_claims(tasks)
        verdicts = [retries.for_free(task) for task in won]
        self._session.record.add(outcome, *[entries.Judged(self._session.now(), verdicts)] * bool(won))

    def _try_for_claims(self, tasks: Sequence[TaskState]) -> tuple[entries.TaskClaims, list[TaskState]]:
        """Returns who has each, and the tasks that no job has ever had."""
        state = self._session.state
        claims = {task: layout.task_claim(task.job, task.number) for task in tasks if task.job}
        reachable = [name for task, name in claims.items() if task.job and not state.jobs[task.job].was_refused]
        holders = self._holders(reachable) if reachable else {}
        taken = {task.uid: holders[name] for task, name in claims.items() if holders.get(name) in state.live}
        outcome = entries.TaskClaims([task.uid for task in tasks if task.uid not in taken], taken)
        return outcome, [task for task, name in claims.items() if name not in holders]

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


def _is_waiting(state: State, task: TaskState, pool: str = "") -> bool:
    job = state.job_of(task)
    return job is not None and task.is_open and task.number >= len(job.members) - job.waiting and pool in ("", job.pool)


def _unfinished(state: State, task: TaskState) -> Iterator[TaskState]:
    return (producer for producer, _ in state.producers_of(task) if not producer.is_done)


def _line_of(task: TaskState, has_others: bool) -> bytes:
    return f"{task.job}.{task.number}{' +' * has_others}\n".encode()


def _named_in(claims: dict[str, bytes]) -> dict[str, str]:
    whole = {name: content for name, content in claims.items() if content.endswith(b"\n") and content != layout.FENCED}
    return {name: content.decode(errors="replace").strip() for name, content in whole.items()}
