"""A kubeconfig's credential program (`exec`).

The client would run it too, but with no time limit, and after a failure it goes on as `system:anonymous`.
"""

from __future__ import annotations

import base64
import json
import math
import os
import re
import subprocess
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple

from dispatcher.errors import RemoteError
from dispatcher.machines import pods

TIMEOUT = 60
_MARGIN = 30  # Seconds before their end at which credentials are replaced.
_CERTIFICATE = {"clientCertificateData": "client-certificate-data", "clientKeyData": "client-key-data"}


class NoCredentialsError(RemoteError):
    """The program gave none."""


class Credentials(NamedTuple):
    user: dict[str, str]  # As in a kubeconfig.
    good_until: float


class Program(NamedTuple):
    config: Mapping[str, Any]
    cluster: Mapping[str, Any]
    folder: str  # That of its kubeconfig, which a relative path starts from.

    @property
    def renewal(self) -> str:
        arguments = self._command[1:]
        named = arguments[arguments.index("--profile") + 1 :] if "--profile" in arguments else []
        return pods.renewal(self._command[0], named[0] if named else self._variables.get("AWS_PROFILE", ""))

    @property
    def _command(self) -> list[str]:
        return [str(word) for word in (self.config["command"], *(self.config.get("args") or ()))]

    @property
    def _variables(self) -> dict[str, str]:
        return {each["name"]: str(each["value"]) for each in self.config.get("env") or ()}

    def run(self) -> Credentials:
        try:
            done = subprocess.run(
                self._command,
                cwd=self.folder,
                env={**os.environ, **self._variables, "KUBERNETES_EXEC_INFO": self._request()},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=TIMEOUT,
            )
        except OSError as error:
            raise self._failure(f"cannot start ({error.strerror})", self.config.get("installHint")) from None
        except subprocess.TimeoutExpired as error:
            raise self._failure(f"gave no answer in {TIMEOUT} s", error.stderr) from None
        if done.returncode:
            raise self._failure(f"ended with status {done.returncode}", done.stderr)
        try:
            return _credentials_in(json.loads(done.stdout)["status"])
        except (ValueError, LookupError, TypeError, AttributeError):  # Its output may hold a token, so is not quoted.
            raise self._failure("printed no credential", done.stderr) from None

    def _request(self) -> str:
        spec: dict[str, Any] = {"interactive": False}
        if self.config.get("provideClusterInfo"):
            extensions = {each["name"]: each["extension"] for each in self.cluster.get("extensions") or ()}
            spec["cluster"] = {**self.cluster, "config": extensions.get("client.authentication.k8s.io/exec")}
        return json.dumps(
            {"apiVersion": self.config["apiVersion"], "kind": "ExecCredential", "spec": spec}, default=str
        )

    def _failure(self, what: str, said: bytes | str | None) -> NoCredentialsError:
        words = " ".join(os.fsdecode(said or "").split())[-500:]
        return NoCredentialsError(f"the kubeconfig's program {self._command[0]} {what}{words and ': '}{words}")


def _credentials_in(status: Mapping[str, str]) -> Credentials:
    if status.get("token"):
        user = {"token": status["token"]}
    else:
        user = {key: base64.b64encode(status[field].encode()).decode() for field, key in _CERTIFICATE.items()}
    if not (end := status.get("expirationTimestamp")):
        return Credentials(user, math.inf)
    end = re.sub(r"\.\d+", "", end).replace("Z", "+00:00")  # Python 3.10 reads neither.
    return Credentials(user, datetime.fromisoformat(end).timestamp() - _MARGIN)
