"""AWSBatch against its stand-in: requests, faults, Spot reclaims, logs, and jobs without files."""

import contextlib
import json
import re
from pathlib import Path

import pytest

from dispatcher import Machine, Resources, Task, TasksFailedError
from dispatcher.errors import ChangeError, ConfigError, RemoteError, TryLaterError, UnknownOutcomeError
from dispatcher.machines.aws import base
from dispatcher.model import Cause, JobRef, Presence, Run
from tests.backends.aws import configure, image_with
from tests.standins.aws_batch import Batch
from tests.standins.s3_front import Front
from tests.support import s3
from tests.support.waiting import until

pytestmark = pytest.mark.cloud

EXAMPLE = Path(__file__).parents[2] / "examples" / "aws-batch"
RECLAIM = "Host EC2 (instance i-0123456789abcdef0) terminated."


@pytest.fixture
def aws(lab):
    with configure(lab, "AWSBatch", "S3"):
        yield lab


@pytest.fixture
def disk(lab):
    """For what does not depend on the store, as its jobs cost less."""
    with configure(lab, "AWSBatch", "Local"):
        yield lab


@pytest.fixture
def bare(lab):
    with configure(lab, "AWSBatch", "NoFiles"):
        yield lab


def refs(lab, known=True):
    run = Run(lab.run_id, lab.work)
    return [
        JobRef(run, each.name, each.launch, each.element, each.size, each.scope, each.id if known else None)
        for each in lab.state.jobs.values()
    ]


def failure_of(lab, tasks, resources=None, **machine):
    with pytest.raises(TasksFailedError) as caught:
        lab.run(tasks, resources, {"retry_count": 0, **machine})
    return caught.value.failures[0]


def test_the_example_runs_as_one_array(aws):
    machine, resources = (json.loads((EXAMPLE / f"{name}.json").read_text()) for name in ("machine", "resources"))
    machine["remote_root"] = machine["remote_root"].replace("my-bucket", aws.bucket)
    machine["remote_profile"]["endpoint_url"] = aws.machine["remote_profile"]["endpoint_url"]
    aws.machine = machine
    aws.run(aws.tasks(11), resources)
    assert [aws.read(f"t{i}/out") for i in range(11)] == [f"t{i}" for i in range(11)]
    assert [request["arrayProperties"] for request in aws.batch.requests("submitjob")] == [{"size": 2}]


@pytest.mark.parametrize("context", ["S3", "Local", "NoFiles"])
def test_check_passes_and_leaves_nothing(lab, context):
    with configure(lab, "AWSBatch", context):
        (lab.root / "machine.json").write_text(json.dumps(lab.machine))
        (lab.root / "resources.json").write_text(json.dumps({"group_size": 1, **lab.resources}))
        lab.cli("check", "machine.json", "resources.json")
        assert len(lab.batch.jobs) == 1
        assert not (s3.objects(lab.bucket) if context == "S3" else list(lab.remote.iterdir()))


def test_the_request_carries_the_resources_and_a_valid_name(disk):
    disk.batch.hold = "RUNNABLE"
    options = {"job_definition": "own-log-group", "priority": 0, "share_identifier": "a", "tags": {"n": 1}}
    resources = {"queue_name": "fair", "cpu_per_node": 8, "gpu_per_node": 2, "memory": "4G", "walltime": "2h"}
    disk.run([Task("true", ".", task_name="é: " + "x" * 200)], {**resources, "kwargs": options}, exit_on_submit=True)
    (request,) = disk.batch.requests("submitjob")
    needs = request.pop("containerOverrides")["resourceRequirements"]
    assert {each["type"]: each["value"] for each in needs} == {"VCPU": "8", "MEMORY": "4096", "GPU": "2"}
    assert request == {
        "jobName": f"{refs(disk)[0].launch}_{'x' * 200}"[:128],
        "jobQueue": "fair",
        "jobDefinition": "own-log-group",
        "retryStrategy": {"attempts": 1},
        "timeout": {"attemptDurationSeconds": 7200},
        "schedulingPriorityOverride": 0,
        "shareIdentifier": "a",
        "tags": {"n": "1"},
        "propagateTags": True,
    }
    assert len(disk.load_machine().query(refs(disk, known=False))) == 1


