"""Stand-ins for the commands `arena` and `arena-kubectl`. Each makes the requests that the real one does.

Their kubeconfig is a JSON file that describes the cluster, and their state is kept beside that file:

    server      the real API server: its url, authority and token, and a real kubectl
    user_token  with this, the real server's RBAC judges each request
    namespace   that of the context, for the real kubectl
    name        that of the context's cluster, likewise
    claims      the folder of each volume claim
    sandbox     the folder under which claims may be mounted
    gpus        a pod that would take its job beyond so many stays pending
    operators   the job types whose operator is installed
    errors      what a request such as "list pods" fails with; "*" stands for all
    seed        with this, the share `fault_rate` of all requests fail
    queuing     jobs wait in a queue

A file named `die-after-configmap` or `die-after-job` there kills one submit at that point.
"""

import argparse
import contextlib
import json
import os
import re
import sys
import time

from arena_api import Api, ApiError
from arena_operator import load, pods_of, save, start_operator

TRAINERS = {"pytorchjob": "PytorchJobTrainer", "tfjob": "TensorflowJobTrainer", "mpijob": "MPIJobTrainer"}
# How the charts paste the command into their YAML.
CHARTS = {"pytorchjob": "- sh\n- -c\n- {}\n", "tfjob": '- sh\n- -c\n- "{}"\n', "mpijob": '- sh\n- -c\n- "{}"\n'}


def log(level, message):
    print(f'time="{time.strftime("%FT%TZ")}" level={level} msg={json.dumps(str(message))}', file=sys.stderr)


def fail(message):
    log("error", message)
    sys.exit(1)


class Parser(argparse.ArgumentParser):
    def error(self, message):
        fail(message.replace("unrecognized arguments", "unknown flag"))


def parse(verb, *words):
    parser = Parser(allow_abbrev=False)
    add = parser.add_argument
    add("words", nargs="*")
    add("--namespace", default="default")
    add("--config", default=os.environ.get("KUBECONFIG"))
    add("--loglevel")
    if verb == "submit":
        add("--name", required=True)
        add("--image", required=True)
        for flag, default in {"workers": 1, "gpus": 0, "retry": 0}.items():
            add(f"--{flag}", type=int, default=default)
        for flag in ("data", "selector", "env", "toleration", "label", "annotation"):
            add(f"--{flag}", action="append", default=[])
        for role in ("worker-", "chief-") if words[0] == "tfjob" else ("",):
            add(f"--{role}cpu")
            add(f"--{role}memory")
            if role:
                add(f"--{role}port", type=int, default=0)
        if words[0] == "mpijob":
            add("--mounts-on-launcher", action="store_true")
        add("--clean-task-policy", choices=["None", "Running", "All"], default="Running")
        add("--tensorboard", action="store_true")
        add("--logdir")
        add("--working-dir")
    else:
        add("--type", choices=TRAINERS)
    if verb in ("get", "list"):
        add("--output", choices=["json"], required=True)
    if verb == "logs":
        add("--timestamps", action="store_true")
        add("--tail", type=int)
        add("--since", type=lambda text: int(re.fullmatch(r"(\d+)s", text)[1]))
        add("--instance")
    return parser.parse_intermixed_args(words)


def pairs(words, separator="="):
    return dict(word.split(separator, 1) for word in words if separator in word)


def pod_template(options, kind, role, command):
    """What the charts make of the flags. A volume has its claim's name, and each request is a limit too."""
    amounts = {key: getattr(options, role + key) for key in ("cpu", "memory") if getattr(options, role + key)}
    if options.gpus:
        amounts["nvidia.com/gpu"] = str(options.gpus)
    mounts = pairs(options.data, ":")
    container = {
        "name": kind,
        "image": options.image,
        "command": command,
        "env": [{"name": name, "value": value} for name, value in pairs(options.env).items()],
        "resources": {"requests": amounts, "limits": amounts},
        "volumeMounts": [{"name": claim, "mountPath": path} for claim, path in mounts.items()],
    }
    labels = {"app": kind, "release": options.name, **pairs(options.label)}
    return {
        "metadata": {"name": options.name, "labels": labels, "annotations": pairs(options.annotation)},
        "spec": {
            "automountServiceAccountToken": False,
            "nodeSelector": pairs(options.selector),
            "containers": [container],
            "volumes": [{"name": claim, "persistentVolumeClaim": {"claimName": claim}} for claim in mounts],
        },
    }


