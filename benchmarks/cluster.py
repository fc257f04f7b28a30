"""The loopback Slurm and sshd of the tests."""

import contextlib
import os
import shlex
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


class NoClusterError(Exception):
    pass


def settings():
    lines = subprocess.check_output([ROOT / "tests/services/cluster", "env"], text=True).splitlines()
    found = dict(shlex.split(line)[1].split("=", 1) for line in lines)
    with socket.socket() as probe:
        if probe.connect_ex(("127.0.0.1", int(found["CLUSTER_SSH_PORT"]))) or not os.access(
            found["CLUSTER_SSH_KEY"], os.R_OK
        ):
            raise NoClusterError("this needs `tests/services/cluster up`, and root")
    os.environ["SLURM_CONF"] = found["SLURM_CONF"]
    return found


def machine(folder, batch_type, ssh=False, port=None):
    config = {"batch_type": batch_type, "context_type": "LocalContext", "local_root": str(folder)}
    config["remote_root"] = str(folder / "remote")
    found = settings() if ssh or batch_type == "Slurm" else {}
    if ssh:
        config["context_type"] = "SSHContext"
        config["remote_profile"] = {
            "hostname": "127.0.0.1",
            "port": port or int(found["CLUSTER_SSH_PORT"]),
            "username": found["CLUSTER_SSH_USER"],
            "key_filename": found["CLUSTER_SSH_KEY"],
            "known_hosts_file": str(folder / "known_hosts"),
        }
    return config


@contextlib.contextmanager
def scratch(parent=None):
    """A folder with `work` and `remote`, in which the cluster's user may write too."""
    folder = Path(tempfile.mkdtemp(prefix="dispatcher-bench-", dir=parent))
    try:
        for each in (folder, folder / "work", folder / "remote"):
            each.mkdir(exist_ok=True)
            each.chmod(0o777)
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
