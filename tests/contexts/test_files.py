"""What happens to files on their way out and home."""

import io
import os
import tarfile

import pytest

from dispatcher import ConfigError, DispatcherError, Task
from dispatcher.contexts import archive
from dispatcher.contexts.transfer import Inbox, Outbox
from dispatcher.errors import UnknownOutcomeError
from dispatcher.helpers.disk import digest_of_file, stamp_of
from dispatcher.model import Input


def test_inputs_are_copies_unless_links_are_asked_for(lab):
    lab.run([lab.task("copy", "echo changed >>in")])
    lab.run(
        [lab.task("link", "echo changed >>in", outputs=["in", "out"])], machine={"remote_profile": {"symlink": True}}
    )
    assert (lab.read("copy/in"), lab.read("link/in")) == ("copy", "linkchanged\n")


def test_a_result_replaces_a_link_and_is_never_written_through_one(lab):
    (lab.root / "outside").mkdir()
    (lab.root / "outside/file").write_text("mine")
    task = lab.task("t0", "mkdir -p data; echo new >data/file", outputs=["out", "data"])
    os.symlink(lab.root / "outside/file", lab.work / "t0/out")
    os.symlink(lab.root / "outside", lab.work / "t0/data")
    with pytest.raises(DispatcherError, match="outside the work dir"):
        lab.run([task])
    assert not lab.ran()
    (lab.work / "t0/data").unlink()
    lab.run([task])
    assert ((lab.root / "outside/file").read_text(), lab.read("t0/out"), lab.ran()) == ("mine", "t0", {"t0": 1})


def test_a_folder_behind_a_link_that_goes_out_and_comes_back_gets_its_results(lab):
    (frame := lab.root / "data/frames/0").mkdir(parents=True)
    (frame / "in").write_text("0")
    os.symlink(lab.root / "data", lab.work / "set")
    lab.run([Task("cd set/frames/0; mkdir OUT; cat in >OUT/energy", ".", ["set/frames/0/"], ["set/frames/0/"])])
    assert (frame / "OUT/energy").read_text() == "0"


def test_the_record_and_the_remote_root_are_no_inputs(lab):
    lab.write("a")
    task = Task("ls -A >listing", ".", ["."], ["listing"], None, None)
    (lab.work / "runs").mkdir()
    lab.run([task], machine={"remote_root": str(lab.work / "runs")})
    assert lab.read("listing").split() == ["a", "listing"]


def test_paths_written_on_windows_mean_the_same(lab):
    lab.write("a/b/c/in", "x")
    lab.run([Task("cat c/in >out\r\n", "a\\b\\", [".\\c\\in"], [".//out"])])
    assert lab.read("a/b/out") == "x"


def tar_of(*members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as file:
        for name, kind, content in members:
            info = tarfile.TarInfo(name)
            info.type, info.linkname, info.size = (
                kind,
                "" if kind == tarfile.REGTYPE else content,
                len(content) * (kind == tarfile.REGTYPE),
            )
            file.addfile(info, io.BytesIO(content.encode()))
    return buffer.getvalue()


@pytest.mark.parametrize("name", ["../escaped", "a/../../escaped", "{root}/escaped", ".dispatcher/x.jsonl"])
def test_nothing_is_written_outside_the_work_dir_whatever_an_archive_says(lab, name):
    data = tar_of((name.format(root=lab.root), tarfile.REGTYPE, "x"))
    with pytest.raises(ConfigError, match="outside"):
        archive.unpack(io.BytesIO(data), Inbox(lab.work, lab.shared), lambda name: name)
    assert not (lab.root / "escaped").exists() and not os.listdir(lab.work)


def test_links_in_an_archive_lead_nowhere_and_a_cut_one_leaves_no_partial_file(lab):
    links = [("link", tarfile.SYMTYPE, str(lab.root)), ("hard", tarfile.LNKTYPE, str(lab.ledger))]
    data = tar_of(
        *links,
        ("link/x", tarfile.REGTYPE, "x"),
        ("twin", tarfile.LNKTYPE, "link/x"),
        ("big", tarfile.REGTYPE, "y" * 50_000),
    )
    with pytest.raises(UnknownOutcomeError):
        archive.unpack(io.BytesIO(data[:30_000]), Inbox(lab.work, lab.remote), lambda name: name)
    assert sorted(os.listdir(lab.work)) == ["link", "twin"]
    assert (lab.read("twin"), (lab.root / "x").exists(), os.listdir(lab.remote)) == ("x", False, [])


@pytest.mark.parametrize("trusted", [True, False])
def test_a_file_that_changes_while_it_is_read_withholds_its_end(lab, trusted):
    path = lab.write("t/in", "a" * 100)
    file = Input("in", digest_of_file(path), 100, stamp_of(path.stat()) if trusted else 0, False)
    with Outbox(lab.work).open("t", file) as source:
        source.read(50)
        path.write_text("b" * 100)
        os.utime(path, (1, 1))
        with pytest.raises(DispatcherError, match="changed"):
            source.read(50)
