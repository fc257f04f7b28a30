"""The end of a session: common outputs, the success file, cleaning, and what it all came to."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from pathlib import Path

from dispatcher.engine.loop.driver import Driver
from dispatcher.engine.loop.site import Site
from dispatcher.engine.request import OnChange
from dispatcher.engine.resume import meanwhile
from dispatcher.engine.rules import appends, parts, retries
from dispatcher.engine.session import Session
from dispatcher.errors import CancelledError, ChangeError, FileError, MissingFileError, RemoteError
from dispatcher.helpers import log, paths, shared_disk
from dispatcher.helpers.disk import disk_errors, sync_files
from dispatcher.record import entries, results
from dispatcher.record.rows import TaskState
from dispatcher.record.state import State
from dispatcher.record.values import Cleaning, Ending, Phase
from dispatcher.result import TaskResult

MOST_NAMED = 20


@dataclass(frozen=True)
class Conclusion:
    ending: Ending
    work_dir: Path
    seconds: float
    total: int
    collected: int
    pending: int
    abandoned: int
    failures: list[TaskResult]
    live_jobs: int
    failed_on_trial: int  # If not 0, the run stopped because this many first tasks had all failed.
    polling: bool
    name: str | None = None
    held_back: int = 0  # Tasks that stay cancelled until `dispatcher retry`.
    blocked: dict[str, list[str]] = field(default_factory=dict)  # By the failed task.
    left_out: int = 0  # By `only`.
    known: int = 0  # Failures besides these, which the script of an open run has dealt with.

    @property
    def unfinished(self) -> int:
        blocked = sum(map(len, self.blocked.values()))
        return self.total - self.collected - len(self.failures) - self.known - blocked


def finish(driver: Driver, ending: Ending) -> Conclusion:
    session, state, request = driver.session, driver.state, driver.session.request
    if ending is not Ending.LEFT:
        cancel_strays(driver)
        fetch_checkpoints(driver)
    make_durable(session)
    allow_failure = request.resources.strategy["allow_failure"]
    if ending is Ending.FAILED and allow_failure and not any(map(results.is_cancelled, state.listed)):
        ending = Ending.COMPLETE
    if ending is not Ending.LEFT and state.open_runs:
        driver.site.way.after_the_run(is_complete=state.counts[Phase.COLLECTED] == len(state.listed))
        _warn_of_unstored_files(state)
    if ending is Ending.COMPLETE:
        lacking = driver.site.common_outputs.lacking or paths.absent(str(request.work_dir), request.backward_common)
        _complete(driver, [] if request.selection else lacking)
    session.record.add(entries.Ended(session.now(), ending))
    return _conclusion(driver, ending)


def _warn_of_unstored_files(state: State) -> None:
    found = [each for job in state.jobs.values() if state.is_open(job.run) for each in job.unstored]
    if files := sum(each.files for each in found):
        names = [name for each in found for name in each.names]
        more = f" and {files - MOST_NAMED:,} more" if files > MOST_NAMED else ""
        log.warn(
            f"{log.count(files, 'undeclared file')} ({log.size(sum(each.size for each in found))}) went with the "
            f"jobs' disks, as a job stores up to 100 MB of them for a task: {', '.join(names[:MOST_NAMED])}{more}"
        )


def fetch_checkpoints(driver: Driver) -> None:
    """The session is ending anyway, and `clean` will not remove what has not come."""
    for site in driver.reachable:
        try:
            site.transfers.fetch_checkpoints()
        except (RemoteError, CancelledError) as error:
            log.warn(f"checkpoints did not come home; use `dispatcher fetch`: {error}")


def cancel_strays(driver: Driver) -> None:
    for site in (each for each in driver.reachable if each.target.folder):
        site.closer.cancel_strays()


def finish_earlier_stage(driver: Driver) -> Conclusion:
    """All its results are home. The jobs and remote files that the record has now are a later stage's."""
    driver.fetch_results()
    set_success_file(driver, present=True)
    return _conclusion(driver, Ending.COMPLETE)


def _conclusion(driver: Driver, ending: Ending) -> Conclusion:
    session, state, request = driver.session, driver.state, driver.session.request
    return Conclusion(
        ending=ending,
        work_dir=request.work_dir,
        seconds=session.now() - state.began,
        total=len(state.listed),
        collected=state.counts[Phase.COLLECTED],
        pending=state.counts[Phase.PENDING],
        abandoned=state.counts[Phase.ABANDONED],
        failures=results.failures_of(state),
        live_jobs=len(state.live),
        failed_on_trial=len(retries.tasks_on_trial(state, driver.site.policy)),
        polling=driver.site.policy.polling,
        name=state.name,
        held_back=sum(task.is_listed for task in state.cancelled),
        blocked=results.blocked_by_failure(state),
        left_out=results.left_out(state),
    )


