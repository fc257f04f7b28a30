"""Paramiko, for passwords, passphrases, one-time codes and machines without ssh."""

from __future__ import annotations

import base64
import contextlib
import fnmatch
import getpass
import os
import re
import shlex
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import paramiko
from cryptography.hazmat.primitives.hashes import SHA1
from cryptography.hazmat.primitives.twofactor.totp import TOTP

from dispatcher.config import secrets
from dispatcher.contexts.ssh import host_keys, proxies, refusals
from dispatcher.contexts.ssh.transport import STATUS_PATIENCE, Channel, NoSessionError, Transport
from dispatcher.contexts.ssh.witness import Witness
from dispatcher.contexts.transfer import BLOCK
from dispatcher.errors import ConfigError, DispatcherError, RemoteError, TryLaterError, UnknownOutcomeError

CODE_PERIOD = 30
_FAULTS = (OSError, EOFError, paramiko.SSHException)
_CODE_PROMPT = re.compile(r"verification|token|one.time|otp|code|(second|2nd|two).factor|\b(2fa|mfa)\b", re.I)
_AND_PASSWORD = re.compile(r"(password|\bpin|first factor) *(\+|&|and|plus|followed by)", re.I)
_ACCOUNT = re.compile(r"\S+@\S+|`.*'")  # A prompt may name it, and the name may have "code" in it.


