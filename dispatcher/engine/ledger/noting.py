"""Which of the user's files a job notes at a task's end. Nothing else shows that another had been moved there."""

from __future__ import annotations

from collections.abc import Iterable

from dispatcher.engine.rules import pipeline
from dispatcher.engine.session import Session
from dispatcher.helpers import paths
from dispatcher.model import Input
from dispatcher.record.rows import TaskState
from dispatcher.record.state import State

MOST_NOTED = 100  # Common inputs. For a job to look at more after each task would cost too much.


def noted_beyond(state: State, task: TaskState) -> list[Input]:
    """Besides the inputs in its folder."""
    inputs = (*_common(state, task), *pipeline.outer_inputs(state, task))
    return [each for each in inputs if each.digest and can_be_noted(each.path)]


def can_be_noted(path: str) -> bool:
    return "\n" not in path


def patterns_to_note(session: Session, task: TaskState) -> tuple[str, ...]:
    """In the work dir. They cover its own inputs and those of `noted_beyond`."""
    common, patterns = _common(session.state, task), session.request.forward_common
    is_by_name = not common or any("**" in each for each in patterns)  # Patterns are shorter, but an old bash lacks **.
    return (
        *(_names(common) if is_by_name else patterns),
        *_names(pipeline.outer_inputs(session.state, task)),
        *(paths.join(task.spec.folder, name) for name in _names(task.spec.inputs)),
    )


def _common(state: State, task: TaskState) -> tuple[Input, ...]:
    common = state.trees[task.tree].common
    return common if len(common) <= MOST_NOTED else ()


def _names(inputs: Iterable[Input]) -> tuple[str, ...]:
    return tuple(each.path for each in inputs if each.digest)
