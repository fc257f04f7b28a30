"""Rules change nothing: between two entries, the state and its indexes stay as they are."""

import pytest

from dispatcher.model import Cause
from dispatcher.record.record import Record
from tests.engine.model_cluster import World, drive, write_inputs
from tests.support.states import indexes_of, rows_of


@pytest.mark.parametrize("pool", [False, True])
def test_only_entries_change_the_state(tmp_path, monkeypatch, pool):
    apply, after_the_last, compared = Record._apply, {}, []

    def watched(record, entry):
        if record.state in after_the_last:
            compared.append(type(entry).__name__)
            assert (rows_of(record.state), indexes_of(record.state)) == after_the_last[record.state]
        apply(record, entry)
        after_the_last[record.state] = rows_of(record.state), indexes_of(record.state)

    monkeypatch.setattr(Record, "_apply", watched)
    names, resources = [f"t{n}" for n in range(6)], {"pool": pool, "max_jobs": 2}
    world = World(job_faults=[Cause.PREEMPTED, Cause.TIME_LIMIT], queue_delay=5)
    write_inputs(tmp_path, dict.fromkeys(names, "first"))
    drive(world, tmp_path, names, resources, exit_on_submit=True)
    write_inputs(tmp_path, {"t0": "edited"})
    drive(world, tmp_path, names, resources)
    assert {"Intended", "Events", "Judged", "Revoked", "Collected"} <= set(compared)
