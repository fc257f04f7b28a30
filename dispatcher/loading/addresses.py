"""A machine in one word: `slurm`, or `slurm://me@login.example.org/scratch/me` for one that is reached over SSH."""

from __future__ import annotations

import os
import re
from typing import Any
from urllib.parse import unquote, urlsplit

from dispatcher.errors import ConfigError


def machine_of(word: str) -> dict[str, Any] | None:
    """None if it is a file's name."""
    if os.path.exists(word):
        return None
    if re.fullmatch(r"[A-Za-z_]+", word):
        return {"batch_type": word, "context_type": "LazyLocalContext"}
    batch_type, separator, rest = word.partition("://")
    if not separator:
        return None
    form = "give the machine as TYPE://[USER@]HOST[:PORT]/FOLDER, where FOLDER is the remote_root"
    try:
        address = urlsplit(f"//{rest}")
        profile = {"hostname": address.hostname, "username": address.username, "port": address.port}
    except ValueError:
        raise ConfigError(form) from None
    if address.password:
        raise ConfigError("others can read a command line, so put a password in DISPATCHER_PASSWORD or a machine file")
    if not address.hostname or len(address.path) < 2 or address.query or address.fragment:
        raise ConfigError(form)
    profile["hostname"] = re.findall(re.escape(address.hostname), address.netloc, re.I)[-1]  # ssh's aliases have case.
    return {
        "batch_type": batch_type,
        "context_type": "SSHContext",
        "remote_root": re.sub(r"^/~", "~", unquote(address.path)),
        "remote_profile": {key: value for key, value in profile.items() if value},
    }
