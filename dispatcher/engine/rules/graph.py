"""Which tasks come before which. It follows from what they declare, whether or not the files exist yet."""

from __future__ import annotations

import enum
import fnmatch
import functools
import graphlib
import itertools
import posixpath
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from dispatcher.config.checking import suggestion
from dispatcher.engine.rules.overlap import Writers
from dispatcher.errors import ConfigError
from dispatcher.helpers import paths
from dispatcher.helpers.lookup import Listing
from dispatcher.helpers.mentions import mentions_in, plain_names
from dispatcher.model import NO_FLOW, Flow, TaskSpec

T = TypeVar("T")

MOST_NAMED = 10


class Tie(NamedTuple):
    producer: int  # Its position.
    names: tuple[str, ...]  # Those of its outputs that are read.


class Meeting(enum.IntEnum):
    """Of one task's input and another's output."""

    UNLIKELY = enum.auto()  # Only if the output is a folder, although its name has a suffix.
    POSSIBLE = enum.auto()  # Only if the output is a folder.
    CERTAIN = enum.auto()


class Graph(NamedTuple):
    """By position. A task without producers is in neither table."""

    ties: dict[int, tuple[Tie, ...]]
    made: dict[int, tuple[str, ...]]  # The patterns of its inputs, from the work dir, that producers are to fill.
    order: Sequence[int]  # All tasks, each after its producers.


def of(specs: Sequence[TaskSpec], infers: bool = True, in_turn: Container[int] = ()) -> Graph:
    """Unless it `infers`, only `after` counts. Raises for a circle, and for an `after` that names nothing.

    The tasks that came `in_turn`, as in an open run, feed none that came before them.
    """
    finder, ties, made = _Finder(specs, bool(in_turn)), {}, {}
    shared = paths.shared_folders(spec.folder for spec in specs) if infers else set()
    for index, spec in enumerate(specs):
        if spec.flow is NO_FLOW and spec.folder not in shared:
            continue
        named = [finder.named(name, index) for name in spec.flow.after]
        earlier = {tie.producer for each in named for tie in each}
        found = {pattern: finder.makers_of(pattern, spec, earlier) for pattern in spec.flow.outer if infers}
        for pattern in spec.forward if spec.folder in shared else ():
            found[paths.pattern_in(spec.folder, pattern)] = finder.neighbours_making(pattern, spec, earlier)
        if in_turn:
            found = {pattern: _before(index, each, in_turn) for pattern, each in found.items()}
            named = [_before(index, each, in_turn) for each in named]
        found = {pattern: others for pattern, each in found.items() if (others := _without(index, each))}
        if merged := _merged([*found.values(), *named]):
            ties[index], made[index] = merged, tuple(found)
    return Graph(ties, made, _in_order(specs, ties) if ties else range(len(specs)))


def earlier_readers(specs: Sequence[TaskSpec], first: int) -> dict[int, dict[int, Meeting]]:
    """For tasks in turn, from the `first` on: those before each that read, or have as an output, what it writes."""
    finder = _Finder([_with_all_that_it_writes(spec) for spec in specs[first:]], in_turn=True)
    shared, found = paths.shared_folders(spec.folder for spec in specs), defaultdict[int, dict[int, Meeting]](dict)
    for index, spec in enumerate(specs[:-1]):
        ties = [tie for pattern in spec.flow.outer for tie in finder.makers_of(pattern, spec, ())]
        if spec.folder in shared:
            ties += (tie for pattern in spec.forward for tie in finder.neighbours_making(pattern, spec, ()))
            for name in (each for each in spec.results if each not in paths.CATCH_ALLS):
                rivals = finder.neighbours_making(name, spec, ())
                ties += (tie for tie in rivals if not (_is_a_pattern(name) and _is_a_pattern(tie.names[0])))
        meetings = [(tie, Meeting.CERTAIN) for tie in ties]
        for pattern in spec.reads if spec.folder in shared else spec.flow.outer:
            meetings += ((tie, _if_a_folder(tie.names[0])) for tie in finder.perhaps_folders(pattern))
        for (producer, (name,)), meeting in meetings:
            later = specs[position := first + producer]
            is_a_log = name in later.logs and (later.folder == spec.folder or meeting is not Meeting.CERTAIN)
            if position > index and not is_a_log:
                found[position][index] = max(meeting, found[position].get(index, meeting))
    return dict(found)


def _if_a_folder(output: str) -> Meeting:
    return Meeting.UNLIKELY if posixpath.splitext(output)[1] else Meeting.POSSIBLE


def _with_all_that_it_writes(spec: TaskSpec) -> TaskSpec:
    """As outputs. Of what it does not declare, its command may show that it rewrites or removes an input."""
    rewritten = (name for name in plain_names(mentions_in(spec.steps).written) if paths.covers(spec.forward, name))
    return as_a_producer(spec)._replace(outputs=tuple(dict.fromkeys((*spec.writes, *rewritten))), optional=())


