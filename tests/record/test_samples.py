"""What each release left behind (samples/make.py) opens, and goes on."""

import json
import os
import re
import shutil
import subprocess
import zlib
from pathlib import Path

import pytest

from dispatcher import JobRecord, TasksFailedError
from dispatcher.record import journal
from dispatcher.record.values import Home
from tests.record.samples import make, make_study
from tests.support.waiting import until

SAMPLES = Path(__file__).parent / "samples"
FORMATS = [f"format-{number}" for number in range(1, journal.FORMAT + 1)]
every_sample = pytest.mark.parametrize(("version", "place"), [(f, place) for f in FORMATS for place in make.CONTEXTS])


def relocate(path, lab):
    """Make a record or an intent say that it was written in the lab. Its format stays as it is."""
    crc, lines = 0, []
    for line in path.read_text().replace(str(make.ROOT), str(lab.root)).splitlines():
        entry = {key: value for key, value in json.loads(line).items() if key != "crc"}
        if "home" in entry:
            entry["home"] = Home.of(lab.work)
        body = json.dumps(entry)[1:].encode() + b"\n"
        crc = zlib.crc32(body, crc)
        lines.append(b'{"crc":"%08x",%b' % (crc, body))
    path.write_bytes(b"".join(lines))


def relocate_manifests(lab):
    home = dict(zip(["host", "work_dir", "identity"], Home.of(lab.work)[:3], strict=True))
    for path in lab.root.glob("**/manifest.json"):
        path.write_text(json.dumps({**json.loads(path.read_text()), **home}))


def unpack(lab, monkeypatch, archive):
    subprocess.run(["tar", "-xf", archive, "-C", lab.root], check=True)
    for path in [*lab.root.glob("**/*.jsonl"), *lab.root.glob("**/intents/*")]:
        relocate(path, lab)
    relocate_manifests(lab)
    for script in lab.root.glob("**/jobs/*.sh"):
        script.write_text(script.read_text().replace(str(make.ROOT), str(lab.root)))
    monkeypatch.setenv("SHARED", str(lab.shared))
    (record,) = JobRecord.find(lab.work)
    return record


def bring_back_to_life(lab, record, elements=(0, 2)):
    """Start the saved scripts of the jobs that were running, as a scheduler would after a requeue."""
    (script,) = lab.root.glob("**/jobs/*.sh")
    names = re.search(r"^_dp_names=\((.*)\)", script.read_text(), re.M)[1].split()
    started = {}
    for mark in script.parent.parent.glob("marks/*.0"):  # Unpacking has given every file a new change time.
        if not mark.with_suffix(".end").exists():
            mark.unlink()
    for element, task in zip(elements, ("running", "waits"), strict=True):
        (script.parent.parent / "claims" / names[element]).unlink()
        lab.processes.append(subprocess.Popen(["bash", script, str(element)], start_new_session=True))
        started[task] = f"{lab.processes[-1].pid}@{os.uname().nodename}"
    lab.wait_for(*started)
    return started


def test_there_is_a_sample_of_every_format():
    assert sorted(path.name for path in SAMPLES.glob("format-*")) == FORMATS


@every_sample
def test_a_finished_run_opens_unchanged_and_nothing_runs_again(lab, monkeypatch, version, place):
    record = unpack(lab, monkeypatch, SAMPLES / version / f"finished-{place}.tar.gz")
    before = record.path.read_bytes()
    assert [(task.name, task.state, task.attempts) for task in record.tasks()] == [
        ("home", "done", 1),
        ("flaky", "done", 2),
    ]
    assert (record.status(refresh=True)["state"], record.path.read_bytes()) == ("complete", before)
    make.submission(lab.root, "finished", make.CONTEXTS[place]).run_submission()
    assert (lab.ran(), lab.read("flaky/out")) == ({}, "flakyp")
    assert [task.attempts for task in record.tasks()] == [1, 2]
    assert list(lab.root.glob("**/manifest.json"))  # It was kept on request.
    record.clean()
    assert not list(lab.root.glob("**/manifest.json"))


