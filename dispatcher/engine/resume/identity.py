"""Which recorded task a listed one is. Its name is its folder, its command and its occurrence; any other is new."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

from dispatcher.engine.ledger.audit import is_a_catch_all
from dispatcher.engine.request import OnChange, Options, Request
from dispatcher.engine.rules.overlap import Writers
from dispatcher.helpers import paths
from dispatcher.model import TaskSpec
from dispatcher.record.rows import TaskState
from dispatcher.record.values import Phase
from dispatcher.script.layout import TaskEnd

LONGEST_COMMAND = 60


def match(
    specs: Sequence[TaskSpec], recorded: Sequence[TaskState], options: Options, start: int = 0
) -> list[TaskState | None]:
    """Each one's recorded version, or else the task in its folder whose place it takes, or may be said to.

    `start` is the index of the first.
    """
    olds: list[TaskState | None] = [None] * len(specs)
    free = dict.fromkeys(recorded)
    for task in recorded:  # Of twins, each keeps its place.
        place = task.last_index - start
        if 0 <= place < len(specs) and olds[place] is None and _is_alike(specs[place], task.spec):
            olds[place] = task
            del free[task]

    def pair_by(name: Callable[[TaskSpec], Hashable]) -> None:
        named: dict[Hashable, list[TaskState]] = defaultdict(list)
        for task in reversed(free):
            named[name(task.spec)].append(task)
        for index, spec in enumerate(specs if named else ()):
            if olds[index] is None and (occurrences := named.get(name(spec))):
                olds[index] = old = occurrences.pop()
                del free[old]

    pair_by(lambda spec: (spec.folder, spec.steps, spec.outputs, spec.forward))  # So that their order does not matter.
    pair_by(lambda spec: (spec.folder, spec.steps, spec.outputs))
    pair_by(lambda spec: (spec.folder, spec.steps))
    if None not in olds:
        return olds
    may_be_one = options.on_change is OnChange.KEEP
    open_to_it = (task for task in free if task.is_unfinished or (may_be_one and task.is_listed and not task.completed))
    writers = Writers(((task.spec, task) for task in open_to_it), not options.allow_overlaps)
    for index, spec in enumerate(specs if writers else ()):
        there = (task for task in writers.overlapping(spec) if task in free and task.spec.folder == spec.folder)
        if olds[index] is None and (old := next(there, None)):
            olds[index] = old
            del free[old]
    return olds


def _is_alike(one: TaskSpec, other: TaskSpec) -> bool:
    """In folder, command, files and logs."""
    return one[:6] == other[:6]


def match_some(
    request: Request, specs: Sequence[TaskSpec], recorded: Sequence[TaskState], start: int
) -> tuple[list[TaskState | None], set[TaskState]]:
    """As `match`. It also returns the recorded versions of the tasks that `only` has left out."""
    if not request.selection:
        return match(specs, recorded, request.options, start), set()
    if not request.whole_list:
        listed = sorted((task for task in recorded if task.is_listed), key=lambda task: task.index)
        olds = match(specs, listed, request.options, start=request.selection.total)  # By their order alone.
        return olds, set(recorded).difference(listed)
    of_all = match(request.whole_list, recorded, request.options)
    olds = [of_all[index] for index in request.selection.indices]
    return olds, set(filter(None, of_all)).difference(olds)


def forerunners(
    specs: Sequence[TaskSpec],
    olds: Sequence[TaskState | None],
    recorded: Iterable[TaskState],
    options: Options,
    has_copies: bool,
) -> dict[int, TaskState]:
    """For new tasks, by position: the one that is home and differs only in its command. All that it made is replaced.

    Any other task that is home is an earlier stage, whose files stay unless the new one names them as its outputs.
    """
    new = [index for index, old in enumerate(olds) if old is None]
    if not new or options.allow_overlaps or options.on_change is OnChange.KEEP:
        return {}
    taken, home = set(olds), dict[Hashable, TaskState]()
    for task in (each for each in recorded if each not in taken and each.phase is Phase.COLLECTED):
        spec, written = task.spec, dict(task.files + task.rewrote)
        is_one_of_a_chain = any(each.path in written for each in spec.inputs if each.path in spec.results)
        is_out_of_sight = has_copies and is_a_catch_all(spec.results) and not is_a_catch_all(spec.forward)
        if (spec.results or (spec.once and spec.params)) and not is_one_of_a_chain and not is_out_of_sight:
            home[spec.folder, spec.forward, spec.results] = task
    in_folder = Counter(spec.folder for spec in specs) if home else Counter()
    found = ((index, home.get((specs[index].folder, specs[index].forward, specs[index].results))) for index in new)
    return {
        index: task
        for index, task in found
        if task and (in_folder[task.spec.folder] == 1 or not _has_patterns(task.spec))
    }


def _has_patterns(spec: TaskSpec) -> bool:
    return not spec.results or any(each == "." or paths.is_glob(each) for each in spec.results)


def has_work_at_stake(task: TaskState, phase: Phase) -> bool:
    """A task that has failed by itself is being mended, and what it has left is given up without a question."""
    if phase in (Phase.COLLECTED, Phase.FINISHED) or (phase is Phase.LIVE and not task.is_failing):
        return True
    has_failed = task.attempt is not None and task.attempt.result in (TaskEnd.EXIT, TaskEnd.MISSING_OUTPUT)
    return task.has_kept_work and not has_failed


class Rivals:
    """The other unfinished tasks that are no longer listed, and write where a new task or version would."""

    def __init__(self, unlisted: Iterable[TaskState], elsewhere: Iterable[TaskState], options: Options) -> None:
        """`elsewhere` are those of the work dir's other records."""
        self._writers = Writers(((task.spec, task) for task in unlisted), not options.allow_overlaps)
        under_way = (task for task in elsewhere if task.phase in (Phase.LIVE, Phase.FINISHED))
        self._elsewhere = Writers(((task.spec, task) for task in under_way), with_undeclared=False)
        self._answer = options.on_change
        self.given_up: dict[TaskState, None] = {}
        self.clashes: list[str] = []

    def meet(self, spec: TaskSpec, old: TaskState | None) -> str:
        """Returns why the user must be asked, if so."""
        if self._answer is not OnChange.KEEP and (other := next(self._elsewhere.overlapping(spec), None)):
            advice = ". That one is another run's, so 'rerun' cannot give it up: use `dispatcher cancel` first"
            return self._clash(spec, other, advice)
        for rival in self._writers.overlapping(spec):
            if old and old.tree == rival.tree:
                continue  # The two were listed together, so their user knows.
            if self._answer is OnChange.RERUN or not has_work_at_stake(rival, rival.phase):
                self.given_up[rival] = None
            elif self._answer is None:
                return self._clash(spec, rival)
        return ""

    def _clash(self, spec: TaskSpec, rival: TaskState, advice: str = "") -> str:
        words = f"would write where the unfinished {describe(rival.spec)} writes"
        self.clashes.append(f"{describe(spec)} {words}{advice}")
        return f"it {words}"


def describe(spec: TaskSpec) -> str:
    return f"task {spec.name or spec.folder} ({command_of(spec)})"


def command_of(spec: TaskSpec) -> str:
    command = "; ".join(spec.steps)
    if len(command) > LONGEST_COMMAND:
        half = LONGEST_COMMAND // 2
        command = f"{command[:half]}...{command[-half:]}"
    return repr(command)
