"""Numbers that tasks printed."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

_NUMBER = rb"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:[eEdD][-+]?\d+)?|(?i:nan|inf(?:inity)?)\b)"
_COLOUR = re.compile(rb"\x1b\[[0-9;]*m")


def names_in(text: bytes) -> list[str]:
    """Those that have a value there, in order."""
    candidates = re.findall(rb"(?<![\w./-])([A-Za-z_][\w./-]{0,39})['\"]?[ \t]*[=:]", _COLOUR.sub(b"", text))
    names = [each.decode() for each in dict.fromkeys(candidates)][:100]
    return [name for name, value in last_values(text, names).items() if value is not None]


def last_values_in(pieces: Iterable[bytes], names: Sequence[str]) -> dict[str, float | None]:
    values: dict[str, float | None] = dict.fromkeys(names)
    for text in _whole_lines(pieces):
        values.update((name, value) for name, value in last_values(text, names).items() if value is not None)
    return values


def _whole_lines(pieces: Iterable[bytes]) -> Iterator[bytes]:
    begun: list[bytes] = []
    for piece in pieces:
        if end := max(piece.rfind(b"\n"), piece.rfind(b"\r")) + 1:
            yield b"".join([*begun, piece[:end]])
            begun.clear()
        begun.append(piece[end:])
    yield b"".join(begun)


def last_values(text: bytes, names: Sequence[str]) -> dict[str, float | None]:
    """The last `NAME=value` or `NAME: value` of each name. `loss` is not `val_loss`, nor `train/loss`."""
    text = _COLOUR.sub(b"", text).replace("\N{MINUS SIGN}".encode(), b"-")
    values: dict[str, float | None] = {}
    for name in names:
        # Not the start of a date, a time, a version, a hex word or a number with separators.
        whole = rb"(?![\d_]|[.:,/-]\d|[a-fA-FxX][0-9a-fA-F])"
        pattern = rb"(?<![\w./-])%b['\"]?[ \t]*[=:][ \t]*['\"]?(%b)%b" % (
            re.escape(name.encode()),
            _NUMBER,
            whole,
        )
        last = deque(re.finditer(pattern, text), maxlen=1)
        values[name] = _number(last[0][1].decode()) if last else None
    return values


def _number(text: str) -> float:
    return int(text) if re.fullmatch(r"[-+]?\d{1,18}", text) else float(text.lower().replace("d", "e"))
