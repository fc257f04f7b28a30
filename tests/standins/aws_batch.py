"""A stand-in for AWS Batch (container and service jobs) and CloudWatch Logs, for the real boto3 to talk to.

It runs each job's command in an empty folder with an environment of its own, and enforces the documented limits.
Requests and replies are held against botocore's model of the service.
"""

import contextlib
import json
import os
import random
import re
import signal
import subprocess
import threading
import time
import uuid
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.standins import aws_definitions, aws_model
from tests.standins.aws_definitions import DEFINITIONS
from tests.support import s3

ENDED = ("SUCCEEDED", "FAILED")
# Each queue's type, and the field that names a share in it.
QUEUES = {
    "main": ("ECS", None),
    "other": ("ECS", None),
    "fair": ("ECS", "shareIdentifier"),
    "training": ("SAGEMAKER_TRAINING", None),
    "training-fair": ("SAGEMAKER_TRAINING", "shareIdentifier"),
    "training-quota": ("SAGEMAKER_TRAINING", "quotaShareName"),
}
MOST_VCPUS = 64
ELSEWHERE = ("ml.p2.xlarge",)  # Instance types that only other regions have.
TRAINING_LOGS = "/aws/sagemaker/TrainingJobs"
FROM_SAGEMAKER = "Received status from SageMaker: "
PULL_LIMIT = (
    "CannotPullContainerError: ref pull has been retried 5 time(s): failed to copy: httpReadSeeker: failed open: "
    "unexpected status code: 429 Too Many Requests - Server message: toomanyrequests: You have reached your pull "
    "rate limit."
)


class Refusal(Exception):
    def __init__(self, message, code="ClientException", status=400):
        self.message, self.code, self.status = message, code, status


def require(condition, message, *more):
    if not condition:
        raise Refusal(message, *more)


