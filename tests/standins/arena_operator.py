"""The training operators and the kubelet behind the stand-in `arena`. Each pod is a local process.

A file named `oom-POD` beside the kubeconfig gets that pod's container killed for its memory, and `evict-POD` has
the pod evicted, with the file's text as the kubelet's message.
"""

import contextlib
import fcntl
import glob
import json
import os
import time

IMAGE = "example.test/science:1"
BACK_OFF = 10  # The kubelet restarts a container at once the first time, and after so many seconds the next.
GRACE = 30  # The charts set none.
FAILURES = ("Error", "OOMKilled", "Evicted")


def load(path):
    with contextlib.suppress(FileNotFoundError), open(path) as file:
        return json.load(file)
    return None


def save(path, value):
    with open(f"{path}.part", "w") as file:
        json.dump(value, file)
    os.replace(f"{path}.part", path)


def pods_of(name, kind, workers):
    """Each pod's variables, the chief's first; None for an MPI worker, which only waits for mpirun."""
    if kind == "mpijob":
        return {f"{name}-launcher": {}, **{f"{name}-worker-{i}": None for i in range(workers)}}
    if kind == "pytorchjob":
        roles = ["master-0", *(f"worker-{i}" for i in range(workers - 1))]
        return {f"{name}-{role}": {"RANK": str(i), "WORLD_SIZE": str(workers)} for i, role in enumerate(roles)}
    if workers == 1:
        return {f"{name}-chief-0": {}}
    pods = [f"{name}-worker-{i}" for i in range(workers)]
    configs = [{"cluster": {"worker": pods}, "task": {"type": "worker", "index": i}} for i in range(workers)]
    return {
        pod: {"TF_CONFIG": json.dumps(each, separators=(",", ":"))} for pod, each in zip(pods, configs, strict=True)
    }


def start_operator(folder, job, config):
    """It holds a lock on `operators` while it lives, so that a test can wait for the last one."""
    home = os.path.dirname(config)
    lock = os.open(f"{home}/operators", os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_SH)
    if os.fork():
        return
    os.setsid()
    errors = os.open(f"{home}/operators", os.O_WRONLY | os.O_APPEND)
    for descriptor in (0, 1, 2):
        os.dup2(errors, descriptor)
    Operator(folder, job, config).run()
    os._exit(0)


