"""Scenes for test_nfs.py. This runs on the client `login`: python on_nfs.py SCENE MOUNT.

The test's own looks go through the server, which caches nothing, and so leave the clients' caches alone.
"""

import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from dispatcher import DispatcherError, Machine, Resources, Submission, Task

SCENES = {}
SERVER = 1  # The process whose namespaces are the server's.


def scene(*mounts):
    def add(function):
        SCENES[function.__name__] = mounts
        return function

    return add


def command_on(host, *words):
    pid = SERVER if host == "server" else Path(f"/run/{host}.pid").read_text().strip()
    return ["nsenter", "-t", str(pid), "-n", "-u", "-m", *map(str, words)]


def until(condition, seconds=240):
    deadline = time.time() + seconds
    while not condition():
        assert time.time() < deadline, "it did not happen"
        time.sleep(0.3)


class Stage:
    def __init__(self, mount):
        self.root = Path(tempfile.mkdtemp(dir=f"/mnt/{mount}"))
        self.work, self.outside = self.root / "work", Path(tempfile.mkdtemp())  # The second is on no NFS.
        self.work.mkdir()
        self.ledger = self.outside / "ledger"
        self.ledger.touch()

    def on(self, host, text):
        return subprocess.run(command_on(host, "bash", "-c", text), check=True, capture_output=True, text=True).stdout

    def path_on(self, host, name=""):
        return Path("/mnt/export", self.root.name, name) if host == "server" else self.root / name

    def read(self, name):
        return self.on("server", f"cat {self.path_on('server', 'work')}/{name}")

    def write(self, name, text):
        (self.work / name).parent.mkdir(parents=True, exist_ok=True)
        (self.work / name).write_text(text)

    def note(self, word):
        return f"echo {word} >>{self.ledger}"

    def gate(self, name="go"):
        return f"until [ -e {self.outside}/{name} ]; do sleep 1; done"

    def open(self, name="go"):
        (self.outside / name).touch()

    def ran(self):
        return Counter(self.ledger.read_text().split())

    def has_a_job_ended(self):
        """From the stand-in scheduler's own files, which are on no NFS."""
        return any(each.read_text().startswith(f"COMPLETED {self.root}/") for each in Path("/run/slurm").glob("job.*"))

    def machine(self, in_place):
        place = {"context_type": "LazyLocal"} if in_place else {"remote_root": str(self.root / "remote")}
        return {"batch_type": "Slurm", "context_type": "Local", "retry_count": 0, **place}

    def run(self, tasks, in_place=False, resources=None, common=(), machine=None, **options):
        machine = Machine.load_from_dict({**self.machine(in_place), **(machine or {})})
        submission = Submission(
            self.work, machine, Resources(**resources or {}), backward_common_files=list(common), task_list=tasks
        )
        return submission.run_submission(**{"check_interval": 2, **options})

    def start_driver(self, host, tasks, in_place=False, resources=None):
        file = self.outside / f"{host}.json"
        data = {"work_base": str(self.path_on(host, "work")), "machine": self.machine(in_place)}
        file.write_text(json.dumps({**data, "resources": resources or {}, "task_list": [t.serialize() for t in tasks]}))
        command = command_on(host, sys.executable, "-m", "dispatcher", "run", file, "--check-interval", 2)
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    def age(self, *names):
        """A client trusts what it knows for longer each time that it has found it unchanged."""
        for pause in (0, 3.5, 6.5, 12.5):
            time.sleep(pause)
            for name in names:
                os.stat(self.root / name)


@scene("v3", "v4")
def an_edit_in_place_waits_for_a_job_that_has_begun_unseen(s):
    s.write("t/in", "old")
    wait = f"if [ $x = old ]; then trap '{s.note('stopped')}; exit' TERM; {s.gate()}; fi"
    tasks = [Task(f"x=$(cat in); {s.note('$x')}; {wait}; echo $x >out", "t", ["in"], ["out"])]
    tasks.append(Task("true", "other"))  # For its sake the job is not cancelled.
    run = functools.partial(s.run, tasks, True, {"group_size": 2}, machine={"filesystem_grace": 2})
    os.environ["QUEUE_WAIT"] = "8"
    run(exit_on_submit=True)
    run(exit_on_submit=True)  # This one looks for the job's events, and finds none.
    until(lambda: s.ran()["old"])
    s.write("t/in", "new")
    os.environ["QUEUE_WAIT"] = "0"
    run(on_change="rerun")
    s.open()
    time.sleep(3)
    assert (s.ledger.read_text().split(), s.read("t/out")) == (["old", "stopped", "new"], "new\n"), s.ran()


@scene("v3", "v4")
def the_first_look_after_a_jobs_end_sees_it(s):
    """By then the client has long known that there are no events. It counts looks, as the guest's speed varies."""
    from dispatcher.engine.loop.observer import Observer

    def look(observer, jobs):
        had_ended = s.has_a_job_ended()
        read_events(observer, jobs)
        if had_ended:
            missed.extend(job.name for job in jobs if not job.script_is_through)

    os.environ["QUEUE_WAIT"] = "35"  # After 30 s the client finds the folder unchanged, and trusts that for 60 s more.
    missed, read_events, Observer.read_events = [], Observer.read_events, look
    s.run([Task("echo done >out", "t", [], ["out"])])
    until(s.has_a_job_ended)
    assert (missed, s.read("t/out")) == ([], "done\n"), missed


