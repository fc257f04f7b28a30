"""Cost and time left, from records whose times are made up; and tables of real runs."""

import json
import pickle
import time

import pytest
import yaml

from dispatcher import Task
from dispatcher.engine.rules import time_left
from dispatcher.model import Needs, Presence, Seat, TaskSpec
from dispatcher.record import entries
from dispatcher.record.events import parse
from dispatcher.record.state import State
from dispatcher.record.values import Allocation, Phase, Raised
from dispatcher.views import usage

HOUR = 3600


class Story:
    def __init__(self, *needs):
        self.state = State()
        self.tell(entries.RunOpened("r", "here", ready=True))
        self.tell(entries.TreeAdded("t", ()))
        self.tell(entries.TasksAdded([self.row(f"t.{i}", "", each) for i, each in enumerate(needs)]))
        self.tell(entries.Listed(list(self.state.tasks)))

    def row(self, uid, first_uid, needs=Needs()):  # noqa: B008
        return entries.Row(uid, first_uid, uid, 0, TaskSpec(uid, ("true",), (), (), "log", "err", None, (), needs))

    def tell(self, entry):
        entry.apply(self.state)

    def job(self, uids, allocation, *events, seat=None):
        name = f"r-h-{len(self.state.jobs)}"
        self.tell(entries.Intended(0, "r", "", "", Raised(), False, {name: uids}, (), allocation, seat))
        self.tell(entries.Seen(0, [entries.Sighting(name, name, Presence.WAITING)]))
        self.tell(entries.Events(0, {name: (0, parse("".join(f"{hours * HOUR} {text}\n" for hours, text in events)))}))
        return name

    def close(self, name, *uids, peak=None):
        self.tell(entries.Seen(0, [entries.Sighting(name, name, Presence.ENDED, peak_memory=peak)]))
        self.tell(
            entries.Judged(
                1, [entries.Verdict.moving(self.state.tasks[uid], Phase.PENDING) for uid in uids], {name: None}
            )
        )


def test_every_hour_of_every_job_is_useful_failed_superseded_or_idle():
    story, two_slots = Story(Needs(), Needs()), Allocation("", 2, 4, 1, 2)
    events = [
        (1, "begin 1 n"),
        (1, "start 0"),
        (1, "start 1"),
        (2, "end 0 1 0 exit"),
        (4, "end 1 0 0 ok"),
        (5, "exit done 1"),
    ]
    story.close(story.job(["t.0", "t.1"], two_slots, *events), "t.0", peak=1000)
    story.tell(entries.TasksAdded([story.row("t.new", "t.1")]))
    events = [
        (9, "begin 2 n"),
        (9, "start 0"),
        (10, "alive 1"),
        (20, "begin 2 n"),
        (20, "start 0"),
        (22, "end 0 0 0 ok"),
    ]
    story.close(story.job(["t.0"], two_slots, *events, (22, "exit done 0")))
    found = usage.of(story.state)
    assert found["core_hours"] == pytest.approx({"useful": 8, "failed": 8, "superseded": 12, "idle": 28, "total": 56})
    assert found["gpu_hours"] == pytest.approx({"useful": 2, "failed": 2, "superseded": 3, "idle": 7, "total": 14})
    assert (found["jobs"], found["task_seconds"]["max"], found["peak_memory_mib"]) == (2, 2 * HOUR, 1000)
    assert found["suggested"] == {"walltime": "05:00:00", "memory": "1250M"}


def test_a_task_with_a_share_is_charged_that_and_saved_progress_is_useful():
    story, node = Story(Needs(cpus=3, gpus=1)), Allocation("", 1, 8, 4, 2, True)
    events = [(1, "begin 1 n"), (1, "start 0"), (2, "saved 0 1"), (3, "end 0 143 0 stopped"), (3, "exit walltime 143")]
    story.close(story.job(["t.0"], node, *events), "t.0")
    found = usage.of(story.state)
    assert (found["core_hours"]["useful"], found["core_hours"]["idle"], found["gpu_hours"]["useful"]) == (6, 10, 2)


