"""gcp-storage-emulator's routes and storage, behind a front that adds what it lacks.

That is: concurrent connections, create-if-absent, generations and checksums on ranged reads, status 416,
pages, empty uploads, Requester Pays, and (on demand) versioning, a bucket without soft delete, and the limit of one
write a second to an object.
"""

import io
import json
import logging
import re
import time
from types import SimpleNamespace
from urllib.parse import unquote

from gcp_storage_emulator import server
from gcp_storage_emulator.handlers import buckets
from gcp_storage_emulator.storage import Storage

from tests.standins.google_http import Refusal, Reply, Service, page

logging.getLogger("gcp_storage_emulator").setLevel(logging.CRITICAL)  # It logs each absent key as an error.


class _Memory(Storage):
    def _write_config_to_file(self):
        """Nothing reads it back, and writing it after each change takes quadratic time."""


class _Request(server.Request):
    @property
    def data(self):
        return super().data or b""


class _Response(server.Response):
    def reply(self):
        body = self._content.encode() if isinstance(self._content, str) else self._content
        return Reply(int(self.status), body, self._headers)


class CloudStorage(Service):
    def __init__(self, bucket):
        self.bucket, self.storage = bucket, _Memory(use_memory_fs=True)
        buckets.create_bucket(bucket, self.storage)
        self.payer = None  # The project that requests must name.
        self.page_size = 1000
        self.write_gap = 0
        self.soft_delete, self.versioning = True, False  # As in a new bucket.
        self.noncurrent = {}  # By name and generation.
        self._written = {}
        super().__init__()

    @property
    def objects(self):
        return self.storage.objects.get(self.bucket, {})

    def answer(self, request):
        before = dict(self.objects) if self.versioning else {}
        reply = self._route(request)
        for name, old in before.items():
            if self.objects.get(name, {}).get("generation") != old["generation"]:
                self.noncurrent[name, old["generation"]] = {**old, "timeDeleted": "2026-01-01T00:00:00.000Z"}
        return reply

    def _route(self, request):
        if request.route.startswith("/batch/"):
            payers = set(re.findall(r"userProject=([\w-]+)", request.body.decode()))
            if request.body.count(b"DELETE ") > 100:
                raise Refusal(400, "A batch holds at most 100 calls.")
        else:
            payers = {request.query.get("userProject"), request.headers.get("x-goog-user-project")}
        if self.payer and self.payer not in payers:
            raise Refusal(400, "Bucket is a requester pays bucket but no user project provided.")
        for pattern, handlers in server.HANDLERS:
            if match := re.fullmatch(pattern, request.route):
                return self._pass_on(request, match, handlers[request.command])
        raise Refusal(404, "Not Found")

    def _pass_on(self, request, match, handler):
        view = SimpleNamespace(**{**vars(request), "rfile": io.BytesIO(request.body)})
        inner, response = _Request(view, request.command), _Response(None)
        inner.set_match(match)
        name = unquote(match.groupdict().get("object_id", ""))
        if handler.__name__ == "insert":
            name = request.query.get("name") or inner.data.get("meta", inner.data)["name"]
        known = self.objects.get(name)
        if request.command == "DELETE" and self.noncurrent.pop((name, request.query.get("generation")), None):
            return Reply(204)
        if request.query.get("softDeleted") and not self.soft_delete:
            raise Refusal(400, "Soft delete policy is required to list soft-deleted versions")
        if handler.__name__ in ("insert", "xml_upload"):
            self._check_write(request, name, known)
        if known and request.query.get("ifSourceGenerationMatch", known["generation"]) != known["generation"]:
            raise Refusal(412, "At least one of the pre-conditions you specified did not hold.")
        if known and request.query.get("generation", known["generation"]) != known["generation"]:
            raise Refusal(404, f"No such object: {name}")
        if match.groupdict().get("bucket_name", self.bucket) != self.bucket:
            raise Refusal(404, "The specified bucket does not exist.")
        handler(inner, response, self.storage)
        reply = response.reply()
        if reply.status == 404:
            raise Refusal(404, f"No such object: {name}")
        if handler.__name__ == "download":
            if reply.status == 206 and not reply.body:
                raise Refusal(416, "The requested range cannot be satisfied.")
            reply.headers["X-Goog-Generation"] = known["generation"]
            reply.headers["X-Goog-Hash"] = f"crc32c={known['crc32c']},md5={known['md5Hash']}"
        if handler.__name__ == "ls":
            items, prefix = json.loads(reply.body)["items"], request.query.get("prefix", "")
            if request.query.get("versions"):
                items += [each for each in self.noncurrent.values() if each["name"].startswith(prefix)]
            items, more = page(items, request.query.get("pageToken"), self.page_size)
            return Reply.json({"items": items, **more})
        return reply

    def _check_write(self, request, name, known):
        wanted = request.query.get("ifGenerationMatch", request.headers.get("x-goog-if-generation-match"))
        if wanted is not None and wanted != (known["generation"] if known else "0"):
            raise Refusal(412, "At least one of the pre-conditions you specified did not hold.")
        if not 0 < len(name.encode()) <= 1024 or re.search("[\r\n]", name):
            raise Refusal(400, "The specified object name is not valid.")
        if name in self._written and time.monotonic() - self._written[name] < self.write_gap:
            raise Refusal(429, f"The object {name} exceeded the rate limit for object mutation operations.")
        self._written[name] = time.monotonic()
