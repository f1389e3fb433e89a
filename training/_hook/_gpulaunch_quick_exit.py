"""Spares a worker that was asked to stop Python's last garbage collection, where that is safe.

With torch loaded it takes about a second, for which the next attempt would wait. All that a script
can lose without it is what a file that it left open has buffered, so such a script gets it as ever.
Needs only the standard library of Python 3.8.
"""

from __future__ import annotations

import atexit
import gc
import os
import stat
from contextlib import suppress


def install(stem: str) -> None:
    """Call it before the script starts, so that the script's own exit handlers run first."""
    stop_file, logs = os.environ.get("GPULAUNCH_STOP_FILE", ""), os.path.dirname(stem)

    def skip_collection() -> None:
        with suppress(OSError):  # As where there is no /proc.
            if os.path.exists(stop_file) and not _is_writing_outside(logs):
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
