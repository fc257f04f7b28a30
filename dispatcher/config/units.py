"""Durations, memory sizes and signals as people write them."""

from __future__ import annotations

import math
import re

_NUMBER = r"(\d{1,18}(?:\.\d+)?|\.\d+)"  # More digits are a slip, and could overflow.
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_TERM = re.compile(_NUMBER + r"\s*(d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s*")
_CLOCK = re.compile(r"(?:(\d{1,18})-)?(\d{1,18})(?::(\d{1,2}))?(?::(\d{1,2}))?")
_MEMORY = re.compile(_NUMBER + r"\s*([kmgt])(?:i?b|i)?")


def seconds(value: object) -> float:
    """A duration in which a bare number means seconds. Raises ValueError with the reason."""
    if isinstance(value, (int, float)) and not isinstance(value, bool):
        if not 0 <= value < math.inf:
            raise ValueError(f"{value} is not a length of time")
        return value
    text = str(value).strip().lower()
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if re.fullmatch(f"(?:{_TERM.pattern})+", text):
        return sum(float(number) * _SECONDS[unit[0]] for number, unit in _TERM.findall(text))
    clock = _CLOCK.fullmatch(text)
    if clock is None:
        raise ValueError(f"expected a length of time such as '90m', '2h' or '1-00:00:00', got {value!r}")
    if clock[1] is None and clock[4] is None:
        raise ValueError(f"{value!r} may be hours:minutes or minutes:seconds; write '{text}:00' or '0:{text}'")
    days, hours, minutes, rest = (int(part or 0) for part in clock.groups())
    return days * 86400 + hours * 3600 + minutes * 60 + rest


def walltime(value: object) -> int:
    """Whole seconds. Schedulers disagree on what a bare number means, so it needs a unit."""
    if re.fullmatch(_NUMBER, str(value).strip()):
        raise ValueError(f"{value} may be seconds, minutes or hours; write '{value}s', '{value}m' or '{value}h'")
    result = math.ceil(seconds(value))
    if not result:
        raise ValueError("must be longer than 0; leave it out for the scheduler's default")
    return result


def mebibytes(value: object) -> int:
    """Memory in MiB. As on Slurm, G and GB both mean 1024 M."""
    text = str(value).strip().lower()
    if re.fullmatch(_NUMBER, text):
        raise ValueError(f"{value} may be megabytes or gigabytes; write '{value}M' or '{value}G'")
    size = _MEMORY.fullmatch(text)
    if size is None or not float(size[1]):
        raise ValueError(f"expected an amount of memory such as '4G' or '4096MB', got {value!r}")
    return math.ceil(float(size[1]) * 1024.0 ** ("kmgt".index(size[2]) - 1))


def cache_bytes(value: object) -> int:
    """A cache's size. Nothing, or 0, turns it off."""
    if value is None or re.fullmatch(r"0+\s*([kmgt](i?b|i)?)?", str(value).strip().lower()):
        return 0
    if not re.fullmatch(_NUMBER + r"\s*([kmgt](i?b|i)?)?", str(value).strip().lower()):
        raise ValueError(f"expected a size such as '20G' or '500M', got {value!r}")
    return mebibytes(value) << 20


def clock(total: int) -> str:
    """H:MM:SS, with as many hours as it takes."""
    return f"{total // 3600:02}:{total // 60 % 60:02}:{total % 60:02}"


def brief(total: float) -> str:
    """A duration for people to read."""
    whole = round(total)
    if total < 60:
        return f"{total:.1f}s" if total < 10 and total != whole else f"{whole}s"
    if whole < 3600:
        return f"{whole // 60}m{whole % 60:02}s"
    return f"{whole // 3600}h{whole // 60 % 60:02}m"


_SIGNALS = ("USR1", "USR2", "TERM", "INT", "HUP", "QUIT", "ALRM", "XCPU", "URG", "WINCH", "CONT")


def signal_name(value: object) -> str:
    """As `kill` takes it. Numbers differ between systems."""
    name = str(value).strip().upper().removeprefix("SIG")
    if name not in _SIGNALS:
        raise ValueError(f"must be one of {', '.join(_SIGNALS)}; got {value!r}")
    return name
