"""A driver that kills itself just before or after one of its durable writes or outside calls."""

import contextlib
import functools
import json
import logging
import multiprocessing.connection
import os
import re
import signal
import threading
from collections import Counter
from pathlib import Path

from dispatcher import Submission
from dispatcher.contexts.disk_leftovers import DiskLeftovers
from dispatcher.contexts.store import StoreContext
from dispatcher.contexts.store_leftovers import StoreLeftovers
from dispatcher.contexts.transfer import Inbox
from dispatcher.engine.loop.observer import Observer
from dispatcher.record.journal import Journal
from tests.support import no_task_claims

CALLS = {
    "machine": ("submit", "query", "cancel"),
    "context": ("prepare", "siblings", "put", "get", "ship", "write", "read", "names", "create", "remove"),
}
SDKS = ("boto3", "oss2", "google.cloud.batch_v1", "google.cloud.storage")
SDKS += ("kubernetes.client.api.batch_v1_api", "kubernetes.client.api.core_v1_api")

_children = multiprocessing.get_context("forkserver")
_children.set_forkserver_preload([__name__, "requests", "pytest", *SDKS])
# Starting a child polls all the others, and a status that two threads read at once comes out as 255.
_reaping = threading.Lock()


def drive(file, check_interval, point=None, guards=True):
    """Run a submission file in a child. Returns its exit status, and the points that it passed."""
    trace = Path(file).with_name("trace")
    trace.write_text("")
    umask = int(re.search(r"Umask:\s*(\d+)", Path("/proc/self/status").read_text())[1], 8)
    arguments = str(file), check_interval, point, guards, dict(os.environ), umask
    child = _children.Process(target=_child, args=arguments)
    with _reaping:
        child.start()
    ended = multiprocessing.connection.wait([child.sentinel], 200)
    with _reaping:
        if not ended:
            child.kill()
        child.join()
    return child.exitcode, [tuple(json.loads(line)) for line in trace.read_text().splitlines()]


def _child(file, check_interval, point, guards, environment, umask):
    os.umask(umask)
    os.environ.clear()
    os.environ.update(environment)
    logging.basicConfig(filename=Path(file).with_name("driver.log"), level=logging.WARNING)
    submission = Submission.submission_from_json(file)
    machine, seen, lock = submission.machine, Counter(), threading.Lock()

    def passing(when, label):
        with lock, Path(file).with_name("trace").open("a") as trace:
            seen[when, label] += 1
            print(json.dumps([when, label, seen[when, label]]), file=trace, flush=True)
            if (when, label, seen[when, label]) == point:
                os.kill(os.getpid(), signal.SIGKILL)

    def watch(owner, name, label=None):
        call = getattr(owner, name)

        @functools.wraps(call)
        def watched(*arguments, **keywords):
            text = label(*arguments) if label else name
            passing("before", text)
            result = call(*arguments, **keywords)
            passing("after", text)
            return result

        setattr(owner, name, watched)

    if not guards and submission.resources.pool:
        no_task_claims.switch_off()
    elif not guards:
        _switch_off_look_up_and_claim(machine)
    for each in [entry.machine for entry in submission.machines] or [machine]:
        for name in CALLS["machine"]:
            watch(each, name)
        for name in CALLS["context"]:
            watch(each.context, name)
    for kind in (DiskLeftovers, StoreLeftovers):
        for name in ("survey", "keep", "lots"):
            watch(kind, name)
    if isinstance(machine.context, StoreContext):
        watch(machine.context, "copy_object")
    watch(Journal, "append", lambda _, entries, durable: f"record {entries[0]['type']}")
    watch(Inbox, "write", lambda *_: "result")
    with contextlib.closing(machine):
        submission.run_submission(check_interval=check_interval)


def _switch_off_look_up_and_claim(machine):
    query, read_events = machine.query, Observer.read_events
    machine.query = lambda jobs: query([job for job in jobs if job.id])
    machine.context.create = lambda run, names, content: dict.fromkeys(names, content)
    # A job's first event repeats its claim.
    Observer.read_events = lambda self, jobs: read_events(self, [job for job in jobs if job.id])
