"""Buckets that demand encryption headers, checksums or a payer."""

import contextlib
import io
import json
import random

import pytest

from dispatcher import Resources
from dispatcher.contexts import archive
from dispatcher.contexts import s3 as plug_in
from dispatcher.errors import ConfigError, FileError
from tests.backends.aws import configure, image_with
from tests.contexts.test_s3 import MIB, context_of, in_job
from tests.contexts.test_stock_images import DOCUMENTED
from tests.standins.s3_front import ENCRYPTION, KMS_KEY, Front
from tests.support import s3, services

pytestmark = pytest.mark.cloud

KEY = "arn:aws:kms:us-east-1:123456789012:key/1234abcd-12ab-34cd-56ef-1234567890ab"
SETTINGS = {"server_side_encryption": "aws:kms", "kms_key_id": KEY, "requester_pays": True}


@pytest.fixture
def front():
    with contextlib.closing(Front()) as made:
        yield made


@pytest.fixture
def strict(front):
    front.encryption = {ENCRYPTION: "aws:kms", KMS_KEY: KEY}
    front.has_object_lock = front.requester_pays = True
    return front


@pytest.fixture
def store(strict):
    with s3.bucket() as bucket:
        yield context_of(f"s3://{bucket}", endpoint_url=strict.url, **SETTINGS)


def behind(front, lab, **settings):
    lab.machine["remote_profile"]["endpoint_url"]["s3"] = front.url
    lab.machine["remote_profile"].update(settings)


@pytest.mark.parametrize(
    ("kind", "client"),
    [("AWSBatch", "curl"), ("SageMakerQueue", "python3"), pytest.param("AWSBatch", "aws", marks=pytest.mark.site)],
)
def test_a_run_meets_all_of_them_at_once(lab, strict, kind, client):
    with configure(lab, kind, "S3"):
        behind(strict, lab, **SETTINGS)
        if client == "aws":
            programs = services.programs_of(services.SITES / "awscli")
            (image_with(lab, *DOCUMENTED) / "aws").symlink_to(f"{programs}/aws")
        else:
            image_with(lab, *DOCUMENTED, "md5sum", "base64", client)
        lab.run(lab.tasks(1), machine={"retry_count": 0})
        assert lab.read("t0/out") == "t0" and s3.objects(lab.bucket) == {}


def test_the_drivers_transfers_in_parts_meet_them(store, monkeypatch):
    monkeypatch.setattr(plug_in, "_COPIED_PART", 5 * MIB)
    content = random.Random(0).randbytes(9 * MIB)
    store.put_object("a", io.BytesIO(content))
    assert store.copy_object("a", "b").endswith("-2")
    assert b"".join(store.get_object("b")) == content


def test_an_upload_that_fails_is_aborted_under_them(store):
    def blocks():
        yield bytes(20 * MIB)
        raise FileError("it changed")

    with pytest.raises(FileError):
        store.put_object("large", archive.reader(blocks()))
    assert not s3.client().list_multipart_uploads(Bucket=store.bucket, Prefix="large").get("Uploads")


def test_the_jobs_upload_in_parts_meets_them(store, tmp_path):
    store.job_part_mib = 5
    (tmp_path / "large").write_bytes(content := random.Random(0).randbytes(6 * MIB))
    done = in_job(store, tmp_path, "store_put large key")
    assert (done.returncode, done.stderr) == (0, "")
    assert b"".join(store.get_object("key")) == content


def test_a_checksum_needs_no_setting(front, tmp_path):
    front.has_object_lock = True
    with s3.bucket() as bucket:
        store = context_of(f"s3://{bucket}", endpoint_url=front.url)
        store.put_object("driver", io.BytesIO(b"1"))
        assert in_job(store, tmp_path, "echo >a; : >b; store_put a put && store_create b created").returncode == 0
        assert s3.objects(bucket) == {"driver": 1, "put": 1, "created": 0}


def test_a_jobs_command_has_room_for_them_beside_a_long_prefix(lab, strict):
    with configure(lab, "AWSBatch", "S3"):
        behind(strict, lab, **SETTINGS)
        lab.batch.hold = "RUNNABLE"
        lab.run(lab.tasks(1), machine={"remote_root": f"s3://{lab.bucket}/{'x' * 200}"}, exit_on_submit=True)
        overrides = json.dumps(lab.batch.requests("submitjob")[0]["containerOverrides"])
    assert "_s3_payer=requester" in overrides and KEY not in overrides


@pytest.mark.parametrize(
    ("demand", "advice"),
    [
        ({"requester_pays": True}, "set remote_profile.requester_pays"),
        ({"encryption": {ENCRYPTION: "AES256"}}, "set remote_profile.server_side_encryption to AES256"),
        ({"encryption": {ENCRYPTION: "aws:kms"}}, "set remote_profile.server_side_encryption to aws:kms"),
        ({"encryption": {KMS_KEY: KEY}}, "remote_profile.server_side_encryption and kms_key_id"),
    ],
)
def test_check_names_the_demand_and_blames_no_permission(lab, front, demand, advice):
    vars(front).update(demand)
    with configure(lab, "AWSBatch", "S3"):
        behind(front, lab)
        last = lab.load_machine().check(Resources(**lab.resources))[-1]
    assert not last.passed and advice in last.detail and "takes the permission" not in last.detail


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"server_side_encryption": "kms"}, "aws:kms"),
        ({"server_side_encryption": "AES256", "kms_key_id": KEY}, "kms_key_id needs"),
        ({"server_side_encryption": "aws:kms", "kms_key_id": "my key"}, "ARN"),
    ],
)
def test_settings_that_s3_would_refuse_are_refused_at_once(settings, words):
    with pytest.raises(ConfigError, match=words):
        context_of("s3://bucket", **settings)
