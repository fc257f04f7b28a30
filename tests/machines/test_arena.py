"""Against a stand-in `arena` that runs each pod's command and has the real one's traps."""

import contextlib
import json
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from dispatcher import ChangeError, RemoteError, Resources, Task, TasksFailedError
from dispatcher.contexts.base import Reply
from dispatcher.engine.request import resources_for
from dispatcher.errors import TryLaterError
from dispatcher.machines.arena import Arena
from dispatcher.machines.arena.replies import refusal
from dispatcher.model import JobRef, Run, TaskSpec
from tests.backends.kubernetes_and_arena import (
    arena_cluster,
    documented_roles,
    grants_in,
    in_a_bucket,
    kubernetes,
    roles_with,
)
from tests.standins.arena_api import NOISE
from tests.standins.arena_operator import IMAGE
from tests.standins.kubelet import OVER_ITS_LIMIT
from tests.support import services
from tests.support.waiting import until

pytestmark = pytest.mark.cloud
EXAMPLE = Path(__file__).parents[2] / "examples/arena"
FIND_OPERATOR = "get customresourcedefinitions.apiextensions.k8s.io"
CREATE, DELETE = "create pytorchjobs.kubeflow.org", "delete pytorchjobs.kubeflow.org"
REFUSED = "dial tcp 127.0.0.1:6443: connect: connection refused"


@pytest.fixture
def cluster(lab):
    with arena_cluster(lab) as made:
        yield made


def options(lab, workers=1, **more):
    return {"number_node": workers, "kwargs": {**lab.resources["kwargs"], **more}}


def refs(lab):
    return [
        JobRef(Run(each.run, lab.work), each.name, each.launch, each.element, each.size, each.scope, each.id)
        for each in lab.state.jobs.values()
    ]


def seen(lab):
    return list(lab.load_machine().query(refs(lab)).values())


def failure(lab, *arguments):
    with pytest.raises(TasksFailedError) as caught:
        lab.run(*arguments)
    (only,) = caught.value.failures
    return only


def test_the_example_runs_on_two_workers_and_shows_tensorboard(lab, cluster, monkeypatch):
    monkeypatch.setenv("PATH", f"{cluster.home}:{os.environ['PATH']}")
    monkeypatch.setenv("KUBECONFIG", str(cluster.config))
    cluster.set(claims={"shared": str(lab.remote)})
    for name in ("machine", "resources"):
        text = (EXAMPLE / f"{name}.json").read_text()
        setattr(
            lab, name, json.loads(text.replace("/mnt/shared", str(lab.remote)).replace("/data", f"{lab.root}/data"))
        )
    tasks = lab.tasks(1, lab.gate())
    lab.run(tasks, exit_on_submit=True)
    lab.wait_for("t0", "t0")
    until(lambda: seen(lab)[0].reason == "TensorBoard at http://127.0.0.1:30606")
    assert "TensorBoard at http://127.0.0.1:30606" in lab.cli("status", lab.work, "--refresh").stdout
    lab.open()
    lab.run(tasks)
    assert lab.read("t0/out") == "t0"
    (job,) = cluster.jobs()
    assert [job[key] for key in ("namespace", "workers", "gpus", "cpu", "memory")] == ["science", 2, 1, "4", "16384Mi"]


