"""Content is sent once in a run, and with a cache once in all."""

import contextlib
import hashlib
import io
import json
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from dispatcher import ConfigError, Machine, Submission, Task
from dispatcher.contexts import s3, transfer
from dispatcher.contexts.disk_shelf import DiskCache
from dispatcher.contexts.store_cache import StoreCache
from dispatcher.contexts.transfer import LARGE, InputFile
from dispatcher.engine.files import transfers
from dispatcher.engine.files.sending import Sender
from dispatcher.engine.ledger import digests
from dispatcher.errors import FileError, RemoteError
from dispatcher.model import Run
from tests.backends import aws
from tests.backends.google_cloud import google_cloud
from tests.backends.schedulers import configure_yarn
from tests.backends.shell_and_slurm import configure

MIB = 1 << 20
STORES = [pytest.param(name, marks=pytest.mark.cloud) for name in ("s3", "gcs")]
everywhere = pytest.mark.parametrize("place", ["Local", "SSH", *STORES])
disk_and_store = pytest.mark.parametrize("place", ["Local", STORES[0]])


@pytest.fixture
def far(lab, place):
    with contextlib.ExitStack() as stack:
        if place == "s3":
            stack.enter_context(aws.configure(lab, "AWSBatch", "S3"))
        elif place == "gcs":
            stack.enter_context(google_cloud(lab))
        else:
            configure(lab, "Shell", place)
        lab.machine["cache_size"], lab.check_interval = "100M", 0.1
        yield lab


@pytest.fixture
def cached(lab):
    lab.machine["cache_size"] = "100M"
    return lab


@pytest.fixture
def sent(monkeypatch):
    """The size of each input that is opened to be sent."""
    sizes, opening = [], InputFile.__init__

    def noting(self, path, expected, meter):
        sizes.append(expected.size)
        opening(self, path, expected, meter)

    monkeypatch.setattr(InputFile, "__init__", noting)
    return sizes


def content(seed, size=MIB):
    return random.Random(seed).randbytes(size)


def digest(data):
    return hashlib.sha256(data).hexdigest()[:32]


def reader(lab, name, data, then=":"):
    lab.write(f"{name}/big", data)
    return Task(f"sha256sum <big >sum; {then}", name, ["big"], ["sum"])


def use(lab, name, data, then=":", **options):
    lab.run([reader(lab, name, data, then)], **options)
    assert lab.read(f"{name}/sum")[:32] == digest(data)


def in_cache(lab):
    with contextlib.closing(lab.load_machine()) as machine:
        return [entry.digest for entry in machine.context.cache.entries()]


@everywhere
def test_a_loop_sends_its_model_once_and_nothing_that_it_has_fetched(far, sent):
    model = content(0, MIB + 1)
    far.write("r0/model", model)
    far.run([Task("cat model model >data; echo spoilt >model", "r0", ["model"], ["data"])])
    far.write("r1/model", model).chmod(0o750)
    os.utime(far.work / "r1/model", (10**9, 10**9))
    shutil.copy(far.work / "r0/data", far.work / "r1")
    second = Task("cat model data | sha256sum >sum; stat -c '%a %Y %h' model >stat", "r1", ["*a", "model"], ["s*"])

    assert far.submission([second]).plan().bytes_to_send == 0
    far.run([second])
    assert sent == [len(model)]
    assert far.read("r1/sum")[:32] == digest(model * 3)
    assert far.read("r1/stat") == f"750 {10**9} 1\n"


@pytest.mark.parametrize(
    ("place", "size"), [("SSH", 100_000), ("SSH", LARGE), pytest.param("s3", 100_000, marks=STORES[0].marks)]
)
def test_without_a_cache_repeated_content_is_sent_once_across_batches(far, sent, size, monkeypatch):
    monkeypatch.setattr(transfers, "BATCH_TASKS", 1)
    del far.machine["cache_size"]
    data = content(1, size)
    tasks = [reader(far, f"t{i}", data, "echo spoilt >>big") for i in range(3)]
    for i, task in enumerate(tasks):
        far.write(f"t{i}/own", str(i))
        task.forward_files.append("own")

    assert far.submission(tasks).plan().bytes_to_send == size + 3
    far.run(tasks, {"group_size": 3})
    assert sum(sent) == size + 3
    assert {far.read(f"t{i}/sum")[:32] for i in range(3)} == {digest(data)}
    assert in_cache(far) == []


