"""Job definitions. Each of the three kinds takes a job's command and resources in fields of its own."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from dispatcher.contexts import aws
from dispatcher.errors import ConfigError, RemoteError
from dispatcher.helpers import log
from dispatcher.machines.aws import fargate

if TYPE_CHECKING:
    from dispatcher.resources import Resources

Container = Mapping[str, Any]

# ECS takes 8192 characters of overrides, and Batch adds variables of its own to ours.
_MOST_OVERRIDES = 8192 - 700


@dataclass(frozen=True)
class Definition:
    """The defaults stand for one that may not be read."""

    kind: Literal["containerProperties", "ecsProperties", "eksProperties"] = "containerProperties"
    container: str = ""  # The name of the one that runs the tasks, if it has one.
    is_on_fargate: bool = False
    own: tuple[float, int] = (0, 0)  # That container's vCPUs and MiB,
    others: tuple[float, int] = (0, 0)  # and those of the rest together.
    has_priority: bool = False

    def priority(self, resources: Resources) -> int | None:
        """A fair-share queue refuses a job that gets a priority from neither its definition nor its submit."""
        given: int | None = resources.kwargs["priority"]
        if given is None and resources.kwargs["share_identifier"] and not self.has_priority:
            return 0
        return given

    def overrides(self, resources: Resources, command: str) -> dict[str, Any]:
        """Fields of SubmitJob."""
        if self.kind == "eksProperties":
            return {"eksPropertiesOverride": {"podProperties": {"containers": [self._for_a_pod(resources, command)]}}}
        cpus, mib = self._fargate_size(resources) if self.is_on_fargate else (resources.cpu_per_node, None)
        amounts = {"VCPU": cpus, "MEMORY": mib or resources.memory_mib, "GPU": resources.gpu_per_node}
        container: dict[str, Any] = {"command": ["sh", "-c", command]}
        if needs := [{"type": kind, "value": str(amount)} for kind, amount in amounts.items() if amount]:
            container["resourceRequirements"] = needs
        tags = {"propagateTags": True} if resources.kwargs["tags"] else {}
        if self.kind == "containerProperties":
            return {"containerOverrides": container, **tags}
        if self.container:
            container["name"] = self.container
        return {"ecsPropertiesOverride": {"taskProperties": [{"containers": [container]}]}, **tags}

    def _for_a_pod(self, resources: Resources, command: str) -> dict[str, Any]:
        amounts = {
            "cpu": resources.cpu_per_node,
            "memory": resources.memory_mib and f"{resources.memory_mib}Mi",
            "nvidia.com/gpu": resources.gpu_per_node,
        }
        # Kubernetes reads $(NAME) as a variable of its own, and $$ as $.
        container: dict[str, Any] = {"command": ["sh", "-c"], "args": [command.replace("$", "$$")]}
        if self.container:
            container["name"] = self.container
        if needs := {kind: str(amount) for kind, amount in amounts.items() if amount}:
            container["resources"] = {"limits": needs, "requests": needs}
        return container

    def _fargate_size(self, resources: Resources) -> tuple[float, int]:
        """All of a job's containers together must have one of the listed sizes."""
        if resources.gpu_per_node:
            raise RemoteError("resources.gpu_per_node: the job definition is for Fargate, which has no GPUs")
        # One CPU is only the default of cpu_per_node, and the definition's size was chosen by somebody.
        cpus = self.others[0] + (resources.cpu_per_node if resources.cpu_per_node > 1 else self.own[0])
        mib = self.others[1] + (resources.memory_mib or self.own[1])
        size = fargate.smallest_for(cpus, mib)
        if size is None:
            size = fargate.LARGEST
            if cpus > size[0]:
                raise RemoteError(f"resources.cpu_per_node: Fargate has at most {size[0]} vCPUs for a job")
            log.warn(f"a job asks for {mib:,} MiB, and gets Fargate's largest size, {size[1]:,} MiB")
        vcpus = float(size[0] - self.others[0])
        return int(vcpus) if vcpus.is_integer() else vcpus, size[1] - self.others[1]


def read(connection: aws.Connection, name: str) -> Definition:
    """The revision that SubmitJob would take for this name or ARN."""
    short = name.rpartition("job-definition/")[2]
    selection = {"jobDefinitions": [name]} if ":" in short else {"jobDefinitionName": short, "status": "ACTIVE"}
    found = list(connection.batch_pages("describe_job_definitions", "jobDefinitions", **selection))
    if not found:
        return Definition()  # SubmitJob has the last word.
    described = max(found, key=lambda each: each["revision"])
    if described["type"] != "container":
        raise RemoteError(f"the job definition {name} is of type {described['type']}; AWSBatch needs type container")
    main, has_priority = main_container(described), "schedulingPriority" in described
    if "eksProperties" in described:
        return Definition("eksProperties", main.get("name", ""), has_priority=has_priority)
    rest = [_size(each) for each in containers(described) if each is not main]
    return Definition(
        "ecsProperties" if "ecsProperties" in described else "containerProperties",
        main.get("name", ""),
        "FARGATE" in described.get("platformCapabilities", ()),
        _size(main),
        (sum(cpus for cpus, _ in rest), sum(mib for _, mib in rest)),
        has_priority,
    )


def containers(described: Mapping[str, Any]) -> list[Container]:
    """Those of a job or of a job definition."""
    if "eksProperties" in described:
        return list(described["eksProperties"].get("podProperties", {}).get("containers", ()))
    if tasks := described.get("ecsProperties", {}).get("taskProperties"):
        return list(tasks[0].get("containers", ()))
    return [described.get("containerProperties") or described.get("container", {})]


def main_container(described: Mapping[str, Any]) -> Container:
    """The one that runs the tasks: the first that is essential, as all are unless they say otherwise."""
    return next((each for each in containers(described) if each.get("essential", True)), {})


def _size(container: Container) -> tuple[float, int]:
    needs = {each["type"]: each["value"] for each in container.get("resourceRequirements", ())}
    return float(needs.get("VCPU", 0)), int(needs.get("MEMORY", 0))


def require_room(resources: Resources, command: str, what: str) -> None:
    """Batch would accept a job with too long a command, and fail it only once it has waited its turn."""
    size = len(json.dumps(Definition().overrides(resources, command)["containerOverrides"]))
    if size > _MOST_OVERRIDES:
        raise ConfigError(
            f"{what}: the command and its environment come to {size:,} characters, and AWS Batch has room for "
            f"{_MOST_OVERRIDES:,}. Shorten them, or use S3Context, where their length does not matter"
        )
