"""Making `import dpdispatcher` find this implementation: for a process, a program or an environment."""

from __future__ import annotations

import contextlib
import os
import shlex
import signal
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from dispatcher.errors import ConfigError, DispatcherError
from dispatcher.helpers.digests import fingerprint
from dispatcher.helpers.disk import disk_errors

# Not a top-level package of ours, which would overwrite the real one's files.
SHIM = str(Path(__file__).with_name("shim"))


def install() -> None:
    """From now on, in this process and those that it starts. Call it before dpdispatcher is imported."""
    loaded = sys.modules.get("dpdispatcher")
    if loaded and not str(loaded.__file__).startswith(SHIM):
        raise DispatcherError("the real dpdispatcher has been imported already; call install() before that import")
    if sys.path[:1] != [SHIM]:
        sys.path.insert(0, SHIM)
    _put_first("PYTHONPATH", SHIM)


def execute(command: Sequence[str]) -> NoReturn:
    """Become the program."""
    _put_first("PYTHONPATH", SHIM)
    with contextlib.suppress(OSError, RuntimeError):  # Without a home, the real `dpdisp` would still be redirected.
        _put_first("PATH", _programs())
    if command[0] == "dpdisp":
        command = [sys.executable, "-m", "dpdispatcher", *command[1:]]
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the program would inherit that.
    try:
        os.execvp(command[0], list(command))
    except OSError as error:
        raise ConfigError(f"cannot run {command[0]}: {error.strerror}") from None


def _programs() -> str:
    """A folder with a `dpdisp`, for the program's children."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "dispatcher" / fingerprint(sys.executable, 12)
    if not (folder / "dpdisp").exists():
        folder.mkdir(parents=True, exist_ok=True)
        draft = folder / f".{os.getpid()}"
        draft.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m dispatcher exec dpdisp "$@"\n')
        draft.chmod(0o755)
        draft.replace(folder / "dpdisp")
    return str(folder)


def _put_first(variable: str, folder: str) -> None:
    rest = [each for each in os.environ.get(variable, "").split(os.pathsep) if each != folder]
    os.environ[variable] = os.pathsep.join([folder, *rest] if any(rest) else [folder])


def _switch() -> Path:
    return Path(sysconfig.get_path("purelib"), "dispatcher_compat.pth")


def enable() -> None:
    """For every program that this Python environment starts from now on."""
    with disk_errors(_switch().parent):
        _switch().write_text(f"import sys; sys.path.insert(0, {SHIM!a})\n", encoding="ascii")


def disable() -> None:
    with disk_errors(_switch().parent):
        _switch().unlink(missing_ok=True)


def is_enabled() -> bool:
    return _switch().exists()
