"""What `arena` printed: its JSON, or the class of its failure."""

from __future__ import annotations

import json
import re
from typing import Any

from dispatcher.contexts.base import Reply
from dispatcher.errors import QueueFullError, RemoteError, TryLaterError, UnknownOutcomeError
from dispatcher.machines import pods

Json = dict[str, Any]

UNAUTHORIZED = rf"Unauthorized|must be logged in|provide credentials|getting credentials|{pods.ANONYMOUS}"
PERMANENT = rf"forbidden|no privileges|{UNAUTHORIZED}|x509|(no|invalid) configuration|unknown flag|stat .*no such file"
PASSING = (
    r"connection (refused|reset|lost)|was refused|Unable to connect|timed out|[ .]timeout\b|deadline exceeded|\bEOF\b"
    r"|no such host|unreachable|no route|unable to (handle|return a response)|too many requests|Internal ?error"
    r"|an error on the server|etcdserver|Service ?Unavailable"
)
_NOT_INSTALLED = (126, 127)
_TRAINERS = {"pytorchjob": "PytorchJobTrainer", "tfjob": "TensorflowJobTrainer", "mpijob": "MPIJobTrainer"}


def failure(verb: str, reply: Reply) -> str:
    lines = (reply.err.strip() or reply.text.strip()).splitlines()
    if verb == "submit":  # The server's words are kubectl's output. The log has only kubectl's exit status.
        lines = [*reply.text.strip().splitlines(), *reply.err.strip().splitlines()]
    words = "\n".join(line for line in lines if not re.search(r"level=debug|^\S*DEBU", line))
    return f"arena {verb} failed: {words[-1500:] or f'exit status {reply.status} and no message'}"


def of_credentials(verb: str, reply: Reply) -> str:
    """What to say if a command failed for want of credentials, which `get` admits only in its debug log."""
    message = failure(verb, reply)
    if not re.search(UNAUTHORIZED, message):
        message = next((line for line in reply.err.splitlines() if re.search(UNAUTHORIZED, line)), "")
    program = re.search(r"exec: executable (\S+)", message)
    return message and f"{message}; {pods.renewal(program[1] if program else '')}"


def refusal(reply: Reply) -> RemoteError:
    """For a submit that failed."""
    message = failure("submit", reply)
    if "Failed to patch ownerReference" in message:  # That comes after the job has been created.
        return UnknownOutcomeError(message)
    if "exceeded quota" in message:
        return QueueFullError(message)
    if re.search(PERMANENT, message, re.I):
        return RemoteError(message)
    if reply.status > 127 or not (reply.out or reply.err) or re.search(f"already exist|{PASSING}", message, re.I):
        return UnknownOutcomeError(message)
    return RemoteError(message)


def checked(verb: str, reply: Reply) -> Reply:
    if not reply.status:
        return reply
    message = failure(verb, reply)
    if reply.status in _NOT_INSTALLED or re.search(PERMANENT, message, re.I):
        raise RemoteError(message)
    raise TryLaterError(message)


def require_operator(kind: str, debug_log: str) -> None:
    """`get` says "not found" too if it could not ask for the operator, and admits that only in its debug log."""
    blind = re.search(rf"{_TRAINERS[kind]} is disabled.*|trainer {kind} is disabled", debug_log, re.I)
    if blind:
        error = RemoteError if re.search(f"{PERMANENT}|not found", blind[0], re.I) else TryLaterError
        raise error(f"arena cannot see the {kind} operator: {blind[0]}")


def cluster_in(reply: Reply) -> str:
    """The name in `kubectl config view --minify`; "" if that did not work."""
    try:
        return str(objects_in(reply, "{", ("clusters",))[0]["clusters"][0]["name"])
    except (TryLaterError, LookupError, TypeError):
        return ""


def objects_in(reply: Reply, opening: str, keys: tuple[str, ...] = ("name", "status")) -> list[Json]:
    """The JSON in a reply, whatever a site's wrapper prints around it."""
    for start in re.finditer(f"^{re.escape(opening)}", reply.text, re.M):
        try:
            value = json.JSONDecoder().raw_decode(reply.text, start.start())[0]
        except ValueError:
            continue
        objects = value if isinstance(value, list) else [value]
        if all(isinstance(each, dict) and each.keys() >= set(keys) for each in objects):
            return objects
    raise TryLaterError(f"arena did not answer in JSON: {reply.text.strip()[-300:] or 'it printed nothing'}")
