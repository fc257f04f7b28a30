"""Amazon S3, or a store that speaks its protocol."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shlex
import urllib.parse
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO, Any, ClassVar

from dargs import Argument

from dispatcher.config import plugins
from dispatcher.contexts import aws, s3_demands
from dispatcher.contexts.store import StoreContext
from dispatcher.contexts.transfer import BLOCK
from dispatcher.errors import ConfigError, RemoteError, TryLaterError
from dispatcher.model import Launch, Run
from dispatcher.script import library

_PART = 8 << 20
_PARTS_IN_FLIGHT = 3
_MOST_PARTS = 10_000
_COPIED_PART = 512 << 20  # One request copies at most 5 GB, and must answer in time.
_MOST_DELETES = 1000
_SIGNING_PROGRAMS = ("sha256sum", "od", "tr")


class S3Context(StoreContext):
    """Files go through a bucket: `remote_root` is `s3://bucket/prefix`."""

    client_programs = (*_SIGNING_PROGRAMS, "dd", "curl|python3|aws")
    copies_objects = True
    job_part_mib: ClassVar[int] = 256  # A job sends a larger file in parts of this size.

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        root = re.fullmatch(r"s3://([A-Za-z0-9][\w.-]+)(?:/([^\x00-\x1f]*))?", self.remote_root or "", re.A)
        parts = [part for part in (root[2] or "").split("/") if part] if root else []
        if root is None or {".", ".."} & set(parts):
            raise ConfigError(f"remote_root: S3Context needs s3://bucket/prefix, got {self.remote_root!r}")
        self.bucket, self.prefix = root[1], "".join(f"{part}/" for part in parts)
        self._demands = s3_demands.Demands(self.remote_profile)
        self.connection = aws.Connection(self.remote_profile, self._demands.amend)
        self._has_versions = False  # A deletion shows it, by leaving a marker.

    @classmethod
    def profile_fields(cls) -> list[Argument]:
        return [*aws.profile_fields(), *s3_demands.profile_fields()]

    @property
    def address(self) -> str:
        return f"s3://{self.bucket}/{self.prefix}".rstrip("/")

    def close(self) -> None:
        self.connection.close()

    def _call(self, operation: str, **arguments: Any) -> Any:
        try:
            return self.connection.call("s3", operation, Bucket=self.bucket, **arguments)
        except aws.RefusedError as error:
            if error.code == "NoSuchUpload":  # As when the reply to a first request to complete it was lost.
                raise TryLaterError(f"{self.address}: {error}") from None
            advice = self._demands.advice_on(error, operation, arguments, self._try)
            raise aws.RefusedError(f"{self.address}: {error.words}", error.code, advice) from None

    def _try(self, operation: str, **arguments: Any) -> Any:
        """The reply, or None after any error."""
        with contextlib.suppress(RemoteError):
            return self.connection.call("s3", operation, Bucket=self.bucket, **arguments)
        return None

    def prepare(self, run: Run, manifest: bytes) -> None:
        # The SDK follows a bucket to another region, but the jobs' client does not.
        reply = self._call("list_objects_v2", Prefix=self.prefix + run.id, MaxKeys=1)
        actual = reply["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region")
        if actual and actual != self._place[1]:
            raise RemoteError(f"{self.address} is in {actual}, not {self._place[1]}: set remote_profile.region to that")
        super().prepare(run, manifest)

    def put_object(self, key: str, content: IO[bytes]) -> None:
        self._upload(key, content, _PART)

    def put_sized(self, key: str, content: IO[bytes], size: int) -> None:
        if size < _PART:  # The transfer manager's threads would double what a small object costs the driver.
            self._call("put_object", Key=self.prefix + key, Body=content.read())
        else:
            self._upload(key, content, max(_PART, size // _MOST_PARTS + 1))

    def _upload(self, key: str, content: IO[bytes], part: int) -> None:
        self._call("upload_fileobj", Key=self.prefix + key, Fileobj=content, Config=_in_parts(part, _PARTS_IN_FLIGHT))

    def copy_object(self, source: str, target: str, version: str | None = None) -> str | None:
        try:
            self._call(
                "copy",
                CopySource={"Bucket": self.bucket, "Key": self.prefix + source},
                Key=self.prefix + target,
                ExtraArgs={"CopySourceIfMatch": f'"{version}"'} if version else {},
                Config=_in_parts(_COPIED_PART, self.parallel_requests),
            )
            return str(self._call("head_object", Key=self.prefix + target)["ETag"]).strip('"')
        except aws.RefusedError as error:
            if error.code not in ("404", "NoSuchKey", "412", "PreconditionFailed"):
                raise
            return None

    def create_object(self, key: str, content: bytes) -> None:
        try:
            self._call("put_object", Key=self.prefix + key, Body=content, IfNoneMatch="*")
        except aws.RefusedError as error:
            if error.code != "PreconditionFailed":
                raise

    def get_object(self, key: str, offset: int = 0) -> Iterable[bytes] | None:
        try:
            reply = self._call("get_object", Key=self.prefix + key, **{"Range": f"bytes={offset}-"} if offset else {})
        except aws.RefusedError as error:
            if error.code not in ("NoSuchKey", "InvalidRange"):
                raise
            return None if error.code == "NoSuchKey" else ()
        return self._blocks(self.prefix + key, offset, reply)

    def _blocks(self, key: str, offset: int, reply: Any) -> Iterator[bytes]:
        """A stream that breaks goes on from where it was, in the same version of the object."""
        idle_breaks = 0
        while True:
            try:
                with contextlib.closing(reply["Body"]), self.connection.errors("s3", "get_object"):
                    for block in reply["Body"].iter_chunks(BLOCK):
                        offset, idle_breaks = offset + len(block), 0
                        yield block
                return
            except TryLaterError as error:
                idle_breaks += 1
                if idle_breaks >= aws.ATTEMPTS or "ETag" not in reply:
                    raise
                try:
                    reply = self._call("get_object", Key=key, Range=f"bytes={offset}-", IfMatch=reply["ETag"])
                except aws.RefusedError:  # It has been replaced, so it must be read from its start.
                    raise error from None

    def list_objects(self, prefix: str) -> Iterator[tuple[str, int]]:
        more: dict[str, str] = {}
        while True:
            page = self._call("list_objects_v2", Prefix=self.prefix + prefix, **more)
            yield from ((each["Key"][len(self.prefix) :], each["Size"]) for each in page.get("Contents", ()))
            if not page.get("IsTruncated"):
                return
            more = {"ContinuationToken": page["NextContinuationToken"]}

    def delete_objects(self, keys: Sequence[str]) -> None:
        self._delete([{"Key": self.prefix + key} for key in keys], "s3:DeleteObject")

    def _delete(self, objects: list[dict[str, str]], permission: str) -> None:
        for start in range(0, len(objects), _MOST_DELETES):
            reply = self._call("delete_objects", Delete={"Objects": objects[start : start + _MOST_DELETES]})
            if any(each.get("DeleteMarker") for each in reply.get("Deleted", ())):
                self._has_versions = True
            for error in reply.get("Errors", ()):  # They come with HTTP 200.
                message = f"cannot delete s3://{self.bucket}/{error.get('Key')}: {error.get('Message')}"
                if error.get("Code") in ("InternalError", "SlowDown"):
                    raise TryLaterError(message)
                is_locked = re.search("object lock|WORM", error.get("Message", ""), re.I)
                raise RemoteError(message if is_locked else f"{message} (this takes the permission {permission})")

    def keeps_old_versions(self, key: str) -> bool:
        return self._call("head_object", Key=self.prefix + key).get("VersionId", "null") not in ("null", "")

    def delete_old_versions(self, prefix: str) -> None:
        if not self._has_versions:  # Any other bucket must not need the permissions.
            return
        old, markers, more = [], [], dict[str, str]()
        while True:
            page = self._call("list_object_versions", Prefix=self.prefix + prefix, **more)
            old += [_version(each) for each in page.get("Versions", ()) if not each["IsLatest"]]
            markers += [_version(each) for each in page.get("DeleteMarkers", ())]
            if not page.get("IsTruncated"):
                break
            more = {name: page[f"Next{name}"] for name in ("KeyMarker", "VersionIdMarker") if page.get(f"Next{name}")}
        # In this order: without its marker, a version that could not be deleted would be current again.
        for versions in (old, markers):
            self._delete(versions, "s3:DeleteObjectVersion")

    def site_notes(self) -> list[str]:
        return [*self._about_aborting(), *self._about_old_versions()]

    def _about_aborting(self) -> list[str]:
        key = f"{self.prefix}dcheck{os.urandom(4).hex()}"
        upload = self._call("create_multipart_upload", Key=key)["UploadId"]
        try:
            self._call("abort_multipart_upload", Key=key, UploadId=upload)
        except aws.RefusedError as error:
            return [f"the parts of an upload that fails would stay, and be paid for: {error}"]
        return []

    @functools.cached_property
    def _place(self) -> tuple[str, str]:
        url, region = self.connection.locate("s3")
        return url, "us-east-1" if region == "aws-global" else region

    def short_bootstrap(self, launch: Launch) -> str:
        """For a command with even less room. It needs curl, and a container's role or keys in the environment."""
        return self._bootstrap(launch, (*_SIGNING_PROGRAMS, "curl"), self._client("http.sh", "s3_read.sh"))

    def fetch_script(self) -> str:
        return self._client("http.sh", "http_python.sh", "s3_read.sh", "s3_anywhere.sh")

    def _client(self, *files: str) -> str:
        url, region = urllib.parse.urlsplit(self._place[0]), self._place[1]
        host, path = url.netloc, f"{url.path.rstrip('/')}/{self.bucket}"
        # AWS prefers the bucket in the host name, where its certificate allows no dot.
        if re.fullmatch(r"s3[\w.-]*\.amazonaws\.com(\.cn)?", host) and re.fullmatch(r"[a-z0-9-]+", self.bucket):
            host, path = f"{self.bucket}.{host}", ""
        path += "/" + urllib.parse.quote(self.prefix)
        settings = {
            "scheme": url.scheme,
            "host": host,
            "path": path,
            "region": region,
            "bucket": self.bucket,
            "prefix": self.prefix,
            **self._demands.for_reading,
        }
        lines = "\n".join(map(library.load, files)).splitlines()
        return "\n".join([_assignments(settings), *(line.strip() for line in lines)])  # It must fit in a job's command.

    def client_script(self) -> str:
        settings = {"part_mib": str(self.job_part_mib), **self._demands.for_writing}
        return "\n".join([self.fetch_script(), _assignments(settings), library.load("s3_write.sh")])


def _version(listed: Mapping[str, Any]) -> dict[str, str]:
    return {"Key": listed["Key"], "VersionId": listed["VersionId"]}


def _assignments(settings: Mapping[str, str]) -> str:
    return " ".join(f"_s3_{key}={shlex.quote(value)}" for key, value in settings.items())


def _in_parts(size: int, at_once: int) -> Any:
    config = plugins.require("boto3.s3.transfer", "aws").TransferConfig(
        multipart_threshold=size,
        multipart_chunksize=size,
        max_concurrency=at_once,
        preferred_transfer_client="classic",  # The other one goes round the client, and its settings.
    )
    config.max_in_memory_upload_chunks = at_once
    return config
