"""Decoding one picture and cutting it to shape."""

from __future__ import annotations

import math
import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from PIL import Image, UnidentifiedImageError

_VALIDATION_MARGIN = 1.14
_MOST_CROP_STRETCH = 4 / 3


class UnreadablePicture(Exception):
    """The message names the file and the cause."""


class Cut(NamedTuple):
    """A region of a picture, and what to make of it."""

    box: tuple[float, float, float, float]
    width: int
    height: int
    mirrored: bool = False


@dataclass(frozen=True)
class RandomCrop:
    """Training's augmentation. It depends only on the seed, the epoch and the picture's index."""

    size: int
    min_scale: float
    flip: bool
    seed: int
    epoch: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.size, self.size

    def cut(self, width: int, height: int, index: int) -> Cut:
        chance = random.Random(f"{self.seed} {self.epoch} {index}")
        box_width, box_height = self._box_size(width, height, chance)
        left = chance.random() * (width - box_width)
        top = chance.random() * (height - box_height)
        mirrored = self.flip and chance.random() < 0.5
        return Cut((left, top, left + box_width, top + box_height), *self.shape, mirrored)

    def _box_size(self, width: int, height: int, chance: random.Random) -> tuple[float, float]:
        for _ in range(10):
            side = math.sqrt(width * height * chance.uniform(self.min_scale, 1))
            stretch = math.sqrt(_MOST_CROP_STRETCH ** chance.uniform(-1, 1))
            if side * stretch <= width and side / stretch <= height:
                return side * stretch, side / stretch
        return min(width, height * _MOST_CROP_STRETCH), min(height, width * _MOST_CROP_STRETCH)


@dataclass(frozen=True)
class CentreCrop:
    """Validation's view: the middle, with the picture's shorter side at 1.14 times the crop's."""

    shape: tuple[int, int]
    """Width and height."""

    def cut(self, width: int, height: int, index: int) -> Cut:
        scale = max(
            int(min(self.shape) * _VALIDATION_MARGIN) / min(width, height),
            # A picture squarer than its batch's rectangle is enlarged to fill it.
            self.shape[0] / width,
            self.shape[1] / height,
        )
        left = max(0, (width - self.shape[0] / scale) / 2)
        top = max(0, (height - self.shape[1] / scale) / 2)
        return Cut((left, top, width - left, height - top), *self.shape)


def load_crop(path: str, crop: RandomCrop | CentreCrop, index: int) -> Image.Image:
    with opened(path) as picture:
        return apply_cut(picture, crop.cut(*picture.size, index))


def aspect_ratio(path: str) -> float:
    """Width over height, from the header alone. An unreadable picture counts as square."""
    try:
        with opened(path) as picture:
            return picture.width / picture.height
    except UnreadablePicture:
        return 1.0


@contextmanager
def opened(path: str) -> Iterator[Image.Image]:
    """Open a picture by its content. Any failure in the block becomes UnreadablePicture."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About EXIF and transparency, which are not used.
            with Image.open(path) as picture:
                yield picture
    except MemoryError:
        raise
    except UnidentifiedImageError:
        raise UnreadablePicture(f"{path}: not a picture") from None
    except Exception as error:  # Pillow's decoders raise nearly every built-in type.
        raise UnreadablePicture(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def apply_cut(
    picture: Image.Image, cut: Cut, smoothing: int = Image.Resampling.BILINEAR
) -> Image.Image:
    """Decode a freshly opened picture, and return the cut in RGB."""
    left, top, right, bottom = cut.box
    width, height = picture.size
    # A JPEG decodes much faster at a half, a quarter or an eighth of its size.
    needed = (
        math.ceil(width * cut.width / (right - left)),
        math.ceil(height * cut.height / (bottom - top)),
    )
    reduced = picture.draft(None, needed)
    scale = reduced[1][2] / width if reduced else 1
    box = (left * scale, top * scale, min(right, width) * scale, min(bottom, height) * scale)
    result = _in_rgb(picture).resize((cut.width, cut.height), smoothing, box)
    return result.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if cut.mirrored else result


def _in_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I"):  # 16-bit grey, which a plain conversion would clip to white.
        picture = picture.convert("I").point(lambda value: value * (1 / 256))
    return picture if picture.mode == "RGB" else picture.convert("RGB")
