"""The gradients that are sent without being matched, and the zeros of a rank that has joined.

Once an optimizer has taken two steps in a row, the ranks are known to agree on its buckets, and
send them at once. Only one optimizer at a time may do so: the owner. It changes only where a step
ends, as the ranks begin to send at different times.

A rank that joins can then only be missed. So it counts itself in the store, and a rank whose
buckets are held up looks there. From then on, the rounds say how many steps there are.

All this needs a send that does not wait. But NCCL connects on first use, for each algorithm that a
size calls for, and holds the caller until all ranks do. So zeros are sent first (`EndOfStep`).
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from ._operations import Layout, Match, Operation


class Steps(NamedTuple):
    """How many steady steps a rank has begun, and the buckets of the last."""

    begun: int = 0
    layouts: tuple[Layout, ...] = ()


@dataclass(frozen=True)
class EndOfStep(Operation):
    """Counts the ranks that are within a steady step. If none is, it connects for these buckets.

    Its first tensor is 1 on such a rank. Each other stands for a bucket, by its type and device.
    """

    shapes: tuple[tuple[int, ...], ...]

    kind = "the end of a step"

    def run(self, buffers: list[Tensor], match: Match) -> list[Tensor]:
        busy, *samples = buffers
        dist.all_reduce(busy, group=match.group.process_group)
        if not busy:
            for sample, shape in zip(samples, self.shapes):
                match.group.connect_steady(sample, shape)
        return [busy]


class SteadyPath:
    """The steady steps of one process set."""

    def __init__(self, ranks: list[int], process_group: Any) -> None:
        self.steps = Steps()
        self.owner: object = None
        self.last_to_step: object = None
        self.is_in_step = False
        self.has_seen_join = False
        self._process_group, self._size = process_group, len(ranks)
        self._store = dist.distributed_c10d._get_default_store()
        self._key = f"horovod/joined/{hash(tuple(ranks))}"
        self._joins = 0  # Those that are over.
        self._begun_by_all = 0
        self._last_sent: Any = None
        self._zeros_sent: list[Any] = []
        self._connected: set[object] = set()

    @property
    def needs_round(self) -> bool:
        """Whether a rank that has joined may have yet to learn of a step."""
        return self.has_seen_join and self.steps.begun > self._begun_by_all

    def send(self, bucket: Tensor) -> Any:
        """Begin to sum a bucket, and return torch's handle."""
        self._last_sent = dist.all_reduce(bucket, group=self._process_group, async_op=True)
        return self._last_sent

    def connect(self, sample: Tensor, shape: tuple[int, ...]) -> None:
        """Send zeros like `sample`, unless that has been done. All ranks call it together."""
        if (sample.dtype, shape) not in self._connected:
            self._connected.add((sample.dtype, shape))
            dist.all_reduce(sample.new_zeros(shape), group=self._process_group)

    def announce_join(self) -> None:
        self._store.add(self._key, 1)

    def look_for_join(self) -> None:
        if self._last_sent and not self._last_sent.is_completed():
            self.has_seen_join = self._store.add(self._key, 0) > self._joins * self._size

    def note_round(self, active: Sequence[Steps]) -> None:
        """Take in the steps of the ranks that have not joined."""
        self.has_seen_join = len(active) < self._size
        self._begun_by_all = min((steps.begun for steps in active), default=0)

    def catch_up(self, latest: Steps, zeros: Callable[[Layout], Tensor]) -> int:
        """Send zeros for the steps that this rank has missed. Returns how many there were."""
        missed = latest.begun - self.steps.begun
        for _ in range(missed):
            self._wait_for_zeros()
            # Without waiting: between two buckets, the others may need this rank for another call.
            self._zeros_sent = [self.send(zeros(layout)) for layout in latest.layouts]
        self.steps = latest
        return missed

    def end_join(self) -> None:
        self._wait_for_zeros()
        self._joins, self.has_seen_join = self._joins + 1, False
        self.owner = self.last_to_step = None  # They now differ from rank to rank.

    def _wait_for_zeros(self) -> None:
        while self._zeros_sent:
            self._zeros_sent.pop().wait()
