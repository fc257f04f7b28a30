"""A relay before the real API server, with the faults of a busy one. The server itself judges the credentials."""

import collections
import json
import random
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

import requests

# What the server's fairness filter, etcd and an expired page say.
WORDS = {
    429: "Too many requests, please try again later.",
    500: "etcdserver: leader changed",
    503: "the server is currently unable to handle the request",
    410: "The provided continue parameter is too old to display a consistent list result.",
}


class Relay(ThreadingHTTPServer):
    """`planned[method]` lists what the next such requests meet: a status, "lost" or "cut" for the reply, or None."""

    def __init__(self, cluster):
        super().__init__(("127.0.0.1", 0), Handler)
        self.cluster, self.url = cluster, f"http://127.0.0.1:{self.server_port}"
        self.planned, self.met = collections.defaultdict(list), collections.Counter()
        self.expired = set()  # Tokens.
        self.page, self._chance, self._rate = 0, random.Random(0), 0
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def make_noise(self, seed, rate, page):
        """A server may send fewer items than a page's limit."""
        self._chance, self._rate, self.page = random.Random(seed), rate, page

    def fault_for(self, method, query):
        fault = None
        if self.planned[method]:
            fault = self.planned[method].pop(0)
        elif self._chance.random() < self._rate:
            fault = 410 if "continue" in query else self._chance.choice([429, 429, 500, 503, "lost"])
        self.met[fault] += 1
        return fault


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        relay, url = self.server, urlsplit(self.path)
        body, query = self.rfile.read(int(self.headers.get("Content-Length", 0))), dict(parse_qsl(url.query))
        fault = relay.fault_for(self.command, query)
        if relay.page and "limit" in query:
            query["limit"] = relay.page
        if fault in WORDS:
            status, content = fault, json.dumps({"kind": "Status", "code": fault, "message": WORDS[fault]}).encode()
        elif isinstance(fault, int):
            status, content = fault, b"<html>"  # A proxy's.
        else:
            headers = {"Content-Type": "application/json"}
            if token := self.headers.get("Authorization", "").removeprefix("Bearer "):  # Or else it is anonymous.
                headers["Authorization"] = f"Bearer {'expired' if token in relay.expired else token}"
            address = f"{relay.cluster.server}{url.path}?{urlencode(query)}"
            how = {"verify": relay.cluster.authority, "timeout": 60}
            reply = requests.request(self.command, address, data=body, headers=headers, **how)
            status, content = reply.status_code, reply.content
        if fault != "lost":
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content[:20] if fault == "cut" else content)

    do_POST = do_DELETE = do_GET

    def log_message(self, *arguments):
        pass
