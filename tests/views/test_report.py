"""The report, in a real browser."""

import html
import os
import shutil
import subprocess

import pytest

from dispatcher import Task, TasksFailedError
from tests.pipelines.study import NO_RETRIES, chain, gathering
from tests.support import services


def drawn(page):
    browser = shutil.which("chromium")
    services.need(browser, "install Chromium with `sudo tests/services/programs up`")
    quiet = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags = [f"--{flag}" for flag in quiet.split()] + ["--no-sandbox"] * (os.geteuid() == 0)
    flags += [f"--user-data-dir={page.parent}/profile", "--host-resolver-rules=MAP * ~NOTFOUND"]
    return subprocess.run(
        [browser, *flags, "--dump-dom", page.as_uri()], capture_output=True, text=True, check=True
    ).stdout


def test_the_report_draws_itself_and_keeps_names_and_stderr_as_text(lab):
    nasty = "</script><b id=x>{{data}}"
    tasks = [
        lab.task("quick"),
        lab.task("slow", "sleep 1"),
        Task(f"echo '{nasty}!' >&2; exit 7", "bad", task_name=nasty),
    ]
    with pytest.raises(TasksFailedError):
        lab.run(tasks, {"group_size": 2, "para_deg": 2})
    lab.cli("report", "work")
    assert "http" not in (lab.root / "report.html").read_text().replace("http-equiv", "")
    page = drawn(lab.root / "report.html")
    assert 'data-drawn="yes"' in page and page.count("<canvas") == 3
    assert "<b>2 / 3</b>" in page
    assert page.index("<td>slow</td>") < page.index("<td>quick</td>")
    assert f"{html.escape(nasty)}: exit 7 after 4 attempts" in page and f"<pre>{html.escape(nasty)}!" in page
    assert "<b id" not in page


def test_the_report_draws_the_stages_and_the_critical_path(lab):
    tasks = [*chain(lab, "x", first="false"), *chain(lab, "y", first="sleep 0.5"), *chain(lab, "z"), gathering(lab)]
    with pytest.raises(TasksFailedError):
        lab.run(tasks, machine=NO_RETRIES)
    lab.cli("report", "work")
    page = drawn(lab.root / "report.html")
    assert 'data-drawn="yes"' in page and page.count("<canvas") == 4
    assert "Stage 2, 3: x/b, y/b, z/b" in page and "Critical path: y/a → y/b → fit" in page
    assert "fit is blocked by x/a" in page
