"""Agreeing to stop or to save, when the request may reach only some of the machines."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist

from ._world import World

# By the time a vote this old is read the device has long passed it, so reading stalls nothing.
_VOTES_IN_FLIGHT = 2


class Agreed(NamedTuple):
    """What all workers have agreed to do at this step."""

    stop: bool = False
    save: bool = False


class Requests:
    """Watches for a stop file. All workers get the same answer from the same call."""

    def __init__(self, world: World, stop_file: str | None) -> None:
        self._world = world
        self._stop_file = stop_file
        self._votes: deque[Callable[[], Agreed]] = deque()

    def poll(self, save: bool) -> Agreed:
        """Cheap enough for every step, because the answer is two calls old."""
        self._votes.append(self._vote(save))
        return self._votes.popleft()() if len(self._votes) > _VOTES_IN_FLIGHT else Agreed()

    def settle(self) -> Agreed:
        """The present answer. This waits for all workers, and leaves no vote in flight."""
        self._votes.append(self._vote(save=False))
        answers = [count() for count in self._votes]
        self._votes.clear()
        return Agreed(*map(any, zip(*answers)))

    def _vote(self, save: bool) -> Callable[[], Agreed]:
        """Start a vote, and return the function that waits for its outcome."""
        seen = self._stop_file is not None and os.path.exists(self._stop_file)
        if not self._world.backend:
            return lambda: Agreed(seen, save)
        # Filled on the device, since a copy from the host would wait for it.
        ballot = torch.full((2,), float(seen), device=self._world.device)
        ballot[1].fill_(float(save))
        return _vote_on_gpu(ballot) if ballot.is_cuda else _vote_on_cpu(ballot)


def _vote_on_cpu(ballot: torch.Tensor) -> Callable[[], Agreed]:
    work = dist.all_reduce(ballot, async_op=True)

    def count() -> Agreed:
        work.wait()
        return Agreed(*ballot.bool().tolist())

    return count


def _vote_on_gpu(ballot: torch.Tensor) -> Callable[[], Agreed]:
    dist.all_reduce(ballot)  # Only queued: the host does not wait.
    outcome = ballot.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream().record_event()

    def count() -> Agreed:
        copied.synchronize()
        return Agreed(*outcome.bool().tolist())

    return count
