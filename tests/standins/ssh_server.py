"""A stand-in for an sshd that wants a password and a one-time code, and greets. It runs the commands."""

import base64
import contextlib
import hmac
import os
import socket
import subprocess
import threading
import time

import paramiko

PASSWORD, SEED = "hunter2-very-secret", "JBSWY3DPEHPK3PXPJBSWY3DP"
# What each site asks, and the answers that it takes.
PROMPTS = {
    "google-authenticator": {"Password: ": "{password}", "Verification code: ": "{code}"},
    "google-authenticator, forward_pass": {"Password & verification code: ": "{password}{code}"},
    "sssd": {"First Factor: ": "{password}", "Second Factor: ": "{code}"},
    "sssd, single_prompt": {"Password + Token value: ": "{password}{code}"},
    "nersc": {"Password + OTP: ": "{password}{code}"},
    "kerberos and oath": {"Password for vscode@SITE: ": "{password}", "One-time password (OATH) for `me': ": "{code}"},
}


def code(period):
    """RFC 6238, apart from the product's own library."""
    digest = hmac.digest(base64.b32decode(SEED), int(time.time() // period).to_bytes(8, "big"), "sha1")
    return f"{(int.from_bytes(digest[digest[-1] & 15 :][:4], 'big') & 0x7FFFFFFF) % 10**6:06}"


class Server(paramiko.ServerInterface):
    def __init__(self, code_period=None, site="google-authenticator", password_first=False):
        self.prompts, self.refusals = PROMPTS[site], 0
        self._password_is_due = password_first  # As with `AuthenticationMethods password,keyboard-interactive`.
        self.code_period, self.used, self.logins, self.commands, self.links = code_period, set(), 0, [], []
        self._key = paramiko.ECDSAKey.generate()
        self._socket = socket.create_server(("127.0.0.1", 0))
        self.port = self._socket.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                self.links.append(paramiko.Transport(self._socket.accept()[0]))
                self.links[-1].add_server_key(self._key)
                self.links[-1].start_server(threading.Event(), self)

    def drop(self):
        while self.links:
            self.links.pop().close()

    def close(self):
        with self._socket:
            self._socket.shutdown(socket.SHUT_RDWR)
        self.drop()

    def get_allowed_auths(self, username):
        return "password,keyboard-interactive" if self.code_period and not self._password_is_due else "password"

    def _admit(self, right):
        self.logins += right
        self.refusals += not right
        return paramiko.AUTH_SUCCESSFUL if right else paramiko.AUTH_FAILED

    def check_auth_password(self, username, password):
        if self._password_is_due and password == PASSWORD:
            self._password_is_due = False
            return paramiko.AUTH_PARTIALLY_SUCCESSFUL
        return self._admit(password == PASSWORD and not self.code_period)

    def check_auth_interactive(self, username, submethods):
        if self._password_is_due or not self.code_period:
            return paramiko.AUTH_FAILED
        return paramiko.InteractiveQuery("", "", *((prompt, False) for prompt in self.prompts))

    def check_auth_interactive_response(self, responses):
        now = code(self.code_period)
        wanted = [answer.format(password=PASSWORD, code=now) for answer in self.prompts.values()]
        right = responses == wanted and now not in self.used
        self.used.add(now)
        return self._admit(right)

    def check_channel_request(self, kind, number):
        return paramiko.OPEN_SUCCEEDED

    def check_channel_exec_request(self, channel, command):
        self.commands.append(command.decode())
        threading.Thread(target=self._run, args=(channel, command.decode()), daemon=True).start()
        return True

    def _run(self, channel, command):
        noisy = f"echo 'Welcome, 12345'; {command}; echo 'Goodbye, 678'"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with (
            contextlib.suppress(OSError, EOFError),
            subprocess.Popen(["sh", "-c", noisy], bufsize=0, **pipes) as process,
        ):
            threading.Thread(target=self._feed, args=(channel, process.stdin), daemon=True).start()
            while data := os.read(process.stdout.fileno(), 1 << 16):
                channel.sendall(data)
            channel.send_exit_status(process.wait())
            channel.shutdown_write()

    def _feed(self, channel, target):
        with contextlib.suppress(OSError, ValueError), target:
            while data := channel.recv(1 << 12):
                target.write(data)
