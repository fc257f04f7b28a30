"""Uploading a job's archive to Alibaba OSS.

The platform's own clients only start an upload, send its parts and complete it. What else its credentials
allow is not known, so an upload needs no more: not even a plain PUT, or a listing of the parts.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from dispatcher.config import plugins
from dispatcher.contexts.bohrium import hiding, wire
from dispatcher.contexts.bohrium.api import LoginApi
from dispatcher.contexts.transfer import Meter
from dispatcher.errors import ConfigError, DispatcherError, RemoteError, TryLaterError

T = TypeVar("T")

PART = 10 << 20
_EXPIRED = ("SecurityTokenExpired", "InvalidAccessKeyId", "InvalidSecurityToken")
_VOID = ("NoSuchUpload", "InvalidPart")


class _VoidError(RemoteError):
    """The parts that were sent cannot become the archive."""


class _DeniedError(RemoteError):
    """The credentials are good, but not for this."""


class _Part(NamedTuple):
    etag: str
    size: int
    crc: int | None


class _Progress:
    """How far an archive has got. A file beside it tells the next driver: a heading, then a line for each part."""

    def __init__(self, archive: Path, key: str, part_size: int) -> None:
        status = archive.stat()
        self._path = archive.with_suffix(".parts")
        self._subject = [key, status.st_size, status.st_mtime_ns, part_size]
        self.upload_id = ""
        self.parts: list[_Part] = []
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError), self._path.open() as file:
            subject, upload_id = json.loads(file.readline())
            if subject == self._subject:
                self.upload_id = upload_id
                for line in file:  # A kill may have cut the last one short.
                    self.parts.append(_Part(*json.loads(line)))

    def begin(self, upload_id: str) -> None:
        self.upload_id = upload_id
        lines = [json.dumps(each) + "\n" for each in ([self._subject, upload_id], *self.parts)]
        self._path.write_text("".join(lines))

    def add(self, part: _Part) -> None:
        self.parts.append(part)
        with self._path.open("a") as file:
            file.write(json.dumps(part) + "\n")

    def forget(self) -> None:
        self._path.unlink(missing_ok=True)


class Oss:
    def __init__(self, api: LoginApi) -> None:
        self._api = api
        self.endpoint = _setting("ALI_STS_ENDPOINT", "https://oss-cn-shenzhen.aliyuncs.com")
        self.bucket = _setting("ALI_STS_BUCKET_NAME", "dpcloudserver")
        self.url = _setting("ALI_OSS_BUCKET_URL", "https://dpcloudserver.oss-cn-shenzhen.aliyuncs.com").rstrip("/")

    def upload(self, archive: Path, key: str, meter: Meter) -> None:
        """Called again after a fault, by any driver, it goes on from the last whole part."""
        oss2 = plugins.require("oss2", "bohrium")
        part_size = oss2.determine_part_size(archive.stat().st_size, preferred_size=PART)
        progress = _Progress(archive, key, part_size)
        link = _Link(self._api, self.endpoint, self.bucket, f"cannot upload {key}")
        with contextlib.closing(link), archive.open("rb") as file:
            try:
                progress.begin(progress.upload_id or link.begin(key))
                file.seek(len(progress.parts) * part_size)
                while data := file.read(part_size):
                    meter.add(0)
                    progress.add(link.send(key, progress.upload_id, len(progress.parts) + 1, data))
                link.complete(key, progress.upload_id, progress.parts)
            except _VoidError as error:
                progress.forget()
                raise TryLaterError(str(error)) from None
        progress.forget()

    def remove(self, keys: list[str]) -> None:
        link = _Link(self._api, self.endpoint, self.bucket, "cannot remove input archives")
        # The platform decides what its credentials may do; if not this, the files are its own to expire.
        with contextlib.closing(link), contextlib.suppress(_DeniedError):
            for key in keys:
                link.delete(key)


class _Link:
    """The requests of one transfer. Each is repeated by itself, with new credentials once the old have expired."""

    def __init__(self, api: LoginApi, endpoint: str, bucket: str, failure: str) -> None:
        self._oss2 = plugins.require("oss2", "bohrium")
        self._api, self._failure = api, failure
        self._session = self._oss2.Session()
        self._session.session.auth = lambda request: request  # Or ~/.netrc would replace the signature.
        self._open = functools.partial(
            self._oss2.Bucket,
            endpoint=endpoint,
            bucket_name=bucket,
            session=self._session,
            connect_timeout=wire.TIMEOUT,
        )
        self._auth: Any = None

    def begin(self, key: str) -> str:
        return str(self._ask(lambda bucket: bucket.init_multipart_upload(key)).upload_id)

    def send(self, key: str, upload_id: str, number: int, data: bytes) -> _Part:
        reply = self._ask(lambda bucket: bucket.upload_part(key, upload_id, number, data))
        return _Part(reply.etag, len(data), reply.crc)

    def complete(self, key: str, upload_id: str, parts: list[_Part]) -> None:
        """From the parts' sizes and checksums, oss2 checks the whole object."""
        listed = [
            self._oss2.models.PartInfo(number, part.etag, size=part.size, part_crc=part.crc)
            for number, part in enumerate(parts, 1)
        ]
        self._ask(lambda bucket: bucket.complete_multipart_upload(key, upload_id, listed))

    def delete(self, key: str) -> None:
        self._ask(lambda bucket: bucket.delete_object(key))

    def close(self) -> None:
        self._session.session.close()

    def _ask(self, request: Callable[[Any], T]) -> T:
        def once() -> T:
            if self._auth is None:
                self._auth = self._credentials()
            with self._classing_faults():
                return request(self._open(self._auth))

        return wire.insist(once)

    def _credentials(self) -> Any:
        with wire.needed("cannot get a storage token"):
            data = self._api.call("GET", self._api.sts_route)
        names = ("AccessKeyId", "AccessKeySecret", "SecurityToken")
        return self._oss2.StsAuth(*(hiding.hide(str(wire.field(data, name, "get_sts_token"))) for name in names))

    @contextlib.contextmanager
    def _classing_faults(self) -> Iterator[None]:
        from requests import RequestException

        errors, request = self._oss2.exceptions, f"{self._failure}: a request to OSS"
        try:
            yield
        except errors.RequestError as error:
            raise wire.broken(error.exception, request) from None
        except errors.InconsistentError:
            raise TryLaterError(f"{request} failed its checksum") from None
        except errors.ClientError as error:
            raise ConfigError(hiding.scrub(f"{self._failure}: {error.body}")) from None
        except errors.OssError as error:
            if error.code in _EXPIRED:
                self._auth = None
            said = f"{self._failure}: OSS gave HTTP {error.status} {error.code} {error.message}"
            raise _kind_of(error.status, error.code)(hiding.scrub(said.strip())) from None
        except DispatcherError:
            raise
        except (SyntaxError, RuntimeError):  # From oss2's XML parser.
            raise TryLaterError(f"{request} gave a reply that is not OSS's") from None
        except RequestException as error:  # oss2 does not wrap what is raised while a body is read.
            raise wire.broken(error, request) from None


def _kind_of(status: int, code: str) -> type[RemoteError]:
    if status >= 500 or status in (408, 429) or code in (*_EXPIRED, "RequestTimeout"):
        return TryLaterError
    if code in _VOID:
        return _VoidError
    return _DeniedError if code == "AccessDenied" else RemoteError


def _setting(name: str, default: str) -> str:
    return os.environ.get(f"DPDISPATCHER_LEBESGUE_{name}") or default
