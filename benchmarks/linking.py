"""`client.py` with results brought home as hard links, as the last release does, to show what copying them costs."""

import os
import runpy
from pathlib import Path

from dispatcher.contexts.transfer import Inbox


def link(inbox, path, source):
    target = inbox._target(path)
    os.link(source, f"{target}.part")
    inbox._move_into_place(path, f"{target}.part", target)


if __name__ == "__main__":
    Inbox.copy = link
    runpy.run_path(str(Path(__file__).with_name("client.py")), run_name="__main__")
