"""Reading a CloudWatch Logs stream."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from dispatcher.contexts import aws

_TAIL_EVENTS = 100
_TAIL_PAGES = 5


class Cursor(NamedTuple):
    """A place in a stream. A token lasts only a day, so the place is also known by the last event's time."""

    group: str
    stream: str
    token: str = ""
    time: int = 0  # Of the last event that was handed out,
    given: int = 0  # and how many of that time were.
    start: int = 0  # The time from which the token's listing began.
    repeats: int = 0  # Events of that time that the listing has yet to repeat.

    def dump(self) -> str:
        return json.dumps(self)

    @classmethod
    def load(cls, text: str) -> Cursor:
        return cls(*json.loads(text))


def read(connection: aws.Connection, at: Cursor) -> tuple[bytes, Cursor]:
    """One page, and the next place. A page may be empty before the end; only at the end is the place the same."""
    place = {**({"nextToken": at.token} if at.token else {}), **({"startTime": at.start} if at.start else {})}
    try:
        page = _page(connection, at, startFromHead=True, **place)
    except aws.RefusedError as error:
        if error.code != "InvalidParameterException" or not at.token:
            raise
        return read(connection, at._replace(token="", start=at.time, repeats=at.given))
    if page is None:
        return b"", at
    events, time, given = page["events"][at.repeats :], at.time, at.given
    for event in events:
        time, given = event["timestamp"], given + 1 if event["timestamp"] == time else 1
    repeats = max(0, at.repeats - len(page["events"]))
    return _text(events), at._replace(token=page["nextForwardToken"], time=time, given=given, repeats=repeats)


def tail(connection: aws.Connection, at: Cursor) -> bytes:
    """The last lines, without reading all that comes before them."""
    place: dict[str, str] = {}
    for _ in range(_TAIL_PAGES):
        page = _page(connection, at, startFromHead=False, limit=_TAIL_EVENTS, **place)
        if page is None or page["events"] or page["nextBackwardToken"] == place.get("nextToken"):
            return _text(page["events"] if page else ())
        place = {"nextToken": page["nextBackwardToken"]}
    return b""


def find_stream(connection: aws.Connection, group: str, prefix: str) -> str | None:
    """The last stream whose name begins like this."""
    reply = _ask(connection, "describe_log_streams", logGroupName=group, logStreamNamePrefix=prefix) or {}
    return max((each["logStreamName"] for each in reply.get("logStreams", ())), default=None)


def _page(connection: aws.Connection, at: Cursor, **arguments: Any) -> Any:
    return _ask(connection, "get_log_events", logGroupName=at.group, logStreamName=at.stream, **arguments)


def _ask(connection: aws.Connection, operation: str, **arguments: Any) -> Any:
    try:
        return connection.call("logs", operation, **arguments)
    except aws.RefusedError as error:
        if error.code != "ResourceNotFoundException":  # A stream is named before it exists.
            raise
        return None


def _text(events: Iterable[Mapping[str, Any]]) -> bytes:
    return "".join(event["message"] + "\n" for event in events).encode(errors="replace")
