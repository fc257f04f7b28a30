"""A failed attempt shows at once, although its job goes on."""

import os
import pty
import select

from dispatcher import Task
from tests.support.waiting import until
from tests.views.test_report import drawn


def study(lab):
    slow = [lab.task(f"m{n}/relax", lab.gate()) for n in (1, 2)]
    later = Task("true", "fit", ["../*/relax/out"])
    return lab.file([Task("lmp_typo -in x", "typo"), *slow, later], {"group_size": 0, "para_deg": 3}, name="alloys")


def test_in_status_the_log_and_the_report(lab):
    driver = lab.drive(lab.file([Task("lmp_typo -in x", "typo"), lab.task("slow", lab.gate())], {"group_size": 0}))
    lab.wait_for("slow")
    until(lambda: lab.record.tasks()[0].attempts == 1)
    task = lab.record.tasks()[0]
    assert (task.cause, task.exit_code) == ("exit", 127) and "lmp_typo: command not found" in task.stderr
    status = lab.cli("status", "work").stdout
    assert "1 x exit 127, to be tried again: typo" in status and "lmp_typo: command not found" in status
    assert "lmp_typo: command not found" in next(line for line in driver.stdout if "typo: exit 127" in line)
    lab.cli("report", "work")
    assert "exit 127, to be tried again</summary>" in drawn(lab.root / "report.html")


def test_the_live_display_names_the_stage_what_is_running_and_what_has_failed(lab):
    ours, theirs = pty.openpty()
    lab.start("run", study(lab), stderr=theirs, env={**os.environ, "TERM": "xterm", "COLUMNS": "200"})
    seen = bytearray()

    def shows_all():
        if select.select([ours], [], [], 0.1)[0]:
            seen.extend(os.read(ours, 65536))
        return b"running m1/relax, m2/relax" in seen and b"lmp_typo: command not found" in seen

    until(shows_all)
    assert b"alloys, stage 1 of 2 (typo, m*/relax): running" in seen
    os.close(ours), os.close(theirs)
