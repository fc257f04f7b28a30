"""In front of the real store, what only S3 itself has: its noise, and what a bucket may demand of a request."""

import http.client
import random
import re
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support import s3

_ERRORS = {500: "InternalError", 503: "SlowDown", 403: "AccessDenied"}
ENCRYPTION = "x-amz-server-side-encryption"
KMS_KEY = f"{ENCRYPTION}-aws-kms-key-id"
_DENIED_BY_POLICY = "User is not authorized to perform: s3:PutObject with an explicit deny in a resource-based policy"
_NO_CHECKSUM = "Content-MD5 OR x-amz-checksum- HTTP header is required for Put requests with Object Lock parameters"


class Front:
    def __init__(self, noise=0):
        self.noise = noise  # The share of requests that fail.
        self.denies = lambda method, path: False
        self.before = lambda method, path: None
        self.encryption = {}  # The headers without which the bucket's policy denies a new object.
        self.has_object_lock = self.requester_pays = False
        self.requests, self.failures = Counter(), 0  # The first by method and path.
        self._random, self._lock = random.Random(0), threading.Lock()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.front = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def fault_for(self, method, path):
        self.before(method, path)
        with self._lock:
            self.requests[method, path] += 1
            if self.denies(method, path):
                return 403, _ERRORS[403], "No"
            if self._random.random() >= self.noise:
                return None
            self.failures += 1
            status = self._random.choice([500, 503])
            return status, _ERRORS[status], "No"

    def refusal_of(self, method, path, headers):
        makes_an_object = (method == "PUT" and "?" not in path) or (method == "POST" and "?uploads" in path)
        has_content = method == "PUT" and "x-amz-copy-source" not in headers
        if {name for name in headers if re.match("x-amz-|content-md5", name)} - set(_signed_names(headers)):
            return 403, "AccessDenied", "There were headers present in the request which were not signed"
        if self.requester_pays and headers.get("x-amz-request-payer") != "requester":
            return 403, "AccessDenied", "Access Denied"
        if makes_an_object and not self.encryption.items() <= headers.items():
            return 403, "AccessDenied", _DENIED_BY_POLICY
        if ENCRYPTION in headers and not makes_an_object:
            return 400, "InvalidArgument", f"{ENCRYPTION} header is not supported for this operation."
        if (
            self.has_object_lock
            and has_content
            and not any(re.match("content-md5|x-amz-checksum-", n) for n in headers)
        ):
            return 400, "InvalidRequest", _NO_CHECKSUM
        if ENCRYPTION in headers and headers["authorization"] != _signed(method, path, headers)["authorization"]:
            return 403, "SignatureDoesNotMatch", "The request signature we calculated does not match."
        return None


def _signed_names(headers):
    return re.search(r"SignedHeaders=([^,]+)", headers["authorization"])[1].split(";")


def _signed(method, path, headers):
    """The headers with the signature that botocore gives those of them that are to be signed."""
    from botocore.auth import S3SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    covered = {name: headers[name] for name in _signed_names(headers) if name in headers}
    request = AWSRequest(method, f"http://{headers['host']}{path}", covered)
    request.context["timestamp"] = headers["x-amz-date"]
    signer = S3SigV4Auth(Credentials(*s3.KEYS.values()), "s3", "us-east-1")
    signature = signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request)
    words = re.sub("SignedHeaders=[^,]+", f"SignedHeaders={';'.join(sorted(covered))}", headers["authorization"])
    return {**headers, "authorization": re.sub(r"Signature=\w+", f"Signature={signature}", words)}


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, address):
        pass  # Clients get killed.


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        front, body = self.server.front, self.rfile.read(int(self.headers["Content-Length"] or 0))
        given = {name.lower(): value for name, value in self.headers.items() if name != "Expect"}
        if error := front.fault_for(self.command, self.path) or front.refusal_of(self.command, self.path, given):
            status, code, words = error
            headers, reply = {}, f"<Error><Code>{code}</Code><Message>{words}</Message></Error>".encode()
        else:
            status, headers, reply = self._pass_on(given, body)
        headers.pop("Transfer-Encoding", None)
        self.send_response_only(status)
        for name, value in {"Content-Length": len(reply), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else reply)

    def _pass_on(self, headers, body):
        if ENCRYPTION in headers:  # A MinIO without a key service would refuse them.
            rest = {name: value for name, value in headers.items() if name not in (ENCRYPTION, KMS_KEY)}
            headers = _signed(self.command, self.path, rest)
        store = http.client.HTTPConnection(s3.endpoint().removeprefix("http://"))
        store.request(self.command, self.path, body, headers)
        response = store.getresponse()
        answer = response.status, dict(response.getheaders()), response.read()
        store.close()
        return answer

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def log_message(self, *arguments):
        pass
