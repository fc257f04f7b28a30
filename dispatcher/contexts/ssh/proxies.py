"""The command that leads to a host through another, in a form that says why it fails."""

from __future__ import annotations

import re
import shlex

_TALKING = "-o LogLevel=INFO"
_JUMP = re.compile(r"(?:ssh://)?(?:(?P<user>.*)@)?\[?(?P<host>(?<=\[).*(?=\])|.*?)\]?(?::(?P<port>\d+))?")
_SSH = re.compile(r"\s*(\S*/)?ssh(?=\s)")
_NETCAT = re.compile(r"(\b(?:nc|ncat|netcat)\s)")
_QUIET = re.compile(r"(?<=\s)-q(?=\s)|(?<=\s-)q(?=[a-zA-Z])")


def command(proxy_command: str | None, proxy_jump: str | None) -> str:
    """As a `ProxyCommand`, from those two settings; empty if the host is reached directly."""
    if proxy_command:
        return "" if proxy_command == "none" else _never_quiet(proxy_command)
    return _through(proxy_jump) if proxy_jump and proxy_jump != "none" else ""


def _through(jumps: str) -> str:
    before, _, last = jumps.rpartition(",")
    jump = _JUMP.fullmatch(last)
    assert jump
    options = {"-J": before, "-l": jump["user"], "-p": jump["port"], "-W": "[%h]:%p"}
    words = [word for flag, value in options.items() if value for word in (flag, value)]
    return f"ssh -o BatchMode=yes {_TALKING} {shlex.join([*words, '--', jump['host']])}"


def _never_quiet(proxy: str) -> str:
    """Under `-q`, ssh ends in the same way whether it was refused or found nobody."""
    if not (ssh := _SSH.match(proxy)):
        return proxy
    own, *netcat = _NETCAT.split(proxy[ssh.end() :], maxsplit=1)  # It has a -q of its own.
    return f"{ssh[0]} {_TALKING}{_QUIET.sub('', own)}{''.join(netcat)}"
