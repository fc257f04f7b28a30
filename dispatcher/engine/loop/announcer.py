"""Calling `on_task_done` at least once for each task. The record says which it has had, so a kill loses none."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Awaitable, Iterator
from concurrent.futures import Future
from typing import TYPE_CHECKING

from dispatcher.engine.session import Session
from dispatcher.record import entries, results
from dispatcher.record.rows import TaskState

if TYPE_CHECKING:
    import asyncio

TIME_SLICE = 0.2  # After this long, the loop gets a turn before the next call.


class Announcer:
    def __init__(self, session: Session) -> None:
        self._session, self._callback = session, session.request.options.on_task_done
        self._awaiting: tuple[TaskState, Future[BaseException | None]] | None = None
        self._raised_for: set[str] = set()
        self._error: Exception | None = None
        self._own_loop: asyncio.AbstractEventLoop | None = None

    @property
    def is_busy(self) -> bool:
        return next(self._due(), None) is not None

    def announce(self) -> None:
        """If the callback raises, the other tasks that are due still get their call. Then the error ends the run."""
        session, returned = self._session, list[str]()
        until = session.now() + TIME_SLICE
        try:
            for task in list(self._due()):  # A callback may submit more.
                if session.now() > until or session.listen():
                    session.wake.set()
                    return
                try:
                    if not self._call(task):
                        return
                    returned.append(task.uid)
                except Exception as error:
                    self._raised_for.add(task.uid)
                    self._error = self._error or error
        finally:
            if returned:
                session.record.add(entries.Announced(returned))
        if self._error:
            raise self._error

    def close(self) -> None:
        if self._awaiting:
            self._awaiting[1].cancel()
        if self._own_loop:
            self._own_loop.call_soon_threadsafe(self._own_loop.stop)

    def _due(self) -> Iterator[TaskState]:
        """A cancel does not wait for callbacks. The next run makes them."""
        tasks = self._session.state.unannounced if self._callback and not self._session.cancelling else ()
        return (task for task in tasks if task.is_listed and task.uid not in self._raised_for)

    def _call(self, task: TaskState) -> bool:
        """Call back, or look in on the coroutine of an earlier turn. Says whether the call is over."""
        assert self._callback
        if self._awaiting is None:
            value = self._callback(results.result_of(self._session.state, task, self._session.shared_folders))
            if not inspect.isawaitable(value):
                return True
            self._awaiting = task, self._schedule(value)
        awaited_task, future = self._awaiting
        if not future.done():
            return False
        self._awaiting = None
        if error := future.result():
            raise error
        return awaited_task is task or self._call(task)

    def _schedule(self, awaitable: Awaitable[object]) -> Future[BaseException | None]:
        import asyncio

        async def wait() -> BaseException | None:
            try:
                await awaitable
            except (SystemExit, KeyboardInterrupt) as error:  # These would end the event loop, and not the run.
                return error
            return None

        caller = self._session.caller
        future = asyncio.run_coroutine_threadsafe(wait(), caller.loop if caller else self._loop_of_our_own())
        future.add_done_callback(lambda _: self._session.wake.set())
        return future

    def _loop_of_our_own(self) -> asyncio.AbstractEventLoop:
        """In another thread: this one may be inside a running loop already, as in a notebook."""
        import asyncio

        if self._own_loop is None:
            self._own_loop = asyncio.new_event_loop()
            threading.Thread(target=_serve, args=(self._own_loop,), name="dispatcher-callback", daemon=True).start()
        return self._own_loop


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    try:
        loop.run_forever()
    finally:
        loop.close()
