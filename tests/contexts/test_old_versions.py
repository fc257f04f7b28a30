"""Buckets that keep, and bill, what is replaced or deleted."""

import contextlib
import io
import os
import subprocess
from pathlib import Path

import pytest

from dispatcher import Resources
from dispatcher.model import Launch, Run
from tests.backends.aws import configure
from tests.backends.google_cloud import google_cloud
from tests.contexts.test_s3 import context_of
from tests.standins.s3_front import Front
from tests.support import s3

pytestmark = pytest.mark.cloud

RUN = Run("r", Path())
HOUR = 3600
# The runner's own functions under a clock that the test sets. What a put would send is only noted.
JOB = """
_dp_tmp=$PWD _dp_tree=$PWD _dp_dir=t _dp_tag=tag _dp_name=job _dp_chief=1 _dp_slot=0 _dp_path=$PATH _dp_tar=tar
_dp_saves=(state) _dp_out=log; unset SECONDS
mkdir -p t events logs jobs; : >saves.0; : >peeks; echo "1 0 tag" >slot.0; printf ': _dp_tag=tag \\0' >jobs/job.tasks
_dp_is_being_ended() { [[ -e stop ]]; }
_dp_find() { echo state; }
_dp_matching() { printf '%s\\0' "$@"; }
_dp_checkpoints_are_unchanged() { :; }
store_put() { echo "$now" >>"$_dp_tmp/sent"; }
"""
REWRITES = {
    "checkpoint": """head -c $size /dev/zero >t/state; listing=$now
        for look in 1 2; do _dp_keep_checkpoints_meanwhile $now; done; wait""",
    "log": "head -c $size /dev/zero >t/log; touch -c -t 200001010000 logs/tag.out; _dp_send_logs",
    "events": "printf %${size}s $now >events/job; _dp_send_events",
}


@pytest.fixture
def bucket(lab, request):
    """Sets the lab up with one kind of bucket, and gives a function that lists the old versions in it."""
    if request.param.startswith("S3"):
        s3.need_minio()
        with configure(lab, "AWSBatch", "S3"):
            if "versioning" in request.param:
                s3.keep_versions(lab.bucket)
            yield lambda: [each["Key"] for each in s3.versions(lab.bucket) if not (each["IsLatest"] and "Size" in each)]
    else:
        with google_cloud(lab) as cloud:
            cloud.storage.soft_delete = "soft delete" in request.param
            cloud.storage.versioning = "versioning" in request.param
            yield lambda: [name for name, _ in cloud.storage.noncurrent]


def buckets(*kinds):
    return pytest.mark.parametrize("bucket", kinds, indirect=True)


def times_sent(lab, folder, what, size, times, then=""):
    """When a job stores a file of this size that has changed at each of these times."""
    with contextlib.closing(lab.load_machine().context) as store:
        store.prepare(RUN, b"{}")
        hooks = store.runner_hooks(Launch(RUN, "tree", {"job": ()}, Resources()))
    loop = f"for now in {' '.join(map(str, times))}; do SECONDS=$now; {REWRITES[what]}; done"
    (folder / "job.sh").write_text("\n".join([f"_dp_run=$PWD size={size}", hooks, JOB, loop, then]))
    environment = {"PATH": os.defpath, "DISPATCHER_SCRATCH": str(folder), "AWS_EC2_METADATA_DISABLED": "true"}
    done = subprocess.run(["bash", "job.sh"], cwd=folder, env={**environment, **s3.KEYS}, capture_output=True)
    assert done.stderr == b""
    return list(map(int, (folder / "sent").read_text().split()))


@buckets("GCS soft delete", "GCS versioning", "S3 versioning")
def test_a_large_checkpoint_is_stored_ever_more_seldom_and_at_most_a_third_is_at_risk(lab, bucket, tmp_path):
    sent = times_sent(lab, tmp_path, "checkpoint", 30_000_000, range(0, 7200, 300))
    assert sent == [0, 300, 600, 900, 1500, 2400, 3600, 5400]


