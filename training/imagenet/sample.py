"""A small generated picture set: ten figures, in random colours, places and sizes.

Colours say nothing about the class, so a model has to learn the figures' forms.
"""

from __future__ import annotations

import fcntl
import random
from pathlib import Path

import numpy as np
import numpy.typing as npt
from PIL import Image

_PICTURES_A_CLASS = {"train": 200, "val": 50}
_SIDES = range(36, 45)
CLASSES = (
    "bars",
    "columns",
    "cross",
    "disc",
    "dots",
    "frame",
    "plus",
    "ring",
    "square",
    "triangle",
)


def generate_once(scratch: Path) -> Path:
    """Return the set's folder under `scratch`. Of workers that call together, one writes it."""
    root = scratch / "generated-figures-1"  # The number changes whenever the pictures do.
    root.mkdir(parents=True, exist_ok=True)
    with (root / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (root / ".complete").exists():
            _write_all(root)
            (root / ".complete").touch()
    return root


def _write_all(root: Path) -> None:
    grain = np.random.RandomState(0).normal(0, 10, (256, 256, 3))
    for split, count in _PICTURES_A_CLASS.items():
        for name in CLASSES:
            folder = root / split / name
            folder.mkdir(parents=True, exist_ok=True)
            for number in range(count):
                picture = _draw(name, random.Random(f"{split} {name} {number}"), grain)
                picture.save(folder / f"{number:03}.jpg", quality=90)


def _draw(name: str, chance: random.Random, grain: npt.NDArray[np.float64]) -> Image.Image:
    width, height = chance.choice(_SIDES), chance.choice(_SIDES)
    radius = chance.uniform(9, 14)
    x = (np.arange(width)[None, :] - width / 2 - chance.uniform(-4, 4)) / radius
    y = (np.arange(height)[:, None] - height / 2 - chance.uniform(-4, 4)) / radius
    colours = [[chance.uniform(low, low + 110) for _ in range(3)] for low in (0, 145)]
    chance.shuffle(colours)
    pixels = np.where(_figure(name, x, y)[:, :, None], *colours)
    top, left = chance.randrange(200), chance.randrange(200)
    pixels += grain[top : top + height, left : left + width]
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def _figure(
    name: str, x: npt.NDArray[np.float64], y: npt.NDArray[np.float64]
) -> npt.NDArray[np.bool_]:
    """Which points are inside the figure, which spans -1 to 1 each way."""
    across, down = abs(x), abs(y)
    distance, reach = np.hypot(x, y), np.maximum(across, down)
    inside: npt.NDArray[np.bool_] = {
        "bars": abs(down - 0.4) > 0.2,
        "columns": abs(across - 0.4) > 0.2,
        "cross": abs(across - down) < 0.3,
        "disc": distance < 1,
        "dots": np.hypot(across - 0.6, down - 0.6) < 0.35,
        "frame": reach > 0.65,
        "plus": np.minimum(across, down) < 0.22,
        "ring": abs(distance - 0.8) < 0.2,
        "square": reach < 0.9,
        "triangle": across < (y + 1) / 2,
    }[name]
    return inside & (reach < 1)
