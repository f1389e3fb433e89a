"""Long operations: work such as a transfer, in a process that outlives a dropped connection.

Its handler takes an `OperationContext` and JSON arguments, and returns a JSON value or raises
`OperationError`. It runs as a script does, with the user's variables.
"""

from __future__ import annotations

import errno
import os
import sys
import time
from contextlib import suppress
from importlib import import_module
from shlex import quote
from typing import Any

from ...common.errors import OperationError, full_disk
from ...common.polling import polls
from ...common.protocol.commands import CommandStatus, OperationProgress, Outcome
from ...common.state_files import load_json, save_json
from ..paths import AgentPaths
from . import commands

_REPORT_SECONDS = 0.25


class OperationContext:
    """What a long operation's handler is given: the agent's folder, and a way to show progress."""

    def __init__(self, agent_dir: AgentPaths, name: str) -> None:
        self.agent_dir = agent_dir
        self._path = agent_dir.command(name, "progress")
        self._next = 0.0

    def report(self, done: int, total: int) -> None:
        """Tell the launcher how many bytes are done, of how many. It may be called often."""
        if time.monotonic() >= self._next:
            self._next = time.monotonic() + _REPORT_SECONDS
            with suppress(OSError):
                save_json(self._path, [done, total])


def start_operation(
    agent_dir: AgentPaths,
    name: str,
    work: str,
    arguments: dict[str, Any],
    preamble: str,
    secrets: str | None,
) -> None:
    os.makedirs(agent_dir.command(name), exist_ok=True)
    save_json(agent_dir.command(name, "errand"), {"work": work, "arguments": arguments})
    code = os.path.abspath(os.path.join(__file__, *[os.pardir] * len(__name__.split("."))))
    program = f"import sys; sys.path.insert(0, {code!r}); from {__name__} import main; main()"
    words = [sys.executable, "-I", "-c", program, agent_dir.root, name]
    text = f"{preamble}\n{' '.join(map(quote, words))}"
    commands.spawn(agent_dir, name, text, secrets=secrets, sweep=True)


def poll_operation(agent_dir: AgentPaths, name: str, timeout: float) -> OperationProgress:
    for _ in polls(timeout, longest=0.02):
        if status := commands.exit_status(agent_dir, name):
            break
    outcome = None
    if status:
        outcome = load_json(agent_dir.command(name, "outcome")) or _cut_off(agent_dir, name, status)
    return {"outcome": outcome, "progress": load_json(agent_dir.command(name, "progress"))}


def main() -> None:
    """Run the handler that `start_operation` named, and save its outcome."""
    agent_dir, name = AgentPaths(sys.argv[1]), sys.argv[2]
    request = load_json(agent_dir.command(name, "errand"))
    module, _, function = request["work"].rpartition(".")
    work = getattr(import_module(f"..{module}", __package__), function)
    outcome: Outcome
    try:
        outcome = {"value": work(OperationContext(agent_dir, name), **request["arguments"])}
    except OperationError as error:
        outcome = {"problem": str(error), "is_input": error.is_input}
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        outcome = {"problem": str(full_disk() if is_full else error)}
    save_json(agent_dir.command(name, "outcome"), outcome)


def _cut_off(agent_dir: AgentPaths, name: str, status: CommandStatus) -> Outcome:
    """Explain a long operation that ended with no outcome."""
    if commands.is_disk_full(agent_dir):
        return {"problem": str(full_disk())}
    with open(agent_dir.command(name, "output"), errors="replace") as file:
        last_words = file.read()[-2000:].strip()
    how = "was cut off" if status["code"] is None else f"ended with status {status['code']}"
    work = load_json(agent_dir.command(name, "errand"))["work"]
    return {"problem": f"the agent's {work} {how}\n{last_words}"}
