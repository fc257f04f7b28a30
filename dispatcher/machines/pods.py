"""What the machines that run pods have in common: options, the check of volumes, and why pods fail."""

from __future__ import annotations

import posixpath
import re
import shlex
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from dargs import Argument

from dispatcher.config.checking import Option, Required, one_line
from dispatcher.contexts.base import Context, ShellContext
from dispatcher.errors import ConfigError
from dispatcher.model import Cause

if TYPE_CHECKING:
    from dispatcher.resources import Resources

# A failed pull is not among these: the registry may come back, or the image may still be on its way there.
NEVER_STARTS = ("InvalidImageName", "ErrImageNeverPull")
# A request without credentials is not refused as such. It is taken as this user's, who may do nothing.
ANONYMOUS = "system:anonymous"
OVER_SCRATCH_LIMIT = "OverScratchLimit"  # Our own reason: the kubelet's is "Evicted", as when its node is short.
MORE_SCRATCH = "Keep large files on a claim, or raise the pod's ephemeral-storage"
_OWN_LIMIT = re.compile(r"exceeds the total limit of containers|its local ephemeral storage limit|EmptyDir .* exceeds")
_LOGINS = {
    "aws": "aws sso login",
    "aws-iam-authenticator": "aws sso login",
    "gke-gcloud-auth-plugin": "gcloud auth login",
    "gcloud": "gcloud auth login",
    "tsh": "tsh login",
}
_CAUSES = {
    "OOMKilled": Cause.OUT_OF_MEMORY,
    "DeadlineExceeded": Cause.TIME_LIMIT,
    f"{OVER_SCRATCH_LIMIT}(?s:.*)": Cause.OUT_OF_DISK,
    "Evicted|Preempting": Cause.PREEMPTED,
    r"NodeLost|NodeShutdown|Shutdown|Terminated|NodeAffinity|OutOf\S+|UnexpectedAdmissionError": Cause.NODE_FAILURE,
    "ContainerStatusUnknown": Cause.NODE_FAILURE,
    r"Error|StartError|ContainerCannotRun|CrashLoopBackOff|Failed|(ExitCode|Signal):\d+": Cause.EXIT,
}
_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_NAME = r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"


def cause_of(reason: str) -> Cause | None:
    """What a pod's or container's reason means; None if it is not one for a failure."""
    return next((cause for words, cause in _CAUSES.items() if re.fullmatch(words, reason)), None)


def has_outgrown_its_scratch(status: Mapping[str, Any]) -> bool:
    return status.get("reason") == "Evicted" and bool(_OWN_LIMIT.search(status.get("message", "")))


def renewal(program: str = "", aws_profile: str = "") -> str:
    """What to do about credentials that were refused, or that the kubeconfig's program did not give."""
    if not program:
        return "check the credentials in the kubeconfig, and renew them if they have expired"
    login = _LOGINS.get(posixpath.basename(program), "kubectl get pods")  # It lets any other program prompt.
    if aws_profile and login.startswith("aws"):
        login += f" --profile {shlex.quote(aws_profile)}"
    return f"if the login has expired, renew it with `{login}`"


def profile_fields() -> list[Argument]:
    return [
        Option("namespace", str, None, "By default, what the kubeconfig says.", check=_namespace),
        Option("kubeconfig", str, None, "By default `$KUBECONFIG` or `~/.kube/config`.", check=one_line),
    ]


def option_fields() -> list[Argument]:
    return [
        Required("image", str, "The container image. It needs bash.", check=_image),
        Option("volumes", dict, {}, "Volume claims, each with the path to mount it at.", check=_volumes),
        Option("node_selector", dict, {}, "Labels that a node must have.", check=_selector),
        Option("labels", dict, {}, "Labels for the job and its pods, as for Kueue or Istio.", check=_labels),
        Option("annotations", dict, {}, "Annotations for the job and its pods.", check=_annotations),
    ]


def require_run_folder(context: Context, resources: Resources) -> None:
    """Raise unless the pods can reach the run's files, as far as the config tells."""
    if not isinstance(context, ShellContext):
        return
    mounts = resources.kwargs["volumes"].values()
    own_root = context.remote_root if context.needs_remote_root else None
    root = context.remote_profile.get("mount_path") or own_root or ""
    known = root.startswith("/") and "$" not in root  # Otherwise only the far side can expand it.
    if not any(not known or _holds(mount, root) for mount in mounts):
        raise ConfigError(
            f"resources.kwargs.volumes: pods need the run's files at {root or 'the path of the work dir'}; "
            'mount the claim that holds them there, as in {"my-claim": "/mnt/data"}, or use an object store'
        )


def refuse_labels(resources: Resources, reserved: Collection[str]) -> None:
    if taken := [key for key in resources.kwargs["labels"] if key in reserved]:
        raise ConfigError(f"resources.kwargs.labels: cannot set {', '.join(taken)}, by which jobs are found")


def _holds(folder: str, path: str) -> bool:
    return (posixpath.normpath(path) + "/").startswith(posixpath.normpath(folder) + "/")


def _namespace(name: str) -> None:
    if len(name) > 63 or not re.fullmatch(_LABEL, name):
        raise ValueError(f"must be at most 63 lower-case letters, digits and hyphens, got {name!r}")


def _image(name: str) -> None:
    if not re.fullmatch(r"\w[\w.:/@-]*", name, re.A):
        raise ValueError(f"expected a name such as 'registry/image:tag', got {name!r}")


def _volumes(volumes: Mapping[object, object]) -> None:
    for claim, path in volumes.items():
        if not isinstance(claim, str) or not re.fullmatch(rf"{_LABEL}(\.{_LABEL})*", claim):
            raise ValueError(f"{claim!r} is not the name of a volume claim")
        if not isinstance(path, str) or not re.fullmatch(r'/[^:"\\\x00-\x1f]+', path):
            raise ValueError(f"{claim} needs an absolute path without colons, quotes or backslashes, got {path!r}")


def _selector(labels: Mapping[object, object]) -> None:
    for key, value in labels.items():
        if not isinstance(value, str) or not re.fullmatch(r"[\w./-]+=[\w.-]*", f"{key}={value}", re.A):
            raise ValueError(
                f'expected labels and their values as text, such as {{"pool": "gpu"}}; got {key}: {value!r}'
            )


def _annotations(entries: Mapping[object, object]) -> None:
    for key, value in entries.items():
        if not isinstance(key, str) or not re.fullmatch(rf"({_LABEL}(\.{_LABEL})*/)?{_NAME}", key):
            raise ValueError(f"{key!r} is not a key such as 'team' or 'example.com/team'")
        if not isinstance(value, str) or "\0" in value:
            raise ValueError(f'{key} needs text in quotes, such as "false"; got {value!r}')


def _labels(entries: Mapping[object, object]) -> None:
    _annotations(entries)
    for key, value in entries.items():
        if value and not re.fullmatch(_NAME, str(value)):
            raise ValueError(f"{key} needs at most 63 letters and digits, with - _ or . between them; got {value!r}")