def test_a_staged_jobs_command_does_not_grow_with_its_tasks(aws):
    aws.run([aws.task("t0", ": " + "x" * 50_000)], {"envs": {"LONG": "y" * 20_000}})
    assert aws.read("t0/out") == "t0"
    assert len(json.dumps(aws.batch.requests("submitjob")[0]["containerOverrides"])) < 6600


@pytest.mark.parametrize(
    ("resources", "words"),
    [
        ({"queue_name": ""}, "queue_name"),
        ({"walltime": "30s"}, "60 s or more"),
        ({"number_node": 2}, "one node"),
        ({"kwargs": {"priority": 10_000}}, "from 0 to 9999"),
        ({"kwargs": {"tags": {"": "x"}}}, "a tag is"),
    ],
)
def test_impossible_resources_are_refused_before_any_call(disk, resources, words):
    with pytest.raises(ConfigError, match=words):
        disk.run(disk.tasks(1), resources)
    assert disk.batch.calls == []


def test_a_job_definition_is_required(disk):
    del disk.machine["remote_profile"]["job_definition"]
    with pytest.raises(ConfigError, match="needs job_definition"):
        disk.run(disk.tasks(1))


def test_many_jobs_are_described_by_the_hundred_and_an_array_is_cancelled_whole(disk):
    disk.batch.hold = "SUBMITTED"  # Its elements cannot be described yet.
    disk.run([Task(f": {i}", ".") for i in range(230)], exit_on_submit=True)
    machine = disk.load_machine()
    disk.batch.calls.clear()
    seen = machine.query(refs(disk))
    assert [len(request["jobs"]) for request in disk.batch.requests("describejobs")] == [100, 100, 30, 1]
    assert len(seen) == 230 and {each.presence for each in seen.values()} == {Presence.WAITING}
    assert machine.query(refs(disk, known=False)) == seen
    machine.cancel(refs(disk))
    assert len(disk.batch.requests("terminatejob")) == 1
    assert {each.cause for each in machine.query(refs(disk)).values()} == {Cause.CANCELLED}


def test_listings_go_through_all_pages_and_queues(bare):
    bare.batch.hold, bare.batch.page = "RUNNABLE", 2
    bare.run([Task(f": {i}", ".") for i in range(5)], exit_on_submit=True)
    machine = bare.load_machine()
    assert machine.query(refs(bare, known=False)) == machine.query(refs(bare))
    assert sorted(job.name for job in machine.list_jobs()) == sorted(bare.state.jobs)
    assert len(machine.list_jobs("main")) == 5 and machine.list_jobs("other") == []


def test_an_array_whose_elements_run_is_listed_as_running(disk):
    disk.run(disk.tasks(2, disk.gate()), exit_on_submit=True)
    (job,) = disk.load_machine().list_jobs("main")
    assert (job.presence, job.reason) == (Presence.RUNNING, "2 RUNNING")


@pytest.mark.parametrize("state", ["SUBMITTED", "PENDING", "RUNNABLE", "STARTING"])
def test_cancel_works_before_a_job_runs(disk, state):
    disk.batch.hold = state
    disk.run(disk.tasks(1), exit_on_submit=True)
    assert disk.record.cancel() == 1
    assert [job.status for job in disk.batch.jobs.values()] == ["FAILED"]


def test_a_throttled_cancel_goes_on_where_it_stopped_and_spares_other_elements(disk, monkeypatch):
    monkeypatch.setattr("dispatcher.contexts.aws.ATTEMPTS", 1)
    disk.batch.hold = "RUNNABLE"
    disk.run(disk.tasks(3), exit_on_submit=True)
    machine, jobs = disk.load_machine(), refs(disk)
    disk.batch.faults["terminatejob"] = [None, "throttle"]
    with pytest.raises(TryLaterError):
        machine.cancel(jobs[:2])
    machine.cancel([*jobs[:2], jobs[0]._replace(id="forgotten", size=1)])
    assert [request["jobId"] for request in disk.batch.requests("terminatejob")] == [jobs[i].id for i in (0, 1, 1)]
    assert disk.live_jobs() == [jobs[2].name]


