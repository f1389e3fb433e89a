"""Training crops of JPEGs at twice Pillow's speed, where simplejpeg is installed.

The pixels are decoded by libjpeg-turbo, as in Pillow. The gain is from torch's vectorised resize,
and from not decoding the rows below the crop.

It is used on x86 only. A crop is decoded at the smallest scale that serves, so its pixels differ
slightly from Pillow's. Validation, other formats and damaged files always use Pillow.
"""

from __future__ import annotations

import math
import struct
from pathlib import Path

import torch

from .pictures import RandomCrop

try:
    import simplejpeg
except (ImportError, ValueError):  # The second if it was built for another NumPy.
    IS_AVAILABLE = False
else:  # On other processors, torch's resize of bytes may be slower than Pillow's.
    IS_AVAILABLE = torch.backends.cpu.get_cpu_capability().startswith("AVX")

_END_OF_IMAGE = b"\xff\xd9"
_COLOUR_FRAME = b"\xff\xc0\x00\x11\x08"  # Begins the header of a baseline JPEG with three colours.
_MOST_PIXELS = 50_000_000  # Pillow decides whether a larger picture is safe to decode.
_SPARE_ROWS = 2  # A row's colours are blended with those of the next.


def load_crop(path: str, crop: RandomCrop, index: int) -> torch.Tensor | None:
    """Return bytes shaped (row, column, colour), or None unless it is a whole, ordinary JPEG."""
    try:
        data = Path(path).read_bytes()
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
        is_ordinary = colours in ("YCbCr", "Gray") and width * height <= _MOST_PIXELS
        if not (is_ordinary and data.endswith(_END_OF_IMAGE)):
            return None
        cut = crop.cut(width, height, index)
        left, top, right, bottom = cut.box
        # A JPEG decodes much faster at a half, a quarter or an eighth of its size.
        most = min((right - left) / cut.width, (bottom - top) / cut.height)
        shrink = next((factor for factor in (8, 4, 2) if factor <= most), 1)
        rows = min(height, math.ceil(bottom) + _SPARE_ROWS * shrink)
        pixels = simplejpeg.decode_jpeg(
            _with_height(data, width, height, rows),
            min_width=math.ceil(width / shrink),
            strict=False,  # It would object to the rows that are left over.
        )
    except (OSError, ValueError, KeyError):
        return None
    if pixels.shape[1] != math.ceil(width / shrink):  # A tiny picture, reduced further.
        return None
    region = torch.from_numpy(pixels[_between(top, bottom, shrink), _between(left, right, shrink)])
    resized = torch.nn.functional.interpolate(
        region[None].permute(0, 3, 1, 2), (cut.height, cut.width), mode="bilinear", antialias=True
    )
    result: torch.Tensor = resized[0].permute(1, 2, 0)
    return result.flip(1) if cut.mirrored else result


def _with_height(data: bytes, width: int, height: int, rows: int) -> bytes:
    """Return the JPEG with a header that claims only `rows`, so that the decoder stops there."""
    old, new = (_COLOUR_FRAME + struct.pack(">HH", count, width) for count in (height, rows))
    return data.replace(old, new, 1)


def _between(start: float, end: float, shrink: int) -> slice:
    """Return the whole pixels of the reduced picture that are nearest to a range. At least one."""
    last = max(1, round(end / shrink))
    return slice(min(round(start / shrink), last - 1), last)
