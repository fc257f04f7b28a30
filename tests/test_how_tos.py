"""Each how-to works as it is written, and prints what it shows."""

import shlex
import shutil

import pytest

from tests.support import services
from tests.support.manual import ROOT, Reader

HOW_TOS = sorted(ROOT.glob("docs/how-to/*.md"))


def ssh_that_knows_my_cluster(folder):
    """OpenSSH does not look for its config in $HOME, so a wrapper names one. Every host leads to the test cluster."""
    profile = services.ssh_profile()
    folder.mkdir()
    (folder / "config").write_text(
        f"HostName {profile['hostname']}\n"
        f"Port {profile['port']}\n"
        f"User {profile['username']}\n"
        f'IdentityFile "{profile["key_filename"]}"\n'
        f'UserKnownHostsFile "{profile["known_hosts_file"]}"\n'
    )
    command = shlex.join([shutil.which("ssh"), "-F", str(folder / "config")])
    (folder / "ssh").write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    (folder / "ssh").chmod(0o755)
    return folder


@pytest.mark.parametrize("page", HOW_TOS, ids=lambda page: page.stem)
def test_a_how_to_prints_what_it_shows(page, tmp_path):
    text, reader = page.read_text(), Reader(tmp_path / "reader")
    reader.folder.mkdir()
    assert "```console" in text
    if "batch_type: Slurm" in text or "slurm://" in text:
        services.cluster()
    if "my-cluster" in text:
        reader.programs = ssh_that_knows_my_cluster(tmp_path / "programs")
    try:
        reader.follow(text)
    except BaseException:
        reader.shell("dispatcher cancel work")  # Held jobs would stay in the queue for good.
        raise


def test_the_readme_lists_every_how_to():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in HOW_TOS if f"(docs/how-to/{page.name})" not in readme] == []


def test_ids_times_hosts_and_paths_may_differ(tmp_path):
    Reader(tmp_path).follow(
        "```console\n"
        "$ echo job 7 on big.example took 1m02s in /scratch/you/work\n"
        "job 4812 on node12 took 0.4s in /home/me/work\n"
        "$ test 4812 = 7\n"
        "```\n"
    )


@pytest.mark.parametrize(
    "lie",
    [
        pytest.param("$ echo 3 results\n4 results", id="another number"),
        pytest.param("$ echo one; echo warning >&2\none", id="a line left out"),
        pytest.param("$ echo one\none\ntwo", id="a line made up"),
        pytest.param("$ echo one; false\none", id="a failure shown as success"),
        pytest.param("$ echo dispatcher: error: no\ndispatcher: error: no", id="a success shown as failure"),
        pytest.param("$ echo job 1 job 2\njob 4812 job 4812", id="two jobs shown as one"),
        pytest.param("$ echo job 1 job 1\njob 4812 job 4813", id="one job shown as two"),
        pytest.param("$ echo idle 0.0\nidle 0.0021", id="hours where there are none"),
    ],
)
def test_a_page_that_lies_goes_red(lie, tmp_path):
    with pytest.raises(AssertionError):
        Reader(tmp_path).follow(f"```console\n{lie}\n```\n")