@every_sample
def test_live_jobs_are_adopted_and_finish(lab, monkeypatch, version, place):
    record = unpack(lab, monkeypatch, SAMPLES / version / f"live-{place}.tar.gz")
    assert {task.name: task.state for task in record.tasks() if task.state != "waiting"} == {
        "home": "done",
        **dict.fromkeys(["running", "away", "waits"], "running"),
        **dict.fromkeys(["unsent", "unsent2"], "pending"),
    }
    started = bring_back_to_life(lab, record)
    submission = make.submission(lab.root, "live", make.CONTEXTS[place])
    until(lambda: submission.run_submission(exit_on_submit=True) and {"flaky", "unsent2"} <= set(lab.ran()))
    lab.open()
    submission.run_submission(check_interval=0.5)
    assert lab.ran() == dict.fromkeys(["running", "waits", "later", "flaky", "unsent", "unsent2"], 1)
    assert {name: lab.read(f"{name}/out") for name in make.TASKS["live"]} == {n: f"{n}p" for n in make.TASKS["live"]}
    assert {task.name: task.job_id for task in record.tasks() if task.name in started} == started
    assert json.loads(record.path.read_text().partition("\n")[0])["format"] == journal.FORMAT


@pytest.mark.parametrize("version", FORMATS)
def test_lines_that_the_record_lost_are_rebuilt_from_intents_of_any_format(lab, monkeypatch, version):
    record = unpack(lab, monkeypatch, SAMPLES / version / "live-remote.tar.gz")
    bring_back_to_life(lab, record)
    lines = record.path.read_text().splitlines(keepends=True)
    record.path.write_text("".join(lines[: next(i for i, line in enumerate(lines) if "Intended" in line)]))
    lab.open()
    make.submission(lab.root, "live", "Local").run_submission(check_interval=0.5)
    assert lab.ran() == dict.fromkeys(["running", "waits", "later", "flaky", "unsent", "unsent2"], 1)


def test_a_run_of_format_1_with_a_failed_task_is_resumed(lab):
    """`home` came home, `bad` failed, and `away` finished remotely after its driver had gone."""
    sample = SAMPLES / "format-1"
    shutil.copytree(sample / "work", lab.work, dirs_exist_ok=True)
    shutil.copytree(sample / "record", lab.work / ".dispatcher")
    shutil.copytree(sample / "remote", lab.remote, dirs_exist_ok=True)
    relocate(*lab.work.glob(".dispatcher/*.jsonl"), lab)
    relocate_manifests(lab)
    record = lab.record
    assert [(task.name, task.state, task.exit_code) for task in record.tasks()] == [
        ("home", "done", 0),
        ("bad", "failed", 7),
        ("away", "running", None),
    ]
    with pytest.raises(TasksFailedError, match="1 of 3 tasks failed"):
        record.resume()
    assert lab.read("away/out") == "made by the earlier release\n"
    assert [task.attempts for task in record.tasks()] == [1, 4, 1]


def keys_of(old, new):
    """Later versions may say more."""
    if isinstance(old, dict):
        return {key: keys_of(value, new[key]) for key, value in old.items()}
    return [keys_of(*pair) for pair in zip(old, new, strict=True)] if isinstance(old, list) else new


def assert_shows_what_its_writer_saw(record, lab):
    then = json.loads(lab.read("seen.json"))
    assert keys_of(then, make_study.seen(record)) == then


later_samples = pytest.mark.parametrize(("version", "place"), [(f, p) for f in FORMATS[1:] for p in make.CONTEXTS])


@later_samples
def test_a_failed_run_goes_on_with_its_checkpoint_and_its_common_outputs(lab, monkeypatch, version, place):
    record = unpack(lab, monkeypatch, SAMPLES / version / f"failed-{place}.tar.gz")
    assert record.path.with_suffix(".snapshot").exists()
    assert_shows_what_its_writer_saw(record, lab)
    saved = lab.read("saving/state")
    lab.open("mended")
    make_study.failed(lab.root, make.CONTEXTS[place]).run_submission(check_interval=0.5)
    assert (lab.ran(), lab.read("saving/state")) == ({"bad": 1, "saving": 1}, saved + "x\n")
    assert (lab.read("all/part"), lab.read("all/edited")) == ("part\n", "second")


@later_samples
def test_a_pool_in_flight_is_adopted(lab, monkeypatch, version, place):
    record = unpack(lab, monkeypatch, SAMPLES / version / f"pool-{place}.tar.gz")
    assert_shows_what_its_writer_saw(record, lab)
    bring_back_to_life(lab, record, elements=(0, 1))
    lab.open()
    make_study.pool(lab.root, make.CONTEXTS[place]).run_submission(check_interval=0.5)
    assert lab.ran() == dict.fromkeys(["running", "waits", "open"], 1)
    assert [lab.read(f"{name}/out") for name in make_study.POOL] == list(make_study.POOL)
    assert len(record.status()["jobs"]) == 2
