"""Both transports against the real sshd; passwords and one-time codes against a stand-in."""

import contextlib
import logging
import os
import random
import shutil
import subprocess
import threading
import time

import pytest

from dispatcher import ConfigError, DispatcherError, RemoteError, Task
from dispatcher.contexts.ssh import paramiko_transport
from dispatcher.contexts.ssh.context import SSHContext
from dispatcher.contexts.transfer import LARGE
from tests.backends.shell_and_slurm import configure
from tests.standins import ssh_server
from tests.support import services
from tests.support.relay import Relay
from tests.support.waiting import until


@pytest.fixture(params=["openssh", "paramiko"])
def ssh(lab, request):
    configure(lab, "Shell", "SSH", request.param)
    lab.profile = lab.machine["remote_profile"]
    lab.profile["known_hosts_file"] = str(lab.root / "known hosts")
    return lab


@pytest.fixture
def relay(ssh):
    with contextlib.closing(Relay(ssh.profile["port"])) as made:
        ssh.profile["port"] = made.port
        yield made


@pytest.fixture
def round_trips(monkeypatch):
    calls, call = [], SSHContext._call
    monkeypatch.setattr(
        SSHContext, "_call", lambda self, script, *rest: calls.append(script) or call(self, script, *rest)
    )
    return calls


def whoami(lab, **profile):
    with contextlib.closing(lab.load_machine(remote_profile={**lab.profile, **profile})) as machine:
        return machine.context.execute("whoami").text.strip()


def new_key(lab, passphrase=""):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", passphrase, "-f", lab.root / "key"], check=True)
    return str(lab.root / "key")


def test_a_new_host_is_remembered_and_a_changed_key_is_refused_at_once(ssh):
    with pytest.raises(RemoteError, match=r"(?i)host key verification failed"):
        whoami(ssh, host_key_policy="strict")
    assert whoami(ssh) == whoami(ssh, host_key_policy="strict") == "dispatcher"
    with open(new_key(ssh) + ".pub") as other:
        (ssh.root / "known hosts").write_text(f"[127.0.0.1]:{ssh.profile['port']} {other.read()}")
    with pytest.raises(RemoteError, match="has changed") as caught:
        ssh.run(ssh.tasks(1))
    assert type(caught.value) is RemoteError
    assert whoami(ssh, host_key_policy="ignore") == "dispatcher"


def test_wrong_credentials_fail_at_once(ssh):
    ssh.profile["key_filename"] = new_key(ssh)
    with pytest.raises(RemoteError, match=r"(?i)permission denied"):
        ssh.run(ssh.tasks(1))
    with pytest.raises(FileNotFoundError, match="key_filename"):
        whoami(ssh, key_filename="no-such-key")


def test_a_passphrase_opens_the_key(lab):
    lab.profile = configure(lab, "Shell", "SSH", "auto").machine["remote_profile"]
    key = shutil.copy(lab.profile["key_filename"], lab.root / "key")
    subprocess.run(
        ["ssh-keygen", "-q", "-p", "-P", "", "-N", "open sesame", "-f", key], check=True, capture_output=True
    )
    assert whoami(lab, key_filename=str(key), passphrase="open sesame") == "dispatcher"
    with pytest.raises(ConfigError, match="passphrase"):
        whoami(lab, key_filename=str(key), passphrase="wrong")


@pytest.fixture
def ssh_config(ssh, monkeypatch):
    """OpenSSH finds the user's home through the password file, so a wrapper points it at this one."""
    (ssh.root / ".ssh").mkdir()
    real, given = shutil.which("ssh"), services.ssh_profile()
    wrapper = ssh.root / ".ssh/ssh"
    wrapper.write_text(f'#!/bin/sh\nexec {real} -F {ssh.root}/.ssh/config "$@"\n')
    wrapper.chmod(0o755)
    monkeypatch.setenv("HOME", str(ssh.root))
    monkeypatch.setenv("PATH", f"{wrapper.parent}:{os.environ['PATH']}")
    (ssh.root / ".ssh/config").write_text(
        "Host behind\n ProxyJump jump\n"
        f"Host mine\n ControlPath {ssh.root}/master\n IdentitiesOnly yes\n"
        f"Host *\n HostName 127.0.0.1\n Port {given['port']}\n User {given['username']}\n"
        f" UserKnownHostsFile {given['known_hosts_file']}\n"
        f"Host jump behind\n IdentityFile {given['key_filename']}\n"
    )
    ssh.profile = {"transport": ssh.profile["transport"]}
    return ssh


