"""The producers of the tasks that are being admitted, and what the decision on each means for those behind it."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

from dispatcher.engine.files import staying
from dispatcher.engine.ledger.ledger import is_as_hashed
from dispatcher.engine.resume.fed import Producer
from dispatcher.engine.rules import graph, pipeline
from dispatcher.engine.rules.overlap import Writers
from dispatcher.engine.session import Session
from dispatcher.engine.target import Target
from dispatcher.errors import MissingFileError
from dispatcher.helpers import log, paths, shared_disk
from dispatcher.model import Feed, TaskSpec
from dispatcher.record.rows import TaskState
from dispatcher.record.values import Phase


class Upstream:
    """Its own list has the earlier tasks that matter, the new ones, and the unlisted ones whose results are still read.

    Its methods take and give positions in the whole task list.
    """

    def __init__(
        self,
        session: Session,
        target: Target,
        specs: Sequence[TaskSpec],
        olds: Sequence[TaskState | None],
        earlier: Sequence[TaskState],
    ) -> None:
        self._state, self._target, self._root = session.state, target, session.request.work_dir
        self._start, self._end, self._shift = len(earlier), len(earlier) + len(specs), session.admitted - len(earlier)
        self._tasks = [*earlier, *olds]
        if earlier or self._shift:
            places = {task.index: place for place, task in enumerate(earlier)}
            specs = [spec.renumbered(lambda position: places.get(position, position - self._shift)) for spec in specs]
        self._specs = [*(graph.as_a_producer(task.spec) for task in earlier), *specs]
        for task in self._unlisted_producers(olds) if self._state.consumers else ():
            self._tasks.append(task)
            self._specs.append(graph.as_a_producer(task.spec))
        self._graph = graph.Graph({}, {}, range(self._end))
        if session.request.is_pipeline or len(self._specs) > self._end:
            too_late = range(self._end) if session.request.is_open else range(0)
            self._graph = graph.of(self._specs, not session.request.options.allow_overlaps, too_late)
        self._causes: dict[int, str] = {}  # Of each new version: the change that it goes back to.
        self._first_causes: dict[int, int] = {}
        self._to_remake: dict[int, str] = {}

    def _unlisted_producers(self, olds: Iterable[TaskState | None]) -> list[TaskState]:
        listed, state = set(self._tasks), self._state
        read = dict.fromkeys(
            each for task in olds if task for each, feed in state.producers_of(task) if each.uid == feed.version
        )
        found = [task for task in read if task not in listed and task.phase is Phase.COLLECTED]
        writers = Writers(((spec, True) for spec in self._specs if found), with_undeclared=False)
        return [
            task
            for task in sorted(found, key=lambda task: task.id)
            if not any(writers.overlapping(task.spec))
            and shared_disk.is_folder(self._root / task.spec.folder)
            and all(shared_disk.is_there(self._root / task.spec.folder / name) for name, _ in task.files)
        ]

    @property
    def order(self) -> Iterable[int]:
        """Of the tasks that are being admitted."""
        return (place + self._shift for place in self._graph.order if self._start <= place < self._end)

    def why_remake(self, position: int) -> str | None:
        return self._to_remake.get(position - self._shift)

    def producers_of(self, position: int) -> list[Producer]:
        ties = self._graph.ties.get(position - self._shift, ())
        return [Producer(self._specs[producer], self._tasks[producer], names) for producer, names in ties]

    def before(self, position: int) -> list[int]:
        """The positions of its producers, if all tasks are being admitted together."""
        return [tie.producer for tie in self._graph.ties.get(position, ())]

    def made_for(self, position: int) -> tuple[str, ...]:
        return self._graph.made.get(position - self._shift, ())

    def recorded_feeds(self, position: int) -> tuple[Feed, ...]:
        """To the producers as they are recorded, for a version that stays."""
        old = self._tasks[position := position - self._shift]
        without = {feed.task for feed in old.spec.flow.feeds if feed.is_missing} if old else ()
        pairs = ((self._tasks[producer], names) for producer, names in self._graph.ties.get(position, ()))
        return tuple(Feed(task.first_uid, task.uid, names, task.first_uid in without) for task, names in pairs if task)

    def with_feeds(self, position: int, spec: TaskSpec, uids: Sequence[str]) -> TaskSpec:
        """For a new version. `uids` are those that the admitted tasks are to have."""
        feeds, position = [], position - self._shift
        for producer, names in self._graph.ties.get(position, ()):
            old = self._tasks[producer]
            uid = old.uid if old and not self._start <= producer < self._end else uids[producer - self._start]
            feeds.append(Feed(old.first_uid if old else uid, uid, names))
        if not feeds:
            return spec
        remade = ((self._specs[each], names) for each, names in self._graph.ties[position] if each in self._causes)
        return pipeline.without_edits(spec, remade).with_feeds(feeds)

    # Decisions, which are made in `order`.

    def note_new_version(self, position: int, reason: str) -> None:
        if self._graph.ties:
            self._causes[position - self._shift] = reason

    def change_for(self, position: int, old: TaskState, now: TaskSpec) -> str:
        """Why the recorded version does not stand for what its producers give, if it does not."""
        before, position = {feed.task: feed for feed in old.spec.flow.feeds}, position - self._shift
        has_read_results = any(feed.names for feed in before.values())
        for producer, names in self._graph.ties.get(position, ()):
            name, task = self._name(producer), self._tasks[producer]
            if producer in self._causes:
                first = self._first_causes[position] = self._first_causes.get(producer, producer)
                chain = "" if first == producer else f", which comes after {self._name(first)}"
                return f"it comes after {name}{chain}: {self._causes[first]}"
            if task is None:
                continue  # The user is asked about it.
            feed = before.pop(task.first_uid, None)
            if feed is None or not set(names) <= set(feed.names):
                if not self._has_read(old, now, task, names):
                    return f"it now comes after {name}"
            elif feed.is_missing and task.is_done:
                return f"{name} has succeeded since"
            elif not feed.is_missing and feed.version != task.uid:
                return f"{name} has run again since" if task.is_done else f"it comes after {name}, which is unfinished"
        if any(feed.names and not feed.is_missing for feed in before.values()) or (
            has_read_results and old.spec.reads != now.reads
        ):
            return "it reads other results than it did"
        return ""

    def _has_read(self, old: TaskState, now: TaskSpec, producer: TaskState, names: tuple[str, ...]) -> bool:
        """As plain inputs, when the two were not listed together."""
        if producer.phase is not Phase.COLLECTED or (
            producer.kept and set(names) & set(producer.spec.flow.remote_outputs)
        ):
            return False
        hashed = {paths.join(old.spec.folder, each.path): each for each in old.spec.inputs}
        hashed.update((each.path, each) for each in old.spec.flow.inputs)
        files = (
            paths.join(producer.spec.folder, name)
            for name, time in producer.files
            if time and paths.covers(names, name)
        )
        read = (path for path in files if paths.covers(now.reads, path))
        return all(path in hashed and is_as_hashed(f"{self._root}/{path}", [hashed[path]]) for path in read)

    # Remote outputs that are gone.

    @functools.cached_property
    def gone(self) -> dict[TaskState, list[str]]:
        return staying.gone(self._target, (task for task in self._tasks if task and task.phase is Phase.COLLECTED))

    def words_for_gone(self, task: TaskState) -> str:
        run = self._state.runs.get(task.run)
        is_left_behind = run and run.address != self._target.where_it_ran(task).machine.address
        where = f"has stayed on {run.address}" if run and is_left_behind else "is gone"
        return f"its remote output {log.some(self.gone[task], 3)} {where}"

    def remake_for(self, to_run: Iterable[int]) -> bool:
        """Note which of those these tasks need. If there are any, all must be decided again, and it returns True."""
        ahead, known = [each - self._shift for each in to_run] if self.gone else [], len(self._to_remake)
        while ahead:
            consumer = ahead.pop()
            for producer, names in self._graph.ties.get(consumer, ()):
                task = self._tasks[producer]
                if (
                    task is None
                    or task not in self.gone
                    or producer in self._causes
                    or producer < self._start  # An open run has it already, and repeats it when the consumer is due.
                    or producer in self._to_remake
                    or set(names).isdisjoint(self._specs[producer].flow.remote_outputs)
                ):
                    continue
                words = f"{self.words_for_gone(task)}, and {self._name(consumer)} needs it"
                if producer >= self._end:
                    raise MissingFileError(f"list the task {self._name(producer)} again: {words}")
                self._to_remake[producer] = words
                ahead.append(producer)
        if len(self._to_remake) > known:
            self._causes.clear()
            self._first_causes.clear()
        return len(self._to_remake) > known

    def _name(self, position: int) -> str:
        return self._specs[position].name or self._specs[position].folder
