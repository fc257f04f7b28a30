"""Costs that must not grow faster than the work. These count; benchmarks time."""

import shutil
from collections import Counter

import pytest

from dispatcher import ChangeError, Task, TasksFailedError
from dispatcher.contexts.transfer import Inbox
from dispatcher.engine.commands import logs
from dispatcher.engine.files import holding
from dispatcher.engine.ledger.audit import Audit
from dispatcher.engine.loop import submitter
from dispatcher.engine.rules import overlap
from dispatcher.record import entries
from dispatcher.record.journal import Journal
from dispatcher.script import render
from tests.backends.shell_and_slurm import configure


def calls_of(monkeypatch, owner, name):
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(given) or method(*given))
    return calls


def test_a_submission_replays_only_the_records_that_have_files_where_it_writes(lab, monkeypatch):
    for folder in ("one/a", "two/a", "three/a"):
        lab.run([lab.task(folder)], submission={"name": folder})
    reads = calls_of(monkeypatch, Journal, "read")

    def replayed_by(*tasks, **submission):
        reads.clear()
        lab.submission(tasks, **submission).plan()
        return len({journal.path for (journal,) in reads})

    assert replayed_by(lab.task("four")) == 1  # The latest has no outline yet.
    assert replayed_by(lab.task("one")) == replayed_by(lab.task("one/a/b")) == 2
    assert replayed_by(lab.task("four"), name="two/a") == 2
    assert replayed_by(lab.task("four"), backward_common_files=["two/*"]) == 2
    assert replayed_by(Task("true", ".")) == 3


def test_an_outline_does_not_hide_what_its_record_has_gained_since(lab):
    first = [lab.task("a")]
    lab.run(first)
    lab.run([lab.task("b")])
    lab.run([*first, lab.task("c", lab.gate())], exit_on_submit=True)
    with pytest.raises(ChangeError):
        lab.run([lab.task("c", command="echo other >out")])
    lab.open()
    lab.run([lab.task("c", lab.gate())])
    assert lab.ran() == Counter("abc")


@pytest.mark.parametrize("context", ["Local", "SSH"])
def test_a_long_list_of_common_inputs_goes_out_once_and_still_rebuilds_a_lost_record(lab, context, monkeypatch):
    configure(lab, "Shell", context)
    monkeypatch.setattr(render, "LONG_LIST", 1)
    lab.write("lib/first"), lab.write("lib/second")
    tasks, common = lab.tasks(2), {"forward_common_files": ["lib"]}
    lab.run(tasks, submission=common, clean=False)
    notes = [file for folder in ("intents", "jobs") for file in lab.remote.glob(f"*/{folder}/*")]
    assert sorted(file.suffix for file in notes if b"lib/second" in file.read_bytes()) == [".common", ".tree"]
    shutil.rmtree(lab.work / ".dispatcher")
    (lab.work / "t0/out").unlink()
    lab.run(tasks, submission=common)
    assert (lab.read("t0/out"), lab.ran()) == ("t0", {"t0": 1, "t1": 1})


@pytest.mark.parametrize("context", ["Local", "SSH"])
def test_a_large_intent_that_went_ahead_in_several_lines_rebuilds_a_lost_record(lab, context, monkeypatch):
    configure(lab, "Shell", context)
    monkeypatch.setattr(submitter, "LARGE_NOTES", 0)
    monkeypatch.setattr(entries.tasks, "ROWS_PER_ENTRY", 2)
    tasks = lab.tasks(5, lab.gate())
    lab.run(tasks, {"group_size": 0}, exit_on_submit=True)
    (intent,) = (file for file in lab.remote.glob("*/intents/*") if not file.name.startswith("."))
    assert intent.read_text().count('"TasksAdded"') == 3
    shutil.rmtree(lab.work / ".dispatcher")
    lab.open()
    lab.run(tasks, {"group_size": 0})
    assert (lab.read("t4/out"), lab.ran()) == ("t4", {f"t{i}": 1 for i in range(5)})


def test_in_place_results_gather_while_many_common_inputs_would_be_looked_at_for_each(lazy, monkeypatch):
    monkeypatch.setattr(holding, "PAUSE_PER_COMMON_INPUT", 1000)
    looks = calls_of(monkeypatch, Audit, "_touched")
    lazy.write("model")
    lazy.run(lazy.tasks(4, "sleep 0.1"), {"group_size": 0}, submission={"forward_common_files": ["model"]})
    assert sum(bool(inputs) for _, inputs in looks) in (1, 2)
    assert lazy.read("t3/out") == "t3"


def test_a_log_that_tasks_share_comes_home_once_in_a_download(lab, monkeypatch):
    copies = calls_of(monkeypatch, Inbox, "copy")
    with pytest.raises(TasksFailedError):
        tasks = [Task(f"echo {n} >&2; exit 1", "all") for n in range(20)]
        lab.run(tasks, {"group_size": 0, "strategy": {"max_initial_failures": 0}}, {"retry_count": 0})
    assert set(Counter((inbox, path) for inbox, path, _ in copies).values()) == {1}


@pytest.mark.parametrize("context", ["Local", "LazyLocal", "SSH"])
def test_a_log_is_read_in_pieces(lab, context, monkeypatch):
    configure(lab, "Shell", context)
    monkeypatch.setattr(logs, "PIECE", 8)
    text = "val_loss=1\nloss=0.12345\nval_loss=77\nend\n"
    lab.run([lab.task("t", f"printf '{text}'")], clean=False)
    record = lab.record
    pieces = list(record.logs("t"))
    assert (b"".join(pieces).decode(), max(map(len, pieces))) == (text, 8)
    for follow in (False, True):
        assert b"".join(record.logs("t", tail=2, follow=follow)) == b"val_loss=77\nend\n"
    assert record.metrics(["loss", "val_loss"])[0]["values"] == {"loss": 0.12345, "val_loss": 77}
    record.machine.close()


def test_a_later_stage_in_one_folder_is_not_compared_with_each_finished_task(lazy, monkeypatch):
    def stage(command):
        return [Task(f"{command} a_{n}.out", "all", [], [f"*_{n}.out"]) for n in range(10)]

    lazy.run(stage("touch"), {"group_size": 0})
    comparisons = calls_of(monkeypatch, overlap, "_may_be_equal")
    lazy.submission(stage("date >")).plan()
    assert len(comparisons) < 10 * 10


def test_joining_records_writes_a_shared_list_of_common_outputs_once(lab, monkeypatch):
    lab.resources["prepend_script"] = ["[ -e all ] || echo made >all"]  # No task is seen to write it.
    tasks, common = lab.tasks(6), {"backward_common_files": ["all"]}
    for half in (tasks[:3], tasks[3:]):
        lab.run(half, {"group_size": 3}, submission=common)
    inherited = calls_of(monkeypatch, entries.Inherited, "to_json")
    lab.run(tasks, {"group_size": 3}, submission=common)
    assert [(len(entry.uids), list(dict(entry.maybe))) for (entry,) in inherited] == [(3, ["all"])]
    assert set(lab.ran().values()) == {1}
