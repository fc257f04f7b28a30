"""The decisions that format 1 left to replay."""

import json
from pathlib import Path

import pytest

from dispatcher.record import converter
from dispatcher.record.journal import to_lines
from dispatcher.record.record import Record
from dispatcher.record.values import Phase

SAMPLE = next(Path(__file__).parent.glob("samples/format-1/record/*.jsonl"))
LINES = [{k: v for k, v in json.loads(line).items() if k != "crc"} for line in SAMPLE.read_text().splitlines()]
UNTIL_SUBMIT = LINES[: next(i for i, line in enumerate(LINES) if line["type"] == "Intended") + 1]
JOB, (UID, *_) = next(iter(UNTIL_SUBMIT[-1]["jobs"].items()))


def record_of(folder, lines):
    path = folder / ".dispatcher/a.jsonl"
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(to_lines(lines)[0])
    return Record(path).catch_up()


def judged(outcome, cause=None, detail=""):
    failure = cause and [cause, None, 0, detail, JOB]
    return {"type": "Judged", "time": 1, "verdicts": [[UID, outcome, failure]], "closed": {}}


@pytest.mark.parametrize(
    ("line", "phase", "attempts", "spent", "interruptions", "tag_number", "sent", "common_sent"),
    [
        (judged("done"), Phase.FINISHED, 1, 0, 0, 0, True, True),
        (judged("free"), Phase.PENDING, 0, 0, 0, 0, True, True),
        (judged("retry", "exit"), Phase.PENDING, 1, 1, 0, 0, True, True),
        (judged("interrupted", "preempted"), Phase.PENDING, 1, 0, 1, 0, True, True),
        (judged("failed", "cancelled"), Phase.FAILED, 1, 0, 0, 0, True, True),
        (judged("failed", "queue timeout"), Phase.FAILED, 1, 1, 0, 0, True, True),
        (judged("retry", "lost output"), Phase.PENDING, 1, 1, 0, 1, False, True),
        (judged("retry", "lost input", "model (common)"), Phase.PENDING, 1, 1, 0, 1, False, False),
        ({"type": "RunThinned"}, Phase.LIVE, 0, 0, 0, 0, False, True),
    ],
)
def test_a_verdict_comes_to_the_same_before_and_after_the_upgrade(
    tmp_path, line, phase, attempts, spent, interruptions, tag_number, sent, common_sent
):
    record = record_of(tmp_path, [*UNTIL_SUBMIT, line])
    for _ in range(2):
        task = record.catch_up().state.tasks[UID]
        counts = (task.phase, task.attempts, task.retries_spent, task.interruptions, task.tag_number)
        assert counts == (phase, attempts, spent, interruptions, tag_number)
        stock = record.state.stock_at("")
        assert (task.id in stock.tasks, task.tree in stock.trees) == (sent, common_sent)
        Record(record.path).lock().close()
    assert '"format":3' in record.path.read_text()


@pytest.mark.parametrize(("factor", "level"), [(1.0, 0), (2.0, 1)])
def test_a_time_limit_counts_only_if_there_was_a_factor(tmp_path, factor, level):
    lines = json.loads(json.dumps(UNTIL_SUBMIT).replace('"walltime_factor": 1.0', f'"walltime_factor": {factor}'))
    assert record_of(tmp_path, [*lines, judged("retry", "time limit")]).state.tasks[UID].raised.walltime == level


def test_the_events_of_its_jobs_are_understood():
    old = "1 end 0 0 0 purged a/in\n1 end 1 0 0 purged b/\n1 end 2 0 0 purged p (common)\n1 warn it was purged \n"
    assert converter.in_todays_words(old).splitlines() == [
        "1 end 0 0 0 lost-input a/in",
        "1 end 1 0 0 lost-folder b/",
        "1 end 2 0 0 lost-common p (common)",
        "1 warn it was purged ",
    ]
