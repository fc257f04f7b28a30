"""`why`: what made a file, and whether it is still current. It needs the records and the work dir, and no machine."""

from __future__ import annotations

import contextlib
import functools
import os
import posixpath
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from dispatcher.engine.commands import control, logs
from dispatcher.engine.ledger.noticing import A_VALUE, INDEX, SMALL_IF_NAMED
from dispatcher.engine.loop.driver import Driver
from dispatcher.engine.resume.edits import Edits
from dispatcher.engine.resume.fed import Producer
from dispatcher.engine.resume.products import Products
from dispatcher.engine.resume.scan import Reader
from dispatcher.engine.resume.undeclared import Undeclared
from dispatcher.errors import ConfigError
from dispatcher.helpers import log, paths, shared_disk
from dispatcher.helpers.disk import digest_of_file, disk_errors
from dispatcher.helpers.mentions import is_among, mentions_in
from dispatcher.helpers.shared_disk import status_of
from dispatcher.model import NO_NEEDS, Input
from dispatcher.record import results
from dispatcher.record.folders import Folders
from dispatcher.record.record import NoRecordError, Record, records_in
from dispatcher.record.rows import TaskState
from dispatcher.record.values import GONE

_NOT_DECLARED = "not declared"


class _Origin(NamedTuple):
    record: Record
    task: TaskState


def explain(file: Path) -> dict[str, Any]:
    """The nearest work dir that knows of it answers. It may be reached through a link, or be a link itself."""
    known, errors = Folders(), []
    for path in dict.fromkeys([Path(os.path.abspath(file)), file.resolve()]):
        for work_dir in filter(known.of, path.parents):
            with contextlib.ExitStack() as stack, disk_errors(work_dir):
                try:
                    return _Inquiry(work_dir.resolve(), stack).about(path.relative_to(work_dir).as_posix())
                except ConfigError as error:
                    errors.append(error)
    raise errors[0] if errors else NoRecordError(f"{file} is in no work dir that has a record of a run")


