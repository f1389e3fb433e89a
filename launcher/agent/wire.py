"""The frames that the launcher and the agent exchange: a JSON header, then raw bytes."""

from __future__ import annotations

import json
import struct
from typing import IO, Any

# The agent's first line. Whatever a start-up file printed before it is skipped.
GREETING = b"gpulaunch agent ready\n"

_SIZES = struct.Struct("!II")


def send(stream: IO[bytes], header: dict[str, Any], data: bytes = b"") -> None:
    text = json.dumps(header, separators=(",", ":")).encode()
    stream.write(_SIZES.pack(len(text), len(data)) + text)
    stream.write(data)
    stream.flush()


def receive(stream: IO[bytes]) -> tuple[dict[str, Any], bytes]:
    """Read one frame. Raises EOFError when the other side has gone."""
    text_size, data_size = _SIZES.unpack(_read(stream, _SIZES.size))
    return json.loads(_read(stream, text_size)), _read(stream, data_size)


def _read(stream: IO[bytes], size: int) -> bytes:
    data = stream.read(size)
    if len(data) < size:
        raise EOFError
    return data
