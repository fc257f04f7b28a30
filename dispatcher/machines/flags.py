"""What the user's own directives say, so that generated ones can give way to them."""

from __future__ import annotations

import itertools
import re
import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING

from dispatcher.machines.base import JobVariables
from dispatcher.script.header import in_effect, user_lines

if TYPE_CHECKING:
    from dispatcher.resources import Resources


class UserFlags:
    """The options in `custom_flags` and the header template.

    Schedulers differ on whether the first or the last of two equal options counts, and some
    merge or refuse them. A plug-in therefore leaves out each line whose option the user gives.
    """

    def __init__(
        self,
        resources: Resources,
        prefix: str,
        getopt: bool = False,
        generated: Sequence[str] = (),
    ) -> None:
        """With `getopt`, whatever follows a single letter is its value, as in `-Dfolder`.

        `generated` has lines that stand before the user's, and count too.
        """
        self._getopt = getopt
        self._options: list[tuple[str, str]] = []
        for line in in_effect([*generated, *user_lines(resources)], prefix) if prefix else ():
            if line.startswith(prefix):
                for word, following in itertools.pairwise([*_words(line[len(prefix) :]), ""]):
                    if word.startswith("-"):
                        self._options.append((word, "" if following.startswith("-") else following))

    def values(self, *names: str) -> list[str]:
        """The value of each use of these options; "" for one without."""
        found = []
        for word, following in self._options:
            for name in names:
                if word == name:
                    found.append(following)
                elif word.startswith(f"{name}="):
                    found.append(word[len(name) + 1 :])
                elif len(name) == 2 and word.startswith(name) and self._is_value(word[2:]):
                    found.append(word[2:])
        return found

    def _is_value(self, rest: str) -> bool:
        """`-lwalltime=1:00` and `-J1-4` are options with values, while `-ext` and `-Jd` are other options."""
        return self._getopt or not rest.replace("_", "").isalpha()

    def long_names(self) -> set[str]:
        return {word.partition("=")[0] for word, _ in self._options if word.startswith("--")}

    def has(self, *names: str) -> bool:
        return bool(self.values(*names))

    def value(self, *names: str) -> str:
        return next(reversed(self.values(*names)), "")

    def mentions(self, pattern: str, *names: str) -> bool:
        return any(re.search(pattern, value) for value in self.values(*names))

    def sets(self, resource: str, *names: str) -> bool:
        """Whether a list such as `-l a=1,b=2` sets a resource that the pattern matches."""
        return self.mentions(rf"(?:^|,)\s*(?:{resource})=", *names)

    def seconds(self, resource: str, *names: str) -> int | None:
        """The last `[[H:]M:]S` that such a list gives to the resource."""
        found = re.findall(rf"(?:^|,)\s*{resource}=(?:(?:(\d*):)?(\d*):)?(\d+)(?=,|$)", ",".join(self.values(*names)))
        return (
            sum(int(part or 0) * unit for part, unit in zip(found[-1], (3600, 60, 1), strict=True)) if found else None
        )


def _words(text: str) -> list[str]:
    text = re.sub(r"\s#.*", "", text) if "'" not in text and '"' not in text else text
    try:
        return list(itertools.takewhile(lambda word: not word.startswith("#"), shlex.split(text)))
    except ValueError:
        return text.split()


def array_variables(job_id: str, index: str, ranges: str) -> JobVariables:
    """For a user's own array such as `4-10:2,1%3`, given the shell words for its id and an element's index."""
    spans = re.findall(r"(?:^|[,\[])\s*(\d+)(?:-(\d+)(?::([1-9]\d*))?)?", ranges)
    indices = {i for first, last, step in spans for i in range(int(first), int(last or first) + 1, int(step or 1))}
    return JobVariables(job_id, "0", f"[[ {index} == {min(indices, default=1)} ]]", index, len(indices))
