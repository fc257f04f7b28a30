"""Reading the lines that a job's script wrote. docs/formats.md describes them."""

from __future__ import annotations

import contextlib

from dispatcher.record import converter, values
from dispatcher.record.entries import events
from dispatcher.record.entries.events import AnyEvent
from dispatcher.record.last_words import Words
from dispatcher.script.layout import NAME_SEPARATOR, ScriptEnd, TaskEnd


def whole_lines(data: bytes) -> bytes:
    """The part that is safe to consume. NFS can show NULs where an append has not landed yet."""
    data = data.partition(b"\0")[0]
    return data[: data.rfind(b"\n") + 1]


def parse(text: str) -> list[AnyEvent]:
    found = []
    for line in converter.in_todays_words(text).split("\n"):
        # A full disk can leave half a line. Tags make up for what it would have said.
        with contextlib.suppress(ValueError):
            stamp, word, rest = line.split(" ", 2)
            found.append(_event(float(stamp.replace(",", ".")), word, rest))  # Bash writes it as the locale has it.
    return found


def _event(time: float, word: str, rest: str) -> AnyEvent:
    match word:
        case "start":
            number, _, host = rest.partition(" ")
            return events.Start(time, int(number), host)
        case "end":
            number, code, step, how, *more = rest.split(" ", 4)
            result, detail = TaskEnd(how), "".join(more)
            if result is TaskEnd.OK:
                return events.End(time, int(number), result, int(code), int(step), "", int(detail or 0))
            return events.End(time, int(number), result, int(code), int(step), detail, 0)
        case "kept":
            return events.Kept(time, int(rest))
        case "take":
            number, home, position = rest.split(" ")
            return events.Take(time, int(number), home, int(position))
        case "wrote":
            number, _, names = rest.partition(" ")
            files = [each.partition(" ") for each in names.split(NAME_SEPARATOR)[1:]]
            created = tuple(path for changed, _, path in files if changed.startswith("+"))
            return events.Wrote(time, int(number), {path: float(changed) for changed, _, path in files}, created)
        case "saved":
            number, answer = rest.split(" ")
            return events.Saved(time, int(number), answer == "1")
        case "whole":
            return events.Whole(time, int(rest))
        case "said":
            number, stream, is_cut, text = rest.split(" ", 3)
            return events.Said(time, int(number), Words.from_event(stream, is_cut == "1", text))
        case "step":
            return events.Step(time, int(rest))
        case "spoilt":
            return events.Spoilt(time, int(rest.partition(" ")[0]))
        case "unit":
            return events.Unit(time, *map(int, rest.split(" ")))
        case "begin":
            job_id, _, host = rest.rpartition(" ")
            return events.Begin(time, job_id, host)
        case "replicas":
            return events.Replicas(time, int(rest))
        case "disk":
            return events.Disk(time)
        case "alive":
            return events.Alive(time)
        case "warn":
            return events.Warn(time, rest)
        case "lacks":
            return events.Lacks(time, rest)
        case "sick":
            return events.Sick(time, rest)
        case "append":
            return events.Append(time, rest)
        case "unstored":
            count, size, names = rest.split(" ", 2)
            return events.Unstored(time, values.Unstored(int(count), int(size), tuple(names.split(NAME_SEPARATOR)[1:])))
        case "expired":
            return events.Expired(time)
        case "exit":
            how, status = rest.split(" ")
            return events.Exit(time, ScriptEnd(how), int(status))
    raise ValueError(word)
