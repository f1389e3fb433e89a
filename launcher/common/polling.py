"""Polling with pauses that grow."""

from __future__ import annotations

import time
from typing import Iterator


def polls(seconds: float, longest: float = 0.05, pause: float = 0.0005) -> Iterator[None]:
    """Yield at once, then after growing pauses, until the time is up."""
    deadline = time.monotonic() + seconds
    while True:
        yield
        left = deadline - time.monotonic()
        if left <= 0:
            return
        time.sleep(min(pause, left))
        pause = min(pause * 1.4, longest)
