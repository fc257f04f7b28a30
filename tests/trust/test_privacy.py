"""Other users can read nothing of a run, and the user's ssh settings are never loosened."""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from dispatcher import RemoteError
from tests.backends.shell_and_slurm import configure
from tests.support import services, sshd
from tests.trust.habits import everywhere

TOKEN = "hf_dummy_0123"


def modes(lab):
    runs = [*lab.remote.glob("d*"), *lab.work.glob(".dispatcher/runs/d*"), *lab.root.glob("hdfs/user/*/runs/d*")]
    return [path.stat().st_mode & 0o777 for path in runs]


def test_a_second_account_can_read_nothing_below_the_remote_root(lab):
    configure(lab, "Slurm", "SSH")
    resources, machine = {"envs": {"HF_TOKEN": TOKEN}}, {"cache_size": "10M"}
    lab.write("done/in", "x" * (1 << 20))
    lab.run([lab.task("done", "echo frames >trajectory")], resources, machine, {"name": "first"})
    lab.run([lab.task("live", lab.gate())], resources, machine, exit_on_submit=True)
    lab.wait_for("live")
    (run,) = lab.remote.glob("d*")
    (lab.remote / "public").write_text("for all\n")
    everything = f"cd {lab.remote} && ls && find . -type f -exec cat {{}} + 2>/dev/null; :"
    with sshd.running(lab.root, f"AllowUsers {services.SECOND_USER}") as profile:
        other = lab.load_machine(remote_profile={**profile, "username": services.SECOND_USER})
        with contextlib.closing(other):
            seen = other.context.execute(f"whoami; {everything}").text.split("\n")
    assert seen == [services.SECOND_USER, "cache", run.name, "leftovers", "public", "for all", ""]
    assert any(TOKEN in path.read_text() for path in lab.remote.glob("d*/jobs/*.sh"))


@everywhere
def test_a_runs_folder_is_private_wherever_it_is(held):
    held.run([held.task("t")], clean=False)
    assert modes(held) == [0o700]


@pytest.mark.parametrize("holding", ["copied", "ssh"])
def test_a_key_opens_it_and_one_that_is_there_follows_the_key(held):
    for is_private in (False, True, False):
        held.run([held.task("t")], None, {"private_folders": is_private}, clean=False, rerun=True)
        assert [mode & 0o005 for mode in modes(held)] == [0 if is_private else 0o005]


def test_check_names_that_key_where_jobs_run_as_another_user(slurm):
    as_another = {"submit": f"sbatch --uid={services.cluster()['CLUSTER_SSH_USER']}"}
    *_, last = slurm.load_machine(commands=as_another, filesystem_grace=1).check()
    assert (last.name, last.passed, "private_folders" in last.detail) == ("job", False, True)
    umask = os.umask(0)
    try:
        assert slurm.load_machine(commands=as_another, private_folders=False).check()[-1].passed
    finally:
        os.umask(umask)


@pytest.fixture(params=["openssh", "paramiko"])
def log_in(lab, monkeypatch, request):
    """With these lines in a file that the user's config includes. ssh finds its config without $HOME."""
    configure(lab, "Shell", "SSH", request.param)
    (lab.root / "bin").mkdir()
    (lab.root / "bin/ssh").write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {lab.root}/config "$@"\n')
    (lab.root / "bin/ssh").chmod(0o755)
    (lab.root / "config").write_text(f"Include {lab.root}/included\n")
    monkeypatch.setenv("PATH", f"{lab.root}/bin:{os.environ['PATH']}")
    monkeypatch.setenv("HOME", str(lab.root))

    def log_in(*lines, **more):
        (lab.root / "included").write_text("\n".join([*lines, "GlobalKnownHostsFile /dev/null", ""]))
        profile = {**lab.machine["remote_profile"], "known_hosts_file": str(lab.root / "known"), **more}
        with contextlib.closing(lab.load_machine(remote_profile=profile)) as machine:
            return machine.context.execute("echo in").text

    return log_in


@pytest.mark.parametrize("value", ["yes", "ask"])
def test_an_unknown_host_is_refused_if_the_ssh_config_says_so_unless_a_policy_is_given(lab, log_in, value):
    with pytest.raises(RemoteError, match=r"(?i)host key verification failed"):
        log_in(f"StrictHostKeyChecking {value}")
    assert not (lab.root / "known").exists()
    assert log_in(f"StrictHostKeyChecking {value}", host_key_policy="accept-new") == "in\n"
    assert log_in(f"StrictHostKeyChecking {value}") == "in\n"


def test_a_setting_for_another_host_does_not_count(log_in):
    assert log_in("Host elsewhere", "StrictHostKeyChecking yes", "Host *") == "in\n"


def test_a_key_that_the_system_knows_otherwise_or_has_revoked_is_refused(lab, log_in):
    host, kind, key, *_ = Path(services.cluster()["CLUSTER_SSH_KNOWN_HOSTS"]).read_text().split()
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", lab.root / "other"], check=True)
    for line in (f"{host} {(lab.root / 'other.pub').read_text()}", f"@revoked * {kind} {key}\n"):
        (lab.root / "global").write_text(line)
        with pytest.raises(RemoteError, match=r"(?i)changed|revoked"):
            log_in(f"GlobalKnownHostsFile {lab.root}/global")


@pytest.mark.parametrize("file", ["list", "krl"])
def test_a_key_in_revoked_host_keys_is_refused_and_another_is_not(lab, log_in, file):
    _, kind, key, *_ = Path(services.cluster()["CLUSTER_SSH_KNOWN_HOSTS"]).read_text().split()
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", lab.root / "other"], check=True)

    def with_revoked(text):
        (lab.root / "list").write_text(text)
        subprocess.run(["ssh-keygen", "-q", "-k", "-f", lab.root / "krl", lab.root / "list"], check=True)
        return log_in(f"RevokedHostKeys {lab.root / file}", "HashKnownHosts yes")

    assert with_revoked((lab.root / "other.pub").read_text()) == "in\n"
    assert "127.0.0.1" not in (lab.root / "known").read_text()
    with pytest.raises(RemoteError, match=r"(?i)revoked|verification failed"):
        with_revoked(f"{kind} {key}\n")