@scene("v4")
def the_far_side_of_ssh_sees_new_files_and_new_content(s):
    from dispatcher.script import library

    functions = getattr(library, "for_files", lambda: library.load("files.sh"))()

    def call(function, feed):
        command = ["bash", "-c", f"{functions}\n{function}"]
        return subprocess.run(command, input=feed, capture_output=True, check=True).stdout

    s.write("events/.keep", "")
    s.write("t/out", "")
    s.age("work/events", "work/t", "work/t/out")
    assert not (s.work / "events/job").exists() and not (s.work / "t/new").exists()
    s.on("n1", f"cd {s.work}; echo begin >events/job; echo content >t/out; touch t/new")
    assert call(f"read_files {s.work}", b"0 events/job\n").endswith(b"begin\n")
    assert b"t/new" in call(f"list_files {s.work}", b"t/new\0\0")
    assert b"content" in call(f"send_files {s.work} 0", b"t/out\0")


@scene("v3", "v4")
def an_input_that_another_host_has_just_rewritten_runs_again(s):
    s.write("t/in", "old")
    tasks = [Task("cat in >out", "t", ["in"], ["out"])]
    s.run(tasks)
    s.age("work/t", "work/t/in")
    s.on("n1", f"printf new >{s.work}/t/in")
    s.run(tasks)
    assert s.read("t/out") == "new"


def _adding(s, name, other):
    """Both open the file before either writes."""
    return f"touch {s.outside}/{name}; {s.gate(other)}; echo {name}-$(hostname); sleep 4"


@scene("v4")
def appends_from_two_nodes_are_whole_or_no_success(s):
    for name, other in ("ab", "ba"):
        s.write(f"{name}/add.sh", f"exec >>../all; {_adding(s, name, other)}")
    for command, words in (("bash add.sh >>../all", "several tasks add to"), ("bash add.sh", "several nodes wrote")):
        try:
            s.run([Task(command, name, ["add.sh"]) for name in "ab"], common=["all"])
        except DispatcherError as error:
            assert words in str(error), error
        else:
            assert len(s.read("all").split()) == 2, s.read("all")


@scene("v4")
def a_log_that_two_nodes_share_has_the_lines_of_both(s):
    s.run([Task(_adding(s, name, other), ".") for name, other in ("ab", "ba")], in_place=True)
    lines = sorted(line.split("-") for line in s.read("log").split())
    assert [name for name, _ in lines] == ["a", "b"] and lines[0][1] != lines[1][1], lines


@scene("v3")
def a_second_driver_is_kept_out_although_flock_lets_it_in(s):
    tasks = [Task(f"{s.note(f't{i}')}; {s.gate()}", f"t{i}") for i in range(3)]
    first = s.start_driver("n1", tasks, resources={"max_jobs": 1})
    until(s.ran)
    try:
        s.run(tasks, exit_on_submit=True)
    except DispatcherError as error:
        assert "another driver" in str(error) and "n1" in str(error), error
    else:
        raise AssertionError("it got in")
    finally:
        s.open()
        said = first.communicate()[0]
    assert (first.returncode, s.ran()) == (0, {"t0": 1, "t1": 1, "t2": 1}), said


@scene("v4")
def the_server_adopts_a_run_that_a_client_began(s):
    tasks = [Task(f"{s.note('t')}; {s.gate()}; touch out", "t", [], ["out"])]
    s.run(tasks, in_place=True, exit_on_submit=True)
    until(s.ran)
    driver = s.start_driver("server", tasks, in_place=True)
    said = driver.stdout.readline()
    s.open()
    said += driver.communicate()[0]
    assert (driver.returncode, s.ran()) == (0, {"t": 1}) and "copy" not in said, said


@scene("v3", "v4")
def a_pool_goes_on_from_another_host_after_a_kill(s):
    for i in range(12):
        s.write(f"t{i}/in", str(i))
    tasks = [
        Task(f"{s.note(f't{i}')}; {s.gate() if i > 5 else 'true'}; cat in >out", f"t{i}", ["in"], ["out"])
        for i in range(12)
    ]
    resources = {"pool": True, "max_jobs": 2}
    driver = s.start_driver("n1", tasks, resources=resources)
    until(lambda: len(s.ran()) >= 4)
    driver.kill()
    driver.communicate()
    s.open()
    s.run(tasks, resources=resources)
    assert s.ran() == {f"t{i}": 1 for i in range(12)}, s.ran()
    assert [s.read(f"t{i}/out") for i in range(12)] == [str(i) for i in range(12)]


@scene("v3", "v4")
def a_consumer_on_another_node_reads_whole_and_present_results(s):
    """Each node has seen each name absent or with its old content, as all tasks look at all results first."""
    names = [f"t{i}" for i in range(6)]
    earlier = {name: names[max(0, i - 3) : i - 1 if i else 0] for i, name in enumerate(names)}
    tasks = []
    for name, producers in earlier.items():
        s.write(f"{name}/in", f"{name}\n")
        read = [f"../{each}/out" for each in producers]
        look = f"cat {' '.join(f'../{each}/out' for each in names)} >/dev/null 2>&1 || true"
        command = f"{look}; cat in >out; sleep 1; cat /dev/null {' '.join(read)} >>out; hostname >host; {look}"
        tasks.append(Task(command, name, ["in", *read], ["out", "host"]))
    for in_place, text in ((False, "first\n"), (True, "second\n"), (True, "third!\n")):
        for name in names[:2]:
            s.write(f"{name}/in", text)
        s.run(tasks, in_place, {"max_jobs": 2, "custom_flags": ["#SBATCH --exclusive"]})
        wanted = {}
        for name, producers in earlier.items():
            wanted[name] = s.read(f"{name}/in") + "".join(wanted[each] for each in producers)
        assert {name: s.read(f"{name}/out") for name in names} == wanted
        assert len({s.read(f"{name}/host") for name in names}) == 2


if __name__ == "__main__":
    globals()[sys.argv[1]](Stage(sys.argv[2]))
