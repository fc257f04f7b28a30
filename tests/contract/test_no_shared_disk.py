"""Where jobs share no disk, what comes home must still add up."""

import contextlib
import os
import threading

import pytest

from dispatcher import Task
from dispatcher.errors import FileError
from tests.backends import aws, bohrium

pytestmark = pytest.mark.cloud
s3_only = pytest.mark.parametrize("reclaim", ["S3"], indirect=True)


@pytest.fixture(params=["S3", "Bohrium"])
def reclaim(lab, request):
    """Sets the lab up, and gives a function that takes the running job's host away."""
    if request.param == "S3":
        with aws.configure(lab, "AWSBatch", "S3"):
            yield lambda: lab.batch.end(lab.batch.running()[0], "Host EC2 (instance i-1) terminated.")
    else:
        with bohrium.serving(lab, "Bohrium") as platform:
            yield lambda: platform.reclaim(platform.started[0])


def stalling(lab):
    """Notes b, and waits if that was the first time."""
    return f'{lab.note("b")}; [ "$(grep -c b {lab.ledger})" = 2 ] || {lab.gate()}'


@contextlib.contextmanager
def reclaimed(lab, reclaim):
    thread = threading.Thread(target=lambda: (lab.wait_for("b"), reclaim()))
    thread.start()
    yield
    thread.join()


def test_a_reclaim_keeps_what_finished_tasks_gave_to_the_common_outputs(lab, reclaim):
    first = lab.task("a", "mkdir -p ../sum; echo A >../sum/a")
    tasks = [first, Task(f"{stalling(lab)}; mkdir -p ../sum; : >../sum/b", "b")]
    with reclaimed(lab, reclaim):
        lab.run(tasks, {"group_size": 2}, submission={"backward_common_files": ["sum"]})
    assert (sorted(os.listdir(lab.work / "sum")), lab.read("sum/a")) == (["a", "b"], "A\n")
    assert lab.ran() == {"a": 1, "b": 2}


def test_an_input_that_one_job_left_alone_does_not_undo_anothers_change(lab, reclaim):
    for name in ("db/a", "db/b b\n", "db/kept", "untouched"):
        lab.write(name, "old")
    tasks = [
        lab.task("a", "printf new >../db/a; ln -s ../untouched ../db/link; : >../db/temporary"),
        lab.task("b", "printf new >'../db/b b\n'"),
    ]
    both = ["db", "untouched"]
    lab.run(tasks, submission={"forward_common_files": both, "backward_common_files": both})
    found = {path.name: path.read_text() for path in (lab.work / "db").iterdir()}
    assert found == {"a": "new", "b b\n": "new", "kept": "old", "link": "old", "temporary": ""}


def test_what_only_a_failed_attempt_made_is_no_result(lab, reclaim):
    command = (
        'rm -rf res; mkdir res; [ "$DISPATCHER_ATTEMPT" = 2 ] || { mkdir res/x; : >res/x/bad; exit 1; }; : >res/good'
    )
    lab.run([Task(command, "t", [], ["res"])])
    assert os.listdir(lab.work / "t/res") == ["good"]


def test_a_common_output_that_the_job_removed_again_stays_away(lab, reclaim):
    tasks = [lab.task("a", "mkdir ../sum; : >../sum/1"), lab.task("b", "mv ../sum/1 ../sum/2")]
    lab.run(tasks, {"group_size": 2}, submission={"backward_common_files": ["sum"]})
    assert os.listdir(lab.work / "sum") == ["2"]


@s3_only
def test_a_common_file_that_two_jobs_wrote_is_no_result(lab, reclaim):
    again = 'echo x >../own; [ "$DISPATCHER_ATTEMPT" = 2 ] || exit 1'
    tasks = [lab.task("a", "echo a >>../all"), lab.task("b", f"echo b >>../all; {again}")]
    with pytest.raises(FileError, match="several jobs wrote all, "):
        lab.run(tasks, submission={"backward_common_files": ["all", "own"]})
    assert {each.read_text() for each in lab.work.glob("**/all")} == {"a\n", "b\n"}


@s3_only
def test_a_finished_steps_common_output_survives_a_reclaim(lab, reclaim):
    steps = [f"{lab.note('a')}; mkdir res; : >res/1", f"{stalling(lab)}; : >res/2"]
    with reclaimed(lab, reclaim):
        lab.run([Task(steps, "t")], submission={"backward_common_files": ["t/res"]})
    assert (sorted(os.listdir(lab.work / "t/res")), lab.ran()) == (["1", "2"], {"a": 1, "b": 2})


@s3_only
def test_files_that_another_slot_removes_fail_no_task(lab, reclaim):
    churn = f"until [ -e {lab.shared}/go ]; do touch ../sum/{{1..50}}; rm ../sum/*; done"
    tasks = [lab.task("churn", f"mkdir ../sum; {churn}"), *lab.tasks(4), lab.task("last", f"touch {lab.shared}/go")]
    lab.run(tasks, {"group_size": 0, "para_deg": 2}, {"retry_count": 0}, {"backward_common_files": ["sum"]})
    assert set(lab.ran().values()) == {1}
