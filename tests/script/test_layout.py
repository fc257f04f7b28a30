"""The shell files and layout.py speak the same words."""

import re
from pathlib import Path
from typing import get_args

from dispatcher.record.entries.events import AnyEvent
from dispatcher.script import layout

SHELL = "\n".join(path.read_text() for path in Path(layout.__file__).parents[1].glob("**/*.sh"))


def test_the_runner_writes_the_events_that_the_record_reads():
    assert set(re.findall(r'_dp_event "(\w+)', SHELL)) == {each.__name__.lower() for each in get_args(AnyEvent)}


def test_the_runner_ends_tasks_in_the_ways_that_the_record_knows():
    written = set(re.findall(r'\b(?:_dp_end|_dp_common_result|why)="?([a-z-]+)', SHELL))
    written.update(re.findall(r'_dp_event "end \$number 0 0 ([a-z-]+)', SHELL))
    assert written == {each.value for each in layout.TaskEnd}
