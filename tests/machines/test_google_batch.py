"""GoogleBatch, through Google's client library, against the stand-in."""

import contextlib
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from dispatcher import Resources, TasksFailedError
from dispatcher.errors import ConfigError, RemoteError, TryLaterError, UnknownOutcomeError
from dispatcher.machines.google_batch.machine import GoogleBatch
from dispatcher.model import Cause, JobRef, Launch, Presence, Run
from dispatcher.resources import checked_for
from tests.backends.google_cloud import BUCKET, google_cloud
from tests.standins.google_batch import JOB_STATES, PREEMPTED, TIME_LIMIT
from tests.standins.google_http import Refusal
from tests.support.waiting import until

pytestmark = pytest.mark.cloud
EXAMPLE = Path(__file__).parents[2] / "examples" / "google-batch"
CREATE = r"POST \S+/jobs\?"


@pytest.fixture
def cloud(lab):
    with google_cloud(lab) as made:
        yield made


@pytest.fixture
def batch(cloud):
    return cloud.batch


@pytest.fixture
def machine(lab, batch):
    """For calls without the engine. No task starts."""
    batch.allow(0)
    with contextlib.closing(lab.load_machine()) as loaded:
        yield loaded


def launch(size=1, name="d1-job", label=None, **resources):
    checked = checked_for(Resources(**resources), GoogleBatch.option_fields())
    return Launch(Run("d1", Path()), "t", {f"{name}-{i}": () for i in range(size)}, checked, label=label)


def submit(machine, *arguments, **more):
    made = launch(*arguments, **more)
    ids = machine.submit(made)
    return [JobRef(made.run, name, made.name, i, made.size, "", ids[i]) for i, name in enumerate(made.jobs)]


def only(batch):
    (job,) = batch.jobs.values()
    return job


def test_the_example_runs_as_one_batch_job_and_marks_its_success_in_the_bucket(lab, cloud):
    example = json.loads((EXAMPLE / "machine.json").read_text())
    endpoints = {"batch_endpoint": cloud.batch.url, "storage_endpoint": cloud.storage.url}
    example["remote_profile"].update(endpoints)
    lab.machine = {**example, "remote_root": example["remote_root"].replace("my-bucket", BUCKET)}
    lab.resources = json.loads((EXAMPLE / "resources.json").read_text())
    tasks = [lab.task(f"t{i}", command="echo $BATCH_TASK_INDEX >out") for i in range(21)]
    lab.run(tasks, submission={"success_file": "_SUCCESS"})
    assert {lab.read(f"t{i}/out") for i in range(21)} <= {"0\n", "1\n", "2\n"}
    assert set(lab.ran().values()) == {1}
    assert list(cloud.storage.objects) == ["dispatcher/_SUCCESS"]
    job = only(cloud.batch)
    assert job.name.startswith("projects/my-project/locations/us-central1/jobs/")
    assert job.spec["computeResource"] == {"cpuMilli": "4000", "memoryMib": "12288"}
    assert job.spec["maxRunDuration"] == "7800s"
    assert job.spec["runnables"][0]["container"]["imageUri"] == "python:3.12"
    allocation = job.definition["allocationPolicy"]
    assert allocation["instances"] == [{"policy": {"machineType": "e2-standard-4", "provisioningModel": 2}}]
    assert allocation["serviceAccount"] == {"email": "jobs@my-project.iam.gserviceaccount.com"}


