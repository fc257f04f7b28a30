"""From a template and folders, rows, a table or a grid to the arguments of one task for each."""

from __future__ import annotations

import itertools
import math
import os
import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from dispatcher.config import reading, tables, templates
from dispatcher.errors import ConfigError
from dispatcher.helpers import paths
from dispatcher.helpers.digests import fingerprint

MAX_PRODUCT = 1_000_000
LONGEST_LABEL = 60
LOGS = "logs"
_OUTPUTS = ("backward_files", "optional_files", "checkpoint_files", "remote_outputs")


class Point(NamedTuple):
    place: str  # For messages.
    values: Any  # A mapping, or a folder.


def by_position(template: Mapping[str, Any], inputs: Iterable[Any]) -> Iterator[dict[str, Any]]:
    """For a list that a program has made. Without a folder of its own, a task gets one by its place in the list."""
    for index, item in enumerate(inputs):
        try:
            default = {"task_work_path": "task.{index:06}"} if isinstance(item, Mapping) else {}
            yield _arguments({**default, **template}, item, index, strict=False)
        except ConfigError as error:
            raise ConfigError(f"Task.map, input {index}: {error}") from None


def is_a_grid(given: object) -> bool:
    return isinstance(given, Mapping) and any(map(_is_a_list, given.values()))


def _is_a_list(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, (str, bytes, Mapping))


def points_of(given: Any, template: Mapping[str, Any]) -> list[Point]:
    """Of a table's path, a mapping of lists, or a list of rows."""
    if isinstance(given, (str, os.PathLike)):
        source, wanted = os.fspath(given), templates.placeholders(template)
        wanted.update({"index": False} if "index" in wanted else {})
        rows = tables.read(source, wanted)
        _require_whole_names(template, rows[0].values)
        points = [Point(f"{source}, row {row.number}", row.values) for row in rows]
    elif isinstance(given, Mapping):
        axes = {key: list(each) if _is_a_list(each) else [each] for key, each in given.items()}
        if (size := math.prod(map(len, axes.values()))) > MAX_PRODUCT:
            lengths = " x ".join(f"{len(each):,} of {key}" for key, each in axes.items())
            raise ConfigError(f"{lengths} make {size:,} tasks, and the limit of a product is {MAX_PRODUCT:,}")
        reading.require_within_limits([(dict(template), size)], "the product")
        combinations = (dict(zip(axes, each, strict=True)) for each in itertools.product(*axes.values()))
        points = [Point(", ".join(f"{key}={value}" for key, value in each.items()), each) for each in combinations]
    else:
        points = [Point(f"row {number}", each) for number, each in enumerate(given, 1)]
    if not points:
        raise ConfigError("a list is empty, so there would be no task")
    reading.require_within_limits([(dict(template), len(points))], "the task")
    return points


def _require_whole_names(template: Mapping[str, Any], columns: Iterable[str]) -> None:
    text = str(list(template.values()))
    for name in (each for each in columns if "_" in each):
        if found := re.search(rf"(?<!\$)\{{{re.escape(name).replace('_', '[ .-]')}\}}", text, re.I):
            raise ConfigError(f"{found[0]} is no placeholder, as those are single words: write {{{name}}}")


def by_value(template: Mapping[str, Any], points: Sequence[Point]) -> list[dict[str, Any]]:
    """Nothing about a task depends on where its row stands, and it stays finished although it declares no outputs."""
    used, tasks, labels = templates.placeholders(template), [], []
    for index, (place, item) in enumerate(points):
        try:
            tasks.append(_arguments({"once": True, **template}, item, index, strict=True))
        except ConfigError as error:
            raise ConfigError(f"{place}: {error}") from None
        values = tasks[-1]["params"]
        labels.append([str(values[key]) for key in used if key in values] or list(map(str, values.values())))
        if "task_work_path" not in tasks[-1]:
            tasks[-1]["task_work_path"] = label_of(labels[-1])
    folders = [posixpath.normpath(task["task_work_path"]) for task in tasks]
    counts, owners = Counter(folders), dict[tuple[str, str], Point]()
    for task, folder, point, label in zip(tasks, folders, points, labels, strict=True):
        if counts[folder] > 1:
            for claim in _claims_of(task):
                if (other := owners.setdefault((folder, claim), point)) is not point:
                    raise ConfigError(f"{other.place} and {point.place} would share the folder {folder} and {claim}")
            _set_apart(task, folder, label_of(label))
    return tasks


def _claims_of(task: Mapping[str, Any]) -> Iterator[str]:
    for key in _OUTPUTS:
        names = task.get(key) or ()
        for name in [names] if isinstance(names, str) else names:
            if name not in (task.get("outlog", "log"), task.get("errlog", "err")):
                yield f"the output {posixpath.normpath(name)}. Put a column that tells them apart in one of the two"
    yield f"the command {task['command']!r}. Remove one, or use a column that tells them apart"


def _set_apart(task: dict[str, Any], folder: str, label: str) -> None:
    """Tasks that share a folder get names and logs of their own."""
    task["task_name"] = task.get("task_name") or paths.join(folder, label)
    declared = str([task.get(key) for key in _OUTPUTS])
    for key, default in (("outlog", "log"), ("errlog", "err")):
        if task.get(key, default) == default and f"'{default}'" not in declared:
            task[key] = f"{LOGS}/{label}.{default}"


def label_of(words: Sequence[str]) -> str:
    """A readable name for a file, which other words do not get."""
    plain = "_".join(words)
    if len(plain) <= LONGEST_LABEL and all(re.fullmatch(r"[^\W_](?:[^\W_]|[.+-])*", word) for word in words) and words:
        return plain
    short = re.sub(r"[^\w.+]+", "-", plain).strip("-.")
    if len(short) > LONGEST_LABEL:  # Commands of one list mostly differ towards their ends.
        short = f"{short[: LONGEST_LABEL // 3]}..{short[-2 * LONGEST_LABEL // 3 :]}"
    return f"{short}-{fingerprint(list(words), 6)}".lstrip("-")


def _arguments(template: Mapping[str, Any], item: Any, index: int, strict: bool) -> dict[str, Any]:
    fields = dict(template)
    if isinstance(item, Mapping):
        params, values = item, {"index": index, **item}
    elif isinstance(item, (str, os.PathLike)):
        params = {"folder": (folder := os.fspath(item))}
        values = {"index": index, "folder": folder, "name": os.path.basename(os.path.normpath(folder))}
        if not templates.IN_TEXT.search(os.fspath(fields.get("task_work_path", ""))):
            fields["task_work_path"] = "{folder}"
    else:
        raise ConfigError(f"{item!r} is neither a folder nor a mapping of names to values")
    return {"params": {**(fields.pop("params", None) or {}), **params}, **templates.fill(fields, values, strict)}
