"""The defaults in which our own interface and the dpdispatcher facade differ."""

from __future__ import annotations

from typing import NamedTuple


class Defaults(NamedTuple):
    strict_shell: bool  # A command fails when a part of it fails.
    retry_from: str  # Whether a retry starts afresh, or in the folder as the attempt before it left it.
    stale_outputs: str  # What becomes of the files that only an edited task's old version made.
    allow_absent: bool  # Where dpdispatcher never looked, a listed file that is not there is only a warning.
    allow_slips: bool  # A repeated or unknown key, or a directive that is ignored, is only a warning.
    allow_overlaps: bool  # Tasks may share outputs, build on a file that has an output's name, and rewrite inputs.


OURS = Defaults(
    strict_shell=True,
    retry_from="start",
    stale_outputs="move",
    allow_absent=False,
    allow_slips=False,
    allow_overlaps=False,
)
FACADE = Defaults(
    strict_shell=False,
    retry_from="folder",
    stale_outputs="keep",
    allow_absent=True,
    allow_slips=True,
    allow_overlaps=True,
)
