"""A profile: the keys of `resources` that a task lays over its submission's."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from dispatcher.config.checking import plain, require_plain, with_quoted_paths
from dispatcher.config.loadable import without_comments
from dispatcher.errors import ConfigError
from dispatcher.helpers.digests import fingerprint

SHELL_KEYS = ("module_list", "source_list", "prepend_script", "append_script")
_MERGED = ("envs", "strategy", "kwargs")
OF_THE_RUN = ("ratio_unfinished", "allow_failure", "max_initial_failures")


def overlay_of(given: object) -> dict[str, Any]:
    """A task's `resources` as plain data."""
    if not isinstance(given, Mapping):
        raise ConfigError(f"resources must be a mapping of the keys that differ, not a {type(given).__name__}")
    overlay = {}
    for key, value in without_comments(dict(given)).items():
        overlay[key] = plain(with_quoted_paths(value) if key in SHELL_KEYS else value)
        if key in _MERGED and value is not None and not isinstance(value, Mapping):
            raise ConfigError(f"resources.{key}: expected a mapping, got {value!r}")
    require_plain(overlay, "resources")
    for key in overlay.keys() & {"cpus", "gpus", "expected_time"}:
        raise ConfigError(f"resources.{key} is a key of the task itself: put it beside resources")
    for key in OF_THE_RUN:
        if key in overlay or key in (overlay.get("strategy") or ()):
            raise ConfigError(f"resources.strategy.{key} holds for a whole run: set it in the submission's resources")
    return overlay


def name_of(overlay: Mapping[str, Any] | None) -> str:
    return fingerprint(json.dumps(overlay, sort_keys=True), 8) if overlay else ""


def lay_over(base: Mapping[str, Any], overlay: Mapping[str, Any]) -> dict[str, Any]:
    """Mappings are merged key by key. Any other value, a list too, replaces the one below it."""
    merged = {**base, **overlay}
    for key in _MERGED:
        given = overlay.get(key) or {}
        merged[key] = {**base[key], **(given if key == "envs" else without_comments(given))}
    for name, value in (overlay.get("envs") or {}).items():
        if value is None:
            merged["envs"][name] = ""
    return merged
