"""The platform's job routes, by login or ticket and by access key."""

from __future__ import annotations

import itertools
import json
import os
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any, ClassVar, NamedTuple
from urllib.parse import urlsplit

from dispatcher.config import secrets
from dispatcher.contexts.bohrium import hiding, wire
from dispatcher.contexts.bohrium.wire import CredentialsError, UnauthorisedError
from dispatcher.errors import ConfigError, RemoteError, TryLaterError, UnknownOutcomeError

JOB_OUTPUT = "STDOUTERR"  # The platform's file for all that a job's command prints.
_PAGE = 50
_RENEWALS = 2
_ABOUT_THE_ACCOUNT = re.compile(r"password|e-?mail|user|密码|邮箱|用户|账号", re.I)
_BLOCK = 64 << 10  # A download that breaks off loses the block that it was in.
_ANCHOR = 2000  # Characters by which a place in a log is recognised.


class Job(NamedTuple):
    id: str
    name: str
    status: int | None
    group: int | None
    code: int | None
    error: str
    result_url: str
    command: str

    @classmethod
    def of(cls, data: Any, job_id: str | None = None) -> Job:
        status = _number(wire.field(data, "status", "a job query"))
        return cls(
            job_id or str(wire.field(data, "id", "a job query")),
            str(data.get("jobName") or ""),
            status,
            _number(data.get("jobGroupId")) or None,
            _number(data.get("exitCode")),
            hiding.scrub(str(data.get("errorInfo") or "")),
            str(data.get("resultUrl") or ""),
            str(data.get("cmd") or ""),
        )


class Api(ABC):
    host: str
    jobs_route: str
    add_route: str
    list_route: ClassVar[str]
    projects_route: ClassVar[str]

    def __init__(self, profile: Callable[[], Mapping[str, Any]]) -> None:
        self._profile = profile
        self.wire = wire.Wire()

    @abstractmethod
    def call(self, method: str, route: str, params: Mapping[str, Any] | None = None, body: object = None) -> Any:
        """The `data` of the reply to one authenticated request."""

    @abstractmethod
    def log(self, job_id: str, cursor: str) -> tuple[bytes, str]:
        """What the job's logs have gained since `cursor`, and the next cursor."""

    def get(self, route: str, params: Mapping[str, Any] | None = None) -> Any:
        """A look at a thousand jobs must not start over for a fault in one request."""
        return wire.insist(lambda: self.call("GET", route, params))

    def add(self, body: Mapping[str, Any]) -> tuple[str, int | None]:
        """Start a job, and return its id and its group."""
        self.wire.close()  # A kept connection that has gone stale would make the outcome unknown.
        try:
            data = self.call("POST", self.add_route, body=body)
        except wire.GatewayError as error:  # The upload before it has shown that the address is right.
            raise TryLaterError(str(error)) from None
        return str(wire.field(data, "jobId", "job/add")), _number(data.get("jobGroupId")) or None

    def detail(self, job_id: str) -> Job:
        return Job.of(self.get(f"{self.jobs_route}/{job_id}"), job_id)

    def stop(self, job_id: str, verb: str) -> None:
        wire.insist(lambda: self.call("POST", f"{self.jobs_route}/{verb}/{job_id}", body={}))

    def jobs(self, group: int | None = None) -> Iterator[Job]:
        """The jobs of a group, or all the user's, a page at a time."""
        count = 0
        for page in itertools.count(1):
            params = {"groupId": group, "page": page, "pageSize": _PAGE, **self._list_filter()}
            data = self.get(self.list_route, params)
            total, items = _number(wire.field(data, "total", "job/list")) or 0, data.get("items") or []
            yield from map(Job.of, items)
            count += len(items)
            if not items or count >= total:
                return

    def projects(self) -> tuple[list[int], bool]:
        """The ids of the account's projects, and whether that is certain to be all of them."""
        data = self.get(self.projects_route, {"page": 1, "pageSize": _PAGE})
        items = data.get("items") if isinstance(data, Mapping) else None
        if not isinstance(items, list):
            return [], False
        ids = [number for each in items if (number := _number(each.get("id"))) is not None]
        return ids, max(_number(data.get("total")) or 0, len(items)) == len(ids) < _PAGE

    def shortage(self, machine_type: str) -> tuple[bool, str]:
        """Whether no such node is to be had, and the platform's words if they are few or none."""
        return False, ""

    def download(self, url: str, file: IO[bytes], count: Callable[[int], None]) -> bool:
        """Write what a file still lacks of a result archive; False if that is not there."""
        what = f"the download of {wire.shown(url)}"
        headers = {"Accept-Encoding": "identity", **self._file_headers()}
        if start := file.seek(0, os.SEEK_END):
            headers["Range"] = f"bytes={start}-"
        with self.wire.open("GET", url, headers=headers) as response:
            if response.status_code == 404:
                return False
            if response.status_code == 416:  # Nothing is lacking.
                return True
            self._check_file(response.status_code, what)
            if response.status_code != 206:
                file.seek(0)
            for block in response.iter_content(_BLOCK):
                count(len(block))
                file.write(block)
            if response.raw.length_remaining:  # Before version 2, urllib3 lets a short body pass.
                raise UnknownOutcomeError(f"{what} broke off")
        return True

    def _check_file(self, status: int, what: str) -> None:
        if status in (401, 403):  # The next query brings a newly signed address.
            raise TryLaterError(f"{what} gave HTTP {status}: its address may have expired")
        wire.check(status, what)

    def _file_headers(self) -> dict[str, str]:
        return {}

    def _list_filter(self) -> dict[str, Any]:
        return {}


