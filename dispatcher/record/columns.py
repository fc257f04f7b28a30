"""Many objects of one type as columns of plain values, which load many times faster than the objects one by one.

It goes by the type hints alone, so a new field needs nothing here. A value that many of them share is written once.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
import types
import typing
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

Table = Sequence[Any]

_SAMPLE = 1000
_SHORT = 4
_PIECE = 10_000  # So many values are encoded at a time.


@functools.cache
def fields_of(kind: type) -> dict[str, Any]:
    return typing.get_type_hints(kind)


def shape_of(kind: type) -> str:
    """The names and types of all fields within it, in order. Columns can be read only into the shape that they had."""
    hints: list[Any] = [kind]
    lines = [f"in pieces of {_PIECE}"]
    for hint in hints:
        fields = fields_of(hint) if _is_dataclass(hint) or _is_named_tuple(hint) else {}
        lines.append(f"{hint} {fields}")
        hints += [each for each in dict.fromkeys((*fields.values(), *typing.get_args(hint))) if each not in hints]
    return "\n".join(lines)


def _is_named_tuple(hint: Any) -> bool:
    return isinstance(hint, type) and issubclass(hint, tuple) and hasattr(hint, "_fields")


def _is_dataclass(hint: Any) -> bool:
    return dataclasses.is_dataclass(hint)


def _is_of_any_length(hint: Any) -> bool:
    origin = typing.get_origin(hint)
    return origin in (list, set) or (origin is tuple and typing.get_args(hint)[-1] is ...)


def _without_none(hint: Any) -> Any:
    """The X of `X | None`, or None for any other hint."""
    is_union = typing.get_origin(hint) in (types.UnionType, typing.Union)
    return typing.get_args(hint)[0] if is_union else None


def _seem_distinct(hint: Any, values: Table) -> bool:
    """Going by a sample, unless a value is so long that writing it twice would matter."""
    if _is_of_any_length(hint) and max(map(len, values)) > _SHORT:
        return False
    sample = values[:: len(values) // _SAMPLE + 1]
    return len(set(map(id, sample))) == len(sample)


def _field_that_gives(keys: Table, kind: Any, items: Table) -> str:
    """Most dicts are indexes, whose keys need not be written."""
    names = fields_of(kind) if _is_dataclass(kind) else ()
    return next((name for name in names if all(map(operator.eq, map(operator.attrgetter(name), items), keys))), "")


class Writer:
    """Objects of the kinds in `positions` may refer to each other in circles. A reference is written as a position."""

    def __init__(self, positions: Mapping[type, Mapping[Any, int]]) -> None:
        self._positions = positions

    def fields(self, kind: type, objects: Table) -> Iterator[Table]:
        previous: Table | None = None
        for name, hint in fields_of(kind).items():
            values = list(map(operator.attrgetter(name), objects))
            is_repeat = previous is not None and all(map(operator.is_, values, previous))
            yield [is_repeat]
            yield from () if is_repeat else self.column(hint, values)
            previous = values

    def column(self, hint: Any, values: Table) -> Iterator[Table]:
        if hint in self._positions:
            yield list(map(self._positions[hint].__getitem__, values))
        elif all(map(operator.is_, values, itertools.islice(values, 1, None))):
            yield []
            yield from self._distinct(hint, values[:1])
        elif _seem_distinct(hint, values):
            yield []
            yield from self._distinct(hint, values)
        else:
            distinct = dict(zip(map(id, values), values, strict=True))
            yield list(map(dict(zip(distinct, itertools.count())).__getitem__, map(id, values)))
            values = list(distinct.values())
            del distinct
            yield from self._distinct(hint, values)

    def _distinct(self, hint: Any, values: Table) -> Iterator[Table]:
        origin, arguments = typing.get_origin(hint), typing.get_args(hint)
        if inner := _without_none(hint):
            yield [value is not None for value in values]
            yield from self.column(inner, [value for value in values if value is not None])
        elif _is_of_any_length(hint):
            yield list(map(len, values))
            yield from self.column(arguments[0], list(itertools.chain.from_iterable(values)))
        elif origin is dict:
            yield list(map(len, values))
            keys, items = [key for value in values for key in value], [each for v in values for each in v.values()]
            yield from self.column(arguments[1], items)
            field = _field_that_gives(keys, arguments[1], items) if arguments[0] is str else ""
            yield [field]
            yield from () if field else self.column(arguments[0], keys)
        elif origin is tuple or _is_named_tuple(hint):
            yield [len(values)]
            for position, inner in enumerate(arguments or fields_of(hint).values()):
                yield from self.column(inner, list(map(operator.itemgetter(position), values)))
        elif _is_dataclass(hint):
            yield [len(values)]
            yield from self.fields(hint, values)
        else:
            starts = range(0, len(values), _PIECE)
            yield [len(starts)]
            yield from (values[start : start + _PIECE] for start in starts)


@dataclasses.dataclass
class _Same(Sequence[Any]):
    """Most columns hold one value throughout."""

    value: Any
    length: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, position: Any) -> Any:
        return self.value

    def __iter__(self) -> Iterator[Any]:
        return itertools.repeat(self.value, self.length)


class Reader:
    def __init__(self, sections: Iterator[bytes], tables: Mapping[type, Table]) -> None:
        self._sections, self._tables = sections, tables

    def fill(self, kind: Any, blanks: Table) -> None:
        found: list[Table] = []
        for hint in fields_of(kind).values():
            (is_repeat,) = self._next(bool)
            found.append(found[-1] if is_repeat else self.column(hint, len(blanks)))
        deque(map(kind.__init__, blanks, *found), maxlen=0)

    def column(self, hint: Any, length: int) -> Table:
        positions = self._next(int)
        if hint in self._tables:
            return list(map(self._tables[hint].__getitem__, positions))
        distinct = self._distinct(hint)
        if positions:
            return list(map(distinct.__getitem__, positions))
        return distinct if len(distinct) == length else _Same(distinct[0], length)

    def _distinct(self, hint: Any) -> Table:
        origin, arguments = typing.get_origin(hint), typing.get_args(hint)
        if inner := _without_none(hint):
            is_set = self._next(bool)
            values = iter(self.column(inner, sum(is_set)))
            return [next(values) if each else None for each in is_set]
        if _is_of_any_length(hint):
            lengths = self._next(int)
            return _split(origin, iter(self.column(arguments[0], sum(lengths))), lengths)
        if origin is dict:
            lengths = self._next(int)
            items = self.column(arguments[1], sum(lengths))
            (field,) = self._next(str)
            keys = map(operator.attrgetter(field), items) if field else self.column(arguments[0], len(items))
            return _split(dict, zip(keys, items, strict=True), lengths)
        if origin is tuple or _is_named_tuple(hint):
            (length,) = self._next(int)
            rows = zip(*[self.column(each, length) for each in arguments or fields_of(hint).values()], strict=True)
            return list(map(tuple.__new__, itertools.repeat(origin or hint), rows))
        if _is_dataclass(hint):
            (length,) = self._next(int)
            blanks = blanks_of(hint, length)
            self.fill(hint, blanks)
            return blanks
        if origin is Counter:
            return list(map(Counter, self._pieces(dict[arguments[0], int])))  # type: ignore[valid-type]
        return self._pieces(hint)

    def _pieces(self, hint: Any) -> list[Any]:
        (count,) = self._next(int)
        return list(itertools.chain.from_iterable(self._next(hint) for _ in range(count)))

    def _next(self, hint: Any) -> list[Any]:
        return msgspec.msgpack.decode(next(self._sections), type=list[hint])


def blanks_of(kind: Any, number: int) -> list[Any]:
    return list(map(object.__new__, itertools.repeat(kind, number)))


def _split(kind: Any, items: Iterator[Any], lengths: list[int]) -> Table:
    if kind is tuple and lengths.count(1) == len(lengths):
        return list(zip(items))
    return list(map(kind, map(itertools.islice, itertools.repeat(items), lengths)))
