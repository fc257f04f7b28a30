"""A launch as a Batch job definition, and the options that shape it."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dargs import Argument

from dispatcher.config import units
from dispatcher.config.checking import Option, one_line
from dispatcher.errors import ConfigError
from dispatcher.model import Launch

if TYPE_CHECKING:
    from dispatcher.resources import Resources

_SET_BY_A_TEMPLATE = ("machine_type", "gpu_type", "spot", "boot_disk", "boot_disk_type")
# From their fourth generation on, machines refuse the persistent disk that Batch boots from by default.
_NEEDS_HYPERDISK = re.compile(r"[a-z][4-9][a-z]*-|a3-ultragpu-")


def like(pattern: str, example: str) -> Callable[[str], None]:
    def check(value: str) -> None:
        if not re.fullmatch(pattern, value):
            raise ValueError(f"expected something like {example}, got {value!r}")

    return check


def options() -> list[Argument]:
    name, account = r"[a-z][a-z0-9-]*", "jobs@my-project.iam.gserviceaccount.com"
    path = rf"(\S+/)?{name}"
    return [
        Option("image", str, None, "Container image; without one, jobs run on the VM.", check=like(r"\S+", "gcc:14")),
        Option("container_options", str, None, "Options of `docker run`: `--shm-size 4g`.", check=one_line),
        Option("machine_type", str, None, "The VM's type; by default Batch picks.", check=like(name, "n2-standard-8")),
        Option("instance_template", str, None, "A template that describes the VM.", check=like(r"\S+", "my-template")),
        Option("gpu_type", str, None, "GPUs to attach, `gpu_per_node` of them.", check=like(name, "nvidia-tesla-t4")),
        Option("spot", bool, False, "Use Spot VMs."),
        Option("boot_disk", str, None, "Size of the disk that tasks work on: `100G`.", check=units.mebibytes),
        Option("boot_disk_type", str, None, "Its type; by default one that fits the VM.", check=like(name, "pd-ssd")),
        Option("service_account", str, None, "The account that jobs run as.", check=like(r"[^@\s]+@[^@\s]+", account)),
        Option("network", str, None, "The VM's network: a name in the project, or a path.", check=like(path, "my-vpc")),
        Option("subnet", str, None, "Its subnet: a name in the region, or a path.", check=like(path, "my-subnet")),
        Option("external_ip", bool, True, "Whether the VM gets an external IP address."),
        Option("cloud_logging", bool, True, "Keep each job's own output in Cloud Logging."),
    ]


def check(resources: Resources) -> None:
    given, gpus = resources.kwargs, resources.gpu_per_node
    if resources.number_node > 1:
        raise ConfigError("resources.number_node: a GoogleBatch job runs on one VM; ask for a larger machine_type")
    if given["instance_template"] and (both := [key for key in _SET_BY_A_TEMPLATE if given[key]]):
        raise ConfigError(f"resources.kwargs: instance_template describes the whole VM; set {', '.join(both)} there")
    if given["gpu_type"] and not gpus:
        raise ConfigError("resources.kwargs.gpu_type needs gpu_per_node of 1 or more")
    if gpus and not any(given[key] for key in ("gpu_type", "machine_type", "instance_template")):
        raise ConfigError("resources.gpu_per_node needs gpu_type, machine_type or instance_template in kwargs")
    if given["container_options"] and not given["image"]:
        raise ConfigError("resources.kwargs.container_options needs an image")

    if given["instance_template"] and (given["network"] or given["subnet"] or not given["external_ip"]):
        raise ConfigError("resources.kwargs: instance_template describes the whole VM; set its network there")
    if given["subnet"] and not given["network"]:
        raise ConfigError("resources.kwargs.subnet needs the network that it is in")


def job(launch: Launch, bootstrap: str, seconds: int | None, project: str, region: str) -> dict[str, Any]:
    resources, given = launch.resources, launch.resources.kwargs
    spec: dict[str, Any] = {
        "runnables": [_runnable(given, bootstrap)],
        # Zero leaves it to Batch.
        "compute_resource": {"cpu_milli": 1000 * resources.cpu_per_node, "memory_mib": resources.memory_mib or 0},
        "max_retry_count": 0,
    }
    if seconds:
        spec["max_run_duration"] = {"seconds": seconds}
    group: dict[str, Any] = {"task_spec": spec, "task_count": launch.size}
    if resources.gpu_per_node:
        group["task_count_per_node"] = 1  # Batch packs by CPUs and memory alone, so jobs would share the GPUs.
    labels = {"dispatcher-run": launch.run.id}
    if launch.label:
        labels["dispatcher-task"] = re.sub(r"[^a-z0-9_-]+", "-", launch.label.lower())[:63]
    allocation: dict[str, Any] = {"instances": [_instance(resources)], "labels": labels}
    if given["service_account"]:
        allocation["service_account"] = {"email": given["service_account"]}
    if given["network"] or not given["external_ip"]:
        allocation["network"] = {"network_interfaces": [_interface(given, project, region)]}
    logs = {"logs_policy": {"destination": "CLOUD_LOGGING"}} if given["cloud_logging"] else {}
    return {"task_groups": [group], "allocation_policy": allocation, "labels": labels, **logs}


def _interface(given: dict[str, Any], project: str, region: str) -> dict[str, Any]:
    """Batch wants both paths. A network that makes its own subnets gives them its name."""
    network = given["network"] or "default"
    subnet = given["subnet"] or network.rpartition("/")[2]
    if host := re.search(r"projects/([^/]+)/", network):  # A shared network is in another project, with its subnets.
        project = host[1]
    return {
        "network": network if "/" in network else f"projects/{project}/global/networks/{network}",
        "subnetwork": subnet if "/" in subnet else f"projects/{project}/regions/{region}/subnetworks/{subnet}",
        "no_external_ip_address": not given["external_ip"],
    }


def _runnable(given: dict[str, Any], bootstrap: str) -> dict[str, Any]:
    if not given["image"]:
        return {"script": {"text": f"#!/bin/sh\n{bootstrap}\n"}}
    container = {"image_uri": given["image"], "entrypoint": "/bin/sh", "commands": ["-c", bootstrap]}
    return {"container": {**container, "options": given["container_options"] or ""}}


def _instance(resources: Resources) -> dict[str, Any]:
    given, drivers = resources.kwargs, {"install_gpu_drivers": resources.gpu_per_node > 0}
    if given["instance_template"]:
        return {"instance_template": given["instance_template"], **drivers}
    policy: dict[str, Any] = {
        "machine_type": given["machine_type"] or "",
        "provisioning_model": "SPOT" if given["spot"] else "STANDARD",
    }
    if given["gpu_type"]:
        policy["accelerators"] = [{"type_": given["gpu_type"], "count": resources.gpu_per_node}]
    if disk := _boot_disk(given):
        policy["boot_disk"] = disk
    return {"policy": policy, **drivers}


def _boot_disk(given: dict[str, Any]) -> dict[str, Any]:
    disk: dict[str, Any] = {}
    if given["boot_disk"]:
        disk["size_gb"] = -(-units.mebibytes(given["boot_disk"]) // 1024)
    if given["boot_disk_type"] or _NEEDS_HYPERDISK.match(given["machine_type"] or ""):
        disk["type_"] = given["boot_disk_type"] or "hyperdisk-balanced"
    return disk
