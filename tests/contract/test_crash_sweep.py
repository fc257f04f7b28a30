"""Kill the driver before and after every durable write and outside call, run it again, and check."""

import contextlib
import os
import random
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from dispatcher import Task
from tests import backends
from tests.several_machines import sites
from tests.support import crashing, graphs, no_task_claims, services
from tests.support.lab import Lab
from tests.support.waiting import until

# How often these come depends on timing, and one is much like the next.
POLLS = ("read", "query", "record Events", "record Seen")


def lab_for(site, number):
    (site.root / str(number)).mkdir()
    lab = Lab(site.root / str(number), site.machine, site.resources, site.check_interval)
    lab.ledger = site.shared / f"ledger{number}"
    lab.ledger.touch()
    lab.ledger.chmod(0o666)
    return lab


def trial(site, number, point, guards=True, before=""):
    """Returns whether the driver was killed, and the points that it passed."""
    lab = lab_for(site, number)
    lab.write("params", "p")
    lab.write("both/traj/start", "s")
    tasks = [
        lab.task("plain", before, "cat in ../params >out; echo printed; echo undeclared >extra"),
        lab.task("flaky", '[ "$DISPATCHER_ATTEMPT" -gt 1 ] || exit 1'),
        Task([f"{lab.note('step1')}; echo 1 >traj/a", f"{lab.note('step2')}; echo 2 >traj/b"], "both", "traj", "traj"),
    ]
    file = lab.file(tasks, {"group_size": 2}, forward_common_files=["params"], success_file="_SUCCESS")
    status, trace = crashing.drive(file, site.check_interval, point, guards)
    assert status in (0, -signal.SIGKILL), point
    results = {"plain/out": "plainp", "flaky/out": "flaky", "both/traj/a": "1\n", "both/traj/b": "2\n"}
    if (lab.work / "_SUCCESS").exists():
        assert {name: lab.read(name) for name in results} == results, point
    completed = any(entry[:2] == ("after", "record Ended") for entry in trace)
    if not completed:  # After completion, a folder that is input and output is a changed input.
        assert crashing.drive(file, site.check_interval, None, guards)[0] == 0, point
    assert lab.ran() == {"plain": 1, "flaky": 2, "step1": 1, "step2": 1}, point
    assert {name: lab.read(name) for name in results} == results, point
    assert (lab.work / "_SUCCESS").exists(), point
    assert lab.remote_runs() == [], point
    record = lab.record
    with contextlib.closing(record.machine):
        assert b"".join(record.logs("plain")) == b"printed\n", point
        assert record.fetch_files("plain", "extra")[0].read_text() == "undeclared\n", point
    until(lambda: not lab.live_jobs(), what=f"no job to be left after {point}")
    return status != 0, trace


def swept_on(wanted):
    """CI has the time for one back end."""
    return [
        p if p.id == "shell-local" else pytest.param(*p.values, id=p.id, marks=[*p.marks, pytest.mark.slow])
        for p in backends.every(lambda backend: backend.sweep and wanted(backend))
    ]


@pytest.mark.timeout(900)
@pytest.mark.parametrize("backend", swept_on(lambda backend: True))
def test_a_kill_at_any_point_repeats_nothing_and_loses_nothing(site, backend):
    _, trace = trial(site, "whole", None)
    points = [(when, label, n) for when, label, n in trace if n <= (2 if label in POLLS else 99)]
    if backend.cloud:
        # The engine is the same, and its record's writes are swept in full on the other back ends.
        # Each outside call is next to a record's write, so no gap between two calls is left out.
        points = [(when, label, n) for when, label, n in points if n == 1 or label == "submit"]
        points = [point for point in points if not point[1].startswith("record") or point[1] == "record Intended"]
    with ThreadPoolExecutor(4) as pool:
        killed = [was for was, _ in pool.map(lambda item: trial(site, *item), enumerate(points))]
    assert {("after", "submit", 1), ("before", "keep", 1), ("after", "keep", 1)} <= set(points)
    assert sum(killed) >= 0.75 * len(points)


def test_the_sweep_goes_red_without_the_look_up_and_the_claim(lab):
    # The task waits for its twin, which only a second submit can bring.
    twin = f'for i in $(seq 100); do [ "$(grep -c plain {lab.shared}/ledger0)" = 2 ] && break; sleep 0.1; done'
    with pytest.raises(AssertionError, match="'after', 'submit', 1"):
        trial(lab, 0, ("after", "submit", 1), guards=False, before=twin)
    assert (lab.shared / "ledger0").read_text().split().count("plain") == 2