@pytest.mark.parametrize(
    "profile",
    [{"hostname": "jump"}, {"hostname": "behind"}, {"hostname": "jump", "proxy_command": "ssh -W %h:%p jump"}],
)
def test_aliases_and_jump_hosts_work_as_in_ssh(ssh_config, profile):
    assert whoami(ssh_config, **profile) == "dispatcher"


@pytest.mark.parametrize("ssh", ["openssh"], indirect=True)
def test_a_master_connection_that_the_user_opened_is_used_and_left_open(ssh_config):
    with subprocess.Popen(["ssh", "-MN", "-i", services.ssh_profile()["key_filename"], "mine"]) as master:
        try:
            until((ssh_config.root / "master").exists)
            assert whoami(ssh_config, hostname="mine") == "dispatcher"
            assert master.poll() is None
        finally:
            master.kill()


def test_remote_root_expands_on_the_host_and_its_parents_are_made_only_if_asked(ssh):
    machine = {"remote_root": f"${{UNSET:-{ssh.remote}}}/$USER/runs"}
    with pytest.raises(RemoteError, match="create_remote_root"):
        ssh.run(ssh.tasks(1), machine=machine)
    ssh.run(ssh.tasks(1), machine={**machine, "create_remote_root": True, "clean_asynchronously": True})
    until(lambda: not os.listdir(ssh.remote / "dispatcher/runs"))
    with contextlib.closing(ssh.load_machine(remote_root="~/x")) as loaded:
        assert loaded.context._ask()[0] == os.path.expanduser("~dispatcher/x")


def test_an_outage_is_waited_out_with_one_warning(ssh, relay, caplog):
    caplog.set_level(logging.INFO)

    def outage():
        ssh.wait_for("t0")
        relay.refusing = True
        relay.cut()
        ssh.open()
        until(lambda: relay.refused >= 3)
        relay.refusing = False

    threading.Thread(target=outage).start()
    ssh.run(ssh.tasks(1, ssh.gate()))
    assert (ssh.ran(), relay.refused >= 3) == ({"t0": 1}, True)
    assert (caplog.text.count("trying again"), caplog.text.count("back to normal")) == (1, 1)


@pytest.mark.parametrize("direction", ["up", "down"])
def test_after_a_broken_transfer_whole_files_are_not_sent_again(ssh, relay, direction):
    contents = {name: random.Random(name).randbytes(LARGE) for name in "ab"}
    for name, content in contents.items():
        ssh.write(f"t/{name}", content)
    relay.cut_at[direction] = 1.9 * LARGE
    sizes, done = set(), threading.Event()

    def watch():
        while not done.wait(0.002):
            sizes.update(path.stat().st_size for path in (ssh.work / "t").glob("*.out"))

    threading.Thread(target=watch).start()
    try:
        ssh.run([Task("cp a a.out; cp b b.out", "t", ["a", "b"], ["*.out"])])
    finally:
        done.set()
    assert not relay.cut_at and relay.moved[direction] < 3.2 * LARGE
    assert sizes <= {LARGE}
    assert {name: (ssh.work / f"t/{name}.out").read_bytes() for name in "ab"} == contents


