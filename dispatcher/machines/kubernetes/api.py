"""Calls to the API server, as plain JSON, with each failure classed."""

from __future__ import annotations

import contextlib
import json
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from dispatcher.config import plugins
from dispatcher.errors import ConfigError, QueueFullError, RemoteError, TryLaterError, UnknownOutcomeError
from dispatcher.machines import pods
from dispatcher.machines.kubernetes.credentials import NoCredentialsError, Program

Json = dict[str, Any]

TIMEOUT = (10, 70)  # To connect and to read. The server itself gives up on a request after 60 s.
PAGE = 500
OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class RefusedError(RemoteError):
    """The server's last word on a request."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class _Place(NamedTuple):
    cluster: str  # Its name in the kubeconfig, if there is one.
    namespace: str


class Api:
    def __init__(self, kubeconfig: str | None, context: str | None) -> None:
        self._sdk = plugins.require("kubernetes", "k8s")
        self._source = (kubeconfig, context)
        self._has_been_let_in = False
        self._good_until = math.inf
        self._renewal = pods.renewal()
        settings, place = self._settings(may_log_in=False)
        self.cluster, self.default_namespace = place
        self._server = settings.host
        self._client = self._sdk.client.ApiClient(settings)
        self._batch = self._sdk.client.BatchV1Api(self._client)
        self._core = self._sdk.client.CoreV1Api(self._client)
        self._access = self._sdk.client.AuthorizationV1Api(self._client)

    def _settings(self, may_log_in: bool) -> tuple[Any, _Place]:
        """The client's settings, and where they lead."""
        settings = self._sdk.client.Configuration()
        settings.host = ""  # Not the client's default, localhost, if the kubeconfig names no server.
        place = self._load(settings, may_log_in, *self._source)
        if not settings.host:
            raise ConfigError("the kubeconfig's cluster has no server")
        settings.retries = False
        return settings, place

    def _renew_credentials(self) -> None:
        self._good_until = math.inf
        try:
            settings, _ = self._settings(may_log_in=True)
        except (NoCredentialsError, ConfigError) as error:  # Somebody may be writing the file.
            raise self._not_let_in(str(error)) from None
        if settings.host != self._server:
            raise self._not_let_in(f"the kubeconfig's context no longer leads to {self._server}")
        self._client.close()
        self._client = self._sdk.client.ApiClient(settings)
        for group in (self._batch, self._core, self._access):
            group.api_client = self._client

    def _not_let_in(self, words: str) -> RemoteError:
        """Credentials that have worked have expired, and are waited for. Others are wrong."""
        self._good_until = 0
        return (TryLaterError if self._has_been_let_in else RemoteError)(f"{words}; {self._renewal}")

    def _load(self, settings: Any, may_log_in: bool, kubeconfig: str | None, context: str | None) -> _Place:
        config = self._sdk.config
        named = os.path.expandvars(kubeconfig or "") or os.environ.get("KUBECONFIG")
        file = os.path.expanduser(named or "~/.kube/config")
        try:
            if not (named or context or os.path.exists(file)) and "KUBERNETES_SERVICE_HOST" in os.environ:
                file = "the pod's service account"
                config.load_incluster_config(client_configuration=settings)
                return _Place("", OWN_NAMESPACE.read_text().strip())
            # Not `load_kube_config`, which does not tell the context's namespace.
            loader = config.kube_config.KubeConfigLoader
            merged = config.kube_config.KubeConfigMerger(file)
            if merged.config is None:
                raise config.ConfigException("there is no such file")
            chosen = loader(merged.config, context, config_base_path=None, config_persister=merged.save_changes)
            current = chosen.current_context["context"]
            self._replace_program(merged.config, current, may_log_in)
            chosen.set_active_context(context)
            chosen.load_and_set(settings)
            return _Place(str(current["cluster"]), str(current.get("namespace") or "default"))
        except (config.ConfigException, OSError) as error:
            why = str(error)
        except (yaml.YAMLError, AttributeError, LookupError, TypeError, ValueError):
            why = "it is not a kubeconfig"  # The parser's words would quote the file, and so its tokens.
        raise ConfigError(f"cannot use {file}: {why}; set remote_profile.kubeconfig and kube_context")

    def _replace_program(self, config: Any, context: Json, may_log_in: bool) -> None:
        """Give the client a credential program's answer in its place. Nothing runs before the first request."""
        entry = config["users"].get_with_name(context.get("user"), safe=True)
        user = dict(entry.value.get("user") or {}) if entry else {}
        if not user.get("exec") or user.keys() & {"token", "tokenFile", "auth-provider"}:
            return
        cluster = config["clusters"].get_with_name(context["cluster"])["cluster"].value
        program = Program(user.pop("exec"), cluster, os.path.dirname(os.path.abspath(entry.path)))
        self._renewal = program.renewal
        given, self._good_until = program.run() if may_log_in else ({}, 0)
        entry.value = {**entry.value, "user": {**user, **given}}  # A copy, as the client may save the original.

    def allows(self, review: Json) -> bool:
        reply = self._call("ask for your permissions", self._access.create_self_subject_access_review, review)
        try:
            return bool(json.loads(reply)["status"]["allowed"])
        except (ValueError, LookupError, TypeError):
            raise TryLaterError(f"cannot ask for your permissions: {self._server} sent something else") from None

    def create_job(self, namespace: str, job: Json) -> None:
        self._call("create the Job", self._batch.create_namespaced_job, namespace, job, field_validation="Strict")

    def delete_job(self, namespace: str, name: str) -> None:
        with _ignoring(404):  # Without a policy the pods would be left running.
            delete = self._batch.delete_namespaced_job
            self._call("delete a Job", delete, name, namespace, propagation_policy="Background")

    def delete_pod(self, namespace: str, name: str) -> None:
        with _ignoring(404):
            self._call("delete a pod", self._core.delete_namespaced_pod, name, namespace)

    def jobs(self, namespace: str, labels: str = "") -> list[Json]:
        return self._list("Jobs", self._batch.list_namespaced_job, namespace, label_selector=labels)

    def pods(self, namespace: str, labels: str) -> list[Json]:
        return self._list("pods", self._core.list_namespaced_pod, namespace, label_selector=labels)

    def warnings(self, namespace: str) -> list[Json]:
        """Empty for an account that may not read events: they only add to what is shown."""
        with _ignoring(403):
            return self._list("events", self._core.list_namespaced_event, namespace, field_selector="type=Warning")
        return []

    def log(self, namespace: str, pod: str, **options: object) -> bytes:
        with _ignoring(400, 404):  # Its container has not started, or it has just gone.
            return self._call("read a log", self._core.read_namespaced_pod_log, pod, namespace, **options)
        return b""

    def close(self) -> None:
        self._client.close()

    def _list(self, what: str, method: Any, namespace: str, **options: object) -> list[Json]:
        items: list[Json] = []
        while True:
            reply = self._call(f"list {what}", method, namespace, limit=PAGE, **options)
            try:
                page = json.loads(reply)
                items += page["items"]
                options["_continue"] = page["metadata"].get("continue")
            except (ValueError, LookupError, TypeError):
                raise TryLaterError(f"cannot list {what}: {self._server} sent something else") from None
            if not options["_continue"]:
                return items

    def _call(self, what: str, method: Any, *arguments: object, **options: object) -> bytes:
        faults = plugins.require("urllib3.exceptions", "k8s")
        failed = f"cannot {what} at {self._server}"
        if time.time() >= self._good_until:
            self._renew_credentials()
        try:
            # Raw: building the client's models takes longer than the request.
            reply = bytes(method(*arguments, **options, _preload_content=False, _request_timeout=TIMEOUT).data)
        except self._sdk.client.ApiException as error:
            refusal = _classed(failed, error.status or 0, error.body, error.reason or "")
            if error.status == 401 or (error.status == 403 and pods.ANONYMOUS in str(refusal)):
                raise self._not_let_in(str(refusal)) from None
            raise refusal from None
        except faults.ConnectTimeoutError as error:  # Also a refused connection, and an unknown name.
            raise TryLaterError(f"{failed}: {error}") from None
        except (faults.HTTPError, OSError) as error:
            raise _classed(failed, 0, None, str(error)) from None
        except (self._sdk.config.ConfigException, ValueError) as error:  # The client checks requests too.
            raise RemoteError(f"{failed}: {error}") from None
        self._has_been_let_in = True
        return reply


def _classed(failed: str, status: int, body: str | bytes | None, words: str) -> RemoteError:
    reason = ""
    with contextlib.suppress(ValueError, LookupError, TypeError):
        details = json.loads(body or "")
        words, reason = details["message"], details.get("reason")
    message = f"{failed}: {words}"
    if status == 403 and "exceeded quota" in words:
        ended = "; ended Jobs count too, for as long as kwargs.keep_finished says" if "count/jobs" in words else ""
        return QueueFullError(message + ended)
    if "CERTIFICATE_VERIFY_FAILED" in words and not status:
        return RefusedError(f"{message}; check the certificate authority in the kubeconfig")
    if reason == "AlreadyExists" or status in (0, 408) or status >= 500:
        return UnknownOutcomeError(message)
    if status in (409, 410, 429) or "status unknown for quota" in words:  # 410: a listing's pages expired.
        return TryLaterError(message)
    return RefusedError(message, status)


@contextlib.contextmanager
def _ignoring(*statuses: int) -> Iterator[None]:
    try:
        yield
    except RefusedError as error:
        if error.status not in statuses:
            raise
