"""As make.py, for what came after format 1: a run that failed, and a pool in flight.

Each archive has `seen.json`, which is what the release itself showed of the run.
"""

import contextlib
import json
import os
import shutil
import signal
import sys
import time
from pathlib import Path

from dispatcher import JobRecord, Machine, Resources, Submission, Task, TasksFailedError
from dispatcher.record import snapshot
from tests.record.samples.make import CONTEXTS, ROOT, gate, pack, wait_for

UNLESS_MENDED = '[ -e "$SHARED/mended" ] || { echo diverged >&2; exit 3; }'
POOL = {
    "running": gate("go"),
    "quick": ":",
    "taken": ":",
    "quick2": ":",
    "waits": gate("go"),
    "quick3": ":",
    "open": ":",
}


def task(name, command, **more):
    return Task(f'echo {name} >>"$SHARED/ledger"; {command}; cat in >out', name, ["in"], ["out"], **more)


def failed(root, context):
    """`edited` has had two versions. It and `part` each have a part of the common outputs."""
    tasks = [
        task("part", "mkdir -p ../all; echo part >../all/part"),
        task("edited", "mkdir -p ../all; cat in >../all/edited"),
        task("bad", UNLESS_MENDED),
        task("saving", f"echo x >>state; {UNLESS_MENDED}", checkpoint_files=["state"], optional_files=["state"]),
    ]
    machine = Machine("Shell", context, root, root / "remote", retry_count=1)
    return Submission("work", machine, Resources(group_size=0), [], ["all"], task_list=tasks)


def pool(root, context):
    """The second job gets through its own list, and takes `taken` and `waits` from the first's."""
    machine = Machine("Shell", context, root, root / "remote")
    tasks = [task(name, command) for name, command in POOL.items()]
    return Submission("work", machine, Resources(group_size=4, max_jobs=2, pool=True), task_list=tasks)


def seen(record):
    """Without the times of jobs that are still running."""
    status = record.status(details=True)
    return json.loads(json.dumps({key: status[key] for key in ("state", "counts", "failures", "jobs", "tasks")}))


def make(kind, context, archive):
    shutil.rmtree(ROOT, ignore_errors=True)
    submission = kind(ROOT, context)
    for name in ["shared/ledger", *(f"work/{each.task_work_path}/in" for each in submission.belonging_tasks)]:
        (ROOT / name).parent.mkdir(parents=True, exist_ok=True)
        (ROOT / name).write_text(Path(name).parent.name if name.endswith("in") else "")
    (ROOT / "remote").mkdir()
    if kind is failed:
        for content in ("first", "second"):
            (ROOT / "work/edited/in").write_text(content)
            with contextlib.suppress(TasksFailedError):
                submission.run_submission(check_interval=0.5)
    else:
        submission.run_submission(exit_on_submit=True)
        wait_for("running", "waits")
        JobRecord.find(ROOT / "work")[0].fetch()
    (record,) = JobRecord.find(ROOT / "work")
    (ROOT / "work/seen.json").write_text(json.dumps(seen(record)))
    pack(archive)
    for each in record.tasks():
        if each.state == "running":
            os.kill(int(each.job_id.partition("@")[0]), signal.SIGTERM)
    time.sleep(2)
    shutil.rmtree(ROOT)


if __name__ == "__main__":
    os.environ["SHARED"], snapshot.SHORTEST_GAIN = str(ROOT / "shared"), 0
    for each in (failed, pool):
        for place, context in CONTEXTS.items():
            make(each, context, Path(sys.argv[1], f"{each.__name__}-{place}.tar.gz").resolve())
