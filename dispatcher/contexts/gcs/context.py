"""Files in a Cloud Storage bucket."""

from __future__ import annotations

import base64
import contextlib
import functools
import io
import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, TypeVar
from urllib.parse import quote

from dargs import Argument

from dispatcher.config.checking import Option
from dispatcher.contexts.gcs import sdk
from dispatcher.contexts.retrying import persist
from dispatcher.contexts.store import StoreContext
from dispatcher.contexts.transfer import BLOCK
from dispatcher.errors import ConfigError, TryLaterError
from dispatcher.script import library

T = TypeVar("T")

PART_PATIENCE = 60  # Seconds.
PART = 8 << 20  # Of an upload or a download; the service wants a multiple of 256 KiB.
FIRST_PART = BLOCK  # Of a download. A caller that finds the object large may drop it and come back later.
_DELETES_IN_A_BATCH = 100
_ROOT = re.compile(r"gs://([a-z0-9][a-z0-9._-]{1,220}[a-z0-9])(?:/([^\x00-\x1f]*))?")
_ONCE = {"retry": None, "timeout": sdk.TIMEOUT}
_SERVICE = "Cloud Storage"
_BINARY = "application/octet-stream"


class GCSContext(StoreContext):
    """A Google Cloud Storage bucket; `remote_root` is `gs://bucket/prefix`."""

    client_programs = ("curl|python3|gcloud",)
    copies_objects = True

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        root = _ROOT.fullmatch(self.remote_root or "")
        folders = [each for each in (root[2] or "").split("/") if each] if root else []
        if root is None or {".", ".."} & set(folders):
            raise ConfigError(f"remote_root: expected gs://bucket or gs://bucket/prefix, got {self.remote_root!r}")
        self._bucket_name, self._prefix = root[1], "".join(f"{each}/" for each in folders)
        self.login = sdk.Login()

    @classmethod
    def profile_fields(cls) -> list[Argument]:
        return [
            Option(
                "requester_pays_project",
                str,
                None,
                "The project to bill, for a bucket with Requester Pays.",
                check=sdk.check_project,
            ),
            Option(
                "storage_endpoint",
                str,
                None,
                "URL of a Cloud Storage emulator, for the driver and the jobs. No credentials are sent to it.",
                check=sdk.check_endpoint,
            ),
        ]

    @property
    def address(self) -> str:
        return f"gs://{self._bucket_name}/{self._prefix}".rstrip("/")

    @property
    def _endpoint(self) -> str | None:
        # The library obeys this variable, so the jobs must too.
        endpoint = self.remote_profile.get("storage_endpoint") or os.environ.get("STORAGE_EMULATOR_HOST")
        return endpoint.rstrip("/") if endpoint else None

    @property
    def _bucket(self) -> Any:
        return self.login.client(_SERVICE, self._open_bucket)

    def _open_bucket(self) -> Any:
        client = sdk.module("google.cloud.storage").Client(
            project=None, credentials=sdk.credentials(self._endpoint), client_options={"api_endpoint": self._endpoint}
        )
        return client.bucket(self._bucket_name, self.remote_profile.get("requester_pays_project"))

    def close(self) -> None:
        if bucket := self.login.release(_SERVICE):
            bucket.client.close()

    def _persist(self, doing: str, request: Callable[[], T]) -> T:
        def once() -> T:
            with self.login.requests(doing):
                return request()

        return persist(once)

    def put_object(self, key: str, content: IO[bytes]) -> None:
        stream = _Upload(content)
        if stream.size is not None:
            data = stream.read(stream.size)
            self._persist(f"write {self.address}/{key}", lambda: self._upload(key, data, checksum="crc32c"))
            return
        with self.login.requests(f"write {self.address}/{key}"):
            # Only the library can send one part again.
            patiently = sdk.module("google.cloud.storage.retry").DEFAULT_RETRY.with_timeout(PART_PATIENCE)
            self._bucket.blob(self._prefix + key, chunk_size=PART).upload_from_file(
                stream, content_type=_BINARY, checksum="crc32c", retry=patiently, timeout=sdk.TIMEOUT
            )

    def create_object(self, key: str, content: bytes) -> None:
        def create() -> None:
            with contextlib.suppress(sdk.api_errors().PreconditionFailed):
                self._upload(key, content, if_generation_match=0)

        self._persist(f"write {self.address}/{key}", create)

    def copy_object(self, source: str, target: str, version: str | None = None) -> str | None:
        def copy() -> str | None:
            original, made = self._bucket.blob(self._prefix + source), self._bucket.blob(self._prefix + target)
            options = {"if_source_generation_match": int(version) if version else None, **_ONCE}
            try:
                token = made.rewrite(original, **options)[0]
                while token:  # A large object takes several requests.
                    token = made.rewrite(original, token, **options)[0]
            except (sdk.api_errors().NotFound, sdk.api_errors().PreconditionFailed):
                return None
            return str(made.generation)

        return self._persist(f"copy {self.address}/{source}", copy)

    def _upload(self, key: str, data: bytes, **options: Any) -> None:
        self._bucket.blob(self._prefix + key).upload_from_string(data, _BINARY, **options, **_ONCE)

    def get_object(self, key: str, offset: int = 0) -> Iterable[bytes] | None:
        blob = self._bucket.blob(self._prefix + key)
        first = self._part(key, blob, offset, FIRST_PART)
        return None if first is None else self._parts(key, blob, offset, first)

    def _part(self, key: str, blob: Any, start: int, size: int) -> bytes | None:
        def read() -> bytes | None:
            try:
                return bytes(blob.download_as_bytes(start=start, end=start + size - 1, checksum=None, **_ONCE))
            except sdk.api_errors().RequestRangeNotSatisfiable:
                return b""
            except sdk.api_errors().NotFound:
                return None

        return self._persist(f"read {self.address}/{key}", read)

    def _parts(self, key: str, blob: Any, offset: int, first: bytes) -> Iterator[bytes]:
        """The blob has learnt its generation from the first reply, so the rest come from that version."""
        # The library checks only what it fetches in one piece.
        expected, checksum = None if offset else blob.crc32c, sdk.module("google_crc32c").Checksum()
        part: bytes | None = first
        size = FIRST_PART
        while part is not None:
            checksum.update(part)
            if len(part) < size:
                if expected and base64.b64decode(expected) != checksum.digest():
                    raise TryLaterError(f"{self.address}/{key} was damaged on its way here")
                yield part
                return
            yield part
            offset, size = offset + size, PART
            part = self._part(key, blob, offset, size)
        raise TryLaterError(f"{self.address}/{key} was replaced while it was being read")

    def list_objects(self, prefix: str) -> Iterable[tuple[str, int]]:
        return [(blob.name.removeprefix(self._prefix), blob.size) for blob in self._list(prefix, "name,size")]

    def _list(self, prefix: str, fields: str, **selection: Any) -> Iterator[Any]:
        def read_page(token: str | None) -> tuple[list[Any], str]:
            wanted = {"prefix": self._prefix + prefix, "fields": f"items({fields}),nextPageToken", **selection}
            blobs = self._bucket.list_blobs(page_token=token, **wanted, **_ONCE)
            return list(next(blobs.pages)), blobs.next_page_token or ""

        token = None
        while token != "":
            page, token = self._persist(f"list {self.address}/{prefix}", functools.partial(read_page, token))
            yield from page

    def delete_objects(self, keys: Sequence[str]) -> None:
        starts = range(0, len(keys), _DELETES_IN_A_BATCH)
        self._each(self._delete, [keys[start : start + _DELETES_IN_A_BATCH] for start in starts])

    def _delete(self, keys: Sequence[str]) -> None:
        absent, doing = sdk.api_errors().NotFound, f"delete from {self.address}"

        def delete(key: str) -> None:
            self._bucket.delete_blob(self._prefix + key, **_ONCE)

        def delete_if_there(key: str) -> None:
            with contextlib.suppress(absent):
                delete(key)

        if len(keys) > 1:
            with contextlib.suppress(TryLaterError), self.login.requests(doing), contextlib.suppress(absent):
                with self._bucket.client.batch():
                    for key in keys:
                        delete(key)
                return
        # A batch tells only of its first error, so an absent key may hide a real one.
        for key in keys:
            self._persist(doing, functools.partial(delete_if_there, key))

    def keeps_old_versions(self, key: str) -> bool:
        """Found by trial, as `roles/storage.objectUser` may not read the bucket's settings."""
        if self._has_soft_delete(key):
            return True
        trial = f"{key}.trial"
        self.create_object(trial, b"")
        self.delete_objects([trial])
        return bool(self._noncurrent(trial))

    def _has_soft_delete(self, prefix: str) -> bool:
        def ask() -> bool:
            try:
                next(self._bucket.list_blobs(prefix=self._prefix + prefix, soft_deleted=True, **_ONCE).pages)
            except sdk.api_errors().BadRequest:  # "Soft delete policy is required to list soft-deleted versions"
                return False
            return True

        return self._persist(f"list {self.address}/{prefix}", ask)

    def _noncurrent(self, prefix: str) -> list[Any]:
        return [blob for blob in self._list(prefix, "name,generation,timeDeleted", versions=True) if blob.time_deleted]

    def delete_old_versions(self, prefix: str) -> None:
        """Those of Object Versioning. Nothing can remove what soft delete holds."""

        def delete(blob: Any) -> None:
            with contextlib.suppress(sdk.api_errors().NotFound):
                self._bucket.delete_blob(blob.name, generation=blob.generation, **_ONCE)

        doing = f"delete from {self.address}"
        self._each(lambda blob: self._persist(doing, lambda: delete(blob)), self._noncurrent(prefix))

    def site_notes(self) -> list[str]:
        notes = self._about_old_versions()
        if self._has_soft_delete("dcheck"):
            notes.append(
                "soft delete bills a run's files for a week or more after they are cleaned. If nothing else in the "
                f"bucket needs it: gcloud storage buckets update gs://{self._bucket_name} --clear-soft-delete"
            )
        return notes

    def client_script(self) -> str:
        root = f"{self._endpoint or 'https://storage.googleapis.com'}/{self._bucket_name}/{quote(self._prefix)}"
        payer = self.remote_profile.get("requester_pays_project") or ""
        here = Path(__file__).parent
        return "\n".join(
            [
                f"_dp_gcs_root={shlex.quote(root)} _dp_gcs_payer={shlex.quote(payer)}",
                library.load("http.sh"),
                library.load("http_python.sh"),
                "_dp_gcs_token() { :; }" if self._endpoint else library.load("token.sh", here),
                library.load("client.sh", here),
            ]
        )


class _Upload:
    """A stream as the library wants it: it tells its position, and reads fall short only at its end.

    `size` is known if it fits in one part, which is then sent in one request.
    """

    def __init__(self, content: IO[bytes]) -> None:
        self._sources, self._position = [content], 0
        head = self.read(PART)
        self._sources, self._position = [io.BytesIO(head), content], 0
        self.size = len(head) if len(head) < PART else None

    def tell(self) -> int:
        return self._position

    def read(self, size: int) -> bytes:
        data = bytearray()
        while self._sources and len(data) < size:
            block = self._sources[0].read(size - len(data))
            data += block
            if not block:
                del self._sources[0]
        self._position += len(data)
        return bytes(data)
