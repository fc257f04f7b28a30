"""What the AWS plug-ins share: connection settings, boto3 clients, and the meaning of their errors."""

from __future__ import annotations

import contextlib
import functools
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from dargs import Argument

from dispatcher.config import plugins
from dispatcher.config.checking import Option, one_line
from dispatcher.contexts import aws_login
from dispatcher.errors import DispatcherError, RemoteError, TryLaterError, UnknownOutcomeError

CONNECT_TIMEOUT = 20
READ_TIMEOUT = 60
ATTEMPTS = 5  # Of the SDK at one request. A fault that outlasts them is the engine's to wait out.
_SERVICES = {"batch": "AWS Batch", "logs": "CloudWatch Logs", "s3": "S3"}
_PASSING = re.compile(r"Throttl|TooManyRequests|SlowDown|RequestTimeout|ConditionalRequestConflict|OperationAborted")
_S3_ACTIONS = {
    "ListObjectsV2": "ListBucket",
    "ListObjectVersions": "ListBucketVersions",
    "DeleteObjects": "DeleteObject",
    "HeadObject": "GetObject",
    **dict.fromkeys(("CreateMultipartUpload", "UploadPart", "CompleteMultipartUpload"), "PutObject"),
    **dict.fromkeys(("CopyObject", "UploadPartCopy"), "PutObject"),  # The source has been read before.
}
_creating = threading.RLock()  # Sessions are not thread-safe, though their clients are.


class RefusedError(RemoteError):
    """A permanent refusal, with the service's own code for it."""

    def __init__(self, words: str, code: str = "", advice: str = "") -> None:
        super().__init__(f"{words} ({advice})" if advice else words)
        self.words, self.code, self.advice = words, code, advice

    @property
    def is_denial(self) -> bool:
        """Whether a permission is missing, or a policy forbids the request."""
        return self.code.startswith("AccessDenied")


def _endpoints(value: str | Mapping[str, object]) -> None:
    urls = dict.fromkeys(_SERVICES, value) if isinstance(value, str) else value
    for service, url in urls.items():
        if service not in _SERVICES:
            raise ValueError(f"the services are {', '.join(_SERVICES)}; got {service!r}")
        if not isinstance(url, str) or not re.fullmatch(r"https?://[^\s/@?#]+(/[^\s?#]*)?", url):
            raise ValueError("expected a URL such as https://host:9000, with no user name or password in it")


def profile_fields() -> list[Argument]:
    return [
        Option("region", str, None, "AWS region; by default that of the environment or the profile.", check=one_line),
        Option("profile", str, None, "Profile in the AWS config files; by default the standard credential chain."),
        Option(
            "endpoint_url",
            [str, dict],
            None,
            "Replaces AWS's address: one URL, or one for each of `s3`, `batch` and `logs`.",
            check=_endpoints,
        ),
    ]


@functools.cache
def _loader() -> Any:
    """Shared by all sessions: reading a service's model takes longer than most calls."""
    return plugins.require("botocore.loaders", "aws").create_loader()


