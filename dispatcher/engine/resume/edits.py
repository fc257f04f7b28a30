"""What has become of a task's declared inputs since they were hashed, and by whose hand. The ledger knows."""

from __future__ import annotations

import functools
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass, field

from dispatcher.engine.files.holding import Holding
from dispatcher.engine.ledger.ledger import Kind, is_as_hashed
from dispatcher.engine.request import Request
from dispatcher.engine.resume import hashes
from dispatcher.engine.resume.products import Products, is_only_swept_in
from dispatcher.engine.session import Session
from dispatcher.helpers import paths
from dispatcher.helpers.lookup import Listing, Patterns
from dispatcher.helpers.paths import CATCH_ALLS
from dispatcher.helpers.shared_disk import status_of
from dispatcher.model import Input, TaskSpec
from dispatcher.record.entries import Finding
from dispatcher.record.rows import TaskState
from dispatcher.record.values import GONE, Ending, Files, Phase


@dataclass(slots=True)
class Changes:
    """Names in the task's folder, or for common inputs in the work dir."""

    edited: list[str] = field(default_factory=list)  # By its user, or by another task.
    unclear: list[str] = field(default_factory=list)  # While it ran: by the task, or by its user.
    rewritten: list[str] = field(default_factory=list)  # By the task.


class Edits:
    def __init__(self, session: Session, holding: Holding, products: Products, common: tuple[Input, ...]) -> None:
        """`common` are the common inputs as they are now."""
        self._request, self._state, self._holding = session.request, session.state, holding
        self._ledger, self._products, self._common = holding.books.ledger, products, common
        self._common_digest = hashes.of_common(common)
        self._in_trees: dict[str, Changes] = {}

    def of(self, task: TaskState, now: TaskSpec) -> Changes:
        found, spec = Changes(), task.spec
        audit = self._holding.books.audit.so_far(task) if task.is_unaudited and now.inputs != spec.inputs else Finding()
        doubts, rewrote = dict(task.doubts + audit.doubts), dict(task.rewrote + audit.rewrote)
        for name, time in doubts.items():
            if time and _is_as_left(self._request, task, name, time):
                found.unclear.append(name)
            elif name not in dict(task.made + audit.made):
                found.edited.append(
                    posixpath.normpath(paths.join(spec.folder, name)) if name.startswith("../") else name
                )
        for name, before, file in _differences(spec.inputs, now.inputs):
            if name in doubts or (file is None and self._is_fed(now, paths.join(spec.folder, name), before)):
                continue
            if _is_only_named(now, name) and name.endswith("/") and not before and task.phase is not Phase.FAILED:
                continue  # It has done without that folder, or has made it.
            is_its_own = _is_only_named(now, name) and file and self._holding.has_copies and task.is_done
            if (name in rewrote and _is_as_left(self._request, task, name, rewrote[name])) or (
                is_its_own and file and self._products.was_made_by(task, name, file.mtime)
            ):
                found.rewritten.append(name)
            else:
                self._judge(found, task, now.forward, name, before, file, now.inputs)
        for common in (self._common_changes_for(task), self._beyond_its_folder(spec, now)):
            if not (common.edited or common.unclear):
                continue
            judged = {posixpath.normpath(paths.join(spec.folder, name)) for name in (*doubts, *found.rewritten)}
            found.edited += [path for path in common.edited if path not in judged]
            found.unclear += [path for path in common.unclear if path not in judged]
        return found

    def _beyond_its_folder(self, spec: TaskSpec, now: TaskSpec) -> Changes:
        found = Changes([name for name, _, _ in _differences(spec.flow.remote, now.flow.remote)])
        for path, before, file in _differences(spec.flow.inputs, now.flow.inputs):
            what = self._ledger.classify(path, None)
            is_put_back = not file and what.kind is Kind.OTHERS and not self._is_fed(now, path, before)
            is_a_new_result = file and not before and what.is_anothers_result
            if is_put_back or is_a_new_result or (file and what.kind is Kind.USERS and what.writing):
                found.edited.append(path)
            elif file or not self._is_fed(now, path, before):
                self._judge(found, None, now.flow.outer, path, before, file, now.flow.inputs)
        return found

    def _is_fed(self, spec: TaskSpec, path: str, before: Input | None) -> bool:
        """Whether what was an input is now a producer's result, with the same content."""
        what = self._ledger.classify(path, None) if spec.flow.feeds else None
        writer = what.writer if what and what.kind is Kind.OTHERS else None
        is_a_result = writer is not None and any(feed.task == writer.first_uid for feed in spec.flow.feeds)
        if is_a_result and before and before.digest:
            return is_as_hashed(f"{self._request.work_dir}/{path}", [before])
        return is_a_result

    def in_tree(self, tree: str) -> Changes:
        if tree not in self._in_trees:
            found = self._in_trees[tree] = Changes()
            for name, before, file in _differences(self._state.trees[tree].common, self._common):
                self._judge(found, None, self._request.forward_common, name, before, file, self._common)
        return self._in_trees[tree]

    def _common_changes_for(self, task: TaskState) -> Changes:
        was_accepted = task.new_key and task.new_key.startswith(hashes.of_task(task.spec, self._common_digest))
        return Changes() if was_accepted else self.in_tree(task.tree)

    def _judge(
        self,
        found: Changes,
        task: TaskState | None,
        listed: Sequence[str],
        name: str,
        before: Input | None,
        file: Input | None,
        all_now: tuple[Input, ...],
    ) -> None:
        """For an input that is new, gone or different. With no `task`, it is a common one."""
        path = paths.join(task.spec.folder, name) if task else name
        what = self._ledger.classify(path, task)
        is_by_ours = what.kind is Kind.OTHERS and self._products.is_ours(what.writer)
        is_a_known_result = what.is_anothers_result and what.writer is not None
        if file is None:
            is_explained = what.kind is Kind.ABSENT and (what.writing is not None or self._to_be_made.covers(path))
            is_let_off = self._request.allows_absent and _leaves_no_match(listed, all_now, name)
            found.edited += [] if is_explained or is_let_off or paths.is_cache(name) else [name]
        elif before and self._products.was_only_made_executable(task, path, before, file):
            return
        elif before and (what.is_own or self._products.is_a_common_output(path, what) or (is_by_ours and not task)):
            found.rewritten.append(name)
        elif what.kind is Kind.OTHERS and ((not before and is_only_swept_in(listed, name)) or self._is_tolerated(task)):
            return
        elif not (before or is_a_known_result) and self._may_be_a_byproduct(task, path):
            found.unclear += [name] if self._is_beside_inputs(task, name) and not is_only_swept_in(listed, name) else []
        else:
            found.edited.append(name)

    def _may_be_a_byproduct(self, task: TaskState | None, path: str) -> bool:
        """Of a job that is still at work."""
        is_anyones = not self._holding.books.scopes.is_alone(task) if task else self._products.times_tell
        return is_anyones and self._products.may_be_a_jobs(path)

    def _is_beside_inputs(self, task: TaskState | None, name: str) -> bool:
        """Programs keep their caches in folders of their own."""
        hashed = task.spec.inputs if task else (each for tree in self._state.trees.values() for each in tree.common)
        return "/" not in name or any(each.path == f"{paths.parent(name)}/" for each in hashed)

    def _is_tolerated(self, task: TaskState | None) -> bool:
        """A program written for dpdispatcher may have a later stage rewrite an earlier one's inputs."""
        is_part_way = self._state.ending is not Ending.COMPLETE or (task is not None and not task.completed)
        return self._request.options.allow_overlaps and is_part_way

    @functools.cached_property
    def _to_be_made(self) -> Patterns:
        """In place, an old result is set aside when its task starts again."""
        unfinished = (task.spec for task in self._state.listed if task.job and task.is_unfinished)
        return Patterns((spec.folder, each) for spec in unfinished for each in spec.results if each not in CATCH_ALLS)


