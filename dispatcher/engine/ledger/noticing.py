"""What a task plainly depends on, although nobody declared it. It is not in the hash: when it changes, the driver asks.

A list holds `Input`s. A file's path is relative to the work dir or absolute, and `executable` says that it is run.
"""

from __future__ import annotations

import bisect
import functools
import glob
import os
import re
import stat
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence

from dispatcher.config import reading
from dispatcher.contexts.base import Context
from dispatcher.engine.ledger.digests import Hasher, is_untouched
from dispatcher.engine.ledger.ledger import Kind, Ledger, Role
from dispatcher.engine.session import Session, growing, until_next_admission
from dispatcher.helpers import log, paths
from dispatcher.helpers.digests import fingerprint
from dispatcher.helpers.disk import all_below
from dispatcher.helpers.lookup import Patterns
from dispatcher.helpers.mentions import Mentions, is_among, mentions_in
from dispatcher.helpers.shared_disk import status_of
from dispatcher.model import Input, TaskSpec
from dispatcher.record.entries import Entry, Noticed
from dispatcher.record.rows import TaskState
from dispatcher.script.words import variables_in

INDEX = "$DISPATCHER_TASK_INDEX"
A_VALUE = -1  # In the place of a size.
SMALL = 1 << 20  # A larger file goes by its size and time,
SMALL_IF_NAMED = 64 << 20  # unless a command names it.
MOST_HASHED = 256 << 20  # Of one folder.

# Editors, tools and file systems make these as they please, and the last are notes.
_CLUTTER = re.compile(
    r"__pycache__|\.DS_Store|nohup\.out|dpdispatcher\.log|tag_failure_\d+|\.nfs.*|.*\.sw.|.*~|\.?#.*|.*\.(md|ipynb)"
)
_PICTURE = re.compile(r".*\.(png|pdf|svg|jpe?g|gif|eps|html)", re.IGNORECASE)
_SET_BY_THE_JOB = re.compile(r"(SLURM|PBS|LSB|SGE|(DP)?DISPATCHER)_.*|(OLD)?PWD|TMPDIR|HOSTNAME|REMOTE_ROOT")
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)\})")


