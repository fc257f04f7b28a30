"""Ending a Shell job as a power cut would, or a script where a test chooses."""

import contextlib
import os
import signal
import subprocess


class KilledError(Exception):
    pass


def kill_job(job_id):
    """All its processes are stopped first, so that none can say a last word. A job leads a session of its own."""
    listing = ["ps", "-o", "pid=", "-s", job_id.partition("@")[0]]
    for number in (signal.SIGSTOP, signal.SIGSTOP, signal.SIGKILL):
        for pid in subprocess.run(listing, capture_output=True).stdout.split():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), number)
