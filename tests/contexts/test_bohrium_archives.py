"""What travels to and from a Bohrium job."""

import io
import os
import random
import re
import stat
import subprocess
import zipfile

import pytest

from dispatcher import ConfigError, RemoteError, Task
from dispatcher.contexts.bohrium import bundle, oss, storage
from dispatcher.errors import FileError
from tests.backends.bohrium import serving
from tests.standins import bohrium as standin
from tests.support.waiting import until

pytestmark = pytest.mark.cloud
both = pytest.mark.parametrize("flavour", ["Bohrium", "OpenAPI"])
LARGE = random.Random(0).randbytes(450 << 10)
PART = "partNumber|multipart/upload"


@pytest.fixture
def flavour():
    return "Bohrium"


@pytest.fixture
def platform(lab, flavour, monkeypatch):
    monkeypatch.setattr("dispatcher.engine.outage.FIRST_PAUSE", 0.05)
    monkeypatch.setattr("dispatcher.contexts.retrying.PAUSES", (0.01,) * 3)
    monkeypatch.setattr(oss, "PART", standin.SMALLEST_PART)
    monkeypatch.setattr(storage, "STORE_PART", standin.SMALLEST_PART)
    with serving(lab, flavour) as made:
        yield made


def large_task(lab):
    lab.write("t0/in", LARGE)
    return lab.tasks(1)


def ended_job(lab, platform):
    platform.holding = True
    lab.run(lab.tasks(1), exit_on_submit=True)
    platform.release()
    until(lambda: platform.started[0].status == standin.FINISHED)
    return platform.started[0]


def passing(request, serve):
    return serve()


@both
def test_a_broken_upload_goes_on_from_its_last_whole_part(lab, platform):
    platform.inject(PART, passing, 3)
    platform.inject(PART, standin.lose_request)
    lab.run(large_task(lab))
    assert (lab.work / "t0/out").read_bytes() == LARGE
    assert len(platform.seen(PART)) == 5 + 1


@both
def test_a_fault_at_the_end_of_an_upload_repeats_no_part(lab, platform):
    platform.inject("POST .*uploadId|multipart/complete", standin.lose_request)
    lab.run(large_task(lab))
    assert (lab.work / "t0/out").read_bytes() == LARGE
    assert len(platform.seen(PART)) == 5


@both
def test_an_upload_that_the_store_has_forgotten_starts_over(lab, platform):
    platform.inject("POST .*uploadId|multipart/complete", standin.lose_reply)
    lab.run(large_task(lab))
    assert (lab.work / "t0/out").read_bytes() == LARGE
    assert len(platform.seen(PART)) == 5 + 5


@both
def test_a_run_gets_through_the_services_noise_with_nothing_run_twice(lab, platform, monkeypatch):
    monkeypatch.setattr("dispatcher.engine.outage.LONGEST_PAUSE", 0.05)
    monkeypatch.setattr(standin, "LARGEST_PAGE", 2)
    noise = platform.make_noise(1, 0.15)
    tasks = lab.tasks(6)
    for number in range(6):
        lab.write(f"t{number}/in", LARGE[number:])
    if lab.machine["batch_type"] == "OpenAPI":  # It stops and asks if a listing is later than the grace.
        lab.machine["filesystem_grace"] = 60
    lab.run(tasks, machine={"retry_count": 0})
    assert (lab.ran(), len(platform.started)) == ({f"t{number}": 1 for number in range(6)}, 6)
    assert all((lab.work / f"t{number}/out").read_bytes() == LARGE[number:] for number in range(6))
    assert len(noise.made) >= 3


def test_each_fault_in_a_long_upload_repeats_one_part(lab, platform, monkeypatch):
    monkeypatch.setattr("dispatcher.engine.outage.LONGEST_PAUSE", 0.05)
    noise = standin.Noise(platform, 3, 0.1)
    platform.inject(PART, noise, 999)
    tasks = lab.tasks(1)
    lab.write("t0/in", LARGE * 10)
    lab.run(tasks)
    assert (lab.work / "t0/out").read_bytes() == LARGE * 10
    parts = [request.query["partNumber"] for request in platform.seen(PART)]
    assert 0 < len(parts) - len(set(parts)) <= noise.made.total()


def test_another_driver_resumes_the_upload(lab, platform):
    platform.inject("partNumber=4", standin.answer(standin.oss_error(403, "AccessDenied")))
    with pytest.raises(RemoteError, match="AccessDenied"):
        lab.run(large_task(lab))
    lab.run(large_task(lab))
    assert (lab.work / "t0/out").read_bytes() == LARGE
    assert len(platform.seen(PART)) == 5 + 1


