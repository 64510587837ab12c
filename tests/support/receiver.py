"""A receiver of webhooks on loopback."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from tests.support.waiting import until

SECRET = "whsec_" + "c2VjcmV0IGZvciB0ZXN0cyBvbmx5ISEh"
WEBHOOKS = {"webhook_hosts": "127.0.0.1", "webhook_secret": SECRET}


class Call(NamedTuple):
    path: str
    headers: dict
    body: bytes
    at: float

    @property
    def event(self):
        return json.loads(self.body)

    @property
    def subject(self):
        return self.event["data"]["id"]


class Receiver(ThreadingHTTPServer):
    """`answer` takes a call, and gives a status or a status and headers. It may block."""

    request_queue_size = 256

    def __init__(self, answer=lambda call: 204):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer = answer
        self.calls = []
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.released = threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def hang(self, call):
        """An `answer` that comes only as the receiver closes."""
        self.released.wait()
        return 503

    def await_calls(self, count, seconds=30):
        until(lambda: len(self.calls) >= count, seconds, f"{count} webhooks")
        return self.calls

    def handle_error(self, request, client_address):
        """A sender that was killed has closed its connection."""

    def __exit__(self, *_):
        self.released.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        call = Call(self.path, dict(self.headers), body, time.monotonic())
        self.server.calls.append(call)
        answer = self.server.answer(call)
        status, headers = answer if isinstance(answer, tuple) else (answer, {})
        self.send_response(status)
        for name, value in {**headers, "Content-Length": "0"}.items():
            self.send_header(name, value)
        self.end_headers()

    do_GET = do_POST

    def log_message(self, *_):
        pass