@buckets("GCS", "S3")
def test_a_bucket_that_keeps_nothing_gets_every_checkpoint(lab, bucket, tmp_path):
    times = range(0, 2400, 300)
    assert times_sent(lab, tmp_path, "checkpoint", 30_000_000, times) == list(times)


@buckets("GCS soft delete")
def test_a_small_checkpoint_is_stored_as_often_as_ever(lab, bucket, tmp_path):
    times = range(0, 2400, 300)
    assert times_sent(lab, tmp_path, "checkpoint", 2_000_000, times) == list(times)


@buckets("GCS soft delete")
@pytest.mark.parametrize("what", ["log", "events"])
def test_what_grows_is_replaced_at_ten_kilobytes_a_second(lab, bucket, tmp_path, what):
    sent = times_sent(lab, tmp_path, what, 1_000_000, [0, *range(HOUR, HOUR + 300, 30)])
    assert sent == [0, HOUR, HOUR + 120, HOUR + 240]


@buckets("GCS soft delete")
@pytest.mark.parametrize(
    ("what", "ending"),
    [
        ("checkpoint", f": >stop; {REWRITES['checkpoint']}"),
        ("checkpoint", "listing=new; _dp_keep_checkpoints"),
        ("events", f": >stop; {REWRITES['events']}"),
        ("events", "echo exit >>events/job; : >watchdog-gone; _dp_send_last_events"),
    ],
    ids=["a stop", "an attempt's end", "a stop's events", "the last events"],
)
def test_nothing_is_held_back_at_the_end(lab, bucket, tmp_path, what, ending):
    size = 5_000_000 if what == "checkpoint" else 1_000_000
    assert times_sent(lab, tmp_path, what, size, [0, HOUR], f"now={HOUR + 1}; {ending}") == [0, HOUR, HOUR + 1]


@buckets("S3 versioning", "GCS versioning")
def test_a_run_leaves_no_old_version_and_spares_those_of_others(lab, bucket):
    store = lab.load_machine().context
    for _ in range(2):
        store.put_object("notes", io.BytesIO(b"mine"))
    lab.write("t0/in", bytes(1 << 20))
    lab.run(lab.tasks(1), machine={"cache_size": "10M"})
    store.cache.remove([entry.digest for entry in store.cache.entries()])
    assert [key.rpartition("/")[2] for key in bucket()] == ["notes"]
    assert [key for key, _ in store.list_objects("")] == ["notes"]


def test_locked_versions_stay_deleted_and_are_named_once(caplog):
    s3.need_minio()
    with s3.bucket(ObjectLockEnabledForBucket=True) as name:
        rule = {"ObjectLockEnabled": "Enabled", "Rule": {"DefaultRetention": {"Mode": "GOVERNANCE", "Days": 1}}}
        s3.client().put_object_lock_configuration(Bucket=name, ObjectLockConfiguration=rule)
        store = context_of(f"s3://{name}", endpoint_url=s3.endpoint())
        for _ in range(2):
            store.prepare(RUN, b"{}")
            store.remove(RUN)
        assert s3.objects(name) == {}
    assert caplog.text.count("old versions stay") == 1


@pytest.mark.parametrize("has_versions", [False, True])
def test_the_permission_to_list_versions_is_missed_only_where_there_are_some(caplog, has_versions):
    with s3.bucket() as name, contextlib.closing(Front()) as front:
        if has_versions:
            s3.keep_versions(name)
        front.denies = lambda method, path: "?versions" in path
        store = context_of(f"s3://{name}", endpoint_url=front.url)
        notes = store.site_notes()
        store.prepare(RUN, b"{}")
        store.remove(RUN)
    assert ["s3:ListBucketVersions" in text for text in ("".join(notes), caplog.text)] == [has_versions] * 2


@buckets("GCS soft delete", "GCS", "S3 versioning", "S3")
def test_check_says_what_the_bucket_keeps_and_leaves_nothing(lab, bucket, request):
    kind, store = request.node.callspec.params["bucket"], lab.load_machine().context
    notes = "".join(store.site_notes())
    assert ("stored less often" in notes, "--clear-soft-delete" in notes) == (" " in kind, "soft delete" in kind)
    assert bucket() == [] == list(store.list_objects(""))
