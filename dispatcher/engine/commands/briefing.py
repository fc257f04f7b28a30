"""What the user is told as tasks are admitted."""

from __future__ import annotations

from collections import Counter

from dispatcher.engine.loop.driver import Driver
from dispatcher.engine.resume import scan
from dispatcher.engine.resume.decisions import Treatment
from dispatcher.engine.resume.reconcile import Reconciliation
from dispatcher.engine.rules import lifecycle
from dispatcher.engine.rules.policy import Policy
from dispatcher.engine.rules.room import our_jobs
from dispatcher.helpers import log, paths
from dispatcher.model import Cause
from dispatcher.record.rows import JobState
from dispatcher.record.values import Stage

_TREATMENTS = {
    Treatment.KEEP: "skipped as finished",
    Treatment.COLLECT: "finished and to collect",
    Treatment.ADOPT: "adopted in live jobs",
    Treatment.FAILED: "failed",
    Treatment.RUN: "to run",
}


def warn_of_overlaps(driver: Driver, on_disk: scan.Scan) -> None:
    shared = paths.shared_folders(spec.folder for spec in on_disk.specs)
    outputs = Counter(
        paths.join(spec.folder, name)
        for spec in on_disk.specs
        if spec.folder in shared
        for name in spec.outputs
        if name not in spec.logs and not paths.is_glob(name)
    )
    if contested := [path for path, count in outputs.items() if count > 1]:
        log.warn(f"several tasks have the output {log.some(contested)}, so one may overwrite another's")
    request = driver.session.request
    if on_disk.aliases:
        log.warn(f"{log.some(on_disk.aliases)} are one folder, so one task may overwrite another's files")
    if on_disk.linked and not driver.site.holding.has_copies and (request.forward_common or request.backward_common):
        log.warn(
            f"{log.some(on_disk.linked)} is reached through a link, so in place `..` may not lead from there to the "
            "common files: use $REMOTE_ROOT"
        )


def say_what_follows(driver: Driver, decided: Reconciliation) -> None:
    request, state = driver.session.request, driver.state
    counts = decided.counts
    parts = ", ".join(f"{counts[each]:,} {words}" for each, words in _TREATMENTS.items() if counts[each])
    log.info(f"{log.count(len(decided.decisions), 'task')} on {type(request.machine).__name__}: {parts}")
    if replacing := sum(decision.replaces for decision in decided.decisions):
        log.warn(f"a new command replaces the earlier results of {log.count(replacing, 'task')}")
    if counts[Treatment.RUN] and (reason := driver.site.policy.why_no_pool()):
        log.warn(f"running without a pool: {reason}")
    if repeats := Counter(decision.reason for decision in decided.decisions if decision.repeats):
        reasons = [
            reason if len(repeats) == 1 else f"{reason} ({number:,})" for reason, number in repeats.most_common()
        ]
        log.runs_again(repeats.total(), log.some(reasons, 3))
    if decided.is_earlier_stage:
        return
    ours = set(our_jobs(state))
    _say_what_becomes_of_queued_jobs([job for job in ours if job.stage is Stage.QUEUED], driver.site.policy)
    if jobs := [job.id or job.name for job in state.live.values() if job not in ours]:
        log.info(f"left alone, as their tasks are no longer listed: {log.count(len(jobs), 'job')} ({log.some(jobs)})")
    if away := [task.spec.name or task.spec.folder for task in state.finished if not task.is_listed]:
        log.info(f"finished, but not fetched as they are no longer listed: {log.some(away)}")


def _say_what_becomes_of_queued_jobs(jobs: list[JobState], policy: Policy) -> None:
    outdated = [job for job in jobs if lifecycle.has_old_resources(job, policy)]
    if stuck := [job for job in outdated if job.cause is Cause.UNSCHEDULABLE]:
        log.info(f"replacing {log.count(len(stuck), 'job')} that could not start as submitted: {stuck[0].reason}")
    if kept := len(outdated) - len(stuck):
        log.info(f"still queued with the earlier resources: {log.count(kept, 'job')}")
