"""What the AWS plug-ins share: connection settings, boto3 clients, and the meaning of their errors."""

from __future__ import annotations

import contextlib
import functools
import re
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from dargs import Argument

from dispatcher.config import plugins
from dispatcher.config.checking import Option, one_line
from dispatcher.contexts.retrying import persist
from dispatcher.errors import DispatcherError, RemoteError, TryLaterError, UnknownOutcomeError

CONNECT_TIMEOUT = 20
READ_TIMEOUT = 60
_SERVICES = {"batch": "AWS Batch", "logs": "CloudWatch Logs", "s3": "S3"}
_PASSING = re.compile(r"Throttl|TooManyRequests|SlowDown|RequestTimeout|ConditionalRequestConflict|OperationAborted")
_S3_ACTIONS = {
    "list_objects_v2": "ListBucket",
    "delete_objects": "DeleteObject",
    "head_object": "GetObject",
    **dict.fromkeys(("create_multipart_upload", "upload_part", "complete_multipart_upload"), "PutObject"),
    **dict.fromkeys(("copy_object", "upload_part_copy"), "PutObject"),  # The source has been read before.
}
_creating = threading.RLock()  # Sessions are not thread-safe, though their clients are.


class RefusedError(RemoteError):
    """A permanent refusal, with the service's own code for it."""

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code

    @property
    def is_denial(self) -> bool:
        """Whether a permission is missing."""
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

    def __init__(self, profile: Mapping[str, Any]) -> None:
        self._profile = profile
        self._session: Any = None
        self._clients: dict[str, Any] = {}

    def call(self, service: str, operation: str, **arguments: Any) -> Any:
        """One request, sent once."""
        with self.errors(service, operation):
            with _creating:
                if service not in self._clients:
                    self._clients[service] = self._client(service)
                client = self._clients[service]
            if not hasattr(client, operation):
                raise RemoteError(f"this boto3 is too old for {operation}: pip install --upgrade boto3")
            return getattr(client, operation)(**arguments)

    def batch_pages(self, operation: str, key: str, **arguments: Any) -> Iterator[dict[str, Any]]:
        """The entries of an AWS Batch listing, through all its pages."""

        def read_page() -> Any:
            page = self.call("batch", operation, **arguments)
            if key not in page:  # The SDK reads a garbled reply as an empty one, which would mean "no such job".
                raise UnknownOutcomeError(f"AWS Batch ({operation}): the reply could not be read")
            return page

        while True:
            page = persist(read_page)
            yield from page[key]
            if not page.get("nextToken"):
                return
            arguments["nextToken"] = page["nextToken"]

    def locate(self, service: str) -> tuple[str, str]:
        """A service's URL and region, found without looking for credentials."""
        with self.errors(service, "finding its address"), _creating:
            unsigned = plugins.require("botocore", "aws").UNSIGNED
            meta = self._client(service, signature_version=unsigned).meta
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

    def _client(self, service: str, **more: Any) -> Any:
        if self._session is None:
            core = plugins.require("botocore.session", "aws").get_session()
            core.register_component("data_loader", _loader())
            self._session = plugins.require("boto3", "aws").Session(
                botocore_session=core, profile_name=self._profile["profile"], region_name=self._profile["region"]
            )
        config = plugins.require("botocore.config", "aws").Config(
            connect_timeout=CONNECT_TIMEOUT,
            read_timeout=READ_TIMEOUT,
            retries={"mode": "standard", "total_max_attempts": 1},
            max_pool_connections=32,
            # The signature covers each body, which every S3-compatible store can check.
            request_checksum_calculation="when_required",
            s3={"payload_signing_enabled": True},
            **more,
        )
        url = self._profile["endpoint_url"]
        return self._session.client(
            service, endpoint_url=url.get(service) if isinstance(url, Mapping) else url, config=config
        )

    @contextlib.contextmanager
    def errors(self, service: str, operation: str) -> Iterator[None]:
        plugins.require("boto3", "aws")
        sdk = plugins.require("botocore.exceptions", "aws")
        transport = plugins.require("urllib3.exceptions", "aws").HTTPError
        unreadable = plugins.require("botocore.parsers", "aws").ResponseParserError
        what = f"{_SERVICES.get(service, service)} ({operation})"
        try:
            yield
        except sdk.ClientError as error:
            raise _refusal(what, error.response, _permission(service, operation)) from None
        except sdk.SSLError as error:
            kind = RemoteError if "CERTIFICATE_VERIFY_FAILED" in str(error) else UnknownOutcomeError
            raise kind(f"{what}: {error}") from None
        except (sdk.ConnectionError, sdk.MetadataRetrievalError) as error:
            raise TryLaterError(f"{what}: {error}") from None
        except (sdk.HTTPClientError, sdk.IncompleteReadError, sdk.FlexibleChecksumError, transport) as error:
            raise UnknownOutcomeError(f"{what}: {error}") from None
        except unreadable:
            raise UnknownOutcomeError(f"{what}: the reply could not be read") from None
        except sdk.NoRegionError:
            raise RemoteError(f"{what}: no region is set; give remote_profile.region") from None
        except sdk.NoCredentialsError:
            raise RemoteError(f"{what}: found no credentials; log in, or give remote_profile.profile") from None
        except DispatcherError:
            raise
        except (sdk.BotoCoreError, ValueError, RuntimeError) as error:  # As for a bad host name or stale credentials.
            raise RemoteError(f"{what}: {error}") from None


def _permission(service: str, operation: str) -> str:
    """The IAM action that an operation needs."""
    return f"{service}:{_S3_ACTIONS.get(operation) or operation.title().replace('_', '')}"


def _refusal(what: str, response: Mapping[str, Any], permission: str) -> RemoteError:
    status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    code, words = (response.get("Error", {}).get(key) or "" for key in ("Code", "Message"))
    if code == "403" and permission.startswith("s3:"):  # The reply to a HEAD has no body, and so no code.
        code = "AccessDenied"
    # A complaint about a signature goes on to quote the request, session token and all.
    message = f"{what}: {code or status}: {words.partition('The Canonical String')[0].strip()}"
    if code.startswith("AccessDenied"):
        message += f" (this takes the permission {permission})"
    if status == 429 or _PASSING.search(code):
        return TryLaterError(message)
    return UnknownOutcomeError(message) if status >= 500 and status != 501 else RefusedError(message, code)
