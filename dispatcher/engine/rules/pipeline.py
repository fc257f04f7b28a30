"""What the driver decides for tasks that feed each other. The jobs' side is in script/waiting.sh and script/fed.sh.

A consumer names the version of each producer, and no version gives two results. So when a result is taken back, its
task and all behind it get new versions, in a tree that holds nothing of the old ones.
"""

from __future__ import annotations

import bisect
from collections.abc import Collection, Iterable, Iterator, Mapping

from dispatcher.engine.rules import graph, retries
from dispatcher.engine.rules.policy import Traits
from dispatcher.helpers import paths
from dispatcher.helpers.lookup import Patterns
from dispatcher.model import Cause, Feed, Input, TaskSpec
from dispatcher.record import stages
from dispatcher.record.entries import Row, Verdict
from dispatcher.record.rows import TaskState
from dispatcher.record.state import State
from dispatcher.record.values import Failure, Phase
from dispatcher.script.layout import MOST_CHANGED, NAME_SEPARATOR, TaskEnd

# How a result reaches its consumer.


def is_at_hand(state: State, task: TaskState, producer: TaskState, traits: Traits, site: str) -> bool:
    """Whether the task's job, at that site, finds the result where the producer's leaves it."""
    is_in_this_run = not producer.is_done or (state.ran_in_this_run(producer) and state.site_of(producer) == site)
    return traits.in_place or (traits.can_fence and producer.tree == task.tree and is_in_this_run)


def comes_from_home(state: State, task: TaskState, producer: TaskState, feed: Feed, traits: Traits, site: str) -> bool:
    """Whether the driver must send some of it. It is so too if the user has a file of their own among the results."""
    if traits.in_place or not feed.names:
        return False
    return not is_at_hand(state, task, producer, traits, site) or any(_inputs_among(task, producer, feed))


def outer_inputs(state: State, task: TaskState) -> list[Input]:
    """Those that no producer may write."""
    inputs = task.spec.flow.inputs
    among = {each for pair in state.producers_of(task) for each in _inputs_among(task, *pair)} if inputs else ()
    return [each for each in inputs if each not in among]


def _inputs_among(task: TaskState, producer: TaskState, feed: Feed) -> Iterator[Input]:
    inputs, prefix = task.spec.flow.inputs, paths.join(producer.spec.folder, "")
    for position in range(bisect.bisect_left(inputs, prefix, key=lambda each: each.path), len(inputs)):
        if not inputs[position].path.startswith(prefix):
            return
        if paths.covers(feed.names, inputs[position].path[len(prefix) :]):
            yield inputs[position]


def without_edits(spec: TaskSpec, remade: Iterable[tuple[TaskSpec, tuple[str, ...]]]) -> TaskSpec:
    """For a new version. Edits of these producers' outputs are about to be replaced, and so are no inputs."""
    if not spec.flow.inputs:
        return spec
    outputs = Patterns((producer.folder, name) for producer, names in remade for name in names)
    inputs = tuple(each for each in spec.flow.inputs if not outputs.covers(each.path))
    return spec._replace(flow=spec.flow._replace(inputs=inputs))


# Tasks that wait in a pool.


def waiting_in_vain(state: State) -> list[TaskState]:
    """A producer has failed, or will finish under another tag than they are waiting for."""
    if not (state.consumers and state.setbacks):
        return []
    retagged = (each for task in state.setbacks if task.phase is Phase.PENDING for each in state.consumers_of(task))
    return [task for task in (*stages.blockage(state).short_of, *retagged) if task.is_open]


# Results that are taken back.


def has_lost_its_result(state: State, task: TaskState) -> bool:
    """A task whose job has failed after it keeps its tag, and does not really run again."""
    if task.is_done or task.phase is Phase.LIVE or task.succeeded_in is None:
        return False
    return task.succeeded_in != (task.run, task.tag_number) or not state.ran_in_this_run(task)


def outdated(state: State, moved: Iterable[TaskState], blockage: stages.Blockage) -> dict[TaskState, str]:
    """The tasks that need new versions after these have changed their phases, and why."""
    found: dict[TaskState, str] = {}
    for task in (each for each in moved if not each.is_dropped):
        name, consumers = task.spec.name or task.spec.folder, state.consumers.get(task.first_uid, {})
        is_lost, is_between_jobs = has_lost_its_result(state, task), not task.is_done and task.phase is not Phase.LIVE
        if task.is_asked_again:
            found[task] = f"{name} was asked for again"
        elif task.phase is Phase.PENDING and ((is_lost and consumers) or _needs_another_tree(task)):
            found[task] = f"{name} runs again"
        for consumer, feed in consumers.items():
            if feed.is_missing:
                if task.is_done or not (consumer.is_done or blockage.is_dead(task)):
                    found[consumer] = f"{name} has been mended"
            elif is_between_jobs and (consumer.job if is_lost else consumer.is_done and not task.succeeded_in):
                found[consumer] = f"the result of {name} does not count any more"
    return {task: reason for task, reason in found.items() if task.is_listed}


