"""Reading the inputs as they are on the disk now."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import posixpath
import re
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from dispatcher.engine.files.holding import Holding
from dispatcher.engine.ledger.audit import is_declared
from dispatcher.engine.ledger.digests import Hasher, is_untouched
from dispatcher.engine.ledger.ledger import Kind
from dispatcher.engine.resume.fed import Fed, Producer, Whose
from dispatcher.engine.resume.links import Links
from dispatcher.engine.resume.products import Products
from dispatcher.engine.resume.upstream import Upstream
from dispatcher.engine.session import Session
from dispatcher.errors import ConfigError, MissingFileError
from dispatcher.helpers import log, paths, shared_disk
from dispatcher.helpers.disk import disk_errors
from dispatcher.helpers.lookup import Globber
from dispatcher.helpers.mentions import mentions_in
from dispatcher.model import NO_FLOW, Input, TaskSpec
from dispatcher.record.rows import TaskState

_MOST_NAMED = 10
_LONGEST_NAME = 255
_IS_ELSEWHERE = re.compile(r"^([/~]|\.\.?(/|$)|\*+$)|[$\0]")  # Or is everything.


@dataclass
class Scan:
    common: tuple[Input, ...] = ()
    specs: list[TaskSpec] = field(default_factory=list)  # With their inputs.
    missing_common: str | None = None  # Each says which pattern has no match.
    missing: dict[int, str] = field(default_factory=dict)  # By the task's position.
    aliases: dict[str, str] = field(default_factory=dict)  # Folders that links make one with an earlier task's.
    linked: list[str] = field(default_factory=list)  # The tasks' folders that are not where their names say.

    def require(self, excused: Iterable[int] = ()) -> None:
        if lines := self.absent(self.missing.keys() - set(excused)):
            raise MissingFileError("\n".join(lines))

    def absent(self, positions: Iterable[int]) -> list[str]:
        """A line for each of the first of these tasks that lack an input, after one for the common files."""
        lacking = sorted(self.missing.keys() & positions)
        lines = [self.missing_common] if self.missing_common else []
        lines += [self.missing[index] for index in lacking[:_MOST_NAMED]]
        if len(lacking) > _MOST_NAMED:
            lines.append(f"and inputs of {len(lacking) - _MOST_NAMED:,} more tasks")
        return lines


def scan(
    session: Session,
    holding: Holding,
    products: Products,
    upstream: Upstream,
    specs: Sequence[TaskSpec],
    olds: Sequence[TaskState | None],
    forerunners: Mapping[int, TaskState],
    near: Iterable[TaskState],
) -> Scan:
    request, result = session.request, Scan()
    reader, links = (
        Reader(session, holding, products, specs, not request.options.rerun, near),
        Links(str(request.work_dir)),
    )
    with disk_errors(request.work_dir):
        result.common, lacking = reader.common()
        if lacking:
            result.missing_common = f"forward_common_files: {lacking} matches nothing in {request.work_dir}"
        folders = [spec.folder for spec in specs]
        links.require_targets(folders)
        for index, spec in enumerate(specs):
            position, old = session.admitted + index, olds[index] or forerunners.get(index)
            producers = upstream.producers_of(position)
            now, lacking = reader.of_task(spec, old, producers, upstream.made_for(position))
            feeds = upstream.recorded_feeds(position) if old else ()
            result.specs.append(now.with_feeds(feeds) if feeds or now.flow.feeds else now)
            lacking = lacking or (_unlisted_input(spec, producers) if holding.has_copies else None)
            if lacking:
                result.missing[index] = f"task {index} ({spec.name or spec.folder}): {lacking}"
            if not now.inputs and shared_disk.is_file(f"{request.work_dir}/{spec.folder}"):
                raise ConfigError(f"task {index}: task_work_path {spec.folder} is a file, not a folder")
        result.aliases, result.linked = links.aliases(folders), links.linked(folders)
    return result


def _unlisted_input(spec: TaskSpec, producers: Sequence[Producer]) -> str | None:
    """Its job would find it only if the other task happened to run in the same tree."""
    if not producers or spec.forwards_named:
        return None
    named = {posixpath.normpath(paths.join(spec.folder, word)) for word in mentions_in(spec.steps).read}
    for producer in (each for each in producers if not each.names):
        made = (paths.join(producer.spec.folder, name) for name in producer.spec.outputs)
        if path := next((each for each in made if each in named), None):
            return f"its command names {path}, which a task before it makes. List that in its forward_files"
    return None


class Reader:
    """Each method also returns what is lacking, if anything."""

    def __init__(
        self,
        session: Session,
        holding: Holding,
        products: Products,
        specs: Iterable[TaskSpec],
        trusts_stamps: bool = True,
        near: Iterable[TaskState] | None = None,
    ) -> None:
        """`specs` are all that it will be asked about. The tasks that are `near` them may have had the same inputs."""
        self._near = session.state.tasks.values() if near is None else near
        self._record, self._ledger = session.record, holding.books.ledger
        self._remote = holding.supplies.remote_inputs({path for spec in specs for path in spec.flow.remote_inputs})
        self._request, self._state, self._products = session.request, session.state, products
        self._root, self._context = str(session.request.work_dir), session.request.machine.context
        self._trusts_stamps, self._hasher, self._globber = trusts_stamps, Hasher(), Globber()
        self._own_output = log.files_in_use()  # These grow all through the run, so they could never be sent.
        self._skip = set()
        contexts = (each.request.machine.context for each in session.places)
        for remote_root in filter(None, (each.configured_root for each in contexts if each.nearby)):
            with contextlib.suppress(OSError):  # It may lie in the work dir, and is no input.
                if not os.path.samefile(remote_root, self._root):
                    self._skip.add((shared_disk.status(remote_root).st_dev, shared_disk.status(remote_root).st_ino))

    def common(self) -> tuple[tuple[Input, ...], str | None]:
        before = {each.path: each for tree in self._state.trees.values() for each in tree.common}
        return self._inputs(".", self._request.forward_common, before, self._products.of_any_task)

    def of_task(
        self, spec: TaskSpec, old: TaskState | None, producers: Sequence[Producer] = (), made: Container[str] = ()
    ) -> tuple[TaskSpec, str | None]:
        """With its inputs. The producers are to fill the patterns that are `made`."""
        before = {each.path: each for each in old.spec.inputs} if old else {}
        if producers or spec.flow != NO_FLOW:
            return self._with_flow(spec, old, before, Fed(self._record, self._ledger, self._products, producers), made)
        inputs, lacking = self._inputs(
            spec.folder, spec.forward, before, functools.partial(self._products.of_task, spec, old), reader=old
        )
        inputs = self._with_named(spec, old, inputs, before) if spec.forwards_named else inputs
        return spec._replace(inputs=inputs), lacking and self._words_for(lacking, spec.folder)

    def _with_named(
        self,
        spec: TaskSpec,
        old: TaskState | None,
        declared: tuple[Input, ...],
        before: Mapping[str, Input],
        is_fed: Callable[[str, os.stat_result], bool] | None = None,
    ) -> tuple[Input, ...]:
        """And the folders on the way to what its command names. Tasks that add to one file in place do not own it."""
        mentions, base = mentions_in(spec.steps), f"{self._root}/{spec.folder}"
        changed = mentions.written - mentions.made - (mentions.appended if self._context.in_place else set())
        own = [each for each in mentions.redirected if not paths.covers(spec.results, each)]
        words = _within_the_folder((*mentions.read, *sorted(changed), *sorted(own)))
        ways = (paths.above(paths.head_of(each)) for each in (*words, *_within_the_folder(mentions.written)))
        folders = {f"{each}/" for way in ways for each in way if each not in ("", ".")}
        found = {name: Input(name, "", 0, 0, False) for name in folders if shared_disk.is_folder(f"{base}/{name}")}

        def is_a_product(name: str, status: os.stat_result) -> bool:
            path = paths.join(spec.folder, name)
            return self._products.of_task(spec, old, name, status) or self._products.of_any_task(path, status)

        for file in self._inputs(spec.folder, words, before, is_a_product, is_fed)[0]:
            is_its_own = file.path in words and old and self._products.was_made_by(old, file.path, file.mtime)
            if file.path in before or not (is_its_own or file.path in spec.logs):
                found[file.path] = file
        found.update((each.path, each) for each in declared)
        return tuple(found[name] for name in sorted(found))

    def _with_flow(
        self, spec: TaskSpec, old: TaskState | None, before: Mapping[str, Input], fed: Fed, made: Container[str]
    ) -> tuple[TaskSpec, str | None]:
        beyond, found = {each.path: each for each in old.spec.flow.inputs} if old else {}, dict[str, Input]()
        words: list[str] = []

        def is_fed(path: str, status: os.stat_result) -> bool:
            if (whose := fed.whose(path, status)) is Whose.EDITED:
                found[path] = self._input(".", path, status, beyond.get(path))
            elif whose is Whose.NO_COPY:
                words.append(
                    f"{path} is a remote output, and what is here is no copy of it. Tasks read the machine's, so move "
                    "this one away, or have the file come home with backward_files"
                )
            return whose is not Whose.USERS

        def is_a_product(name: str, status: os.stat_result) -> bool:
            path = paths.join(spec.folder, name)
            is_anothers = any(
                each in fed.folders for each in itertools.takewhile(spec.folder.__ne__, paths.above(path))
            )
            return self._products.of_task(spec, old, name, status) or (
                is_anothers and self._products.of_any_task(path, status)
            )

        inputs, lacking = self._inputs(spec.folder, spec.forward, before, is_a_product, is_fed, made, old)
        inputs = self._with_named(spec, old, inputs, before, is_fed) if spec.forwards_named else inputs

        def is_any_tasks(path: str, status: os.stat_result) -> bool:
            """All commands in a folder append to its logs, so the ledger cannot follow those."""
            return path in fed.logs or self._products.beyond_the_folder(spec, old, path, status)

        outer, absent = self._inputs(".", spec.flow.outer, beyond, is_any_tasks, is_fed, made, old)
        found.update((each.path, each) for each in outer if each.digest)
        remote = tuple(self._remote[path] for path in spec.flow.remote_inputs if path in self._remote)
        flow = spec.flow._replace(inputs=tuple(found[path] for path in sorted(found)), remote=remote)
        words += filter(None, (self._if_half_made(each.path) for each in outer if each.digest))
        words += [self._words_for(each, folder) for each, folder in ((lacking, spec.folder), (absent, ".")) if each]
        words += [
            f"remote input {path} is not on the machine, or has no files"
            for path in flow.remote_inputs
            if path not in self._remote
        ]
        return spec._replace(inputs=inputs, flow=flow), next(iter(words), None)

    def _if_half_made(self, path: str) -> str:
        found = self._ledger.classify(path, None)
        if found.kind is not Kind.OTHERS or not (task := found.writer) or task.is_done:
            return ""
        if not is_declared(
            task.spec._replace(outlog=None, errlog=None), path.removeprefix(paths.join(task.spec.folder, ""))
        ):
            return ""
        name = task.spec.name or task.spec.folder
        return f"its input {path} is from {name}, which has not succeeded. List that task, remove the file, or touch it"

    def _words_for(self, pattern: str, folder: str) -> str:
        unmade = ", and no task makes it" if self._request.is_pipeline or folder == "." else ""
        return f"input {pattern} is not in {self._request.work_dir / folder}{unmade}"

    def _inputs(
        self,
        folder: str,
        patterns: Sequence[str],
        before: Mapping[str, Input],
        is_a_product: Callable[[str, os.stat_result], bool],
        is_fed: Callable[[str, os.stat_result], bool] | None = None,
        made: Container[str] = (),
        reader: TaskState | None = None,
    ) -> tuple[tuple[Input, ...], str | None]:
        base, found, lacking, left_out = f"{self._root}/{folder}", dict[str, Input](), None, list[str]()
        replaced = self._replaced_after(reader, folder, patterns, before) if reader and self._state.later_ones else {}
        for pattern in patterns:
            matched = (pattern == "." and shared_disk.is_folder(base)) or (
                bool(made) and paths.pattern_in(folder, pattern) in made
            )
            matched = matched or bool(replaced and paths.select(pattern, replaced))
            for name, status in paths.expand(base, pattern, self._skip, self._globber):
                if self._is_the_drivers(folder, name, pattern):
                    continue
                matched, is_swept_in = True, name.rstrip("/") != pattern
                is_clutter = (paths.is_cache(name) and not paths.is_cache(pattern)) or (
                    is_swept_in and paths.is_facade_log(name) and name not in before
                )
                if (
                    is_clutter
                    or (is_fed and is_fed(paths.join(folder, name), status))
                    or (status.st_dev, status.st_ino) in self._own_output
                    or (is_swept_in and name not in before and is_a_product(name, status))
                ):
                    left_out.append(name)
                else:
                    found[name] = self._input(folder, name, status, before.get(name))
            lacking = lacking or (None if matched else pattern)
        found.update(replaced)
        for name in (
            _folders_of(left_out) - _folders_of(each for each in found if not each.endswith("/")) if left_out else ()
        ):
            if name not in before and name[:-1] not in patterns:  # It has only been made to hold them.
                found.pop(name, None)
        return tuple(found[name] for name in sorted(found)), lacking

    def _replaced_after(
        self, reader: TaskState, folder: str, patterns: Sequence[str], before: Mapping[str, Input]
    ) -> dict[str, Input]:
        """In an open run, an input that a later task has replaced or removed is still what the reader was given."""
        files = (each for each in before.values() if each.digest and paths.covers(patterns, each.path))
        return {
            each.path: each for each in files if self._products.is_a_later_ones(reader, paths.join(folder, each.path))
        }

    def _is_the_drivers(self, folder: str, name: str, pattern: str) -> bool:
        success_file = self._request.success_file
        if success_file and paths.join(folder, name) == success_file:
            if name == pattern:
                raise ConfigError(f"success_file {success_file} is also an input, and would be removed")
            return True
        return folder == "." and self._context.is_own(name)

    def _input(self, folder: str, name: str, status: os.stat_result, cached: Input | None) -> Input:
        if name.endswith("/"):
            return Input(name, "", 0, 0, False)
        cached = cached or self._hashed_for_others.get(paths.join(folder, name))
        if (
            cached
            and self._trusts_stamps
            and is_untouched(cached, status)
            and cached.executable == bool(status.st_mode & 0o100)
        ):
            return cached._replace(path=name) if cached.path != name else cached
        return self._hasher.describe(f"{self._root}/{folder}/{name}", name, status)

    @functools.cached_property
    def _hashed_for_others(self) -> dict[str, Input]:
        found = {each.path: each for tree in self._state.trees.values() for each in tree.common}
        for task in self._near:
            found.update((each.path, each) for each in task.spec.flow.inputs if each.size > 4096)
            found.update(
                (paths.join(task.spec.folder, each.path), each) for each in task.spec.inputs if each.size > 4096
            )
        return found


def _within_the_folder(words: Iterable[str]) -> list[str]:
    names = (posixpath.normpath(word) for word in words if word and len(os.fsencode(word)) <= _LONGEST_NAME)
    return [name for name in names if not (_IS_ELSEWHERE.search(name) or paths.is_in_ours(name))]


def _folders_of(names: Iterable[str]) -> set[str]:
    return {
        f"{folder}/"
        for nearest in {paths.parent(name.rstrip("/")) for name in names}
        for folder in (nearest, *paths.above(nearest))
    }
