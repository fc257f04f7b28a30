"""Telling a login that is refused from a host that is away. Repeating a refused one may get the user banned."""

from __future__ import annotations

import re

from dispatcher.errors import RemoteError

_REFUSALS = {
    r"Permission denied|Too many authentication": "Check the user name, and the key, certificate or password",
    r"Host key verification failed|IDENTIFICATION HAS CHANGED": "Check the host's key against known_hosts",
    r"Your account has expired|Password change required|account is currently not available": "Renew the account",
    r"administratively prohibited": "Use a jump host that allows forwarding",
    r"Bad (configuration|owner)|no matching|Incompatible ssh|invalid characters": "Mend the ssh config",
}
_OUTAGE = re.compile(
    r"connect to host|Connection (refused|reset|closed|to \S+ closed)|timed? ?out|unreachable|No route|Broken pipe"
    r"|Temporar|try again|request failed|mux_client|(is|going) down|booting up",
    re.I,
)
# ssh says these however a proxy ends, and the last of any new host.
_TELLS_NOTHING = re.compile(r"_exchange_identification|UNKNOWN port|Permanently added")


def check(host: str, said: str, has_worked: bool) -> None:
    """Raise if what was printed before a command could start means that trying again will not help.

    Unfamiliar words count as a refusal until a login has worked, and as an outage from then on.
    """
    advice = next((advice for words, advice in _REFUSALS.items() if re.search(words, said, re.I)), None)
    if not advice and not has_worked and _telling(said) and not names_an_outage(said):
        advice = "Check the host's name, any proxy, and that the login can run bash"
    if advice:
        raise RemoteError(f"{failure(host, said)}\n{advice}. Run it again once `ssh {host} true` works")


def names_an_outage(said: str) -> bool:
    return any(map(_OUTAGE.search, _telling(said)))


def _telling(said: str) -> list[str]:
    return [line for line in said.splitlines() if line.strip() and not _TELLS_NOTHING.search(line)]


def failure(host: str, said: str) -> str:
    lines = dict.fromkeys(line.strip() for line in said.splitlines() if line.strip() and "@@@" not in line)
    return f"ssh to {host} failed: {' '.join(lines)[-700:] or 'the connection closed'}"
