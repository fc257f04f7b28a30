"""A refusal stops the run and an outage does not, with real servers as the host and the jump host."""

import contextlib
import os
import re
import shutil
import socket
import subprocess

import pytest

from dispatcher import RemoteError
from dispatcher.contexts.ssh import proxies
from dispatcher.errors import TryLaterError
from tests.backends.shell_and_slurm import configure
from tests.support import sshd
from tests.support.relay import Relay

ROUTES = ["ProxyJump jump", "ProxyCommand ssh -W %h:%p jump", "ProxyCommand ssh -q -W %h:%p jump"]


class Site:
    """The servers `host` and `jump`, and a quiet ssh config that names them."""

    def __init__(self, lab, stack):
        self.lab, self._stack, self._config = lab, stack, lab.root / ".ssh/config"
        self._config.parent.mkdir()
        self._config.write_text("")
        self.wrap_ssh(f'exec {shutil.which("ssh")} -F {self._config} "$@"')

    def wrap_ssh(self, script):
        wrapper = self._config.with_name("ssh")
        wrapper.write_text(f"#!/bin/sh\n{script}\n")
        wrapper.chmod(0o755)

    def start(self, name, *settings):
        (self.lab.root / name).mkdir()
        given = self._stack.enter_context(sshd.running(self.lab.root / name, "LogLevel VERBOSE", *settings))
        self.configure(name, f"Port {given['port']}", f"User {given['username']}", "HostName 127.0.0.1")
        self.configure(name, f"IdentityFile {given['key_filename']}", f"UserKnownHostsFile {given['known_hosts_file']}")
        self.configure(name, "IdentitiesOnly yes", "StrictHostKeyChecking accept-new", "LogLevel QUIET")
        return given

    def configure(self, name, *lines):
        """These come first, and so win."""
        self._config.write_text("\n".join([f"Host {name}", *lines, self._config.read_text()]))

    def connections(self, name):
        return (self.lab.root / name / "sshd.log").read_text().count("Connection from")

    def context(self, **profile):
        profile = {**self.lab.machine["remote_profile"], **profile}
        return self._stack.enter_context(contextlib.closing(self.lab.load_machine(remote_profile=profile))).context

    def refusal(self, context=None):
        with pytest.raises(RemoteError) as caught:
            (context or self.context()).execute("true")
        assert not isinstance(caught.value, TryLaterError)
        return str(caught.value)


@pytest.fixture(params=["openssh", "paramiko"])
def site(lab, request, monkeypatch):
    configure(lab, "Shell", "SSH")
    lab.machine["remote_profile"] = {"hostname": "host", "transport": request.param}
    with contextlib.ExitStack() as stack:
        made = Site(lab, stack)
        monkeypatch.setenv("HOME", str(lab.root))
        monkeypatch.setenv("PATH", f"{lab.root / '.ssh'}:{os.environ['PATH']}")
        monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
        yield made


@pytest.fixture
def closed_port():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield closed.getsockname()[1]


@pytest.mark.parametrize("route", ROUTES)
def test_a_jump_host_that_refuses_the_login_is_tried_once(site, route):
    site.start("host")
    site.start("jump", "DenyUsers *")
    site.configure("host", route)
    with pytest.raises(RemoteError, match=r"(?s)127.0.0.1: Permission denied.*`ssh host true`") as caught:
        site.lab.run(site.lab.tasks(1), machine={"outage_timeout": 2})
    assert ("gave up" in str(caught.value), site.connections("jump")) == (False, 1)


def test_a_jump_host_that_stops_taking_the_key_is_no_outage_either(site):
    site.start("host")
    given = site.start("jump")
    site.configure("host", f"ProxyJump {given['username']}@jump:{given['port']}")
    context = site.context()
    assert context.execute("echo in").text == "in\n"
    context.close()
    site.configure("jump", "PubkeyAuthentication no")
    assert "Permission denied" in site.refusal(context)


def test_a_jump_host_that_forwards_nothing_says_so(site):
    site.start("host")
    site.start("jump", "AllowTcpForwarding no")
    site.configure("host", ROUTES[0])
    assert "administratively prohibited" in site.refusal()


