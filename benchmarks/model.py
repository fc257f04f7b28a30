"""`model.py COUNT`: a run against a scheduler and a remote disk that cost nothing, so that only the driver is measured.

The work dir is real. A job is through as soon as it is submitted, and each `out` holds the number of its folder.
"""

import io
import sys
import time

from dispatcher import Machine, Resources, Submission, Task
from dispatcher.contexts.base import Context
from dispatcher.machines.base import JobVariables
from dispatcher.model import Observation, Presence
from dispatcher.script import layout

GROUP_SIZE = 1000


class Void(Context):
    needs_remote_root = False
    lags = False
    sizes = {}  # noqa: RUF012  # Of the jobs, by the names of their event files.

    def prepare(self, run, manifest):
        self.manifest = manifest

    def put(self, run, parcels, outbox):
        for parcel in parcels:
            for file in parcel.inputs:
                b"".join(outbox.blocks(parcel.folder, file))

    def get(self, run, wants, inbox):
        for want in wants:
            inbox.write(f"{want.folder}/out", io.BytesIO(b"%d\n" % int(want.folder[1:])), None)
        return [["out"] for _ in wants]

    def read(self, run, offsets):
        events = {name: b"" if offset else self._events(name) for name, offset in offsets.items() if name in self.sizes}
        return {layout.MANIFEST: self.manifest, **events}

    def _events(self, name):
        lines = [line for n in range(self.sizes[name]) for line in (f"start {n}", f"end {n} 0 0 ok")]
        return "".join(f"{time.time()} {line}\n" for line in (f"begin {name[7:]} node", *lines, "exit done 0")).encode()

    def create(self, run, names, content):
        return dict.fromkeys(names, b"closed")

    def write(self, run, files):
        pass

    def remove(self, run):
        pass

    def siblings(self, run):
        return []

    def names(self, run, folder):
        return []

    def job_folders(self, run, tree):
        return "run", "tree"

    def bootstrap(self, launch):
        return ""


class Instant(Machine):
    def array_limit(self, resources):
        return 10

    def job_variables(self, launch):
        return JobVariables("id")

    def submit(self, launch):
        self.context.sizes.update((layout.events(name), len(members)) for name, members in launch.jobs.items())
        return list(launch.jobs)

    def query(self, jobs):
        return {job.name: Observation(job.name, Presence.ENDED) for job in jobs}

    def list_jobs(self, scope=""):
        return []

    def cancel(self, jobs):
        pass


if __name__ == "__main__":
    unset = dict.fromkeys(("remote_root", "clean_asynchronously", "create_remote_root"))
    machine = Instant(context=Void({**unset, "local_root": ".", "remote_profile": {}}))
    tasks = [Task("cat in > out", f"t{i}", ["in"], ["out"]) for i in range(int(sys.argv[1]))]
    Submission("work", machine, Resources(group_size=GROUP_SIZE), task_list=tasks).run_submission(check_interval=1)
    with open("/proc/self/status") as file:
        print(file.read())
