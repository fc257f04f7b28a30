"""A scheduler, a shared disk and a clock in memory, with faults, for the real engine to drive."""

import contextlib
import io
from collections import Counter
from concurrent.futures import Future
from dataclasses import dataclass, field
from unittest import mock

from dispatcher import JobRecord, Machine, Resources, Submission, Task
from dispatcher.contexts.base import Context
from dispatcher.contexts.leftovers import Leftovers
from dispatcher.engine.clock import Clock, fulfil
from dispatcher.errors import QueueFullError, TryLaterError, UnknownOutcomeError
from dispatcher.helpers import log
from dispatcher.machines.base import JobVariables
from dispatcher.model import Cause, Observation, Presence
from dispatcher.record.journal import Journal
from dispatcher.record.lock import Message
from dispatcher.record.record import records_in
from dispatcher.script.layout import MANIFEST

GRACE = 20
SUBMIT_TAKES = 0.3
LONG_HOLD = 3000


class Crash(BaseException):
    pass


@dataclass(eq=False)
class ModelJob:
    id: str
    launch: object
    name: str
    listed_from: float
    starts: float
    presence: Presence = Presence.WAITING
    cause: Cause | None = None
    ended: float = 0
    to_do: list = field(default_factory=list)  # Each with its number and member.
    mine: dict = field(default_factory=dict)  # In a pool: all that it has claimed, by number.
    busy_until: float | None = None
    requeue: bool = False
    waiting_since: float = 0


