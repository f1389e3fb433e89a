"""Copying many small files into a few packs, since making a file costs more than its bytes."""

from __future__ import annotations

import errno
import os
from collections import Counter
from typing import Iterable, Iterator, Sequence

from ...common.checkpoints.blob_files import Slice, new_id
from ...common.checkpoints.generations import BlobStore
from ...common.file_tree import FILE, Entry

SMALL_BYTES = 1 << 17
_FEWEST_FILES = 64
_PACK_BYTES = 1 << 23


def worth_packing(entries: Iterable[Entry]) -> list[Entry]:
    """Return the small files among these, if there are many."""
    small = [entry for entry in entries if entry.kind == FILE and entry.size <= SMALL_BYTES]
    return small if len(small) >= _FEWEST_FILES else []


def pack(blobs: BlobStore, folder: str, entries: Sequence[Entry]) -> dict[Entry, str]:
    """Copy the files, and return each one's blob. The blobs' lock must be held."""
    packed = {}
    for batch in _batches(entries):
        name, data = new_id(), bytearray()
        for entry in batch:
            packed[entry] = Slice(name, len(data), entry.size).blob
            data += _read(folder, entry) or b"\0"  # So that each empty file has its own name.
        with blobs.writing_pack(name) as file:
            file.write(data)
    return packed


def in_sparse_packs(blobs: BlobStore, used: Iterable[str]) -> set[str]:
    """Return those of the blobs whose packs are mostly outdated, and are better made anew."""
    slices = {blob: found for blob in used if (found := Slice.of(blob))}
    live: Counter[str] = Counter()
    for each in slices.values():
        live[each.pack] += each.size or 1
    sparse = {name for name, size in live.items() if 2 * size < blobs.pack_size(name)}
    return {blob for blob, each in slices.items() if each.pack in sparse}


def _batches(entries: Sequence[Entry]) -> Iterator[Sequence[Entry]]:
    start = size = 0
    for end, entry in enumerate(entries, 1):
        size += entry.size
        if size >= _PACK_BYTES or end == len(entries):
            yield entries[start:end]
            start, size = end, 0


def _read(folder: str, entry: Entry) -> bytes:
    path = f"{folder}/{entry.path}"
    descriptor = os.open(path, os.O_RDONLY)
    try:
        data = os.read(descriptor, entry.size + 1)
        mtime = os.fstat(descriptor).st_mtime_ns
    finally:
        os.close(descriptor)
    if (len(data), mtime) != (entry.size, entry.mtime):
        raise OSError(errno.EAGAIN, "File changed while it was copied", path)
    return data
