"""Every name in a run's folder, and every word that a job writes there. docs/formats.md describes them."""

from __future__ import annotations

from enum import Enum

MANIFEST = "manifest.json"
REVOKED = "revoked"
PEEKS = "peeks"
FOLDERS = ("jobs", "intents", "claims", "events", "logs", "tags", "marks")
JOBS, INTENTS, CLAIMS, EVENTS, LOGS, TAGS, MARKS = FOLDERS
POOLS = "pools"
WAITING = "waiting"
IMAGES = "images"
BLOBS = "blobs"

# What a claim holds when it does not hold a job's id.
FENCED = b"fenced\n"
CLOSED = b"closed\n"

NAME_SEPARATOR = "\x1f"  # Between the paths of an event.
MOST_CHANGED = 20  # A task that has changed its inputs names no more of them.

_MARK = ".ok."


class TaskEnd(str, Enum):
    """How an attempt ended."""

    OK = "ok"
    KEPT = "kept"  # It had its tag already, and did not run.
    EXIT = "exit"
    MISSING_OUTPUT = "missing"
    TIMEOUT = "timeout"
    BACKGROUND = "background"  # It left a process that was still writing an output.
    LOST_INPUT = "lost-input"
    LOST_COMMON_INPUT = "lost-common"  # Before anything had run in its tree.
    GONE_COMMON_INPUT = "gone-common"  # Later, so a task may have used it up.
    CHANGED_INPUT = "changed"  # A file that it may only read is no longer what it was.
    LOST_FOLDER = "lost-folder"
    LOST_NODE = "lost-node"  # Another one than the job's first, which goes on.
    SPOILT = "spoilt"  # It did not run, as an earlier attempt has changed what it needs in order to start afresh.
    STOPPED = "stopped"  # Along with its job.
    REVOKED = "revoked"


class ScriptEnd(str, Enum):
    """How a job's script ended."""

    DONE = "done"
    SETUP_FAILED = "setup"
    WALLTIME = "walltime"
    TERMINATED = "term"
    KILLED = "killed"
    WARNED = "warned"  # By a signal that comes ahead of a job's end.
    PREEMPTED = "preempted"

    @property
    def is_final(self) -> bool:
        """Whether the script ended by itself. One that got a signal may be on its way back into the queue."""
        return self in (ScriptEnd.DONE, ScriptEnd.SETUP_FAILED, ScriptEnd.WALLTIME)


def placeholders() -> dict[str, bytes]:
    """Files that keep a purge from taking the folders that a queued job needs, which are empty until it starts."""
    return {f"{folder}/.keep": b"\n" for folder in (CLAIMS, EVENTS, LOGS, TAGS, MARKS)}


def tree(tree_id: str) -> str:
    return f"work.{tree_id}"


def is_tree(name: str) -> bool:
    return name.startswith(tree(""))


def intent(launch: str) -> str:
    return f"{INTENTS}/{launch}"


def task_list(job: str) -> str:
    return f"{JOBS}/{job}.tasks"


def input_list(job: str) -> str:
    return f"{JOBS}/{job}.inputs"


def common_list(launch_or_tree: str) -> str:
    return f"{JOBS}/{launch_or_tree}.common"


def tree_note(tree: str) -> str:
    return f"{JOBS}/{tree}.tree"


def claim(job: str) -> str:
    return f"{CLAIMS}/{job}"


def task_claim(home: str, position: int) -> str:
    return f"{CLAIMS}/{home}.{position}"


def void(task_claim: str) -> str:
    """The file that says that a claim which was found empty counts for nothing."""
    return f"{task_claim}.void"


def pool(pool_id: str) -> str:
    """The file that holds the number of the pool's lists."""
    return f"{POOLS}/{pool_id}"


def seat(pool_id: str, number: int) -> str:
    """The file that names a list's job, and how far the list is known to be claimed."""
    return f"{POOLS}/{pool_id}.{number}"


def waiting(home: str, position: int) -> str:
    """A task of a pool whose producers had not all finished: its entry, and their tags."""
    return f"{WAITING}/{home}.{position}"


def consumers(pool_id: str, tag_or_job: str) -> str:
    """The waiting tasks that may be ready once this task has finished, or this job's list has been offered."""
    return f"{WAITING}/{pool_id}.{tag_or_job}"


def fed(pool_id: str, number: int) -> str:
    """The file that names a task which came after its job was submitted. They are numbered without a gap."""
    return f"{WAITING}/{pool_id}.fed.{number}"


def release(job: str) -> str:
    """The file that tells a job not to wait for more tasks."""
    return f"{POOLS}/{job}.go"


def image(digest: str) -> str:
    """A container's image, pulled from the URI that has this digest."""
    return f"{IMAGES}/{digest}.sif"


def recall(job: str, number: int) -> str:
    """A line of `revoked`: this job is not to run the task that has this number there."""
    return f"{job}:{number}"


def drain(job: str) -> str:
    """A line of `revoked`: this job is to start no more tasks."""
    return f"{job}:rest"


def result(tag: str) -> str:
    return f"results/{tag}.tar"


def events(job: str) -> str:
    return f"{EVENTS}/{job}"


def tag(name: str) -> str:
    return f"{TAGS}/{name}"


def mark(uid: str, moment: str) -> str:
    """What a task's folder held at a moment: see script/attempts.sh."""
    return f"{MARKS}/{uid}.{moment}"


def heartbeat(job: str) -> str:
    return f"{LOGS}/{job}.beat"


def job_log(launch: str, element: int | str) -> str:
    return f"{LOGS}/{launch}.{element}"


def scheduler_report(launch: str) -> str:
    return f"{LOGS}/{launch}.report"


def replica_report(job: str) -> str:
    return f"{LOGS}/{job}.replicas"


def is_job_output(name: str) -> bool:
    """Whether a file in the run's folder has what a job or its scheduler printed."""
    return name.startswith(f"{LOGS}/d") and not name.endswith((".beat", ".prolog")) and _MARK not in name


def job_of_mark(log_name: str) -> str | None:
    """The job whose replica wrote this file in `logs/`, if it is a mark."""
    job, found, _ = log_name.partition(_MARK)
    return job if found else None