def as_a_producer(spec: TaskSpec) -> TaskSpec:
    """Without what it reads or waits for."""
    return spec._replace(forward=(), flow=Flow(remote_outputs=spec.flow.remote_outputs))


def out_of_reach(wanted: Iterable[T], start: Iterable[T], next_to: Callable[[T], Iterable[T]]) -> list[T]:
    """Those of the `wanted` that are not at the `start`, and to which no steps lead from there."""
    left, ahead = dict.fromkeys(wanted), list(start)
    seen = set(ahead)
    while left and ahead:
        left.pop(each := ahead.pop(), None)
        more = [other for other in next_to(each) if other not in seen]
        seen.update(more)
        ahead += more
    return list(left)


class _Near(NamedTuple):
    """The outputs that a pattern takes in, and the others that lie on its way."""

    met: tuple[Tie, ...]
    others: tuple[Tie, ...]


class _Finder:
    def __init__(self, specs: Sequence[TaskSpec], in_turn: bool) -> None:
        self._specs, self._in_turn = specs, in_turn
        # Neighbours in the list often ask alike, and then share the answer.
        self._near = functools.lru_cache(256)(self._outputs_near)
        self._beside = functools.lru_cache(256)(self._made_beside)

    def makers_of(self, pattern: str, spec: TaskSpec, earlier: Collection[int]) -> tuple[Tie, ...]:
        """For an input that leaves the folder. It may come back to it. The task is said to come after the `earlier`."""

        def counts(tie: Tie) -> bool:
            if self._specs[tie.producer].folder != spec.folder or not _is_a_pattern(name := tie.names[0]):
                return True
            return name not in spec.results and self._do_patterns_meet(pattern, name)

        return tuple(filter(counts, self._matching(pattern) + self._folders_of(pattern, earlier)))

    def neighbours_making(self, pattern: str, spec: TaskSpec, earlier: Collection[int]) -> tuple[Tie, ...]:
        """For an input in the task's own folder. Tasks that list the same pattern of outputs each have their own.

        Of the tasks that it is said to come after, the `earlier`, patterns count too.
        """
        ties, path = self._beside(spec.folder, pattern), paths.pattern_in(spec.folder, pattern)
        if earlier:
            all_ties = self._matching(path) + self._folders_of(path, earlier)
            ties += tuple(tie for tie in all_ties if tie.producer in earlier and tie.names[0] not in paths.CATCH_ALLS)
        return tuple(tie for tie in ties if not (_is_a_pattern(tie.names[0]) and tie.names[0] in spec.results))

    def perhaps_folders(self, pattern: str) -> tuple[Tie, ...]:
        """The outputs that a wildcard would enter if they were folders."""
        return self._near(pattern).others if paths.is_glob(pattern) else ()

    def _matching(self, pattern: str) -> tuple[Tie, ...]:
        return self._near(pattern).met

    def _folders_of(self, pattern: str, earlier: Collection[int]) -> tuple[Tie, ...]:
        return tuple(tie for tie in self.perhaps_folders(pattern) if tie.producer in earlier) if earlier else ()

    def _do_patterns_meet(self, pattern: str, output: str) -> bool:
        """In one folder. Only in turn, where no circle can come of it, and if one's names are all among the other's."""
        if not self._in_turn or output in paths.CATCH_ALLS:
            return False
        one, other = posixpath.basename(pattern), posixpath.basename(output)
        return fnmatch.fnmatchcase(one, other) or fnmatch.fnmatchcase(other, one)

    def named(self, name: str | int, index: int) -> tuple[Tie, ...]:
        if isinstance(name, int):
            return (Tie(name, ()),)
        exact = self._by_name.get(name) or self._by_name.get(posixpath.normpath(name))
        names = (each for each in self._names.beginning_with(paths.head_of(name)) if fnmatch.fnmatchcase(each, name))
        found = exact or [position for each in names for position in self._by_name[each]]
        if not (ties := tuple(Tie(position, ()) for position in found if position != index)):
            hint = "" if found else suggestion(name, list(self._by_name)[:5000])
            raise ConfigError(f"task {_name(self._specs, index)} comes after {name!r}, which names no other task{hint}")
        return ties

    def _outputs_near(self, pattern: str) -> _Near:
        met, others = list[Tie](), list[Tie]()
        for tie in self._outputs.at("*" if pattern == "." else pattern):
            (met if _meet(pattern, self._specs[tie.producer], tie.names[0]) else others).append(tie)
        return _Near(tuple(met), tuple(others))

    def _made_beside(self, folder: str, pattern: str) -> tuple[Tie, ...]:
        """Where tasks work in one folder, patterns say too little of who reads whose files."""

        def counts(tie: Tie) -> bool:
            producer, (name,) = self._specs[tie.producer], tie.names
            if name in paths.CATCH_ALLS:
                return not _is_within(folder, producer.folder)
            if producer.folder != folder or not _is_a_pattern(pattern):
                return True
            if pattern in paths.CATCH_ALLS:
                return False
            if _is_a_pattern(name):
                return self._do_patterns_meet(pattern, name) or (self._in_turn and paths.covers([pattern], name))
            return self._in_turn or pattern not in producer.forward

        return tuple(filter(counts, self._matching(paths.pattern_in(folder, pattern))))

    @functools.cached_property
    def _outputs(self) -> Writers[Tie]:
        found, one = Writers[Tie](), functools.lru_cache(64)(lambda name: (name,))
        for index, spec in enumerate(self._specs):
            for name in spec.results:
                found.add(paths.join(spec.folder, "*" if name == "." else name), Tie(index, one(name)))
        return found

    @functools.cached_property
    def _by_name(self) -> dict[str, list[int]]:
        found = defaultdict(list)
        for index, spec in enumerate(self._specs):
            for name in {spec.name or spec.folder, spec.folder}:
                found[name].append(index)
        return dict(found)

    @functools.cached_property
    def _names(self) -> Listing:
        return Listing(self._by_name)


