"""A stand-in for Google Cloud Batch and Cloud Logging, over REST. It runs each task on this host.

A container's entry point runs directly, without its image. Each task has an empty folder and a bare environment.
"""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
import threading
import uuid
from dataclasses import dataclass, field
from datetime import datetime, timezone

from google.cloud import batch_v1
from google.protobuf.json_format import ParseError

from tests.standins.google_http import Refusal, Reply, Service, page

JOB_STATES = {state.name: state.value for state in batch_v1.JobStatus.State}
TASK_STATES = {state.name: state.value for state in batch_v1.TaskStatus.State}
PREEMPTED, TIME_LIMIT = 50001, 50005
CLOUD_LOGGING = 1
HYPERDISK_ONLY = ("c4", "c4a", "c4d", "n4", "n4a", "n4d", "m4", "x4", "a4", "g4", "h4d")
WITHOUT_HYPERDISK = ("e2", "n1", "n2", "n2d", "t2a", "t2d", "c2", "a2", "g2")
_ROUTE = re.compile(r"/v1/(projects/[^/]+/locations/[^/]+)/jobs(?:/([^/:]+)(:cancel|/taskGroups/group0/tasks)?)?")


def now():
    return datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


@dataclass
class Task:
    index: int
    state: str = "PENDING"
    code: int = 0
    process: subprocess.Popen | None = None


@dataclass
class Job:
    name: str
    definition: dict
    request_id: str
    tasks: list
    hidden: int  # For this many more look-ups.
    uid: str = field(default_factory=lambda: f"j-{uuid.uuid4()}")
    created: str = field(default_factory=now)
    words: str = ""
    cancelled: bool = False
    failed: bool = False
    forced_state: int = 0

    @property
    def spec(self):
        return self.definition["taskGroups"][0]["taskSpec"]

    @property
    def state(self):
        states = {task.state for task in self.tasks}
        if self.cancelled:
            return "CANCELLATION_IN_PROGRESS" if "RUNNING" in states else "CANCELLED"
        if self.failed:
            return "FAILED"
        if states == {"PENDING"}:
            return "SCHEDULED" if self.words else "QUEUED"
        if states & {"PENDING", "RUNNING"}:
            return "RUNNING"
        return "SUCCEEDED" if states == {"SUCCEEDED"} else "FAILED"

    def shown(self):
        words = self.words or f"Job state is set from QUEUED to {self.state} for job {self.name}."
        return {
            **self.definition,
            "name": self.name,
            "uid": self.uid,
            "createTime": self.created,
            "taskGroups": [{**self.definition["taskGroups"][0], "name": f"{self.name}/taskGroups/group0"}],
            "status": {"state": self.forced_state or JOB_STATES[self.state], "statusEvents": [{"description": words}]},
        }

    def shown_task(self, task):
        event = {"description": f"Task state is updated to {task.state}"}
        if task.state == "FAILED":
            event = {
                "description": f"Task failed with exit code {task.code}.",
                "taskExecution": {"exitCode": task.code},
            }
        status = {"state": TASK_STATES[task.state], "statusEvents": [event]}
        return {"name": f"{self.name}/taskGroups/group0/tasks/{task.index}", "status": status}


