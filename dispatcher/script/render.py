"""Rendering a launch as a job script and one task list for each job."""

from __future__ import annotations

import io
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from dispatcher.config import units
from dispatcher.helpers import paths
from dispatcher.helpers.digests import fingerprints_so_far
from dispatcher.model import NO_SUPPLY, Launch, Member, Parcel, Supply
from dispatcher.resources import Resources
from dispatcher.script import container, environment, layout, library
from dispatcher.script.words import quote

LONG_LIST = 100  # A list of more common inputs is written once for their tree, and not for each launch.
_RUNNER = (
    *("runner.sh", "events.sh", "hooks.sh", "setup.sh", "strict.sh", "stopping.sh", "deadline.sh", "watchdog.sh"),
    *("dealer.sh", "slot.sh", "inputs.sh", "fed.sh", "patterns.sh", "outputs.sh", "parts.sh", "strays.sh"),
    *("marks.sh", "attempts.sh", "checkpoints.sh", "last_words.sh"),
    *("shared_disk.sh", "shared_logs.sh", "launchers.sh"),
)
# One program with plain words and redirections, which means the same with `exec` before it.
_ONE_PROGRAM = re.compile(r"([\w./][\w./+-]*)(?: +(?:[12]?>>? ?|< ?)?[\w./+,:=@%-]+)* *", re.A)


@dataclass(frozen=True)
class Frame:
    """What a machine and its context put around the runner."""

    header: list[str]  # With the user's flags.
    prologue: list[str]
    job_id: str  # These six are the machine's `JobVariables`.
    element: str
    chief: str
    replica: str
    replicas: int
    node: str
    run_folder: str  # A shell word, as is the next.
    tree_folder: str
    walltime: int | None  # If the script is to enforce it.
    lifetime: int | None  # For how long it can run tasks, whoever enforces that.
    replicated: bool
    hooks: str
    is_one_host: bool = False  # All of the machine's jobs run on the same.
    also_read: tuple[str, ...] = ()  # Folders that inputs are links to.


def script(launch: Launch, frame: Frame) -> str:
    resources = launch.resources
    pinned = resources.strategy["if_cuda_multi_devices"] and not launch.has_shares
    appended = environment.script(resources.append_script, resources) if resources.append_script else ""
    lines = [
        *frame.header,
        "",
        '[ -n "$BASH_VERSION" ] || exec bash "$0" "$@"',
        *frame.prologue,
        f"_dp_names=({' '.join(launch.jobs)})",
        f"_dp_element=$(({frame.element})) _dp_name=${{_dp_names[{frame.element}]}}",
        f"_dp_id={frame.job_id}",
        f"_dp_run={frame.run_folder}",
        f"_dp_tree={frame.tree_folder} _dp_begun=$_dp_run/{layout.tag(launch.tree)}.begun",
        f"_dp_slots={resources.para_deg} _dp_gpus={resources.gpu_per_node if pinned else 0}",
        f"_dp_timeout={math.ceil(units.seconds(resources.task_timeout or 0))} _dp_walltime={frame.walltime or 0}",
        f"_dp_lifetime={frame.lifetime or 0} _dp_warn_signal={units.signal_name(resources.warn_signal)}",
        f"_dp_warn_before={math.ceil(units.seconds(resources.warn_before or 0))}",
        f"_dp_replicated={int(frame.replicated)} _dp_replica={frame.replica} _dp_replicas={frame.replicas}",
        f"if {frame.chief}; then _dp_chief=1; else _dp_chief=0; fi",
        f"_dp_common_patterns=({to_keep(launch.backward_common)})",
        f"_dp_common_list=$_dp_run/{_common_list_of(launch)}",
        f"_dp_is_strict={'1' if environment.is_strict(resources) else ''}",
        f"_dp_append_script={appended} _dp_retry_from={resources.strategy['retry_from'] or 'start'}",
        f"_dp_is_one_host={int(frame.is_one_host)} _dp_envs={quote(' '.join(resources.envs))}",
        f"_dp_cpu_per_node={resources.cpu_per_node} _dp_slot_cpus={_cpus_of_a_slot(launch)} _dp_nodes={launch.nodes}",
        "set --",
        *map(library.load, _RUNNER + ("container.sh",) * bool(resources.container)),
        *_for_the_dealer(launch, frame),
        frame.hooks,
        *map(library.load, ("nodes.sh", "deputy.sh") if launch.nodes > 1 else ()),
        "",
    ]
    before, after = library.load("main.sh").split("\n: the set-up\n")
    setup = [
        *environment.setup(resources),
        *container.lines(resources, (*frame.also_read, *launch.remote_inputs), launch.reruns),
    ]
    return "\n".join([*lines, before, *setup, after, ""])


