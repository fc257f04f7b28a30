"""What few tasks have. All the others share one value, which saves a hundred bytes for each."""

from __future__ import annotations

from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

from dispatcher.record.attempts import Attempt
from dispatcher.record.values import NO_CHECKPOINT, Cancel, Checkpoint, Failure, Files, LogOffset

if TYPE_CHECKING:
    from dispatcher.record.state import TaskState

T = TypeVar("T")


class Rare(NamedTuple):
    first_uid: str = ""  # If it is not the first version.
    new_key: str = ""  # If that in its uid no longer holds.
    tag_number: int = 0  # Grows when remote files were lost, so that the old tag counts no more.
    earlier_attempt: Attempt | None = None  # The latest one that its job does not have.
    attempts_before: int = 0  # Those before its retries were last renewed.
    retries_spent: int = 0
    interruptions: int = 0
    failure: Failure | None = None
    stderr: str = ""
    stale: Files = ()  # What came home before a true edit.
    leftovers: Files = ()  # What came home for a failure, or for another command or environment.
    required: tuple[str, ...] | None = None  # The outputs that its job had to leave, if those are not all.
    used_up: tuple[str, ...] = ()  # In place: the inputs that it removed itself.
    log_offsets: tuple[LogOffset, ...] = ()
    checkpoint: Checkpoint = NO_CHECKPOINT
    cancel: Cancel | None = None


USUAL = Rare()


class RareField(Generic[T]):
    """Makes the field of the same name look like one of the task's own."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name, self._index = name, Rare._fields.index(name)

    def __get__(self, task: TaskState, owner: type) -> T:
        return task.rare[self._index]  # type: ignore[return-value]

    def __set__(self, task: TaskState, value: T) -> None:
        if value != task.rare[self._index]:
            rare = task.rare._replace(**{self._name: value})  # type: ignore[arg-type]
            task.rare = USUAL if rare == USUAL else rare