@pytest.mark.parametrize("place", ["SSH"])
def test_each_copy_of_a_repeated_file_is_its_tasks_own(far, sent):
    data, modes = content(1, 100_000), (0o644, 0o750, 0o600)
    tasks = [reader(far, f"t{i}", data, "stat -c '%a %.9Y %h' big >>sum; echo spoilt >>big") for i in range(3)]
    for i, mode in enumerate(modes):
        (far.work / f"t{i}/big").chmod(mode)
        os.utime(far.work / f"t{i}/big", ns=(0, 10**18 + i))

    assert far.submission(tasks).plan().bytes_to_send == len(data)
    far.run(tasks, {"group_size": 3}, {"retry_count": 0}, clean=False)
    assert sent == [len(data)]
    for i, mode in enumerate(modes):
        assert far.read(f"t{i}/sum") == f"{hashlib.sha256(data).hexdigest()}  -\n{mode:o} {10**9}.{i:09} 1\n"


@pytest.mark.parametrize("place", ["Local", *STORES])
def test_a_damaged_entry_is_sent_again_and_mended(far, place, sent):
    data = content(2)
    use(far, "a", data)
    if place == "Local":
        (far.remote / "cache" / digest(data)).chmod(0o600)
        (far.remote / "cache" / digest(data)).write_bytes(content(3))
    else:
        far.load_machine().context.put_object(f"cache/{digest(data)}", io.BytesIO(content(3)))
    use(far, "b", data)
    use(far, "c", data)
    assert sent == [MIB, MIB]


def test_damage_does_not_reach_a_run_whose_shelf_shares_the_entry(cached):
    data = content(2)
    first = reader(cached, "a", data)
    cached.run([first], clean=False)
    (cached.remote / "cache" / digest(data)).chmod(0o600)
    (cached.remote / "cache" / digest(data)).write_bytes(content(3))
    cached.run([first, reader(cached, "b", data)])
    assert cached.read("b/sum")[:32] == digest(data)


@pytest.mark.parametrize("place", ["Local", "SSH"])
def test_damage_between_two_uploads_of_one_driver_reaches_no_task(far, monkeypatch):
    monkeypatch.setattr(transfers, "BATCH_TASKS", 1)
    data, send, uploads = content(2), Sender.send, []

    def send_and_spoil(*arguments):
        send(*arguments)
        uploads.append(far.remote / "cache" / digest(data))
        uploads[-1].chmod(0o600)
        uploads[-1].write_bytes(content(3))

    monkeypatch.setattr(Sender, "send", send_and_spoil)
    far.run([reader(far, name, data) for name in "ab"])
    assert len(uploads) == 2
    assert {far.read(f"{name}/sum")[:32] for name in "ab"} == {digest(data)}


@pytest.mark.parametrize("place", STORES[:1])
def test_a_store_does_not_cache_what_an_earlier_driver_left_in_the_run_folder(far):
    data = content(2)
    tasks = [reader(far, name, data) for name in "ab"]
    far.run(tasks[:1], dry_run=True)
    store = far.load_machine().context
    store.put_object(f"{far.run_id}/inputs/{digest(data)}", io.BytesIO(content(3)))
    far.run(tasks, dry_run=True)
    use(far, "c", data, submission={"name": "another run"})


@pytest.mark.parametrize("place", STORES[:1])
def test_a_store_does_not_cache_an_edit_that_left_the_times_alone(far, monkeypatch):
    """As a write through a memory map may."""
    for module in (digests, transfer):
        monkeypatch.setattr(module, "stamp_of", lambda status: 1)
    monkeypatch.setattr(digests, "_TICK_NS", 0)
    task = reader(far, "a", content(2))
    far.run([task], machine={"cache_size": 0})
    far.write("a/big", content(3))
    (far.work / "a/sum").unlink()
    with pytest.raises(FileError, match=r"a/big changed .* touch"):
        far.run([task])
    assert in_cache(far) == []


@pytest.mark.parametrize("place", STORES[:1])
def test_a_plan_does_not_count_on_an_object_that_has_expired(far):
    far.run([reader(far, "a", content(2))], dry_run=True)
    far.load_machine().context.delete_objects([f"cache/{digest(content(2))}"])
    assert far.submission([reader(far, "b", content(2))], name="another run").plan().bytes_to_send == MIB


