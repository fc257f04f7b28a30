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
    "_dp_fetch_file": 2,  # It is then opened.
    "_dp_has_tag": 1,
}


class Cost(NamedTuple):
    operations: float  # For each task, as are the others.
    entries_read: float
    taken: float  # From another job's list.


def _script(folder, is_pipeline):
    counting = {hook: f"operations=$((operations + {count}))" for hook, count in OPERATIONS.items()}
    counting["_dp_next_list"] = "entries=$((entries + _dp_count)) _dp_count=0"
    text = "\n".join(
        [
            "_dp_fetch_list() { :; }",
            library.load("shared_disk.sh"),
            library.load("dealer.sh"),
            library.load("pool.sh"),
            library.load("waiting.sh"),
            "_dp_event() { taken=$((taken + 1)); }",
            "_dp_note() { :; }",
            # Time passes only while it lingers, and at once.
            "_dp_read_clock() { _dp_ms=$clock; }",
            "_dp_ring_after() { :; }",
            "read() { [[ $3 == 196 ]] && ((!_dp_busy)) && how=look number= clock=$((clock + 10 * _dp_pause)) "
            '|| builtin read "$@"; }',
        ]
    )
    for hook, line in counting.items():
        text = text.replace(f"{hook}() {{", f"{hook}() {{ {line};")
    lines = [
        f"_dp_run={folder} _dp_tmp={folder} _dp_pool=p _dp_seat=$1 _dp_name=d$1 _dp_slots=1 _dp_nodes=1",
        f"_dp_is_pipeline={int(is_pipeline)} _dp_linger=${{2:-0}} _dp_first_waiting=0 _dp_last_waiting=0 clock=0",
        "_dp_is_open=0 _dp_patience=5 _dp_deadline=0 _dp_node_cpus=0 taken=0",
        "RANDOM=$1",
        "_dp_deal 196<&0",
        'echo "$operations $entries $taken" >&198',
    ]
    return "\n".join([text, *lines])


def _entry(task):
    return f": 0 0 0 ; {task} _dp_tag=t{task} \0"


def _write_pool(folder, jobs, tasks, chains=0):
    """With `chains`, each later task waits for the one that is so many before it, and the last for all their ends."""
    files = {layout.pool("p"): f"{jobs}\n", layout.claim(".keep"): "", layout.tag(".keep"): ""}
    files["dealer.sh"] = _script(folder, chains > 0)
    for job in range(jobs):
        files[layout.seat("p", job)] = f"d{job} 0\n"
        files[layout.task_list(f"d{job}")] = "".join(map(_entry, range(job, chains or tasks, jobs)))
    for task in range(chains, tasks) if chains else ():
        position, job = divmod(task, jobs)
        producers = range(task - chains, task) if task == tasks - 1 else [task - chains]
        files[layout.waiting(f"d{job}", position)] = _entry(task)
        files.update(
            (layout.consumers("p", f"t{each}"), f"d{job}.{position}{' +' * (len(producers) > 1)}\n")
            for each in producers
        )
        if len(producers) > 1:
            shuffled = random.Random(0).sample(producers, len(producers))
            files[f"{layout.waiting(f'd{job}', position)}.after"] = "".join(f"t{each}\n" for each in shuffled)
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


def simulate(jobs, tasks, chains=0):
    """Half of the jobs start at once. The others start at random, and many of them too late."""
    chance, ran, totals, dealers, running = random.Random(0), Counter(), Counter(), {}, {}
    starts = [0 if job % 2 else chance.uniform(0, 4 * tasks / jobs) for job in range(jobs)]
    due = sorted((start, job, None) for job, start in enumerate(starts))
    with tempfile.TemporaryDirectory(prefix="dispatcher-bench-") as folder:
        _write_pool(Path(folder), jobs, tasks, chains)
        while due:
            now, job, number = heapq.heappop(due)
            if number is None:
                command = ["bash", f"{folder}/dealer.sh", str(job)]
                dealers[job] = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
            else:
                (Path(folder) / layout.tag(f"t{running[job]}")).touch()
                dealers[job].stdin.write(b"ok %b\n" % number)
            is_task, words = _next_words(dealers[job])
            if is_task:
                running[job] = int(words[0])
                ran[running[job]] += 1
                heapq.heappush(due, (now + chance.lognormvariate(-0.5, 1), job, words[-1].partition(b"=")[2]))
            else:
                totals.update(dict(zip(Cost._fields, map(int, words), strict=True)))
                dealers.pop(job).communicate()
    assert ran == Counter(range(tasks))
    return Cost(*(totals[field] / tasks for field in Cost._fields))


def linger(seconds):
    """The operations of a job whose only task does not become ready."""
    with tempfile.TemporaryDirectory(prefix="dispatcher-bench-") as folder:
        _write_pool(Path(folder), 1, 0, chains=1)
        (Path(folder) / layout.task_list("d0")).write_text("")
        return int(subprocess.check_output(["bash", f"{folder}/dealer.sh", "0", str(seconds)], input=b"").split()[0])
