"""The package as users get it: from a wheel or from git, away from the checkout."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support import services

ROOT = Path(__file__).parent.parent


def run(*command, **more):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **more)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.timeout(600)
def test_a_wheel_built_from_git_runs_in_an_environment_without_extras(tmp_path):
    services.need((ROOT / ".git").exists(), "this needs a git checkout")
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    programs = tmp_path / "venv/bin"
    run(programs / "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, f"git+file://{ROOT}")
    (wheel,) = tmp_path.glob("*.whl")
    tops = {name.partition("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {top for top in tops if not top.endswith(".dist-info")} == {"dispatcher"}
    run(programs / "pip", "install", "--no-compile", wheel)
    where = {"cwd": tmp_path, "env": {**os.environ, "XDG_CACHE_HOME": str(tmp_path)}}

    run(programs / "dispatcher", "init", **where)
    run(programs / "python", "-m", "dispatcher", "run", "submission.json", **where)
    run(programs / "dispatcher", "report", "work", **where)
    assert (tmp_path / "work/task3/result").read_text() == "square=9\n"

    (tmp_path / "aws.json").write_text('{"batch_type": "AWSBatch", "context_type": "NoFilesContext"}')
    refused = subprocess.run(
        [programs / "dispatcher", "queue", "aws.json", "--queue", "q"], capture_output=True, **where
    )
    assert b"pip install 'resumable-dispatcher[aws]'" in refused.stderr

    found = [programs / "python", "-c", "import dpdispatcher; print(dpdispatcher.Task.__module__)"]
    assert run(programs / "dispatcher", "exec", *found, **where) == "dispatcher.compat.configs\n"
    run(programs / "dispatcher", "compat", "enable", **where)
    assert run(*found, **where) == "dispatcher.compat.configs\n"
    run(programs / "dispatcher", "compat", "disable", **where)
    assert b"No module named" in subprocess.run(found, capture_output=True, **where).stderr