@pytest.mark.parametrize("ssh", ["openssh"], indirect=True)
@pytest.mark.parametrize("size", [1 << 20, LARGE])
def test_an_input_linked_into_many_folders_is_read_once_and_sent_once(ssh, relay, size, monkeypatch):
    from dispatcher.engine.ledger import digests as hashing

    digests, digest = [], hashing.digest_of_file
    monkeypatch.setattr(hashing, "digest_of_file", lambda path: digests.append(path) or digest(path))
    model = ssh.write("model", random.Random(0).randbytes(size))
    for i in range(10):
        os.symlink(model, ssh.write(f"t{i}/x").with_name("model"))
    time.sleep(0.05)  # A file that is younger than a tick of its clock is read every time.
    ssh.run(
        [Task("wc -c <model >out; echo >>model", f"t{i}", ["model"], ["out"]) for i in range(10)], {"group_size": 0}
    )
    assert {ssh.read(f"t{i}/out") for i in range(10)} == {f"{size}\n"}
    assert len(digests) == 1
    assert size < relay.moved["up"] < 1.5 * size


@pytest.mark.parametrize("ssh", ["openssh"], indirect=True)
@pytest.mark.parametrize(("compress", "chunk"), [(True, 0), (False, 0), (False, 1_500_000)])
def test_compression_is_used_where_it_pays_and_downloads_can_come_in_parts(ssh, relay, round_trips, compress, chunk):
    ssh.profile.update(tar_compress=compress, archive_chunk_size=chunk)
    ssh.write("t0/in", "1.0 2.0 3.0\n" * 350_000)
    ssh.run(ssh.tasks(1))
    assert ssh.read("t0/out") == ssh.read("t0/in")
    assert [moved < 2_000_000 for moved in relay.moved.values()] == [compress] * 2
    assert sum(script.endswith(f"head -c {chunk}") for script in round_trips) == (3 if chunk else 0)


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("ssh", ["openssh"], indirect=True)
def test_50000_outputs_come_home_although_the_driver_is_killed_while_they_travel(ssh):
    task = Task(
        f"{ssh.note('t')}; seq -f a-rather-long-name-for-one-of-many-outputs-%g 50000 | xargs touch", "t", [], ["a-*"]
    )
    driver = ssh.drive(ssh.file([task]))
    until(lambda: (ssh.work / "t").exists())
    driver.kill()
    driver.wait()
    assert len(os.listdir(ssh.work / "t")) < 50_000
    ssh.run([task])
    assert (len(os.listdir(ssh.work / "t")), ssh.ran()) == (50_000, {"t": 1})


@pytest.mark.parametrize("context", ["Local", "SSH"])
def test_a_full_remote_disk_is_named_and_the_next_run_carries_on(lab, context):
    configure(lab, "Shell", context)
    mount = ["mount", "-t", "tmpfs", "-o", "size=256k,mode=777", "tmpfs", lab.remote]
    services.need(subprocess.run(mount, capture_output=True).returncode == 0, "mounting a small tmpfs needs root")
    try:
        lab.write("t0/in", random.Random(0).randbytes(400_000))
        with pytest.raises(DispatcherError, match=f"(?s){lab.remote}.* is full"):
            lab.run(lab.tasks(1))
        subprocess.run(["mount", "-o", "remount,size=4m", lab.remote], check=True)
        lab.run(lab.tasks(1))
        assert ((lab.work / "t0/out").stat().st_size, lab.ran()) == (400_000, {"t0": 1})
    finally:
        subprocess.run(["umount", "--lazy", lab.remote], check=True)


@pytest.mark.parametrize("ssh", ["openssh"], indirect=True)
def test_round_trips_do_not_grow_with_the_jobs(ssh, relay, round_trips):
    """2,000 jobs in flight on Slurm: one submit, and two round trips for each poll."""
    from dispatcher.engine.commands import control
    from dispatcher.record.record import records_in

    ssh.machine["batch_type"] = "Slurm"
    tasks = [Task("true", f"t{i}") for i in range(2000)]
    try:
        ssh.run(tasks, {"custom_flags": ["#SBATCH --hold"]}, exit_on_submit=True, check_interval=300)
        assert sum("sbatch" in script for script in round_trips) <= 2
        assert (len(round_trips) < 20, relay.connections) == (True, 1)
        with (
            contextlib.closing(ssh.load_machine()) as machine,
            control.attached(*records_in(ssh.work), machine, lock=False) as driver,
        ):
            driver.site.observer.look()
            round_trips.clear()
            driver.site.observer.look()
            assert ["squeue" in script for script in round_trips] == [True, False]
            assert {attempt.reason for attempt in driver.state.live.values()} == {"PENDING (JobHeldUser)"}
    finally:
        subprocess.run(["scancel", *{attempt.id.partition("_")[0] for attempt in ssh.state.live.values()}], check=True)