def _needs_another_tree(task: TaskState) -> bool:
    """Its own has lost or changed a file that other tasks may be reading too."""
    has_met_it = task.attempt is not None and task.attempt.result in (TaskEnd.LOST_INPUT, TaskEnd.CHANGED_INPUT)
    return has_met_it and bool(task.spec.flow.inputs or any(feed.names for feed in task.spec.flow.feeds))


def overtaken(state: State, tasks: Iterable[TaskState]) -> dict[TaskState, str]:
    """With copies, in an open run: those that are to start again in a tree that has, or will get, a later result."""
    found = {}
    for task in (each for each in tasks if each.phase is Phase.PENDING and each.is_listed):
        writers = state.later_ones.get(task.family, ())
        later = [each for each in writers if each.tree == task.tree]
        fed = (each for writer in writers for each in state.consumers_of(writer) if each.tree == task.tree)
        if any(each.job for each in (*later, *fed)) or not_waiting_for(state, task, later):
            found[task] = f"{task.spec.name or task.spec.folder} runs again"
    return found


def still_reading(state: State) -> set[tuple[str, str]]:
    """The family and the tree of each task that a later one must not overtake, and that is still to end."""
    blocked = stages.blockage(state).blocked
    tasks = (task for task in state.listed if task.family in state.later_ones and task not in blocked)
    return {(task.family, task.tree) for task in tasks if task.phase in (Phase.PENDING, Phase.LIVE) and not task.cancel}


def not_waiting_for(state: State, task: TaskState, later: Iterable[TaskState]) -> list[TaskState]:
    """Those that are yet to run, and were let in beside the task as it had ended, which it no longer has."""
    if not task.job and task.uid == task.first_uid:
        return []
    pending = (each for each in later if each.phase is Phase.PENDING and each.is_listed and not each.cancel)
    return graph.out_of_reach(pending, [task], state.consumers_of)


def making_do(state: State, blockage: stages.Blockage) -> dict[TaskState, set[str]]:
    """With `allow_missing`: those whose producers have all ended, each with the first uids of the ones that failed."""
    return {
        task: {feed.task for producer, feed in state.producers_of(task) if not producer.is_done}
        for task, dead in blockage.short_of.items()
        if dead == state.lacking[task] and task not in blockage.blocked and task.is_listed and not task.is_open
    }


def new_versions(
    state: State, tasks: Iterable[TaskState], tree: str, missing: Mapping[TaskState, Collection[str]]
) -> list[Row]:
    """For these and all behind them."""
    found = dict.fromkeys(tasks)
    ahead = list(found)
    while ahead:
        more = [each for each in state.consumers_of(ahead.pop()) if each.is_listed and each not in found]
        found.update(dict.fromkeys(more))
        ahead += more
    uids, taken = {}, set[str]()
    for task in found:
        key = task.key
        while key in taken:  # Alike, and from two trees.
            key += "~"
        taken.add(key)
        uids[task.first_uid] = f"{tree}.{key}"

    def renewed(feed: Feed, without: Collection[str]) -> Feed:
        current = state.current_version(feed.task)
        return Feed(
            feed.task, uids.get(feed.task) or (current.uid if current else ""), feed.names, feed.task in without
        )

    rows = []
    for task in found:
        spec = without_edits(
            task.spec, ((each.spec, feed.names) for each, feed in state.producers_of(task) if each in found)
        )
        feeds = (renewed(feed, missing.get(task, ())) for feed in spec.flow.feeds)
        rows.append(Row(uids[task.first_uid], task.first_uid, task.key, 0, spec.with_feeds(feeds)))
    return rows


def for_changed_results(state: State) -> list[Verdict]:
    """A result that changed under its reader is no longer its task's, and others may have read it so."""
    found = {}
    for task in state.tamperers:
        assert task.attempt
        changed = task.attempt.detail.split(NAME_SEPARATOR)
        detail = (
            f"{', '.join(changed[:3])} changed while {task.spec.name or task.spec.folder} was reading it. "
            "A task must copy another's result before it changes, moves or removes that"
        )
        for producer, feed in state.producers_of(task):
            patterns = [paths.pattern_in(producer.spec.folder, name) for name in feed.names]
            is_hit = any(paths.covers(patterns, path) for path in changed) or (
                patterns and len(changed) >= MOST_CHANGED
            )
            if is_hit and producer.is_done and producer.uid == feed.version:
                found[producer] = retries.for_good(producer, Failure(Cause.CHANGED_OUTPUT, detail=detail))
    return list(found.values())
