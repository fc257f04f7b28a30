"""A program that lists its work dir may take the record's folder for a task, or that folder or the log for a file."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from dispatcher import JobStatus, Submission, Task
from dispatcher.config.file_lists import as_list
from dispatcher.helpers import paths


def pass_over_records(submission: Submission) -> None:
    tasks = []
    for task in submission.belonging_tasks:
        if isinstance(task, Task) and _is_ours(task.task_work_path):
            task.task_state = JobStatus.finished  # The caller still has it, and may wait for that state.
        else:
            tasks.append(task)
    if len(tasks) < len(submission.belonging_tasks):
        submission.belonging_tasks = tasks
    _drop_from(submission, ("forward_common_files", "backward_common_files"))
    for task in tasks:
        if isinstance(task, Task):  # What is not is refused later, by name.
            _drop_from(task, ("forward_files", "backward_files"))


def _drop_from(owner: Submission | Task, attributes: Iterable[str]) -> None:
    for attribute in attributes:
        files = as_list(getattr(owner, attribute))
        kept = [
            each for each in files if not _is_ours(each) and not (attribute.startswith("forward") and _is_log(each))
        ]
        if len(kept) < len(files):
            setattr(owner, attribute, kept)


def _is_ours(path: Any) -> bool:
    return isinstance(path, (str, os.PathLike)) and paths.is_in_ours(os.fsdecode(path))


def _is_log(path: Any) -> bool:
    return isinstance(path, (str, os.PathLike)) and paths.is_facade_log(os.fsdecode(path))
