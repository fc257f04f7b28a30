"""Which of the files and values that were only noticed have changed, and not by the hand of the task or a later one."""

from __future__ import annotations

import functools
import hashlib
import os
import posixpath
from collections import defaultdict
from collections.abc import Sequence

from dispatcher.engine.files.holding import Holding
from dispatcher.engine.ledger.ledger import Kind, Role, is_same_task
from dispatcher.engine.ledger.noticing import A_VALUE, INDEX, speaks_for
from dispatcher.engine.resume.products import Products
from dispatcher.engine.session import Session
from dispatcher.helpers import log, paths, shared_disk
from dispatcher.helpers.disk import digest_of
from dispatcher.helpers.mentions import is_a_script, is_among, mentions_in
from dispatcher.model import Input, TaskSpec
from dispatcher.record.entries import Entry, Noticed
from dispatcher.record.rows import TaskState

_SHARED = 64  # Lists and files that many tasks have are looked at once, as they come up again and again.


class Undeclared:
    def __init__(self, session: Session, holding: Holding, products: Products) -> None:
        self._session, self._books, self._products = session, holding.books, products
        self._root = str(session.request.work_dir)
        self._touched: dict[str, tuple[Input, ...]] = {}  # Lists with fresh stamps, so that nothing is read twice.
        self._differences = functools.lru_cache(_SHARED)(self._differences_in)
        self._now = functools.lru_cache(_SHARED * _SHARED)(self._books.noticer.now)

    def entries(self) -> list[Entry]:
        return [Noticed(self._touched)] if self._touched else []

    def changed(self, task: TaskState, spec: TaskSpec, index: int) -> list[str]:
        """Paths in the work dir, absolute ones, and `$NAME`s. `spec` and `index` are the task's as they are now."""
        found = []
        for key in task.noticed or ():
            has_the_index = self._session.state.notices[key][0].path == INDEX
            for before, now in self._differences(key, index if has_the_index else 0, spec.needs.profile):
                if before.size == A_VALUE or not self._is_explained(task, spec, before, now):
                    found.append(before.path)
        return found

    def has_grown(self, task: TaskState, name: str) -> bool:
        path, notices = paths.join(task.spec.folder, name), self._session.state.notices
        pairs = (
            (each, self._now(each, 0, "")) for key in task.noticed or () for each in notices[key] if each.path == path
        )
        return any(
            now and before.size and not before.digest.startswith("@") and self._has_only_grown(before, now)
            for before, now in pairs
        )

    def _differences_in(self, key: str, index: int, profile: str) -> list[tuple[Input, Input | None]]:
        pairs = [
            (each, self._now(each, index if each.path == INDEX else 0, profile))
            for each in self._session.state.notices[key]
        ]
        if any(now and now is not before and now != before and now.digest == before.digest for before, now in pairs):
            self._touched[key] = tuple(now if now and now.digest == before.digest else before for before, now in pairs)
        return [(before, now) for before, now in pairs if not now or now.digest != before.digest]

    def _is_explained(self, task: TaskState, spec: TaskSpec, before: Input, now: Input | None) -> bool:
        path, ledger = before.path, self._books.ledger
        name = posixpath.relpath(path, spec.folder) if not os.path.isabs(path) else path
        if self._session.request.is_open and self._is_a_neighbours(task, spec, path):
            return True
        found = ledger.classify(path, task)
        if found.is_own or (found.kind is Kind.EDITED and paths.covers(spec.writes, name)):
            return True
        if found.kind is Kind.OTHERS:
            return found.role is not Role.RESULT or not found.writer or ledger.began(found.writer) > ledger.began(task)
        if task.is_unaudited and name in dict((so_far := self._books.audit.so_far(task)).made + so_far.rewrote):
            return True
        is_a_program = before.executable or is_a_script(path)
        is_named = is_among(mentions_in(spec.steps).read, name)
        is_anyones = not (
            is_a_program or is_named or name.startswith(("../", "/")) or self._books.scopes.is_alone(task)
        )
        if now is None:
            return is_anyones or found.writing is not None or self._was_set_aside(path)
        if is_a_program or not self._products.may_be_a_jobs(path):
            return False
        if not (is_anyones or self._has_only_grown(before, now)):
            return False
        self._products.note_if_a_byproduct(path, shared_disk.status(os.path.join(self._root, path)))
        return True

    def _is_a_neighbours(self, task: TaskState, spec: TaskSpec, path: str) -> bool:
        """In an open run, a task's folder is looked at before the others who share it have said what is theirs."""
        name, others = path.removeprefix(paths.join(spec.folder, "")), self._by_folder[spec.folder]
        return any(
            not is_same_task(each, task) and speaks_for(each.spec, name) for each in others
        ) and not self._books.noticer.is_named_by(spec, path)

    @functools.cached_property
    def _by_folder(self) -> defaultdict[str, list[TaskState]]:
        found = defaultdict(list)
        for task in self._session.state.tasks.values():
            found[task.spec.folder].append(task)
        return found

    def _was_set_aside(self, path: str) -> bool:
        """By the driver, as another task's version that had made it has been replaced."""
        return any(task.is_dropped or task.is_unfinished for task in self._books.ledger.writers_of(path))

    def _has_only_grown(self, before: Input, now: Input) -> bool:
        """As a file does in which tasks keep count."""
        if now.size <= before.size or before.digest.startswith("@"):
            return now.size > before.size
        with open(os.path.join(self._root, before.path), "rb") as file:
            return digest_of(hashlib.sha256(file.read(before.size))) == before.digest


def words_for(changed: Sequence[str], spec: TaskSpec) -> tuple[str, str]:
    """The reason for the question, and how never to be asked it again."""
    names = log.some([path.removeprefix(paths.join(spec.folder, "")) for path in changed], 3)
    how = "list the file in forward_files or forward_common_files, or move it away if the task does not read it"
    if spec.forwards_named:
        how = "name the file with --send, or move it away if no task reads it"
    if changed[0].startswith("$"):
        how = (
            "give each task its own number in its command" if changed[0] == INDEX else "write the value itself in envs"
        )
    return f"{names} (not declared) changed", f"To be asked no more, {how}"
