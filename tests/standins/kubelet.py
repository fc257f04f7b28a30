"""A namespace with one node in the real control plane, and a stand-in kubelet that runs the node's pods."""

import base64
import contextlib
import json
import os
import re
import ssl
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import requests
import yaml

from tests.standins import pod_process
from tests.support.waiting import until

IMAGE = "example.test/science:1"
# The kubelet's words for a pod that has outgrown a limit of its own.
OVER_ITS_LIMIT = (
    "Pod ephemeral local storage usage exceeds the total limit of containers 1Gi. ",
    'Container task exceeded its local ephemeral storage limit "1Gi". ',
    'Usage of EmptyDir volume "scratch" exceeds the limit "1Gi". ',
)
RBAC = "/apis/rbac.authorization.k8s.io/v1"
MERGE = {"Content-Type": "application/strategic-merge-patch+json"}


def server_in(kubeconfig):
    config = yaml.safe_load(Path(kubeconfig).read_text())
    cluster, user = config["clusters"][0]["cluster"], config["users"][0]["user"]
    return {"url": cluster["server"], "authority": cluster["certificate-authority"], "token": user["token"]}


class Cluster:
    """`name` is that of the namespace and of its node."""

    def __init__(self, kubeconfig, sandbox):
        self.kubeconfig, self.sandbox, self.name = kubeconfig, Path(sandbox), f"test-{os.urandom(5).hex()}"
        self.server, self.authority, self.token = server_in(kubeconfig).values()
        self._grants = []
        self.pull_seconds = 0
        self.grace_speed = 1  # How much faster than real time a grace period passes.
        self.core, self.batch = f"/api/v1/namespaces/{self.name}", f"/apis/batch/v1/namespaces/{self.name}"
        self._session = requests.Session()
        self._session.trust_env, self._session.verify = False, self.authority
        self._session.headers["Authorization"] = f"Bearer {self.token}"
        self.workers, self._closing = {}, False
        self._logs = self._serve_logs()
        own = {"pool": self.name}
        pinned = {"scheduler.alpha.kubernetes.io/node-selector": f"pool={self.name}"}
        self.call("POST", "/api/v1/namespaces", {"metadata": {"name": self.name, "annotations": pinned}})
        room = {"cpu": "64", "memory": "256Gi", "pods": "500", "nvidia.com/gpu": "4"}
        status = {
            "capacity": room,
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": self._logs.server_port}},
        }
        self.call("POST", "/api/v1/nodes", {"metadata": {"name": self.name, "labels": own}, "status": status})
        until(lambda: self.items("serviceaccounts"))
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def call(self, method, path, body=None, **query):
        """The reply, or None if there is no such object."""
        headers = MERGE if method == "PATCH" else {}
        if body:
            query["fieldValidation"] = "Strict"
        reply = self._session.request(method, self.server + path, json=body, params=query, headers=headers, timeout=60)
        assert reply.ok or reply.status_code == 404, reply.text
        return reply.json() if reply.ok else None

    def items(self, kind):
        return self.call("GET", f"{self.batch if kind == 'jobs' else self.core}/{kind}")["items"]

    def create(self, kind, name, **fields):
        return self.call("POST", f"{self.core}/{kind}", {"metadata": {"name": name}, **fields})

    def change_node(self, **patch):
        self.call("PATCH", f"/api/v1/nodes/{self.name}", patch)

    def add_claim(self, name, folder):
        volume = f"{self.name}-{name}"
        size, modes = {"storage": "1Gi"}, ["ReadWriteMany"]
        spec = {"capacity": size, "accessModes": modes, "hostPath": {"path": str(folder)}}
        self.call("POST", "/api/v1/persistentvolumes", {"metadata": {"name": volume}, "spec": spec})
        about = {"name": name, "annotations": {"pv.kubernetes.io/bind-completed": "yes"}}
        spec = {"accessModes": modes, "resources": {"requests": size}, "volumeName": volume}
        self.create("persistentvolumeclaims", name, metadata=about, spec=spec)

    def account(self, roles):
        """The token of a new service account that has these Roles and ClusterRoles, and no others."""
        name = f"{self.name}-{os.urandom(3).hex()}"
        self.create("serviceaccounts", name)
        subject = {"kind": "ServiceAccount", "name": name, "namespace": self.name}
        for number, role in enumerate(roles):
            kind, about = role["kind"], {"name": f"{name}-{number}"}
            root = RBAC if kind == "ClusterRole" else f"{RBAC}/namespaces/{self.name}"
            binding = {"metadata": about, "roleRef": {"kind": kind, **about}, "subjects": [subject]}
            self.call("POST", f"{root}/{kind.lower()}s", {**role, "metadata": about})
            self.call("POST", f"{root}/{kind.lower()}bindings", binding)
            self._grants += [f"{root}/{kind.lower()}{each}/{about['name']}" for each in ("s", "bindings")]
            until(lambda: self._allows(name, role["rules"][0]))  # noqa: B023
        return self.call("POST", f"{self.core}/serviceaccounts/{name}/token", {"spec": {}})["status"]["token"]

    def _allows(self, account, rule):
        resource, _, part = rule["resources"][0].partition("/")
        what = {"group": rule["apiGroups"][0], "resource": resource, "subresource": part, "verb": rule["verbs"][0]}
        user = f"system:serviceaccount:{self.name}:{account}"
        review = {"spec": {"user": user, "resourceAttributes": {**what, "namespace": self.name}}}
        return self.call("POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", review)["status"]["allowed"]

    def close(self):
        self._closing = True
        for path in self._grants:
            self.call("DELETE", path)
        self.call("DELETE", f"{self.batch}/jobs", propagationPolicy="Background")
        self.call("DELETE", f"/api/v1/nodes/{self.name}")
        for worker in list(self.workers.values()):
            worker.kill(None)
            worker.join()
        # The watch ends at its next event, so make sure of one.
        self.create("pods", "last", spec={"nodeName": self.name, "containers": [{"name": "none", "image": IMAGE}]})
        self._watcher.join()
        self.call("DELETE", f"{self.core}/pods", gracePeriodSeconds=0)
        self._logs.shutdown()
        self._logs.server_close()
        self._session.close()

    def _watch(self):
        # From any version: with this etcd, a quiet server cannot tell that its cache is up to date.
        query = {"watch": "true", "resourceVersion": "0", "fieldSelector": f"spec.nodeName={self.name}"}
        with self._session.get(f"{self.server}{self.core}/pods", params=query, stream=True) as stream:
            for line in stream.iter_lines(chunk_size=None):
                if self._closing:
                    return
                event = json.loads(line)
                pod, name = event["object"], event["object"]["metadata"]["name"]
                if name not in self.workers:
                    worker = PodWorker(self, pod)
                    worker.start()
                    self.workers[name] = worker
                leaving = event["type"] == "DELETED" or "deletionTimestamp" in pod["metadata"]
                if leaving and not self.workers[name].cut_off:
                    self.workers[name].deleted.set()

    def _serve_logs(self):
        cluster = self

        class Logs(BaseHTTPRequestHandler):
            def do_GET(self):
                url = urlsplit(self.path)
                query, worker = dict(parse_qsl(url.query)), cluster.workers.get(url.path.split("/")[3])
                status, body = 400, b"the container is waiting to start"
                if worker and worker.container:
                    numbers = [int(query.get(key, 0)) for key in ("tailLines", "sinceSeconds")]
                    status, body = 200, pod_process.read_log(worker.container.log, "timestamps" in query, *numbers)
                self.send_response(status)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *arguments):
                pass

        server = ThreadingHTTPServer(("127.0.0.1", 0), Logs)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(self.authority, Path(self.authority).with_suffix(".key"))
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        return server


