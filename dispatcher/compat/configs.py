"""Tasks and resources that are loaded with the facade's defaults. Plain ones count as instances of these too."""

from __future__ import annotations

import dispatcher
from dispatcher.config.defaults import FACADE


class Task(dispatcher.Task):
    _defaults = FACADE

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        return (dispatcher.Task if cls is Task else cls) in other.__mro__


class Resources(dispatcher.Resources):
    _defaults = FACADE

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        return (dispatcher.Resources if cls is Resources else cls) in other.__mro__
