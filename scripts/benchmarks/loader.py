"""The ImageNet loader on one core, beside a plain Pillow open, crop and resize.

The pictures are the two photographs that come with scikit-learn, saved at quality 90.
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
from measuring import medians, missed, report, scratch
from PIL import Image
from sklearn.datasets import load_sample_images

from gpulaunch_training.imagenet.loading import Request, decode
from gpulaunch_training.imagenet.pictures import RandomCrop

BATCH, ROUNDS, TARGET = 128, 15, 2
# Stored width and height, and crop: ImageNet's usual picture, then its two shrunk copies.
CASES = [((500, 375), 224), ((469, 352), 224), ((213, 160), 128)]


def plain(request: Request) -> None:
    pixels = np.empty((len(request.paths), *request.crop.shape, 3), dtype=np.uint8)
    for index, path in enumerate(request.paths):
        with Image.open(path) as picture:
            cut = request.crop.cut(*picture.size, index)
            region = picture.convert("RGB").crop(cut.box)
        region = region.resize(request.crop.shape, Image.Resampling.BILINEAR)
        if cut.mirrored:
            region = region.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        pixels[index] = np.asarray(region)


def photographs(stored: tuple[int, int], size: int, batch: int) -> Request:
    """Save the photographs here, and return a request for a batch of their crops."""
    for number, photograph in enumerate(load_sample_images().images):
        picture = Image.fromarray(photograph).resize(stored, Image.Resampling.LANCZOS)
        picture.save(f"{number}.jpg", quality=90)
    paths = [f"{index % 2}.jpg" for index in range(batch)]
    crop = RandomCrop(size, min_scale=0.08, flip=True, seed=0, epoch=0)
    return Request(paths, [0] * batch, range(batch), crop)


def measure(stored: tuple[int, int], size: int) -> tuple[str, float]:
    request = photographs(stored, size, BATCH)
    ours, theirs = medians(ROUNDS, partial(decode, request), partial(plain, request))
    kilobytes = sum(Path(path).stat().st_size for path in request.paths) / BATCH / 1000
    rates = f"{BATCH / ours:.0f} a second; Pillow {BATCH / theirs:.0f}"
    return f"{rates}; {theirs / ours:.2f} x ({kilobytes:.0f} kB files)", theirs / ours


if __name__ == "__main__":
    torch.set_num_threads(1)
    with scratch():
        for stored, size in CASES:
            figures, ratio = measure(stored, size)
            what = f"{stored[0]} x {stored[1]} to {size}"
            report(what, figures, f"at least {TARGET} x", ratio >= TARGET)
    sys.exit(bool(missed))