class Paramiko(Transport):
    def __init__(self, profile: Mapping[str, Any]) -> None:
        super().__init__(profile["hostname"])
        self._profile = profile
        self._connection: paramiko.Transport | None = None
        self._lock = threading.Lock()
        # Paramiko sends a message a moment after it has seen that its channel is open, and a server gives a closed
        # channel's number to the next. So no channel is opened or closed in that moment.
        self._wire = threading.Lock()
        self._code_period = -1  # When the last one-time code was used; a server accepts each once.
        self._witness = Witness()

    def open(self, command: str, may_log_in: bool) -> Channel:
        try:
            with self._lock:
                if self._connection is None or not self._connection.is_active():
                    self._connection = self._log_in()
                    if self._profile["execute_command"]:
                        self._start(self._connection, self._profile["execute_command"]).status_event.wait(60)
                # One at a time: Paramiko keeps only the last refusal, for whichever thread asks first.
                return _Session(self._start(self._connection, command), self._wire)
        except DispatcherError:
            raise
        except paramiko.ChannelException:
            raise NoSessionError(f"{self._profile['hostname']} refuses one more session") from None
        except _FAULTS as error:
            self.close()
            said, words = self._witness.take_words(), str(error) or type(error).__name__
            is_telling = isinstance(error, (socket.gaierror, paramiko.ssh_exception.IncompatiblePeer))
            refusals.check(self._profile["hostname"], words if is_telling else said, self.sessions.has_worked)
            raise TryLaterError(refusals.failure(self._profile["hostname"], f"{said}\n{words}")) from None

    def _start(self, connection: paramiko.Transport, command: str) -> paramiko.Channel:
        with self._wire:
            channel = connection.open_session(window_size=16 * BLOCK, timeout=max(30, self._profile["timeout"]))
        alarm = threading.Timer(60, channel.close)  # exec_command has no time-out of its own.
        alarm.daemon = True
        alarm.start()
        try:
            channel.exec_command(command)
        finally:
            alarm.cancel()
        return channel

    def diagnose(self, said: str) -> DispatcherError:
        refusals.check(self._profile["hostname"], said, self.sessions.has_worked)
        return UnknownOutcomeError(refusals.failure(self._profile["hostname"], said))

    def close(self) -> None:
        with self._lock:
            if self._connection:
                self._connection.close()
            self._connection, self.sessions.is_connected = None, False

    def _log_in(self) -> paramiko.Transport:
        config_file = os.path.expanduser("~/.ssh/config")
        config = paramiko.SSHConfig.from_path(config_file) if os.path.exists(config_file) else paramiko.SSHConfig()
        host = config.lookup(self._profile["hostname"])
        user = self._profile["username"] or host.get("user") or getpass.getuser()
        for last in (False, True):
            used = self._code_period
            if used == time.time() // CODE_PERIOD:
                time.sleep(CODE_PERIOD - time.time() % CODE_PERIOD)
            connection = self._connect(host, user)
            try:
                self._authenticate(connection, host, user)
                if connection.is_authenticated():
                    connection.set_keepalive(15)
                    self._witness.take_words()  # A jump host's greeting says nothing about a later fault.
                    return connection
                if not connection.is_active():
                    raise EOFError("the connection closed during the login")
            except BaseException:
                if banner := connection.auth_handler and connection.auth_handler.banner:  # PAM gives its reasons so.
                    self._witness.words.append(f"{os.fsdecode(banner)}\nConnection closed during the login")
                connection.close()
                raise
            connection.close()
            # A driver that was killed a moment ago may have spent this code, so try the next one.
            if last or self._code_period == used:
                break
        said = f"{self._witness.take_words()}\npermission denied for {user}; check the credentials"
        raise RemoteError(refusals.failure(host["hostname"], said))

    def _connect(self, host: Mapping[str, Any], user: str) -> paramiko.Transport:
        name, timeout = host["hostname"], self._profile["timeout"]
        port = self._profile["port"] if self._profile["port"] != 22 else int(host.get("port", 22))
        proxy = proxies.command(self._profile["proxy_command"] or host.get("proxycommand"), host.get("proxyjump"))
        self._witness = Witness()
        if proxy:
            tokens = {"h": name, "p": str(port), "r": user, "n": self._profile["hostname"], "%": "%"}
            link = self._witness.start_proxy(re.sub(r"%([hprn%])", lambda token: tokens[token[1]], proxy))
        else:
            link = socket.create_connection((name, port), timeout)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection = paramiko.Transport(link)
        connection.logger = self._witness
        try:
            self._verify(connection, name if port == 22 else f"[{name}]:{port}", host)
        except BaseException:
            connection.close()
            raise
        return connection

    def _verify(self, connection: paramiko.Transport, name: str, host: Mapping[str, Any]) -> None:
        config = host_keys.config_of(self._profile)  # Paramiko reads neither included files nor the system's.
        is_strict = host.get("stricthostkeychecking", "").lower() in ("yes", "true", "ask") or host_keys.is_strict(
            config
        )
        policy = self._profile["host_key_policy"] or ("strict" if is_strict else "accept-new")
        own = host.get("userknownhostsfile", "~/.ssh/known_hosts").split()
        others = [*own[1:], *host_keys.setting(config, "userknownhostsfile").split()]
        files = [self._profile["known_hosts_file"]] if self._profile["known_hosts_file"] else [own[0], *others]
        files = [
            os.path.expanduser(each) for each in (*files, *host_keys.setting(config, "globalknownhostsfile").split())
        ]
        name, file = host.get("hostkeyalias") or host_keys.setting(config, "hostkeyalias") or name, files[0]
        known = [key for each in files for key in _known_keys(each, name)] if policy != "ignore" else []
        # Ask for a kind of key that we know, or an unchanged host would look changed.
        kinds = {key.get_name() for key in known}
        kinds |= {"rsa-sha2-512", "rsa-sha2-256"} if "ssh-rsa" in kinds else set()
        options = connection.get_security_options()
        options.key_types = sorted(options.key_types, key=lambda kind: kind not in kinds)
        connection.start_client(timeout=max(15, self._profile["timeout"]))
        key = connection.get_remote_server_key()
        is_marked = any(key in _known_keys(each, name, "@revoked") for each in files)
        if policy != "ignore" and (is_marked or host_keys.is_revoked(config, f"{key.get_name()} {key.get_base64()}")):
            raise RemoteError(f"the host key of {name}, {key.fingerprint}, is marked as revoked")
        if policy == "ignore" or key in known:
            return
        if known:
            raise RemoteError(
                f"the host key of {name} has changed, and is now {key.fingerprint}. "
                f"If that is expected: ssh-keygen -f {shlex.quote(file)} -R {shlex.quote(name)}"
            )
        if policy == "strict":
            raise RemoteError(f"host key verification failed: {name} is not in {file}")
        os.makedirs(os.path.dirname(file) or ".", 0o700, exist_ok=True)
        if host_keys.setting(config, "hashknownhosts") == "yes":
            name = paramiko.HostKeys.hash_host(name)
        with open(file, "a", encoding="utf-8") as hosts:
            hosts.write(f"\n{name} {key.get_name()} {key.get_base64()}\n")

    def _authenticate(self, connection: paramiko.Transport, host: Mapping[str, Any], user: str) -> None:
        """Offer all we have: a server may want a key or a password first, and then a code."""
        password = secrets.reveal(self._profile, "password")
        for key in self._keys(host):
            with contextlib.suppress(paramiko.AuthenticationException):
                connection.auth_publickey(user, key)
                break

        def by_password() -> object:
            return connection.auth_password(user, password or "", fallback=False)

        def by_prompts() -> object:
            return connection.auth_interactive(
                user, lambda _title, _text, prompts: [self._answer(text, password) for text, _ in prompts]
            )

        # Where a code is due, the password alone would count as a failed login.
        has_prompted = self._profile["totp_secret"] and _offer(connection, by_prompts)
        if password:
            _offer(connection, by_password)
            if not has_prompted:
                _offer(connection, by_prompts)

    def _answer(self, prompt: str, password: str | None) -> str:
        seed = secrets.reveal(self._profile, "totp_secret")
        if not seed or not _CODE_PROMPT.search(_ACCOUNT.sub("", prompt)):
            return password or ""
        return (password if password and _AND_PASSWORD.search(prompt) else "") + self._code(seed)

    def _code(self, seed: str) -> str:
        now = int(time.time())
        self._code_period = now // CODE_PERIOD
        seed = seed.replace(" ", "").upper().rstrip("=")
        key = base64.b32decode(seed + "=" * (-len(seed) % 8))
        return TOTP(key, 6, SHA1(), CODE_PERIOD, enforce_key_length=False).generate(now).decode()

    def _keys(self, host: Mapping[str, Any]) -> Iterator[paramiko.PKey]:
        passphrase = secrets.reveal(self._profile, "passphrase")
        if named := self._profile["key_filename"]:
            key = _load_key(named, passphrase)
            if key is None:
                raise ConfigError(f"cannot load the key {named}: is remote_profile.passphrase right?")
            yield key
        elif self._profile["look_for_keys"]:
            usual = [f"~/.ssh/id_{kind}" for kind in ("rsa", "ecdsa", "ed25519")]
            yield from filter(None, (_load_key(file, passphrase) for file in host.get("identityfile", usual)))
            with contextlib.closing(paramiko.Agent()) as agent:
                yield from agent.get_keys()


