"""Messages about commands, their logs, and long operations."""

from __future__ import annotations

from typing import Any, TypedDict


class _Text(TypedDict):
    text: str
    session: int


class Command(_Text, total=False):
    """Shell text to queue in a shell session."""

    split: bool  # Keep its stderr apart, for `read_stderr`.
    seconds: float | None  # Its time limit, from when it is queued.
    latest: str | None  # A label, under which it becomes the task's latest command.


class Script(_Text, total=False):
    """A script to start in a copy of a shell session's state: see `spawn`."""

    sweep: bool
    tied: bool


class SessionRequest(TypedDict):
    """The `request` file of a submitted command, which the session's runner reads."""

    text: str
    output: str
    split: bool
    seconds: float | None


class ScriptRequest(TypedDict):
    """The `request` file of a spawned script, which the script's runner reads."""

    text: str
    output: str
    window: int  # The shell session whose state it copies.
    secrets: str | None
    sweep: bool


class _ExitCode(TypedDict):
    code: int | None  # None if its command runner was ended, and so could not say.


class CommandStatus(_ExitCode, total=False):
    """How a command ended. It is also the command's `status` file."""

    timed_out: bool
    is_full: bool  # With no code: whether the disk is full, which may be why.


class CommandProgress(TypedDict):
    """What comes with a piece of a command's output."""

    status: CommandStatus | None  # Set with the last piece.
    more: bool  # Whether more output can be read at once.


class LatestCommand(TypedDict):
    """The command that a task's `join` waits for."""

    name: str
    label: str


class _WorkerExit(TypedDict):
    rank: int
    code: int  # Negative for a signal.
    stopped: bool  # Whether it was sent a signal to stop.
    asked: bool  # Whether the stop file was there.
    time: float


class WorkerExit(_WorkerExit, total=False):
    """How a worker ended, as the shim wrote it to the rank's `.exit` file."""

    out_of_memory: bool


class LogUpdate(TypedDict):
    """What comes with the new bytes of a folder's logs."""

    sizes: list[tuple[str, int]]  # How many of the bytes belong to each file, in their order.
    exits: dict[str, WorkerExit]  # By file name.
    status: CommandStatus | None  # Of the command, once all that it wrote has been read.
    more: bool
    time: float  # By the machine's clock.
    training_began: float | None  # When rank 0's start-up was over, as far as is known by now.


class Outcome(TypedDict, total=False):
    """How a long operation ended: with a `value`, or with a `problem` for the user to read."""

    value: Any
    problem: str
    is_input: bool  # Whether the problem lies in what the user asked for.


class OperationProgress(TypedDict):
    """How far a long operation has come."""

    outcome: Outcome | None
    progress: list[int] | None  # Bytes done, and in all.