def _cpus_of_a_slot(launch: Launch) -> int:
    """If tasks without shares run side by side on a job's only node; otherwise 0."""
    resources, side_by_side = launch.resources, min(launch.resources.slots, _longest_list(launch))
    if launch.has_shares or side_by_side < 2 or resources.number_node > 1:
        return 0
    return max(1, resources.cpu_per_node // int(side_by_side))


def _longest_list(launch: Launch) -> float:
    return math.inf if launch.seat else max(map(len, launch.jobs.values()))


def _for_the_dealer(launch: Launch, frame: Frame) -> Iterator[str]:
    resources = launch.resources
    if launch.has_shares:
        yield f"_dp_slots={min(resources.cpu_per_node, _longest_list(launch))}"
        yield f"_dp_node_cpus={resources.cpu_per_node} _dp_node_gpus={resources.gpu_per_node}"
        yield library.load("shares.sh")
    else:
        yield "_dp_node_cpus=0 _dp_node_gpus=0"
    if launch.seat:
        yield f"_dp_pool={launch.seat.pool} _dp_seat=$(({launch.seat.number} + _dp_element)) _dp_node={frame.node}"
        yield f"_dp_patience={launch.patience}"
        yield library.load("pool.sh")
        yield from _for_waiting_tasks(launch) if launch.is_pipeline else ["_dp_is_pipeline=0"]
    else:
        yield "_dp_pool='' _dp_is_pipeline=0"
        yield library.load("alone.sh")


def _for_waiting_tasks(launch: Launch) -> Iterator[str]:
    lengths = " ".join(str(len(members)) for members in launch.jobs.values())
    firsts = " ".join(str(sum(not each.supply.waits_for for each in members)) for members in launch.jobs.values())
    yield f"_dp_is_pipeline=1 _dp_linger={math.ceil(units.seconds(launch.resources.linger))}"
    yield f"_dp_first_waiting=({firsts}) _dp_last_waiting=({lengths})"
    yield "_dp_first_waiting=${_dp_first_waiting[_dp_element]} _dp_last_waiting=$((_dp_last_waiting[_dp_element] - 1))"
    yield library.load("waiting.sh")
    yield library.load("open.sh") if launch.is_open else "_dp_is_open=0"


def task_lists(launch: Launch, packed: bool = False, checked: bool = False) -> dict[str, bytes]:
    """Each job's tasks, by the list's name in the run's folder.

    With `packed`, a job fetches their inputs itself. With `checked`, it looks for them before it starts a task.
    """
    files = {}
    for name, members in launch.jobs.items():
        ready = [each for each in members if not each.supply.waits_for]  # They come first.
        files[layout.task_list(name)] = _list_of(
            _entry(launch, number, member, packed, checked) for number, member in enumerate(ready)
        )
        files.update(single_entries(launch, name, enumerate(members[len(ready) :], len(ready)), packed, checked))
    return files


def single_entries(
    launch: Launch, job: str, members: Iterable[tuple[int, Member]], packed: bool, checked: bool
) -> dict[str, bytes]:
    """For the tasks at these positions of a list, which wait for others or have come later."""
    files = {}
    for number, member in members:
        files[layout.waiting(job, number)] = _list_of([_entry(launch, number, member, packed, checked)])
        if len(member.spec.flow.feeds) > 1 or (launch.is_open and member.spec.flow.feeds):
            tags = "".join(f"{tag}\n" for tag in sorted(member.supply.waits_for))
            files[f"{layout.waiting(job, number)}.after"] = encoded(tags)
    return files


def _entry(launch: Launch, number: int, member: Member, packed: bool, checked: bool) -> str:
    """The dealer reads the words at the front, which mean nothing to the shell."""
    needs = member.spec.needs
    milliseconds = -1 if member.spec.checkpoints else math.ceil(1000 * member.seconds)
    entry = f": {milliseconds} {needs.cpus} {needs.gpus} ; {_task(number, member, launch.resources, packed)}"
    if launch.seat and checked:
        required, wanted = _to_look_for(member)
        entry += f" _dp_required=({' '.join(map(quote, required))})"
        if wanted:
            entry += f" _dp_wanted=({' '.join(map(quote, wanted))})"
    return entry


def encoded(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def _list_of(entries: Iterable[str]) -> bytes:
    """Entry by entry: `join` would hold a long list twice."""
    data = io.BytesIO()
    data.writelines(encoded(f"{entry}\0") for entry in entries)
    return data.getvalue()


def common_list(launch: Launch) -> dict[str, bytes]:
    return {_common_list_of(launch): _list_of(each.path for each in launch.common)}


def _common_list_of(launch: Launch) -> str:
    return layout.common_list(launch.tree if len(launch.common) > LONG_LIST else launch.name)


def input_lists(launch: Launch) -> dict[str, bytes]:
    """The files that `_dp_check_inputs` looks for."""
    lists = {} if len(launch.common) > LONG_LIST else common_list(launch)
    for name, members in launch.jobs.items() if launch.seat is None else ():
        lists[layout.input_list(name)] = _list_of(_inputs_of(members))
    return {name: data for name, data in lists.items() if data}


def _inputs_of(members: Iterable[Member]) -> Iterator[str]:
    for number, member in enumerate(members):
        required, wanted = _to_look_for(member)
        yield from (f"{number} {path}" for path in required)
        yield from (f"- {path}" for path in wanted)


def _to_look_for(member: Member) -> tuple[list[str], list[str]]:
    """The paths without which the task must not start, and those whose absence is only worth a warning."""
    spec = member.spec
    inputs = [f"{spec.folder}/{file.path}" for file in spec.inputs]
    if inputs and member.sent_before:  # Its marks tell what it has used up from what was purged.
        return [f"{spec.folder}/"], []
    if inputs and member.shared:  # A neighbour may have used them up.
        return [f"{spec.folder}/"], inputs
    return inputs, []


def _task(number: int, member: Member, resources: Resources, packed: bool) -> str:
    spec = member.spec
    # A step's tag names the steps up to it, so it counts for nothing once one of those is edited.
    step_tags = [f"{member.tag}.{each}" for each in fingerprints_so_far(spec.steps[:-1], 8)]
    steps = " ".join(environment.step(each, resources) for each in spec.steps)
    text = (
        f"_dp_i={number} _dp_tag={member.tag} _dp_dir={quote(spec.folder)} "
        f"_dp_out={quote(spec.outlog or '')} _dp_err={quote(spec.errlog or '')} "
        f"_dp_index={member.position} _dp_attempt={member.attempt} "
        f"_dp_steps=({steps}) _dp_step_tags=({' '.join(step_tags)}) "
        f"_dp_outputs=({_patterns(spec.outputs)})"
    )
    simple = _ONE_PROGRAM.fullmatch(spec.steps[0]) if len(spec.steps) == 1 else None
    text += f" _dp_program={simple[1] if simple else ''}"
    text += f" _dp_saves=({to_keep(spec.checkpoints)}) _dp_maybe=({_patterns(spec.optional)})"
    spare = [name for name in spec.logs if member.shared or not paths.covers(spec.results, name)]
    text += f" _dp_spare=({' '.join(map(quote, spare))})"
    if member.scope != (".",):
        text += f" _dp_scope=({_patterns(member.scope)})"
    if streams := [key for key, log in (("out", spec.outlog), ("err", spec.errlog)) if log in member.shared_logs]:
        text += f" _dp_shared_logs={','.join(streams)}"
    if member.given:
        text += f" _dp_given=({' '.join(map(quote, member.given))})"
    if member.sent_before:
        text += f" _dp_sent_before=({' '.join(quote(f'/{name}') for name in member.sent_before)})"
    if member.originals:
        text += f" _dp_originals=({_patterns(member.originals)})"
    if member.supply is not NO_SUPPLY or packed:
        text += _supply(member.supply, packed)
    if packed:
        text += f" _dp_staying=({to_keep(spec.flow.remote_outputs)})"
        pack = Parcel("", spec.folder, spec.inputs).key if spec.inputs else ""
        keep = to_keep(() if member.keeps_all else spec.results)
        text += f" _dp_pack={pack} _dp_shared={int(member.shared)} _dp_keep=({keep})"
        if member.shared:
            text += f" _dp_sent=({_patterns(spec.forward)})"
    return text


def _supply(supply: Supply, packed: bool) -> str:
    if not (supply.required or supply.watched or (packed and (supply.brought or supply.published or supply.kept))):
        return " _dp_is_fed="
    text = f" _dp_is_fed=1 _dp_fed=({' '.join(map(quote, supply.required))}) _dp_watched=({_patterns(supply.watched)})"
    if packed:
        archives = [f"{layout.result(tag)} {folder}" for tag, folder in supply.published]
        archives += [f"kept/{each.place}/{each.tag}.tar {each.folder}" for each in supply.kept]
        text += f" _dp_archives=({' '.join(map(quote, archives))})"
        text += f" _dp_brought={Parcel('', '.', supply.brought).key if supply.brought else ''}"
    return text


def _patterns(patterns: tuple[str, ...]) -> str:
    return " ".join(quote(paths.simplified(each)) for each in patterns)


def to_keep(patterns: tuple[str, ...]) -> str:
    """Patterns that any bash can expand and that cover at least what the given ones do."""
    return " ".join(quote(paths.fixed_part(each) if "**" in each else each) for each in patterns)