def test_gpus_disks_templates_and_labels_reach_the_definition(machine, batch):
    options = {"gpu_type": "nvidia-tesla-t4", "boot_disk": "100G", "image": "i", "container_options": "--shm-size 4g"}
    submit(machine, 2, "a", "My Task: #1 é" + "x" * 80, gpu_per_node=2, **options)
    submit(machine, 1, "b", instance_template="mine", cloud_logging=False)
    gpus, template = (job.definition for job in batch.jobs.values())
    policy = {
        "provisioningModel": 1,
        "accelerators": [{"type": "nvidia-tesla-t4", "count": "2"}],
        "bootDisk": {"sizeGb": "100"},
    }
    assert gpus["allocationPolicy"]["instances"] == [{"policy": policy, "installGpuDrivers": True}]
    assert gpus["taskGroups"][0]["taskCountPerNode"] == "1"
    assert batch.jobs["a-0"].spec["runnables"][0]["container"]["options"] == "--shm-size 4g"
    assert gpus["labels"]["dispatcher-task"].startswith("my-task-1-x")
    assert template["allocationPolicy"]["instances"] == [{"instanceTemplate": "mine"}]
    assert "logsPolicy" in gpus and "logsPolicy" not in template


@pytest.mark.parametrize(
    ("options", "project", "network", "subnet"),
    [
        ({}, "test-project", "default", "default"),
        ({"network": "lab", "subnet": "jobs"}, "test-project", "lab", "jobs"),
        ({"network": "projects/host/global/networks/shared", "subnet": "jobs"}, "host", "shared", "jobs"),
    ],
)
def test_a_vm_can_be_in_a_private_network(machine, batch, options, project, network, subnet):
    submit(machine, external_ip=False, **options)
    assert only(batch).definition["allocationPolicy"]["network"]["networkInterfaces"] == [
        {
            "network": f"projects/{project}/global/networks/{network}",
            "subnetwork": f"projects/{project}/regions/us-central1/subnetworks/{subnet}",
            "noExternalIpAddress": True,
        }
    ]


@pytest.mark.parametrize("kind", ["c4-standard-4", "c4a-highmem-8", "n4d-standard-2", "e2-standard-4", "n2d-highcpu-4"])
def test_a_vm_gets_a_boot_disk_that_its_machine_type_takes(machine, kind):
    (seen,) = machine.query(submit(machine, machine_type=kind)).values()
    assert (seen.presence, seen.reason) == (Presence.WAITING, "QUEUED")


def test_the_boot_disks_type_can_be_chosen(machine, batch):
    submit(machine, boot_disk="50G", boot_disk_type="pd-ssd")
    (instance,) = only(batch).definition["allocationPolicy"]["instances"]
    assert instance["policy"]["bootDisk"] == {"type": "pd-ssd", "sizeGb": "50"}


def test_check_names_a_missing_permission(machine, batch):
    resources = launch().resources
    assert machine.site_notes(resources) == []
    batch.fail(":cancel", Refusal(403, "Permission 'batch.jobs.cancel' denied"))
    batch.fail("entries:list", Refusal(403, "Permission denied for all log views"))
    cancelling, logs = machine.site_notes(resources)
    assert "batch.jobs.cancel" in cancelling and "roles/logging.viewer" in logs
    batch.fail("/tasks", Refusal(403, "Permission 'batch.tasks.list' denied"))
    with pytest.raises(RemoteError, match=r"batch\.tasks\.list"):
        machine.site_notes(resources)


def test_a_run_goes_through_the_ordinary_noise_of_both_services(lab, cloud):
    cloud.batch.noise, cloud.storage.noise, cloud.batch.page_size = 0.2, 0.02, 2
    lab.run(lab.tasks(12), {"group_size": 4}, {"retry_count": 0, "filesystem_grace": 2})
    assert [lab.read(f"t{i}/out") for i in range(12)] == [f"t{i}" for i in range(12)]
    assert set(lab.ran().values()) == {1}


