"""Recognizing a file by its bytes, so that a machine is not sent what it already holds."""

from __future__ import annotations

import hashlib
import os
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import IO, Sequence

from ...common.checkpoints.generations import BlobStore, ManifestEntry
from ..peers import PeerClient

_LEAST_BYTES = 1 << 20  # A smaller file is sent sooner than compared.
_SAMPLES, _SAMPLE_BYTES = 16, 4096
_BLOCK = 1 << 20
_MOST_COMPARED = 2  # Of the blobs whose samples match, how many are read in full.


def digest(file: IO[bytes], is_sample: bool) -> str:
    """Return a file's SHA-256, or that of its size and of a few pieces from all over it."""
    total, size = hashlib.sha256(), file.seek(0, os.SEEK_END)
    if is_sample and size > _SAMPLES * _SAMPLE_BYTES:
        total.update(str(size).encode())
        for number in range(_SAMPLES):
            file.seek((size - _SAMPLE_BYTES) * number // (_SAMPLES - 1))
            total.update(file.read(_SAMPLE_BYTES))
    else:
        file.seek(0)
        while block := file.read(_BLOCK):
            total.update(block)
    return total.hexdigest()


def blob_digest(blobs: BlobStore, blob: str, is_sample: bool) -> str:
    with blobs.open(blob) as file:
        return digest(file, is_sample)


def link_identical(blobs: BlobStore, missing: Sequence[ManifestEntry], source: PeerClient) -> None:
    """Make those of the source's blobs whose bytes are here already, under another blob's name."""
    large = [saved for saved in missing if saved.entry.size >= _LEAST_BYTES]
    by_size: dict[int, list[str]] = {}
    for blob, size in blobs.sizes().items() if large else ():
        # Only a copy will do: the script may write over a link.
        if size >= _LEAST_BYTES and os.path.exists(blobs.path(blob)):
            by_size.setdefault(size, []).append(blob)

    @lru_cache(maxsize=None)
    def ours(blob: str, is_sample: bool) -> str:
        return blob_digest(blobs, blob, is_sample)

    with suppress(OSError):  # Whatever is left is fetched, as from an earlier release.
        for saved in large:
            alike = by_size.get(saved.entry.size, [])
            for is_sample in (True, False):
                if alike:
                    theirs = source.digest_blob(saved.blob, is_sample)
                    matches = (blob for blob in alike if ours(blob, is_sample) == theirs)
                    alike = list(islice(matches, _MOST_COMPARED if is_sample else 1))
            if alike:
                os.link(blobs.path(alike[0]), blobs.path(saved.blob))