def _is_a_pattern(name: str) -> bool:
    return name == "." or paths.is_glob(name)


def _is_within(path: str, folder: str) -> bool:
    return path == folder or folder in paths.above(path)


def _meet(pattern: str, producer: TaskSpec, output: str) -> bool:
    """Whether an input takes in some of an output that `Writers` has found for it.

    An output is taken for a folder only if the input or the producer's command has its very name, and more after that.
    """
    path, wanted = paths.join(producer.folder, output), pattern.split("/")
    if output in paths.CATCH_ALLS or paths.covers([pattern], path) or _is_shown_as_a_folder(output, producer):
        return True
    if "**" in wanted or "**" in output:
        return _is_a_pattern(output) and fnmatch.fnmatchcase(wanted[-1], posixpath.basename(output))
    depth = path.count("/") + 1
    if len(wanted) > depth:
        return not paths.is_glob(wanted[depth - 1])
    return _is_a_pattern(output)


def _is_shown_as_a_folder(output: str, producer: TaskSpec) -> bool:
    mentions = mentions_in(producer.steps)
    return any(word.removeprefix("./").startswith(f"{output}/") for word in (*mentions.written, *mentions.read))


def _without(index: int, ties: tuple[Tie, ...]) -> tuple[Tie, ...]:
    return tuple(tie for tie in ties if tie.producer != index) if any(tie.producer == index for tie in ties) else ties


def _before(index: int, ties: tuple[Tie, ...], in_turn: Container[int]) -> tuple[Tie, ...]:
    return tuple(tie for tie in ties if tie.producer < index or tie.producer not in in_turn)


def _merged(groups: Iterable[tuple[Tie, ...]]) -> tuple[Tie, ...]:
    """One for each producer."""
    found: dict[int, Tie] = {}
    for tie in (each for group in groups for each in group):
        if (known := found.setdefault(tie.producer, tie)) is not tie:
            found[tie.producer] = Tie(tie.producer, tuple(sorted({*known.names, *tie.names})))
    return tuple(found[position] for position in sorted(found))


def _in_order(specs: Sequence[TaskSpec], ties: dict[int, tuple[Tie, ...]]) -> Sequence[int]:
    if all(each[-1].producer < index for index, each in ties.items()):
        return range(len(specs))
    try:
        graph = {index: [tie.producer for tie in ties.get(index, ())] for index in range(len(specs))}
        return list(graphlib.TopologicalSorter(graph).static_order())
    except graphlib.CycleError as error:
        circle = error.args[1][::-1]
        lines = ["these tasks wait for each other in a circle:", *_links_of(circle[: MOST_NAMED + 1], specs, ties)]
        if (more := len(circle) - 1 - MOST_NAMED) > 0:
            lines.append(f"and so on, through {more:,} more")
        raise ConfigError("\n  ".join(lines)) from None


def _links_of(circle: list[int], specs: Sequence[TaskSpec], ties: dict[int, tuple[Tie, ...]]) -> Iterator[str]:
    for consumer, producer in itertools.pairwise(circle):
        names = next(tie.names for tie in ties[consumer] if tie.producer == producer)
        how = f"reads {', '.join(names[:3])} of" if names else "comes after"
        yield f"{_name(specs, consumer)} {how} {_name(specs, producer)}"


def _name(specs: Sequence[TaskSpec], index: int) -> str:
    spec = specs[index]
    is_shared = sum(each.folder == spec.folder for each in specs) > 1
    return spec.name or (f"{spec.folder}#{index}" if is_shared else spec.folder)