def _require_whole_appends(driver: Driver) -> None:
    session, options = driver.session, driver.session.request.options
    in_place = not driver.site.holding.has_copies
    doubtful = appends.in_doubt(session.state, session.request.backward_common, in_place)
    if not doubtful or options.on_change is OnChange.KEEP:
        return
    words = f"tasks on several nodes wrote to {log.some(doubtful)} at the same time, which on this disk loses lines"
    if options.allow_overlaps:
        log.warn(words)
        return
    session.record.add(entries.Ended(session.now(), Ending.FAILED))
    raise FileError(f"{words}. {appends.ADVICE}")


def _complete(driver: Driver, lacking: list[str]) -> None:
    session, state = driver.session, driver.state
    if state.counts[Phase.ABANDONED]:
        abandoned = {task: task.files for task in state.listed if task.phase is Phase.ABANDONED}
        driver.site.way.after_download(abandoned, succeeded=False)
    is_whole = state.counts[Phase.COLLECTED] == len(state.listed)
    if is_whole and lacking and session.request.allows_absent_outputs:
        log.warn(f"every task succeeded, but backward_common_files {log.some(lacking)} is not there")
    elif is_whole and lacking:
        session.record.add(entries.Ended(session.now(), Ending.FAILED))
        raise MissingFileError(
            f"every task succeeded, but backward_common_files {log.some(lacking)} is not there. "
            "The tasks' results are home, and any remote files are kept"
        )
    if contested := driver.site.common_outputs.contested:
        session.record.add(entries.Ended(session.now(), Ending.FAILED))
        raise FileError(
            f"several jobs wrote {log.some(contested)}, and they share no disk here, so no copy of it is whole. The "
            f"others are in {driver.site.way.superseded}. Give each task an output of its own"
        )
    _require_whole_appends(driver)
    shared_disk.look_anew()
    if question := meanwhile.question_about(session, driver.site.holding):
        set_success_file(driver, present=False)
        session.record.add(entries.Ended(session.now(), Ending.FAILED, has_asked=True))
        raise ChangeError(question)
    if is_whole and not session.request.selection:
        set_success_file(driver, present=True)
    for site in driver.sites:
        if site.link.is_up:
            _clean(driver, site, is_whole)
        elif site.target.folder:
            log.warn(f"{site.target.label} does not answer, so its files stay; `dispatcher clean` removes them")


def _clean(driver: Driver, site: Site, is_whole: bool) -> None:
    session, state = driver.session, driver.state
    cleaning, folder = session.request.options.clean, site.target.folder
    if folder and folder.is_kept and cleaning is not Cleaning.NEVER:
        log.info("the remote files stay, as an earlier run was told not to clean them; `dispatcher clean` removes them")
    if folder and cleaning is Cleaning.NEVER:
        session.record.add(entries.RunKept())
    if cleaning is Cleaning.NEVER or (folder and folder.is_kept) or (cleaning is Cleaning.ON_SUCCESS and not is_whole):
        return
    # Failed tasks, and those that are no longer listed, may have jobs, results or checkpoints out there.
    if site.target.live or any(
        task.job and task.is_unfinished for task in state.at(site.target.site, state.tasks.values())
    ):
        return
    if all(task.is_listed for task in parts_not_home(driver)):
        site.cleaner.clean(keep_leftovers=cleaning is not Cleaning.ALWAYS)


def parts_not_home(driver: Driver) -> list[TaskState]:
    """The finished tasks whose part of the common outputs is only in the run's folder."""
    state = driver.state
    done = (task for task in state.tasks.values() if task.part and task.is_done and state.ran_in_this_run(task))
    return [
        task for task in done if driver.site.holding.has_copies and parts.never_came_home(task, is_still_there=False)
    ]


def make_durable(session: Session) -> None:
    """Remote files may go only once their results would survive a power cut here."""
    unsynced, saved = list(session.state.unsynced), [task for task in session.state.listed if task.checkpoint.home]
    if unsynced or saved:
        files = (
            paths.join(task.spec.folder, name)
            for task in unsynced + saved
            for name, _ in task.files + task.checkpoint.home
        )
        with disk_errors(session.request.work_dir):
            sync_files(session.request.work_dir, files)
        session.record.add(entries.Synced())


def set_success_file(driver: Driver, present: bool) -> None:
    request = driver.session.request
    if not (name := request.success_file):
        return
    path = request.work_dir / name
    with disk_errors(request.work_dir):
        if present:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        elif shared_disk.is_file(path) and shared_disk.status(path).st_size:  # Ours is empty.
            driver.site.way.superseded.take(name)
            log.warn(f"{name} is the success_file; what it held is in {driver.site.way.superseded}")
        else:
            path.unlink(missing_ok=True)
    for target in (each for each in driver.site.target.all if not each.is_dropped):
        target.if_it_answers(functools.partial(target.context.mark_success, target.run_named(""), name, present))
