"""A launch as the words of `arena submit`."""

from __future__ import annotations

import base64
import os
import re
from collections.abc import Sequence

from dispatcher.config import units
from dispatcher.model import Launch

# These would rename or repeat the job, or add pods that run the script without being counted.
RESERVED = r"--(name|namespace|config|image|workers|gpus|retry|clean-task-policy|success-policy|ps|chief|evaluator)"
CHART_LABELS = ("app", "chart", "release", "heritage", "createdBy")  # Arena finds a job's pods by these.
HOLD = 600  # Seconds for which a restarted worker stays idle, so that the end of its first run can be read.
KEPT_FOR = 600  # Seconds for which an ended job stays at least, so that one which is gone sooner was deleted.


def submit_words(launch: Launch, bootstrap: str, replicated: bool) -> list[str]:
    resources, options = launch.resources, launch.resources.kwargs
    kind = options["job_type"]
    role = "worker-" if kind == "tfjob" else ""
    if role and resources.number_node == 1:
        role = "chief-"  # Arena makes a lone TensorFlow worker the chief.
    flags = [
        f"--name={launch.name}",
        f"--image={options['image']}",
        f"--workers={resources.number_node}",
        f"--gpus={resources.gpu_per_node}",
        f"--{role}cpu={resources.cpu_per_node}",
        "--retry=0",
        "--working-dir=/tmp",  # The default is /root, but the pod runs as whoever called arena.
        *(f"--data={claim}:{path}" for claim, path in options["volumes"].items()),
        *(f"--selector={key}={value}" for key, value in options["node_selector"].items()),
        *(f"--label={key}={value}" for key, value in options["labels"].items()),
        *(f"--annotation={key}={value}" for key, value in options["annotations"].items()),
    ]
    if resources.memory_mib:
        flags.append(f"--{role}memory={resources.memory_mib}Mi")
    if options["tensorboard_logdir"]:
        flags += ["--tensorboard", f"--logdir={options['tensorboard_logdir']}"]
    if kind == "mpijob" and options["volumes"]:
        flags.append("--mounts-on-launcher")  # The script runs there, and only the workers get volumes otherwise.
    if replicated:
        flags.append("--clean-task-policy=None")  # Or the chief's success would kill the other workers.
    if replicated and kind == "pytorchjob":
        bootstrap = f"{_only_once(launch.name)}\n{bootstrap}"
    return ["submit", kind, *flags, *options["extra_args"], _yaml_proof(bootstrap)]


def _only_once(name: str) -> str:
    """The kubelet restarts a PyTorch worker that fails, and it must not run the task again without the others.

    A pod's /dev/shm outlasts its containers. Kubernetes remembers only the last container's end, hence the pause.
    """
    mark = f"/dev/shm/.dispatcher.{name}.$RANK"
    return "\n".join(
        [
            f'if [ -e "{mark}" ]; then',
            "echo 'dispatcher: this worker has failed before, and does not run again alone' >&2",
            "trap 'exit 1' TERM",
            f'[ -s "{mark}" ] || {{ echo paused >"{mark}"; sleep {HOLD} & wait; }}',
            "exit 1",
            "fi",
            f'true >"{mark}"',
        ]
    )


def _yaml_proof(script: str) -> str:
    """Arena pastes the command into YAML, bare or in quotes, so it can hold no quote, colon, `#` or newline."""
    return f"IFS=; set -f; exec sh -c $(echo {base64.b64encode(os.fsencode(script)).decode()} | base64 -d)"


def check_folder(path: str) -> None:
    if not re.fullmatch(r"/[\w./-]+", path):
        raise ValueError(f"must be an absolute path of letters, digits, dots and hyphens, got {path!r}")


def check_extra_args(words: Sequence[str]) -> None:
    if taken := [flag for word in words if re.fullmatch(RESERVED, flag := word.partition("=")[0])]:
        raise ValueError(f"cannot hold {', '.join(taken)}")
    for flag, _, value in (word.partition("=") for word in words):
        if flag == "--ttl-after-finished" and 0 < units.seconds(value) < KEPT_FOR:
            raise ValueError(
                f"{flag} must be at least {KEPT_FOR // 60}m, or a job that ends looks like one you deleted"
            )
    # Arena would take a stray word for the start of the command.
    if stray := [word for word in words if not re.match(r"--[a-zA-Z]", word)]:
        raise ValueError(f"each must be one word of the form --flag or --flag=value, got {stray[0]!r}")
