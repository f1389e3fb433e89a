"""A web server that keeps the notifications that it is sent."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "canary-Zq81xKpw"  # The secret part of its URL.


class Webhook(ThreadingHTTPServer):
    """Listens while it is entered. `status` gives the answer to each body."""

    def __init__(self, address="127.0.0.1"):
        super().__init__((address, 0), _Handler)
        self.address = f"{address}:{self.server_port}"
        self.url = f"http://{self.address}/{TOKEN}"
        self.status = lambda body: 200
        self.answer = b"ok"
        self.tried = []
        self.taken = []
        self.paths = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    @property
    def events(self):
        return [body["event"] for body in self.taken]

    def first(self, event):
        return next((body for body in self.taken if body["event"] == event), None)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.tried.append(body)
        status = self.server.status(body)
        if status == 200:
            self.server.paths.append(self.path)
            self.server.taken.append(body)
        self.send_response(status)
        self.send_header("Location", self.server.url)
        self.end_headers()
        self.wfile.write(self.server.answer)

    def log_message(self, *_):
        pass
