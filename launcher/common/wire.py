"""The frames that the launcher and the agents exchange: a JSON header, then raw bytes."""

from __future__ import annotations

import errno
import json
import struct
import zlib
from typing import IO, Any, Mapping

# The agent's first line. Whatever a start-up file printed before it is skipped.
GREETING = b"gpulaunch agent ready\n"

MOST_BYTES = 1 << 30  # Of each part of a frame, which both ends hold in memory.

_PREFIX = struct.Struct("!II??")  # Each part's size, then whether each is compressed.
_SAMPLE = 32768


def frame(header: Mapping[str, object], data: bytes = b"", compress: bool = False) -> bytes:
    """Encode one frame. With `compress`, each part is compressed if that pays."""
    text, text_is_packed = _pack(json.dumps(header, separators=(",", ":")).encode(), compress)
    data, data_is_packed = _pack(data, compress)
    return _PREFIX.pack(len(text), len(data), text_is_packed, data_is_packed) + text + data


def receive(stream: IO[bytes]) -> tuple[Any, bytes]:
    """Read one frame. Raises EOFError when the other side has gone."""
    text_size, size, text_is_packed, is_packed = _PREFIX.unpack(_read(stream, _PREFIX.size))
    return json.loads(_read(stream, text_size, text_is_packed)), _read(stream, size, is_packed)


def check_size(size: int, path: str | None = None) -> None:
    """Raise OSError if this many bytes do not fit in a frame."""
    if size > MOST_BYTES:
        problem = "Over 1 GiB, the limit for one request (`upload` and `download` have none)"
        raise OSError(errno.EFBIG, problem, path) if path else OSError(errno.EFBIG, problem)


def _pack(data: bytes, compress: bool) -> tuple[bytes, bool]:
    check_size(len(data))
    # A sample from the middle shows cheaply whether this is text, or weights and pictures.
    middle = max(0, (len(data) - _SAMPLE) // 2)
    sample = data[middle : middle + _SAMPLE]
    if compress and len(data) > 1000 and len(zlib.compress(sample, 1)) < 0.8 * len(sample):
        return zlib.compress(data, 1), True
    return data, False


def _read(stream: IO[bytes], size: int, is_packed: bool = False) -> bytes:
    check_size(size)
    data = stream.read(size)
    if len(data) < size:
        raise EOFError
    if is_packed:
        data = zlib.decompressobj().decompress(data, MOST_BYTES + 1)
        check_size(len(data))
    return data
