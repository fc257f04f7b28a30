"""Against a real API server, scheduler and Job controller, with a stand-in kubelet."""

import contextlib
import json
import logging
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from dispatcher import ChangeError, ConfigError, RemoteError, Resources, TasksFailedError
from dispatcher.errors import TryLaterError
from dispatcher.machines.kubernetes import api
from dispatcher.model import JobRef, Presence, Run
from tests.backends.kubernetes_and_arena import documented_roles, grants_in, kubernetes, kubernetes_with_s3, roles_with
from tests.standins.kube_relay import Relay
from tests.standins.kubelet import OVER_ITS_LIMIT
from tests.support import services
from tests.support.waiting import until

pytestmark = pytest.mark.cloud
EXAMPLE = Path(__file__).parents[2] / "examples/kubernetes"
EXEC_VERSION = "client.authentication.k8s.io/v1beta1"


@pytest.fixture
def cluster(lab):
    with kubernetes(lab) as made:
        yield made


def options(lab, **more):
    return {"kwargs": {**lab.resources["kwargs"], **more}}


def refs(lab):
    return [
        JobRef(Run(each.run, lab.work), each.name, each.launch, each.element, each.size, each.scope, each.id)
        for each in lab.state.jobs.values()
    ]


def seen(lab):
    with contextlib.closing(lab.load_machine()) as machine:
        return list(machine.query(refs(lab)).values())


def pod_of(cluster, index=0):
    def find():
        pods = [pod["metadata"] for pod in cluster.items("pods") if pod["status"]["phase"] == "Running"]
        return [pod["name"] for pod in pods if pod["labels"]["batch.kubernetes.io/job-completion-index"] == str(index)]

    return until(find)[0]


def use_kubeconfig(lab, cluster, server=None, token=None, user=None, **context):
    """One with a relative path in it, whose current context is not the one to use."""
    (lab.root / "ca.crt").write_bytes(Path(cluster.authority).read_bytes())
    config = {
        "current-context": "other",
        "contexts": [
            {"name": "other", "context": {"cluster": "c", "user": "u", "namespace": "other"}},
            {"name": "mine", "context": {"cluster": "c", "user": "u", **context}},
        ],
        "clusters": [{"name": "c", "cluster": {"server": server or cluster.server, "certificate-authority": "ca.crt"}}],
        "users": [{"name": "u", "user": user or {"token": token or cluster.token}}],
    }
    (lab.root / "kubeconfig").write_text(json.dumps(config))
    lab.machine["remote_profile"].update(kubeconfig=str(lab.root / "kubeconfig"), kube_context="mine")


@pytest.fixture
def relay(lab, cluster):
    with Relay(cluster) as made:
        use_kubeconfig(lab, cluster, made.url)
        yield made
        made.shutdown()


@pytest.fixture
def faults(relay):
    return relay.planned


def test_the_example_runs_as_one_indexed_job_on_a_tainted_gpu_node(lab, cluster):
    taint = {"key": "nvidia.com/gpu", "effect": "NoSchedule"}
    cluster.change_node(metadata={"labels": {"accelerator": "a100"}}, spec={"taints": [taint]})
    cluster.add_claim("shared", lab.remote)
    profile = lab.machine["remote_profile"]
    for name in ("machine", "resources"):
        text = (EXAMPLE / f"{name}.json").read_text()
        setattr(
            lab, name, json.loads(text.replace("/mnt/shared", str(lab.remote)).replace("/data", f"{lab.root}/data"))
        )
    lab.machine["remote_profile"].update(kubeconfig=profile["kubeconfig"], namespace=profile["namespace"])
    tasks = lab.tasks(6, lab.gate())
    lab.run(tasks, exit_on_submit=True)
    (job,) = cluster.items("jobs")  # It is deleted if its last pods have nothing left to do.
    lab.open()
    lab.run(tasks)
    assert lab.read("t5/out") == "t5"
    assert (job["spec"]["completionMode"], job["spec"]["completions"]) == ("Indexed", 6)
    assert job["spec"]["template"]["spec"]["containers"][0]["resources"] == {
        "requests": {"cpu": "4", "memory": "16Gi", "nvidia.com/gpu": "1"},
        "limits": {"memory": "16Gi", "nvidia.com/gpu": "1"},
    }