@pytest.mark.parametrize(
    ("resources", "words"),
    [
        ({"number_node": 2}, "one VM"),
        ({"gpu_per_node": 1}, "needs gpu_type"),
        ({"kwargs": {"gpu_type": "nvidia-l4"}}, "needs gpu_per_node"),
        ({"kwargs": {"instance_template": "t", "spot": True}}, "set spot there"),
        ({"kwargs": {"container_options": "--privileged"}}, "needs an image"),
        ({"kwargs": {"service_account": "jobs"}}, "iam.gserviceaccount.com"),
        ({"kwargs": {"boot_disk": 100}}, "100G"),
        ({"kwargs": {"subnet": "a"}}, "needs the network"),
        ({"kwargs": {"instance_template": "t", "external_ip": False}}, "set its network there"),
    ],
)
def test_impossible_resources_are_refused_before_any_request(lab, cloud, resources, words):
    with pytest.raises(ConfigError, match=words):
        lab.run(lab.tasks(1), resources)
    assert not cloud.batch.requests and not cloud.storage.requests


def test_a_wrong_profile_or_context_is_refused(lab, cloud):
    profile = lab.machine["remote_profile"]
    for key, value in {"location": "us-central1-a", "project": "My Project", "batch_endpoint": "127.0.0.1"}.items():
        with pytest.raises(ConfigError, match=key):
            lab.load_machine(remote_profile={**profile, key: value})
    with pytest.raises(ConfigError, match="GCSContext"):
        lab.load_machine(context_type="Local", remote_root=str(lab.remote))


def test_loading_a_config_imports_no_sdk():
    code = (
        f"import sys, dispatcher; dispatcher.Machine.load_from_json({str(EXAMPLE / 'machine.json')!r}).close();"
        "print([name for name in sys.modules if name.startswith(('google.auth', 'google.api_core', 'google.cloud.'))])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_a_repeated_submit_makes_no_second_job(machine, batch):
    assert submit(machine, 2) == submit(machine, 2)
    only(batch).request_id = "forgotten after an hour"
    with pytest.raises(UnknownOutcomeError):
        submit(machine, 2)
    assert len(batch.jobs) == 1


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("lost", UnknownOutcomeError),
        ("cut", UnknownOutcomeError),
        ("garbled", UnknownOutcomeError),
        (503, UnknownOutcomeError),
        (408, UnknownOutcomeError),
        (429, TryLaterError),
        (Refusal(403, "Slow down", "rateLimitExceeded"), TryLaterError),
        (401, TryLaterError),  # The login has worked before.
        (403, RemoteError),
    ],
)
def test_each_call_is_made_once_and_its_error_is_classed(machine, batch, fault, expected):
    refs = submit(machine)
    calls = {
        CREATE: lambda: submit(machine, name="other"),
        r"GET \S+/jobs/": lambda: machine.query(refs),
        r"GET \S+/jobs\?": machine.list_jobs,
        "entries:list": lambda: machine.read_log(refs[0]),
        ":cancel": lambda: machine.cancel(refs),
    }
    for pattern, call in calls.items():
        before = batch.count(pattern)
        batch.fail(pattern, fault)
        with pytest.raises(RemoteError) as caught:
            call()
        assert (caught.type, batch.count(pattern) - before) == (expected, 1), pattern


def test_a_login_that_never_worked_fails_at_once(machine, batch):
    batch.fail(CREATE, 401)
    with pytest.raises(RemoteError, match="gcloud auth application-default login") as caught:
        submit(machine)
    assert caught.type is RemoteError


def test_a_job_whose_reply_was_lost_is_adopted(lab, batch):
    batch.fail(CREATE, "lost")
    lab.run(lab.tasks(3))
    assert lab.ran() == {"t0": 1, "t1": 1, "t2": 1}
    assert batch.count(CREATE) == 1


def test_a_lost_job_that_is_listed_late_runs_nothing(lab, batch):
    batch.fail(CREATE, "lost")
    batch.late = 1000
    batch.allow(0)
    tasks = lab.tasks(2)
    lab.run(tasks, exit_on_submit=True)
    stray, _ = batch.jobs.values()
    batch.allow(4)
    until(lambda: stray.state == "SUCCEEDED")
    lab.run(tasks)
    assert lab.ran() == {"t0": 1, "t1": 1}


