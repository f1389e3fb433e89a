"""Copies of a state, cheap enough to take after every batch."""

from __future__ import annotations

import copy
from typing import Any, TypedDict

from torch import Tensor


class Snapshot(TypedDict):
    """An elastic state as it was at a commit."""

    objects: dict[str, Any]
    """State dicts, copied."""
    values: dict[str, Any]
    """Everything else, by reference."""


def copied(value: Any, spare: Any = None, device: str | None = None) -> Any:
    """A deep copy that overwrites the tensors of `spare`, an earlier copy, where they fit."""
    if isinstance(value, (int, float, str)):  # deepcopy is slow to find that out.
        return value
    if type(value) is list:
        return [copied(item, device=device) for item in value]
    if isinstance(value, Tensor):
        if isinstance(spare, Tensor) and _kind(spare) == _kind(value) and not value.is_sparse:
            return spare.copy_(value.detach())
        return value.detach().to(device or value.device, copy=True)
    if isinstance(value, dict):
        spares = spare if isinstance(spare, dict) else {}
        result = copy.copy(value)  # Keeps the versions that a module's state dict carries.
        for key, item in value.items():
            result[key] = copied(item, spares.get(key), device)
        return result
    return copy.deepcopy(value)


def _kind(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.device
