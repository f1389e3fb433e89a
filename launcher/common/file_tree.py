"""Listing, reading and writing trees of files. Both ends of a transfer run this code."""

from __future__ import annotations

import errno
import os
import shutil
import stat
import time
from contextlib import suppress
from itertools import islice
from typing import Any, Callable, Iterable, Iterator, NamedTuple, Sequence

from . import confinement
from .protocol.files import Extent, Piece

FILE, FOLDER, LINK, UNREADABLE = "file", "folder", "link", "unreadable"
MOST_ENTRIES = 5_000_000  # In one transfer, whose list both ends hold in memory.
_REMOVAL_TRIES = 50


class Entry(NamedTuple):
    """One file, folder or link of a tree. It travels as a JSON list of its fields."""

    path: str  # Relative to the root of its tree; empty for the root itself.
    kind: str
    size: int = 0
    mtime: int = 0
    mode: int = 0
    inode: int = 0
    target: str = ""

    @classmethod
    def of(cls, fields: Sequence[Any]) -> Entry:
        """Make an entry from another computer's list, refusing a path that leaves the tree."""
        confinement.check(fields[0])
        return cls(*fields)

    @property
    def version(self) -> list[Any]:
        """What two copies have in common while neither has changed."""
        return [self.kind, self.size, self.mtime, self.mode, self.target]


def describe(root: str, path: str = "", follow: bool = False) -> Entry | None:
    """Return a path's entry, or None for what cannot be copied, such as a socket."""
    full = join(root, path)
    info = os.stat(full, follow_symlinks=follow)
    if stat.S_ISREG(info.st_mode):
        return Entry(path, FILE, info.st_size, info.st_mtime_ns, info.st_mode & 0o777, info.st_ino)
    if stat.S_ISLNK(info.st_mode):
        return Entry(path, LINK, target=os.readlink(full))
    return Entry(path, FOLDER) if stat.S_ISDIR(info.st_mode) else None


def scan(
    root: str,
    follow: bool = False,
    skip: Callable[[str], bool] = lambda path: False,
    tolerant: bool = False,
) -> Iterator[Entry]:
    """Yield `root` and all below it, parents first. A root that is a link is always followed.

    With `tolerant`, a folder that may not be read is listed as UNREADABLE, and is no error.
    """
    top = describe(root, follow=True)
    todo: list[tuple[Entry, tuple[str, ...]]] = [(top, (os.path.realpath(root),))] if top else []
    while todo:
        entry, above = todo.pop()
        full = join(root, entry.path)
        if tolerant and entry.kind == FOLDER and not os.access(full, os.R_OK | os.X_OK):
            entry = entry._replace(kind=UNREADABLE)
        yield entry
        if entry.kind != FOLDER:
            continue
        for name in sorted(os.listdir(full), reverse=True):
            path = os.path.join(entry.path, name)
            if skip(path):
                continue
            try:
                # A link to nothing cannot be followed, so it stays a link.
                child = describe(root, path, follow and os.path.exists(join(root, path)))
            except FileNotFoundError:
                continue
            if child and follow and child.kind == FOLDER:
                real = os.path.realpath(join(root, path))
                if real in above:
                    raise OSError(errno.ELOOP, "Link leads back to its folder", join(root, path))
                todo.append((child, (*above, real)))
            elif child:
                todo.append((child, above))


def bounded(entries: Iterable[Entry], root: str) -> list[Entry]:
    """Return a listing of `root`, or raise as soon as it is too long to transfer."""
    found = list(islice(entries, MOST_ENTRIES + 1))
    if len(found) > MOST_ENTRIES:
        problem = f"Over {MOST_ENTRIES:,} files and folders, the limit for one transfer (pack them)"
        raise OSError(errno.E2BIG, problem, root)
    return found


def read_pieces(root: str, pieces: Iterable[Extent]) -> bytes:
    """Return the bytes of each (path, inode, offset, length), joined."""
    parts = []
    for path, inode, offset, length in pieces:
        with open(join(root, path), "rb") as file:
            file.seek(offset)
            parts.append(file.read(length))
            if len(parts[-1]) < length or os.fstat(file.fileno()).st_ino != inode:
                raise OSError(errno.EAGAIN, "File changed while it was copied", join(root, path))
    return b"".join(parts)


def write_pieces(
    root: str, pieces: Iterable[Piece], token: str, data: bytes, confine: bool = False
) -> None:
    """Store each (entry, offset, length). A file takes its name only when it is whole.

    With `confine`, nothing is written outside `root` or through a link, whatever the entries say.
    """
    view = memoryview(data)
    fence = confinement.Fence(root)
    for fields, offset, length in pieces:
        entry = Entry(*fields)
        path = join(root, entry.path)
        if confine and entry.path:
            fence.admit(entry.path)
        elif confine and entry.kind == LINK:
            raise OSError(errno.EPERM, "A link cannot take the place of the target", root)
        if entry.kind == FOLDER:
            os.makedirs(path, exist_ok=True)
            continue
        partial = partial_name(path, token)
        try:
            if offset == 0 and entry.path and not confine:
                os.makedirs(os.path.dirname(path), exist_ok=True)
            if entry.kind == LINK:
                os.symlink(entry.target, partial)
            else:
                _append(partial, view[:length], first=offset == 0)
                view = view[length:]
                if offset + length < entry.size:
                    continue
                os.chmod(partial, entry.mode & 0o777)
                os.utime(partial, ns=(entry.mtime, entry.mtime))
            os.replace(partial, path)
        except OSError as error:
            with suppress(OSError):
                os.remove(partial)
            raise OSError(error.errno, error.strerror, path) from None


def partial_name(path: str, token: str) -> str:
    """Return where the transfer `token` writes a file until it is whole."""
    return os.path.join(os.path.dirname(path), f".gpulaunch-{token}.part")


def digest(path: str) -> str:
    """Return a file's SHA-256."""
    import hashlib  # Slow to import, and seldom needed.

    total = hashlib.sha256()
    with open(path, "rb") as file:
        for block in iter(lambda: file.read(1 << 20), b""):
            total.update(block)
    return total.hexdigest()


def join(root: str, path: str) -> str:
    """Return the full path of an entry of the tree `root`."""
    return os.path.join(root, path) if path else root


def _append(path: str, data: memoryview, first: bool) -> None:
    flags = os.O_WRONLY | os.O_NOFOLLOW | (os.O_CREAT | os.O_TRUNC if first else os.O_APPEND)
    with open(os.open(path, flags, 0o600), "wb") as file:
        file.write(data)


def remove_tree(root: str) -> None:
    """Delete a folder, even if it holds read-only folders or a last write comes in meanwhile."""
    for _ in range(_REMOVAL_TRIES - 1):
        try:
            return _remove_tree(root)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.ENOENT) or not os.path.lexists(root):
                raise
        time.sleep(0.1)
    _remove_tree(root)


def _remove_tree(root: str) -> None:
    try:
        shutil.rmtree(root)
    except PermissionError:
        for entry in scan(root):
            if entry.kind == FOLDER:
                os.chmod(join(root, entry.path), 0o700)
        shutil.rmtree(root)
