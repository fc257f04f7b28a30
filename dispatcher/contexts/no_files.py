"""Jobs that move no files, and so need neither a store nor the runner."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING

from dargs import Argument

from dispatcher.contexts.offline import OfflineContext
from dispatcher.errors import ConfigError
from dispatcher.model import Launch, Member, TaskSpec
from dispatcher.script import environment, library

if TYPE_CHECKING:
    from dispatcher.resources import Resources

# What the set-up lines expect of the runner and of bash, in words that any POSIX shell knows.
_SUPPORT = """\
_dp_warn() { echo "dispatcher: $2 returned $1" >&2; }
_dp_die() { echo "dispatcher: $1" >&2; exit 1; }
_dp_prepended() { [ "$1" = 0 ] || _dp_warn "$1" prepend_script; }
_dp_said=${TMPDIR:-/tmp}/.dispatcher.$$
[ "$BASH_VERSION" ] || eval 'source() { _dp=$1; shift; . "$_dp"; }'"""


class NoFilesContext(OfflineContext):
    """No files go either way: each task is a container's command, and its exit status decides."""

    moves_files = False

    @classmethod
    def profile_fields(cls) -> list[Argument]:
        return []

    @property
    def address(self) -> str:
        return "without files"

    def check(self, resources: Resources, specs: Sequence[TaskSpec], common: Sequence[str]) -> None:
        """Raise ConfigError for whatever needs a store or the runner."""
        advice = "NoFilesContext moves no files: use S3Context, or a shared disk"
        if common:
            raise ConfigError(f"the submission lists the common file {common[0]!r}, but {advice}")
        for spec in specs:
            if files := spec.reads or spec.outputs:
                raise ConfigError(f"task {spec.name or spec.folder!r} lists {files[0]!r}, but {advice}")
        if resources.task_timeout:
            raise ConfigError("resources.task_timeout: under NoFilesContext each task is a job, so use walltime")

    def bootstrap(self, launch: Launch) -> str:
        ((member,),) = launch.jobs.values()
        return self.command(launch.resources, member)

    def command(self, resources: Resources, member: Member) -> str:
        """POSIX shell text that runs the task: in bash if the image has it, as on every other machine."""
        folder, is_strict = shlex.quote(f"./{member.spec.folder}"), environment.is_strict(resources)
        lines = [
            *environment.setup(resources),
            "set +eu",
            f"export DISPATCHER_TASK_INDEX={member.position} DISPATCHER_ATTEMPT={member.attempt}",
            f"mkdir -p {folder} || exit",
        ]
        for step in member.spec.steps:  # With no `||` after it, which would turn `errexit` off inside.
            lines.append(f"(cd {folder} || exit; eval ' '{environment.step(step, resources)}) </dev/null")
            lines.append("_dp_status=$?; [ $_dp_status = 0 ] || exit $_dp_status")
        if resources.append_script:
            lines.append(
                f"(eval {environment.script(resources.append_script, resources)}){'' if is_strict else ' || :'}"
            )
        text = "\n".join(lines)
        if re.search("_dp_(module|warn|need|not_activated|prepended)", text):  # A command has little room.
            text = "\n".join([f"_dp_is_strict={'1' if is_strict else ''}", _SUPPORT, library.load("setup.sh"), text])
        if "_dp_be_strict" in text:
            text = f"{library.load('strict.sh')}\n{text}"
        return 'exec "$(command -v bash || echo sh)" -c ' + shlex.quote(text)
