"""Following a folder of log files while the script that fills it runs."""

from __future__ import annotations

import os
import time
from contextlib import suppress

from ...common.masking import mask, secret_forms
from ...common.polling import polls
from ...common.protocol.commands import LogUpdate
from ...common.state_files import load_json
from ..paths import AgentPaths
from . import commands

_CHUNK = 1 << 20


def read_logs(
    agent_dir: AgentPaths,
    folder: str,
    offsets: dict[str, int],
    known_exits: list[str],
    command: str | None,
    secrets: str | None,
    timeout: float,
    final: bool = False,
) -> tuple[LogUpdate, bytes]:
    values = secret_forms(secrets)
    for _ in polls(timeout, longest=0.1, pause=0.02):
        # The order matters: all that was written before the end or an exit is then read.
        status = commands.exit_status(agent_dir, command) if command else None
        names = _listing(folder)
        exits = {
            name: load_json(os.path.join(folder, name))
            for name in names
            if name.endswith(".exit") and name not in known_exits
        }
        logs = [name for name in _listing(folder) if name.endswith(".log")]
        # The ranks share one allowance, so the launcher's memory does not grow with their number.
        most = max(_CHUNK // max(1, len(logs)), 1 << 16)
        is_last = final or bool(status)
        chunks = {
            name: _read(os.path.join(folder, name), offsets.get(name, 0), most, values, is_last)
            for name in logs
        }
        if status or exits or any(chunks.values()):
            break
    more = any(len(chunk) >= most for chunk in chunks.values())
    reply: LogUpdate = {
        "sizes": [(name, len(chunk)) for name, chunk in chunks.items()],
        "exits": exits,
        "status": None if more else status,
        "more": more,
        "time": time.time(),
        "training_began": _training_began(folder),
    }
    return reply, b"".join(chunks.values())


def _training_began(folder: str) -> float | None:
    """Return the time of the best mark that `gpulaunch_training._training_start` has left."""
    for name in ("stepped", "imported"):
        with suppress(FileNotFoundError):
            return os.path.getmtime(os.path.join(folder, name))
    return None


def _read(path: str, offset: int, most: int, secrets: list[bytes], final: bool) -> bytes:
    # A margin on both sides shows a secret that straddles the edge of this chunk.
    margin = max(map(len, secrets), default=0)
    before = min(offset, margin)
    with open(path, "rb") as file:
        file.seek(offset - before)
        data = file.read(before + most + margin)
    end = len(data) if final else len(data) - _unfinished(data, secrets)
    return mask(data, secrets)[before : min(end, before + most)]


def _unfinished(data: bytes, secrets: list[bytes]) -> int:
    """Return how many of the last bytes may be the start of a secret that is not whole yet."""
    last = data[-1] if data else None
    sizes = (
        size
        for secret in secrets
        for size, byte in enumerate(secret[:-1], 1)
        if byte == last and data.endswith(secret[:size])
    )
    return max(sizes, default=0)


def _listing(folder: str) -> list[str]:
    with suppress(FileNotFoundError):
        return sorted(os.listdir(folder))
    return []