@pytest.mark.parametrize(("flavour", "parts"), [("Bohrium", 5 + 1), ("OpenAPI", 5 + 3)])
def test_storage_credentials_that_expire_mid_upload_are_renewed(lab, platform, parts):
    platform.inject(PART, passing, 2)
    platform.inject(PART, lambda request, serve: platform.expire("sts", "store") or serve())
    lab.run(large_task(lab))
    assert (lab.work / "t0/out").read_bytes() == LARGE
    assert len(platform.seen(PART)) == parts


@pytest.mark.parametrize("large", [False, True])
def test_a_damaged_upload_never_reaches_a_job(lab, platform, large):
    platform.inject("partNumber=2" if large else "partNumber=1", standin.damage)
    lab.run(large_task(lab) if large else lab.tasks(1))
    assert (lab.work / "t0/out").read_bytes() == (LARGE if large else b"t0")
    assert len(platform.seen("job/add")) == 1


def test_a_broken_download_or_a_late_archive_repeats_no_work(lab, platform):
    job = ended_job(lab, platform)
    platform.inject(r"job/\d+ ", standin.answer(standin.ok({"id": job.id, "status": 2, "resultUrl": ""})), 2)
    platform.inject("out.zip", standin.answer(standin.Reply(404)))
    platform.inject("out.zip", standin.cut_reply, 2)
    lab.run(lab.tasks(1), machine={"filesystem_grace": 60})
    assert (lab.ran(), lab.read("t0/out"), len(platform.seen("out.zip"))) == ({"t0": 1}, "t0", 4)


def broken_download(lab, platform):
    """A driver that stopped with some of the result archive. Returns what the next one runs."""
    tasks = large_task(lab)
    platform.inject("out.zip", standin.cut_reply)
    platform.inject("out.zip", standin.answer(standin.Reply(400)))
    with pytest.raises(RemoteError, match="HTTP 400"):
        lab.run(tasks)
    platform.requests.clear()
    return tasks


@both
def test_another_driver_goes_on_with_a_broken_download(lab, platform):
    lab.run(broken_download(lab, platform))
    (request,) = platform.seen("out.zip")
    assert int(request.headers["Range"].removeprefix("bytes=").rstrip("-")) > len(LARGE) / 3
    assert (lab.ran(), (lab.work / "t0/out").read_bytes()) == ({"t0": 1}, LARGE)


@pytest.mark.parametrize("trouble", ["no ranges", "a damaged start"])
def test_a_download_that_cannot_go_on_starts_over(lab, platform, trouble):
    tasks = broken_download(lab, platform)
    if trouble == "no ranges":
        platform.inject("out.zip", standin.answer(standin.Reply(body=platform.started[0].result)))
    else:
        (partial,) = lab.work.rglob("incoming.*")
        partial.write_bytes(bytes(partial.stat().st_size))
    lab.run(tasks)
    assert (lab.ran(), (lab.work / "t0/out").read_bytes()) == ({"t0": 1}, LARGE)


def test_a_damaged_archive_leaves_nothing_and_can_be_given_up(lab, platform):
    job = ended_job(lab, platform)
    job.result = job.result.replace(b"exit done", b"exit gone")
    with pytest.raises(RemoteError, match=f"result archive of job {job.id}: Bad CRC") as caught:
        lab.run(lab.tasks(1))
    assert not list(lab.work.rglob("out"))
    subprocess.run(re.search("touch .*", str(caught.value))[0], shell=True, check=True)
    lab.run(lab.tasks(1))
    assert (lab.ran(), lab.read("t0/out")) == ({"t0": 2}, "t0")


def test_an_archive_writes_nothing_but_its_own_results(lab, platform, caplog):
    job = ended_job(lab, platform)
    packed, link = io.BytesIO(job.result), zipfile.ZipInfo("dispatcher-job/tree/t0/link")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    with zipfile.ZipFile(packed, "a") as archive:
        archive.writestr(link, str(lab.shared))
        for name in (f"{lab.shared}/stray", "dispatcher-job/tree/../../stray", "dispatcher-job/bohrium/stray", "stray"):
            archive.writestr(name, "x")
        archive.writestr("dispatcher-job/events/stray", "another job's")
    job.result = packed.getvalue()
    lab.run(lab.tasks(1), clean=False)
    assert lab.read("t0/out") == "t0"
    assert [path for name in ("stray", "link") for path in lab.root.rglob(name)] == []
    assert "left out of a result archive" in caplog.text