@disk_and_store
def test_the_entries_that_were_used_longest_ago_go_first(far):
    far.machine["cache_size"] = "2M"
    old, unused, new = map(content, range(3))
    for name, data in zip("abcd", (old, unused, old, new), strict=True):
        use(far, name, data)
    assert in_cache(far) == [digest(new), digest(old)]


def test_only_files_from_1_mib_up_to_its_size_enter(cached):
    cached.machine["cache_size"] = "2M"
    files = [content(0, MIB - 1), content(1), content(2, 2 * MIB + 1)]
    cached.run([reader(cached, f"t{i}", data) for i, data in enumerate(files)])
    assert in_cache(cached) == [digest(files[1])]
    assert (cached.remote / "cache").stat().st_mode & 0o777 == 0o700
    assert (cached.remote / "cache" / digest(files[1])).stat().st_mode & 0o777 == 0o400


@pytest.mark.parametrize("place", ["Local", "SSH", STORES[0]])
def test_emptying_it_in_the_middle_of_an_upload_costs_nothing(far, sent, monkeypatch):
    def and_clear(lend):
        return lambda *arguments: (lend(*arguments), far.load_machine().clear_cache())[0]

    use(far, "a", content(4))
    for kind in (DiskCache, StoreCache):
        monkeypatch.setattr(kind, "lend", and_clear(kind.lend))
    use(far, "b", content(4))
    assert sent == [MIB]
    assert in_cache(far) == []


@pytest.mark.parametrize("place", ["Local", "SSH"])
def test_a_purge_of_the_shelf_in_the_middle_of_an_upload_is_made_good(far, monkeypatch):
    keep, purged = DiskCache.keep, []

    def keep_and_purge(self, run, digests):
        damaged = keep(self, run, digests)
        if not purged:
            purged.extend([far.remote / "cache", far.remote / run.id / "blobs"])
            for folder in purged:
                shutil.rmtree(folder)
        return damaged

    monkeypatch.setattr(DiskCache, "keep", keep_and_purge)
    use(far, "a", content(5))
    assert purged


def test_content_that_arrives_changed_is_given_to_no_task(cached, monkeypatch):
    keep = DiskCache.keep

    def spoil_and_keep(self, run, digests):
        for each in digests:
            (cached.remote / run.id / "blobs" / each).write_bytes(content(7))
        return keep(self, run, digests)

    monkeypatch.setattr(DiskCache, "keep", spoil_and_keep)
    with pytest.raises(FileError, match="a/big keeps arriving"):
        cached.run([reader(cached, "a", content(6), cached.note("a"))])
    assert not cached.ran()
    assert in_cache(cached) == []


def test_drivers_share_a_cache_that_is_too_small_for_them(cached):
    cached.machine["cache_size"] = "2M"
    files = list(map(content, range(4)))

    def drive(number):
        for turn in range(2):
            tasks = [reader(cached, f"d{number}/{turn}.{i}", data, "cp big copy") for i, data in enumerate(files)]
            for task in tasks:
                task.task_work_path = task.task_work_path.partition("/")[2]
                task.backward_files.append("copy")
            Submission(cached.work / f"d{number}", cached.load_machine(), task_list=tasks).run_submission()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(drive, range(3)))
    sums = {path: path.read_text()[:32] for path in cached.work.glob("d*/*/sum")}
    assert len(sums) == 24
    assert all(found == digest(files[int(path.parent.name[-1])]) for path, found in sums.items())
    assert len(in_cache(cached)) <= 2


@pytest.mark.parametrize("name", ["notes.txt", ".hidden", "0" * 32])
def test_a_folder_of_the_users_that_is_called_cache_is_left_alone(cached, name, caplog):
    (cached.remote / "cache").mkdir()
    (cached.remote / "cache" / name).write_text("mine")
    use(cached, "a", content(8))
    assert "is not a cache of yours" in caplog.text
    with pytest.raises(RemoteError, match="is not a cache of yours"):
        cached.load_machine().clear_cache()
    assert os.listdir(cached.remote / "cache") == [name]


