"""The system's ssh, with one shared connection. The user's ssh config applies."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import select
import stat
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from dispatcher.contexts.bash import run_bash
from dispatcher.contexts.ssh import host_keys, proxies, refusals
from dispatcher.contexts.ssh.host_keys import quietly
from dispatcher.contexts.ssh.transport import STATUS_PATIENCE, Channel, NoSessionError, ReconnectError, Transport
from dispatcher.contexts.transfer import BLOCK
from dispatcher.errors import DispatcherError, RemoteError, TryLaterError, UnknownOutcomeError
from dispatcher.helpers.disk import write_all

_NEW_HOST = re.compile(r"No \S+ host key is known")
_CHECKING = {"accept-new": "accept-new", "strict": "yes", "ignore": "no"}
_NO_MASTER = "dispatcher-has-no-master"
# If its master refuses a session or is gone, ssh logs in by itself, and a login that fails may count towards a ban.
_NO_LOGIN = {"ControlMaster": "no", "ControlPersist": "no", "ProxyCommand": f"sh -c 'echo {_NO_MASTER} >&2'"}
_OWN_FAULT = 255  # Any other status is the remote command's.
_CANNOT_START = (
    "An active conda environment or module may have put its libraries in LD_LIBRARY_PATH: take them out, "
    "install openssh in that environment, or set remote_profile.transport to 'paramiko'"
)


class OpenSSH(Transport):
    def __init__(self, profile: Mapping[str, Any]) -> None:
        super().__init__(profile["hostname"])
        self._profile, self._host = profile, profile["hostname"]
        self._settings = _settings(profile)
        self._socket: str | None = None
        self._sharing: dict[str, object] | None = None
        self._proxy = ""
        self._has_greeted = False
        self._may_add_host_key = self._adds_host_key = False
        self._lock = threading.Lock()

    def open(self, command: str, may_log_in: bool) -> Channel:
        with self._lock:
            if self._sharing is None:
                self._sharing = self._share()
            if not may_log_in or self._has_master_of_users():
                return _Process(self._command(_NO_LOGIN, command))
            once = {"StrictHostKeyChecking": "no"} if self._adds_host_key else {}
            self._adds_host_key = False
            proxy_log = f"{_socket_folder()}/{os.urandom(6).hex()}.log" if self._proxy else None
            if proxy_log:  # With ControlPersist, ssh discards a proxy's standard error.
                once["ProxyCommand"] = f"""/bin/sh -c 'exec 2>>{proxy_log}; exec "$@"' proxy {self._proxy}"""
            if self._profile["execute_command"] and not self._has_greeted:
                quietly(self._command(once, self._profile["execute_command"]))
            self._has_greeted = True
            return _Process(self._command(once, command), proxy_log)

    def _command(self, overriding: Mapping[str, object], *words: str, flags: Sequence[str] = ()) -> list[str]:
        settings = {**self._settings, **(self._sharing or {}), **overriding}
        options = [word for key, value in settings.items() if value for word in ("-o", f"{key}={value}")]
        user = ["-l", self._profile["username"]] if self._profile["username"] else []
        return ["ssh", *flags, *user, *options, "--", self._host, *words]

    def _has_master_of_users(self) -> bool:
        if self._socket or (self._profile["execute_command"] and not self._has_greeted):
            return False
        return "Master running" in quietly(self._command({}, flags=["-O", "check"]))

    def _share(self) -> dict[str, object]:
        """Use the master connection that the user's config names, or else a private one."""
        config = quietly(self._command({}, flags=["-G"]))
        if re.search("accept-new|remotecommand", config, re.I) and not re.search("^hostname ", config, re.M):
            self._do_without_new_options()
            config = quietly(self._command({}, flags=["-G"]))
        self._proxy = proxies.command(host_keys.setting(config, "proxycommand"), host_keys.setting(config, "proxyjump"))
        sharing: dict[str, object] = {"ControlMaster": "auto"}
        if re.search(r"^controlpersist no$", config, re.M) or "controlpersist" not in config:
            sharing["ControlPersist"] = 120
        if path := re.search(r"^controlpath (?!none$)(.*)", config, re.M):
            sharing["ControlPath"] = f'"{path[1]}"'  # As it is now: its %C would change with the ProxyCommand.
        else:
            sharing["ControlPath"] = self._socket = f"{_socket_folder()}/{os.urandom(6).hex()}"
        return sharing

    def _do_without_new_options(self) -> None:
        """Before OpenSSH 7.6, as on CentOS 7. A host's key is then added once ssh has said that it knows none."""
        self._settings["RemoteCommand"] = None
        if self._settings["StrictHostKeyChecking"] == "accept-new":
            self._settings["StrictHostKeyChecking"], self._may_add_host_key = "yes", True

    def diagnose(self, said: str) -> DispatcherError:
        if _NO_MASTER in said and "Session open refused" in said:
            return NoSessionError(f"{self._host} refuses one more session")
        self._has_greeted = False
        if _NO_MASTER in said:
            return ReconnectError(f"the connection to {self._host} has closed")
        if self._may_add_host_key and _NEW_HOST.search(said):
            self._may_add_host_key, self._adds_host_key = False, True
            return ReconnectError(f"the key of {self._host} is not known yet")
        if not refusals.names_an_outage(said):
            _check_that_ssh_starts()
        refusals.check(self._host, said, self.sessions.has_worked)
        error = TryLaterError if "connect to host" in said else UnknownOutcomeError
        return error(refusals.failure(self._host, said))

    def close(self) -> None:
        with self._lock:
            if self._socket and os.path.exists(self._socket):
                quietly(self._command({}, flags=["-O", "exit"]))
            self._socket = self._sharing = None
            self._has_greeted = self.sessions.is_connected = False


