"""The operation with which a client brings its mirror of a run up to date, on a controller."""

from __future__ import annotations

import glob
import os
import time
import zlib
from contextlib import suppress

from ...common.protocol.mirror import Export, ExportRequest
from ...common.state_files import is_held
from ..paths import AgentPaths

_MOST_BYTES = 16 << 20  # Of a record. A script's result.json is one, and may have any size.


def export_run(agent_dir: AgentPaths, request: ExportRequest) -> Export:
    with suppress(OSError), open(request["visited"], "wb"):
        os.utime(request["visited"])
    # In the order that makes each reading at least as new as the one before it.
    export = Export(
        is_supervised=is_held(request["lock"]),
        awake_age=_age(request["awake"]),
        versions={},
        texts={},
        sizes={},
    )
    for path in _matches(request["records"]):
        with suppress(FileNotFoundError), open(path, "rb") as file:
            data = file.read(_MOST_BYTES + 1)
            if len(data) > _MOST_BYTES:
                continue
            export["versions"][path] = version = f"{len(data)}-{zlib.crc32(data):08x}"
            if version != request["known"].get(path):
                export["texts"][path] = data.decode(errors="surrogateescape")
    for path in _matches(request["logs"]):
        with suppress(FileNotFoundError):
            info = os.stat(path)
            export["sizes"][path] = [info.st_ino, info.st_size]
    return export


def _matches(patterns: list[str]) -> list[str]:
    found = (path for pattern in patterns for path in sorted(glob.glob(pattern)))
    return [path for path in found if os.path.isfile(path) and not os.path.islink(path)]


def _age(path: str) -> float | None:
    try:
        return max(0.0, time.time() - os.stat(path).st_mtime)
    except FileNotFoundError:
        return None
