"""What a bucket may demand of each request: encryption headers, a checksum, and a payer."""

from __future__ import annotations

import base64
import functools
import hashlib
import re
from collections.abc import Callable, Mapping
from typing import IO, Any

from dargs import Argument

from dispatcher.config.checking import Option, one_of
from dispatcher.contexts import aws
from dispatcher.contexts.transfer import BLOCK
from dispatcher.errors import ConfigError

_ENCRYPTIONS = ("AES256", "aws:kms", "aws:kms:dsse")
_WRITES = ("put_object", "upload_fileobj", "create_multipart_upload")
_IF_A_KEY_IS_DEMANDED = "if a policy demands a certain key, set remote_profile.server_side_encryption and kms_key_id"


def _kms_key(value: str) -> None:
    if not re.fullmatch(r"[\w:/-]+", value, re.A):
        raise ValueError(f"expected a key's ARN, id or alias, got {value!r}")


def profile_fields() -> list[Argument]:
    return [
        Option(
            "server_side_encryption",
            str,
            None,
            "Sent with each new object, for a bucket whose policy demands it: `AES256`, `aws:kms` or `aws:kms:dsse`.",
            check=one_of(*_ENCRYPTIONS),
        ),
        Option("kms_key_id", str, None, "The key to name with `aws:kms`, as that policy spells it.", check=_kms_key),
        Option("requester_pays", bool, False, "Agree to pay for the requests to a bucket with Requester Pays."),
    ]


class Demands:
    """For the driver's requests and the job's alike."""

    def __init__(self, profile: Mapping[str, Any]) -> None:
        self._encryption: str = profile["server_side_encryption"] or ""
        self._key: str = profile["kms_key_id"] or ""
        self._payer = "requester" if profile["requester_pays"] else ""
        if self._key and not self._encryption.startswith("aws:kms"):
            raise ConfigError("remote_profile.kms_key_id needs server_side_encryption to be aws:kms or aws:kms:dsse")

    def amend(self, params: dict[str, Any], model: Any, **_: object) -> None:
        """Fill in those fields that this kind of request has. S3 refuses the encryption headers on any other."""
        defaults = {
            "ServerSideEncryption": self._encryption,
            "SSEKMSKeyId": self._key,
            "RequestPayer": self._payer,
            # To copy tags or annotations, such as a malware scan leaves, would take further permissions.
            "TaggingDirective": "REPLACE",
            "AnnotationDirective": "EXCLUDE",
        }
        for name, value in defaults.items():
            if value and name in model.input_shape.members:
                params.setdefault(name, value)
        if "Body" in params:  # For Object Lock. It is the one checksum that every S3-compatible store knows.
            params["ContentMD5"] = _md5(params["Body"])

    def advice_on(
        self, error: aws.RefusedError, operation: str, arguments: Mapping[str, Any], try_out: Callable[..., Any]
    ) -> str:
        """A denial does not say what the request lacked, so each thing is tried. No object comes of that."""
        if not error.is_denial:
            return error.advice
        if operation == "list_objects_v2" and not self._payer:
            if try_out(operation, Prefix=arguments["Prefix"], MaxKeys=1, RequestPayer="requester"):
                return "the bucket has Requester Pays: set remote_profile.requester_pays"
        elif operation in _WRITES and not _may_begin(try_out, arguments["Key"]):
            for kind in _ENCRYPTIONS:
                if _may_begin(try_out, arguments["Key"], ServerSideEncryption=kind):
                    return f"a policy demands a header: set remote_profile.server_side_encryption to {kind}"
            return f"{_IF_A_KEY_IS_DEMANDED}; otherwise {error.advice}"
        return error.advice

    @property
    def for_reading(self) -> dict[str, str]:
        """Settings of the job's client."""
        return {"payer": self._payer}

    @property
    def for_writing(self) -> dict[str, str]:
        return {"encryption": self._encryption, "kms_key": self._key}


def _may_begin(try_out: Callable[..., Any], key: str, **fields: str) -> bool:
    if upload := try_out("create_multipart_upload", Key=key, **fields):
        try_out("abort_multipart_upload", Key=key, UploadId=upload["UploadId"])
    return bool(upload)


def _md5(body: bytes | IO[bytes]) -> str:
    digest = hashlib.md5(usedforsecurity=False)
    if isinstance(body, bytes):
        digest.update(body)
    else:
        for block in iter(functools.partial(body.read, BLOCK), b""):
            digest.update(block)
        body.seek(0)
    return base64.b64encode(digest.digest()).decode()
