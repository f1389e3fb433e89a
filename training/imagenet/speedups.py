"""Deciding whether kernel tuning and torch.compile will save more time than they take."""

from __future__ import annotations

import importlib.util
import os
import shutil
import sysconfig

import torch

# For ResNet-50 on an H200, tuning a batch shape takes about 12 s and saves 60 microseconds on a
# picture of 224 pixels. Compiling it takes about 80 s, and saves 35 more.
_PIXELS_WORTH_TUNING = 250_000 * 224 * 224
_PIXELS_WORTH_COMPILING = 2_500_000 * 224 * 224


def tuning_pays(pixels: int) -> bool:
    """For a worker that has this many pixels to train on, in batches of one shape."""
    return pixels >= _PIXELS_WORTH_TUNING


def compiling_pays(pixels: int, device: torch.device) -> bool:
    return pixels >= _PIXELS_WORTH_COMPILING and can_compile(device)


def can_compile(device: torch.device) -> bool:
    """Whether Triton is here, with the GPU, C compiler and Python headers that it needs."""
    return (
        device.type == "cuda"
        and torch.cuda.get_device_capability(device) >= (8, 0)
        and importlib.util.find_spec("triton") is not None
        and any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang")))
        and os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h"))
    )