@pytest.mark.parametrize(
    ("job_type", "workers", "copies", "cpu"),
    [("pytorchjob", 3, 3, "cpu"), ("tfjob", 3, 3, "worker_cpu"), ("tfjob", 1, 1, "chief_cpu"), ("mpijob", 3, 1, "cpu")],
)
def test_the_command_runs_on_each_worker_and_the_task_is_done_once(lab, cluster, job_type, workers, copies, cpu):
    tasks = [Task('echo "$GIVEN" >"$HOSTNAME.out"; ' + lab.note(name), name, [], ["*.out"]) for name in ("t0", "t1")]
    resources = options(lab, workers, job_type=job_type, extra_args=["--env=GIVEN=x"], node_selector={"pool": "a"})
    for _ in range(2):
        lab.run(tasks, {**resources, "group_size": 0})
    assert lab.ran() == {"t0": copies, "t1": copies}
    assert [file.read_text() for file in lab.work.glob("t1/*.out")] == ["x\n"] * copies
    assert [(task.state, task.attempts) for task in lab.record.tasks()] == [("done", 1)] * 2
    assert all(each.exit for each in lab.state.jobs.values() if each.replicated)
    jobs = cluster.jobs()
    assert len(jobs) == (2 if copies > 1 else 1)
    assert (jobs[0]["workers"], jobs[0][cpu], jobs[0]["selector"]) == (workers, "1", ["pool=a"])


@pytest.mark.parametrize("job_type", ["pytorchjob", "tfjob"])
def test_with_an_object_store_each_worker_gets_the_inputs_and_the_chief_s_outputs_come_home(lab, cluster, job_type):
    with in_a_bucket(lab) as keys:
        variables = [f"--env={name}={value}" for name, value in keys.items()]
        task = lab.task("t0", command='cat in >out && echo " $HOSTNAME" >>out')
        lab.run([task], options(lab, 2, job_type=job_type, extra_args=variables))
    assert lab.ran() == {"t0": 2}
    assert lab.read("t0/out") == f"t0 {next(iter(cluster.jobs()[0]['pods']))}\n"


def test_a_worker_that_fails_after_the_chief_succeeded_fails_the_task_and_its_log_is_shown(lab, cluster):
    lab.machine["filesystem_grace"] = 0.5
    tasks = lab.tasks(1, f"[ $RANK = 0 ] || {{ {lab.gate()}; echo NCCL error >&2; exit 3; }}")
    tasks[0].errlog = None
    lab.run(tasks, options(lab, 2), exit_on_submit=True)
    until(lambda: [job.state for job in lab.load_machine().list_jobs()] == ["SUCCEEDED"])
    assert seen(lab)[0].presence == "running"
    lab.open()
    failed = failure(lab, tasks, options(lab, 2), {"retry_count": 0})
    assert "worker-0: Error" in failed.detail and "NCCL error" in failed.detail
    assert lab.ran() == {"t0": 2}
    assert not cluster.records()


def test_a_worker_that_runs_out_of_memory_does_not_run_again_alone_and_the_retry_gets_more(lab, cluster):
    first = (
        f'until [ "$(wc -l <{lab.ledger})" = 2 ]; do sleep 0.1; done; [ $RANK = 0 ] || >{cluster.home}/oom-$HOSTNAME'
    )
    tasks = lab.tasks(1, f"[ $DISPATCHER_ATTEMPT = 2 ] || {{ {first}; {lab.gate()}; }}")
    resources = {**options(lab, 2), "memory": "1G", "strategy": {"memory_factor": 2}}
    lab.run(tasks, resources, {"filesystem_grace": 0.5})
    assert lab.ran() == {"t0": 4}
    assert [job["memory"] for job in cluster.jobs()] == ["2048Mi"]


def test_without_arena_kubectl_a_worker_in_a_crash_loop_fails_the_job(lab, cluster, monkeypatch):
    monkeypatch.setattr("dispatcher.machines.arena.flags.HOLD", 0)
    (cluster.home / "arena-kubectl").unlink()
    tasks = lab.tasks(1, f"[ $RANK = 0 ] || exit 3; {lab.gate()}")
    failed = failure(lab, tasks, options(lab, 2), {"retry_count": 0, "filesystem_grace": 0.5})
    assert "worker-0: CrashLoopBackOff" in failed.detail
    assert lab.ran() == {"t0": 2}


