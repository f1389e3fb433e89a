"""Commands on a machine, from the launcher's side."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..errors import CommandError, CommandTimeout, MachineError
from .lines import last_lines, printable
from .link import PATIENCE, Link, new_name

Sink = Callable[[bytes], None]


@dataclass(frozen=True)
class Ending:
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


def label(text: str) -> str:
    """How a command is named in messages."""
    short = printable(text.strip()).replace("\n", "\\n")
    return f"`{short if len(short) <= 200 else short[:200] + '...'}`"


def follow(link: Link, name: str, sink: Sink, submit: dict[str, Any] | None = None) -> Ending:
    """Pass a command's output to `sink` until it ends. With `submit`, queue the command first."""
    offset = 0
    while True:
        reply, data = link.exchange(
            "run" if submit else "wait", name=name, offset=offset, patience=PATIENCE, **submit or {}
        )
        submit = None
        offset += len(data)
        sink(data)
        if reply["status"]:
            return Ending(**reply["status"])


def output_so_far(link: Link, name: str) -> bytes:
    output = bytearray()
    while True:
        reply, data = link.exchange("wait", name=name, offset=len(output), patience=0)
        output += data
        if not reply["more"]:
            return bytes(output)


def run_aside(link: Link, text: str, window: int = 0) -> tuple[Ending, bytes]:
    """Run a script to its end in a copy of a window's state, whatever the window is doing."""
    name, output = new_name(), bytearray()
    link.call("spawn", name=name, text=text, window=window)
    return follow(link, name, output.extend), bytes(output)
