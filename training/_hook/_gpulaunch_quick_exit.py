"""Spares a worker that was asked to stop Python's last garbage collection, where that is safe.

With torch loaded it takes about a second, for which the next attempt would wait. Without it, open
files are not flushed and no `__del__` runs, so a script that may count on either gets it as ever.
Needs only the standard library of Python 3.8.
"""

from __future__ import annotations

import atexit
import gc
import io
import os
import stat
from contextlib import suppress

# The `__del__` methods of these packages only free what the end of the process frees too.
_HARMLESS = {"builtins", "asyncio", "multiprocessing", "subprocess", "regex", "torch"}
_STANDARD_STREAMS = ("<stdout>", "<stderr>")  # Python flushes them by itself.


def install(stem: str) -> None:
    """Call it before the script starts, so that the script's own exit handlers run first."""
    stop_file, logs = os.environ.get("GPULAUNCH_STOP_FILE", ""), os.path.dirname(stem)

    def skip_collection() -> None:
        with suppress(Exception):  # As where there is no /proc.
            if os.path.exists(stop_file) and not (_is_writing_outside(logs) or _has_finalizers()):
                gc.freeze()

    atexit.register(skip_collection)


def _is_writing_outside(logs: str) -> bool:
    """Return whether this process has a file open for writing, other than its log and our own."""
    own = os.path.realpath(logs)
    for number in os.listdir("/proc/self/fd"):
        link = f"/proc/self/fd/{number}"
        with suppress(FileNotFoundError):  # The listing's own descriptor has gone.
            file = os.stat(link)
            # The link's own mode shows how the file was opened. Shared memory has no name left.
            is_written = os.lstat(link).st_mode & stat.S_IWUSR and file.st_nlink
            is_ours = os.path.dirname(os.readlink(link)) == own
            if is_written and stat.S_ISREG(file.st_mode) and not is_ours:
                return True
    return False


def _has_finalizers() -> bool:
    """Return whether an object may still write as it is collected, such as to a pipe or bucket."""
    objects, streams = gc.get_objects(), set()
    for kind in set(map(type, objects)) - {io.BytesIO, io.StringIO}:
        owner = next((base for base in kind.__mro__ if "__del__" in vars(base)), None)
        package = owner.__module__.partition(".")[0] if owner else "builtins"
        if package in ("io", "_io"):
            streams.add(kind)
        elif package not in _HARMLESS:
            return True
    return any(
        not each.closed and each.writable() and getattr(each, "name", "") not in _STANDARD_STREAMS
        for each in objects
        if type(each) in streams
    )