class _Inquiry:
    def __init__(self, work_dir: Path, stack: contextlib.ExitStack) -> None:
        self._work_dir = work_dir
        self._records = [record for record in records_in(work_dir) if record.state.settings]
        self._witness = functools.cache(
            lambda record: _Witness(stack.enter_context(control.offline(record)), self._records)
        )
        self._writings: dict[str, list[tuple[_Origin, int]]] = defaultdict(list)
        for origin in self._origins():
            task = origin.task
            own = ((paths.join(task.spec.folder, name), time) for name, time in task.made + task.rewrote + task.files)
            common = (each for each in task.part.files if each[0] in task.part.wrote) if task.part else ()
            for path, time in dict([*own, *common]).items():
                self._writings[path] += [(origin, time)] if time != GONE else []

    def _origins(self) -> Iterator[_Origin]:
        return (_Origin(record, task) for record in self._records for task in record.state.versions)

    def about(self, path: str) -> dict[str, Any]:
        writers, reasons, note = self._writers_of(path)
        described, after, ahead = (
            dict[_Origin, dict[str, Any]](),
            defaultdict[_Origin, list[_Origin]](list),
            list(writers),
        )
        for origin in ahead:
            if origin not in described:
                described[origin], producers = self._describe(origin)
                for producer in producers:
                    after[producer].append(origin)
                ahead += producers
        outdated = [origin for origin, task in described.items() if task["reasons"]]
        first_cause = {origin: origin for origin in outdated}
        for origin in outdated:
            cause = described[first_cause[origin]]
            for consumer in (each for each in after[origin] if each not in first_cause):
                first_cause[consumer] = first_cause[origin]
                described[consumer]["reasons"].append(f"it comes after {cause['name']}: {cause['reasons'][0]}")
                outdated.append(consumer)
        main, *others = ({**task, "current": not task["reasons"]} for task in described.values())
        reasons += dict.fromkeys(reason for origin in writers for reason in described[origin]["reasons"])
        answer = {"file": path, "work_dir": str(self._work_dir), "current": not reasons, "reasons": reasons}
        return {**answer, "note": note, "task": main, "upstream": others}

    def _writers_of(self, path: str) -> tuple[list[_Origin], list[str], str]:
        """The latest first; what is wrong with the file itself; and a note."""
        status = status_of(f"{self._work_dir}/{path}")
        for origin in (each for each in self._origins() if each.task.kept and not each.task.is_dropped):
            spec = origin.task.spec
            if paths.covers((paths.pattern_in(spec.folder, each) for each in spec.flow.remote_outputs), path):
                return [origin], [], "It is kept on the machine, which was not asked."
        if status and (writers := self._as_left(path, status.st_mtime_ns)):
            note = f"{len(writers):,} tasks wrote to it; the others are listed as upstream." if writers[1:] else ""
            return writers, [], note
        if writings := self._writings.get(path):
            latest = max((origin for origin, _ in writings), key=_recency)
            return [latest], ["it has been changed since its task wrote it" if status else "it is gone"], ""
        if status is None:
            raise ConfigError(f"{path} is not in {self._work_dir}, and no recorded task has written it")
        if shared_disk.is_folder(f"{self._work_dir}/{path}"):
            raise ConfigError(f"{path} is a folder: name a file in it")
        return (
            [self._only_one_at_work(path, status)],
            [],
            "It is not among any task's recorded files. This one alone was at work at its time.",
        )

    def _as_left(self, path: str, mtime: int) -> list[_Origin]:
        writers = sorted((origin for origin, time in self._writings.get(path, ()) if time == mtime), key=_recency)[::-1]
        return [each for each in writers if not each.task.is_dropped] or writers[:1]

    def _only_one_at_work(self, path: str, status: os.stat_result) -> _Origin:
        def was_at_work(task: TaskState) -> bool:
            if task.attempt is None or not path.startswith(paths.join(task.spec.folder, "")):
                return False
            is_read = any(paths.join(task.spec.folder, each.path) == path for each in task.spec.inputs)
            return not is_read and any(map(task.attempt.may_have_written, (status.st_mtime_ns, status.st_ctime_ns)))

        found = [origin for origin in self._origins() if was_at_work(origin.task)]
        logging = [
            each for each in found if path in (paths.join(each.task.spec.folder, name) for name in each.task.spec.logs)
        ]
        if len(found := logging or found) == 1:
            return found[0]
        if found:
            names = log.some([self._witness(record).name_of(task) for record, task in found])
            raise ConfigError(f"no task declares {path}. At its time these were at work in its folder: {names}")
        if any(path in record.state.byproducts for record in self._records):
            raise ConfigError(f"{path} is from one of the tasks that share its folder, and none declares it")
        raise ConfigError(f"no recorded task has written {path}")

    def _describe(self, origin: _Origin) -> tuple[dict[str, Any], list[_Origin]]:
        """With the tasks upstream of it. Those of an earlier submission are known by the times of their files."""
        witness, task, producers = self._witness(origin.record), origin.task, dict[_Origin, None]()
        inputs = []
        for file, note in witness.inputs_of(task):
            makers = [each for each in self._as_left(file.path, file.mtime) if each.task.first_uid != task.first_uid]
            if makers and note == _NOT_DECLARED and not _names(task, file.path):
                continue  # It only lay in the same folder.
            producers.update(dict.fromkeys(makers[:1]))
            maker = self._witness(makers[0].record).name_of(makers[0].task) if makers else None
            inputs.append(_input(file.path, file.digest, maker, note))
        for producer, names in witness.producers_of(task):
            producers[_Origin(origin.record, producer)] = None
            maker, folder = witness.name_of(producer), producer.spec.folder
            for name, time in (each for each in producer.files if each[1] and paths.covers(names, each[0])):
                path = paths.join(folder, name)
                if paths.covers(task.spec.reads, path) and not any(each.path == path for each in task.spec.flow.inputs):
                    inputs.append(_input(path, self._digest_if_as_left(path, time), maker, ""))
            staying = (name for name in names if producer.kept and name in producer.spec.flow.remote_outputs)
            inputs += [_input(paths.join(folder, name), "", maker, "on the machine") for name in staying]
        return {**witness.facts_of(task), "inputs": inputs, "reasons": witness.doubts_about(task)}, list(producers)

    def _digest_if_as_left(self, path: str, mtime: int) -> str:
        """The record has none of a result."""
        status = status_of(file := f"{self._work_dir}/{path}")
        return (
            digest_of_file(file) if status and status.st_mtime_ns == mtime and status.st_size <= SMALL_IF_NAMED else ""
        )


