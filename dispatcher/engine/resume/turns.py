"""In an open run, a task reads what came before it, and nothing that a later one makes, whatever its patterns.

A task's *earlier readers* came before it, and read or have as an output what it writes. It is put in a job only once
they have ended: it is refused unless it comes after those that have not, and then held back until its producers are
home. The record keeps them, as a script that starts again submits them before the driver has heard of the later task.

A wildcard may enter an output only if that is a folder, which is not known until it is made. No race is refused for
that: such a reader counts if it has ended or is waited for. Otherwise the last look finds out: see meanwhile.py.
"""

from __future__ import annotations

import functools
from collections.abc import Container, Iterable, Iterator, Sequence

from dispatcher.engine.ledger.ledger import is_as_hashed
from dispatcher.engine.resume.decisions import Circumstances, Decision, Treatment
from dispatcher.engine.resume.identity import describe
from dispatcher.engine.rules import graph, pipeline
from dispatcher.engine.rules.graph import Meeting
from dispatcher.engine.session import Session
from dispatcher.errors import ConfigError
from dispatcher.helpers import log, paths
from dispatcher.helpers.shared_disk import status_of
from dispatcher.model import TaskSpec
from dispatcher.record.entries import CameLater, Entry
from dispatcher.record.rows import TaskState
from dispatcher.record.values import Phase


class Turns:
    """Of the tasks that are being admitted. Only a session's first come several at once; the others one by one."""

    def __init__(self, session: Session, circumstances: Circumstances, decisions: Sequence[Decision]) -> None:
        self._session, self._state, self._start = session, session.state, session.admitted
        self._around, self._upstream, self._decisions = circumstances, circumstances.upstream, decisions
        is_in_turn = session.request.is_open and not session.request.options.allow_overlaps
        self._specs = circumstances.scan.specs if is_in_turn else []

    def require(self) -> None:
        for index, spec in enumerate(self._specs):
            _require_no_common_input(self._session, spec)
            self._require_unread(index)
            if self._decisions[index].treatment is Treatment.RUN:
                self._require_no_race(spec, self._racing(index, self._met(index, Meeting.CERTAIN)))
                if former := self._former(index):
                    require_no_later_results(self._session, former, spec, but=self._producers(index))

    def entries(self, uids: Sequence[str]) -> list[Entry]:
        """A script that leaves a reader out changes nothing. One that submits it after its producer does."""
        was, now = dict[str, tuple[str, ...]](), dict[str, tuple[str, ...]]()
        for index in range(len(self._specs)):
            was[uids[index]] = old.earlier_readers if (old := self._around.olds[index]) else ()
            now[uids[index]] = self._earlier_readers(index, uids)
            family = self._family(self._start + index, uids)
            for task in (each for each in self._producers(index) if family in each.earlier_readers):
                uid = uids[self._around.olds.index(task)] if task in self._around.olds else task.uid
                was.setdefault(uid, task.earlier_readers)
                now[uid] = tuple(each for each in now.get(uid, task.earlier_readers) if each != family)
        news = {uid: families for uid, families in now.items() if families != was[uid]}
        return [CameLater(news)] if news else []

    def _earlier_readers(self, index: int, uids: Sequence[str]) -> tuple[str, ...]:
        possible = self._met(index, Meeting.POSSIBLE) if self._decisions[index].treatment is Treatment.RUN else []
        racing = {self._family(each, uids) for each in self._racing(index, possible)}
        known = former.earlier_readers if (former := self._former(index)) else ()
        readers = (self._family(each, uids) for each in (*self._met(index, Meeting.CERTAIN), *possible))
        return tuple(family for family in dict.fromkeys((*known, *readers)) if family not in racing)

    def _met(self, index: int, how: Meeting) -> list[int]:
        return [position for position, meeting in self._readers.get(index, {}).items() if meeting is how]

    @functools.cached_property
    def _readers(self) -> dict[int, dict[int, Meeting]]:
        """The positions of each task's earlier readers, by its index."""
        if not self._start:
            return graph.earlier_readers(self._specs, 0)
        near = self._around.neighbourhoods.readers_of(self._specs[0].folder)
        found = graph.earlier_readers([*(task.spec for task in near), *self._specs], len(near)) if near else {}
        return {0: dict(sorted((near[place].index, how) for place, how in found.get(len(near), {}).items()))}

    def _former(self, index: int) -> TaskState | None:
        return self._around.olds[index] or self._around.forerunners.get(self._start + index)

    def _task_at(self, position: int) -> TaskState | None:
        return self._state.listed[position] if position < self._start else self._former(position - self._start)

    def _spec_at(self, position: int) -> TaskSpec:
        return self._state.listed[position].spec if position < self._start else self._specs[position - self._start]

    def _family(self, position: int, uids: Sequence[str]) -> str:
        return task.family if (task := self._task_at(position)) else uids[position - self._start]

    def _producers(self, index: int) -> list[TaskState]:
        return [each.task for each in self._upstream.producers_of(self._start + index) if each.task]

    def _racing(self, index: int, readers: Iterable[int]) -> list[int]:
        """Those that have yet to end, and that it would not wait for."""
        state, decisions = self._state, self._decisions
        if not self._start:
            to_end = (each for each in readers if decisions[each].treatment in (Treatment.RUN, Treatment.ADOPT))
            return graph.out_of_reach(to_end, [index], self._upstream.before)

        def before(task: TaskState) -> list[TaskState]:
            return [each for each, _ in state.producers_of(task) if not each.is_done]

        unfinished = (task for each in readers if (task := state.listed[each]).phase in (Phase.PENDING, Phase.LIVE))
        return [task.index for task in graph.out_of_reach(unfinished, self._producers(index), before)]

    def _require_no_race(self, spec: TaskSpec, racing: Sequence[int]) -> None:
        if racing:
            advice = "Submit producers first, or wait for that task"
            if self._session.request.lacks_its_script:
                advice = "Start the run's script again, which takes them in turn"
            raise ConfigError(
                f"{describe(spec)} writes a file that {describe(self._spec_at(racing[0]))} would read or write, "
                f"which was submitted before it and has not ended. {advice}"
            )

    def _require_unread(self, index: int) -> None:
        """When the reader came, nothing told the task's old result from that of a task which is left out."""
        if not (former := self._former(index)):
            return
        files = {paths.join(former.spec.folder, name): time for name, time in former.files if time}
        for position in self._readers.get(index, ()):
            reader, spec = self._task_at(position), self._spec_at(position)
            if reader and reader.family in former.earlier_readers:
                continue
            read = [path for path, file in spec.files_read.items() if files.get(path) == file.mtime]
            for feed in (each for each in spec.flow.feeds if each.task == former.first_uid):
                read += [paths.join(former.spec.folder, name) for name in feed.names]
            if read:
                raise ConfigError(
                    f"{describe(self._specs[index])} comes too late: {describe(spec)} was submitted before it, and has "
                    f"been given its old result. Submit it first, or move {log.some(read, 3)} away and start again"
                )


