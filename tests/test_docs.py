"""The manual's snippets run, its links lead somewhere, and it lists the public interface."""

import inspect
import re

import pytest

import dispatcher
from dispatcher.cli.commands import cli
from tests.support.manual import BLOCK, ROOT, Reader

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
# The how-tos need services, and have tests of their own.
RUNNABLE = [page for page in PAGES if page.parent.name != "how-to" and BLOCK.search(page.read_text())]


@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.name)
def test_snippets_run(page, tmp_path, caplog):
    Reader(tmp_path).follow(page.read_text())
    assert not caplog.text


def headings(page):
    """As they are written in a link."""
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in re.findall(r"^#+ (.*)", prose, re.M)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [each for each in targets if not (page.parent / each).exists()] == []
    sections = re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)", page.read_text())
    assert [(file, name) for file, name in sections if name not in headings(page.parent / (file or page.name))] == []


def test_the_manual_lists_the_public_interface_and_every_command():
    def words(*names):
        return set(re.findall(r"[\w-]+", " ".join((ROOT / "docs" / name).read_text() for name in names)))

    members = set(dispatcher.__all__)
    for kind in (
        dispatcher.Task,
        dispatcher.Resources,
        dispatcher.Submission,
        dispatcher.JobRecord,
        dispatcher.Machine,
    ):
        members |= {name for name, _ in inspect.getmembers(kind) if not name.startswith("_")}
    assert members - words("python.md", "plugins.md") == set()
    options = {each.opts[-1] for command in cli.commands.values() for each in command.params if each.opts[-1][0] == "-"}
    assert {*cli.commands, *options} - words("command-line.md") == {"--clean", "--continue-on-failure"}  # The defaults.