class PodWorker(threading.Thread):
    def __init__(self, cluster, pod):
        super().__init__(daemon=True)
        self.cluster, self.pod, self.container = cluster, pod, None
        self.path, self.spec = f"{cluster.core}/pods/{pod['metadata']['name']}", pod["spec"]["containers"][0]
        self.deleted = threading.Event()
        self.cut_off = False  # Its node no longer hears from the API server.
        self._killed, self._status, self._reason = False, {}, None

    def kill(self, reason, /, **status):
        """End the container at once, with the reason that the runtime gives and more of the pod's status."""
        self._reason, self._status, self._killed = reason, status, True

    def run(self):
        if waiting := self._obstacle():
            self._report("Pending", {"waiting": waiting})
        else:
            self._run_container()
        while not self.deleted.wait(0.1):
            if self.cluster._closing:
                return
        if waiting:
            self._report("Failed", {"waiting": waiting})
        self.cluster.call("DELETE", self.path, gracePeriodSeconds=0)

    def _obstacle(self):
        image = self.spec["image"]
        if re.search("[A-Z]", image.partition(":")[0]):
            return {"reason": "InvalidImageName", "message": f'"{image}": repository name must be lowercase'}
        if image != IMAGE:
            return {"reason": "ImagePullBackOff", "message": f'Back-off pulling image "{image}"'}
        return None

    def _run_container(self):
        cluster, spec, name = self.cluster, self.pod["spec"], self.pod["metadata"]["name"]
        claims = {each["name"]: each.get("persistentVolumeClaim") for each in spec.get("volumes", [])}
        for each in self.spec.get("volumeMounts", []):
            if claim := claims[each["name"]]:
                bound = cluster.call("GET", f"{cluster.core}/persistentvolumeclaims/{claim['claimName']}")
                volume = cluster.call("GET", f"/api/v1/persistentvolumes/{bound['spec']['volumeName']}")
                pod_process.mount(volume["spec"]["hostPath"]["path"], each["mountPath"], cluster.sandbox)
        deadline, kill_at = time.monotonic() + spec.get("activeDeadlineSeconds", 1e9), None
        time.sleep(cluster.pull_seconds)  # The deadline counts from before the pull.
        command, variables = self.spec["command"] + self.spec.get("args", []), self._variables()
        container = self.container = pod_process.Container(name, command, variables, cluster.sandbox / "pods" / name)
        self._report("Running", {"running": {}})
        while (code := container.wait(0.05)) is None:
            now = time.monotonic()
            if kill_at is None and (self.deleted.is_set() or now > deadline):
                if now > deadline:
                    self._status = {"reason": "DeadlineExceeded", "message": "Pod was active for too long"}
                kill_at = now + spec["terminationGracePeriodSeconds"] / cluster.grace_speed
                container.terminate()
            if self._killed or (kill_at and now > kill_at):
                container.kill()
        end = {"exitCode": code, "reason": self._reason or ("Error" if code else "Completed")}
        self._report("Failed" if code or self._status else "Succeeded", {"terminated": end}, **self._status)

    def _variables(self):
        variables = {}
        for each in self.spec.get("envFrom", []):
            secret = self.cluster.call("GET", f"{self.cluster.core}/secrets/{each['secretRef']['name']}")
            variables.update({key: base64.b64decode(value).decode() for key, value in secret["data"].items()})
        for each in self.spec.get("env", []):
            value = each.get("value", "")
            with contextlib.suppress(KeyError):
                field, key = re.fullmatch(
                    r"metadata\.(\w+)(?:\['(.*)'\])?", each["valueFrom"]["fieldRef"]["fieldPath"]
                ).groups()
                value = self.pod["metadata"][field][key] if key else self.pod["metadata"][field]
            variables[each["name"]] = value
        return variables

    def _report(self, phase, state, **more):
        own = {"name": self.spec["name"], "image": self.spec["image"], "state": state, "ready": phase == "Running"}
        self.cluster.call(
            "PATCH", f"{self.path}/status", {"status": {"phase": phase, "containerStatuses": [own], **more}}
        )
