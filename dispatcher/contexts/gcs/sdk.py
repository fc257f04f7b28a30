"""What Google's plug-ins share: finding credentials, and classing the client libraries' errors."""

from __future__ import annotations

import contextlib
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any

from dispatcher.config import plugins
from dispatcher.errors import RemoteError, TryLaterError, UnknownOutcomeError

TIMEOUT = 60
_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
_LOG_IN = "run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS"
_NO_ANSWER = (408, 499)


def module(name: str) -> Any:
    return plugins.require(name, "gcp")


def api_errors() -> Any:
    return module("google.api_core.exceptions")


def check_endpoint(value: str) -> None:
    if not re.fullmatch(r"https?://[\w.:\[\]-]+/?", value):
        raise ValueError("expected a scheme, a host and perhaps a port, such as http://127.0.0.1:9023")


def check_project(value: str) -> None:
    if not re.fullmatch(r"[a-z0-9][a-z0-9.:-]*", value):
        raise ValueError(f"expected a project's id, such as my-project-123, got {value!r}")


def credentials(endpoint: str | None) -> Any:
    """An explicit endpoint is an emulator's. It gets no token, so none is looked for."""
    if endpoint:
        return module("google.auth.credentials").AnonymousCredentials()
    return module("google.auth").default(scopes=[_SCOPE])[0]


class _LoginError(RemoteError):
    """There are no credentials, or Google has turned them down."""


class Login:
    """The clients that share one set of credentials. If those have worked and then fail, new ones are waited for."""

    def __init__(self) -> None:
        self._clients: dict[str, Any] = {}
        self._lock = threading.Lock()
        self._has_been_let_in = False

    def client(self, service: str, make: Callable[[], Any]) -> Any:
        with self._errors(f"connect to {service}"), self._lock:
            if service not in self._clients:
                self._clients[service] = make()
            return self._clients[service]

    @contextlib.contextmanager
    def requests(self, doing: str) -> Iterator[None]:
        with self._errors(doing):
            yield
        self._has_been_let_in = True

    def release(self, service: str) -> Any:
        """The client, if there is one, for its maker to close."""
        with self._lock:
            return self._clients.pop(service, None)

    @contextlib.contextmanager
    def _errors(self, doing: str) -> Iterator[None]:
        try:
            with _classed(doing):
                yield
        except _LoginError as error:
            with self._lock:
                self._clients.clear()  # A login writes a new file, which only a new client reads.
            raise (TryLaterError if self._has_been_let_in else RemoteError)(f"{error}; {_LOG_IN}") from None


@contextlib.contextmanager
def _classed(doing: str) -> Iterator[None]:
    """Turn whatever the libraries raise into this package's errors."""
    api, auth = api_errors(), module("google.auth.exceptions")
    storage = module("google.cloud.storage.exceptions")
    broken = (
        module("requests").RequestException,
        module("urllib3.exceptions").HTTPError,
        module("google.protobuf.json_format").ParseError,
        storage.DataCorruption,
        storage.InvalidResponse,
        auth.TransportError,
        auth.TimeoutError,
        ConnectionError,
        TimeoutError,
    )
    try:
        yield
    except api.GoogleAPICallError as error:
        raise _class_of(error)(f"cannot {doing}: {words_of(error)}") from None
    except api.RetryError as error:
        raise UnknownOutcomeError(f"cannot {doing}: {_without_queries(str(error.cause))}") from None
    except broken as error:
        raise UnknownOutcomeError(f"cannot {doing}: {_without_queries(str(error))}") from None
    except auth.GoogleAuthError as error:
        words = error.args[0] if error.args else type(error).__name__
        if error.retryable or isinstance(error.__cause__, auth.TransportError):
            raise TryLaterError(f"cannot {doing}: no token from Google just now ({words})") from None
        raise _LoginError(f"cannot {doing}: no usable Google credentials ({words})") from None


def _class_of(error: Any) -> type[RemoteError]:
    code = error.code or 500
    if code == 401:
        return _LoginError
    if code == 429 or (code == 403 and re.search("rate_?limit_?exceeded", f"{error} {error.errors}", re.I)):
        return TryLaterError
    return UnknownOutcomeError if code >= 500 or code in _NO_ANSWER else RemoteError


def words_of(error: Any) -> str:
    try:
        words = str(error.response.json()["error"]["message"])
    except (AttributeError, LookupError, TypeError, ValueError):
        words = _without_queries(str(error.message))
    return f"{words[:1500]} (HTTP {int(error.code or 0)})"


def _without_queries(text: str) -> str:
    """The address of a resumable upload lets whoever has it write the object."""
    return re.sub(r"\?\S+", "", text)
