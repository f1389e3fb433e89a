"""A small HTTP server on the loopback of the network namespace that makes it."""

import contextlib
import socket
import threading
from email.message import Message
from http.server import BaseHTTPRequestHandler
from typing import NamedTuple


class Request(NamedTuple):
    method: str
    path: str  # With the query.
    headers: Message
    body: bytes


class Reply(NamedTuple):
    status: int
    body: bytes
    headers: dict


def listen(port=0):
    return socket.create_server(("127.0.0.1", port), backlog=128)


class Server:
    """`answer` turns a Request into a Reply, or into None to drop the connection."""

    def __init__(self, answer, listener=None):
        self.answer = answer
        self._listener = listener or listen()
        self._connections = set()
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        for open_socket in (self._listener, *self._connections.copy()):
            with contextlib.suppress(OSError):
                open_socket.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with self._listener, contextlib.suppress(OSError):
            while True:
                threading.Thread(
                    target=self._talk, args=self._listener.accept(), daemon=True
                ).start()

    def _talk(self, connection, peer):
        self._connections.add(connection)
        with connection, contextlib.suppress(OSError):
            _Handler(connection, peer, self)
        self._connections.discard(connection)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        request = Request(self.command, self.path, self.headers, body)
        reply = self.server.answer(request) if len(body) == length else None
        if reply is None:
            self.close_connection = True
            return
        self.send_response(reply.status)
        for name, value in {**reply.headers, "Content-Length": len(reply.body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(reply.body)

    do_POST = do_PUT = do_DELETE = do_GET

    def log_message(self, *_):
        pass
