"""Connections and requests between machines, over TLS. Both ends show the same certificate."""

from __future__ import annotations

import socket
import time
from concurrent.futures import wait
from contextlib import suppress
from typing import IO, TYPE_CHECKING, Any, Callable

from ..common import wire
from ..common.protocol.host import Address
from ..common.threads import in_background

if TYPE_CHECKING:
    import ssl

_SILENCE_SECONDS = 20
_HEARTBEAT_SECONDS = 2  # A machine that works on a request says so this often.
_ACCEPT_PAUSE_SECONDS = 0.1
_BLOCK = 1 << 20

Handler = Callable[[str, Any], Any]  # Returns a JSON value, or an open file to send.


class Refused(OSError):
    """The peer was reached, and could not do it."""


def contexts(key_file: str) -> tuple[ssl.SSLContext, ssl.SSLContext]:
    """Return a server's context and a client's. The file holds a key and its certificate."""
    try:
        import ssl
    except ImportError:
        raise OSError("this Python has no ssl module") from None
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    client.check_hostname = False
    for context in (server, client):
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_cert_chain(key_file)
        context.load_verify_locations(key_file)
    return server, client


class Peer:
    """One thread's connection to a run daemon, made on first use and again after a failure."""

    def __init__(
        self, context: ssl.SSLContext, address: Address, seconds: float = _SILENCE_SECONDS
    ) -> None:
        self._context = context
        self._address = address
        self._seconds = seconds
        self._open: tuple[ssl.SSLSocket, IO[bytes]] | None = None

    def ask(self, verb: str, into: IO[bytes] | None = None, **arguments: Any) -> Any:
        """Make a request, and return the answer. A file that comes with it is written `into`."""
        try:
            if not self._open:
                server = connect(self._context, self._address, self._seconds)
                self._open = server, server.makefile("rb")
            server, stream = self._open
            server.sendall(wire.frame({"verb": verb, "arguments": arguments}))
            while True:
                header, data = wire.receive(stream)
                if header:
                    break
                if into:
                    into.write(data)
        except (OSError, EOFError) as error:
            self.close()
            raise OSError(str(error) or "the connection was closed") from None
        except Exception:
            self.close()  # Or the rest of this answer would be taken for the next.
            raise
        if "error" in header:
            raise Refused(header["error"])
        return header["value"]

    def close(self) -> None:
        for part in self._open or ():
            part.close()
        self._open = None


def connect(context: ssl.SSLContext, address: Address, seconds: float) -> ssl.SSLSocket:
    """Open a connection on which each step may take `seconds`."""
    plain = socket.create_connection((address[0], address[1]), min(seconds, 5))
    _configure(plain, seconds)
    return context.wrap_socket(plain)


class Listener:
    """A port that is served in the background. It is chosen here if the address has 0.

    `converse` is called, in a thread of its own, for each client that has the certificate.
    """

    def __init__(
        self, context: ssl.SSLContext, address: Address, converse: Callable[[ssl.SSLSocket], None]
    ) -> None:
        self._context = context
        self._converse = converse
        self._socket = socket.create_server(address, backlog=1024)
        self._is_open = True
        self.port: int = self._socket.getsockname()[1]
        in_background(self._accept)

    def close(self) -> None:
        self._is_open = False
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # Or `accept` would go on waiting.
        self._socket.close()

    def _accept(self) -> None:
        while self._is_open:
            try:
                in_background(self._admit, self._socket.accept()[0])
            except (OSError, RuntimeError):  # Descriptors or threads may have run out for a while.
                time.sleep(_ACCEPT_PAUSE_SECONDS)

    def _admit(self, plain: socket.socket) -> None:
        _configure(plain, _SILENCE_SECONDS)
        with plain, self._context.wrap_socket(plain, server_side=True) as client:
            self._converse(client)


def serve(context: ssl.SSLContext, address: str, port: int, handle: Handler) -> int:
    """Answer each `Peer.ask` in the background. Returns the port."""
    return Listener(context, (address, port), lambda client: _answer(client, handle)).port


def _answer(client: ssl.SSLSocket, handle: Handler) -> None:
    client.settimeout(30 * _SILENCE_SECONDS)
    with client.makefile("rb") as stream:
        while True:
            request = wire.receive(stream)[0]
            work = in_background(handle, request["verb"], request["arguments"])
            while not wait([work], _HEARTBEAT_SECONDS).done:
                client.sendall(wire.frame({}))
            error = work.exception()
            reply = {"error": str(error)} if error else {"value": _send(client, work.result())}
            client.sendall(wire.frame(reply))


def _send(client: ssl.SSLSocket, result: Any) -> Any:
    if not hasattr(result, "read"):
        return result
    with result as file:
        while block := file.read(_BLOCK):
            client.sendall(wire.frame({}, block))
        return file.tell()


def _configure(plain: socket.socket, seconds: float) -> None:
    plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    plain.settimeout(seconds)