class Command:
    def __init__(self, options):
        self.options, self.cluster = options, load(options.config)
        if self.cluster is None:
            fail(f"failed to create arena client: stat {options.config}: no such file or directory")
        self.home = os.path.dirname(options.config)
        self.root = f"{self.home}/namespaces/{options.namespace}"
        self.api = Api(self.cluster, self.home, options.namespace)

    def stored_jobs(self, kind):
        names = sorted(os.listdir(self.root)) if os.path.isdir(self.root) else []
        jobs = filter(None, (load(f"{self.root}/{name}/job") for name in names))
        return [job for job in jobs if job["kind"] == kind]

    def state_of(self, job):
        state = load(f"{self.root}/{job['name']}-{job['kind']}/state")
        return state or {"status": "PENDING", "pods": {}, "earlier_ends": {}, "messages": {}}

    def remove(self, name, kind):
        with contextlib.suppress(FileNotFoundError):
            os.rename(f"{self.root}/{name}-{kind}", f"{self.home}/deleted-{os.urandom(6).hex()}")

    def print_log(self, pod, previous=False, timestamps=False, tail=None, since=None):
        import pod_process

        self.api.call("get", "pods", f"{pod}/log")
        folder = f"{self.home}/pods/{pod}"
        number = (len(os.listdir(folder)) if os.path.isdir(folder) else 0) - 1 - previous
        if not os.path.exists(f"{folder}/{number}/log"):
            raise ApiError(f"container in pod {pod} is waiting to start")
        sys.stdout.buffer.write(pod_process.read_log(f"{folder}/{number}/log", timestamps, tail, since))


