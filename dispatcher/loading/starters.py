"""A first submission file for each machine type. The values are the user's to fill in."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

from dispatcher.config import plugins

_CACHE = {"cache_size": "20G"}
_CLUSTER = (
    {
        "context_type": "SSHContext",
        "remote_root": "~/dispatcher",
        "remote_profile": {"hostname": "<host or ssh alias>", "username": "<user>"},
        **_CACHE,
    },
    {"queue_name": "<queue>", "cpu_per_node": 1, "walltime": "10m"},
)
_ON_A_CLAIM = (
    {
        "context_type": "LocalContext",
        "remote_root": "<where this machine mounts the claim>",
        "remote_profile": {"mount_path": "/data"},
        **_CACHE,
    },
    {"kwargs": {"image": "debian:12", "volumes": {"my-claim": "/data"}}},
)
_WITHOUT_POOLS = ("Bohrium", "OpenAPI")  # Their jobs cannot claim tasks.
_IN_S3 = {"context_type": "S3Context", "remote_root": "s3://my-bucket/dispatcher", **_CACHE}
_STARTERS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "Arena": _ON_A_CLAIM,
    "Kubernetes": _ON_A_CLAIM,
    "AWSBatch": (
        {**_IN_S3, "remote_profile": {"region": "us-east-1", "job_definition": "<job definition>"}},
        {"queue_name": "<job queue>", "memory": "2G"},
    ),
    "SageMakerQueue": (
        {**_IN_S3, "remote_profile": {"region": "us-east-1"}},
        {
            "queue_name": "<job queue>",
            "kwargs": {
                "image": "000000000000.dkr.ecr.us-east-1.amazonaws.com/my-image",
                "instance_type": "ml.m5.large",
                "role": "arn:aws:iam::000000000000:role/my-role",
            },
        },
    ),
    "GoogleBatch": (
        {
            "context_type": "GCSContext",
            "remote_root": "gs://my-bucket/dispatcher",
            "remote_profile": {"project": "my-project", "location": "us-central1"},
            **_CACHE,
        },
        {"memory": "2G"},
    ),
    "Bohrium": (
        {
            "context_type": "BohriumContext",
            "remote_profile": {
                "email": "<email>",
                "password": {"env": "BOHRIUM_PASSWORD"},
                "program_id": 0,
                "input_data": {"image_name": "<image>", "scass_type": "c2_m4_cpu"},
            },
        },
        {},
    ),
    "OpenAPI": (
        {
            "context_type": "OpenAPIContext",
            "remote_profile": {
                "access_key": {"env": "BOHRIUM_ACCESS_KEY"},
                "project_id": 0,
                "image_address": "<image>",
                "machine_type": "c2_m4_cpu",
            },
        },
        {},
    ),
    "HTCondor": (_CLUSTER[0], {"cpu_per_node": 1, "walltime": "10m"}),
    "DistributedShell": ({"context_type": "HDFSContext", "remote_root": "hdfs:///user/me/dispatcher"}, {}),
    "Shell": ({"context_type": "LazyLocalContext"}, {}),
}


def unfilled(config: object) -> list[str]:
    """The starters' placeholders that are still in a config."""
    return sorted(set(_placeholders(config)) & set(_placeholders([_CLUSTER, _STARTERS])))


def _placeholders(data: object) -> Iterator[str]:
    if isinstance(data, (dict, list, tuple)):
        for each in data.values() if isinstance(data, dict) else data:
            yield from _placeholders(each)
    elif isinstance(data, str) and data.startswith("<"):
        yield data


def starter(batch_type: str) -> dict[str, Any]:
    name = plugins.load(plugins.MACHINES, batch_type).__name__
    machine, resources = copy.deepcopy(_STARTERS.get(name, _CLUSTER))
    tasks = [
        {
            "command": f"echo square=$(({n} * {n})) | tee result",
            "task_work_path": f"task{n}",
            "backward_files": ["result", "log"],
        }
        for n in (2, 3)
    ]
    return {
        "work_base": "work",
        "machine": {"batch_type": name, **machine},
        "resources": {"pool": name not in _WITHOUT_POOLS, **resources, "strategy": {"max_same_failures": 2}},
        "task_list": tasks,
    }
