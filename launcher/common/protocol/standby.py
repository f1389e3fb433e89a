"""Messages about a warm start: standby workers, which start early and wait, and compile caches."""

from __future__ import annotations

from typing import Any, Sequence, TypedDict

STARTING, WAITING, GONE = "starting", "waiting", "gone"


class StandbyConfig(TypedDict):
    """One machine's standby workers."""

    id: str  # Random. It tells them from others that were started for the same attempt.
    attempt: int
    command: str  # The name of the attempt's command.
    workers: int
    imports: list[str]  # The modules that each imports before it waits.


class CompileCache(TypedDict):
    """torch.compile's cache on one machine."""

    folder: str
    platform: str  # It is of use only to a machine that has the same.
    files: Sequence[Sequence[Any]]  # Each is an `Entry`.
