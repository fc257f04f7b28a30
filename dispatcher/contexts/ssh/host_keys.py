"""What the user's own ssh settings say about host keys. They are never loosened unless the profile has a policy."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_SET_TO_ASK = re.compile(r"""^\s*StrictHostKeyChecking[\s=]+"?ask""", re.I | re.M)


def config_of(profile: Mapping[str, Any]) -> str:
    """What ssh makes of its config for this host, after its notes on which files it has read."""
    user = ["-l", profile["username"]] if profile["username"] else []
    port = ["-p", str(profile["port"])] if profile["port"] != 22 else []
    return quietly(["ssh", "-v", "-G", *user, *port, "--", profile["hostname"]])


def setting(config: str, name: str) -> str:
    found = re.search(rf"^{name} (.*?)\r?$", config, re.M)
    return found[1] if found else ""


def is_strict(config: str) -> bool:
    """ssh says `ask` both when it was told to and when nothing is set. Nobody is there to be asked."""
    value = setting(config, "stricthostkeychecking")
    if value != "ask":
        return value in ("true", "yes")
    for file in re.findall(r"Reading configuration data (.*?)\r?$", config, re.M):
        with contextlib.suppress(OSError):
            if _SET_TO_ASK.search(Path(file).read_text(errors="replace")):
                return True
    return False


def is_revoked(config: str, key: str) -> bool:
    """By `RevokedHostKeys`, which is a list of keys or a KRL. As for ssh, one that cannot be read revokes all."""
    if not (file := os.path.expanduser(setting(config, "revokedhostkeys"))) or file == "none":
        return False
    try:
        content = Path(file).read_bytes()
    except OSError:
        return True
    if not content.startswith(b"SSHKRL"):
        return key.encode() in content
    with tempfile.NamedTemporaryFile("w") as public:
        print(key, file=public, flush=True)
        return not quietly(["ssh-keygen", "-Q", "-f", file, public.name]).rstrip().endswith(": ok")


def quietly(command: list[str]) -> str:
    with tempfile.TemporaryFile() as output, contextlib.suppress(subprocess.TimeoutExpired, OSError):
        subprocess.run(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, timeout=60)
        output.seek(0)
        return output.read().decode(errors="replace")
    return ""
