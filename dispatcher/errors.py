"""One family of errors. Each message says what failed, why, and what to do next."""

from __future__ import annotations

from collections.abc import Sequence

from dispatcher.result import TaskResult


class DispatcherError(RuntimeError):
    """The base of every error that this package raises."""


class ConfigError(DispatcherError, ValueError):
    """A config, a task or an argument is wrong."""


class MissingFileError(ConfigError, FileNotFoundError):
    """A file that was named does not exist."""


class ChangeError(ConfigError):
    """The command or environment of finished or running tasks changed, and `on_change` is not set."""


class RecordError(DispatcherError):
    """The JobRecord cannot be used: another driver holds it, or a newer release wrote it."""


class FileError(DispatcherError):
    """A local file cannot be read or written, or changed while it was being sent."""


class TasksFailedError(DispatcherError):
    """Some tasks failed. Every other finished result is home."""

    def __init__(self, message: str, failures: Sequence[TaskResult] = ()) -> None:
        super().__init__(message)
        self.failures = list(failures)


class CancelledError(DispatcherError):
    """The run was cancelled from another process."""


class RemoteError(DispatcherError):
    """A scheduler, host or service said no, and asking again will not help.

    Plug-ins raise it or one of the subclasses below; the engine decides what follows.
    """


class TryLaterError(RemoteError):
    """A passing fault. For a submit: the job was certainly not accepted."""


class UnknownOutcomeError(TryLaterError):
    """A passing fault after which the request may or may not have taken effect."""


class QueueFullError(TryLaterError):
    """The job was not accepted for lack of room; a smaller array or a later try may be."""


class UserLimitError(QueueFullError):
    """The limit is on this user's own jobs. If the user has none, waiting will not help."""
