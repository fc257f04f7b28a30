"""What a job's events say of the starts of its tasks."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dispatcher.record.last_words import Words
from dispatcher.script.layout import TaskEnd

_SUCCESS = struct.Struct("<?ddII")  # Whether there is one, its start, its end, its step and its count of outputs.
_MOST = 1 << 22  # A number or a count that is larger comes from a garbled line.


class Attempt(NamedTuple):
    start: float
    end: float | None = None
    result: TaskEnd | None = None
    code: int = 0
    step: int = 0
    detail: str = ""
    output_count: int = 0  # Of its output files, if it has folders or wildcards among them.
    saved: bool = False  # It changed the task's checkpoint files.
    words: Words | None = None


@dataclass(slots=True, eq=False)
class Attempts(Mapping[int, Attempt]):
    """The latest of each task, by its number. Nearly all are plain successes, which take a tenth of the room packed."""

    successes: bytearray = field(default_factory=bytearray)
    others: dict[int, Attempt] = field(default_factory=dict)

    def __setitem__(self, number: int, attempt: Attempt) -> None:
        start, end, result, code, step, detail, output_count, saved, words = attempt
        is_plain = result is TaskEnd.OK and not (code or detail or saved or words)
        place = number * _SUCCESS.size
        if is_plain and 0 <= number < _MOST and 0 <= step < _MOST and 0 <= output_count < _MOST:
            if place >= len(self.successes):
                self.successes += bytes(place + _SUCCESS.size - len(self.successes))
            _SUCCESS.pack_into(self.successes, place, True, start, end, step, output_count)
            self.others.pop(number, None)
        else:
            if 0 <= place < len(self.successes):
                self.successes[place] = False
            self.others[number] = attempt

    def get(self, number: int, default: Any = None) -> Any:
        place = number * _SUCCESS.size
        if not (0 <= place < len(self.successes) and self.successes[place]):
            return self.others.get(number, default)
        _, start, end, step, output_count = _SUCCESS.unpack_from(self.successes, place)
        return Attempt(start, end, TaskEnd.OK, 0, step, "", output_count)

    def __getitem__(self, number: int) -> Attempt:
        attempt: Attempt | None = self.get(number)
        if attempt is None:
            raise KeyError(number)
        return attempt

    def __iter__(self) -> Iterator[int]:
        yield from (number for number, is_set in enumerate(self.successes[:: _SUCCESS.size]) if is_set)
        yield from self.others

    def __len__(self) -> int:
        return self.successes[:: _SUCCESS.size].count(True) + len(self.others)

    def __bool__(self) -> bool:
        return bool(self.successes or self.others)
