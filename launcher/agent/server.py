"""The agent: answers requests on its input and output until the launcher goes away.

A request names its handler: a function of one of the agent's modules, which is imported when it is
first needed. A handler takes the `AgentPaths` and JSON arguments (and `data`, if bytes came with
the request). It returns a JSON value, bytes, or a tuple of both. `remote/client.py` describes each.
"""

from __future__ import annotations

import json
import os
import sys
import threading
import time
from contextlib import suppress
from importlib import import_module

from ..common import wire
from ..common.protocol.frames import Reply, Request, ShellProfile
from ..common.state_files import load_json
from .exec import forkserver, runner, session
from .exec.shell import PROFILE
from .paths import AgentPaths

_LAST_REQUESTS_SECONDS = 30
_TITLE = b"gpulaunchd"
_ARGUMENTS = slice(45, 47)  # Where they start and end, among the fields after the name in `stat`.


def serve(root: str, profile: ShellProfile, compress: bool, heartbeat: float) -> None:
    """Answer requests, each in a thread, and send a heartbeat every `heartbeat` seconds."""
    _set_title()
    agent_dir = AgentPaths(root)
    agent_dir.create()
    boot = load_json(agent_dir.boot)
    os.environ[PROFILE] = json.dumps(profile)
    mains = {"script": runner.run_script, "session": session.main, "daemon": _run_daemon}
    forkserver.start_fork_server(agent_dir, mains)
    sending = threading.Lock()

    def send(header: Reply, data: bytes = b"") -> None:
        frame = memoryview(wire.frame(header, data, compress))
        with sending, suppress(OSError):
            while frame:
                frame = frame[os.write(sys.stdout.fileno(), frame) :]

    def answer(request: Request, data: bytes) -> None:
        reply, data = _perform(agent_dir, request, data)
        try:
            send({**reply, "id": request["id"]}, data)
        except OSError as error:  # It is too large for a frame.
            send({**_os_error(error), "id": request["id"]})

    def beat() -> None:
        while True:
            time.sleep(heartbeat)
            send({"id": None})

    os.write(sys.stdout.fileno(), wire.GREETING)
    threading.Thread(target=beat, daemon=True).start()
    answering: list[threading.Thread] = []
    with suppress(EOFError, OSError):
        while True:
            request = wire.receive(sys.stdin.buffer)
            if load_json(agent_dir.boot) != boot:
                break  # The machine was stopped or released over another connection.
            answering = [thread for thread in answering if thread.is_alive()]
            answering.append(threading.Thread(target=answer, args=request, daemon=True))
            answering[-1].start()
    for thread in answering:
        thread.join(_LAST_REQUESTS_SECONDS)
    if filesystem := sys.modules.get(f"{__package__}.files.filesystem"):
        filesystem.drop_partial()


def _perform(agent_dir: AgentPaths, request: Request, data: bytes) -> tuple[Reply, bytes]:
    module, _, function = request["operation"].rpartition(".")
    arguments = dict(request["arguments"], data=data) if data else request["arguments"]
    try:
        handler = getattr(import_module(f".{module}", __package__), function)
        result = handler(agent_dir, **arguments)
    except OSError as error:
        return _os_error(error), b""
    except Exception:
        import traceback

        return {"traceback": traceback.format_exc()}, b""
    if isinstance(result, bytes):
        return {"has_data": True}, result
    if type(result) is tuple:
        return {"value": result[0], "has_data": True}, result[1]
    return {"value": result}, b""


def _os_error(error: OSError) -> Reply:
    return {"os_error": (error.errno, error.strerror or str(error), error.filename)}


def _run_daemon(command_runner: runner.CommandRunner, root: str) -> None:
    # Imported only now, so that TLS and HTTP do not slow down every agent's start.
    from .run import daemon

    daemon.main(command_runner, root)


def _set_title() -> None:
    """Rename this process and its forks in the process list. Linux only.

    People clear a machine of stale workers with `killall python3` or `pkill -f python`. Under the
    interpreter's name, that would also end the runner of the very shell that runs the command.
    The last argument stays, since others know the agent by it.
    """
    with suppress(OSError, ValueError):
        with open("/proc/self/comm", "wb") as file:
            file.write(_TITLE)
        with open("/proc/self/stat", "rb") as file:
            start, end = map(int, file.read().rpartition(b")")[2].split()[_ARGUMENTS])
        last = b"\0" + os.fsencode(sys.argv[-1]) + b"\0"
        if (room := end - start - len(last)) >= len(_TITLE):
            with open("/proc/self/mem", "r+b", buffering=0) as memory:
                memory.seek(start)
                memory.write(_TITLE.ljust(room) + last)
