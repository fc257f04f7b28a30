"""The lines of a script's header that the user wrote."""

from __future__ import annotations

import re

from dispatcher.config import reading
from dispatcher.config.checking import Checker
from dispatcher.errors import ConfigError
from dispatcher.resources import Resources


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


def flag_lines(resources: Resources) -> list[str]:
    return [flag.replace("\r\n", "\n").rstrip("\r") for flag in resources.custom_flags]


def user_lines(resources: Resources) -> list[str]:
    return [*(template_lines(resources) or []), *flag_lines(resources)]


def check(resources: Resources, checker: Checker) -> None:
    """Raise for a template that cannot be filled in. A flag without a prefix is a command, which ends the header."""
    template_lines(resources)
    command = ""
    for flag in (line.strip() for each in flag_lines(resources) for line in each.split("\n")):
        if re.match(r"-|(SBATCH|PBS|BSUB|JSUB|PJM)\b", flag):
            checker.slip("resources.custom_flags", f"{flag!r} has no effect without its prefix, such as #SBATCH")
        elif command and re.match(r"#(SBATCH|PBS|BSUB|JSUB|PJM)\b", flag):
            checker.slip("resources.custom_flags", f"{flag!r} has no effect after the command {command!r}")
        elif not flag.startswith("#"):
            command = command or flag
    checker.finish()
