"""One seed, from an empty folder to its verdict."""

import random
import shutil
import sys
import tempfile
import textwrap
from pathlib import Path
from typing import NamedTuple

from tests.campaign.history import History
from tests.campaign.oracle import CHECKS, ViolationError
from tests.campaign.project import Project, Settings
from tests.campaign.terminal import Terminal
from tests.campaign.user import User, plan

STEPS = 6
FIRST_WITH_A_POOL = 1000
THIS_BUILD = (sys.executable, "-m", "dispatcher")


class Failure(NamedTuple):
    check: str
    report: str


def play(seed, steps=STEPS, program=THIS_BUILD, checks=tuple(CHECKS), keep=False):
    """Return a Failure, or None."""
    settings = Settings.draw(random.Random(f"{seed} settings"), pool=seed >= FIRST_WITH_A_POOL)
    project = Project(Path(tempfile.mkdtemp(prefix=f"dispatcher-campaign-{seed}-")).resolve(), settings)
    history = History(settings.in_place, actions=["set_up"])
    try:
        terminal = Terminal(project, history, program, checks, random.Random(f"{seed} answers"))
        history.margin += terminal.start_up / 2
        user = User(project, terminal, history, seed)
        for index, name in enumerate(plan(seed, steps, settings)):
            user.act(index, name)
    except ViolationError as violation:
        return Failure(violation.check, _report(seed, settings, history, violation))
    finally:
        project.processes.end()
        if keep:
            print(f"seed {seed}: its files are in {project.root}")
        else:
            shutil.rmtree(project.root)
    return None


def _report(seed, settings, history, violation):
    sections = {
        "Actions": "\n".join(history.actions),
        "Violated": str(violation),
        "Last output": history.sessions[-1].output.strip(),
    }
    lines = [f"{title}:\n{textwrap.indent(text, '  ')}" for title, text in sections.items()]
    return "\n".join([f"Seed {seed}, {settings}", *lines])