@pytest.mark.parametrize(
    ("fault", "kind", "calls"),
    [
        ("throttle", TryLaterError, 2),
        ("error", UnknownOutcomeError, 2),
        ("drop", UnknownOutcomeError, 2),
        ("garble", UnknownOutcomeError, 1),
    ],
)
def test_passing_faults_are_classed_once_the_sdks_repeats_have_met_them_too(disk, monkeypatch, fault, kind, calls):
    monkeypatch.setattr("dispatcher.contexts.aws.ATTEMPTS", 2)
    disk.batch.faults["listjobs"] = [fault] * 2
    with pytest.raises(RemoteError) as caught:
        disk.load_machine().list_jobs("main")
    assert type(caught.value) is kind and len(disk.batch.calls) == calls


@pytest.mark.parametrize("context", ["S3", "NoFiles"])
@pytest.mark.parametrize(("fault", "late"), [("lose", 0), ("lose", 2), ("drop", 0), ("throttle", 0)])
def test_a_fault_in_submitting_runs_nothing_twice(lab, context, fault, late):
    with configure(lab, "AWSBatch", context):
        lab.batch.faults.update(submitjob=[fault], describejobs=["throttle"])
        lab.batch.late = late
        grace = 0.5 if fault == "drop" else 60
        lab.run([Task(lab.note(name), ".") for name in "ab"], machine={"filesystem_grace": grace})
        until(lambda: not lab.batch.running())
        assert lab.ran() == {"a": 1, "b": 1}


def test_a_job_that_is_listed_only_after_it_was_given_up_runs_nothing(aws):
    aws.batch.faults["submitjob"] = ["lose"]
    aws.batch.hold, aws.batch.late = "RUNNABLE", 10**6
    tasks = aws.tasks(1)
    aws.run(tasks, exit_on_submit=True)
    assert len(aws.batch.jobs) == 2
    aws.batch.release()
    until(lambda: not aws.batch.running())
    aws.run(tasks)
    assert aws.ran() == {"t0": 1} and s3.objects(aws.bucket) == {}


def test_wrong_credentials_fail_at_once(disk, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "stranger")
    with pytest.raises(RemoteError, match="security token included in the request is invalid") as caught:
        disk.run(disk.tasks(1))
    assert not isinstance(caught.value, TryLaterError) and "gave up" not in str(caught.value)


def test_a_misspelt_queue_is_named_and_can_be_mended(disk):
    with pytest.raises(RemoteError, match="JobQueue mian not found"):
        disk.run(disk.tasks(1), {"queue_name": "mian"})
    disk.run(disk.tasks(1))
    assert disk.ran() == {"t0": 1}


@pytest.mark.parametrize("count", [1, 2])
def test_a_job_that_can_never_start_fails_with_the_reason(disk, monkeypatch, count):
    monkeypatch.setattr(base, "DOUBT", 1)
    failure = failure_of(disk, disk.tasks(count), {"cpu_per_node": 999}, filesystem_grace=0.5)
    assert failure.cause == "cannot start" and "MISCONFIGURATION:JOB_RESOURCE_REQUIREMENT" in failure.detail
    assert disk.live_jobs() == []


def test_a_job_that_is_called_misconfigured_while_its_instance_boots_is_waited_for(disk):
    driver = disk.drive(disk.file(disk.tasks(2), {"cpu_per_node": 999}, {"filesystem_grace": 0, "retry_count": 0}))
    until(lambda: len(disk.batch.requests("describejobs")) > 6 or driver.poll() is not None)
    disk.batch.release()
    assert driver.wait() == 0 and disk.ran() == {"t0": 1, "t1": 1}


