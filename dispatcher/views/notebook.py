"""Plain lists and dicts that a notebook shows as tables."""

from __future__ import annotations

import html
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from dispatcher.config import units
from dispatcher.record import results
from dispatcher.result import TaskResult

MOST_ROWS = 200


class Shown(dict[str, Any]):
    """A dict with a table."""

    def __init__(self, data: Iterable[tuple[str, Any]] | dict[str, Any] = (), table: str = "") -> None:
        super().__init__(data)
        self._table = table
        _let_yaml_write(Shown, "represent_dict")

    def _repr_html_(self) -> str:
        return self._table


class Results(list[TaskResult]):
    def _repr_html_(self) -> str:
        return of_tasks(self[:MOST_ROWS], len(self))


class Metrics(list[dict[str, Any]]):
    def __init__(self, rows: Iterable[dict[str, Any]] = ()) -> None:
        super().__init__(rows)
        _let_yaml_write(Metrics, "represent_list")

    def _repr_html_(self) -> str:
        header, body = flat_metrics(self[:MOST_ROWS])
        return table(header, body, more=len(self) - len(body))


def _let_yaml_write(kind: type, method: str) -> None:
    """PyYAML goes by exact types, and programs save these as the plain ones that they were."""
    if yaml := sys.modules.get("yaml"):
        for representer in (yaml.representer.SafeRepresenter, yaml.representer.Representer):
            representer.add_representer(kind, getattr(representer, method))


def flat_metrics(rows: Sequence[dict[str, Any]]) -> tuple[list[str], list[list[Any]]]:
    """A header and its rows, with a column for each parameter and each metric."""
    names = list(dict.fromkeys(name for row in rows for name in row["values"]))
    params = list(dict.fromkeys(name for row in rows for name in row.get("params", ())))
    titles = [f"param:{name}" if name in ("task", "state", *names) else name for name in params]
    body = [
        [row["task"], row["state"], *(row["params"].get(each) for each in params), *map(row["values"].get, names)]
        for row in rows
    ]
    return ["task", "state", *titles, *names], body


def of_tasks(tasks: Sequence[TaskResult], total: int, caption: str = "") -> str:
    params = list(dict.fromkeys(name for task in tasks for name in task.params))
    rows = []
    for task in tasks:
        seconds = units.brief(task.ended - task.began) if task.began and task.ended else None
        failure = results.failure_in_words(task) if task.cause else None
        cells = [task.attempts, seconds, task.job_id, task.host, failure]
        rows.append([task.name, task.state, *map(task.params.get, params), *cells])
    header = ["task", "state", *params, "attempts", "time", "job", "host", "failure"]
    return table(header, rows, caption, total - len(rows))


def table(header: Sequence[str], rows: Iterable[Sequence[object]], caption: str = "", more: int = 0) -> str:
    def line(tag: str, cells: Sequence[object]) -> str:
        return "<tr>" + "".join(f"<{tag}>{_text(cell)}</{tag}>" for cell in cells) + "</tr>"

    parts = [f"<caption>{_text(caption)}</caption>" if caption else "", line("th", header)]
    parts += [line("td", row) for row in rows]
    if more:
        parts.append(f'<tr><td colspan="{len(header)}">and {more:,} more</td></tr>')
    # The classes keep Jupyter from reading dollars as mathematics.
    return f'<table class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</table>'


def _text(cell: object) -> str:
    return "" if cell is None else html.escape(str(cell).encode(errors="replace").decode())
