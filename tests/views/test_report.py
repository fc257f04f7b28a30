"""The report, in a real browser."""

import html
import os
import re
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
    assert page.rindex("<td>slow</td>") < page.rindex("<td>quick</td>")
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


CLICKS = """<script>
const seen = [], first = () => [...document.querySelector("#tasks tbody tr").cells].map((cell) => cell.textContent);
for (const name of ["T", "T", "energy"]) {
  [...document.querySelectorAll("#tasks th button")].find((each) => each.textContent.split(" ")[0] === name).click();
  seen.push(first().slice(3).join());
}
const filter = document.querySelector("input");
filter.value = "failed", filter.oninput(), seen.push(first()[0]);
document.body.dataset.seen = seen.join(" ");
</script>"""


def sweep_of(lab, count):
    """Twelve tasks really run, and one of them fails. The others are only recorded, and stay pending."""
    command = 'echo "energy = -$(({T} % 1000))"; [ {T} != 999 ] || { echo Lost atoms >&2; exit 3; }'
    tasks = Task.map(command, {"T": [str(T) for T in range(990, 990 + count)]}, task_work_path="T{T}")
    with pytest.raises(TasksFailedError):
        lab.run(tasks[:12], {"group_size": 0}, NO_RETRIES)
    lab.run(tasks, {"group_size": 0}, NO_RETRIES, dry_run=True, skip_failed=True)


@pytest.mark.parametrize("count", [1000, pytest.param(100_000, marks=[pytest.mark.slow, pytest.mark.timeout(600)])])
def test_the_overview_groups_failures_and_sorts_all_its_rows(lazy, count):
    sweep_of(lazy, count)
    lazy.cli("report", "work")
    report = lazy.root / "report.html"
    report.write_text(report.read_text() + CLICKS)
    page = drawn(report)
    overview = page.partition("<h1>")[2].partition("Where the time went")[0]
    assert f"<b>11 / {count:,}</b>" in overview and "<td>T*</td>" in overview and "core-hours" in overview
    assert re.search("1 . exit 3</summary>.*T999.*Lost atoms", overview, re.S)
    assert f'data-seen="990,-990 {989 + count}, 999,-999 T999"' in page
    assert page.count("<tr") < 100


def test_the_overview_covers_every_run_and_stage_of_the_work_dir(lab):
    lab.run([*chain(lab, "x"), *chain(lab, "y"), gathering(lab)], submission={"name": "first"})
    lab.run([Task("echo 'loss: 0.5' >scores", "train", [], ["scores"])], submission={"name": "second"})
    lab.cli("report", "work", "--metric", "loss", "--file", "scores")
    overview = drawn(lab.root / "report.html").partition("<h1>")[2].partition("Timeline")[0]
    assert re.findall(r"<td>(\w+: [^<]*)</td>", overview) == ["first: */a", "first: */b", "first: fit", "second: train"]
    assert "<b>6 / 6</b>" in overview and "<td>0.5</td>" in overview
