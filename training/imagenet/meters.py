"""Measuring speed, memory and network traffic between progress reports."""

from __future__ import annotations

import resource
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from .._world import World
from .loading import Batch
from .scoring import Score, empty_tally


class Reading(NamedTuple):
    """A stretch of training. The score covers all workers; the times are this worker's."""

    score: Score
    steps: int
    seconds: float
    data_seconds: float
    received_bytes: int
    sent_bytes: int


class Meter:
    """Adds up training's score and times, from one `Reading` to the next."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._restart()

    def timing(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Pass batches through, counting the time spent waiting for them."""
        asked = time.monotonic()
        for batch in batches:
            self._data_seconds += time.monotonic() - asked
            yield batch
            asked = time.monotonic()

    def add_step(self, tally: torch.Tensor) -> None:
        self._tally += tally
        self._steps += 1

    def read(self) -> Reading:
        """End the stretch and begin another. All workers must call it; it waits for the device."""
        score = Score.from_tally(self._world.sum(self._tally))
        received, sent = (now - then for now, then in zip(_network_bytes(), self._network))
        seconds = time.monotonic() - self._started
        reading = Reading(score, self._steps, seconds, self._data_seconds, received, sent)
        self._restart()
        return reading

    def _restart(self) -> None:
        self._tally = empty_tally(self._world.device)
        self._steps = 0
        self._data_seconds = 0.0
        self._network = _network_bytes()
        self._started = time.monotonic()


def memory_gigabytes(device: torch.device) -> dict[str, float]:
    unit = 1 if sys.platform == "darwin" else 1024
    used = {"host_peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit}
    if device.type == "cuda":
        used["allocated_gb"] = torch.cuda.memory_allocated(device)
        used["max_allocated_gb"] = torch.cuda.max_memory_allocated(device)
        used["reserved_gb"] = torch.cuda.memory_reserved(device)
    return {name: count / 1e9 for name, count in used.items()}


def _network_bytes() -> tuple[int, int]:
    """Received and sent by this machine, apart from loopback; zeros where Linux is absent."""
    try:
        lines = Path("/proc/net/dev").read_text().splitlines()[2:]
    except OSError:
        return 0, 0
    rows = [line.replace(":", " ").split() for line in lines]
    rows = [row for row in rows if row[0] != "lo"]
    return sum(int(row[1]) for row in rows), sum(int(row[9]) for row in rows)