class Batch(Service):
    def __init__(self):
        self.jobs, self.entries = {}, []
        self.slots = 5000  # How many tasks may run at once.
        self.page_size = 500
        self.late = 0  # How many look-ups miss the next job.
        self.empty_log_pages = False  # Each search of the logs begins with an empty page.
        self._threads = []
        super().__init__()

    # What tests do to it.

    def allow(self, slots):
        with self.lock:
            self.slots = slots
            self._schedule()

    def end(self, job, index, code):
        """Take a task's VM away, with one of Batch's reserved exit codes."""
        with self.lock:
            if (task := job.tasks[index]).state == "RUNNING":
                task.code = code
                _kill_session(task.process.pid)

    def cancel(self, job):
        with self.lock:
            job.cancelled = True
            for task in job.tasks:
                self.end(job, task.index, 137)
                if task.state == "PENDING":
                    task.state = "UNEXECUTED"

    def delete(self, name):
        """Batch stops the job and then forgets it, which may all happen between two looks."""
        with self.lock:
            self.cancel(self.jobs.pop(name))

    def log(self, job, index, text, time=None):
        with self.lock:
            self.entries.append(
                {
                    "logName": f"projects/{job.name.split('/')[1]}/logs/batch_task_logs",
                    "labels": {"job_uid": job.uid, "task_id": f"task/{job.uid}-group0-{index}/0/0"},
                    "timestamp": time or now(),
                    "insertId": f"{len(self.entries):012x}",
                    "textPayload": text,
                }
            )

    def close(self):
        super().close()
        self.slots = 0
        for job in list(self.jobs.values()):
            self.cancel(job)
        for thread in self._threads:
            thread.join(30)

    # The API.

    def answer(self, request):
        if (request.command, request.route) == ("POST", "/v2/entries:list"):
            return Reply.json(self._list_entries(json.loads(request.body)))
        route = _ROUTE.fullmatch(request.route)
        if route is None:
            raise Refusal(404, f"{request.route} was not found")
        parent, name, more = route.groups()
        if name is None:
            return Reply.json((self._create if request.command == "POST" else self._list)(parent, request))
        job = self.jobs.get(name)
        if job is None or job.hidden or not job.name.startswith(parent + "/"):
            if job and job.hidden:
                job.hidden -= 1
            raise Refusal(404, f"Resource '{parent}/jobs/{name}' was not found")
        if (request.command, more) == ("POST", ":cancel"):
            if job.state in ("SUCCEEDED", "FAILED", "CANCELLED"):
                raise Refusal(400, f"a job in state {job.state} cannot be cancelled")
            self.cancel(job)
            return Reply.json({"name": f"{parent}/operations/{uuid.uuid4()}"})
        _require(request.command == "GET", "this stand-in lacks that method")
        if more is None:
            return Reply.json(job.shown())
        listed = [] if job.failed or job.state == "QUEUED" else job.tasks
        tasks, rest = self._page(listed, request)
        return Reply.json({"tasks": [job.shown_task(task) for task in tasks], **rest})

    def _page(self, items, request):
        size = min(int(request.query.get("pageSize", self.page_size)), self.page_size)
        return page(items, request.query.get("pageToken"), size)

    def _create(self, parent, request):
        name, request_id = request.query.get("jobId", ""), request.query.get("requestId", "")
        _require(len(request.body) <= 1 << 20, "the job is larger than 1 MB")
        _require(re.fullmatch(r"[a-z]([a-z0-9-]{0,61}[a-z0-9])?", name), f"job_id {name!r} is not valid")
        is_uuid = re.fullmatch(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", request_id) and request_id.strip("0-")
        _require(not request_id or is_uuid, "request_id must be a UUID other than zero")
        assert b"metadata.google" not in request.body, "this job would ask a metadata address"
        for job in self.jobs.values():
            if request_id and job.request_id == request_id:
                return job.shown()
        if name in self.jobs:
            raise Refusal(409, f"Resource '{parent}/jobs/{name}' already exists")
        definition = json.loads(request.body)
        try:
            batch_v1.Job.from_json(request.body)
        except ParseError as error:
            raise Refusal(400, str(error)) from None
        tasks = [Task(index) for index in range(_check(definition))]
        job = self.jobs[name] = Job(f"{parent}/jobs/{name}", definition, request_id, tasks, self.late)
        self.late = 0
        if words := _why_no_vm_boots(definition):
            job.failed, job.words = True, words
        shown = job.shown()
        self._schedule()
        return shown

    def _list(self, parent, request):
        terms = [re.fullmatch(r'status\.state="(\w+)"', each) for each in request.query["filter"].split(" OR ")]
        _require(all(term and term[1] in JOB_STATES for term in terms), "invalid list filter")
        wanted = [term[1] for term in terms]
        jobs = [job for job in self.jobs.values() if job.name.startswith(parent + "/") and job.state in wanted]
        jobs, rest = self._page([job for job in jobs if not job.hidden], request)
        return {"jobs": [job.shown() for job in jobs], **rest}

    def _list_entries(self, request):
        _require(request["resourceNames"] and 0 < request["pageSize"] <= 1000, "invalid request")
        if self.empty_log_pages and "pageToken" not in request:
            return {"nextPageToken": "0"}
        entries = self.entries
        for text in request["filter"].split(" AND "):
            term = re.fullmatch(r'(logName|timestamp|labels\.\w+)(=|:|>=)"([^"]*)"', text)
            _require(term, f"unparseable filter: {text}")
            entries = [each for each in entries if _matches(each, *term.groups())]
        backwards = {"timestamp asc": False, "timestamp desc": True}[request["orderBy"]]
        entries.sort(key=lambda each: (each["timestamp"], each["insertId"]), reverse=backwards)
        entries, rest = page(entries, request.get("pageToken"), min(request["pageSize"], self.page_size))
        return {**({"entries": entries} if entries else {}), **rest}

    # Running tasks.

    def _schedule(self):
        tasks = [(job, task) for job in self.jobs.values() if not job.failed for task in job.tasks]
        room = self.slots - sum(task.state == "RUNNING" for _, task in tasks)
        for job, task in [each for each in tasks if each[1].state == "PENDING"][: max(0, room)]:
            folder = tempfile.mkdtemp(prefix="dispatcher-test-vm-")
            task.state = "RUNNING"
            task.process = _start(job, task, folder)
            self._threads.append(threading.Thread(target=self._attend, args=(job, task, folder), daemon=True))
            self._threads[-1].start()

    def _attend(self, job, task, folder):
        reader = threading.Thread(target=self._keep_output, args=(job, task), daemon=True)
        reader.start()
        limit = job.spec.get("maxRunDuration")
        timer = threading.Timer(float(limit[:-1]) if limit else 14 * 86400, self.end, (job, task.index, TIME_LIMIT))
        timer.start()
        # Not reaped yet, so that the session's number cannot go to a stranger.
        os.waitid(os.P_PID, task.process.pid, os.WEXITED | os.WNOWAIT)
        timer.cancel()
        _kill_session(task.process.pid)
        reader.join(10)
        shutil.rmtree(folder, ignore_errors=True)
        with self.lock:
            status = task.process.wait()
            task.code = task.code or (status if status >= 0 else 128 - status)
            task.state = "FAILED" if task.code else "SUCCEEDED"
            self._schedule()

    def _keep_output(self, job, task):
        with task.process.stdout as lines:
            for line in lines:
                if job.definition.get("logsPolicy", {}).get("destination") == CLOUD_LOGGING:
                    self.log(job, task.index, line.decode(errors="replace").removesuffix("\n"))


def _start(job, task, folder):
    (runnable,) = job.spec["runnables"]
    if container := runnable.get("container"):
        command = [container["entrypoint"], *container["commands"]]
    else:
        text = runnable["script"]["text"]
        command = [*(text.partition("\n")[0][2:].split() if text.startswith("#!") else ["/bin/sh"]), "-c", text]
    environment = {
        "PATH": os.defpath,
        "HOME": folder,
        "TMPDIR": folder,
        "BATCH_TASK_INDEX": str(task.index),
        "BATCH_TASK_COUNT": str(len(job.tasks)),
    }
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(command, cwd=folder, env=environment, start_new_session=True, **pipes)


def _kill_session(leader):
    """All stop before any dies, as when a VM goes: the job's watchdog gets no last word."""
    members, more = set(), True
    while more:
        more = False
        for pid in {int(name) for name in os.listdir("/proc") if name.isdigit()} - members:
            with contextlib.suppress(ProcessLookupError):
                if os.getsid(pid) == leader:
                    os.kill(pid, signal.SIGSTOP)
                    members.add(pid)
                    more = True
    for pid in members:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def _matches(entry, key, operator, value):
    own = entry["labels"].get(key.removeprefix("labels."), "") if key.startswith("labels.") else entry[key]
    if operator == ">=":
        return datetime.fromisoformat(own[:-1]) >= datetime.fromisoformat(value[:-1])
    return own == value if operator == "=" else value in own


def _require(condition, message):
    if not condition:
        raise Refusal(400, message)


def _why_no_vm_boots(job):
    """The default is the one that the description of `Disk.type` gives, whatever the machine."""
    for instance in job.get("allocationPolicy", {}).get("instances", []):
        policy = instance.get("policy", {})
        machine, disk = policy.get("machineType", ""), policy.get("bootDisk", {}).get("type", "pd-balanced")
        if machine.partition("-")[0] in (HYPERDISK_ONLY if disk.startswith("pd-") else WITHOUT_HYPERDISK):
            return f"{disk} disk type cannot be used by {machine} machine type."
    return ""


def _check(job):
    """Returns the number of tasks."""
    _require(len(job.get("taskGroups", [])) == 1, "exactly one task group is supported")
    (group,) = job["taskGroups"]
    spec, count, allocation = group["taskSpec"], int(group.get("taskCount", 1)), job.get("allocationPolicy", {})
    _require(1 <= count <= 100_000, "task_count must be from 1 to 100000")
    _require(int(group.get("parallelism", 0)) <= 5000, "parallelism must be at most 5000")
    _require(len(spec.get("runnables", [])) == 1, "this stand-in takes one runnable")
    _require(not spec.get("maxRetryCount"), "this stand-in does not retry tasks")
    _require(re.fullmatch(r"\d+(\.\d+)?s", spec.get("maxRunDuration", "1s")), "max_run_duration is not valid")
    _require("container" not in spec["runnables"][0] or spec["runnables"][0]["container"].get("imageUri"), "no image")
    for key, value in (*job.get("labels", {}).items(), *allocation.get("labels", {}).items()):
        _require(re.fullmatch(r"(?!goog-|google-)[a-z][a-z0-9_-]{0,62}", key), f"label key {key!r} is not valid")
        _require(re.fullmatch(r"[a-z0-9_-]{0,63}", value), f"label value {value!r} is not valid")
    _require(len(allocation.get("instances", [])) <= 1, "only instances[0] is supported")
    for interface in allocation.get("network", {}).get("networkInterfaces", []):
        # The forms that the message's own description gives.
        project = r"(https://www.googleapis.com/compute/v1/projects/[^/]+/|projects/[^/]+/)?"
        _require(re.fullmatch(f"{project}global/networks/[^/]+", interface.get("network", "")), "network is not valid")
        is_subnet = re.fullmatch(f"{project}regions/[^/]+/subnetworks/[^/]+", interface.get("subnetwork", ""))
        _require(is_subnet, "subnetwork is not valid")
    for instance in allocation.get("instances", []):
        _require(not ("policy" in instance and "instanceTemplate" in instance), "policy or template, not both")
        kind = instance.get("policy", {}).get("machineType", "")
        if cpus := re.fullmatch(r"\w+-(?:standard|highmem|highcpu)-(\d+)", kind):
            asked = int(spec.get("computeResource", {}).get("cpuMilli", 2000))
            _require(asked <= 1000 * int(cpus[1]), f'machine_type "{kind}" cannot satisfy compute_resource')
    return count
