"""A Python script that describes its own submission, in the `[tool.dpdispatcher]` table of a PEP 723 block."""

from __future__ import annotations

import hashlib
import re
import sys
from typing import Any

from dispatcher.config import reading
from dispatcher.engine.request import work_dir_of
from dispatcher.errors import ConfigError
from dispatcher.helpers.disk import disk_errors
from dispatcher.loading import submission_file
from dispatcher.machines.base import Machine

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_BLOCK = re.compile(r"^# /// script\n((?:#(?: .*)?\n)*?)# ///$", re.M)


def arguments(file: str, **given: Any) -> dict[str, Any]:
    """The arguments of `Submission`. The script goes along as a common file, and ends each command."""
    text = reading.read_text(file)
    table = {"work_base": "./", **_table(text, file)}
    if isinstance(table.get("task_list"), list):
        table["task_list"] = [
            {"command": "python", **each} if isinstance(each, dict) else each for each in table["task_list"]
        ]
    values = submission_file.arguments(table, file, **given)
    work_dir = work_dir_of(
        values["machines"][0].machine if values["machines"] else values["machine"] or Machine(), values["work_base"]
    )
    # The block is left out of the name and the copy: it may hold a password, and editing the
    # resources in it must not make finished tasks run again. Line numbers stay as they are.
    code = _BLOCK.sub(lambda block: "#\n" * block[0].count("\n") + "#", text)
    name = f"script_{hashlib.sha1(_BLOCK.sub('', text).encode(), usedforsecurity=False).hexdigest()}.py"
    with disk_errors(work_dir):
        work_dir.mkdir(parents=True, exist_ok=True)
        if not (work_dir / name).exists():
            (work_dir / f".{name}").write_text(code, encoding="utf-8")
            (work_dir / f".{name}").replace(work_dir / name)
    values["forward_common_files"].append(name)
    for task in values["task_list"]:
        *before, last = [task.command] if isinstance(task.command, str) else task.command
        task.command = [*before, f'{last.rstrip()} "$REMOTE_ROOT"/{name}']
    return values


def _table(text: str, file: str) -> dict[str, Any]:
    blocks = _BLOCK.findall(text)
    if len(blocks) != 1:
        raise ConfigError(f"{file} must have one '# /// script' block, and has {len(blocks)}")
    try:
        tools = tomllib.loads(re.sub(r"^# ?", "", blocks[0], flags=re.M)).get("tool", {})
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{file}, in the script block: {error}") from None
    table = tools.get("dispatcher", tools.get("dpdispatcher")) if isinstance(tools, dict) else None
    if not isinstance(table, dict):
        raise ConfigError(f"{file}: the script block has no [tool.dispatcher] or [tool.dpdispatcher] table")
    return table