def test_an_mpijob_whose_workers_cannot_see_its_inputs_is_warned_of(lab, cluster, caplog):
    resources = Resources(**options(lab, 2, job_type="mpijob"))
    spec = TaskSpec("t0", ("true",), ("in",), (), None, None, None)
    store = {"context_type": "S3", "remote_root": "s3://bucket/runs", "remote_profile": {}}
    for machine, warnings in [(lab.load_machine(), 0), (lab.load_machine(**store), 1)]:
        machine.validate_tasks(resources_for(machine, resources), [spec], [])
        assert caplog.text.count("only the launcher of an mpijob has the tasks' files") == warnings


def test_an_evicted_pod_stores_its_checkpoint_and_the_task_goes_on_from_it(lab, cluster):
    evict = f"trap 'echo saved >state; exit' TERM; >{cluster.home}/evict-$HOSTNAME"
    task = lab.task("t0", command=f"cp state out || {{ {evict}; {lab.gate()}; }}")
    task.checkpoint_files = ["state"]
    with in_a_bucket(lab) as keys:
        variables = [f"--env={name}={value}" for name, value in keys.items()]
        lab.run([task], options(lab, extra_args=variables), {"retry_count": 0, "filesystem_grace": 1})
    assert (lab.read("t0/out"), lab.ran()) == ("saved\n", {"t0": 2})


@pytest.mark.parametrize("job_type", ["pytorchjob", "tfjob"])
def test_a_pod_that_outgrows_its_own_scratch_limit_is_not_run_again(lab, cluster, job_type):
    evict = f"echo '{OVER_ITS_LIMIT[0]}' >{cluster.home}/evict-$HOSTNAME; {lab.gate()}"
    tasks = lab.tasks(1, f"[ $DISPATCHER_ATTEMPT = 2 ] || {{ {evict}; }}")
    with pytest.raises(TasksFailedError, match=r"1Gi.*ephemeral-storage"):
        lab.run(tasks, options(lab, job_type=job_type), {"filesystem_grace": 1})
    assert lab.ran() == {"t0": 1}


def test_a_job_that_its_user_deleted_stays_cancelled(lab, cluster):
    driver = lab.drive(
        lab.file(lab.tasks(1, f"[ $DISPATCHER_ATTEMPT = 2 ] || {lab.gate()}"), {}, {"filesystem_grace": 1})
    )
    lab.wait_for("t0")
    lab.cli("fetch", lab.work)  # So that the driver has seen it.
    lab.load_machine().cancel(refs(lab))
    assert driver.wait(60) == 1
    assert ([task.state for task in lab.record.tasks()], lab.ran()) == (["cancelled"], {"t0": 1})


def test_labels_and_annotations_reach_the_pods_as_text(lab, cluster):
    labels, notes = {"kueue.x-k8s.io/queue-name": "gpu"}, {"note": """a=b, 'c': "d" $HOME\n#é"""}
    lab.run(lab.tasks(1), options(lab, labels=labels, annotations=notes))
    about = cluster.jobs()[0]["pod"]["metadata"]
    assert labels.items() < about["labels"].items() and about["annotations"] == notes


def test_workers_that_outlive_a_failed_job_are_removed_and_the_retry_runs_on_all(lab, cluster):
    first = f'until [ "$(wc -l <{lab.ledger})" = 2 ]; do sleep 0.1; done; [ $RANK = 0 ] || exit 3; {lab.gate()}'
    tasks = lab.tasks(1, f"[ $DISPATCHER_ATTEMPT = 2 ] || {{ {first}; }}")
    lab.run(tasks, options(lab, 2), {"filesystem_grace": 0.5})
    assert lab.ran() == {"t0": 4}
    assert [job["name"][-2:] for job in cluster.jobs()] == ["-2"]


def test_cancel_stops_workers_that_outlive_their_chief(lab, cluster):
    lab.run(lab.tasks(1, f"[ $RANK = 0 ] || {lab.gate()}"), options(lab, 2), exit_on_submit=True)
    until(lambda: [job.state for job in lab.load_machine().list_jobs()] == ["SUCCEEDED"])
    lab.record.cancel()
    assert not cluster.records()
    assert [task.state for task in lab.record.tasks()] == ["cancelled"]