def test_an_accepted_job_that_is_listed_late_is_waited_for(lab, batch):
    batch.late = 2
    batch.allow(0)
    driver = lab.drive(lab.file(lab.tasks(1)))
    until(lambda: batch.count(r"GET \S+/jobs/") > 2)
    batch.allow(1)
    assert driver.wait() == 0
    assert len(batch.jobs) == 1 and lab.ran() == {"t0": 1}


def test_throttling_by_batch_and_by_the_bucket_is_waited_out(lab, cloud):
    cloud.batch.fail(CREATE, 429)
    cloud.storage.write_gap = 1
    lab.run(lab.tasks(2), machine={"retry_count": 0})
    assert lab.ran() == {"t0": 1, "t1": 1}
    assert cloud.batch.count(CREATE) == 2


def test_a_pools_hint_that_the_bucket_throttles_is_not_sent_again(lab, cloud):
    cloud.storage.fail(r"PUT \S+/pools/", 429, times=4)
    lab.run(lab.tasks(1), {"pool": True}, {"retry_count": 0})
    hints = [line for line in cloud.storage.requests if re.match(r"PUT \S+/pools/", line)]
    assert lab.ran() == {"t0": 1} and len(hints) == len(set(hints)) > 0
    assert cloud.batch.entries == []


def test_a_refused_job_stops_the_run_with_batchs_words(lab, batch):
    with pytest.raises(RemoteError, match='"e2-standard-2" cannot satisfy'):
        lab.run(lab.tasks(1), {"cpu_per_node": 8, "kwargs": {"machine_type": "e2-standard-2"}})
    assert batch.count(CREATE) == 1


def test_a_preemption_costs_no_retry_and_repeats_no_finished_step(lab, batch):
    tasks = lab.tasks(2, lab.gate())
    tasks[0].command = [
        f"{lab.note('first')}; echo kept >checkpoint",
        f"{lab.note('t0')}; {lab.gate()}; cp checkpoint out",
    ]
    settings = {"resources": {"kwargs": {"spot": True}}, "machine": {"retry_count": 0}}
    lab.run(tasks, **settings, exit_on_submit=True)
    lab.wait_for("t0", "t1")
    job = only(batch)
    (index,) = [i for i, each in enumerate(lab.state.jobs.values()) if each.members[0] == lab.state.order[0]]
    batch.end(job, index, PREEMPTED)
    until(lambda: job.tasks[index].state == "FAILED")
    lab.open()
    lab.run(tasks, **settings)
    assert lab.ran() == {"first": 1, "t0": 2, "t1": 1}
    assert lab.read("t0/out") == "kept\n"


def test_the_script_keeps_to_the_walltime(lab, batch):
    with pytest.raises(TasksFailedError) as caught:
        lab.run(lab.tasks(1, lab.gate()), {"walltime": "2s"}, {"retry_count": 0})
    assert [(each.cause, each.detail) for each in caught.value.failures] == [("time limit", "")]


def test_batchs_own_time_limit_is_named_with_the_end_of_the_jobs_log(lab, batch):
    driver = lab.drive(lab.file(lab.tasks(1, lab.gate()), {"prepend_script": ["echo warm"]}, {"retry_count": 0}))
    lab.wait_for("t0")
    batch.end(only(batch), 0, TIME_LIMIT)
    said = driver.stdout.read()
    assert driver.wait() == 1 and "time limit" in said and "warm" in said


def test_a_job_for_which_no_vm_can_be_made_fails_at_once_with_the_reason(lab, batch):
    batch.allow(0)
    tasks = lab.tasks(2)
    lab.run(tasks, exit_on_submit=True)
    job = only(batch)
    job.failed, job.words = True, "Batch Error: code - CODE_GCE_INVALID_FIELD_VALUE"
    with pytest.raises(TasksFailedError, match="CODE_GCE_INVALID_FIELD_VALUE") as caught:
        lab.run(tasks)
    assert [each.cause for each in caught.value.failures] == ["cannot start"] * 2
    assert len(batch.jobs) == 1