@pytest.mark.parametrize("down", ["jump", "host"])
def test_a_host_or_jump_host_that_is_down_is_an_outage(site, closed_port, down):
    site.start("host")
    site.start("jump", f"Banner {site.lab.write('banner', 'Authorised users only')}")
    site.configure("host", ROUTES[0])
    site.configure(down, f"Port {closed_port}")
    with pytest.raises(TryLaterError, match="Connection refused"):
        site.context().execute("true")


@pytest.mark.parametrize("route", ["ProxyJump none", ROUTES[0]])
def test_a_host_that_drops_the_connection_is_an_outage(site, route):
    site.start("jump")
    with contextlib.closing(Relay(site.start("host")["port"])) as relay:
        relay.refusing = True
        site.configure("host", route, f"Port {relay.port}")
        with pytest.raises(TryLaterError):
            site.context().execute("true")


@pytest.mark.parametrize(
    ("command", "jump", "words"),
    [
        ("/usr/bin/ssh -qW %h:%p gate", None, "/usr/bin/ssh -o LogLevel=INFO -W %h:%p gate"),
        ("ssh gate -q nc -q 0 %h %p", None, "ssh -o LogLevel=INFO gate nc -q 0 %h %p"),
        ("nc -q 0 %h %p", "gate", "nc -q 0 %h %p"),
        (
            None,
            "a,b,me@lab@[::1]:2022",
            "ssh -o BatchMode=yes -o LogLevel=INFO -J a,b -l me@lab -p 2022 -W '[%h]:%p' -- ::1",
        ),
        ("none", None, ""),
    ],
)
def test_only_sshs_own_quiet_flag_is_taken_out_of_a_proxy(command, jump, words):
    assert proxies.command(command, jump).split() == words.split()


def test_a_proxy_command_that_is_not_installed_is_named(site):
    site.start("host")
    assert "no-such-proxy" in site.refusal(site.context(proxy_command="no-such-proxy %h %p"))


def test_unfamiliar_words_of_a_proxy_stop_a_first_login_and_are_waited_out_later(site):
    site.start("host")
    site.start("jump")
    script = site.lab.write("proxy", "exec ssh -W $1 jump")
    context = site.context(proxy_command=f"sh {script} %h:%p")
    assert context.execute("echo in").text == "in\n"
    context.close()
    script.write_text("echo 'the gateway says no' >&2; exit 1")
    with pytest.raises(TryLaterError, match="the gateway says no"):
        context.execute("true")
    assert "the gateway says no" in site.refusal(site.context(proxy_command=f"sh {script}"))


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("ForceCommand /usr/sbin/nologin", "This account is currently not available"),
        ("ForceCommand /bin/false", "status 1"),
        ("KexAlgorithms sntrup761x25519-sha512@openssh.com", "no matching|no acceptable"),
    ],
)
def test_a_host_that_will_run_nothing_says_why(site, setting, words):
    site.start("host", setting)
    site.configure("host", "KexAlgorithms curve25519-sha256")
    assert re.search(words, site.refusal())


def test_a_host_that_hangs_up_after_too_many_keys_has_refused_the_login(site):
    site.start("host", "MaxAuthTries 1")
    key = site.lab.root / "other"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    site.configure("host", f"IdentityFile {key}")
    assert "Too many authentication failures" in site.refusal()


@pytest.mark.parametrize("site", ["auto"], indirect=True)
@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("echo 'ssh: symbol lookup error: ssh: undefined symbol: EVP_KDF_ctrl' >&2; exit 127", "EVP_KDF_ctrl"),
        ("echo 'OpenSSL version mismatch. Built against 30000020, you have 30200010' >&2; exit 255", "30200010"),
        ("kill -ILL $$", "status 132"),
    ],
)
def test_an_ssh_that_cannot_start_is_named_with_what_to_do(site, script, words):
    site.wrap_ssh(script)
    said = site.refusal()
    assert words in said and "LD_LIBRARY_PATH" in said