def test_nothing_is_written_through_a_link_that_has_an_entrys_name(cached):
    use(cached, "a", content(8))
    (mine := cached.root / "mine").mkdir()
    (cached.remote / "cache" / digest(content(9))).symlink_to(mine)
    use(cached, "b", content(9))
    assert os.listdir(mine) == []


def test_a_cache_whose_mark_was_purged_is_still_used(cached, sent):
    use(cached, "a", content(8))
    (cached.remote / "cache/.dispatcher").unlink()
    use(cached, "b", content(8))
    assert sent == [MIB]


@pytest.mark.parametrize("place", STORES[:1])
def test_in_a_store_only_its_own_objects_are_cleared_and_large_ones_are_copied_in_parts(far, sent, monkeypatch):
    monkeypatch.setattr(s3, "_COPIED_PART", 5 * MIB)
    machine, foreign = far.load_machine(), ["cache/" + "0" * 32, "cache/notes"]
    for key in foreign:
        machine.context.put_object(key, io.BytesIO(b"mine"))
    for name in "ab":
        use(far, name, content(9, 6 * MIB))
    assert sent == [6 * MIB]
    assert machine.clear_cache()[1:] == (1, 6 * MIB, 100 * MIB)
    assert [key for key, _ in machine.context.list_objects("")] == foreign


@pytest.mark.parametrize("place", STORES[:1])
def test_a_pack_that_counts_on_a_lost_object_is_replaced(far):
    del far.machine["cache_size"]
    data = content(10, 100_000)
    tasks = [reader(far, name, data) for name in "ab"]
    far.run(tasks, dry_run=True)
    store = far.load_machine().context
    store.delete_objects([f"{far.run_id}/inputs/{digest(data)}"])
    assert store.names(Run(far.run_id, far.work), "inputs")
    far.run(tasks[:1])  # Now the file is not repeated, and belongs in the pack.
    assert far.read("a/sum")[:32] == digest(data)


def test_the_commands_show_and_empty_it(cached):
    file, where = cached.file([reader(cached, "a", content(11))]), cached.remote / "cache"
    assert cached.cli("cache", file).stdout == f"{where}: 0 files, 0 B, 0% of cache_size\n"
    assert "send    1.0 MB of inputs" in cached.cli("plan", file).stdout
    assert not where.exists()
    cached.cli("run", file)
    assert json.loads(cached.cli("plan", file, "--rerun", "--json").stdout)["bytes_to_send"] == 0
    shown = json.loads(cached.cli("cache", file, "--json").stdout)
    assert shown == {"location": str(where), "files": 1, "size": MIB, "limit": 100 * MIB}
    assert cached.cli("cache", file, "--clear").stdout == f"{where}: removed 1 file, 1.0 MB\n"
    assert in_cache(cached) == []


def test_in_place_there_is_nothing_to_cache(lazy):
    lazy.machine["cache_size"] = "1G"
    assert lazy.submission(lazy.tasks(1)).plan().bytes_to_send is None
    assert "nothing is sent" in lazy.cli("cache", lazy.file(lazy.tasks(1)), status=2).stderr


def test_a_store_that_cannot_copy_says_so(lab, monkeypatch, caplog):
    configure_yarn(lab, monkeypatch).run(lab.tasks(1), machine={"cache_size": "1G"}, dry_run=True)
    assert "cache_size is ignored: HDFSContext cannot keep a cache" in caplog.text


@pytest.mark.parametrize(("size", "limit"), [("20G", 20 << 30), (" 1.5 gb", 3 << 29), (0, 0), ("0G", 0), (None, 0)])
def test_sizes_as_people_write_them(lab, size, limit):
    machine = Machine.deserialize(lab.load_machine(cache_size=size).serialize())
    assert machine.cache_usage().limit == limit


@pytest.mark.parametrize("size", [20, "20", "lots", "-1G", True, "9" * 400 + "G"])
def test_an_unclear_size_is_refused(lab, size):
    with pytest.raises(ConfigError, match="cache_size"):
        lab.load_machine(cache_size=size)


@pytest.mark.parametrize("place", ["s3"])
def test_a_large_input_keeps_the_space_at_the_end_of_its_name(far):
    far.write("a/in/data ", content(1))
    far.run([Task("wc -c in/* >n", "a", ["in"], ["n"])])
    assert far.read("a/n") == "1048576 in/data \n"
