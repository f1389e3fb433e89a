"""Messages about standby workers: the next attempt's, which start early and wait."""

from __future__ import annotations

from typing import TypedDict

STARTING, WAITING, GONE = "starting", "waiting", "gone"


class StandbyConfig(TypedDict):
    """One machine's standby workers."""

    id: str  # Random. It tells them from others that were started for the same attempt.
    attempt: int
    command: str  # The name of the attempt's command.
    workers: int
    imports: list[str]  # The modules that each imports before it waits.
