"""The workloads of a list of commands and of a table."""

import csv
import json
import shutil

from benchmarks import cluster
from benchmarks.measuring import SETTLE, figure, own_python, timed

LOAD = "import dispatcher; assert len(dispatcher.Submission.submission_from_json('study.json').belonging_tasks) == {}"


def commands(arguments):
    """5,000 tiny commands from a file, two at a time, and the same call again; beside GNU parallel"""
    contenders = {"dispatcher": [own_python(), "-m", "dispatcher", "run", "-j2", "--commands", "commands"]}
    if arguments.peers:
        if not shutil.which("parallel"):
            raise SystemExit("install GNU parallel, or give --no-peers")
        contenders["GNU parallel"] = ["parallel", "-j2", "--joblog", "joblog", "--resume", "-a", "commands"]
    times = {}
    for name, command in contenders.items():
        with cluster.scratch() as folder:
            (folder / "commands").write_text("".join(f"echo {i} >>work/out{i}\n" for i in range(5000)))
            times[name] = [timed(command, folder, settle).seconds for settle in (SETTLE, 0)]
            if any((folder / f"work/out{i}").read_text() != f"{i}\n" for i in range(5000)):
                raise SystemExit(f"a result of {name} is wrong")
        for call, seconds in zip(("first", "second"), times[name], strict=True):
            figure(f"{name}, the {call} call", seconds, "s")
    for call, ours, theirs in zip(("first", "second"), *times.values(), strict=True) if arguments.peers else ():
        figure(f"times as long, the {call} call", ours / theirs, "x", most=1)


def table(arguments):
    """Loading a submission file whose table has 10,000 and 100,000 rows, whole process"""
    seconds = []
    for count in (10_000, 100_000):
        with cluster.scratch() as folder:
            with open(folder / "samples.csv", "w", newline="") as file:
                csv.writer(file).writerows(
                    [["sample", "T", "note"], *([f"s{i}", i % 900, "a b"] for i in range(count))]
                )
            task = {"for_each": "samples.csv", "task_work_path": "{sample}", "command": "run {T} | awk '{print}'"}
            task.update(forward_files=["{sample}.in"], backward_files=["out"])
            (folder / "study.json").write_text(json.dumps({"work_base": "work", "task_list": [task]}))
            seconds.append(timed([own_python(), "-c", LOAD.format(count)], folder).seconds)
        figure(f"{count:,} rows", seconds[-1], "s")
    figure("times as long", seconds[1] / seconds[0], "x", most=12)


WORKLOADS = (commands, table)
