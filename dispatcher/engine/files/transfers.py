"""One upload and one download at a time, beside the driver's loop, so that neither holds up polling."""

from __future__ import annotations

import concurrent.futures
import functools
import itertools
import math
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from dispatcher.contexts.transfer import Meter
from dispatcher.engine.backlog import Backlog
from dispatcher.engine.files import checkpoints
from dispatcher.engine.files.download import Downloader, Haul
from dispatcher.engine.files.holding import Holding
from dispatcher.engine.files.sending import Sender
from dispatcher.engine.files.supplies import Delivery
from dispatcher.engine.outage import Activity
from dispatcher.engine.rules import retries, verdicts
from dispatcher.engine.rules.lifecycle import Receipt
from dispatcher.engine.rules.policy import Policy
from dispatcher.engine.session import Session
from dispatcher.engine.target import Target
from dispatcher.helpers import log, paths
from dispatcher.model import Cause, Parcel
from dispatcher.record import entries
from dispatcher.record.rows import JobState, TaskState
from dispatcher.record.values import Failure, Phase

T = TypeVar("T")

BATCH_TASKS = 1000
BATCH_BYTES = 64 << 20
LATE_OUTPUT_PAUSE = 1.0
LONGEST_GATHERING = 30.0
STOP_PATIENCE = 1.0


class _Lane(Generic[T]):
    """One piece of work at a time. A passing fault ends it, and the lane takes no more until its pause is over."""

    def __init__(self, activity: Activity, session: Session, target: Target, record: Callable[[T], None]) -> None:
        self.meter = Meter()
        self.future: Future[T] | None = None
        self._activity, self._session, self._outage, self._record = activity, session, target.outage, record

    @property
    def is_free(self) -> bool:
        return self.future is None and not self._outage.is_paused(self._activity)

    def start(self, work: Callable[[], T]) -> None:
        self.future = self._session.clock.spawn(work)
        self.future.add_done_callback(lambda _: self._session.wake.set())

    def harvest(self) -> None:
        if (future := self.future) and future.done():
            self.future = None
            self._outage.try_once(self._activity, lambda: self._record(future.result()))