class _Session(Channel):
    def __init__(self, channel: paramiko.Channel, wire: threading.Lock) -> None:
        self._channel, self._wire = channel, wire
        self._stderr = b""
        channel.settimeout(1)

    def receive(self) -> bytes | None:
        self._drain()
        try:
            return self._channel.recv(BLOCK)
        except TimeoutError:
            return None

    def _drain(self) -> None:
        while self._channel.recv_stderr_ready():
            self._stderr = (self._stderr + self._channel.recv_stderr(BLOCK))[-BLOCK:]

    def send(self, data: bytes) -> None:
        done = 0
        while done < len(data):
            with contextlib.suppress(TimeoutError):
                self._channel.send(b"")  # This waits for room, and holds up no other session.
                with self._wire:
                    sent = self._channel.send(data[done : done + 32704])
                if not sent:
                    raise EOFError
                done += sent

    def end_input(self) -> None:
        with self._wire:
            self._channel.shutdown_write()

    def exit_status(self) -> int | None:
        self._channel.status_event.wait(STATUS_PATIENCE)
        return self._channel.exit_status if self._channel.exit_status >= 0 else None

    def close(self) -> str:
        self._drain()
        with contextlib.suppress(*_FAULTS), self._wire:
            self._channel.close()
        return self._stderr.decode(errors="replace")


def _offer(connection: paramiko.Transport, way: Callable[[], object]) -> bool:
    """Try one way to log in, if there is still need. False if the server does not take it at this point."""
    if connection.is_authenticated():
        return True
    try:
        way()
    except paramiko.BadAuthenticationType:
        return False
    except paramiko.AuthenticationException as error:
        if "timeout" in str(error):  # Nobody has said no.
            raise TimeoutError(str(error)) from None
    return True


def _load_key(file: str, passphrase: str | None) -> paramiko.PKey | None:
    secret: Any
    for secret in dict.fromkeys([passphrase.encode() if passphrase else None, None]):
        with contextlib.suppress(OSError, ValueError, TypeError, paramiko.SSHException, paramiko.pkey.UnknownKeyType):
            return paramiko.PKey.from_path(os.path.expanduser(file), secret)
    return None


def _known_keys(file: str, name: str, marker: str = "") -> list[paramiko.PKey]:
    """Line by line, since one entry that Paramiko cannot read must not hide the others."""
    keys = []
    with contextlib.suppress(FileNotFoundError), open(file, encoding="utf-8", errors="replace") as lines:
        for line in (each.removeprefix(marker).lstrip() for each in lines if each.startswith(marker)):
            with contextlib.suppress(ValueError, paramiko.SSHException, paramiko.hostkeys.InvalidHostKey):
                entry = None if line.startswith(("#", "@")) else paramiko.hostkeys.HostKeyEntry.from_line(line.strip())
                if entry and entry.key and any(_is_host(each, name) for each in entry.hostnames):
                    keys.append(entry.key)
    return keys


def _is_host(pattern: str, name: str) -> bool:
    if pattern.startswith("|1|"):
        return pattern == paramiko.HostKeys.hash_host(name, pattern)
    return fnmatch.fnmatchcase(name, pattern.replace("[", "[[]"))