class Operator:
    def __init__(self, folder, job, config):
        self.folder, self.job, self.config, self.home = folder, job, config, os.path.dirname(config)
        self.words = dict.fromkeys(job["pods"], "Pending")
        self.earlier_ends = {pod: [] for pod in job["pods"]}  # Of the containers that have been replaced.
        self.evicted_at, self.messages = {}, {}
        self.running, self.restart_at, self.end, self.stopped = {}, {}, None, None

    def run(self):
        published = None
        while cluster := load(self.config):
            deleted = not os.path.exists(self.folder)
            stopping = deleted or (self.end and self.job["clean_task_policy"] != "None")
            if stopping:
                self._stop()
            elif not cluster.get("queuing"):
                self._start(cluster)
            self._reap()
            status = "QUEUING" if cluster.get("queuing") else self._status()
            of_pods = {"pods": self.words, "earlier_ends": self.earlier_ends, "messages": self.messages}
            state = json.dumps({"status": status, **of_pods})
            if state != published:
                with contextlib.suppress(FileNotFoundError):
                    save(f"{self.folder}/state", json.loads(published := state))
            if not self.running and (stopping or set(self.words.values()) <= {"Completed", *FAILURES}):
                break
            time.sleep(0.1)
        for container in self.running.values():
            container.kill()
            container.wait()
        for file in glob.glob(f"/dev/shm/.*{self.job['name']}[.-]*"):  # A real pod's /dev/shm goes with it.
            os.unlink(file)

    def _start(self, cluster):
        job, spec = self.job, self.job["pod"]["spec"]
        claims = {each["persistentVolumeClaim"]["claimName"] for each in spec.get("volumes", [])}
        for number, (pod, variables) in enumerate(job["pods"].items(), 0 if job["kind"] == "mpijob" else 1):
            fits = number * job["gpus"] <= cluster["gpus"] and claims <= cluster["claims"].keys()
            is_due = self.words.get(pod) == "Pending" or self.restart_at.get(pod, 1e18) <= time.monotonic()
            if not is_due or not fits or not self._has_its_turn(pod):
                continue
            if job["image"] != IMAGE:
                self.words[pod] = "ImagePullBackOff" if job["image"].islower() else "InvalidImageName"
                continue
            self.words[pod] = "Running"
            self.restart_at.pop(pod, None)
            if variables is not None:
                self._run_container(cluster, pod, variables)

    def _has_its_turn(self, pod):
        """An MPI launcher is created once all workers are ready."""
        others = [word for name, word in self.words.items() if name != pod]
        return not pod.endswith("-launcher") or set(others) == {"Running"}

    def _run_container(self, cluster, pod, variables):
        import pod_process

        (container,) = self.job["pod"]["spec"]["containers"]
        if self.job["kind"] != "mpijob" or self.job["mounts_on_launcher"]:
            for each in container.get("volumeMounts", []):
                pod_process.mount(cluster["claims"][each["name"]], each["mountPath"], cluster["sandbox"])
        given = {each["name"]: each.get("value", "") for each in container.get("env", [])}
        folder = f"{self.home}/pods/{pod}/{len(self.earlier_ends[pod])}"
        self.running[pod] = pod_process.Container(pod, container["command"], {**given, **variables}, folder)

    def _stop(self):
        for container in self.running.values():
            if self.stopped is None:
                container.terminate()
            elif time.monotonic() > self.stopped + GRACE:
                container.kill()
        self.stopped = self.stopped or time.monotonic()
        self.words = {pod: word for pod, word in self.words.items() if word in ("Completed", *FAILURES)}

    def _evict_if_asked(self, pod, container):
        if pod not in self.evicted_at and os.path.exists(f"{self.home}/evict-{pod}"):
            self.evicted_at[pod] = time.monotonic()
            container.terminate()
        if time.monotonic() > self.evicted_at.get(pod, 1e18) + GRACE:
            container.kill()

    def _reap(self):
        for pod, container in list(self.running.items()):
            self._evict_if_asked(pod, container)
            if out_of_memory := os.path.exists(f"{self.home}/oom-{pod}"):
                os.unlink(f"{self.home}/oom-{pod}")
                container.kill()
            if (code := container.wait(None if out_of_memory else 0)) is None:
                continue
            del self.running[pod]
            if pod not in self.words:
                continue
            reason = "OOMKilled" if out_of_memory else "Error" if code else "Completed"
            if pod in self.evicted_at:
                with open(f"{self.home}/evict-{pod}") as file:
                    self.words[pod], self.messages[pod] = "Evicted", file.read()
            elif code and self.job["kind"] == "pytorchjob" and "-worker-" in pod:  # restartPolicy: OnFailure
                self.restart_at[pod] = time.monotonic() + BACK_OFF * len(self.earlier_ends[pod])
                self.words[pod] = "CrashLoopBackOff" if self.earlier_ends[pod] else "Running"
                self.earlier_ends[pod].append({"reason": reason, "exitCode": code})
            else:
                self.words[pod] = reason

    def _status(self):
        """The first pod that fails ends a job, and so does the chief's success, whatever the others do later."""
        if not self.end and set(FAILURES) & set(self.words.values()):
            self.end = "FAILED"
        if not self.end and self.words.get(next(iter(self.job["pods"]))) == "Completed":
            self.end = "SUCCEEDED"
        started = set(self.words.values()) <= {"Running", "Completed", "CrashLoopBackOff"}
        return self.end or ("RUNNING" if started else "PENDING")
