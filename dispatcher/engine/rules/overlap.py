"""Whether two tasks would write in the same place, going by the outputs that they declare."""

from __future__ import annotations

import fnmatch
import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Generic, TypeVar

from dispatcher.helpers import paths
from dispatcher.helpers.lookup import ByHead, Listing
from dispatcher.model import TaskSpec

T = TypeVar("T")

_UNDECLARED = "\0"  # No file has this name. Tasks that declare no output all have this one.
_FEW = 8  # Up to this many names in a folder are simply all tried.


def written(spec: TaskSpec, with_undeclared: bool = True) -> frozenset[str]:
    """Its outputs as patterns in the work dir. Logs do not count: every command in a folder has the same."""
    names = [name for name in spec.results if name not in (spec.outlog, spec.errlog)]
    names += [_UNDECLARED] if with_undeclared and not spec.results else []
    return frozenset(paths.join(spec.folder, "*" if name == "." else name) for name in names)


class Writers(Generic[T]):
    """Some tasks, by where they write. It is a tree of their patterns' parts, so a look-up meets few of them."""

    def __init__(self, tasks: Iterable[tuple[TaskSpec, T]] = (), with_undeclared: bool = True) -> None:
        """`with_undeclared`, tasks in one folder that declare no outputs are taken to write the same."""
        self._owners: list[T] = []
        self._children: dict[str, Writers[T]] = {}
        for spec, owner in tasks:
            for pattern in written(spec, with_undeclared):
                self.add(pattern, owner)

    def __bool__(self) -> bool:
        return bool(self._children)

    def overlapping(self, spec: TaskSpec) -> Iterator[T]:
        """An owner may come more than once."""
        for pattern in sorted(written(spec)) if self else ():
            yield from self.at(pattern)

    def at(self, pattern: str) -> Iterator[T]:
        return self._find(_parts(pattern))

    def add(self, pattern: str, owner: T) -> None:
        node = self
        for part in _parts(pattern):
            if part not in node._children:
                node._children[part] = Writers()
            node = node._children[part]
        node._owners.append(owner)

    def _find(self, parts: Sequence[str]) -> Iterator[T]:
        ahead = [(self, 0)]
        while ahead:
            node, depth = ahead.pop()
            yield from node._owners  # What is declared may be a folder, with all that is below it.
            is_below = depth >= len(parts)
            names = node._children if is_below or len(node._children) <= _FEW else node._candidates(parts[depth])
            found = [node._children[name] for name in names if is_below or _may_be_equal(parts[depth], name)]
            ahead += [(child, depth + 1) for child in reversed(found)]

    def _candidates(self, part: str) -> Iterator[str]:
        if paths.is_glob(part):
            yield from self._listing.beginning_with(paths.head_of(part))
        elif part in self._children:
            yield part
        yield from self._wildcards.for_name(paths.head_of(part))

    @functools.cached_property
    def _listing(self) -> Listing:
        return Listing(self._children)

    @functools.cached_property
    def _wildcards(self) -> ByHead[str]:
        found = ByHead[str]()
        for name in filter(paths.is_glob, self._children):
            found.add(paths.head_of(name), name)
        return found


def _parts(pattern: str) -> list[str]:
    """Up to any `**`, after which it could be anywhere."""
    parts = pattern.split("/")
    return [*parts[: parts.index("**")], "*"] if "**" in parts else parts


def _may_be_equal(one: str, other: str) -> bool:
    """Whether some name could match both. For two wildcards it goes by their beginnings and ends."""
    if _UNDECLARED in (one, other):
        return one == other
    if not paths.is_glob(one):
        return one == other or fnmatch.fnmatchcase(one, other)
    if not paths.is_glob(other):
        return fnmatch.fnmatchcase(other, one)
    (head, *_, tail), (other_head, *_, other_tail) = re.split(r"[*?\[\]]", one), re.split(r"[*?\[\]]", other)
    heads_agree = head.startswith(other_head) or other_head.startswith(head)
    return heads_agree and (tail.endswith(other_tail) or other_tail.endswith(tail))
