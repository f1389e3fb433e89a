"""When the workers save: on a stop request, and on a timer that keeps saving under 2% of a run."""

from __future__ import annotations

import time

import torch

from .._lifecycle import stop_file_exists
from .._stopping import Agreed
from .._world import World

LEAST_SECONDS = 300.0  # Between timed saves.
TRAINING_PER_SAVE = 75  # Training goes on for this many times as long as the last save took.
VOTE_SECONDS = 2.0  # Steps that are shorter share a vote, which is an all-reduce.
MOST_STEPS_PER_VOTE = 50


class Schedule:
    """All workers call `ask` before the same steps, and get the same answer."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._saved_at = self._voted_at = time.monotonic()
        self._interval = LEAST_SECONDS
        self._steps_per_vote = self._steps_left = 1

    def ask(self) -> Agreed:
        self._steps_left -= 1
        if self._steps_left:
            return Agreed()
        now = time.monotonic()
        is_due = now - self._saved_at >= self._interval
        step_seconds = max((now - self._voted_at) / self._steps_per_vote, 1e-9)
        # Rank 0 alone chooses the next vote's step, since the workers' clocks differ.
        steps = int(VOTE_SECONDS / step_seconds) if self._world.is_leader else 0
        ballot = torch.tensor([int(stop_file_exists()), int(is_due), steps])
        stops, saves, steps = self._world.sum(ballot).tolist()
        self._steps_per_vote = max(1, min(steps, 2 * self._steps_per_vote, MOST_STEPS_PER_VOTE))
        self._steps_left, self._voted_at = self._steps_per_vote, now
        return Agreed(stop=bool(stops), save=bool(stops or saves))

    def note_save(self, seconds: float) -> None:
        self._saved_at = time.monotonic()
        self._interval = max(LEAST_SECONDS, TRAINING_PER_SAVE * seconds)

    def hurry(self) -> None:
        """Wait only the least time for the next save, however long the last one took."""
        self._interval = LEAST_SECONDS
