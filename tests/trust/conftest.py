import os
import subprocess

import pytest

from tests.backends.schedulers import configure_yarn
from tests.backends.shell_and_slurm import configure
from tests.support import services


@pytest.fixture
def held(lab, monkeypatch, holding):
    """A lab that holds files in the way that the test is parametrised with."""
    if holding == "store":
        return configure_yarn(lab, monkeypatch)
    if holding == "linked":
        configure(lab, "Shell", "Local").machine["remote_profile"] = {"symlink": True}
        return lab
    return configure(lab, "Shell", {"copied": "Local", "ssh": "SSH", "in-place": "LazyLocal"}[holding])


@pytest.fixture
def steps(lab, monkeypatch):
    """A Slurm on which tasks may call `srun`."""
    found = subprocess.run([services.SERVICES / "preempting-cluster", "path"], capture_output=True, text=True)
    services.need(found.returncode == 0, "start it with `sudo tests/services/preempting-cluster up`, and test as root")
    monkeypatch.setenv("PATH", f"{found.stdout.strip()}:{os.environ['PATH']}")
    lab.machine = {"batch_type": "Slurm", "context_type": "Local", "remote_root": str(lab.remote)}
    return lab
