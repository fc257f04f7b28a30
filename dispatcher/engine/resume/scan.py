"""Reading the inputs as they are on the disk now."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dispatcher.engine.files.checkpoints import left_by
from dispatcher.engine.files.holding import Holding
from dispatcher.engine.request import Request
from dispatcher.engine.resume.links import Links
from dispatcher.engine.session import Session
from dispatcher.errors import ConfigError, MissingFileError
from dispatcher.helpers import log, paths
from dispatcher.helpers.disk import digest_of_file, disk_errors, stamp_of, sync_if_possible
from dispatcher.helpers.lookup import Globber
from dispatcher.model import Input, TaskSpec
from dispatcher.record.state import State

_TICK_NS = 20_000_000  # File times come from a clock that advances in ticks of up to 10 ms.
_COARSE_TICK_NS = 2_000_000_000  # For file systems that keep whole seconds.
_MAY_BE_MAPPED = 1 << 20
_MOST_NAMED = 10


@dataclass
class Scan:
    common: tuple[Input, ...] = ()
    specs: list[TaskSpec] = field(default_factory=list)  # With their inputs.
    missing_common: str | None = None  # Each says which pattern has no match.
    missing: dict[int, str] = field(default_factory=dict)  # By the task's position.
    aliases: list[str] = field(default_factory=list)  # Each names two tasks' folders that links make one.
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


def scan(session: Session, holding: Holding, specs: Sequence[TaskSpec]) -> Scan:
    request, result = session.request, Scan()
    reader, links = _Reader(request, session.state), Links(str(request.work_dir))
    with disk_errors(request.work_dir):
        result.common, lacking = reader.inputs(".", request.forward_common)
        if lacking:
            result.missing_common = f"forward_common_files: {lacking} matches nothing in {request.work_dir}"
        folders = [spec.folder for spec in specs]
        links.require_targets(folders)
        for index, spec in enumerate(specs):
            inputs, lacking = reader.inputs(
                spec.folder, spec.forward, holding.logs_to_ignore(spec), reader.checkpoints(spec)
            )
            result.specs.append(spec._replace(inputs=inputs))
            if lacking:
                where = request.work_dir / spec.folder
                result.missing[index] = f"task {index} ({spec.name or spec.folder}): input {lacking} is not in {where}"
            if not inputs and os.path.isfile(f"{request.work_dir}/{spec.folder}"):
                raise ConfigError(f"task {index}: task_work_path {spec.folder} is a file, not a folder")
        result.aliases, result.linked = links.aliases(folders), links.linked(folders)
    return result


class _Reader:
    def __init__(self, request: Request, state: State) -> None:
        self._root = str(request.work_dir)
        self._is_own = request.machine.context.is_own
        self._success_file = request.success_file
        self._trusts_stamps = not request.options.rerun
        self._skip = set()
        self._own_output = log.files_in_use()  # These grow all through the run, so they could never be sent.
        if request.machine.context.nearby and (remote_root := request.machine.context.configured_root):
            with contextlib.suppress(OSError):  # It may lie in the work dir, and is no input.
                if not os.path.samefile(remote_root, self._root):
                    self._skip.add((os.stat(remote_root).st_dev, os.stat(remote_root).st_ino))
        self._state = state
        self._read: dict[tuple[int, int], tuple[str, int]] = {}  # So a file linked into 200 folders is read once.
        self._globber = Globber()

    @functools.cached_property
    def _known(self) -> dict[str, TaskSpec]:
        """The newest task of each folder."""
        return {task.spec.folder: task.spec for task in self._state.tasks.values()}

    @functools.cached_property
    def _cached(self) -> dict[str, Input]:
        """The inputs that are not among those tasks', by path."""
        found = {each.path: each for tree in self._state.trees.values() for each in tree.common}
        for task in self._state.tasks.values():
            if self._known[task.spec.folder] is not task.spec:
                found.update((paths.join(task.spec.folder, each.path), each) for each in task.spec.inputs)
        return found

    def inputs(
        self, folder: str, patterns: Sequence[str], logs: Sequence[str] = (), checkpoints: Sequence[str] = ()
    ) -> tuple[tuple[Input, ...], str | None]:
        """`logs`, like the success file, are no inputs for having turned up in a folder or a pattern.

        Nor are the `checkpoints`, or the facade's log, that have turned up since the task was first recorded.
        """
        if not patterns:
            return (), None
        base = f"{self._root}/{folder}"
        before = {each.path: each for each in self._known[folder].inputs} if folder in self._known else {}
        found, lacking = {}, None
        for pattern in patterns:
            matched = pattern == "." and os.path.isdir(base)
            for name, status in paths.expand(base, pattern, self._skip, self._globber):
                if (folder == "." and self._is_own(name)) or (name in logs and name != pattern):
                    matched = matched or name in logs
                    continue
                if checkpoints and name not in before and name != pattern and paths.covers(checkpoints, name):
                    matched = True
                    continue
                if self._success_file and paths.join(folder, name) == self._success_file:
                    if name == pattern:
                        raise ConfigError(f"success_file {self._success_file} is also an input, and would be removed")
                    continue
                cached = before.get(name) or self._cached.get(paths.join(folder, name))
                is_facade_log = not cached and name != pattern and paths.is_facade_log(name)
                if is_facade_log or (status.st_dev, status.st_ino) in self._own_output:
                    matched = True
                    continue
                found[name], matched = self._input(f"{base}/{name}", name, status, cached), True
            lacking = lacking or (None if matched else pattern)
        return tuple(found[name] for name in sorted(found)), lacking

    def checkpoints(self, spec: TaskSpec) -> Sequence[str]:
        known = self._known.get(spec.folder)
        return left_by(known, spec) if known and known.checkpoints else ()

    def _input(self, path: str, name: str, status: os.stat_result, cached: Input | None) -> Input:
        if name.endswith("/"):
            return Input(name, "", 0, 0, False)
        if cached and self._trusts_stamps and _is_untouched(cached, status):
            return cached._replace(path=name) if cached.path != name else cached
        stamp, executable = stamp_of(status), bool(status.st_mode & 0o100)
        node = (status.st_dev, status.st_ino)
        if node in self._read:
            digest, stamp = self._read[node]
        else:
            tick = _TICK_NS if status.st_mtime_ns % 10**9 else _COARSE_TICK_NS
            if time.time_ns() - max(status.st_mtime_ns, status.st_ctime_ns) < tick:
                stamp = 0  # It could change again without its times changing.
            if status.st_size >= _MAY_BE_MAPPED:
                # Until it is on the disk, a further write through an open memory map would not change its times.
                sync_if_possible(Path(path))
            digest = digest_of_file(path)
            if status.st_size > 4096:
                self._read[node] = digest, stamp
        return Input(sys.intern(name), digest, status.st_size, stamp, executable, status.st_mtime_ns)


def _is_untouched(file: Input, status: os.stat_result) -> bool:
    _, _, size, stamp, executable, _ = file
    return stamp == stamp_of(status) and size == status.st_size and executable == (status.st_mode & 0o100 > 0)