def test_names_that_the_zip_program_left_unmarked_are_read_as_utf8(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("dispatcher-job/tree/XX", "x")
    (tmp_path / "a.zip").write_bytes((tmp_path / "a.zip").read_bytes().replace(b"/XX", "/é".encode()))
    bundle.unpack(tmp_path / "a.zip", tmp_path)
    assert os.listdir(tmp_path / "tree") == ["é"]


def test_outputs_come_back_with_links_followed_and_so_do_logs_and_leftovers(lab, platform):
    command = "echo 1 >ckpt-9; ln -s ckpt-9 ckpt; mkdir d; ln -s ../ckpt-9 d/a; ln -s nowhere d/b; touch x.dat scratch"
    lab.run([Task(command, "a[1]", [], ["ckpt", "d", "*.dat"])])
    assert (lab.read("a[1]/ckpt"), lab.read("a[1]/d/a")) == ("1\n", "1\n")
    names = zipfile.ZipFile(io.BytesIO(platform.started[0].result)).namelist()
    files = {name.partition("a[1]/")[2] for name in names if not name.endswith("/")}
    assert files == {"", "ckpt", "d/a", "x.dat", "log", "err", "ckpt-9", "scratch"}
    assert not (lab.work / "a[1]/ckpt-9").exists()
    assert lab.record.fetch_files("a[1]", "ckpt-9")[0].read_text() == "1\n"


@pytest.mark.parametrize("pattern", [".", "*"])
def test_a_task_in_the_work_dir_itself_does_not_return_the_jobs_own_files(lab, platform, pattern):
    lab.run([Task("echo 1 >out", ".", [], [pattern])])
    assert set(os.listdir(lab.work)) == {".dispatcher", "backup", "out", "log", "err"}


@pytest.mark.parametrize("folder", ["t0", "."])
def test_a_retry_skips_finished_steps_and_finds_their_files(lab, platform, folder):
    steps = [f"{lab.note('one')}; echo 1 >mid", f"{lab.note('two')}; [ $DISPATCHER_ATTEMPT = 2 ] && cp mid out"]
    lab.run([Task(steps, folder, [], ["out"])])
    assert (lab.ran(), lab.read(f"{folder}/out")) == ({"one": 1, "two": 2}, "1\n")


def test_a_retry_carries_only_the_unfinished_tasks(lab, platform):
    lab.run([lab.task("good"), lab.task("flaky", "[ $DISPATCHER_ATTEMPT = 2 ] || exit 1")], {"group_size": 0})
    assert [sorted(path.parent.name for path in job.folder.glob("*/in")) for job in platform.started] == [
        ["flaky", "good"],
        ["flaky"],
    ]


def test_cleaning_removes_only_this_runs_keys_and_leaves_the_backups(lab, platform):
    platform.objects["program/42/other.zip"] = b"x"
    platform.may_delete = True
    lab.run(lab.tasks(1))
    name = platform.started[0].name
    assert list(platform.objects) == ["program/42/other.zip"]
    assert sorted(os.listdir(lab.work / "backup")) == [f"{name}.zip", f"{name}_back.zip"]


def test_a_bucket_that_forbids_deleting_does_not_hold_up_cleaning(lab, platform):
    lab.run(lab.tasks(1))
    assert (lab.remote_runs(), len(platform.objects)) == ([], 1)


def test_backups_do_not_become_inputs_of_a_run_that_sends_its_whole_work_dir(lab, platform):
    lab.write("in", "x")
    tasks = [Task(f"{lab.note('all')}; {lab.gate()}; cp in out", ".", ["*"], ["out"])]
    lab.run(tasks, exit_on_submit=True)
    lab.wait_for("all")
    lab.open()
    lab.run(tasks)
    assert lab.ran() == {"all": 1}


@pytest.mark.parametrize("name", ["dispatcher-job/x", os.fsdecode(b"\xff")])
def test_an_input_that_cannot_travel_is_named(lab, platform, name):
    lab.write(name)
    with pytest.raises(ConfigError, match="rename it"):
        lab.run([Task("true", ".", [name])])
    assert not platform.started


def test_a_common_file_that_two_jobs_wrote_is_no_result(lab, platform):
    tasks = [lab.task(name, f"echo {name} >>../all; echo same >../constant") for name in "ab"]
    with pytest.raises(FileError, match="several jobs wrote all, and"):
        lab.run(tasks, submission={"backward_common_files": ["all", "constant"]})
    assert {each.read_text() for each in lab.work.glob(".dispatcher/superseded/**/all")} | {lab.read("all")} == {
        "a\n",
        "b\n",
    }
