"""The fork server: the process from which command runners are forked.

Forking is ten times quicker than starting Python, but is not safe in a process with threads. So the
agent forks this one before it starts any.
"""

from __future__ import annotations

import fcntl
import json
import os
import sys
import threading
from typing import IO, Callable, Mapping

from ..paths import AgentPaths
from .runner import CommandRunner

# What a command runner does for as long as it lives, given one argument.
Main = Callable[[CommandRunner, str], None]

_asking = threading.Lock()
_pipes: list[IO[bytes]] = []


def start_fork_server(agent_dir: AgentPaths, mains: Mapping[str, Main]) -> None:
    """Fork the server. `mains` has the function for each kind of runner."""
    requests, ask = os.pipe()
    replies, answer = os.pipe()
    if os.fork():
        os.close(requests)
        os.close(answer)
        _pipes[:] = open(ask, "wb", buffering=0), open(replies, "rb", buffering=0)  # noqa: SIM115
        return
    try:
        os.close(ask)
        os.close(replies)
        # The connection must close when the agent ends, so nothing else may hold it.
        log = os.open(agent_dir.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        for source, target in ((os.open(os.devnull, os.O_RDONLY), 0), (log, 1), (log, 2)):
            os.dup2(source, target)
        os.chdir("/")
        with open(requests, "rb") as lines:
            for line in lines:
                child = os.fork()
                if not child:
                    lines.close()
                    os.close(answer)
                    _become_runner(agent_dir, mains, *json.loads(line))
                os.write(answer, b"-" if os.waitpid(child, 0)[1] else b"+")
    finally:
        os._exit(0)


def start_runner(agent_dir: AgentPaths, name: str, kind: str, argument: str) -> None:
    """Start a command runner, and wait until it holds its lock, so that it never looks dead."""
    ask, replies = _pipes
    with _asking:
        ask.write(json.dumps([name, kind, argument]).encode() + b"\n")
        if replies.read(1) != b"+":
            raise OSError(f"cannot start a process; see {agent_dir.log}")


def _become_runner(
    agent_dir: AgentPaths, mains: Mapping[str, Main], name: str, kind: str, argument: str
) -> None:
    try:
        os.setsid()
        lock = os.open(agent_dir.runner(name), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        fcntl.flock(lock, fcntl.LOCK_EX)
        queue = -1
        if kind == "session":
            # Opened now, because what is written to a pipe is lost while no process has it open.
            queue = os.open(agent_dir.session(int(argument), "queue"), os.O_RDWR)
        mains[kind](CommandRunner(agent_dir, name, lock, queue), argument)
        os._exit(0)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(1)
