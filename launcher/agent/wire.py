"""The frames that the launcher and the agents exchange: a JSON header, then raw bytes."""

from __future__ import annotations

import json
import struct
import zlib
from typing import IO, Any

# The agent's first line. Whatever a start-up file printed before it is skipped.
GREETING = b"gpulaunch agent ready\n"

_PREFIX = struct.Struct("!II??")  # Each part's size, then whether each is compressed.
_SAMPLE = 32768


def frame(header: dict[str, Any], data: bytes = b"", compress: bool = False) -> bytes:
    text, text_is_packed = _pack(json.dumps(header, separators=(",", ":")).encode(), compress)
    data, data_is_packed = _pack(data, compress)
    return _PREFIX.pack(len(text), len(data), text_is_packed, data_is_packed) + text + data


def receive(stream: IO[bytes]) -> tuple[dict[str, Any], bytes]:
    """Read one frame. Raises EOFError when the other side has gone."""
    text_size, size, text_is_packed, is_packed = _PREFIX.unpack(_read(stream, _PREFIX.size))
    return json.loads(_read(stream, text_size, text_is_packed)), _read(stream, size, is_packed)


def _pack(data: bytes, compress: bool) -> tuple[bytes, bool]:
    # A sample from the middle shows cheaply whether this is text, or weights and pictures.
    middle = max(0, (len(data) - _SAMPLE) // 2)
    sample = data[middle : middle + _SAMPLE]
    if compress and len(data) > 1000 and len(zlib.compress(sample, 1)) < 0.8 * len(sample):
        return zlib.compress(data, 1), True
    return data, False


def _read(stream: IO[bytes], size: int, is_packed: bool = False) -> bytes:
    data = stream.read(size)
    if len(data) < size:
        raise EOFError
    return zlib.decompress(data) if is_packed else data