def with_password(lab, server, **more):
    profile = {"hostname": "127.0.0.1", "port": server.port, "username": "me", "password": ssh_server.PASSWORD}
    profile.update(look_for_keys=False, known_hosts_file=str(lab.root / "known"), **more)
    lab.machine.update(context_type="SSH", remote_profile=profile)
    return profile


def test_a_password_is_written_nowhere_and_later_commands_take_it_from_the_environment(lab, caplog):
    caplog.set_level(logging.DEBUG, "dispatcher")
    with contextlib.closing(ssh_server.Server()) as server:
        profile = with_password(lab, server, execute_command="true hello")
        done = lab.run(lab.tasks(1, lab.gate()), exit_on_submit=True)
        written = [path.read_text() for path in lab.root.rglob("*") if path.is_file()]
        shown = [caplog.text, repr(done), repr(done.machine), str(done.serialize()), *server.commands]
        assert ssh_server.PASSWORD not in "".join(written + shown)
        assert (server.commands.count("true hello"), lab.record.path.stat().st_mode & 0o777) == (1, 0o600)
        assert "DISPATCHER_PASSWORD" in lab.cli("resume", "work", status=2, stdin=subprocess.DEVNULL).stderr
        lab.open()
        lab.cli("resume", "work", env={**os.environ, "DISPATCHER_PASSWORD": ssh_server.PASSWORD})
        assert lab.read("t0/out") == "t0"
        profile["password"] = "wrong"
        with pytest.raises(RemoteError, match="permission denied"):
            lab.run(lab.tasks(2))


def test_a_run_logs_in_once_and_a_reconnect_waits_for_a_fresh_code(lab, monkeypatch):
    monkeypatch.setattr(paramiko_transport, "CODE_PERIOD", 3)
    with contextlib.closing(ssh_server.Server(code_period=3)) as server:
        with_password(lab, server, totp_secret=ssh_server.SEED.lower())
        lab.run(lab.tasks(2))
        assert server.logins == 1
        with contextlib.closing(lab.load_machine()) as machine:
            assert machine.context.execute("echo 1").text == "1\n"
            server.drop()
            until(lambda: not machine.context._transport._connection.is_active())
            assert machine.context.execute("echo 2").text == "2\n"
        assert server.logins == 3


@pytest.mark.parametrize(
    ("site", "password_first"), [*((site, False) for site in ssh_server.PROMPTS), ("google-authenticator", True)]
)
def test_each_sites_prompts_are_answered_with_no_failed_try(lab, monkeypatch, site, password_first):
    forever = 10**10
    monkeypatch.setattr(paramiko_transport, "CODE_PERIOD", forever)
    monkeypatch.setattr(time, "sleep", lambda seconds, sleep=time.sleep: sleep(min(seconds, 1)))  # For a fresh code.
    with contextlib.closing(ssh_server.Server(forever, site, password_first)) as server:
        lab.profile = with_password(lab, server, totp_secret=ssh_server.SEED)
        assert whoami(lab)
        assert (server.logins, server.refusals) == (1, 0)


@pytest.mark.parametrize("ssh", ["openssh"], indirect=True)
def test_logs_come_home_with_no_round_trips_of_their_own(ssh, round_trips):
    tasks = [Task(f"echo line {n}; echo 1 >out", f"t{n}", backward_files=["out"]) for n in range(200)]
    ssh.run(tasks, {"group_size": 0}, exit_on_submit=True)
    until(lambda: ssh.finished() == len(tasks))
    round_trips.clear()
    ssh.run(tasks, {"group_size": 0})
    assert len(round_trips) < 25
    assert b"".join(ssh.record.logs("t199")) == b"line 199\n"
