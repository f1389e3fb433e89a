"""Which weights are frozen. A script may change that as it trains, and no checkpoint has it."""

from __future__ import annotations

from collections.abc import Mapping

import torch


def frozen_state(model: torch.nn.Module) -> dict[str, bool]:
    return {name: not weight.requires_grad for name, weight in model.named_parameters()}


def set_frozen_state(model: torch.nn.Module, state: Mapping[str, bool]) -> None:
    for name, weight in model.named_parameters():
        if state.get(name) == weight.requires_grad:
            weight.requires_grad_(not state[name])
