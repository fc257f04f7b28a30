"""The real services that tests use, and what happens when one is not up."""

import functools
import os
import shlex
import socket
import subprocess
from pathlib import Path

import pytest

SERVICES = Path(__file__).parent.parent / "services"
SECOND_USER = "dispatcher-other"  # An account beside the cluster's own, with no sshd until a test starts one.
SITES = Path(__file__).parent.parent / "sites/services"


def need(present, how):
    """Skip with a line on how to get what is missing; in CI that is a failure."""
    if os.environ.get("NO_SERVICES"):
        pytest.skip("needs a service, or a program that not every machine has")
    if not present:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"not available here: {how}")


def programs_of(script):
    """The folder of a service's programs, which its script prints once it is up."""
    found = subprocess.run([script, "path"], capture_output=True, text=True)
    need(found.returncode == 0, f"start it with `sudo {script} up`, and test as root")
    return found.stdout.strip()


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(port))) == 0


@functools.cache
def _cluster_settings():
    lines = subprocess.run([SERVICES / "cluster", "env"], capture_output=True, text=True, check=True).stdout
    return dict(shlex.split(line)[1].split("=", 1) for line in lines.splitlines())


def cluster():
    """The settings of the loopback Slurm and sshd, which local Slurm commands then use too."""
    settings = _cluster_settings()
    up = os.access(settings["CLUSTER_SSH_KEY"], os.R_OK) and listening(settings["CLUSTER_SSH_PORT"])
    need(up, "start Slurm and sshd with `sudo tests/services/cluster up`, and run the tests as root")
    os.environ["SLURM_CONF"] = settings["SLURM_CONF"]
    return settings


def ssh_profile(**more):
    settings = cluster()
    return {
        "hostname": settings["CLUSTER_SSH_HOST"],
        "port": int(settings["CLUSTER_SSH_PORT"]),
        "username": settings["CLUSTER_SSH_USER"],
        "key_filename": settings["CLUSTER_SSH_KEY"],
        "known_hosts_file": settings["CLUSTER_SSH_KNOWN_HOSTS"],
        **more,
    }
