"""Keeping what another computer has named inside the folder that it was meant for."""

from __future__ import annotations

import errno
import os
from contextlib import suppress


def check(path: str) -> str:
    """Return a relative path if it is in its one plain spelling, and raise if not.

    Empty text is the folder itself.
    """
    if "\0" in path or (path and not {"", ".", ".."}.isdisjoint(path.split("/"))):
        raise OSError(errno.EPERM, "Path leads outside its folder", path)
    return path


def is_file_in(root: str, path: str) -> bool:
    """Return whether a path is a file inside `root`. A link from a machine may lead anywhere."""
    top, real = os.path.realpath(root), os.path.realpath(path)
    return os.path.commonpath([top, real]) == top and os.path.isfile(real)


class Fence:
    """Makes the folders below `root`, and passes through no link on the way."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._made: set[str] = set()  # A folder stays one: no file or link can be renamed over it.

    def admit(self, path: str) -> str:
        """Make the folders above a relative path, and return it as a full path."""
        folder = os.path.dirname(check(path))
        if folder not in self._made:
            if not self._made:
                os.makedirs(self._root, exist_ok=True)
                self._made.add("")
            reached = ""
            for name in filter(None, folder.split("/")):
                reached = os.path.join(reached, name)
                if reached not in self._made:
                    self._make(reached, path)
        return os.path.join(self._root, path)

    def _make(self, folder: str, path: str) -> None:
        full = os.path.join(self._root, folder)
        with suppress(FileExistsError):
            os.mkdir(full)
        if os.path.islink(full):
            raise OSError(errno.EPERM, f"Path leads through the link {full}", path)
        if not os.path.isdir(full):
            raise OSError(errno.EEXIST, os.strerror(errno.EEXIST), full)
        self._made.add(folder)
