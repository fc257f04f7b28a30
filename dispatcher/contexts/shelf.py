"""Content that is kept on the far side by its digest: on a run's own shelf, and in the cache that runs share.

Tasks get their copies from the shelf alone, and the cache only feeds that. So emptying the cache takes
nothing from a run that is under way. `engine.files.sending` decides what goes where.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import ClassVar, NamedTuple

from dispatcher.contexts.transfer import Outbox
from dispatcher.model import Input, Run, Want

CACHE_FOLDER = "cache"
CACHED_FROM = 1 << 20
WORTH_A_COPY = 64 << 10  # From this size, copying a repeated file there beats sending it again.


class Source(NamedTuple):
    """An input, and the folder of the work dir that its path starts from."""

    folder: str
    file: Input


class Output(NamedTuple):
    """A file that has come home, by its name in the want's listing."""

    want: Want
    name: str


class CacheEntry(NamedTuple):
    digest: str
    size: int


class Shelf(ABC):
    """A run's stock of content, from which `Context.put` serves the files that its outbox names."""

    single_from: ClassVar[float]  # The size from which a file comes by way of the shelf even if it is used once,
    repeated_from: ClassVar[float] = WORTH_A_COPY  # and the size from which a repeated one does.
    can_hash: ClassVar[bool] = False  # Whether `intact` and `Cache.keep` look at the content.

    @abstractmethod
    def digests(self, run: Run) -> set[str]:
        """What it holds."""

    def intact(self, run: Run, digests: Collection[str]) -> set[str]:
        """Those of its digests whose content is still theirs."""
        return set(digests)

    @abstractmethod
    def stock(self, run: Run, sources: Sequence[Source], outbox: Outbox) -> None:
        """Send these. Each appears whole or not at all."""


class Cache(ABC):
    """`<remote_root>/cache`. Several drivers may use it at once."""

    @abstractmethod
    def entries(self) -> list[CacheEntry]:
        """The one that was used last comes first. Changes nothing."""

    @abstractmethod
    def lend(self, run: Run, digests: Collection[str]) -> set[str]:
        """Put on the run's shelf those that it has undamaged, renew them, and say which they are."""

    @abstractmethod
    def keep(self, run: Run, digests: Collection[str]) -> set[str]:
        """Take these in from the run's shelf. Returns any whose content there is not what its digest says."""

    @abstractmethod
    def keep_outputs(self, run: Run, outputs: Sequence[Output]) -> None:
        """Take these in from where their tasks left them."""

    @abstractmethod
    def remove(self, digests: Collection[str]) -> None:
        """An absent one is no error."""
