"""Passing one stream of files from machine to machine, storing it on the way.

The machines form a tree. Each takes the stream from its parent, or from the launcher. The
connections are TLS, and both ends must show the certificate that was made for this transfer.
"""

from __future__ import annotations

import queue
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING, Sequence

from ...common import wire
from ...common.protocol.files import Piece
from ...common.protocol.host import Address
from .. import tls
from ..paths import AgentPaths
from . import filesystem

if TYPE_CHECKING:
    import ssl

_CONNECT_SECONDS = 3

_relays: dict[str, _Relay] = {}


def relay_open(
    agent_dir: AgentPaths,
    name: str,
    root: str,
    pem: str,
    address: str,
    silence: float,
    confine: bool = False,
) -> int:
    _relays[name] = _Relay(agent_dir, name, root, pem, address, silence, confine)
    return _relays[name].listener.port


def relay_connect(agent_dir: AgentPaths, name: str, children: list[Address]) -> list[bool]:
    with ThreadPoolExecutor() as pool:
        return list(pool.map(_relays[name].connect, children))


def relay_feed(
    agent_dir: AgentPaths, name: str, pieces: Sequence[Piece] | None, data: bytes = b""
) -> None:
    _relays[name].batches.put((pieces, data))


def relay_close(agent_dir: AgentPaths, name: str) -> bool:
    return _relays.pop(name).close()


class _Relay:
    def __init__(
        self,
        agent_dir: AgentPaths,
        name: str,
        root: str,
        pem: str,
        address: str,
        silence: float,
        confine: bool,
    ) -> None:
        self.batches: queue.Queue[tuple[Sequence[Piece] | None, bytes]] = queue.Queue(4)
        self._silence = silence
        self._confine = confine
        self._children: list[ssl.SSLSocket] = []
        self._moved = time.monotonic()
        self._is_broken = False
        self._can_store = True
        self._only_parent = threading.Lock()  # The first to connect takes it, for good.
        with tempfile.NamedTemporaryFile("w", dir=agent_dir.root) as key_file:
            key_file.write(pem)
            key_file.flush()
            server, self._client = tls.contexts(key_file.name)
        self.listener = tls.Listener(server, (address, 0), self._receive)
        self._storing = threading.Thread(
            target=self._store, args=[agent_dir, root, name], daemon=True
        )
        self._storing.start()

    def connect(self, address: Address) -> bool:
        try:
            child = tls.connect(self._client, address, _CONNECT_SECONDS)
            if not child.recv(1):  # The child has accepted our certificate.
                return False
        except OSError:
            return False
        child.settimeout(self._silence)
        self._children.append(child)
        return True

    def close(self) -> bool:
        self._moved = time.monotonic()
        while self._storing.is_alive() and time.monotonic() < self._moved + self._silence:
            self._storing.join(0.5)
        is_whole = self._can_store and not (self._storing.is_alive() or self._is_broken)
        self._is_broken = True
        with suppress(queue.Full):
            self.batches.put_nowait((None, b""))
        self.listener.close()
        return is_whole

    def _receive(self, parent: ssl.SSLSocket) -> None:
        if not self._only_parent.acquire(blocking=False):
            return
        has_begun = False
        with parent.makefile("rb") as stream:
            try:
                parent.sendall(b"+")
                parent.settimeout(None)
                while True:
                    header, data = wire.receive(stream)
                    has_begun = True
                    self.batches.put((header["pieces"], data))
                    if header["pieces"] is None:
                        return
            except (EOFError, OSError):
                # A parent that gave up before it sent anything is replaced by the launcher.
                if has_begun:
                    self._is_broken = True
                    self.batches.put((None, b""))

    def _store(self, agent_dir: AgentPaths, root: str, token: str) -> None:
        while True:
            pieces, data = self.batches.get()
            self._moved = time.monotonic()
            if pieces is None and self._is_broken:
                break  # Closed without the end mark, so that no child takes the stream for whole.
            self._forward(wire.frame({"pieces": pieces}, data) if self._children else b"")
            if pieces is None:
                break
            if self._can_store:
                try:
                    filesystem.write_pieces(agent_dir, root, pieces, token, data, self._confine)
                except OSError:
                    self._can_store = False  # The launcher will send directly, and hear why.
        for child in self._children:
            child.close()
        filesystem.drop_partial(token)

    def _forward(self, frame: bytes) -> None:
        for child in list(self._children):
            try:
                child.sendall(frame)
            except OSError:
                self._children.remove(child)
                child.close()