class Connection:
    """Clients that are made when first needed, and that raise this package's errors only."""

    def __init__(self, profile: Mapping[str, Any], amend_for_s3: Callable[..., None] | None = None) -> None:
        """`amend_for_s3` gets the `params` and the `model` of each request to S3, the transfer manager's too."""
        self._profile, self._amend_for_s3 = profile, amend_for_s3
        self._session: Any = None
        self._clients: dict[tuple[str, int], Any] = {}
        self._has_been_let_in = False
        self._how_to_renew = aws_login.how_to_renew("", None)

    def call(self, service: str, operation: str, **arguments: Any) -> Any:
        """A request that is safe to repeat."""
        with self._client(service, operation, ATTEMPTS) as client:
            return getattr(client, operation)(**arguments)

    def submit(self, operation: str, **arguments: Any) -> Any:
        """Sent once: after a lost reply, the SDK's repeat would make a second job."""
        with self._client("batch", operation, attempts=1) as client:
            return getattr(client, operation)(**arguments)

    @contextlib.contextmanager
    def _client(self, service: str, operation: str, attempts: int) -> Iterator[Any]:
        with self.errors(service, operation):
            with _creating:
                if (service, attempts) not in self._clients:
                    self._clients[service, attempts] = self._new_client(service, attempts)
                    self._note_source_of_credentials()
                client = self._clients[service, attempts]
            yield client
        self._has_been_let_in = True

    def _note_source_of_credentials(self) -> None:
        if credentials := self._session.get_credentials():
            profile = self._session.profile_name
            self._how_to_renew = aws_login.how_to_renew(credentials.method, None if profile == "default" else profile)

    def batch_pages(self, operation: str, key: str, **arguments: Any) -> Iterator[dict[str, Any]]:
        """The entries of an AWS Batch listing, through all its pages."""
        while True:
            page = self.call("batch", operation, **arguments)
            if key not in page:  # The SDK reads a garbled reply as an empty one, which would mean "no such job".
                raise UnknownOutcomeError(f"AWS Batch ({operation}): the reply could not be read")
            yield from page[key]
            if not page.get("nextToken"):
                return
            arguments["nextToken"] = page["nextToken"]

    def locate(self, service: str) -> tuple[str, str]:
        """A service's URL and region, found without looking for credentials."""
        with self.errors(service, "finding its address"), _creating:
            unsigned = plugins.require("botocore", "aws").UNSIGNED
            meta = self._new_client(service, signature_version=unsigned).meta
            return meta.endpoint_url, meta.region_name

    def shape(self, service: str, operation: str) -> Any:
        """The SDK's description of an operation's input."""
        with self.errors(service, operation), _creating:
            model = plugins.require("botocore.model", "aws").ServiceModel
            return model(_loader().load_service_model(service, "service-2")).operation_model(operation).input_shape

    def close(self) -> None:
        with _creating:
            while self._clients:
                self._clients.popitem()[1].close()
            self._session = None

    def _new_client(self, service: str, attempts: int = 1, **more: Any) -> Any:
        if self._session is None:
            core = plugins.require("botocore.session", "aws").get_session()
            core.register_component("data_loader", _loader())
            self._session = plugins.require("boto3", "aws").Session(
                botocore_session=core, profile_name=self._profile["profile"], region_name=self._profile["region"]
            )
        config = plugins.require("botocore.config", "aws").Config(
            connect_timeout=CONNECT_TIMEOUT,
            read_timeout=READ_TIMEOUT,
            retries={"mode": "standard", "total_max_attempts": attempts},
            max_pool_connections=32,
            # The signature covers each body, which every S3-compatible store can check.
            request_checksum_calculation="when_required",
            s3={"payload_signing_enabled": True},
            **more,
        )
        url = self._profile["endpoint_url"]
        client = self._session.client(
            service, endpoint_url=url.get(service) if isinstance(url, Mapping) else url, config=config
        )
        if self._amend_for_s3:
            client.meta.events.register("provide-client-params.s3", self._amend_for_s3)
        return client

    @contextlib.contextmanager
    def errors(self, service: str, operation: str) -> Iterator[None]:
        plugins.require("boto3", "aws")
        try:
            yield
        except DispatcherError:
            raise
        except Exception as error:
            classed = _classed(error, service, f"{_SERVICES.get(service, service)} ({operation})")
            if classed is None:
                raise
            if aws_login.is_at_fault(error) or (self._has_been_let_in and aws_login.is_being_edited(error)):
                self.close()  # The SDK reads a profile only once, and remembers a renewal that failed.
                kind = TryLaterError if self._has_been_let_in else RemoteError
                raise kind(f"{str(classed).rstrip('.')}; {self._how_to_renew}") from None
            raise classed from None


def _classed(error: Exception, service: str, what: str) -> RemoteError | None:
    """None if it is not the SDK's."""
    sdk = plugins.require("botocore.exceptions", "aws")
    transport = plugins.require("urllib3.exceptions", "aws").HTTPError
    if isinstance(error, sdk.ClientError):
        return _refusal(what, error.response, _permission(service, error.operation_name))
    if isinstance(error, sdk.SSLError):
        kind = RemoteError if "CERTIFICATE_VERIFY_FAILED" in str(error) else UnknownOutcomeError
        return kind(f"{what}: {error}")
    if isinstance(error, (sdk.ConnectionError, sdk.MetadataRetrievalError)):
        return TryLaterError(f"{what}: {error}")
    if isinstance(error, (sdk.HTTPClientError, sdk.IncompleteReadError, sdk.FlexibleChecksumError, transport)):
        return UnknownOutcomeError(f"{what}: {error}")
    if isinstance(error, plugins.require("botocore.parsers", "aws").ResponseParserError):
        return UnknownOutcomeError(f"{what}: the reply could not be read")
    if isinstance(error, sdk.NoRegionError):
        return RemoteError(f"{what}: no region is set; give remote_profile.region")
    if isinstance(error, (sdk.BotoCoreError, ValueError, RuntimeError)):  # As for a bad host name.
        return RemoteError(f"{what}: {error}")
    return None


def _permission(service: str, operation: str) -> str:
    """The IAM action that an operation needs."""
    return f"{service}:{_S3_ACTIONS.get(operation) or operation}"


def _refusal(what: str, response: Mapping[str, Any], permission: str) -> RemoteError:
    status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    code, words = (response.get("Error", {}).get(key) or "" for key in ("Code", "Message"))
    if code == "403" and permission.startswith("s3:"):  # The reply to a HEAD has no body, and so no code.
        code = "AccessDenied"
    # A complaint about a signature goes on to quote the request, session token and all.
    message = f"{what}: {code or status}: {words.partition('The Canonical String')[0].strip()}"
    if status == 429 or _PASSING.search(code):
        return TryLaterError(message)
    if status >= 500 and status != 501:
        return UnknownOutcomeError(message)
    if not code.startswith("AccessDenied"):
        return RefusedError(message, code)
    advice = "a policy forbids this use of" if "explicit deny" in words else "this takes the permission"
    return RefusedError(message, code, f"{advice} {permission}")
