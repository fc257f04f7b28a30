"""A bucket for a test: in the real MinIO, or in moto's server where that is not up."""

import contextlib
import functools
import logging
import os
import uuid

from tests.support import services

MINIO_PORT = 9310
KEYS = {"AWS_ACCESS_KEY_ID": "testing", "AWS_SECRET_ACCESS_KEY": "testing123"}
_HOW = "start MinIO with `tests/services/minio up`"


def need_minio():
    """For what moto does not check, such as signatures."""
    services.need(services.listening(MINIO_PORT), _HOW)


@functools.cache
def endpoint():
    if services.listening(MINIO_PORT):
        return f"http://127.0.0.1:{MINIO_PORT}"
    services.need(os.environ.get("CI") != "true", _HOW)
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    return f"http://127.0.0.1:{server.get_host_and_port()[1]}"


@functools.cache
def client(service="s3"):
    import boto3

    return boto3.client(service, endpoint_url=endpoint())


def objects(bucket, prefix=""):
    """Sizes, by key."""
    pages = client().get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
    return {each["Key"]: each["Size"] for page in pages for each in page.get("Contents", ())}


def versions(bucket):
    """All that is paid for: each version, old or not, and each marker of a deletion."""
    pages = client().get_paginator("list_object_versions").paginate(Bucket=bucket)
    return [each for page in pages for kind in ("Versions", "DeleteMarkers") for each in page.get(kind, ())]


def keep_versions(bucket):
    client().put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})


@contextlib.contextmanager
def bucket(**options):
    name = f"test-{uuid.uuid4().hex[:12]}"
    client().create_bucket(Bucket=name, **options)
    try:
        yield name
    finally:
        keys = [{"Key": each["Key"], "VersionId": each["VersionId"]} for each in versions(name)]
        bypass = {"BypassGovernanceRetention": True} if options.get("ObjectLockEnabledForBucket") else {}
        for start in range(0, len(keys), 1000):
            client().delete_objects(Bucket=name, Delete={"Objects": keys[start : start + 1000]}, **bypass)
        with contextlib.suppress(client().exceptions.ClientError):  # A job may still have been writing.
            client().delete_bucket(Bucket=name)


def settings(bucket, prefix="runs"):
    """The part of a machine's config that selects this bucket. Jobs need `KEYS` in their environment."""
    profile = {"endpoint_url": {"s3": endpoint()}}
    return {"context_type": "S3Context", "remote_root": f"s3://{bucket}/{prefix}", "remote_profile": profile}
