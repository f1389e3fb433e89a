"""Messages about what a script writes in the folder in which it starts."""

from __future__ import annotations

from typing import TypedDict


class WorkingFolder(TypedDict):
    """Where a run's workers start on one machine, and what they run."""

    token: str
    directory: str
    program: str  # Tells this script's earlier runs from those of another.
    checkpoint_dir: str | None  # Relative to `directory`.


class LastAttempt(TypedDict):
    """The last attempt that a machine took part in, of any run."""

    command: str  # Its name, which is the same on all of its machines.
    machine: int
    machines: int


class Leftovers(TypedDict):
    """The checkpoints that a script has written in folders that are not copied."""

    # Each has the files that look like a checkpoint, and the others that were saved with them.
    working: list[str]  # Relative to the working folder.
    outputs: list[str]  # Relative to the output folder.
    has_checkpoint: bool  # The checkpoint folder holds something to resume from.
    is_auto_resumed: bool
    last_attempt: LastAttempt | None


class SetAside(TypedDict):
    """Files that were moved out of a script's way."""

    paths: list[str]
    where: str
    needs_sync: bool  # A synced file was changed or deleted by the script, and is missing now.
