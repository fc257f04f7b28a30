"""The record's format, and replay."""

import json
import tarfile
from pathlib import Path

import msgspec
from hypothesis import given, settings
from hypothesis import strategies as st

from dispatcher import model
from dispatcher.engine.resume import hashes
from dispatcher.model import Input, TaskSpec
from dispatcher.record import entries, journal, last_words, values
from dispatcher.record.record import Record
from dispatcher.script import layout

SAMPLES = Path(__file__).parent / "samples"
with tarfile.open(SAMPLES / f"format-{journal.FORMAT}/live-remote.tar.gz") as archive:
    RECORD = archive.extractfile(next(name for name in archive.getnames() if name.endswith(".jsonl"))).read()


def record_of(folder, data):
    (folder / ".dispatcher").mkdir(exist_ok=True)
    (folder / ".dispatcher/a.jsonl").write_bytes(data)
    return Record(folder / ".dispatcher/a.jsonl")


@settings(max_examples=150)
@given(cut=st.integers(0, len(RECORD)))
def test_replay_survives_any_truncation_and_appending_goes_on(tmp_path, cut):
    record = record_of(tmp_path, RECORD[:cut]).catch_up()
    assert (record.damage, record.state.changes) == (None, RECORD[:cut].count(b"\n"))
    record.lock().add(entries.Arrived("new", 1))
    record.close()
    again = Record(record.path).catch_up()
    assert (again.damage, again.state.changes, "new" in again.state.arrived) == (None, record.state.changes, True)


@settings(max_examples=150)
@given(position=st.integers(0, RECORD.rindex(b"\n", 0, -1) - 1), bit=st.integers(0, 7))
def test_any_flipped_bit_is_noticed(tmp_path, position, bit):
    data = bytearray(RECORD)
    data[position] ^= 1 << bit
    record = record_of(tmp_path, data)
    try:
        record.catch_up()
    except journal.RecordError as error:
        assert "has format" in str(error)
    else:
        assert record.state.changes == RECORD[:position].count(b"\n")
        assert record.damage or RECORD[position + 1 :].count(b"\n") <= 2


def test_a_missing_line_is_noticed(tmp_path):
    lines = RECORD.splitlines(keepends=True)
    assert "line 4" in str(record_of(tmp_path, b"".join(lines[:3] + lines[4:])).catch_up().damage)


def test_hashes_never_change():
    spec = TaskSpec("a", ("cat in >out",), ("in",), ("out",), "log", "err", None, (Input("in", "d" * 32, 1, 2, False),))
    assert (hashes.of_task(spec, hashes.of_common(())), hashes.of_job("ba")) == (
        "d4becfc34d7a0d575228",
        "0473ef2dc0",
    )


def test_no_entry_or_cause_changes_without_a_new_format():
    assert vocabulary() == json.loads((SAMPLES / f"format-{journal.FORMAT}/vocabulary.json").read_text())


def test_a_name_that_is_not_utf_8_survives_the_record(tmp_path):
    record = record_of(tmp_path, b"").lock()
    record.add(entries.Arrived("caf\udce9", 1))
    record.close()
    assert Record(record.path).catch_up().state.arrived == {"caf\udce9": 1}


def vocabulary():
    """The names that a record may hold, most of which a sample run does not show."""
    names = {kind.__name__: [each.value for each in kind] for kind in (layout.TaskEnd, layout.ScriptEnd)}
    for name, schema in msgspec.json.schema(entries.AnyEntry)["$defs"].items():
        names[name] = schema.get("enum") or list(schema.get("properties", ())) or fields_of(name)
    return dict(sorted(names.items()))


def fields_of(name):
    modules = {module.__name__: module for module in (entries, entries.events, values, model, last_words)}
    home, _, name = name.rpartition(".")
    kind = next(vars(each)[name] for each in modules.values() if name in vars(each) and home in ("", each.__name__))
    return list(getattr(kind, "_fields", None) or kind.__struct_fields__)
