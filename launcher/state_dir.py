"""The launcher's folder on the client, $GPULAUNCH_HOME, and the locks in it."""

import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from .common.state_files import is_held, try_lock

# The locks that a supervisor or another command may hold while it hangs.
_JOB_LOCKS = ("down-", "job-", "ledger-", "run-")
_patience: float | None = None


def home() -> Path:
    return Path(os.environ.get("GPULAUNCH_HOME") or "~/.gpulaunch").expanduser().absolute()


def folder(*parts: str) -> Path:
    """Return a folder under `home()`, made if need be."""
    home().mkdir(mode=0o700, parents=True, exist_ok=True)
    path = home().joinpath(*parts)
    path.mkdir(parents=True, exist_ok=True)
    return path


def run_numbers(name: str) -> list[int]:
    """Return the numbers of a name's runs, oldest first."""
    paths = (home() / "runs" / name).glob("*/run.json")
    return sorted(int(p.parent.name) for p in paths if re.fullmatch("[0-9]+", p.parent.name))


def check_writable() -> None:
    """Raise OSError if `home()` is full or read-only. One that does not exist is not made."""
    import tempfile

    if not home().exists():
        return
    try:
        with tempfile.TemporaryFile(dir=folder("locks"), buffering=0) as file:
            file.write(bytes(4096))
    except OSError as error:
        raise OSError(f"cannot write to {home()}: {error.strerror}") from None


def is_locked(name: str) -> bool:
    return is_held(str(home() / "locks" / name))


@contextmanager
def lock(name: str) -> Iterator[None]:
    """Keep other launchers on this computer out of the same step."""
    with _open_lock(folder("locks") / name) as file:
        if _patience is None or not name.startswith(_JOB_LOCKS):
            fcntl.flock(file, fcntl.LOCK_EX)
        elif not try_lock(file.fileno(), _patience):
            raise TimeoutError(f"another process has held {file.name} for {_patience:g} s")
        yield


@contextmanager
def impatient(seconds: float) -> Iterator[None]:
    """Have this process raise TimeoutError when it has waited this long for a job's lock."""
    global _patience
    before, _patience = _patience, seconds
    try:
        yield
    finally:
        _patience = before


def _open_lock(path: Path) -> IO[str]:
    try:
        return path.open("a")
    except OSError:
        if not path.exists():
            raise
    return path.open()  # It can be locked on a read-only disk too.
