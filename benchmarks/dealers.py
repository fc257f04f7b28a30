"""Real dealers on a real pool's files, with simulated slots and time, to count what they ask of the disk."""

import heapq
import random
import subprocess
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from dispatcher.script import layout, library

# Each hook, with the calls to the shared disk that it makes.
OPERATIONS = {
    "_dp_get": 1,
    "_dp_put": 1,
    "_dp_open_list": 1,
    "_dp_take_claim": 3,  # With the looks for a void and for the list.
    "_dp_event": 1,
}


class Cost(NamedTuple):
    operations: float  # For each task, as are the others.
    entries_read: float
    taken: float  # From another job's list.


def _script(folder):
    counting = {hook: f"operations=$((operations + {count}))" for hook, count in OPERATIONS.items()}
    counting["_dp_next_list"] = "entries=$((entries + _dp_count)) _dp_count=0"
    text = "\n".join(
        [
            "_dp_fetch_list() { :; }",
            library.load("shared_disk.sh"),
            library.load("dealer.sh"),
            library.load("pool.sh"),
            "_dp_event() { taken=$((taken + 1)); }",
        ]
    )
    for hook, line in counting.items():
        text = text.replace(f"{hook}() {{", f"{hook}() {{ {line};")
    lines = [
        f"_dp_run={folder} _dp_tmp={folder} _dp_pool=p _dp_seat=$1 _dp_name=d$1 _dp_slots=1 _dp_nodes=1",
        "_dp_patience=5 _dp_deadline=0 _dp_node_cpus=0 taken=0",
        "RANDOM=$1",
        "_dp_deal 196<&0",
        'echo "$operations $entries $taken" >&198',
    ]
    return "\n".join([text, *lines])


def _write_pool(folder, jobs, tasks):
    files = {layout.pool("p"): f"{jobs}\n", layout.claim(".keep"): "", "dealer.sh": _script(folder)}
    for job in range(jobs):
        files[layout.seat("p", job)] = f"d{job} 0\n"
        files[layout.task_list(f"d{job}")] = "".join(f": 0 0 0 ; {task}\0" for task in range(job, tasks, jobs))
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


def _next_words(dealer):
    """A task, or the counts if the dealer has left."""
    data = b""
    while not data.endswith((b"\0", b"\n")):
        more = dealer.stdout.read(4096)
        assert more, "a dealer died"
        data += more
    return data.endswith(b"\0"), data.rstrip(b"\0\n").split()


def simulate(jobs, tasks):
    """Half of the jobs start at once. The others start at random, and many of them too late."""
    chance, ran, totals, dealers = random.Random(0), Counter(), Counter(), {}
    starts = [0 if job % 2 else chance.uniform(0, 4 * tasks / jobs) for job in range(jobs)]
    due = sorted((start, job, None) for job, start in enumerate(starts))
    with tempfile.TemporaryDirectory(prefix="dispatcher-bench-") as folder:
        _write_pool(Path(folder), jobs, tasks)
        while due:
            now, job, number = heapq.heappop(due)
            if number is None:
                command = ["bash", f"{folder}/dealer.sh", str(job)]
                dealers[job] = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
            else:
                dealers[job].stdin.write(b"ok %b\n" % number)
            is_task, words = _next_words(dealers[job])
            if is_task:
                ran[int(words[0])] += 1
                heapq.heappush(due, (now + chance.lognormvariate(-0.5, 1), job, words[1].partition(b"=")[2]))
            else:
                totals.update(dict(zip(Cost._fields, map(int, words), strict=True)))
                dealers.pop(job).communicate()
    assert ran == Counter(range(tasks))
    return Cost(*(totals[field] / tasks for field in Cost._fields))
