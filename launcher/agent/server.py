"""The agent: answers requests on its input and output until the launcher goes away."""

from __future__ import annotations

import os
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from typing import Any, Callable

from . import commands, folders, logs, wire
from .state import State

# Below the range from which the kernel picks ports for outgoing connections.
_PORTS = range(20000, 30000)


def clock(state: State) -> float:
    return time.time()


def free_port(state: State) -> int:
    while True:
        port = _PORTS[int.from_bytes(os.urandom(4), "big") % len(_PORTS)]
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("", port))
            return port


# An operation takes the state and JSON arguments (and `data`, if bytes came with the request).
# It returns a JSON value, or a tuple of one and bytes.
_OPERATIONS: list[Callable[..., Any]] = [
    clock,
    free_port,
    commands.close_windows,
    commands.directory,
    commands.enter,
    commands.errors,
    commands.latest,
    commands.run,
    commands.spawn,
    commands.status,
    commands.stop,
    commands.submit,
    commands.wait,
    folders.changes,
    folders.claim_folder,
    folders.compare,
    folders.digests,
    folders.kinds,
    folders.make_folders,
    folders.matches,
    folders.read,
    folders.read_pieces,
    folders.remember,
    folders.remove,
    folders.scan,
    folders.write,
    folders.write_pieces,
    logs.follow,
]


def serve(root: str) -> None:
    state = State(root)
    state.create()
    operations = {operation.__name__: operation for operation in _OPERATIONS}
    sending = threading.Lock()

    def answer(request: dict[str, Any], data: bytes) -> None:
        arguments = dict(request["arguments"], **({"data": data} if data else {}))
        try:
            result = operations[request["operation"]](state, **arguments)
            value, data = result if isinstance(result, tuple) else (result, b"")
            reply = {"value": value}
        except OSError as error:
            reply, data = {"os_error": [error.errno, error.strerror or str(error)]}, b""
            reply["path"] = error.filename
        except Exception:
            reply, data = {"fault": traceback.format_exc()}, b""
        with sending, suppress(BrokenPipeError):
            wire.send(sys.stdout.buffer, {"id": request["id"], **reply}, data)

    sys.stdout.buffer.write(b"\n" + wire.GREETING)
    sys.stdout.buffer.flush()
    # A request under way when the launcher goes is finished; waits are short, so none lingers.
    with suppress(EOFError):
        while True:
            threading.Thread(target=answer, args=wire.receive(sys.stdin.buffer)).start()