class _Process(Channel):
    def __init__(self, command: list[str], proxy_log: str | None = None) -> None:
        self._proxy_log = proxy_log
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115 - a master in the background would hold a pipe open.
        try:
            self._process = subprocess.Popen(
                command,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._stderr,
                start_new_session=True,
            )
        except OSError as error:
            self._stderr.close()
            raise RemoteError(
                f"ssh cannot start: {error}. Mend it, or set remote_profile.transport to 'paramiko'"
            ) from None
        assert self._process.stdin and self._process.stdout
        self._input, self._output = self._process.stdin, self._process.stdout
        self._poll = select.poll()
        self._poll.register(self._output, select.POLLIN)
        if sys.platform == "linux":
            for pipe in (self._input, self._output):
                with contextlib.suppress(OSError):
                    fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, BLOCK)

    def receive(self) -> bytes | None:
        return os.read(self._output.fileno(), BLOCK) if self._poll.poll(1000) else None

    def send(self, data: bytes) -> None:
        write_all(self._input.fileno(), data)

    def end_input(self) -> None:
        self._input.close()

    def exit_status(self) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            if 0 <= (status := self._process.wait(STATUS_PATIENCE)) < _OWN_FAULT:
                return status
        return None

    def close(self) -> str:
        self._output.close()
        self._process.kill()
        self._process.wait()
        with self._stderr as file:
            file.seek(0)
            return (self._take_proxy_log() + file.read()).decode(errors="replace")

    def _take_proxy_log(self) -> bytes:
        if self._proxy_log:
            with contextlib.suppress(FileNotFoundError), open(self._proxy_log, "rb") as file:
                os.unlink(self._proxy_log)
                return file.read()
        return b""


def _check_that_ssh_starts() -> None:
    reply = run_bash("ssh -V")
    if reply.status:
        raise RemoteError(f"ssh cannot start (status {reply.status}): {reply.words}\n{_CANNOT_START}")


def _socket_folder() -> str:
    """Private; under /tmp, as a socket's path is limited to about 100 bytes; and reused, as drivers get killed."""
    folder = f"/tmp/dispatcher-ssh-{os.getuid()}"
    with contextlib.suppress(FileExistsError):
        os.mkdir(folder, 0o700)
    status = os.lstat(folder)
    if (status.st_uid, status.st_mode) == (os.getuid(), stat.S_IFDIR | 0o700):
        return folder
    return tempfile.mkdtemp(prefix="dispatcher-ssh-", dir="/tmp")


def _settings(profile: Mapping[str, Any]) -> dict[str, object]:
    policy = profile["host_key_policy"] or (
        "strict" if host_keys.is_strict(host_keys.config_of(profile)) else "accept-new"
    )
    return {
        "BatchMode": "yes",
        "LogLevel": "INFO",  # QUIET would hide a refused login, which would then be tried again and again.
        "RequestTTY": "no",
        "RemoteCommand": "none",
        "ClearAllForwardings": "yes",
        "ConnectTimeout": profile["timeout"],
        "ServerAliveInterval": 15,
        "ServerAliveCountMax": 4,
        "StrictHostKeyChecking": _CHECKING[policy],
        "Port": profile["port"] != 22 and profile["port"],
        "ProxyCommand": profile["proxy_command"],
        "IdentitiesOnly": (profile["key_filename"] or not profile["look_for_keys"]) and "yes",
        "IdentityFile": _path(profile["key_filename"]) or (not profile["look_for_keys"] and "none"),
        "UserKnownHostsFile": _path(os.devnull if policy == "ignore" else profile["known_hosts_file"]),
    }


def _path(path: str | None) -> str | None:
    if not path:
        return None
    return '"' + path.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'
