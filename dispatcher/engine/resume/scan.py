"""Reading the inputs as they are on the disk now."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from dispatcher.engine.ledger.digests import Hasher, is_untouched
from dispatcher.engine.resume.links import Links
from dispatcher.engine.resume.products import Products
from dispatcher.engine.session import Session
from dispatcher.errors import ConfigError, MissingFileError
from dispatcher.helpers import log, paths, shared_disk
from dispatcher.helpers.disk import disk_errors
from dispatcher.helpers.lookup import Globber
from dispatcher.model import Input, TaskSpec
from dispatcher.record.rows import TaskState

_MOST_NAMED = 10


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
    products: Products,
    specs: Sequence[TaskSpec],
    olds: Sequence[TaskState | None],
    forerunners: Mapping[int, TaskState],
) -> Scan:
    request, result = session.request, Scan()
    reader, links = Reader(session, products, not request.options.rerun), Links(str(request.work_dir))
    with disk_errors(request.work_dir):
        result.common, lacking = reader.common()
        if lacking:
            result.missing_common = f"forward_common_files: {lacking} matches nothing in {request.work_dir}"
        folders = [spec.folder for spec in specs]
        links.require_targets(folders)
        for index, spec in enumerate(specs):
            inputs, lacking = reader.of_task(spec, olds[index] or forerunners.get(index))
            result.specs.append(spec._replace(inputs=inputs))
            if lacking:
                where = request.work_dir / spec.folder
                result.missing[index] = f"task {index} ({spec.name or spec.folder}): input {lacking} is not in {where}"
            if not inputs and shared_disk.is_file(f"{request.work_dir}/{spec.folder}"):
                raise ConfigError(f"task {index}: task_work_path {spec.folder} is a file, not a folder")
        result.aliases, result.linked = links.aliases(folders), links.linked(folders)
    return result


class Reader:
    """Each method returns the inputs, and a pattern that matches nothing if there is one."""

    def __init__(self, session: Session, products: Products, trusts_stamps: bool = True) -> None:
        self._request, self._state, self._products = session.request, session.state, products
        self._root, self._context = str(session.request.work_dir), session.request.machine.context
        self._trusts_stamps, self._hasher, self._globber = trusts_stamps, Hasher(), Globber()
        self._own_output = log.files_in_use()  # These grow all through the run, so they could never be sent.
        self._skip = set()
        if self._context.nearby and (remote_root := self._context.configured_root):
            with contextlib.suppress(OSError):  # It may lie in the work dir, and is no input.
                if not os.path.samefile(remote_root, self._root):
                    self._skip.add((shared_disk.status(remote_root).st_dev, shared_disk.status(remote_root).st_ino))

    def common(self) -> tuple[tuple[Input, ...], str | None]:
        before = {each.path: each for tree in self._state.trees.values() for each in tree.common}
        return self._inputs(".", self._request.forward_common, before, self._products.of_any_task)

    def of_task(self, spec: TaskSpec, old: TaskState | None) -> tuple[tuple[Input, ...], str | None]:
        before = {each.path: each for each in old.spec.inputs} if old else {}
        return self._inputs(spec.folder, spec.forward, before, functools.partial(self._products.of_task, spec, old))

    def _inputs(
        self,
        folder: str,
        patterns: Sequence[str],
        before: Mapping[str, Input],
        is_a_product: Callable[[str, os.stat_result], bool],
    ) -> tuple[tuple[Input, ...], str | None]:
        base, found, lacking, left_out = f"{self._root}/{folder}", dict[str, Input](), None, list[str]()
        for pattern in patterns:
            matched = pattern == "." and shared_disk.is_folder(base)
            for name, status in paths.expand(base, pattern, self._skip, self._globber):
                if self._is_the_drivers(folder, name, pattern):
                    continue
                matched, is_swept_in = True, name.rstrip("/") != pattern
                is_clutter = (paths.is_cache(name) and not paths.is_cache(pattern)) or (
                    is_swept_in and paths.is_facade_log(name) and name not in before
                )
                if (
                    is_clutter
                    or (status.st_dev, status.st_ino) in self._own_output
                    or (is_swept_in and name not in before and is_a_product(name, status))
                ):
                    left_out.append(name)
                else:
                    found[name] = self._input(folder, name, status, before.get(name))
            lacking = lacking or (None if matched else pattern)
        for name in (
            _folders_of(left_out) - _folders_of(each for each in found if not each.endswith("/")) if left_out else ()
        ):
            if name not in before and name[:-1] not in patterns:  # It has only been made to hold them.
                found.pop(name, None)
        return tuple(found[name] for name in sorted(found)), lacking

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
        for task in self._state.tasks.values():
            found.update(
                (paths.join(task.spec.folder, each.path), each) for each in task.spec.inputs if each.size > 4096
            )
        return found


def _folders_of(names: Iterable[str]) -> set[str]:
    return {
        f"{folder}/"
        for nearest in {paths.parent(name.rstrip("/")) for name in names}
        for folder in (nearest, *paths.above(nearest))
    }
