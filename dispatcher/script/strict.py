"""Users' shell text, made ready to run under `errexit` and `pipefail`. strict.sh has the functions that it calls.

Under `pipefail`, `if zcat big | grep -q word` comes out false when grep has seen enough, and no trap can undo that. So
each writer of a pipeline is put in a subshell that succeeds if its reader has left.
"""

from __future__ import annotations

import functools
import re

from dispatcher.script import syntax

_TELL_OF_THEIR_SHELL = ("jobs", "trap", "times")  # In a subshell they would have nothing to say.
_HANDS_ON_FUNCTIONS = re.compile(r"\b(export|declare|typeset) +-\w*f")  # To a shell that lacks ours.


@functools.lru_cache(maxsize=256)
def command(text: str) -> str:
    """A task's command. One that has a single part stays as it is."""
    try:
        is_single = len(syntax.commands_in(text)) < 2
    except syntax.UnclearError:
        is_single = False
    return text if is_single else f"_dp_be_strict; {_rewritten(text)}"


def lines(text: str) -> str:
    """Of a script, whose last line may be a test that comes out false."""
    return f"_dp_be_strict; {_rewritten(text)}\n\n:"


def _rewritten(text: str) -> str:
    try:
        commands = syntax.commands_in(text)
    except syntax.UnclearError:
        return text
    insertions = []
    for start, end, name, followed_by in commands:
        if followed_by in ("|", "|&") and name not in _TELL_OF_THEIR_SHELL:
            before = " (trap '_dp_lost_its_reader $? 3>&2 2>/dev/null && exit 0' EXIT; ( "
            after = " 2>&1 ) )" if followed_by == "|&" else " ) )"
        elif name in ("source", ".") and not _HANDS_ON_FUNCTIONS.search(text):
            before, after = " { _dp_relax; ", "; _dp_end_relaxing $?; }"
        else:
            continue
        insertions += [(start, -end, before), (end, -start - len(text), after)]
    pieces, done = [], 0
    for place, _, piece in sorted(insertions):
        pieces += [text[done:place], piece]
        done = place
    return "".join(pieces) + text[done:]