class LoginApi(Api):
    jobs_route = "/brm/v1/job"
    add_route = "/brm/v2/job/add"
    list_route = "/bohrapi/v2/job/list"
    projects_route = "/brm/v1/project/list"
    sts_route = "/data/get_sts_token"

    def __init__(self, profile: Callable[[], Mapping[str, Any]]) -> None:
        super().__init__(profile)
        self.host = (os.environ.get("DPDISPATCHER_LEBESGUE_API_HOST") or "https://bohrium.dp.tech").rstrip("/")
        self._token = self._refused_ticket = ""
        self._user: object = None
        self._logging_in = threading.Lock()

    def call(self, method: str, route: str, params: Mapping[str, Any] | None = None, body: object = None) -> Any:
        def send(headers: Mapping[str, str]) -> Any:
            try:
                return self.wire.call(method, self.host + route, params=params, json=body, headers=headers)
            except wire.ServerFaultError:  # It may have taken effect, so it is for the caller to repeat.
                self._forget_token(headers)
                raise

        # Which code an expired token gets is not known, so any may mean that. A request that was turned away
        # for its token did nothing, so even job/add may go again.
        for _ in range(_RENEWALS):
            headers = self._signed_in()
            try:
                return send(headers)
            except wire.RefusedError as error:
                if not isinstance(error, UnauthorisedError) and self._is_accepted(headers):
                    raise
                if headers["Brm-Ticket"]:
                    self._give_up_ticket(headers["Brm-Ticket"], error)
                self._forget_token(headers)
        return send(self._signed_in())

    def _signed_in(self) -> dict[str, str]:
        with self._logging_in:
            self._authenticate()
            return {"Authorization": f"jwt {self._token}".strip(), "Brm-Ticket": self._ticket}

    def _is_accepted(self, headers: Mapping[str, str]) -> bool:
        """Whether these credentials still get what every account may have."""
        try:
            self.wire.call("GET", self.host + self.sts_route, headers=headers)
        except wire.RefusedError:
            return False
        except TryLaterError as error:  # Never an unknown outcome: the request in question was refused.
            raise TryLaterError(str(error)) from None
        except RemoteError:
            pass
        return True

    def _forget_token(self, headers: Mapping[str, str]) -> None:
        with self._logging_in:
            if headers["Authorization"] == f"jwt {self._token}":  # Or another thread has a new one already.
                self._token = ""

    def _give_up_ticket(self, ticket: str, error: RemoteError) -> None:
        if not self._account:
            if isinstance(error, wire.VagueError):
                raise error
            raise CredentialsError(
                f"$BOHR_TICKET was refused ({error}). Set a new ticket, or give email and password "
                "in remote_profile, and run it again"
            ) from None
        self._refused_ticket = ticket

    @property
    def _ticket(self) -> str:
        ticket = hiding.hide(os.environ.get("BOHR_TICKET", "").strip())
        return "" if ticket == self._refused_ticket else ticket

    @property
    def _account(self) -> str | None:
        profile = self._profile()
        return (profile["email"] or profile["phone"]) if profile["password"] else None

    def _authenticate(self) -> None:
        if self._token or self._ticket:
            return
        password = secrets.reveal(self._profile(), "password")
        if not (self._account and password):
            raise ConfigError("Bohrium needs email (or phone) and password in remote_profile, or $BOHR_TICKET")
        body = {"email": self._account, "password": hiding.hide(password)}
        try:
            data = self.wire.call("POST", f"{self.host}/account/login", json=body)
            self._token, self._user = hiding.hide(str(wire.field(data, "token", "the login"))), data.get("user_id")
        except TryLaterError as error:  # Never an unknown outcome: the request that needed the login was not sent.
            raise TryLaterError(str(error)) from None
        except RemoteError as error:
            if isinstance(error, wire.VagueError) and not _ABOUT_THE_ACCOUNT.search(str(error)):
                raise (TryLaterError if self._user else wire.VagueError)(str(error)) from None
            raise CredentialsError(f"Bohrium refused the login; check email and password. {error}") from None

    def _file_headers(self) -> dict[str, str]:
        return {"Authorization": f"jwt {self._token}"} if self._token else {}

    def _list_filter(self) -> dict[str, Any]:
        wire.insist(self._signed_in)
        return {"client": 0, "submitUserId": self._user}

    def shortage(self, machine_type: str) -> tuple[bool, str]:
        data = self.get("/bohrapi/v1/job/check_machine_type", {"machineType": machine_type})
        if not isinstance(data, Mapping) or data.get("type") in (None, "", "QUICK"):
            return False, ""
        return data["type"] == "NULL", hiding.scrub(str(data.get("msg") or ""))

    def log(self, job_id: str, cursor: str) -> tuple[bytes, str]:
        data = self.get(f"{self.jobs_route}/{job_id}/log", {"pageSize": _PAGE})
        offsets, news = json.loads(cursor or "{}"), []
        files = data.get("logFiles") if isinstance(data, Mapping) else None
        for file in files or ():
            url = str(wire.field(file, "url", "a log query"))
            name = urlsplit(url).path
            offset, size = offsets.get(name, 0), _number(file.get("size"))
            if (size is None or size > offset) and (page := self._read_from(url, offset)):
                offsets[name] = offset + len(page)
                news.append(page)
        return b"".join(news), json.dumps(offsets) if news else cursor

    def _read_from(self, url: str, offset: int) -> bytes:
        with self.wire.open("GET", url, headers={"Range": f"bytes={offset}-", "Accept-Encoding": "identity"}) as reply:
            if reply.status_code in (404, 416):
                return b""
            self._check_file(reply.status_code, f"the log {wire.shown(url)}")
            return reply.content if reply.status_code == 206 else reply.content[offset:]