class Arena(Command):
    def __init__(self, options):
        super().__init__(options)
        self.api.call("create", "tokenreviews.authentication.k8s.io", everywhere=True)
        self.api.call("get", "namespaces", options.namespace, everywhere=True)

    def _debug(self, message):
        if self.options.loglevel == "debug":
            log("debug", message)

    def _enabled(self):
        """A trainer whose look-up fails, for whatever reason, is passed over."""
        kinds = []
        for kind, trainer in TRAINERS.items():
            name = f"{kind}s.kubeflow.org"
            try:
                self.api.call("get", "customresourcedefinitions.apiextensions.k8s.io", name, everywhere=True)
                if kind not in self.cluster["operators"]:
                    raise ApiError(f'customresourcedefinitions.apiextensions.k8s.io "{name}" not found')
                kinds.append(kind)
            except ApiError as error:
                self._debug(f"{trainer} is disabled,reason: {error}")
                self._debug(f"the trainer {kind} is disabled,skip to use this trainer to get the training job")
        return [kind for kind in kinds if self.options.type in (None, kind)]

    def submit(self):
        options, (kind, *words) = self.options, self.options.words
        name, folder = options.name, f"{self.root}/{options.name}-{kind}"
        if len(name) > 49 or not re.fullmatch(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?", name):
            fail("the job name must consist of at most 49 lower case alphanumeric characters, '-' or '.'")
        role = self._tensorflow_role() if kind == "tfjob" else ""
        self.api.call("get", f"{kind}s.kubeflow.org", name)
        if os.path.exists(f"{folder}/job"):
            fail(f"the job {name} is already exist, please delete it first")
        self.api.call("get", "configmaps", f"{name}-{kind}")
        if os.path.exists(folder):
            fail(f"the job configmap {name}-{kind} is already exist, please delete it first")
        pod = pod_template(options, kind, role, self._through_yaml(kind, words))
        self.api.call("create", "configmaps")
        os.makedirs(folder)
        self._die("after-configmap")
        job = {
            **vars(options),
            "kind": kind,
            "pod": self._apply(kind, pod),
            "pods": pods_of(name, kind, options.workers),
        }
        save(f"{folder}/job", job)
        start_operator(folder, job, options.config)
        self._die("after-job")
        if kind != "mpijob":
            self._patch_owners(kind)
        log("info", f"The Job {name} has been submitted successfully")

    def _tensorflow_role(self):
        """Unless a port is given, it looks through the whole cluster for a free one."""
        role = "chief_" if self.options.workers == 1 else "worker_"
        if not getattr(self.options, f"{role}port"):
            self.api.call("list", "pods", everywhere=True)
            self.api.call("list", "services", everywhere=True)
        return role

    def _through_yaml(self, kind, words):
        import yaml

        try:
            command = yaml.safe_load(CHARTS[kind].format(" ".join(words)))
        except yaml.YAMLError:
            command = [None]
        if not all(isinstance(word, str) for word in command):
            fail("error converting YAML to JSON")
        return command

    def _tensorboard_parts(self):
        return ["deployments.apps", "services"] if self.options.tensorboard else []

    def _apply(self, kind, pod):
        """This is kubectl's work. Its complaint goes to standard output, and the log has only its exit status."""
        try:
            for resource in [*self._tensorboard_parts(), f"{kind}s.kubeflow.org"]:
                self.api.call("get", resource, self.options.name)
                self.api.call("create", resource)
            return self.api.admit(pod)
        except ApiError as error:
            print(f"Error from server: error when creating the job: {error}")
            log("info", f"clean up the config map {self.options.name} because creating application failed.")
            return fail("exit status 1")

    def _patch_owners(self, kind):
        try:
            for resource in [*self._tensorboard_parts(), "configmaps"]:
                self.api.call("patch", resource, f"{self.options.name}-{kind}")
        except ApiError as error:
            log("warning", f"Failed to patch ownerReference {self.options.name} due to {error}`")
            fail(error)

    def _die(self, point):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{self.home}/die-{point}")
            os.kill(os.getpid(), 9)

    def _read(self, verb, kind, name=""):
        self.api.call(verb, f"{kind}s.kubeflow.org", name)
        jobs = [job for job in self.stored_jobs(kind) if name in ("", job["name"])]
        if jobs or verb == "list":
            self.api.call("list", "pods")
            if kind == "mpijob":
                self.api.call("list", "jobs.batch")
        if jobs and (verb, kind) == ("get", "mpijob"):
            self.api.call("list", "statefulsets.apps")
        return jobs

    def _find(self, complaint):
        try:
            found = [job for kind in self._enabled() for job in self._read("get", kind, self.options.words[0])]
        except ApiError as error:
            if "forbidden: User" not in str(error):
                raise
            where = self.options.namespace
            fail(f"the user has no privileges to get the training job in namespace {where},reason: {error}")
        if len(found) != 1:
            fail("there are more than 1 training jobs with the same name" if found else complaint)
        return found[0]

    def _describe(self, job):
        state, chief = self.state_of(job), next(iter(job["pods"]))
        pods = state["pods"]
        if job["kind"] == "mpijob" and pods.get(chief) == "Pending":
            del pods[chief]  # It does not exist yet.
        return {
            "name": job["name"],
            "namespace": job["namespace"],
            "trainer": job["kind"],
            "status": state["status"],
            "tensorboard": "http://127.0.0.1:30606" if job["tensorboard"] else "",
            "chiefName": chief if chief in pods else "",
            "instances": [{"name": pod, "status": word, "chief": pod == chief} for pod, word in pods.items()],
            "requestGPUs": job["gpus"] * job["workers"],
        }

    def list(self):
        """Only a lack of permission is an error. Any other fault makes the list shorter."""
        jobs = []
        for kind in self._enabled():
            try:
                jobs += self._read("list", kind)
            except ApiError as error:
                if "forbidden: User" in str(error):
                    fail(f"the user has no privileges to list the training jobs in namespace {self.options.namespace}")
        print(json.dumps([self._describe(job) for job in jobs], indent=4))

    def get(self):
        job = self._find(f"Not found training job {self.options.words[0]} in namespace {self.options.namespace}")
        print(json.dumps(self._describe(job), indent=4))

    def logs(self):
        options, job = self.options, self._find("training job not found")
        pod = options.instance or next(iter(job["pods"]))
        self.api.call("get", "pods", pod)
        self.print_log(pod, timestamps=options.timestamps, tail=options.tail, since=options.since)

    def delete(self):
        """If the job cannot be deleted, it warns, deletes the ConfigMap all the same, and then knows no such job."""
        kind = self.options.type
        for name in self.options.words:
            folder = f"{self.root}/{name}-{kind}"
            self.api.call("get", "configmaps", f"{name}-{kind}")
            if not os.path.exists(folder) or os.path.exists(f"{folder}/no-configmap"):
                log("error", f"The training job '{name}' does not exist,skip to delete it")
                return
            try:
                self.api.call("delete", f"{kind}s.kubeflow.org", name)
                self.remove(name, kind)
            except ApiError as error:
                log("warning", f"Failed to UninstallAppsWithAppInfoFile due to {error}")
                if os.path.exists(f"{folder}/job"):
                    save(f"{folder}/no-configmap", "")
                else:
                    self.remove(name, kind)


class Kubectl(Command):
    """For what only the stand-in knows. Any other command is the real kubectl's."""

    @staticmethod
    def parse(*words):
        parser = Parser(allow_abbrev=False)
        parser.add_argument("words", nargs="*")
        parser.add_argument("--namespace", default="default")
        parser.add_argument("--kubeconfig", dest="config", default=os.environ.get("KUBECONFIG"))
        for flag in ("selector", "output", "wait", "filename", "validate"):
            parser.add_argument(f"--{flag}")
        parser.add_argument("--tail", type=int)
        for flag in ("previous", "ignore-not-found", "minify"):
            parser.add_argument(f"--{flag}", action="store_true")
        return parser.parse_intermixed_args(words)

    def get(self):
        assert (self.options.words, self.options.output) == (["get", "pods"], "json")
        self.api.call("list", "pods")
        items = []
        for job in [job for kind in TRAINERS for job in self.stored_jobs(kind)]:
            labels = job["pod"]["metadata"]["labels"]
            if pairs(self.options.selector.split(",")).items() <= labels.items():
                state = self.state_of(job)
                for pod, ends in state["earlier_ends"].items():
                    last = {"terminated": ends[-1]} if ends else {}
                    status = {"containerStatuses": [{"name": "pytorch", "restartCount": len(ends), "lastState": last}]}
                    if pod in state["messages"]:
                        status.update(phase="Failed", reason="Evicted", message=state["messages"][pod])
                    items.append({"metadata": {"name": pod, "labels": labels}, "status": status})
        print(json.dumps({"apiVersion": "v1", "items": items, "kind": "List"}, indent=4))

    def logs(self):
        self.print_log(self.options.words[1], self.options.previous, tail=self.options.tail)

    def delete(self):
        _, resource, name = self.options.words
        kind = resource.removesuffix("s.kubeflow.org")
        self.api.call("delete", resource, name)
        if os.path.exists(f"{self.root}/{name}-{kind}/job"):
            self.remove(name, kind)
        elif not self.options.ignore_not_found:
            raise ApiError(f'{resource} "{name}" not found')

    def _run_the_real_one(self):
        server = self.cluster["server"]
        user = {"token": self.cluster.get("user_token") or server["token"]}
        namespace, name = self.cluster.get("namespace", ""), self.cluster.get("name", "first")
        config = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": name, "user": "u", "namespace": namespace}}],
            "clusters": [
                {"name": name, "cluster": {"server": server["url"], "certificate-authority": server["authority"]}}
            ],
            "users": [{"name": "u", "user": user}],
        }
        save(f"{self.home}/real-config", config)
        flags = [f"--kubeconfig={self.home}/real-config", f"--cache-dir={self.home}/cache"]
        os.execv(server["kubectl"], ["kubectl", *sys.argv[2:], *flags])

    create = config = _run_the_real_one


def main(program, verb, *words):
    try:
        getattr(Arena(parse(verb, *words)) if program == "arena" else Kubectl(Kubectl.parse(verb, *words)), verb)()
    except ApiError as error:
        if program != "arena":
            sys.exit(f"Error from server: {error}")
        fail(error)


if __name__ == "__main__":
    main(*sys.argv[1:])
