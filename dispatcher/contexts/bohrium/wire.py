"""Single HTTP calls to the platform, with every fault classed and no credential in any message."""

from __future__ import annotations

import contextlib
import re
import ssl
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import urlsplit

from dispatcher.contexts.bohrium import hiding
from dispatcher.contexts.retrying import persist
from dispatcher.errors import RemoteError, TryLaterError, UnknownOutcomeError

if TYPE_CHECKING:
    import requests

T = TypeVar("T")

TIMEOUT = 60  # Seconds without progress.
_SUCCESS = ("0", "0000")
_BAD_TOKEN = ("2100", 2100, "401", 401, 2000)  # The newer routes give numbers, and their 2000 is not the older "2000".
_NO_DATA = "2300"
_SERVER_FAULTS = ("2000", "2001", "2003", "2400")  # Database, third party, I/O, unknown.
_CATCH_ALL = "148888"
_TIMED_OUT = re.compile(r"deadline exceeded|i/o timeout|timed out", re.I)
_THROTTLED = re.compile(r"too many requests|too frequent|rate limit|频繁", re.I)
_ABSENT = re.compile(r"(job|record) (is )?not (found|exist)|任务不存在", re.I)


class RefusedError(RemoteError):
    """The platform itself, and not a gateway before it, answered with an error code."""


class ServerFaultError(UnknownOutcomeError):
    """The same, with a code that stands for trouble of its own."""


class UnauthorisedError(RefusedError):
    """The credentials were refused, so the request had no effect."""


class CredentialsError(RemoteError):
    """The user must mend the credentials: there is no way left to renew them."""


class AbsentError(RefusedError):
    """The platform says that there is no such thing."""


class VagueError(RemoteError):
    """A refusal that does not say whether the request was wrong or the platform in trouble."""


class GatewayError(VagueError):
    """A bare 403 or 404, so the request did not reach the platform."""


class CatchAllError(VagueError, RefusedError):
    """The platform's code for any error."""


class Wire:
    def __init__(self) -> None:
        self._session: requests.Session | None = None

    @contextlib.contextmanager
    def open(self, method: str, url: str, **more: Any) -> Iterator[requests.Response]:
        """The reply, whatever its status. Faults are classed while its body is read too."""
        import requests

        if self._session is None:
            hiding.guard_library_logs()
            self._session = requests.Session()
            self._session.auth = lambda request: request  # Or ~/.netrc would replace our Authorization.
        try:
            with self._session.request(method, url, timeout=TIMEOUT, stream=True, **more) as response:
                yield response
        except requests.RequestException as error:
            raise broken(error, f"{method} {shown(url)}") from None

    def call(self, method: str, url: str, *, bare: bool = False, **more: Any) -> Any:
        """The `data` of an API's reply. With `bare`, a success need not come in the usual envelope."""
        what = f"{method} {shown(url)}"
        # A redirect would carry the ticket to another host.
        with self.open(method, url, allow_redirects=False, **more) as response:
            try:
                reply = response.json()
            except ValueError:
                reply = None
        if not isinstance(reply, Mapping) or "code" not in reply:
            check(response.status_code, what)
            if bare:
                return None
            raise UnknownOutcomeError(f"{what} gave a reply that is not the platform's")
        if str(reply["code"]) in _SUCCESS and response.ok:
            return reply.get("data")
        raise _refusal(response.status_code, reply["code"], _words(reply), what)

    def close(self) -> None:
        if self._session:
            self._session.close()


def shown(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.netloc.rpartition('@')[2]}{parts.path}"


def check(status: int, what: str) -> None:
    if status >= 300:
        raise (GatewayError if status in (403, 404) else _by_status(status))(f"{what} gave HTTP {status}")


def insist(request: Callable[[], T]) -> T:
    """As `persist`, and a vague refusal stands only once it has been repeated."""

    def once() -> T:
        try:
            return request()
        except VagueError as error:
            raise TryLaterError(str(error)) from error

    try:
        return persist(once)
    except TryLaterError as error:
        raise (error.__cause__ if isinstance(error.__cause__, VagueError) else error) from None


@contextlib.contextmanager
def needed(failure: str) -> Iterator[None]:
    """Put before a refusal what it keeps the user from doing."""
    try:
        yield
    except (TryLaterError, UnauthorisedError, CredentialsError):
        raise
    except RemoteError as error:
        raise (VagueError if isinstance(error, VagueError) else RemoteError)(f"{failure}: {error}") from None


def field(data: object, key: str, what: str) -> Any:
    """A value that a successful reply must have."""
    if not isinstance(data, Mapping) or data.get(key) in (None, ""):
        raise UnknownOutcomeError(f"the platform's reply to {what} has no {key}")
    return data[key]


def broken(error: BaseException, what: str) -> RemoteError:
    """Class a fault of requests. Its own text quotes URLs and headers, so only the root cause is named."""
    from urllib3.exceptions import ConnectTimeoutError

    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    message = hiding.scrub(f"{what} failed: {getattr(chain[-1], 'strerror', None) or type(chain[-1]).__name__}")
    if isinstance(error, ValueError) or any(isinstance(each, ssl.SSLCertVerificationError) for each in chain):
        return RemoteError(message)
    unsent = any(isinstance(each, ConnectTimeoutError) for each in chain)  # Also a refusal, or an unknown host.
    return TryLaterError(message) if unsent else UnknownOutcomeError(message)


def _by_status(status: int) -> type[RemoteError]:
    if status >= 500 or status == 408:
        return UnknownOutcomeError
    return {401: UnauthorisedError, 429: TryLaterError}.get(status, RemoteError)


def _refusal(status: int, code: object, words: str, what: str) -> RemoteError:
    kind = _by_status(status)
    if kind is RemoteError:
        if code in _BAD_TOKEN:
            kind = UnauthorisedError
        elif _THROTTLED.search(words):
            kind = TryLaterError
        elif str(code) == _NO_DATA or _ABSENT.search(words):
            kind = AbsentError
        elif str(code) in _SERVER_FAULTS:
            kind = ServerFaultError
        elif str(code) == _CATCH_ALL:
            kind = ServerFaultError if _TIMED_OUT.search(words) else CatchAllError
        else:
            kind = RefusedError
    return kind(f"{what}: {words} (code {code})")


def _words(reply: Mapping[str, Any]) -> str:
    said = reply.get("message") or reply.get("error") or reply.get("msg") or "no reason given"
    if isinstance(said, Mapping):
        said = said.get("msg") or said.get("message") or said
    return hiding.scrub(str(said))[:500]
