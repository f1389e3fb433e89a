"""Writes that a supervisor makes later if the client's disk is full, read-only or gone.

In any other process a write that fails raises, as usual.

Only renting and starting an attempt wait for the disk (`RunContext.await_recorded`), as a successor
could not find what they made.
"""

import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

_PROBE_BYTES = 1 << 18  # More than a record takes, so that a nearly full disk counts as full.

_is_enabled = False
_failed: dict[Path, tuple[Callable[[], object], OSError]] = {}
_lock = threading.Lock()


def enable() -> None:
    """From now on, keep this process's failed writes for `catch_up`."""
    global _is_enabled
    _is_enabled = True


def write(path: Path, action: Callable[[], object]) -> bool:
    """Call `action`, which brings `path` up to date and is safe to repeat. Return if it worked."""
    with _lock:
        _failed.pop(path, None)
    try:
        action()
    except OSError as error:
        if not _is_enabled:
            raise
        with _lock:
            _failed[path] = (action, error.with_traceback(None))
        return False
    return True


def is_waiting(path: Path) -> bool:
    return path in _failed


def catch_up() -> dict[Path, OSError]:
    """Try the failed writes again, and return the errors of those that still fail."""
    errors = {}
    for path, entry in _failed.copy().items():
        try:
            if _failed.get(path) is entry:
                entry[0]()
        except OSError as error:
            errors[path] = error
            continue
        with _lock:
            if _failed.get(path) is entry:
                del _failed[path]
    return errors


def probe(folder: Path) -> OSError | None:
    """Return why nothing can be written in this folder, or None."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(_PROBE_BYTES))
    except OSError as error:
        return error
    return None


def problem_text(folder: Path, error: OSError) -> str:
    """Say that the fault is the client's, as the error alone would pass for a machine's."""
    return f"this computer cannot write to {folder}: {error.strerror or error}"