def pool_trial(site, number, point, guards=True):
    """One job dies in its first task, and leaves a list for the driver to free. The other takes from a busy one."""
    lab = lab_for(site, number)
    dies = f'[ "$DISPATCHER_ATTEMPT" -gt 1 ] || {{ kill -KILL $$; {lab.gate("never")}; }}'
    waits = f"for i in $(seq 100); do grep -q t4 {lab.ledger} && break; sleep 0.1; done"
    tasks = [lab.task(f"t{i}", {0: dies, 1: waits}.get(i, "")) for i in range(8)]
    file = lab.file(tasks, {"pool": True, "max_jobs": 3}, {"filesystem_grace": 5})
    status, trace = crashing.drive(file, site.check_interval, point, guards)
    assert status in (0, -signal.SIGKILL), point
    assert crashing.drive(file, site.check_interval, None, guards)[0] == 0, point
    assert lab.ran() == {f"t{i}": 2 if i == 0 else 1 for i in range(8)}, point
    assert [lab.read(f"t{i}/out") for i in range(8)] == [f"t{i}" for i in range(8)], point
    assert lab.remote_runs() == [], point
    until(lambda: not lab.live_jobs(), what=f"no job to be left after {point}")
    return status != 0, trace


@pytest.mark.timeout(900)
@pytest.mark.parametrize("backend", swept_on(lambda backend: not backend.cloud))
def test_in_a_pool_a_kill_of_a_job_and_of_the_driver_repeats_only_the_task_that_died(site, backend):
    _, trace = pool_trial(site, "whole", None)
    # The rest is as without a pool.
    labels = ("write", "create", "submit", "record Offered", "record TaskClaims", "record Judged", "record Intended")
    points = [(when, label, n) for when, label, n in trace if label in labels and n <= 3]
    with ThreadPoolExecutor(4) as pool:
        killed = [was for was, _ in pool.map(lambda item: pool_trial(site, *item), enumerate(points))]
    assert ("before", "record Offered", 1) in points
    assert sum(killed) >= 0.6 * len(points)


def pipeline_trial(site, number, point, seed):
    """The driver is killed as it takes in an edit, under which one of the edited task's consumers is running."""
    lab, graph = lab_for(site, number), graphs.random_graph(random.Random(seed), 6)
    edited, running = next((producers[0], name) for name, producers in graph.items() if producers)
    waits = f"grep -q edited ../{edited}/out || {{ {lab.gate('never')}; }}"
    tasks = [
        graphs.task_of(name, graph[name], f"{lab.note(name)}; {waits if name == running else ':'}") for name in graph
    ]
    for name in graph:
        lab.write(f"{name}/in", f"{name}\n")
    file = lab.file(tasks, {"max_jobs": 3, "linger": 1}, {"filesystem_grace": 5})
    lab.cli("run", file, "--exit-on-submit")
    lab.wait_for(running)
    lab.write(f"{edited}/in", "edited\n")
    status, trace = crashing.drive(file, site.check_interval, point, True)
    assert status in (0, -signal.SIGKILL), point
    assert crashing.drive(file, site.check_interval, None, True)[0] == 0, point
    assert {name: lab.read(f"{name}/out") for name in graph} == graphs.by_hand(graph, lab.work), point
    assert all(count <= 1 + (name in graphs.behind(graph, edited)) for name, count in lab.ran().items()), point
    assert lab.remote_runs() == [], point
    until(lambda: not lab.live_jobs(), what=f"no job to be left after {point}")
    return status != 0, trace


@pytest.mark.timeout(900)
@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("backend", swept_on(lambda backend: not backend.cloud))
def test_in_a_pipeline_a_kill_at_any_point_gives_what_the_commands_give_in_order(site, backend, seed):
    _, trace = pipeline_trial(site, "whole", None, seed)
    labels = (
        "write",
        "put",
        "submit",
        "record TasksAdded",
        "record Listed",
        "record Revoked",
        "record Offered",
        "record Sent",
    )
    points = [(when, label, n) for when, label, n in trace if label in labels and n <= 3]
    with ThreadPoolExecutor(4) as pool:
        killed = [was for was, _ in pool.map(lambda item: pipeline_trial(site, *item, seed), enumerate(points))]
    assert ("before", "record Offered", 1) in points
    assert sum(killed) >= 0.6 * len(points)


