"""Replies of Slurms that CI does not start: 22.05 with accounting, and 26.05."""

import os

import pytest

from dispatcher import Machine
from dispatcher.model import Cause, Presence, Run
from tests.machines.test_scheduler_replies import job, saying

SACCT = """\
1|CANCELLED by 0|0:0||wrap|{0}
1.batch|CANCELLED|0:15|3124K|batch|
2|FAILED|3:0||wrap|{0}
2.batch|FAILED|3:0|10.50M|batch|
2.0|CANCELLED by 0|0:9|1720K|sleep|
3_0|COMPLETED|0:0||wrap|{0}
3_0.batch|COMPLETED|0:0|3316K|batch|
3_1|FAILED|1:0||wrap|{0}
3_1.batch|FAILED|1:0|3284K|batch|
4|COMPLETED|0:0||wrap|/a/job/of/long/ago
"""


@pytest.fixture
def forgetful(tmp_path, monkeypatch):
    """A Slurm whose squeue lists nothing. Call it with what sacct does."""
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    def with_sacct(text):
        (tmp_path / "sacct").write_text(f'#!/bin/bash\necho "$*" >>{tmp_path}/calls\n{text}\n')
        (tmp_path / "sacct").chmod(0o755)
        return saying("Slurm", tmp_path)

    return with_sacct


def jobs(folder, *ids):
    return [job(folder)._replace(run=Run("d0123456789", folder), name=each, id=each) for each in ids]


def test_one_sacct_tells_of_all_forgotten_jobs(forgetful, tmp_path):
    machine = forgetful(f"echo '{SACCT.format(tmp_path)}'")
    seen = machine.query(jobs(tmp_path, "1", "2", "3_0", "3_1", "4", "5"))
    assert {name: (each.cause, each.code, each.peak_memory) for name, each in seen.items()} == {
        "1": (Cause.CANCELLED, 0, 4),
        "2": (Cause.EXIT, 3, 11),
        "3_0": (None, 0, 4),
        "3_1": (Cause.EXIT, 1, 4),
    }
    assert {each.presence for each in seen.values()} == {Presence.ENDED}
    assert len((tmp_path / "calls").read_text().splitlines()) == 1


def test_without_accounting_sacct_is_asked_once(forgetful, tmp_path):
    machine = forgetful("echo Slurm accounting storage is disabled >&2; exit 1")
    assert [machine.query(jobs(tmp_path, "1")) for _ in range(2)] == [{}, {}]
    assert len((tmp_path / "calls").read_text().splitlines()) == 1


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("slurmstepd-n1: error: *** JOB 1 ON n1 CANCELLED AT 2026-12-26T19:56:42 ***", Cause.CANCELLED),
        ("error: *** JOB 1 ON n1 CANCELLED AT 2026-12-26T19:56:42 DUE to SIGNAL Terminated ***", Cause.CANCELLED),
        ("slurmstepd-n1: error: *** STEP 2.0 ON n1 CANCELLED AT 2026-12-26T19:56:42 ***", None),
        ("error: *** STEP 2.0 ON n1 CANCELLED AT 2026-12-26T19:56:42 DUE to SIGNAL Killed ***", None),
    ],
)
def test_only_the_cancel_of_a_job_is_one(line, cause, tmp_path):
    assert saying("Slurm", tmp_path).explain(line) is cause


@pytest.mark.parametrize(
    ("reason", "nodes_down", "is_hopeless"),
    [
        ("QOSMaxCpuPerNode", 0, True),
        ("AssocMaxGRESPerNode", 0, True),
        ("MaxMemPerLimit", 0, True),
        ("QOSMaxNodePerUserLimit", 0, False),
        ("PartitionNodeLimit", 0, True),
        ("PartitionNodeLimit", 2, False),
    ],
)
def test_a_job_is_given_up_only_for_a_reason_that_cannot_pass(tmp_path, monkeypatch, reason, nodes_down, is_hopeless):
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    for name, reply in {"sinfo": f"nodes|{nodes_down}", "squeue": f"job|1|PENDING|{reason}|q|d0123456789|x"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\necho '{reply}'\n")
        (tmp_path / name).chmod(0o755)
    (seen,) = Machine("Slurm").query(jobs(tmp_path, "1")).values()
    assert (seen.cause is Cause.UNSCHEDULABLE and not seen.may_return) == is_hopeless
