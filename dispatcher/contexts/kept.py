"""Remote outputs: results that stay on the machine, under its `keep_root`. `engine.files.staying` decides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from dispatcher.contexts.transfer import Inbox
from dispatcher.model import KeptResult, Run, Want

FOLDER = "kept"


class Kept(ABC):
    """Where a method moves no files of a run, its `run` says only which `remote_root` is meant."""

    @abstractmethod
    def take(self, run: Run, wants: Sequence[Want], earlier: Sequence[KeptResult]) -> list[KeptResult]:
        """From where their tasks left them. The `earlier` results of those tasks make way, and are not destroyed."""

    @abstractmethod
    def gone(self, run: Run, results: Sequence[KeptResult]) -> list[list[str]]:
        """For each, its files that are no longer there as they were."""

    @abstractmethod
    def lend(self, run: Run, tree: str, results: Sequence[KeptResult]) -> None:
        """See to it that the tasks of a tree will find these."""

    @abstractmethod
    def get(self, run: Run, result: KeptResult, patterns: tuple[str, ...], inbox: Inbox) -> list[str]:
        """As `Context.get`."""

    @abstractmethod
    def remove(self, run: Run, results: Sequence[KeptResult]) -> None:
        """An absent one is no error."""

    @abstractmethod
    def locations(self, run: Run, result: KeptResult) -> list[str]:
        """For people."""