def test_throttling_loses_none_of_the_logs_of_many_failed_jobs(bare):
    bare.run([Task(f"echo reason {i}", ".") for i in range(12)], clean=False)
    bare.batch.log_reads_a_second = 10
    tails = bare.load_machine().log_tails(refs(bare), 100)
    assert sorted(tails.values()) == sorted(b"reason %d\n" % i for i in range(12))


def test_a_run_goes_through_the_ordinary_noise_of_both_services(aws):
    with contextlib.closing(Front(noise=0.02)) as front:
        aws.machine["remote_profile"]["endpoint_url"]["s3"] = front.url
        aws.batch.noise, aws.batch.page = 0.2, 2
        aws.run(aws.tasks(12), {"group_size": 4}, {"retry_count": 0, "filesystem_grace": 2})
    assert front.failures and [aws.read(f"t{i}/out") for i in range(12)] == [f"t{i}" for i in range(12)]
    assert set(aws.ran().values()) == {1}


@pytest.mark.parametrize(
    ("action", "passes"),
    [
        *((f"batch:{each}", False) for each in ("SubmitJob", "DescribeJobs", "ListJobs")),
        *((each, True) for each in ("batch:TerminateJob", "batch:DescribeJobDefinitions", "logs:GetLogEvents")),
    ],
)
def test_check_names_a_missing_permission(bare, action, passes):
    bare.batch.denied.add(action)
    steps = bare.load_machine().check(Resources(**bare.resources))
    assert steps[-1].passed is passes and f"permission {action})" in "".join(step.detail for step in steps)


@pytest.mark.parametrize(
    ("request_like", "action"),
    [
        ("GET .*list-type", "ListBucket"),
        ("PUT ", "PutObject"),
        ("GET [^?]*$", "GetObject"),
        ("POST .*delete", "DeleteObject"),
        ("DELETE .*uploadId", "AbortMultipartUpload"),
    ],
)
def test_check_names_a_missing_permission_on_the_bucket(aws, request_like, action):
    with contextlib.closing(Front()) as front:
        aws.machine["remote_profile"]["endpoint_url"]["s3"] = front.url
        front.denies = lambda method, path: re.match(request_like, f"{method} {path}")
        aws.batch.denied.add("batch:DescribeJobs")  # So that no job is waited for.
        steps = aws.load_machine().check(Resources(**aws.resources))
    assert f"permission s3:{action})" in "".join(step.detail for step in steps)


@pytest.mark.parametrize(
    ("job", "cause"),
    [
        ({"statusReason": RECLAIM}, Cause.PREEMPTED),
        ({"statusReason": "Your Spot Task was interrupted."}, Cause.PREEMPTED),
        ({"statusReason": "Job attempt duration exceeded timeout", "isTerminated": True}, Cause.TIME_LIMIT),
        ({"container": {"reason": "OutOfMemoryError: Container killed due to memory usage"}}, Cause.OUT_OF_MEMORY),
        ({"container": {"reason": "OutOfMemoryError: container killed due to memory usage"}}, Cause.OUT_OF_MEMORY),
        ({"statusReason": "AlgorithmError: torch.OutOfMemoryError: CUDA out of memory"}, Cause.EXIT),
        ({"container": {"reason": "CannotPullContainerError: not found"}}, Cause.SETUP),
        ({"container": {"reason": "CannotPullContainerError: toomanyrequests: Rate exceeded"}}, Cause.NO_ROOM),
        ({"statusReason": "AlgorithmError: no module named preempt"}, Cause.EXIT),
        ({"statusReason": "by hand", "isCancelled": True}, Cause.CANCELLED),
    ],
)
def test_the_reason_for_a_failure_gives_its_cause(job, cause):
    assert base.observe("1", {"status": "FAILED", **job}).cause is cause


def test_a_registrys_limit_on_pulls_is_waited_out_and_spends_no_retry(disk):
    disk.batch.refused_pulls = 2
    disk.run(disk.tasks(2), machine={"retry_count": 0, "filesystem_grace": 0})
    assert disk.ran() == {"t0": 1, "t1": 1}