@pytest.mark.parametrize(
    ("settings", "workers", "words"),
    [({"queuing": True}, 1, "QUEUING"), ({"gpus": 0}, 1, "master-0: Pending"), ({"gpus": 1}, 2, "worker-0: Pending")],
)
def test_queue_timeout_removes_a_job_that_does_not_start_in_full(lab, cluster, settings, workers, words):
    cluster.set(**settings)
    failed = failure(lab, lab.tasks(1), {**options(lab, workers), "gpu_per_node": 1, "queue_timeout": 2})
    assert failed.cause == "queue timeout"
    assert words in failed.detail
    assert not cluster.records()


@pytest.mark.parametrize("workers", [1, 2])
def test_task_timeout_stops_the_task_on_every_worker(lab, cluster, workers):
    resources = {**options(lab, workers), "task_timeout": 1}
    machine = {"retry_count": 0, "filesystem_grace": 2}
    assert failure(lab, lab.tasks(1, lab.gate()), resources, machine).cause == "task timeout"
    assert lab.ran() == {"t0": workers}
    until(lambda: all(each.presence == "ended" and not each.may_return for each in seen(lab)))


def test_walltime_holds_for_an_mpijob_which_has_no_limit_of_its_own(lab, cluster):
    resources = {**options(lab, job_type="mpijob"), "walltime": "1s"}
    assert failure(lab, lab.tasks(1, lab.gate()), resources, {"retry_count": 0}).cause == "time limit"


@pytest.mark.parametrize(("job_type", "pod"), [("pytorchjob", "master-0"), ("mpijob", "worker-0")])
def test_a_pod_that_can_never_start_fails_with_its_reason(lab, cluster, job_type, pod):
    resources = options(lab, image="example.test/Science", job_type=job_type)
    failed = failure(lab, lab.tasks(1), resources, {"filesystem_grace": 0})
    assert (failed.cause, failed.detail) == ("cannot start", f"{pod}: InvalidImageName")


@pytest.mark.parametrize("job_type", ["pytorchjob", "tfjob"])
def test_text_that_would_break_the_yaml_arrives_whole(lab, cluster, job_type):
    lab.machine["remote_profile"]["mount_path"] = f"""{lab.root}/data/a: b #c 'd' "e" $(HOME) $$ * é"""
    lab.machine["remote_root"] = lab.machine["remote_profile"]["mount_path"].replace("/data/", "/remote/")
    resources = options(lab, job_type=job_type, volumes={"runs": f"{lab.root}/data"})
    lab.run([lab.task("t0", command="pwd >out")], resources, {"retry_count": 0})
    assert lab.read("t0/out").startswith(lab.machine["remote_profile"]["mount_path"])


@pytest.mark.parametrize(
    ("name", "command", "words"),
    [
        ("a.b", "true", "job name"),
        ("a" * 50, "true", "job name"),
        ("fine", "echo a: b", "YAML"),
        ("fine", "--data=my.claim:/data", "must not contain dots"),
    ],
)
def test_the_stand_in_refuses_what_the_real_command_does(cluster, name, command, words):
    flags = [f"--name={name}", f"--image={IMAGE}", f"--config={cluster.config}"]
    arguments = [cluster.program, "submit", "pytorchjob", *flags, "exec", command]
    done = subprocess.run(arguments, capture_output=True, text=True)
    assert done.returncode == 1 and words in done.stdout + done.stderr


def test_errors_that_look_like_absence_are_not_taken_for_it(lab, cluster):
    tasks = lab.tasks(1, lab.gate())
    lab.run(tasks, exit_on_submit=True)
    lab.wait_for("t0")
    for request in (FIND_OPERATOR, "list pods"):
        cluster.set(errors={request: REFUSED})
        assert lab.load_machine().list_jobs() == []
        with pytest.raises(TryLaterError, match="connection refused"):
            seen(lab)
    cluster.set(errors={"list pytorchjobs.kubeflow.org": REFUSED})
    until(lambda: [each.presence for each in seen(lab)] == ["running"])
    lab.open()
    lab.run(tasks)
    assert lab.ran() == {"t0": 1}


