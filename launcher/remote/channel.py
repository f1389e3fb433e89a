"""The channel to a machine's agent: one long-lived stream, shared by any number of threads.

Requests are numbered. Each is safe to repeat, because the launcher names every command, and that is
what makes reconnecting simple. The agent sends heartbeats, and silence ends the connection.
"""

import errno
import hashlib
import itertools
import json
import threading
import zlib
from base64 import b64encode
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from typing import Any

from .. import kept_code
from ..common import wire
from ..common.protocol.frames import Reply, Request, ShellProfile
from ..errors import MachineError
from ..plan.facts import Facts
from ..timeouts import silence_seconds
from .client import AgentClient
from .login import CANNOT_WRITE
from .stream import Stream, WatchedStream

HEARTBEAT_SECONDS = 1

_WANT_SOURCE = b"gpulaunch agent wanted"
# The agent is unpacked once for each version, because what outlives the connection needs it there.
_LOADER = f"""\
import os, sys
def load(root, version, **options):
    code = os.path.join(root, "code", version)
    if not os.path.isdir(code):
        import base64, json, shlex, shutil, zlib
        print({_WANT_SOURCE.decode()!r}, flush=True)
        sources = json.loads(zlib.decompress(base64.b64decode(sys.stdin.buffer.readline())))
        python = "$(command -v python3 || echo %s)" % shlex.quote(sys.executable)
        sources["bin/python"] = '#!/bin/sh\\nexec "%s" "$@"\\n' % python
        os.makedirs(os.path.dirname(root), 0o700, exist_ok=True)
        os.makedirs(root, 0o700, exist_ok=True)
        partial = "%s.%d" % (code, os.getpid())
        for name, text in sources.items():
            path = os.path.join(partial, name)
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "wb") as file:
                file.write(os.fsencode(text))
        os.chmod(os.path.join(partial, "bin", "python"), 0o755)
        try:
            os.rename(partial, code)
        except OSError:
            shutil.rmtree(partial)
    sys.path.insert(0, code)
    from gpulaunch_agent.agent.server import serve
    serve(root, **options)
def start(*arguments, **options):
    try:
        load(*arguments, **options)
    except OSError as error:
        sys.exit("{CANNOT_WRITE}%s" % error)
"""
_REMEDIES = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), " (free some space there, or send less)"),
    **dict.fromkeys((errno.EISDIR, errno.EEXIST), " (move or delete what has that name there)"),
}


class Channel:
    """Numbered requests and replies over one stream. Making one starts the agent, and waits."""

    def __init__(self, stream: Stream, label: str, machine: Facts) -> None:
        self.label = label
        self.index = machine.index
        self._compress = not machine.is_local
        self._stream = WatchedStream(stream, label, silence_seconds())
        self._ids = itertools.count()
        self._pending: dict[int, Future[Any]] = {}
        self._send_lock = threading.Lock()
        self._pending_lock = threading.Lock()
        version, source = _agent_source()
        options = {
            "profile": ShellProfile(
                login=not machine.is_local, env=dict(machine.identity), activate=machine.activate
            ),
            "compress": self._compress,
            "heartbeat": min(HEARTBEAT_SECONDS, silence_seconds() / 5),
        }
        self._stream.start(f"{_LOADER}start({machine.state!r}, {version!r}, **{options!r})")
        if self._stream.read_until(wire.GREETING, _WANT_SOURCE) != wire.GREETING:
            self._stream.send(_packed(source))
            self._stream.read_until(wire.GREETING)
        threading.Thread(target=self._read, daemon=True).start()

    @property
    def is_open(self) -> bool:
        return self._stream.error is None

    @property
    def silent_seconds(self) -> float:
        """How long ago the last byte came from the agent."""
        return self._stream.silent_seconds

    @property
    def agent(self) -> AgentClient:
        """A client whose requests fail when this channel is lost."""
        return AgentClient(self)

    @property
    def agent_if_connected(self) -> AgentClient | None:
        return self.agent if self.is_open else None

    def request(self, operation: str, arguments: dict[str, Any], data: bytes) -> Any:
        """Send a request for `AgentClient`, and return what the handler returned."""
        reply: Future[Any] = Future()
        number = next(self._ids)
        request = Request(id=number, operation=operation, arguments=arguments)
        frame = wire.frame(request, data, self._compress)
        with self._pending_lock:
            if self._stream.error:
                raise self._stream.error
            self._pending[number] = reply
        try:
            with self._send_lock:
                self._stream.send(frame)
        except KeyboardInterrupt:
            self.close()  # Half a frame may have gone.
            raise
        return reply.result()

    def close(self) -> None:
        error = self._stream.close()
        with self._pending_lock:
            pending, self._pending = self._pending, {}
        for reply in pending.values():
            reply.set_exception(error)

    def _read(self) -> None:
        try:
            with suppress(EOFError, OSError):
                while True:
                    self._deliver(*wire.receive(self._stream.reader))
        finally:
            self.close()

    def _deliver(self, header: Reply, data: bytes) -> None:
        if (request_id := header["id"]) is None:
            return  # A heartbeat.
        with self._pending_lock:
            reply = self._pending.pop(request_id, None)
        if reply is None:
            return  # The channel was closed meanwhile.
        if header.get("has_data"):
            reply.set_result((header["value"], data) if "value" in header else data)
        elif "value" in header:
            reply.set_result(header["value"])
        elif "traceback" in header:
            problem = f"the agent failed on {self.label}"
            reply.set_exception(MachineError(problem, header["traceback"]))
        else:
            number, reason, path = header["os_error"]
            remedy = _REMEDIES.get(number or 0, "")
            reason = f"{reason} on {self.label}{remedy}"
            reply.set_exception(OSError(number, reason, path) if number else OSError(reason))


@cache
def _agent_source() -> tuple[str, bytes]:
    """Return the agent's version and its source files, as the package `gpulaunch_agent`."""
    sources = {"gpulaunch_agent/__init__.py": ""}
    for package in ("agent", "common"):
        for name, text in kept_code.read_folder(package).items():
            sources[f"gpulaunch_agent/{name}"] = text
    source = json.dumps(sources).encode()
    return hashlib.sha256(source).hexdigest()[:16], source


@cache
def _packed(source: bytes) -> bytes:
    # The fastest level, since machines that arrive together may each get here before any has ended.
    return b64encode(zlib.compress(source, 1)) + b"\n"
