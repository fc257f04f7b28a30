"""The public face of a record: see and steer a run from any process."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from dispatcher.config.file_lists import as_list
from dispatcher.config.loadable import File
from dispatcher.engine.commands import admission, control, logs, run, signals, steer
from dispatcher.engine.files import superseded
from dispatcher.engine.request import Request
from dispatcher.errors import ConfigError
from dispatcher.helpers import log, paths, shared_disk
from dispatcher.helpers.paths import RECORD_FOLDER
from dispatcher.machines.base import Machine
from dispatcher.record import results, summary
from dispatcher.record.folders import VARIABLE, Folders
from dispatcher.record.naming import Names
from dispatcher.record.orders import Deed, Order
from dispatcher.record.record import NoRecordError, Record, paths_in
from dispatcher.record.state import State
from dispatcher.record.values import Ending, Phase
from dispatcher.result import TaskResult
from dispatcher.views import notebook, notify, progress, usage, wording


class JobRecord:
    """The journal of one submission in a work dir. Every call reads what a live driver has added.

    `machine` supplies credentials, which a record never holds; without it they come from
    `DISPATCHER_PASSWORD` and the like.
    """

    def __init__(self, path: File, machine: Machine | None = None, *, _work_dir: Path | None = None) -> None:
        if machine is not None and not isinstance(machine, Machine):
            raise ConfigError(f"machine must be a Machine, not a {type(machine).__name__}; see Machine.load_from_json")
        self.path = Path(path).resolve()
        self.machine = machine
        self._record = Record(self.path, _work_dir)
        if not shared_disk.is_file(self.path):
            raise NoRecordError(f"{path} is not a record; JobRecord.find(work_dir) lists those of a work dir")

    @classmethod
    def find(
        cls, work_dir: File = ".", machine: Machine | None = None, *, name: str | None = None, recursive: bool = False
    ) -> list[JobRecord]:
        """The records of a work dir, oldest first: one for each name, and for each unrelated submission without one.

        `name` may also be the stem of a record's file. With `recursive`, those of every work dir below the folder.
        """
        folder = Path(work_dir).expanduser().resolve()
        known = Folders()
        work_dirs = _folders_from(folder) if recursive else [folder]
        found = [record for each in work_dirs for record in cls._in(each, machine, known)]
        if not found:
            below = sorted(each.name for each in folder.glob("*") if known.of(each))
            hint = f"give the work dir, which holds {RECORD_FOLDER}/, or set {VARIABLE} as it was for the run"
            if below:
                hint = f"there is one in {log.some(below)}"
            raise NoRecordError(f"{folder} has no record of a run; {hint}")
        named = [record for record in found if name is None or name in (record.name, record.path.stem)]
        if not named:
            choices = log.some([record.name or record.path.stem for record in found], 20)
            raise NoRecordError(f"{folder} has no run called {name!r}; it has {choices}")
        return named

    @classmethod
    def _in(cls, folder: Path, machine: Machine | None, known: Folders) -> list[JobRecord]:
        found = []
        for record in (cls(path, machine, _work_dir=folder) for path in paths_in(folder, known)):
            if saved := summary.load(record._record):
                found.append((saved["created"], record))
            elif record._state.listed or record._record.damage or record._record.driver.holder():
                found.append((record._state.created, record))
        return [record for _, record in sorted(found, key=lambda pair: pair[0])]

    @staticmethod
    def why(file: File) -> dict[str, Any]:
        """What made a file, and whether it is still current, as `dispatcher why --json` prints it."""
        from dispatcher.engine.commands import why

        return why.explain(Path(file).expanduser())

    @property
    def work_dir(self) -> Path:
        return self._record.work_dir

    @property
    def name(self) -> str | None:
        saved = summary.load(self._record)
        name: str | None = saved["name"] if saved else self._state.name
        return name

    def tasks(self, *, unlisted: bool = False) -> list[TaskResult]:
        """Those of the latest request. `unlisted` adds earlier ones that have results, each with an index of -1."""
        return notebook.Results(results.all_of(self._state, unlisted))

    def status(self, *, refresh: bool = False, details: bool = True, unlisted: bool = False) -> dict[str, Any]:
        """What `dispatcher status --json` prints. `refresh` asks the machine, and changes nothing."""
        if refresh and self._state.open_runs:
            with control.attached(self._copy(), self.machine, lock=False) as driver:
                admission.refresh(driver)
                brief = summary.of(driver.state, details, unlisted)
        else:
            brief = (None if details else summary.load(self._record)) or summary.of(self._state, details, unlisted)
        holder = self._record.driver.holder()
        status = {
            "record": str(self.path),
            "work_dir": str(self.work_dir),
            "driver": holder,
            "damage": self._record.damage and str(self._record.damage),
            **brief,
            "leftovers": [lot for lot in brief["leftovers"] if lot["until"] > time.time()],
            "superseded": superseded.amount_in(self._record),
            "state": "running" if holder else brief["state"],
        }
        tasks = [TaskResult(**task) for task in brief.get("tasks", ())[: notebook.MOST_ROWS]]
        caption = f"{brief['name'] or self.work_dir.name}: {status['state']}, {wording.counts(brief['counts'])}"
        return notebook.Shown(status, notebook.of_tasks(tasks, len(brief.get("tasks", ())), caption))

    def where(self, name: File | int) -> dict[str, Any]:
        """A task's job, host and folder. Without a live driver, the machine is asked first."""
        with control.attached(self._copy(), self.machine, lock=False) as driver:
            if driver.state.live and not self._record.driver.holder():
                admission.refresh(driver)
            state, task = driver.state, Names(driver.state).task(_as_name(name))
            (result,) = results.of_tasks(state, [task])
            return {
                "task": result.name,
                "state": result.state,
                **({"machine": result.machine} if state.has_had_machines else {}),
                "job_id": result.job_id,
                "job": task.job,
                "host": result.host,
                "folder": steer.folder_of(driver, task),
                **({"kept": steer.kept_by(driver, task)} if task.spec.flow.remote_outputs else {}),
            }

    def usage(self) -> dict[str, Any]:
        """What the run has cost, as `dispatcher usage --json` prints it for each run."""
        return {"record": str(self.path), "work_dir": str(self.work_dir), **usage.of(self._state)}

    def logs(
        self, name: File | int, *, stream: str = "out", tail: int | None = None, follow: bool = False
    ) -> Iterator[bytes]:
        """The output of a task (by name, folder or index) or of a job (by id or name), wherever it is now.

        `stream` is "out", "err", or "job" for the output of the task's job; `tail` counts lines.
        """
        if stream not in ("out", "err", "job"):
            raise ConfigError(f"stream must be 'out', 'err' or 'job', not {stream!r}")
        return (data for _, data in self._streams(_as_name(name), stream, tail, follow))

    def _streams(
        self, name: str | int, stream: str | None, tail: int | None, follow: bool
    ) -> Iterator[tuple[str, bytes]]:
        with control.attached(self._copy(), self.machine, lock=False) as driver:
            yield from logs.read(driver, Names(driver.state).find(name), stream, tail, follow)

    def metrics(
        self, names: Sequence[str], *, file: File | None = None, params: bool = False, unlisted: bool = False
    ) -> list[dict[str, Any]]:
        """For each task, the last `NAME=value` or `NAME: value` in its log (or in `file`); None if there is none."""
        from dispatcher.views.metrics import last_values_in

        rows, names = notebook.Metrics(), [names] if isinstance(names, str) else names
        with control.attached(self._copy(), self.machine, lock=False) as driver:
            name = paths.normalise(file, "file") if file else None
            written_over = results.unlisted_results(driver.state) if unlisted else {}
            tasks = [*driver.state.listed, *written_over]
            for task, result in zip(tasks, results.of_tasks(driver.state, tasks), strict=True):
                is_own = written_over.get(task, set()).isdisjoint([name] if name else task.spec.logs)
                pieces = logs.all_output(driver, task, name) if is_own else ()
                rows.append({"task": result.name, "state": result.state, "values": last_values_in(pieces, names)})
                if params:
                    rows[-1]["params"] = result.params
        return rows

    def report(self, file: File, *, metrics: Sequence[str] = (), metrics_file: File | None = None) -> None:
        """Write one self-contained HTML file. Its table has these `metrics`, or else those that it finds."""
        from dispatcher.views import report

        report.write([self._copy()], Path(file), [metrics] if isinstance(metrics, str) else metrics, metrics_file)

    def resume(
        self,
        *,
        exit_on_submit: bool = False,
        clean: bool | str | None = None,
        check_interval: float | None = None,
        on_change: str | None = None,
        on_task_done: Callable[[TaskResult], object] | None = None,
        skip_failed: bool = False,
    ) -> None:
        """Carry on from the record alone, with the settings of its last run unless they are given."""
        state = self._state
        if left_out := results.left_out(state):
            log.warn(
                f"its last run left out {log.count(left_out, 'task')} with `only`; run the submission itself for those"
            )
        is_all_home = all(task.phase is Phase.COLLECTED and not task.is_asked_again for task in state.listed)
        if state.ending is Ending.COMPLETE and is_all_home:
            if on_task_done and state.unannounced:
                control.announce(self._copy(), self.machine, on_task_done)
            log.info(
                f"nothing to resume: all {log.count(len(state.listed), 'result')} came home. After an edit, use `run`"
            )
            return
        request = Request.from_record(
            self._record,
            self.machine,
            exit_on_submit=exit_on_submit,
            clean=clean,
            check_interval=check_interval,
            on_change=on_change,
            on_task_done=on_task_done,
            skip_failed=skip_failed,
        )
        with (
            notify.of_errors(self.work_dir, request.name),
            signals.leaving_politely(self.work_dir),
            progress.display() as display,
            run.opened(request, display=display) as (driver, _),
        ):
            conclusion = run.carry_out(driver)
        wording.conclude(conclusion)

    def cancel(self, tasks: Iterable[File | int] | File | int | None = None, *, queued: bool = False) -> int:
        """Stop the jobs, and return their number. A live driver stops too, and resubmits nothing.

        With `tasks`, stop only those, until `retry`. With `queued`, withdraw the tasks that have not started. Either
        way the rest goes on, and the number is of tasks. In a driver's own callback it returns at once.
        """
        if queued and tasks is not None:
            raise ConfigError("give tasks or queued, not both")
        if queued:
            return steer.give(Order(Deed.DRAIN), self._copy(), self.machine)
        if tasks is not None:
            return steer.give(Order(Deed.CANCEL, self._first_uids(tasks)), self._copy(), self.machine)
        return control.cancel(self._copy(), self.machine)

    def retry(self, tasks: Iterable[File | int] | File | int | None = None, *, again: bool = False) -> int:
        """Let cancelled and failed tasks run again with all their retries, and return their number. By default, all.

        With `again`, the tasks that are named run again although they have finished, and so do those after them.
        """
        if again and tasks is None:
            raise ConfigError("name the finished tasks that are to run again; a rerun repeats them all")
        uids = tuple(task.first_uid for task in self._state.listed) if tasks is None else self._first_uids(tasks)
        return steer.give(Order(Deed.AGAIN if again else Deed.RETRY, uids), self._copy(), self.machine)

    def fetch_partial(self, name: File | int) -> Path:
        """Copy a task's outputs, checkpoints and logs as they are now to a folder of their own, and return it."""
        with control.attached(self._copy(), self.machine, lock=False) as driver:
            admission.refresh(driver)
            return steer.copy_partial(driver, Names(driver.state).task(_as_name(name)))

    def fetch_files(self, name: File | int, files: Iterable[File] | File) -> list[Path]:
        """Bring remote outputs or undeclared files into the task's folder, and return where they are."""
        if not (names := [str(each) for each in as_list(files)]):
            raise ConfigError("name at least one file")
        with control.attached(self._copy(), self.machine, lock=False) as driver:
            return steer.fetch_files(driver, Names(driver.state).task(_as_name(name)), names)

    def fetch(self) -> int:
        """Bring finished results home now, and return their number."""
        return control.fetch(self._copy(), self.machine)

    def clean(self, *, force: bool = False, kept: bool = False) -> None:
        """Remove the remote files, leftovers too, and with `kept` the remote outputs.

        Unless forced, refuses while jobs live or results are not home.
        """
        control.clean(self._copy(), self.machine, force, kept=kept)

    def __repr__(self) -> str:
        return f"JobRecord({os.fspath(self.path)!r})"

    @property
    def _state(self) -> State:
        return self._record.catch_up().state

    def _first_uids(self, tasks: Iterable[File | int] | File | int) -> tuple[str, ...]:
        names, given = Names(self._state), [tasks] if isinstance(tasks, (str, int, os.PathLike)) else tasks
        return tuple(dict.fromkeys(names.task(_as_name(name)).first_uid for name in given))

    def _copy(self) -> Record:
        return self._record.reread()


def _as_name(name: File | int) -> str | int:
    return name if isinstance(name, int) else str(name)


def _folders_from(top: Path) -> Iterator[Path]:
    ahead = [top]
    while ahead:
        yield (folder := ahead.pop())
        with contextlib.suppress(OSError), os.scandir(folder) as found:
            names = [each.name for each in found if each.is_dir(follow_symlinks=False) and each.name != RECORD_FOLDER]
            ahead += [folder / name for name in sorted(names, reverse=True)]
