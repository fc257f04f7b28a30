"""The calls on an object store, of which a `StoreContext`, its cache and its leftovers are made."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, ClassVar, TypeVar

from dispatcher.contexts.base import Context
from dispatcher.errors import RemoteError, TryLaterError
from dispatcher.helpers import log

A = TypeVar("A")
B = TypeVar("B")


class ObjectStore(Context):
    parallel_requests: ClassVar[int] = 8
    copies_objects: ClassVar[bool] = False  # It has `copy_object`, and so can have a cache.
    _has_said_versions_stay = False

    @abstractmethod
    def put_object(self, key: str, content: IO[bytes]) -> None:
        """Store a stream that cannot seek, in parts if it is large. If reading it raises, store nothing."""

    def put_sized(self, key: str, content: IO[bytes], size: int) -> None:
        """The same where the size is known, for a store that must choose the size of the parts beforehand."""
        self.put_object(key, content)

    @abstractmethod
    def create_object(self, key: str, content: bytes) -> None:
        """Store it atomically unless the key exists, which is no error."""

    @abstractmethod
    def get_object(self, key: str, offset: int = 0) -> Iterable[bytes] | None:
        """The blocks from an offset on (none if that is past the end), or None if the key is absent."""

    @abstractmethod
    def list_objects(self, prefix: str) -> Iterable[tuple[str, int]]:
        """Each key that begins with the prefix, and its size."""

    @abstractmethod
    def delete_objects(self, keys: Sequence[str]) -> None:
        """An absent key is no error."""

    def copy_object(self, source: str, target: str, version: str | None = None) -> str | None:
        """Copy within the store, and return a word that changes whenever the target is written with other content.

        Returns None if the source is absent, or is no longer at the `version` that an earlier call returned for it.
        """
        raise NotImplementedError

    def keeps_old_versions(self, key: str) -> bool:
        """Whether what is replaced or deleted stays, and is paid for. This key has just been written."""
        return False

    def delete_old_versions(self, prefix: str) -> None:
        """Those of the keys that begin so, after a deletion there. What is current stays."""

    def _drop_old_versions(self, prefix: str) -> None:
        """A bucket may be meant to forbid it, and that is no reason for a run to fail."""
        try:
            self.delete_old_versions(prefix)
        except TryLaterError:
            raise
        except RemoteError as error:
            if not self._has_said_versions_stay:
                log.warn(f"old versions stay in {self.address}, and are paid for: {error}")
            self._has_said_versions_stay = True

    def _each(self, function: Callable[[A], B], items: Iterable[A]) -> list[B]:
        items = list(items)
        if len(items) < 2:
            return [function(item) for item in items]
        pool = ThreadPoolExecutor(self.parallel_requests)
        try:
            return list(pool.map(function, items))
        finally:
            pool.shutdown(cancel_futures=True)
