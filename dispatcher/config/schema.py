"""The dargs schemas of tasks, resources, machines and submissions. Plug-ins add their own fields."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from dargs import Argument

from dispatcher.config import units
from dispatcher.config.checking import Option, Required, ShellText, at_least, one_line, one_of

MAX_TASKS = 2_000_000
DURATION = [str, int, float]


def is_variable(name: object) -> bool:
    """A key of `envs` that begins with `_` is a comment, unless it is in capitals as `_JAVA_OPTIONS` is."""
    return not str(name).startswith("_") or re.fullmatch(r"_+[A-Z][A-Z0-9_]*", str(name)) is not None


def _variables(envs: Mapping[Any, Any]) -> None:
    for name, value in envs.items():
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", str(name)):
            raise ValueError(f"{name!r} is not a valid name for a variable")
        if isinstance(value, Mapping) or (isinstance(value, str) and "\0" in value):
            raise ValueError(f"{name} must be text or a number")


def _below_one(value: float) -> None:
    if not 0 <= value < 1:
        raise ValueError(f"must be at least 0 and below 1, got {value}")


def _retry_from(word: str) -> None:
    if word.strip().lower() not in ("start", "folder"):
        raise ValueError(f"must be 'start' or 'folder', not {word!r}")


def _exit_codes(codes: list[int]) -> None:
    for code in codes:
        at_least(1, 255)(code)


def submission_name(name: str) -> None:
    one_line(name)
    if not name.strip():
        raise ValueError("must not be empty")


def task_fields() -> list[Argument]:
    return [
        Required("command", [str, list[str]], "Bash text, or a list of steps that each run once."),
        Required(
            "task_work_path", str, "The task's folder, relative to the work dir. With `for_each` it may be left out."
        ),
        Option("forward_files", list[str], [], "Inputs, from the task's folder; may be patterns, and begin with `..`."),
        Option("backward_files", list[str], [], "Outputs, relative to the task's folder; may be patterns."),
        Option("outlog", [str, None], "log", "File for standard output; null leaves it in the job's log."),
        Option("errlog", [str, None], "err", "File for standard error; null leaves it in the job's log."),
        Option("task_name", str, None, "Name in messages, and of the job when it has this task alone."),
        Option("optional_files", list[str], [], "Outputs that come home if they exist."),
        Option("checkpoint_files", list[str], [], "Files from which a later attempt goes on; may be patterns."),
        Option("after", list[str], [], "Tasks that must succeed first: their names or folders, or patterns of those."),
        Option("allow_missing", bool, False, "Run on what there is, if some of the tasks before it fail."),
        Option("remote_inputs", list[str], [], "Absolute paths of inputs that live on the machine."),
        Option("remote_outputs", list[str], [], "Outputs that stay on the machine; may be patterns."),
        Option("forward_named", bool, False, "The files in its folder that the command names are inputs too."),
        Option("once", bool, False, "Stay finished after a completed run, although it declares no outputs."),
        Option("params", dict, {}, "The values that it was made from, for tables. `Task.map` fills them in."),
        *needs_fields(),
        Option("resources", dict, None, "Keys of `resources` that differ for this task."),
    ]


def for_each_field() -> Argument:
    return Option("for_each", [str, list, dict], None, "A table's path, a list of rows, or a mapping of lists.")


def needs_fields() -> list[Argument]:
    return [
        Option(
            "expected_time", DURATION, None, "How long it is likely to run (a number is seconds).", check=units.seconds
        ),
        Option("cpus", int, None, "Its share of a job's `cpu_per_node`.", check=at_least(1)),
        Option("gpus", int, None, "Its share of a job's `gpu_per_node`.", check=at_least(0)),
    ]


def strategy_fields() -> list[Argument]:
    return [
        Option("if_cuda_multi_devices", bool, False, "Run `para_deg` tasks on each GPU, pinned to it."),
        Option("ratio_unfinished", float, 0.0, "Share of tasks that may be abandoned.", check=_below_one),
        Option("allow_failure", bool, False, "Mark failed tasks with `tag_failure_<step>` and return normally."),
        Option("memory_factor", float, 1.0, "Multiplies `memory` after running out of it.", check=at_least(1)),
        Option("walltime_factor", float, 1.0, "Multiplies `walltime` after reaching it.", check=at_least(1)),
        Option(
            "max_initial_failures",
            int,
            10,
            "Stop submitting when the first this many tasks all fail and none has succeeded; 0 never stops.",
            check=at_least(0),
        ),
        Option(
            "max_same_failures",
            int,
            0,
            "Stop retrying a task that fails this often in a row with the same code and last line; 0 never stops.",
            check=at_least(0),
        ),
        Option(
            "max_continuations",
            int,
            100,
            "How often a task may go on from a new checkpoint without spending a retry, before it fails.",
            check=at_least(0),
        ),
        Option(
            "strict_shell",
            bool,
            None,
            "A command fails when any part of it fails. "
            "If it is left out: true, but false for programs written for dpdispatcher.",
        ),
        Option(
            "retry_from",
            str,
            None,
            "`start` sets aside what a failed attempt made; `folder` goes on in the folder as it left it. "
            "If it is left out: `start`, but `folder` for programs written for dpdispatcher.",
            check=_retry_from,
        ),
        Option("no_retry_on", list[int], [], "Exit codes that are not worth a retry.", check=_exit_codes),
        Option(
            "customized_script_header_template_file",
            str,
            None,
            "File that replaces the script's header; `{queue_name}` and other resources keys are filled in.",
        ),
    ]


def container_fields() -> list[Argument]:
    return [
        Required("image", str, "A path or a URI.", check=_image),
        ShellText("options", list[str], [], "Options of `apptainer exec`."),
    ]


def _image(image: str) -> None:
    one_line(image)
    if not image.strip():
        raise ValueError("must not be empty")


def resources_fields() -> list[Argument]:
    natural = at_least(0)
    return [
        Option("number_node", int, 1, "Nodes for each job.", check=natural),
        Option("cpu_per_node", int, 1, "CPUs on each node.", check=natural),
        Option("gpu_per_node", int, 0, "GPUs on each node.", check=natural),
        Option("queue_name", str, "", "Queue or partition.", check=one_line),
        Option("pool", bool, False, "Let any job run any task, so that none waits for a job that is queued."),
        Option(
            "group_size",
            int,
            None,
            "Tasks for each job; 0 puts all in one. If it is left out, as many as a job runs at once.",
            check=natural,
        ),
        Option("walltime", DURATION, None, "Time limit of a job: `2h`, `12:30:00`.", check=units.walltime),
        Option("memory", [str, int], None, "Memory on each node: `4G`, `4096MB`.", check=units.mebibytes),
        Option("account", str, None, "Account or project to charge.", check=one_line),
        Option(
            "max_jobs", int, None, "The most jobs in flight; 0 is no cap. Shell: what fits the cores.", check=natural
        ),
        Option(
            "task_timeout",
            DURATION,
            None,
            "Longest run of a task (a number is seconds).",
            check=units.seconds,
        ),
        Option("queue_timeout", DURATION, None, "Longest wait of a job to start.", check=units.seconds),
        Option(
            "warn_before", DURATION, None, "Signal the tasks this long before their job's end.", check=units.seconds
        ),
        Option("warn_signal", str, "USR1", "The signal for that.", check=units.signal_name),
        Option("linger", DURATION, "1m", "How long an idle job waits for a task to become ready.", check=units.seconds),
        Option("custom_flags", list[str], [], "Whole lines placed after the generated header."),
        Option("strategy", dict, {}, "How tasks are placed, retried and given up.", fields=strategy_fields()),
        Option("para_deg", int, 1, "Tasks that run together in a job.", check=at_least(1)),
        Option("module_purge", bool, False, "Run `module purge` first.", vital=True),
        Option("module_unload_list", list[str], [], "Modules to unload.", vital=True),
        ShellText("module_list", list[str], [], "Modules to load.", vital=True),
        ShellText("source_list", list[str], [], "Files to source, each with any arguments.", vital=True),
        Option("envs", dict, {}, "Variables to export; `$VAR` and a leading `~` expand.", check=_variables, vital=True),
        Option(
            "container",
            [str, dict],
            None,
            "An Apptainer or Singularity image for each task: a path, a URI, or a mapping with `image` and `options`.",
            vital=True,
        ),
        ShellText("prepend_script", list[str], [], "Shell lines before the tasks.", vital=True),
        ShellText("append_script", list[str], [], "Shell lines after the tasks, if all of them succeeded.", vital=True),
        Option("wait_time", [int, float], 0, "Seconds to pause after each submit.", check=natural),
        Option("kwargs", dict, {}, "Options of one machine type."),
    ]


def machine_fields() -> list[Argument]:
    commands = [
        ShellText(name, str, None, f"Shell text that stands for the scheduler's {name} program.")
        for name in ("submit", "status", "cancel")
    ]
    return [
        Required("batch_type", str, "The scheduler or service, such as Shell or Slurm."),
        Required("context_type", str, "The way to reach it, such as LocalContext or SSHContext."),
        Option("local_root", str, ".", "The folder that a relative `work_base` is in."),
        Option("remote_root", str, None, "Where each run gets a folder of its own."),
        Option("remote_profile", dict, {}, "Connection settings of the context and the machine."),
        Option("retry_count", int, 3, "Retries of a task that fails; a negative number means 3."),
        Option("outage_timeout", DURATION, "24h", "How long an outage is waited out.", check=units.seconds),
        Option("filesystem_grace", DURATION, 60, "How long files or listings may lag.", check=units.seconds),
        Option("clean_asynchronously", bool, False, "SSH: remove the run's folder in the background."),
        Option("create_remote_root", bool, False, "SSH: create missing parents of `remote_root` too."),
        Option(
            "cache_size",
            [str, int],
            None,
            "Keep up to this much of large files in `remote_root` for later runs, such as `20G`.",
            check=units.cache_bytes,
        ),
        Option(
            "leftovers_size",
            [str, int],
            "10G",
            "Keep up to this much of earlier runs' undeclared files in `remote_root`.",
            check=units.cache_bytes,
        ),
        Option(
            "keep_root", str, None, "Where `remote_outputs` stay; by default `kept` in `remote_root`.", check=one_line
        ),
        Option("private_folders", bool, True, "Close each run's folder to other users. False if jobs run as one."),
        Option("commands", dict, {}, "A site's own scheduler programs.", fields=commands),
    ]


def site_fields() -> list[Argument]:
    return [
        Required("machine", dict, "It must work on copies, so it has a `remote_root`."),
        Option("resources", dict, {}, "Keys of `resources` that differ there."),
        Option("name", str, None, "For messages; by default its host or type, and its queue.", check=submission_name),
    ]


def submission_fields() -> list[Argument]:
    return [
        Required("work_base", str, "The work dir: relative to `local_root`, or absolute."),
        Option("name", str, None, "Picks the record, and names the run in commands.", check=submission_name),
        Option("machine", dict, None, "Where jobs run; by default in place on this machine."),
        Option("machines", list, None, "Several machines, in the place of `machine`."),
        Option("resources", dict, None, "What each job asks for; by default one task a job."),
        Required("task_list", list, "The tasks. A pattern in `task_work_path` makes one for each folder."),
        Option("forward_common_files", list[str], [], "Inputs of every task, relative to the work dir."),
        Option("backward_common_files", list[str], [], "Outputs of the whole run, relative to the work dir."),
        Option("continue_on_failure", bool, True, "Go on with the other tasks when one has failed for good."),
        Option(
            "stale_outputs",
            str,
            None,
            "Files that only an edited task's old version made: `move` them aside (the default), or `keep` them.",
            check=lambda word: one_of("move", "keep")(word.strip().lower()),
        ),
        Option("success_file", str, None, "File written in the work dir when all results are home."),
        Option("previous_submission_hash", str, None, "Accepted and not needed: tasks are known by content."),
    ]
