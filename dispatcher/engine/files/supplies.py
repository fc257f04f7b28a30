"""What a task needs besides its own inputs: its producers' results, and the user's files outside its folder."""

from __future__ import annotations

import os
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from dispatcher.contexts.base import ShellContext
from dispatcher.engine.files import staying
from dispatcher.engine.ledger.digests import Hasher
from dispatcher.engine.policies import traits_of
from dispatcher.engine.rules import pipeline
from dispatcher.engine.session import Session, until_next_admission
from dispatcher.engine.target import Target
from dispatcher.helpers import paths, shared_disk
from dispatcher.helpers.digests import fingerprint
from dispatcher.helpers.disk import disk_errors
from dispatcher.helpers.lookup import Listing
from dispatcher.model import NO_SUPPLY, Feed, Input, KeptResult, Supply
from dispatcher.record.rows import TaskState
from dispatcher.record.values import Phase

MOST_PLACES = 20
_crossing = threading.Lock()  # Two sites may need one file at once.


@dataclass
class Delivery:
    brought: dict[TaskState, tuple[Input, ...]] = field(default_factory=dict)
    gone: dict[TaskState, tuple[TaskState, str]] = field(default_factory=dict)  # By consumer: a producer and a path.


class Supplies:
    def __init__(self, session: Session, target: Target) -> None:
        self._session, self._target, self._traits = session, target, traits_of(target.machine)
        self._root, self._hasher = str(session.request.work_dir), Hasher()

    def of(self, task: TaskState) -> Supply:
        """For its job."""
        state, spec = self._session.state, task.spec
        if not (spec.flow.feeds or spec.flow.inputs):
            return NO_SUPPLY
        reads, waits_for, required, watched, published, kept = spec.reads, [], list[str](), list[str](), [], []
        for producer, feed in state.producers_of(task):
            if not producer.is_done:
                waits_for.append(producer.tag)
            for path, is_sure in self._paths_of(producer, feed, reads):
                (required if is_sure else watched).append(path)
            is_staying = not set(feed.names).isdisjoint(producer.spec.flow.remote_outputs)
            if pipeline.is_at_hand(state, task, producer, self._traits, self._target.site):
                published += [(producer.tag, producer.spec.folder)] if feed.names else []
                kept += (
                    [KeptResult(self._target.run.prefix, producer.spec.folder, producer.tag)]
                    if is_staying and self._target.folder
                    else []
                )
            elif is_staying and producer.kept and not self._must_cross(producer):
                kept.append(producer.kept)
        if not self._target.context.reads_originals:  # Or the audit sees to them.
            required += (each.path for each in pipeline.outer_inputs(state, task))
        own = [paths.pattern_in(spec.folder, each) for each in spec.writes if each not in paths.CATCH_ALLS]
        required = [path for path in required if not paths.covers(own, path)]
        return Supply(tuple(waits_for), tuple(required), tuple(watched), task.brought, tuple(published), tuple(kept))

    def _paths_of(self, producer: TaskState, feed: Feed, reads: Iterable[str]) -> Iterator[tuple[str, bool]]:
        """Those of a result, or its patterns, each with whether it is sure to be there."""
        spec = producer.spec
        is_shared = spec.folder in self._session.shared_folders
        names = [name for name in feed.names if not (is_shared and name in spec.logs)]
        if producer.phase is Phase.COLLECTED:
            files = [name for name, time in producer.files if time and not (is_shared and name in spec.logs)]
            files += (name for name, _, time in (producer.kept.files if producer.kept else ()) if time)
            yield from ((path, True) for path in _read(spec.folder, files, names, reads))
            return
        for name in names:
            if name in spec.outputs and not paths.is_glob(name) and name != ".":
                yield paths.join(spec.folder, name), True
            elif not is_shared:  # Or it may match what a neighbour is writing.
                yield paths.pattern_in(spec.folder, name), False

    def fetch_for(self, tasks: Iterable[TaskState]) -> Delivery:
        """Beside the loop, before the tasks' inputs go out. Remote outputs are put in their trees at once."""
        state, delivery = self._session.state, Delivery()
        borrowed: dict[TaskState, list[TaskState]] = defaultdict(list)
        for task in (each for each in tasks if each.spec.flow.feeds or each.spec.flow.inputs):
            files = {each.path: each for each in pipeline.outer_inputs(state, task) if not self._traits.in_place}
            for producer, feed in state.producers_of(task):
                from_home = pipeline.comes_from_home(state, task, producer, feed, self._traits, self._target.site)
                if producer.phase is not Phase.COLLECTED or not (from_home or self._traits.in_place):
                    continue
                crosses = self._must_cross(producer)
                with disk_errors(self._session.request.work_dir):
                    if path := self._lacking_at_home(task, producer, feed) or (
                        crosses and self._bring_home(producer, feed)
                    ):
                        delivery.gone[task] = producer, path
                    elif from_home:
                        files.update((each.path, each) for each in self._at_home(task, producer, feed))
                if producer.kept and not crosses and not set(feed.names).isdisjoint(producer.spec.flow.remote_outputs):
                    borrowed[producer].append(task)
            if files:
                delivery.brought[task] = tuple(files[path] for path in sorted(files))
        if borrowed:
            self._borrow(borrowed, delivery)
        return delivery

    def size_at_home(self, task: TaskState, producer: TaskState, feed: Feed) -> int:
        """Of the results that it reads."""
        found = _read(
            producer.spec.folder, (name for name, time in producer.files if time), feed.names, task.spec.reads
        )
        return sum(each.st_size for path in found if (each := shared_disk.status_of(f"{self._root}/{path}")))

    def _must_cross(self, producer: TaskState) -> bool:
        """Whether its remote outputs are on another machine, and so come by way of the work dir."""
        return producer.kept is not None and self._target.where_it_ran(producer) is not self._target

    def _bring_home(self, producer: TaskState, feed: Feed) -> str:
        """Returns one that is gone, if any is."""
        patterns = tuple(each for each in feed.names if each in producer.spec.flow.remote_outputs)
        with _crossing:
            gone = patterns and staying.bring_home(
                self._session, self._target.where_it_ran(producer), producer, patterns
            )
        return paths.join(producer.spec.folder, gone) if gone else ""

    def _lacking_at_home(self, task: TaskState, producer: TaskState, feed: Feed) -> str:
        found = _read(
            producer.spec.folder, (name for name, time in producer.files if time), feed.names, task.spec.reads
        )
        return next((path for path in found if not shared_disk.is_there(f"{self._root}/{path}")), "")

    def _at_home(self, task: TaskState, producer: TaskState, feed: Feed) -> Iterator[Input]:
        spec, reads = producer.spec, task.spec.reads
        is_at_hand = pipeline.is_at_hand(self._session.state, task, producer, self._traits, self._target.site)
        edited = {each.path for each in task.spec.flow.inputs} if is_at_hand else ()
        not_here = spec.flow.remote_outputs if producer.kept and not self._must_cross(producer) else ()
        for pattern in (each for each in feed.names if each not in not_here):
            for name, status in paths.expand(f"{self._root}/{spec.folder}", pattern):
                path = paths.join(spec.folder, name)
                if (is_at_hand and path not in edited) or not paths.covers(reads, path):
                    continue
                if path.endswith("/"):
                    yield Input(path, "", 0, 0, False)
                else:
                    yield self._hasher.describe(f"{self._root}/{path}", path, status)

    def _borrow(self, borrowed: dict[TaskState, list[TaskState]], delivery: Delivery) -> None:
        kept, run = self._target.context.kept, self._target.run
        results = {producer: producer.kept for producer in borrowed if producer.kept}
        gone = kept.gone(run, list(results.values())) if kept else [["its remote outputs"]] * len(results)
        by_tree: dict[str, dict[KeptResult, None]] = defaultdict(dict)
        for (producer, result), names in zip(results.items(), gone, strict=True):
            for task in borrowed[producer]:
                if names:
                    delivery.gone[task] = producer, paths.join(result.folder, names[0])
                else:
                    by_tree[task.tree][result] = None
        for tree, of_tree in by_tree.items():
            assert kept
            kept.lend(run, tree, list(of_tree))

    def remote_inputs(self, wanted: set[str]) -> dict[str, Input]:
        """Those that are there. Of several machines, the first that has one counts, and those that have the same."""
        found: dict[str, Input] = {}
        for target in (each for each in self._target.all if wanted and not each.is_dropped):
            for path, file in _remote_inputs_at(target, wanted).items():
                has_it = found.setdefault(path, file) == file
                (target.remote_inputs.add if has_it else target.remote_inputs.discard)(path)
        return found

    @until_next_admission
    def remote_places(self) -> tuple[str, ...]:
        """A few paths that hold all the remote inputs, for a container to be shown."""
        places = {path for task in self._session.state.listed for path in task.spec.flow.remote_inputs}
        while len(places) > MOST_PLACES and (deepest := max(path.count("/") for path in places)) > 1:
            places = {os.path.dirname(path) if path.count("/") == deepest else path for path in places}
        return tuple(sorted(places))


def _remote_inputs_at(target: Target, wanted: set[str]) -> dict[str, Input]:
    if not isinstance(context := target.context, ShellContext):
        return {}
    facts = target.outage.wait_out(lambda: context.facts(sorted(wanted)))
    listing, found = Listing(facts), {}
    for path in wanted:
        if files := [facts[each] for each in ([path] if path in facts else listing.beginning_with(f"{path}/"))]:
            digest = fingerprint([(each.name, each.size, each.mtime_ns // 1000) for each in files])
            found[path] = Input(path, digest, sum(each.size for each in files), 0, False)
    return found


def _read(folder: str, names: Iterable[str], outputs: Iterable[str], reads: Iterable[str]) -> Iterator[str]:
    """The paths of those of a producer's files that are among these outputs, and that a task with such inputs reads."""
    found = (paths.join(folder, name) for name in names if paths.covers(outputs, name))
    return (path for path in found if paths.covers(reads, path))
