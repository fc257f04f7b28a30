"""What Kubernetes and Arena share."""

import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

from dispatcher import ConfigError, Machine, Resources
from dispatcher.engine.request import resources_for
from dispatcher.machines import pod_logs
from tests.backends.kubernetes_and_arena import arena_cluster, kubernetes

EXAMPLES = Path(__file__).parents[2] / "examples"
GOOD = {"image": "python:3", "volumes": {"shared": "/data"}}


def check(batch_type, options, root="/data/runs", **resources):
    machine = Machine(batch_type, "Local", remote_root=root)
    resources_for(machine, Resources(**resources, kwargs={**GOOD, **options}))


@pytest.mark.parametrize("batch_type", ["Kubernetes", "Arena"])
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"image": None}, "kwargs.image"),
        ({"image": 'python" 3'}, "registry/image:tag"),
        ({"volumes": {}}, "pods need the run's files at /data/runs"),
        ({"volumes": {"shared": "/data/run"}}, "pods need the run's files"),
        ({"volumes": {"shared": "data"}}, "absolute path"),
        ({"volumes": {"My claim": "/data"}}, "not the name of a volume claim"),
        ({"node_selector": {"spot": True}}, "as text"),
        ({"labels": {"sidecar.istio.io/inject": False}}, "needs text in quotes"),
        ({"labels": {"team": "a b"}}, "at most 63 letters"),
        ({"annotations": {"a: b": "c"}}, "not a key"),
    ],
)
def test_a_bad_option_is_named_before_anything_is_sent(batch_type, options, words):
    check(batch_type, {})
    with pytest.raises(ConfigError, match=words):
        check(batch_type, options)


@pytest.mark.parametrize(
    ("batch_type", "options", "resources", "words"),
    [
        ("Kubernetes", {}, {"number_node": 2}, "one pod"),
        ("Kubernetes", {"pod_spec": {"restartPolicy": "OnFailure"}}, {}, "cannot set restartPolicy"),
        ("Kubernetes", {"pod_spec": {"containers": [{"args": ["x"]}]}}, {}, "cannot set args"),
        ("Kubernetes", {"pod_spec": {"containers": [{}, {}]}}, {}, "list of one"),
        ("Kubernetes", {"labels": {"dispatcher/run": "x"}}, {}, "cannot set dispatcher/run"),
        ("Arena", {"labels": {"release": "x"}}, {}, "cannot set release"),
        ("Arena", {"volumes": {"my.claim": "/data"}}, {}, "cannot mount my.claim"),
        ("Arena", {"job_type": "rayjob"}, {}, "must be one of"),
        ("Arena", {"extra_args": ["--name=mine"]}, {}, "cannot hold --name"),
        ("Arena", {"extra_args": ["--env", "A=1"]}, {}, "--flag=value"),
        ("Arena", {"extra_args": ["--ttl-after-finished=9m59s"]}, {}, "at least 10m"),
        ("Arena", {"tensorboard_logdir": "/a: b"}, {}, "absolute path"),
    ],
)
def test_what_would_break_a_guarantee_is_refused(batch_type, options, resources, words):
    with pytest.raises(ConfigError, match=re.escape(words)):
        check(batch_type, options, **resources)


def test_loading_a_config_imports_no_sdk_and_a_missing_one_gives_the_install_command():
    code = f"""
import sys, dispatcher
machine = dispatcher.Machine.load_from_json({str(EXAMPLES / "kubernetes/machine.json")!r})
assert "kubernetes" not in sys.modules
sys.modules["kubernetes"] = None
machine.list_jobs()
"""
    assert (
        "pip install 'resumable-dispatcher[k8s]'"
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )


def test_a_log_is_read_once_through_equal_stamps_disorder_and_rotation():
    stamps = ["00.5Z a", "01Z b", "01Z c", "00.9Z d", "02.000000001Z e", "03+00:00 f"]
    lines = [f"2024-01-01T00:00:{each}\n".encode() for each in stamps]
    cursor, pages = "", []
    for start, end in [(0, 0), (0, 2), (0, 3), (0, 4), (0, 4), (4, 6), (5, 6)]:
        page, cursor = pod_logs.after(cursor, b"".join(lines[start:end]))
        pages.append(page)
    assert pages == [b"", b"a\nb\n", b"c\n", b"d\n", b"", b"e\nf\n", b""]
    assert 0 < 1704067203 - (time.time() - pod_logs.seconds_back(cursor)) < 1000


@pytest.mark.cloud
@pytest.mark.parametrize("cluster", [kubernetes, arena_cluster])
def test_check_queue_and_following_a_job_s_log_work_from_the_command_line(lab, cluster):
    with cluster(lab):
        task = lab.task("t0", f"echo first; {lab.gate()}; echo last")
        task.outlog = None
        file = lab.file([task])
        assert "its result came home" in lab.cli("check", file).stdout
        lab.run([task], exit_on_submit=True)
        following = lab.start("logs", lab.work, "t0", "--job", "-f")
        assert following.stdout.readline() == "first\n"
        (attempt,) = lab.state.jobs.values()
        assert attempt.launch in lab.cli("queue", file).stdout
        lab.open()
        assert following.stdout.read() == "last\n"