def test_a_job_that_waits_for_quota_is_cancelled_at_its_queue_timeout(lab, batch):
    batch.allow(0)
    with pytest.raises(TasksFailedError) as caught:
        lab.run(lab.tasks(2), {"queue_timeout": 0.5})
    assert [each.cause for each in caught.value.failures] == ["queue timeout"] * 2
    assert only(batch).state == "CANCELLED"


def test_each_task_of_a_batch_job_has_its_own_state(machine, batch):
    expected = [
        ("PENDING", 0, Presence.WAITING, None, None),
        ("ASSIGNED", 0, Presence.WAITING, None, None),
        ("SUCCEEDED", 0, Presence.ENDED, None, 0),
        ("FAILED", 7, Presence.ENDED, Cause.EXIT, 7),
        ("FAILED", 50000, Presence.ENDED, Cause.EXIT, None),
        ("FAILED", 50001, Presence.ENDED, Cause.PREEMPTED, None),
        ("FAILED", 50002, Presence.ENDED, Cause.NODE_FAILURE, None),
        ("FAILED", 50003, Presence.ENDED, Cause.NODE_FAILURE, None),
        ("FAILED", 50005, Presence.ENDED, Cause.TIME_LIMIT, None),
        ("FAILED", 50006, Presence.ENDED, Cause.NODE_FAILURE, None),
    ]
    refs, batch.page_size = submit(machine, len(expected)), 3
    for task, (state, code, *_) in zip(only(batch).tasks, expected, strict=True):
        task.state, task.code = state, code
    seen = machine.query([*(ref._replace(id=None) for ref in refs), refs[0]._replace(name="no", launch="no", id=None)])
    assert [(each.presence, each.cause, each.code) for each in seen.values()] == [row[2:] for row in expected]
    assert [each.id for each in seen.values()] == [ref.id for ref in refs]


def test_a_task_that_never_started_is_not_blamed_for_a_failed_neighbour(machine, batch):
    refs = submit(machine, 2)
    failed, skipped = only(batch).tasks
    failed.state, failed.code, skipped.state = "FAILED", 1, "UNEXECUTED"
    assert [each.cause for each in machine.query(refs).values()] == [Cause.EXIT, Cause.WITHDRAWN]


def test_a_task_still_listed_as_running_in_a_failed_job_may_yet_finish(machine, batch):
    refs, job = submit(machine), only(batch)
    job.forced_state, job.tasks[0].state = JOB_STATES["FAILED"], "RUNNING"
    (seen,) = machine.query(refs).values()
    job.tasks[0].state = "FAILED"  # It has no process for the stand-in to end.
    assert (seen.presence, seen.may_return) == (Presence.ENDED, True)


@pytest.mark.filterwarnings("ignore:Unrecognized State")
def test_an_unfamiliar_state_means_alive(machine, batch):
    refs = submit(machine)
    only(batch).forced_state = 99
    (seen,) = machine.query(refs).values()
    assert (seen.presence, seen.reason) == (Presence.RUNNING, "state 99")


def test_the_queue_shows_unfinished_jobs_from_all_pages_and_why_they_wait(machine, batch):
    refs = [submit(machine, name=name) for name in "abc"]
    machine.cancel(refs[1])
    batch.jobs["c-0"].words, batch.page_size = "CODE_GCE_QUOTA_EXCEEDED", 1
    listed = [(job.name, job.state, job.reason) for job in machine.list_jobs()]
    assert listed == [("a-0", "QUEUED", ""), ("c-0", "SCHEDULED", "CODE_GCE_QUOTA_EXCEEDED")]
    assert machine.query(refs[2])["c-0"][1:4] == (Presence.WAITING, "CODE_GCE_QUOTA_EXCEEDED", None)