@dataclass
class World(Clock):
    time: float = 1000.0
    jobs: list = field(default_factory=list)
    files: dict = field(default_factory=dict)  # (run, name) -> [(visible to the driver from, content)]
    # Faults and conditions.
    lag: float = 0
    listing_delay: float = 0
    queue_delay: float = 0
    forget_after: float = 300
    outage_until: float = 0
    limit: int = 99
    submit_faults: list = field(default_factory=list)
    job_faults: list = field(default_factory=list)
    claim_faults: list = field(default_factory=list)
    claims_hold: bool = True
    calls_to_crash: int = -1
    cancel: object = None  # Called once, at the first call or wait that is not before `cancel_at`.
    cancel_at: float = 0
    on_wait: object = None
    # What happened.
    successes: Counter = field(default_factory=Counter)
    running: dict = field(default_factory=dict)
    violations: list = field(default_factory=list)
    submitted: list = field(default_factory=list)
    shipped: list = field(default_factory=list)

    # The driver's clock.

    def now(self):
        self.time += 1e-4
        return self.time

    def wait(self, event, seconds):
        self._cancel_if_due()
        if self.on_wait:
            self.on_wait()
        if not event.is_set():
            self.advance(seconds)
        return event.is_set()

    def spawn(self, work):
        future = Future()
        fulfil(future, work)
        return future

    def advance(self, seconds):
        assert self.time < 200_000, "the run does not end"
        end = self.time + seconds
        while self.time < end:
            self.time = min(end, self.time + 1)
            for job in self.jobs:
                self._step(job)

    def point(self):
        """Once the driver has crashed, nothing more of it takes effect."""
        if self.calls_to_crash == 0:
            raise Crash
        self.calls_to_crash -= 1
        self._cancel_if_due()

    def _cancel_if_due(self):
        if self.cancel and self.time >= self.cancel_at:
            cancel, self.cancel = self.cancel, None
            cancel()

    def call(self, effect):
        self.point()
        if self.time < self.outage_until:
            raise TryLaterError("no route")
        result = effect()
        self.point()
        return result

    # The disk.

    def write(self, run, name, content, lag=0):
        self.files.setdefault((run, name), []).append((self.time + lag, content))

    def read(self, run, name, lagging=False):
        versions = [content for since, content in self.files.get((run, name), ()) if since <= self.time or not lagging]
        return versions[-1] if versions else None

    # The job script.

    def _event(self, job, text):
        run, name = job.launch.run.id, f"events/{job.name}"
        self.write(run, name, (self.read(run, name) or b"") + f"{self.time} {text}\n".encode(), self.lag)

    def _step(self, job):
        run, claim = job.launch.run.id, f"claims/{job.name}"
        if job.requeue and self.time >= job.starts - 3:
            job.presence, job.cause, job.requeue = Presence.WAITING, None, False
            job.waiting_since = self.time
        if job.presence is Presence.WAITING and self.time >= job.starts:
            if not self.read(run, MANIFEST) or self.read(run, claim) not in (None, job.id.encode()):
                return self.end(job, None)
            self.write(run, claim, job.id.encode())
            job.presence = Presence.RUNNING
            job.to_do = list(job.mine.items() if job.launch.seat else enumerate(job.launch.jobs[job.name]))
            self._event(job, f"begin {job.id} node")
        if job.presence is not Presence.RUNNING:
            return None
        if self.read(run, claim) == b"fenced\n":
            return self.kill(job, Cause.EXIT)
        if job.launch.seat and not job.to_do:
            self._claim_a_task(job, run)
        if job.to_do:
            return self._work(job, run, *job.to_do[0])
        if job.presence is Presence.RUNNING:
            self._event(job, "exit done 0")
            self.write(run, claim, b"closed")
            self.end(job, None)
        return None

    def _lists_for(self, job, run):
        """Its own, and then those that the driver has offered."""
        pool = job.launch.seat.pool
        seats = [self.read(run, f"pools/{pool}.{n}") for n in range(int(self.read(run, f"pools/{pool}") or 0))]
        lists = {name: members for launch in self.shipped for name, members in launch.jobs.items()}
        return [(name, lists[name]) for name in [job.name, *(seat.split()[0].decode() for seat in seats if seat)]]

    def _claim_a_task(self, job, run):
        for home, members in self._lists_for(job, run):
            for position, member in enumerate(members):
                claim = f"claims/{home}.{position}"
                if member in job.mine.values() or (self.claims_hold and self.read(run, claim) is not None):
                    continue
                fault = self.claim_faults.pop(0) if self.claim_faults else None
                if fault == "out of time" and job.mine:
                    return None
                self.write(run, claim, b"" if fault == "dies before its name" else f"{job.name}\n".encode())
                if fault in ("dies before its name", "dies before its event"):
                    return self.kill(job, Cause.NODE_FAILURE, quietly=True)
                number = position if home == job.name else 1000 + len(job.mine)
                if home != job.name:
                    self._event(job, f"take {number} {home} {position}")
                job.mine[number] = member
                return job.to_do.append((number, member))
        return None

    def _work(self, job, run, number, member):
        folder, revoked = member.spec.folder, member.tag.encode() in (self.read(run, "revoked") or b"").split()
        if job.busy_until is None:
            if self.read(run, f"tags/{member.tag}") is not None:
                self._event(job, f"kept {number}")
                job.to_do.pop(0)
                return
            if job.launch.seat and f" end {number} 1 0 exit".encode() in self.read(run, f"events/{job.name}"):
                job.to_do.pop(0)  # It failed before a requeue, and is the driver's to retry.
                return
            self._event(job, f"start {number}")
            job.busy_until = self.time + 3
            if not revoked and self.running.setdefault(folder, job) is not job:
                self.violations.append(f"{folder} runs beside itself")
        if revoked:
            self._end_task(job, "revoked")
        elif self.time >= job.busy_until and self.job_faults:
            self._suffer(job, self.job_faults.pop(0))
        elif self.time >= job.busy_until:
            content = self.read(run, f"{job.launch.tree}/{folder}/in")
            self.successes[content] += 1
            self.write(run, f"{job.launch.tree}/{folder}/out", content, self.lag)
            self.write(run, f"tags/{member.tag}", b"", self.lag)
            self._end_task(job, "ok")

    def _suffer(self, job, fault):
        if fault == "exit":
            self._end_task(job, "exit")
        elif fault == "requeue":
            self.kill(job, Cause.PREEMPTED)
            job.requeue, job.starts = True, self.time + 6
        elif fault == "requeue and hold":
            self.kill(job, None)
            job.presence, job.waiting_since, job.starts = Presence.WAITING, self.time, self.time + LONG_HOLD
        else:
            self.kill(job, fault, quietly=fault is Cause.NODE_FAILURE)

    def _end_task(self, job, result):
        self._event(job, f"end {job.to_do.pop(0)[0]} {int(result != 'ok')} 0 {result}")
        self.running = {folder: each for folder, each in self.running.items() if each is not job}
        job.busy_until = None

    def kill(self, job, cause, quietly=False):
        if job.presence is Presence.RUNNING and not quietly:
            if job.busy_until is not None:
                self._end_task(job, "stopped")
            self._event(job, "exit term 143")
        self.end(job, cause)

    def end(self, job, cause):
        self.running = {folder: each for folder, each in self.running.items() if each is not job}
        job.presence, job.cause, job.ended, job.busy_until, job.requeue = Presence.ENDED, cause, self.time, None, False

    def alive(self):
        return [job for job in self.jobs if job.presence is not Presence.ENDED or job.requeue]