def move_trial(site, number, point, make_giver, guards=True):
    """All tasks wait at one site, behind one that ends only when the others have run. Then a second site is added."""
    lab = lab_for(site, number)
    lab.remote.chmod(0o777)
    waits = f"until [ $(wc -l <{lab.ledger}) -ge 4 ]; do sleep 0.1; done"
    tasks = [lab.task(f"t{i}", waits * (i == 0), "cat in >out; echo $SITE >site", ["out", "site"]) for i in range(4)]
    giver, taker = make_giver(lab, "giver", max_jobs=1), sites.desk(lab, "taker", max_jobs=1)
    start = ["run", sites.file(lab, tasks, [giver], {"pool": True}), "--exit-on-submit"]
    subprocess.run(lab.command(*start) if guards else [sys.executable, no_task_claims.__file__, *start], check=True)
    lab.wait_for("t0")
    file = sites.file(lab, tasks, [giver, taker], {"pool": True})
    status, trace = crashing.drive(file, site.check_interval, point)
    assert status in (0, -signal.SIGKILL), point
    assert crashing.drive(file, site.check_interval)[0] == 0, point
    assert lab.ran() == sites.once(tasks), point
    assert [lab.read(f"t{i}/out") + lab.read(f"t{i}/site") for i in range(4)] == [
        f"t{i}{'taker' if i else 'giver'}\n" for i in range(4)
    ], point
    assert sites.leaves_nothing(lab), point
    return status != 0, trace


@pytest.mark.timeout(900)
@pytest.mark.parametrize("giver", [sites.desk, pytest.param(sites.remote, marks=pytest.mark.slow)])
def test_a_kill_at_any_point_of_a_move_between_sites_repeats_nothing(lab, giver):
    _, trace = move_trial(lab, "whole", None, giver)
    whole_move = trace[: trace.index(("after", "record Collected", 1))]
    points = [(when, label, n) for when, label, n in whole_move if n <= (1 if label in POLLS else 99)]
    with ThreadPoolExecutor(4) as pool:
        killed = [was for was, _ in pool.map(lambda item: move_trial(lab, *item, giver), enumerate(points))]
    assert {("after", "create", 1), ("before", "record TaskClaims", 1), ("after", "submit", 1)} <= set(points)
    assert sum(killed) >= 0.75 * len(points)


def test_the_sweep_of_a_move_goes_red_without_the_task_claim(lab):
    with pytest.raises(AssertionError):
        move_trial(lab, 0, None, sites.desk, guards=False)
    assert max(Counter((lab.shared / "ledger0").read_text().split()).values()) == 2


def test_the_pools_sweep_goes_red_without_the_task_claim(lab):
    with pytest.raises(AssertionError):
        pool_trial(lab, 0, None, guards=False)
    assert Counter((lab.shared / "ledger0").read_text().split()).total() > 9


@pytest.mark.parametrize("program", ["rm", "xargs", "find", "mkdir", "chmod", "touch", "mv"])
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_kill_inside_the_move_to_the_leftovers_loses_nothing(lab, monkeypatch, program, when):
    """The driver and its shell die at the first use of the program once the lot has been named."""
    real, record, fired = shutil.which(program), lab.work / ".dispatcher", lab.root / "fired"
    kill = f': >{fired}; kill -KILL "$(cat {lab.root}/pid)" 0'
    (lab.root / "bin").mkdir()
    (lab.root / "bin" / program).write_text(
        f'#!/bin/sh\n[ -e {fired} ] || ! grep -qs LotNamed {record}/*.jsonl && exec {real} "$@"\n'
        + (f'{real} "$@"\n' if when == "after" else "")
        + kill
    )
    (lab.root / "bin" / program).chmod(0o755)
    monkeypatch.setenv("PATH", f"{lab.root}/bin:{os.environ['PATH']}")
    file = lab.file([lab.task("t", f"{lab.gate()}; mkdir d; echo printed; echo 1 | tee a >d/b")])
    driver = lab.drive(file)
    (lab.root / "pid").write_text(str(driver.pid))
    lab.open()
    assert driver.wait() == -signal.SIGKILL
    assert "kept 2 leftover files (4 B)" in lab.cli("run", file).stderr
    assert (lab.ran(), lab.remote_runs(), b"".join(lab.record.logs("t"))) == ({"t": 1}, [], b"printed\n")
    assert [path.read_text() for path in lab.record.fetch_files("t", ["a", "d"])] == ["1\n", "1\n"]


def test_on_a_full_disk_the_runs_folder_stays_and_a_line_says_so(lab):
    services.need(os.geteuid() == 0, "mounting a small disk needs root")
    file = lab.file([lab.task("t", "echo frames >trajectory")])
    script = (
        f"mkdir {lab.remote}/leftovers && mount -t tmpfs -o size=4k,nr_inodes=1 none {lab.remote}/leftovers && "
        f"{shlex.join(lab.command('run', file))}"
    )
    done = subprocess.run(["unshare", "--mount", "sh", "-c", script], capture_output=True, text=True, check=True)
    assert re.search(r"could not remove d\w+, so it stays in .*No space left on device", done.stderr)
    assert [path.read_text() for path in lab.remote.glob("d*/work.*/t/trajectory")] == ["frames\n"]
    assert "kept 1 leftover file" in lab.cli("run", file).stderr