def _names(task: TaskState, path: str) -> bool:
    return is_among(mentions_in(task.spec.steps).read, posixpath.relpath(path, task.spec.folder))


def _recency(origin: _Origin) -> tuple[float, float]:
    task = origin.task
    return task.job_created, task.attempt.start if task.attempt else 0


def _input(path: str, digest: str, maker: str | None, note: str) -> dict[str, Any]:
    return {"path": path, "hash": None if digest[:1] in ("", "@") else digest, "from": maker, "note": note}


class _Witness:
    """What one record has to say. It judges inputs as a run would."""

    def __init__(self, driver: Driver, records: list[Record]) -> None:
        self._driver, self._state, session, holding = driver, driver.state, driver.session, driver.site.holding
        holding.books.meet([record.state for record in records if record is not session.record])
        products = Products(session, holding, self._state.listed)
        self._reader, self._undeclared = Reader(session, holding, products, ()), Undeclared(session, holding, products)
        self._edits = Edits(session, holding, products, self._reader.common()[0])
        self._shared, self._running = results.shared_in(self._state), results.running_tasks(self._state)
        self._versions = {task.uid: task for task in self._state.versions}
        self._replaced = {task.forerunner for task in self._state.listed}

    def name_of(self, task: TaskState) -> str:
        return results.name_of(task, self._shared)

    def producers_of(self, task: TaskState) -> list[tuple[TaskState, tuple[str, ...]]]:
        """The versions that it read."""
        feeds = (feed for feed in task.spec.flow.feeds if not feed.is_missing and feed.version in self._versions)
        return [(self._versions[feed.version], feed.names) for feed in feeds]

    def inputs_of(self, task: TaskState) -> Iterator[tuple[Input, str]]:
        spec = task.spec
        own = (each._replace(path=paths.join(spec.folder, each.path)) for each in spec.inputs)
        declared = (*own, *spec.flow.inputs, *self._state.trees[task.tree].common)
        yield from ((each, "") for each in declared if each.digest)
        yield from ((each, "on the machine; by sizes and times") for each in spec.flow.remote)
        noticed = (each for key in task.noticed or () for each in self._state.notices[key])
        yield from ((each, _NOT_DECLARED) for each in noticed if each.size != A_VALUE)

    def facts_of(self, task: TaskState) -> dict[str, Any]:
        spec, result = task.spec, results.result_of(self._state, task, self._shared, self._running)
        environment = self._state.environments.get(task.env)
        own_logs = (logs.at_home(self._driver, task, name) for name in spec.logs)
        return {
            **{
                key: getattr(result, key)
                for key in ("name", "state", "params", "machine", "job_id", "host", "began", "ended")
            },
            "command": spec.steps[0] if len(spec.steps) == 1 else list(spec.steps),
            "folder": spec.folder,
            "environment": {**environment._asdict(), "variables": list(environment.variables)} if environment else {},
            "logs": list(filter(None, own_logs)),
        }

    def doubts_about(self, task: TaskState) -> list[str]:
        """But for those that it has from upstream."""
        if task.is_dropped or (not task.is_listed and task.family in self._replaced):
            return ["its task has been changed, or has run again"]
        if not task.is_done:
            return [f"its task is {results.status_of(task, self._running).value}, and has no result"]
        found = ["it was asked for again"] * task.is_asked_again
        if task.is_listed and not self._state.has_current_env(task):
            found.append("the environment changed")
        spec, producers = task.spec, []
        for feed in spec.flow.feeds:
            if producer := self._state.current_version(feed.task):
                producers.append(Producer(producer.spec, producer, feed.names))
                found += [f"{self.name_of(producer)} has succeeded since"] * (feed.is_missing and producer.is_done)
        now = self._reader.of_task(spec, task, producers)[0]
        changes = self._edits.of(
            task, now._replace(flow=now.flow._replace(remote=spec.flow.remote)) if spec.flow.remote else now
        )
        is_known = spec.needs.profile in self._driver.session.request.all_resources
        noticed = self._undeclared.changed(task, spec if is_known else spec._replace(needs=NO_NEEDS), 0)
        for names, words in (
            (changes.edited, "changed"),
            (changes.unclear, "changed while it ran"),
            ([each for each in noticed if each != INDEX], "(not declared) changed"),
        ):
            found += [f"{log.some(names, 3)} {words}"] if names else []
        return found
