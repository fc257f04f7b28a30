"""A run that stays open: tasks are submitted to it one by one, and each gives a future."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from concurrent.futures import Future

from dispatcher.config import schema
from dispatcher.config.defaults import Defaults
from dispatcher.engine.clock import Clock
from dispatcher.engine.commands import run, signals
from dispatcher.engine.commands.desk import Desk
from dispatcher.engine.commands.finish import Conclusion
from dispatcher.engine.intake import checked_tasks, validate_on_machines
from dispatcher.engine.request import Request
from dispatcher.errors import ConfigError, DispatcherError
from dispatcher.record.values import Ending
from dispatcher.result import TaskResult
from dispatcher.task import Task
from dispatcher.views import notify, progress, wording


class OpenRun:
    """What `Submission.open` returns. Its driver has a thread of its own."""

    def __init__(self, request: Request, defaults: Defaults, first: Sequence[Task]) -> None:
        self._request, self._defaults = request, defaults
        self._positions: dict[int, int] = {}  # By the task's `id`,
        self._tasks: list[Task] = []  # which is its own while it is kept.
        self._has_ended = False
        ready: Future[Desk] = Future()
        self._driver = Clock().spawn(lambda: self._drive(ready))
        self._desk = ready.result()
        try:
            if first:
                self._desk.ask(lambda: self._enter(first))
        except BaseException:
            self._leave()
            raise

    def submit(self, task: Task) -> Future[TaskResult]:
        """From any thread. A task that is refused raises here, and the run goes on."""
        return self._desk.ask(lambda: self._enter([task]))

    def close(self) -> None:
        """Wait for all tasks, let the jobs go, and raise for failures that nobody has looked at."""
        if self._desk.is_its_own_thread():
            raise ConfigError("a callback cannot close the run, which would wait for that callback")
        if self._has_ended:
            return
        self._desk.close()
        try:
            conclusion = self._driver.result()
        except (KeyboardInterrupt, SystemExit):
            self._leave()
            raise
        finally:
            self._has_ended = True
        if conclusion:
            wording.conclude(self._as_far_as_unseen(conclusion))
        if doubt := self._desk.unseen_doubt():
            raise doubt

    def __enter__(self) -> OpenRun:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._leave() if error else self.close()

    async def __aenter__(self) -> OpenRun:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        import asyncio

        try:
            await asyncio.to_thread(self.__exit__, kind, error, traceback)
        except asyncio.CancelledError:
            self._desk.leave()
            raise

    def _leave(self) -> None:
        if not self._driver.done():
            self._desk.leave()
            self._driver.exception()
            signals.say_how_to_go_on(self._request.work_dir)
        self._has_ended = True

    def _drive(self, ready: Future[Desk]) -> Conclusion | None:
        request = self._request
        try:
            with (
                notify.of_errors(request.work_dir, request.name),
                progress.display(may_be_live=False) as display,
                run.opened(request, display=display) as (driver, admission),
            ):
                ready.set_result(desk := Desk(driver, admission, wording.error_for))
                return desk.serve(wording.error_of)
        except BaseException as error:
            if not ready.done():
                ready.set_exception(error)
            raise

    def _enter(self, tasks: Sequence[Task]) -> Future[TaskResult]:
        """In the driver's thread."""
        request, profiles, start = self._request, len(self._request.profiles), self._desk.admitted
        if start + len(tasks) > schema.MAX_TASKS:
            raise DispatcherError(f"the run has reached the limit of {schema.MAX_TASKS:,} tasks")
        try:
            specs = checked_tasks(tasks, request, self._defaults, self._positions, start)
        finally:
            if len(request.profiles) > profiles:
                self._desk.admission.note_profiles()
        validate_on_machines(request, specs)
        entered = self._desk.enter(specs)
        self._tasks += tasks
        self._positions.update((id(task), position) for task, (position, _) in zip(tasks, entered, strict=True))
        return entered[0][1]

    def _as_far_as_unseen(self, end: Conclusion) -> Conclusion:
        if end.ending is not Ending.FAILED or end.unfinished:
            return end
        if unseen := self._desk.unseen(end.failures):
            return dataclasses.replace(end, failures=unseen, known=len(end.failures) - len(unseen))
        return dataclasses.replace(end, ending=Ending.COMPLETE, failures=[], known=len(end.failures))
