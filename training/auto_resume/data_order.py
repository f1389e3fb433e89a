"""The random state from which data loaders draw an epoch's order."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from .._randomness import random_state, set_random_state


def order_state(loaders: Iterable[Any]) -> dict[str, Any]:
    """Return the state of the global generators, and of those that the loaders have."""
    return {"global": random_state(), "own": [own.get_state() for own in _generators(loaders)]}


def set_order_state(loaders: Iterable[Any], state: dict[str, Any]) -> None:
    set_random_state(state["global"])
    for generator, saved in zip(_generators(loaders), state["own"]):
        generator.set_state(saved)


def _generators(owners: Iterable[Any]) -> Iterator[torch.Generator]:
    for owner in filter(lambda owner: owner is not None, owners):
        if isinstance(generator := getattr(owner, "generator", None), torch.Generator):
            yield generator
        inner = (getattr(owner, name, None) for name in ("sampler", "batch_sampler"))
        yield from _generators(part for part in inner if part is not owner)
