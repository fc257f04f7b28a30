"""A stand-in for Bohrium on loopback: both APIs, OSS and the access-key storage. It really runs each job.

It is written from what the platform's clients send and expect; there is no server specification.
"""

import base64
import contextlib
import hashlib
import io
import itertools
import json
import os
import random
import re
import shutil
import signal
import subprocess
import threading
import uuid
import zipfile
from collections import Counter
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.etree import ElementTree

import crcmod

EMAIL, PASSWORD, ACCESS_KEY, APP_KEY = "me@example.invalid", "pass word&7Q", "key+Zx81/acc", "app-Key-55"
PROJECT, BUCKET = 42, "jobs"
FAILED, PENDING, RUNNING, FINISHED, STOPPED, TERMINATING = -1, 0, 1, 2, 5, 6
SMALLEST_PART = 100 << 10
LARGEST_PAGE = 20
MACHINE_TYPES = {"c2_m4_cpu": "QUICK", "c4_m8_cpu": "QUICK", "c64_m256_cpu": "SLOW"}
COREUTILS = """
    base64 basename cat chmod chown cksum comm cp cut date dd df dirname du echo env expr false head id ln ls md5sum
    mkdir mkfifo mktemp mv nice nohup nproc od paste printf pwd readlink realpath rm rmdir seq sha256sum sleep sort
    split stat sync tail tee test timeout touch tr true truncate uname uniq wc grep sed
"""
crc64 = crcmod.mkCrcFun(0x142F0E1EBA9EA3693, initCrc=0, xorOut=2**64 - 1)


class Reply(Exception):
    """Returned or raised. With `cut`, the connection drops halfway through the body."""

    def __init__(self, status=200, body=b"", headers=None, cut=False):
        self.status, self.body, self.headers, self.cut = status, body, headers or {}, cut


def ok(data=None, code=0):
    return Reply(body=json.dumps({"code": code, "data": data}).encode())


def refusal(code, message, status=200):
    return Reply(status, json.dumps({"code": code, "error": {"msg": message}}).encode())


def catch_all(message):
    """The newer routes' one code for any trouble, which comes with HTTP 200."""
    error = {"title": "", "msg": message, "reference": ""}
    return Reply(body=json.dumps({"code": 148888, "error": error, "isShowMsg": True}).encode())


def oss_error(status, code, message=""):
    return Reply(status, f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode())


# Faults: each takes the request, and the function that serves it. None drops the connection.


def lose_request(request, serve):
    return None


def lose_reply(request, serve):
    serve()


def cut_reply(request, serve):
    reply = serve()
    reply.cut = True
    return reply


def throttle(request, serve):
    return Reply(429, b"slow down")


def damage(request, serve):
    request.body = bytes([request.body[0] ^ 1]) + request.body[1:]
    return serve()


def answer(reply):
    return lambda request, serve: reply


class Noise:
    """The ordinary troubles of a service, as a fault. Each route draws from a sequence of its own."""

    def __init__(self, platform, seed, rate):
        self._platform, self._seed, self._rate = platform, seed, rate
        self._draws = Counter()
        self.made = Counter()

    def __call__(self, request, serve):
        route = re.sub(r"\d+|program/.*", "", f"{request.method} {request.path}")
        self._draws[route] += 1
        chance = random.Random(f"{self._seed} {route} {self._draws[route]}")
        if chance.random() >= self._rate:
            return serve()
        troubles = [self._throttle, self._fail_after, self._expire, cut_reply]
        if request.path != "/openapi/v2/job/add":  # There, only the user can tell that nothing has started.
            troubles.append(self._fail_before)
        trouble = chance.choice(troubles)
        self.made[trouble.__name__] += 1
        return trouble(request, serve)

    def _throttle(self, request, serve):
        if request.path.startswith(f"/{BUCKET}/"):
            return oss_error(503, "UploadTrafficRateLimitExceeded", "Please reduce your upload request traffic.")
        return throttle(request, serve)

    def _fail_before(self, request, serve):
        if request.path.startswith(f"/{BUCKET}/"):
            return oss_error(500, "InternalError")
        return Reply(502, b"<html>Bad Gateway</html>")

    def _fail_after(self, request, serve):
        serve()
        self._platform.late_listings = 2
        return self._fail_before(request, serve)

    def _expire(self, request, serve):
        reply = serve()
        if request.path != "/account/login":
            self._platform.expire("jwt", "sts", "store", "url")
        return reply


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: object
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def line(self):
        return f"{self.method} {self.path} {' '.join(f'{key}={value}' for key, value in self.query.items())}"


