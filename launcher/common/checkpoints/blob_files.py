"""The three forms in which a folder can hold a blob.

    BLOB              a copy, or a hard link to a file that the script has committed
    PACK.pack         many small blobs, joined; each one's name is PACK, its offset and its size
    BLOB.MTIME.link   a hard link to a file that the script may yet write over, made where a copy
                      does not fit; it holds the blob only while it has that time

Each machine has its own form of a blob. The first release knows only the first, and is sent that.
"""

from __future__ import annotations

import errno
import io
import os
import re
from typing import Collection, Iterable, NamedTuple

_ID_DIGITS, _NUMBER_DIGITS = 24, 8
_FILE = re.compile(r"([0-9a-f]+)(?:\.pack|\.(-?\d+)\.link)?")


class Slice(NamedTuple):
    """Where in a pack a blob is."""

    pack: str
    offset: int
    size: int

    @classmethod
    def of(cls, blob: str) -> Slice | None:
        """Decode a blob's name. Return None if it was never packed."""
        if len(blob) != _ID_DIGITS + 2 * _NUMBER_DIGITS:
            return None
        offset, size = blob[_ID_DIGITS:-_NUMBER_DIGITS], blob[-_NUMBER_DIGITS:]
        return cls(blob[:_ID_DIGITS], int(offset, 16), int(size, 16))

    @property
    def blob(self) -> str:
        return f"{self.pack}{self.offset:0{_NUMBER_DIGITS}x}{self.size:0{_NUMBER_DIGITS}x}"


class LinkReader(io.FileIO):
    """Reads a blob that is a link, and raises if the script has written to it."""

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size)
        if os.fstat(self.fileno()).st_mtime_ns != link_time(str(self.name)):
            raise OSError(errno.EAGAIN, "File changed while it was copied", self.name)
        return data


def new_id() -> str:
    """Return a name for a new blob or pack."""
    return os.urandom(_ID_DIGITS // 2).hex()


def id_of(name: str) -> str | None:
    """Return the blob or pack that a file of this name holds."""
    match = _FILE.fullmatch(name)
    return match[1] if match else None


def link_time(path: str) -> int | None:
    """Return the time that a link must have. None if the path is of another form."""
    match = _FILE.fullmatch(os.path.basename(path))
    return int(match[2]) if match and match[2] else None


def ids_for(blobs: Iterable[str]) -> set[str]:
    """Return these blobs' names, and those of their packs."""
    names = set(blobs)
    return names | {blob[:_ID_DIGITS] for blob in names}


def holding(blobs: Collection[str], names: Iterable[str]) -> set[str]:
    """Return those of a folder's file names that hold any of these blobs."""
    wanted = ids_for(blobs)
    return {name for name in names if id_of(name) in wanted}