def test_files_may_reach_the_claim_over_ssh(lab, cluster):
    profile = {**services.ssh_profile(), "kubeconfig": cluster.kubeconfig, "namespace": cluster.name}
    lab.machine.update(context_type="SSH", remote_profile=profile)
    lab.run(lab.tasks(2), options(lab, volumes={"runs": str(lab.remote)}), clean=False)
    assert lab.read("t1/out") == "t1"


def test_secrets_and_more_of_the_pod_spec_reach_the_pod(lab, cluster):
    cluster.create("secrets", "keys", stringData={"KEY": "hidden-value"})
    memory = {"volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}], "env": [{"name": "MORE", "value": "more"}]}
    spec = {"volumes": [{"name": "shm", "emptyDir": {"medium": "Memory"}}], "containers": [memory]}
    lab.run([lab.task("t0", command="echo $KEY $MORE >out")], options(lab, env_from_secrets=["keys"], pod_spec=spec))
    assert lab.read("t0/out") == "hidden-value more\n"
    (job,) = cluster.items("jobs")
    assert [each["name"] for each in job["spec"]["template"]["spec"]["volumes"]] == ["claim-0", "shm"]
    assert "hidden-value" not in json.dumps(job) + lab.record.path.read_text()


def test_a_mount_path_that_looks_like_variables_stays_text(lab, cluster):
    mount = f"{lab.root}/it's $(DISPATCHER_POD) $$ é"
    lab.machine["remote_profile"]["mount_path"] = mount
    lab.run([lab.task("t0", command="pwd >out")], options(lab, volumes={"runs": mount}), {"retry_count": 0})
    assert lab.read("t0/out").startswith(mount)


@pytest.mark.parametrize(
    ("spec", "words"), [({"priorityClass": "high"}, "priorityClass"), ({"dnsPolicy": "Never"}, "Unsupported value")]
)
def test_a_slip_in_the_pod_spec_fails_at_once(lab, cluster, spec, words):
    with pytest.raises(RemoteError, match=words):
        lab.run(lab.tasks(1), options(lab, pod_spec=spec), {"outage_timeout": 5})
    assert not cluster.items("jobs")


@pytest.mark.parametrize("how", ["drain", "pressure"])
def test_an_eviction_is_a_preemption_that_costs_no_retry_and_spares_the_other_pods(lab, cluster, how):
    tasks = lab.tasks(2, lab.gate())
    lab.machine.update(retry_count=0, filesystem_grace=1)
    lab.run(tasks, exit_on_submit=True)
    lab.wait_for("t0", "t1")
    pod = pod_of(cluster, 1)
    if how == "drain":
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        cluster.call("POST", f"{cluster.core}/pods/{pod}/eviction", eviction)
        until(lambda: len(cluster.items("pods")) == 1)
    else:
        cluster.workers[pod].kill(
            "Error", reason="Evicted", message="The node was low on resource: ephemeral-storage. "
        )
    until(lambda: seen(lab)[1].presence is Presence.ENDED)
    assert [each.cause for each in seen(lab)] == [None, "preempted"]
    lab.open()
    lab.run(tasks)
    assert lab.ran() == {"t0": 1, "t1": 2}


@pytest.mark.parametrize("words", OVER_ITS_LIMIT)
def test_a_pod_that_outgrows_its_own_scratch_limit_is_not_run_again(lab, cluster, words):
    tasks = lab.tasks(1, f'[ "$DISPATCHER_ATTEMPT" = 2 ] || {lab.gate()}')
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(lab.run, tasks, machine={"filesystem_grace": 1})
        lab.wait_for("t0")
        cluster.workers[pod_of(cluster)].kill("Error", reason="Evicted", message=words)
    with pytest.raises(TasksFailedError, match=r"1Gi.*ephemeral-storage"):
        run.result()
    assert lab.ran() == {"t0": 1}


def test_a_pod_on_a_node_that_is_gone_is_a_node_failure(lab, cluster):
    lab.run(lab.tasks(1, lab.gate()), exit_on_submit=True)
    lab.wait_for("t0")
    pod = pod_of(cluster)
    cluster.workers[pod].cut_off = True
    condition = {"type": "DisruptionTarget", "status": "True", "reason": "DeletionByTaintManager"}
    cluster.call("PATCH", f"{cluster.core}/pods/{pod}/status", {"status": {"conditions": [condition]}})
    cluster.call("DELETE", f"{cluster.core}/pods/{pod}")
    (observation,) = seen(lab)
    assert (observation.presence, observation.cause, observation.may_return) == ("ended", "node failure", True)


def test_a_pod_that_runs_out_of_memory_gets_more(lab, cluster):
    tasks = lab.tasks(1, f'[ "$DISPATCHER_ATTEMPT" = 2 ] || {lab.gate()}')
    resources = {"memory": "1G", "strategy": {"memory_factor": 2}}
    lab.run(tasks, resources, exit_on_submit=True)
    lab.wait_for("t0")
    cluster.workers[pod_of(cluster)].kill("OOMKilled")
    lab.run(tasks, resources, {"filesystem_grace": 0})
    containers = [job["spec"]["template"]["spec"]["containers"][0] for job in cluster.items("jobs")]
    assert sorted(each["resources"]["limits"]["memory"] for each in containers) == ["1Gi", "2Gi"]


def test_walltime_is_the_pod_s_deadline(lab, cluster):
    with pytest.raises(TasksFailedError) as caught:
        lab.run(lab.tasks(1, lab.gate()), {"walltime": "1s"}, {"retry_count": 0})
    assert caught.value.failures[0].cause == "time limit"


def test_a_second_pod_for_the_same_index_runs_nothing(lab, cluster):
    lab.run(lab.tasks(1, lab.gate()), exit_on_submit=True)
    lab.wait_for("t0")
    (first,) = cluster.items("pods")
    about = {"name": "twin", "annotations": first["metadata"]["annotations"]}
    about["labels"] = {key: value for key, value in first["metadata"]["labels"].items() if "uid" not in key}
    cluster.create("pods", "twin", metadata=about, spec=first["spec"])
    until(
        lambda: (
            lab.ran()["t0"] > 1 or cluster.call("GET", f"{cluster.core}/pods/twin")["status"]["phase"] == "Succeeded"
        )
    )
    assert lab.ran() == {"t0": 1}
    assert [each.presence for each in seen(lab)] == ["running"]


@pytest.mark.parametrize(
    ("resources", "more", "words"),
    [
        ({"gpu_per_node": 8}, {}, "Insufficient nvidia.com/gpu"),
        ({}, {"node_selector": {"zone": "moon"}}, "didn't match Pod's node affinity/selector"),
        ({}, {"image": "example.test/absent"}, "ImagePullBackOff: Back-off pulling"),
        ({}, {"pod_spec": {"serviceAccountName": "nobody"}}, 'serviceaccount "nobody" not found'),
    ],
)
def test_a_pod_that_cannot_start_yet_shows_why_until_the_queue_timeout(lab, cluster, resources, more, words):
    tasks, resources = lab.tasks(1), {**resources, **options(lab, **more)}
    lab.run(tasks, resources, exit_on_submit=True)
    until(lambda: words in seen(lab)[0].reason)
    assert (seen(lab)[0].presence, seen(lab)[0].cause) == ("waiting", None)
    with pytest.raises(TasksFailedError) as caught:
        lab.run(tasks, {**resources, "queue_timeout": 0.1})
    assert caught.value.failures[0].cause == "queue timeout"
    assert words in caught.value.failures[0].detail
    until(lambda: not cluster.items("jobs") and not cluster.items("pods"))


def test_status_shows_a_pod_s_reason(lab, cluster):
    lab.run(lab.tasks(1), {"gpu_per_node": 8}, exit_on_submit=True)
    until(lambda: "Insufficient" in seen(lab)[0].reason)
    assert "Insufficient nvidia.com/gpu" in " ".join(lab.cli("status", lab.work, "--refresh").stdout.split())


def test_a_pod_that_can_never_start_fails_with_its_reason(lab, cluster):
    with pytest.raises(TasksFailedError, match="InvalidImageName") as caught:
        lab.run(lab.tasks(1), options(lab, image="example.test/Science"), {"filesystem_grace": 0})
    assert caught.value.failures[0].cause == "cannot start"
    assert len(lab.state.jobs) == 1


def test_the_wrong_claim_is_named_in_the_failure(lab, cluster):
    cluster.add_claim("other", lab.shared)
    volumes = {"other": lab.machine["remote_profile"]["mount_path"]}
    with pytest.raises(TasksFailedError) as caught:
        lab.run(lab.tasks(1), options(lab, volumes=volumes), {"retry_count": 0})
    assert "is the disk mounted?" in caught.value.failures[0].detail


def test_cancelling_one_job_removes_its_pod_alone_and_cancelling_all_removes_the_rest(lab, cluster):
    lab.run(lab.tasks(3, lab.gate()), exit_on_submit=True)
    lab.wait_for("t0", "t1", "t2")
    with contextlib.closing(lab.load_machine()) as machine:
        machine.cancel(refs(lab)[1:2])
        until(lambda: cluster.items("jobs")[0]["status"].get("failedIndexes") == "1")
        until(lambda: [each.presence for each in seen(lab)] == ["running", "ended", "running"])
        until(lambda: len(cluster.items("pods")) == 2)
        lab.record.cancel()
        until(lambda: not cluster.items("pods") and not cluster.items("jobs"))
        machine.cancel(refs(lab))
    assert lab.ran() == {"t0": 1, "t1": 1, "t2": 1}


def test_a_full_quota_of_jobs_makes_the_run_wait_for_room(lab, cluster, caplog):
    caplog.set_level("INFO")
    cluster.create("resourcequotas", "jobs", spec={"hard": {"count/jobs.batch": "0"}})
    until(lambda: cluster.items("resourcequotas")[0]["status"].get("used"))
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(lab.run, lab.tasks(1), machine={"outage_timeout": 0})
        try:
            until(lambda: run.done() or "the queue is full" in caplog.text)
        finally:
            cluster.call("DELETE", f"{cluster.core}/resourcequotas/jobs")
        run.result()
    assert "exceeded quota" in caplog.text
    assert lab.ran() == {"t0": 1}


@pytest.mark.parametrize("fault", ["lost", 429, 503])
def test_a_submit_that_meets_a_fault_starts_one_job(lab, cluster, faults, fault):
    faults["POST"].append(fault)
    lab.run(lab.tasks(2))
    assert not faults["POST"]
    assert len(cluster.items("jobs")) == 1
    assert lab.ran() == {"t0": 1, "t1": 1}


def test_a_failed_query_is_never_taken_for_absence(lab, cluster, faults):
    lab.run(lab.tasks(1, lab.gate()), exit_on_submit=True)
    for fault in ("lost", "cut", 200, 429, 500, 502):
        faults["GET"] += [None, fault]
        with pytest.raises(TryLaterError):
            seen(lab)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        use_kubeconfig(lab, cluster, f"https://127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(TryLaterError, match="refused"):
            seen(lab)


def test_wrong_credentials_fail_at_once_and_stay_out_of_the_message(lab, cluster):
    use_kubeconfig(lab, cluster, token="wrong-token")
    with pytest.raises(RemoteError, match="check the credentials") as caught:
        lab.run(lab.tasks(1), machine={"outage_timeout": 5})
    assert "wrong-token" not in str(caught.value) and "gave up" not in str(caught.value)


@pytest.mark.parametrize("text", [None, "", "token: 'hidden-token\n", "- hidden-token", "current-context: x"])
def test_a_bad_kubeconfig_is_a_config_error_that_quotes_nothing(lab, text):
    file = lab.root / "kubeconfig" if text is None else lab.write("kubeconfig", text)
    machine = lab.load_machine(batch_type="Kubernetes", remote_profile={"kubeconfig": str(file)})
    with pytest.raises(ConfigError, match=f"cannot use {file}") as caught:
        machine.list_jobs()
    assert "hidden-token" not in str(caught.value)


def test_the_documented_permissions_and_the_context_s_namespace_suffice(lab, cluster):
    token = cluster.account(documented_roles("kubernetes"))
    use_kubeconfig(lab, cluster, token=token, namespace=cluster.name)
    del lab.machine["remote_profile"]["namespace"]
    lab.run(lab.tasks(1, lab.gate()), {"prepend_script": ["echo hello"]}, exit_on_submit=True)
    until(lambda: b"".join(lab.record.logs("t0", stream="job")) == b"hello\n")
    assert lab.record.cancel() == 1
    with contextlib.closing(lab.load_machine()) as machine:
        until(lambda: machine.list_jobs() == [])
        with pytest.raises(RemoteError, match="forbidden"):
            machine.list_jobs("default")


def test_check_names_each_documented_permission_that_is_missing(lab, cluster):
    def notes_with(grants):
        use_kubeconfig(lab, cluster, token=cluster.account(roles_with(grants)))
        with contextlib.closing(lab.load_machine()) as machine:
            return machine.site_notes(Resources())

    grants = grants_in(documented_roles("kubernetes"))
    assert notes_with(grants) == []
    notes = notes_with([each for each in grants if each[3] not in ("pods/log", "events")])
    assert [re.search("may not (.*?),", note)[1] for note in notes] == ["get pods/log", "list events"]
    with pytest.raises(RemoteError) as caught:
        notes_with([])
    named = set(re.findall(r"\b(get|list|create|delete) (\w+)", str(caught.value)))
    assert named == {each[1::2] for each in grants} - {("get", "pods/log"), ("list", "events")}


def test_after_a_switch_to_another_cluster_the_first_one_s_jobs_are_not_taken_for_lost(lab, cluster):
    use_kubeconfig(lab, cluster)
    tasks, file = lab.tasks(1, lab.gate()), lab.root / "kubeconfig"
    lab.run(tasks, exit_on_submit=True)
    file.write_text(file.read_text().replace('"c"', '"second"'))
    with pytest.raises(ChangeError, match="on the cluster c, and this is second"):
        lab.run(tasks, exit_on_submit=True)


def test_a_token_that_expires_is_waited_for_and_read_again(lab, cluster, relay):
    with contextlib.closing(lab.load_machine()) as machine:
        assert machine.list_jobs() == []
        relay.expired.add(cluster.token)
        for _ in range(2):
            with pytest.raises(TryLaterError, match="renew them"):
                machine.list_jobs()
        use_kubeconfig(lab, cluster, relay.url, token=cluster.account(documented_roles("kubernetes")))
        assert machine.list_jobs() == []


SSO_EXPIRED = "Error when retrieving token from sso: Token has expired and refresh failed"


def use_credential_program(lab, cluster, server=None):
    """A script in the place of `aws eks get-token`. It prints the file that is returned, and fails without it."""
    program, reply = lab.root / "aws", lab.root / "reply"
    program.write_text(
        f'#!/bin/sh\necho "$KUBERNETES_EXEC_INFO" >>{lab.root}/calls\n'
        f'cat {reply} 2>/dev/null || {{ echo "{SSO_EXPIRED}" >&2; exit 255; }}\n'
    )
    program.chmod(0o755)
    user = {"apiVersion": EXEC_VERSION, "command": "./aws", "args": ["eks", "get-token"], "provideClusterInfo": True}
    user["env"] = [{"name": "AWS_PROFILE", "value": "lab"}]
    use_kubeconfig(lab, cluster, server, user={"exec": user})
    return reply


def credential(**status):
    return json.dumps({"apiVersion": EXEC_VERSION, "kind": "ExecCredential", "status": status})


@pytest.mark.parametrize("expiry", [{}, {"expirationTimestamp": "2020-01-01T00:00:00Z"}])
def test_a_login_that_expires_is_waited_for_with_the_command_that_renews_it(lab, cluster, relay, expiry, caplog):
    reply = use_credential_program(lab, cluster, relay.url)
    reply.write_text(credential(token=cluster.token, **expiry))
    with contextlib.closing(lab.load_machine()) as machine:
        assert machine.list_jobs() == []
        reply.unlink()
        relay.expired.add(cluster.token)
        for _ in range(3):
            with pytest.raises(TryLaterError, match="`aws sso login --profile lab`") as caught:
                machine.list_jobs()
        assert SSO_EXPIRED in str(caught.value)
        reply.write_text(credential(token=cluster.account(documented_roles("kubernetes"))))
        assert machine.list_jobs() == []
    assert not [each for each in caplog.records if each.levelno >= logging.ERROR]


@pytest.mark.parametrize(("printed", "words"), [(None, SSO_EXPIRED), ("hidden-token", "no credential")])
def test_a_credential_program_that_fails_from_the_start_stops_the_run_with_its_words(lab, cluster, printed, words):
    reply = use_credential_program(lab, cluster)
    if printed:
        reply.write_text(printed)
    with pytest.raises(RemoteError, match=f"{words}.*aws sso login") as caught:
        lab.run(lab.tasks(1), machine={"outage_timeout": 5})
    assert "gave up" not in str(caught.value) and "hidden-token" not in str(caught.value)


def test_a_credential_program_runs_once_for_each_token_and_is_told_the_cluster(lab, cluster):
    reply = use_credential_program(lab, cluster)
    reply.write_text(credential(token=cluster.token, expirationTimestamp="2999-01-01T00:00:00.123456789Z"))
    lab.run(lab.tasks(1))
    (call,) = (lab.root / "calls").read_text().splitlines()
    assert json.loads(call)["spec"]["cluster"]["server"] == cluster.server
    assert cluster.token not in (lab.root / "kubeconfig").read_text() + lab.record.path.read_text()


def test_a_certificate_from_a_credential_program_reaches_the_client(lab, cluster):
    pair = [Path(cluster.authority).read_text(), Path(cluster.authority).with_suffix(".key").read_text()]
    use_credential_program(lab, cluster).write_text(credential(clientCertificateData=pair[0], clientKeyData=pair[1]))
    with contextlib.closing(lab.load_machine()) as machine:
        with pytest.raises(RemoteError, match="anonymous"):  # This server takes no certificates.
            machine.list_jobs()
        settings = machine.api._client.configuration
        assert [Path(each).read_text() for each in (settings.cert_file, settings.key_file)] == pair


def test_a_logout_that_leaves_no_credentials_is_waited_for(lab, cluster, relay):
    with contextlib.closing(lab.load_machine()) as machine:
        assert machine.list_jobs() == []
        relay.expired.add(cluster.token)
        use_kubeconfig(lab, cluster, relay.url, user={"token": ""})
        for _ in range(3):
            with pytest.raises(TryLaterError, match="renew them"):
                machine.list_jobs()


def test_a_run_gets_through_a_noisy_server_with_nothing_run_twice(lab, cluster, relay):
    relay.make_noise(seed=1, rate=0.15, page=2)
    lab.run(lab.tasks(5), machine={"retry_count": 0, "filesystem_grace": 1})
    assert lab.ran() == dict.fromkeys(["t0", "t1", "t2", "t3", "t4"], 1)
    assert lab.read("t4/out") == "t4"
    assert relay.met.total() > relay.met[None]


def test_labels_and_annotations_reach_the_job_and_its_pods_and_kueue_gets_one_job_for_each(lab, cluster):
    labels = {"kueue.x-k8s.io/queue-name": "gpu", "sidecar.istio.io/inject": "false"}
    notes = {"note": """a=b, 'c': "d" $(HOME)\n#é"""}
    lab.run(lab.tasks(2, lab.gate()), options(lab, labels=labels, annotations=notes), exit_on_submit=True)
    lab.wait_for("t0", "t1")
    made = [each["metadata"] for each in cluster.items("jobs") + cluster.items("pods")]
    assert all(
        labels.items() < each["labels"].items() and notes.items() <= each["annotations"].items() for each in made
    )
    assert len(made) == 4


def test_a_checkpoint_that_needs_more_than_the_default_grace_reaches_the_store(lab):
    save = "trap 'sleep 1.5; echo saved >state; exit' TERM"
    task = lab.task("t0", command=f"cp state out || {{ {save}; {lab.note('ready')}; {lab.gate()}; }}")
    task.checkpoint_files = ["state"]
    with kubernetes_with_s3(lab) as cluster, ThreadPoolExecutor(1) as pool:
        cluster.grace_speed = 20
        run = pool.submit(lab.run, [task], {}, {"retry_count": 0, "filesystem_grace": 1})
        try:
            lab.wait_for("ready")
            pod = pod_of(cluster)
            eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
            cluster.call("POST", f"{cluster.core}/pods/{pod}/eviction", eviction)
            lab.wait_for("t0", "t0")
        finally:
            lab.open()
        run.result()
    assert (lab.read("t0/out"), lab.ran()["ready"]) == ("saved\n", 1)


def test_a_slow_pull_does_not_bring_the_deadline_before_the_warning(lab, cluster):
    cluster.pull_seconds = 2
    task = lab.task("t0", f"trap '{lab.note('warned')}; exit' USR1; {lab.gate()}")
    with pytest.raises(TasksFailedError) as caught:
        lab.run([task], {"walltime": "3s", "warn_before": "1s"}, {"retry_count": 0, "filesystem_grace": 1})
    assert (caught.value.failures[0].cause, lab.ran()["warned"]) == ("time limit", 1)


def test_inside_a_pod_its_service_account_is_used(lab, cluster, monkeypatch):
    from kubernetes.config import incluster_config

    monkeypatch.setattr(incluster_config, "SERVICE_TOKEN_FILENAME", str(lab.write("token", cluster.token)))
    monkeypatch.setattr(incluster_config, "SERVICE_CERT_FILENAME", cluster.authority)
    monkeypatch.setattr(api, "OWN_NAMESPACE", lab.write("namespace", cluster.name))
    monkeypatch.delenv("KUBECONFIG")
    monkeypatch.setenv("HOME", str(lab.root))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", cluster.server.rpartition(":")[2])
    lab.machine["remote_profile"].update(kubeconfig=None, namespace=None)
    lab.run(lab.tasks(1))
    assert len(cluster.items("jobs")) == 1


def test_the_queue_lists_every_page_and_jobs_of_other_tools(lab, cluster, monkeypatch):
    monkeypatch.setattr(api, "PAGE", 1)
    pod = {"restartPolicy": "Never", "containers": [{"name": "main", "image": "other"}]}
    spec = {"suspend": True, "template": {"spec": pod}}
    cluster.call("POST", f"{cluster.batch}/jobs", {"metadata": {"name": "other"}, "spec": spec})
    lab.run(lab.tasks(2, lab.gate()), exit_on_submit=True)
    name = refs(lab)[0].launch
    expected = [(f"{name}-0", "Running"), (f"{name}-1", "Running"), ("other", "Pending")]
    with contextlib.closing(lab.load_machine()) as machine:
        until(lambda: [(job.id, job.state) for job in machine.list_jobs()] == expected)


def test_a_job_that_its_user_deleted_stays_cancelled(lab, cluster):
    driver = lab.drive(lab.file(lab.tasks(1, lab.gate()), {}, {"filesystem_grace": 2}))
    lab.wait_for("t0")
    (job,) = cluster.items("jobs")
    lab.cli("fetch", lab.work)  # So that the driver has seen it.
    cluster.call("DELETE", f"{cluster.batch}/jobs/{job['metadata']['name']}", propagationPolicy="Background")
    assert driver.wait(60) == 1
    assert ([task.state for task in lab.record.tasks()], lab.ran()) == (["cancelled"], {"t0": 1})


def test_a_suspension_spends_no_retry(lab, cluster):
    driver = lab.drive(lab.file(lab.tasks(1, lab.gate()), {}, {"retry_count": 0}))
    lab.wait_for("t0")
    (job,) = cluster.items("jobs")
    for suspend in (True, False):
        cluster.call("PATCH", f"{cluster.batch}/jobs/{job['metadata']['name']}", {"spec": {"suspend": suspend}})
        until(lambda: not suspend or not cluster.items("pods"))  # noqa: B023
    lab.open()
    assert (driver.wait(60), lab.ran()) == (0, {"t0": 2})
