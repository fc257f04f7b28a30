"""Real servers with the limits, shells, tools and languages of odd login nodes."""

import contextlib
import os
import random
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from dispatcher import RemoteError, Resources, Submission, Task
from dispatcher.contexts.transfer import LARGE
from dispatcher.model import Run
from tests.backends.shell_and_slurm import configure
from tests.support import services, sshd
from tests.support.waiting import until

both_transports = pytest.mark.parametrize("transport", ["openssh", "paramiko"])


@pytest.fixture
def node(lab):
    """Call it with lines for sshd's config."""
    with contextlib.ExitStack() as stack:

        def start(*settings, **profile):
            configure(lab, "Shell", "SSH")
            lab.machine["remote_profile"] = {**stack.enter_context(sshd.running(lab.root, *settings)), **profile}
            return lab

        yield start


def program(name):
    found = shutil.which(name)
    services.need(found, f"install {name} with `sudo tests/services/programs up`")
    return found


def wrap_ssh(lab, monkeypatch, config="", before=""):
    (lab.root / "bin").mkdir()
    (lab.root / "ssh_config").write_text(config)
    (lab.root / "bin/ssh").write_text(f'#!/bin/bash\n{before}\nexec {program("ssh")} -F {lab.root}/ssh_config "$@"\n')
    (lab.root / "bin/ssh").chmod(0o755)
    monkeypatch.setenv("PATH", f"{lab.root / 'bin'}:{os.environ['PATH']}")


def logins(lab):
    return (lab.root / "sshd.log").read_text().count("Accepted publickey")


def notes(lab):
    with contextlib.closing(lab.load_machine()) as machine:
        return " ".join([*machine.context.site_notes(), *machine.site_notes(Resources())])


def moves_files_both_ways(lab):
    contents = {"large": random.Random(0).randbytes(LARGE), "数据 é": b"1", "d/e/f": b"2", "back\\slash\n": b"3"}
    contents |= dict.fromkeys(["twin", "d/other 'twin'" + "x" * 120], random.Random(1).randbytes(3000))
    for name, content in contents.items():
        os.utime(lab.write(f"t/in/{name}", content), (1e9, 1e9))
    command = "[ $(date -r in/large +%s) = 1000000000 ] && cp -r in out && mkdir out/empty"
    lab.run([Task(command, "t", ["in"], ["out"]), *lab.tasks(3)], machine={"retry_count": 0, "outage_timeout": 0})
    assert {name: (lab.work / "t/out" / name).read_bytes() for name in contents} == contents
    assert (lab.work / "t/out/empty").is_dir()
    assert not os.listdir(lab.remote)


@both_transports
def test_one_session_for_each_connection_is_enough(node, transport):
    lab = node("MaxSessions 1", transport=transport)
    moves_files_both_ways(lab)
    assert logins(lab) == 1
    assert "one session for each connection" in notes(lab)


def test_a_users_master_with_one_session_causes_no_failed_login(node, monkeypatch):
    lab = node("MaxSessions 1", "LogLevel VERBOSE", look_for_keys=False)
    profile = lab.machine["remote_profile"]
    wrap_ssh(lab, monkeypatch, f"ControlPath {lab.root}/%C\nUserKnownHostsFile {lab.root}/known_hosts\n")
    login = ["-i", profile.pop("key_filename"), "-p", str(profile["port"]), "-l", profile["username"]]
    with subprocess.Popen(["ssh", "-MN", "-oStrictHostKeyChecking=no", *login, "127.0.0.1"]) as master:
        try:
            until(lambda: any(path.is_socket() for path in lab.root.iterdir()))
            moves_files_both_ways(lab)
        finally:
            master.terminate()
    assert (lab.root / "sshd.log").read_text().count("Connection from") == 1


@both_transports
def test_many_submissions_share_one_connection_without_an_outage(node, transport):
    lab = node(transport=transport)
    machine = lab.load_machine(outage_timeout=0)

    def run(number):
        task = Task(f"echo {number} >out", "t", backward_files=["out"])
        Submission(lab.work / str(number), machine, task_list=[task]).run_submission(check_interval=1)
        return int(lab.read(f"{number}/t/out"))

    with contextlib.closing(machine), ThreadPoolExecutor(25) as pool:
        assert list(pool.map(run, range(25))) == list(range(25))
    assert logins(lab) == 1