class ModelDisk(Context):
    leftovers = mock.create_autospec(Leftovers, instance=True, **{"survey.return_value": [], "lots.return_value": []})
    needs_remote_root = False
    has_task_claims = True
    world: World

    def prepare(self, run, manifest):
        self.write(run, {MANIFEST: manifest})

    def ship(self, launch, outbox, notes):
        self.world.shipped.append(launch)
        super().ship(launch, outbox, notes)

    def siblings(self, run):
        return self.world.call(lambda: sorted({each for each, _ in self.world.files if each.startswith(run.id)}))

    def put(self, run, parcels, outbox):
        inputs = [(parcel, file) for parcel in parcels for file in parcel.inputs]
        self.write(
            run, {f"{p.tree}/{p.folder}/{file.path}": b"".join(outbox.blocks(p.folder, file)) for p, file in inputs}
        )

    def get(self, run, wants, inbox):
        def take(want, name):
            content = self.world.read(run.id, f"{want.tree}/{want.folder}/{name}", lagging=True)
            if content is not None:
                self.world.call(lambda: inbox.write(f"{want.folder}/{name}", io.BytesIO(content), None))
            return content is not None

        return [[name for name in want.patterns if take(want, name)] for want in wants]

    def write(self, run, files):
        self.world.call(lambda: [self.world.write(run.id, name, content) for name, content in files.items()])

    def read(self, run, offsets):
        found = self.world.call(lambda: {name: self.world.read(run.id, name, lagging=True) for name in offsets})
        return {name: content[offsets[name] :] for name, content in found.items() if content is not None}

    def names(self, run, folder):
        names = self.world.call(lambda: [name for each, name in self.world.files if each == run.id])
        return [name.partition("/")[2] for name in names if name.startswith(folder + "/")]

    def create(self, run, names, content):
        self.write(run, {name: content for name in names if self.world.read(run.id, name) is None})
        return {name: self.world.read(run.id, name) for name in names}

    def remove(self, run):
        self.world.call(lambda: [self.world.files.pop(key) for key in list(self.world.files) if key[0] == run.id])

    def job_folders(self, run, tree):
        return "run", "tree"

    def bootstrap(self, launch):
        return ""


class ModelScheduler(Machine):
    @property
    def world(self):
        return self.context.world

    def array_limit(self, resources):
        return 3

    def job_variables(self, launch):
        return JobVariables("id")

    def list_jobs(self, scope=""):
        return []

    def submit(self, launch):
        return self.world.call(lambda: self._submit(launch))

    def _submit(self, launch):
        world = self.world
        world.advance(SUBMIT_TAKES)
        fault = world.submit_faults.pop(0) if world.submit_faults else None
        if len(world.alive()) + launch.size > world.limit:
            raise QueueFullError("full")
        if fault != "lost request":
            for _ in range(2 if fault == "sent twice" else 1):
                times = (world.time + world.listing_delay, world.time + world.queue_delay)
                jobs = [
                    ModelJob(str(len(world.jobs) + i), launch, name, *times, waiting_since=world.time)
                    for i, name in enumerate(launch.jobs)
                ]
                world.jobs += jobs
            world.submitted.append(launch)
        if fault in ("lost request", "lost reply"):
            raise UnknownOutcomeError("timed out")
        return [job.id for job in jobs]

    def query(self, jobs):
        world = self.world
        listed = world.call(
            lambda: [
                job
                for job in world.jobs
                if job.listed_from <= world.time
                and (job in world.alive() or world.time < job.ended + world.forget_after)
            ]
        )
        return {
            ref.name: Observation(job.id, job.presence, "", job.cause, may_return=job.cause is Cause.PREEMPTED)
            for ref in jobs
            for job in listed
            if (job.id == ref.id if ref.id else job.name == ref.name)
        }

    def cancel(self, jobs):
        ids = {ref.id for ref in jobs}
        self.world.call(lambda: [self.world.kill(job, Cause.CANCELLED) for job in self.world.alive() if job.id in ids])


def machine_in(world, root, retry_count=50):
    config = dict.fromkeys(("remote_root", "clean_asynchronously", "create_remote_root"))
    disk = ModelDisk({**config, "local_root": str(root), "remote_profile": {}})
    disk.world = world
    return ModelScheduler(context=disk, retry_count=retry_count, filesystem_grace=GRACE)


def write_inputs(root, contents):
    for name, content in contents.items():
        (root / name).mkdir(exist_ok=True)
        (root / name / "in").write_text(content)


@contextlib.contextmanager
def inside(world):
    """Whatever the engine does meanwhile has the world's clock, and may crash at each write to the record."""
    append = Journal.append

    def crashing_append(journal, entries, durable):
        world.point()
        append(journal, entries, durable=False)
        world.point()

    with (
        mock.patch.object(Journal, "append", crashing_append),
        mock.patch("dispatcher.engine.session.Clock", lambda: world),
        log.muted(),
    ):
        yield


def drive(world, root, names, resources=None, retry_count=50, **options):
    tasks = [Task("cat in >out", name, ["in"], ["out"]) for name in names]
    submission = Submission(root, machine_in(world, root, retry_count), Resources(**resources or {}), task_list=tasks)
    with inside(world):
        submission.run_submission(check_interval=5, **options)


def state_in(root):
    (record,) = records_in(root)
    return record.state


def send_cancel(root):
    """The first half of `dispatcher cancel`. Returns a function that says whether the driver has yet to hear it."""
    (record,) = records_in(root)
    record.driver.send(Message.CANCEL)
    return lambda: record.driver.has(Message.CANCEL)


def cancel_without_driver(world, root):
    with inside(world):
        JobRecord.find(root, machine_in(world, root))[0].cancel()