def test_a_batch_job_is_cancelled_only_once_none_of_its_tasks_is_wanted(lab, machine, batch):
    refs = submit(machine, 4)
    only(batch).tasks[3].state = "SUCCEEDED"
    machine.cancel(refs[:1])
    machine.cancel(refs[1:2])
    assert not only(batch).cancelled
    with contextlib.closing(lab.load_machine()) as another_driver:
        another_driver.cancel(refs[2:3])
    assert [each.cause for each in machine.query(refs).values()] == [Cause.CANCELLED] * 3 + [None]
    machine.cancel([*refs, refs[0]._replace(launch="deleted")])
    assert batch.count(":cancel") == 1


def test_an_edited_task_is_stopped_and_its_neighbour_runs_on(lab, batch):
    tasks = lab.tasks(2, lab.gate())
    lab.run(tasks, exit_on_submit=True)
    lab.wait_for("t0", "t1")
    first = only(batch)
    lab.write("t0/in", "edited")
    driver = lab.drive(lab.file(tasks))
    lab.wait_for("t0", "t0")
    assert not first.cancelled
    lab.open()
    assert driver.wait() == 0
    assert lab.ran() == {"t0": 2, "t1": 1} and lab.read("t0/out") == "edited"


def test_a_job_cancelled_in_the_console_is_not_started_again(lab, batch):
    tasks = lab.tasks(2, lab.gate())
    driver = lab.drive(lab.file(tasks))
    lab.wait_for("t0", "t1")
    batch.cancel(only(batch))
    assert driver.wait() != 0
    assert [task.state for task in lab.record.tasks()] == ["cancelled"] * 2
    assert len(batch.jobs) == 1


@pytest.mark.parametrize("running", [0, 1])
def test_a_job_deleted_in_the_console_is_not_bought_again(lab, batch, running):
    batch.allow(running)
    tasks, machine = lab.tasks(1, lab.gate()), {"filesystem_grace": 0.5}
    driver = lab.drive(lab.file(tasks, machine=machine))
    until(lambda: batch.jobs and len(lab.ran()) == running)
    batch.delete(*batch.jobs)
    until(lambda: batch.jobs or driver.poll() is not None)
    assert not batch.jobs
    assert [task.state for task in lab.record.tasks()] == ["cancelled"]


def test_a_log_is_read_once_in_order_and_holds_only_its_own_task(machine, batch):
    ref, job = submit(machine, 12)[1], only(batch)
    batch.page_size, batch.empty_log_pages = 2, True
    for number in range(5):
        batch.log(job, 1, f"line {number}", job.created)
        batch.log(job, 11, "a neighbour's")

    def rest(cursor):
        text = b""
        while (page := machine.read_log(ref, cursor))[1] != cursor:
            text, cursor = text + page[0], page[1]
        return text.decode().splitlines(), cursor

    lines, cursor = rest("")
    assert lines == [f"line {number}" for number in range(5)]
    batch.log(job, 1, "later é")
    assert rest(cursor)[0] == ["later é"]
    assert machine.log_tails([ref], 14) == {ref.name: "ne 4\nlater é\n".encode()}


def test_log_tails_keep_what_was_read_before_the_quota_ran_out(machine, batch):
    refs = submit(machine, 3)
    batch.log(only(batch), 0, "last words")
    batch.fail("entries:list", 429, times=9, skip=1)
    assert machine.log_tails(refs, 100) == {refs[0].name: b"last words\n"}


def test_the_driver_and_the_jobs_both_name_the_paying_project(lab, cloud):
    cloud.storage.payer = "payer"
    tasks = lab.tasks(1)
    with pytest.raises(RemoteError, match="requester pays"):
        lab.run(tasks)
    lab.machine["remote_profile"]["requester_pays_project"] = "payer"
    lab.run(tasks)
    assert lab.read("t0/out") == "t0" and not cloud.storage.objects
