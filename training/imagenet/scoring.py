"""From a batch of bytes to its loss and hits, without leaving the device."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import nn

from .loading import NO_LABEL

_MEANS = (0.485, 0.456, 0.406)
_DEVIATIONS = (0.229, 0.224, 0.225)
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": None}


class Score(NamedTuple):
    """The loss and accuracy over some pictures."""

    pictures: int
    loss: float
    top1: float
    """A percentage, as is top5."""
    top5: float

    @classmethod
    def from_tally(cls, tally: torch.Tensor) -> Score:
        pictures, loss, top1, top5 = tally.tolist()
        divisor = max(pictures, 1)
        return cls(int(pictures), loss / divisor, 100 * top1 / divisor, 100 * top5 / divisor)


def empty_tally(device: torch.device) -> torch.Tensor:
    """Sums of pictures, loss, top-1 hits and top-5 hits. Tallies add up."""
    return torch.zeros(4, dtype=torch.float64, device=device)


def best_precision(device: torch.device) -> str:
    if device.type != "cuda":
        return "fp32"
    return "bf16" if torch.cuda.get_device_capability(device) >= (8, 0) else "fp16"


class Scorer(nn.Module):
    """Wraps a model with normalisation, mixed precision and the loss."""

    def __init__(self, model: nn.Module, precision: str, device: torch.device) -> None:
        super().__init__()
        self.model = model
        self._dtype = _DTYPES[precision]
        self._means = 255 * torch.tensor(_MEANS, device=device)
        self._deviations = 255 * torch.tensor(_DEVIATIONS, device=device)
        self._compiled_shapes: set[tuple[int, ...]] = set()
        self._compiled_logits = self.logits

    def compile_for(self, shapes: set[tuple[int, ...]]) -> None:
        """Compile training on batches of exactly these shapes, and on no others."""
        if shapes and shapes != self._compiled_shapes:
            torch.compiler.reset()  # Earlier phases' code would count towards torch's limit.
            self._compiled_logits = torch.compile(self.logits, dynamic=False)
        self._compiled_shapes = shapes

    def forward(
        self, pixels: torch.Tensor, labels: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the summed loss and the tally."""
        compiled = self.training and tuple(pixels.shape) in self._compiled_shapes
        logits = self._compiled_logits(pixels) if compiled else self.logits(pixels)
        loss = nn.functional.cross_entropy(logits, labels, ignore_index=NO_LABEL, reduction="sum")
        hits = logits.detach().topk(min(5, logits.shape[1])).indices == labels[:, None]
        sums = ((labels != NO_LABEL).sum(), loss.detach(), hits[:, 0].sum(), hits.sum())
        return loss, torch.stack([value.double() for value in sums])

    def logits(self, pixels: torch.Tensor) -> torch.Tensor:
        # The bytes are already in channels-last order, so the permutation copies nothing.
        pictures = ((pixels - self._means) / self._deviations).permute(0, 3, 1, 2)
        with torch.autocast(pixels.device.type, self._dtype, enabled=self._dtype is not None):
            logits: torch.Tensor = self.model(pictures)
        return logits.float()
