"""Keeping copies from filling a disk, in the two ways that cost no replica of the newest save.

`replication.py` has the last resort, which is to hold fewer replicas.
"""

from __future__ import annotations

import errno
import os
from contextlib import suppress
from typing import Collection, Iterable

from ...common import file_tree
from ...common.checkpoints.generations import BlobStore, ManifestEntry, stamp
from ...common.confinement import Fence
from ...common.file_tree import Entry
from .packing import SMALL_BYTES

TOO_FULL = "its disk is too full for another copy"
NEGLIGIBLE = 100  # A copy that is this many times smaller than a save need not give way to it.


def make_room(
    blobs: BlobStore, size: int, newest: str, folder: str, copies: Collection[ManifestEntry]
) -> bool:
    """Try to have `size` bytes free, and return whether links were made. The lock must be held.

    First the generations before `newest` go. Then `copies` of files in the checkpoint folder become
    hard links, the oldest first, since a script is the least likely to write over those.
    """
    if blobs.room() >= size or blobs.room() + bytes_taken(blobs) < 0:
        return False  # The second is a disk that something else has filled.
    blobs.drop_before(newest, {saved.blob for saved in copies})
    has_linked = False
    large = (s for s in copies if s.entry.size > SMALL_BYTES and not s.is_fixed)
    for saved in sorted(large, key=lambda saved: saved.entry.mtime):
        if blobs.room() >= size:
            break
        with suppress(OSError):  # The file has gone, or there are no hard links.
            is_copy = os.path.exists(blobs.path(saved.blob))
            if is_copy and file_tree.describe(folder, saved.entry.path) == saved.entry:
                blobs.link(saved.blob, os.path.join(folder, saved.entry.path), saved.entry)
                has_linked = True
    return has_linked


def link_instead(blobs: BlobStore, saved: ManifestEntry, folder: str) -> bool:
    """Stage a file as a hard link. Return False if it has to be copied, and a copy fits."""
    try:
        blobs.link(saved.blob, os.path.join(folder, saved.entry.path), saved.entry)
    except (BlockingIOError, FileNotFoundError):
        raise
    except OSError:
        if blobs.room() < saved.entry.size:
            raise OSError(errno.ENOSPC, TOO_FULL) from None
        return False
    return True


def restore_as_link(blobs: BlobStore, saved: ManifestEntry, root: str) -> bool:
    """Restore a file as a hard link to its blob, if a copy would leave too little room."""
    entry = saved.entry
    if saved.is_fixed or blobs.room() >= 2 * entry.size:
        return False
    source, path = blobs.file_of(saved.blob), Fence(root).admit(entry.path)
    info = os.stat(source)
    if info.st_nlink > 1:  # Writing over the file would change another blob too.
        return False
    try:
        os.link(source, path)
    except OSError:
        return False
    stamp(path, entry)
    blobs.link(saved.blob, path, entry._replace(inode=info.st_ino))
    return True


def bytes_taken(blobs: BlobStore) -> int:
    """Return the bytes of the blobs that are no hard links to other files."""
    total = 0
    for name in os.listdir(blobs.folder):
        with suppress(FileNotFoundError):
            info = os.stat(os.path.join(blobs.folder, name))
            total += info.st_size if info.st_nlink == 1 else 0
    return total


def bytes_of(files: Iterable[ManifestEntry]) -> int:
    """Return the size of these files' blobs together."""
    return sum({saved.blob: saved.entry.size for saved in files}.values())


class SaveSize:
    """Estimates the room that the script's next save needs, from its last few."""

    def __init__(self, found: Iterable[Entry]) -> None:
        self._recent = [max((entry.size for entry in found), default=0)]

    @property
    def bytes(self) -> int:
        return max(self._recent)

    def note(self, size: int) -> None:
        """Take in the size of a save. Staging the same one again changes nothing."""
        if size != self._recent[-1]:
            self._recent = [*self._recent[-2:], size]