@pytest.mark.parametrize(("point", "attempts"), [("after-configmap", 2), ("after-job", 1)])
def test_a_killed_submit_runs_the_task_once_and_leaves_no_record_behind(lab, cluster, point, attempts):
    (cluster.home / f"die-{point}").touch()
    lab.run(lab.tasks(1))
    assert lab.ran() == {"t0": 1}
    assert len(lab.state.jobs) == attempts
    assert len(cluster.records()) == len(cluster.jobs()) == 1


def test_a_record_that_blocks_the_name_is_deleted(lab, cluster, monkeypatch):
    def blocked(machine, launch):
        monkeypatch.undo()
        (cluster.home / f"namespaces/team/{launch.name}-pytorchjob").mkdir(parents=True)
        return machine.submit(launch)

    monkeypatch.setattr(Arena, "submit", blocked)
    lab.run(lab.tasks(1))
    assert lab.ran() == {"t0": 1}
    assert len(cluster.records()) == len(cluster.jobs()) == 1


def test_cancel_goes_on_past_a_job_that_is_gone(lab, cluster):
    lab.run(lab.tasks(3, lab.gate()), exit_on_submit=True)
    machine = lab.load_machine()
    machine.cancel(refs(lab)[:1])
    assert len(seen(lab)) == 2
    machine.cancel(refs(lab))
    assert not cluster.records()


def test_jobs_are_found_under_their_own_type_and_namespace_after_both_changed(lab, cluster):
    tasks = lab.tasks(1, lab.gate())
    lab.run(tasks, options(lab, job_type="tfjob"), exit_on_submit=True)
    lab.machine["remote_profile"]["namespace"] = "elsewhere"
    lab.run(tasks, exit_on_submit=True)
    assert len(seen(lab)) == len(cluster.jobs()) == 1


def test_after_a_switch_to_another_cluster_the_first_one_s_jobs_are_not_taken_for_lost(lab, cluster):
    tasks = lab.tasks(1, lab.gate())
    lab.run(tasks, exit_on_submit=True)
    machine = lab.load_machine()
    assert machine.cluster() == "first"
    cluster.set(name="second")
    with pytest.raises(TryLaterError, match="switch back to first"):
        machine.query([job._replace(launch="only-on-the-first") for job in refs(lab)])
    with pytest.raises(ChangeError, match="on the cluster first, and this is second"):
        lab.run(tasks, exit_on_submit=True)


@pytest.mark.parametrize(
    ("settings", "machine", "more", "words"),
    [
        ({"errors": {CREATE: "pytorchjobs is forbidden: User cannot create"}}, {}, {}, "forbidden"),
        ({}, {"commands": {"submit": "/absent/arena"}}, {}, "No such file"),
        ({}, {}, {"extra_args": ["--starting-timeout=5m"]}, "unknown flag"),
    ],
)
def test_a_permanent_refusal_fails_at_once(lab, cluster, settings, machine, more, words):
    cluster.set(**settings)
    with pytest.raises(RemoteError, match=f"(?s)^arena submit failed: .*{words}"):
        lab.run(lab.tasks(1), options(lab, **more), {**machine, "outage_timeout": 5})


@pytest.mark.parametrize("error", [REFUSED, "forbidden: exceeded quota: gpus"])
def test_a_passing_refusal_is_not_final(lab, cluster, monkeypatch, error):
    submit = Arena.submit

    def refused_once(machine, launch):
        monkeypatch.undo()
        cluster.set(errors={CREATE: error})
        try:
            return submit(machine, launch)
        finally:
            cluster.set(errors={})

    monkeypatch.setattr(Arena, "submit", refused_once)
    lab.run(lab.tasks(1))
    assert (lab.ran(), len(lab.state.jobs)) == ({"t0": 1}, 2)