class Noticer:
    def __init__(self, session: Session, context: Context, ledger: Ledger) -> None:
        self._session, self._context, self._ledger = session, context, ledger
        self._root, self._hasher = str(session.request.work_dir), Hasher()
        self._known: dict[str, Input] = {}  # The files outside the tasks' folders, as they were last seen.

    def notice(self, tasks: Iterable[tuple[TaskState, TaskSpec, int]]) -> list[Entry]:
        """Each comes with its description and its index as they are now."""
        lists, of_tasks = dict[str, tuple[Input, ...]](), {}
        for task, spec, index in tasks:
            keyed = [self._of_profile(spec.needs.profile), *self._lists_of(task, spec, index)]
            lists.update(
                (key, files) for key, files in keyed if files and self._session.state.notices.get(key) is not files
            )
            keys = tuple(key for key, files in keyed if files)
            if keys != task.noticed and (keys or task.noticed or task.job):
                of_tasks[task.uid] = keys
        return [Noticed(lists, of_tasks)] if lists or of_tasks else []

    def at_its_start(self, task: TaskState, start: float, names: set[str] | None) -> list[Entry]:
        """What changed in its folder while it was waiting, it has read as it is now."""
        state, folder = self._session.state, task.spec.folder
        if not self._context.in_place or task.is_dropped or task.noticed is None or names is None or task.has_kept_work:
            return []
        lists = [state.notices.get(key, ()) for key in task.noticed]
        own = (
            {each.path: each for files in lists for each in files if each.size != A_VALUE}
            if folder not in self._crowded
            else {}
        )
        inputs = {each.path for each in task.spec.inputs}
        appeared = {paths.join(folder, name) for name in names - inputs if folder not in self._crowded} - own.keys()
        found = ((path, status_of(os.path.join(self._root, path))) for path in (*own, *appeared))
        early = {
            path: status
            for path, status in found
            if status and stat.S_ISREG(status.st_mode) and status.st_ctime_ns < start
        }
        fresh = {
            path: self._describe(path, status, own[path].executable)
            for path, status in early.items()
            if path in own and not is_untouched(own[path], status)
        }
        unseen = [
            (path, early[path])
            for path in sorted(appeared & early.keys())
            if self._counts(task, task.spec, path, early[path])
        ]
        if not fresh and not unseen:
            return []
        lists = [tuple(fresh.get(each.path, each) for each in files) for files in lists]
        keyed = dict(map(_keyed, filter(None, [*lists, tuple(self._describe_all(unseen))])))
        return [Noticed(keyed, {task.uid: tuple(keyed)})]

    def now(self, file: Input, index: int, profile: str) -> Input | None:
        """The same file or value as it is now, which costs one `stat` if it is untouched. None if it is gone."""
        if file.size == A_VALUE:
            values = {each.path: each for each in self._values(profile)}
            return self._index(index) if file.path == INDEX else values.get(file.path, file)
        status = status_of(os.path.join(self._root, file.path))
        if status is None or not stat.S_ISREG(status.st_mode):
            return None
        if is_untouched(file, status) or (status.st_dev, status.st_ino) in self._not_for_tasks:
            return file
        return self._describe(file.path, status, file.executable, 0 if file.digest.startswith("@") else SMALL_IF_NAMED)

    def is_named_by(self, spec: TaskSpec, path: str) -> bool:
        mentions = mentions_in(spec.steps)
        return is_among(mentions.read, path.removeprefix(paths.join(spec.folder, ""))) or any(
            each == path for each, _, _ in self._named(mentions, spec.folder, spec.needs.profile)
        )

    def _lists_of(self, task: TaskState, spec: TaskSpec, index: int) -> Iterator[tuple[str, tuple[Input, ...]]]:
        text = "\n".join(spec.steps)
        own = [self._index(index)] if INDEX[1:] in text else []
        if self._context.in_place or (self._context.nearby and re.search(r"(?<![\w.])[/~$]", text)):
            named = self._named(mentions_in(spec.steps), spec.folder, spec.needs.profile)
            own += [
                self._look_at(path, status, is_run)
                for path, status, is_run in named
                if not (
                    spec.forwards_named and path.startswith(paths.join(spec.folder, "")) and not os.path.isabs(path)
                )
                and self._counts(task, spec, path, status, is_named=True)
            ]
        if self._context.in_place and spec.folder in self._crowded:
            yield self._of_a_shared_folder(task, spec)
        elif self._context.in_place:
            seen = {each.path for each in own}
            own += self._describe_all(
                each for each in self._files_in(spec.folder) if each[0] not in seen and self._counts(task, spec, *each)
            )
        if own:
            yield _keyed(tuple(own))

    def _index(self, position: int) -> Input:
        return _value(INDEX, str(self._session.request.index_of(position)))

    def _of_profile(self, profile: str) -> tuple[str, tuple[Input, ...]]:
        if profile not in self._shared_lists:
            resources = self._session.request.all_resources[profile]
            sourced = tuple(f"source {entry}" for entry in resources.source_list)
            named = (
                self._named(mentions_in((*sourced, *resources.prepend_script)), ".", profile)
                if self._context.nearby
                else ()
            )
            files = [
                self._look_at(path, status, is_run)
                for path, status, is_run in named
                if self._counts_for_all(path, status)
            ]
            self._shared_lists[profile] = _keyed((*self._values(profile), *files))
        return self._shared_lists[profile]

    def _of_a_shared_folder(self, task: TaskState, spec: TaskSpec) -> tuple[str, tuple[Input, ...]]:
        """What no task there declares or names is there for all."""
        if (key := f"/{spec.folder}") not in self._shared_lists:
            files = (
                each
                for each in self._files_in(spec.folder)
                if each[0] not in self._spoken_for and not self._outputs.covers(each[0])
            )
            self._shared_lists[key] = _keyed(
                tuple(self._describe_all(each for each in files if self._counts(task, spec, *each)))
            )
        return self._shared_lists[key]

    def _values(self, profile: str) -> list[Input]:
        """Only their digests are kept. Jobs on another host take them from that one."""
        envs = self._session.request.all_resources[profile].envs if self._context.nearby else {}
        names = {name for value in envs.values() for name in variables_in(str(value))} - envs.keys()
        return [
            _value(f"${name}", os.environ.get(name)) for name in sorted(names) if not _SET_BY_THE_JOB.fullmatch(name)
        ]

    def _named(self, mentions: Mentions, folder: str, profile: str) -> Iterator[tuple[str, os.stat_result, bool]]:
        envs, seen = self._session.request.all_resources[profile].envs, set()
        for word in mentions.read:
            text = os.path.expanduser(self._expanded(word, envs)) if word[0] == "~" or "$" in word else word
            if not (self._context.in_place or os.path.isabs(text)) or text.startswith(("/dev/", "/proc/", "/sys/")):
                continue  # With copies, a relative name is that of a declared input.
            base = f"{self._root}/{folder}"
            is_a_pattern = paths.is_glob(text) and "/" in text and "\0" not in text and "**" not in text
            for name in sorted(glob.glob(text, root_dir=base)) if is_a_pattern else [text]:
                path = self._path_of(folder, name) if "\0" not in name else ""
                status = status_of(os.path.join(self._root, path))
                if status and stat.S_ISREG(status.st_mode) and path not in seen:
                    seen.add(path)
                    yield path, status, word in mentions.run

    def _expanded(self, text: str, envs: Mapping[str, object]) -> str:
        def value(found: re.Match[str]) -> str:
            name = found[1] or found[2]
            if name in envs:
                return self._expanded(str(envs[name]), {key: each for key, each in envs.items() if key != name})
            if name == "REMOTE_ROOT" and self._context.in_place:
                return self._root
            return found[0] if _SET_BY_THE_JOB.fullmatch(name) else os.environ.get(name, found[0])

        return _VARIABLE.sub(value, text)

    def _path_of(self, folder: str, name: str) -> str:
        path = os.path.join(self._root, folder, name)
        if ".." in name.split("/"):  # The task's folder may be a link.
            path = f"{os.path.realpath(os.path.dirname(path))}/{os.path.basename(path)}"
        return os.path.normpath(path).removeprefix(f"{self._root}/")

    def _files_in(self, folder: str) -> Iterator[tuple[str, os.stat_result]]:
        start = len(self._root) + 1

        def is_left_out(each: os.DirEntry[str]) -> bool:
            return each.is_dir() and (
                each.name.startswith(".") or each.path[start:] in self._folders or paths.is_cache(each.name)
            )

        for each in all_below(f"{self._root}/{folder}".removesuffix("/."), but=is_left_out):
            if not each.is_dir() and (status := status_of(each.path)) and stat.S_ISREG(status.st_mode):
                yield each.path[start:], status

    def _counts(
        self, task: TaskState, spec: TaskSpec, path: str, status: os.stat_result, is_named: bool = False
    ) -> bool:
        name = path.removeprefix(paths.join(spec.folder, ""))
        is_declared = name in spec.writes or _is_an_input(spec, name) or paths.covers(spec.checkpoints, name)
        is_declared = is_declared or (bool(spec.flow.outer or spec.flow.feeds) and paths.covers(spec.reads, path))
        is_clutter = any(map(_CLUTTER.fullmatch, name.split("/"))) or "/." in f"/{paths.parent(name)}".removesuffix(
            "/."
        )
        if is_declared or not self._counts_for_all(path, status):
            return False
        if not is_named and (
            is_clutter or f"{self._root}/{path}" in self._descriptions or self._is_a_plot(task, path, status)
        ):
            return False
        found = self._ledger.classify(path, task)
        if found.role is Role.REWROTE or found.kind is Kind.USERS:
            return True
        # What a later stage has made, this one has not read.
        return found.kind is Kind.OTHERS and (
            is_named or (found.writer is not None and self._ledger.began(found.writer) < self._ledger.began(task))
        )

    def _is_a_plot(self, task: TaskState, path: str, status: os.stat_result) -> bool:
        """A picture that is newer than a result which the task has made without it."""
        notices = self._session.state.notices
        for version in self._ledger.versions_of(task)[1:] if _PICTURE.fullmatch(path) else ():
            is_newer = any(0 < mtime <= status.st_mtime_ns for _, mtime in version.files)
            if is_newer and not any(
                each.path == path for key in version.noticed or () for each in notices.get(key, ())
            ):
                return True
        return False

    def _counts_for_all(self, path: str, status: os.stat_result) -> bool:
        request = self._session.request
        if (
            path in self._session.common_inputs
            or path == request.success_file
            or paths.covers(request.backward_common, path)
        ):
            return False
        return (status.st_dev, status.st_ino) not in self._not_for_tasks and not paths.is_in_ours(path)

    def _look_at(self, path: str, status: os.stat_result, is_run: bool) -> Input:
        """Thousands of tasks may name one file."""
        if path not in self._known or not is_untouched(self._known[path], status):
            file = self._describe(path, status, is_run, SMALL_IF_NAMED)
            if len(self._known) > 1000:
                self._known.clear()
            self._known[path] = file
        return self._known[path]._replace(executable=is_run)

    def _describe_all(self, files: Iterable[tuple[str, os.stat_result]]) -> Iterator[Input]:
        room = MOST_HASHED
        for path, status in sorted(files, key=lambda each: (each[1].st_size, each[0])):
            yield self._describe(path, status, False, min(SMALL, room))
            room -= status.st_size

    def _describe(self, path: str, status: os.stat_result, is_run: bool, small: int = SMALL) -> Input:
        try:
            if 0 < status.st_size <= small or not status.st_size:
                return self._hasher.describe(os.path.join(self._root, path), path, status)._replace(executable=is_run)
        except OSError:
            pass  # It may not be read.
        digest = f"@{status.st_size}.{status.st_mtime_ns}"
        return Input(path, digest, status.st_size, status.st_mtime_ns + status.st_ctime_ns, is_run, status.st_mtime_ns)

    @until_next_admission
    def _shared_lists(self) -> dict[str, tuple[str, tuple[Input, ...]]]:
        """By profile, or by a slash and the folder."""
        return {}

    @growing
    def _folders(self, tasks: Iterable[TaskState]) -> set[str]:
        return {task.spec.folder for task in tasks}

    @until_next_admission
    def _crowded(self) -> set[str]:
        """The folders of several listed tasks."""
        seen, found = set[str](), set[str]()
        for folder in (task.spec.folder for task in self._session.state.listed):
            (found if folder in seen else seen).add(folder)
        return found

    @until_next_admission
    def _sharing(self) -> Sequence[TaskSpec]:
        return [task.spec for task in self._session.state.listed if task.spec.folder in self._crowded]

    @until_next_admission
    def _spoken_for(self) -> set[str]:
        return {os.path.normpath(paths.join(spec.folder, name)) for spec in self._sharing for name in _names_of(spec)}

    @until_next_admission
    def _outputs(self) -> Patterns:
        return Patterns((spec.folder, each) for spec in self._sharing for each in _outputs_of(spec))

    @functools.cached_property
    def _not_for_tasks(self) -> set[tuple[int, int]]:
        return log.files_in_use()

    @functools.cached_property
    def _descriptions(self) -> set[str]:
        """The files that describe the submission. What an edit of them changes is seen anyway."""
        main = getattr(sys.modules.get("__main__"), "__file__", None)
        return {*reading.files_read, *([os.path.realpath(main)] if main else [])}


def speaks_for(spec: TaskSpec, name: str) -> bool:
    """Whether, in a folder that tasks share, the file is this one's business and not everyone's."""
    return name in map(os.path.normpath, _names_of(spec)) or paths.covers(_outputs_of(spec), name)


def _names_of(spec: TaskSpec) -> tuple[str, ...]:
    mentions = mentions_in(spec.steps)
    return (*(each.path for each in spec.inputs), *mentions.read, *mentions.written)


def _outputs_of(spec: TaskSpec) -> list[str]:
    return [each for each in spec.writes if each not in (".", "*")]


def _is_an_input(spec: TaskSpec, name: str) -> bool:
    place = bisect.bisect_left(spec.inputs, name, key=lambda each: each.path)
    return place < len(spec.inputs) and spec.inputs[place].path == name


def _value(name: str, value: str | None) -> Input:
    return Input(name, fingerprint([name, value], 8), A_VALUE, 0, False)


def _keyed(files: tuple[Input, ...]) -> tuple[str, tuple[Input, ...]]:
    return fingerprint([(each.path, each.digest, each.executable) for each in files], 12), files
