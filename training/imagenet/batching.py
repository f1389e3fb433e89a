"""Which worker handles which pictures, and in what batches. Pure arithmetic.

The global batch is the same at any worker count, so rates are never rescaled. Workers split it as
evenly as they can, and accumulate gradients over passes of at most the schedule's batch for one
worker. Batch-norm sees one pass at a time, and uses rank 0's running statistics for a pass of one
picture. Every picture weighs the same, so an epoch's short last batch takes a smaller step.

In validation each picture counts once, with the same crop at any worker count. Rectangular
validation sorts the pictures by shape, and gives each batch a crop of its mean shape.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

_MOST_STRETCH = 4  # Bounds the memory of a batch of panoramas.


class Step(NamedTuple):
    """One update of the weights. Positions are places in the epoch's shuffled order."""

    number: int
    """From 1."""
    positions: range
    """Of all workers together."""
    passes: list[range]
    """This worker's forward passes. There is always one, though it may be empty."""


@dataclass(frozen=True)
class EpochPlan:
    """How an epoch's pictures are split into steps, and which of them this worker takes."""

    pictures: int
    global_batch: int
    largest_pass: int
    rank: int
    workers: int

    @property
    def step_count(self) -> int:
        return _divide_up(self.pictures, self.global_batch)

    @property
    def full_batch(self) -> int:
        """The pictures of every step but the last."""
        return min(self.global_batch, self.pictures)

    def steps(self, position: int = 0) -> list[Step]:
        """The steps that remain once `position` pictures are done."""
        starts = range(position, self.pictures, self.global_batch)
        return [self.step_at(start) for start in starts]

    def step_at(self, start: int) -> Step:
        positions = range(start, min(start + self.global_batch, self.pictures))
        share = even_part(positions, self.rank, self.workers)
        count = max(1, _divide_up(len(share), self.largest_pass))
        passes = [even_part(share, part, count) for part in range(count)]
        return Step(start // self.global_batch + 1, positions, passes)

    def has_lone_picture(self, step: Step) -> bool:
        """Whether any worker has a pass of one picture in this step."""
        # Shares have at most two lengths, and the first and the last worker show both.
        ends = (replace(self, rank=rank) for rank in (0, self.workers - 1))
        return any(len(p) == 1 for plan in ends for p in plan.step_at(step.positions.start).passes)


class ValidationBatch(NamedTuple):
    """Validation pictures that are cropped to one shape."""

    indices: Sequence[int]
    shape: tuple[int, int]
    """Width and height."""


def even_part(whole: range, part: int, parts: int) -> range:
    """One of `parts` consecutive pieces. Earlier pieces are longer by one where need be."""
    length, longer = divmod(len(whole), parts)
    start = part * length + min(part, longer)
    return whole[start : start + length + (part < longer)]


def shuffled(pictures: int, seed: int, epoch: int) -> list[int]:
    # RandomState, unlike NumPy's newer generators, gives the same order in every version.
    order: list[int] = np.random.RandomState([seed, epoch]).permutation(pictures).tolist()
    return order


def square_batches(pictures: int, batch: int, size: int) -> list[ValidationBatch]:
    return [ValidationBatch(indices, (size, size)) for indices in _cut_up(range(pictures), batch)]


def rectangular_batches(ratios: Sequence[float], batch: int, size: int) -> list[ValidationBatch]:
    """Batches of pictures of like shape, each with a crop of its mean width over height."""
    order = sorted(range(len(ratios)), key=ratios.__getitem__)
    return [
        ValidationBatch(indices, _rectangle(size, sum(ratios[i] for i in indices) / len(indices)))
        for indices in _cut_up(order, batch)
    ]


def validation_share(
    batches: list[ValidationBatch], rank: int, workers: int
) -> list[ValidationBatch]:
    """Whole batches, so that crops, and so the accuracy, do not depend on the worker count."""
    return [batches[index] for index in even_part(range(len(batches)), rank, workers)]


def _rectangle(size: int, ratio: float) -> tuple[int, int]:
    stretch = min(max(ratio, 1 / ratio), _MOST_STRETCH)
    long_side = max(size, int(size * stretch) // 8 * 8)
    return (long_side, size) if ratio > 1 else (size, long_side)


def _cut_up(indices: Sequence[int], length: int) -> list[Sequence[int]]:
    return [indices[start : start + length] for start in range(0, len(indices), length)]


def _divide_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
