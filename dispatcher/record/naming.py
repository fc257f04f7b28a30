"""Finding the task or job that a user means."""

from __future__ import annotations

import os

from dispatcher.config.checking import suggestion
from dispatcher.errors import ConfigError
from dispatcher.helpers import log
from dispatcher.record import results
from dispatcher.record.rows import JobState, TaskState
from dispatcher.record.state import State


class UnknownNameError(ConfigError, LookupError):
    """No task or job of a record has this name."""


class Names:
    """In one record, a task's name comes before its folder, a job's id or name, and a task's index."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._by_name: dict[str, list[TaskState]] = {}
        self._by_folder: dict[str, list[TaskState]] = {}
        shared = results.shared_in(state)
        for task in state.listed:
            self._by_name.setdefault(results.name_of(task, shared), []).append(task)
            self._by_folder.setdefault(task.spec.folder, []).append(task)
        for task in results.unlisted_results(state):
            self._by_name.setdefault(results.name_of(task, ()), [task])

    def find(self, name: str | int) -> TaskState | JobState:
        """A number that is not text is an index."""
        text = f"#{name}" if isinstance(name, int) else name
        if tasks := self._by_name.get(text) or self._by_folder.get(os.path.normpath(text)):
            if len(tasks) > 1:
                raise ConfigError(
                    f"{text} stands for several tasks; give one of {log.some([f'#{each.index}' for each in tasks])}"
                )
            return tasks[0]
        if jobs := [job for job in self._state.jobs.values() if text in (job.id, job.name)]:
            return jobs[-1]
        number = text.removeprefix("#")
        if number.isdecimal() and str(int(number)) == number and int(number) < len(self._state.listed):
            return self._state.listed[int(number)]
        raise UnknownNameError(f"no task or job is called {text!r}{suggestion(text, list(self._by_name)[:5000])}")

    def task(self, name: str | int) -> TaskState:
        found = self.find(name)
        if isinstance(found, JobState):
            raise ConfigError(f"{name} is a job; give a task by its name, its folder or its index")
        return found
