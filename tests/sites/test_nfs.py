"""Linux's own NFS, with its caches as they are by default. The scenes are in on_nfs.py, and are played in the guest."""

import compileall
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import dispatcher
from tests.sites import on_nfs
from tests.support import services

pytestmark = [pytest.mark.site, pytest.mark.timeout(1200)]

NFS = services.SITES / "nfs"


@pytest.mark.parametrize(
    ("scene", "mount"), [(name, mount) for name, mounts in on_nfs.SCENES.items() for mount in mounts]
)
def test_on_nfs(scene, mount):
    services.programs_of(NFS)
    package = Path(dispatcher.__file__).parent
    compileall.compile_dir(package, quiet=1)  # The guest is slow, and cannot write there.
    command = ["on", "login", "env", f"PYTHONPATH={package.parent}", sys.executable, on_nfs.__file__, scene, mount]
    done = subprocess.run([NFS, "run", shlex.join(command)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
