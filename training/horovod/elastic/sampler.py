"""Sharing out what is left of an epoch."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping, Sized

from torch.utils.data import Sampler

from ..basics import rank, size


class ElasticSampler(Sampler[int]):
    """Like DistributedSampler, but after a reset it leaves out the batches that were recorded."""

    processed_num: int

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        self.dataset, self.shuffle, self.seed = dataset, shuffle, seed
        self.set_epoch(0)

    @property
    def processed_num_samples(self) -> int:
        return self.processed_num

    @processed_num_samples.setter
    def processed_num_samples(self, count: int) -> None:
        self.processed_num = count

    @property
    def remaining_indices(self) -> list[int]:
        """What was left of the epoch at the last reset, for all workers."""
        order = list(range(len(self.dataset)))
        if self.shuffle:
            random.Random(self.seed + self.epoch).shuffle(order)
        return order[self._start :]

    def set_epoch(self, epoch: int) -> None:
        """Forget the recorded batches. Call it when an epoch ends, not when one resumes."""
        self.load_state_dict({"epoch": epoch, "processed_num": 0})

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Count the next batch, of every worker, as done."""
        self.processed_num += batch_size * self.num_replicas

    def state_dict(self) -> dict[str, int]:
        """Return the epoch, and the count under both Horovod's name and the first release's."""
        count = self.processed_num
        return {"epoch": self.epoch, "processed_num": count, "processed_num_samples": count}

    def load_state_dict(self, state_dict: Mapping[str, int]) -> None:
        self.epoch = state_dict["epoch"]
        # The first release stored it under the longer name.
        key = "processed_num" if "processed_num" in state_dict else "processed_num_samples"
        self.processed_num = state_dict[key]
        self.reset()

    def reset(self) -> None:
        self.rank, self.num_replicas = rank(), size()
        self._start = min(self.processed_num, len(self.dataset))
        self.num_samples = -((self._start - len(self.dataset)) // self.num_replicas)
        self.total_size = self.num_samples * self.num_replicas

    def __iter__(self) -> Iterator[int]:
        left = self.remaining_indices
        # Going round again gives every worker the same number.
        places = range(self.rank, self.total_size, self.num_replicas)
        return (left[place % len(left)] for place in places)

    def __len__(self) -> int:
        return self.num_samples
