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


def code_in(text):
    """The words between backquotes."""
    return set(
        re.findall(r"[\w-]+", " ".join(re.findall(r"`([^`]+)`", re.sub(r"^```.*?^```", "", text, flags=re.M | re.S))))
    )


@pytest.mark.parametrize("name", ["Task", "Resources", "Machine", "Submission", "JobRecord", "TaskResult"])
def test_each_public_member_is_in_a_section_on_its_class(name):
    sections = re.split(r"^#+ ", (ROOT / "docs/python.md").read_text(), flags=re.M)
    own = [each for each in sections if name in code_in(each.partition("\n")[0])]
    for_plug_ins = [(ROOT / "docs/plugins.md").read_text()] * (name in ("Machine", "Resources"))
    kind = getattr(dispatcher, name)
    members = {*dict(inspect.getmembers(kind)), *getattr(kind, "__dataclass_fields__", ())}
    assert {each for each in members if not each.startswith("_")} - code_in("\n".join(own + for_plug_ins)) == set()


def test_the_manual_names_all_that_the_package_exports():
    assert set(dispatcher.__all__) - code_in((ROOT / "docs/python.md").read_text()) == set()


@pytest.mark.parametrize("name", cli.commands)
def test_each_option_is_in_a_row_of_its_command(name):
    page = (ROOT / "docs/command-line.md").read_text()
    rows = re.findall(rf"^\| (?:`[^|]*, )?`{name}\b.*", page, re.M)
    options = {each.opts[-1] for each in cli.commands[name].params if each.opts[-1][0] == "-"}
    defaults = {"--clean", "--continue-on-failure"}
    of_every_record = {"--name", "--machine"} & code_in(page.partition("## Naming a run")[2].partition("\n## ")[0])
    assert rows
    assert options - code_in("\n".join(rows)) - defaults - of_every_record == set()
