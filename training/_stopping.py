"""Agreeing to stop, when the request may reach only some of the machines."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable

import torch
import torch.distributed as dist

from ._world import World

# By the time a vote this old is read the device has long passed it, so reading stalls nothing.
_VOTES_IN_FLIGHT = 2


class StopRequest:
    """Watches for a stop file. All workers get the same answer from the same call."""

    def __init__(self, world: World, stop_file: str | None) -> None:
        self._world = world
        self._stop_file = stop_file
        self._votes: deque[Callable[[], bool]] = deque()

    def poll(self) -> bool:
        """Cheap enough for every step, because the answer is two calls old."""
        self._votes.append(self._vote())
        return len(self._votes) > _VOTES_IN_FLIGHT and self._votes.popleft()()

    def settle(self) -> bool:
        """The present answer. This waits for all workers, and leaves no vote in flight."""
        self._votes.append(self._vote())
        answers = [count() for count in self._votes]
        self._votes.clear()
        return any(answers)

    def _vote(self) -> Callable[[], bool]:
        """Start a vote, and return the function that waits for its outcome."""
        seen = self._stop_file is not None and os.path.exists(self._stop_file)
        if not self._world.backend:
            return lambda: seen
        ballot = torch.full((1,), float(seen), device=self._world.device)
        return _vote_on_gpu(ballot) if ballot.is_cuda else _vote_on_cpu(ballot)


def _vote_on_cpu(ballot: torch.Tensor) -> Callable[[], bool]:
    work = dist.all_reduce(ballot, async_op=True)

    def count() -> bool:
        work.wait()
        return bool(ballot)

    return count


def _vote_on_gpu(ballot: torch.Tensor) -> Callable[[], bool]:
    dist.all_reduce(ballot)  # Only queued: the host does not wait.
    outcome = ballot.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream().record_event()

    def count() -> bool:
        copied.synchronize()
        return bool(outcome)

    return count
