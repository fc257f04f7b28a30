"""Reading format 2."""

from __future__ import annotations

from collections.abc import Iterator

from msgspec.structs import replace

from dispatcher.record import entries
from dispatcher.record.entries import Entry
from dispatcher.record.state import State
from dispatcher.record.values import Cleaning, Ending, Settings


def translate(entry: Entry, state: State) -> Iterator[Entry]:
    """The entries of format 3 that one of format 2 stands for. Apply each before taking the next."""
    match entry:
        case entries.Created():
            yield replace(entry, format=3)
        case entries.Began():
            yield replace(entry, settings=_settings(entry.settings))
        case entries.Ended(ending=Ending.COMPLETE) if state.settings and state.settings.clean is Cleaning.NEVER:
            yield from (entries.RunKept(), entry)
        case _:
            yield entry


def _settings(old: Settings) -> Settings:
    """Its defaults were written out, and must not pass for what the user chose."""
    is_facade = old.allow_absent
    strategy = {**old.resources["strategy"], "max_continuations": 100, "strict_shell": not is_facade}
    profile = dict(old.machine["remote_profile"])
    if profile.get("host_key_policy") == "accept-new":
        profile["host_key_policy"] = None
    return replace(
        old,
        machine={**old.machine, "remote_profile": profile},
        resources={**old.resources, "strategy": strategy},
        clean=Cleaning.AUTOMATIC if old.clean is Cleaning.ALWAYS else old.clean,
    )