@pytest.mark.parametrize("words", NOISE)
def test_each_passing_fault_of_the_server_is_one_of_a_submit(words):
    assert isinstance(refusal(Reply(1, words.encode(), 'level=error msg="exit status 1"')), TryLaterError)


def test_a_submit_that_fails_after_it_made_the_job_is_followed_up(lab, cluster):
    cluster.set(errors={"patch configmaps": "configmaps is forbidden: User cannot patch"})
    lab.run(lab.tasks(1))
    assert (lab.ran(), len(lab.state.jobs)) == ({"t0": 1}, 1)


def test_a_job_that_arena_failed_to_delete_and_then_forgot_is_still_cancelled(lab, cluster):
    lab.run(lab.tasks(1, lab.gate()), exit_on_submit=True)
    cluster.set(errors={DELETE: NOISE[0]})
    with pytest.raises(TryLaterError, match="too many requests"):
        lab.load_machine().cancel(refs(lab))
    cluster.set(errors={})
    lab.load_machine().cancel(refs(lab))
    assert not cluster.jobs()


def test_credentials_that_expire_are_waited_for_and_wrong_ones_are_not(lab, cluster):
    machine = lab.load_machine()
    assert machine.list_jobs() == []
    cluster.set(user_token="expired")
    with pytest.raises(TryLaterError, match="renew them"):
        machine.list_jobs()
    with pytest.raises(RemoteError, match="Unauthorized") as caught:
        lab.load_machine().list_jobs()
    assert not isinstance(caught.value, TryLaterError)


NO_LOGIN = (
    'Get "https://127.0.0.1/api": getting credentials: exec: executable gke-gcloud-auth-plugin failed with exit code 1'
)


@pytest.mark.parametrize(
    ("request_", "words", "remedy"),
    [
        ("*", NO_LOGIN, "`gcloud auth login`"),
        (FIND_OPERATOR, NO_LOGIN, "`gcloud auth login`"),
        ("*", 'namespaces "team" is forbidden: User "system:anonymous" cannot get resource', "renew them"),
    ],
)
def test_a_login_that_has_expired_is_named_and_is_waited_for_once_it_has_worked(lab, cluster, request_, words, remedy):
    machine, job = lab.load_machine(), JobRef(Run("run", lab.work), "job", "job", 0, 1, "pytorchjob/team", "job")
    assert machine.list_jobs() == []
    cluster.set(errors={request_: words})
    with pytest.raises(TryLaterError, match=remedy):
        machine.query([job])
    cluster.set(errors={"*": words})
    with pytest.raises(RemoteError, match=remedy) as caught:
        lab.load_machine().query([job])
    assert not isinstance(caught.value, TryLaterError)


@pytest.mark.parametrize("job_type", ["pytorchjob", "tfjob", "mpijob"])
def test_a_missing_operator_is_permanent(lab, cluster, job_type):
    cluster.set(operators=[])
    job = JobRef(Run("run", lab.work), "job", "job", 0, 1, f"{job_type}/team", "job")
    with pytest.raises(RemoteError, match=f"{job_type}s.kubeflow.org.* not found") as caught:
        lab.load_machine().query([job])
    assert not isinstance(caught.value, TryLaterError)


def test_a_missing_kubeconfig_is_permanent(lab, cluster):
    lab.machine["remote_profile"]["kubeconfig"] = str(lab.root / "absent")
    with pytest.raises(RemoteError, match="no such file") as caught:
        lab.load_machine().list_jobs()
    assert not isinstance(caught.value, TryLaterError)


def test_a_run_gets_through_a_noisy_server_with_nothing_run_twice(lab, cluster):
    cluster.set(seed=1, fault_rate=0.06)
    requests = cluster.home / "requests"
    requests.touch()

    def failed_requests():
        return {line.split()[0] for line in requests.read_text().splitlines() if line[-1] != ":"}

    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(lab.run, lab.tasks(4, lab.gate()), machine={"retry_count": 0, "filesystem_grace": 1})
        try:
            until(lambda: {"get", "create"} <= failed_requests(), timeout=240)
        finally:
            lab.open()
        run.result()
    assert lab.ran() == {"t0": 1, "t1": 1, "t2": 1, "t3": 1}
    assert [lab.read(f"t{i}/out") for i in range(4)] == ["t0", "t1", "t2", "t3"]