@pytest.mark.parametrize(("seat", "slots", "hours"), [(None, 1, None), (Seat("p", 0), 1, 4.5), (Seat("p", 0), 2, 2.25)])
def test_a_time_left_counts_slots_and_needs_no_job_that_is_queued(seat, slots, hours):
    story, allocation = Story(*[Needs()] * 6), Allocation(slots=slots)
    events = [(0, "begin 1 n"), (0, "start 0"), (1, "end 0 0 0 ok"), (1, "start 1")]
    story.job(["t.0", "t.1", "t.2"], allocation, *events, seat=seat)
    story.job(["t.3", "t.4", "t.5"], allocation, seat=seat and seat._replace(number=1))
    assert time_left.estimate(story.state, 1.5 * HOUR, False) == (hours and hours * HOUR)
    assert time_left.estimate(story.state, 9 * HOUR, False) is None  # The running task is far overdue.


def test_no_time_left_is_shown_before_anything_is_known():
    story = Story(Needs(), Needs(seconds=60))
    story.job(["t.0", "t.1"], Allocation(slots=1), (0, "begin 1 n"), (0, "start 0"))
    assert time_left.estimate(story.state, 1, True) is None


def test_a_real_run_adds_up_and_its_report_counts_the_replaced_job(lab):
    for content in "ab":
        lab.write("t/in", content)
        lab.run([lab.task("t", "sleep 0.3")], {"cpu_per_node": 2})
    found = json.loads(lab.cli("usage", "work", "--json").stdout)
    *parts, total = found["core_hours"].values()
    assert sum(parts) == pytest.approx(total) and found["gpu_hours"]["total"] == 0
    assert min(found["core_hours"]["useful"], found["core_hours"]["superseded"]) > 0.6 / HOUR
    assert "work: 2 jobs" in lab.cli("usage", "work").stdout
    lab.cli("report", "work")
    (run,) = json.JSONDecoder().raw_decode((lab.root / "report.html").read_text().partition('"runs":')[2])[0]
    assert (len(run["jobs"]), run["names"], run["usage"]["core_hours"]) == (
        2,
        ["t", "t (earlier)"],
        found["core_hours"],
    )


def test_parameters_and_times_are_in_results_metrics_and_notebook_tables(lab):
    points = [{"lr": 0.1, "loss": "<b>l2"}, {"lr": 0.2, "loss": "=1"}]
    began = time.time()
    returned = lab.submission(Task.map("echo loss={lr}", points, backward_files="log")).run_submission()
    first, _ = lab.record.tasks()
    assert (first.params, began < first.began <= first.ended < time.time()) == (points[0], True)
    assert lab.cli("metrics", "work", "loss", "--params", "--csv").stdout.splitlines() == [
        "task,state,lr,param:loss,loss",
        "task.000000,done,0.1,<b>l2,0.1",
        "task.000001,done,0.2,'=1,0.2",
    ]
    status, metrics = lab.record.status(), lab.record.metrics("loss", params=True)
    for shown in (returned, status, metrics, lab.record.tasks()):
        assert "<td>task.000000</td><td>done</td><td>0.1</td><td>&lt;b&gt;l2</td>" in shown._repr_html_()
    for plain in (status, metrics):
        assert yaml.safe_load(yaml.safe_dump(plain)) == pickle.loads(pickle.dumps(plain)) == plain


def test_check_and_queue_follow_references(lab):
    (lab.root / "base.json").write_text(json.dumps(lab.machine))
    (lab.root / "machine.json").write_text('{"$ref": "base.json"}')
    for command in ("check", "queue"):
        assert "--allow-ref" in lab.cli(command, "machine.json", status=2).stderr
        lab.cli(command, "machine.json", "--allow-ref")
