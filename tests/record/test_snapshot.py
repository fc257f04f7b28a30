import msgspec
import pytest

from dispatcher import Task, TasksFailedError
from dispatcher.record import entries, sidecar, snapshot
from dispatcher.record.record import Record
from tests.support.states import always_snapshots, check_snapshots


@pytest.fixture
def path(lab, monkeypatch):
    """A record with failures, parts, checkpoints and an old version, and a snapshot of all of it."""
    monkeypatch.setattr(snapshot, "_ROWS_AT_ONCE", 2)
    saving = Task("echo 1 >state; echo bad >&2; exit 3", "saving", checkpoint_files=["state"], params={"T": 1.5})
    tasks = [lab.task("a", "mkdir -p ../all; touch ../all/a"), lab.task("b"), saving]
    for content in ("one", "two"):
        lab.write("b/in", content)
        with always_snapshots(), pytest.raises(TasksFailedError):
            lab.run(tasks, {"group_size": 0}, {"retry_count": 0}, {"backward_common_files": ["all"]})
    return lab.record.path


def replayed(path, monkeypatch):
    """The record, and how many of its lines were decoded."""
    lines, from_json = [], entries.from_json
    with monkeypatch.context() as patch:
        patch.setattr(entries, "from_json", lambda line: lines.append(line) or from_json(line))
        return Record(path).catch_up(), len(lines)


def test_only_the_lines_after_a_snapshot_are_replayed_and_the_state_is_the_same(lab, path, monkeypatch):
    record = Record(path).lock()
    record.add(entries.Named("later"))
    record.close()
    record, lines = replayed(path, monkeypatch)
    assert (record.state.name, lines) == ("later", 1)
    check_snapshots(lab.work)


def test_a_snapshot_counts_for_nothing_if_it_or_its_journal_has_been_damaged(lab, path, monkeypatch):
    file, whole = path.with_suffix(".snapshot"), path.read_bytes()
    good = file.read_bytes()
    assert file.stat().st_mode & 0o077 == 0
    places = [*range(0, len(good), len(good) // 20), *range(len(good) - 16, len(good))]
    flipped = [good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in places]
    for bad in (b"", good[:-1], good[: len(good) // 2], *flipped):
        file.write_bytes(bad)
        assert replayed(path, monkeypatch)[1] == whole.count(b"\n")
    file.write_bytes(good)
    path.write_bytes(whole.replace(b"saving", b"having", 1))
    assert Record(path).catch_up().damage
    path.write_bytes(b"".join(whole.splitlines(keepends=True)[:3]))
    assert Record(path).catch_up().state.changes == 3


def test_what_a_command_only_foresaw_reaches_no_snapshot(lab, path):
    record = Record(path).catch_up()
    record.add(entries.Named("foreseen"))
    with always_snapshots():
        record.lock().add(entries.Synced())
        record.save_snapshot()
    record.close()
    assert Record(path).catch_up().state.name is None


def test_a_value_that_only_the_journal_can_hold_does_not_fail_the_run(lab):
    class Float64(float):
        """As NumPy's."""

    with always_snapshots():
        lab.run([lab.task("t", command="echo $T >out")], {"envs": {"T": Float64(1.5)}})
    assert lab.read("t/out") == "1.5\n"
    check_snapshots(lab.work)


def test_a_snapshot_counts_for_nothing_in_a_build_with_other_fields(path, monkeypatch):
    schema = msgspec.json.schema
    monkeypatch.setattr(msgspec.json, "schema", lambda kind: str(schema(kind)).replace("'code'", "'signal'"))
    monkeypatch.setattr(sidecar, "_shape_of", sidecar._shape_of.__wrapped__)
    assert replayed(path, monkeypatch)[1] == path.read_bytes().count(b"\n")


def test_sessions_that_add_few_lines_to_a_record_of_many_tasks_soon_get_a_new_snapshot(lab, path, monkeypatch):
    monkeypatch.setattr(snapshot, "BYTES_PER_TASK_WALKED", snapshot.SHORTEST_GAIN // 10)
    lines = []
    for _ in range(8):
        record = Record(path).lock()
        record.add(entries.Began(0, "", "", False, record.state.settings))
        record.close()
        lines.append(replayed(path, monkeypatch)[1])
    assert lines == [1, 2, 3, 4, 1, 2, 3, 4]
