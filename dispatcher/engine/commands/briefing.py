"""What the user is told as tasks are admitted."""

from __future__ import annotations

import os
import posixpath
from collections import defaultdict
from collections.abc import Sequence

from dispatcher.engine.loop.driver import Driver
from dispatcher.engine.resume import scan
from dispatcher.engine.resume.decisions import Treatment
from dispatcher.engine.resume.identity import describe
from dispatcher.engine.resume.reconcile import Reconciliation
from dispatcher.engine.rules import lifecycle
from dispatcher.engine.rules.policy import Policy
from dispatcher.engine.rules.room import our_jobs
from dispatcher.errors import ConfigError
from dispatcher.helpers import log, paths
from dispatcher.helpers.lookup import Patterns
from dispatcher.helpers.shared_disk import is_there
from dispatcher.model import Cause, TaskSpec
from dispatcher.record.rows import JobState, TaskState
from dispatcher.record.values import Stage

_TREATMENTS = {
    Treatment.KEEP: "skipped as finished",
    Treatment.COLLECT: "finished and to collect",
    Treatment.ADOPT: "adopted in live jobs",
    Treatment.FAILED: "failed",
    Treatment.RUN: "to run",
}


def check_overlaps(driver: Driver, on_disk: scan.Scan, earlier: list[TaskState]) -> None:
    request = driver.session.request
    specs = [*(task.spec for task in earlier), *on_disk.specs]
    folders = [on_disk.aliases.get(spec.folder, spec.folder) for spec in specs]
    shared, owners, contested = paths.shared_folders(folders), dict[str, TaskSpec](), []
    for folder, spec in (each for each in zip(folders, specs, strict=True) if each[0] in shared):
        for name in dict.fromkeys((*spec.outputs, *spec.checkpoints)):
            if name not in spec.logs and name != "." and not paths.is_glob(name):
                if (path := paths.join(folder, name)) in owners:
                    contested.append((path, owners[path], spec))
                owners[path] = spec
    if contested and not request.options.allow_overlaps:
        path, one, other = contested[0]
        more = f", and there are {len(contested) - 1:,} more like them" if contested[1:] else ""
        raise ConfigError(
            f"{describe(one)} and {describe(other)} both have the output {path}{more}. Give each its own file or "
            "folder. A file that tasks add to together belongs in backward_common_files"
        )
    if contested:
        names = log.some(list(dict.fromkeys(path for path, _, _ in contested)))
        log.warn(f"several tasks have the output {names}, so one may overwrite another's")
    _require_the_same_way_up(driver, on_disk)
    if on_disk.aliases:
        pairs = [f"{first} and {other}" for other, first in on_disk.aliases.items()]
        log.warn(f"{log.some(pairs)} are one folder, so one task may overwrite another's files")
    if on_disk.linked and not driver.site.holding.has_copies and (request.forward_common or request.backward_common):
        log.warn(
            f"{log.some(on_disk.linked)} is reached through a link, so in place `..` may not lead from there to the "
            "common files: use $REMOTE_ROOT"
        )


def _require_the_same_way_up(driver: Driver, on_disk: scan.Scan) -> None:
    linked, root = set(on_disk.linked), driver.session.request.work_dir
    for spec in (each for each in on_disk.specs if each.folder in linked and not driver.site.holding.has_copies):
        for path in map(paths.fixed_part, spec.flow.outer):
            if os.path.realpath(root / spec.folder / posixpath.relpath(path, spec.folder)) != os.path.realpath(
                root / path
            ):
                raise ConfigError(
                    f"{describe(spec)} is reached through a link, so in place `..` does not lead from there to {path}"
                )