class Transfers:
    def __init__(self, session: Session, target: Target, holding: Holding, backlog: Backlog, policy: Policy) -> None:
        self._session, self._target, self._holding = session, target, holding
        self._backlog, self._policy = backlog, policy
        self._up = _Lane(Activity.UPLOAD, session, target, self._record_upload)
        self._down = _Lane(Activity.DOWNLOAD, session, target, self._record_download)
        self.sender = Sender(session, target)
        self.downloader = Downloader(session, target, holding, self.sender, self._down.meter)
        self.receipts: dict[str, Receipt] = {}  # By job.
        self._upload: Callable[[], list[entries.Entry]] | None = None  # Kept until it has gone through.
        self._to_receive: dict[str, JobState] = {}
        self._fetch_after: dict[str, float] = {}  # By uid: the outputs may only be late.
        self._gather_until = 0.0

    @property
    def is_idle(self) -> bool:
        return not (self._upload or self.is_downloading or self._to_receive)

    @property
    def is_downloading(self) -> bool:
        return self._down.future is not None

    @property
    def is_busy(self) -> bool:
        """Whether anything is under way, or due to come home."""
        state = self._session.state
        due = state.at(self._target.site, itertools.chain(state.finished, state.logs_due))
        may_come = functools.partial(self._may_come, is_at_work=self._is_at_work)
        return not self.is_idle or (self._target.folder is not None and any(map(may_come, due)))

    @property
    def _is_at_work(self) -> bool:
        state = self._session.state
        return any(task.is_listed for job in self._target.live for task in state.held_by(job))

    @property
    def bytes_moved(self) -> int:
        return self._up.meter.moved + self._down.meter.moved

    def next_time(self, after: float) -> float:
        times = (self._gather_until, *self._fetch_after.values())
        return min((time for time in times if time > after), default=math.inf)

    def harvest(self) -> None:
        """Record what the lanes have done meanwhile."""
        self._session.record.add(*self.downloader.take_news())
        self._up.harvest()
        self._down.harvest()

    def start_upload(self) -> None:
        if self._up.is_free and (self._upload or self._backlog.unsent or self._target.stock.lacks):
            self._upload = self._upload or self._next_upload()
            self._up.start(self._upload)

    def drop_failed_upload(self) -> None:
        """Its tasks are about to be dealt anew."""
        if self._up.future is None:
            self._upload = None

    def abandon_upload(self) -> None:
        """For good: no more jobs will be submitted."""
        self._up.meter.stopped.set()
        self._up.future = self._upload = None
        self._target.outage.forget(Activity.UPLOAD)

    def receive(self, jobs: Iterable[JobState]) -> None:
        for job in jobs:
            self._to_receive[job.name] = job
            self.receipts[job.name] = Receipt(None, self._session.now())
        self.carry_on()

    def carry_on(self) -> None:
        """Go on with what has been taken on already."""
        if self._upload:
            self.start_upload()
        if self._down.is_free and self._to_receive:
            (ref,) = self._target.refs([next(iter(self._to_receive.values()))])
            self._down.start(functools.partial(self.downloader.receive, ref))

    def start_download(self, inputs_are_due: bool = False) -> None:
        state = self._session.state
        is_gathering = bool(self._target.live) and self._session.now() < self._gather_until
        if self._down.is_free and self._target.folder and not is_gathering:
            hold_back_shared = inputs_are_due or self._upload is not None
            if tasks := self._next_to_come(state.finished, hold_back_shared):
                self._fetch(self.downloader.results, tasks)
            elif tasks := self._next_to_come(state.logs_due, hold_back_shared):
                self._fetch(self.downloader.logs, tasks)

    def fetch_checkpoints(self) -> None:
        """Of the tasks that are between jobs. Not for the loop: it waits until they are home."""
        record = self._session.record
        if tasks := [task for task in self.only_remote_checkpoints() if task.phase is not Phase.LIVE]:
            record.add(entries.Fetching([task.uid for task in tasks]))
            record.add(*self._target.outage.wait_out(lambda: self.downloader.checkpoints(tasks)))

    def only_remote_checkpoints(self) -> list[TaskState]:
        tasks = self._session.state.tasks.values() if self._holding.has_copies and self._target.folder else ()
        return [task for task in self._session.state.at(self._target.site, tasks) if task.checkpoint.is_remote]

    def close(self) -> None:
        """Nothing may write in the work dir once the record's lock is released."""
        self._up.meter.stopped.set()
        self._down.meter.stopped.set()
        under_way: list[Future[Any]] = [each for each in (self._up.future, self._down.future) if each]
        concurrent.futures.wait(under_way, STOP_PATIENCE)
        if replaced := self.downloader.around.replaced_results:
            log.info(
                f"set aside {log.count(replaced, 'file')} of earlier results in {self.downloader.around.superseded}"
            )

    def bytes_to_send(self) -> int:
        """For a plan: of the inputs of the tasks that are waiting to be sent."""
        state, waiting, stock = self._session.state, self._backlog.unsent, self._target.stock
        trees = (state.trees[tree] for tree in {task.tree for task in waiting})
        common = [Parcel(tree.id, ".", tree.common) for tree in trees if tree.id not in stock.trees]
        outer = (self._holding.parcel_beyond(task, task.spec.flow.inputs) for task in waiting if task.spec.flow.inputs)
        return self.sender.bytes_to_send(
            [*common, *outer] + [self._holding.parcel_of(task) for task in waiting if task.id not in stock.tasks]
        )

    def _next_upload(self) -> Callable[[], list[entries.Entry]]:
        state, waiting, stock = self._session.state, self._backlog.unsent, self._target.stock
        uids: list[str] = []
        trees: list[str] = []
        parcels: list[Parcel] = []
        resuming: list[TaskState] = []
        restored = {tree: sorted(names) for tree, names in stock.lacks.items()}
        for tree_id, names in restored.items():
            log.warn(f"the common input {log.some(names)} is gone from the run's folder, and is sent again")
            gone = stock.lacks[tree_id]
            parcels.append(
                Parcel(tree_id, ".", tuple(each for each in state.trees[tree_id].common if each.path in gone))
            )
        digests: set[str] = set()
        size = 0
        while waiting and len(uids) < BATCH_TASKS:
            task = waiting[0]
            new = {each.digest: each.size for each in task.spec.inputs if each.digest not in digests}
            size += sum(new.values())
            if uids and new and size > BATCH_BYTES:
                break
            digests.update(new)
            tree = state.trees[task.tree]
            if tree.id not in stock.trees and tree.id not in trees:
                trees.append(tree.id)
                parcels.append(Parcel(tree.id, ".", tree.common))
            uids.append(waiting.popleft().uid)
            if task.checkpoint.is_due_out:
                resuming.append(task)
            else:
                parcels.append(self._holding.parcel_of(task))
        work_dir = self._session.request.work_dir
        run, uses = self._target.run, self.sender.uses

        tasks = [state.tasks[uid] for uid in uids]
        fetch = functools.cache(lambda: self._beyond_their_folders(tasks))  # It must be the same on each try.

        def send() -> list[entries.Entry]:
            delivery, beyond = fetch()
            saved = {task.uid: checkpoints.as_inputs(work_dir, task, self._holding.has_copies) for task in resuming}
            more = [self._holding.parcel_of(task, saved[task.uid]) for task in resuming]
            self.sender.send(run, parcels + beyond + more, uses, self._up.meter)
            brought = {task.uid: files for task, files in delivery.brought.items()}
            sent = entries.Sent(uids, trees, restored, saved, self._target.site, brought)
            return [sent, *self._for_lost_results(delivery)]

        return send

    def _beyond_their_folders(self, tasks: list[TaskState]) -> tuple[Delivery, list[Parcel]]:
        delivery = self._holding.supplies.fetch_for(tasks)
        return delivery, [self._holding.parcel_beyond(task, files) for task, files in delivery.brought.items()]

    def _for_lost_results(self, delivery: Delivery) -> list[entries.Entry]:
        judged = {}
        for task, (producer, path) in delivery.gone.items():
            if producer.is_listed:
                judged[producer] = retries.starting_over(producer)
                log.info(f"{path} is gone, and a task needs it")
            else:
                judged[task] = retries.for_good(task, Failure(Cause.LOST_INPUT, detail=path))
        return [entries.Judged(self._session.now(), list(judged.values()))] if judged else []

    def _record_upload(self, news: list[entries.Entry]) -> None:
        self._session.record.add(*news)
        if news[1:]:
            self._backlog.clear()
        self._upload = None

    def _may_come(self, task: TaskState, is_at_work: bool) -> bool:
        """A whole folder does not while other tasks may be at work in it."""
        session = self._session
        if task.logs_are_due and not session.state.ran_in_this_run(task):  # The driver sees to it.
            return False
        if task.phase is Phase.FINISHED and session.request.wants_all_of(task.spec) and self._holding.has_copies:
            is_shared = self._holding.jobs_share_a_tree and task.spec.folder in session.shared_folders
            is_awaited = task.first_uid in session.state.consumers
            return task.is_listed and (is_awaited or not (is_shared and is_at_work))
        return task.is_listed

    def _next_to_come(self, due: Iterable[TaskState], hold_back_shared: bool) -> list[TaskState]:
        """In a shared folder, a result must not replace a file that a neighbour has yet to send."""
        held_back = self._session.shared_folders if hold_back_shared else ()
        now = self._session.now()
        may_come = functools.partial(self._may_come, is_at_work=self._is_at_work)
        ready = (
            task
            for task in self._session.state.at(self._target.site, due)
            if may_come(task) and task.spec.folder not in held_back and self._fetch_after.get(task.uid, 0) <= now
        )
        return list(itertools.islice(ready, BATCH_TASKS))

    def _fetch(self, work: Callable[[list[TaskState]], Haul], tasks: list[TaskState]) -> None:
        self._session.record.add(entries.Fetching([task.uid for task in tasks]))
        if len(tasks) < BATCH_TASKS:
            self._gather_until = self._session.now() + min(LONGEST_GATHERING, self._holding.pause_after_download(tasks))
        self._down.start(functools.partial(work, tasks))

    def _record_download(self, haul: Haul) -> None:
        record, now = self._session.record, self._session.now()
        record.add(*self.downloader.take_news(), *haul.entries)
        for name, found in haul.received:
            del self._to_receive[name]
            self.receipts[name] = Receipt(found, now)
        judged, lost = [], []
        for task, failure in haul.failures:
            if failure.cause is Cause.LOST_OUTPUT and verdicts.outputs_may_be_late(
                record.state.job_of(task), now, self._policy
            ):
                self._fetch_after[task.uid] = now + LATE_OUTPUT_PAUSE
                continue
            is_hopeless = failure.cause is Cause.MISSING_OUTPUT  # It would find the same file again.
            judged.append(
                retries.for_good(task, failure) if is_hopeless else retries.after_failure(task, failure, self._policy)
            )
            if judged[-1].phase is Phase.PENDING:
                lost.append(paths.join(task.spec.folder, failure.detail))
        if lost:
            log.runs_again(len(lost), f"{log.some(lost, 3)} was lost before it came home")
        if judged:
            record.add(entries.Judged(now, judged))