@dataclass(eq=False)
class Job:
    id: str
    request: dict
    service: bool = False
    index: int | None = None
    children: list = field(default_factory=list)
    state: str = "SUBMITTED"
    reason: str = ""
    container: dict = field(default_factory=dict)  # The one that runs the command.
    sidecars: list = field(default_factory=list)
    processes: list = field(default_factory=list)
    fate: dict | None = None  # How it is being brought down.
    terminated: bool = False
    training: str = ""
    attempts: int = 0
    created: int = field(default_factory=lambda: time.time_ns() // 10**6)
    hidden: int = 0  # How many more look-ups by name will miss it.

    @property
    def name(self):
        return self.request["jobName"]

    @property
    def status(self):
        states = {child.state for child in self.children}
        if not states:
            return self.state
        return "PENDING" if states - set(ENDED) else "FAILED" if "FAILED" in states else "SUCCEEDED"

    def summary(self):
        shares = {key: self.request[key] for key in ("shareIdentifier", "quotaShareName") if key in self.request}
        result = {"jobId": self.id, "jobName": self.name, "status": self.status, "createdAt": self.created, **shares}
        result.update({"statusReason": self.reason} if self.reason else {}, isTerminated=self.terminated)
        if self.training:
            arn = f"arn:aws:sagemaker:us-east-1:123456789012:training-job/{self.training}"
            result["latestAttempt"] = {"serviceResourceId": {"name": "TrainingJobArn", "value": arn}}
        return result

    def detail(self):
        result = {**self.summary(), "jobQueue": self.request["jobQueue"]}
        if "eksPropertiesOverride" in self.request:
            ending = {key: self.container[key] for key in ("exitCode", "reason") if key in self.container}
            result["eksProperties"] = {"podProperties": {"containers": [{"image": self.container["image"]}]}}
            result["eksAttempts"] = [{"containers": [ending]}] if ending else []
        elif "ecsPropertiesOverride" in self.request:
            result["ecsProperties"] = {"taskProperties": [{"containers": [*self.sidecars, self.container]}]}
        elif not self.service:
            result["container"] = self.container
        if self.children:
            result["arrayProperties"] = {"statusSummary": Counter(child.state for child in self.children)}
        return result


class Batch:
    def __init__(self, root):
        self.root = Path(root)
        self.jobs = {}
        self.calls = []  # (operation, request, time)
        self.streams = {}  # By (group, name): a file, or a list of events.
        # What tests may set.
        self.faults = defaultdict(list)  # By operation, call by call: a key of FAULTS, drop, lose, garble or None.
        self.hold = None  # The state in which new jobs stay until `release`.
        self.late = 0
        self.noise = 0  # The share of all calls that are throttled or fail.
        self.denied = set()  # IAM actions.
        self.expired = set()  # Session tokens.
        self.log_reads_a_second = None
        self.instance_quota = None  # Of SageMaker.
        self.refused_pulls = 0  # How many more jobs meet the registry's limit.
        self._random = random.Random(0)
        self.page = 1000
        self.log_epoch = 0  # Raising it expires every token.
        self.environment = {"PATH": "/usr/bin:/bin", "AWS_EC2_METADATA_DISABLED": "true", **s3.KEYS}
        self._lock = threading.RLock()
        self._threads, self._log_reads = [], []
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.batch = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()
        for job in self.running():
            self.end(job, "the test is over")
        for thread in self._threads:
            thread.join()

    # For tests.

    def requests(self, operation):
        return [request for name, request, _ in self.calls if name == operation]

    def running(self):
        with self._lock:
            return [job for job in self.jobs.values() if job.state == "RUNNING"]

    def release(self):
        with self._lock:
            self.hold = None
            for job in list(self.jobs.values()):
                if not job.children and job.state not in (*ENDED, "RUNNING"):
                    self._start(job)

    def end(self, job, reason, /, warning=False, requeue=False, **container):
        """Bring a job down: at once as when its host vanishes, or with a SIGTERM first."""
        with self._lock:
            if job.state == "RUNNING":
                job.fate = {"reason": reason, "container": container, "requeue": requeue}
                for process in job.processes:
                    process.terminate() if warning else _kill_container(process)
            elif job.state not in ENDED:
                job.state, job.reason = "FAILED", reason

    def handle(self, operation, request, size):
        with self._lock:
            self.calls.append((operation, request, time.monotonic()))
            fault = self.faults[operation].pop(0) if self.faults[operation] else None
            if self._random.random() < self.noise:
                fault = self._random.choice(["throttle", "error"])
            permission = aws_model.permission_for(operation)
            require(permission not in self.denied, "User is not authorized", "AccessDeniedException", 403)
            require(not (mistakes := aws_model.mistakes_in_request(operation, request)), "; ".join(mistakes))
            if fault in FAULTS:
                raise Refusal(*FAULTS[fault])
            require(size <= 30 * 1024, "Job size must be at most 30 KiB")
            if fault == "garble":
                return {}
            reply = None if fault == "drop" else getattr(self, f"do_{operation}")(request)
            assert aws_model.mistakes_in_reply(operation, reply or {}) == []
            return None if fault else reply

    # Container jobs.

    def _accept(self, request, service):
        require(re.fullmatch(r"[A-Za-z0-9][\w-]{0,127}", request["jobName"], re.A), "Job name should match pattern")
        share = self._queue(request, service)
        for key in ("shareIdentifier", "quotaShareName"):
            require((key in request) == (key == share), f"{key} is {'required' if key == share else 'not allowed'}")
        require(1 <= request.get("retryStrategy", {"attempts": 1})["attempts"] <= 10, "attempts must be 1 to 10")
        timeout = request.get("timeoutConfig" if service else "timeout", {})
        require(timeout.get("attemptDurationSeconds", 60) >= 60, "attemptDurationSeconds must be at least 60")
        require(len(request.get("tags", ())) <= 50, "Too many tags")
        return Job(str(uuid.uuid4()), request, service, hidden=self.late)

    def _queue(self, request, service):
        require(request["jobQueue"] in QUEUES, f"JobQueue {request['jobQueue']} not found.")
        kind, share = QUEUES[request["jobQueue"]]
        require((kind == "SAGEMAKER_TRAINING") == service, f"The job queue is of type {kind}")
        return share

    def do_submitjob(self, request):
        job, name = self._accept(request, False), aws_definitions.name_in(request["jobDefinition"])
        require(name in DEFINITIONS, f"JobDefinition {request['jobDefinition']} not found.")
        require(
            "shareIdentifier" not in request
            or "schedulingPriorityOverride" in request
            or "schedulingPriority" in DEFINITIONS[name],
            "Either schedulingPriority in job definition or schedulingPriorityOverride is required.",
        )
        try:
            *sidecars, container = aws_definitions.containers_of(name, request)
        except ValueError as error:
            raise Refusal(str(error)) from None
        require(all(container["command"]), "Command cannot contain empty strings")
        needs = aws_definitions.needs_of(container)
        require(int(needs.get("MEMORY", 4)) >= 4 and "0" not in needs.values(), "Invalid resource requirement")
        if "FARGATE" in DEFINITIONS[name].get("platformCapabilities", ()):
            sizes = [aws_definitions.needs_of(each) for each in (*sidecars, container)]
            size = sum(float(each["VCPU"]) for each in sizes), sum(int(each["MEMORY"]) for each in sizes)
            require(size in aws_model.fargate_sizes(), f"Fargate resource requirements {size} not valid.")
        overrides = request.get("containerOverrides") or request.get("ecsPropertiesOverride")
        if "arrayProperties" in request:
            size = request["arrayProperties"]["size"]
            require(2 <= size <= 10_000, "Array size must be 2 to 10000")
            job.children = [Job(f"{job.id}:{i}", request, index=i) for i in range(size)]
        self.jobs.update((each.id, each) for each in (job, *job.children))
        if float(needs.get("VCPU", 1)) > MOST_VCPUS:
            job.reason = "MISCONFIGURATION:JOB_RESOURCE_REQUIREMENT - The job resource requirement cannot be met"
        for each in (job, *job.children):
            each.sidecars, each.container = sidecars, dict(container)
        for each in job.children or [job]:
            if len(json.dumps(overrides)) > 8192:
                each.state, each.reason = "FAILED", "Container Overrides length must be at most 8192"
            elif job.reason:
                each.state = "RUNNABLE"
            elif self.refused_pulls:
                each.state, each.reason, self.refused_pulls = "FAILED", PULL_LIMIT, self.refused_pulls - 1
            else:
                self._start(each)
        return {"jobId": job.id, "jobName": job.name}

    def do_describejobdefinitions(self, request):
        if "jobDefinitions" in request:
            require(len(request) == 1, "jobDefinitions can't be used with other parameters")
            require(all(":" in each.rpartition("/")[2] for each in request["jobDefinitions"]), "A revision is needed")
        names = map(aws_definitions.name_in, request.get("jobDefinitions") or [request["jobDefinitionName"]])
        found = [
            {"jobDefinitionName": name, "revision": 2, "type": "container", **DEFINITIONS[name]}
            for name in names
            if name in DEFINITIONS
        ]
        if "jobDefinitionName" in request:  # An older revision is still active.
            found += [{"revision": 1, "type": "multinode"} for _ in found]
        return self._paged(request, "jobDefinitions", found, 100)

    def do_describejobs(self, request):
        require(0 < len(request["jobs"]) <= 100, "Maximum number of jobs supported is 100")
        jobs = [self.jobs[each] for each in request["jobs"] if each in self.jobs]
        # The elements of an array do not exist until it has left SUBMITTED.
        return {"jobs": [job.detail() for job in jobs if job.index is None or job.state != "SUBMITTED"]}

    def do_listjobs(self, request, service=False):
        self._queue(request, service)
        filters = {each["name"]: each["values"][0] for each in request.get("filters", ())}
        require(len(request.get("filters", ())) <= 1, "Only one filter can be used at a time")
        jobs = [j for j in self.jobs.values() if j.index is None and j.request["jobQueue"] == request["jobQueue"]]
        if "JOB_NAME" in filters:
            name = filters["JOB_NAME"]
            pattern = re.escape(name[:-1]) + ".*" if name.endswith("*") else re.escape(name)
            named = [job for job in reversed(jobs) if re.fullmatch(pattern, job.name, re.I)]
            jobs = [job for job in named if not job.hidden]
            for job in named:
                job.hidden = max(0, job.hidden - 1)
        elif "AFTER_CREATED_AT" in filters:
            jobs = [job for job in reversed(jobs) if job.created > int(filters["AFTER_CREATED_AT"])]
        else:
            require(not filters, "The stand-in does not know this filter")
            jobs = [job for job in jobs if job.status == request.get("jobStatus", "RUNNING")]
        return self._paged(request, "jobSummaryList", [j.summary() for j in jobs], 100 if filters or service else 1000)

    def _paged(self, request, key, items, most):
        start = int(request.get("nextToken", 0))
        end = start + min(most, self.page, request.get("maxResults", most))
        return {key: items[start:end], **({"nextToken": str(end)} if end < len(items) else {})}

    def do_describejobqueues(self, request):
        queues = [{"jobQueueName": name, "jobQueueType": kind} for name, (kind, _) in QUEUES.items()]
        return self._paged(request, "jobQueues", queues, 100)

    def do_terminatejob(self, request):
        require(request["jobId"] in self.jobs, "Job does not exist")
        job = self.jobs[request["jobId"]]
        for each in (job, *job.children):
            if each.status not in ENDED:
                each.terminated = True
                if not each.children:
                    self.end(each, request["reason"], warning=True)
        return {}

    # Service jobs.

    def do_submitservicejob(self, request):
        job, payload = self._accept(request, True), request["serviceRequestPayload"]
        require(request["serviceJobType"] == "SAGEMAKER_TRAINING", "Unknown serviceJobType")
        require(len(payload.encode()) <= 10 * 1024, "serviceRequestPayload must be at most 10 KiB")
        require(len(request["clientToken"]) <= 64, "clientToken is too long")
        tokens = [each.request.get("clientToken") for each in self.jobs.values()]
        require(request["clientToken"] not in tokens, "A request with this clientToken was already received")
        self.jobs[job.id] = job
        training = json.loads(payload)  # Looked at only once the job reaches SageMaker.
        in_use = sum(len(each.processes) for each in self.running())
        wanted = training["ResourceConfig"]["InstanceCount"]
        if mistake := aws_model.mistakes_in_training_job(training) or _mistake_in(training):
            job.state, job.reason = "FAILED", f"{FROM_SAGEMAKER}ValidationException: {mistake}"
        elif (kind := training["ResourceConfig"]["InstanceType"]) in ELSEWHERE:
            job.state = "FAILED"
            job.reason = (
                f"{FROM_SAGEMAKER}ResourceLimitExceeded: The requested resource training-job/{kind} "
                "is not available in this region"
            )
        elif self.instance_quota is not None and in_use + wanted > self.instance_quota:
            job.state = "FAILED"
            job.reason = (
                f"{FROM_SAGEMAKER}ResourceLimitExceeded: The account-level service limit 'ml.m5.xlarge for training "
                f"job usage' is {self.instance_quota} Instances, with current utilization of {in_use} Instances and a "
                f"request delta of {wanted} Instances."
            )
        else:
            self._start(job)
        return {"jobId": job.id, "jobName": job.name}

    def do_describeservicejob(self, request):
        require(request["jobId"] in self.jobs, "Job does not exist")
        return self.jobs[request["jobId"]].detail()

    def do_listservicejobs(self, request):
        return self.do_listjobs(request, service=True)

    do_terminateservicejob = do_terminatejob

    # Logs.

    def _events(self, request):
        key = request["logGroupName"], request["logStreamName"]
        require(key in self.streams, "The specified log stream does not exist.", "ResourceNotFoundException")
        if isinstance(self.streams[key], list):
            return self.streams[key]
        lines = self.streams[key].read_text(errors="replace").split("\n")[:-1]
        return [{"timestamp": 1000 + i // 3, "message": line} for i, line in enumerate(lines)]

    def do_getlogevents(self, request):
        if self.log_reads_a_second:
            recent = self._log_reads = [each for each in self._log_reads if each > time.monotonic() - 1]
            require(len(recent) < self.log_reads_a_second, "Rate exceeded", "ThrottlingException")
            recent.append(time.monotonic())
        events = [each for each in self._events(request) if each["timestamp"] >= request.get("startTime", 0)]
        forward, size = request.get("startFromHead", False), min(self.page, request.get("limit", 10_000))
        way, at, epoch, rested = "f" if forward else "b", 0 if forward else len(events), self.log_epoch, ""
        if "nextToken" in request:
            way, at, epoch, rested = request["nextToken"].split("/")
            valid = int(epoch) == self.log_epoch and (forward or way == "b")
            require(valid, "The specified nextToken is invalid.", "InvalidParameterException")
        at = int(at)
        start, end = (at, min(len(events), at + size)) if way == "f" else (max(0, at - size), at)
        if start < end and not rested:  # An empty page comes before each full one: it is not the end.
            start, end, rested = at, at, "rested"
        elif start < end:
            rested = ""
        tokens = {"nextForwardToken": f"f/{end}/{epoch}/{rested}", "nextBackwardToken": f"b/{start}/{epoch}/{rested}"}
        return {"events": events[start:end], **tokens}

    def do_describelogstreams(self, request):
        group, prefix = request["logGroupName"], request.get("logStreamNamePrefix", "")
        names = sorted(name for each, name in self.streams if each == group)
        require(names, "The specified log group does not exist.", "ResourceNotFoundException")
        return {"logStreams": [{"logStreamName": name} for name in names if name.startswith(prefix)]}

    # Containers.

    def _start(self, job):
        if self.hold:
            job.state = self.hold
            return
        job.state, job.reason, job.fate, job.attempts = "RUNNING", "", None, job.attempts + 1
        job.processes = self._training_hosts(job) if job.service else [self._container(job)]
        self._threads.append(threading.Thread(target=self._watch, args=(job,), daemon=True))
        self._threads[-1].start()

    def _container(self, job):
        options = job.container.get("logConfiguration", {}).get("options", {})
        stream = options.get("awslogs-group", "/aws/batch/job"), f"job/default/{uuid.uuid4().hex}"
        job.container["logStreamName"] = stream[1]
        variables = {"AWS_BATCH_JOB_ID": job.id, "AWS_BATCH_JOB_ATTEMPT": str(job.attempts)}
        if job.index is not None:
            variables["AWS_BATCH_JOB_ARRAY_INDEX"] = str(job.index)
        command = aws_definitions.command_of(job.container, variables, "eksPropertiesOverride" in job.request)
        return self._run(command, variables, stream, self._disk())

    def _training_hosts(self, job):
        payload = json.loads(job.request["serviceRequestPayload"])
        job.training = f"AWSBatch{job.name[:23]}{uuid.uuid4().hex}"
        algorithm, processes = payload["AlgorithmSpecification"], []
        command = [*algorithm["ContainerEntrypoint"], *algorithm.get("ContainerArguments", ())]
        hosts = [f"algo-{i + 1}" for i in range(payload["ResourceConfig"]["InstanceCount"])]
        for host in hosts:
            disk = self._disk()
            (disk / "resourceconfig.json").write_text(json.dumps({"current_host": host, "hosts": hosts}))
            (disk / "hyperparameters.json").write_text(json.dumps(payload.get("HyperParameters", {})))
            # With no container there is no /opt/ml; this is the variable by which SageMaker's toolkit names it.
            variables = {"TRAINING_JOB_NAME": job.training, "SM_INPUT_CONFIG_DIR": str(disk)}
            stream = TRAINING_LOGS, f"{job.training}/{host}-1700000000"
            # Nothing promises that white space around a value survives.
            given = {name: value.strip() for name, value in payload.get("Environment", {}).items()}
            processes.append(self._run(command, {**given, **variables}, stream, disk))
        return processes

    def _disk(self):
        disk = self.root / uuid.uuid4().hex[:12]
        for name in ("cwd", "tmp"):
            (disk / name).mkdir(parents=True)
        return disk

    def _run(self, command, variables, stream, disk):
        self.streams[stream] = disk / "output"
        environment = {**self.environment, **variables, "TMPDIR": str(disk / "tmp"), "HOME": str(disk / "cwd")}
        with self.streams[stream].open("ab") as log:
            pipes = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            return subprocess.Popen(command, cwd=disk / "cwd", env=environment, start_new_session=True, **pipes)

    def _watch(self, job):
        codes = []
        for process in job.processes:
            # Not reaped yet, so that its id cannot pass to a stranger before the session is cleared.
            with contextlib.suppress(ChildProcessError):
                os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
            with self._lock:
                _kill_container(process)
                codes.append(process.wait())
        code = next((each if each > 0 else 128 - each for each in codes if each), 0)
        with self._lock:
            job.state = "FAILED" if code or job.fate else "SUCCEEDED"
            if job.fate and job.fate["requeue"]:
                self._start(job)
            elif job.fate:
                job.reason = job.fate["reason"]
                job.container.update(job.fate["container"])
            elif job.service:
                job.reason = f"{FROM_SAGEMAKER}AlgorithmError: , exit code: {code}" if code else ""
                if code and _is_tried_again(job):
                    self._start(job)
            else:
                job.reason, job.container["exitCode"] = "Essential container in task exited", code


FAULTS = {
    "throttle": ("Too Many Requests", "TooManyRequestsException", 429),
    "error": ("Internal failure", "ServerException", 500),
    "expired": ("The security token included in the request is expired", "ExpiredTokenException", 403),
    "denied": ("The security token included in the request is invalid.", "UnrecognizedClientException", 403),
}


def _is_tried_again(job):
    """A pattern matches the whole reason, or with an asterisk its start. If none does, the job is tried again."""
    strategy = job.request["retryStrategy"]
    for rule in strategy.get("evaluateOnExit", ()):
        pattern = rule["onStatusReason"]
        if job.reason == pattern or (pattern.endswith("*") and job.reason.startswith(pattern[:-1])):
            return rule["action"] == "RETRY"
    return job.attempts < strategy["attempts"]


def _kill_container(process):
    """Every process in the session that was made for it, with no chance of last words."""
    for sign in (signal.SIGSTOP, signal.SIGKILL, signal.SIGKILL):
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with contextlib.suppress(OSError):
                if os.getsid(pid) == process.pid:
                    os.kill(pid, sign)


def _mistake_in(payload):
    algorithm, variables = payload["AlgorithmSpecification"], payload.get("Environment", {})
    words = [*algorithm["ContainerEntrypoint"], *algorithm.get("ContainerArguments", ())]
    parameters = payload.get("HyperParameters", {})
    rules = {
        "TrainingJobName": re.fullmatch(r"[a-zA-Z0-9](-*[a-zA-Z0-9]){0,62}", payload["TrainingJobName"]),
        "RoleArn": payload.get("RoleArn", "").startswith("arn:aws"),
        "TrainingImageConfig": ".dkr.ecr." in algorithm["TrainingImage"] or "TrainingImageConfig" in algorithm,
        "S3OutputPath": payload["OutputDataConfig"]["S3OutputPath"].startswith("s3://"),
        "ContainerEntrypoint": all(re.fullmatch(".{1,256}", word) for word in words),
        "Environment": len(variables) <= 100 and all(len(value) <= 512 for value in variables.values()),
        "HyperParameters": len(parameters) <= 100
        and all(isinstance(value, str) and len(value) <= 2500 for value in parameters.values()),
        "InputDataConfig": 1 <= len(payload.get("InputDataConfig", [None])) <= 20,
        "StoppingCondition": payload["StoppingCondition"]["MaxRuntimeInSeconds"] <= 28 * 86400,
    }
    return next((name for name, holds in rules.items() if not holds), None)


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        operation = (self.headers["X-Amz-Target"] or self.path).replace(".", "/").rpartition("/")[2].lower()
        try:
            require("Credential=testing/" in self.headers.get("Authorization", ""), *FAULTS["denied"])
            require(self.headers["X-Amz-Security-Token"] not in self.server.batch.expired, *FAULTS["expired"])
            status, reply = 200, self.server.batch.handle(operation, json.loads(body), len(body))
        except Refusal as refusal:
            status, reply = refusal.status, {"__type": refusal.code, "message": refusal.message}
        if reply is not None:
            data = json.dumps(reply).encode()
            with contextlib.suppress(ConnectionError):  # The driver may have been killed.
                self.send_response(status)
                self.send_header("Content-Length", str(len(data)))
                self.end_headers()
                self.wfile.write(data)
