"""Bringing the common outputs home, once no job can write to them any more."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Container, Iterable
from dataclasses import dataclass, field

from dispatcher.engine.files.download import Downloader, unmatched
from dispatcher.engine.files.holding import Holding
from dispatcher.engine.files.landing import Landing, Neighbourhood
from dispatcher.engine.files.repeating import repeat
from dispatcher.engine.rules import parts, retries, verdicts
from dispatcher.engine.rules.policy import Policy
from dispatcher.engine.session import Session
from dispatcher.engine.target import Target
from dispatcher.helpers import log, shared_disk
from dispatcher.helpers.disk import disk_errors, is_equal, sync_files
from dispatcher.model import Cause, Want
from dispatcher.record import entries
from dispatcher.record.entries import Row
from dispatcher.record.rows import TaskState
from dispatcher.record.values import Failure

CLOCK_SKEW = 5.0  # Between two nodes.


@dataclass
class _Fetch:
    """What came of one fetch from all the trees."""

    files: dict[str, int] = field(default_factory=dict)
    there: dict[str, dict[str, None]] = field(default_factory=dict)  # By tree: all that matched, let in or not.
    taken: dict[str, list[str]] = field(default_factory=dict)  # By tree.
    contested: list[str] = field(default_factory=list)


class _CommonLanding(Landing):
    """The newest tree is fetched first, and its copy of a file wins."""

    def __init__(
        self,
        session: Session,
        around: Neighbourhood,
        tree: str,
        tasks: list[TaskState],
        skip: Container[str],
        precious: Container[str],
    ) -> None:
        """Of those that it is to `skip`, a copy is kept if they are `precious` and differ."""
        super().__init__(session, around, tasks, {tree})
        self._skip, self._precious = skip, precious
        self.came_before: dict[str, int] = {}
        self.in_several_copies: set[str] = set()
        self.of_several_jobs: set[str] = set()

    def admit(self, path: str, incoming: str, target: str) -> bool:
        mtime = shared_disk.status(incoming).st_mtime_ns
        if self.is_an_input_as_hashed(path, incoming):
            return False
        differs = (
            (path in self.received or path in self._precious)
            and shared_disk.is_file(target)
            and not is_equal(incoming, target)
        )
        is_new = mtime != self._session.state.common_files.get(path) or not shared_disk.is_there(target)
        if path in self._skip:
            if differs and is_new and path in self._precious:
                self._around.superseded.keep_copy(path, incoming)
            return False
        if differs and path in self.received:
            self.in_several_copies.add(path)
        elif not is_new:  # Its user may have edited it since.
            self.came_before[path] = mtime
            return False
        return super().admit(path, incoming, target)

    def note_several_writers(self, paths: Iterable[str]) -> None:
        self.of_several_jobs.update(paths)


class CommonOutputs:
    def __init__(
        self, session: Session, target: Target, holding: Holding, downloader: Downloader, policy: Policy
    ) -> None:
        self._session, self._target, self._holding = session, target, holding
        self._downloader, self._policy = downloader, policy
        self._patterns = session.request.backward_common
        self.lacking: list[str] = []  # The patterns that matched nothing.
        self.contested: list[str] = []  # Jobs that share no disk have each their own copy of these.

    def make_way(self, may_replace: bool = True) -> bool:
        """In place, and only while no task may be adding to them: set aside what given-up work has a part in.

        Returns False if that has to wait: a result that is on its way home would pass for that of its task's repeat.
        """
        state, request = self._session.state, self._session.request
        if self._holding.has_copies or not self._patterns or request.options.allow_overlaps or state.live:
            return True
        goes_on = request.retries_in_its_folder
        retried = (
            task for task in state.pending if task.is_listed and not task.has_kept_work and not goes_on(task.spec)
        )
        found, again = parts.to_clear(state, [*state.old_parts, *retried])
        if again and not may_replace:
            return False
        self._clear(found, again)
        return True

    def _clear(self, found: set[str], again: dict[TaskState, parts.Repeat]) -> None:
        """The record comes first: a task whose part has gone must not pass for finished."""
        if again:
            self._run_again(again)
        if found:
            with disk_errors(self._session.request.work_dir):
                for path in (
                    each for each in sorted(found) if shared_disk.is_file(self._session.request.work_dir / each)
                ):
                    self._downloader.way.superseded.take(path)
            self._session.record.add(entries.PartsCleared(sorted(found)))

    def collect(self) -> bool:
        """Returns False if tasks must first run again."""
        state, record = self._session.state, self._session.record
        if not self._patterns:
            return True
        waiting = len(state.pending)
        self.make_way()
        if len(state.pending) > waiting:
            return False
        review = parts.review(state, self._holding.has_copies)
        if review.again:
            self._clear(set() if self._holding.has_copies else review.in_doubt, review.again)
            return False
        if self._target.folder is None or not (state.common_due or any(map(self._is_due, state.listed))):
            return True
        record.add(entries.CommonFetching())
        tasks = self._tasks_by_tree()
        fetch, missing = self._fetch_patiently(tasks, review)
        with disk_errors(record.work_dir):
            sync_files(record.work_dir, fetch.files)
        there = {path: 0 for listing in fetch.there.values() for path in listing}
        self.lacking = unmatched(self._patterns, there)
        if self.lacking:
            earlier = (
                task.part for task in state.listed if task.part and task.is_done and not state.ran_in_this_run(task)
            )
            at_home = [path for part in earlier for path, _ in part.files]
            self.lacking = unmatched(self.lacking, dict.fromkeys(at_home + self._holding.inputs_not_returned(tasks), 0))
        if fetch.contested and not self._session.request.options.allow_overlaps:
            self.contested = fetch.contested
            return True
        if fetch.contested:
            log.warn(f"jobs share no disk here, and several wrote {log.some(fetch.contested)}: the last copy is kept")
        if missing:
            self._charge(missing)
        record.add(self._entry(tasks, fetch, review), entries.PartsKept([task.uid for task in missing]))
        return not missing

    def _is_due(self, task: TaskState) -> bool:
        return task.part is not None and task.part.due and self._session.state.ran_in_this_run(task)

    def _tasks_by_tree(self) -> dict[str, list[TaskState]]:
        """The trees to fetch from, the newest first, each with the tasks that ran in it."""
        state, sent = self._session.state, self._target.stock.trees
        used = {task.tree for task in state.listed if state.ran_in_this_run(task) or task.tree in sent}
        found: dict[str, list[TaskState]] = {tree: [] for tree in reversed(state.trees) if tree in used}
        for task in state.tasks.values():
            if task.tree in found and state.ran_in_this_run(task):
                found[task.tree].append(task)
        return found

    def _fetch_patiently(
        self, tasks: dict[str, list[TaskState]], review: parts.Review
    ) -> tuple[_Fetch, dict[TaskState, str]]:
        session, pause = self._session, 1.0
        with_parts = [task for each in tasks.values() for task in each if task.part]
        if not self._holding.jobs_share_a_tree:
            with_parts = parts.last_of_each_job(with_parts)
        assert self._target.folder
        # An `append_script` may pack or remove what the tasks wrote.
        checks = (
            not any(each.append_script for each in session.request.all_resources.values())
            or self._target.folder.is_thinned
        )
        while True:
            fetch = self._fetch(tasks, review)
            missing = parts.missing_files(with_parts, fetch.there, self._patterns) if checks else {}
            may_be_late = any(
                verdicts.outputs_may_be_late(session.state.job_of(task), session.now(), self._policy)
                for task in missing
            )
            if not may_be_late or session.cancelling:
                return fetch, {**self._made_anew(with_parts), **missing}
            session.pause(pause)
            pause *= 1.5

    def _made_anew(self, tasks: list[TaskState]) -> dict[TaskState, str]:
        has_scripts = any(
            each.prepend_script or each.append_script for each in self._session.request.all_resources.values()
        )
        if not self._holding.jobs_share_a_tree or has_scripts:
            return {}  # There, each job may begin without the file.
        return parts.made_anew(self._session.state, tasks, CLOCK_SKEW)

    def _fetch(self, tasks: dict[str, list[TaskState]], review: parts.Review) -> _Fetch:
        fetch, folder = _Fetch(), self._target.folder
        assert folder
        for tree, of_tree in tasks.items():
            stale = {path for each, path in (*folder.stale_common, *review.stale) if each == tree}
            precious = review.only_seen | self._of_unknown_writers(tree, fetch)
            skip = stale | fetch.files.keys()
            landing = _CommonLanding(self._session, self._downloader.around, tree, of_tree, skip, precious - stale)
            want = Want(tree, ".", self._patterns, "", True)
            (got,) = self._target.outage.wait_out(lambda: self._downloader.get([want], landing))  # noqa: B023
            taken = {**landing.came_before, **{path: mtime for path, mtime in got.files if path not in skip}}
            fetch.there[tree], fetch.taken[tree] = dict.fromkeys(got.listing), list(taken)
            fetch.files.update(taken)
            fetch.contested += sorted(landing.in_several_copies & landing.of_several_jobs)
        return fetch

    def _of_unknown_writers(self, tree: str, fetch: _Fetch) -> set[str]:
        """Files that two trees may both have, and in which a task may have a part that was not reported."""
        state, found = self._session.state, set[str]()
        done = [task for task in state.listed if task.is_done and task.part]
        elsewhere = (task for task in done if task.tree != tree or not state.ran_in_this_run(task))
        for shared in {task.part.maybe for task in elsewhere if task.part}:
            found.update(dict(state.shared_parts[shared]))
        if any(task.tree == tree and task.part and task.part.expected is None for task in done):
            found.update(fetch.files)
        return found

    def _entry(self, tasks: dict[str, list[TaskState]], fetch: _Fetch, review: parts.Review) -> entries.Entry:
        state = self._session.state
        is_whole = all(task.is_done for task in state.listed)
        moved = self._clear_away(fetch, review) if is_whole else []
        own: dict[str, list[str]] = {}
        shared: list[tuple[list[str], list[str]]] = []
        for found, of_folder in self._by_folder(tasks, fetch):
            taken, known = set(found), of_folder if self._holding.has_copies else state.tasks.values()
            ours = {task.uid: task.part for task in of_folder if task.part and self._has_all_come(task)}
            reported = {path for task in (*known, *state.old_parts) if task.part for path in task.part.wrote}
            own.update((uid, [path for path in part.wrote if path in taken]) for uid, part in ours.items())
            files = [path for path in found if not path.endswith("/")]
            unknown = {uid for uid, part in ours.items() if part.expected is None}
            shared.append((sorted(unknown), files))
            shared.append((sorted(ours.keys() - unknown), [path for path in files if path not in reported]))
        for task in state.listed:  # What a task of an earlier run only saw being written is now known not to be its.
            if task.part and task.uid not in own and not review.only_seen.isdisjoint(task.part.wrote):
                own[task.uid] = [path for path in task.part.wrote if path not in review.only_seen]
        return entries.CommonCollected(
            files=fetch.files,
            whole=not self.lacking,
            parts=own,
            shared_parts=[pair for pair in shared if pair[0]],
            stale=list(review.stale) if is_whole else None,
            moved=moved,
            site=self._target.site,
        )

    def _by_folder(self, tasks: dict[str, list[TaskState]], fetch: _Fetch) -> list[tuple[list[str], list[TaskState]]]:
        """The files of each, with its tasks. In place there is one, whatever their trees and runs."""
        if self._holding.has_copies:
            return [(fetch.taken[tree], of_tree) for tree, of_tree in tasks.items()]
        earlier = (task for task in self._session.state.listed if task.is_done and task.part and task.part.due)
        return [(list(fetch.files), list(dict.fromkeys(itertools.chain(*tasks.values(), earlier))))]

    def _has_all_come(self, task: TaskState) -> bool:
        assert task.part
        return task.is_listed or set(task.part.patterns) <= set(self._patterns)

    def _clear_away(self, fetch: _Fetch, review: parts.Review) -> list[str]:
        state = self._session.state
        moved, left, way = list[str](), list[str](), self._downloader.way
        for (_, path), old in review.stale.items():
            new = state.current_version(old.first_uid)
            is_rewritten = new is not None and new.part is not None and path in new.part.wrote
            is_at_home = shared_disk.is_file(self._session.request.work_dir / path) and not (
                self._holding.has_copies and path in fetch.files
            )
            if new and not is_rewritten and is_at_home and (path in state.common_files or not self._holding.has_copies):
                (moved if way.take_stale(path) else left).append(path)
        way.tell_of(moved, left)
        return moved

    def _charge(self, missing: dict[TaskState, str]) -> None:
        failures = {task: Failure(Cause.LOST_OUTPUT, detail=path) for task, path in missing.items()}
        judged = [retries.after_failure(task, failure, self._policy) for task, failure in failures.items()]
        log.runs_again(len(missing), f"{log.some(sorted(set(missing.values())))} is gone from the common outputs")
        self._session.record.add(entries.Judged(self._session.now(), judged))

    def _run_again(self, again: dict[TaskState, parts.Repeat]) -> None:
        state, record = self._session.state, self._session.record
        if state.consumers and self._holding.has_copies:
            # A tree cannot take in a producer whose result it has been sent. So all that must share one get a new one.
            trees = {each.tree for task, each in again.items() if each.tree != task.tree}
            beside = (task for task in state.listed if task.tree in trees and task.part and task.part.wrote)
            reasons = dict.fromkeys(beside, next(iter(again.values())).reason)
            repeat(
                self._session, self._downloader.way, reasons | {task: each.reason for task, each in again.items()}, {}
            )
            return
        for reason, number in _most_common(each.reason for each in again.values()):
            log.runs_again(number, reason)
        moving: dict[str, str] = {}
        rows, judged = [], []
        for task, (_, tree) in again.items():
            uid = f"{tree}.{task.key}"
            if tree in ("", task.tree) or not self._holding.has_copies or uid in state.tasks:
                judged.append(retries.starting_over(task))
            else:
                moving[task.uid] = uid
                rows.append(Row(uid, task.first_uid, task.key, task.tag_number + 1, task.spec))
        listed = entries.Listed([moving.get(task.uid, task.uid) for task in state.listed])
        anew = entries.PartsKept([each.uid for each in judged])
        record.add(entries.Judged(self._session.now(), judged), anew, entries.TasksAdded(rows), listed)


def _most_common(reasons: Iterable[str]) -> list[tuple[str, int]]:
    """The first few, and the rest under the last of those."""
    counts = Counter(reasons).most_common()
    if len(counts) <= 3:
        return counts
    return [*counts[:2], (f"{counts[2][0]}, and the like", sum(number for _, number in counts[2:]))]