def say_what_is_decided(driver: Driver, specs: Sequence[TaskSpec], decided: Reconciliation, is_first: bool) -> None:
    """Before it is recorded: the session after a kill no longer knows why a task runs again."""
    request, counts = driver.session.request, decided.counts
    parts = ", ".join(f"{counts[each]:,} {words}" for each, words in _TREATMENTS.items() if counts[each])
    where = " + ".join(site.target.label for site in driver.sites if not site.target.is_dropped)
    if is_first:
        log.info(
            f"open on {where}"
            if request.is_open
            else f"{log.count(len(decided.decisions), 'task')} on {where}: {parts}"
        )
    if replacing := sum(decision.replaces for decision in decided.decisions):
        log.warn(f"a new command replaces the earlier results of {log.count(replacing, 'task')}")
    if is_first and counts[Treatment.RUN] and not driver.spreader and (reason := driver.site.policy.why_no_pool()):
        log.warn(f"running without a pool: {reason}")
    to_run = [
        (spec, each) for spec, each in zip(specs, decided.decisions, strict=True) if each.treatment is Treatment.RUN
    ]
    if repeated := [(spec, each.reason) for spec, each in to_run if each.repeats]:
        log.runs_again(len(repeated), _reasons_with_names(repeated))
    if cut := [(spec, each.reason) for spec, each in to_run if each.interrupts]:
        log.warn(f"starting {log.count(len(cut), 'unfinished task')} anew: {_reasons_with_names(cut)}")


def _reasons_with_names(reasons: list[tuple[TaskSpec, str]]) -> str:
    """The commonest first."""
    names = defaultdict(list)
    for spec, reason in reasons:
        names[reason].append(spec.name or spec.folder)
    in_order = sorted(names, key=lambda reason: -len(names[reason]))
    return log.some([f"{reason} ({log.some(names[reason], 3)})" for reason in in_order], 3)


def say_what_is_left(driver: Driver) -> None:
    """Of earlier sessions: results, jobs and machines."""
    request, state = driver.session.request, driver.state
    if strays := [] if request.selection else _strays_among_inputs(driver):
        log.warn(
            f"a pattern still takes in results of tasks that are no longer listed: {log.some(strays, 3)}. "
            "Move away what is not to count"
        )
    ours = set(our_jobs(state))
    for site in driver.sites:
        queued = [job for job in site.target.live if job in ours and job.stage is Stage.QUEUED]
        _say_what_becomes_of_queued_jobs(queued, site.policy)
        if site.target.is_dropped and site.target.folder:
            advice = "" if site.link.is_up else ". If it is gone for good, give --on-change rerun"
            log.info(
                f"{site.target.label} is no longer asked for: it finishes what it is running, and gets no more{advice}"
            )
    if jobs := [job.id or job.name for job in state.live.values() if job not in ours]:
        log.info(f"left alone, as their tasks are no longer listed: {log.count(len(jobs), 'job')} ({log.some(jobs)})")
    if away := [task.spec.name or task.spec.folder for task in state.finished if not task.is_listed]:
        log.info(f"finished, but not fetched as they are no longer listed: {log.some(away)}")


def _strays_among_inputs(driver: Driver) -> list[str]:
    """Such as the result of a row that has been renamed, beside those of the listed rows."""
    state, root = driver.state, driver.session.request.work_dir
    unlisted = [task for task in state.tasks.values() if not task.is_listed and task.is_done] if state.consumers else []
    if not unlisted:
        return []
    gathering = (task for task in state.listed if any(each.is_listed for each, _ in state.producers_of(task)))
    patterns = Patterns((".", each) for task in gathering for each in task.spec.reads if paths.is_glob(each))
    declared = Patterns((task.spec.folder, each) for task in state.listed for each in task.spec.writes)
    made = (paths.join(task.spec.folder, name) for task in unlisted for name, _ in task.files)
    return [path for path in made if patterns.covers(path) and not declared.covers(path) and is_there(root / path)]


def _say_what_becomes_of_queued_jobs(jobs: list[JobState], policy: Policy) -> None:
    outdated = [job for job in jobs if lifecycle.has_old_resources(job, policy)]
    if stuck := [job for job in outdated if job.cause is Cause.UNSCHEDULABLE]:
        log.info(f"replacing {log.count(len(stuck), 'job')} that could not start as submitted: {stuck[0].reason}")
    if kept := len(outdated) - len(stuck):
        log.info(f"still queued with the earlier resources: {log.count(kept, 'job')}")
