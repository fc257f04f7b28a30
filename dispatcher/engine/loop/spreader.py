"""Dealing the pending tasks to several sites, each little more than it is about to use, and moving those that wait.

A task belongs to one site at a time. It leaves one only through its claim, which the driver must win there first.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from dispatcher.engine import sites as fitting
from dispatcher.engine.backlog import Pending
from dispatcher.engine.loop.site import Site
from dispatcher.engine.outage import Activity
from dispatcher.engine.request import OnChange
from dispatcher.engine.rules import retries, spreading
from dispatcher.engine.rules.policy import Policy, Traits
from dispatcher.engine.rules.room import Kind
from dispatcher.engine.session import Session
from dispatcher.helpers import log
from dispatcher.model import Needs
from dispatcher.record import entries
from dispatcher.record.rows import TaskState
from dispatcher.record.stages import Standing
from dispatcher.record.state import State
from dispatcher.record.values import Cleaning, Phase

LARGE = 1 << 20  # A consumer goes where it has this much of its inputs.
LEAST_WINDOW = 2.0  # A site gets as many tasks ahead as it begins in this time, or in two pauses between readings.
LEAST_WAIT = 5.0  # In one site's queue, before a task is tried at another that has no job.
MOST_LOOKED_AT = 1000  # Of a site's waiting tasks, in one turn.
# So a consumer waits until all is home.
_BY_WAY_OF_HOME = Policy(traits=Traits(can_fence=False, can_claim_tasks=False))


class Hand:
    """What has been dealt to one site, as the source of its backlog."""

    def __init__(self, pending: Pending) -> None:
        self._pending = pending
        self.tasks: list[TaskState] = []
        self.was_reset = False

    @property
    def standings(self) -> Mapping[str, Standing]:
        return self._pending.standings

    def news(self, state: State) -> list[TaskState]:
        return self.tasks

    def take(self, state: State, policy: Policy) -> list[TaskState]:
        tasks, self.tasks = self.tasks, []
        return tasks

    def reset(self) -> None:
        self.tasks, self.was_reset = [], True


class _Sort(NamedTuple):
    """Tasks of one sort are alike to every site."""

    allowed: tuple[Site, ...]
    preferred: Site | None
    kinds: tuple[Kind, ...]
    share: tuple[int, int]


class Spreader:
    def __init__(self, session: Session, pending: Pending, sites: Sequence[Site], hands: Sequence[Hand]) -> None:
        self._session, self._pending, self._sites = session, pending, sites
        self._hands = dict(zip(sites, hands, strict=True))
        self._undealt: dict[_Sort, deque[TaskState]] = {}
        self._bound_for: dict[TaskState, Site] = {}  # Those that were taken back for a site's sake.
        self._usable, self._folders = self._usable_now(), len(session.state.open_runs)
        self._begun: dict[Site, deque[tuple[float, int]]] = {site: deque() for site in sites}
        self._fitting = functools.lru_cache(256)(self._sites_that_fit)
        self._told: set[Site] = set()
        for site in sites:
            site.closer.can_move = functools.partial(self._can_leave, site)

    @property
    def has_undealt(self) -> bool:
        return bool(self._undealt)

    @property
    def has_tasks_to_place(self) -> bool:
        """Whether a site that is idle may yet get some."""
        state = self._session.state
        if on_trial := retries.tasks_on_trial(state, self._sites[0].policy):
            return any(task.phase is Phase.PENDING for task in on_trial)
        is_dealt = any(site.backlog.queues or self._hands[site].tasks for site in self._sites)
        is_moving = bool(self._undealt or is_dealt or self._pending.news(state)) or any(
            task.is_listed for pool in state.pools.values() for task in pool.open
        )
        under_way = state.counts[Phase.LIVE] + state.counts[Phase.FINISHED]
        return (
            is_moving
            or bool(under_way and state.counts[Phase.PENDING])
            or any(next(iter(spreading.spare_jobs(state, site.policy)), None) for site in self._sites)
        )

    def spread(self, is_for_good: bool) -> bool:
        """Returns whether the record has changed. If the driver is about to leave, all is dealt out `for_good`."""
        state, before = self._session.state, self._session.state.changes
        for site in self._sites:
            self._see_to(site)
        self._start_over_if_need_be()
        self._sort(self._pending.take(state, _BY_WAY_OF_HOME))
        self._deal(is_for_good)
        if not is_for_good and not retries.tasks_on_trial(state, self._sites[0].policy):
            self._move_what_waits()
        return state.changes != before

    # The sites.

    def _see_to(self, site: Site) -> None:
        target, session = site.target, self._session
        if site.closer.trouble and site not in self._told and not target.is_dropped:
            self._told.add(site)
            log.warn(
                f"{target.label} gets only tasks that no other machine can run, as a job ended so: "
                f"{site.closer.trouble}"
            )
        if site.link.is_up and not target.is_dropped:
            target.outage.try_once(Activity.PREPARE, site.learn_job_cap)
        if not (target.is_dropped and target.folder and session.record.writable):
            return
        if jobs := [job.name for job in target.live if not job.is_draining]:
            session.record.add(entries.Draining(jobs))
        if not site.link.is_up and session.request.options.on_change is OnChange.RERUN:
            log.warn(
                f"{target.label} does not answer, so what it has not brought home runs again. It is forgotten: "
                f"cancel its jobs, and remove {target.folder.id} from {target.folder.address}, by hand"
            )
            session.record.add(entries.RunRetired(session.now(), clean=False, site=target.site))
        elif site.link.is_up and not (
            target.live or site.transfers.is_busy or any(session.state.at(target.site, session.state.finished))
        ):
            site.transfers.fetch_checkpoints()
            if session.request.options.clean is not Cleaning.NEVER and not target.folder.is_kept:
                site.cleaner.clean(keep_leftovers=True)
            session.record.add(entries.RunRetired(session.now(), clean=False, site=target.site))

    def _usable_now(self) -> list[Site]:
        def is_usable(site: Site) -> bool:
            is_at_work = any(job.last_success for job in site.target.live)
            is_away = site.target.outage.has_faults or not site.link.is_up
            return not (site.target.is_dropped or is_away or (site.closer.trouble and not is_at_work))

        return list(filter(is_usable, self._sites))

    def _start_over_if_need_be(self) -> None:
        """What a site that has gone away was dealt, and has not put in a job, goes to the others."""
        usable, folders = self._usable_now(), len(self._session.state.open_runs)
        if usable != self._usable or any(hand.was_reset for hand in self._hands.values()) or folders < self._folders:
            for site, hand in self._hands.items():
                if site not in usable:
                    site.transfers.drop_failed_upload()
                site.backlog.clear()
                hand.was_reset = False
            self._pending.reset()
            self._undealt.clear()
        self._usable, self._folders = usable, folders

    def _lately(self, site: Site) -> int:
        now, begun = self._session.now(), self._begun[site]
        count = sum(len(job.attempts) for job in site.target.live)
        if not begun or begun[-1][1] != count:
            begun.append((now, count))
        while len(begun) > 1 and begun[1][0] < now - max(LEAST_WINDOW, 2 * site.observer.pause):
            begun.popleft()
        return max(0, count - begun[0][1])

    def _appetite(self, site: Site, task: TaskState) -> spreading.Appetite:
        kind = Kind.of_task(task, site.policy)
        given = sum(len(group.tasks) for group in site.backlog.queues.get(kind, ()))
        given += sum(Kind.of_task(each, site.policy) == kind for each in self._hands[site].tasks)
        is_full = kind.profile in site.submitter.full_queues
        return spreading.appetite(self._session.state, task, site.policy, given, self._lately(site), is_full)

    # The tasks.

    def _sites_that_fit(self, needs: Needs) -> list[Site]:
        wanted = [
            site for site in self._sites if not site.target.is_dropped and fitting.fits(needs, site.target.request)
        ]
        return [site for site in wanted if fitting.has_time_for(needs, site.target.request)] or wanted

    def _possible_for(self, task: TaskState) -> list[Site]:
        state, spec = self._session.state, task.spec
        if spreading.must_stay(state, task, self._session.request.retries_in_its_folder(spec)):
            there = [site for site in self._sites if site.target.site == state.site_of(task)]
            if all(site.target.is_dropped or site in self._fitting(spec.needs) for site in there):
                return there
        found = [
            site for site in self._fitting(spec.needs) if site.target.remote_inputs.issuperset(spec.flow.remote_inputs)
        ]
        return found or self._fitting(spec.needs)[:1]  # There it fails, and says what it lacks.

    def _can_leave(self, site: Site, task: TaskState) -> bool:
        return task.is_listed and any(each is not site and not each.closer.trouble for each in self._possible_for(task))

    def _sort_of(self, task: TaskState) -> _Sort:
        """A retry goes elsewhere if it can. A consumer is tied to its remote inputs, and only drawn to others."""
        state, possible = self._session.state, self._possible_for(task)
        allowed = [site for site in possible if site in self._usable]
        if not allowed and all(site.closer.trouble for site in possible):
            allowed = [site for site in possible if site.link.is_up and not site.target.is_dropped]
        kept, at_hand = self._inputs_of(task)
        if not all(site.link.is_up for site in kept):
            allowed = []
        if home := next((site for site, size in kept.most_common() if size >= LARGE and site in allowed), None):
            allowed = [home]
        elif task.failure and task.retries_spent:
            allowed = [site for site in allowed if site.target.site != state.site_of(task)] or allowed
        stocked = (site for site in allowed if task.id in site.target.stock.tasks)
        drawn = (site for site, size in at_hand.most_common() if size >= LARGE and site in allowed)
        preferred = next(
            itertools.chain(filter(allowed.__contains__, [self._bound_for.get(task)]), drawn, stocked), None
        )
        kinds = tuple(Kind.of_task(task, site.policy) for site in allowed)
        return _Sort(tuple(allowed), preferred, kinds, (task.spec.needs.cpus, task.spec.needs.gpus))

    def _inputs_of(self, task: TaskState) -> tuple[Counter[Site], Counter[Site]]:
        """The bytes of its producers' remote outputs at each site, and of their other results."""
        state, kept, at_hand = self._session.state, Counter[Site](), Counter[Site]()
        for producer, feed in state.producers_of(task):
            for site in (each for each in self._sites if each.target.site == state.site_of(producer) and feed.names):
                if producer.kept and not set(feed.names).isdisjoint(producer.spec.flow.remote_outputs):
                    kept[site] += sum(size or LARGE * (not time) for _, size, time in producer.kept.files)
                elif state.ran_in_this_run(producer) and producer.tree == task.tree:
                    at_hand[site] += site.holding.supplies.size_at_home(task, producer, feed)
        return kept, at_hand

    def _sort(self, tasks: list[TaskState]) -> None:
        standings = self._pending.standings

        def rank(task: TaskState) -> tuple[int, float, int]:
            length = standings[task.first_uid].chain if task.first_uid in standings else task.spec.needs.seconds
            return task.attempts_before, -length, task.index

        for task in sorted(tasks, key=rank):
            queue = self._undealt.setdefault(self._sort_of(task), deque())
            (queue.appendleft if task.job and not task.attempts_before else queue.append)(task)
            self._bound_for.pop(task, None)

    def _deal(self, is_for_good: bool) -> None:
        on_trial = retries.tasks_on_trial(self._session.state, self._sites[0].policy)
        for sort, queue in sorted(
            self._undealt.items(), key=lambda item: (len(item[0].allowed), not item[0].preferred)
        ):
            if on_trial:  # Only these are submitted, so they must not wait for room.
                tried = [task for task in queue if task in on_trial and sort.allowed]
                turns: Iterable[Site] = sort.allowed[:1] * len(tried)
                self._undealt[sort] = queue = deque([*tried, *(task for task in queue if task not in tried)])
            else:
                turns = self._turns(sort, queue[0], is_for_good)
            for site in itertools.islice(turns, len(queue)):
                self._hands[site].tasks.append(queue.popleft())
            if not queue:
                del self._undealt[sort]

    def _turns(self, sort: _Sort, task: TaskState, is_for_good: bool) -> Iterator[Site]:
        """Who gets the next task: where it is drawn to, then where it would start at once, then each in turn."""
        appetites = {site: self._appetite(site, task) for site in sort.allowed}
        at_once = Counter({site: max(0, each.at_once) for site, each in appetites.items()})
        soon = Counter({site: max(0, each.soon - at_once[site]) for site, each in appetites.items()})
        if sort.preferred:
            yield from [sort.preferred] * (at_once.pop(sort.preferred) + soon.pop(sort.preferred))
        for counts in (at_once, soon):
            yield from sorted(_in_turn(counts), key=lambda site: appetites[site].displaces)
        if is_for_good and appetites:
            yield from itertools.cycle(_in_turn(Counter({site: max(1, each.soon) for site, each in appetites.items()})))

    def _move_what_waits(self) -> None:
        """To where it would start at once. Or, after a while in one queue, to a site that has no job in its own."""
        session, state = self._session, self._session.state
        long_ago = session.now() - max(LEAST_WAIT, session.request.options.check_interval)
        wishes: dict[tuple[Site, Kind], spreading.Appetite] = {}

        def taker_of(task: TaskState, giver: Site, since: float) -> Site | None:
            for site in (each for each in self._sort_of(task).allowed if each is not giver):
                key = site, Kind.of_task(task, site.policy)
                wish = wishes[key] = wishes.get(key) or self._appetite(site, task)
                if wish.at_once > 0 or (wish.soon > 0 and not wish.has_jobs and since < long_ago):
                    wishes[key] = spreading.Appetite(wish.at_once - 1, wish.soon - 1, True)
                    return site
            return None

        if any(len(sort.allowed) == len(self._usable) for sort in self._undealt):
            return  # Every site has all that it can use.
        for giver in (site for site in self._sites if site.link.is_up and not site.purges.folder_is_missing):
            spare = itertools.islice(spreading.spare_tasks(state, giver.policy), MOST_LOOKED_AT)
            takers = {task: site for task, since in spare if (site := taker_of(task, giver, since))}
            if takers:
                giver.target.outage.try_once(Activity.REACH, functools.partial(giver.pools.take_back, list(takers)))
                self._bound_for.update((task, site) for task, site in takers.items() if task.phase is Phase.PENDING)
            for job in itertools.islice(spreading.spare_jobs(state, giver.policy), MOST_LOOKED_AT):
                if site := taker_of(first := next(iter(state.held_by(job))), giver, session.now()):
                    self._bound_for[first] = site
                    session.record.add(entries.Draining([job.name]))


def _in_turn(counts: Counter[Site]) -> list[Site]:
    """Each so many times, evenly spread."""
    places = (
        (turn / count, number, site) for number, (site, count) in enumerate(counts.items()) for turn in range(count)
    )
    return [site for _, _, site in sorted(places, key=lambda each: each[:2])]
