"""Small state files that are written whole or not at all, and file locks."""

from __future__ import annotations

import fcntl
import json
import os
import time
from contextlib import contextmanager
from typing import Any, Iterator


def save_json(path: str, value: Any) -> None:
    write_private(path, json.dumps(value).encode())


def write_private(path: str, data: bytes) -> None:
    """Write a file that only this user can read, whole or not at all."""
    partial = f"{path}.{os.urandom(4).hex()}.part"
    with open(os.open(partial, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        file.write(data)
    os.replace(partial, path)


def load_json(path: str) -> Any:
    """Return the JSON in a file, or None if there is no such file."""
    try:
        with open(path, "rb") as file:
            return json.load(file)
    except FileNotFoundError:
        return None


@contextmanager
def locked(path: str) -> Iterator[None]:
    """Hold a file's lock, waiting for it if need be."""
    with open(path, "a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def try_lock(descriptor: int, seconds: float = 0) -> bool:
    """Lock an open file, waiting at most this long. Return whether that worked."""
    end = time.monotonic() + seconds
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            if time.monotonic() >= end:
                return False
        time.sleep(0.01)


def is_held(path: str) -> bool:
    """Return whether a living process has this file locked. Unlike a pid, it is never stale."""
    try:
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True
    return False