class KeyApi(Api):
    list_route = "/openapi/v1/job/list"
    projects_route = "/openapi/v1/project/list"

    def __init__(self, profile: Callable[[], Mapping[str, Any]]) -> None:
        super().__init__(profile)
        self.host = (os.environ.get("BOHRIUM_BASE_URL") or "https://openapi.dp.tech").rstrip("/")
        sandbox = os.environ.get("BOHRIUM_USE_SANDBOX") in ("1", "true")
        self.jobs_route = "/openapi/v1/sandbox/job" if sandbox else "/openapi/v1/job"
        self.add_route = f"{self.jobs_route}/add" if sandbox else "/openapi/v2/job/add"

    def setting(self, key: str) -> str:
        """From the profile, else from `$BOHRIUM_<KEY>`, else from `$<KEY>`."""
        name = key.upper()
        value = secrets.reveal(self._profile(), key) or os.environ.get(f"BOHRIUM_{name}") or os.environ.get(name)
        return (value or "").strip()

    def call(self, method: str, route: str, params: Mapping[str, Any] | None = None, body: object = None) -> Any:
        key, app = hiding.hide(self.setting("access_key")), hiding.hide(self.setting("app_key"))
        if not key:
            raise ConfigError("OpenAPI needs access_key in remote_profile, or $BOHRIUM_ACCESS_KEY")
        headers = {"Authorization": f"Bearer {key}", **({"x-app-key": app} if app else {})}
        params = {**(params or {}), "accessKey": key}
        try:
            return self.wire.call(method, self.host + route, params=params, json=body, headers=headers)
        except UnauthorisedError as error:
            raise CredentialsError(f"Bohrium refused the access key; check access_key and app_key. {error}") from None

    def log(self, job_id: str, cursor: str) -> tuple[bytes, str]:
        """The route gives the log's last page, so the cursor is a length and the text that ended there."""
        params = {"logFile": JOB_OUTPUT, "page": -1, "pageSize": 8192}
        data = self.get(f"{self.jobs_route}/{job_id}/log", params)
        text = str(data.get("log") or "") if isinstance(data, Mapping) else ""
        length, anchor = json.loads(cursor or '[0, ""]')
        if not text[:length].endswith(anchor):  # The page has moved on.
            length = text.rfind(anchor) + len(anchor) if anchor in text else 0
        news = text[length:]
        return news.encode(errors="replace"), json.dumps([len(text), text[-_ANCHOR:]]) if news else cursor


def _number(value: Any) -> int | None:
    try:
        return int(value)
    except (TypeError, ValueError):
        return None
