"""Digests of plain values."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Iterator

_compact = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def fingerprint(value: object, length: int = 20) -> str:
    """A stable digest of a JSON value. Records and tags hold these, so it must never change."""
    return hashlib.sha256(_compact(value).encode()).hexdigest()[:length]


def fingerprints_so_far(values: Iterable[object], length: int) -> Iterator[str]:
    """The `fingerprint` of the list of the first value, of the first two, and so on, reading each once."""
    begun, separator = hashlib.sha256(), "["
    for value in values:
        begun.update((separator + _compact(value)).encode())
        whole, separator = begun.copy(), ","
        whole.update(b"]")
        yield whole.hexdigest()[:length]