def own_rewritings(task: TaskState, request: Request, with_unclear: bool = True) -> list[str]:
    """The user's files that an attempt has changed, or may have, and that are still as it left them."""
    changed: Files = (*task.rewrote, *(each for each in task.doubts if each[1] and with_unclear))
    left = (name for name, time in changed if not paths.is_cache(name) and _is_as_left(request, task, name, time))
    hashed = {each.path: [each] for each in task.spec.inputs}  # One that is back may have the time of what it replaced.
    folder = f"{request.work_dir}/{task.spec.folder}"
    return [name for name in left if not is_as_hashed(f"{folder}/{name}", hashed.get(name, []))]


def _is_only_named(spec: TaskSpec, name: str) -> bool:
    return spec.forwards_named and not paths.covers(spec.forward, name)


def _is_as_left(request: Request, task: TaskState, name: str, time: int) -> bool:
    status = status_of(f"{request.work_dir}/{task.spec.folder}/{name}")
    return (status.st_mtime_ns if status else GONE) == time


def _differences(before: tuple[Input, ...], now: tuple[Input, ...]) -> list[tuple[str, Input | None, Input | None]]:
    """A folder that has come or gone is one only if it is empty."""
    if before == now:
        return []
    old, new = {each.path: each for each in before}, {each.path: each for each in now}
    names = [
        name
        for name in sorted(old | new)
        if name not in old or name not in new or hashes.content([old[name]]) != hashes.content([new[name]])
    ]
    filled = {f"{paths.parent(name.rstrip('/'))}/" for name in names}
    return [(name, old.get(name), new.get(name)) for name in names if name not in filled]


def _leaves_no_match(listed: Sequence[str], now: tuple[Input, ...], gone: str) -> bool:
    there = Listing(file.path for file in now)
    return any(paths.covers([entry], gone) and not there.select(entry) for entry in listed)