def _require_no_common_input(session: Session, spec: TaskSpec) -> None:
    """No task waits for another over a common input."""
    common = [each for each in session.request.forward_common if each not in paths.CATCH_ALLS]
    outputs = (paths.join(spec.folder, name) for name in spec.results if common and name not in spec.logs)
    if path := next((each for each in outputs if paths.covers(common, each)), None):
        raise ConfigError(
            f"{describe(spec)} has the output {path}, which is among the forward_common_files, and no task would wait "
            "for it. List it in the forward_files of the tasks that read it instead"
        )


def require_no_later_results(
    session: Session, reader: TaskState, spec: TaskSpec, but: Container[TaskState] = ()
) -> None:
    """For a task that is to run again, as `spec`. With copies it gets another tree: see `pipeline.overtaken`."""
    state, root, words = session.state, session.request.work_dir, f"{describe(spec)} is to run again"
    versions = ((each, state.current_version(each.first_uid)) for each in state.later_ones.get(reader.family, ()))
    later = [each for each, now in versions if now and now not in but and reader.family in now.earlier_readers]
    is_in_place, inputs = session.request.machine.context.in_place, spec.files_read if later else {}
    live = [task for task in later if task.phase is Phase.LIVE and not task.is_dropped]
    if is_in_place and (
        at_work := live or pipeline.not_waiting_for(state, reader, filter(session.has_admitted, later))
    ):
        raise ConfigError(
            f"{words}, and would read what {describe(at_work[0].spec)} makes, which came after it and has not ended. "
            "Cancel that task, or let it end"
        )
    left = [(task, path, time) for task in later for path, time in _left_by(session, task)]
    for task, path, _ in left:
        if path in inputs and not is_as_hashed(f"{root}/{path}", [inputs[path]]):
            raise ConfigError(
                f"{words}, but {describe(task.spec)}, which came after it, has replaced its input {path}. "
                "Put the old content back, and have that task write under another name"
            )
    seen = ((path, time) for _, path, time in left if is_in_place and path not in inputs)
    there = (path for path, time in seen if (status := status_of(f"{root}/{path}")) and status.st_mtime_ns == time)
    if found := [path for path in dict.fromkeys(there) if paths.covers(spec.reads, path)]:
        raise ConfigError(
            f"{words}, and would read what tasks that came after it have made. Move that away first: {log.some(found)}"
        )


def _left_by(session: Session, task: TaskState) -> Iterator[tuple[str, int]]:
    """Each file with its time. The logs in a shared folder are everyone's."""
    folder, logs = task.spec.folder, task.spec.logs if task.spec.folder in session.shared_folders else ()
    files = task.files + task.made + task.rewrote
    return ((paths.join(folder, name), time) for name, time in files if not name.endswith("/") and name not in logs)
