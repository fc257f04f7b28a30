"""The lines of a script's header that the user wrote."""

from __future__ import annotations

import re
from collections.abc import Iterable

from dispatcher.config import reading
from dispatcher.config.checking import Checker
from dispatcher.errors import ConfigError
from dispatcher.resources import Resources

_PREFIXES = ("#$", "#CONDOR")  # And any word in capitals before an option.
_ALSO_READ = {("#SBATCH", "#PBS"), ("#SBATCH", "#BSUB")}


def template_lines(resources: Resources) -> list[str] | None:
    """The user's header template with the resources filled in, if there is one."""
    file = resources.strategy["customized_script_header_template_file"]
    if not file:
        return None
    template = reading.read_text(file)
    try:
        return template.format(**{**resources.serialize(), "group_size": resources.group_size}).strip("\n").split("\n")
    except (LookupError, ValueError, AttributeError, TypeError) as error:
        raise ConfigError(
            f"{file}: cannot fill in {error}; use keys of the resources, and double a literal brace"
        ) from None


def user_lines(resources: Resources) -> list[str]:
    return ["\n".join(template_lines(resources) or []), *resources.custom_flags]


def in_effect(entries: Iterable[str], prefix: str) -> list[str]:
    """A header's lines, with each directive as the scheduler needs it: behind its prefix, and before any command."""
    head, rest, end_of_document = list[str](), list[str](), None
    for line in "\n".join(entry.replace("\r\n", "\n").rstrip("\r") for entry in entries).split("\n"):
        is_part_of_a_command = end_of_document or (rest and rest[-1].endswith("\\"))
        if prefix and not is_part_of_a_command and (directive := _as_directive(line, prefix)):
            head.append(directive)
        else:
            (rest if rest or line.strip()[:1] not in ("", "#") else head).append(line)
        if end_of_document:
            end_of_document = None if line.strip() == end_of_document else end_of_document
        elif not line.startswith("#") and (document := re.search(r"(?<!<)<<-?\s*['\"\\]?(\w+)", line)):
            end_of_document = document[1]
    return head + rest


def _as_directive(line: str, prefix: str) -> str | None:
    """`# SBATCH` and `##SBATCH` are how people switch one off."""
    if re.match(rf"{re.escape(prefix)}[ \t]", line):
        return line
    found = re.fullmatch(rf"\s*(?:#?{re.escape(prefix[1:])}(?:\s+|(?=-))|(?=-))(\S.*)", line, re.I)
    return f"{prefix} {found[1]}" if found else None


def check(resources: Resources, prefix: str, checker: Checker) -> None:
    """Raise for a template that cannot be filled in, and for directives that could only be ignored."""
    lines = in_effect(user_lines(resources), prefix)
    for line in lines if prefix else ():
        word, _, options = line.strip().partition(" ")
        looks_like_one = word in _PREFIXES or (re.fullmatch("#[A-Z]+", word) and options.lstrip().startswith("-"))
        if looks_like_one and word != prefix and (prefix, word) not in _ALSO_READ:
            checker.slip("resources.custom_flags", f"{line!r} has no effect here, where directives begin with {prefix}")
        elif re.match(r"\s*[\u2010-\u2015\u2212]", options if word == prefix else word):
            checker.slip("resources.custom_flags", f"{line!r} has no effect with that dash: type a plain hyphen")
    checker.finish()
