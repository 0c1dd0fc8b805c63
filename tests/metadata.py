"""A mock of the clouds' metadata servers, on loopback."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

QUESTIONS = {
    "/latest/meta-data/spot/instance-action": ("X-aws-ec2-metadata-token", "secret"),
    "/computeMetadata/v1/instance/preempted": ("Metadata-Flavor", "Google"),
}


class Handler(BaseHTTPRequestHandler):
    def do_PUT(self):
        proper = self.path == "/latest/api/token" and self.headers["X-aws-ec2-metadata-token-ttl-seconds"]
        self.answer(*((200, "secret") if proper else (400, "")))

    def do_GET(self):
        header, value = QUESTIONS[self.path]
        if self.headers[header] != value:
            self.answer(401, "")
        else:
            self.answer(*(self.server.answers.pop(0) if self.server.answers else (200, "FALSE")))

    def answer(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())


@contextmanager
def metadata_server():
    """It gives each of its `answers` once, and then Google's all-clear."""
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.answers = f"http://127.0.0.1:{server.server_port}", []
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
