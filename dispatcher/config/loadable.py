"""What Task, Resources and Machine share: loaders, and comparison by configuration."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from dispatcher.config import reading
from dispatcher.config.checking import Checker
from dispatcher.config.defaults import OURS, Defaults

T = TypeVar("T", bound="Loadable")
File = str | os.PathLike[str]


class Loadable(ABC):
    _defaults: ClassVar[Defaults] = OURS

    @classmethod
    @abstractmethod
    def _build(cls: type[T], data: object, checker: Checker, path: str) -> T | None:
        """An instance, or None after telling the checker what is wrong."""

    @abstractmethod
    def serialize(self) -> dict[str, Any]:
        """The configuration as plain data."""

    @classmethod
    def _load(cls: type[T], data: object, allow_ref: bool, source: str = "", path: str = "") -> T:
        checker = Checker(source, cls._defaults)
        data = reading.resolve_refs(data, allow_ref, Path(), cls._defaults)
        result = cls._build(data, checker, path if source else cls.__name__.lower())
        checker.finish()
        assert result is not None
        return result

    @classmethod
    def _load_file(cls: type[T], file: File, syntax: reading.Syntax | None, allow_ref: bool = False) -> T:
        return cls._load(reading.read(file, syntax, cls._defaults), allow_ref, os.fspath(file))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Loadable) and self.serialize() == other.serialize()

    def __getitem__(self, key: str) -> Any:
        return self.serialize()[key]


def without_comments(mapping: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if not str(key).startswith("_")}
