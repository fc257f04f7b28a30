"""A real HTCondor pool, whose jobs run as `nobody`."""

import os

from tests.backends import Backend
from tests.support import services

SECOND = "second@localhost"  # A schedd that takes two jobs at a time, of up to 4 CPUs.


def on_htcondor(context_type):
    def set_up(lab, request):
        folder = services.programs_of(services.SITES / "htcondor")
        request.getfixturevalue("monkeypatch").setenv("PATH", f"{folder}:{os.environ['PATH']}")
        lab.machine = {"batch_type": "HTCondor", "context_type": context_type, "remote_root": str(lab.remote)}
        lab.machine["private_folders"] = False
        lab.resources = {}
        umask = os.umask(0)  # The jobs must be able to write where the driver does.
        yield
        os.umask(umask)

    return set_up


LOCAL = Backend("htcondor-local", on_htcondor("Local"), sweep=True, site=True)
BACKENDS = [LOCAL, Backend("htcondor-lazy", on_htcondor("LazyLocal"), full=False, site=True)]
