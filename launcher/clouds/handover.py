"""Handing a terminal's cloud keys to a job's supervisor or limit enforcer, whose own are refused.

A detached process keeps the environment that it began with. While it lacks good keys it listens on
a named pipe in the job's private folder, so the keys are never written to a disk.
"""

import json
import math
import mmap
import os
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import astuple, dataclass, field
from pathlib import Path

from .. import state_dir
from ..errors import GpulaunchError
from .capabilities import CAPABILITIES

_PATTERN = "keys-*.pipe"
_LOOK_SECONDS, _OFFER_SECONDS = 0.25, 60
_MOST_BYTES = 1 << 16

_looked: dict[str, float] = {}  # When this process last looked for a job's pipes.
_offered: dict[Path, float] = {}
_shared: mmap.mmap | None = None


@dataclass(frozen=True)
class Key:
    """What signs requests to a cloud. A temporary one has a token."""

    id: str
    secret: str = field(repr=False)
    token: str = field(default="", repr=False)


class Inbox:
    """The listening end of a pipe. Making one raises OSError if the folder does not allow it."""

    def __init__(self, cloud: str, job: str) -> None:
        self._path = state_dir.home() / cloud / job / _PATTERN.replace("*", os.urandom(4).hex())
        os.mkfifo(self._path, 0o600)
        # Open for writing too, or it would be at its end whenever no terminal has it open.
        self._pipe = os.open(self._path, os.O_RDWR | os.O_NONBLOCK)

    def take(self, seconds: float) -> list[Key]:
        """Return the keys that have arrived, oldest first. Waits this long for the first."""
        keys = []
        end = time.monotonic() + seconds
        while True:
            try:
                lines = os.read(self._pipe, _MOST_BYTES).split(b"\n")
                break
            except BlockingIOError:
                if time.monotonic() >= end:
                    return []
                time.sleep(0.05)
        for line in lines:
            with suppress(ValueError, TypeError):  # Two terminals may have written at once.
                keys.append(Key(*json.loads(line)))
        return keys

    def close(self) -> None:
        os.close(self._pipe)
        with suppress(OSError):  # With no reader it is ignored, and it goes with the job.
            self._path.unlink()


def offer_keys(job: str, key_for: Callable[[str], Key], *, at_once: bool = False) -> None:
    """Give a key to those of the job's processes that ask for one. Cheap to call often.

    `key_for` is given the cloud's name, and is called only if one asks.
    """
    now = time.monotonic()
    if not at_once and now < _looked.get(job, -math.inf) + _LOOK_SECONDS:
        return
    _looked[job] = now
    for cloud in (name for name, can in CAPABILITIES.items() if can.provisions):
        # The one that asks says so in its journal or log, for as long as no good keys arrive.
        with suppress(OSError):
            for path in (state_dir.home() / cloud / job).glob(_PATTERN):
                if at_once or now > _offered.get(path, -math.inf) + _OFFER_SECONDS:
                    _offered[path] = now
                    with suppress(OSError, GpulaunchError):
                        _send(cloud, path, key_for)


def share_with_forks() -> None:
    """Set memory aside, in which each fork of this process leaves its handed key for the next."""
    global _shared
    _shared = mmap.mmap(-1, _MOST_BYTES)


def leave_for_successor(key: Key) -> None:
    if _shared is not None:
        _shared[:] = json.dumps(astuple(key)).encode().ljust(_MOST_BYTES)[:_MOST_BYTES]


def left_by_predecessor() -> list[Key]:
    with suppress(ValueError, TypeError):  # It left none, or was killed as it wrote.
        return [] if _shared is None else [Key(*json.loads(_shared[:]))]
    return []


def _send(cloud: str, path: Path, key_for: Callable[[str], Key]) -> None:
    pipe = os.open(path, os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW)  # It fails with no reader.
    try:
        found = os.fstat(pipe)
        if stat.S_ISFIFO(found.st_mode) and found.st_uid == os.geteuid():
            os.write(pipe, f"\n{json.dumps(astuple(key_for(cloud)))}\n".encode())
    finally:
        os.close(pipe)