@pytest.fixture
def grant(lab, cluster):
    """Has the real server's RBAC judge the stand-in's requests, for an account with just these permissions."""
    machine, resources = lab.machine, lab.resources
    with kubernetes(lab) as real:
        lab.machine, lab.resources = machine, resources
        lab.machine["remote_profile"]["namespace"] = real.name
        yield lambda grants: cluster.set(user_token=real.account(roles_with(grants)))


def site_notes(lab, **resources):
    machine = lab.load_machine()
    return machine.site_notes(resources_for(machine, Resources(**{**lab.resources, **resources})))


def test_the_documented_roles_suffice_and_check_names_each_permission_that_is_missing(lab, cluster, grant):
    grants = grants_in(documented_roles("arena"))
    grant(grants)
    assert site_notes(lab) == []
    lab.run(lab.tasks(1, lab.gate()), exit_on_submit=True)
    lab.load_machine().cancel(refs(lab))
    assert not cluster.records()
    grant([each for each in grants if each[3] != "namespaces"])
    with pytest.raises(RemoteError, match=r"cannot get resource .*namespaces"):  # In arena's own words.
        site_notes(lab)
    grant([])
    with pytest.raises(RemoteError) as caught:
        site_notes(lab)
    named = set(re.findall(r"\b(get|list|create|patch|delete) (\w+)", str(caught.value)))
    others = {("create", "tokenreviews"), ("get", "namespaces"), ("get", "pods"), ("get", "pods/log")}
    assert named == {each[1::2] for each in grants} - others


def test_check_names_what_another_job_type_or_tensorboard_needs_besides(lab, grant):
    grant(grants_in(documented_roles("arena")))
    for more, words in [
        ({"job_type": "tfjob"}, "create tfjobs.*list pods in all namespaces, list services in all namespaces"),
        ({"job_type": "mpijob"}, "create mpijobs.*list jobs.batch, list statefulsets.apps"),
        ({"tensorboard_logdir": "/logs"}, "create deployments.apps"),
    ]:
        with pytest.raises(RemoteError, match=words):
            site_notes(lab, **options(lab, **more))


def test_check_asks_about_the_context_s_namespace_if_the_profile_names_none(lab, cluster, grant):
    namespace = lab.machine["remote_profile"].pop("namespace")
    cluster.set(namespace=namespace)
    grant([each for each in grants_in(documented_roles("arena")) if each[1::2] != ("list", "pods")])
    with pytest.raises(RemoteError, match=f"namespace {namespace} may not list pods;"):
        site_notes(lab)


def test_check_says_that_a_gpu_job_is_limited_to_one_core(lab, cluster):
    (note,) = site_notes(lab, gpu_per_node=1)
    assert "cpu_per_node" in note


def test_what_a_wrapper_prints_around_the_json_is_passed_over(lab, cluster):
    lab.run(lab.tasks(1, lab.gate()), exit_on_submit=True)
    lab.machine["commands"]["status"] = f"echo '[notice] hello'; echo '[1]'; {cluster.program}"
    assert len(seen(lab)) == 1
    lab.machine["commands"]["status"] = "echo"
    with pytest.raises(TryLaterError, match="did not answer in JSON"):
        seen(lab)


def test_over_ssh_the_command_runs_on_the_far_side(lab):
    """There it fails, saying who ran it."""
    profile = services.ssh_profile()
    far = {"status": "id -un >&2; false"}
    machine = lab.load_machine(batch_type="Arena", context_type="SSH", remote_profile=profile, commands=far)
    with contextlib.closing(machine), pytest.raises(TryLaterError, match=f"failed: {profile['username']}$"):
        machine.list_jobs()
