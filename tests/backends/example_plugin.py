"""The example plug-in, installed from its own package and found by its entry point."""

import functools
import shutil
import subprocess
import sys
from pathlib import Path

from dispatcher.config import plugins
from tests.backends import Backend
from tests.support import services

SOURCE = Path(__file__).parents[2] / "examples" / "plugin"


@functools.cache
def installed(base):
    folder = base / "plugin"
    source = shutil.copytree(SOURCE, folder / "source")  # Building leaves files behind.
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "pip", "install", *offline, "--target", folder / "site", source], check=True)
    return folder / "site"


def set_up(lab, request):
    services.need(shutil.which("tsp"), "install Task Spooler with `sudo tests/services/task-spooler up`")
    monkeypatch = request.getfixturevalue("monkeypatch")
    assert "TaskSpooler" not in plugins.names(plugins.MACHINES)
    monkeypatch.syspath_prepend(installed(request.getfixturevalue("tmp_path_factory").getbasetemp()))
    monkeypatch.setattr(plugins, "_entry_points", functools.cache(plugins._entry_points.__wrapped__))
    monkeypatch.setenv("TS_SOCKET", str(lab.root / "spooler"))
    subprocess.run(["tsp", "-S", "8"], check=True)
    lab.machine = {"batch_type": "TaskSpooler", "context_type": "Local", "remote_root": str(lab.remote)}
    lab.resources = {}
    yield
    subprocess.run(["tsp", "-K"], check=True)


BACKENDS = [Backend("example-plugin", set_up)]
