"""Save what the installed release leaves behind, as `make.py FOLDER`: a finished run and a live one, on two contexts.

Run it with that release's Python, under `unshare --uts`, after `hostname sample`.
"""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from dispatcher import JobRecord, Machine, Resources, Submission, Task

ROOT = Path("/tmp/dispatcher-sample")
CONTEXTS = {"in-place": "LazyLocal", "remote": "Local"}


def gate(name):
    return f'until [ -e "$SHARED/{name}" ] || [ ! -e "$SHARED/ledger" ]; do sleep 0.1; done'


FLAKY = '[ "$DISPATCHER_ATTEMPT" -gt 1 ] || exit 7'
# What each task does first. Tasks are dealt like cards, so in the live run the jobs are
# home + running, flaky + away, waits + later, and unsent + unsent2, which `max_jobs` holds back.
TASKS = {
    "finished": {"home": ":", "flaky": FLAKY},
    "live": {
        "home": ":",
        "flaky": FLAKY,
        "waits": gate("go"),
        "unsent": ":",
        "running": gate("go"),
        "away": gate("first"),
        "later": ":",
        "unsent2": ":",
    },
}


def submission(root, kind, context):
    tasks = [
        Task(f'echo {name} >>"$SHARED/ledger"; {first}; cat in ../params >out', name, ["in"], ["out"])
        for name, first in TASKS[kind].items()
    ]
    machine = Machine("Shell", context, root, root / "remote")
    return Submission("work", machine, Resources(group_size=2, max_jobs=3), ["params"], task_list=tasks)


def wait_for(*names):
    while not set(names) <= set((ROOT / "shared/ledger").read_text().split()):
        time.sleep(0.1)
    time.sleep(1)


def pack(archive):
    options = ["--format=posix", "--owner=0", "--group=0", "--numeric-owner", "--sort=name"]
    subprocess.run(["tar", *options, "-C", ROOT, "-czf", archive, "work", "remote"], check=True)


def make(kind, context, archive):
    shutil.rmtree(ROOT, ignore_errors=True)
    for name, content in {"shared/ledger": "", "work/params": "p", **{f"work/{n}/in": n for n in TASKS[kind]}}.items():
        (ROOT / name).parent.mkdir(parents=True, exist_ok=True)
        (ROOT / name).write_text(content)
    (ROOT / "remote").mkdir()
    os.environ["SHARED"] = str(ROOT / "shared")
    if kind == "finished":
        submission(ROOT, kind, context).run_submission(clean=False)
    else:
        submission(ROOT, kind, context).run_submission(exit_on_submit=True)
        wait_for("running", "away", "waits")
        JobRecord.find(ROOT / "work")[0].fetch()
        (ROOT / "shared/first").touch()
        time.sleep(2)
    pack(archive)
    for task in JobRecord.find(ROOT / "work")[0].tasks():
        if task.name in ("running", "waits"):
            os.kill(int(task.job_id.partition("@")[0]), signal.SIGTERM)
    time.sleep(2)
    shutil.rmtree(ROOT)


if __name__ == "__main__":
    for kind in TASKS:
        for place, context in CONTEXTS.items():
            make(kind, context, Path(sys.argv[1], f"{kind}-{place}.tar.gz").resolve())
