"""Users' shell text, made ready to fail when a part of it fails. strict.sh has the functions that it calls.

`errexit` hears lines. `pipefail` will not do for pipelines: under it `if zcat big | grep -q word` comes out false when
grep has seen enough. So a check of the writers' statuses is put after each pipeline, which itself stays as it is.
"""

from __future__ import annotations

import functools
import re
import urllib.parse
from collections.abc import Iterator, Sequence

from dispatcher.script import syntax
from dispatcher.script.syntax import Command

_HANDS_ON_FUNCTIONS = re.compile(r"\b(export|declare|typeset) +-\w*f")  # To a shell that lacks ours.
_MAY_LEAVE_EARLY = re.compile(
    r"\b(head|read|cmp)\b|grep\b.* -(\w*[qml]|-quiet|-max)|\bsed\b.*[\d;/ ]q\b|\bexit\b", re.S
)
_LONGEST_NAME = 60


@functools.lru_cache(maxsize=256)
def command(text: str) -> str:
    """A task's command. One that has a single part stays as it is."""
    try:
        commands = syntax.scan(text).commands
        is_single, has_background = len(commands) < 2, any(each.followed_by == "&" for each in commands)
    except syntax.UnclearError:
        is_single = has_background = False
    if is_single:
        return text
    return f"_dp_be_strict; {_rewritten(text)}" + ("\n\n_dp_hear_the_background $?" if has_background else "")


def lines(text: str) -> str:
    """Of a script, whose last line may be a test that comes out false."""
    return f"_dp_be_strict; {_rewritten(text)}\n\n:"


def _rewritten(text: str) -> str:
    try:
        found = syntax.scan(text)
    except syntax.UnclearError:
        return f"_dp_use_pipefail; {text}"
    # Nobody hears how `<(...)` ends, so it must not stop half way.
    insertions = [(start, -len(text) - 1, "set +e; ") for start in found.process_substitutions]
    for start, end, before, after in _wrappings(text, found):
        insertions += [(start, -end, before), (end, -start - 2 * len(text), after)]
    pieces, done = [], 0
    for place, _, piece in sorted(insertions):
        pieces += [text[done:place], piece]
        done = place
    return "".join(pieces) + text[done:]


def _wrappings(text: str, found: syntax.Scan) -> Iterator[tuple[int, int, str, str]]:
    """From where to where, and with what before and after."""
    for pipeline in found.pipelines:
        if not _is_seen_to(pipeline, text, found.commands):
            writers = " ".join(_described(pipeline[number:], text) for number in range(len(pipeline) - 1))
            # In a shell that lacks our functions, this only hands the status on.
            check = f'; eval "${{_dp_piped-(exit $?) #}}" {writers}; }}'
            yield pipeline[0].start, pipeline[-1].end, " { ", check
    for each in found.commands if not _HANDS_ON_FUNCTIONS.search(text) else ():
        if each.name in ("source", "."):
            yield each.start, each.end, " { _dp_relax; ", "; _dp_end_relaxing $?; }"


def _is_seen_to(pipeline: Sequence[Command], text: str, commands: Sequence[Command]) -> bool:
    """Whether the text itself goes on to read the pipeline's statuses, or may kill it by `$!`."""
    last = pipeline[-1]
    if last.followed_by == "&":
        return re.search(r"\bkill\b", text) is not None
    following = min((each.end for each in commands if each.start >= last.end), default=0)
    return "PIPESTATUS" in text[last.end : following]


def _described(writer_and_readers: Sequence[Command], text: str) -> str:
    """One plain word: 1 if a reader may leave before the writer is through, and the writer's text."""
    writer, reader, *_ = writer_and_readers
    may_leave = _MAY_LEAVE_EARLY.search(text, reader.start, writer_and_readers[-1].end)
    name = text[writer.start : writer.end][:_LONGEST_NAME]
    return f"{int(bool(may_leave))}{urllib.parse.quote(name, errors='surrogateescape')}"
