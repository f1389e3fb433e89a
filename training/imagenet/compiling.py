"""Deciding whether torch.compile will save more time than it takes."""

from __future__ import annotations

import importlib.util
import os
import shutil
import sysconfig

import torch

# ResNet-50 on an H100 repays its compilation after about this many training pixels.
_BREAK_EVEN_PIXELS = 1_000_000 * 224 * 224


def compiling_pays(device: torch.device, pictures: int, size: int) -> bool:
    """For a worker that has `pictures` of one size ahead of it."""
    return pictures * size * size >= _BREAK_EVEN_PIXELS and can_compile(device)


def can_compile(device: torch.device) -> bool:
    """Whether Triton is here, with the GPU, C compiler and Python headers that it needs."""
    return (
        device.type == "cuda"
        and torch.cuda.get_device_capability(device) >= (8, 0)
        and importlib.util.find_spec("triton") is not None
        and any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang")))
        and os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h"))
    )