def test_an_unfamiliar_state_is_alive_and_a_lack_of_capacity_is_no_verdict():
    assert base.observe("1", {"status": "NEW"})[1:3] == (Presence.RUNNING, "NEW")
    waiting = base.observe("1", {"status": "RUNNABLE", "statusReason": "CAPACITY:INSUFFICIENT_INSTANCE_CAPACITY"})
    assert waiting.cause is None and waiting.reason.startswith("CAPACITY:")


def test_a_host_that_vanishes_costs_only_the_steps_that_were_running(aws):
    steps = [f"{aws.note('step1')}; echo 1 >a; ln -s /usr data", f"{aws.note('step2')}; {aws.gate()}; cat a >out"]
    tasks = [aws.task("t0"), Task(steps, "t1", [], ["out"]), aws.task("t2")]
    aws.run(tasks, {"group_size": 0}, exit_on_submit=True)
    aws.wait_for("step2")
    driver = aws.drive(aws.file(tasks, {"group_size": 0}, {"retry_count": 0}))
    until(lambda: (aws.work / "t0/out").exists())
    aws.batch.end(*aws.batch.running(), RECLAIM)
    aws.wait_for("step2", "step2")
    aws.open()
    assert driver.wait() == 0, driver.stdout.read()
    assert aws.ran() == {"t0": 1, "step1": 1, "step2": 2, "t2": 1}
    assert aws.read("t1/out") == "1\n"


def test_a_checkpoint_written_on_a_reclaims_warning_reaches_the_next_job(aws):
    wait = f"trap 'echo saved >checkpoint; exit 0' TERM; {aws.note('waiting')}; {aws.gate()}"
    tasks = [aws.task("t0", command=f"[ -e checkpoint ] || {{ {wait}; }}; cp checkpoint out")]
    tasks[0].checkpoint_files = ["checkpoint"]
    aws.run(tasks, exit_on_submit=True)
    aws.wait_for("waiting")
    aws.batch.end(*aws.batch.running(), "Your Spot Task was interrupted.", warning=True)
    until(lambda: not aws.batch.running())
    aws.run(tasks, machine={"retry_count": 0})
    assert aws.read("t0/out") == "saved\n" and aws.ran() == {"t0": 2, "waiting": 1}


def test_a_disk_that_is_not_mounted_is_named(disk):
    (disk.root / "mount").unlink()
    failure = failure_of(disk, disk.tasks(1))
    assert failure.cause == "set-up failed" and "is the disk mounted?" in failure.detail


def read_all(machine, job, cursor):
    text = b""
    while (page := machine.read_log(job, cursor))[1] != cursor:
        text, cursor = text + page[0], page[1]
    return text.decode().split(), cursor


