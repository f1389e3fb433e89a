"""Commands on a machine, from the launcher's side."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..common.protocol.commands import Command, Script
from ..errors import CommandError, CommandTimeout, MachineError, UsageError
from ..lines import OutputBuffer, last_lines, printable
from ..plan import shell
from .connection import LONG_POLL_SECONDS, Connection, new_name

Sink = Callable[[bytes], None]


@dataclass(frozen=True)
class ExitStatus:
    """How a command ended, with the errors that say so. Its fields are a `CommandStatus`'s."""

    code: int | None  # None if the machine's shell was ended under the command.
    timed_out: bool = False
    is_full: bool = False  # There is no code because the disk had no room for it.

    def check(self, label: str, output: bytes) -> None:
        """Raise unless the command succeeded."""
        text = output.decode(errors="replace")
        if self.is_full:
            raise MachineError(
                f"{label} filled the machine's disk", last_lines(output), "Free some space there."
            )
        if self.code is None:
            raise MachineError(
                f"{label} was cut off: its shell was closed, or its machine stopped or restarted",
                last_lines(output),
            )
        if self.timed_out:
            message = f"{label} timed out and was stopped"
            raise CommandTimeout(message, last_lines(output), status=self.code, output=text)
        if self.code:
            message = f"{label} failed with status {self.code}"
            raise CommandError(message, last_lines(output), status=self.code, output=text)


def items(cmd: str | Sequence[str]) -> list[str]:
    """Return the items of a command that the user gave as text or as a list."""
    found = list(cmd) if isinstance(cmd, Sequence) and not isinstance(cmd, str) else [cmd]
    if not all(isinstance(item, str) and "\0" not in item for item in found):
        raise UsageError("a command is text with no NUL character, or a list of such texts")
    return found


def shell_text(items: Sequence[str], sudo: bool = False) -> str:
    """Return the text that runs the items in turn, up to the first that fails."""
    text = items[0] if len(items) == 1 else " && ".join(f"eval {shell.quote(i)}" for i in items)
    if not sudo:
        return text
    # The text goes on stdin, to stay out of the process list and sudo's log.
    root_shell = f"""bash -c 'eval "$(cat)"' <<<{shell.quote(text)}"""
    return f'if [ "$EUID" = 0 ]; then {root_shell}; else sudo -n {root_shell}; fi'


def label(text: str) -> str:
    """Return how a command is named in messages."""
    short = printable(text.strip()).replace("\n", "\\n")
    return f"`{short if len(short) <= 200 else short[:200] + '...'}`"


def follow(conn: Connection, name: str, sink: Sink, command: Command | None = None) -> ExitStatus:
    """Pass a command's output to `sink` until it ends. A `command` is first submitted."""
    status = follow_for(conn, name, sink, command, math.inf)
    assert status
    return status


def follow_for(
    conn: Connection,
    name: str,
    sink: Sink,
    command: Command | None,
    seconds: float,
    script: Script | None = None,
) -> ExitStatus | None:
    """Follow a command for up to `seconds`. Returns None if it still runs, and leaves it so.

    A `command` is first submitted, and a `script` started.
    """
    deadline = time.monotonic() + seconds
    offset = 0
    while True:
        timeout = max(0, min(LONG_POLL_SECONDS, deadline - time.monotonic()))
        reply, data = conn.agent.wait(name, offset, timeout, command, script)
        command = script = None
        offset += len(data)
        sink(data)
        if reply["status"]:
            return ExitStatus(**reply["status"])
        if time.monotonic() >= deadline:
            return None


def output_so_far(conn: Connection, name: str) -> bytes:
    output = OutputBuffer()
    while True:
        reply, data = conn.agent.wait(name, output.size, timeout=0)
        output.extend(data)
        if not reply["more"]:
            return bytes(output)


def run_script(conn: Connection, text: str, window: int = 0) -> tuple[ExitStatus, bytes]:
    """Run a script to its end in a copy of a shell session's state, even if that is busy."""
    script, output = Script(text=text, session=window), OutputBuffer()
    status = follow_for(conn, new_name(), output.extend, None, math.inf, script)
    assert status
    return status, bytes(output)