@dataclass
class Job:
    id: int
    group: int
    name: str
    folder: Path
    body: dict = field(default_factory=dict)  # Empty while the id is only reserved.
    status: int = PENDING
    code: int = 0
    error: str = ""
    result: bytes | None = None
    process: subprocess.Popen | None = None
    fate: tuple | None = None  # Set from outside: its last status, and whether its files come back.
    synced: dict = field(default_factory=dict)  # The platform's last copy of `checkpointFiles`.
    reschedules: int = 0
    is_listed: bool = True


class Bohrium:
    def __init__(self, root):
        self.root = Path(root)
        self.jobs, self.objects, self.uploads = {}, {}, {}
        self.tokens = {kind: set() for kind in ("jwt", "ticket", "sts", "store", "url")}
        self.secrets = {PASSWORD, ACCESS_KEY, APP_KEY}  # All that it has ever issued.
        self.requests = []
        self.late_listings = 0  # So many listings show nothing.
        self.holding = False  # Jobs stay pending.
        self.projects = [PROJECT]
        self.may_delete = False  # Its clients only ever upload in parts, so no more can be counted on.
        self.bad_token_code = "2100"
        self._path = os.defpath
        self._faults, self._threads = [], []
        # A job has ids from two series. Nothing says which job/create gives, so here only job/add takes that one.
        self._reserved, self.reserved_ids = {}, itertools.count(1000)
        self._ids, self._lock = itertools.count(1001), threading.RLock()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.platform, self._server.handle_error = self, lambda *_: None  # Drivers get killed.
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    @property
    def environment(self):
        return {
            "DPDISPATCHER_LEBESGUE_API_HOST": f"{self.url}/",
            "DPDISPATCHER_LEBESGUE_ALI_STS_ENDPOINT": self.url,
            "DPDISPATCHER_LEBESGUE_ALI_STS_BUCKET_NAME": BUCKET,
            "DPDISPATCHER_LEBESGUE_ALI_OSS_BUCKET_URL": f"{self.url}/{BUCKET}/",
            "BOHRIUM_BASE_URL": self.url,
            "TIEFBLUE_BASE_URL": self.url,
        }

    def close(self):
        self._server.shutdown()
        self._server.server_close()
        for job in self.started:
            self._end(job, STOPPED, False, signal.SIGKILL)
        for thread in self._threads:
            thread.join()

    # For tests.

    @property
    def started(self):
        return [job for job in list(self.jobs.values()) if job.body]

    def inject(self, pattern, fault, times=1):
        """Apply a fault to the next requests whose line matches."""
        self._faults.append([pattern, fault, times])

    def make_noise(self, seed, rate):
        noise = Noise(self, seed, rate)
        self.inject("", noise, 10**9)
        return noise

    def use_bare_image(self, without=()):
        """Jobs find bash and coreutils, and nothing else."""
        folder = self.root / "image"
        folder.mkdir(parents=True)
        for name in {"bash", *COREUTILS.split()}.difference(without):
            (folder / name).symlink_to(shutil.which(name, path=os.defpath))
        self._path = str(folder)

    def mend(self):
        self._faults.clear()

    def seen(self, pattern):
        return [request for request in self.requests if re.search(pattern, request.line)]

    def issue(self, kind):
        token = f"{kind}-{uuid.uuid4().hex}"
        self.tokens[kind].add(token)
        self.secrets.add(token)
        return token

    def expire(self, *kinds):
        for kind in kinds:
            self.tokens[kind].clear()

    def sync(self, job):
        """What the platform does every `checkpointTime` minutes."""
        found = [path for pattern in job.body.get("checkpointFiles", ()) for path in job.folder.glob(pattern)]
        files = [each for path in found for each in (path, *path.rglob("*")) if each.is_file()]
        job.synced = {str(path.relative_to(job.folder)): path.read_bytes() for path in files}

    def reclaim(self, job, keep_files=True):
        """With no warning. The job starts again on a new node if its `maxRescheduleTimes` allows."""
        if job.reschedules < job.body.get("maxRescheduleTimes", 0):
            job.reschedules += 1
            self._end(job, PENDING, False, signal.SIGKILL)
        else:
            job.error = "The spot instance was reclaimed"
            self._end(job, FAILED, keep_files, signal.SIGKILL)

    def time_out(self, job):
        job.error = "The job exceeded its max run time"
        self._end(job, FAILED, True, signal.SIGKILL)

    def terminate(self, job, number=signal.SIGTERM):
        """The manual: its results are saved, and its status becomes "completed". It names no signal."""
        job.status = TERMINATING if job.process else FINISHED
        self._end(job, FINISHED, True, number)

    def delete(self, job, forget):
        """The manual: it becomes "failed", its results go, and it leaves the list. It may or may not have a detail."""
        job.status, job.is_listed = FAILED, False
        self._end(job, FAILED, False, signal.SIGKILL)
        if forget:
            self.inject(f"job/{job.id}[ /]", answer(catch_all("record not found")), 10**9)

    def release(self):
        with self._lock:
            self.holding = False
            for job in self.started:
                if job.status == PENDING:
                    self._start(job)

    # Serving.

    def handle(self, request):
        def serve():
            try:
                return self._route(request)
            except Reply as reply:
                return reply

        with self._lock:
            self.requests.append(request)
            for entry in self._faults:
                if entry[2] and re.search(entry[0], request.line):
                    entry[2] -= 1
                    return entry[1](request, serve)
            return serve()

    def _route(self, request):
        area, _, rest = request.path[1:].partition("/")
        if request.path == "/account/login":
            if request.json != {"email": EMAIL, "password": PASSWORD}:
                return refusal("2104", f"wrong password {request.json['password']}")
            return ok({"token": self.issue("jwt"), "user_id": 7}, "0000")
        if area in (BUCKET, "api", "files"):
            return {BUCKET: self._oss, "api": self._store, "files": self._file}[area](request, rest)
        self._authenticate(request, by_key=area == "openapi")
        routes = {
            r"GET /data/get_sts_token": self._sts,
            r"GET /(?:brm|openapi)/v1/project/list": self._projects,
            r"GET /bohrapi/v1/job/check_machine_type": self._machine_type,
            r"POST /(?:brm/v2|openapi/v2|openapi/v1/sandbox)/job/add": self._add,
            r"POST /openapi/v1(?:/sandbox)?/job/create": self._create,
            r"GET /(?:bohrapi/v2|openapi/v1)/job/list": self._list,
            r"GET /(?:brm|openapi)/v1(?:/sandbox)?/job/(\d+)": self._detail,
            r"GET /(?:brm|openapi)/v1(?:/sandbox)?/job/(\d+)/log": self._log,
            r"POST /(?:brm|openapi)/v1(?:/sandbox)?/job/(?:kill|terminate)/(\d+)": self._stop,
        }
        for pattern, serve in routes.items():
            if found := re.fullmatch(pattern, f"{request.method} {request.path}"):
                if found.groups() and int(found[1]) not in self.jobs:
                    return refusal("2300", "no data")
                return serve(request, *(self.jobs[int(each)] for each in found.groups()))
        return Reply(404, b"404 page not found")

    def _authenticate(self, request, by_key):
        given = request.headers.get("Authorization", "")
        if by_key:
            if (given, request.query.get("accessKey")) != (f"Bearer {ACCESS_KEY}", ACCESS_KEY):
                raise refusal(2000, f"AccessKey Invalid! {request.query.get('accessKey')}")
        elif ticket := request.headers.get("Brm-Ticket"):
            if ticket not in self.tokens["ticket"]:
                raise Reply(401)
        elif given.removeprefix("jwt ") not in self.tokens["jwt"]:
            raise refusal(self.bad_token_code, f"cannot use {given}")

    def _sts(self, request):
        return ok({name: self.issue("sts") for name in ("AccessKeyId", "AccessKeySecret", "SecurityToken")}, "0000")

    def _projects(self, request):
        return ok({"items": [{"id": each, "name": f"project {each}"} for each in self.projects]})

    def _machine_type(self, request):
        kind = MACHINE_TYPES.get(request.query["machineType"], "NULL")
        return ok({"type": kind, "msg": {"QUICK": "", "SLOW": "few are free", "NULL": "there are none"}[kind]})

    def _new_job(self, name, group):
        if group and group not in {job.group for job in self.jobs.values()}:
            raise refusal("2101", "no such job group")
        number = next(self._ids)
        self.jobs[number] = Job(number, group or next(self._ids), name, self.root / str(number))
        return self.jobs[number]

    def _create(self, request):
        if request.json["projectId"] not in self.projects:
            return refusal("2103", "no permission for this project")
        job = self._new_job(request.json["name"], request.json["bohrGroupId"])
        self._reserved[number := next(self.reserved_ids)] = job
        return ok(
            {"jobId": number, "jobGroupId": job.group, "storePath": f"in/{number}/", "token": self.issue("store")}
        )

    def _add(self, request):
        body = request.json
        for key in ("jobType", "ossPath", "projectId", "scassType", "cmd", "imageName"):
            if not body.get(key):
                return refusal("2101", f"{key} is required")
        for key in ("ossPath", "logFiles", "outFiles", "checkpointFiles"):  # As bohrium-sdk types them.
            if not isinstance(body.get(key, []), list):
                return refusal("2101", f"{key} is not a list")
        if body["projectId"] not in self.projects:
            return refusal("2103", "no permission for this project")
        if any(self._key(each) not in self.objects for each in body["ossPath"]):
            return refusal("2101", "no such input file")
        reserved = self._reserved[body["jobId"]] if request.path.startswith("/openapi") else None
        # Nothing says that the platform refuses a repeat, so here it makes a second job.
        job = reserved if reserved and not reserved.body else self._new_job("", body.get("jobGroupId"))
        job.body, job.name = body, body["jobName"]
        if not self.holding:
            self._start(job)
        return ok({"jobId": job.id, "jobGroupId": job.group})

    def _key(self, url):
        return url.removeprefix(f"{self.url}/{BUCKET}/")

    def _list(self, request):
        group, page = int(request.query.get("groupId", 0)), int(request.query["page"])
        size = min(int(request.query["pageSize"]), LARGEST_PAGE)
        jobs = [job for job in reversed(self.jobs.values()) if group in (0, job.group) and not self.late_listings]
        jobs = [job for job in jobs if job.is_listed]
        self.late_listings = max(0, self.late_listings - 1)
        items = [{"id": job.id, "jobName": job.name, "jobGroupId": job.group, "status": job.status} for job in jobs]
        return ok({"items": items[(page - 1) * size : page * size], "total": len(items), "pageSize": size})

    def _detail(self, request, job):
        url = "" if job.result is None else self._signed(job, "out.zip")
        fields = {"id": job.id, "jobName": job.name, "status": job.status, "exitCode": job.code}
        return ok({**fields, "cmd": job.body.get("cmd", ""), "resultUrl": url, "errorInfo": job.error})

    def _signed(self, job, name):
        token = next(iter(self.tokens["url"]), None) or self.issue("url")
        return f"{self.url}/files/{job.id}/{name}?token={token}"

    def _log(self, request, job):
        if request.path.startswith("/openapi"):
            path = job.folder / request.query["logFile"]
            lines = path.read_text(errors="replace").splitlines(keepends=True) if path.exists() else []
            return ok({"log": "".join(lines[-int(request.query["pageSize"]) :])})
        files = [path for pattern in job.body["logFiles"] for path in sorted(job.folder.glob(pattern))]
        listed = [
            {"url": self._signed(job, each.relative_to(job.folder)), "size": each.stat().st_size} for each in files
        ]
        return ok({"logFiles": listed[: int(request.query["pageSize"])]})

    def _file(self, request, rest):
        if request.query.get("token") not in self.tokens["url"]:
            return Reply(403)
        number, _, name = rest.partition("/")
        job = self.jobs[int(number)]
        data = job.result if name == "out.zip" else (job.folder / name).read_bytes()
        if "Range" not in request.headers:
            return Reply(body=data)
        start = int(request.headers["Range"].removeprefix("bytes=").rstrip("-"))
        if start >= len(data):
            return Reply(416)
        return Reply(206, data[start:], {"Content-Range": f"bytes {start}-{len(data) - 1}/{len(data)}"})

    def _stop(self, request, job):
        gentle = "/terminate/" in request.path
        if job.status in (FAILED, FINISHED, STOPPED) or (gentle and job.status != RUNNING):
            return refusal("2200", "the job's status does not allow this")
        if gentle:
            self.terminate(job)
        else:
            job.status = TERMINATING if job.process else STOPPED
            self._end(job, STOPPED, False, signal.SIGKILL)
        return ok()

    def _oss(self, request, key):
        key_id = request.headers.get("Authorization", "").removeprefix("OSS ").partition(":")[0]
        token = request.headers.get("x-oss-security-token")
        if not {key_id, token} <= self.tokens["sts"]:
            return oss_error(403, "SecurityTokenExpired", f"The token {token} has expired")
        if "uploads" in request.query:
            return Reply(body=f"<Result><UploadId>{self._begin_upload()}</UploadId></Result>".encode())
        if "uploadId" in request.query and request.method in ("PUT", "POST"):
            return self._oss_multipart(request, key)
        if request.method == "DELETE" and self.may_delete:
            self.objects.pop(key, None)
            return Reply(204)
        return oss_error(403, "AccessDenied", "Access denied by authorizer's policy.")

    def _begin_upload(self):
        self.uploads[name := uuid.uuid4().hex] = {}
        return name

    def _oss_multipart(self, request, key):
        parts = self.uploads.get(request.query["uploadId"])
        if parts is None:
            return oss_error(404, "NoSuchUpload")
        if request.method == "PUT":
            parts[int(request.query["partNumber"])] = request.body
            return _stored(request.body)
        chosen = []
        for each in ElementTree.fromstring(request.body):
            chosen.append(parts.get(int(each.findtext("PartNumber")), b""))
            if each.findtext("ETag") != _etag(chosen[-1]):
                return oss_error(400, "InvalidPart")
        if any(len(part) < SMALLEST_PART for part in chosen[:-1]):
            return oss_error(400, "EntityTooSmall")
        del self.uploads[request.query["uploadId"]]
        self.objects[key] = b"".join(chosen)
        return _stored(self.objects[key])

    def _store(self, request, route):
        if request.headers.get("Authorization", "").removeprefix("Bearer ") not in self.tokens["store"]:
            return refusal(401, "token expired", 401)
        encoded = request.headers.get("X-Storage-Param")
        given = json.loads(base64.b64decode(encoded)) if encoded else request.json
        if route == "upload/multipart/init":
            return ok({"initialKey": self._begin_upload()})
        if "initialKey" in given and given["initialKey"] not in self.uploads:
            return refusal(400, "no such upload", 400)
        if route == "upload/binary":
            self.objects[given["path"]] = request.body
        elif route == "upload/multipart/upload" and given["partSize"] == len(request.body):
            self.uploads[given["initialKey"]][f"part{given['number']}"] = request.body
            return ok({"partString": f"part{given['number']}"})
        elif route == "upload/multipart/complete":
            parts = self.uploads.pop(given["initialKey"])
            self.objects[given["path"]] = b"".join(parts[name] for name in given["partString"])
        else:
            return refusal(400, "bad request")
        return ok()

    # Running jobs.

    def _start(self, job):
        job.folder.mkdir(parents=True)
        for url in job.body["ossPath"]:
            zipfile.ZipFile(io.BytesIO(self.objects[self._key(url)])).extractall(job.folder)  # Drops file modes.
        for name, data in job.synced.items():
            (job.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (job.folder / name).write_bytes(data)
        with (job.folder / "STDOUTERR").open("wb") as output:
            job.process = subprocess.Popen(
                ["/bin/sh", "-c", f"exec {job.body['cmd']}"],
                cwd=job.folder,
                env={"PATH": self._path, "HOME": str(job.folder), "TMPDIR": str(self.root)},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        job.status = RUNNING
        self._threads.append(threading.Thread(target=self._see_out, args=(job,)))
        self._threads[-1].start()

    def _end(self, job, status, keep_files, number):
        job.fate = (status, keep_files)
        if job.process and job.process.returncode is None:
            # A node that goes takes every process with it, in whatever group.
            for pid in _session(job.process.pid) if number == signal.SIGKILL else [job.process.pid]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)

    def _see_out(self, job):
        code = job.process.wait()
        status, keep_files = job.fate or (FAILED if code else FINISHED, True)
        if status == PENDING:
            with self._lock:
                job.fate = None
                job.folder = self.root / f"{job.id}.{job.reschedules}"
                self._start(job)
            return
        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w") as archive:
            for name in job.body["outFiles"]:
                for path in [job.folder / name, *(job.folder / name).rglob("*")]:
                    if path.exists():
                        archive.write(path, path.relative_to(job.folder))
        with self._lock:
            job.result = packed.getvalue() if keep_files else None
            job.status, job.code = status, code if code >= 0 else 128 - code


def _session(leader):
    members = [leader]
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.getsid(int(path.name)) == leader:
                members.append(int(path.name))
    return members


def _etag(data):
    return f'"{hashlib.md5(data).hexdigest()}"'


def _stored(data):
    return Reply(headers={"ETag": _etag(data), "x-oss-hash-crc64ecma": str(crc64(data))})


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        url, size = urlsplit(self.path), int(self.headers.get("Content-Length", 0))
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        request = Request(self.command, unquote(url.path), query, self.headers, self.rfile.read(size))
        reply = self.server.platform.handle(request) if len(request.body) == size else None
        self.close_connection = reply is None or reply.cut
        if reply is not None:
            self.send_response(reply.status)
            for name, value in {"Content-Length": len(reply.body), **reply.headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(reply.body[: len(reply.body) // 2] if reply.cut else reply.body)

    do_GET = do_POST = do_PUT = do_DELETE = serve

    def log_message(self, *arguments):
        pass