def test_logs_lose_and_repeat_no_line_even_when_a_token_expires(bare):
    bare.batch.page = 2
    bare.run([Task("true", ".")], {"kwargs": {"job_definition": "own-log-group"}}, clean=False)
    machine, (job,), (stream,) = bare.load_machine(), refs(bare), bare.batch.streams
    del bare.batch.streams[stream]
    lines, cursor = read_all(machine, job, "")
    assert lines == []
    events = bare.batch.streams[stream] = []
    for expires in (0, 0, 1, 1, 0, 1):
        bare.batch.log_epoch += expires
        new = range(len(events), len(events) + 5)
        events += [{"timestamp": 1000 + i // 12, "message": str(i)} for i in new]
        lines, cursor = read_all(machine, job, cursor)
        assert lines == [str(i) for i in new]
    assert machine.log_tails([job], 100) == {job.name: b"28\n29\n"}


@pytest.mark.parametrize("context", ["S3", "NoFiles"])
def test_a_running_tasks_log_can_be_followed(lab, context):
    with configure(lab, "AWSBatch", context):
        lab.run([Task(f"echo one; {lab.gate()}; echo two", "t0")], exit_on_submit=True)
        with contextlib.closing(lab.record.logs("t0", follow=True)) as pages:
            assert next(filter(None, pages)) == b"one\n"
            lab.open()
            assert b"".join(pages) == b"two\n"


def test_without_files_a_stock_image_runs_the_command(bare):
    image_with(bare, "sh", "mkdir")
    (bare.shared / "set up").write_text("FROM=sourced\n")
    resources = {
        "group_size": 0,
        "source_list": [f"'{bare.shared}/set up'"],
        "envs": {"VALUE": "it's `x` $FROM"},
        "prepend_script": ["say() { printf '%s\\n' \"$1\"; }"],
        "append_script": [bare.note("after")],
    }
    steps = [f'say "$VALUE|${{PWD##*/}}|$BASH_VERSION" >{bare.shared}/said # comment', bare.note("a")]
    tasks = [Task(steps, "a b"), Task(bare.note("b"), ".")]
    bare.run(tasks, resources)
    assert (bare.shared / "said").read_text() == "it's `x` sourced|a b|\n"
    assert bare.ran() == {"a": 1, "b": 1, "after": 2}


def test_without_files_the_exit_status_decides(bare):
    bad = Task([f"{bare.note('bad')}; [[ bash ]] && echo Lost atoms >&2; exit 7", bare.note("never")], "bad")
    flaky = Task(f'{bare.note("flaky")}; [ "$DISPATCHER_ATTEMPT" = 2 ]', "flaky")
    with pytest.raises(TasksFailedError) as caught:
        bare.run([Task(bare.note("good"), "good"), bad, flaky], machine={"retry_count": 1})
    (failure,) = caught.value.failures
    assert (failure.name, failure.cause, failure.exit_code, failure.attempts) == ("bad", "exit", 7, 2)
    assert "Lost atoms" in str(caught.value)
    assert bare.ran() == {"good": 1, "bad": 2, "flaky": 2}


@pytest.mark.parametrize(
    ("task", "more", "words"),
    [
        (Task("true", "t", ["in"]), {}, "lists 't/in'"),
        (Task("true", "t", [], ["out"]), {}, "lists 'out'"),
        (Task("true", "t"), {"backward_common_files": ["all"]}, "common file 'all'"),
        (Task(": " + "x" * 8000, "t"), {}, "task 't'.*has room for"),
    ],
)
def test_without_files_what_cannot_work_is_refused_before_any_job(bare, task, more, words):
    with pytest.raises(ConfigError, match=words):
        bare.run([Task("true", "first"), task], submission=more)
    assert bare.batch.calls == []


def test_a_machine_without_files_needs_no_settings_to_load():
    machine = Machine.load_from_dict({"batch_type": "AWSBatch", "context_type": "NoFilesContext"})
    assert Machine.load_from_dict(machine.serialize()).address == "AWSBatch without files"


def test_a_job_that_another_account_cannot_know_is_named_before_it_runs_again(bare, caplog):
    tasks, machine = [Task("true", "t")], {"filesystem_grace": 0.2}
    (job,) = bare.run(tasks, machine=machine, exit_on_submit=True).belonging_jobs
    with contextlib.closing(Batch(bare.root / "other account")) as other:
        bare.machine["remote_profile"].update(endpoint_url=other.url)
        bare.run(tasks, machine=machine)
    assert f"does not know job {job.job_id}" in caplog.text


def test_a_job_in_another_region_is_not_taken_for_lost(bare):
    bare.batch.hold = "RUNNABLE"
    tasks, machine = [Task("true", "t")], {"filesystem_grace": 0.2}
    bare.machine["remote_profile"]["region"] = "us-east-1"
    bare.run(tasks, machine=machine, exit_on_submit=True)
    with contextlib.closing(Batch(bare.root / "other region")) as other:
        bare.machine["remote_profile"].update(region="eu-west-1", endpoint_url=other.url)
        with pytest.raises(ChangeError, match="Go on from us-east-1"):
            bare.run(tasks, machine=machine)
        assert other.calls == []
