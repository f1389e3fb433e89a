"""What the worker shim knows of whether its command looks at the stop file.

Most of it comes from `_hook/_gpulaunch_stop_reads.py`, inside the command's Python. Needs only the
standard library of Python 3.8.
"""

from __future__ import annotations

import os
import re
import time
from contextlib import suppress

_VARIABLE = "GPULAUNCH_STOP_FILE"
_POLL_SECONDS = 0.25
_LONGEST_SCRIPT_BYTES = 1 << 20


class StopAwareness:
    """Follows one rank's command. `stem` is its log's path, less the suffix."""

    def __init__(self, stem: str, argv: list[str]) -> None:
        self._unread = f"{stem}.unread"
        self._argv = argv
        self._stop_file = os.environ.get(_VARIABLE, "")
        self._pid = 0
        # How many of its children ended before the stop file came, and left nothing running.
        self._ended_early = 0
        if any(map(_names_variable, argv)):  # That tells of a shell script too.
            with suppress(OSError):
                open(f"{stem}.heeds", "w").close()

    def follow(self, pid: int) -> None:
        """Note which of the command's children have ended, until the stop file appears."""
        self._pid = pid
        while True:
            children = self._processes()[1 + self._ended_early :]
            have_ended = children and not any(child and _is_alive(child) for child in children)
            if (have_ended and self._may_have_orphans()) or os.path.exists(self._stop_file):
                return
            if have_ended:
                self._ended_early += len(children)
            time.sleep(_POLL_SECONDS)

    def is_surely_unaware(self) -> bool:
        """Return whether nothing can have told the command, which has ended, of the stop file.

        That can be known only of Python, and only if no shell or other program stands before it.
        """
        processes = self._processes()
        return (
            bool(re.fullmatch(r"python[\d.]*", os.path.basename(self._argv[0])))
            and processes[:1] == [self._pid]
            and len(processes) == 1 + self._ended_early
            and not any(self._stop_file in word for word in self._argv)
            and not os.environ.get("GPULAUNCH_STOP_SIGNAL")
        )

    def _may_have_orphans(self) -> bool:
        """Return whether a child may have left a program in the background, such as a watcher."""
        if not os.path.exists("/proc/self/environ"):
            return True
        marks = {os.fsencode(f"{name}={os.environ.get(name)}") for name in (_VARIABLE, "RANK")}
        parents = {}
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with suppress(OSError, IndexError), open(f"/proc/{pid}/environ", "rb") as environ:
                if marks.issubset(environ.read().split(b"\0")):
                    with open(f"/proc/{pid}/stat", "rb") as stat:
                        parents[int(pid)] = int(stat.read().rpartition(b")")[2].split()[1])
        ancestor = os.getpid()
        while ancestor in parents:  # The shim, and whatever started it with the same variables.
            ancestor = parents.pop(ancestor)
        return any(up not in parents and up != os.getpid() for up in parents.values())

    def _processes(self) -> list[int]:
        """Return the script's id and its children's, or none once it has read the variable."""
        with suppress(OSError, ValueError), open(self._unread) as file:
            return [int(line) for line in file]
        return []


def _names_variable(word: str) -> bool:
    """Return whether an argument, or the shell script at that path, has the variable's name."""
    if word.endswith(".sh") and os.path.isfile(word):
        with suppress(OSError), open(word, "rb") as file:
            return _VARIABLE.encode() in file.read(_LONGEST_SCRIPT_BYTES)
    return _VARIABLE in word


def _is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True
