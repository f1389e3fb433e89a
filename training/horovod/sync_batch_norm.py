"""Batch normalization over the batches of all ranks."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from .basics import size
from .mpi_ops import Sum, allreduce


class SyncBatchNorm(_BatchNorm):
    """Like torch's BatchNorm1d, 2d and 3d. In training, the statistics are those of all ranks."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or size() == 1:
            return super().forward(input)
        self._check_input_dim(input)
        values = input.to(torch.promote_types(input.dtype, torch.float32))
        count, mean, variance = _joint_statistics(values)
        if self.track_running_stats:
            self._track(mean, variance * count / (count - 1).clamp(min=1))
        scale = torch.rsqrt(variance + self.eps)
        shift = torch.zeros_like(scale)
        if self.affine:
            scale, shift = scale * self.weight, self.bias
        mean, scale, shift = (_by_channel(part, values) for part in (mean, scale, shift))
        return ((values - mean) * scale + shift).to(input.dtype)

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"expected at least 2 dimensions, not {input.dim()}")

    @torch.no_grad()
    def _track(self, mean: Tensor, variance: Tensor) -> None:
        assert self.num_batches_tracked is not None
        self.num_batches_tracked += 1
        share = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        for running, new in ((self.running_mean, mean), (self.running_var, variance)):
            assert running is not None
            running.lerp_(new.to(running.dtype), share)


def _joint_statistics(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each channel's count, mean and variance. A rank's batch may be of any size."""
    others = [0, *range(2, values.dim())]
    count = values.numel() // values.shape[1]
    mean = values.sum(others) / max(count, 1)
    spread = (values - _by_channel(mean, values)).square().sum(others)
    # In double precision, since the variance is a small difference of two large numbers.
    mean = mean.double()
    own = torch.stack([torch.full_like(mean, count), count * mean, spread + count * mean.square()])
    counts, sums, squares = allreduce(own, name="SyncBatchNorm", op=Sum)
    return counts, sums / counts, squares / counts - (sums / counts).square()


def _by_channel(numbers: Tensor, values: Tensor) -> Tensor:
    return numbers.to(values.dtype).view(-1, *[1] * (values.dim() - 2))
