"""Starting commands, waiting for them and stopping them."""

from __future__ import annotations

import atexit
import os
from contextlib import contextmanager, suppress
from typing import Iterator

from ...common.polling import polls
from ...common.protocol.commands import (
    Command,
    CommandProgress,
    CommandStatus,
    LatestCommand,
    Script,
    ScriptRequest,
    SessionRequest,
)
from ...common.state_files import load_json, locked, save_json
from ..paths import AgentPaths
from . import processes, runner, shell
from .forkserver import start_runner
from .session import EXPIRE

_CHUNK = 1 << 20
_SESSION_PREFIX = "window-"  # Of the names of the shell sessions' runners.


def submit(agent_dir: AgentPaths, name: str, command: Command) -> None:
    request = SessionRequest(
        text=command["text"],
        output=agent_dir.command(name, "output"),
        split=command.get("split", False),
        seconds=command.get("seconds"),
    )
    with _registering(agent_dir, name, request) as is_new:
        if is_new:
            _enqueue(agent_dir, name, command["session"])
            label = command.get("latest")
            if label is not None:
                save_json(agent_dir.latest, LatestCommand(name=name, label=label))


def enter_directory(agent_dir: AgentPaths, name: str, text: str, session: int) -> None:
    if session_directory(agent_dir, session) != os.path.expanduser("~"):
        return
    last = latest_command(agent_dir)
    was_idle = not last or exit_status(agent_dir, last["name"]) is not None
    submit(agent_dir, name, Command(text=text, session=session))
    if was_idle:
        wait(agent_dir, name, 0, timeout=60)


def spawn(
    agent_dir: AgentPaths,
    name: str,
    text: str,
    session: int = 0,
    output: str | None = None,
    secrets: str | None = None,
    sweep: bool = False,
    tied: bool = False,
) -> None:
    if tied:
        atexit.register(stop, agent_dir, name)
    output = output or agent_dir.command(name, "output")
    request = ScriptRequest(text=text, output=output, window=session, secrets=secrets, sweep=sweep)
    with _registering(agent_dir, name, request) as is_new:
        if is_new:
            start_runner(agent_dir, name, "script", name)


def wait(
    agent_dir: AgentPaths,
    name: str,
    offset: int,
    timeout: float,
    command: Command | None = None,
    script: Script | None = None,
) -> tuple[CommandProgress, bytes]:
    if command:
        submit(agent_dir, name, command)
    elif script:
        spawn(agent_dir, name, **script)
    for count, _ in enumerate(polls(timeout)):
        status = exit_status(agent_dir, name)
        # Output waits a few polls for the status, so that a quick command needs one reply.
        may_send = count > 10 and not script
        if status or (may_send and os.path.getsize(agent_dir.command(name, "output")) > offset):
            break
    with open(agent_dir.command(name, "output"), "rb") as file:
        file.seek(offset)
        data = file.read(_CHUNK)
    more = len(data) == _CHUNK
    return {"status": None if more else status, "more": more}, data


def exit_status(agent_dir: AgentPaths, name: str) -> CommandStatus | None:
    path = agent_dir.command(name, "status")
    status: CommandStatus | None = load_json(path)
    if status or runner.is_alive(agent_dir, load_json(agent_dir.command(name, "keeper")) or name):
        return status
    cut_off = CommandStatus(code=None, is_full=is_disk_full(agent_dir))
    return load_json(path) or cut_off  # It may have been written just before its runner ended.


def is_disk_full(agent_dir: AgentPaths) -> bool:
    disk = os.statvfs(agent_dir.root)
    return disk.f_bavail * disk.f_frsize < 1 << 20


def read_stderr(agent_dir: AgentPaths, name: str) -> bytes:
    from ..files.filesystem import read

    with suppress(FileNotFoundError):
        return read(agent_dir, agent_dir.command(name, "errors"))
    return b""


def latest_command(agent_dir: AgentPaths) -> LatestCommand | None:
    latest: LatestCommand | None = load_json(agent_dir.latest)
    return latest


def stop(agent_dir: AgentPaths, name: str) -> None:
    runner.stop(agent_dir, [name])


def expire(agent_dir: AgentPaths, name: str, session: int) -> None:
    with suppress(FileNotFoundError), open(agent_dir.session(session, "queue"), "r+b", 0) as queue:
        queue.write(f"{EXPIRE}{name}\n".encode())


def is_connected(agent_dir: AgentPaths, name: str) -> bool:
    return processes.have_connection(processes.marked(agent_dir.mark(name)))


def close_sessions(agent_dir: AgentPaths) -> None:
    names = [name for name in os.listdir(agent_dir.runners) if name.startswith(_SESSION_PREFIX)]
    runner.stop(agent_dir, names)
    for name in names:
        with suppress(FileNotFoundError):
            os.remove(agent_dir.runner(name))
    for session in os.listdir(agent_dir.sessions):
        for name in os.listdir(agent_dir.session(int(session))):
            os.remove(agent_dir.session(int(session), name))
    with suppress(FileNotFoundError):
        os.remove(agent_dir.latest)


def login_file(agent_dir: AgentPaths, last_words: str) -> str:
    path = os.path.join(agent_dir.root, "login")
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(os.fsencode(shell.login_text(agent_dir.session(0)) + last_words))
    return path


def session_directory(agent_dir: AgentPaths, session: int) -> str:
    return shell.saved_directory(agent_dir.session(session))


@contextmanager
def _registering(
    agent_dir: AgentPaths, name: str, request: SessionRequest | ScriptRequest
) -> Iterator[bool]:
    """Yield whether the command is new. A repeated request waits until the first has started it."""
    os.makedirs(agent_dir.command(name), exist_ok=True)
    with locked(agent_dir.command(name, "lock")):
        is_new = not os.path.exists(agent_dir.command(name, "output"))
        if is_new:
            os.makedirs(os.path.dirname(request["output"]), exist_ok=True)
            save_json(agent_dir.command(name, "request"), request)
            for path in {request["output"], agent_dir.command(name, "output")}:
                open(path, "ab").close()
        yield is_new


def _enqueue(agent_dir: AgentPaths, name: str, session: int) -> None:
    """Pass a command's name to its session's runner, which is started if it is not alive."""
    os.makedirs(agent_dir.session(session), exist_ok=True)
    queue = agent_dir.session(session, "queue")
    with locked(agent_dir.session(session, "lock")):
        runner_name = load_json(agent_dir.session(session, "keeper"))
        if not (runner_name and runner.is_alive(agent_dir, runner_name)):
            with suppress(FileNotFoundError):
                os.remove(queue)
            os.mkfifo(queue, 0o600)
            runner_name = f"{_SESSION_PREFIX}{name}"
            start_runner(agent_dir, runner_name, "session", str(session))
            save_json(agent_dir.session(session, "keeper"), runner_name)
        save_json(agent_dir.command(name, "keeper"), runner_name)
        with open(queue, "r+b", buffering=0) as pipe:
            pipe.write(f"{name}\n".encode())
