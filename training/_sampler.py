"""Sharing out an epoch so that any number of workers can finish it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sized

import numpy as np

from ._errors import InputError
from ._randomness import seed_from
from ._world import current_world


class ResumableSampler:
    """A batch sampler. Iterating yields this worker's batches of what is left of the epoch.

    Loaders read ahead, so iterating moves nothing: call `advance` for each batch that is trained,
    and `next_epoch` after the last. All workers get the same number of batches, none empty.

    For a bit-identical resume, give the DataLoader a `generator` of its own, and no random
    augmentation in its processes.
    """

    def __init__(
        self,
        dataset: Sized,
        batch_size: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        world = current_world()
        self.epoch = 0
        self.position = 0
        """The samples done in this epoch by all workers; below 0 if the last left some over."""
        self._rank, self._size = world.rank, world.size
        self._samples = len(dataset)
        self._shuffle, self._seed = shuffle, seed
        self._step = batch_size * world.size
        self._smallest_step = self._step if drop_last else world.size
        self._drop_last = drop_last
        if batch_size < 1:
            raise InputError(f"batch_size must be at least 1, not {batch_size}")
        if self._samples < self._smallest_step:
            raise InputError(
                f"{self._samples} samples are too few for one step of {world.size} workers"
            )

    def __iter__(self) -> Iterator[list[int]]:
        order = self._order(self.epoch)
        if self.position < 0:  # Negative places then index the end of the last epoch's order.
            order = np.concatenate([order, self._order(self.epoch - 1)[self.position :]])
        return (order[step[self._rank :: self._size]].tolist() for step in self._steps())

    def __len__(self) -> int:
        """The batches of a whole epoch, however many are left, so that schedules can use it."""
        whole, rest = divmod(self._samples, self._step)
        return whole + (rest >= self._smallest_step)

    def advance(self) -> None:
        """Count one more batch, on every worker, as done."""
        self.position = self._end_of_step(self.position)

    def next_epoch(self) -> None:
        left = self._samples - self.position
        # A run that has grown may find fewer samples left than workers. They go first next time.
        self.position = -left if left < self._size and not self._drop_last else 0
        self.epoch += 1

    def state_dict(self) -> dict[str, int]:
        return {
            "epoch": self.epoch,
            "position": self.position,
            "samples": self._samples,
            "seed": self._seed,
        }

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        if state["position"] and state["samples"] != self._samples:
            raise InputError(
                f"the checkpoint stopped within an epoch of {state['samples']} samples, "
                f"and the dataset has {self._samples}"
            )
        self.epoch, self.position, self._seed = state["epoch"], state["position"], state["seed"]

    def _order(self, epoch: int) -> np.ndarray:
        if not self._shuffle:
            return np.arange(self._samples)
        # RandomState, unlike NumPy's newer generators, gives the same order in every version.
        return np.random.RandomState(seed_from(self._seed, epoch)).permutation(self._samples)

    def _steps(self) -> list[range]:
        steps, start = [], self.position
        while (end := self._end_of_step(start)) > start:
            steps.append(range(start, end))
            start = end
        return steps

    def _end_of_step(self, start: int) -> int:
        left = self._samples - start
        if left < self._smallest_step:
            return start
        # A remainder too small to give each worker a sample joins the step before it.
        if left < self._step + self._size and not self._drop_last:
            return self._samples
        return start + self._step