def test_many_machines_do_not_all_log_in_at_once(node):
    lab = node("MaxStartups 5")

    def ask(_):
        with contextlib.closing(lab.load_machine()) as machine:
            return machine.context.execute("echo yes").text

    with ThreadPoolExecutor(16) as pool:
        assert set(pool.map(ask, range(16))) == {"yes\n"}


def test_a_quiet_config_does_not_hide_a_refused_login(node, monkeypatch):
    lab = node(username="nobody")
    wrap_ssh(lab, monkeypatch, "LogLevel QUIET\n")
    with pytest.raises(RemoteError, match="Permission denied") as caught:
        lab.run(lab.tasks(1))
    assert type(caught.value) is RemoteError


def test_an_ssh_without_accept_new_remembers_a_host_and_refuses_a_changed_key(node, monkeypatch):
    lab = node()
    as_in_7_4 = """case $* in
        *RemoteCommand*) echo 'command-line: line 0: Bad configuration option: remotecommand' >&2; exit 255 ;;
        *accept-new*) echo 'command-line line 0: unsupported option "accept-new".' >&2; exit 255 ;;
    esac"""
    wrap_ssh(lab, monkeypatch, before=as_in_7_4)
    lab.run(lab.tasks(1), machine={"outage_timeout": 0})
    profile = lab.machine["remote_profile"]
    assert (lab.root / "known_hosts").read_text()
    with open(profile["key_filename"] + ".pub") as other:
        (lab.root / "known_hosts").write_text(f"[127.0.0.1]:{profile['port']} {other.read()}")
    with pytest.raises(RemoteError, match="has changed"):
        lab.run(lab.tasks(2))


@pytest.mark.parametrize("shell", ["zsh", "tcsh", "fish"])
def test_any_login_shell_will_do(node, shell):
    moves_files_both_ways(node(f'ForceCommand exec {program(shell)} -c "$SSH_ORIGINAL_COMMAND"'))


def test_bsd_tar_will_do(node, lab):
    (lab.shared / "tar").symlink_to(program("bsdtar"))
    moves_files_both_ways(node(f"SetEnv PATH={lab.shared}:/usr/bin"))
    assert notes(lab) == ""


def test_busybox_will_do_and_check_says_what_it_lacks(node, lab):
    (lab.shared / "bash").symlink_to(program("bash"))
    subprocess.run([program("busybox"), "--install", "-s", lab.shared], check=True)
    moves_files_both_ways(node(f"SetEnv PATH={lab.shared}"))
    lab.run(
        [Task("touch $(printf '%0200d ' {1..1000})", "many", backward_files=["0*"])]
    )  # Too many for one call of tar.
    assert len(list(lab.work.glob("many/0*"))) == 1000
    (job,) = lab.run([lab.task("slow", lab.gate())], exit_on_submit=True).belonging_jobs
    with contextlib.closing(lab.load_machine()) as machine:
        assert job.job_id in [each.id for each in machine.queue()]
    assert "tar there is neither" in notes(lab) and "ps there" in notes(lab)
    lab.open()


@pytest.mark.parametrize("context", ["SSH", "Local"])
def test_replies_are_read_in_any_language_and_tasks_keep_theirs(node, lab, monkeypatch, context):
    subprocess.run([program("localedef"), "-i", "zh_CN", "-f", "UTF-8", lab.shared / "zh_CN.UTF-8"], check=True)
    language = {"LOCPATH": str(lab.shared), "LANG": "zh_CN.UTF-8"}
    if context == "SSH":
        node("SetEnv " + " ".join(f"{name}={value}" for name, value in language.items()))
    else:
        monkeypatch.delenv("LC_ALL", raising=False)
        for name, value in language.items():
            monkeypatch.setenv(name, value)
    lab.run([lab.task("t", command='echo "${LC_ALL-none} $(locale charmap)" >out')])
    assert lab.read("t/out") == "none UTF-8\n"
    names = [f"events/{number:060}" for number in range(4000)]
    with contextlib.closing(lab.load_machine()) as machine:
        assert machine.context.execute("locale charmap").text == "ANSI_X3.4-1968\n"
        machine.context.write(Run("r", lab.work), dict.fromkeys(names, b""))
        assert len(machine.context.read(Run("r", lab.work), dict.fromkeys(names, 0))) == 4000
