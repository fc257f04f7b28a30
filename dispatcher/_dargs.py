"""Imports dargs, and leaves its typeguard until dargs first uses it. That saves every command time and memory."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType
from typing import Any


class _Deferred(ModuleType):
    def __getattr__(self, name: str) -> Any:
        self.withdraw()
        return getattr(importlib.import_module(self.__name__), name)

    def withdraw(self) -> None:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]


def _import_dargs() -> None:
    typeguard = _Deferred("typeguard")
    sys.modules.setdefault("typeguard", typeguard)
    try:
        importlib.import_module("dargs")
    finally:
        typeguard.withdraw()


_import_dargs()
