"""Finding and ending a tree of processes, including those that left it.

A process is found by descent from a command runner, which on Linux adopts every orphan below it, or
by the mark in its environment, which still works when the runner was killed or cannot adopt.
"""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from contextlib import suppress
from typing import Callable, Iterable, Iterator

from ...common.polling import polls

MARK = "GPULAUNCH_KEEPER"

_HAS_PROC = os.path.exists("/proc/self/stat")
_PR_SET_CHILD_SUBREAPER = 36
_KILL_SECONDS = 20


def adopt_orphans() -> None:
    """Become the parent of every descendant that loses its own."""
    if sys.platform == "linux":
        with suppress(ImportError):  # Some builds of Python lack ctypes; the mark remains.
            import ctypes

            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def children(pid: int) -> set[int]:
    """Return the children of a single-threaded process."""
    try:
        with open(f"/proc/{pid}/task/{pid}/children") as file:
            return {int(child) for child in file.read().split()}
    except OSError:
        return {child for child, parent in _parents().items() if parent == pid}


def descendants(roots: Iterable[int], spare: Iterable[int] = ()) -> set[int]:
    """Return the living processes below `roots`, leaving out the branches that start at `spare`."""
    below: dict[int, list[int]] = {}
    spared = set(spare)
    for pid, parent in _parents().items():
        if pid not in spared:
            below.setdefault(parent, []).append(pid)
    found: set[int] = set()
    todo = list(roots)
    while todo:
        new = below.pop(todo.pop(), [])
        found.update(new)
        todo += new
    return found


def marked(prefix: str) -> set[int]:
    """Return the processes whose mark starts with `prefix`."""
    needle = f"{MARK}={prefix}".encode()
    if not _HAS_PROC:
        lines = _ps("-E", "-ww", "-o", "pid=,command=")
        return {int(line.split()[0]) for line in lines if needle in line}
    return {pid for pid in _pids() if b"\0" + needle in b"\0" + _proc(pid, "environ")}


def have_connection(pids: Iterable[int]) -> bool:
    """Return whether any of the processes holds an established TCP connection. Linux only."""
    # The table of sockets may skip a row while others come and go, so a miss is checked again.
    for pid in 2 * list(pids):
        tables = (_proc(pid, name) for name in ("net/tcp", "net/tcp6"))
        rows = (line.split() for table in tables for line in table.splitlines()[1:])
        established = {f"socket:[{int(row[9])}]" for row in rows if row[3] == b"01"}
        if any(target in established for _, target in _descriptors(pid)):
            return True
    return False


def being_written(folder: str, or_read: bool = False) -> set[str]:
    """Return the files below a folder that are open for writing, relative to it."""
    top = os.path.realpath(folder) + "/"
    paths = _written_by_proc(top, or_read) if _HAS_PROC else _written_by_lsof(top, or_read)
    return {path[len(top) :] for path in paths}


def end(find: Callable[[], set[int]], grace: float) -> set[int]:
    """Ask the processes to end, and kill what is left after `grace`. Returns any survivors."""
    alive = find()
    if not alive:
        return alive
    send(alive, signal.SIGTERM)
    send(alive, signal.SIGCONT)
    for _ in polls(grace):
        if not find():
            return set()
    for _ in polls(_KILL_SECONDS):
        alive = find()
        # What we may not signal (it ran under sudo) will not go by waiting.
        if not send(alive, signal.SIGKILL):
            break
    return find()


def send(pids: Iterable[int], number: int) -> bool:
    """Signal each process. Returns whether there was any that we are allowed to signal."""
    allowed = False
    for pid in pids:
        with suppress(PermissionError):
            with suppress(ProcessLookupError):
                os.kill(pid, number)
            allowed = True
    return allowed


def reap() -> dict[int, int]:
    """Collect the children that have ended, each with its status as a shell would give it."""
    ended = {}
    with suppress(ChildProcessError):
        while True:
            pid, raw = os.waitpid(-1, os.WNOHANG)
            if not pid:
                break
            ended[pid] = 128 + os.WTERMSIG(raw) if os.WIFSIGNALED(raw) else os.WEXITSTATUS(raw)
    return ended


def _descriptors(pid: int) -> Iterator[tuple[str, str]]:
    """Yield each descriptor's link and target. One that closes does not hide the rest."""
    with suppress(OSError):
        for link in [entry.path for entry in os.scandir(f"/proc/{pid}/fd")]:
            with suppress(OSError):
                yield link, os.readlink(link)


def _written_by_proc(top: str, or_read: bool) -> Iterator[str]:
    own = _mount_namespace(os.getpid())
    for pid in _pids():
        # In our container, a link on the way to the folder is a mount, and so is not resolved.
        is_contained = _mount_namespace(pid) != own and MARK.encode() in _proc(pid, "environ")
        for link, seen in _descriptors(pid):
            with suppress(OSError):
                path = os.path.realpath(seen) if is_contained and seen.startswith("/") else seen
                # The link's own mode shows how the file was opened.
                if path.startswith(top) and (or_read or os.lstat(link).st_mode & 0o200):
                    yield path


def _mount_namespace(pid: int) -> str:
    with suppress(OSError):
        return os.readlink(f"/proc/{pid}/ns/mnt")
    return ""


def _written_by_lsof(top: str, or_read: bool = False) -> Iterator[str]:
    listing = subprocess.run(["lsof", "-F0an", "+D", top], capture_output=True).stdout
    for record in listing.split(b"\0\n"):
        fields = {field[:1]: field[1:] for field in record.split(b"\0")}
        if fields.get(b"a") in (b"w", b"u") or (or_read and fields.get(b"a") == b"r"):
            yield os.fsdecode(fields[b"n"])


def _parents() -> dict[int, int]:
    """Return the parent of every living process."""
    if not _HAS_PROC:
        rows = (line.split() for line in _ps("-o", "pid=,ppid=,state="))
        return {int(row[0]): int(row[1]) for row in rows if not row[2].startswith(b"Z")}
    parents = {}
    for pid in _pids():
        fields = _proc(pid, "stat").rpartition(b")")[2].split()
        # A process whose main thread has ended shows as a zombie while its other threads run.
        if fields and (fields[0] != b"Z" or int(fields[17]) > 1):
            parents[pid] = int(fields[1])
    return parents


def _pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def _proc(pid: int, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()
    except OSError:
        return b""


def _ps(*options: str) -> list[bytes]:
    with subprocess.Popen(["ps", "-ax", *options], stdout=subprocess.PIPE) as ps:
        lines = ps.communicate()[0].splitlines()
    return [line for line in lines if int(line.split()[0]) != ps.pid]
